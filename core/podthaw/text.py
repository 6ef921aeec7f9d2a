"""Small pieces of wording."""

from collections.abc import Callable, Iterable


def printable(text: str) -> str:
    """Text from a pod stays text: control characters, direction overrides and stray bytes become escapes."""
    if text.isprintable():
        return text
    return "".join(char if char.isprintable() else char.encode("unicode_escape").decode() for char in text)


def short_id(container_id: str) -> str:
    return container_id[:12]


def count(number: int, noun: str) -> str:
    return f"{number:,} {noun}" + ("" if number == 1 else "es" if noun.endswith("s") else "s")


def listing(items: Iterable[str], most: int = 3) -> str:
    unique = list(dict.fromkeys(items))
    return ", ".join(unique[:most]) + (f" and {len(unique) - most} more" if len(unique) > most else "")


def clip(text: str, limit: int) -> str:
    return text if len(text) <= limit else text[: limit - 1] + "…"


def amount(value: float) -> str:
    """Bytes, in the units of Kubernetes."""
    for shift, unit in ((30, "Gi"), (20, "Mi"), (10, "Ki")):
        if value >= (10 if unit == "Gi" else 1) << shift:
            return f"{value / (1 << shift):.0f}{unit}"
    return f"{value:.0f}"


def pace(bytes_per_second: float) -> str:
    """In the shortest span that gives two digits of MiB."""
    for seconds, span in ((1, "a second"), (60, "a minute")):
        if bytes_per_second * seconds >= 10 << 20:
            return f"{amount(bytes_per_second * seconds)} {span}"
    return f"{amount(bytes_per_second * 3600)} an hour"


def length_of_time(seconds: float, rounded: Callable[[float], int] = round) -> str:
    for length, unit in ((3600, "hour"), (60, "minute")):
        if seconds >= 3 * length:
            return count(rounded(seconds / length), unit)
    return count(rounded(seconds), "second")


def in_a_row(items: list[str]) -> str:
    return " and ".join(filter(None, [", ".join(items[:-1]), *items[-1:]]))


def capitalised(sentence: str) -> str:
    return sentence[:1].upper() + sentence[1:]
