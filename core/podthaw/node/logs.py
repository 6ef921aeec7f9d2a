"""Reads the last minutes of the node's logs. What to keep of them is for `podthaw.rules.stuck.log_lines`."""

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


def read_journal(root: str) -> list[Entry] | None:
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
    lines = output.decode(errors="replace").split("\n")[:-1]
    return [journal_entry(line[:_LONGEST_LINE]) for line in reversed(lines)]


def _second_of_day(line: str) -> int | None:
    match = _CLOCK.match(line)
    hours, minutes, seconds = map(int, filter(None, match.groups())) if match else (0, 0, 0)
    return 3600 * hours + 60 * minutes + seconds if match else None


def read_file(path: str) -> list[Entry] | None:
    """A line's time has no zone, so it is counted back from the last one, which is as old as the file."""
    try:
        with open(path, "rb") as file:
            info = os.fstat(file.fileno())
            file.seek(max(0, info.st_size - _MOST_BYTES))
            lines = file.read(_MOST_BYTES).decode(errors="replace").split("\n")[info.st_size > _MOST_BYTES :]
    except (FileNotFoundError, NotADirectoryError):
        return None
    entries: list[Entry] = []
    at, later, oldest = info.st_mtime, None, time.time() - WINDOW_SECONDS
    for line in reversed(lines):
        if (second := _second_of_day(line)) is not None:
            step = 0 if later is None else (later - second + 60) % 86400 - 60  # threads can log slightly out of order
            at, later = at - step, second
        elif stamp := re.match(r'\{"ts":(\d{13})', line):
            at = int(stamp[1]) / 1000
        if at < oldest:
            break
        entries.append((at, line[:_LONGEST_LINE]))
    return entries[::-1]


def read_kernel_log(path: str, boot_time: float) -> Iterator[Entry]:
    with KernelLog(path) as log:
        yield from ((boot_time + at, text) for at, text in log.records())
