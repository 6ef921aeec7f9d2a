"""Every action, one entry each. What is not here is never done."""

from collections.abc import Callable, Collection
from enum import Enum
from typing import NamedTuple

from podthaw.api.config import Remediation
from podthaw.api.stuck import Action, Cause, Diagnosis, Safety
from podthaw.rules.stuck.case import Case, within

NO_SAFE_ACTION = "podthaw has no safe action for this cause."


class Program(Enum):
    SIDECAR = "sidecar"
    OPERATOR = "operator"


class Proof(NamedTuple):
    holds: Callable[[Case, Diagnosis], bool]
    otherwise: str = NO_SAFE_ACTION


class OptIn(NamedTuple):
    given: Callable[[Case, Remediation], bool]
    otherwise: str


class ActionEntry(NamedTuple):
    action: Action
    carried_out_by: Program
    executor: str  # a module among that program's executors
    causes: Collection[Cause]
    target: Callable[[Case, Remediation], tuple[str, ...]]  # names all that the executor may touch
    proof: Proof
    opt_in: OptIn | None  # None for what podthaw does by default
    doing: str
    destroys: str


def _the_pod(case: Case, config: Remediation) -> tuple[str, ...]:
    return (case.pod.metadata.uid,) if case.pod else ()


def _removable_finalizers(case: Case, config: Remediation) -> tuple[str, ...]:
    return (
        tuple(name for name in case.pod.metadata.finalizers if name in config.removable_finalizers) if case.pod else ()
    )


def _thawable(case: Case, diagnosis: Diagnosis) -> bool:
    """podthaw thaws only what lies at or below the pod, which does no good under a frozen ancestor."""
    cold = case.cold_cgroups
    own = [cgroup for cgroup in cold if cgroup.self_frozen and not cgroup.ancestor]
    return bool(own) and all(any(within(cgroup.path, top.path) for top in own) for cgroup in cold)


_FORCE_IS_NO_ANSWER = {Cause.FROZEN, Cause.FREEZING, Cause.FINALIZER, Cause.ADMISSION_BLOCKED, Cause.NODE_OVERLOADED}
_NOTHING_IS_LEFT = Proof(lambda case, diagnosis: diagnosis.force_delete == Safety.SAFE)

# For a cause with several, the first whose proof holds is chosen.
_ENTRIES = (
    ActionEntry(
        Action.KILL_AND_THAW,
        carried_out_by=Program.SIDECAR,
        executor="kill_and_thaw",
        causes={Cause.FROZEN, Cause.FREEZING},
        target=_the_pod,
        proof=Proof(
            _thawable, "podthaw thaws only a frozen cgroup at or below the pod, and that is not what holds it."
        ),
        opt_in=None,
        doing="Killing the pod's tasks, then thawing its cgroups.",
        destroys="The frozen processes and their unsaved state.",
    ),
    ActionEntry(
        Action.KILL,
        carried_out_by=Program.SIDECAR,
        executor="kill",
        causes={Cause.NOT_KILLED, Cause.HOOK_RUNNING, Cause.NEVER_STARTED},
        target=_the_pod,
        proof=Proof(lambda case, diagnosis: bool(case.live_tasks)),
        opt_in=OptIn(lambda case, config: config.kill_unkilled, "remediation.killUnkilled is off."),
        doing="Killing the tasks that the kubelet has not killed.",
        destroys="The processes' unsaved state, and the work of a hook that still runs.",
    ),
    ActionEntry(
        Action.REMOVE_FINALIZERS,
        carried_out_by=Program.OPERATOR,
        executor="remove_finalizers",
        causes={Cause.FINALIZER},
        target=_removable_finalizers,
        proof=_NOTHING_IS_LEFT,
        opt_in=OptIn(
            lambda case, config: bool(_removable_finalizers(case, config)),
            "No finalizer of the pod is in remediation.removableFinalizers.",
        ),
        doing="Removing allow-listed finalizers.",
        destroys="The chance of the clean-up that each finalizer stands for.",
    ),
    ActionEntry(
        Action.FORCE_DELETE,
        carried_out_by=Program.OPERATOR,
        executor="force_delete",
        causes=set(Cause) - _FORCE_IS_NO_ANSWER,
        target=_the_pod,
        proof=_NOTHING_IS_LEFT,
        opt_in=OptIn(lambda case, config: config.force_delete, "remediation.forceDelete is off."),
        doing="Force-deleting the pod, of which nothing is left.",
        destroys="The pod's object, and with it the kubelet's last word on the pod.",
    ),
)

ACTIONS: dict[str, ActionEntry] = {entry.action: entry for entry in _ENTRIES}


def actions_of(program: Program) -> dict[str, ActionEntry]:
    return {name: entry for name, entry in ACTIONS.items() if entry.carried_out_by is program}


NODE_ACTIONS = tuple(actions_of(Program.SIDECAR))
