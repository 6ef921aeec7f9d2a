"""MERGED"""

from functools import partial

from podthaw.node.cgroups import CgroupReader
from podthaw.node.discovery import Layout, Member, PodCgroups
from podthaw.node.pool import DeadlinePool
from podthaw.node.threads import is_gone, read_status, read_tasks
from podthaw.node.tree import DeadlineTree, Tree
from podthaw.node.waits import is_shim
from podthaw.text import count, listing
from podthaw.usage.samples import PodState, TaskSample

# MERGED: Tells a sandbox's processes: the infra container's, and those of gVisor and Kata, which hide the pod's own.

# containerd, CRI-O and cri-dockerd all give it to the infra container. The kubelet's lowest for a workload is -997.
_INFRA_OOM_SCORE = b"-998"
_INFRA_NAMES = ("pause", "pod")  # upstream's and OpenShift's, for where the score tells nothing
_STARTERS = ("runc", "crun")  # which have their shim's score, also -998, until they set the container's
_HOST_UID_MAP = [b"0", b"0", b"4294967295"]

# As the kernel cuts them, to 15 bytes.
_NAMES = ("runsc", "gvisor", "qemu-system", "cloud-hyperviso", "firecracker", "virtiofsd")
# gVisor starts itself through /proc/self/exe, and Kata's Dragonball is a part of the shim. Their first argument tells.
_FIRST_ARGUMENTS = {"exe": b"runsc-sandbox", "containerd-shim": b"containerd-shim-kata-v2"}


def is_sandbox_runtime(tree: Tree, pid: int, command: str) -> bool:
    if (wanted := _FIRST_ARGUMENTS.get(command)) is None:
        return command.startswith(_NAMES)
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
        return not (command.startswith(_STARTERS) or is_shim(command) or is_sandbox_runtime(tree, pid, command))
    return command in _INFRA_NAMES and (score is None or _is_rootless(tree))


def may_be_first(pid: int, container_pid: int | None) -> bool:
    """Whether a process can be an infra container's first, which is PID 1 unless the pod has hostPID. It saves a read."""
    return container_pid in (1, pid, None)


# MERGED: Lists every task of one pod, and holds that list against all else that the kernel says of its cgroups.

_READ_SECONDS = 9
_MOST_PROCESSES = 2000
_MOST_LONE_THREADS = 64
_pool = DeadlinePool(8)  # of its own: a hung exec blocks `stack` but not `status`


def _is_infra(tree: Tree, task: TaskSample) -> bool:
    return may_be_first(task.pid, task.status.container_pid) and is_infra(tree, task.pid, task.status.command)


def _read_process(tree: Tree, pid: int) -> tuple[list[TaskSample], int]:
    tasks, left_out = read_tasks(tree, pid)
    if any(task.tid == pid and _is_infra(tree, task) for task in tasks):
        for task in tasks:
            task.is_infra = True
    return tasks, left_out


class TaskLister:
    def __init__(self, tree: Tree, layout: Layout) -> None:
        self._tree, self._cgroups = tree, CgroupReader(DeadlineTree(tree), layout)
        self._freezer = layout.mount_of("freezer")

    def add_tasks(self, pod: PodCgroups, state: PodState) -> None:
        # The freezer's hierarchy comes last, so that a task's cgroup is named as it is there.
        members = sorted(pod.members, key=lambda member: member.mount == self._freezer)
        missing = self._read(self._homes(members, state), state)
        if not missing:
            last_hierarchy = [member for member in members if member.mount == members[-1].mount]
            missing = self._add_lone_threads(last_hierarchy, state)
        if missing:
            state.unread_tasks += missing
            state.gaps.append(f"{count(missing, 'listed task')} could not be read")

    def _homes(self, members: list[Member], state: PodState) -> dict[int, Member]:
        homes: dict[int, Member] = {}
        read, unread = set(), []
        for member in members:
            pids = self._cgroups.members(member.path)
            if pids is not None:
                read.add(member.name)
            elif self._tree.is_dir(member.path):
                unread.append(member.name)
            homes |= dict.fromkeys(pids or (), member)
        if missed := [path for path in unread if path not in read]:
            state.all_tasks_listed = False
            state.gaps.append(f"the tasks of {listing(missed, 1)} could not be listed")
        if homes.pop(0, None):
            state.unread_tasks += 1
            state.gaps.append("a task is in a PID namespace that cannot be seen from here")
        return homes

    def _read(self, homes: dict[int, Member], state: PodState) -> int:
        """Returns how many tasks could not be read."""
        jobs = {(id(self._tree), pid): partial(_read_process, self._tree, pid) for pid in list(homes)[:_MOST_PROCESSES]}
        results, missing, known = _pool.run(jobs, _READ_SECONDS), 0, {task.tid for task in state.tasks}
        for pid, member in homes.items():
            tasks, left_out = results.get((id(self._tree), pid), ([], 1))
            missing += left_out
            for task in tasks:
                task.cgroup, task.container_id = member.name, member.container_id
            state.tasks += [task for task in tasks if task.tid not in known]
        return missing

    def _add_lone_threads(self, members: list[Member], state: PodState) -> int:
        """Those that only the list of threads has. Returns how many could not be read."""
        known = {task.tid for task in state.tasks} | ({0} if state.unread_tasks else set())
        lone = {tid: m for m in members for tid in self._cgroups.threads(m.path) or () if tid not in known}
        homes, missing = {}, max(0, len(lone) - _MOST_LONE_THREADS)
        for tid, member in list(lone.items())[:_MOST_LONE_THREADS]:
            if status := read_status(self._cgroups.tree, tid, tid):
                homes[status.pid or tid] = member
            elif not (tid and is_gone(self._tree, tid)):
                missing += 1
        return missing + self._read(homes, state)

    def add_unlisted(self, pod: PodCgroups, state: PodState) -> None:
        """A cgroup in which no task was found must be empty by the kernel's own flag and count too."""
        if state.unread_tasks:
            return
        occupied = {task.container_id for task in state.tasks}
        stray_zombies = any(task.container_id is None and task.status.state == "Z" for task in state.tasks)
        empty = [dirs for key, dirs in pod.containers.items() if key not in occupied]
        unlisted = [
            max(0 if stray_zombies else self._cgroups.task_count(dirs) or 0, bool(self._cgroups.populated(dirs)))
            for dirs in (*empty, *([] if state.tasks else [pod.dirs]))
        ]
        if tasks := max(unlisted, default=0):
            state.unread_tasks += tasks
            state.gaps.append(f"the kernel counts {count(tasks, 'task')} in the pod's cgroup that no list shows")

    def outside_containers(self, pod: PodCgroups, container_ids: set[str]) -> list[TaskSample] | None:
        """The first thread of each process that is in none of those containers. None unless all could be read."""
        found = {}
        for member in (member for member in pod.members if member.container_id not in container_ids):
            for pid in filter(None, self._cgroups.members(member.path) or ()):
                if pid not in found and (status := read_status(self._cgroups.tree, pid, pid)):
                    found[pid] = TaskSample(pid, pid, status, member.name, member.container_id)
                    found[pid].is_infra = _is_infra(self._cgroups.tree, found[pid])
                elif pid not in found and not is_gone(self._tree, pid):
                    return None
        return list(found.values())
