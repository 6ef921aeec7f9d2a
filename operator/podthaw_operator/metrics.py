"""The operator's Prometheus series."""

from collections import Counter as Tally
from collections.abc import Callable, Iterator

from prometheus_client import CollectorRegistry, Counter, ProcessCollector
from prometheus_client.core import GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

REGISTRY = CollectorRegistry()
ACTIONS = Counter("podthaw_actions", "Actions on stuck pods that have ended.", ["action", "outcome"], registry=REGISTRY)
ProcessCollector("podthaw", registry=REGISTRY)


class OperatorCollector(Collector):
    def __init__(self, leading: Callable[[], bool], open_cases: Callable[[], list[tuple[str, ...]]]) -> None:
        self._leading, self._open_cases = leading, open_cases

    def collect(self) -> Iterator[Metric]:
        leading = self._leading()
        yield GaugeMetricFamily("podthaw_operator_leader", "1 if this operator is the one that acts.", leading)
        stuck = GaugeMetricFamily("podthaw_stuck_pods", "Unresolved StuckPods.", labels=["namespace", "phase", "cause"])
        for labels, pods in Tally(self._open_cases() if leading else ()).items():
            stuck.add_metric(labels, pods)
        yield stuck
