"""Takes one sample of everything in the kernel that can keep a pod from terminating.

`StateReader` reads what all pods share once: the cgroup tree, the node's processes and its mounts. Then it fills a
PodState for each pod. An empty PodState can make a force deletion Safe, so whatever could not be read is noted in its
`gaps`. For the same reason `TaskLister` checks the tasks that it finds against all else that the kernel says of the
pod's cgroups.
"""

from collections.abc import Collection, Mapping
from functools import partial

from podthaw.api.stuck import FROZEN_STATES
from podthaw.node import parse
from podthaw.node.cgroups import CgroupReader
from podthaw.node.discovery import CgroupLayout, MemberCgroup, PodCgroups, detect_layout, find_pods, list_pod
from podthaw.node.mount_devices import MountDevices
from podthaw.node.mount_paths import NODE_FOLDERS
from podthaw.node.mounts import pod_mounts, suspended_devices
from podthaw.node.plugins import read_network_calls
from podthaw.node.pool import DeadlinePool
from podthaw.node.roles import is_infra, is_monitor, may_be_first
from podthaw.node.scan import read_helpers, read_services, scan_processes
from podthaw.node.threads import MAX_THREADS, is_gone, pod_of_process, read_status, read_tasks, read_waits
from podthaw.node.totals import read_load
from podthaw.node.tree import DeadlineTree, Tree
from podthaw.node.waits import awaits_its_namespace, is_shim, wait_of
from podthaw.text import count, listing
from podthaw.usage.samples import FreezerSample, Mount, PodState, TaskSample

_LIST_SECONDS = 9  # for the status of all of one pod's tasks
_STACK_SECONDS = 3
_MAX_PROCESSES = 2000
_MAX_LONE_THREADS = 64
_MAX_DAEMONS = 8
_MAX_CHILDREN = 64
_PSEUDO_FILESYSTEMS = {"proc", "sysfs", "tmpfs", "devpts", "devtmpfs", "mqueue", "cgroup", "cgroup2", "overlay", "nsfs"}
_NODE_GAPS_FILE = "proc/unread"  # only in a recording, where a process that was missed would pass for none
# Separate pools, since a hung exec blocks `stack` but not `status`.
_list_pool = DeadlinePool(8)
_stack_pool = DeadlinePool()


def _is_infra(tree: Tree, task: TaskSample) -> bool:
    return may_be_first(task.pid, task.status.container_pid) and is_infra(tree, task.pid, task.status.command)


def _read_process(tree: Tree, pid: int) -> tuple[list[TaskSample], int]:
    """The process's threads, and how many more could not be read."""
    tasks, left_out = read_tasks(tree, pid)
    if any(task.tid == pid and _is_infra(tree, task) for task in tasks):
        for task in tasks:
            task.is_infra = True
    return tasks, left_out


