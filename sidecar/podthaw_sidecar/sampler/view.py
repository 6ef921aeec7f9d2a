"""What the sampler hands out. A view belongs to one tick and never changes, so it is read with no lock."""

from collections.abc import Mapping
from types import MappingProxyType

from msgspec import Struct, field

from podthaw.api.config import Intervals
from podthaw.node.discovery import CgroupLayout, CgroupSubtree
from podthaw.usage.frame import CgroupFrame, PodFrame
from podthaw.usage.node import NodeLoad
from podthaw.usage.rates import CounterPoint
from podthaw.usage.recent import HistoryView, PodHistory


class PodView(Struct, frozen=True):
    """It is reused from tick to tick while the pod is idle."""

    roots: tuple[CgroupSubtree, ...]
    history: HistoryView  # without `later_cpu`; the frame's timeline has the readings up to the tick
    cpu_ns: int | None
    revision: int  # counts the changes other than of CPU time and processes
    inherited: bool  # it was there before the sidecar
    rate_changed_at: float = 0  # when its use of the CPU last leapt or fell, or was high
    later_cpu: tuple[CounterPoint, ...] = ()


class NodeView(Struct, frozen=True):
    layout: CgroupLayout
    at: float = 0
    pods: Mapping[str, PodView] = MappingProxyType({})  # by the UID in the cgroup's name
    departed: Mapping[str, PodHistory] = MappingProxyType({})  # pods whose cgroup has just gone
    hung_processes: int = 0
    intervals: Intervals = field(default_factory=Intervals)
    surroundings: NodeLoad = NodeLoad()
    # What the sampler has derived already, for the pods whose conditions it checked in this tick.
    analyzed: Mapping[str, Mapping[str | None, CgroupFrame]] = MappingProxyType({})
    _frames: dict[str, PodFrame] = field(default_factory=dict)

    def frame(self, uid: str) -> PodFrame | None:
        """The pod's figures at this tick. Every reader gets the same frame. A departed pod has one too."""
        if frame := self._frames.get(uid):
            return frame
        window, sustained = self.intervals.window_seconds, self.intervals.sustained_seconds
        if pod := self.pods.get(uid):
            frame = PodFrame(
                pod.history,
                window,
                sustained,
                uid,
                self.surroundings,
                self.at,
                pod.cpu_ns,
                pod.later_cpu,
                self.analyzed.get(uid),
            )
        elif history := self.departed.get(uid):
            frame = PodFrame(history, window, sustained, uid, self.surroundings)
        else:
            return None
        return self._frames.setdefault(uid, frame)

    def history(self, uid: str) -> PodHistory | None:
        """The pod's raw readings up to this tick."""
        frame = self.frame(uid)
        return frame.timeline() if frame else None
