"""One pass over all of the node's processes, for what no pod's cgroup lists: zombies, daemons and mount programs.

`scan_processes` finds them. `read_helpers` then reads what the mount programs wait for, since they run outside the pod
that they hold up, and `read_services` reads how the node runs its daemons.
"""

import re
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from typing import NamedTuple

from podthaw.api.stuck import DaemonUnit, NodeServices
from podthaw.node import parse
from podthaw.node.pool import DeadlinePool
from podthaw.node.services import BOTTLEROCKET_UNIT, DISTRIBUTION_UNIT, Manager
from podthaw.node.threads import is_gone, list_threads, pod_of_process, read_status, read_waits, unit_in
from podthaw.node.tree import Tree
from podthaw.node.waits import KUBELETS, RUNTIMES, wait_of
from podthaw.usage.samples import HelperSample, Status, TaskSample

_SCAN_SECONDS = 3
_DAEMONS = (*KUBELETS, *RUNTIMES)
#   mount, umount.nfs4, fusermount3
_HELPER = re.compile(r"u?mount(?:\.\w+)?|fusermount3?")
# The first line of /proc/PID/status, such as "Name:\tkubelet".
_WANTED = re.compile(rb"Name:\t(?:%s)\n" % "|".join([*_DAEMONS, _HELPER.pattern]).encode())
_PARENT = re.compile(rb"\nPPid:\t(\d{1,10})\n")
# Separate pools, so that a scan whose reads all hang cannot keep the mount programs from being read.
_scan_pool = DeadlinePool(8)
_helper_pool = DeadlinePool(8)

_HELPER_SECONDS = 2
_MAX_HELPERS = 64
_MAX_KUBELET_THREADS = 2000
#   /var/lib/kubelet/pods/UID/volumes/kubernetes.io~nfs/data
#   /var/lib/kubelet/plugins/kubernetes.io/csi/ebs.csi.aws.com/5a5a…/globalmount
_VOLUME_PATH = re.compile(rb"/[!-~]*/(?:pods/[0-9a-f-]{32,36}/volume|kubernetes\.io/csi/)[!-~]{0,400}")
_ELSEWHERE = b"/elsewhere"  # stands for any other target

# 0::/podruntime/kubelet, or from a cgroup namespace 0::/../../../../podruntime/runtime
_TALOS_CGROUP = re.compile(rb"(?m):(?:/\.\.)*/podruntime/(?:kubelet|runtime)$")


class Daemon(NamedTuple):
    pid: int
    command: str
    status: Status | None = None

    @property
    def is_kubelet(self) -> bool:
        return self.command in KUBELETS


class ProcessScan(NamedTuple):
    zombies: list[tuple[TaskSample, str | None]]  # each with the pod that its cgroup file names, if any
    daemons: list[Daemon]
    finished: bool  # every process was looked at, so no daemon and no mount program was missed
    helpers: Sequence[TaskSample] = ()  # mount and umount, which a CSI plugin runs inside its own pod
    has_all_zombies: bool = True
    children: Mapping[int, list[int]] = {}  # by the parent's PID, but for those listed above


class _Scanned(NamedTuple):
    """What the scan learnt of one process."""

    status: Status | None = None  # only of a zombie, a daemon or a mount program
    pod_uid: str | None = None
    was_read: bool = True
    is_unread_zombie: bool = False
    parent: int | None = None  # only of the other processes


def _read(tree: Tree, pid: int) -> _Scanned:
    status = read_status(tree, pid, pid)
    if status is None:
        # A recording has folders of processes whose status nobody needed.
        return _Scanned(was_read=not tree.is_live or is_gone(tree, pid))
    if status.state == "Z" or status.command in _DAEMONS or _HELPER.fullmatch(status.command):
        return _Scanned(status, pod_of_process(tree, pid))
    return _Scanned(parent=status.ppid)


def _glance_at(tree: Tree, pid: int) -> _Scanned:
    """As `_read`, but it puts off a zombie, and an unwanted process is neither parsed nor recorded."""
    glance = tree.glance(f"proc/{pid}/status")
    if glance is None:
        return _read(tree, pid)
    if b"\nState:\tZ" in glance:
        return _Scanned(is_unread_zombie=True)
    if _WANTED.match(glance):
        return _read(tree, pid)
    parent = _PARENT.search(glance)
    return _Scanned(parent=int(parent[1]) if parent else None)


def _for_each(
    tree: Tree, read: Callable[[Tree, int], _Scanned], pids: list[int], seconds: float
) -> dict[int, _Scanned]:
    jobs = {(id(tree), pid): partial(read, tree, pid) for pid in pids}
    results = _scan_pool.run(jobs, seconds) if tree.is_live else {key: job() for key, job in jobs.items()}
    return {key[1]: results[key] for key in jobs if key in results}


