"""Gives a recording what `why` needs, by asking `why` and keeping all that it reads.

For a cut, it then replays the result. A finding that the replay misses, as for lack of a log, is put on record, so
that the recording cannot look healthier than the cluster did.
"""

import re
from collections import Counter
from contextlib import suppress
from dataclasses import replace
from typing import cast

import msgspec

from podthaw.api.history import MAX_HISTORY_POINTS, HistorySpec
from podthaw.api.kinds import NAMESPACES, NODE, POD, SERVICE
from podthaw.api.record import Json, format_time
from podthaw.api.usage import PodSnapshot
from podthaw.bundle.answers import Answers, Cut, StoredAnswer, answers_of
from podthaw.bundle.cutting import cut_answers
from podthaw.bundle.model import GetNodeUsage, ListEventsWithReason, ListNodeUsages, ListSnapshots, Subject
from podthaw.bundle.recording import Recording
from podthaw.bundle.redaction import redacted
from podthaw.errors import UnusableInput
from podthaw.explain.past.focus import WORKLOADS
from podthaw.explain.past.pod_entries import owner_by_name
from podthaw.explain.pod_context import kubectl_name
from podthaw.history.model import NodeHistory
from podthaw.kube.objects import ApiObject
from podthaw.kube.pods import Pod
from podthaw_cli.backends.answers import AnsweredReplay, Recorder, Transcript, as_it_was_asked
from podthaw_cli.backends.base import Backend
from podthaw_cli.commands.suggestions import API_KINDS
from podthaw_cli.commands.visiting import visit_nodes_of, with_what_visits_leave_open
from podthaw_cli.commands.why import Answer, ask_why
from podthaw_cli.commands.why_past import HistoryCache, with_timeline
from podthaw_cli.render.explanation import Explanation
from podthaw_cli.render.output import notify
from podthaw_cli.scope import Scope
from podthaw_cli.subjects import is_of_workload
from podthaw_cli.times import parse_moment

_PAST = "15d"  # as long as any record is kept
_MAX_FOLLOW_UPS = 20


class _Questions:
    """Asks `why`, on a backend that keeps what is read."""

    def __init__(self, source: Backend, scope: Scope) -> None:
        self.transcript = Transcript(source.estimated_now())
        self.recorder = cast(Backend, Recorder(source, scope, self.transcript))
        self.visited: set[Subject] = set()

    def ask(self, scope: Scope, since: str | None = None) -> Answer:
        answer = backend, _, _, explanation = ask_why(self.recorder, scope, since, HistoryCache())
        with_timeline(backend, explanation)
        self.visited |= {subject._replace(uid=None) for subject in explanation.visited}
        return answer

    def ask_in_every_way(self, scope: Scope, first: Explanation) -> None:
        """Also about the past, and about each object that a finding names, as the reader of a ticket will."""
        self.ask(scope)
        if self.transcript.now is not None:
            self.ask(scope, _PAST)
        subjects = [subject for finding in first.findings for subject in (finding.subject, *finding.affects)]
        own = [
            one
            for one in subjects
            if one.kind in API_KINDS and one.namespace and scope.namespace in (None, one.namespace)
        ]
        for subject in list(dict.fromkeys(own))[:_MAX_FOLLOW_UPS]:
            words = (f"{subject.kind}/{subject.name}",)
            with suppress(UnusableInput):  # it may be gone
                self.ask(replace(scope, words=words, namespace=subject.namespace, all_namespaces=False, node=None))

    def stored(self) -> list[StoredAnswer]:
        return [StoredAnswer.of(key, reading) for key, reading in self.transcript.readings.items()]


def add_answers_of_node(recording: Recording, cluster: Backend, scope: Scope, node: str) -> None:
    """For a whole node's recording, which never holds a log."""
    scope = replace(scope, node=node, namespace=None, all_namespaces=True, words=(), visit=False)
    questions = _Questions(cluster.about(scope), scope)
    questions.transcript.reads_logs = False
    backend, _, _, first = questions.ask(scope)
    questions.ask_in_every_way(scope, first)
    questions.ask(replace(scope, node=None, words=(f"{NODE.name}/{node}",)))
    # The recording has the node's own evidence and endings already. Those of other nodes do not belong in it.
    left_out = (GetNodeUsage.__name__, ListNodeUsages.__name__, ListSnapshots.__name__)
    stored = [answer for answer in questions.stored() if answer.key.query not in left_out]
    names = {subject.name for subject in questions.visited}
    for answer in stored:
        if answer.key.query == ListEventsWithReason.__name__ and answer.unread is None:
            answer.value = [e for e in answer.value if e.involved_object.name in names or e.reporting_instance == node]
    recording.answers_document = redacted(Answers(Cut(node=node), pods=backend.pods(), answers=stored), with_logs=False)


