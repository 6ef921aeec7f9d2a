"""A recording as a source. This machine is a recording made on the spot, so both take the same path."""

import time
from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import cached_property
from itertools import chain
from pathlib import Path
from typing import Any

from podthaw.api.history import HistorySpec
from podthaw.api.kinds import NAMESPACES, Kind
from podthaw.api.node_health import NodeFinding
from podthaw.api.record import NAMESPACE, Identity, digest, format_time, unix_seconds
from podthaw.api.release import BROKEN_BY_RELEASE
from podthaw.api.stuck import Evidence, Phase, StuckPod
from podthaw.api.usage import NodeSpec, NodeStatus, NodeUsage, PodSnapshot, PodUsage, UsageSpec, UsageStatus
from podthaw.bundle import archive
from podthaw.bundle.capture import capture_samples, survey, survey_node, survey_node_totals
from podthaw.bundle.case import case_of
from podthaw.bundle.checks import record_checks
from podthaw.bundle.from_node import evidence_of, read_base_sources, read_sources
from podthaw.bundle.model import Bundle, GetNodeUsage, ListNodeUsages, Query, Subject
from podthaw.bundle.recording import Recording, RecordingReader, unpack_recording
from podthaw.bundle.sources import PodOfInterest
from podthaw.explain.running.conditions import update_conditions
from podthaw.explain.terminating.diagnosis import examine, is_stuck_in_the_kernel
from podthaw.explain.terminating.node_faults import faults_that_bear_on
from podthaw.explain.terminating.on_record import STUCK_AFTER_SECONDS
from podthaw.history.coverage import Leak
from podthaw.history.endings import fold
from podthaw.kube.objects import ApiObject
from podthaw.kube.pods import Pod
from podthaw.kube.selectors import parse_selector
from podthaw.node import parse
from podthaw.node.discovery import pod_uids
from podthaw.node.hangs import HangReader
from podthaw.node.kmsg import logged_kills
from podthaw.node.tree import Tree, uptime_of
from podthaw.reading import Reading
from podthaw.text import listing
from podthaw.usage.conditions import MessageContext
from podthaw.usage.disks import PodDisk
from podthaw.usage.frame import PodFrame
from podthaw.usage.hangs import Hangs
from podthaw.usage.node import node_load_of, node_status
from podthaw.usage.node_checks import NodeScene
from podthaw.usage.oom import take_unlogged_kill, with_memory_details
from podthaw.usage.oom_log import OomKill
from podthaw.usage.recent import PodHistory
from podthaw.usage.samples import NodeSample
from podthaw.usage.status import status_of_frame
from podthaw_cli.backends.base import (
    NoSuchPod,
    as_stuck_pod,
    flagged_by_uid,
    has_finished_since,
    not_yet_stuck_notices,
    snapshots_in_scope,
    unmeasured_usage,
    was_oom_killed,
)
from podthaw_cli.backends.history import (
    HistoryResult,
    NoHistory,
    history_from_recording,
    placements_from_history,
    placements_from_pods,
)
from podthaw_cli.backends.logs import collect_in_scope
from podthaw_cli.backends.node_checks import recorded_pod_disks, with_recorded_checks
from podthaw_cli.backends.shutdowns import recorded_shutdowns
from podthaw_cli.freshness import is_stale
from podthaw_cli.scope import THIS_NODE, Scope

_LOCAL_SECONDS = 1.5
_MAX_UNREAD_SHOWN = 5


def _and_others(unread: list[str]) -> str:
    return f"; and {listing((reason.partition(' ')[0] for reason in unread), 10)}" if unread else ""


def _add_kills(history: PodHistory, logged: list[OomKill]) -> None:
    for kill in logged:
        history.note_kill(with_memory_details(kill, history), old=kill.at < history.samples[0].at)
    take_unlogged_kill(history, history.samples[-1].at)


