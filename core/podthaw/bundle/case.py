"""A Case is the part of a Bundle that bears on one terminating pod, with the questions that many rules ask of it."""

import re
from collections.abc import Iterable

from msgspec import Struct, field

from podthaw.api.evidence import Holder, MountHelper, NodeFault, PluginProcess, Tracer
from podthaw.api.node_health import KUBELET_UNHEALTHY
from podthaw.api.record import Json
from podthaw.api.stuck import (
    CgroupEvidence,
    Evidence,
    Freezer,
    MountEvidence,
    Neighbour,
    NodeServices,
    TaskEvidence,
)
from podthaw.bundle.model import ApiFacts, Bundle, CsiDriver, NodeState, NodeSummary
from podthaw.kube.objects import Event, ObjectCondition
from podthaw.kube.pods import Pod
from podthaw.node.mount_paths import csi_volume
from podthaw.node.waits import KUBELETS, awaits_its_namespace
from podthaw.reading import value_or
from podthaw.text import listing

_START_REASONS = (
    "FailedMount",
    "FailedAttachVolume",
    "FailedMapVolume",
    "FailedCreatePodSandBox",
    "NetworkNotReady",
    "Pulling",
    "Pulled",
)
# Back-off pulling image "web:1.5"
_PULL = re.compile("Failed to pull image |Back-off pulling image ")
# UnmountVolume.TearDown failed for volume "data" …, but not: Unable to attach or mount volumes: unmounted volumes=[data]
_UNMOUNT = re.compile(r"(?is).{0,80}?(?:unmount(?!ed volumes)|UnmapVolume)")
# failed calling webhook "guard.example.com": failed to call webhook: Post "https://guard.default.svc:443/": …
WEBHOOK_DOWN = re.compile(r'failed calling webhook \\*"([^"\\]+)')
# admission webhook "guard.example.com" denied the request: …
WEBHOOK_DENIES = re.compile(r'admission webhook \\*"([^"\\]+)\\*" denied')
# ValidatingAdmissionPolicy 'keep' with binding 'keep' denied request: …
POLICY_DENIES = re.compile(r"ValidatingAdmissionPolicy '([^']+)'")


class Case(Struct, frozen=True):
    pod: Pod | None = None  # None if the object is gone or was not recorded
    evidence: Evidence | None = None  # None if there is no fresh evidence
    node: NodeState = NodeState.UNKNOWN
    events: list[Event] = []  # those that bear on termination, oldest first
    overdue_seconds: float | None = None
    node_troubles: list[ObjectCondition] = []
    facts: ApiFacts = field(default_factory=ApiFacts)
    node_services: NodeServices | None = None  # as the Node object suggests them
    uid: str = ""
    node_name: str | None = None
    orphaned: bool = False  # its processes have outlived its object

    @classmethod
    def of_evidence(cls, evidence: Evidence | None, uid: str = "", node_name: str | None = None) -> "Case":
        """For questions that the node's evidence answers without the pod's object."""
        return cls(evidence=evidence, uid=uid, node_name=node_name)

    @classmethod
    def of_node(cls, services: NodeServices | None, node_name: str | None = None) -> "Case":
        """For the remedies of a node's daemons, which concern no pod."""
        return cls(node_services=services, node_name=node_name)

    @property
    def now(self) -> float | None:
        deadline = self.pod.deadline if self.pod else None
        return None if deadline is None or self.overdue_seconds is None else deadline + self.overdue_seconds

    @property
    def kubelet_away(self) -> bool:
        """True if the node is down, unless its kubelet says so itself: that kubelet is up, and still stops pods.

        The sidecar sees a dead kubelet well before the Node stops being Ready.
        """
        reported_by_kubelet = any(
            c.type == "Ready" and c.status == "False" and (c.reason or c.message) for c in self.node_troubles
        )
        return self.kubelet_fault is not None or (self.node_down and not reported_by_kubelet)

    @property
    def kubelet_fault(self) -> NodeFault | None:
        return next((fault for fault in self.node_faults if fault.type == KUBELET_UNHEALTHY), None)

    @property
    def nothing_runs(self) -> bool:
        """True if no task is left, not even the sandbox's. Without evidence, the pod's status decides."""
        if self.evidence:
            return self.evidence.task_count == 0
        return self.pod is not None and self.pod.finished

    @property
    def mount_helpers(self) -> list[MountHelper]:
        return self.evidence.mount_helpers if self.evidence else []

    @property
    def network_calls(self) -> list[PluginProcess]:
        return self.evidence.network_calls if self.evidence else []

    @property
    def node_faults(self) -> list[NodeFault]:
        return self.evidence.node_faults if self.evidence else []

    @property
    def stopped_shim(self) -> Neighbour | None:
        return next((s for s in self.evidence.shims if s.state in ("T", "t", "D")), None) if self.evidence else None

    @property
    def hung_unmount(self) -> MountHelper | None:
        """umount takes a volume out of the mount table first, and can then hang while it writes back and disconnects."""
        listed = {mount.path for mount in self.held_mounts}
        return next(
            (h for h in self.mount_helpers if "umount" in h.command and h.mount and h.mount not in listed), None
        )

    @property
    def unplaced_unmount(self) -> MountHelper | None:
        """An unmount that hangs, and whose mount could not be read. It may be any pod's."""
        return next(
            (helper for helper in self.mount_helpers if "umount" in helper.command and helper.mount is None), None
        )

    @property
    def mount_program(self) -> MountHelper | None:
        """A mount or umount that hangs on one of the pod's volumes, or on a path that could not be read."""
        return next((helper for helper in self.mount_helpers if helper.mount or helper.command not in KUBELETS), None)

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
        """True if the evidence shows no task but the sandbox's, which is stopped last."""
        evidence = self.evidence
        return evidence is not None and evidence.task_count == sum(task.sandbox for task in self.tasks)

    @property
    def cold_cgroups(self) -> list[CgroupEvidence]:
        """The cgroups that were frozen or freezing in both samples."""
        return [cgroup for cgroup in self.evidence.cgroups if cgroup.steady] if self.evidence else []

    def held_by_freezer(self, task: TaskEvidence, state: Freezer | None = None) -> bool:
        return any(is_at_or_below(task.cgroup, c.path) and state in (None, c.freezer) for c in self.cold_cgroups)

    @property
    def freezer_origin(self) -> CgroupEvidence | None:
        """The outermost cgroup that was frozen itself and holds a task."""
        some_are_unlisted = self.evidence is not None and self.evidence.task_count != len(self.tasks)
        holding = [
            cgroup
            for cgroup in self.cold_cgroups
            if some_are_unlisted or any(is_at_or_below(task.cgroup, cgroup.path) for task in self.tasks)
        ]
        origins = [cgroup for cgroup in holding if cgroup.self_frozen] or holding
        return min(origins, key=lambda cgroup: len(cgroup.path), default=None)

    @property
    def is_cgroup_v2(self) -> bool:
        return self.evidence is not None and self.evidence.cgroup_version == "v2"

    def driver_of(self, mount: MountEvidence) -> CsiDriver | None:
        return next((driver for driver in self.facts.drivers if driver.volume == csi_volume(mount.path)), None)