class TaskLister:
    """Lists every task of one pod."""

    def __init__(self, tree: Tree, layout: CgroupLayout) -> None:
        self._tree = tree
        self._cgroups = CgroupReader(DeadlineTree(tree), layout)
        self._freezer = layout.mount_of("freezer")

    def add_tasks(self, pod: PodCgroups, state: PodState) -> None:
        # The freezer's hierarchy comes last, so that a task's cgroup is named as it is there.
        members = sorted(pod.members, key=lambda member: member.mount == self._freezer)
        missing = self._read(self._cgroups_by_pid(members, state), state)
        if not missing:
            last_hierarchy = [member for member in members if member.mount == members[-1].mount]
            missing = self._add_lone_threads(last_hierarchy, state)
        if missing:
            state.unread_tasks += missing
            state.gaps.append(f"{count(missing, 'listed task')} could not be read")

    def _cgroups_by_pid(self, members: list[MemberCgroup], state: PodState) -> dict[int, MemberCgroup]:
        cgroups_by_pid: dict[int, MemberCgroup] = {}
        read = set()
        unread = []
        for member in members:
            pids = self._cgroups.members(member.path)
            if pids is not None:
                read.add(member.name)
            elif self._tree.is_dir(member.path):
                unread.append(member.name)
            cgroups_by_pid |= dict.fromkeys(pids or (), member)
        if missed := [path for path in unread if path not in read]:
            state.all_tasks_listed = False
            state.gaps.append(f"the tasks of {listing(missed, 1)} could not be listed")
        if cgroups_by_pid.pop(0, None):  # a PID outside our namespace is listed as 0
            state.unread_tasks += 1
            state.gaps.append("a task is in a PID namespace that cannot be seen from here")
        return cgroups_by_pid

    def _read(self, cgroups_by_pid: dict[int, MemberCgroup], state: PodState) -> int:
        """Adds the tasks of these processes. Returns how many could not be read."""
        jobs = {
            (id(self._tree), pid): partial(_read_process, self._tree, pid)
            for pid in list(cgroups_by_pid)[:_MAX_PROCESSES]
        }
        results = _list_pool.run(jobs, _LIST_SECONDS)
        known = {task.tid for task in state.tasks}
        missing = 0
        for pid, member in cgroups_by_pid.items():
            tasks, left_out = results.get((id(self._tree), pid), ([], 1))
            missing += left_out
            for task in tasks:
                task.cgroup, task.container_id = member.name, member.container_id
            state.tasks += [task for task in tasks if task.tid not in known]
        return missing

    def _add_lone_threads(self, members: list[MemberCgroup], state: PodState) -> int:
        """Adds the tasks that are only in a cgroup's list of threads. Returns how many could not be read."""
        known = {task.tid for task in state.tasks}
        if state.unread_tasks:
            known.add(0)  # a task outside our PID namespace has been counted already
        lone = {tid: m for m in members for tid in self._cgroups.threads(m.path) or () if tid not in known}
        cgroups_by_pid = {}
        missing = max(0, len(lone) - _MAX_LONE_THREADS)
        for tid, member in list(lone.items())[:_MAX_LONE_THREADS]:
            if status := read_status(self._cgroups.tree, tid, tid):
                cgroups_by_pid[status.pid or tid] = member
            elif not (tid and is_gone(self._tree, tid)):
                missing += 1
        return missing + self._read(cgroups_by_pid, state)

    def add_unlisted(self, pod: PodCgroups, state: PodState) -> None:
        """A cgroup in which no task was found must be empty by the kernel's own flag and count too."""
        if state.unread_tasks:
            return
        occupied = {task.container_id for task in state.tasks}
        stray_zombies = any(task.container_id is None and task.status.state == "Z" for task in state.tasks)
        empty = [dirs for key, dirs in pod.containers.items() if key not in occupied]
        if not state.tasks:
            empty.append(pod.dirs)
        tasks = 0
        for dirs in empty:
            if not stray_zombies:  # a zombie whose container is unknown can be what this cgroup counts
                tasks = max(tasks, self._cgroups.task_count(dirs) or 0)
            if self._cgroups.populated(dirs):
                tasks = max(tasks, 1)
        if tasks:
            state.unread_tasks += tasks
            state.gaps.append(f"the kernel counts {count(tasks, 'task')} in the pod's cgroup that no list shows")

    def outside_containers(self, pod: PodCgroups, container_ids: set[str]) -> list[TaskSample] | None:
        """The first thread of each process that is in none of those containers. None unless all could be read."""
        found = {}
        for member in pod.members:
            if member.container_id in container_ids:
                continue
            for pid in self._cgroups.members(member.path) or ():
                if not pid or pid in found:
                    continue
                if status := read_status(self._cgroups.tree, pid, pid):
                    task = found[pid] = TaskSample(pid, pid, status, member.name, member.container_id)
                    task.is_infra = _is_infra(self._cgroups.tree, task)
                elif not is_gone(self._tree, pid):
                    return None
        return list(found.values())


