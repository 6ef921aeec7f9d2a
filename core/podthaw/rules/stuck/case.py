"""What a rule is given, and what it answers."""

import re
from collections.abc import Iterable
from enum import Enum

from msgspec import Struct, field

from podthaw.api.findings import Holder, MountHelper, Quote, Tracer
from podthaw.api.objects import ApiFacts
from podthaw.api.pods import Event, NodeCondition, Pod
from podthaw.api.stuck import Action, CgroupEvidence, Evidence, Freezer, MountEvidence, Neighbour, Stage, TaskEvidence
from podthaw.rules.text import listing
from podthaw.rules.waits import KUBELETS, awaits_its_namespace

_START_REASONS = (
    "FailedMount",
    "FailedAttachVolume",
    "FailedMapVolume",
    "FailedCreatePodSandBox",
    "NetworkNotReady",
    "Pulling",
    "Pulled",
)
_PULL = re.compile("Failed to pull image |Back-off pulling image ")
_UNMOUNT = re.compile(r"(?is).{0,80}?(?:unmount(?!ed volumes)|UnmapVolume)")


class NodeState(Enum):
    READY = "Ready"
    NOT_READY = "NotReady"
    GONE = "Gone"
    UNKNOWN = "Unknown"

    @classmethod
    def of(cls, ready: bool | None) -> "NodeState":
        """`ready` is None for a node that does not exist."""
        return cls.GONE if ready is None else cls.READY if ready else cls.NOT_READY


class Case(Struct, frozen=True):
    pod: Pod | None = None  # None where the object is gone or was not recorded
    evidence: Evidence | None = None  # None where there is none that is fresh
    node: NodeState = NodeState.UNKNOWN
    events: list[Event] = []
    overdue_seconds: float | None = None
    node_troubles: list[NodeCondition] = []
    facts: ApiFacts = field(default_factory=ApiFacts)

    @property
    def now(self) -> float | None:
        deadline = self.pod.deadline if self.pod else None
        return None if deadline is None or self.overdue_seconds is None else deadline + self.overdue_seconds

    @property
    def kubelet_away(self) -> bool:
        """A kubelet that itself reports its node as not Ready is up, and goes on stopping pods."""
        says_why = any(
            c.type == "Ready" and c.status == "False" and (c.reason or c.message) for c in self.node_troubles
        )
        return self.node_down and not says_why

    @property
    def nothing_runs(self) -> bool:
        """Not even the sandbox. Without evidence, as far as the pod's status tells."""
        if self.evidence:
            return self.evidence.task_count == 0
        return self.pod is not None and self.pod.finished

    @property
    def stopped_shim(self) -> Neighbour | None:
        return next((s for s in self.evidence.shims if s.state in ("T", "t", "D")), None) if self.evidence else None

    @property
    def hung_unmount(self) -> MountHelper | None:
        """umount takes a volume out of the mount table first, and can then hang while it writes back and disconnects."""
        helpers, listed = self.evidence.mount_helpers if self.evidence else [], {m.path for m in self.held_mounts}
        return next((h for h in helpers if "umount" in h.command and h.mount and h.mount not in listed), None)

    @property
    def unplaced_unmount(self) -> MountHelper | None:
        """An unmount that hangs, and whose mount could not be read. It may be any pod's."""
        helpers = self.evidence.mount_helpers if self.evidence else []
        return next((helper for helper in helpers if "umount" in helper.command and helper.mount is None), None)

    @property
    def mount_program(self) -> MountHelper | None:
        """A mount or umount that hangs on one of the pod's volumes, or on a path that could not be read."""
        helpers = self.evidence.mount_helpers if self.evidence else []
        return next((helper for helper in helpers if helper.mount or helper.command not in KUBELETS), None)

    @property
    def shows_nothing_left(self) -> bool:
        """True if the evidence is complete, and has no task, no mount and no hung mount program that may be the pod's."""
        evidence = self.evidence
        if evidence is None or not evidence.complete or evidence.task_count != 0:
            return False
        return not self.held_mounts and self.mount_program is None

    @property
    def held_mounts(self) -> list[MountEvidence]:
        return [mount for mount in self.evidence.mounts if mount.held] if self.evidence else []

    @property
    def node_down(self) -> bool:
        return self.node in (NodeState.NOT_READY, NodeState.GONE)

    @property
    def tasks(self) -> list[TaskEvidence]:
        return self.evidence.tasks if self.evidence else []

    @property
    def live_tasks(self) -> list[TaskEvidence]:
        """The workload's tasks that have not begun to exit."""
        return [
            t
            for t in self.tasks
            if t.state not in "ZX" and not t.sandbox and not awaits_its_namespace(t.wchan, t.stack)
        ]

    @property
    def no_task_left(self) -> bool:
        """Apart from the sandbox's, which is stopped last."""
        evidence = self.evidence
        return evidence is not None and evidence.task_count == sum(task.sandbox for task in self.tasks)

    @property
    def cold_cgroups(self) -> list[CgroupEvidence]:
        return [cgroup for cgroup in self.evidence.cgroups if cgroup.steady] if self.evidence else []

    def held_by_freezer(self, task: TaskEvidence, state: Freezer | None = None) -> bool:
        return any(within(task.cgroup, c.path) and state in (None, c.freezer) for c in self.cold_cgroups)

    def event(self, reason: str, *words: str) -> Event | None:
        """The latest event with this reason whose message has one of the words."""
        matching = (
            e for e in reversed(self.events) if reason in e.reason and any(w in e.message.lower() for w in words)
        )
        return next(matching, None)


