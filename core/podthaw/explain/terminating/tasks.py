"""Rules for tasks that the kernel does not let exit, for a reason other than I/O.

They are Frozen, Freezing, Traced, Unreaped, Starved, CoreDump and StuckInKernel. None needs the pod's object.
"""

from msgspec.structs import replace

from podthaw.api.evidence import Tracer
from podthaw.api.stuck import Action, Cause, CgroupEvidence, Freezer, Neighbour, Stage, TaskEvidence
from podthaw.bundle.case import Case, is_at_or_below, name_process, name_processes
from podthaw.explain.finding import Finding
from podthaw.explain.kernel_waits import known_wait
from podthaw.explain.terminating.reports import kernel_quotes
from podthaw.explain.terminating.steps import RELEASE_COMMAND, NextStep, on_the_node, stuck_because
from podthaw.explain.terminating.suggestions import kill_outsider, resume_process
from podthaw.node.services import Manager
from podthaw.node.waits import freezable, in_the_refrigerator, is_shim, starved_of_memory, wait_of
from podthaw.quotes import gist
from podthaw.remedy.commands import in_the_admin_container, services_of
from podthaw.remedy.model import LimitTarget, Remedy, freezer_placeholders
from podthaw.text import count, listing

# Frozen and Freezing

_THAW = on_the_node("""sh -c 'echo $1 > "$0"' {file} {thawed}""")
_FREEZE_AND_THAW = on_the_node("""sh -c 'echo FROZEN > "$0"; echo THAWED > "$0"' {file}""")
THAWS_BY_ITSELF = "In Safe mode podthaw kills and thaws it by itself, unless its object is gone. To ask for that"
_FROZEN = NextStep(
    "Frozen",
    f"{THAWS_BY_ITSELF}: {RELEASE_COMMAND}. This destroys the frozen processes and their unsaved state.",
)
_FROZEN_ANCESTOR = NextStep(
    "FrozenAncestor",
    f"Find out who froze it, then: {_THAW}. This destroys nothing, but resumes every pod below that cgroup.",
)
_FROZEN_TASK = NextStep(
    "FrozenTask", f"Freeze and thaw its cgroup once more: {_FREEZE_AND_THAW}. This destroys nothing."
)


def _freezer_origin(case: Case, state: Freezer) -> CgroupEvidence | None:
    origin = case.freezer_origin
    return origin if origin and origin.freezer == state else None


def _freezer_finding(case: Case, origin: CgroupEvidence, summary: str) -> Finding:
    cause = Cause.FROZEN if origin.freezer == Freezer.FROZEN else Cause.FREEZING
    step = _FROZEN_ANCESTOR if origin.ancestor or origin.self_frozen is False else _FROZEN
    values = freezer_placeholders(origin.path, case.is_cgroup_v2)
    return stuck_because(case, cause, origin.path, summary, Stage.STOP, step, values=values)


def _frozen_in_a_thawed_cgroup(case: Case) -> Finding | None:
    """A thaw on v1 can miss a task that is just being frozen."""
    thawed = {c.path for c in case.evidence.cgroups if c.freezer == Freezer.THAWED} if case.evidence else set()
    tasks = [t for t in case.tasks if t.steady and t.cgroup in thawed and in_the_refrigerator(t.wchan, t.stack)]
    if not tasks or (cgroup := tasks[0].cgroup) is None:
        return None
    summary = (
        f"{name_processes(tasks)} is frozen although its cgroup {cgroup} is not, and cannot exit, not even on SIGKILL."
    )
    return stuck_because(
        case,
        Cause.FROZEN,
        cgroup,
        summary,
        Stage.STOP,
        _FROZEN_TASK,
        values={"file": f"/sys/fs/cgroup/freezer{cgroup}/freezer.state"},
    )


def frozen(case: Case) -> Finding | None:
    """The cgroup freezer holds the pod's tasks."""
    if (origin := _freezer_origin(case, Freezer.FROZEN)) is None:
        return _frozen_in_a_thawed_cgroup(case)
    held = name_processes(t for t in case.tasks if is_at_or_below(t.cgroup, origin.path)) or "its tasks"
    where = ", above the pod," if origin.ancestor else ""
    effect = "cannot shut down, though SIGKILL would work" if case.is_cgroup_v2 else "cannot exit, not even on SIGKILL"
    return _freezer_finding(case, origin, f"The cgroup {origin.path}{where} is frozen, so {held} {effect}.")


def freezing(case: Case) -> Finding | None:
    """A freeze of the pod's cgroup has begun, and some task keeps it from finishing."""
    if (origin := _freezer_origin(case, Freezer.FREEZING)) is None:
        return None
    inside = [task for task in case.tasks if is_at_or_below(task.cgroup, origin.path)]
    holders = [task for task in inside if wait_of(task.wchan, task.stack)]
    if not holders:
        holders = [t for t in inside if t.state != "S" and not t.sandbox and not freezable(t.wchan, t.stack)]
    held_up = f", held up by {name_processes(holders)}" if holders else ""
    if waits := listing(task.wchan for task in holders if task.wchan):
        held_up += f" in {waits}"
    return _freezer_finding(case, origin, f"The cgroup {origin.path} is stuck in FREEZING{held_up}.")


