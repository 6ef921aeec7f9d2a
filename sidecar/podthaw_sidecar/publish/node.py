"""Writes the NodeUsage: the node's figures, its findings, its orphans, and how well this sidecar works.

What the operator or the person on call should hear of is written at once. A change in the figures waits for the node's
share of the write budget, and anything else for the heartbeat. Where the NodeUsage cannot be written, `SidecarHealthCheck`
reports the sidecar's problems through an Event.
"""

import logging
import time
from collections import deque
from collections.abc import Callable, Iterable
from typing import NamedTuple

from msgspec.structs import replace

from podthaw.api.config import SETTINGS_NAME
from podthaw.api.health import STARVED, UNREPORTED_REASON, HealthProblem, SidecarHealth
from podthaw.api.kinds import DAEMON_SET, NODE_USAGE
from podthaw.api.record import FROZEN_LABEL, ORPHANS_LABEL, SICK_LABEL, Json, format_time, to_json
from podthaw.api.shutdown import ForceDeleted
from podthaw.api.usage import NodeSpec, NodeStatus, Orphan, Unavailable
from podthaw.health import HEALTH_WINDOW_SECONDS, sidecar_problems
from podthaw.kube.client import ApiError
from podthaw.kube.events import post_event
from podthaw.kube.watch import Backoff, WatchCache
from podthaw.program import version
from podthaw.usage.budget import NODE_SHARE, WriteBackoff
from podthaw.usage.figures import differs
from podthaw.usage.node import consumer_millicores
from podthaw_sidecar.context import SidecarContext
from podthaw_sidecar.history.recorder import Recorder
from podthaw_sidecar.node_health.changes import findings_changed
from podthaw_sidecar.node_health.runner import NodeHealth
from podthaw_sidecar.pods import LocalPods
from podthaw_sidecar.publish.pods import PodPublisher
from podthaw_sidecar.sampler.loop import clock
from podthaw_sidecar.sampler.node import NodeReader

log = logging.getLogger(__name__)

_MAX_LISTED = 50
_SLOW_READ_SECONDS = 30
_NOTABLE_MILLICORES = 200
_DEGRADED_SHARE = 0.1  # of the heartbeat: while something is wrong, its figures are kept fresher

_UNREPORTED_SECONDS = 5  # how long the NodeUsage has to report a problem before an Event does
_MIN_EVENT_GAP_SECONDS = 30
_REPEAT_SECONDS = 1800  # an Event lasts an hour
_STARTUP_GRACE_SECONDS = 60  # for settings and cgroups, which a new node is still getting

_STARVED_MESSAGE = (
    "It gets too little CPU to keep up. It still follows each pod's totals, but its lists of processes can be a minute "
    "or two old, and short peaks, hangs and full disks show late."
)


class _Counts(NamedTuple):
    at: float
    done: int
    missed: int
    failed: int


def _problem_keys(health: SidecarHealth | None) -> set[tuple[str | None, ...]]:
    """What is wrong, without the figures, which change all the time."""
    if health is None:
        return set()
    reasons: set[tuple[str | None, ...]] = {(problem.reason,) for problem in health.problems}
    return reasons | {(write.resource, write.namespace) for write in health.refused_writes}


