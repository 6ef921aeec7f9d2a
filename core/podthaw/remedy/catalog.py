"""Every action, one entry each. What is not here is never done."""

from collections.abc import Callable, Collection, Mapping
from enum import Enum
from typing import Any, NamedTuple, get_args

from msgspec.structs import replace

from podthaw.api.config import AutomaticAction, Remediation
from podthaw.api.stuck import Action, ActionRecord, Cause, Safety, StuckStatus
from podthaw.bundle.case import Case, within

NO_SAFE_ACTION = "podthaw has no safe action for this cause."


class Program(Enum):
    SIDECAR = "sidecar"
    OPERATOR = "operator"


class Proof(NamedTuple):
    holds: Callable[[Case, Safety], bool]  # given the verdict on force deletion
    otherwise: str = NO_SAFE_ACTION


class OptIn(NamedTuple):
    given: Callable[[Case, Remediation], bool]
    otherwise: str


class ActionEntry(NamedTuple):
    action: Action
    carried_out_by: Program
    causes: Collection[Cause]
    target: Callable[[Case, Remediation], tuple[str, ...]] | None  # None where only a finding can name it
    proof: Proof
    opt_in: OptIn | None  # None for what podthaw does by default
    doing: str
    destroys: str
    remedy: str = "act on the pod"  # completes "Remedy:". Here and below, the target's placeholders are filled in
    by_hand: str | Mapping[str, str] | None = None  # a mapping goes by the UnmountMethod
    awaits_grace: bool = True  # it could cut short a graceful shutdown
    on_the_pod: bool = True  # False for a target that several pods can wait for, which one action frees


def _the_pod(case: Case, config: Remediation) -> tuple[str, ...]:
    return (case.pod.metadata.uid,) if case.pod else ()


def _removable_finalizers(case: Case, config: Remediation) -> tuple[str, ...]:
    return (
        tuple(name for name in case.pod.metadata.finalizers if name in config.removable_finalizers) if case.pod else ()
    )


def _thawable(case: Case, verdict: Safety) -> bool:
    """podthaw thaws only what lies at or below the pod, which does no good under a frozen ancestor."""
    cold = case.cold_cgroups
    own = [cgroup for cgroup in cold if cgroup.self_frozen and not cgroup.ancestor]
    return bool(own) and all(any(within(cgroup.path, top.path) for top in own) for cgroup in cold)


def _some_orphan_can_be_killed(case: Case, verdict: Safety) -> bool:
    """Not where each has had its SIGKILL, and waits for something else."""
    tasks = case.live_tasks or [task for task in case.tasks if task.state not in "ZX"]
    return case.pod is None and (_thawable(case, verdict) or any(not task.kill_pending for task in tasks))


_FORCE_IS_NO_ANSWER = {Cause.FROZEN, Cause.FREEZING, Cause.FINALIZER, Cause.ADMISSION_BLOCKED, Cause.NODE_OVERLOADED}
_NOTHING_IS_LEFT = Proof(lambda case, verdict: verdict == Safety.SAFE)

_BY_THE_FINDING = Proof(lambda case, verdict: True)
_NEVER = OptIn(lambda case, config: False, "It can reach other pods, so it takes a PodRelease.")


def _if_listed(action: Action) -> OptIn:
    return OptIn(lambda case, config: action in config.automatic, f"{action} is not in remediation.automatic.")


def _on_the_node(action: Action, causes: Collection[Cause], **more: Any) -> ActionEntry:
    """For a target that the cause's finding offers."""
    opt_in = _if_listed(action) if action in get_args(AutomaticAction) else _NEVER
    return ActionEntry(action, Program.SIDECAR, causes, None, _BY_THE_FINDING, opt_in, **more)


