"""Asks systemd and the logs how a kubelet or a runtime ended, and what its last error was. Both reads start a child."""

import os
import re
import subprocess
import time
from collections.abc import Iterable
from contextlib import suppress

from podthaw.api.evidence import QuoteSource
from podthaw.api.record import LOGS_VARIABLE
from podthaw.errors import first_line
from podthaw.node import logs
from podthaw.node.log_lines import LogEntry, daemon_error
from podthaw.quotes import quote
from podthaw.usage.daemons import DaemonLog, UnitState

RESTART_WINDOW_SECONDS = 600
_SYSTEMCTL_SECONDS = 5
_PROPERTIES = "LoadState,ActiveState,Result,NRestarts,ExecMainCode,ExecMainStatus,ExecMainExitTimestampMonotonic"
_EXITED, _KILLED, _DUMPED = "1", "2", "3"  # si_code

# systemd's own lines. Before version 251 or so, the last names only the unit's description.
#   kubelet.service: Main process exited, code=exited, status=1/FAILURE
#   kubelet.service: Deactivated successfully.
#   kubelet.service: Scheduled restart job, restart counter is at 7.
#   kubelet.service: A process of this unit has been killed by the OOM killer.
#   Stopping kubelet.service - kubelet: The Kubernetes Node Agent...
_ENDED = re.compile(
    r"\S+\.service: (?:Main process exited, code=(\w+), status=(\d{1,3})|Deactivated successfully|Succeeded)"
)
_RESTARTED = re.compile(r"\S+\.service: Scheduled restart job")
_OOM_KILLED = re.compile(r"\S+\.service: A process of this unit has been killed by the OOM killer")
_STOPPING = re.compile(r"Stopping .{1,200}\.\.\.$")
# Last words that are in no log format.
#   panic: runtime error: invalid memory address or nil pointer dereference
#   fatal error: concurrent map writes
#   Error: failed to parse kubelet flag: unknown flag: --network-plugin
#   containerd: failed to load TOML: /etc/containerd/config.toml: (294, 3): duplicated tables
#   kubelet.service: Failed to locate executable /usr/bin/kubelet: No such file or directory
_LAST_WORDS = re.compile(
    r"panic: |fatal error: |Error: |containerd: |Incorrect Usage|\S+\.service: Failed (?:at step|to (?:locate|execute|load))"
)
_RUNTIME_FILES = ("containerd.log", "cri.log")


def _number(text: str | None) -> int | None:
    return int(text) if text and text.isascii() and text.isdigit() else None


def parse_unit_state(output: str) -> UnitState:
    """From `systemctl show`, which has lines such as `ActiveState=failed`."""
    found = {name: value for name, _, value in (line.partition("=") for line in output.splitlines())}
    how, status = found.get("ExecMainCode"), _number(found.get("ExecMainStatus"))
    ended_us = _number(found.get("ExecMainExitTimestampMonotonic"))
    return UnitState(
        load=found.get("LoadState", ""),
        active=found.get("ActiveState", ""),
        result=found.get("Result", ""),
        restarts=_number(found.get("NRestarts")),
        exit_code=status if how == _EXITED else None,
        signal=status if how in (_KILLED, _DUMPED) else None,
        ended_at=ended_us / 1e6 if ended_us else None,
    )


def read_unit_state(root: str, unit: str) -> UnitState | None:
    """None if the node's systemd cannot be asked."""
    if not os.path.isdir(f"{root}run/systemd/system"):
        return None
    command = ["systemctl", "--no-pager", "show", f"--property={_PROPERTIES}", "--", unit]
    try:
        result = subprocess.run(
            command if root == "/" else ["chroot", root, *command],
            stdin=subprocess.DEVNULL, capture_output=True, timeout=_SYSTEMCTL_SECONDS, check=True,
            env={"PATH": "/usr/sbin:/usr/bin:/sbin:/bin"},
        )  # fmt: skip
    except (OSError, subprocess.SubprocessError):
        return None
    return parse_unit_state(result.stdout.decode(errors="replace"))


def summarise_log(newest_first: Iterable[LogEntry], speaker: QuoteSource, has_ended: bool, now: float) -> DaemonLog:
    """With `has_ended` the error is of the last run that ended, and otherwise of the run that goes on.

    A daemon's last words can reach the journal after systemd's line about its end, so those count for it too.
    """
    log = DaemonLog()
    ends = 0
    best: tuple[int, float | None, str] | None = None
    with suppress(logs.CutShort):
        for at, line in newest_first:
            if _RESTARTED.match(line):
                log.restarts += at is not None and now - at < RESTART_WINDOW_SECONDS
            elif ended := _ENDED.match(line):
                ends += 1
                if ends == 1 and ended[1] == "exited":
                    log.exit_code = int(ended[2])
                elif ends == 1 and ended[1]:
                    log.signal = int(ended[2])
            elif ends > has_ended:
                continue
            elif _OOM_KILLED.match(line):
                log.oom_killed = True
            elif _STOPPING.match(line):
                log.stopped_on_request = True
            elif not log.is_fatal and (error := (line, True) if _LAST_WORDS.match(line) else daemon_error(line)):
                text, log.is_fatal = error
                rank = 2 if log.is_fatal else int(_is_about_serving(text))
                if best is None or rank > best[0]:
                    best = rank, at, text
    if best:
        log.error = quote(speaker, best[2], best[1])
    return log


def _is_about_serving(error: str) -> bool:
    """Such an error says more of a daemon that runs and does not serve than a later one about some pod."""
    return re.search(r"(?i)\blease\b|failed to load plugin", error[:200]) is not None


def read_daemon_log(root: str, unit: str | None, speaker: QuoteSource, has_ended: bool, seconds: float) -> DaemonLog:
    """Reads the last `seconds` of the unit's journal, and the last minutes of the daemon's log file if it has one."""
    if os.environ.get(LOGS_VARIABLE) == "off":
        return DaemonLog(unread="evidence.logs is off")
    is_runtime = speaker is QuoteSource.RUNTIME
    try:
        found = [logs.unit_journal_backwards(root, unit, seconds) if unit else None]
        found += [
            logs.file_backwards(root + path) for path in logs.FILES if path.endswith(_RUNTIME_FILES) == is_runtime
        ]
    except OSError as error:
        return DaemonLog(unread=error.strerror or first_line(error))
    summaries = [summarise_log(entries, speaker, has_ended, time.time()) for entries in found if entries is not None]
    if not summaries:
        return DaemonLog(unread="the node has no journal and no known log file")
    log = summaries[0]
    # A file holds the daemon's own lines, where the journal may hold those of what starts it.
    telling = max(reversed(summaries), key=lambda summary: (summary.is_fatal, summary.error is not None))
    log.error, log.is_fatal = telling.error, telling.is_fatal
    return log
