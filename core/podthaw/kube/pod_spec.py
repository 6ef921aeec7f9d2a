"""A pod's spec, with the fields that explain it.

The records follow the API's shape, so decoding a spec and encoding it again strips everything else: commands,
environment values, HTTP headers and the contents of volumes. A field that is mostly absent defaults to None or (), which
cost the sidecar no memory.
"""

import re

from msgspec import field

from podthaw.api.record import Record
from podthaw.kube.selectors import LabelSelector, NodeSelector
from podthaw.masking import mask, mask_query

MAX_VALUE_LENGTH = 253
_SUFFIXES = {"": 1, "n": 1e-9, "u": 1e-6, "m": 1e-3} | {
    suffix: base**power
    for base, suffixes in ((1000, "k M G T P E"), (1024, "Ki Mi Gi Ti Pi Ei"))
    for power, suffix in enumerate(suffixes.split(), 1)
}


def parse_quantity(text: str | float) -> float | None:
    match = re.fullmatch(r"(\d+\.?\d*(?:[eE][-+]?\d{1,2})?|\.\d+)([A-Za-z]*)", str(text)[:40])
    return float(match[1]) * _SUFFIXES[match[2]] if match and match[2] in _SUFFIXES else None


Quantities = dict[str, str | float]  # by resource, such as {"cpu": "100m"}


def is_in_bytes(resource: str) -> bool:
    return resource in ("memory", "ephemeral-storage") or resource.startswith("hugepages-")


def port_of(port: int | str | None) -> int | str | None:
    """A number, or a name. From YAML a number arrives as text."""
    return int(port) if isinstance(port, str) and port.isdecimal() and len(port) <= 5 else port


class Present(Record):
    """Only the presence of the field matters."""


class Reference(Record):
    """To a Secret or a ConfigMap, or to one key of it."""

    name: str = ""
    key: str | None = None
    optional: bool = False


class Hook(Record):
    exec: Present | None = None


class Lifecycle(Record):
    pre_stop: Hook | None = None
    post_start: Hook | None = None
    stop_signal: str | None = None


class PortCheck(Record):
    """What an httpGet, tcpSocket or grpc probe connects to."""

    port: int | str | None = None
    path: str | None = None
    scheme: str | None = None
    host: str | None = None

    def __post_init__(self) -> None:
        self.port = port_of(self.port)
        self.path = self.path and mask(mask_query(self.path), MAX_VALUE_LENGTH)


class Probe(Record):
    """The defaults are those of Kubernetes."""

    exec: Present | None = None
    http_get: PortCheck | None = None
    tcp_socket: PortCheck | None = None
    grpc: PortCheck | None = None
    initial_delay_seconds: int = 0
    period_seconds: int = 10
    timeout_seconds: int = 1
    failure_threshold: int = 3
    termination_grace_period_seconds: int | None = None


class ContainerPort(Record):
    container_port: int | None = None
    name: str | None = None
    protocol: str = "TCP"
    host_port: int | None = None


class Requests(Record):
    requests: Quantities = {}
    limits: Quantities | None = None

    def of(self, resource: str) -> float | None:
        return parse_quantity(self.requests.get(resource, ""))


class EnvSource(Record):
    secret_key_ref: Reference | None = None
    config_map_key_ref: Reference | None = None


class EnvVar(Record):
    name: str = ""
    value_from: EnvSource | None = None


class EnvFrom(Record):
    secret_ref: Reference | None = None


class VolumeMount(Record):
    name: str = ""
    mount_path: str = ""
    sub_path: str | None = None
    read_only: bool = False


class SecurityContext(Record):
    """Of a pod or of a container."""

    run_as_user: int | None = None
    fs_group: int | None = None
    read_only_root_filesystem: bool | None = None


class ContainerSpec(Record):
    name: str
    lifecycle: Lifecycle | None = None
    resources: Requests | None = None
    restart_policy: str | None = None
    image: str | None = None
    ports: list[ContainerPort] | None = None
    startup_probe: Probe | None = None
    liveness_probe: Probe | None = None
    readiness_probe: Probe | None = None
    env: tuple[EnvVar, ...] = ()
    env_from: tuple[EnvFrom, ...] = ()
    volume_mounts: tuple[VolumeMount, ...] = ()
    security_context: SecurityContext | None = None

    def request(self, resource: str) -> float | None:
        return self.resources.of(resource) if self.resources else None

    @property
    def probe_grace_seconds(self) -> int | None:
        """The longest grace period that one of its probes sets for its own kills."""
        probes = filter(None, (self.startup_probe, self.liveness_probe))
        return max(filter(None, (probe.termination_grace_period_seconds for probe in probes)), default=None)

    def limit(self, resource: str) -> float | None:
        limits = self.resources.limits if self.resources else None
        return parse_quantity(limits.get(resource, "")) if limits else None


