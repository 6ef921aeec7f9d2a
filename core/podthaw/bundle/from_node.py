"""Collects a node's evidence: reads every source twice, and folds the two samples into one Evidence for each pod.

A source gives a `Reading`: what it saw of each pod, or an `Unread` if it failed or hung. That costs only its own part of
the Evidence. `evidence_of` turns each Unread into a line of `gaps` or of `unasked`.

A source that reads the tree's files reads a recording as it does a live node. What any other source said is stored in the
recording as sources/NAME.json, and is replayed from there.
"""

from collections.abc import Iterable, Mapping
from functools import partial
from typing import Any, Generic

import msgspec
from msgspec.structs import asdict

from podthaw.api.stuck import FROZEN_STATES, Evidence
from podthaw.bundle.sources import SOURCES, WHOLE_NODE, EvidenceSource, Observed, PodOfInterest, PodsOfInterest
from podthaw.errors import first_line
from podthaw.masking import mask
from podthaw.node.evidence import MAX_GAPS
from podthaw.node.pool import DeadlinePool
from podthaw.node.tree import Tree
from podthaw.reading import Reading, Unread, unread_among
from podthaw.text import clip

SOURCES_FOLDER = "sources"  # in each sample of a recording
_TIMEOUT_SECONDS = 10  # longer than each source's own deadline, plus what a starved node adds to it
_BLANK = asdict(Evidence("", complete=True))
_pool = DeadlinePool(8)

SourceReading = Reading[Mapping[str, Any]]  # what one source saw, by pod
SourceReadings = dict[str, SourceReading]  # one sample, by the source's name


class StoredReading(msgspec.Struct, Generic[Observed], omit_defaults=True):
    """A source's reading as a recording stores it."""

    pods: Mapping[str, Observed] = {}
    problem: str | None = None


def _unread(problem: str) -> Unread:
    return Unread(mask(problem))


def _path(source: EvidenceSource[Any]) -> str:
    return f"{SOURCES_FOLDER}/{source.name}.json"


def recording_files(source: EvidenceSource[Observed], stored: StoredReading[Observed]) -> dict[str, bytes]:
    """The file to add to a sample, by its path. There is none if the source had nothing to say."""
    return {_path(source): msgspec.json.encode(stored)} if stored.pods or stored.problem else {}


def _record(source: EvidenceSource[Any], tree: Tree, reading: SourceReading) -> None:
    stored = StoredReading(problem=str(reading)) if isinstance(reading, Unread) else StoredReading(reading)
    for path, data in recording_files(source, stored).items():
        tree.keep(path, data)


def _replay(source: EvidenceSource[Any], tree: Tree) -> SourceReading:
    """A source that a recording lacks says nothing: the recording may be older than the source, or made by hand."""
    path = _path(source)
    data = tree.glance(path)
    if data is None and source.always_answers and tree.is_dir(SOURCES_FOLDER):
        return _unread(f"the recording lacks {path}")
    try:
        stored = msgspec.json.decode(data or b"{}", type=StoredReading[source.recorded_as])  # type: ignore[name-defined]
    except (msgspec.DecodeError, ValueError, RecursionError) as error:
        return _unread(f"the recording's {path} cannot be read: {first_line(error)}")
    return _unread(stored.problem) if stored.problem else stored.pods


def _read(source: EvidenceSource[Any], tree: Tree, subjects: PodsOfInterest) -> SourceReading:
    try:
        return source.read(tree, subjects)
    except OSError as error:
        return _unread(f"the source {source.name} could not be read: {error.strerror or first_line(error)}")


def _read_or_replay(tree: Tree, subjects: PodsOfInterest, sources: list[EvidenceSource[Any]]) -> SourceReadings:
    if tree.is_live:
        results = _pool.run({s.name: partial(_read, s, tree, subjects) for s in sources}, _TIMEOUT_SECONDS)
        readings = {s.name: results.get(s.name, Unread(f"the source {s.name} did not answer")) for s in sources}
    else:
        readings = {source.name: _replay(source, tree) for source in sources}
    for source in sources:
        _record(source, tree, readings[source.name])
    return readings


def _thawed(subjects: PodsOfInterest, readings: SourceReadings) -> PodsOfInterest:
    """The pods that are not frozen, each with its evidence so far."""
    thawed = {}
    for key, subject in subjects.items():
        seen = evidence_of("", key, subject, None, readings)
        if not any(cgroup.freezer in FROZEN_STATES for cgroup in seen.cgroups):
            thawed[key] = subject._replace(seen=seen)
    return thawed


def read_sources(
    tree: Tree, subjects: PodsOfInterest, sources: Iterable[EvidenceSource[Any]] = SOURCES
) -> SourceReadings:
    """Takes one sample. The sources that build on others are read last."""
    sources = list(sources)
    readings = {source.name: _read(source, tree, subjects) for source in sources if source.recorded_as is None}
    readings |= _read_or_replay(tree, subjects, [s for s in sources if s.recorded_as is not None and not s.builds_on])
    dependent = [source for source in sources if source.builds_on]
    if dependent and tree.is_live:
        # The kernel alone explains a frozen pod, whose release must not wait for a slow source.
        subjects = _thawed(subjects, readings)
    if subjects:
        readings |= _read_or_replay(tree, subjects, dependent)
    return readings


def read_base_sources(
    tree: Tree, subjects: PodsOfInterest, sources: Iterable[EvidenceSource[Any]] = SOURCES
) -> SourceReadings:
    """Takes the first of two samples, which leaves out the sources that build on others."""
    return read_sources(tree, subjects, [source for source in sources if not source.builds_on])


def _part_for_pod(reading: SourceReading, key: str) -> Any | None:
    return None if isinstance(reading, Unread) else reading.get(key, reading.get(WHOLE_NODE))


def evidence_of(
    evidence_id: str, key: str, subject: PodOfInterest, before: SourceReadings | None, after: SourceReadings
) -> Evidence:
    """One pod's Evidence. It is complete only if no source that proves absence failed, and none reports a gap."""
    fields: dict[str, Any] = {"id": evidence_id, "complete": False}
    gaps: list[str] = []
    unasked: list[str] = []
    for source in sorted(SOURCES, key=lambda source: len(source.builds_on)):
        earlier = (before or {}).get(source.name, {})
        last = after.get(source.name, {})
        failures = [clip(line, 300) for line in unread_among([last, earlier])]
        if source.proves_absence:
            gaps += failures
        else:
            unasked += failures
        if (observed := _part_for_pod(last, key)) is not None:
            part = source.summarise(_part_for_pod(earlier, key), observed, subject._replace(seen=Evidence(**fields)))
            fields |= {name: value for name, value in asdict(part).items() if value != _BLANK[name]}
            gaps += part.gaps
            unasked += part.unasked
    gaps = list(dict.fromkeys(gaps))[:MAX_GAPS]
    unasked = list(dict.fromkeys(unasked))[:MAX_GAPS]
    fields.update(id=evidence_id, complete=not gaps, gaps=gaps, unasked=unasked)
    return Evidence(**fields)
