"""Reads what the cluster holds about podthaw's own health, as far as the reader's rights go."""

from collections.abc import Iterator

import msgspec

from podthaw.api.config import CONFIG_NAME, ConfigSpec, config_of
from podthaw.api.health import (
    HEALTH_ANNOTATION,
    OPERATOR_LEASE,
    UNREPORTED_REASON,
    Health,
    HealthProblem,
    OperatorHealth,
)
from podthaw.api.kinds import CONFIG, EVENT, LEASE, NODE, NODE_USAGE, POD, Kind, can_run_a_sidecar
from podthaw.api.record import SIDECAR_SELECTOR, Json, from_json, parse_time
from podthaw.api.usage import NodeStatus
from podthaw.health import ComponentStatus, NodeFacts, SidecarPod, operator_status, sidecar_status
from podthaw.kube.client import ApiError, Client, if_allowed


def _sidecar_pod(pod: Json) -> SidecarPod:
    status = pod.get("status", {})
    ready: Json = next((c for c in status.get("conditions", ()) if c["type"] == "Ready"), {})
    waiting = [c.get("state", {}).get("waiting", {}).get("reason") for c in status.get("containerStatuses", ())]
    why = next(filter(None, (*waiting, ready.get("reason"))), None) or status.get("phase", "Pending")
    is_ready = ready.get("status", str(status.get("phase") == "Running")) == "True"
    return SidecarPod(parse_time(pod["metadata"]["creationTimestamp"]), None if is_ready else why)


def node_of_pod(pod: Json) -> str | None:
    """The pod's node. A DaemonSet names it in the affinity, so it is known even before the pod is scheduled."""
    required = (
        pod["spec"]
        .get("affinity", {})
        .get("nodeAffinity", {})
        .get("requiredDuringSchedulingIgnoredDuringExecution", {})
    )
    named = (
        name
        for term in required.get("nodeSelectorTerms", ())
        for f in term.get("matchFields", ())
        for name in f["values"]
    )
    return pod["spec"].get("nodeName") or next(named, None)


def _should_have_a_sidecar(labels: dict[str, str], config: ConfigSpec) -> bool:
    """False for every node if the user set tolerations: a node without a sidecar may then be left out on purpose."""
    selected = (config.node_selector or {}).items() <= labels.items()
    return selected and can_run_a_sidecar(labels) and config.tolerations is None


def _is_valid(usage: NodeStatus | None, now: float) -> bool:
    """True if the report is current. A NodeUsage outlives the sidecar of a node that the configuration has left out."""
    return usage is not None and usage.valid_until is not None and parse_time(usage.valid_until) >= now


class HealthReader:
    def __init__(self, client: Client, home: str) -> None:
        self._client = client
        self._home = home
        self.forbidden: list[str] = []  # the resources that could not be looked at
        self._nodes_without_sidecar: list[str] = []

    def _if_allowed(
        self, kind: Kind, namespace: str | None, metadata_only: bool = False, **selectors: object
    ) -> Iterator[Json]:
        try:
            yield from self._client.items(kind, namespace, metadata_only, **selectors)
        except ApiError as error:
            if error.status != 403:
                raise
            self.forbidden.append(kind.plural)

    def operator(self) -> ComponentStatus:
        lease = if_allowed(lambda: self._client.get(LEASE, OPERATOR_LEASE, self._home) or {"metadata": {}})
        if lease is None:
            problem = HealthProblem("NotChecked", "You may not read its Lease: ask for the role podthaw-view.")
            return ComponentStatus("operator", Health.UNKNOWN, problems=[problem])
        try:
            health = msgspec.json.decode(
                lease["metadata"].get("annotations", {}).get(HEALTH_ANNOTATION, ""), type=OperatorHealth
            )
            self._nodes_without_sidecar = health.nodes_without_sidecar
        except msgspec.DecodeError:
            health = None
        renewed = lease.get("spec", {}).get("renewTime")
        return operator_status(parse_time(renewed) if renewed else None, health, self._client.now())

    def sidecars(self, node: str | None = None, config: ConfigSpec | None = None) -> list[ComponentStatus]:
        """The status of `node`, or of every node that has a sidecar or should. Needs the right to list NodeUsages."""
        client = self._client
        by_name = node and f"metadata.name={node}"
        usages = {
            document["metadata"]["name"]: from_json(document.get("status", {}), NodeStatus)
            for document in client.items(NODE_USAGE, fieldSelector=by_name)
        }
        config = config or config_of(client.get(CONFIG, CONFIG_NAME))
        created_at: dict[str, float] = {}
        expected: set[str] = set()
        for document in self._if_allowed(NODE, None, True, fieldSelector=by_name):
            metadata = document["metadata"]
            created_at[metadata["name"]] = parse_time(metadata["creationTimestamp"])
            if _should_have_a_sidecar(metadata.get("labels", {}), config):
                expected.add(metadata["name"])
        pods = {
            node_of_pod(pod): _sidecar_pod(pod)
            for pod in self._if_allowed(POD, self._home, labelSelector=SIDECAR_SELECTOR)
        }
        events: dict[str | None, tuple[float, str]] = {}
        for event in self._if_allowed(EVENT, self._home, fieldSelector=f"reason={UNREPORTED_REASON}"):
            host = event.get("source", {}).get("host")
            at = event.get("lastTimestamp") or event["metadata"]["creationTimestamp"]
            events[host] = max(events.get(host, (0, "")), (parse_time(at), event.get("message", "")))
        if NODE.plural in self.forbidden:
            names = {name for name in (*usages, *pods, *events, *self._nodes_without_sidecar) if name}
        else:
            names = {
                name
                for name in created_at
                if name in expected or name in pods or _is_valid(usages.get(name), client.now())
            }
        return [
            sidecar_status(
                name,
                NodeFacts(created_at.get(name), usages.get(name), pods.get(name), events.get(name)),
                client.now(),
            )
            for name in sorted(names)
            if node in (None, name)
        ]
