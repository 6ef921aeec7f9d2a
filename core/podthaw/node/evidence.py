"""MERGED"""

from collections.abc import Collection, Mapping, Sequence

from msgspec.structs import replace

from podthaw.api.evidence import MountHelper, RuntimeObject
from podthaw.api.stuck import COLD, CgroupEvidence, Evidence, MountEvidence, Neighbour, TaskEvidence
from podthaw.masking import mask_mount_source
from podthaw.node.waits import CONMON, KUBELETS, awaits_its_namespace, is_shim, wait_of
from podthaw.text import clip, count, short_id
from podthaw.usage.samples import LoadSample, PodState, Status, TaskSample

# MERGED: When a whole node counts as starved. One pod that hits its own limit, or hangs on its own disk, must not.

_RUNNABLE_PER_CPU = 6  # each then gets a sixth of a CPU, and a teardown of 5 s takes the 30 that count as stuck
_CPU_STALL_PERCENT, _MEMORY_STALL_PERCENT, _IO_STALL_PERCENT = 80, 20, 50
_SCARCE_MEMORY_PERCENT = 5
_BUSY_DISK_KIB = 1024  # between two samples


def overload(before: LoadSample | None, after: LoadSample | None) -> str | None:
    if before is None or after is None:
        return None
    available, stall = after.available_percent, after.memory_stall_percent or 0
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


# MERGED: Tells which of a pod's processes are its containers' first, which exec started, and which are the runtime's own.
# MERGED:
# MERGED: Who the parent of a process is depends on the runtime's monitor:
# MERGED:
# MERGED:     containerd, conmon-rs   one monitor for the pod, the parent of each container's first process and of each exec
# MERGED:     conmon                  one for each container, and one more for each hook or probe. That one is a child of crio, in
# MERGED:                             crio's cgroup or, with monitor_exec_cgroup, in the container's. `kubectl exec` has none
# MERGED:
# MERGED: OpenShift also puts each container's conmon in the pod's cgroup.


def is_monitor(task: TaskSample) -> bool:
    """True for a shim or a conmon in the pod's cgroups. Kata's shim in a container's cgroup can hold the workload."""
    if task.container_id is None:
        return is_shim(task.status.command)
    return task.status.command == CONMON and task.status.pid_nesting < 0


def _started_from_outside(tasks: Sequence[TaskSample]) -> dict[str, list[TaskSample]]:
    """By container, the processes of its outermost PID namespace whose parent is not in it."""
    containers: dict[str, dict[int, TaskSample]] = {}
    for task in sorted(tasks, key=lambda task: task.tid == task.pid):  # so that a process's first thread stands for it
        if task.container_id is not None and not is_monitor(task):
            containers.setdefault(task.container_id, {})[task.pid] = task
    found = {}
    for key, processes in containers.items():
        outermost = min(process.status.pid_nesting for process in processes.values())
        found[key] = [
            p for p in processes.values() if p.status.pid_nesting == outermost and p.status.ppid not in processes
        ]
    return found


def _first_process(candidates: list[TaskSample]) -> TaskSample | None:
    """PID 1, or where the PID namespace is shared, the oldest process. None where there is doubt."""
    first = [process for process in candidates if process.status.container_pid == 1 and process.tid == process.pid]
    starts = [process.start_ticks for process in candidates]
    if not first and candidates and None not in starts:
        oldest = min(start or 0 for start in starts)
        first = [process for process in candidates if process.start_ticks == oldest]
    return (first or candidates)[0] if len(first) == 1 or len(candidates) == 1 else None


def container_inits(tasks: Sequence[TaskSample]) -> set[int]:
    firsts = map(_first_process, _started_from_outside(tasks).values())
    return {first.pid for first in firsts if first}


def sandbox_pids(tasks: Sequence[TaskSample], named_containers: Collection[str]) -> set[int]:
    """The processes of the infra container, and the runtime's monitors. Under gVisor or Kata there is no infra container."""
    sandboxes = {
        key
        for key, candidates in _started_from_outside(tasks).items()
        if key not in named_containers and candidates and all(process.is_infra for process in candidates)
    }
    return {task.pid for task in tasks if task.container_id in sandboxes or is_monitor(task)}


