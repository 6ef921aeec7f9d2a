"""Folds two samples of a pod's state into Evidence.

One sample proves nothing, since healthy tasks pass through every state. So a wait, a freeze or a mount program counts
only if both samples show it. Evidence goes into a StuckPod's status, so each list is cut, with the entries that matter
first.
"""

from collections.abc import Mapping

from podthaw.api.evidence import MountHelper, PluginProcess
from podthaw.api.stuck import FROZEN_STATES, CgroupEvidence, Evidence, MountEvidence, Neighbour, TaskEvidence
from podthaw.masking import mask_mount_source
from podthaw.node import roles
from podthaw.node.plugins import describe_plugin
from podthaw.node.waits import KUBELETS, awaits_its_namespace, is_shim, wait_of
from podthaw.text import clip, count, short_id
from podthaw.usage.samples import LoadSample, Mount, PodState, TaskSample

# When a whole node counts as starved. One pod that hits its own limit, or hangs on its own disk, must not count.
_RUNNABLE_PER_CPU = 6  # each then gets a sixth of a CPU, and a teardown of 5 s takes the 30 that count as stuck
_CPU_STALL_PERCENT = 80
_MEMORY_STALL_PERCENT = 20
_IO_STALL_PERCENT = 50
_SCARCE_MEMORY_PERCENT = 5
_BUSY_DISK_KIB = 1024  # between two samples

_MAX_TASKS = 32
_MAX_CGROUPS = 16
_MAX_MOUNTS = 16
_MAX_FRAMES = 16
MAX_GAPS = 8
_MAX_PATH_LENGTH = 400


def _overload(before: LoadSample | None, after: LoadSample | None) -> str | None:
    """What the whole node is short of, in words. None if it is not starved."""
    if before is None or after is None:
        return None
    available = after.available_percent
    stall = after.memory_stall_percent or 0
    if available is not None and available < _SCARCE_MEMORY_PERCENT and stall >= _MEMORY_STALL_PERCENT:
        return f"memory: {available:.0f}% is available, and all tasks wait for it {stall:.0f}% of the time"
    runnable = min(before.runnable or 0, after.runnable or 0)
    lasting = after.cpu_stall_percent is None or after.cpu_stall_percent >= _CPU_STALL_PERCENT
    if after.cpus and runnable >= _RUNNABLE_PER_CPU * after.cpus and lasting:
        return f"CPU: {count(runnable, 'task')} compete for {count(after.cpus, 'CPU')}"
    paged = 0 if before.paged_kib is None or after.paged_kib is None else after.paged_kib - before.paged_kib
    if (stall := after.io_stall_percent or 0) >= _IO_STALL_PERCENT and paged >= _BUSY_DISK_KIB:
        return f"disk time: all tasks wait for I/O {stall:.0f}% of the time"
    return None


def _neighbour(state: PodState, pid: int | None) -> Neighbour | None:
    if not pid:
        return None
    status = state.neighbours.get(pid)
    return Neighbour(pid, status.command, status.state) if status else Neighbour(pid)


def _in_same_wait(was: TaskSample, task: TaskSample) -> bool:
    """A task that spins in a driver shows another stack each time, so only the kind of its wait is compared."""
    wait = wait_of(task.wchan, task.stack)
    if wait and wait.spins:
        return wait is wait_of(was.wchan, was.stack)
    return (was.status.state, was.wchan, was.stack) == (task.status.state, task.wchan, task.stack)


def _has_run(was: TaskSample | None, task: TaskSample) -> bool | None:
    if was is None or was.status.switches is None or task.status.switches is None:
        return None
    return was.status.switches != task.status.switches