def _cut_of(backend: Backend, asked: Scope, found: ApiObject | None, node: str | None, first: Explanation) -> Cut:
    named = first.bundle.asked_about
    if found and found.KIND == NAMESPACES:
        return Cut(found.metadata.name, node=node)
    if named and named.kind in (POD.name, *WORKLOADS):
        return Cut(named.namespace, named.kind, named.name, node)
    if asked.pod and len(first.records) == 1:
        return Cut(first.records[0].spec.namespace, POD.name, asked.pod, node)
    if asked.kind or asked.name or backend.namespace is None:
        raise UnusableInput(
            "a recording is cut to a namespace, a workload or a pod: give -n NAME, or such as deploy/web"
        )
    return Cut(backend.namespace, node=node)


class _Inside:
    """Tells which pods and workloads belong to a cut."""

    def __init__(self, cut: Cut, pods: list[Pod]) -> None:
        self._cut = cut
        self._known = {pod.metadata.name: self._has_pod(pod) for pod in pods}
        self._owners = {owner.name for pod in pods if self._has_pod(pod) for owner in pod.metadata.owner_references}

    def _has_pod(self, pod: Pod) -> bool:
        cut, name = self._cut, pod.metadata.name
        if cut.node not in (None, pod.spec.node_name):
            return False
        if cut.kind in (None, POD.name):
            return cut.name in (None, name)
        if pod.controller is None:  # saved without its owner
            return self._is_named_after_it(name)
        return is_of_workload(name, pod.workload, cut.kind or "", cut.name)

    def _is_named_after_it(self, pod_name: str) -> bool:
        workload = Subject(self._cut.kind or "", self._cut.name or "", self._cut.namespace)
        return owner_by_name(workload.namespace, pod_name, frozenset([workload])) == workload

    def __call__(self, subject: Subject) -> bool:
        cut = self._cut
        if subject.namespace != cut.namespace:
            return False
        if subject.kind == POD.name:
            is_gone_and_own = cut.name in (None, subject.name) or self._is_named_after_it(subject.name)
            return self._known.get(subject.name, is_gone_and_own)
        if cut.name is None or (subject.kind, subject.name) == (cut.kind, cut.name) or subject.name in self._owners:
            return True
        stems = (cut.name, *(owner.rpartition("-")[0] for owner in self._owners))
        is_a_revision = subject.kind in ("ReplicaSet", "ControllerRevision", "Job")
        return is_a_revision and subject.name.rpartition("-")[0] in stems


def _history(backend: Backend, cut: Cut, since: str, inside: _Inside) -> list[NodeHistory]:
    now = backend.estimated_now() or 0
    start = parse_moment("--since", since, now)
    spec = HistorySpec(format_time(start), points=MAX_HISTORY_POINTS, percentiles=True)
    if cut.kind == POD.name:
        spec.pod_name = cut.name
    elif cut.name:
        spec.workload = f"{cut.kind}/{cut.name}"
    result = backend.past(spec)
    notify(*result.notices(start, now))
    return [
        msgspec.structs.replace(
            report,
            pasts=[past for past in report.pasts if inside(Subject(POD.name, past.run.name, past.run.namespace))],
            current=[],
        )
        for report in result.reports
    ]


def _others(backend: Backend, cut: Cut) -> list[Subject]:
    """What else exists, as far as the user may list it."""
    pods = backend.names(POD)
    return [*(backend.names(NAMESPACES) or ()), *(backend.names(POD, cut.namespace) or () if pods is None else pods)]


def _recording_of(document: Json) -> Recording:
    """The usual files are for the commands that do not ask `why`, and for earlier releases."""
    history = msgspec.convert(document.pop("history", None), list[NodeHistory] | None)
    answers = answers_of(document)
    recording = Recording(
        [], answers_of(document).pods, history=history, answers=answers, answers_document=document
    )  # packing strips these pods
    lists = [one.value for one in answers.answers if one.key.query == ListSnapshots.__name__ and one.unread is None]
    snapshots: list[PodSnapshot] = [snapshot for listed in lists for snapshot in listed]
    if lists:
        recording.snapshots = list({(one.metadata.namespace, one.metadata.name): one for one in snapshots}.values())
    return recording


