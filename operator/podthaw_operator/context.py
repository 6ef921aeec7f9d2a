"""What the operator knows of the cluster."""

import re
from collections.abc import Callable
from typing import Any, NamedTuple

from podthaw.api.config import ConfigSpec
from podthaw.api.health import OPERATOR_LEASE
from podthaw.api.kinds import NODE, NODE_USAGE, POD, RELEASE
from podthaw.api.record import FROZEN_LABEL, ORPHANS_LABEL, Json, from_json, parse_time
from podthaw.api.release import PodRelease, release_of
from podthaw.api.usage import NodeStatus, Orphan
from podthaw.bundle.from_api import ApiReader
from podthaw.bundle.model import NodeState, NodeSummary
from podthaw.kube.client import Client
from podthaw.kube.nodes import Node
from podthaw.kube.watch import WatchCache
from podthaw.remedy.policy import too_many_unhealthy
from podthaw_operator.lease import Leadership


class TerminatingPod(NamedTuple):
    namespace: str
    name: str
    uid: str
    deadline: float
    version: str
    finalizers: tuple[str, ...]
    kubelet_is_done: bool  # it has made its final delete, which sets the grace period to 0


def _terminating(document: Json) -> TerminatingPod | None:
    metadata = document["metadata"]
    if not (stamp := metadata.get("deletionTimestamp")):
        return None
    return TerminatingPod(
        metadata["namespace"],
        metadata["name"],
        metadata["uid"],
        parse_time(stamp),
        metadata["resourceVersion"],
        tuple(metadata.get("finalizers", ())),
        kubelet_is_done=metadata.get("deletionGracePeriodSeconds") == 0,
    )


class _WatchedNode(NamedTuple):
    name: str
    summary: NodeSummary

    @property
    def fingerprint(self) -> object:
        """What is compared to detect a change. Numbers are left out of the messages, which can count the seconds."""
        troubles = [(c.type, c.status, re.sub(r"[\d.]+[hms]?", "", c.message)) for c in self.summary.troubles]
        return self.summary.state, troubles


def _watched_node(document: Json) -> _WatchedNode:
    return _WatchedNode(document["metadata"]["name"], NodeSummary.of(from_json(document, Node)))


def _orphans(document: Json) -> dict[str, tuple[str, Orphan]]:
    node = document["metadata"]["name"]
    return {orphan.pod_uid: (node, orphan) for orphan in from_json(document.get("status", {}), NodeStatus).orphans}


def _frozen_pods(document: Json) -> frozenset[str]:
    return frozenset(from_json(document.get("status", {}), NodeStatus).frozen_terminating_pods)


def _unfinished(document: Json) -> PodRelease | None:
    release = release_of(document)
    return None if release.finished else release


class OperatorContext:
    """The watches, the configuration and the leadership that all of the operator's loops share.

    Pods are watched by metadata alone, and only terminating ones are kept. The `on_` callbacks tell of changes.
    """

    def __init__(self, client: Client, identity: str) -> None:
        self.client = client
        self.leadership = Leadership(client, OPERATOR_LEASE, client.home, identity)
        self.objects = ApiReader(client)
        self.config = ConfigSpec()
        self._configured = False
        self._nodes: dict[str, _WatchedNode] = {}
        self.on_pod: Callable[[str], None] = lambda uid: None
        self.on_pod_deleted: Callable[[str], None] = lambda uid: None
        self.on_node: Callable[[str], None] = lambda name: None
        self.on_release: Callable[[str], None] = lambda stuck_pod: None
        self.on_config: Callable[[], None] = lambda: None
        self.terminating = WatchCache(client, POD, _terminating, self._pod_changed, metadata_only=True)
        self.nodes = WatchCache(client, NODE, _watched_node, self._node_changed)
        self._orphans = WatchCache(client, NODE_USAGE, _orphans, self._orphans_changed, labelSelector=ORPHANS_LABEL)
        self._frozen = WatchCache(client, NODE_USAGE, _frozen_pods, self._frozen_changed, labelSelector=FROZEN_LABEL)
        self.releases = WatchCache(client, RELEASE, _unfinished, self._release_changed)
        self.caches: list[WatchCache[Any]] = [self.terminating, self.nodes, self._orphans, self._frozen, self.releases]
        self.frozen: frozenset[str] = frozenset()  # the UIDs of deleted pods that their nodes report as frozen
        self.sidecars: int | None = None  # how many nodes should run one
        self.deploy_problem: str | None = None
        self.degraded: str | None = None  # what is wrong with podthaw itself
        self.problems: set[tuple[str | None, str]] = set()  # the same as nodes and reasons. The operator has no node

    def start(self, after_list: Callable[[], None]) -> None:
        for cache in self.caches:
            cache.start(after_list)

    @property
    def synced(self) -> bool:
        """True once the configuration is read and the watches have listed.

        PodReleases are not waited for: Helm upgrades no CRD, and if theirs is missing, all else must go on.
        """
        return self._configured and all(cache.listed for cache in self.caches if cache is not self.releases)

    @property
    def leading(self) -> bool:
        return self.leadership.held and self.synced

    @property
    def orphans(self) -> dict[str, tuple[str, Orphan]]:
        """Each orphan's node and entry, by the pod's UID."""
        return {uid: entry for found in self._orphans.values() for uid, entry in found.items()}

    @property
    def nodes_healthy(self) -> bool:
        nodes = [node.summary.state is NodeState.READY for node in list(self._nodes.values())]
        return self.nodes.current and not too_many_unhealthy(len(nodes), nodes.count(False), self.config.remediation)

    def configure(self, config: ConfigSpec) -> None:
        changed = config != self.config
        self.config = config
        self._configured = True
        if changed:
            self.on_config()

    def node_summary(self, name: str | None) -> NodeSummary:
        if name is None:
            return NodeSummary()
        if (node := self._nodes.get(name)) is None:
            return NodeSummary(NodeState.GONE)
        return node.summary

    def releases_of(self, stuck_pod: str) -> list[PodRelease]:
        """The StuckPod's unfinished PodReleases. One that has begun comes first, and then the oldest."""
        found = (release for release in self.releases.values() if release.spec.stuck_pod == stuck_pod)
        return sorted(found, key=lambda r: (r.status.phase != "Running", r.created_at, r.metadata.name))

    def _release_changed(self, old: PodRelease | None, new: PodRelease | None) -> None:
        if release := new or old:
            self.on_release(release.spec.stuck_pod)

    def _pod_changed(self, old: TerminatingPod | None, new: TerminatingPod | None) -> None:
        if pod := new or old:
            self.on_pod(pod.uid)
        if old and new is None:  # even a force deletion sets the deletionTimestamp first
            self.on_pod_deleted(old.uid)

    def _node_changed(self, old: _WatchedNode | None, new: _WatchedNode | None) -> None:
        if new:
            self._nodes[new.name] = new
        elif old and all(node.name != old.name for node in self.nodes.values()):  # a relist adds a successor first
            self._nodes.pop(old.name, None)
        if (node := new or old) and not (old and new and old.fingerprint == new.fingerprint):
            self.on_node(node.name)

    def _orphans_changed(
        self, old: dict[str, tuple[str, Orphan]] | None, new: dict[str, tuple[str, Orphan]] | None
    ) -> None:
        for uid in (old or {}).keys() ^ (new or {}).keys():
            self.on_pod(uid)

    def _frozen_changed(self, old: frozenset[str] | None, new: frozenset[str] | None) -> None:
        self.frozen = frozenset().union(*self._frozen.values())
        for uid in (new or frozenset()) - (old or frozenset()):
            self.on_pod(uid)
