"""MERGED"""

import os
import re
import select
import time
from collections.abc import Iterator
from typing import Self

import msgspec
from msgspec.structs import replace

from podthaw.api.record import LOGS_VARIABLE
from podthaw.api.usage import OomScope
from podthaw.node import parse
from podthaw.node.discovery import owner_of_path
from podthaw.node.tree import Tree
from podthaw.usage.oom_log import Kill, KillLog

# MERGED: The kernel's log. /dev/kmsg gives one record for each read, and reading it takes none away from others.

_MOST_RECORDS = 50_000
_RECORD = re.compile(rb"(?m)^[0-7],\d+,(\d{1,18}),[^;\n]*;(.*)$")  # a higher priority was written by a program


class KernelLog:
    def __init__(self, path: str) -> None:
        self._descriptor = os.open(path, os.O_RDONLY | os.O_NONBLOCK)
        self._poll = select.poll()
        self._poll.register(self._descriptor, select.POLLIN)
        self.ended = False  # only a plain file does

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        os.close(self._descriptor)

    def wait(self, seconds: float | None) -> bool:
        """Whether there is more to read."""
        return not self.ended and bool(self._poll.poll(None if seconds is None else 1000 * seconds))

    def records(self) -> Iterator[tuple[float, str]]:
        """Those not read yet, each with its seconds since boot. Control characters stay as the kernel escapes them."""
        for _ in range(_MOST_RECORDS):
            try:
                data = os.read(self._descriptor, 65536)
            except BrokenPipeError:  # records were overwritten meanwhile
                continue
            except BlockingIOError:
                return
            if not data:
                self.ended = True
                return
            for microseconds, text in _RECORD.findall(data):
                yield int(microseconds) / 1e6, text.replace(b"\\x5c", b"\\").decode(errors="replace")


# MERGED: Reads OOM kills from /dev/kmsg, and finds their pods by the cgroup's name, since PIDs differ inside kind.

_RECORDED_AS = "sources/oom-kills.json"


def _placed(kill: Kill) -> Kill:
    if kill.cgroup is None:
        return kill
    pod_uid, container_id = owner_of_path(kill.cgroup)
    full_pod, full_container = owner_of_path(kill.full_cgroup or "")
    scope = OomScope.CONTAINER if full_container else OomScope.POD if full_pod else OomScope.NODE
    return replace(kill, pod_uid=pod_uid, container_id=container_id, scope=scope)


def open_log(tree: Tree) -> KernelLog:
    """Raises an OSError that says why it cannot be read."""
    if os.environ.get(LOGS_VARIABLE) == "off":
        raise OSError("evidence.logs is off")
    return KernelLog(f"{tree.prefix}dev/kmsg")


def kills_so_far(log: KernelLog, kills: KillLog, quiet_seconds: float = 0) -> Iterator[Kill]:
    """Reads until the log has been quiet for that long. The kernel's clock stands still in a suspended machine."""
    suspended = time.clock_gettime(time.CLOCK_BOOTTIME) - time.monotonic()
    while True:
        for at, text in log.records():
            kills.feed(at, text)
        if kills.has_complete or not (kills.has_news and log.wait(quiet_seconds)):
            break
    taken = kills.take(quiet=not log.wait(0))
    return (replace(_placed(kill), at=kill.at + suspended) for kill in taken)


def logged_kills(tree: Tree) -> list[Kill]:
    """Those in pods, that the log still holds. A capture keeps them, and nothing else of the log."""

    def read() -> bytes | None:
        with open_log(tree) as log:
            kills = [kill for kill in kills_so_far(log, KillLog()) if kill.pod_uid]
        return msgspec.json.encode(kills) if kills else None

    try:
        return msgspec.json.decode(tree.measure(_RECORDED_AS, read) or b"[]", type=list[Kill])
    except (msgspec.DecodeError, ValueError, RecursionError):
        return []


def node_kill_count(tree: Tree) -> int | None:
    return parse.keyed(tree.read("proc/vmstat", whole=True), b"oom_kill")