def _replay(samples: list[Tree]) -> dict[str, PodHistory]:
    """The history of each pod that is still there in the last sample, with its conditions.

    A recording is short, so a stall is raised without waiting for it to last.
    """
    cpus = parse.cpu_count(samples[-1].read("proc/stat"))
    logged = logged_kills(samples[-1])
    disks = recorded_pod_disks(samples[-1])
    found: dict[str, PodHistory] = {}
    nodes: list[NodeSample] = []
    hang_reader = HangReader(is_thorough=True)
    for tree in samples:
        present = {}
        for uid, sample, table in survey(tree):
            history = present[uid] = found.setdefault(uid, PodHistory(cpus))
            history.add_sample_and_cpu(sample)
            if table:
                history.add_table(table)
            else:
                history.forget_processes()
            if len(history.samples) == 1:
                history.kills_accounted_for = history.oom_kills or 0
        nodes = [*nodes[:1], survey_node_totals(tree)]
        around = node_load_of(nodes, present)
        hangs = hang_reader.read_recording(tree)
        for uid, history in present.items():
            history.hangs = hangs.get(uid, Hangs())
            if tree is samples[-1]:
                _add_kills(history, [kill for kill in logged if kill.pod_uid == uid])
                history.disk = disks.get(uid, PodDisk(is_checked=False))
            update_conditions(uid, history, around, window=float("inf"), hold_seconds=0)
    return present


