"""The interface of a backend, and what is built on it for all of them alike.

The commands know only `Backend`, so each works on a cluster, on this machine and on a recording. Below the interface are
the helpers that the backends share, and two views of any backend's figures: the present with the pods' states flagged
(`flagged_usages`), and a moment of the past (`PastUsage`).
"""

from collections.abc import Iterable, Sequence
from contextlib import AbstractContextManager
from typing import Any, Protocol

from msgspec.structs import replace

from podthaw.api.history import HistorySpec
from podthaw.api.kinds import Kind
from podthaw.api.record import Condition, Identity, format_time
from podthaw.api.stuck import Phase, StuckPod, StuckSpec, StuckStatus, stuck_pod_name
from podthaw.api.usage import STUCK_TERMINATING, NodeUsage, PodSnapshot, PodUsage, UsageSpec, UsageStatus
from podthaw.bundle.model import Query, Subject
from podthaw.errors import NotFound, UnusableInput
from podthaw.explain.pod_status import state_conditions, with_states
from podthaw.explain.terminating.diagnosis import Examination
from podthaw.explain.terminating.on_record import STUCK_AFTER_SECONDS
from podthaw.history.coverage import Leak
from podthaw.history.query import PAST_WINDOW_SECONDS, usage_at
from podthaw.kube.pods import Pod
from podthaw.reading import Reading
from podthaw.text import count, duration_in_words
from podthaw_cli.backends.history import HistoryResult
from podthaw_cli.scope import Scope
from podthaw_cli.times import local_time, parse_moment

NOT_INSTALLED = "podthaw is not installed, so there is no evidence from the nodes: only what the API says."
NOT_FLAGGED = "Pods that are stuck, crashing or not ready are not flagged here, since that takes the pods' objects."


class Backend(Protocol):
    notices: list[str]  # what the user should know about the answers so far. A command that repeats clears them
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

    def about(self, scope: Scope) -> "Backend":
        """The same cluster or recording, with another selection."""

    def names(self, kind: Kind, namespace: str | None = None, name: str | None = None) -> list[Subject] | None:
        """The objects that exist, whatever the scope, or only those of that name. None if they may not be listed."""

    def lacks_podthaw(self) -> bool:
        """True for a cluster in which podthaw is not installed."""

    def now(self) -> float | None:
        """By the API server's clock, or the recording's. None for a recording that has no clock."""

    def usages(self) -> list[PodUsage]:
        """One for each running pod in scope."""

    def finished(self, since: float) -> list[PodUsage]:
        """One for each pod that ran, has ended since then, and is still there."""

    def unsampled(self) -> list[PodUsage]:
        """One for each pod that runs by its status, and that usages() leaves out."""

    def leaks(self, answers: HistoryResult) -> list[Leak]:
        """Processes that outlived a pod which may have been in scope, even if the user may not see its StuckPod."""

    def past(self, spec: HistorySpec, timeout: float | None = None) -> HistoryResult:
        """The nodes' history. `timeout` shortens the wait for a silent one. Raises NoHistory if it cannot be asked for."""

    def nodes(self, with_checks: bool = True) -> list[NodeUsage]:
        """The figures of the nodes in scope. Empty if the user may not read them. This machine's checks take seconds."""

    def pods(self) -> list[Pod] | None:
        """Those in scope, in any phase. None if they cannot be read, or a recording has no objects."""

    def stuck(self, pods: list[Pod] | None = None) -> list[StuckPod]:
        """`pods` spares it listing those in scope again."""

    def flagged(self) -> dict[str, UsageStatus]:
        """By UID, the fresh status of each pod in scope that has a condition or other trouble. No node is asked."""

    def harm_done_to(self, pod: Pod) -> list[str]:
        """The messages of the Events which say that another pod's remedy harmed this one, and how it recovers."""

    def collect(self, queries: Sequence[Query[Any]]) -> list[Reading[Any]]:
        """A Collector. A list that it has read once is not read again, so a new question takes a new backend."""

    def estimated_now(self) -> float | None:
        """As `now`, but for saved objects the last moment that they tell of."""

    def snapshots(self, moved: bool = False) -> list[PodSnapshot]:
        """`moved` adds those that are kept in podthaw's namespace because their own was deleted."""

    def oom_killed(self, since: float | None = None) -> list[tuple[str | None, str]]:
        """Namespace and name of the pods whose own status tells of an OOM kill."""


class NoSuchPod(NotFound):
    """No pod of that name runs."""


def flagged_by_uid(usages: Iterable[PodUsage]) -> dict[str, UsageStatus]:
    statuses = {usage.spec.pod_uid: usage.status for usage in usages}
    return {
        uid: status
        for uid, status in statuses.items()
        if status.conditions or status.shutdowns or status.checkups or status.node_faults or status.starved
    }


