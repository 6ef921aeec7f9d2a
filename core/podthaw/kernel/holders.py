"""Finds the processes that keep a mount busy. Links are read and never followed: a stat hangs on a dead mount."""

import math
import os
import re
from collections.abc import Iterable, Iterator, Mapping
from functools import partial
from typing import NamedTuple

from podthaw.api.findings import Holder
from podthaw.api.stuck import MountEvidence
from podthaw.kernel import parse
from podthaw.kernel.pod_mounts import devices_seen_by
from podthaw.kernel.pool import DeadlinePool
from podthaw.kernel.tasks import home_of_process, read_status
from podthaw.kernel.tree import LiveTree
from podthaw.rules.text import clip

_SECONDS = 4
_MOST_FILES = 20_000  # of one process
_OWN_PART = re.compile(r"[0-9a-f]{64}|[0-9a-f]{8}(?:-?[0-9a-f]{4}){3}-?[0-9a-f]{12}")
_pool = DeadlinePool(8)


class Search(NamedTuple):
    holders: list[Holder]
    finished: bool


def _tail(path: str) -> str:
    """From the pod's UID or the container's ID on. A container can see the kubelet's folder under any other path."""
    own = _OWN_PART.search(path)
    return path[own.start() :] if own else path


def _paths(tree: LiveTree, pid: int) -> Iterator[tuple[str, str]]:
    folder = f"{tree.prefix}proc/{pid}"
    links = [("WorkingDirectory", "cwd"), ("Root", "root"), ("Program", "exe")]
    links += [("OpenFile", f"fd/{number}") for number in tree.first_names(f"proc/{pid}/fd", _MOST_FILES)]
    for through, link in links:
        try:
            yield through, parse.path_text(os.readlink(f"{folder}/{link}"))
        except (FileNotFoundError, ProcessLookupError):
            continue
    previous = b""
    for line in tree.lines(f"proc/{pid}/maps"):
        _, slash, path = line.removesuffix(b"\n").partition(b" /")
        if slash and path != previous:  # a file has several mappings in a row
            yield "Mapping", parse.text(b"/" + path)
        previous = path


def _holds(tree: LiveTree, pid: int, mounts: Mapping[str, MountEvidence]) -> list[Holder] | None:
    """None where the process may not be looked at."""
    found: dict[str, str] = {}
    try:
        for through, path in _paths(tree, pid):
            if _OWN_PART.search(path):
                found |= {tail: through for tail in mounts if tail not in found and f"{tail}/" in f"{path}/"}
    except PermissionError:
        return None
    if not found or (status := read_status(tree, pid, pid)) is None:
        return []
    # Anyone can make a folder of the same name, but not on the same device.
    devices = devices_seen_by(tree, pid)
    unit, uid = home_of_process(tree, pid)
    return [
        Holder(pid, clip(status.command, 64), mounts[tail].path, through, unit, uid)
        for tail, through in found.items()
        if mounts[tail].device in devices
    ]


class _Turns:
    """A starved node ends a search early. So the next starts with the known holders, and then with those it missed."""

    def __init__(self) -> None:
        self._holders: frozenset[int] = frozenset()
        self._places: dict[int, int] = {}  # of the missed, in their order

    def in_order(self, pids: Iterable[int]) -> list[int]:
        return sorted(pids, key=lambda pid: (pid not in self._holders, self._places.get(pid, math.inf), -pid))

    def note(self, holders: Iterable[int], missed: Iterable[int]) -> None:
        self._holders, self._places = frozenset(holders), {pid: place for place, pid in enumerate(missed)}


_turns = _Turns()


def find_holders(tree: LiveTree, mounts: list[MountEvidence], among: list[int] | None = None) -> Search:
    by_tail = {_tail(mount.path): mount for mount in mounts}
    pids = among or _turns.in_order(int(name) for name in tree.names("proc") if name.isascii() and name.isdigit())
    jobs = {(tree.prefix, pid): partial(_holds, tree, pid, by_tail) for pid in pids}
    results = _pool.run(jobs, _SECONDS)
    holders = [holder for key in sorted(results) for holder in results[key] or ()]
    if not among:
        _turns.note((holder.pid for holder in holders), (key[1] for key in jobs if key not in results))
    return Search(holders, len(results) == len(jobs) and None not in results.values())
