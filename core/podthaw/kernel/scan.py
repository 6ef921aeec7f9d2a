"""One pass over all of the node's processes, for what no pod's cgroup lists: zombies, daemons and mount programs."""

import re
import time
from collections.abc import Callable, Iterable, Sequence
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
_WANTED = re.compile(rb"Name:\t(?:%s)\n" % "|".join([*_DAEMONS, _HELPER.pattern]).encode())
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
    finished: bool  # every process was looked at, so no daemon and no mount program was missed
    helpers: Sequence[TaskSample] = ()  # mount and umount, which a CSI plugin runs inside its own pod
    has_all_zombies: bool = True


class _Look(NamedTuple):
    status: Status | None = None  # of a process that is wanted
    pod_uid: str | None = None
    was_read: bool = True
    is_unread_zombie: bool = False


def _read(tree: Tree, pid: int) -> _Look:
    status = read_status(tree, pid, pid)
    if status is None:
        # A recording has folders of processes whose status nobody needed.
        return _Look(was_read=not tree.is_live or is_gone(tree, pid))
    if status.state == "Z" or status.command in _DAEMONS or _HELPER.fullmatch(status.command):
        return _Look(status, pod_of_process(tree, pid))
    return _Look()


def _glance_at(tree: Tree, pid: int) -> _Look:
    glance = tree.glance(f"proc/{pid}/status")
    if glance is None:
        return _read(tree, pid)
    if b"\nState:\tZ" in glance:
        return _Look(is_unread_zombie=True)
    return _read(tree, pid) if _WANTED.match(glance) else _Look()


def _for_each(tree: Tree, look: Callable[[Tree, int], _Look], pids: list[int], seconds: float) -> dict[int, _Look]:
    jobs = {(id(tree), pid): partial(look, tree, pid) for pid in pids}
    results = _pool.run(jobs, seconds) if tree.is_live else {key: job() for key, job in jobs.items()}
    return {key[1]: results[key] for key in jobs if key in results}


def scan_processes(tree: Tree, first: Iterable[int] = ()) -> Scan:
    """On a starved node time can run out, and what was found until then stands.

    Zombies are read last and get the time that is left, so that one pod's thousands hide no mount program.
    """
    names, began = tree.subdirs("proc"), time.monotonic()
    everyone = (int(name) for name in names or () if name.isascii() and name.isdigit())
    pids = list(dict.fromkeys((*first, *everyone)))
    looks = _for_each(tree, _glance_at, pids, 2 * _SECONDS)
    finished = names is not None and len(looks) == len(pids) and all(look.was_read for look in looks.values())
    zombie_pids = [pid for pid, look in looks.items() if look.is_unread_zombie]
    zombie_looks = _for_each(tree, _read, zombie_pids, _SECONDS - (time.monotonic() - began))
    helpers: list[TaskSample] = []
    scan = Scan([], [], finished, helpers, has_all_zombies=finished and len(zombie_looks) == len(zombie_pids))
    for pid, (status, pod_uid, *_) in (looks | zombie_looks).items():
        if status is None:
            continue
        if status.state == "Z":
            scan.zombies.append((TaskSample(pid, pid, status), pod_uid))
        elif status.command not in _DAEMONS:
            helpers.append(TaskSample(pid, pid, status))
        elif pod_uid is None:  # a pod can give its processes any name
            scan.daemons.append(Daemon(pid, status.command, status))
    return scan
