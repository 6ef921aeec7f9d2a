"""What the sampler hands out. A view belongs to one tick and never changes, so it is read with no lock."""

from collections.abc import Mapping
from types import MappingProxyType

from msgspec import Struct

from podthaw.node.discovery import Layout, Root
from podthaw.usage.rates import Point
from podthaw.usage.recent import HistoryView


class PodView(Struct, frozen=True):
    roots: tuple[Root, ...]
    history: HistoryView  # without its latest CPU readings; NodeView.history has them up to the tick
    cpu_ns: int | None
    revision: int  # counts the changes other than of CPU time and processes
    inherited: bool  # it was there before the sidecar
    stirred_at: float = 0  # when its use of the CPU last leapt or fell, or was high
    later_cpu: tuple[Point, ...] = ()


class NodeView(Struct, frozen=True):
    layout: Layout
    at: float = 0
    pods: Mapping[str, PodView] = MappingProxyType({})  # by the UID in the cgroup's name
    departed: Mapping[str, HistoryView] = MappingProxyType({})
    hung_processes: int = 0

    def history(self, uid: str) -> HistoryView | None:
        """Also of a pod whose cgroup has just gone."""
        if (pod := self.pods.get(uid)) is None:
            return self.departed.get(uid)
        history = pod.history.with_cpu_readings(pod.later_cpu) if pod.later_cpu else pod.history
        latest = history.cpu.latest
        is_up_to_date = pod.cpu_ns is None or latest is None or latest[0] >= self.at
        return history if is_up_to_date else history.idle_until(self.at)
