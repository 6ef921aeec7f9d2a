"""Tells which of a pod's processes are its containers' first, which exec started, and which are the runtime's own.

Who the parent of a process is depends on the runtime's monitor:

    containerd, conmon-rs   one monitor for the pod, the parent of each container's first process and of each exec
    conmon                  one for each container, and one more for each hook or probe. That one is a child of crio, in
                            crio's cgroup or, with monitor_exec_cgroup, in the container's. `kubectl exec` has none

OpenShift also puts each container's conmon in the pod's cgroup.
"""

from collections.abc import Collection, Mapping, Sequence

from msgspec.structs import replace

from podthaw.api.findings import RuntimeObject
from podthaw.api.stuck import TaskEvidence
from podthaw.rules.samples import Status, TaskSample
from podthaw.rules.waits import CONMON, is_shim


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
