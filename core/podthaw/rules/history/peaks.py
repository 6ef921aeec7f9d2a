"""Finds the peaks of a series that are worth naming."""

from collections.abc import Callable, Sequence

from podthaw.rules.history.model import Step

_FOOT_SHARE = 0.6  # a peak ends where the series falls below this much of it
_LEAST_SHARE = 0.3  # of the highest


def peaks(steps: Sequence[Step], value_of: Callable[[Step], int | None], most: int, least: int = 0) -> list[Step]:
    """The highest step of each hill, the highest first. Beyond the first, each reaches `least`."""
    values, taken, found = [value_of(step) for step in steps], set[int](), list[Step]()
    for index in sorted((i for i, value in enumerate(values) if value is not None), key=lambda i: -(values[i] or 0)):
        height = values[index] or 0
        if len(found) == most or (found and height < max(least, _LEAST_SHARE * (value_of(found[0]) or 0))):
            break
        if index in taken:
            continue
        hill = {index}
        for direction in (-1, 1):
            beside = index + direction
            while 0 <= beside < len(steps) and (values[beside] or 0) >= _FOOT_SHARE * height:
                hill.add(beside)
                beside += direction
        if not hill & taken:  # or else it is the slope of a higher one
            found.append(steps[index])
        taken |= hill
    return found
