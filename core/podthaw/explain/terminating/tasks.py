"""MERGED"""

from msgspec.structs import replace

from podthaw.api.evidence import Tracer
from podthaw.api.stuck import Action, Cause, CgroupEvidence, Freezer, Neighbour, Stage, TaskEvidence
from podthaw.bundle.case import Case, name_process, name_processes, within
from podthaw.explain.finding import Finding
from podthaw.explain.terminating.clues import (
    known_wait,
)
from podthaw.explain.terminating.reports import kernel_quotes
from podthaw.explain.terminating.steps import RELEASE, Step, on_the_node, stuck_because
from podthaw.explain.terminating.suggestions import kill_outsider, resume
from podthaw.node.services import Manager
from podthaw.node.waits import freezable, in_the_refrigerator, is_shim, starved_of_memory, wait_of
from podthaw.quotes import gist
from podthaw.remedy.model import LimitTarget, Remedy, freezer_placeholders
from podthaw.remedy.platforms import in_the_admin_container, services_of
from podthaw.text import count, listing

# MERGED: Frozen and Freezing: the freezer holds the pod's tasks.

_THAW = on_the_node("""sh -c 'echo $1 > "$0"' {file} {thawed}""")
_FREEZE_AND_THAW = on_the_node("""sh -c 'echo FROZEN > "$0"; echo THAWED > "$0"' {file}""")
_FROZEN = Step(
    "Frozen",
    f"In Safe mode podthaw kills and thaws it by itself, unless its object is gone. To ask for that: {RELEASE}. "
    "This destroys the frozen processes and their unsaved state.",
)
_FROZEN_ANCESTOR = Step(
    "FrozenAncestor",
    f"Find out who froze it, then: {_THAW}. This destroys nothing, but resumes every pod below that cgroup.",
)
_FROZEN_TASK = Step("FrozenTask", f"Freeze and thaw its cgroup once more: {_FREEZE_AND_THAW}. This destroys nothing.")


def _freezer_origin(case: Case, state: Freezer) -> CgroupEvidence | None:
    origin = case.freezer_origin
    return origin if origin and origin.freezer == state else None


def _freezer_finding(case: Case, origin: CgroupEvidence, summary: str) -> Finding:
    cause = Cause.FROZEN if origin.freezer == Freezer.FROZEN else Cause.FREEZING
    step = _FROZEN_ANCESTOR if origin.ancestor or origin.self_frozen is False else _FROZEN
    values = freezer_placeholders(origin.path, case.is_cgroup_v2)
    return stuck_because(case, cause, origin.path, summary, Stage.STOP, step, values)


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
        {"file": f"/sys/fs/cgroup/freezer{cgroup}/freezer.state"},
    )


def frozen(case: Case) -> Finding | None:
    if (origin := _freezer_origin(case, Freezer.FROZEN)) is None:
        return _frozen_in_a_thawed_cgroup(case)
    held = name_processes(t for t in case.tasks if within(t.cgroup, origin.path)) or "its tasks"
    where = ", above the pod," if origin.ancestor else ""
    effect = "cannot shut down, though SIGKILL would work" if case.is_cgroup_v2 else "cannot exit, not even on SIGKILL"
    return _freezer_finding(case, origin, f"The cgroup {origin.path}{where} is frozen, so {held} {effect}.")


def freezing(case: Case) -> Finding | None:
    if (origin := _freezer_origin(case, Freezer.FREEZING)) is None:
        return None
    inside = [task for task in case.tasks if within(task.cgroup, origin.path)]
    holders = [t for t in inside if wait_of(t.wchan, t.stack)] or [
        t for t in inside if t.state != "S" and not t.sandbox and not freezable(t.wchan, t.stack)
    ]
    waits = listing(task.wchan for task in holders if task.wchan)
    held_up = f", held up by {name_processes(holders)}{f' in {waits}' if waits else ''}" if holders else ""
    return _freezer_finding(case, origin, f"The cgroup {origin.path} is stuck in FREEZING{held_up}.")


# MERGED: Traced: a debugger holds a task.

_TRACED = Step("Traced", f"Kill the tracer: {RELEASE}. This destroys it and its debugging session.")
_TRACER_OUT_OF_REACH = Step(
    "TracerOutOfReach",
    "podthaw kills no tracer that it cannot see, or that is part of {node} itself. Have whoever started it end it, "
    "which destroys its debugging session.",
)
_TRACER_CYCLE = Step(
    "TracerCycle",
    "Another kill is no use, since each can only exit once the other lets it. Drain and reboot {node}, "
    "which destroys the work of every pod on it.",
)


def _trace_each_other(held: list[TaskEvidence]) -> list[TaskEvidence]:
    """The killed tasks whose tracers, followed far enough, are all held as they are."""
    circle = [task for task in held if task.kill_pending and task.tracer]
    while len(rest := [t for t in circle if t.tracer and any(t.tracer.pid in (o.pid, o.tid) for o in circle)]) < len(
        circle
    ):
        circle = rest
    return circle


def _kill(case: Case, tracer: Neighbour) -> list[Remedy]:
    known = next((t for t in case.evidence.tracers if t.tid == tracer.pid), None) if case.evidence else None
    suggested = kill_outsider(case, Action.KILL_TRACER, known or Tracer(tracer.pid, tracer.pid, tracer.command or ""))
    return suggested if known else [replace(offer, affects=None) for offer in suggested if tracer.command]


