"""Reads how many inotify instances and watches each user ID holds.

The kernel shows no counter, and counting takes a look at every descriptor of every process. So two cheap cues decide when to:

- A probe makes one instance with one watch, and closes it. That tells at once when root has none left.
- A sweep reads a limited number of descriptors at each read: those of new processes first, and then mostly other users'. That
  finds other users, and a limit that is only near.

Only a fresh count of every process, or the probe, leads to a finding.
"""

import errno
import os
import sys
import time
from collections import Counter, defaultdict
from collections.abc import Iterable
from contextlib import ExitStack, suppress
from functools import cache, cmp_to_key
from typing import TYPE_CHECKING, NamedTuple

from podthaw.api.node_health import NEAR_INOTIFY_LIMIT
from podthaw.node import parse
from podthaw.node.discovery import CgroupLayout
from podthaw.node.limits import holders
from podthaw.node.limits.holders import MAX_HOLDERS, ProcessFacts, RestedScan
from podthaw.node.tree import Tree
from podthaw.reading import Reading, Unread
from podthaw.usage.node_checks import NodeScene
from podthaw.usage.node_limits import ROOT, InotifyFacts, InotifyUser, is_near

if TYPE_CHECKING:
    import ctypes

_SWEEP_READS = 160  # at each read of the check, in descriptors
_READS_PER_PROCESS = 10  # what listing one costs, in descriptors
_WATCHES_PER_READ = 3
# So many times as often as root's processes, which the probe covers, the sweep reads:
_OTHER_USER_HASTE = 10
_LIKELY_HASTE = 100  # one of another user that uses inotify, or that it has read only as it started
_MAX_USERS = 4
_MAX_PODS = 250
_IN_DELETE_SELF = 0x400
_KCMP = {"x86_64": 312, "aarch64": 272}
_KCMP_FILE = 0
_NS_GET_PARENT, _NS_GET_OWNER_UID = 0xB702, 0xB704


class _Limit(NamedTuple):
    uid: int
    of_watches: bool


class _Holding(NamedTuple):
    process: ProcessFacts
    uid: int  # which is charged
    watches: dict[int, int]  # by the descriptor of each instance

    def amount(self, of_watches: bool) -> int:
        return sum(self.watches.values()) if of_watches else len(self.watches)


@cache
def _libc() -> "ctypes.CDLL":
    import ctypes

    return ctypes.CDLL(None, use_errno=True)


def probe() -> _Limit | None:
    """The limit of our own user that is used up, if one is."""
    import ctypes

    descriptor = _libc().inotify_init1(os.O_CLOEXEC)
    if descriptor < 0:
        if ctypes.get_errno() != errno.EMFILE:
            return None
        os.close(os.open("/dev/null", os.O_RDONLY))  # raises if it is this process that has no descriptor left
        return _Limit(os.geteuid(), of_watches=False)
    try:
        failed = _libc().inotify_add_watch(descriptor, b"/dev/null", _IN_DELETE_SELF) < 0
        return _Limit(os.geteuid(), of_watches=True) if failed and ctypes.get_errno() == errno.ENOSPC else None
    finally:
        os.close(descriptor)


def _count_watches(path: str) -> int:
    """/proc/PID/fdinfo/FD has four lines of its own, and then one for each watch:

    inotify wd:3 ino:9e7e sdev:800013 mask:800afce ignored_mask:0 fhandle-bytes:8 fhandle-type:1 f_handle:7e9e0000640d1b6d
    """
    with open(path, "rb") as file:
        return sum(line.startswith(b"inotify ") for line in file)


def _charged_uid(tree: Tree, process: ProcessFacts) -> int:
    """What a user namespace holds is charged to the user who made the outermost one. That of a pod is made by root."""
    import fcntl  # Windows has none

    uid = process.uid
    with suppress(OSError), ExitStack() as stack:
        of_the_node = os.stat(f"{tree.prefix}proc/1/ns/user")
        namespace = os.open(f"{tree.prefix}proc/{process.pid}/ns/user", os.O_RDONLY)
        stack.callback(os.close, namespace)
        while not os.path.samestat(os.fstat(namespace), of_the_node):
            uid = int.from_bytes(fcntl.ioctl(namespace, _NS_GET_OWNER_UID, bytes(4)), sys.byteorder)
            namespace = fcntl.ioctl(namespace, _NS_GET_PARENT)
            stack.callback(os.close, namespace)
    return uid


def _compare_files(one: tuple[int, int], other: tuple[int, int]) -> int:
    """Orders two pairs of PID and descriptor by their open file, with 0 for the same. Raises if the kernel cannot."""
    number = _KCMP.get(os.uname().machine)
    order = _libc().syscall(number, one[0], other[0], _KCMP_FILE, one[1], other[1]) if number else -1
    if order < 0:
        raise OSError("kcmp failed")
    return (0, -1, 1, 1)[int(order)]


def _copies(holdings: Iterable[_Holding]) -> set[tuple[int, int]]:
    """The PIDs and descriptors that came from a fork or a dup, and so are no further instance."""
    likeness = {(h.process.pid, fd): (h.process.command, fd, n) for h in holdings for fd, n in h.watches.items()}
    try:
        ordered = sorted(sorted(likeness), key=cmp_to_key(_compare_files))
        return {ordered[n] for n in range(1, len(ordered)) if _compare_files(ordered[n - 1], ordered[n]) == 0}
    except OSError:  # such as for a process that has just ended. What looks inherited is then taken to be
        originals = {look: key for key, look in sorted(likeness.items(), reverse=True)}
        return likeness.keys() - set(originals.values())