def scan_processes(tree: Tree, first: Iterable[int] = ()) -> ProcessScan:
    """Reads the PIDs in `first` before the others. On a starved node time can run out, and the result is then partial.

    Zombies are read last and get the time that is left, so that one pod's thousands hide no mount program.
    """
    names = tree.subdirs("proc")
    began = time.monotonic()
    all_pids = (int(name) for name in names or () if name.isascii() and name.isdigit())
    pids = list(dict.fromkeys((*first, *all_pids)))
    scanned = _for_each(tree, _glance_at, pids, 2 * _SCAN_SECONDS)
    finished = names is not None and len(scanned) == len(pids) and all(entry.was_read for entry in scanned.values())
    zombie_pids = [pid for pid, entry in scanned.items() if entry.is_unread_zombie]
    zombies = _for_each(tree, _read, zombie_pids, _SCAN_SECONDS - (time.monotonic() - began))
    helpers: list[TaskSample] = []
    children: dict[int, list[int]] = {}
    for pid, entry in scanned.items():
        if entry.parent:
            children.setdefault(entry.parent, []).append(pid)
    scan = ProcessScan([], [], finished, helpers, finished and len(zombies) == len(zombie_pids), children)
    for pid, (status, pod_uid, *_) in (scanned | zombies).items():
        if status is None:
            continue
        if status.state == "Z":
            scan.zombies.append((TaskSample(pid, pid, status), pod_uid))
        elif status.command not in _DAEMONS:
            helpers.append(TaskSample(pid, pid, status))
        elif pod_uid is None:  # a pod can give its processes any name
            scan.daemons.append(Daemon(pid, status.command, status))
    return scan


def _target(tree: Tree, pid: int) -> str | None:
    """What a mount program works on. Its arguments can hold a password, so only a path of the kubelet's is kept."""
    arguments = tree.glance(f"proc/{pid}/cmdline")
    if not arguments:
        return None
    target = next(filter(_VOLUME_PATH.fullmatch, arguments.split(b"\0")), _ELSEWHERE)
    tree.keep(f"proc/{pid}/cmdline", target)
    return parse.text(target)


def _with_waits(tree: Tree, tasks: list[TaskSample]) -> list[TaskSample]:
    for task, wait in zip(tasks, read_waits(tree, tasks), strict=True):
        task.start_ticks, task.wchan, task.stack = wait
    return tasks


def _program(tree: Tree, task: TaskSample) -> list[HelperSample]:
    return [HelperSample(_with_waits(tree, [task])[0], _target(tree, task.pid))]


def _kubelet_threads(tree: Tree, pid: int) -> list[HelperSample]:
    """The kubelet's threads that wait for storage.

    It looks at a mount point before it unmounts it, and can hang there.
    """
    tids = (list_threads(tree, pid) or [])[:_MAX_KUBELET_THREADS]
    waiting = [tid for tid in tids if b"State:\tD" in (tree.glance(f"proc/{pid}/task/{tid}/status") or b"")]
    tasks = [TaskSample(pid, tid, status) for tid in waiting if (status := read_status(tree, pid, tid))]
    return [HelperSample(task, None) for task in _with_waits(tree, tasks) if wait_of(task.wchan, task.stack)]


def read_helpers(tree: Tree, scan: ProcessScan) -> tuple[list[HelperSample], list[str]]:
    """The mount programs and the kubelet's blocked threads; and the gaps, in words, for those that could not be read."""
    jobs = {(id(tree), task.pid): partial(_program, tree, task) for task in scan.helpers[:_MAX_HELPERS]}
    jobs |= {(id(tree), d.pid): partial(_kubelet_threads, tree, d.pid) for d in scan.daemons if d.is_kubelet}
    results = _helper_pool.run(jobs, _HELPER_SECONDS) if tree.is_live else {key: job() for key, job in jobs.items()}
    found = [helper for key in jobs for helper in results.get(key, ())]
    unread = [task for task in scan.helpers if (id(tree), task.pid) not in results]
    gaps = [f"{task.status.command} (PID {task.pid}) could not be read" for task in unread[:2]]
    if any(daemon.is_kubelet and (id(tree), daemon.pid) not in results for daemon in scan.daemons):
        gaps.append("the kubelet's threads could not be read in time")
    return found, gaps


def _manager(tree: Tree, cgroups: list[bytes], units: list[DaemonUnit]) -> Manager:
    if any(daemon.unit == BOTTLEROCKET_UNIT for daemon in units):
        return Manager.BOTTLEROCKET
    init = read_status(tree, 1, 1)
    if init and init.command == "systemd":
        return Manager.SYSTEMD
    if any(map(_TALOS_CGROUP.search, cgroups)):
        return Manager.TALOS
    return Manager.OTHER if init else Manager.SYSTEMD  # older recordings lack PID 1


def read_services(tree: Tree, daemons: Sequence[Daemon], service_cgroups: Sequence[str]) -> NodeServices:
    """Reads how the node runs its kubelet and its runtime, from PID 1's name and the daemons' cgroups.

    `service_cgroups` reveal a distribution whose process has died, since its shims keep its cgroup.
    """
    cgroups = [tree.read(f"proc/{daemon.pid}/cgroup") or b"" for daemon in daemons]
    units = [DaemonUnit(daemon.command, unit_in(cgroup)) for daemon, cgroup in zip(daemons, cgroups, strict=True)]
    names = [entry.unit for daemon, entry in zip(daemons, units, strict=True) if daemon.is_kubelet and entry.unit]
    if not names:
        names = [entry.unit for entry in units if entry.unit] + [path.rpartition("/")[2] for path in service_cgroups]
    return NodeServices(_manager(tree, cgroups, units), units, next(filter(DISTRIBUTION_UNIT.fullmatch, names), None))