def _missed(recording: Recording, live: Explanation, cut: Cut, inside: _Inside, has_logs: bool) -> list[str]:
    backend, scope = AnsweredReplay(recording, Scope()).as_it_was_asked(Scope())
    replayed = Counter(finding.cause for finding in ask_why(backend, scope, None, HistoryCache())[3].findings)
    missed = []
    for finding in live.findings:
        replayed[finding.cause] -= 1
        if replayed[finding.cause] < 0:
            about = kubectl_name(finding.subject) if inside(finding.subject) else f"a {finding.subject.kind}"
            needs_log = not has_logs and any(quote.source == "log" for quote in finding.quotes)
            lack = "a log, which capture takes only with --logs" if needs_log else "what the recording leaves out"
            missed.append(f"`why` found {finding.cause} for {about} when this was recorded, from {lack}")
    return missed


def _visit_nodes(source: Backend, scope: Scope) -> list[str]:
    """Those that `why --visit` would. Returns what the visits leave open."""
    backend, asked, found, first = ask_why(source, scope, None, HistoryCache())
    _cut_of(backend, asked, found, scope.node, first)  # a subject that is refused must cost no visit
    visit_nodes_of(backend, scope, first)
    backend.notices.clear()
    left_open = with_what_visits_leave_open(backend, scope, first._replace(unchecked=[])).unchecked
    notify(*backend.notices, *(f"Not checked: {gap.what} ({gap.why})." for gap in left_open))
    return list(map(str, left_open))


def cut_recording(source: Backend, scope: Scope, with_logs: bool, since: str | None) -> Recording:
    """It has no samples: a kernel's files cannot be cut. What they tell of the cut's pods is in its answers."""
    source, scope = as_it_was_asked(source, scope)
    left_open = _visit_nodes(source, scope) if scope.visit else []
    questions = _Questions(source, scope)
    backend, asked, found, live = questions.ask(scope)
    cut = _cut_of(backend, asked, found, scope.node, live)
    around = replace(scope, words=(), namespace=cut.namespace, all_namespaces=False, node=None)
    question = replace(around, words=(f"{cut.kind}/{cut.name}",) if cut.name else (), node=cut.node)
    if cut.node:
        live = questions.ask(question)[3]
    questions.transcript.reads_logs = with_logs
    questions.ask_in_every_way(question, live)

    whole = questions.recorder.about(around)
    pods = whole.pods()
    inside = _Inside(cut, pods or [])
    own = [pod for pod in pods or () if inside(Subject.of_pod(pod))]
    uids = {pod.metadata.uid for pod in own}
    stuck = {record.spec.pod_uid: record for record in (*whole.stuck(pods), *live.records)}
    answers = Answers(cut, questions.transcript.now, source.now() is None, source.is_saved, whole.is_team, source.home)
    answers.pods = None if pods is None else own
    answers.stuck = [
        record
        for record in stuck.values()
        if inside(Subject(POD.name, record.spec.pod_name, record.spec.namespace))
        and cut.node in (None, record.spec.node_name)
    ]
    answers.flagged = {uid: status for uid, status in whole.flagged().items() if uid in uids}
    with suppress(UnusableInput):  # podthaw is not installed, or the user may not read them
        answers.usages = [one for one in whole.usages() if one.spec.pod_uid in uids and one.status.cpu]
        nodes = {pod.spec.node_name for pod in own} | {record.spec.node_name for record in answers.stuck}
        answers.nodes = [usage for usage in whole.nodes() if usage.metadata.name in nodes]
    answers.answers = questions.stored()
    answers.missing = [*source.unread, *left_open]
    answers.notices = list(dict.fromkeys(backend.notices))

    document = redacted(answers, with_logs)
    if since:
        in_cut = source.about(replace(around, node=cut.node))
        document["history"] = msgspec.to_builtins(_history(in_cut, cut, since, inside))
    sentences = " ".join(f"{finding.summary} {finding.next_step}" for finding in live.findings)
    named = {Subject(SERVICE.name, word, cut.namespace) for word in re.findall(r"[a-z0-9-]+", sentences)}
    recording = _recording_of(cut_answers(document, inside, questions.visited | named, _others(whole, cut)))
    assert recording.answers_document is not None
    missed = _missed(recording, live, cut, inside, with_logs)
    recording.answers_document["missing"] = [*recording.answers_document.get("missing", ()), *missed]
    notify(*(f"A replay will not show this, and will say so: {line}." for line in missed))
    return recording
