"""The operator's Prometheus series."""

from collections import Counter as Tally
from collections.abc import Callable, Iterator
from itertools import product

from prometheus_client import CollectorRegistry, Counter, ProcessCollector
from prometheus_client.core import GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from podthaw.api.stuck import Outcome
from podthaw.remedy import catalog

REGISTRY = CollectorRegistry()
ACTIONS_TOTAL = Counter(
    "podthaw_actions", "Actions on stuck pods that have ended.", ["action", "outcome"], registry=REGISTRY
)
for _action, _outcome in product(catalog.ACTIONS, set(Outcome) - {Outcome.STARTED}):
    ACTIONS_TOTAL.labels(_action, _outcome)  # increase() cannot see a series rise from nothing to 1
RELEASES_TOTAL = Counter(
    "podthaw_releases", "PodReleases that have ended.", ["action", "outcome", "requested_by"], registry=REGISTRY
)
ProcessCollector("podthaw", registry=REGISTRY)


class OperatorCollector(Collector):
    def __init__(
        self,
        leading: Callable[[], bool],
        open_cases: Callable[[], list[tuple[str, ...]]],
        degraded: Callable[[], bool] = bool,
    ) -> None:
        self._leading = leading
        self._open_cases = open_cases
        self._degraded = degraded

    def collect(self) -> Iterator[Metric]:
        leading = self._leading()
        yield GaugeMetricFamily("podthaw_operator_leader", "1 if this operator is the one that acts.", leading)
        degraded = GaugeMetricFamily(
            "podthaw_degraded", "1 if podthaw status lists a degraded part. Only the leader knows."
        )
        if leading:
            degraded.add_metric([], self._degraded())
        yield degraded
        stuck = GaugeMetricFamily("podthaw_stuck_pods", "Unresolved StuckPods.", labels=["namespace", "phase", "cause"])
        if leading:
            for labels, pods in Tally(self._open_cases()).items():
                stuck.add_metric(labels, pods)
        yield stuck
