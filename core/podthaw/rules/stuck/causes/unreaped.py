"""Unreaped: only zombies are left, and their parent does not collect them."""

from podthaw.api.stuck import Stage
from podthaw.rules.services import Manager
from podthaw.rules.stuck.case import Case, Finding, name_process, name_processes
from podthaw.rules.stuck.offers import RELEASE, on_the_node, resume
from podthaw.rules.stuck.platforms import in_the_admin_container, services_of
from podthaw.rules.waits import is_shim

STEPS = {
    "UnreapedByStoppedShim": f"Resume the shim: {RELEASE}. This destroys nothing.",
    "Unreaped": f"Resume the stopped parent: {on_the_node('kill -CONT {pid}')}. This destroys nothing.",
    "UnreapedByLiveParent": (
        f"Hand the zombies to init: {on_the_node('kill -9 {pid}')}. This destroys the parent, "
        "and if that is a shim, the runtime's hold on the rest of this pod."
    ),
    "UnreapedByInit": f"Make init collect them: {on_the_node('systemctl daemon-reexec')}. This destroys nothing.",
    "UnreapedOnBottlerocket": (
        f"Make init collect them: run {in_the_admin_container('systemctl daemon-reexec')}. This destroys nothing."
    ),
    "UnreapedByOtherInit": (
        "Drain {node} and reboot it, since only its init can collect them. This destroys every running container on it."
    ),
}
_BY_INIT: dict[str, str] = {Manager.SYSTEMD: "UnreapedByInit", Manager.BOTTLEROCKET: "UnreapedOnBottlerocket"}


def unreaped(case: Case) -> Finding | None:
    zombies = [task for task in case.tasks if task.state == "Z" and task.steady and task.outside_parent]
    parent = zombies[0].outside_parent if zombies else None
    if parent is None or case.live_tasks:
        return None
    stopped = ", which is stopped," if parent.state in ("T", "t") else ""
    summary = f"Only zombies are left, and their parent {name_process(parent)}{stopped} does not reap {name_processes(zombies)}."
    if stopped and is_shim(parent.command):
        return Finding(name_process(parent), summary, Stage.STOP, "UnreapedByStoppedShim", offers=[resume(parent)])
    by_init = _BY_INIT.get(services_of(case).manager, "UnreapedByOtherInit")
    step = "Unreaped" if stopped else by_init if parent.pid == 1 else "UnreapedByLiveParent"
    return Finding(
        name_process(parent), summary, Stage.STOP, step, {"pid": str(parent.pid)}, may_be_slowness=not stopped
    )
