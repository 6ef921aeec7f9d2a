"""What a rule is given, and what it answers."""

from collections.abc import Iterable
from enum import Enum

from msgspec import Struct

from podthaw.api.pods import Event, Pod
from podthaw.api.stuck import CgroupEvidence, Evidence, Freezer, Neighbour, Stage, TaskEvidence
from podthaw.rules.text import listing
from podthaw.rules.waits import awaits_its_namespace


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


def bears_on_termination(event: Event) -> bool:
    """The events that rules read. Others, such as a failed hook's, can quote commands."""
    return event.reason == "FailedKillPod" or ("unmount" in event.message.lower() and "Hook" not in event.reason)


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
) -> Case:
    """The one way to a Case, so that the operator, the sidecar and a recording judge alike. `now` is wall time."""
    if pod is None:
        return Case(None, evidence)
    own_events = [event for event in events if _is_about(event, pod) and bears_on_termination(event)]
    return Case(pod, evidence, node, own_events, None if now is None or pod.deadline is None else now - pod.deadline)


class Finding(Struct, frozen=True):
    blocker: str
    summary: str
    stage: Stage
    step: str  # a key of its cause's STEPS
    values: dict[str, str] = {}  # for the step's placeholders
    shared_by: str | None = None  # what other pods can be blocked by too, if not the node


def kubelet_at_work(case: Case) -> Pod | None:
    """The pod, if a kubelet should be stopping it. Deleting a mirror pod stops nothing."""
    return None if case.pod is None or case.pod.mirror or case.node_down else case.pod


def past_twice_the_grace(case: Case, pod: Pod, slack: float = 0) -> bool:
    waited = case.evidence.kubelet_waited_seconds if case.evidence else None
    if waited is not None:
        return waited >= 2 * pod.grace_seconds + slack
    return case.overdue_seconds is not None and case.overdue_seconds >= pod.grace_seconds + slack


def within(path: str | None, top: str) -> bool:
    return path is not None and (path == top or path.startswith(top + "/"))


def name_process(process: TaskEvidence | Neighbour) -> str:
    return f"{process.command} (PID {process.pid})" if process.command else f"PID {process.pid}"


def name_processes(tasks: Iterable[TaskEvidence]) -> str:
    """The sandbox's are named only if there are no others."""
    ordered = sorted(tasks, key=lambda task: task.tid == task.pid)
    by_pid = {task.pid: task for task in [task for task in ordered if not task.sandbox] or ordered}
    return listing(name_process(by_pid[pid]) for pid in sorted(by_pid))