def tells_of_starting(event: Event) -> bool:
    """What a pod waited for. The `unmounted volumes` of a FailedMount are those that are not mounted yet."""
    return event.reason in _START_REASONS or (
        event.reason in ("Failed", "BackOff") and bool(_PULL.match(event.message))
    )


def tells_of_stopping(event: Event) -> bool:
    if event.reason == "FailedSync":
        return event.message.startswith("error determining status")
    return event.reason == "FailedKillPod" or bool(_UNMOUNT.match(event.message) and "Hook" not in event.reason)


def bears_on_termination(event: Event) -> bool:
    """The events that rules read. Others, such as a failed hook's or a failed start's, can quote commands."""
    return tells_of_stopping(event) or tells_of_starting(event)


def _is_about(event: Event, pod: Pod) -> bool:
    subject, metadata = event.involved_object, pod.metadata
    if subject.uid is not None:
        return subject.uid == metadata.uid
    return subject.name == metadata.name and subject.namespace in (None, metadata.namespace)


def build_case(
    pod: Pod | None,
    evidence: Evidence | None,
    node: NodeState = NodeState.UNKNOWN,
    events: Iterable[Event] = (),
    now: float | None = None,
    node_troubles: Iterable[NodeCondition] = (),
    facts: ApiFacts | None = None,
) -> Case:
    """The one way to a Case, so that the operator, the sidecar and a recording judge alike. `now` is wall time."""
    if pod is None:
        return Case(None, evidence)
    own_events = [event for event in events if _is_about(event, pod) and bears_on_termination(event)]
    own_events.sort(key=lambda event: event.last_timestamp.timestamp() if event.last_timestamp else 0)
    overdue = None if now is None or pod.deadline is None else now - pod.deadline
    return Case(pod, evidence, node, own_events, overdue, list(node_troubles), facts or ApiFacts())


class Offer(Struct, frozen=True):
    """A remedy that a finding points to. The table of actions has its words."""

    action: Action
    target: str
    values: dict[str, str] = {}  # for those words, and for its executor
    affects: list[str] | None = []  # None where the search did not finish
    whole_node: bool = False


class Finding(Struct, frozen=True):
    blocker: str
    summary: str
    stage: Stage
    step: str  # a key of its cause's STEPS
    values: dict[str, str] = {}  # for the step's placeholders
    shared_by: str | None = None  # what other pods can be blocked by too, if not the node
    quotes: list[Quote] = []  # that it rests on
    may_be_slowness: bool = False  # it shows only that a step is not done yet, which a starved node explains as well
    offers: list[Offer] = []
    step_without_remedy: str = "Unnamed"  # in place of a step that names `podthaw release`, where nothing is offered
    further_step: tuple[str, str] | None = None  # the words that lead to it, such as "Then", and its key


def kubelet_at_work(case: Case) -> Pod | None:
    """The pod, if a kubelet should be stopping it. Deleting a mirror pod stops nothing."""
    return None if case.pod is None or case.pod.mirror or case.kubelet_away else case.pod


def kubelet_not_done(case: Case) -> Pod | None:
    """The pod, if its object still waits for a kubelet that is at work."""
    pod = kubelet_at_work(case)
    return pod if pod and pod.spec.node_name and not pod.kubelet_is_done else None


def pod_values(full_name: str) -> dict[str, str]:
    """For a step that names another pod."""
    namespace, _, name = full_name.partition("/")
    return {"other_pod": name, "other_namespace": namespace}


def past_twice_the_grace(case: Case, pod: Pod, slack: float = 0) -> bool:
    waited = case.evidence.kubelet_waited_seconds if case.evidence else None
    if waited is not None:
        return waited >= 2 * pod.grace_seconds + slack
    return case.overdue_seconds is not None and case.overdue_seconds >= pod.grace_seconds + slack


def within(path: str | None, top: str) -> bool:
    return path is not None and (path == top or path.startswith(top + "/"))


def name_process(process: TaskEvidence | Neighbour | Holder | MountHelper | Tracer) -> str:
    return f"{process.command} (PID {process.pid})" if process.command else f"PID {process.pid}"


def name_processes(tasks: Iterable[TaskEvidence]) -> str:
    """The sandbox's are named only if there are no others."""
    ordered = sorted(tasks, key=lambda task: task.tid == task.pid)
    by_pid = {task.pid: task for task in [task for task in ordered if not task.sandbox] or ordered}
    return listing(name_process(by_pid[pid]) for pid in sorted(by_pid))