def as_the_runtime_lists(
    tasks: list[TaskEvidence], sandboxes: Sequence[RuntimeObject], containers: Sequence[RuntimeObject]
) -> list[TaskEvidence]:
    """Corrects the tasks that were judged by their names, as in a recording that has no OOM scores."""
    # Several threads in a sandbox can be gVisor or Kata, with the whole workload inside.
    threaded = {task.container for task in tasks if task.tid != task.pid}
    infra, workloads = {sandbox.id for sandbox in sandboxes} - threaded, {container.id for container in containers}
    corrected = []
    for task in tasks:
        if task.container in infra:
            task = replace(task, sandbox=True)
        elif task.container in workloads and not is_shim(task.command):
            task = replace(task, sandbox=False)
        corrected.append(task)
    return corrected


def _exec_roots(roots: list[TaskSample], commands: Mapping[int | None, str]) -> list[TaskSample]:
    """Of one container's processes whose parent is outside it, those that are a hook's or a probe's."""
    if (first := _first_process(roots)) is None:
        return []
    others, monitor = [process for process in roots if process is not first], first.status.ppid
    # In a shared PID namespace an application's orphans go to the sandbox. With hostPID they go to its monitor.
    if commands.get(monitor) == CONMON:
        return [p for p in others if p.status.ppid != monitor and commands.get(p.status.ppid) == CONMON]
    execs = [process for process in others if process.status.ppid == monitor]
    return [] if first.status.pid_nesting < 0 and len(execs) > 1 else execs


def exec_trees(tasks: Sequence[TaskSample], parents: Mapping[int, Status]) -> set[int]:
    """The processes that the runtime started in a running container, as it does a hook, and their descendants."""
    commands: dict[int | None, str] = {pid: status.command for pid, status in parents.items()}
    children: dict[int | None, set[int]] = {}
    for task in tasks:
        children.setdefault(task.status.ppid, set()).add(task.pid)
    found: set[int] = set()
    generation = {root.pid for roots in _started_from_outside(tasks).values() for root in _exec_roots(roots, commands)}
    while generation:
        found |= generation
        generation = {child for parent in generation for child in children.get(parent, ())} - found
    return found


# MERGED: Folds two looks at a pod into Evidence. One look proves nothing: healthy tasks pass through every state.

MOST_TASKS = 32
MOST_CGROUPS = MOST_MOUNTS = MOST_FRAMES = 16
MOST_GAPS = 8
LONGEST_PATH = 400


def _neighbour(state: PodState, pid: int | None) -> Neighbour | None:
    status = state.neighbours.get(pid or 0)
    return None if not pid else Neighbour(pid, status.command, status.state) if status else Neighbour(pid)