class ClaimSource(Record):
    claim_name: str = ""


class CsiSource(Record):
    driver: str = ""


class NfsSource(Record):
    server: str = ""


class HostPathSource(Record):
    path: str = ""


class SecretSource(Record):
    secret_name: str = ""
    optional: bool = False


class EmptyDirSource(Record):
    medium: str | None = None
    size_limit: str | float | None = None

    @property
    def limit_bytes(self) -> int:
        """0 if there is none."""
        return int(parse_quantity(self.size_limit or "") or 0)


class Volume(Record):
    name: str = ""
    persistent_volume_claim: ClaimSource | None = None
    ephemeral: Present | None = None
    csi: CsiSource | None = None
    host_path: HostPathSource | None = None
    nfs: NfsSource | None = None
    secret: SecretSource | None = None
    config_map: Reference | None = None
    empty_dir: EmptyDirSource | None = None

    @property
    def is_in_memory(self) -> bool:
        return self.empty_dir is not None and self.empty_dir.medium == "Memory"

    @property
    def telling(self) -> bool:
        """Storage that can hold a pod up, or a folder by which a CSI or network plugin is known."""
        if self.host_path:
            return "/plugins/" in self.host_path.path or "/cni/net.d" in self.host_path.path
        return (self.persistent_volume_claim, self.ephemeral, self.csi, self.nfs) != (None,) * 4


class ResourceClaim(Record):
    """A device that the pod gets through dynamic resource allocation (DRA)."""

    name: str = ""
    resource_claim_name: str | None = None


class Toleration(Record):
    key: str = ""
    operator: str = "Equal"
    value: str = ""
    effect: str = ""


_REQUIRED = "requiredDuringSchedulingIgnoredDuringExecution"


class NodeAffinity(Record):
    required: NodeSelector | None = field(default=None, name=_REQUIRED)


class PodAffinityTerm(Record):
    label_selector: LabelSelector | None = None
    topology_key: str = ""
    namespaces: tuple[str, ...] = ()
    namespace_selector: LabelSelector | None = None


class PodAffinity(Record):
    required: tuple[PodAffinityTerm, ...] = field(default=(), name=_REQUIRED)


class Affinity(Record):
    """Only the rules that can keep a pod off a node."""

    node_affinity: NodeAffinity | None = None
    pod_affinity: PodAffinity | None = None
    pod_anti_affinity: PodAffinity | None = None


class SpreadConstraint(Record):
    max_skew: int = 1
    topology_key: str = ""
    when_unsatisfiable: str = ""
    min_domains: int | None = None
    label_selector: LabelSelector | None = None
    match_label_keys: tuple[str, ...] = ()
    node_affinity_policy: str = "Honor"
    node_taints_policy: str = "Ignore"


class ReadinessGate(Record):
    condition_type: str = ""


class PodSpec(Record):
    node_name: str | None = None
    termination_grace_period_seconds: int = 30
    containers: list[ContainerSpec] = []
    init_containers: list[ContainerSpec] = []
    resources: Requests | None = None
    volumes: list[Volume] = []
    resource_claims: list[ResourceClaim] = []
    overhead: Quantities | None = None  # of its RuntimeClass
    restart_policy: str = "Always"
    active_deadline_seconds: int | None = None
    service_account_name: str | None = None
    image_pull_secrets: tuple[Reference, ...] = ()
    security_context: SecurityContext | None = None
    host_network: bool = False
    dns_policy: str | None = None
    enable_service_links: bool | None = None
    readiness_gates: tuple[ReadinessGate, ...] = ()
    scheduler_name: str = "default-scheduler"
    scheduling_gates: tuple[Reference, ...] = ()
    priority: int | None = None
    priority_class_name: str | None = None
    node_selector: dict[str, str] | None = None
    affinity: Affinity | None = None
    tolerations: tuple[Toleration, ...] = ()
    topology_spread_constraints: tuple[SpreadConstraint, ...] = ()

    @property
    def all_containers(self) -> list[ContainerSpec]:
        return self.init_containers + self.containers

    @property
    def telling_volumes(self) -> list[Volume]:
        return [volume for volume in self.volumes if volume.telling]

    def memory_volumes(self, container: str | None = None) -> list[str]:
        """The names of the memory emptyDirs: those that the container mounts, or all of them."""
        names = [volume.name for volume in self.volumes if volume.is_in_memory]
        if spec := self.container(container or ""):
            return [name for name in names if any(mount.name == name for mount in spec.volume_mounts)]
        return names

    def container(self, name: str) -> ContainerSpec | None:
        return next((container for container in self.all_containers if container.name == name), None)
