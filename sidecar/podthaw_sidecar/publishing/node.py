"""Writes the NodeUsage."""

import logging
import time
from collections.abc import Callable

from msgspec.structs import replace

from podthaw.api.health import SidecarHealth
from podthaw.api.kinds import NODE_USAGE
from podthaw.api.record import FROZEN_LABEL, ORPHANS_LABEL, Json, to_json
from podthaw.api.usage import NodeSpec, NodeStatus, Orphan, Unavailable
from podthaw.kube.client import ApiError
from podthaw.kube.watch_cache import WatchCache
from podthaw.rules.usage.budget import NODE_SHARE, Retry
from podthaw.rules.usage.figure import differs
from podthaw.rules.usage.node import millicores_of
from podthaw_sidecar.context import Context
from podthaw_sidecar.local_pods import LocalPods
from podthaw_sidecar.publishing.health import gist_of
from podthaw_sidecar.publishing.pods import PodPublisher
from podthaw_sidecar.sampling.node import NodeReader

log = logging.getLogger(__name__)

_MOST_LISTED = 50
_SLOW_READ_SECONDS = 30
_WORTH_A_NAME_MILLICORES = 200
_DEGRADED_SHARE = 0.1  # of the heartbeat: while something is wrong, its figures are kept fresher


def _has_history(status: NodeStatus) -> bool:
    return status.sidecar is not None and status.sidecar.history_bytes is not None


def _news(old: NodeStatus, new: NodeStatus) -> bool:
    """Whether the operator or the person on call should hear of it at once."""
    return (
        {orphan.pod_uid for orphan in old.orphans} != {orphan.pod_uid for orphan in new.orphans}
        or not set(new.frozen_terminating_pods) <= set(old.frozen_terminating_pods)
        or gist_of(old.sidecar) != gist_of(new.sidecar)
        or _has_history(old) != _has_history(new)
        or (old.sidecar and old.sidecar.behind_since) != (new.sidecar and new.sidecar.behind_since)
    )


def _busy_ones_differ(old: NodeStatus, new: NodeStatus) -> bool:
    """One user of the CPUs can take another's place while the total stays."""
    before, after = ({(c.namespace, c.name): c for c in (*s.services, *s.heaviest_pods)} for s in (old, new))

    def is_news(key: tuple[str | None, str]) -> bool:
        used = [millicores_of(listed[key]) if key in listed else 0 for listed in (before, after)]
        first_named = (
            key in after and after[key].busiest_process and not (key in before and before[key].busiest_process)
        )
        return differs(used[0], used[1], 200, 0.3) or bool(first_named and used[1] >= _WORTH_A_NAME_MILLICORES)

    return any(map(is_news, before.keys() | after.keys()))


def _material(old: NodeStatus, new: NodeStatus) -> bool:
    used = [status.cpu.millicores if status.cpu else None for status in (old, new)]
    return (
        _news(old, new)
        or (old.pods, old.unavailable) != (new.pods, new.unavailable)
        or old.frozen_terminating_pods != new.frozen_terminating_pods
        or differs(used[0], used[1], 100, 0.2)
        or _busy_ones_differ(old, new)
        or differs(old.memory_available_bytes, new.memory_available_bytes, 64 << 20, 0.1)
    )


class NodePublisher:
    def __init__(
        self, context: Context, pods: LocalPods, usages: PodPublisher, stuck_uids: Callable[[], set[str]]
    ) -> None:
        self._context, self._pods, self._usages, self._stuck_uids = context, pods, usages, stuck_uids
        self.collector = NodeReader(context.sampler, context.pod_of).collector(lambda: context.boot_time)
        self._written: NodeStatus | None = None
        self._heartbeat_at = self._written_at = float("-inf")
        self._retry = Retry()
        self.orphans: list[Orphan] | None = None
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
        context, figures = self._context, self.collector.latest
        window = context.settings.config.intervals.window_seconds
        if context.sampler.stalled or self.collector.age_seconds > 3 * window + _SLOW_READ_SECONDS:
            return NodeStatus(unavailable=[Unavailable("node", "the node's figures have stopped coming")])
        return figures if figures and figures.window_seconds else None

    def step(self, health: SidecarHealth) -> None:
        context, now, written = self._context, time.monotonic(), self._written
        orphans = self._pods.orphans(self._stuck_uids()) if not context.sampler.stalled else None
        self.orphans = self.orphans if orphans is None else orphans
        if (figures := self._figures()) is None or now < self._retry.at:
            return
        status = replace(
            figures,
            orphaned_pods=None if self.orphans is None else len(self.orphans),
            orphans=(self.orphans or [])[:_MOST_LISTED],
            truncated=len(self.orphans or ()) > _MOST_LISTED,
            frozen_terminating_pods=self._pods.frozen_terminating()[:_MOST_LISTED],
            sidecar=health,
        )
        flags = {ORPHANS_LABEL: status.orphans, FROZEN_LABEL: status.frozen_terminating_pods}
        labels = context.labels | {label: "true" for label, listed in flags.items() if listed}
        uid, found = next(iter(self.cache.values()), (None, {}))
        labelled = uid is not None and labels == {key: found[key] for key in (*context.labels, *flags) if key in found}
        urgent = _news(written or NodeStatus(), status) and not self._retry.refusals
        has_its_turn = (now - self._written_at) * context.budget.per_second * NODE_SHARE >= 1
        due = (
            written is None
            or not labelled
            or now >= self._heartbeat_at
            or (has_its_turn and _material(written, status))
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
        self._written, self._heartbeat_at = status, now + heartbeat * (_DEGRADED_SHARE if health.problems else 1)

    def _write(self, status: NodeStatus, uid: str | None, labels: dict[str, str]) -> None:
        """Without a UID, the object or its labels are written first."""
        context = self._context
        if uid is None:
            metadata = {"name": context.node, "labels": labels, "ownerReferences": [context.node_owner()]}
            document = NODE_USAGE.document(metadata, spec=NodeSpec(context.node))
            uid = context.client.apply(NODE_USAGE, document)["metadata"]["uid"]
        context.write_status(NODE_USAGE, {"name": context.node, "uid": uid}, to_json(status))
