"""MERGED"""

from collections.abc import Collection, Mapping
from functools import partial

from podthaw.api.stuck import COLD
from podthaw.node import parse
from podthaw.node.cgroups import CgroupReader
from podthaw.node.discovery import PodCgroups, detect_layout, find_pods, list_pod
from podthaw.node.evidence import is_monitor
from podthaw.node.members import TaskLister
from podthaw.node.mount_paths import NODE_FOLDERS
from podthaw.node.mounts import pod_mounts
from podthaw.node.pool import DeadlinePool
from podthaw.node.scan import read_helpers, read_services, scan_processes
from podthaw.node.threads import MOST_THREADS, pod_of_process, read_status, read_waits
from podthaw.node.tree import DeadlineTree, Tree
from podthaw.node.waits import awaits_its_namespace, is_shim, wait_of
from podthaw.text import listing
from podthaw.usage.samples import FreezerSample, LoadSample, Mount, PodState, TaskSample

# MERGED: Reads how hard pressed the whole node is.


def read_load(tree: Tree) -> LoadSample:
    stat, meminfo = tree.read("proc/stat", whole=True), tree.read("proc/meminfo", whole=True) or b""
    total, available = parse.meminfo_bytes(meminfo, b"MemTotal"), parse.meminfo_bytes(meminfo, b"MemAvailable")
    vmstat = tree.read("proc/vmstat", whole=True)
    paged_in, paged_out = parse.keyed(vmstat, b"pgpgin"), parse.keyed(vmstat, b"pgpgout")
    return LoadSample(
        cpus=parse.cpu_count(stat),
        runnable=parse.keyed(stat, b"procs_running"),
        cpu_stall_percent=parse.stall_percent(tree.read("proc/pressure/cpu"), b"some"),
        memory_stall_percent=parse.stall_percent(tree.read("proc/pressure/memory"), b"full"),
        io_stall_percent=parse.stall_percent(tree.read("proc/pressure/io"), b"full"),
        available_percent=100 * available / total if total and available is not None else None,
        paged_kib=None if paged_in is None or paged_out is None else paged_in + paged_out,
    )


# MERGED: Reads everything that can keep a pod from terminating.

_READ_SECONDS = 3
_MOST_DAEMONS = 8
_MOST_CHILDREN = 64
_PSEUDO_FILESYSTEMS = {"proc", "sysfs", "tmpfs", "devpts", "devtmpfs", "mqueue", "cgroup", "cgroup2", "overlay", "nsfs"}
_NODE_GAPS_FILE = "proc/unread"  # only in a recording, where a process that was missed would pass for none
_wait_pool = DeadlinePool()


