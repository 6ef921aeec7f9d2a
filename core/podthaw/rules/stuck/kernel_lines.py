"""Picks the known errors out of the kernel's log, and tells which of them bear on one pod."""

import re
from collections.abc import Iterable

from podthaw.api.findings import Speaker
from podthaw.api.stuck import Evidence
from podthaw.rules.stuck.log_formats import Entry
from podthaw.rules.stuck.log_lines import LogLine
from podthaw.rules.stuck.mounts import server_of
from podthaw.rules.stuck.quoting import quote
from podthaw.rules.waits import wait_of

_MOST_LINES = 64
# What a line is about, and the line. The group completes the first.
_KNOWN = [
    (topic, re.compile(pattern))
    for topic, pattern in (
        ("task", r"INFO: task (.{1,15}:\d+) blocked for more than \d+ seconds"),
        ("task", r"watchdog: BUG: soft lockup - CPU#\d+ stuck for \d+s! \[(.{1,15}:\d+)\]"),
        ("server", r"nfs: server (\S+) not responding"),
        ("server", r"CIFS:? VFS: (?:\\\\|Server )(\S+) has not responded"),
        ("filesystem", r"lib(ceph): (?:mon|osd|mds)\d+ .*(?:socket closed|socket error|connect error)"),
        ("filesystem", r"(?i)(lustre)(?:Error)?: .*Connection to .* was lost"),
        ("device", r"(?:blk_update_request: |print_req_error: )?[\w/ ]{1,30} error, dev ([\w-]+),"),
        ("device", r"Buffer I/O error on dev(?:ice)? ([\w-]+),"),
        ("device", r"(?:EXT4-fs error \(device |XFS \()([\w-]+)\): .*(?:comm |I/O [Ee]rror|[Ss]hut(?:ting)? ?down)"),
        ("gpu", r"NVRM: (?:Xid|GPU .* has fallen off the bus)()"),
        ("gpu", r"(?:\[drm:amdgpu_\w+.*|amdgpu .*)(?:ring \S+ timeout|GPU reset)()"),
    )
]
_RECOVERED = re.compile(r"nfs: server (\S+) OK")


def known_kernel_lines(entries: Iterable[Entry]) -> list[LogLine]:
    """The last word on each task, server and device, oldest first."""
    found: dict[str, Entry] = {}
    for at, text in entries:
        if recovered := _RECOVERED.match(text):
            found.pop(f"server {recovered[1]}", None)
        for topic, pattern in _KNOWN:
            if match := pattern.match(text):
                about = f"{topic} {match[1].lower() if topic == 'filesystem' else match[1]}"
                found.pop(about, None)
                found[about] = at, text
                break
        if len(found) > _MOST_LINES:
            del found[next(iter(found))]
    return [LogLine(quote(Speaker.KERNEL, text, at), [about]) for about, (at, text) in found.items()]


def kernel_topics(evidence: Evidence) -> set[str]:
    """What a kernel line can be about, of one pod's."""
    topics = {f"task {task.command}:{task.tid}" for task in evidence.tasks}
    for mount in evidence.mounts:
        name = mount.source.rpartition("/")[2]
        disk = re.sub(r"(?<=\d)p\d+$|(?<=^[svh]d[a-z])\d+$|(?<=^xvd[a-z])\d+$", "", name)
        mapped = f"dm-{mount.device.partition(':')[2]}" if mount.source.startswith("/dev/mapper/") else name
        topics |= {f"server {server_of(mount)}", f"filesystem {mount.type}"}
        topics |= {f"device {device}" for device in (name, disk, mapped)}
    waits = (wait_of(task.wchan, task.stack) for task in evidence.tasks)
    if any(task.outlived_kill and not task.stack for task in evidence.tasks) or any(w and w.spins for w in waits):
        topics.add("gpu ")
    return topics