def snapshots_in_scope(
    snapshots: list[PodSnapshot], scope: Scope, namespace: str | None, selected: set[str] | None
) -> list[PodSnapshot]:
    """With a selector, `selected` has the UID and the namespace/name of each pod that it matches. One that is gone has no labels."""

    def is_in_scope(snapshot: PodSnapshot) -> bool:
        """The record of an ending also belongs to the earlier pods that it lists."""
        spec, ending = snapshot.spec, snapshot.status.ending
        places = [(spec.pod_uid, spec.pod_name, spec.node_name)]
        if ending:
            places += [(f"{spec.namespace}/{one.pod_name}", one.pod_name, one.node_name) for one in ending.recent]
        return namespace in (None, spec.namespace, snapshot.metadata.namespace) and any(
            scope.pod in (None, name) and scope.node in (None, node) and (selected is None or identity in selected)
            for identity, name, node in places
        )

    return list(filter(is_in_scope, snapshots))


def not_yet_stuck_notices(pods: int) -> list[str]:
    if not pods:
        return []
    return [f"Left out: {count(pods, 'terminating pod')} not yet {STUCK_AFTER_SECONDS} s overdue. Name one to see it."]


def unmeasured_usage(pod: Pod) -> PodUsage:
    """A PodUsage with no figures."""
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


def require_clock(backend: Backend) -> float:
    """The backend's present time, which a question about the past needs."""
    if (now := backend.now()) is None:
        raise UnusableInput(
            f"there is no history {backend.where}: it takes a cluster, or podthaw capture --node --since"
        )
    return now


def _only_stuck(conditions: list[Condition]) -> list[Condition]:
    return [condition for condition in conditions if condition.type == STUCK_TERMINATING]


def with_pod_states(usage: PodUsage, pod: Pod, now: float | None) -> PodUsage:
    """Flags what the pod's object says is wrong, since the object is newer than any PodUsage."""
    # A published StuckTerminating stays: only the sidecar knows a stuckAfterSeconds that is shorter than the default.
    states = _only_stuck(usage.status.conditions) or state_conditions(pod, now)
    return replace(usage, status=with_states(usage.status, states))


def _shown_without_figures(backend: Backend, in_any_phase: bool) -> list[Pod]:
    now = backend.now()
    return [pod for pod in backend.listed_pods or () if in_any_phase or _only_stuck(state_conditions(pod, now))]


def flagged_usages(backend: Backend, in_any_phase: bool = False) -> list[PodUsage]:
    """The running pods and the stuck ones, whose containers may have ended. `in_any_phase` adds all the others."""
    try:
        usages = backend.usages()
    except UnusableInput as error:
        names_no_running_pod = isinstance(error, NoSuchPod) or backend.is_saved
        if not (names_no_running_pod and _shown_without_figures(backend, in_any_phase)):
            raise
        usages = []
    measured = {usage.spec.pod_uid for usage in usages}
    for pod in _shown_without_figures(backend, in_any_phase):
        if pod.metadata.uid not in measured:
            usages.append(unmeasured_usage(pod))
    now = backend.now()
    pods = {pod.metadata.uid: pod for pod in backend.listed_pods or ()}
    return [
        with_pod_states(usage, pods[uid], now) if (uid := usage.spec.pod_uid) in pods else usage for usage in usages
    ]


class PastUsage:
    """The pods' figures at the moment that --at names, from the history. `first` to `last` can be asked for too."""

    def __init__(self, backend: Backend, scope: Scope, text: str, margin: int = 0) -> None:
        """`margin` is how many seconds before and after that moment are wanted too."""
        now = require_clock(backend)
        self.at = parse_moment("--at", text, now)
        self.first = self.at - margin
        self.last = max(self.at, min(int(now), self.at + margin))
        since = self.first - PAST_WINDOW_SECONDS
        points = self.last - since
        answers = backend.past(HistorySpec(format_time(since), format_time(self.last), points, scope.pod))
        self._pasts = answers.pasts()
        longest = max((usage.status.window_seconds or 0 for usage in self.usages(self.at)), default=0)
        averaged = f", averaged over up to {duration_in_words(longest)}" if longest > 2 * PAST_WINDOW_SECONDS else ""
        backend.notices += [
            f"As of {local_time(self.at)}{averaged}.",
            *answers.notices(since, self.last),
            *answers.late_start(self.at - 60),
        ]

    def usages(self, at: int) -> list[PodUsage]:
        return [usage for node, past in self._pasts if (usage := usage_at(past, node, at))]