class SidecarHealthCheck:
    def __init__(
        self,
        context: SidecarContext,
        pods: LocalPods,
        usages: PodPublisher,
        backoffs: Callable[[], Iterable[Backoff]],
        recorder: Recorder | None = None,
    ) -> None:
        self._context = context
        self._pods = pods
        self._usages = usages
        self._backoffs = backoffs
        self._recorder = recorder
        self._history_path: str | None = None  # as it was at the start, since a new path takes a new sidecar
        self._version = version()
        self._counts = deque([_Counts(clock(), 0, 0, 0)])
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
            recorder.writer.had_history = True

    def check(self) -> SidecarHealth:
        context = self._context
        sampler = self._context.sampler
        recorder = self._recorder
        if recorder and context.configured and self._history_path is None:
            self._recall_history(recorder)
        last = _Counts(clock(), sampler.ticks, sampler.missed_ticks, sampler.failed_ticks)
        self._counts.append(last)
        while self._counts[1].at < last.at - HEALTH_WINDOW_SECONDS:
            self._counts.popleft()
        first = self._counts[0]
        unpublished, waited = self._usages.backlog()
        missed = last.missed - first.missed
        failed = last.failed - first.failed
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
            history_bytes=recorder.writer.bytes_on_disk if recorder else None,
            history_path=self._history_path,
        )
        heartbeat = self._usages.heartbeat_seconds if context.budget.per_second else 0
        health.problems = sidecar_problems(health, sampler.intervals.sample_seconds, heartbeat, sampler.last_error)
        health.problems += self._blind_spots(last.at) + [b.problem for b in self._backoffs() if b.problem]
        if sampler.is_starved:
            health.problems.append(HealthProblem(STARVED, _STARVED_MESSAGE))
        if recorder:
            health.problems += recorder.problems
        self.latest = health
        return health

    def _blind_spots(self, now: float) -> list[HealthProblem]:
        context = self._context
        problems = []
        if context.budget.per_second:
            self._configured_at = now
        if (
            context.sampler.view.pods
            or context.sampler.stalled
            or not any(p.running_containers for p in self._pods.cache.values())
        ):
            self._saw_cgroups_at = now
        if now - self._configured_at > _STARTUP_GRACE_SECONDS:
            problems.append(
                HealthProblem("NoSettings", "The operator has given it no settings, so it publishes nothing.")
            )
        if now - self._saw_cgroups_at > _STARTUP_GRACE_SECONDS:
            problems.append(HealthProblem("NoCgroups", "Pods run on the node, but it finds no cgroup of any."))
        return problems

    def post_if_unreported(self, reported: SidecarHealth | None) -> bool:
        """Posts an Event for problems that the last NodeUsage lacks. Returns whether it tried to."""
        context = self._context
        now = time.monotonic()
        keys = _problem_keys(self.latest)
        if self.latest is None or keys <= _problem_keys(reported):
            self._unreported_since = None
            return False
        self._unreported_since = self._unreported_since or now
        gap = _REPEAT_SECONDS if keys == self._posted[1] else _MIN_EVENT_GAP_SECONDS
        too_soon = now - self._unreported_since < _UNREPORTED_SECONDS or now - self._posted[0] < gap
        if too_soon or context.client.pause_seconds(NODE_USAGE.plural):
            return False
        self._posted = now, set()  # so that a failed post also waits before its retry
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
            self._posted = now, keys
        return True


def _has_history(status: NodeStatus) -> bool:
    return status.sidecar is not None and status.sidecar.history_bytes is not None


def _is_urgent(old: NodeStatus, new: NodeStatus) -> bool:
    """Whether the operator or the person on call should hear of it at once."""
    return (
        {orphan.pod_uid for orphan in old.orphans} != {orphan.pod_uid for orphan in new.orphans}
        or {pod.pod_uid for pod in old.force_deleted_pods} != {pod.pod_uid for pod in new.force_deleted_pods}
        or not set(new.frozen_terminating_pods) <= set(old.frozen_terminating_pods)
        or _problem_keys(old.sidecar) != _problem_keys(new.sidecar)
        or _has_history(old) != _has_history(new)
        or (old.sidecar and old.sidecar.behind_since) != (new.sidecar and new.sidecar.behind_since)
    )


def _top_consumers_differ(old: NodeStatus, new: NodeStatus) -> bool:
    """Whether a busy service or pod has changed. One can take another's place while the node's total stays the same."""
    before, after = ({(c.namespace, c.name): c for c in (*s.services, *s.heaviest_pods)} for s in (old, new))

    def has_changed(key: tuple[str | None, str]) -> bool:
        used = [consumer_millicores(listed[key]) if key in listed else 0 for listed in (before, after)]
        first_named = (
            key in after and after[key].busiest_process and not (key in before and before[key].busiest_process)
        )
        return differs(used[0], used[1], 200, 0.3) or bool(first_named and used[1] >= _NOTABLE_MILLICORES)

    return any(map(has_changed, before.keys() | after.keys()))


