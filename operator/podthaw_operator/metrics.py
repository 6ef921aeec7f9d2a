"""The operator's Prometheus series."""

from collections import Counter as Tally
from collections.abc import Callable, Iterator
from itertools import product
from typing import NamedTuple

from prometheus_client import CollectorRegistry, Counter, ProcessCollector
from prometheus_client.core import GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from podthaw.api.stuck import Cause, Outcome, Phase, StuckSpec
from podthaw.explain.alert_text import STUCK_CAUSES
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


_MAX_NAMED = 3  # in the text of one alert


class OpenCase(NamedTuple):
    """An unresolved StuckPod."""

    spec: StuckSpec
    phase: str
    cause: str


def _stuck_pod_info(cases: list[OpenCase]) -> Metric:
    """Its node is `pod_node`, since a scrape gives the operator's own to a series that has no `node`."""
    info = GaugeMetricFamily(
        "podthaw_stuck_pod_info",
        "The first few unresolved StuckPods of each alert.",
        labels=["namespace", "pod", "pod_node", "phase", "cause", "detail"],
    )
    named: Tally[object] = Tally()
    series = set()  # two StuckPods can be about pods of one name
    for spec, phase, cause in sorted(cases, key=lambda case: case.spec.pod_name):
        alert = spec.node_name if phase == Phase.ORPHANED else (spec.namespace, cause)
        named[alert] += 1
        if named[alert] <= _MAX_NAMED:
            only_runs_on = phase == Phase.ORPHANED and cause == Cause.UNKNOWN
            detail = "it was removed while they ran" if only_runs_on else STUCK_CAUSES.get(cause, "")
            series.add((spec.namespace or "", spec.pod_name, spec.node_name or "", phase, cause, detail))
    for labels in series:
        info.add_metric(labels, 1)
    return info


class OperatorCollector(Collector):
    def __init__(
        self,
        leading: Callable[[], bool],
        open_cases: Callable[[], list[OpenCase]],
        problems: Callable[[], set[tuple[str | None, str]]] = set,
    ) -> None:
        self._leading = leading
        self._open_cases = open_cases
        self._problems = problems

    def collect(self) -> Iterator[Metric]:
        leading = self._leading()
        yield GaugeMetricFamily("podthaw_operator_leader", "1 if this operator is the one that acts.", leading)
        degraded = GaugeMetricFamily(
            "podthaw_degraded", "1 if podthaw status lists a degraded part. Only the leader knows."
        )
        parts = GaugeMetricFamily("podthaw_degraded_info", "The first few problems of it.", labels=["part", "reason"])
        if leading:
            problems = self._problems()
            degraded.add_metric([], bool(problems))
            named = [(f"the sidecar on {node}" if node else "the operator", reason) for node, reason in problems]
            for labels in sorted(named)[:_MAX_NAMED]:
                parts.add_metric(labels, 1)
        yield degraded
        yield parts
        cases = self._open_cases() if leading else []
        stuck = GaugeMetricFamily("podthaw_stuck_pods", "Unresolved StuckPods.", labels=["namespace", "phase", "cause"])
        for group, pods in Tally((case.spec.namespace or "", case.phase, case.cause) for case in cases).items():
            stuck.add_metric(group, pods)
        yield stuck
        yield _stuck_pod_info(cases)
