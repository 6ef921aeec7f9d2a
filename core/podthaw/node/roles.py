"""Tells what each of a pod's processes is: the sandbox, the runtime's monitor, a container's first process, or an exec.

The sandbox is the infra container, or the processes of gVisor or Kata, which hide the pod's own. The other roles follow
from each process's parent, which depends on the runtime's monitor:

    containerd, conmon-rs   one monitor for the pod, the parent of each container's first process and of each exec
    conmon                  one for each container, and one more for each hook or probe. That one is a child of crio, in
                            crio's cgroup or, with monitor_exec_cgroup, in the container's. `kubectl exec` has none

OpenShift also puts each container's conmon in the pod's cgroup.
"""

from collections.abc import Collection, Mapping, Sequence

from msgspec.structs import replace

from podthaw.api.evidence import RuntimeObject
from podthaw.api.stuck import TaskEvidence
from podthaw.node.tree import Tree
from podthaw.node.waits import CONMON, is_shim
from podthaw.usage.samples import Status, TaskSample

# containerd, CRI-O and cri-dockerd all give this score to the infra container. A workload's is -997 or higher.
_INFRA_OOM_SCORE = b"-998"
_INFRA_NAMES = ("pause", "pod")  # upstream's and OpenShift's. They count only where the score tells nothing
_OCI_RUNTIMES = ("runc", "crun")  # these have their shim's score, also -998, until they set the container's
_HOST_UID_MAP = [b"0", b"0", b"4294967295"]  # /proc/PID/uid_map outside a user namespace

# The processes of gVisor and Kata. The kernel cuts a name to 15 bytes.
_SANDBOX_RUNTIME_NAMES = ("runsc", "gvisor", "qemu-system", "cloud-hyperviso", "firecracker", "virtiofsd")
# gVisor starts itself through /proc/self/exe, and Kata's Dragonball is a part of the shim. Their first argument tells.
_FIRST_ARGUMENTS = {"exe": b"runsc-sandbox", "containerd-shim": b"containerd-shim-kata-v2"}


def is_sandbox_runtime(tree: Tree, pid: int, command: str) -> bool:
    """True for a process of gVisor or Kata."""
    if (wanted := _FIRST_ARGUMENTS.get(command)) is None:
        return command.startswith(_SANDBOX_RUNTIME_NAMES)
    path = f"proc/{pid}/cmdline"
    if (tree.glance(path) or b"").partition(b"\0")[0].rpartition(b"/")[2] != wanted:
        return False
    tree.keep(path, wanted)  # never the whole line, which may hold secrets
    return True


def _is_rootless(tree: Tree) -> bool:
    """In a user namespace, the runtime cannot lower a score."""
    uid_map = tree.read("proc/1/uid_map")
    return uid_map is not None and uid_map.split() != _HOST_UID_MAP


def is_infra(tree: Tree, pid: int, command: str) -> bool:
    """True for the process that only holds a pod's namespaces. Its name proves nothing, since any image can choose it."""
    score = tree.read(f"proc/{pid}/oom_score_adj")
    if score is not None and score.strip() == _INFRA_OOM_SCORE:
        return not (command.startswith(_OCI_RUNTIMES) or is_shim(command) or is_sandbox_runtime(tree, pid, command))
    return command in _INFRA_NAMES and (score is None or _is_rootless(tree))


def may_be_first(pid: int, container_pid: int | None) -> bool:
    """Whether a process can be an infra container's first, which is PID 1 unless the pod has hostPID. It saves a read."""
    return container_pid in (1, pid, None)


def is_monitor(task: TaskSample) -> bool:
    """True for a shim or a conmon in the pod's cgroups. Kata's shim in a container's cgroup can hold the workload."""
    if task.container_id is None:
        return is_shim(task.status.command)
    return task.status.command == CONMON and task.status.pid_nesting < 0


def _started_from_outside(tasks: Sequence[TaskSample]) -> dict[str, list[TaskSample]]:
    """For each container, the processes of its outermost PID namespace whose parent is outside the container."""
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
    if len(candidates) == 1:
        return candidates[0]
    first = [process for process in candidates if process.status.container_pid == 1 and process.tid == process.pid]
    starts = [process.start_ticks for process in candidates]
    if not first and candidates and None not in starts:
        oldest = min(start or 0 for start in starts)
        first = [process for process in candidates if process.start_ticks == oldest]
    return first[0] if len(first) == 1 else None


def container_inits(tasks: Sequence[TaskSample]) -> set[int]:
    firsts = map(_first_process, _started_from_outside(tasks).values())
    return {first.pid for first in firsts if first}


def sandbox_pids(tasks: Sequence[TaskSample], named_containers: Collection[str]) -> set[int]:
    """The processes of the infra container, and the runtime's monitors.

    Under gVisor or Kata there is no infra container.
    """
    sandboxes = {
        key
        for key, candidates in _started_from_outside(tasks).items()
        if key not in named_containers and candidates and all(process.is_infra for process in candidates)
    }
    return {task.pid for task in tasks if task.container_id in sandboxes or is_monitor(task)}


def correct_sandbox_flags(
    tasks: list[TaskEvidence], sandboxes: Sequence[RuntimeObject], containers: Sequence[RuntimeObject]
) -> list[TaskEvidence]:
    """Sets each task's `sandbox` by the runtime's lists. It was judged by its name if a recording has no OOM scores."""
    # Several threads in a sandbox can be gVisor or Kata, with the whole workload inside.
    threaded = {task.container for task in tasks if task.tid != task.pid}
    infra = {sandbox.id for sandbox in sandboxes} - threaded
    workloads = {container.id for container in containers}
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
    others = [process for process in roots if process is not first]
    monitor = first.status.ppid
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