def _filesystems_differ(old: NodeStatus, new: NodeStatus) -> bool:
    return len(old.filesystems) != len(new.filesystems) or any(
        differs(before.used_bytes, after.used_bytes, (after.size_bytes or 0) // 50, 0)
        or differs(before.used_inodes, after.used_inodes, (after.inodes or 0) // 50, 0)
        for before, after in zip(old.filesystems, new.filesystems, strict=True)
    )


def _is_worth_a_write(old: NodeStatus, new: NodeStatus) -> bool:
    used = [status.cpu.millicores if status.cpu else None for status in (old, new)]
    return (
        _is_urgent(old, new)
        or (old.pods, old.unavailable) != (new.pods, new.unavailable)
        or old.frozen_terminating_pods != new.frozen_terminating_pods
        or [finding.summary for finding in old.findings] != [finding.summary for finding in new.findings]
        or _filesystems_differ(old, new)
        or differs(used[0], used[1], 100, 0.2)
        or _top_consumers_differ(old, new)
        or differs(old.memory_available_bytes, new.memory_available_bytes, 64 << 20, 0.1)
    )


class NodePublisher:
    def __init__(
        self,
        context: SidecarContext,
        pods: LocalPods,
        usages: PodPublisher,
        stuck_uids: Callable[[], set[str]],
        checks: NodeHealth,
    ) -> None:
        self._context = context
        self._pods = pods
        self._usages = usages
        self._stuck_uids = stuck_uids
        self._checks = checks
        self.collector = NodeReader(context.sampler, context.pod_of).collector(lambda: context.boot_time)
        self._written: NodeStatus | None = None
        self._heartbeat_at = self._written_at = float("-inf")
        self._retry = WriteBackoff()
        self.orphans: list[Orphan] | None = None
        self.force_deleted: Callable[[], list[ForceDeleted]] = list
        self.cache: WatchCache[tuple[str, Json]] = WatchCache(
            context.client,
            NODE_USAGE,
            lambda document: (document["metadata"]["uid"], document["metadata"].get("labels", {})),
            metadata_only=True,
            fieldSelector=f"metadata.name={context.node}",
        )

    def write_again(self) -> None:
        self._heartbeat_at = float("-inf")

    @property
    def reported(self) -> SidecarHealth | None:
        return self._written.sidecar if self._written else None

    def _figures(self) -> NodeStatus | None:
        """None until there are rates. Figures that have stopped coming are left out, and not passed off as fresh."""
        context = self._context
        figures = self.collector.latest
        window = context.settings.config.intervals.window_seconds
        if context.sampler.stalled or self.collector.age_seconds > 3 * window + _SLOW_READ_SECONDS:
            return NodeStatus(unavailable=[Unavailable("node", "the node's figures have stopped coming")])
        return figures if figures and figures.window_seconds else None

    def step(self, health: SidecarHealth) -> None:
        context = self._context
        now = time.monotonic()
        written = self._written
        orphans = self._pods.orphans(self._stuck_uids()) if not context.sampler.stalled else None
        if orphans is not None:
            self.orphans = orphans
        if (figures := self._figures()) is None or now < self._retry.at:
            return
        status = replace(
            figures,
            orphaned_pods=None if self.orphans is None else len(self.orphans),
            orphans=(self.orphans or [])[:_MAX_LISTED],
            truncated=len(self.orphans or ()) > _MAX_LISTED,
            frozen_terminating_pods=self._pods.frozen_terminating()[:_MAX_LISTED],
            force_deleted_pods=self.force_deleted()[:_MAX_LISTED],
            sidecar=health,
        )
        status = self._checks.add_to(status)
        if status.findings and status.sampled_at is None:
            status.sampled_at = format_time(context.client.now())  # a finding's time left counts from it
        flags = {
            ORPHANS_LABEL: status.orphans,
            FROZEN_LABEL: status.frozen_terminating_pods,
            SICK_LABEL: status.findings or any(problem.reason == STARVED for problem in health.problems),
        }
        labels = context.labels | {label: "true" for label, listed in flags.items() if listed}
        uid, found = next(iter(self.cache.values()), (None, {}))
        labelled = uid is not None and labels == {key: found[key] for key in (*context.labels, *flags) if key in found}
        old = written or NodeStatus()
        has_news = _is_urgent(old, status) or findings_changed(old, status, now - self._written_at)
        urgent = has_news and not self._retry.refusals
        within_its_share = (now - self._written_at) * context.budget.per_second * NODE_SHARE >= 1
        due = (
            written is None
            or not labelled
            or now >= self._heartbeat_at
            or (within_its_share and _is_worth_a_write(written, status))
        )
        if not ((urgent or due) and context.may_write(urgent)):
            return
        status.valid_until = self._usages.valid_until()
        try:
            self._write(status, uid if labelled else None, labels)
        except ApiError as error:
            if not error.may_be_about_one_object:
                raise
            log.info("Cannot write the NodeUsage now: %s", error)
            self._retry.refused(now)
            return
        self._retry.accepted()
        self._written_at = now
        heartbeat = self._usages.heartbeat_seconds * 0.9
        if health.problems or any(not f.warning and f.ended_at is None for f in status.findings):
            heartbeat *= _DEGRADED_SHARE
        self._written = status
        self._heartbeat_at = now + heartbeat

    def _write(self, status: NodeStatus, uid: str | None, labels: dict[str, str]) -> None:
        """Without a UID, the object or its labels are written first."""
        context = self._context
        if uid is None:
            metadata = {"name": context.node, "labels": labels, "ownerReferences": [context.node_owner()]}
            document = NODE_USAGE.document(metadata, spec=NodeSpec(context.node))
            uid = context.client.apply(NODE_USAGE, document)["metadata"]["uid"]
        context.write_status(NODE_USAGE, {"name": context.node, "uid": uid}, to_json(status))
