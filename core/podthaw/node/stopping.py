"""Reads the processes of a container that was asked to stop. Any of these reads can hang, so the caller sets a deadline."""

import re
from collections.abc import Sequence

from podthaw.api.stuck import FROZEN_STATES
from podthaw.node import parse, roles
from podthaw.node.cgroups import CgroupReader
from podthaw.node.discovery import PodCgroups
from podthaw.node.threads import read_status
from podthaw.node.tree import Tree
from podthaw.text import clip
from podthaw.usage.samples import TICKS_PER_SECOND, TaskSample
from podthaw.usage.stopping import SignalMasks, StoppingProcess

MAX_PROCESSES = 64
# /proc/PID/status, with a tab after each colon:
#   SigPnd: 0000000000000000
#   ShdPnd: 0000000000004000
#   SigBlk: 0000000000010000
#   SigIgn: 0000000000000004
#   SigCgt: 0000000000010002
_MASK = re.compile(rb"^(SigPnd|ShdPnd|SigBlk|SigIgn|SigCgt):\t([0-9a-f]{16,32})$", re.MULTILINE)


def signal_masks(status: bytes | None) -> SignalMasks | None:
    masks = {name: int(digits, 16) for name, digits in _MASK.findall(status or b"")}
    if len(masks) < 5:
        return None
    return SignalMasks(masks[b"SigCgt"], masks[b"SigIgn"], masks[b"SigBlk"], masks[b"SigPnd"] | masks[b"ShdPnd"])


def container_pids(cgroups: CgroupReader, pod: PodCgroups, container_id: str) -> list[int] | None:
    """None if the container has cgroups, and none of them could be listed."""
    lists = [cgroups.members(member.path) for member in pod.members if member.container_id == container_id]
    if lists and all(pids is None for pids in lists):
        return None
    return sorted({pid for pids in lists for pid in pids or () if pid})


def is_frozen(cgroups: CgroupReader, pod: PodCgroups, container_id: str) -> bool:
    folder = pod.containers.get(container_id, {}).get("freezer")
    return folder is not None and cgroups.freezer(folder)[0] in FROZEN_STATES


def _first_file(tree: Tree, pid: int, name: str) -> bytes | None:
    """A recording may hold either path."""
    return tree.read(f"proc/{pid}/task/{pid}/{name}") or tree.read(f"proc/{pid}/{name}")


def read_stopping(tree: Tree, pids: Sequence[int]) -> list[StoppingProcess]:
    """`pids` are one container's. Of many, only the lowest are read, which are nearly always the oldest."""
    tasks = []
    masks = {}
    for pid in pids[:MAX_PROCESSES]:
        data = _first_file(tree, pid, "status")
        if (status := parse.status(data)) is None or status.state in "ZX":
            continue
        stat = parse.stat(_first_file(tree, pid, "stat"), tree.page_size)
        masks[pid] = signal_masks(data)
        tasks.append(TaskSample(pid, pid, status, container_id="", start_ticks=stat.start_ticks if stat else None))
    outside = {task.status.ppid for task in tasks} - set(pids)
    parents = {pid: status for pid in outside if pid and (status := read_status(tree, pid, pid))}
    # A process whose parent was left unread must not pass for the first.
    firsts = roles.container_inits(tasks) & {task.pid for task in tasks if task.status.ppid in outside}
    execs = roles.exec_trees(tasks, parents)
    return [
        StoppingProcess(
            task.pid,
            task.status.ppid,
            clip(task.status.command, 64),
            task.status.state,
            masks[task.pid],
            started_at=None if task.start_ticks is None else task.start_ticks / TICKS_PER_SECOND,
            is_first=task.pid in firsts,
            is_pid_1=task.status.container_pid == 1,
            from_exec=task.pid in execs,
            in_sigwait=b"sigtimedwait" in (_first_file(tree, task.pid, "wchan") or b""),
            kill_pending=bool(task.status.kill_pending),
            is_sandbox_runtime=roles.is_sandbox_runtime(tree, task.pid, task.status.command),
        )
        for task in tasks
        if not roles.is_monitor(task)
    ]
