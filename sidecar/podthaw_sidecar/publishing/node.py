"""Writes the NodeUsage."""

import time
from collections.abc import Callable

from msgspec.structs import replace

from podthaw.api.kinds import NODE_USAGE
from podthaw.api.record import ORPHANS_LABEL, Json, to_json
from podthaw.api.usage import NodeSpec, NodeStatus, Orphan
from podthaw.kube.watch_cache import WatchCache
from podthaw.rules.usage.figure import differs
from podthaw_sidecar.context import Context
from podthaw_sidecar.local_pods import LocalPods
from podthaw_sidecar.publishing.pods import PodPublisher
from podthaw_sidecar.sampling.node import NodeReader
from podthaw_sidecar.sampling.slow_collector import SlowCollector

_MOST_ORPHANS = 50


def _material(old: NodeStatus, new: NodeStatus) -> bool:
    used = [status.cpu.millicores if status.cpu else None for status in (old, new)]
    return (
        (old.pods, old.unavailable) != (new.pods, new.unavailable)
        or differs(used[0], used[1], 100, 0.2)
        or differs(old.memory_available_bytes, new.memory_available_bytes, 64 << 20, 0.1)
    )


class NodePublisher:
    def __init__(
        self, context: Context, pods: LocalPods, usages: PodPublisher, stuck_uids: Callable[[], set[str]]
    ) -> None:
        self._context, self._pods, self._usages, self._stuck_uids = context, pods, usages, stuck_uids
        reader = NodeReader(context.sampler)
        self.collector = SlowCollector(
            "the node's figures", lambda: reader.status(context.boot_time), self._seconds_after
        )
        self._written: NodeStatus | None = None
        self._heartbeat_at = float("-inf")
        self.orphans: list[Orphan] | None = None
        self.cache: WatchCache[tuple[str, Json]] = WatchCache(
            context.client,
            NODE_USAGE,
            lambda document: (document["metadata"]["uid"], document["metadata"].get("labels", {})),
            metadata_only=True,
            fieldSelector=f"metadata.name={context.node}",
        )

    def _seconds_after(self, status: NodeStatus | None) -> float:
        """The first reading has no rates, so the second follows at once."""
        return self._context.settings.config.intervals.window_seconds if status and status.window_seconds else 1

    def step(self) -> None:
        context, now, written = self._context, time.monotonic(), self._written
        orphans = self._pods.orphans(self._stuck_uids())
        self.orphans = self.orphans if orphans is None else orphans
        listed = (self.orphans or [])[:_MOST_ORPHANS]
        urgent = {o.pod_uid for o in listed} != {o.pod_uid for o in (written.orphans if written else ())}
        if (status := self.collector.latest) is None:
            return
        labels = context.labels | ({ORPHANS_LABEL: "true"} if listed else {})
        uid, found = next(iter(self.cache.values()), (None, {}))
        labelled = uid is not None and labels == {
            key: found[key] for key in (*context.labels, ORPHANS_LABEL) if key in found
        }
        due = written is None or not labelled or now >= self._heartbeat_at or _material(written, status)
        if not (status.window_seconds and (urgent or due) and context.may_write(urgent)):
            return
        if not labelled:
            metadata = {"name": context.node, "labels": labels, "ownerReferences": [context.node_owner()]}
            document = NODE_USAGE.document(metadata, spec=NodeSpec(context.node))
            uid = context.client.apply(NODE_USAGE, document)["metadata"]["uid"]
        status = replace(
            status,
            valid_until=self._usages.valid_until(),
            orphaned_pods=None if self.orphans is None else len(self.orphans),
            orphans=listed,
            truncated=len(self.orphans or ()) > len(listed),
        )
        context.write_status(NODE_USAGE, {"name": context.node, "uid": uid}, to_json(status))
        self._written, self._heartbeat_at = status, now + self._usages.heartbeat_seconds * 0.9
