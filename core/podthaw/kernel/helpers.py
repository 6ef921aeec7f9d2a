"""Reads what the programs that mount and unmount volumes wait for. They run outside the pod that they hold up."""

import re
from functools import partial

from podthaw.kernel import parse
from podthaw.kernel.pool import DeadlinePool
from podthaw.kernel.scan import Scan
from podthaw.kernel.tasks import read_status, read_waits
from podthaw.kernel.threads import list_threads
from podthaw.kernel.tree import Tree
from podthaw.rules.samples import HelperSample, TaskSample
from podthaw.rules.waits import wait_of

_READ_SECONDS = 2
_MOST_HELPERS, _MOST_KUBELET_THREADS = 64, 2000
_VOLUME_PATH = re.compile(rb"/[!-~]*/(?:pods/[0-9a-f-]{32,36}/volume|kubernetes\.io/csi/)[!-~]{0,400}")
_ELSEWHERE = b"/elsewhere"
_pool = DeadlinePool(8)


def _target(tree: Tree, pid: int) -> str | None:
    """Of its arguments, which can hold a password, only a path of the kubelet's is kept."""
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
    """The kubelet looks at a mount point before it unmounts it, and can hang there."""
    tids = (list_threads(tree, pid) or [])[:_MOST_KUBELET_THREADS]
    waiting = [tid for tid in tids if b"State:\tD" in (tree.glance(f"proc/{pid}/task/{tid}/status") or b"")]
    tasks = [TaskSample(pid, tid, status) for tid in waiting if (status := read_status(tree, pid, tid))]
    return [HelperSample(task, None) for task in _with_waits(tree, tasks) if wait_of(task.wchan, task.stack)]


def read_helpers(tree: Tree, scan: Scan) -> tuple[list[HelperSample], list[str]]:
    """The helpers, and what could not be read of them."""
    jobs = {(id(tree), task.pid): partial(_program, tree, task) for task in scan.helpers[:_MOST_HELPERS]}
    jobs |= {(id(tree), d.pid): partial(_kubelet_threads, tree, d.pid) for d in scan.daemons if d.is_kubelet}
    results = _pool.run(jobs, _READ_SECONDS) if tree.is_live else {key: job() for key, job in jobs.items()}
    found = [helper for key in jobs for helper in results.get(key, ())]
    unread = [task for task in scan.helpers if (id(tree), task.pid) not in results]
    gaps = [f"{task.status.command} (PID {task.pid}) could not be read" for task in unread[:2]]
    if any(daemon.is_kubelet and (id(tree), daemon.pid) not in results for daemon in scan.daemons):
        gaps.append("the kubelet's threads could not be read in time")
    return found, gaps