def traced(case: Case) -> Finding | None:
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
    suggested = _kill(case, tracer) if tracer else []
    return stuck_because(
        case,
        Cause.TRACED,
        name,
        summary,
        Stage.STOP,
        _TRACED if suggested else _TRACER_OUT_OF_REACH,
        suggested=suggested,
    )


# MERGED: Unreaped: only zombies are left, and their parent does not collect them.

_UNREAPED_BY_STOPPED_SHIM = Step("UnreapedByStoppedShim", f"Resume the shim: {RELEASE}. This destroys nothing.")
_UNREAPED = Step("Unreaped", f"Resume the stopped parent: {on_the_node('kill -CONT {pid}')}. This destroys nothing.")
_UNREAPED_BY_LIVE_PARENT = Step(
    "UnreapedByLiveParent",
    f"Hand the zombies to init: {on_the_node('kill -9 {pid}')}. This destroys the parent, "
    "and if that is a shim, the runtime's hold on the rest of this pod.",
)
_UNREAPED_BY_INIT = Step(
    "UnreapedByInit", f"Make init collect them: {on_the_node('systemctl daemon-reexec')}. This destroys nothing."
)
_UNREAPED_ON_BOTTLEROCKET = Step(
    "UnreapedOnBottlerocket",
    f"Make init collect them: run {in_the_admin_container('systemctl daemon-reexec')}. This destroys nothing.",
)
_UNREAPED_BY_OTHER_INIT = Step(
    "UnreapedByOtherInit",
    "Drain {node} and reboot it, since only its init can collect them. This destroys every running container on it.",
)
_BY_INIT: dict[str, Step] = {Manager.SYSTEMD: _UNREAPED_BY_INIT, Manager.BOTTLEROCKET: _UNREAPED_ON_BOTTLEROCKET}


def unreaped(case: Case) -> Finding | None:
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
            suggested=[resume(parent)],
        )
    by_init = _BY_INIT.get(services_of(case).manager, _UNREAPED_BY_OTHER_INIT)
    step = _UNREAPED if stopped else by_init if parent.pid == 1 else _UNREAPED_BY_LIVE_PARENT
    return stuck_because(
        case,
        Cause.UNREAPED,
        name_process(parent),
        summary,
        Stage.STOP,
        step,
        {"pid": str(parent.pid)},
        may_be_slowness=not stopped,
    )


# MERGED: Starved: a killed task lacks the CPU or the memory to exit.

_STARVED_OF_CPU = Step("StarvedOfCpu", f"Lift the quota, so that it can exit: {RELEASE}. This destroys nothing.")
_STARVED_OF_MEMORY = Step("StarvedOfMemory", f"Lift the limit, so that it can exit: {RELEASE}. This destroys nothing.")


def starved(case: Case) -> Finding | None:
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
    suggested = (
        [Remedy(Action.LIFT_LIMITS, LimitTarget(cgroup, step is _STARVED_OF_MEMORY, case.is_cgroup_v2))]
        if cgroup
        else []
    )
    return stuck_because(case, Cause.STARVED, cgroup or limit, summary, Stage.STOP, step, suggested=suggested)


# MERGED: CoreDump: the kernel is writing a task's core dump.

_CORE_DUMP = Step(
    "CoreDump",
    f"Wait for the dump, or: {on_the_node('kill -9 {pid}')}, and stop any helper named in `kernel.core_pattern`. "
    "This destroys the core dump.",
)
_CORE_DUMP_HANGS = Step(
    "CoreDumpHangs",
    "Another kill is no use. Repair the helper or the disk that `kernel.core_pattern` names on {node}, "
    "which destroys nothing.",
)


def core_dump(case: Case) -> Finding | None:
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
        case, Cause.CORE_DUMP, name_processes(dumping), summary, Stage.STOP, _CORE_DUMP, {"pid": str(dumping[0].pid)}
    )


# MERGED: StuckInKernel: a killed task lives on, in no wait that podthaw knows.

_STUCK_IN_KERNEL = Step(
    "StuckInKernel",
    "Another kill is no use. Give a large process a few minutes to free its memory. If it stays, drain and "
    "reboot {node}, which destroys the work of every pod on it.",
)


def stuck_in_kernel(case: Case) -> Finding | None:
    killed = [task for task in case.live_tasks if task.outlived_kill and task.state in "RS" and not task.core_dumping]
    tasks = [task for task in killed if not case.held_by_freezer(task) and not known_wait(case, task)]
    if not tasks:
        return None
    task, said = tasks[0], kernel_quotes(case)[:1]
    where = task.wchan or next(iter(task.stack), None)
    doing = "is still running in the kernel" if task.state == "R" else "still sleeps in the kernel"
    place = f", in {where}" if where else ", where a task on a CPU shows no stack" if task.state == "R" else ""
    module = f" (module {listing(task.modules, 2)})" if task.modules else ""
    logged = f" The kernel logged: {gist(said[0])}" if said else ""
    who = name_processes(tasks)
    summary = f"{who} was killed, and {doing}{place}{module}.{logged}"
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
