"""Times as people type and read them. Every time that podthaw prints can be typed back."""

import re
import time as clock
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from datetime import UTC, datetime, time, timedelta, timezone, tzinfo

from podthaw.errors import UnusableInput

_UNITS = {"ms": 0.001, "s": 1, "m": 60, "h": 3600, "d": 86400, "w": 604800}
# One part of a length such as 1h30m, 1.5h or 3 minutes.
_LENGTH = re.compile(
    r"(\d{1,9}(?:\.\d{1,9})?) ?(ms|s(?:ec(?:ond)?s?)?|m(?:in(?:ute)?s?)?|h(?:ours?)?|d(?:ays?)?|w(?:eeks?)?) ?"
)
# 3:10, 03:10:30, 03:10Z or 03:10+01:00
_TIME_OF_DAY = re.compile(r"(\d{1,2})(:\d\d(?::\d\d)?(?:Z|[-+]\d\d:?\d\d)?)")
_MONTHS = ("jan", "feb", "mar", "apr", "may", "jun", "jul", "aug", "sep", "oct", "nov", "dec")
# As in a chart: Dec 31 03:10, or Dec 31 03:10:30
_DAY_OF_YEAR = re.compile(rf"({'|'.join(_MONTHS)}) (\d{{1,2}}) (\d\d:\d\d(?::\d\d)?)", re.IGNORECASE)
# What %Z prints after a time: UTC, CEST, or for a zone that has no name, +03 or +0545
_WITH_ZONE = re.compile(r"(.*:\d\d) ([A-Za-z]{1,6}|(?:UTC)?[-+]\d\d(?::?\d\d)?)")
# 2026-01-31T03:10:00Z, unless it is in a `command` or a "quote"
_UTC_TIME = re.compile(r'`[^`]*`|"[^"]*"|(\d{4}-\d\d-\d\dT\d\d:\d\d:\d\dZ)')
_MAX_AGE_SECONDS = 10 * 365 * 86400
_YEARS_BETWEEN_LEAP_DAYS = 8  # at most


def seconds_in(text: str) -> float | None:
    """None unless the text is a length of time with its unit."""
    if not re.fullmatch(f"(?:{_LENGTH.pattern})+", text):
        return None
    return sum(float(number) * _UNITS.get(unit, _UNITS[unit[0]]) for number, unit in _LENGTH.findall(text))


def parse_length(flag: str, text: str) -> int:
    if not (seconds := round(seconds_in(text) or 0)):
        raise UnusableInput(f"{flag} takes a length of time such as 90s, 30m, 2h or 7d, not {text!r}")
    return seconds


def _zone(flag: str, name: str) -> tzinfo:
    """Of the abbreviations, only this machine's own are taken, since many stand for several zones."""
    local_names = [local.upper() for local in clock.tzname]
    if name.upper() in ("UTC", "GMT", "Z"):
        return UTC
    if name.upper() in local_names:
        return timezone(-timedelta(seconds=(clock.timezone, clock.altzone)[local_names.index(name.upper())]))
    if name[-1].isdigit():
        return timezone(time.fromisoformat(f"00:00{name.removeprefix('UTC')}").utcoffset() or timedelta())
    raise UnusableInput(f"{flag}: {name} is not this machine's time zone, so give its offset, as in 03:10+01:00")


def _latest_date(month: int, day: int, time_of_day: time, now: float) -> datetime:
    this_year = datetime.fromtimestamp(now, time_of_day.tzinfo).year
    for year in range(this_year, this_year - _YEARS_BETWEEN_LEAP_DAYS - 1, -1):
        try:
            moment = datetime.combine(datetime(year, month, day), time_of_day)
        except ValueError:
            continue
        if moment.timestamp() <= now + 86400:  # tomorrow is refused as the future, and not taken for last year
            return moment
    raise ValueError("no such day")


def _moment(flag: str, text: str, now: float) -> float:
    if text == "now":
        return now
    if (ago := seconds_in(text.removesuffix(" ago"))) is not None:
        return now - min(ago, _MAX_AGE_SECONDS)
    zone = None
    if match := _WITH_ZONE.fullmatch(text):
        text, zone = match[1], _zone(flag, match[2])
    if match := _TIME_OF_DAY.fullmatch(text):
        time_of_day = time.fromisoformat(match[1].zfill(2) + match[2])
        zone = zone or time_of_day.tzinfo
        today = datetime.combine(datetime.fromtimestamp(now, zone), time_of_day, zone)
        return (today if today.timestamp() <= now else today - timedelta(days=1)).timestamp()
    if match := _DAY_OF_YEAR.fullmatch(text):
        time_of_day = time.fromisoformat(match[3]).replace(tzinfo=zone)
        return _latest_date(_MONTHS.index(match[1].lower()) + 1, int(match[2]), time_of_day, now).timestamp()
    moment = datetime.fromisoformat(text)
    return moment.replace(tzinfo=moment.tzinfo or zone).timestamp()


def parse_moment(flag: str, text: str, now: float) -> int:
    """Takes a length ago, the latest occurrence of a time of day or of a day, or a date. Without a zone it is local."""
    try:
        moment = max(_moment(flag, " ".join(text.split()).rstrip(".,"), now), now - _MAX_AGE_SECONDS)
    except (ValueError, OverflowError, OSError):
        raise UnusableInput(f"{flag} takes a time such as 2h, 03:10 or 2026-01-31T03:10:00Z, not {text!r}") from None
    if moment > now + 1:
        raise UnusableInput(f"{flag} {text} is in the future: it is now {local_time(now)}")
    return int(moment)


_zone_to_print: ContextVar[tzinfo | None] = ContextVar("zone_to_print", default=None)  # None for this machine's


@contextmanager
def in_utc() -> Iterator[None]:
    """For a text that is read in other time zones."""
    token = _zone_to_print.set(UTC)
    try:
        yield
    finally:
        _zone_to_print.reset(token)


def local_time(seconds: float, form: str = "%Y-%m-%d %H:%M:%S %Z") -> str:
    try:
        return datetime.fromtimestamp(seconds).astimezone(_zone_to_print.get()).strftime(form)
    except (ValueError, OverflowError):  # Go's zero time is in the year 1, which a time zone can push out of range
        return "an unknown time"


def with_local_times(text: str) -> str:
    """For a sentence that is printed beside local times."""

    def local(match: re.Match[str]) -> str:
        try:
            return local_time(datetime.fromisoformat(match[1]).timestamp()) if match[1] else match[0]
        except ValueError:
            return match[0]

    return _UTC_TIME.sub(local, text)
