"""MERGED"""

import re
from datetime import datetime, time, timedelta

from podthaw.api.record import parse_time
from podthaw.api.usage import NodeStatus, UsageStatus
from podthaw.errors import UnusableInput
from podthaw.usage.budget import BEHIND_SECONDS

# MERGED: Times as people type and read them.

_UNITS = {"s": 1, "m": 60, "h": 3600, "d": 86400, "w": 604800}
_LENGTH = re.compile(r"(\d{1,9})([smhdw])")
_LONGEST_SECONDS = 10 * 365 * 86400


def _length(text: str) -> int | None:
    is_one = re.fullmatch(f"(?:{_LENGTH.pattern})+", text)
    return sum(int(number) * _UNITS[unit] for number, unit in _LENGTH.findall(text)) if is_one else None


def parse_length(flag: str, text: str) -> int:
    if not (seconds := _length(text)):
        raise UnusableInput(f"{flag} takes a length of time such as 90s, 30m, 2h or 7d, not {text!r}")
    return seconds


def _moment(text: str, now: float) -> float:
    if (ago := _length(text)) is not None:
        return now - min(ago, _LONGEST_SECONDS)
    if match := re.fullmatch(r"(\d{1,2})(:\d\d(?::\d\d)?(?:Z|[-+]\d\d:?\d\d)?)", text):
        clock = time.fromisoformat(match[1].zfill(2) + match[2])
        today = datetime.combine(datetime.fromtimestamp(now, clock.tzinfo), clock)
        return (today if today.timestamp() <= now else today - timedelta(days=1)).timestamp()
    return datetime.fromisoformat(text).timestamp()


def parse_moment(flag: str, text: str, now: float) -> int:
    """So long ago, the last time that the clock showed this, or a date and time. Without a zone it is local time."""
    try:
        moment = max(_moment(text, now), now - _LONGEST_SECONDS)
    except (ValueError, OverflowError, OSError):
        raise UnusableInput(f"{flag} takes a time such as 2h, 03:10 or 2026-01-31T03:10:00Z, not {text!r}") from None
    if moment > now + 1:
        raise UnusableInput(f"{flag} {text} is in the future: it is now {local(now)}")
    return int(moment)


def local(seconds: float, form: str = "%Y-%m-%d %H:%M:%S %Z") -> str:
    return datetime.fromtimestamp(seconds).astimezone().strftime(form)


# MERGED: How far a published figure can be trusted.


def is_stale(status: UsageStatus | NodeStatus, now: float | None) -> bool:
    """Its sidecar has missed a heartbeat."""
    return status.valid_until is not None and now is not None and parse_time(status.valid_until) < now


def is_behind(status: UsageStatus | NodeStatus, now: float | None) -> bool:
    """It is not new, and its sidecar could not promise to write each change soon."""
    if not isinstance(status, UsageStatus) or not (status.max_lag_seconds and status.sampled_at and now):
        return False
    return now - parse_time(status.sampled_at) > BEHIND_SECONDS


def is_doubtful(status: UsageStatus | NodeStatus, now: float | None) -> bool:
    return is_stale(status, now) or is_behind(status, now)
