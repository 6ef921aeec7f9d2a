"""Reads the kernel's log from /dev/kmsg, and the OOM kills and faults in it.

/dev/kmsg gives one record for each read, and reading it takes none away from other readers. A kill's pod is found by the
name of its cgroup, since PIDs differ inside kind.
"""

import os
import re
import select
import time
from collections.abc import Callable, Iterator
from typing import Self

import msgspec
from msgspec.structs import replace

from podthaw.api.record import LOGS_VARIABLE
from podthaw.api.usage import OomScope
from podthaw.node import parse
from podthaw.node.discovery import owner_of_path
from podthaw.node.tree import Tree
from podthaw.usage.fault_log import LoggedFault, parse_fault
from podthaw.usage.oom_log import OomKill, OomLogParser

_MAX_RECORDS = 50_000
# Priority, sequence number, microseconds since boot, flags and text. A priority above 7 was written by a program.
#   3,1042,86400123456,-;Memory cgroup out of memory: Killed process 4711 (java) total-vm:…
_RECORD = re.compile(rb"(?m)^[0-7],\d+,(\d{1,18}),[^;\n]*;(.*)$")

_RECORDED_AS = "sources/oom-kills.json"


class KernelLog:
    def __init__(self, path: str) -> None:
        self._descriptor = os.open(path, os.O_RDONLY | os.O_NONBLOCK)
        self._poll = select.poll()
        self._poll.register(self._descriptor, select.POLLIN)
        self.ended = False  # /dev/kmsg never ends, but a plain file in its place does
        self.overruns = 0  # how often records were overwritten before they were read

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        os.close(self._descriptor)

    def wait(self, seconds: float | None) -> bool:
        """Whether there is more to read."""
        return not self.ended and bool(self._poll.poll(None if seconds is None else 1000 * seconds))

    def records(self) -> Iterator[tuple[float, str]]:
        """The new records, each with its seconds since boot. Control characters stay as the kernel escapes them."""
        for _ in range(_MAX_RECORDS):
            try:
                data = os.read(self._descriptor, 65536)
            except BrokenPipeError:
                self.overruns += 1
                continue
            except BlockingIOError:
                return
            if not data:
                self.ended = True
                return
            for microseconds, text in _RECORD.findall(data):
                yield int(microseconds) / 1e6, parse.text(text.replace(b"\\x5c", b"\\"), errors="replace")


def _with_owner(kill: OomKill) -> OomKill:
    """Adds the victim's pod and container, and whose memory ran out."""
    if kill.cgroup is None:
        return kill
    pod_uid, container_id = owner_of_path(kill.cgroup)
    full_pod, full_container = owner_of_path(kill.full_cgroup or "")
    if full_container:
        scope = OomScope.CONTAINER
    elif full_pod:
        scope = OomScope.POD
    else:
        scope = OomScope.NODE
    return replace(kill, pod_uid=pod_uid, container_id=container_id, scope=scope)


def open_log(tree: Tree) -> KernelLog:
    """Raises an OSError that says why the log cannot be read."""
    if os.environ.get(LOGS_VARIABLE) == "off":
        raise OSError("evidence.logs is off")
    return KernelLog(f"{tree.prefix}dev/kmsg")


def kills_so_far(
    log: KernelLog,
    kills: OomLogParser,
    quiet_seconds: float = 0,
    on_fault: Callable[[LoggedFault], None] | None = None,
) -> Iterator[OomKill]:
    """Reads until a kill's report is complete, or the log has been quiet for `quiet_seconds`.

    `on_fault` is called with each fault of a program that is read on the way.
    """
    # The log's clock stands still while the machine is suspended, and /proc/uptime does not.
    suspended = time.clock_gettime(time.CLOCK_BOOTTIME) - time.monotonic()
    while True:
        for at, text in log.records():
            kills.feed(at, text)
            if on_fault and (fault := parse_fault(at + suspended, text)):
                on_fault(fault)
        if kills.has_complete or not (kills.has_news and log.wait(quiet_seconds)):
            break
    taken = kills.take(quiet=not log.wait(0))
    return (replace(_with_owner(kill), at=kill.at + suspended) for kill in taken)


def logged_kills(tree: Tree) -> list[OomKill]:
    """The OOM kills in pods that the log still holds. A capture keeps them, and nothing else of the log."""

    def read() -> bytes | None:
        with open_log(tree) as log:
            kills = [kill for kill in kills_so_far(log, OomLogParser()) if kill.pod_uid]
        return msgspec.json.encode(kills) if kills else None

    try:
        return msgspec.json.decode(tree.measure(_RECORDED_AS, read) or b"[]", type=list[OomKill])
    except (msgspec.DecodeError, ValueError, RecursionError):
        return []


def node_kill_count(tree: Tree) -> int | None:
    """From the line `oom_kill 3` of /proc/vmstat."""
    return parse.keyed(tree.read("proc/vmstat", whole=True), b"oom_kill")
