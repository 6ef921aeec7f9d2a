"""One pass over all of the node's processes, for what no pod's cgroup lists: zombies, daemons and mount programs."""

import re
from collections.abc import Iterable, Sequence
from functools import partial
from typing import NamedTuple

from podthaw.kernel.pool import DeadlinePool
from podthaw.kernel.tasks import pod_of_process, read_status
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


def _look_at(tree: Tree, pid: int) -> tuple[Status, str | None] | None:
    glance = tree.glance(f"proc/{pid}/status")
    if glance is not None and not _WANTED.search(glance):
        return None
    status = read_status(tree, pid, pid)
    if status and (status.state == "Z" or status.command in _DAEMONS or _HELPER.fullmatch(status.command)):
        return status, pod_of_process(tree, pid)
    return None


def scan_processes(tree: Tree, first: Iterable[int] = ()) -> Scan:
    """On a starved node time can run out, and what was found until then stands."""
    everyone = (int(name) for name in tree.subdirs("proc") or () if name.isascii() and name.isdigit())
    jobs = {(id(tree), pid): partial(_look_at, tree, pid) for pid in (*first, *everyone)}
    results = _pool.run(jobs, _SECONDS) if tree.is_live else {key: job() for key, job in jobs.items()}
    helpers: list[TaskSample] = []
    scan = Scan([], [], len(results) == len(jobs), helpers)
    for key in jobs:
        if found := results.get(key):
            pid, (status, pod_uid) = key[1], found
            if status.state == "Z":
                scan.zombies.append((TaskSample(pid, pid, status), pod_uid))
            elif status.command not in _DAEMONS:
                helpers.append(TaskSample(pid, pid, status))
            elif pod_uid is None:  # a pod can give its processes any name
                scan.daemons.append(Daemon(pid, status.command, status))
    return scan


def find_zombies(tree: Tree) -> list[tuple[TaskSample, str | None]]:
    return scan_processes(tree).zombies
