"""Causes that the kernel's state alone shows. One rule each."""

from podthaw.api.stuck import CgroupEvidence, Freezer, MountEvidence, Stage, TaskEvidence
from podthaw.rules.case import Case, Finding, name_process, name_processes, within
from podthaw.rules.text import count, listing
from podthaw.rules.waits import Wait, freezable, starved_of_memory, wait_of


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


def frozen(case: Case) -> Finding | None:
    if (origin := _freezer_origin(case, Freezer.FROZEN)) is None:
        return None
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


def _blocked(case: Case, task: TaskEvidence) -> bool:
    wait = wait_of(task.wchan, task.stack)
    if not task.steady or task.state in "ZXtT":
        return False
    if wait and wait.spins:
        return task.state != "S" or bool(task.kill_pending)
    # A task that ran in between is doing ordinary I/O, unless it keeps retrying while it should be dying.
    if task.ran and not task.kill_pending:
        return False
    if wait:
        return task.state == "D" or (task.state == "S" and wait.blocker != "BlockDevice")
    explained = task.core_dumping or starved_of_memory(task.wchan, task.stack) or case.held_by_freezer(task)
    return task.state == "D" and not explained


def _suspects(case: Case, wait: Wait) -> list[MountEvidence]:
    mounts = case.evidence.mounts if case.evidence else []
    fitting = {m.device: m for m in reversed(mounts) if wait.filesystems and m.type.startswith(wait.filesystems)}
    # Every pod sees the node's own disk through /etc/hosts; were that blocked, the node would be too.
    return [m for m in reversed(fitting.values()) if m.path not in ("/", "/var", "/var/lib", "/var/lib/kubelet")]


def blocked_io(case: Case) -> Finding | None:
    blocked = [task for task in case.tasks if _blocked(case, task)]
    if not blocked or case.evidence is None:
        return None
    wait = next(filter(None, (wait_of(task.wchan, task.stack) for task in blocked)), None)
    blocked = [task for task in blocked if wait_of(task.wchan, task.stack) is wait]
    who, where = name_processes(blocked), blocked[0].wchan or next(iter(blocked[0].stack), "an unknown function")
    if wait is None:
        return Finding("Unknown", f"The kernel keeps {who} waiting in {where}.", Stage.STOP, "UnknownWait")
    suspects, suspended = _suspects(case, wait), case.evidence.suspended_devices
    if wait.blocker == "BlockDevice" and suspended:
        ours = [name for name in suspended if any(mount.source.endswith(f"/{name}") for mount in suspects)] or suspended
        summary = f"The suspended block device {' or '.join(ours)} keeps {who} waiting in {where}."
        return Finding(
            wait.blocker, summary, Stage.STOP, "SuspendedDevice", {"device": ours[0]} if len(ours) == 1 else {}
        )
    mounts = " or ".join(f"{mount.source} on {mount.path}" for mount in suspects[:3])
    summary = f"{wait.waiting_for[0].upper()}{wait.waiting_for[1:]}{f' ({mounts})' if mounts else ''} keeps {who} waiting in {where}."
    if len(suspects) != 1:
        return Finding(wait.blocker, summary, Stage.STOP, wait.blocker)
    mount = suspects[0]
    server = mount.source.lstrip("/").partition("/")[0].rstrip(":") or mount.source
    values = {
        "mount": mount.path,
        "connection": mount.device.partition(":")[2],
        "server": server,
        "device": mount.source,
    }
    remote = wait.blocker in ("NFS", "CIFS", "Ceph")
    return Finding(wait.blocker, summary, Stage.STOP, wait.blocker, values, server if remote else None)


def traced(case: Case) -> Finding | None:
    held = [task for task in case.tasks if task.steady and (task.state == "t" or (task.state == "Z" and task.tracer))]
    if not held:
        return None
    tracer = next((task.tracer for task in held if task.tracer), None)
    name = name_process(tracer) if tracer else "outside this PID namespace"
    summary = f"The tracer {name} does not release {name_processes(held)}."
    return Finding(name, summary, Stage.STOP, "Traced", {"pid": str(tracer.pid)} if tracer else {})


def unreaped(case: Case) -> Finding | None:
    zombies = [task for task in case.tasks if task.state == "Z" and task.steady and task.outside_parent]
    parent = zombies[0].outside_parent if zombies else None
    if parent is None or case.live_tasks:
        return None
    stopped = ", which is stopped," if parent.state in ("T", "t") else ""
    summary = f"Only zombies are left, and their parent {name_process(parent)}{stopped} does not reap {name_processes(zombies)}."
    return Finding(name_process(parent), summary, Stage.STOP, "Unreaped", {"pid": str(parent.pid)})


def starved(case: Case) -> Finding | None:
    evidence = case.evidence
    dying = [
        t for t in case.live_tasks if t.kill_pending and not case.held_by_freezer(t) and not wait_of(t.wchan, t.stack)
    ]
    if evidence is None or not dying:
        return None
    if evidence.memory_exhausted or any(starved_of_memory(task.wchan, task.stack) for task in dying):
        limit, step = "memory limit", "StarvedOfMemory"
    elif evidence.throttled and any(task.state == "R" for task in dying):
        limit, step = "CPU quota", "StarvedOfCpu"
    else:
        return None
    summary = f"SIGKILL is pending, but the {limit} of {dying[0].cgroup} keeps {name_processes(dying)} from exiting."
    return Finding(dying[0].cgroup or limit, summary, Stage.STOP, step, {"cgroup": dying[0].cgroup or ""})


def core_dump(case: Case) -> Finding | None:
    dumping = [task for task in case.tasks if task.core_dumping]
    if not dumping:
        return None
    summary = (
        f"The kernel is still writing a core dump of {name_processes(dumping)}, with {count(len(dumping), 'thread')}."
    )
    return Finding(name_processes(dumping), summary, Stage.STOP, "CoreDump", {"pid": str(dumping[0].pid)})