def _tasks(before: PodState | None, after: PodState, names: Mapping[str, str]) -> list[TaskEvidence]:
    earlier = {task.tid: task for task in before.tasks} if before else {}
    members = {task.pid for task in after.tasks if not roles.is_monitor(task)}
    inits = roles.container_inits(after.tasks)
    execs = roles.exec_trees(after.tasks, after.neighbours)
    sandbox = roles.sandbox_pids(after.tasks, names)
    tasks = []
    for task in after.tasks:
        status = task.status
        was = earlier.get(task.tid)
        if was and None not in (was.start_ticks, task.start_ticks) and was.start_ticks != task.start_ticks:
            was = None  # the TID was reused
        tasks.append(
            TaskEvidence(
                pid=task.pid,
                tid=task.tid,
                command=clip(status.command, 64),
                state=status.state,
                wchan=task.wchan,
                stack=list(task.stack),
                kill_pending=status.kill_pending,
                cgroup=task.cgroup and clip(task.cgroup, _MAX_PATH_LENGTH),
                container=task.container_id and (names.get(task.container_id) or short_id(task.container_id)),
                container_init=task.pid in inits,
                sandbox=task.pid in sandbox,
                steady=was is not None and _in_same_wait(was, task),
                ran=_has_run(was, task),
                core_dumping=status.core_dumping,
                tracer=_neighbour(after, status.tracer_pid),
                outside_parent=None if status.ppid in members else _neighbour(after, status.ppid),
                modules=list(task.modules[:8]),
                outlived_kill=bool(was and was.status.kill_pending and status.kill_pending),
                from_exec=task.pid in execs,
            )
        )
    return tasks


def _kill_delivered(tasks: list[TaskEvidence], state: PodState) -> bool:
    """Whether no container can still be in its grace period. One killed task proves nothing of the others."""
    container_ids = {task.tid: task.container_id for task in state.tasks}  # two instances can have one name
    containers: dict[str | None, list[TaskEvidence]] = {}
    for task in tasks:
        if task.state != "Z" and not task.sandbox:
            containers.setdefault(container_ids[task.tid], []).append(task)
    return bool(containers) and all(
        any(task.kill_pending and task.container_init for task in members)
        or all(task.kill_pending or awaits_its_namespace(task.wchan, task.stack) for task in members)
        for members in containers.values()
    )


def _task_order(task: TaskEvidence) -> tuple[bool, ...]:
    """Sorts first the tasks that point to a cause, so that a cut list leads to the same diagnosis."""
    known_wait = wait_of(task.wchan, task.stack) is not None
    points_to_cause = task.core_dumping or task.tracer is not None or known_wait or bool(task.modules)
    return (
        task.sandbox,
        not points_to_cause,
        task.state == "Z",
        task.state == "S",
        not task.container_init,
        not task.outside_parent,
    )


def _cut_stack(task: TaskEvidence) -> list[str]:
    """The innermost frames, and one deeper frame if it shows what the task waits for."""
    wait = wait_of(task.wchan, task.stack)
    deep = [frame for frame in task.stack[_MAX_FRAMES:] if wait and wait.symbols.match(frame)]
    return task.stack[:_MAX_FRAMES] + deep[:1]


def _daemons(before: PodState | None, after: PodState) -> list[Neighbour]:
    """The kubelet and the runtime. A daemon's state is given only if it did not change between the samples."""
    earlier = {pid: status.state for pid, status in before.daemons.items()} if before else {}
    return [
        Neighbour(pid, status.command, status.state if earlier.get(pid, status.state) == status.state else None)
        for pid, status in sorted(after.daemons.items())[:8]
    ]


def _hung_helpers(before: PodState | None, after: PodState) -> list[MountHelper]:
    """The mount programs and kubelet threads that are in both samples. A healthy one is done in milliseconds."""
    earlier = {helper.task.tid for helper in before.helpers} if before else set()
    found = []
    for helper in after.helpers:
        task = helper.task
        if task.tid not in earlier:
            continue
        wait = wait_of(task.wchan, task.stack)
        target = helper.target and clip(helper.target, _MAX_PATH_LENGTH)
        found.append(MountHelper(task.pid, task.status.command, target, wait and wait.blocker))
    return sorted(found, key=lambda h: (h.mount is None, h.command in KUBELETS, h.waits_for is None))[:4]


def _mounting_now(before: PodState | None, after: PodState) -> list[str]:
    """A mount or unmount of the pod's that began between the samples. Whether it hangs is not known yet."""
    earlier = {helper.task.tid for helper in before.helpers} if before else set()
    new = [helper.task for helper in after.helpers if helper.target and helper.task.tid not in earlier]
    return [f"{task.status.command} (PID {task.pid}) has only just begun on one of its volumes" for task in new]


