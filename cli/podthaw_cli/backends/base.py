"""MERGED"""

from collections.abc import Sequence
from contextlib import AbstractContextManager
from typing import Protocol

from msgspec.structs import replace

from podthaw.api.history import HistorySpec
from podthaw.api.record import Condition, Identity, format_time
from podthaw.api.stuck import Phase, StuckPod, StuckSpec, StuckStatus, stuck_pod_name
from podthaw.api.usage import STUCK_TERMINATING, NodeUsage, PodSnapshot, PodUsage, UsageSpec
from podthaw.bundle.model import ObjectReader
from podthaw.errors import UnusableInput
from podthaw.explain.pod_status import state_conditions, with_states
from podthaw.explain.pods import STUCK_AFTER_SECONDS
from podthaw.explain.terminating.diagnosis import Examination
from podthaw.history.coverage import Leak
from podthaw.history.query import WINDOW_SECONDS, usage_at
from podthaw.kube.pods import Pod
from podthaw.text import count, length_of_time
from podthaw_cli.backends.history import Answers
from podthaw_cli.scope import Scope
from podthaw_cli.times import local, parse_moment

# MERGED: What the commands read from: the cluster, this machine or a recording.


class Source(Protocol):
    notices: list[str]  # what the user should know about the answers so far; a caller that repeats clears them
    where: str  # completes "No pods ..."
    namespace: str | None  # None for all
    is_saved: bool
    is_team: bool  # the user may not read StuckPods, and is given no step that takes an administrator. Set by stuck()
    listed_pods: list[Pod] | None  # in scope and in any phase, as of the last usages(); None if a recording has none
    unread: Sequence[str]  # why pods may be missing from a recording

    @property
    def home(self) -> str:
        """podthaw's own namespace."""

    def explaining(self) -> AbstractContextManager[None]:
        """Turns a failure to read into one line that says what to do."""

    def about(self, scope: Scope) -> "Source":
        """The same cluster or recording, with another selection."""

    def has_pod(self, full_name: str) -> bool:
        """Whether it takes this NAMESPACE/NAME for a pod's name, as only a recording does."""

    def now(self) -> float | None: ...

    def usages(self) -> list[PodUsage]: ...

    def finished(self, since: float) -> list[PodUsage]:
        """One for each pod that ran, has ended since then, and is still there."""

    def unsampled(self) -> list[PodUsage]:
        """One for each pod that runs by its status, and that usages() leaves out."""

    def leaks(self, answers: Answers) -> list[Leak]:
        """Those that may be of the namespace in scope, whether or not stuck() may show them."""

    def past(self, spec: HistorySpec) -> Answers:
        """Raises NoHistory where there is none to ask for."""

    def nodes(self) -> list[NodeUsage]:
        """Those in scope, as far as the user may read them."""

    def stuck(self) -> list[StuckPod]: ...

    def harm_done_to(self, pod: Pod) -> list[str]:
        """What another pod's remedy has done to this one, and how it recovers, for as long as the Events last."""

    def objects(self) -> ObjectReader: ...

    def terminating_namespaces(self) -> list[str]: ...

    def snapshots(self, moved: bool = False) -> list[PodSnapshot]: ...

    def oom_killed(self, since: float | None = None) -> list[tuple[str | None, str]]:
        """Namespace and name of the pods whose own status tells of an OOM kill."""


# MERGED: Builds the records that the command line has not been given.


class NoSuchPod(UnusableInput):
    """No pod of that name runs."""


def not_yet_stuck(pods: int) -> list[str]:
    notice = f"Left out: {count(pods, 'terminating pod')} not yet {STUCK_AFTER_SECONDS} s overdue. Name one to see it."
    return [notice] if pods else []


def unmeasured(pod: Pod) -> PodUsage:
    identity = Identity(pod.metadata.name, namespace=pod.metadata.namespace)
    return PodUsage(identity, UsageSpec(pod.metadata.uid, pod.spec.node_name, pod.workload))


def has_finished_since(pod: Pod, since: float) -> bool:
    return pod.finished and (pod.finished_at or since) >= since and any(status.ever_ran for status in pod.statuses)


