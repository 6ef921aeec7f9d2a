"""Times as people type and read them."""

import re
from datetime import datetime, time, timedelta

from podthaw.errors import UnusableInput

_UNITS = {"s": 1, "m": 60, "h": 3600, "d": 86400, "w": 604800}
# One part of a length such as 1h30m.
_LENGTH = re.compile(r"(\d{1,9})([smhdw])")
# 3:10, 03:10:30, 03:10Z or 03:10+01:00
_TIME_OF_DAY = re.compile(r"(\d{1,2})(:\d\d(?::\d\d)?(?:Z|[-+]\d\d:?\d\d)?)")
_MAX_AGE_SECONDS = 10 * 365 * 86400


def _length(text: str) -> int | None:
    is_length = re.fullmatch(f"(?:{_LENGTH.pattern})+", text)
    return sum(int(number) * _UNITS[unit] for number, unit in _LENGTH.findall(text)) if is_length else None


def parse_length(flag: str, text: str) -> int:
    if not (seconds := _length(text)):
        raise UnusableInput(f"{flag} takes a length of time such as 90s, 30m, 2h or 7d, not {text!r}")
    return seconds


def _moment(text: str, now: float) -> float:
    if (ago := _length(text)) is not None:
        return now - min(ago, _MAX_AGE_SECONDS)
    if match := _TIME_OF_DAY.fullmatch(text):
        clock = time.fromisoformat(match[1].zfill(2) + match[2])
        today = datetime.combine(datetime.fromtimestamp(now, clock.tzinfo), clock)
        return (today if today.timestamp() <= now else today - timedelta(days=1)).timestamp()
    return datetime.fromisoformat(text).timestamp()


def parse_moment(flag: str, text: str, now: float) -> int:
    """Takes a length ago, the latest occurrence of a time of day, or a date and time. Without a zone it is local."""
    try:
        moment = max(_moment(text, now), now - _MAX_AGE_SECONDS)
    except (ValueError, OverflowError, OSError):
        raise UnusableInput(f"{flag} takes a time such as 2h, 03:10 or 2026-01-31T03:10:00Z, not {text!r}") from None
    if moment > now + 1:
        raise UnusableInput(f"{flag} {text} is in the future: it is now {local_time(now)}")
    return int(moment)


def local_time(seconds: float, form: str = "%Y-%m-%d %H:%M:%S %Z") -> str:
    return datetime.fromtimestamp(seconds).astimezone().strftime(form)
