"""Reads what each thread of a process is waiting for."""

import re

from podthaw.kernel import parse
from podthaw.kernel.discovery import pod_in_path
from podthaw.kernel.threads import list_threads
from podthaw.kernel.tree import Tree
from podthaw.rules.samples import Status, TaskSample
from podthaw.rules.text import clip

MOST_THREADS = 2000
_UNIT = re.compile(rb"(?m)^(?:0:|\d+:name=systemd):.*/([^/\n]+\.(?:service|scope))(?:/.*)?$")

WaitSample = tuple[int | None, str | None, tuple[str, ...]]  # start time, wchan and stack


def _read(tree: Tree, pid: int, tid: int, name: str) -> bytes | None:
    data = tree.read(f"proc/{pid}/task/{tid}/{name}")
    return tree.read(f"proc/{pid}/{name}") if data is None and tid == pid else data


def read_status(tree: Tree, pid: int, tid: int) -> Status | None:
    """`status` takes none of the locks that a hung exec holds; `stat` stands in where a recording lacks it."""
    status = parse.status(_read(tree, pid, tid, "status"))
    if status is None and not tree.is_live and (stat := parse.stat(_read(tree, pid, tid, "stat"), tree.page_size)):
        return Status(stat.command, stat.state, ppid=stat.ppid)
    return status


def read_tasks(tree: Tree, pid: int) -> tuple[list[TaskSample], int]:
    """The threads of a process, and how many more there are that could not be read."""
    tids = list_threads(tree, pid) or [pid]
    statuses = ((tid, read_status(tree, pid, tid)) for tid in tids[:MOST_THREADS])
    tasks = [TaskSample(pid, tid, status) for tid, status in statuses if status]
    return tasks, len(tids) - len(tasks)


def read_waits(tree: Tree, tasks: list[TaskSample]) -> list[WaitSample]:
    """These reads can hang. Each task is also given the modules on its stack."""
    waits = []
    for task in tasks:
        stat, wchan, stack = (_read(tree, task.pid, task.tid, name) for name in ("stat", "wchan", "stack"))
        parsed, task.modules = parse.stat(stat, tree.page_size), parse.stack_modules(stack)
        waits.append((parsed.start_ticks if parsed else None, parse.wchan(wchan), parse.stack(stack)))
    return waits


def pod_of_process(tree: Tree, pid: int) -> str | None:
    paths = [line.split(":", 2)[-1] for line in parse.text(tree.read(f"proc/{pid}/cgroup") or b"").split("\n")]
    return next(filter(None, map(pod_in_path, paths)), None)


def unit_in(cgroup_file: bytes) -> str | None:
    """The innermost systemd service or scope."""
    unit = _UNIT.search(cgroup_file)
    return clip(parse.text(unit[1]), 255) if unit else None


def home_of_process(tree: Tree, pid: int) -> tuple[str | None, str | None]:
    """Its systemd unit, or else its pod's UID."""
    uid = pod_of_process(tree, pid)
    return None if uid else unit_in(tree.read(f"proc/{pid}/cgroup") or b""), uid


def is_gone(tree: Tree, pid: int) -> bool:
    """Whether a task that cannot be read has just exited. A recording cannot tell."""
    return tree.is_live and not tree.is_dir(f"proc/{pid}")