class InotifyReader:
    seconds: float = 30

    def __init__(self) -> None:
        self._holdings: dict[int, _Holding] = {}
        self._read_at: dict[int, float] = {}
        self._haste: dict[int, int] = {}
        self._copies: set[tuple[int, int]] = set()
        self._budget = 0
        self._count: RestedScan[InotifyFacts] = RestedScan()
        self._counted: InotifyFacts | None = None

    def read(self, tree: Tree, layout: CgroupLayout, scene: NodeScene, thorough: bool = False) -> Reading[InotifyFacts]:
        instances, watches = (
            parse.number(tree.read(f"proc/sys/fs/inotify/max_user_{n}")) for n in ("instances", "watches")
        )
        if instances is None or watches is None or not tree.is_live:
            return Unread("the limits in /proc/sys/fs/inotify cannot be read")
        if tree.prefix == "/" and os.geteuid() != ROOT:
            return Unread("only root may read every process's descriptors")
        limits = {False: instances, True: watches}
        raised = NEAR_INOTIFY_LIMIT in scene.raised
        refused = probe()
        if self._counted is not None and not scene.starved:
            self._sweep(tree, scene.at)
        near = self._near(limits, raised)
        if thorough or self._counted is None or refused or near:
            key = refused, near, limits
            self._counted = self._count.get(
                key, scene.at, lambda: self._count_all(tree, scene.at, limits, raised, refused)
            )
            return self._counted
        if self._counted.near:  # a count that proved the sweep wrong stays, so that it is not repeated at each read
            self._count.forget()
        return InotifyFacts()

    def _read_process(self, tree: Tree, pid: int, now: float, deadline: float) -> int:
        """Returns what that has cost, in descriptors."""
        folder = f"{tree.prefix}proc/{pid}"
        is_new = self._counted is not None and pid not in self._haste
        self._read_at[pid], self._haste[pid] = now, 1
        self._holdings.pop(pid, None)
        watches: dict[int, int] = {}
        reads = _READS_PER_PROCESS
        with suppress(OSError), os.scandir(f"{folder}/fd") as entries:
            for entry in entries:
                reads += 1
                try:
                    if os.readlink(entry.path) == "anon_inode:inotify" and (pid, int(entry.name)) not in self._copies:
                        watches[int(entry.name)] = _count_watches(f"{folder}/fdinfo/{entry.name}")
                except OSError:  # it was closed meanwhile
                    pass
                if time.monotonic() > deadline:
                    break
        if watches and (process := holders.read_process(tree, pid)):
            self._holdings[pid] = _Holding(process, _charged_uid(tree, process), watches)
        with suppress(OSError):
            if os.stat(f"{folder}/task").st_uid != ROOT:
                self._haste[pid] = _LIKELY_HASTE if watches or is_new else _OTHER_USER_HASTE
        return reads + _READS_PER_PROCESS * len(watches) + sum(watches.values()) // _WATCHES_PER_READ

    def _sweep(self, tree: Tree, now: float) -> None:
        """A process with many descriptors overdraws the budget, and the next reads pay that off."""
        self._budget = min(self._budget + _SWEEP_READS, _SWEEP_READS)
        if self._budget <= 0:
            return
        pids = tree.pids()
        for gone in self._haste.keys() - pids:
            del self._read_at[gone], self._haste[gone]
            self._holdings.pop(gone, None)
        waited = dict.fromkeys(pids, float("inf"))
        waited |= {pid: (now - self._read_at[pid]) * haste for pid, haste in self._haste.items()}
        deadline = time.monotonic() + holders.SCAN_SECONDS
        for pid in sorted(waited, key=waited.__getitem__, reverse=True):
            self._budget -= self._read_process(tree, pid, now, deadline)
            if self._budget <= 0:
                break

    def _near(self, limits: dict[bool, int], raised: bool) -> list[_Limit]:
        used: Counter[_Limit] = Counter()
        for holding in self._holdings.values():
            for of_watches in limits:
                used[_Limit(holding.uid, of_watches)] += holding.amount(of_watches)
        return sorted(limit for limit, amount in used.items() if is_near(amount, limits[limit.of_watches], raised))

    def _count_all(
        self, tree: Tree, now: float, limits: dict[bool, int], raised: bool, refused: _Limit | None
    ) -> InotifyFacts:
        deadline = time.monotonic() + holders.SCAN_SECONDS
        known = set(self._holdings)
        self._holdings, self._copies = {}, set()
        # If time runs out, the likeliest have been read: the known holders, and then the youngest.
        for pid in sorted(tree.pids(), key=lambda pid: (pid in known, pid), reverse=True):
            if time.monotonic() < deadline:
                self._read_process(tree, pid, now, deadline)
        facts = InotifyFacts(complete=time.monotonic() < deadline)
        self._copies = _copies(self._holdings.values())
        for pid, descriptor in self._copies:
            del self._holdings[pid].watches[descriptor]
        near = list(dict.fromkeys(filter(None, [refused, *self._near(limits, raised)])))
        by_uid = defaultdict(list)
        for holding in self._holdings.values():
            by_uid[holding.uid].append(holding)
        for limit in near[:_MAX_USERS]:
            amounts = [(h.process, amount) for h in by_uid[limit.uid] if (amount := h.amount(limit.of_watches))]
            owners = holders.by_owner(tree, amounts)
            used = sum(owner.amount for owner in owners)
            pods = [owner.pod_uid for owner in owners if owner.pod_uid][:_MAX_PODS]
            facts.near.append(
                InotifyUser(*limit, used, limits[limit.of_watches], limit == refused, owners[:MAX_HOLDERS], pods)
            )
        return facts
