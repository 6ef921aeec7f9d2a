"""Remembers the last minutes' crashes and evictions by workload, for the series that their alerts read.

The series are gauges, which exist only for a few minutes after an ending. A counter would be born at 1, where
`increase` sees no rise, and would stay for as long as the sidecar.
"""

import threading
from collections import Counter, OrderedDict
from collections.abc import Iterable
from typing import NamedTuple

from podthaw.api.ending import EndedBy, Ending, EndingReason
from podthaw.api.node_health import NodeFinding
from podthaw.api.usage import UsageStatus
from podthaw.explain.alert_text import crash_detail, eviction_detail, workload_name
from podthaw.kube.pods import Pod

SHOWN_SECONDS = 300  # the alerts look back 10 minutes more
_IN_A_ROW_SECONDS = 900  # the kubelet's longest back-off, and the longest run after which it still backs off
_MAX_SERIES_IN_NAMESPACE = 20
_MAX_SERIES = 100

# The others are what a rollout, a drain, the scheduler or a reboot does to a container that was well.
_CRASHES = (
    EndedBy.ITSELF,
    EndedBy.FAULT,
    EndedBy.OOM_KILLER,
    EndedBy.LIVENESS_PROBE,
    EndedBy.STARTUP_PROBE,
    EndedBy.PROCESS,
    EndedBy.UNKNOWN,
)
_BY_THE_KUBELET = (EndingReason.NODE_PRESSURE, EndingReason.STORAGE_LIMIT, None)


class Trouble(NamedTuple):
    """The labels of a series."""

    namespace: str
    workload: str
    detail: str


class _Latest(NamedTuple):
    trouble: Trouble
    times: int
    at: float


def _bounded(counts: Counter[Trouble]) -> dict[Trouble, int]:
    """The highest counts. Namespaces take turns, so that one cannot crowd out the others."""
    taken: Counter[str] = Counter()
    ranked = []
    for trouble, number in counts.most_common():
        taken[trouble.namespace] += 1
        if taken[trouble.namespace] <= _MAX_SERIES_IN_NAMESPACE:
            ranked.append((taken[trouble.namespace], -number, trouble))
    return {trouble: counts[trouble] for _, _, trouble in sorted(ranked)[:_MAX_SERIES]}


def _forget_old(entries: OrderedDict[object, _Latest], now: float) -> None:
    while entries and now - next(iter(entries.values())).at > _IN_A_ROW_SECONDS:
        entries.popitem(last=False)


class WorkloadTroubles:
    def __init__(self) -> None:
        self._lock = threading.Lock()  # a scrape reads from another thread
        self._crashes: OrderedDict[object, _Latest] = OrderedDict()  # the oldest first
        self._evictions: OrderedDict[object, _Latest] = OrderedDict()

    def add(self, pod: Pod, ending: Ending, status: UsageStatus, findings: Iterable[NodeFinding], now: float) -> None:
        if ending.by in _CRASHES:
            self._add_crash(pod, ending.container, crash_detail(ending, status), now)
        elif ending.by == EndedBy.EVICTION and ending.reason in _BY_THE_KUBELET:
            trouble = Trouble(pod.metadata.namespace or "", workload_name(pod), eviction_detail(ending, pod, findings))
            with self._lock:
                _forget_old(self._evictions, now)
                self._evictions.setdefault(pod.metadata.uid, _Latest(trouble, 1, now))  # once for all its containers

    def add_failed_start(self, pod: Pod, container: str, now: float) -> None:
        """A container that never ran has no ending, and the kubelet retries it as it does one that crashed."""
        self._add_crash(pod, container, f"the runtime could not start container {container}", now)

    def _add_crash(self, pod: Pod, container: str, detail: str, now: float) -> None:
        trouble = Trouble(pod.metadata.namespace or "", workload_name(pod), detail)
        # Many replicas that each restart once are no loop. But a pod that never restarts is retried as a new pod.
        is_replaced = pod.spec.restart_policy == "Never"
        key = trouble.namespace, trouble.workload, None if is_replaced else pod.metadata.name, container
        with self._lock:
            _forget_old(self._crashes, now)
            before = self._crashes.pop(key, None)
            self._crashes[key] = _Latest(trouble, before.times + 1 if before else 1, now)

    def _shown(self, entries: OrderedDict[object, _Latest], now: float) -> list[_Latest]:
        with self._lock:
            _forget_old(entries, now)
            return [latest for latest in entries.values() if now - latest.at < SHOWN_SECONDS]

    def crashes(self, now: float) -> dict[Trouble, int]:
        """The longest row of crashes of one container, by how the last of them came about."""
        longest: Counter[Trouble] = Counter()
        for latest in self._shown(self._crashes, now):
            longest[latest.trouble] = max(longest[latest.trouble], latest.times)
        return _bounded(longest)

    def evictions(self, now: float) -> dict[Trouble, int]:
        return _bounded(Counter(latest.trouble for latest in self._shown(self._evictions, now)))
