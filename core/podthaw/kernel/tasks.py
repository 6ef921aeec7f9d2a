"""Reads what each thread of a process is waiting for."""

from podthaw.kernel import parse
from podthaw.kernel.discovery import pod_in_path
from podthaw.kernel.threads import list_threads
from podthaw.kernel.tree import Tree
from podthaw.rules.samples import Status, TaskSample

MOST_THREADS = 2000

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
    """These reads can hang."""
    waits = []
    for task in tasks:
        stat, wchan, stack = (_read(tree, task.pid, task.tid, name) for name in ("stat", "wchan", "stack"))
        parsed = parse.stat(stat, tree.page_size)
        waits.append((parsed.start_ticks if parsed else None, parse.wchan(wchan), parse.stack(stack)))
    return waits


def find_zombies(tree: Tree) -> list[tuple[TaskSample, str | None]]:
    """Every zombie on the node, with the pod that its cgroup file names, if any. No cgroup lists them."""
    zombies = []
    for name in tree.subdirs("proc") or ():
        if not (name.isascii() and name.isdigit()):
            continue
        glance = tree.glance(f"proc/{name}/status")
        if glance is not None and b"State:\tZ" not in glance:
            continue
        status = read_status(tree, int(name), int(name))
        if status and status.state == "Z":
            paths = [line.split(":", 2)[-1] for line in parse.text(tree.read(f"proc/{name}/cgroup") or b"").split("\n")]
            zombies.append(
                (TaskSample(int(name), int(name), status), next(filter(None, map(pod_in_path, paths)), None))
            )
    return zombies