# Least destructive first.
_ENTRIES = (
    _on_the_node(
        Action.RESUME_PROCESS,
        {Cause.NOT_KILLED, Cause.UNREAPED, Cause.RUNTIME_STUCK, Cause.RUNTIME_DOWN, Cause.NODE_UNREACHABLE},
        doing="Resuming the stopped process.",
        destroys="Nothing.",
        remedy="resume {process} on {node}",
        by_hand="kill -CONT {pid}",
        awaits_grace=False,
        on_the_pod=False,
    ),
    _on_the_node(
        Action.LIFT_LIMITS,
        {Cause.STARVED},
        doing="Lifting the limits of the killed tasks.",
        destroys="Nothing.",
        remedy="lift the CPU and memory limits of the pod's cgroups whose tasks are all killed",
        by_hand=(
            "cd {top}{cgroup} && while pwd | grep -q {uid_start}; do echo {none} | tee $(echo {files}); cd ..; done"
        ),
        awaits_grace=False,
    ),
    _on_the_node(
        Action.UNFREEZE_FILESYSTEM,
        {Cause.BLOCKED_IO},
        doing="Unfreezing the filesystem.",
        destroys="Any snapshot or backup that is being taken of it.",
        remedy="unfreeze the filesystem of {mount} on {node}",
        by_hand="fsfreeze --unfreeze {mount}",
        awaits_grace=False,
        on_the_pod=False,
    ),
    _on_the_node(
        Action.RESUME_DEVICE,
        {Cause.BLOCKED_IO},
        doing="Resuming the device.",
        destroys="Any snapshot, backup or resize for which it was suspended.",
        remedy="resume the device {device} on {node}",
        by_hand="dmsetup resume {device}",
        awaits_grace=False,
        on_the_pod=False,
    ),
    _on_the_node(
        Action.KILL_HOOK,
        {Cause.HOOK_RUNNING},
        doing="Killing the hook.",
        destroys="The hook's work, and that of any other command that exec started in its container.",
        remedy="kill the {hook} hook of container {container}, whose application then gets its SIGTERM",
        by_hand="kill -9 {pid} $(pgrep -P {pid})",
    ),
    _on_the_node(
        Action.KILL_TRACER,
        {Cause.TRACED},
        doing="Killing the tracer.",
        destroys="The tracer and its debugging session.",
        remedy="kill the tracer, {process}, on {node}",
        by_hand="kill -9 {pid}",
        on_the_pod=False,
    ),
    _on_the_node(
        Action.KILL_HOLDER,
        {Cause.VOLUME_UNMOUNT},
        doing="Killing the process that holds the mount.",
        destroys="That process and its unsaved state.",
        remedy="kill the holder, {process}, on {node}",
        by_hand="kill -9 {pid}",
        on_the_pod=False,
    ),
    _on_the_node(
        Action.REMOVE_SANDBOX,
        {Cause.RUNTIME_STUCK},
        doing="Removing the pod's sandbox from the runtime.",
        destroys="The runtime's records of the pod, and its containers' writable layers.",
        remedy="stop and remove the pod's sandbox through the runtime on {node}",
        by_hand="crictl rmp --force $(crictl pods -q --label io.kubernetes.pod.uid={uid})",
    ),
    _on_the_node(
        Action.RESTART_SERVICE,
        {Cause.RUNTIME_DOWN, Cause.RUNTIME_STUCK, Cause.KUBELET_STUCK, Cause.VOLUME_UNMOUNT, Cause.NODE_UNREACHABLE},
        doing="Restarting the service.",
        destroys="The node's open exec, log and port-forward streams.",
        remedy="restart {unit} on {node}",
        by_hand="systemctl restart {unit}",
        awaits_grace=False,
        on_the_pod=False,
    ),
    _on_the_node(
        Action.UNMOUNT,
        {Cause.VOLUME_UNMOUNT},
        doing="Unmounting the volume.",
        destroys="Data that a dead server has not taken.",
        remedy="unmount {mount} on {node}",
        by_hand={"plain": "umount {mount}", "force": "umount -c -i -f -l {mount}", "abandon": "kill -9 {pid}"},
    ),
    _on_the_node(
        Action.ABORT_FUSE,
        {Cause.BLOCKED_IO},
        doing="Aborting the FUSE connection.",
        destroys="Unwritten data on the mount, which then fails for every pod until it is mounted anew and the pod recreated.",
        remedy="abort the FUSE connection of {mount} on {node}",
        by_hand="echo 1 > /sys/fs/fuse/connections/{connection}/abort",
        on_the_pod=False,
    ),
    ActionEntry(
        Action.KILL_AND_THAW,
        carried_out_by=Program.SIDECAR,
        causes={Cause.FROZEN, Cause.FREEZING},
        target=_the_pod,
        proof=Proof(
            _thawable, "podthaw thaws only a frozen cgroup at or below the pod, and that is not what holds it."
        ),
        opt_in=None,
        doing="Killing the pod's tasks, then thawing its cgroups.",
        destroys="The frozen processes and their unsaved state.",
        remedy="kill the pod's tasks on {node}, then thaw its cgroups",
        by_hand="find {folder} -name cgroup.procs -exec cat '{{}}' + | xargs kill -9; echo {thawed} > {file}",
    ),
    ActionEntry(
        Action.KILL,
        carried_out_by=Program.SIDECAR,
        causes={Cause.NOT_KILLED, Cause.HOOK_RUNNING, Cause.NEVER_STARTED},
        target=_the_pod,
        proof=Proof(lambda case, verdict: bool(case.live_tasks)),
        opt_in=OptIn(lambda case, config: config.kills_unkilled, "remediation.killUnkilled is off."),
        doing="Killing the tasks that the kubelet has not killed.",
        destroys="The processes' unsaved state, and the work of a hook that still runs.",
        remedy="kill the pod's tasks on {node}",
        by_hand="echo {pids} | xargs kill -9",
    ),
    ActionEntry(
        Action.KILL_ORPHANS,
        carried_out_by=Program.SIDECAR,
        causes=set(Cause),
        target=_the_pod,
        proof=Proof(_some_orphan_can_be_killed),
        opt_in=OptIn(lambda case, config: False, "The pod may still serve or shut down, so it takes a PodRelease."),
        doing="Killing the processes that outlived the pod.",
        destroys="The processes' unsaved state, and a shutdown that is still under way.",
        remedy="kill the processes that outlived the pod on {node}",
        by_hand="find /sys/fs/cgroup -name cgroup.procs -path {uid_pattern} -exec cat '{{}}' + | xargs kill -9",
        awaits_grace=False,
    ),
    ActionEntry(
        Action.REMOVE_FINALIZERS,
        carried_out_by=Program.OPERATOR,
        causes={Cause.FINALIZER},
        target=_removable_finalizers,
        proof=_NOTHING_IS_LEFT,
        opt_in=OptIn(
            lambda case, config: bool(_removable_finalizers(case, config)),
            "No finalizer of the pod is in remediation.removableFinalizers.",
        ),
        doing="Removing finalizers.",
        destroys="The chance of the clean-up that each finalizer stands for.",
        remedy="remove the finalizer {target}",
        by_hand="kubectl patch pod {pod} -n {namespace} -p {patch}",
    ),
    ActionEntry(
        Action.FORCE_DELETE,
        carried_out_by=Program.OPERATOR,
        causes=set(Cause) - _FORCE_IS_NO_ANSWER,
        target=_the_pod,
        proof=_NOTHING_IS_LEFT,
        opt_in=OptIn(lambda case, config: config.force_deletes, "remediation.forceDelete is off."),
        doing="Force-deleting the pod, of which nothing is left.",
        destroys="The pod's object, and with it the kubelet's last word on the pod.",
        remedy="force-delete the pod, of which nothing is left",
        by_hand="kubectl delete pod {pod} -n {namespace} --force",
    ),
)

ACTIONS: dict[str, ActionEntry] = {entry.action: entry for entry in _ENTRIES}


def actions_of(program: Program) -> dict[str, ActionEntry]:
    return {name: entry for name, entry in ACTIONS.items() if entry.carried_out_by is program}


NODE_ACTIONS = tuple(actions_of(Program.SIDECAR))


def _is_the_sidecars(action: ActionRecord) -> bool:
    return action.action in NODE_ACTIONS and not action.refused_by_operator


def operators_part(status: StuckStatus) -> StuckStatus:
    return replace(status, evidence=None, actions=[a for a in status.actions if not _is_the_sidecars(a)])


def sidecars_part(status: StuckStatus) -> StuckStatus:
    return StuckStatus(evidence=status.evidence, actions=[a for a in status.actions if _is_the_sidecars(a)])
