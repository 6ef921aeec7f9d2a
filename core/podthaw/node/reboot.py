"""The reader of the check for a reboot. It looks once at how the boot before ended."""

import glob
import os
import re
from contextlib import suppress

from podthaw.api.record import LOGS_VARIABLE
from podthaw.masking import mask
from podthaw.node import parse
from podthaw.node.discovery import CgroupLayout
from podthaw.node.logs import CutShort, previous_boot_backwards
from podthaw.node.tree import Tree, node_root
from podthaw.usage.kernel import REBOOT_SECONDS, BootEnd, LastLine, RebootFacts, has_rebooted_lately
from podthaw.usage.kernel_log import Kind, parse_line
from podthaw.usage.node_checks import NodeScene

_MAX_TRIES = 5  # journalctl can be too slow while the node starts its pods
_LAST_SECONDS = 600  # of the boot before, in which its lines bear on its end
# pstore, where systemd-pstore moves it, and kdump on Red Hat and on Debian.
_CRASH_LOGS = (
    *("sys/fs/pstore/dmesg-*", "var/lib/systemd/pstore/dmesg*", "var/lib/systemd/pstore/*/dmesg*"),
    *("var/lib/systemd/pstore/*/*/dmesg*", "var/crash/*/vmcore-dmesg.txt", "var/crash/*/dmesg.*"),
)
_MAX_CRASH_LOGS = 64
_CRASH_LOG_BYTES = 65536
#   <0>[ 4711.123456] Kernel panic - not syncing: Fatal exception in interrupt
_CRASH_LINE = re.compile(r"(?m)^(?:<\d+>)?\[ *[\d.]+\](?:\[ *[CT]\d+\])? (.{1,300})")
_PANIC = "Kernel panic - not syncing: "
# From systemd-logind, and from PID 1:
#   System is rebooting.
#   Reached target reboot.target - System Reboot.
_SHUTDOWN = re.compile(
    r"System is (?:rebooting|powering down|halting)|Shutting down\.$"
    r"|Reached target (?:(?:reboot|poweroff|halt|kexec|final|shutdown)\.target|(?:System )?(?:Reboot|Power.Off|Shutdown)|Final Step)"
)
_POWER_KEY = "Power key pressed"
_ORDINARY = (Kind.MOUNTED, Kind.UNPOISONED, Kind.CORRECTED)


def _crash_lines(root: str, since: float) -> list[LastLine]:
    """The panic that a log written after `since` holds, or else its oops, since kdump starts before the panic is logged."""
    written = {}
    for path in (path for pattern in _CRASH_LOGS for path in glob.glob(glob.escape(root) + pattern)):
        with suppress(OSError):
            written[path] = os.stat(path).st_mtime
    oops: list[LastLine] = []
    for path in sorted(written, key=lambda path: -written[path])[:_MAX_CRASH_LOGS]:
        if written[path] < since:
            break
        with suppress(OSError), open(path, "rb") as file:
            file.seek(max(0, os.fstat(file.fileno()).st_size - _CRASH_LOG_BYTES))
            for text in _CRASH_LINE.findall(parse.text(file.read(_CRASH_LOG_BYTES), errors="replace")):
                if text.startswith(_PANIC):
                    return [LastLine(mask(text))]
                if "/var/crash/" in path and (line := parse_line(text)) and line.kind is Kind.OOPS:
                    oops = oops or [LastLine(mask(text))]
    return oops


def _last_entries(root: str, joined_at: float) -> list[LastLine]:
    """The last minutes of the boot before, the newest first. Empty if the journal has no boot since the node joined."""
    entries: list[LastLine] = []
    with suppress(CutShort, OSError):  # journalctl also fails where there is no boot before
        for at, text in previous_boot_backwards(root) or ():
            if at is None:
                continue
            if at < joined_at or (entries and at < (entries[0].unix_time or 0) - _LAST_SECONDS):
                break
            entries.append(LastLine(text, at))
    return entries


def _how_it_ended(root: str, booted_at: float, joined_at: float) -> RebootFacts:
    """Its times are by the node's clock."""
    if os.environ.get(LOGS_VARIABLE) == "off":
        return RebootFacts(BootEnd.UNKNOWN, why_unknown="evidence.logs is off")
    entries = _last_entries(root, joined_at)
    if shutdown := [entry for entry in entries if _SHUTDOWN.match(entry.text)]:
        by_power_key = any(entry.text.startswith(_POWER_KEY) for entry in entries)
        return RebootFacts(BootEnd.CLEAN, [LastLine(mask(shutdown[-1].text), shutdown[-1].unix_time)], by_power_key)
    faults = [entry for entry in entries if (line := parse_line(entry.text)) and line.kind not in _ORDINARY]
    lines = [LastLine(mask(entry.text), entry.unix_time) for entry in faults[:2]]
    last_alive = entries[0].unix_time if entries else None
    if crash := _crash_lines(root, last_alive or max(joined_at, booted_at - _LAST_SECONDS)):
        return RebootFacts(BootEnd.PANIC, crash + lines)
    if entries:
        return RebootFacts(BootEnd.UNCLEAN, lines)
    return RebootFacts(BootEnd.UNKNOWN, why_unknown="no journal of the boot before could be read")


class RebootReader:
    seconds = 60.0

    def __init__(self) -> None:
        self._facts = RebootFacts()
        self._tries = 0

    def read(self, tree: Tree, layout: CgroupLayout, scene: NodeScene, thorough: bool = False) -> RebootFacts:
        has_rebooted = has_rebooted_lately(scene)
        if has_rebooted is False:
            self.seconds = REBOOT_SECONDS
            return RebootFacts()
        if (has_rebooted or thorough) and self._facts.end in (None, BootEnd.UNKNOWN) and self._tries < _MAX_TRIES:
            self._tries += 1
            skew = scene.clock_skew or 0
            self._facts = _how_it_ended(node_root(tree.prefix), scene.boot_time - skew, (scene.joined_at or 0) - skew)
        return self._facts
