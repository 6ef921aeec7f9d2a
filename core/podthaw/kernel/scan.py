"""One pass over all of the node's processes, for what no pod's cgroup lists: zombies, daemons and mount programs."""

import re
from collections.abc import Iterable, Sequence
from functools import partial
from typing import NamedTuple

from podthaw.kernel.pool import DeadlinePool
from podthaw.kernel.tasks import is_gone, pod_of_process, read_status
from podthaw.kernel.tree import Tree
from podthaw.rules.samples import Status, TaskSample
from podthaw.rules.waits import KUBELETS, RUNTIMES

_SECONDS = 3
_DAEMONS = (*KUBELETS, *RUNTIMES)
_HELPER = re.compile(r"u?mount(?:\.\w+)?|fusermount3?")
_WANTED = re.compile(rb"State:\tZ|\AName:\t(?:%s)\n" % "|".join([*_DAEMONS, _HELPER.pattern]).encode())
_pool = DeadlinePool(8)


class Daemon(NamedTuple):
    pid: int
    command: str
    status: Status | None = None

    @property
    def is_kubelet(self) -> bool:
        return self.command in KUBELETS


class Scan(NamedTuple):
    zombies: list[tuple[TaskSample, str | None]]  # each with the pod that its cgroup file names, if any
    daemons: list[Daemon]
    finished: bool
    helpers: Sequence[TaskSample] = ()  # mount and umount, which a CSI plugin runs inside its own pod


class _Look(NamedTuple):
    status: Status | None = None  # of a process that is wanted
    pod_uid: str | None = None
    was_read: bool = True


def _look_at(tree: Tree, pid: int) -> _Look:
    glance = tree.glance(f"proc/{pid}/status")
    if glance is not None and not _WANTED.search(glance):
        return _Look()
    status = read_status(tree, pid, pid)
    if status is None:
        # A recording has folders of processes whose status nobody needed.
        return _Look(was_read=not tree.is_live or is_gone(tree, pid))
    if status.state == "Z" or status.command in _DAEMONS or _HELPER.fullmatch(status.command):
        return _Look(status, pod_of_process(tree, pid))
    return _Look()


def scan_processes(tree: Tree, first: Iterable[int] = ()) -> Scan:
    """On a starved node time can run out, and what was found until then stands."""
    names = tree.subdirs("proc")
    everyone = (int(name) for name in names or () if name.isascii() and name.isdigit())
    jobs = {(id(tree), pid): partial(_look_at, tree, pid) for pid in (*first, *everyone)}
    results = _pool.run(jobs, _SECONDS) if tree.is_live else {key: job() for key, job in jobs.items()}
    helpers: list[TaskSample] = []
    finished = names is not None and len(results) == len(jobs) and all(look.was_read for look in results.values())
    scan = Scan([], [], finished, helpers)
    for key in jobs:
        status, pod_uid, _ = results.get(key, _Look())
        if status:
            pid = key[1]
            if status.state == "Z":
                scan.zombies.append((TaskSample(pid, pid, status), pod_uid))
            elif status.command not in _DAEMONS:
                helpers.append(TaskSample(pid, pid, status))
            elif pod_uid is None:  # a pod can give its processes any name
                scan.daemons.append(Daemon(pid, status.command, status))
    return scan


def find_zombies(tree: Tree) -> list[tuple[TaskSample, str | None]]:
    return scan_processes(tree).zombies
