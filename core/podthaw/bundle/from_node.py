"""Takes one look through every source, and folds two looks into Evidence."""

from collections.abc import Iterable, Mapping
from functools import partial
from typing import Any, Generic

import msgspec
from msgspec.structs import asdict

from podthaw.api.stuck import COLD, Evidence
from podthaw.bundle.sources import SOURCES, WHOLE_NODE, EvidenceSource, Observed, PodOfInterest, PodsOfInterest
from podthaw.errors import first_line
from podthaw.masking import mask
from podthaw.node.evidence import MOST_GAPS
from podthaw.node.pool import DeadlinePool
from podthaw.node.tree import Tree
from podthaw.text import clip

FOLDER = "sources"  # in each sample of a recording
_ANSWER_SECONDS = 10  # beyond each source's own deadline, and what a starved node adds to it
_pool = DeadlinePool(8)
_BLANK = asdict(Evidence("", complete=True))


class Answer(msgspec.Struct, Generic[Observed], omit_defaults=True):
    """What one source said in one look."""

    pods: Mapping[str, Observed] = {}
    problem: str | None = None

    def __post_init__(self) -> None:
        self.problem = self.problem and mask(self.problem)


Look = dict[str, Answer[Any]]  # by the source's name


def _ask(source: EvidenceSource[Any], tree: Tree, subjects: PodsOfInterest) -> Answer[Any]:
    try:
        return Answer(source.read(tree, subjects))
    except OSError as error:
        return Answer(problem=f"the source {source.name} could not be read: {error.strerror or first_line(error)}")


def _path(source: EvidenceSource[Any]) -> str:
    return f"{FOLDER}/{source.name}.json"


def _replay(source: EvidenceSource[Any], tree: Tree) -> Answer[Any]:
    """A source that a recording lacks says nothing: the recording may be older than the source, or made by hand."""
    path = _path(source)
    if source.always_answers and tree.is_dir(FOLDER) and tree.glance(path) is None:
        return Answer(problem=f"the recording lacks {path}")
    try:
        answer: Answer[Any] = msgspec.json.decode(tree.glance(path) or b"{}", type=Answer[source.recorded_as])  # type: ignore[name-defined]
    except (msgspec.DecodeError, ValueError, RecursionError) as error:
        return Answer(problem=f"the recording's {path} cannot be read: {first_line(error)}")
    return answer


def as_files(source: EvidenceSource[Observed], answer: Answer[Observed]) -> dict[str, bytes]:
    return {_path(source): msgspec.json.encode(answer)} if answer.pods or answer.problem else {}


def _ask_or_replay(tree: Tree, subjects: PodsOfInterest, asked: list[EvidenceSource[Any]]) -> Look:
    jobs = {source.name: partial(_ask, source, tree, subjects) for source in asked if tree.is_live}
    live, answers = _pool.run(jobs, _ANSWER_SECONDS), {}
    for source in asked:
        silence: Answer[Any] = Answer(problem=f"the source {source.name} did not answer")
        answers[source.name] = live.get(source.name, silence) if tree.is_live else _replay(source, tree)
        for path, data in as_files(source, answers[source.name]).items():
            tree.keep(path, data)
    return answers


def look(tree: Tree, subjects: PodsOfInterest, asked: Iterable[EvidenceSource[Any]] = SOURCES) -> Look:
    """Sources that read files do so in any tree. The others are asked with a deadline, or else replayed."""
    asked = list(asked)
    answers = {source.name: _ask(source, tree, subjects) for source in asked if source.recorded_as is None}
    answers |= _ask_or_replay(tree, subjects, [s for s in asked if s.recorded_as is not None and not s.builds_on])
    later = [source for source in asked if source.builds_on]
    if later and tree.is_live:
        seen = {key: evidence_of("", key, subject, None, answers) for key, subject in subjects.items()}
        # The kernel alone explains a frozen pod, whose release must not wait for a slow source.
        thawed = [key for key in subjects if not any(cgroup.freezer in COLD for cgroup in seen[key].cgroups)]
        subjects = {key: subjects[key]._replace(seen=seen[key]) for key in thawed}
    return answers | (_ask_or_replay(tree, subjects, later) if subjects else {})


def first_look(tree: Tree, subjects: PodsOfInterest, asked: Iterable[EvidenceSource[Any]] = SOURCES) -> Look:
    """Of two, without the sources that are asked only once."""
    return look(tree, subjects, [source for source in asked if not source.builds_on])


def _reading(answer: Answer[Observed], key: str) -> Observed | None:
    return answer.pods.get(key, answer.pods.get(WHOLE_NODE))


def evidence_of(evidence_id: str, key: str, subject: PodOfInterest, before: Look | None, after: Look) -> Evidence:
    fields: dict[str, Any] = {"id": evidence_id, "complete": False}
    gaps: list[str] = []
    unasked: list[str] = []
    for source in sorted(SOURCES, key=lambda source: len(source.builds_on)):
        earlier, last = ((one or {}).get(source.name) or Answer() for one in (before, after))
        problems = [clip(answer.problem, 300) for answer in (last, earlier) if answer.problem]
        (gaps if source.proves_absence else unasked).extend(problems)
        if (reading := _reading(last, key)) is not None:
            part = source.summarise(_reading(earlier, key), reading, subject._replace(seen=Evidence(**fields)))
            fields |= {name: value for name, value in asdict(part).items() if value != _BLANK[name]}
            gaps += part.gaps
            unasked += part.unasked
    gaps, unasked = (list(dict.fromkeys(lines))[:MOST_GAPS] for lines in (gaps, unasked))
    fields.update(id=evidence_id, complete=not gaps, gaps=gaps, unasked=unasked)
    return Evidence(**fields)
