"""Folds two looks at a pod into Evidence. One look proves nothing: healthy tasks pass through every state."""

from collections.abc import Mapping

from podthaw.api.findings import MountHelper
from podthaw.api.stuck import COLD, CgroupEvidence, Evidence, MountEvidence, Neighbour, TaskEvidence
from podthaw.masking import mask_mount_source
from podthaw.rules.samples import PodState
from podthaw.rules.stuck.load import overload
from podthaw.rules.stuck.roles import container_inits, exec_trees, is_monitor, sandbox_pids
from podthaw.rules.text import clip, short_id
from podthaw.rules.waits import KUBELETS, awaits_its_namespace, is_shim, wait_of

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