def _tasks(before: PodState | None, after: PodState, names: Mapping[str, str]) -> list[TaskEvidence]:
    earlier = {task.tid: task for task in before.tasks} if before else {}
    members = {task.pid for task in after.tasks if not is_monitor(task)}
    inits, execs = container_inits(after.tasks), exec_trees(after.tasks, after.neighbours)
    sandbox = sandbox_pids(after.tasks, names)
    tasks = []
    for task in after.tasks:
        status, was = task.status, earlier.get(task.tid)
        if was and None not in (was.start_ticks, task.start_ticks) and was.start_ticks != task.start_ticks:
            was = None
        wait = wait_of(task.wchan, task.stack)
        same_wait = was is not None and (
            wait is wait_of(was.wchan, was.stack) if wait and wait.spins
            else (was.status.state, was.wchan, was.stack) == (status.state, task.wchan, task.stack)
        )  # fmt: skip
        counted = was is not None and None not in (was.status.switches, status.switches)
        tasks.append(
            TaskEvidence(
                pid=task.pid,
                tid=task.tid,
                command=clip(status.command, 64),
                state=status.state,
                wchan=task.wchan,
                stack=list(task.stack),
                kill_pending=status.kill_pending,
                cgroup=task.cgroup and clip(task.cgroup, LONGEST_PATH),
                container=task.container_id and (names.get(task.container_id) or short_id(task.container_id)),
                container_init=task.pid in inits,
                sandbox=task.pid in sandbox,
                steady=same_wait,
                ran=was.status.switches != status.switches if was and counted else None,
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


def _interest(task: TaskEvidence) -> tuple[bool, ...]:
    """Sorts the telling tasks first, so that a cut list leads to the same diagnosis."""
    known_wait = wait_of(task.wchan, task.stack) is not None
    telling = task.core_dumping or task.tracer is not None or known_wait or bool(task.modules)
    return (
        task.sandbox,
        not telling,
        task.state == "Z",
        task.state == "S",
        not task.container_init,
        not task.outside_parent,
    )


def _telling_frames(task: TaskEvidence) -> list[str]:
    wait = wait_of(task.wchan, task.stack)
    deep = [frame for frame in task.stack[MOST_FRAMES:] if wait and wait.symbols.match(frame)]
    return task.stack[:MOST_FRAMES] + deep[:1]


def _daemons(before: PodState | None, after: PodState) -> list[Neighbour]:
    earlier = {pid: status.state for pid, status in before.daemons.items()} if before else {}
    return [
        Neighbour(pid, status.command, status.state if earlier.get(pid, status.state) == status.state else None)
        for pid, status in sorted(after.daemons.items())[:8]
    ]


def _hung_helpers(before: PodState | None, after: PodState) -> list[MountHelper]:
    """Those that were there in both samples: a healthy one is done in milliseconds."""
    earlier = {helper.task.tid for helper in before.helpers} if before else set()
    found = []
    for helper in (helper for helper in after.helpers if helper.task.tid in earlier):
        task, wait = helper.task, wait_of(helper.task.wchan, helper.task.stack)
        target = helper.target and clip(helper.target, LONGEST_PATH)
        found.append(MountHelper(task.pid, task.status.command, target, wait and wait.blocker))
    return sorted(found, key=lambda h: (h.mount is None, h.command in KUBELETS, h.waits_for is None))[:4]


def _mounting_now(before: PodState | None, after: PodState) -> list[str]:
    """A mount or unmount of the pod's that began between the samples. Whether it hangs is not known yet."""
    earlier = {helper.task.tid for helper in before.helpers} if before else set()
    new = [helper.task for helper in after.helpers if helper.target and helper.task.tid not in earlier]
    return [f"{task.status.command} (PID {task.pid}) has only just begun on one of its volumes" for task in new]


def compare(evidence_id: str, before: PodState | None, after: PodState, names: Mapping[str, str]) -> Evidence:
    was_cold = {sample.path for sample in before.freezers if sample.state in COLD} if before else set()
    cgroups = [
        CgroupEvidence(
            clip(s.path, LONGEST_PATH), s.state, s.self_frozen, s.ancestor, s.state in COLD and s.path in was_cold
        )
        for s in after.freezers
    ]
    cgroups.sort(key=lambda cgroup: (not cgroup.self_frozen, cgroup.freezer not in COLD))
    tasks = sorted(_tasks(before, after, names), key=_interest)
    delivered = _kill_delivered(tasks, after) and after.all_tasks_listed and not after.unread_tasks
    for task in tasks[:MOST_TASKS]:
        task.stack = _telling_frames(task)
    held = {mount.device for mount in after.held_mounts}
    mounts = [
        MountEvidence(
            clip(m.path, LONGEST_PATH),
            clip(m.type, 64),
            clip(mask_mount_source(m.source), 200),
            m.device,
            m in after.held_mounts,
            m.device in after.node_devices,
        )
        for m in after.held_mounts + [mount for mount in after.visible_mounts if mount.device not in held]
    ]
    mounts.sort(key=lambda mount: mount.type in ("tmpfs", "overlay"))
    kept_mounts = mounts[:MOST_MOUNTS] + [mount for mount in mounts[MOST_MOUNTS:] if mount.held][:1]
    shims = [Neighbour(pid, s.command, s.state) for pid, s in sorted(after.neighbours.items()) if is_shim(s.command)]
    earlier_gaps = before.gaps if before else ["there is only one sample"]
    gaps = list(dict.fromkeys([*after.gaps, *earlier_gaps, *_mounting_now(before, after)]))
    return Evidence(
        id=evidence_id,
        complete=not gaps,
        gaps=[clip(gap, 300) for gap in gaps[:MOST_GAPS]],
        cgroup_version=after.cgroup_version,
        cgroups=cgroups[:MOST_CGROUPS],
        tasks=tasks[:MOST_TASKS],
        task_count=len(tasks) + after.unread_tasks if after.all_tasks_listed else None,
        mounts=kept_mounts,
        shims=shims[:8],
        suspended_devices=after.suspended_devices[:8],
        throttled=before is not None and after.throttled_periods > before.throttled_periods,
        memory_exhausted=after.memory_exhausted,
        kill_delivered=delivered,
        truncated=len(tasks) > MOST_TASKS or len(cgroups) > MOST_CGROUPS or len(mounts) > MOST_MOUNTS,
        daemons=_daemons(before, after),
        leftover_cgroups=[] if tasks else [clip(path, LONGEST_PATH) for path in after.cgroup_folders[:4]],
        mount_helpers=_hung_helpers(before, after),
        overload=overload(before.load if before else None, after.load),
        services=after.services,
    )