def _cgroups(before: PodState | None, after: PodState) -> list[CgroupEvidence]:
    was_cold = {sample.path for sample in before.freezers if sample.state in FROZEN_STATES} if before else set()
    cgroups = [
        CgroupEvidence(
            clip(s.path, _MAX_PATH_LENGTH),
            s.state,
            s.self_frozen,
            s.ancestor,
            s.state in FROZEN_STATES and s.path in was_cold,
        )
        for s in after.freezers
    ]
    return sorted(cgroups, key=lambda cgroup: (not cgroup.self_frozen, cgroup.freezer not in FROZEN_STATES))


def _network_calls(before: PodState | None, after: PodState) -> list[PluginProcess]:
    earlier = {call.task.pid for call in before.network_calls} if before else set()
    lasting = [describe_plugin(call.task) for call in after.network_calls if call.task.pid in earlier]
    return sorted(lasting, key=lambda process: process.state in "RS")[:4]


def _mount(mount: Mount, is_held: bool, is_node_disk: bool) -> MountEvidence:
    return MountEvidence(
        clip(mount.path, _MAX_PATH_LENGTH),
        clip(mount.type, 64),
        clip(mask_mount_source(mount.source), 200),
        mount.device,
        is_held,
        is_node_disk,
        list(mount.disks),
        mount.fault,
    )


def _mounts(state: PodState) -> list[MountEvidence]:
    held_devices = {mount.device for mount in state.held_mounts}
    others = [mount for mount in state.visible_mounts if mount.device not in held_devices]
    mounts = [
        _mount(mount, mount in state.held_mounts, mount.device in state.node_devices)
        for mount in state.held_mounts + others
    ]
    return sorted(mounts, key=lambda mount: mount.type in ("tmpfs", "overlay"))


def compare_samples(evidence_id: str, before: PodState | None, after: PodState, names: Mapping[str, str]) -> Evidence:
    """`names` has the containers' names by ID. With no sample `before`, the Evidence is incomplete."""
    cgroups = _cgroups(before, after)
    tasks = sorted(_tasks(before, after, names), key=_task_order)
    delivered = _kill_delivered(tasks, after) and after.all_tasks_listed and not after.unread_tasks
    for task in tasks[:_MAX_TASKS]:
        task.stack = _cut_stack(task)
    mounts = _mounts(after)
    # The cut must not hide that a mount is still held.
    kept_mounts = mounts[:_MAX_MOUNTS] + [mount for mount in mounts[_MAX_MOUNTS:] if mount.held][:1]
    shims = [Neighbour(pid, s.command, s.state) for pid, s in sorted(after.neighbours.items()) if is_shim(s.command)]
    earlier_gaps = before.gaps if before else ["there is only one sample"]
    gaps = list(dict.fromkeys([*after.gaps, *earlier_gaps, *_mounting_now(before, after)]))
    return Evidence(
        id=evidence_id,
        complete=not gaps,
        gaps=[clip(gap, 300) for gap in gaps[:MAX_GAPS]],
        cgroup_version=after.cgroup_version,
        cgroups=cgroups[:_MAX_CGROUPS],
        tasks=tasks[:_MAX_TASKS],
        task_count=len(tasks) + after.unread_tasks if after.all_tasks_listed else None,
        mounts=kept_mounts,
        shims=shims[:8],
        suspended_devices=after.suspended_devices[:8],
        throttled=before is not None and after.throttled_periods > before.throttled_periods,
        memory_exhausted=after.memory_exhausted,
        kill_delivered=delivered,
        truncated=len(tasks) > _MAX_TASKS or len(cgroups) > _MAX_CGROUPS or len(mounts) > _MAX_MOUNTS,
        daemons=_daemons(before, after),
        leftover_cgroups=[] if tasks else [clip(path, _MAX_PATH_LENGTH) for path in after.cgroup_folders[:4]],
        mount_helpers=_hung_helpers(before, after),
        overload=_overload(before.load if before else None, after.load),
        services=after.services,
        failed_node_disks=[_mount(mount, is_held=False, is_node_disk=True) for mount in after.failed_node_disks],
        network_calls=_network_calls(before, after),
    )
