"""The words for disk space and inodes that a node's findings and a pod's condition share."""

from podthaw.text import count, duration_in_words, format_byte_rate, format_bytes
from podthaw.usage.disks import Gauge, Kind, Place

_WHERE = {
    Kind.LAYER: "the writable layer of container {}",
    Kind.EMPTY_DIR: "the emptyDir {}",
    Kind.LOG: "the log of container {}",
    Kind.VOLUME: "the volume at {}",
    Kind.DELETED: "the deleted file {}",
    Kind.FILE: "the file {}",
    Kind.FOLDER: "{}",
}


def amount(gauge: Gauge, value: float) -> str:
    if gauge.of_inodes:
        return count(round(value), "inode")
    return format_bytes(value) if value >= 1024 else count(round(value), "byte")


def pace(gauge: Gauge, per_second: float) -> str:
    if not gauge.of_inodes:
        return format_byte_rate(per_second)
    seconds, span = (60, "a minute") if per_second >= 1 else (3600, "an hour")
    return f"{amount(gauge, per_second * seconds)} {span}"


def time_left(gauge: Gauge) -> str:
    return f"in about {duration_in_words(max(1, gauge.seconds_left or 0))}"


def how_brief(gauge: Gauge) -> str:
    """A sentence to follow a forecast that rests on a capture's few seconds."""
    if gauge.growth is None or not gauge.growth.is_brief:
        return ""
    seconds = duration_in_words(gauge.growth.seconds)
    return f" That pace was measured over only {seconds}. A download looks the same, so look again before you act."


def held(gauge: Gauge, place: Place) -> str:
    """Such as "4Gi in the emptyDir cache, growing by 60Mi a minute"."""
    size = amount(gauge, place.amount(gauge.of_inodes))
    words = f"{'at least ' if place.is_partial else ''}{size} in {_WHERE[place.kind].format(place.name)}"
    if place.kind == Kind.DELETED and place.inodes > 1:
        words += f" and {place.inodes - 1:,} more"
    if (place.gained or 0) <= 0:
        return words
    if gauge.growth and not place.is_gone:
        return f"{words}, growing by {pace(gauge, place.per_second)}"
    return f"{words}, which gained {amount(gauge, place.gained or 0)} in {duration_in_words(place.gained_seconds)}"


def held_and_by(gauge: Gauge, place: Place) -> str:
    """As `held`, with the process."""
    if place.writer is None:
        return held(gauge, place)
    verb = "held open" if place.kind == Kind.DELETED else "written"
    return f"{held(gauge, place)}, {verb} by {place.writer.command} (PID {place.writer.pid})"
