"""Checks podthaw's own health, for the Lease, the condition Degraded and a metric."""

import time
from collections.abc import Callable, Iterable

import msgspec

from podthaw.api.health import HEALTH_ANNOTATION, Health, HealthProblem, OperatorHealth
from podthaw.health import ComponentStatus, describe_component, operator_status, refusal_problems
from podthaw.kube.health import HealthReader
from podthaw.kube.watch import Backoff
from podthaw.program import version
from podthaw.text import clip
from podthaw_operator.context import OperatorContext

# Every node's report is read at most this often, and less often in a large cluster.
_MIN_INTERVAL_SECONDS = 10
_NODES_PER_SECOND = 20
_MAX_NAMED_NODES = 20
_MAX_QUOTED = 3


class OperatorHealthCheck:
    def __init__(
        self, context: OperatorContext, backoffs: Callable[[], Iterable[Backoff]], on_change: Callable[[], None]
    ) -> None:
        self._context = context
        self._backoffs = backoffs
        self._on_change = on_change
        self._version = version()
        self._sidecars: list[ComponentStatus] = []
        self._next_reading = 0.0
        self._check_operator()

    def _check_operator(self) -> OperatorHealth:
        """Check the operator itself, and hand the result to the Lease, whose next renewal publishes it."""
        context = self._context
        refused = context.client.refusals.current()
        problems = refusal_problems(refused) + [backoff.problem for backoff in self._backoffs() if backoff.problem]
        if context.deploy_problem and not any(write.resource in ("daemonsets", "configmaps") for write in refused):
            problems.append(
                HealthProblem("ReconcileFailed", f"It cannot deploy the sidecars: {clip(context.deploy_problem, 400)}")
            )
        without_sidecar = [
            s.node for s in self._sidecars if s.node and any(p.reason == "NoSidecar" for p in s.problems)
        ]
        mode = context.config.remediation.mode if context.synced else None
        health = OperatorHealth(self._version, refused, problems, without_sidecar[:_MAX_NAMED_NODES], mode)
        context.leadership.annotations = {HEALTH_ANNOTATION: msgspec.json.encode(health).decode()}
        return health

    def step(self) -> None:
        context = self._context
        now = time.monotonic()
        try:
            if context.leading and now >= self._next_reading:
                self._sidecars = HealthReader(context.client, context.client.home).sidecars(config=context.config)
                self._next_reading = now + max(_MIN_INTERVAL_SECONDS, len(self._sidecars) / _NODES_PER_SECOND)
        finally:
            self._update_degraded([operator_status(0, self._check_operator(), 0), *self._sidecars])

    def _update_degraded(self, components: list[ComponentStatus]) -> None:
        """Set `context.degraded` only when the problems change, or every check would write the PodthawConfig."""
        degraded = [component for component in components if component.state == Health.DEGRADED]
        problems = {(component.node, problem.reason) for component in degraded for problem in component.problems}
        if problems == self._context.problems:
            return
        more = f" {len(degraded) - _MAX_QUOTED} more sidecars are degraded." if len(degraded) > _MAX_QUOTED else ""
        words = " ".join(clip(describe_component(component), 800) for component in degraded[:_MAX_QUOTED])
        self._context.problems = problems
        self._context.degraded = f"{words}{more} Run: podthaw status" if degraded else None
        self._on_change()