class StateReader:
    """Make a new one for each sample. No read of /proc is made without a deadline."""

    def __init__(self, tree: Tree) -> None:
        self._tree = tree
        self._proc = DeadlineTree(tree)
        self._layout = detect_layout(tree, every_hierarchy=True)
        self._cgroups = CgroupReader(self._proc, self._layout)
        self._tasks = TaskLister(tree, self._layout)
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
        daemons = sorted(self._scan.daemons, key=lambda daemon: not daemon.is_kubelet)[:_MAX_DAEMONS]
        if len(self._scan.daemons) > _MAX_DAEMONS:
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

    def read(self, pods: Mapping[str, Collection[str]]) -> dict[str, PodState]:
        """The state of each pod, given by its cgroup's UID and the container IDs known for it."""
        listed = {uid: list_pod(self._tree, self._layout, uid, self._found.roots.get(uid, [])) for uid in pods}
        states = {uid: self._read_pod(listed[uid], {*ids, *listed[uid].containers}) for uid, ids in pods.items()}
        self._add_waits(states)
        daemons = {daemon.pid: daemon.status for daemon in self._scan.daemons if daemon.status}
        helpers, helper_gaps = read_helpers(self._tree, self._scan)
        network_calls = read_network_calls(self._tree, self._scan)
        devices = MountDevices(self._tree)
        failed_node_disks = devices.failed_node_disks(self._mounts, [daemon.command for daemon in self._scan.daemons])
        node_gaps = self._node_gaps(helper_gaps)
        load = read_load(self._proc)
        kubelets_first = sorted(self._scan.daemons, key=lambda daemon: (not daemon.is_kubelet, daemon.pid))
        services = read_services(self._proc, kubelets_first[:_MAX_DAEMONS], self._found.kubelet_services)
        for uid, state in states.items():
            state.daemons = daemons
            state.load = load
            state.services = services
            state.helpers = [helper for helper in helpers if helper.target is None or uid in helper.target]
            state.network_calls = [call for call in network_calls if call.target in (None, uid)]
            state.failed_node_disks = failed_node_disks
            self._add_surroundings(state)
            state.held_mounts = list(map(devices.with_disks, state.held_mounts))
            state.visible_mounts = list(map(devices.with_disks, state.visible_mounts))
            self._note_missed_zombies(state)
            state.gaps += node_gaps
        return states

    def _node_gaps(self, helper_gaps: list[str]) -> list[str]:
        """The gaps that all pods share.

        A missed process can be any pod's hung unmount, or a kubelet with its own mounts.
        """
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
        """The state of each of the pod's cgroups, and of each ancestor that is frozen or freezing."""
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
        return [s for s in samples if not s.ancestor or s.state in FROZEN_STATES]

    def _add_zombies(self, pod: PodCgroups, state: PodState) -> None:
        members = {task.pid: task for task in state.tasks}
        self._add_neighbours(state)
        # v1 shows no cgroup for a zombie, so it is also known by its parent: one of the pod's tasks, or its shim.
        shims = {pid for pid, status in state.neighbours.items() if is_shim(status.command)}
        found = self._scan.zombies
        if not self._scan.has_all_zombies:
            found = found + self._zombies_of([*shims, *members], members)
        for zombie, uid in {zombie.pid: (zombie, uid) for zombie, uid in found}.values():
            parent = members.get(zombie.status.ppid or 0)
            is_the_pods = uid == pod.uid or parent is not None or (uid is None and zombie.status.ppid in shims)
            if is_the_pods and zombie.pid not in members:
                state.tasks.append(
                    TaskSample(zombie.pid, zombie.tid, zombie.status, None, parent.container_id if parent else None)
                )
        self._add_neighbours(state)

    def _zombies_of(self, parents: list[int], known: Collection[int]) -> list[tuple[TaskSample, str | None]]:
        """The zombies among the children of these processes. For when there was no time to read the whole node's."""
        lists = (self._proc.read(f"proc/{pid}/task/{pid}/children") for pid in parents[:_MAX_CHILDREN])
        children = [pid for data in lists for pid in parse.pids(data) or () if pid not in known][:_MAX_CHILDREN]
        statuses = ((pid, read_status(self._proc, pid, pid)) for pid in children)
        return [
            (TaskSample(pid, pid, status), pod_of_process(self._proc, pid))
            for pid, status in statuses
            if status and status.state == "Z"
        ]

    def _note_missed_zombies(self, state: PodState) -> None:
        """A zombie holds no file, mount or address. One that was missed matters only if something waits for it."""
        if not self._scan.has_all_zombies and any(awaits_its_namespace(t.wchan, t.stack) for t in state.tasks):
            state.gaps.append("the search for zombies did not finish")

    def _add_neighbours(self, state: PodState) -> None:
        """Adds the tracers of the pod's tasks, and their parents outside the pod."""
        members = {task.pid for task in state.tasks if not is_monitor(task)}
        wanted = {task.status.tracer_pid for task in state.tasks} | ({t.status.ppid for t in state.tasks} - members)
        for pid in wanted - state.neighbours.keys():
            if pid and (status := read_status(self._proc, pid, pid)):
                state.neighbours[pid] = status

    def _add_waits(self, states: dict[str, PodState]) -> None:
        processes: dict[tuple[int, int], tuple[PodState, list[TaskSample]]] = {}
        for state in states.values():
            for task in sorted(state.tasks, key=lambda task: task.status.state == "S")[:MAX_THREADS]:
                processes.setdefault((id(self._tree), task.pid), (state, []))[1].append(task)
        jobs = {key: partial(read_waits, self._tree, tasks) for key, (_, tasks) in processes.items()}
        results = _stack_pool.run(jobs, _STACK_SECONDS)
        for key, (state, tasks) in processes.items():
            if key not in results:
                state.gaps.append(f"reading the kernel stack of PID {key[1]} hangs")
            for task, wait in zip(tasks, results.get(key, ()), strict=False):
                task.start_ticks, task.wchan, task.stack = wait

    def _add_surroundings(self, state: PodState) -> None:
        """Adds the filesystems and devices that a blocked task could be waiting for."""
        if not any(t.status.state == "D" or t.modules or wait_of(t.wchan, t.stack) for t in state.tasks):
            return
        state.node_devices = {mount.device for mount in self._mounts if mount.path in NODE_FOLDERS}
        state.suspended_devices = suspended_devices(self._tree)
        host: list[Mount] = [mount for mount in self._mounts if mount.type not in _PSEUDO_FILESYSTEMS]
        # A thread that has exited has no mount table any more, so several threads are asked.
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