class Replay:
    """Answers the commands from a recording."""

    where = "in the recording"
    is_saved = True
    is_team = False
    home = NAMESPACE

    def __init__(self, recording: Recording, scope: Scope) -> None:
        self.recording = recording
        self._scope = scope
        self.namespace = None if scope.all_namespaces else scope.namespace
        self._matches = parse_selector(scope.selector or "")
        self._pods = {pod.cgroup_uid: pod for pod in recording.pods or ()}
        self.listed_pods = None if recording.pods is None else self._selected_pods()
        self.unread: Sequence[str] = recording.incomplete
        self.notices: list[str] = []
        if unread := recording.unread:
            self.notices.append(
                f"Not read: {'; '.join(unread[:_MAX_UNREAD_SHOWN])}{_and_others(unread[_MAX_UNREAD_SHOWN:])}."
            )
        if not (recording.samples or recording.node_usages) and scope.recording is not None:
            self.notices.append("There are saved objects and no kernel files, so there is no evidence from any node.")
        if len(recording.samples) == 1:
            self.notices.append("There is one sample, so there are no rates and nothing counts as stuck in the kernel.")

    def _selected_pods(self) -> list[Pod]:
        return [pod for uid, pod in self._pods.items() if self._selected(uid, pod)]

    @classmethod
    def of_file(cls, path: Path, scope: Scope) -> "Replay":
        return cls(unpack_recording(archive.read_files(path), archive.name_of(path)), scope)

    def lacks_podthaw(self) -> bool:
        return False

    def now(self) -> float | None:
        return self.recording.wall_time

    def estimated_now(self) -> float | None:
        return self.now() or self._latest_time

    @cached_property
    def _latest_time(self) -> float | None:
        return self.recording.latest_time()

    def about(self, scope: Scope) -> "Replay":
        return Local(scope) if scope.local else Replay(self.recording, scope)

    def explaining(self) -> AbstractContextManager[None]:
        return nullcontext()

    @cached_property
    def _reader(self) -> RecordingReader:
        return RecordingReader(self.recording)

    def collect(self, queries: Sequence[Query[Any]]) -> list[Reading[Any]]:
        return collect_in_scope(lambda wanted: map(self._read, wanted), queries, self._scope)

    def _read(self, query: Query[Any]) -> Reading[Any]:
        if self.recording.samples and isinstance(query, ListNodeUsages):
            return self.recording.node_usages | self._recorded_node
        if self.recording.samples and isinstance(query, GetNodeUsage) and query.node in self._recorded_node:
            return self._recorded_node[query.node]
        return self._reader.read(query)

    @cached_property
    def _recorded_node(self) -> dict[str, NodeStatus]:
        """By its name. A NodeUsage that was saved beside a recording with no checks says more than that."""
        nodes = {usage.metadata.name: usage.status for usage in self.nodes()}
        saved = self.recording.node_usages
        return {name: status for name, status in nodes.items() if status.findings or name not in saved}

    def pods(self) -> list[Pod] | None:
        return self.listed_pods

    def flagged(self) -> dict[str, UsageStatus]:
        uids = [uid for uid in self._histories if self._selected(uid, self._pods.get(uid))] if self._present else []
        saved = [usage for usage in self.recording.usages if not is_stale(usage.status, self.estimated_now())]
        return flagged_by_uid([*saved, *(self._without_first_sight(self._usage(uid)) for uid in uids)])

    def _without_first_sight(self, usage: PodUsage) -> PodUsage:
        """A condition that the first two samples show may have lasted for days, so its start is unknown."""
        boot_time = self.recording.boot_time or 0
        uptimes = (uptime_of(tree) for tree in self.recording.samples[:2])
        first_sight = {format_time(boot_time + uptime) for uptime in uptimes}
        for condition in usage.status.conditions:
            if condition.last_transition_time in first_sight:
                condition.last_transition_time = ""
        return usage

    def harm_done_to(self, pod: Pod) -> list[str]:
        own = [event for event in self.recording.events if event.involved_object.uid == pod.metadata.uid]
        return [event.message for event in own if event.reason == BROKEN_BY_RELEASE]

    def names(self, kind: Kind, namespace: str | None = None, name: str | None = None) -> list[Subject] | None:
        if kind == NAMESPACES:
            found = [Subject(kind.name, known) for known in self.recording.namespaces()]
        else:
            saved = chain[ApiObject | Pod](self._pods.values(), self.recording.nodes, self.recording.objects)
            found = [Subject.of_object(one) for one in saved if type(one) is not ApiObject and kind == one.KIND]
        return [one for one in dict.fromkeys(found) if name in (None, one.name) and namespace in (None, one.namespace)]

    def snapshots(self, moved: bool = False) -> list[PodSnapshot]:
        selected = None
        if self._scope.selector:
            selected = {name for pod in self._selected_pods() for name in (pod.metadata.uid, pod.full_name)}
        return snapshots_in_scope(fold(self.recording.snapshots or ()), self._scope, self.namespace, selected)

    def _pods_without_a_cgroup(self) -> list[Pod]:
        """Of the recorded node, or of all if no node was recorded."""
        return [
            pod
            for pod in self._selected_pods()
            if pod.cgroup_uid not in self._present
            and (not self.recording.samples or self._node in (None, pod.spec.node_name))
        ]

    def finished(self, since: float) -> list[PodUsage]:
        return [unmeasured_usage(pod) for pod in self._pods_without_a_cgroup() if has_finished_since(pod, since)]

    def unsampled(self) -> list[PodUsage]:
        pods = self._pods_without_a_cgroup() if self.recording.samples else []
        return [unmeasured_usage(pod) for pod in pods if pod.running_containers and not pod.finished]

    def leaks(self, answers: HistoryResult) -> list[Leak]:
        if not self.recording.lists_every_pod:
            return []
        runs = (past.run for report in self.recording.history or () for past in report.pasts)
        namespaces = {run.uid: run.namespace for run in runs}
        # A static pod, whose UID is a hash, needs no object.
        unowned = sorted(uid for uid in self._present - self._pods.keys() if "-" in uid)
        leaks = [
            Leak(uid, self._node, namespaces.get(uid), evidence.task_count)
            for uid, evidence in (self.evidence(unowned) if unowned else {}).items()
            if evidence.task_count
        ]
        return [leak for leak in leaks if self.namespace is None or leak.namespace in (None, self.namespace)]

    def past(self, spec: HistorySpec, timeout: float | None = None) -> HistoryResult:
        if self.recording.history_problem:
            raise NoHistory(self.recording.history_problem)
        if self.recording.history is None:
            raise NoHistory(f"there is no history {self.where}: it takes a cluster, or podthaw capture --node --since")
        now = self.estimated_now() or 0
        answers = history_from_recording(self.recording.history, spec, self._scope, now)
        if spec.placements:
            # A recording is of one node, though its pods.json may list the pods of all.
            recorded = {report.node for report in self.recording.history}
            placed = placements_from_pods((pod for pod in self._selected_pods() if pod.spec.node_name in recorded), now)
            answers.placed = [*placed.values(), *placements_from_history(answers.reports, placed)]
        return answers

    def oom_killed(self, since: float | None = None) -> list[tuple[str | None, str]]:
        pods = [pod for uid, pod in self._pods.items() if was_oom_killed(pod, since) and self._selected(uid, pod)]
        return [(pod.metadata.namespace, pod.metadata.name) for pod in pods]

    @cached_property
    def _present(self) -> set[str]:
        """The pods that have a cgroup in the last sample."""
        return set(pod_uids(self.recording.samples[-1])) if self.recording.samples else set()

    @cached_property
    def _node(self) -> str | None:
        """The recorded node: that of the pods whose cgroups are there, or else the only one that is named."""
        present = {self._pods[uid].spec.node_name for uid in self._present if uid in self._pods}
        named = {node.metadata.name for node in self.recording.nodes}
        for candidates in (present, named, {pod.spec.node_name for pod in self._pods.values()}):
            if len(candidates := candidates - {None}) == 1:
                return candidates.pop()
        return None

    def _selected(self, uid: str, pod: Pod | None) -> bool:
        scope = self._scope
        metadata = pod.metadata if pod else None
        names = (uid, metadata.name, metadata.uid) if metadata else (uid,)
        return (
            (scope.pod is None or scope.pod in names)
            and (scope.all_namespaces or scope.namespace in (None, metadata and metadata.namespace))
            and (scope.node is None or scope.node == (pod.spec.node_name if pod else self._node))
            and self._matches(metadata.labels if metadata else {})
        )

    def _require_named_pod(self, uids: set[str]) -> None:
        if self._scope.pod and not any(self._selected(uid, self._pods.get(uid)) for uid in uids):
            hint = " (without pods.json, pods are named by UID)" if self.recording.pods is None else ""
            within = f"in the namespace {self.namespace} " if self.namespace else ""
            raise NoSuchPod(f"there is no pod {self._scope.pod} {within}{self.where}{hint}")

    @cached_property
    def _histories(self) -> dict[str, PodHistory]:
        return _replay(self.recording.samples)

    def _frame(self, uid: str) -> PodFrame | None:
        return PodFrame(self._histories[uid], uid=uid) if uid in self._histories else None

    def nodes(self, with_checks: bool = True) -> list[NodeUsage]:
        trees = self.recording.samples
        if not trees:
            saved = self.recording.node_usages
            return [NodeUsage(Identity(n), NodeSpec(n), saved[n]) for n in saved if self._scope.node in (None, n)]
        name = self._node or THIS_NODE
        if self._node and self._scope.node not in (None, self._node):
            return []
        first_and_last = [trees[0], trees[-1]] if len(trees) > 1 else trees
        samples = [survey_node(tree) for tree in first_and_last]
        load = node_load_of(samples, self._histories)
        status = node_status(samples, load, self._pods.get)
        status.sampled_at = None if (now := self.now()) is None else format_time(now)
        if with_checks:
            pods = {uid: pod for uid, pod in self._pods.items() if pod.spec.node_name == self._node}
            scene = NodeScene(name, samples[-1].at, self.recording.boot_time or 0, pods, self._frame, load)
            for node in self.recording.nodes:
                if node.metadata.name == name:
                    scene = scene._replace(joined_at=unix_seconds(node.metadata.creation_timestamp))
            status = with_recorded_checks(status, trees[-1], scene)
        return [NodeUsage(Identity(name), NodeSpec(name), status)]

    def usages(self) -> list[PodUsage]:
        if not self.recording.samples:
            self._require_named_pod(set(self._pods))
            return [
                unmeasured_usage(pod)
                for uid, pod in self._pods.items()
                if self._selected(uid, pod) and not pod.finished
            ]
        self._require_named_pod(set(self._histories))
        return [self._usage(uid) for uid in self._histories if self._selected(uid, self._pods.get(uid))]

    def _usage(self, uid: str) -> PodUsage:
        history, pod = self._histories[uid], self._pods.get(uid)
        if pod:
            history.note_oom_killed(pod.oom_killed)
        boot_time = self.recording.boot_time if self.now() else None
        status = status_of_frame(PodFrame(history, uid=uid), MessageContext(pod, boot_time, self._pods.get))
        if pod is None:
            return PodUsage(Identity(uid), UsageSpec(uid, self._node), status)
        status.shutdowns = recorded_shutdowns(self.recording.samples, pod, boot_time)
        identity = Identity(pod.metadata.name, namespace=pod.metadata.namespace)
        return PodUsage(identity, UsageSpec(pod.metadata.uid, pod.spec.node_name, pod.workload), status)

    def _pod_name(self, uid: str) -> str | None:
        return self._pods[uid].full_name if uid in self._pods else None

    def _subject(self, uid: str) -> PodOfInterest:
        names = self._pods[uid].container_names if uid in self._pods else {}
        return PodOfInterest(uid, names, self._pod_name(uid), self._pod_name)

    def _node_findings(self) -> list[NodeFinding]:
        return [finding for status in self._recorded_node.values() for finding in status.findings]

    def evidence(self, uids: list[str]) -> dict[str, Evidence]:
        if not self.recording.samples:
            return {}
        subjects = {uid: self._subject(uid) for uid in uids}
        earlier = [read_base_sources(tree, subjects) for tree in self.recording.samples[-2:-1]]
        last = read_sources(self.recording.samples[-1], subjects)
        now = self.now()
        found = {}
        for uid, subject in subjects.items():
            found[uid] = evidence_of(digest(f"{uid}{now}"), uid, subject, earlier[0] if earlier else None, last)
            found[uid].sampled_at = None if now is None else format_time(now)
            found[uid].node_faults = found[uid].node_faults or faults_that_bear_on(uid, self._node_findings())
        return found

    def _bundle(self, uids: list[str]) -> Bundle:
        """`uids` are those in the cgroups' names, which for a static pod is not that of its mirror."""
        bundle = Bundle(self.now(), evidence_node=self._node)
        # That another node's pod has no cgroup here says nothing about it.
        on_the_node = [
            uid for uid in uids if uid in self._present or (self._node and self._pods[uid].spec.node_name == self._node)
        ]
        for uid, evidence in self.evidence(on_the_node).items():
            bundle.evidence[self._pods[uid].metadata.uid if uid in self._pods else uid] = evidence
        for uid in uids:
            if pod := self._pods.get(uid):
                bundle.collect_pod(self._reader, pod)
            elif self.recording.lists_every_pod and "-" in uid and bundle.evidence[uid].task_count:
                bundle.orphans.add(uid)
        return bundle

    def _was_saved_before_it_was_due(self, pod: Pod) -> bool:
        """Saved objects have no clock. But they are from the past, and a kubelet reports every five minutes."""
        reports = any(node.ready and node.has_heartbeat for node in self.recording.nodes)
        saved_at = (self._latest_time or 0) if reports else time.time()
        return (pod.deadline or 0) + STUCK_AFTER_SECONDS > saved_at

    def stuck(self, pods: list[Pod] | None = None) -> list[StuckPod]:
        known = self._present | self._pods.keys()
        self._require_named_pod(known)
        uids = [uid for uid in sorted(known) if self._selected(uid, self._pods.get(uid))]
        uids = [uid for uid in uids if uid not in self._pods or self._pods[uid].deadline is not None]
        bundle = self._bundle(uids)
        items = []
        for uid in uids:
            pod = self._pods.get(uid)
            case = case_of(pod.metadata.uid if pod else uid, bundle)
            if pod:
                if case.overdue_seconds is None:
                    is_due = not self._was_saved_before_it_was_due(pod)
                else:
                    is_due = case.overdue_seconds >= STUCK_AFTER_SECONDS
                is_in_grace = (pod.deadline or 0) > (self.now() or time.time())
                is_stuck = is_due or (bool(self._scope.pod) and not is_in_grace)
            elif self.recording.pods is None or self.recording.lists_every_pod or self._scope.pod:
                is_stuck = case.orphaned or is_stuck_in_the_kernel(case)
            else:
                is_stuck = False
            if is_stuck:
                items.append(as_stuck_pod(examine(case)))
        listed = {item.spec.pod_uid for item in items}
        if not self._scope.pod:
            self.notices += not_yet_stuck_notices(
                sum(self._pods[uid].metadata.uid not in listed for uid in uids if uid in self._pods)
            )
        if any(item.status.phase == Phase.ORPHANED for item in items):
            self.notices.append(
                "A pod counts as orphaned if pods.json lacks it, so save that with kubectl get pods -A."
            )
        return items


class Local(Replay):
    """Answers from this machine, which it records anew for each question."""

    where = "on this machine"

    def __init__(self, scope: Scope) -> None:
        super().__init__(Recording([]), scope)
        self._has_checks = False

    def _sample(self, with_evidence: bool) -> None:
        self.recording = Recording(capture_samples(self._scope.root, 2, _LOCAL_SECONDS, with_evidence))
        self._has_checks = False
        for cached in ("_present", "_histories"):
            self.__dict__.pop(cached, None)

    def usages(self) -> list[PodUsage]:
        self._sample(with_evidence=False)
        return super().usages()

    def nodes(self, with_checks: bool = True) -> list[NodeUsage]:
        if not self.recording.samples:
            self._sample(with_evidence=False)
        if with_checks and not self._has_checks:
            record_checks(self._scope.root, self.recording.samples[-1])
            self._has_checks = True
        return super().nodes(with_checks)

    def _node_findings(self) -> list[NodeFinding]:
        return []  # the checks can take 45 s, so only a question about the node waits for them

    def stuck(self, pods: list[Pod] | None = None) -> list[StuckPod]:
        self._sample(with_evidence=True)
        return super().stuck()
