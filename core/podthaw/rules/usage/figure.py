"""What can be declared about a figure. `figures` has the table."""

from collections.abc import Callable, Sequence
from enum import Enum, auto
from operator import attrgetter
from typing import NamedTuple

from msgspec import Struct

from podthaw.api.usage import Container, Tasks, UsageStatus
from podthaw.rules.samples import CgroupSample
from podthaw.rules.usage import rates
from podthaw.rules.usage.history import PodHistory

Readings = Sequence[tuple[float, int | None]]


class CgroupFile(NamedTuple):
    name: str  # its controller is the part before the first dot
    key: bytes | None = None  # for a file of `key value` lines
    is_limit: bool = False  # so that "no limit" reads as absent


class Metric(NamedTuple):
    name: str  # after podthaw_. A counter's ends in _total
    help: str
    divisor: float | None = None


class Unit(Enum):
    MILLICORES = auto()
    BYTES = auto()
    PERCENT = auto()
    COUNT = auto()


class Column(NamedTuple):
    header: str
    unit: Unit
    wide: bool = False
    share_of: str | None = None  # a field, of which the figure is shown as a percentage


def differs(old: int | None, new: int | None, least: int, share: float) -> bool:
    if old is None or new is None:
        return old != new
    return abs(new - old) > max(least, share * max(old, new))


class Material(NamedTuple):
    """A change is worth a write when it exceeds both."""

    least: int
    share: float
    counts_from_zero: bool = False  # so that a first small value is no change

    def between(self, old: int | None, new: int | None) -> bool:
        if self.counts_from_zero:
            old, new = old or 0, new or 0
        return differs(old, new, self.least, self.share)


class Present(Struct, frozen=True):
    """A pod or one of its containers, as it is at a scrape."""

    sample: CgroupSample
    cpu_ns: int | None  # polled more often than the sample is taken
    tasks: Tasks | None
    history: PodHistory | None = None  # for a pod only
    sustained_seconds: float = 0


class Figure(NamedTuple):
    name: str  # in a CgroupSample, and in a Gist
    field: str | None = None  # in a status or a container, such as memory.rss_bytes
    v1: CgroupFile | None = None  # absent where CgroupReader has code for it
    v2: CgroupFile | None = None
    adds_up: bool = False  # the containers' sum stands in where the pod's own cgroup has none
    over_window: Callable[[Readings], int | None] | None = (
        None  # gives the field; absent where `status` has code for it
    )
    pod_metric: Metric | None = None
    container_metric: Metric | None = None
    at_scrape: Callable[[Present], float | None] | None = None  # gives the metrics; by default the last reading
    columns: tuple[Column, ...] = ()
    material: Material | None = None

    def summarise(self, series: Sequence[tuple[float, CgroupSample]]) -> int | None:
        return self.over_window([(at, sample.get(self.name)) for at, sample in series]) if self.over_window else None

    def scraper(self) -> Callable[[Present], float | None]:
        if self.at_scrape:
            return self.at_scrape
        named = self.name in CgroupSample.__struct_fields__
        return attrgetter(f"sample.{self.name}") if named else lambda now: now.sample.get(self.name)


def field_of(usage: UsageStatus | Container, field: str) -> int | None:
    group, _, name = field.partition(".")
    value: int | None = getattr(getattr(usage, group, None), name, None)
    return value


def latest(readings: Readings) -> int | None:
    return readings[-1][1]


def per_second(readings: Readings) -> int | None:
    return rates.scaled(rates.per_second(rates.last_run(readings)))


def percent_of_time(microseconds: Readings) -> int | None:
    share = rates.scaled(rates.per_second(rates.last_run(microseconds)), 1e-4)
    return share and min(share, 100)
