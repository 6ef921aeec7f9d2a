"""Reads the last minutes of the node's logs. `podthaw.node.log_lines` decides what to keep of them.

Lines are decoded one at a time, since Python would not give back the memory of ten thousand that it had held at once.
A line is never cut, since the kubelet names the pod at its very end.
"""

import io
import os
import re
import subprocess
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from itertools import chain
from typing import NamedTuple, TextIO

from podthaw.api.record import parse_time
from podthaw.node import parse
from podthaw.node.kmsg import KernelLog
from podthaw.node.log_lines import LogEntry

_WINDOW_SECONDS = 300  # the kubelet retries a failed unmount every 122 s at the slowest
_JOURNAL_SECONDS = 3
_MAX_BYTES = 2 << 20
_LATEST_TIME = 1e11  # a much later one cannot be printed
_TAB = " " * 8  # as journalctl prints one
_JOURNAL_LINE_MAX = 48 << 10  # journald breaks a longer line into several entries
_UNITS = (
    *("kubelet", "containerd", "crio", "k3s", "k3s-agent", "k0sworker", "k0scontroller"),
    *("snap.microk8s.daemon-kubelite", "snap.microk8s.daemon-containerd"),
)
FILES = (
    "var/lib/rancher/rke2/agent/logs/kubelet.log",
    "var/lib/rancher/rke2/agent/containerd/containerd.log",
    "var/lib/rancher/k3s/agent/containerd/containerd.log",
    # Talos has kubelet.log and cri.log there from 1.13 on.
    *(f"var/log/{name}.log" for name in ("kubelet", "containerd", "cri", "k3s", "k3s-agent")),
)
# journalctl's short-iso and short formats:
#   2026-12-25T10:00:00+00:00 node1 kubelet[812]: E1225 10:00:00.000000 …
#   Dec 25 10:00:00 node1 kubelet[812]: E1225 10:00:00.000000 …
_JOURNAL_LINE = re.compile(r"(\d{4}-\d\d-\d\dT[\d:.]+(?:Z|[-+][\d:]+)|\w{3} [ \d]\d [\d:.]+) \S+ [^\s:]+: ?(.*)")
# The time of day in klog and in logfmt:
#   E1225 10:00:00.000000 …
#   time="2026-12-25T10:00:00Z" …
_CLOCK = re.compile(r'[IWEF]\d{4} (\d\d):(\d\d):(\d\d)|time="[\d-]{10}[T ](\d\d):(\d\d):(\d\d)')
# The kubelet's JSON begins with {"ts":1790766762840.18, and the runtime's has "time":"2026-09-30T11:16:14.526388Z".
_JSON_TIME = re.compile(r'^\{"ts":(\d{13})|[{,]"time":"([\d:.TZ+-]{20,40})"')
# `talosctl logs` puts the node's address first:
#   10.5.0.2: {"ts":1790766762840.18,…
_TALOSCTL_PREFIX = re.compile(r'[\w.:-]{1,253}: (?=\{")')


class CutShort(Exception):
    """Raised after the last entry of a log that could not be read back to the start of the window."""


def _time_of(stamp: str) -> float | None:
    with suppress(ValueError):
        if 0 < (seconds := parse_time(stamp)) < _LATEST_TIME:
            return seconds
    return None


def _journal_entry(line: str) -> LogEntry:
    """A line as journalctl prints it, or any other line as it is."""
    if (match := _JOURNAL_LINE.match(line)) is None:
        return None, line
    text = match[2].replace(_TAB, "\t", 1) if match[2].startswith(_TAB) else match[2]
    return _time_of(match[1]), text


def _json_time(line: str) -> float | None:
    if line.startswith('{"') and (stamp := _JSON_TIME.search(line)):
        return int(stamp[1]) / 1000 if stamp[1] else _time_of(stamp[2])
    return None


def saved_entries(log: TextIO, on_long_line: Callable[[], None]) -> Iterator[LogEntry]:
    """The entries of a saved log, oldest first. A line that is longer than all we read of a live log is left out."""
    while line := log.readline(_MAX_BYTES):
        if len(line) == _MAX_BYTES:
            on_long_line()
            while line and not line.endswith("\n"):
                line = log.readline(_MAX_BYTES)
            continue
        at, text = _journal_entry(line.removesuffix("\n"))
        if prefix := _TALOSCTL_PREFIX.match(text):
            text = text[prefix.end() :]
        yield at or _json_time(text), text


def _has_journal(root: str) -> bool:
    return any(os.path.lexists(f"{root}{folder}/journalctl") for folder in ("usr/bin", "bin"))


def _line_text(line: bytes) -> str:
    return parse.text(line, errors="replace")


def journal_backwards(root: str) -> Iterator[LogEntry] | None:
    """The last minutes of every unit that can hold a kubelet or a runtime. None if the node has no journal."""
    return _journalctl(root, [f"--since=-{_WINDOW_SECONDS}s", *(f"_SYSTEMD_UNIT={unit}.service" for unit in _UNITS)])


