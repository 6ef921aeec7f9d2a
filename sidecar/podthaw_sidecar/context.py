"""What the parts of a sidecar in a cluster share."""

import random
import time
from collections.abc import Callable
from dataclasses import dataclass, field

from podthaw.api.config import CONFIG_NAME, ConfigSpec, Settings, config_of
from podthaw.api.kinds import CONFIG, HISTORY_ANSWER, INSPECTION, NODE, RELEASE, STUCK_POD, Kind
from podthaw.api.node_health import NodeFinding
from podthaw.api.record import NODE_LABEL, Json, node_label
from podthaw.api.usage import UsageStatus
from podthaw.kube.client import ApiError, Client, resource_of
from podthaw.kube.pods import Pod
from podthaw.usage.budget import EVIDENCE_SHARE, MAX_URGENT_DEBT, WriteBudget
from podthaw.usage.conditions import MessageContext
from podthaw.usage.frame import PodFrame
from podthaw.usage.node import PodOf
from podthaw.usage.recent import PodHistory
from podthaw.usage.status import status_of_frame
from podthaw_sidecar.sampler.loop import Sampler, clock

_ANSWERS = (STUCK_POD.plural, RELEASE.plural, INSPECTION.plural, HISTORY_ANSWER.plural)


@dataclass
class SidecarContext:
    client: Client
    node: str
    sampler: Sampler
    settings: Settings = field(default_factory=Settings)
    budget: WriteBudget = field(default_factory=lambda: WriteBudget(0, time.monotonic(), random.random()))
    writes: int = 0
    configured: bool = False
    pod_of: PodOf = field(default=lambda uid: None)
    node_findings: Callable[[], list[NodeFinding]] = field(default=list)  # also those that have ended

    @property
    def labels(self) -> dict[str, str]:
        return {NODE_LABEL: node_label(self.node)}

    @property
    def selector(self) -> str:
        return f"{NODE_LABEL}={node_label(self.node)}"

    @property
    def boot_time(self) -> float:
        return self.client.now() - clock()

    @property
    def clock_skew(self) -> int:
        """Added to a time that the kubelet wrote, it gives the API server's."""
        return round(self.client.now() - time.time())

    def read_config(self) -> ConfigSpec:
        """The PodthawConfig as it is now, for a check that must not rest on the operator.

        The settings can be late, and the operator's token can write them. So they give only the installed mode.
        """
        return config_of(self.client.get(CONFIG, CONFIG_NAME), self.settings.config.remediation.mode)

    def configure(self, settings: Settings) -> None:
        self.settings = settings
        self.sampler.intervals = settings.config.intervals
        for_usage = (1 - EVIDENCE_SHARE) * settings.config.publishing.writes_per_second
        self.budget.per_second = for_usage / max(1, settings.sidecars)
        self.sampler.reads_gpus = settings.config.gpus.enabled
        self.configured = True

    def count_write(self, path: str) -> None:
        """Answers to the operator and to users are paced by whoever asks, and must not starve this node's usage."""
        self.writes += 1
        if resource_of(path)[0].partition("/")[0] not in _ANSWERS:
            self.budget.spend(time.monotonic())

    def may_write(self, urgent: bool = False, allowance: int = MAX_URGENT_DEBT) -> bool:
        return self.budget.allows(time.monotonic(), urgent, allowance)

    def in_scope(self, pod: Pod) -> bool:
        namespaces = self.settings.config.publishing.namespaces
        return not namespaces or pod.metadata.namespace in namespaces

    def status(self, frame: PodFrame, pod: Pod | None) -> UsageStatus:
        return status_of_frame(frame, MessageContext(pod, self.boot_time, self.pod_of))

    def usage(self, history: PodHistory, pod: Pod | None) -> UsageStatus:
        """As `status`, for a history that is not that of the latest tick, such as a snapshot's."""
        intervals = self.settings.config.intervals
        return self.status(PodFrame(history, intervals.window_seconds, intervals.sustained_seconds), pod)

    def node_owner(self) -> Json:
        node = self.client.get(NODE, self.node)
        if node is None:
            raise ApiError(404, f"the node {self.node} does not exist")
        return NODE.reference(self.node, node["metadata"]["uid"])

    def write_status(self, kind: Kind, metadata: Json, status: Json) -> Json:
        """The UID makes sure that a successor of the same name is not written to."""
        identity = {key: metadata[key] for key in ("name", "namespace", "uid") if metadata.get(key)}
        return self.client.apply(kind, kind.document(identity, status=status), "status")
