"""Formats counts, lists, sizes and durations for messages, and makes untrusted text safe to print."""

from collections.abc import Callable, Iterable


def printable(text: str) -> str:
    """Escapes control characters, direction overrides and stray bytes, so that a pod's text cannot control a terminal."""
    if text.isprintable():
        return text
    return "".join(char if char.isprintable() else char.encode("unicode_escape").decode() for char in text)


def as_text(text: str) -> str:
    """For a name that a pod chooses, in a sentence whose backticks mark commands."""
    return printable(text).replace("`", "'")


def short_id(container_id: str) -> str:
    return container_id[:12]


def count(number: int, noun: str) -> str:
    """Such as "1 pod" or "2,000 processes"."""
    if number == 1:
        return f"1 {noun}"
    plural = f"{noun}es" if noun.endswith("s") else f"{noun}s"
    return f"{number:,} {plural}"


def listing(items: Iterable[str], limit: int = 3) -> str:
    """The distinct items, such as "a, b, c and 2 more"."""
    unique = list(dict.fromkeys(items))
    shown = ", ".join(unique[:limit])
    return f"{shown} and {len(unique) - limit} more" if len(unique) > limit else shown


def clip(text: str, limit: int) -> str:
    return text if len(text) <= limit else text[: limit - 1] + "…"


def format_bytes(value: float) -> str:
    """Bytes, in the units of Kubernetes."""
    for shift, unit in ((30, "Gi"), (20, "Mi"), (10, "Ki")):
        if value >= (10 if unit == "Gi" else 1) << shift:
            return f"{value / (1 << shift):.0f}{unit}"
    return f"{value:.0f}"


def format_byte_rate(bytes_per_second: float) -> str:
    """Such as "12Mi a minute", in the shortest span that gives two digits of MiB."""
    for seconds, span in ((1, "a second"), (60, "a minute")):
        if bytes_per_second * seconds >= 10 << 20:
            return f"{format_bytes(bytes_per_second * seconds)} {span}"
    return f"{format_bytes(bytes_per_second * 3600)} an hour"


def duration_in_words(seconds: float, rounded: Callable[[float], int] = round) -> str:
    for length, unit in ((3600, "hour"), (60, "minute")):
        if seconds >= 3 * length:
            return count(rounded(seconds / length), unit)
    return count(rounded(seconds), "second")


def join_with_and(items: list[str]) -> str:
    """Such as "a, b and c"."""
    return " and ".join(filter(None, [", ".join(items[:-1]), *items[-1:]]))


def join_with_or(items: list[str]) -> str:
    """Such as "a, b or c"."""
    return " or ".join(filter(None, [", ".join(items[:-1]), *items[-1:]]))


def capitalised(sentence: str) -> str:
    return sentence[:1].upper() + sentence[1:]