class StateReader:
    """One look at the node. Make a new one for each sample. No read of /proc is made without a deadline."""

    def __init__(self, tree: Tree) -> None:
        self._tree, self._proc = tree, DeadlineTree(tree)
        self._layout = detect_layout(tree, every_hierarchy=True)
        self._cgroups, self._tasks = CgroupReader(self._proc, self._layout), TaskLister(tree, self._layout)
        self._found = find_pods(tree, self._layout)
        likely_kubelets = [pid for path in self._found.kubelet_services for pid in self._cgroups.members(path) or ()]
        self._scan = scan_processes(tree, first=likely_kubelets)
        self._mount_gaps: list[str] = []
        self._mounts = self._read_mounts()
        self._mounts_under: dict[str, list[Mount]] = {}  # by each part of the path that can be a UID or an ID
        for mount in self._mounts:
            for part in dict.fromkeys(mount.path.split("/")):
                self._mounts_under.setdefault(part, []).append(mount)

    def _read_mounts(self) -> list[Mount]:
        """The kubelet and the runtime can have a mount namespace of their own, which PID 1 does not see."""
        daemons = sorted(self._scan.daemons, key=lambda daemon: not daemon.is_kubelet)[:_MOST_DAEMONS]
        if len(self._scan.daemons) > _MOST_DAEMONS:
            self._mount_gaps.append("there are too many kubelets and runtimes to read all their mount tables")
        owners = {1: "node"} | {daemon.pid: "kubelet" if daemon.is_kubelet else "runtime" for daemon in daemons}
        mounts: dict[tuple[str, str], Mount] = {}
        for pid, owner in owners.items():
            table = parse.mountinfo(self._proc.read(f"proc/{pid}/mountinfo", whole=True))
            if table is None:
                self._mount_gaps.append(f"the {owner}'s mount table could not be read")
            for mount in table or ():
                mounts.setdefault((mount.path, mount.device), mount)
        return list(mounts.values())

    @property
    def uids(self) -> list[str]:
        return list(self._found.roots)

    def read(self, pods: Mapping[str, Collection[str]]) -> dict[str, PodState]:
        """The state of each pod, given by its cgroup's UID and the container IDs known for it."""
        listed = {uid: list_pod(self._tree, self._layout, uid, self._found.roots.get(uid, [])) for uid in pods}
        states = {uid: self._read_pod(listed[uid], {*ids, *listed[uid].containers}) for uid, ids in pods.items()}
        self._add_waits(states)
        daemons = {daemon.pid: daemon.status for daemon in self._scan.daemons if daemon.status}
        helpers, helper_gaps = read_helpers(self._tree, self._scan)
        node_gaps, load = self._node_gaps(helper_gaps), read_load(self._proc)
        kubelets_first = sorted(self._scan.daemons, key=lambda daemon: (not daemon.is_kubelet, daemon.pid))
        services = read_services(self._proc, kubelets_first[:_MOST_DAEMONS], self._found.kubelet_services)
        for uid, state in states.items():
            state.daemons, state.load, state.services = daemons, load, services
            state.helpers = [helper for helper in helpers if helper.target is None or uid in helper.target]
            self._add_surroundings(state)
            self._doubt_zombies(state)
            state.gaps += node_gaps
        return states

    def _node_gaps(self, helper_gaps: list[str]) -> list[str]:
        """A process that was missed can be any pod's hung unmount, or a kubelet with mounts of its own."""
        gaps = list(helper_gaps)
        if not self._scan.finished:
            gaps.append("not all of the node's processes could be read in time")
        if not self._tree.is_live:
            return gaps + parse.text(self._tree.read(_NODE_GAPS_FILE) or b"").splitlines()
        if gaps:
            self._tree.keep(_NODE_GAPS_FILE, "\n".join(gaps).encode())
        return gaps

    def _read_pod(self, pod: PodCgroups, container_ids: set[str]) -> PodState:
        state = PodState(self._layout.version, self._freezers(pod))
        state.cgroup_folders = [f"/{parse.path_text(root.path)}" for root in pod.roots]
        if self._found.unreadable or not pod.whole:
            state.gaps.append(
                f"part of the cgroup tree could not be listed ({listing(self._found.unreadable) or pod.uid})"
            )
        if not self._found.parents:
            state.gaps.append("no kubepods cgroup was found")
        state.all_tasks_listed = not state.gaps
        state.gaps += self._mount_gaps
        held = {id(mount) for mark in {pod.uid, *container_ids} for mount in self._mounts_under.get(mark, ())}
        state.held_mounts = [mount for mount in self._mounts if id(mount) in held] if held else []
        for dirs in (pod.dirs, *pod.containers.values()):
            sample = self._cgroups.sample(dirs)
            state.throttled_periods += sample.throttled_periods or 0
            state.memory_exhausted |= bool(
                sample.limit_bytes and (sample.working_set_bytes or 0) >= 0.98 * sample.limit_bytes
            )
        self._tasks.add_tasks(pod, state)
        self._add_zombies(pod, state)
        self._tasks.add_unlisted(pod, state)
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

    def _add_zombies(self, pod: PodCgroups, state: PodState) -> None:
        members = {task.pid: task for task in state.tasks}
        self._add_neighbours(state)
        # v1 shows no cgroup for a zombie, so it is also known by its parent: one of the pod's tasks, or its shim.
        shims = {pid for pid, status in state.neighbours.items() if is_shim(status.command)}
        found = (
            self._scan.zombies
            if self._scan.has_all_zombies
            else self._scan.zombies + self._zombies_of([*shims, *members], members)
        )
        for zombie, uid in {zombie.pid: (zombie, uid) for zombie, uid in found}.values():
            parent = members.get(zombie.status.ppid or 0)
            if zombie.pid not in members and (
                uid == pod.uid or parent or (uid is None and zombie.status.ppid in shims)
            ):
                state.tasks.append(
                    TaskSample(zombie.pid, zombie.tid, zombie.status, None, parent.container_id if parent else None)
                )
        self._add_neighbours(state)

    def _zombies_of(self, parents: list[int], known: Collection[int]) -> list[tuple[TaskSample, str | None]]:
        """Where one pod's zombies usually are, for when there was no time to look at every process of the node."""
        lists = (self._proc.read(f"proc/{pid}/task/{pid}/children") for pid in parents[:_MOST_CHILDREN])
        children = [pid for data in lists for pid in parse.pids(data) or () if pid not in known][:_MOST_CHILDREN]
        statuses = ((pid, read_status(self._proc, pid, pid)) for pid in children)
        return [
            (TaskSample(pid, pid, status), pod_of_process(self._proc, pid))
            for pid, status in statuses
            if status and status.state == "Z"
        ]

    def _doubt_zombies(self, state: PodState) -> None:
        """A zombie holds no file, mount or address. One that was missed matters only if something waits for it."""
        if not self._scan.has_all_zombies and any(awaits_its_namespace(t.wchan, t.stack) for t in state.tasks):
            state.gaps.append("the search for zombies did not finish")

    def _add_neighbours(self, state: PodState) -> None:
        members = {task.pid for task in state.tasks if not is_monitor(task)}
        wanted = {task.status.tracer_pid for task in state.tasks} | ({t.status.ppid for t in state.tasks} - members)
        for pid in wanted - state.neighbours.keys():
            if pid and (status := read_status(self._proc, pid, pid)):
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
        if not any(t.status.state == "D" or t.modules or wait_of(t.wchan, t.stack) for t in state.tasks):
            return
        state.node_devices = {mount.device for mount in self._mounts if mount.path in NODE_FOLDERS}
        state.suspended_devices = self._suspended_devices()
        host: list[Mount] = [mount for mount in self._mounts if mount.type not in _PSEUDO_FILESYSTEMS]
        # A thread that has exited has no mount table any more, so its fellows are asked too.
        devices: set[str] = set()
        own_fuse: list[Mount] = []  # a pod can mount one that the node does not see, and its connection can be aborted
        for task in sorted(state.tasks, key=lambda t: (t.status.state != "D", t.tid != t.pid))[:8]:
            paths = (f"proc/{task.pid}/mountinfo", f"proc/{task.pid}/task/{task.tid}/mountinfo")
            seen = next(filter(None, (pod_mounts(self._proc, path) for path in paths)), [])
            devices |= {mount.device for mount in seen}
            own_fuse += [mount for mount in seen if mount.type.startswith("fuse")]
            state.node_devices |= {mount.device for mount in seen if mount.root.endswith("/etc-hosts")}
        by_device = {
            m.device: m for m in sorted(host, key=lambda m: (m.root == "/", -len(m.path))) if m.device in devices
        }
        state.visible_mounts = list(({mount.device: mount for mount in own_fuse} | by_device).values())

    def _suspended_devices(self) -> list[str]:
        base = "sys/devices/virtual/block"
        return [
            parse.text(self._tree.read(f"{base}/{name}/dm/name") or name.encode()).strip()
            for name in self._tree.subdirs(base) or ()
            if name.startswith("dm-") and parse.number(self._tree.read(f"{base}/{name}/dm/suspended"))
        ]
