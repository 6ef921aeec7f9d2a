"""Charts made of block characters."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple

from podthaw.api.usage import OOM_KILLED
from podthaw.rules.history.model import RESTARTED, Mark, Step
from podthaw_cli.times import local

_BLOCKS = " ▁▂▃▄▅▆▇█"
_HEIGHT = 6
MARGIN = 9
_LABEL_GAP = 4


class Axis(NamedTuple):
    since: int
    seconds: int  # of a column
    columns: int

    @classmethod
    def over(cls, since: int, until: int, width: int) -> "Axis":
        seconds = -(-(until - since) // width)
        return cls(since, seconds, -(-(until - since) // seconds))

    def covered(self, at: int, until: int) -> range:
        first, last = (at - self.since) // self.seconds, (max(at, until - 1) - self.since) // self.seconds
        return range(max(0, min(first, self.columns - 1)), min(self.columns, last + 1))


def highest_by_column(axis: Axis, steps: Iterable[Step], value_of: Callable[[Step], int | None]) -> list[int | None]:
    columns: list[int | None] = [None] * axis.columns
    for step in steps:
        if (value := value_of(step)) is not None:
            for index in axis.covered(step.at, step.until):
                columns[index] = max(value, columns[index] or 0)
    return columns


def bars(columns: Sequence[int | None], least_top: int, spell: Callable[[int | None], str]) -> Iterator[str]:
    """Unknown is a gap, and 0 the lowest block."""
    top = max([least_top, *filter(None, columns)])
    eighths = [0 if value is None else max(1, round(8 * _HEIGHT * value / top)) for value in columns]
    for row in reversed(range(_HEIGHT)):
        label = spell(top) if row == _HEIGHT - 1 else "" if row else "0"
        line = "".join(_BLOCKS[min(8, max(0, height - 8 * row))] for height in eighths)
        yield f"{label:>{MARGIN - 2}} {'┤' if label else '│'}{line}".rstrip()


def symbol_of(mark: Mark) -> str:
    return {OOM_KILLED: "K", RESTARTED: "R"}.get(mark.type, "~")


def marks_row(axis: Axis, marks: Sequence[Mark]) -> str:
    row = [" "] * axis.columns
    for mark in sorted(marks, key=lambda mark: "~RK".index(symbol_of(mark))):
        for index in axis.covered(mark.at, mark.until):
            row[index] = symbol_of(mark)
    return (" " * MARGIN + "".join(row)).rstrip()


def time_rows(axis: Axis) -> tuple[str, str]:
    span = axis.seconds * axis.columns
    form = "%H:%M:%S" if span <= 1200 else "%H:%M" if span <= 86400 else "%b %d %H:%M"
    pitch = len(local(axis.since, form)) + _LABEL_GAP
    ticks = range(0, max(1, axis.columns - pitch + _LABEL_GAP + 1), pitch)
    rule = "".join("┬" if index in ticks else "─" for index in range(axis.columns))
    labels = "".join(local(axis.since + index * axis.seconds, form).ljust(pitch) for index in ticks)
    return f"{'└':>{MARGIN}}{rule}", (" " * MARGIN + labels).rstrip()
