"""Reads the last minutes of the node's logs. What to keep of them is for `podthaw.rules.stuck.log_lines`.

Lines are decoded as they are taken, since Python would keep the memory of ten thousand that it had held at once.
"""

import io
import os
import re
import subprocess
import threading
import time
from collections.abc import Iterator
from contextlib import suppress

from podthaw.api.record import parse_time
from podthaw.node.kmsg import KernelLog
from podthaw.rules.stuck.log_lines import Entry

WINDOW_SECONDS = 300  # the kubelet retries a failed unmount every 122 s at the slowest
_JOURNAL_SECONDS = 3
_MOST_BYTES = 2 << 20
_TAB = " " * 8  # as journalctl prints one
_LONGEST_LINE = 32768
_UNITS = (
    *("kubelet", "containerd", "crio", "k3s", "k3s-agent", "k0sworker", "k0scontroller"),
    *("snap.microk8s.daemon-kubelite", "snap.microk8s.daemon-containerd"),
)
FILES = (
    "var/lib/rancher/rke2/agent/logs/kubelet.log",
    "var/lib/rancher/rke2/agent/containerd/containerd.log",
    "var/lib/rancher/k3s/agent/containerd/containerd.log",
    *(f"var/log/{name}.log" for name in ("kubelet", "containerd", "cri", "k3s", "k3s-agent")),
)
_JOURNAL_LINE = re.compile(r"(\d{4}-\d\d-\d\dT[\d:.]+(?:Z|[-+][\d:]+)|\w{3} [ \d]\d [\d:.]+) \S+ [^\s:]+: ?(.*)")
_CLOCK = re.compile(r'[IWEF]\d{4} (\d\d):(\d\d):(\d\d)|time="[\d-]{10}[T ](\d\d):(\d\d):(\d\d)')


class CutShort(Exception):
    """Ends the entries of a log that was not read back to the start of the window."""


def journal_entry(line: str) -> Entry:
    """A line as journalctl prints it, or any other line as it is."""
    if (match := _JOURNAL_LINE.match(line)) is None:
        return None, line
    text = match[2].replace(_TAB, "\t", 1) if match[2].startswith(_TAB) else match[2]
    with suppress(ValueError):
        return parse_time(match[1]), text
    return None, text


def _has_journal(root: str) -> bool:
    return any(os.path.lexists(f"{root}{folder}/journalctl") for folder in ("usr/bin", "bin"))


def _decoded(line: bytes) -> str:
    return line.decode(errors="replace")[:_LONGEST_LINE]


def journal_backwards(root: str) -> Iterator[Entry] | None:
    """Through the node's own journalctl, which knows its format. None where there is none."""
    if not _has_journal(root):
        return None
    # Newest first, so that the deadline and the cap cost the oldest lines.
    command = ["journalctl", "--quiet", "--no-pager", "--all", "--reverse", "--output=short-iso"]
    command += [f"--since=-{WINDOW_SECONDS}s", *(f"_SYSTEMD_UNIT={unit}.service" for unit in _UNITS)]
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
        output = child.stdout.read(_MOST_BYTES)
        if len(output) == _MOST_BYTES:
            child.kill()
    deadline.cancel()
    if child.returncode and not output:
        raise OSError("journalctl gave no answer in time" if child.returncode < 0 else "journalctl failed")
    return _journal_entries(output, is_whole=child.returncode == 0 and len(output) < _MOST_BYTES)


def _journal_entries(output: bytes, is_whole: bool) -> Iterator[Entry]:
    yield from (journal_entry(_decoded(line[:-1])) for line in io.BytesIO(output) if line.endswith(b"\n"))
    if not is_whole:
        raise CutShort


def _second_of_day(line: str) -> int | None:
    match = _CLOCK.match(line)
    hours, minutes, seconds = map(int, filter(None, match.groups())) if match else (0, 0, 0)
    return 3600 * hours + 60 * minutes + seconds if match else None


def _lines_backwards(data: bytes, first_is_whole: bool) -> Iterator[str]:
    end = len(data)
    while (newline := data.rfind(b"\n", 0, end)) >= 0:
        yield _decoded(data[newline + 1 : end])
        end = newline
    if first_is_whole:
        yield _decoded(data[:end])
    else:
        raise CutShort


def _dated(newest_first: Iterator[str], at: float) -> Iterator[Entry]:
    """A line's time has no zone, so it is counted back from the last one, which was written at `at`."""
    later, oldest = None, time.time() - WINDOW_SECONDS
    for line in newest_first:
        if (second := _second_of_day(line)) is not None:
            step = 0 if later is None else (later - second + 60) % 86400 - 60  # threads can log slightly out of order
            at, later = at - step, second
        elif stamp := re.match(r'\{"ts":(\d{13})', line):
            at = int(stamp[1]) / 1000
        if at < oldest:
            return
        yield at, line


def file_backwards(path: str) -> Iterator[Entry] | None:
    try:
        with open(path, "rb") as file:
            info = os.fstat(file.fileno())
            file.seek(max(0, info.st_size - _MOST_BYTES))
            data = file.read(_MOST_BYTES)
    except (FileNotFoundError, NotADirectoryError):
        return None
    return _dated(_lines_backwards(data, info.st_size <= _MOST_BYTES), info.st_mtime)


def _oldest_first(entries: Iterator[Entry] | None) -> list[Entry] | None:
    return None if entries is None else list(entries)[::-1]


def read_journal(root: str) -> list[Entry] | None:
    return _oldest_first(journal_backwards(root))


def read_file(path: str) -> list[Entry] | None:
    return _oldest_first(file_backwards(path))


def read_kernel_log(path: str, boot_time: float) -> Iterator[Entry]:
    with KernelLog(path) as log:
        yield from ((boot_time + at, text) for at, text in log.records())
