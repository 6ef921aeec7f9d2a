"""Frozen and Freezing: the freezer holds the pod's tasks."""

from podthaw.api.stuck import CgroupEvidence, Freezer, Stage
from podthaw.rules.stuck.case import Case, Finding, name_processes, within
from podthaw.rules.stuck.offers import RELEASE, on_the_node
from podthaw.rules.text import listing
from podthaw.rules.waits import freezable, in_the_refrigerator, wait_of

_THAW = on_the_node("""sh -c 'echo $1 > "$0"' {file} {thawed}""")
_FREEZE_AND_THAW = on_the_node("""sh -c 'echo FROZEN > "$0"; echo THAWED > "$0"' {file}""")
STEPS = {
    "Frozen": (
        f"In Safe mode podthaw kills and thaws it by itself, unless its object is gone. To ask for that: {RELEASE}. "
        "This destroys the frozen processes and their unsaved state."
    ),
    "FrozenAncestor": (
        f"Find out who froze it, then: {_THAW}. This destroys nothing, but resumes every pod below that cgroup."
    ),
    "FrozenTask": f"Freeze and thaw its cgroup once more: {_FREEZE_AND_THAW}. This destroys nothing.",
}


def _freezer_origin(case: Case, state: Freezer) -> CgroupEvidence | None:
    """The outermost cgroup that was frozen itself and holds a task."""
    cold = case.cold_cgroups
    unread = case.evidence is not None and case.evidence.task_count != len(case.tasks)
    holding = [c for c in cold if unread or any(within(t.cgroup, c.path) for t in case.tasks)]
    origins = [c for c in holding if c.self_frozen] or holding
    origin = min(origins, key=lambda cgroup: len(cgroup.path), default=None)
    return origin if origin and origin.freezer == state else None


def _freezer_finding(case: Case, origin: CgroupEvidence, summary: str) -> Finding:
    v2 = case.evidence is not None and case.evidence.cgroup_version == "v2"
    above = origin.ancestor or origin.self_frozen is False
    file = f"/sys/fs/cgroup{origin.path}/cgroup.freeze" if v2 else f"/sys/fs/cgroup/freezer{origin.path}/freezer.state"
    values = {"thawed": "0" if v2 else "THAWED", "file": file, "folder": file.rpartition("/")[0]}
    return Finding(origin.path, summary, Stage.STOP, "FrozenAncestor" if above else "Frozen", values)


def _frozen_in_a_thawed_cgroup(case: Case) -> Finding | None:
    """A thaw on v1 can miss a task that is just being frozen."""
    thawed = {c.path for c in case.evidence.cgroups if c.freezer == Freezer.THAWED} if case.evidence else set()
    tasks = [t for t in case.tasks if t.steady and t.cgroup in thawed and in_the_refrigerator(t.wchan, t.stack)]
    if not tasks or (cgroup := tasks[0].cgroup) is None:
        return None
    summary = (
        f"{name_processes(tasks)} is frozen although its cgroup {cgroup} is not, and cannot exit, not even on SIGKILL."
    )
    return Finding(cgroup, summary, Stage.STOP, "FrozenTask", {"file": f"/sys/fs/cgroup/freezer{cgroup}/freezer.state"})


def frozen(case: Case) -> Finding | None:
    if (origin := _freezer_origin(case, Freezer.FROZEN)) is None:
        return _frozen_in_a_thawed_cgroup(case)
    held = name_processes(t for t in case.tasks if within(t.cgroup, origin.path)) or "its tasks"
    where = ", above the pod," if origin.ancestor else ""
    v2 = case.evidence is not None and case.evidence.cgroup_version == "v2"
    effect = "cannot shut down, though SIGKILL would work" if v2 else "cannot exit, not even on SIGKILL"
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