def unit_journal_backwards(root: str, unit: str, seconds: float) -> Iterator[LogEntry] | None:
    """One unit's lines of this boot, with what systemd itself says of it."""
    return _journalctl(root, ["--boot", f"--since=-{seconds:.0f}s", f"--unit={unit}"])


def previous_boot_backwards(root: str) -> Iterator[LogEntry] | None:
    """The last lines of the kernel and of systemd in the boot before this one."""
    return _journalctl(
        root, ["--boot=-1", "--lines=2000", "_TRANSPORT=kernel", "+", "_PID=1", "+", "_COMM=systemd-logind"]
    )


def _journalctl(root: str, selection: list[str]) -> Iterator[LogEntry] | None:
    """Runs the node's own journalctl, which knows the format of its journal."""
    if not _has_journal(root):
        return None
    # Newest first, so that the deadline and the cap cost the oldest lines.
    command = ["journalctl", "--quiet", "--no-pager", "--all", "--reverse", "--output=short-iso", *selection]
    child = subprocess.Popen(
        command if root == "/" else ["chroot", root, *command],
        stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL,
        env={"PATH": "/usr/sbin:/usr/bin:/sbin:/bin", "TZ": "UTC"},
    )  # fmt: skip
    assert child.stdout is not None
    deadline = threading.Timer(_JOURNAL_SECONDS, child.kill)
    deadline.daemon = True
    deadline.start()
    with child:
        output = child.stdout.read(_MAX_BYTES)
        if len(output) == _MAX_BYTES:
            child.kill()
    deadline.cancel()
    if child.returncode and not output:
        raise OSError("journalctl gave no answer in time" if child.returncode < 0 else "journalctl failed")
    return _journal_entries(output, is_whole=child.returncode == 0 and len(output) < _MAX_BYTES)


def _journal_entries(output: bytes, is_whole: bool) -> Iterator[LogEntry]:
    later: LogEntry | None = None
    for line in io.BytesIO(output):
        if not line.endswith(b"\n"):
            break
        at, text = _journal_entry(_line_text(line[:-1]))
        if later and len(text.encode()) == _JOURNAL_LINE_MAX:
            text += later[1]
        elif later:
            yield later
        later = at, text
    if later:
        yield later
    if not is_whole:
        raise CutShort


def _second_of_day(line: str) -> int | None:
    if (match := _CLOCK.match(line)) is None:
        return None
    hours, minutes, seconds = map(int, filter(None, match.groups()))
    return 3600 * hours + 60 * minutes + seconds


def _lines_backwards(data: bytes, first_is_whole: bool) -> Iterator[str]:
    end = len(data)
    while (newline := data.rfind(b"\n", 0, end)) >= 0:
        yield _line_text(data[newline + 1 : end])
        end = newline
    if first_is_whole:
        yield _line_text(data[:end])
    else:
        raise CutShort


def _window_start() -> float:
    return time.time() - _WINDOW_SECONDS


def _dated(newest_first: Iterator[str], at: float) -> Iterator[LogEntry]:
    """A line's time has no zone, so it is counted back from the last one, which was written at `at`."""
    oldest = _window_start()
    later = None  # the time of day of the line that follows this one
    for line in newest_first:
        if (second := _second_of_day(line)) is not None:
            if later is not None:
                at -= (later - second + 60) % 86400 - 60  # threads can log slightly out of order
            later = second
        else:
            at = _json_time(line) or at
        if at < oldest:
            return
        yield at, line


class _Tail(NamedTuple):
    data: bytes
    is_whole: bool
    written_at: float


def _tail(path: str, max_bytes: int) -> _Tail | None:
    try:
        with open(path, "rb") as file:
            info = os.fstat(file.fileno())
            file.seek(max(0, info.st_size - max_bytes))
            return _Tail(file.read(max_bytes), info.st_size <= max_bytes, info.st_mtime)
    except (FileNotFoundError, NotADirectoryError):
        return None


def file_backwards(path: str) -> Iterator[LogEntry] | None:
    """None if there is no such log. Goes on into PATH.1, which has the last minutes just after a rotation."""
    newer = _tail(path, _MAX_BYTES)
    older = _tail(f"{path}.1", _MAX_BYTES - len(newer.data) if newer else _MAX_BYTES)
    tails = [tail for tail in (newer, older) if tail and (tail is newer or tail.written_at > _window_start())]
    if not tails:
        return None
    return chain.from_iterable(_dated(_lines_backwards(tail.data, tail.is_whole), tail.written_at) for tail in tails)


def read_kernel_log(path: str, boot_time: float) -> Iterator[LogEntry]:
    with KernelLog(path) as log:
        yield from ((boot_time + at, text) for at, text in log.records())
