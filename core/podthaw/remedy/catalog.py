"""Every action that podthaw can take, one entry each. What is not here is never done.

An action becomes a remedy of a finding if its entry lists the cause and its proof holds: see `allowed_remedies`. Whether
podthaw then carries it out by itself is for `policy` to say, from the entry's opt-in, and `approval` does the same for
a PodRelease. The operator asks all of this before it requests an action, and the sidecar again before it acts.
"""

from collections.abc import Callable, Collection, Mapping, Sequence
from enum import Enum
from typing import Any, NamedTuple, get_args

from msgspec.structs import replace

from podthaw.api.config import AutomaticAction, Remediation
from podthaw.api.stuck import Action, ActionRecord, Cause, Freezer, Safety, StuckStatus
from podthaw.bundle.case import Case, is_at_or_below
from podthaw.remedy.model import PodTarget, Remedy, UnmountMethod

NO_SAFE_ACTION = "podthaw has no safe action for this cause."
_FREEZER_STATES = {Cause.FROZEN: Freezer.FROZEN, Cause.FREEZING: Freezer.FREEZING}


class Component(Enum):
    SIDECAR = "sidecar"
    OPERATOR = "operator"


class Proof(NamedTuple):
    """What the evidence must show before an action is allowed."""

    holds: Callable[[Case, Safety], bool]  # given the verdict on force deletion
    otherwise: str = NO_SAFE_ACTION  # what the user is told if it does not hold


class OptIn(NamedTuple):
    """The setting that lets podthaw take an action without a PodRelease."""

    given: Callable[[Case, Remediation], bool]
    otherwise: str  # what the user is told if it is not given


class ActionEntry(NamedTuple):
    action: Action
    carried_out_by: Component
    causes: Collection[Cause]
    # True if it acts on all of the pod's tasks or on its object, and so needs no rule to suggest it.
    # False if it acts on one thing on the node, such as a process or a mount, which a rule has to name.
    acts_on_whole_pod: bool
    proof: Proof
    opt_in: OptIn | None  # None for what podthaw does by default
    doing: str  # the message while it is under way
    destroys: str
    summary: str  # completes "Remedy:". Here and in `by_hand`, the target's placeholders are filled in
    by_hand: str | Mapping[UnmountMethod, str]
    awaits_grace: bool = True  # True if it could cut short a graceful shutdown
    target_is_per_pod: bool = (
        True  # False if several pods can wait for the same target, so that one action frees them all
    )


def removable_finalizers(case: Case, config: Remediation) -> tuple[str, ...]:
    """Those of the pod's finalizers that the configuration lets podthaw remove by itself."""
    if case.pod is None:
        return ()
    return tuple(name for name in case.pod.metadata.finalizers if name in config.removable_finalizers)


def _thawable(case: Case, verdict: Safety) -> bool:
    """podthaw thaws only what lies at or below the pod, which does no good under a frozen ancestor."""
    cold = case.cold_cgroups
    own = [cgroup for cgroup in cold if cgroup.self_frozen and not cgroup.ancestor]
    return bool(own) and all(any(is_at_or_below(cgroup.path, top.path) for top in own) for cgroup in cold)


def _some_orphan_can_be_killed(case: Case, verdict: Safety) -> bool:
    """False if every task has had its SIGKILL already, and waits for something other than a thaw."""
    tasks = case.live_tasks or [task for task in case.tasks if task.state not in "ZX"]
    return case.pod is None and (_thawable(case, verdict) or any(not task.kill_pending for task in tasks))


_FORCE_DOES_NOT_HELP = {Cause.FROZEN, Cause.FREEZING, Cause.FINALIZER, Cause.ADMISSION_BLOCKED, Cause.NODE_OVERLOADED}
_NOTHING_IS_LEFT = Proof(lambda case, verdict: verdict == Safety.SAFE)

_PROVEN_BY_THE_RULE = Proof(lambda case, verdict: True)
_NEVER_AUTOMATIC = OptIn(lambda case, config: False, "It can reach other pods, so it takes a PodRelease.")


def _if_listed(action: Action) -> OptIn:
    return OptIn(lambda case, config: action in config.automatic, f"{action} is not in remediation.automatic.")


def _on_the_node(action: Action, causes: Collection[Cause], **more: Any) -> ActionEntry:
    """An action on one thing on the node, which a rule has to suggest."""
    opt_in = _if_listed(action) if action in get_args(AutomaticAction) else _NEVER_AUTOMATIC
    return ActionEntry(
        action, Component.SIDECAR, causes, acts_on_whole_pod=False, proof=_PROVEN_BY_THE_RULE, opt_in=opt_in, **more
    )


