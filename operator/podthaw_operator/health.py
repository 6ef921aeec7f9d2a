"""Checks podthaw's own health, for the Lease, the condition Degraded and a metric."""

import time
from collections.abc import Callable, Iterable

import msgspec

from podthaw.api.health import HEALTH_ANNOTATION, Health, HealthProblem, OperatorHealth
from podthaw.health import ComponentStatus, in_words, operator_status, refusal_problems
from podthaw.kube.health import HealthReader
from podthaw.kube.watch import Backoff
from podthaw.program import version
from podthaw.text import clip
from podthaw_operator.context import Context

_FEWEST_SECONDS, _NODES_PER_SECOND = 10, 20  # between two readings of every node's report
_MOST_NAMED = 20
_MOST_QUOTED = 3


class HealthCheck:
    def __init__(
        self, context: Context, backoffs: Callable[[], Iterable[Backoff]], on_change: Callable[[], None]
    ) -> None:
        self._context, self._backoffs, self._on_change = context, backoffs, on_change
        self._version = version()
        self._sidecars: list[ComponentStatus] = []
        self._next_reading = 0.0
        self._gist: set[tuple[str | None, str]] = set()
        self.own()

    def own(self) -> OperatorHealth:
        """Also hands it to the Lease, whose next renewal publishes it."""
        context = self._context
        refused = context.client.refusals.current()
        problems = refusal_problems(refused) + [backoff.problem for backoff in self._backoffs() if backoff.problem]
        if context.deploy_problem and not any(write.resource in ("daemonsets", "configmaps") for write in refused):
            problems.append(
                HealthProblem("ReconcileFailed", f"It cannot deploy the sidecars: {clip(context.deploy_problem, 400)}")
            )
        bare = [s.node for s in self._sidecars if s.node and any(p.reason == "NoSidecar" for p in s.problems)]
        mode = context.config.remediation.mode if context.informed else None
        health = OperatorHealth(self._version, refused, problems, bare[:_MOST_NAMED], mode)
        context.leadership.annotations = {HEALTH_ANNOTATION: msgspec.json.encode(health).decode()}
        return health

    def step(self) -> None:
        context, now = self._context, time.monotonic()
        try:
            if context.leading and now >= self._next_reading:
                self._sidecars = HealthReader(context.client, context.client.home).sidecars(config=context.config)
                self._next_reading = now + max(_FEWEST_SECONDS, len(self._sidecars) / _NODES_PER_SECOND)
        finally:
            self._conclude([operator_status(0, self.own(), 0), *self._sidecars])

    def _conclude(self, components: list[ComponentStatus]) -> None:
        """The words change only when what is wrong does, so that the PodthawConfig is not written at every check."""
        degraded = [component for component in components if component.state == Health.DEGRADED]
        gist = {(component.node, problem.reason) for component in degraded for problem in component.problems}
        if gist == self._gist:
            return
        more = f" {len(degraded) - _MOST_QUOTED} more sidecars are degraded." if len(degraded) > _MOST_QUOTED else ""
        words = " ".join(clip(in_words(component), 800) for component in degraded[:_MOST_QUOTED])
        self._gist, self._context.degraded = gist, f"{words}{more} Run: podthaw status" if degraded else None
        self._on_change()
