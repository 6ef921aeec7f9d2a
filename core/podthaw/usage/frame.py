"""What a rule is given, and what it answers."""

from collections.abc import Iterator, Sequence
from enum import Enum, auto
from typing import NamedTuple

from podthaw.usage import rates
from podthaw.usage.conditions import Finding
from podthaw.usage.node import Surroundings
from podthaw.usage.recent import PodHistory
from podthaw.usage.samples import CgroupSample, PodSample, ProcessSample


class Unknown(Enum):
    UNKNOWN = auto()


UNKNOWN = Unknown.UNKNOWN
Answer = Finding | Unknown | None


class PodFrame(NamedTuple):
    uid: str
    history: PodHistory
    samples: Sequence[PodSample]  # of the window
    node: Surroundings
    flagged: bool = False  # by this rule, at present

    def threshold(self, to_raise: float, to_keep: float) -> float:
        return to_keep if self.flagged else to_raise

    def cgroups(self) -> Iterator[tuple[str | None, CgroupSample]]:
        """Each container by its ID, and then the pod."""
        yield from self.samples[-1].containers.items()
        yield None, self.samples[-1].pod

    def rate(self, counter: str, container_id: str | None = None) -> float | None:
        """Per second, over the window."""
        series = ((s.at, s.containers.get(container_id) if container_id else s.pod) for s in self.samples)
        return rates.per_second(rates.last_run((at, getattr(sample, counter, None)) for at, sample in series))

    def share_of_time(self, microseconds: str, container_id: str | None = None) -> float | None:
        rate = self.rate(microseconds, container_id)
        return None if rate is None else min(1, rate / 1e6)

    def processes(self, container_id: str | None = None) -> list[ProcessSample]:
        tables = self.history.tables[-1:]
        return [p for table in tables for p in table.processes.values() if container_id in (None, p.container_id)]


def named(process: ProcessSample) -> str:
    return f"{process.stat.command} (PID {process.stat.pid})"


def rather_a_container(container_id: str | None) -> float:
    """A weight. A pod's limit is the sum of its containers', and theirs is the one that its owner has written."""
    return 1 if container_id else 0.9