# Traced

_TRACED = NextStep("Traced", f"Kill the tracer: {RELEASE_COMMAND}. This destroys it and its debugging session.")
_TRACER_OUT_OF_REACH = NextStep(
    "TracerOutOfReach",
    "podthaw kills no tracer that it cannot see, or that is part of {node} itself. Have whoever started it end it, "
    "which destroys its debugging session.",
)
_TRACER_CYCLE = NextStep(
    "TracerCycle",
    "Another kill is no use, since each can only exit once the other lets it. Drain and reboot {node}, "
    "which destroys the work of every pod on it.",
)


def _trace_each_other(held: list[TaskEvidence]) -> list[TaskEvidence]:
    """The killed tasks whose chain of tracers runs in a circle of such tasks."""
    circle = [task for task in held if task.kill_pending and task.tracer]
    while True:
        ids = {task.pid for task in circle} | {task.tid for task in circle}
        traced_from_within = [task for task in circle if task.tracer and task.tracer.pid in ids]
        if len(traced_from_within) == len(circle):
            return circle
        circle = traced_from_within


def _kill_tracer(case: Case, tracer: Neighbour) -> list[Remedy]:
    known = next((t for t in case.evidence.tracers if t.tid == tracer.pid), None) if case.evidence else None
    suggested = kill_outsider(case, Action.KILL_TRACER, known or Tracer(tracer.pid, tracer.pid, tracer.command or ""))
    if known:
        return suggested
    if not tracer.command:
        return []
    return [replace(remedy, affects=None) for remedy in suggested]  # the tracer's pod is not known


def traced(case: Case) -> Finding | None:
    """A debugger or another tracer holds a task."""
    held = [task for task in case.tasks if task.steady and (task.state == "t" or (task.state == "Z" and task.tracer))]
    if not held:
        return None
    if circle := _trace_each_other(held):
        who = name_processes(circle)
        summary = f"{who} trace each other. All were killed, and each waits for its tracer to let it exit."
        return stuck_because(case, Cause.TRACED, who, summary, Stage.STOP, _TRACER_CYCLE)
    tracer = next((task.tracer for task in held if task.tracer), None)
    name = name_process(tracer) if tracer else "outside this PID namespace"
    summary = f"The tracer {name} does not release {name_processes(held)}."
    suggested = _kill_tracer(case, tracer) if tracer else []
    return stuck_because(
        case,
        Cause.TRACED,
        name,
        summary,
        Stage.STOP,
        _TRACED if suggested else _TRACER_OUT_OF_REACH,
        suggested=suggested,
    )


# Unreaped

_UNREAPED_BY_STOPPED_SHIM = NextStep(
    "UnreapedByStoppedShim", f"Resume the shim: {RELEASE_COMMAND}. This destroys nothing."
)
_UNREAPED = NextStep(
    "Unreaped", f"Resume the stopped parent: {on_the_node('kill -CONT {pid}')}. This destroys nothing."
)
_UNREAPED_BY_LIVE_PARENT = NextStep(
    "UnreapedByLiveParent",
    f"Hand the zombies to init: {on_the_node('kill -9 {pid}')}. This destroys the parent, "
    "and if that is a shim, the runtime's hold on the rest of this pod.",
)
_UNREAPED_BY_INIT = NextStep(
    "UnreapedByInit", f"Make init collect them: {on_the_node('systemctl daemon-reexec')}. This destroys nothing."
)
_UNREAPED_ON_BOTTLEROCKET = NextStep(
    "UnreapedOnBottlerocket",
    f"Make init collect them: run {in_the_admin_container('systemctl daemon-reexec')}. This destroys nothing.",
)
_UNREAPED_BY_OTHER_INIT = NextStep(
    "UnreapedByOtherInit",
    "Drain {node} and reboot it, since only its init can collect them. This destroys every running container on it.",
)
_STEP_BY_INIT: dict[str, NextStep] = {
    Manager.SYSTEMD: _UNREAPED_BY_INIT,
    Manager.BOTTLEROCKET: _UNREAPED_ON_BOTTLEROCKET,
}


def unreaped(case: Case) -> Finding | None:
    """Only zombies are left, and their parent does not collect them."""
    zombies = [task for task in case.tasks if task.state == "Z" and task.steady and task.outside_parent]
    parent = zombies[0].outside_parent if zombies else None
    if parent is None or case.live_tasks:
        return None
    stopped = ", which is stopped," if parent.state in ("T", "t") else ""
    summary = f"Only zombies are left, and their parent {name_process(parent)}{stopped} does not reap {name_processes(zombies)}."
    if stopped and is_shim(parent.command):
        return stuck_because(
            case,
            Cause.UNREAPED,
            name_process(parent),
            summary,
            Stage.STOP,
            _UNREAPED_BY_STOPPED_SHIM,
            suggested=[resume_process(parent)],
        )
    if stopped:
        step = _UNREAPED
    elif parent.pid == 1:
        step = _STEP_BY_INIT.get(services_of(case).manager, _UNREAPED_BY_OTHER_INIT)
    else:
        step = _UNREAPED_BY_LIVE_PARENT
    return stuck_because(
        case,
        Cause.UNREAPED,
        name_process(parent),
        summary,
        Stage.STOP,
        step,
        values={"pid": str(parent.pid)},
        may_be_slowness=not stopped,
    )