class RepairSubject(Struct, frozen=True):
    """The node or the running pod that a PodRelease asks to repair."""

    reference: Json  # for an Event
    annotations: dict[str, str]  # the node's, or the pod's and its namespace's
    pod: Pod | None = None


def tells_of_starting(event: Event) -> bool:
    """True if the Event says what a pod waited for to start. A FailedMount's `unmounted volumes` are not mounted yet."""
    return event.reason in _START_REASONS or (
        event.reason in ("Failed", "BackOff") and bool(_PULL.match(event.message))
    )


def tells_of_stopping(event: Event) -> bool:
    if event.reason == "FailedSync":
        return event.message.startswith("error determining status")
    return event.reason == "FailedKillPod" or bool(_UNMOUNT.match(event.message) and "Hook" not in event.reason)


def bears_on_termination(event: Event) -> bool:
    """True for the Events that rules read. Others, such as a failed hook's or a failed start's, can quote commands."""
    return tells_of_stopping(event) or tells_of_starting(event)


def is_by_admission(message: str) -> bool:
    return any(pattern.search(message) for pattern in (WEBHOOK_DOWN, WEBHOOK_DENIES, POLICY_DENIES))


def case_of(uid: str, bundle: Bundle) -> Case:
    pod, evidence = bundle.pods.get(uid), bundle.evidence.get(uid)
    if pod is None:
        return Case(evidence=evidence, uid=uid, node_name=bundle.evidence_node, orphaned=uid in bundle.orphans)
    node = value_or(bundle.nodes.get(pod.spec.node_name, NodeSummary()), NodeSummary())
    events = filter(bears_on_termination, value_or(bundle.events.get(uid, []), []))
    return Case(
        pod=pod,
        evidence=evidence,
        node=node.state,
        events=sorted(events, key=lambda event: event.last_seen),
        overdue_seconds=None if bundle.now is None or pod.deadline is None else bundle.now - pod.deadline,
        node_troubles=node.troubles,
        facts=bundle.facts.get(uid) or ApiFacts(),
        node_services=node.services,
        uid=uid,
        node_name=pod.spec.node_name or bundle.evidence_node,
    )


def kubelet_at_work(case: Case) -> Pod | None:
    """The pod, if a kubelet should be stopping it. Deleting a mirror pod stops nothing."""
    return None if case.pod is None or case.pod.mirror or case.kubelet_away else case.pod


def kubelet_not_done(case: Case) -> Pod | None:
    """The pod, if its object still waits for a kubelet that is at work."""
    pod = kubelet_at_work(case)
    return pod if pod and pod.spec.node_name and not pod.kubelet_is_done else None


def pod_values(full_name: str) -> dict[str, str]:
    """The placeholders of a next step that names another pod, given as namespace/name."""
    namespace, _, name = full_name.partition("/")
    return {"other_pod": name, "other_namespace": namespace}


def past_twice_the_grace(case: Case, pod: Pod, slack: float = 0) -> bool:
    """True if the kubelet has had twice the grace period, which is the longest that a preStop hook can make it wait."""
    waited = case.evidence.kubelet_waited_seconds if case.evidence else None
    if waited is not None:
        return waited >= 2 * pod.grace_seconds + slack
    return case.overdue_seconds is not None and case.overdue_seconds >= pod.grace_seconds + slack


def is_at_or_below(path: str | None, top: str) -> bool:
    return path is not None and (path == top or path.startswith(top + "/"))


def name_process(process: TaskEvidence | Neighbour | Holder | MountHelper | PluginProcess | Tracer) -> str:
    return f"{process.command} (PID {process.pid})" if process.command else f"PID {process.pid}"


def name_processes(tasks: Iterable[TaskEvidence]) -> str:
    """Lists the tasks' processes for a summary. The sandbox's are named only if there are no others."""
    ordered = sorted(tasks, key=lambda task: task.tid == task.pid)  # main threads last, so that their names win
    workload = [task for task in ordered if not task.sandbox]
    by_pid = {task.pid: task for task in workload or ordered}
    return listing(name_process(by_pid[pid]) for pid in sorted(by_pid))