# Least destructive first.
_ENTRIES = (
    _on_the_node(
        Action.RESUME_PROCESS,
        {Cause.NOT_KILLED, Cause.UNREAPED, Cause.RUNTIME_STUCK, Cause.RUNTIME_DOWN, Cause.NODE_UNREACHABLE},
        doing="Resuming the stopped process.",
        destroys="Nothing.",
        summary="resume {process} on {node}",
        by_hand="kill -CONT {pid}",
        awaits_grace=False,
        target_is_per_pod=False,
    ),
    _on_the_node(
        Action.THAW,
        (),  # it is only a repair: a pod that is being deleted must not run again
        doing="Thawing.",
        destroys="Any backup, checkpoint or migration for which it was frozen.",
        summary="thaw {frozen} on {node}",
        by_hand="echo {thawed} > {file}",
        awaits_grace=False,
    ),
    _on_the_node(
        Action.LIFT_LIMITS,
        {Cause.STARVED},
        doing="Lifting the limits of the killed tasks.",
        destroys="Nothing.",
        summary="lift the CPU and memory limits of the pod's cgroups whose tasks are all killed",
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
        summary="unfreeze the filesystem of {mount} on {node}",
        by_hand="fsfreeze --unfreeze {mount}",
        awaits_grace=False,
        target_is_per_pod=False,
    ),
    _on_the_node(
        Action.RESUME_DEVICE,
        {Cause.BLOCKED_IO},
        doing="Resuming the device.",
        destroys="Any snapshot, backup or resize for which it was suspended.",
        summary="resume the device {device} on {node}",
        by_hand="dmsetup resume {device}",
        awaits_grace=False,
        target_is_per_pod=False,
    ),
    _on_the_node(
        Action.KILL_HOOK,
        {Cause.HOOK_RUNNING},
        doing="Killing the hook.",
        destroys="The hook's work, and that of any other command that exec started in its container.",
        summary="kill the {hook} hook of container {container}, whose application then gets its SIGTERM",
        by_hand="kill -9 {pid} $(pgrep -P {pid})",
    ),
    _on_the_node(
        Action.KILL_TRACER,
        {Cause.TRACED},
        doing="Killing the tracer.",
        destroys="The tracer and its debugging session.",
        summary="kill the tracer, {process}, on {node}",
        by_hand="kill -9 {pid}",
        target_is_per_pod=False,
    ),
    _on_the_node(
        Action.KILL_HOLDER,
        {Cause.VOLUME_UNMOUNT},
        doing="Killing the process that holds the mount.",
        destroys="That process and its unsaved state.",
        summary="kill the holder, {process}, on {node}",
        by_hand="kill -9 {pid}",
        target_is_per_pod=False,
    ),
    _on_the_node(
        Action.REMOVE_SANDBOX,
        {Cause.RUNTIME_STUCK},
        doing="Removing the pod's sandbox from the runtime.",
        destroys="The runtime's records of the pod, and its containers' writable layers.",
        summary="stop and remove the pod's sandbox through the runtime on {node}",
        by_hand="crictl rmp --force $(crictl pods -q --label io.kubernetes.pod.uid={uid})",
    ),
    _on_the_node(
        Action.RESTART_SERVICE,
        {Cause.RUNTIME_DOWN, Cause.RUNTIME_STUCK, Cause.KUBELET_STUCK, Cause.VOLUME_UNMOUNT, Cause.NODE_UNREACHABLE},
        doing="Restarting the service.",
        destroys="The node's open exec, log and port-forward streams.",
        summary="{verb} {unit} on {node}",
        by_hand="systemctl restart {unit}",
        awaits_grace=False,
        target_is_per_pod=False,
    ),
    _on_the_node(
        Action.UNMOUNT,
        {Cause.VOLUME_UNMOUNT},
        doing="Unmounting the volume.",
        destroys="Data that a dead server has not taken.",
        summary="unmount {mount} on {node}",
        by_hand={
            UnmountMethod.PLAIN: "umount {mount}",
            UnmountMethod.FORCE: "umount -c -i -f -l {mount}",
            UnmountMethod.ABANDON: "kill -9 {pid}",
        },
    ),
    _on_the_node(
        Action.ABORT_FUSE,
        {Cause.BLOCKED_IO},
        doing="Aborting the FUSE connection.",
        destroys="Unwritten data on the mount, which then fails for every pod until it is mounted anew and the pod recreated.",
        summary="abort the FUSE connection of {mount} on {node}",
        by_hand="echo 1 > /sys/fs/fuse/connections/{connection}/abort",
        target_is_per_pod=False,
    ),
    ActionEntry(
        Action.KILL_AND_THAW,
        carried_out_by=Component.SIDECAR,
        causes={Cause.FROZEN, Cause.FREEZING},
        acts_on_whole_pod=True,
        proof=Proof(
            _thawable, "podthaw thaws only a frozen cgroup at or below the pod, and that is not what holds it."
        ),
        opt_in=None,
        doing="Killing the pod's tasks, then thawing its cgroups.",
        destroys="The frozen processes and their unsaved state.",
        summary="kill the pod's tasks on {node}, then thaw its cgroups",
        by_hand="find {folder} -name cgroup.procs -exec cat '{{}}' + | xargs kill -9; echo {thawed} > {file}",
    ),
    ActionEntry(
        Action.KILL,
        carried_out_by=Component.SIDECAR,
        causes={Cause.NOT_KILLED, Cause.HOOK_RUNNING, Cause.NEVER_STARTED},
        acts_on_whole_pod=True,
        proof=Proof(lambda case, verdict: bool(case.live_tasks)),
        opt_in=OptIn(lambda case, config: config.kills_unkilled, "remediation.killUnkilled is off."),
        doing="Killing the tasks that the kubelet has not killed.",
        destroys="The processes' unsaved state, and the work of a hook that still runs.",
        summary="kill the pod's tasks on {node}",
        by_hand="echo {pids} | xargs kill -9",
    ),
    ActionEntry(
        Action.KILL_ORPHANS,
        carried_out_by=Component.SIDECAR,
        causes=set(Cause),
        acts_on_whole_pod=True,
        proof=Proof(_some_orphan_can_be_killed),
        opt_in=OptIn(lambda case, config: False, "The pod may still serve or shut down, so it takes a PodRelease."),
        doing="Killing the processes that outlived the pod.",
        destroys="The processes' unsaved state, and a shutdown that is still under way.",
        summary="kill the processes that outlived the pod on {node}",
        by_hand="find /sys/fs/cgroup -name cgroup.procs -path {uid_pattern} -exec cat '{{}}' + | xargs kill -9",
        awaits_grace=False,
    ),
    ActionEntry(
        Action.REMOVE_FINALIZERS,
        carried_out_by=Component.OPERATOR,
        causes={Cause.FINALIZER},
        acts_on_whole_pod=True,
        proof=_NOTHING_IS_LEFT,
        opt_in=OptIn(
            lambda case, config: bool(removable_finalizers(case, config)),
            "No finalizer of the pod is in remediation.removableFinalizers.",
        ),
        doing="Removing finalizers.",
        destroys="The chance of the clean-up that each finalizer stands for.",
        summary="remove the finalizer {target}",
        by_hand="kubectl patch pod {pod} -n {namespace} -p {patch}",
    ),
    ActionEntry(
        Action.FORCE_DELETE,
        carried_out_by=Component.OPERATOR,
        causes=set(Cause) - _FORCE_DOES_NOT_HELP,
        acts_on_whole_pod=True,
        proof=_NOTHING_IS_LEFT,
        opt_in=OptIn(lambda case, config: config.force_deletes, "remediation.forceDelete is off."),
        doing="Force-deleting the pod, of which nothing is left.",
        destroys="The pod's object, and with it the kubelet's last word on the pod.",
        summary="force-delete the pod, of which nothing is left",
        by_hand="kubectl delete pod {pod} -n {namespace} --force",
    ),
)