# Starved

_STARVED_OF_CPU = NextStep(
    "StarvedOfCpu", f"Lift the quota, so that it can exit: {RELEASE_COMMAND}. This destroys nothing."
)
_STARVED_OF_MEMORY = NextStep(
    "StarvedOfMemory", f"Lift the limit, so that it can exit: {RELEASE_COMMAND}. This destroys nothing."
)


def starved(case: Case) -> Finding | None:
    """A killed task lacks the CPU or the memory to exit."""
    evidence = case.evidence
    dying = [
        t for t in case.live_tasks if t.kill_pending and not case.held_by_freezer(t) and not wait_of(t.wchan, t.stack)
    ]
    if evidence is None or not dying:
        return None
    if evidence.memory_exhausted or any(starved_of_memory(task.wchan, task.stack) for task in dying):
        limit, step = "memory limit", _STARVED_OF_MEMORY
    elif evidence.throttled and any(task.state == "R" for task in dying):
        limit, step = "CPU quota", _STARVED_OF_CPU
    else:
        return None
    summary = (
        f"SIGKILL is pending, but a {limit} at or above {dying[0].cgroup} keeps {name_processes(dying)} from exiting."
    )
    cgroup = dying[0].cgroup
    suggested = []
    if cgroup:
        target = LimitTarget(cgroup, is_memory=step is _STARVED_OF_MEMORY, is_cgroup_v2=case.is_cgroup_v2)
        suggested.append(Remedy(Action.LIFT_LIMITS, target))
    return stuck_because(case, Cause.STARVED, cgroup or limit, summary, Stage.STOP, step, suggested=suggested)


# CoreDump

_CORE_DUMP = NextStep(
    "CoreDump",
    f"Wait for the dump, or: {on_the_node('kill -9 {pid}')}, and stop any helper named in `kernel.core_pattern`. "
    "This destroys the core dump.",
)
_CORE_DUMP_HANGS = NextStep(
    "CoreDumpHangs",
    "Another kill is no use. Repair the helper or the disk that `kernel.core_pattern` names on {node}, "
    "which destroys nothing.",
)


def core_dump(case: Case) -> Finding | None:
    """The kernel is writing a task's core dump."""
    dumping = [task for task in case.tasks if task.core_dumping]
    if not dumping:
        return None
    summary = (
        f"The kernel is still writing a core dump of {name_processes(dumping)}, with {count(len(dumping), 'thread')}."
    )
    if waiting := next((task for task in dumping if task.outlived_kill and task.steady and task.wchan), None):
        summary += f" SIGKILL has not ended it, since it waits in {waiting.wchan}."
        return stuck_because(case, Cause.CORE_DUMP, name_processes(dumping), summary, Stage.STOP, _CORE_DUMP_HANGS)
    return stuck_because(
        case,
        Cause.CORE_DUMP,
        name_processes(dumping),
        summary,
        Stage.STOP,
        _CORE_DUMP,
        values={"pid": str(dumping[0].pid)},
    )


# StuckInKernel

_STUCK_IN_KERNEL = NextStep(
    "StuckInKernel",
    "Another kill is no use. Give a large process a few minutes to free its memory. If it stays, drain and "
    "reboot {node}, which destroys the work of every pod on it.",
)


def stuck_in_kernel(case: Case) -> Finding | None:
    """A killed task lives on, in no wait that podthaw knows."""
    killed = [task for task in case.live_tasks if task.outlived_kill and task.state in "RS" and not task.core_dumping]
    tasks = [task for task in killed if not case.held_by_freezer(task) and not known_wait(case, task)]
    if not tasks:
        return None
    task = tasks[0]
    said = kernel_quotes(case)[:1]
    where = task.wchan or next(iter(task.stack), None)
    doing = "is still running in the kernel" if task.state == "R" else "still sleeps in the kernel"
    if where:
        doing += f", in {where}"
    elif task.state == "R":
        doing += ", where a task on a CPU shows no stack"
    module = f" (module {listing(task.modules, 2)})" if task.modules else ""
    logged = f" The kernel logged: {gist(said[0])}" if said else ""
    who = name_processes(tasks)
    summary = f"{who} was killed, and {doing}{module}.{logged}"
    return stuck_because(
        case,
        Cause.STUCK_IN_KERNEL,
        who,
        summary,
        Stage.STOP,
        _STUCK_IN_KERNEL,
        quotes=said,
        may_be_slowness=task.state == "R" and not said,
    )
