"""Rates from counters. A counter that falls or leaps never gives a negative or absurd rate."""

from collections.abc import Iterable, Sequence
from itertools import pairwise

CounterPoint = tuple[float, int]  # a time, and a counter's value then

_MAX_CPUS = 1024


def ceiling_ns(cpus: int | None) -> float:
    """The most CPU time per second that can be real. Twice the CPUs, since counters advance in steps."""
    return 2e9 * (cpus or _MAX_CPUS)


def last_run(readings: Iterable[tuple[float, int | None]], ceiling: float = float("inf")) -> list[CounterPoint]:
    """The readings since the last baseline: a counter that falls or leaps starts a new one."""
    run: list[CounterPoint] = []
    for at, value in readings:
        if value is None:
            continue
        if run and not (at > run[-1][0] and 0 <= value - run[-1][1] <= ceiling * (at - run[-1][0])):
            run = []
        run.append((at, value))
    return run


def per_second(run: Sequence[CounterPoint]) -> float | None:
    return (run[-1][1] - run[0][1]) / (run[-1][0] - run[0][0]) if len(run) > 1 else None


def millicores(run: Sequence[CounterPoint]) -> int | None:
    return scaled(per_second(run), 1e-6)


def peak_millicores(run: Sequence[CounterPoint]) -> int | None:
    return scaled(max(((b - a) / (end - start) for (start, a), (end, b) in pairwise(run)), default=None), 1e-6)


def percent_of_time(microseconds: Iterable[tuple[float, int | None]]) -> int | None:
    """From the readings of a counter of microseconds, such as that of a stall."""
    return as_percent_of_time(per_second(last_run(microseconds)))


def as_percent_of_time(microseconds_per_second: float | None) -> int | None:
    percent = scaled(microseconds_per_second, 1e-4)
    return None if percent is None else min(percent, 100)


def scaled(value: float | None, factor: float = 1) -> int | None:
    return None if value is None else round(value * factor)


def total(values: Iterable[int | None]) -> int | None:
    """The sum, unknown if any part is or if there are none."""
    parts = list(values)
    return sum(filter(None, parts)) if parts and None not in parts else None


def first_known(*values: int | None) -> int | None:
    return next((value for value in values if value is not None), None)


def highest(values: Iterable[int | None]) -> int | None:
    known = [value for value in values if value is not None]
    return max(known) if known else None