ACTIONS: dict[str, ActionEntry] = {entry.action: entry for entry in _ENTRIES}
NODE_ACTIONS = tuple(name for name, entry in ACTIONS.items() if entry.carried_out_by is Component.SIDECAR)
# All that may be done to a node's daemon or to a running pod. None of them kills a pod's process.
REPAIR_ACTIONS = (
    Action.RESUME_PROCESS,
    Action.THAW,
    Action.UNFREEZE_FILESYSTEM,
    Action.RESUME_DEVICE,
    Action.RESTART_SERVICE,
)


def _applies(entry: ActionEntry, case: Case) -> bool:
    if entry.action is Action.KILL_ORPHANS:
        return case.orphaned and "-" in case.uid  # a static pod's UID is a hash, and it needs no object
    if case.orphaned:
        return not entry.acts_on_whole_pod
    if case.pod is None:  # a recording without objects
        return entry.carried_out_by is Component.SIDECAR
    # If a finalizer holds the pod, force deletion would do nothing.
    return not (case.pod.mirror or (entry.action is Action.FORCE_DELETE and case.pod.metadata.finalizers))


def _pod_target(case: Case, cause: Cause) -> PodTarget:
    origin = case.freezer_origin
    is_the_cause = origin is not None and origin.freezer == _FREEZER_STATES.get(cause)
    pids = tuple(sorted({task.pid for task in case.live_tasks}))
    return PodTarget(case.uid, pids, origin.path if origin and is_the_cause else None, case.is_cgroup_v2)


def allowed_remedies(case: Case, cause: Cause, verdict: Safety, suggested: Sequence[Remedy]) -> list[Remedy]:
    """The suggested remedies that the catalog allows, and any for the whole pod. The least destructive comes first."""
    allowed: list[Remedy] = []
    for entry in ACTIONS.values():
        if cause not in entry.causes or not _applies(entry, case) or not entry.proof.holds(case, verdict):
            continue
        if from_the_rule := [remedy for remedy in suggested if remedy.action is entry.action]:
            allowed += from_the_rule
        elif entry.acts_on_whole_pod:
            allowed.append(Remedy(entry.action, _pod_target(case, cause)))
    return allowed


def _is_the_sidecars(action: ActionRecord) -> bool:
    return action.action in NODE_ACTIONS and not action.refused_by_operator


def operators_part(status: StuckStatus) -> StuckStatus:
    """The fields and actions of a StuckPod's status that the operator writes."""
    return replace(status, evidence=None, actions=[a for a in status.actions if not _is_the_sidecars(a)])


def sidecars_part(status: StuckStatus) -> StuckStatus:
    """The fields and actions of a StuckPod's status that the sidecar writes."""
    return StuckStatus(evidence=status.evidence, actions=[a for a in status.actions if _is_the_sidecars(a)])
