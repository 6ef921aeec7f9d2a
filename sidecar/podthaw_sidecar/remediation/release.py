"""Kills and thaws a pod. It touches one UID's cgroups and never freezes."""

import errno
import os
from collections.abc import Collection
from contextlib import suppress

from podthaw.kernel.cgroups import CgroupReader
from podthaw.kernel.deadline_tree import DeadlineTree
from podthaw.kernel.discovery import PodCgroups, detect_layout, find_pods, list_pod
from podthaw.kernel.parse import path_text
from podthaw.kernel.threads import list_threads
from podthaw.kernel.tree import LiveTree
from podthaw_sidecar.remediation.signals import signal_if

_MOST_ROUNDS = 50
_PIDFDS_AT_ONCE = 128


def write_kernel_file(path: str, value: bytes) -> None:
    """Never creates one."""
    descriptor = os.open(path, os.O_WRONLY | os.O_TRUNC)
    try:
        os.write(descriptor, value)
    finally:
        os.close(descriptor)


class Release:
    def __init__(self, tree: LiveTree, uid: str, spared: Collection[int] = ()) -> None:
        """`spared` are the runtime's own processes in the pod's cgroups."""
        self._tree, self._uid, self._spared = tree, uid, {0, 1, os.getpid(), *spared}
        self._layout = detect_layout(tree, every_hierarchy=True)
        self._reader = CgroupReader(DeadlineTree(tree), self._layout)
        self._roots = find_pods(tree, self._layout).roots.get(uid, [])
        self._whole_cgroup = self._layout.v2 and not spared
        self.problems: list[str] = []

    def _list(self) -> PodCgroups:
        return list_pod(self._tree, self._layout, self._uid, self._roots)

    def pids(self) -> set[int]:
        return {
            pid for member in self._list().members for pid in self._reader.members(member.path) or ()
        } - self._spared

    def survivors(self) -> set[int]:
        """As `pids`, or where that is empty, the threads of a process whose exit hangs, which it leaves out."""
        if pids := self.pids():
            return pids
        spared = {tid for pid in self._spared - {0, 1, os.getpid()} for tid in list_threads(self._tree, pid)}
        listed = {tid for member in self._list().members for tid in self._reader.threads(member.path) or ()}
        return listed - spared - self._spared

    def all_visible(self) -> bool:
        pod = self._list()
        lists = [(member.path, self._reader.members(member.path)) for member in pod.members]
        return pod.whole and all(
            0 not in pids if pids is not None else not self._tree.is_dir(path) for path, pids in lists
        )

    def frozen_cgroups(self) -> list[str]:
        mount = self._layout.mount_of("freezer")
        return [m.path for m in self._list().members if m.mount == mount and self._reader.freezer(m.path)[1]]

    def name(self, path: str) -> str:
        return path_text(path.removeprefix(self._layout.mount_of("freezer") or ""))

    def _write(self, path: str, value: bytes) -> None:
        write_kernel_file(self._tree.prefix + path, value)

    def kill(self) -> set[int] | None:
        """Sends SIGKILL until no new task appears. Returns the PIDs, or None if some task may have been missed."""
        seen = self.pids()
        for root in self._roots if self._whole_cgroup else ():
            with suppress(OSError):  # it needs Linux 5.14, and fails on threaded cgroups
                self._write(f"{root.path}/cgroup.kill", b"1")
        for _ in range(_MOST_ROUNDS):
            listed = sorted(self.pids())
            for start in range(0, len(listed), _PIDFDS_AT_ONCE):
                self._signal(listed[start : start + _PIDFDS_AT_ONCE])
            seen.update(listed)
            if self.problems:
                return None
            if self.pids() <= set(listed):
                if self.all_visible():
                    return seen
                self.problems.append("some of the pod's tasks cannot be listed")
                return None
        self.problems.append("new tasks keep appearing")
        return None

    def _signal(self, pids: list[int]) -> None:
        try:
            signal_if(pids, self.pids)
        except OSError as error:
            self.problems.append(f"cannot signal by pidfd (Linux 5.3 or later): {error.strerror}")

    def thaw(self) -> list[str]:
        """Call it only once every task is killed, so that no thawed task runs user code again."""
        file, value = ("cgroup.freeze", b"0") if self._layout.v2 else ("freezer.state", b"THAWED")
        thawed = []
        for path in self.frozen_cgroups():
            try:
                self._write(f"{path}/{file}", value)
                thawed.append(self.name(path))
            except OSError as error:
                if error.errno not in (errno.ENOENT, errno.ENODEV):  # gone is as good as thawed
                    self.problems.append(
                        f"thawing {self.name(path)} failed with {errno.errorcode.get(error.errno or 0)}"
                    )
        return thawed
