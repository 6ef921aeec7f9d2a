"""One pass over all of the node's processes, for what no pod's cgroup lists: zombies, and the node's daemons."""

import re
from collections.abc import Iterable
from functools import partial
from typing import NamedTuple

from podthaw.kernel.pool import DeadlinePool
from podthaw.kernel.tasks import pod_of_process, read_status
from podthaw.kernel.tree import Tree
from podthaw.rules.samples import Status, TaskSample

_SECONDS = 3
_KUBELETS = ("kubelet", "kubelite", "hyperkube", "k3s", "k3s-server", "k3s-agent")  # the programs that hold one
_DAEMONS = (*_KUBELETS, "containerd", "crio")
_WANTED = re.compile(rb"State:\tZ|\AName:\t(?:%s)\n" % "|".join(_DAEMONS).encode())
_pool = DeadlinePool(8)


class Daemon(NamedTuple):
    pid: int
    command: str

    @property
    def is_kubelet(self) -> bool:
        return self.command in _KUBELETS


class Scan(NamedTuple):
    zombies: list[tuple[TaskSample, str | None]]  # each with the pod that its cgroup file names, if any
    daemons: list[Daemon]
    finished: bool


def _look_at(tree: Tree, pid: int) -> tuple[Status, str | None] | None:
    glance = tree.glance(f"proc/{pid}/status")
    if glance is not None and not _WANTED.search(glance):
        return None
    status = read_status(tree, pid, pid)
    return (
        (status, pod_of_process(tree, pid)) if status and (status.state == "Z" or status.command in _DAEMONS) else None
    )


def scan_processes(tree: Tree, first: Iterable[int] = ()) -> Scan:
    """On a starved node time can run out, and what was found until then stands."""
    everyone = (int(name) for name in tree.subdirs("proc") or () if name.isascii() and name.isdigit())
    jobs = {(id(tree), pid): partial(_look_at, tree, pid) for pid in (*first, *everyone)}
    results = _pool.run(jobs, _SECONDS) if tree.is_live else {key: job() for key, job in jobs.items()}
    scan = Scan([], [], len(results) == len(jobs))
    for key in jobs:
        if found := results.get(key):
            pid, (status, pod_uid) = key[1], found
            if status.state == "Z":
                scan.zombies.append((TaskSample(pid, pid, status), pod_uid))
            elif pod_uid is None:  # a pod can give its processes any name
                scan.daemons.append(Daemon(pid, status.command))
    return scan


def find_zombies(tree: Tree) -> list[tuple[TaskSample, str | None]]:
    return scan_processes(tree).zombies