def was_oom_killed(pod: Pod, since: float | None) -> bool:
    kills = [ending for status in pod.statuses for ending in status.endings if ending.reason == "OOMKilled"]
    return any(since is None or kill.finished_at is None or kill.finished_at.timestamp() >= since for kill in kills)


def as_stuck_pod(examination: Examination) -> StuckPod:
    """The record that the operator would write."""
    case, finding, diagnosis = examination
    node = case.pod.spec.node_name if case.pod else case.node_name
    spec = StuckSpec(finding.subject.name, case.uid, finding.subject.namespace, node)
    status = StuckStatus(Phase.ORPHANED if case.orphaned else Phase.STUCK, diagnosis=diagnosis, evidence=case.evidence)
    return StuckPod(Identity(stuck_pod_name(spec.namespace, spec.pod_name, spec.pod_uid)), spec, status)


# MERGED: The pods' figures, with what their own objects say is wrong. The objects are newer than any PodUsage.

NOT_FLAGGED = "Pods that are stuck, crashing or not ready are not flagged here, since that takes the pods' objects."


def _stuck(conditions: list[Condition]) -> list[Condition]:
    return [condition for condition in conditions if condition.type == STUCK_TERMINATING]


def flagged(usage: PodUsage, pod: Pod, now: float | None) -> PodUsage:
    # Only the sidecar knows a stuckAfterSeconds that is shorter than the default.
    states = _stuck(usage.status.conditions) or state_conditions(pod, now)
    return replace(usage, status=with_states(usage.status, states))


def _unmeasured_but_shown(source: Source, in_any_phase: bool) -> list[Pod]:
    now = source.now()
    return [pod for pod in source.listed_pods or () if in_any_phase or _stuck(state_conditions(pod, now))]


def flagged_usages(source: Source, in_any_phase: bool = False) -> list[PodUsage]:
    """The running pods and the stuck ones, whose containers may have ended. `in_any_phase` adds all the others."""
    try:
        usages = source.usages()
    except UnusableInput as error:
        names_no_running_pod = isinstance(error, NoSuchPod) or source.is_saved
        if not (names_no_running_pod and _unmeasured_but_shown(source, in_any_phase)):
            raise
        usages = []
    measured = {usage.spec.pod_uid for usage in usages}
    usages += [unmeasured(p) for p in _unmeasured_but_shown(source, in_any_phase) if p.metadata.uid not in measured]
    now, pods = source.now(), {pod.metadata.uid: pod for pod in source.listed_pods or ()}
    return [flagged(usage, pod, now) if (pod := pods.get(usage.spec.pod_uid)) else usage for usage in usages]


# MERGED: The pods as they were at a moment of the past.


def present_of(source: Source) -> float:
    if (now := source.now()) is None:
        raise UnusableInput(
            f"there is no history {source.where}: it takes a cluster, or podthaw capture --node --since"
        )
    return now


class Earlier:
    def __init__(self, source: Source, scope: Scope, text: str, margin: int = 0) -> None:
        """`margin` is how many seconds before and after it are wanted too."""
        now = present_of(source)
        self.at = parse_moment("--at", text, now)
        self.first, self.last = self.at - margin, max(self.at, min(int(now), self.at + margin))
        since, points = self.first - WINDOW_SECONDS, self.last - self.first + WINDOW_SECONDS
        answers = source.past(HistorySpec(format_time(since), format_time(self.last), points, scope.pod))
        self._pasts = answers.pasts()
        longest = max((usage.status.window_seconds or 0 for usage in self.usages(self.at)), default=0)
        averaged = f", averaged over up to {length_of_time(longest)}" * (longest > 2 * WINDOW_SECONDS)
        source.notices += [
            f"As of {local(self.at)}{averaged}.",
            *answers.notices(since, self.last),
            *answers.late_start(self.at - 60),
        ]

    def usages(self, at: int) -> list[PodUsage]:
        return [usage for node, past in self._pasts if (usage := usage_at(past, node, at))]
