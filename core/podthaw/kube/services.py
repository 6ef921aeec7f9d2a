"""Services, their endpoints, and the APIs that they serve."""

from typing import ClassVar

from msgspec import field

from podthaw.api.kinds import API_SERVICE, ENDPOINT_SLICE, SERVICE, Kind
from podthaw.api.record import Record
from podthaw.kube.objects import ApiObject, ObjectReference, ObjectStatus
from podthaw.kube.pod_spec import Present, port_of
from podthaw.kube.selectors import Selector


class ServicePort(Record):
    port: int | None = None
    name: str | None = None
    protocol: str = "TCP"
    target_port: int | str | None = None
    app_protocol: str | None = None

    def __post_init__(self) -> None:
        self.target_port = port_of(self.target_port)

    @property
    def target(self) -> int | str | None:
        """The pods' port, as a number or a name."""
        return self.target_port or self.port


class ServiceSpec(Record):
    type: str = "ClusterIP"
    selector: dict[str, str] = {}
    ports: tuple[ServicePort, ...] = ()
    cluster_ip: str | None = field(default=None, name="clusterIP")
    cluster_ips: tuple[str, ...] = field(default=(), name="clusterIPs")
    external_name: str | None = None
    external_ips: tuple[str, ...] = field(default=(), name="externalIPs")


class LoadBalancerStatus(Record):
    ingress: tuple[Present, ...] | None = None


class ServiceStatus(Record):
    load_balancer: LoadBalancerStatus | None = None


class Service(ApiObject):
    KIND: ClassVar[Kind] = SERVICE

    spec: ServiceSpec = field(default_factory=ServiceSpec)
    status: ServiceStatus | None = None

    @property
    def selector(self) -> Selector:
        """A Service without a selector has no pods, though an empty Selector matches all."""
        return Selector.of_labels(self.spec.selector)

    @property
    def is_headless(self) -> bool:
        return self.spec.cluster_ip == "None"

    @property
    def waits_for_an_address(self) -> bool:
        """False if the object has no status, as in a manifest."""
        if self.spec.type != "LoadBalancer" or self.status is None or self.spec.external_ips:
            return False
        return not (self.status.load_balancer and self.status.load_balancer.ingress)


class EndpointConditions(Record):
    ready: bool | None = None  # None counts as ready


class Endpoint(Record):
    addresses: tuple[str, ...] = ()
    conditions: EndpointConditions = field(default_factory=EndpointConditions)


class EndpointSlice(ApiObject):
    KIND: ClassVar[Kind] = ENDPOINT_SLICE

    endpoints: tuple[Endpoint, ...] | None = None


class ApiServiceSpec(Record):
    service: ObjectReference | None = None


class ApiService(ApiObject):
    KIND: ClassVar[Kind] = API_SERVICE

    spec: ApiServiceSpec = field(default_factory=ApiServiceSpec)
    status: ObjectStatus = field(default_factory=ObjectStatus)
