"""Reads everything that can keep a pod from terminating."""

from collections.abc import Collection, Mapping
from functools import partial

from podthaw.api.stuck import COLD
from podthaw.kernel import parse
from podthaw.kernel.cgroups import CgroupReader
from podthaw.kernel.discovery import PodCgroups, detect_layout, find_pods, list_pod
from podthaw.kernel.pool import DeadlinePool
from podthaw.kernel.tasks import MOST_THREADS, find_zombies, read_status, read_tasks, read_waits
from podthaw.kernel.tree import Tree
from podthaw.rules.samples import FreezerSample, Mount, PodState, TaskSample
from podthaw.rules.text import count, listing
from podthaw.rules.waits import is_shim, wait_of

_READ_SECONDS = 3
_MOST_PROCESSES = 2000
_PSEUDO_FILESYSTEMS = {"proc", "sysfs", "tmpfs", "devpts", "devtmpfs", "mqueue", "cgroup", "cgroup2", "overlay", "nsfs"}
# A hung exec blocks `stack` but not `status`, so the two must not compete for workers.
_status_pool, _wait_pool = DeadlinePool(4), DeadlinePool()


class StateReader:
    """One look at the node. Make a new one for each sample."""

    def __init__(self, tree: Tree) -> None:
        self._tree = tree
        self._layout = detect_layout(tree, every_hierarchy=True)
        self._cgroups = CgroupReader(tree, self._layout)
        self._found = find_pods(tree, self._layout)
        self._mounts = parse.mountinfo(tree.read("proc/1/mountinfo", whole=True))
        self._zombies = _status_pool.run({id(self): partial(find_zombies, tree)}, _READ_SECONDS * 3).get(id(self))

    @property
    def uids(self) -> list[str]:
        return list(self._found.roots)

    def read(self, pods: Mapping[str, Collection[str]]) -> dict[str, PodState]:
        """The state of each pod, given by its cgroup's UID and the container IDs known for it."""
        listed = {uid: list_pod(self._tree, self._layout, uid, self._found.roots.get(uid, [])) for uid in pods}
        states = {uid: self._read_pod(listed[uid], {*ids, *listed[uid].containers}) for uid, ids in pods.items()}
        self._add_waits(states)
        for state in states.values():
            self._add_surroundings(state)
        return states

    def _read_pod(self, pod: PodCgroups, container_ids: set[str]) -> PodState:
        state = PodState(self._layout.version, self._freezers(pod))
        if self._found.unreadable or not pod.whole:
            state.gaps.append(
                f"part of the cgroup tree could not be listed ({listing(self._found.unreadable) or pod.uid})"
            )
        if not self._found.parents:
            state.gaps.append("no kubepods cgroup was found")
        state.all_tasks_listed = not state.gaps
        if self._mounts is None:
            state.gaps.append("the node's mount table could not be read")
        marks = {pod.uid, *container_ids}
        state.held_mounts = [mount for mount in self._mounts or () if marks.intersection(mount.path.split("/"))]
        for dirs in (pod.dirs, *pod.containers.values()):
            sample = self._cgroups.sample(dirs)
            state.throttled_periods += sample.throttled_periods or 0
            state.memory_exhausted |= bool(
                sample.limit_bytes and (sample.working_set_bytes or 0) >= 0.98 * sample.limit_bytes
            )
        self._add_tasks(pod, state)
        self._add_zombies(pod, state)
        return state

    def _freezers(self, pod: PodCgroups) -> list[FreezerSample]:
        mount = self._layout.mount_of("freezer") or ""
        own = [member.path for member in pod.members if member.mount == mount]
        above = [
            root.path[:end]
            for root in pod.roots
            if root.mount == mount
            for end in range(len(mount) + 1, len(root.path))
            if root.path[end] == "/"
        ]
        samples = [
            FreezerSample(
                parse.path_text(path.removeprefix(mount)), *self._cgroups.freezer(path), ancestor=path in above
            )
            for path in dict.fromkeys(above + own)
        ]
        return [s for s in samples if not s.ancestor or s.state in COLD]

    def _add_tasks(self, pod: PodCgroups, state: PodState) -> None:
        homes: dict[int, tuple[str, str | None]] = {}
        read, unread, freezer = set(), [], self._layout.mount_of("freezer")
        for member in sorted(pod.members, key=lambda member: member.mount == freezer):
            path = parse.path_text(member.path.removeprefix(member.mount))
            pids = self._cgroups.members(member.path)
            if pids is not None:
                read.add(path)
            elif self._tree.is_dir(member.path):
                unread.append(path)
            homes |= dict.fromkeys(pids or (), (path, member.container_id))
        if missed := [path for path in unread if path not in read]:
            state.all_tasks_listed = False
            state.gaps.append(f"the tasks of {listing(missed, 1)} could not be listed")
        if homes.pop(0, None):
            state.unread_tasks += 1
            state.gaps.append("a task is in a PID namespace that cannot be seen from here")
        jobs = {(id(self._tree), pid): partial(read_tasks, self._tree, pid) for pid in list(homes)[:_MOST_PROCESSES]}
        results, missing = _status_pool.run(jobs, _READ_SECONDS * 3), 0
        for pid, (cgroup, container_id) in homes.items():
            tasks, left_out = results.get((id(self._tree), pid), ([], 1))
            missing += left_out
            for task in tasks:
                task.cgroup, task.container_id = cgroup, container_id
            state.tasks += tasks
        if missing:
            state.unread_tasks += missing
            state.gaps.append(f"{count(missing, 'listed task')} could not be read")

    def _add_zombies(self, pod: PodCgroups, state: PodState) -> None:
        if self._zombies is None:
            state.gaps.append("the search for zombies did not finish")
        members = {task.pid: task for task in state.tasks}
        self._add_neighbours(state)
        # v1 shows no cgroup for a zombie, so it is also known by its parent: one of the pod's tasks, or its shim.
        shims = {pid for pid, status in state.neighbours.items() if is_shim(status.command)}
        for zombie, uid in self._zombies or ():
            parent = members.get(zombie.status.ppid or 0)
            if zombie.pid not in members and (
                uid == pod.uid or parent or (uid is None and zombie.status.ppid in shims)
            ):
                state.tasks.append(
                    TaskSample(zombie.pid, zombie.tid, zombie.status, None, parent.container_id if parent else None)
                )
        self._add_neighbours(state)

    def _add_neighbours(self, state: PodState) -> None:
        members = {task.pid for task in state.tasks}
        wanted = {task.status.tracer_pid for task in state.tasks} | ({t.status.ppid for t in state.tasks} - members)
        for pid in wanted - state.neighbours.keys():
            if pid and (status := read_status(self._tree, pid, pid)):
                state.neighbours[pid] = status

    def _add_waits(self, states: dict[str, PodState]) -> None:
        processes: dict[tuple[int, int], tuple[PodState, list[TaskSample]]] = {}
        for state in states.values():
            for task in sorted(state.tasks, key=lambda task: task.status.state == "S")[:MOST_THREADS]:
                processes.setdefault((id(self._tree), task.pid), (state, []))[1].append(task)
        jobs = {key: partial(read_waits, self._tree, tasks) for key, (_, tasks) in processes.items()}
        results = _wait_pool.run(jobs, _READ_SECONDS)
        for key, (state, tasks) in processes.items():
            if key not in results:
                state.gaps.append(f"reading the kernel stack of PID {key[1]} hangs")
            for task, wait in zip(tasks, results.get(key, ()), strict=False):
                task.start_ticks, task.wchan, task.stack = wait

    def _add_surroundings(self, state: PodState) -> None:
        """The filesystems and devices that a blocked task could be waiting for."""
        if not any(task.status.state == "D" or wait_of(task.wchan, task.stack) for task in state.tasks):
            return
        state.suspended_devices = self._suspended_devices()
        host: list[Mount] = [mount for mount in self._mounts or () if mount.type not in _PSEUDO_FILESYSTEMS]
        # An exiting task has no mount table any more, so its fellows are asked too.
        devices: set[str] = set()
        for pid in list(dict.fromkeys(t.pid for t in sorted(state.tasks, key=lambda t: t.status.state != "D")))[:8]:
            devices |= {m.device for m in parse.mountinfo(self._tree.read(f"proc/{pid}/mountinfo", whole=True)) or ()}
        by_device = {
            m.device: m for m in sorted(host, key=lambda m: (m.root == "/", -len(m.path))) if m.device in devices
        }
        state.visible_mounts = list(by_device.values())

    def _suspended_devices(self) -> list[str]:
        base = "sys/devices/virtual/block"
        return [
            parse.text(self._tree.read(f"{base}/{name}/dm/name") or name.encode()).strip()
            for name in self._tree.subdirs(base) or ()
            if name.startswith("dm-") and parse.number(self._tree.read(f"{base}/{name}/dm/suspended"))
        ]
