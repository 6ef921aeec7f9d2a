"""Finds out how well this sidecar works, and says so through an Event where it cannot through its NodeUsage."""

import time
from collections import deque
from collections.abc import Callable, Iterable
from typing import NamedTuple

from podthaw.api.config import SETTINGS_NAME
from podthaw.api.health import UNREPORTED_REASON, HealthProblem, SidecarHealth
from podthaw.api.kinds import DAEMON_SET, NODE_USAGE
from podthaw.api.record import format_time
from podthaw.kube.client import ApiError
from podthaw.kube.events import post_event
from podthaw.kube.loops import Backoff
from podthaw.program import version
from podthaw.rules.health import RECENT_SECONDS, sidecar_problems
from podthaw_sidecar.context import Context
from podthaw_sidecar.history.recorder import Recorder
from podthaw_sidecar.local_pods import LocalPods
from podthaw_sidecar.publishing.pods import PodPublisher
from podthaw_sidecar.sampling.sampler import clock

_UNREPORTED_SECONDS = 5  # the NodeUsage has its chance first
_FEWEST_EVENT_SECONDS, _REPEAT_SECONDS = 30, 1800  # an Event lasts an hour
_PATIENCE_SECONDS = 60  # for settings and cgroups, which a new node is still getting


class _Counts(NamedTuple):
    at: float
    done: int
    missed: int
    failed: int


def gist_of(health: SidecarHealth | None) -> set[tuple[str | None, ...]]:
    """What is wrong, without the figures, which change all the time."""
    if health is None:
        return set()
    return {(problem.reason,) for problem in health.problems} | {
        (w.resource, w.namespace) for w in health.refused_writes
    }


class HealthCheck:
    def __init__(
        self,
        context: Context,
        pods: LocalPods,
        usages: PodPublisher,
        backoffs: Callable[[], Iterable[Backoff]],
        recorder: Recorder | None = None,
    ) -> None:
        self._context, self._pods, self._usages, self._backoffs = context, pods, usages, backoffs
        self._recorder = recorder
        self._history_path: str | None = None  # as it was at the start, since a new path takes a new sidecar
        self._version, self._counts = version(), deque([_Counts(clock(), 0, 0, 0)])
        self._configured_at = self._saw_cgroups_at = clock()
        self._unreported_since: float | None = None
        self._posted: tuple[float, set[tuple[str | None, ...]]] = (float("-inf"), set())
        self.latest: SidecarHealth | None = None

    def _recall_history(self, recorder: Recorder) -> None:
        """Reads the previous sidecar's report before it is overwritten: an emptied folder shows no trace of a history."""
        context = self._context
        try:
            own = f"metadata.name={context.node}"  # a sidecar may list, but not get
            usages = list(context.client.items(NODE_USAGE, fieldSelector=own, resourceVersion="0", limit=None))
        except ApiError:
            return  # the next check tries again
        previous = usages[0].get("status", {}).get("sidecar", {}) if usages else {}
        self._history_path = path = context.settings.config.history.path
        if previous.get("historyBytes") and previous.get("historyPath", path) == path:
            recorder.keeper.had_history = True

    def check(self) -> SidecarHealth:
        context, sampler, recorder = self._context, self._context.sampler, self._recorder
        if recorder and context.configured and self._history_path is None:
            self._recall_history(recorder)
        last = _Counts(clock(), sampler.ticks, sampler.missed_ticks, sampler.failed_ticks)
        self._counts.append(last)
        while self._counts[1].at < last.at - RECENT_SECONDS:
            self._counts.popleft()
        first, (unpublished, waited) = self._counts[0], self._usages.backlog()
        missed, failed = last.missed - first.missed, last.failed - first.failed
        health = SidecarHealth(
            version=self._version,
            reported_at=format_time(context.client.now()),
            samples=last.done - first.done + missed + failed,
            missed_samples=missed,
            failed_samples=failed,
            sample_age_seconds=int(last.at - sampler.last_tick) if sampler.ticks else None,
            unpublished_pods=None if sampler.stalled else unpublished,
            oldest_unpublished_seconds=int(waited) if unpublished and not sampler.stalled else None,
            refused_writes=context.client.refusals.current(),
            behind_since=self._usages.behind_since,
            history_bytes=recorder.keeper.bytes_on_disk if recorder else None,
            history_path=self._history_path,
        )
        heartbeat = self._usages.heartbeat_seconds if context.budget.per_second else 0
        health.problems = sidecar_problems(health, sampler.intervals.sample_seconds, heartbeat, sampler.last_error)
        health.problems += self._blind_spots(last.at) + [b.problem for b in self._backoffs() if b.problem]
        health.problems += recorder.problems if recorder else []
        self.latest = health
        return health

    def _blind_spots(self, now: float) -> list[HealthProblem]:
        context, problems = self._context, []
        if context.budget.per_second:
            self._configured_at = now
        if (
            context.sampler.view.pods
            or context.sampler.stalled
            or not any(p.running_containers for p in self._pods.cache.values())
        ):
            self._saw_cgroups_at = now
        if now - self._configured_at > _PATIENCE_SECONDS:
            problems.append(
                HealthProblem("NoSettings", "The operator has given it no settings, so it publishes nothing.")
            )
        if now - self._saw_cgroups_at > _PATIENCE_SECONDS:
            problems.append(HealthProblem("NoCgroups", "Pods run on the node, but it finds no cgroup of any."))
        return problems

    def post_if_unreported(self, reported: SidecarHealth | None) -> bool:
        """Tells whether it posted."""
        context, now, gist = self._context, time.monotonic(), gist_of(self.latest)
        if self.latest is None or gist <= gist_of(reported):
            self._unreported_since = None
            return False
        self._unreported_since = self._unreported_since or now
        gap = _REPEAT_SECONDS if gist == self._posted[1] else _FEWEST_EVENT_SECONDS
        too_soon = now - self._unreported_since < _UNREPORTED_SECONDS or now - self._posted[0] < gap
        if too_soon or context.client.pause_seconds(NODE_USAGE.plural):
            return False
        self._posted = now, set()  # so that a failure too is tried again no sooner
        subject = DAEMON_SET.reference(SETTINGS_NAME, "") | {"namespace": context.client.home}
        message = " ".join(problem.message for problem in self.latest.problems)
        if post_event(
            context.client,
            subject,
            f"{context.node}/{self.latest.reported_at}",
            UNREPORTED_REASON,
            message,
            host=context.node,
        ):
            self._posted = now, gist
        return True
