"""Tells which of a pod's processes are its containers' first, and which are the runtime's own."""

from collections.abc import Collection, Sequence

from podthaw.rules.samples import SANDBOX_COMMAND, TaskSample
from podthaw.rules.waits import is_shim


def _started_from_outside(tasks: Sequence[TaskSample]) -> dict[str, list[TaskSample]]:
    """By container, the processes of its outermost PID namespace whose parent is not in it."""
    containers: dict[str, dict[int, TaskSample]] = {}
    for task in sorted(tasks, key=lambda task: task.tid == task.pid):  # so that a process's first thread stands for it
        if task.container_id is not None:
            containers.setdefault(task.container_id, {})[task.pid] = task
    found = {}
    for key, processes in containers.items():
        outermost = min(process.status.pid_nesting for process in processes.values())
        found[key] = [
            p for p in processes.values() if p.status.pid_nesting == outermost and p.status.ppid not in processes
        ]
    return found


def container_inits(tasks: Sequence[TaskSample]) -> set[int]:
    """PID 1 of each container, or where the PID namespace is shared, its oldest process. None where there is doubt."""
    inits = set()
    for candidates in _started_from_outside(tasks).values():
        first = [process for process in candidates if process.status.container_pid == 1 and process.tid == process.pid]
        starts = [process.start_ticks for process in candidates]
        if not first and candidates and None not in starts:
            oldest = min(start or 0 for start in starts)
            first = [process for process in candidates if process.start_ticks == oldest]
        if len(first) == 1 or len(candidates) == 1:
            inits.add((first or candidates)[0].pid)
    return inits


def sandbox_pids(tasks: Sequence[TaskSample], named_containers: Collection[str]) -> set[int]:
    """The processes of the pause container, and the runtime's helpers that live in the pod's cgroup, such as conmon."""
    sandboxes = {
        key
        for key, candidates in _started_from_outside(tasks).items()
        if key not in named_containers and any(process.status.command == SANDBOX_COMMAND for process in candidates)
    }
    return {
        t.pid for t in tasks if t.container_id in sandboxes or (t.container_id is None and is_shim(t.status.command))
    }


def exec_trees(tasks: Sequence[TaskSample]) -> set[int]:
    """Of one container's processes, those that were started in it with exec, as a hook is, and their descendants."""
    inits = container_inits(tasks)
    roots = [process for found in _started_from_outside(tasks).values() for process in found]
    first = next((process for process in roots if process.pid in inits), None)
    # In a shared PID namespace an application's orphans go to the sandbox, and the runtime's children do not.
    execs = [p for p in roots if first and p is not first and p.status.ppid == first.status.ppid]
    if first is None or (first.status.pid_nesting < 0 and len(execs) > 1):  # with hostPID they go to the runtime too
        return set()
    found = [process.pid for process in execs]
    for parent in found:
        found += [task.pid for task in tasks if task.status.ppid == parent and task.pid not in found]
    return set(found)
