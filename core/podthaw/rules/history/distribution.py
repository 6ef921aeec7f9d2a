"""Percentiles that can be added up: a count of seconds for each of a few hundred buckets, 4% apart."""

import math
from collections.abc import Iterable

from podthaw.rules.history.model import Distribution, Spread

_RATIO = 1.04  # part of the stored format
_PER_BUCKET = 1 / math.log(_RATIO)


def count_into(distribution: Distribution, values: Iterable[int | None], seconds_each: int = 1) -> None:
    for value in values:
        if value is not None:
            bucket = 1 + round(math.log(value) * _PER_BUCKET) if value > 0 else 0
            distribution[bucket] = distribution.get(bucket, 0) + seconds_each


def add_into(spread: Spread, other: Spread) -> None:
    for own, more in ((spread.millicores, other.millicores), (spread.kib, other.kib)):
        for bucket, seconds in more.items():
            own[bucket] = own.get(bucket, 0) + seconds


def percentile(distribution: Distribution, percent: float) -> int | None:
    """Within 2% of the true one."""
    left = sum(distribution.values()) * percent / 100
    for bucket in sorted(distribution):
        if (left := left - distribution[bucket]) <= 0:
            return round(_RATIO ** (bucket - 1)) if bucket else 0
    return None
