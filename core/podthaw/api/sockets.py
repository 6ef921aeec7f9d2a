"""What a PodUsage says of a pod's sockets."""

from podthaw.api.record import Record


class Peer(Record):
    condition: str
    """The type of the condition that is about it."""
    address: str
    """Its IP address, as the pod sees it. For a Service that is the cluster IP."""
    port: int | None = None
    """Its port."""
    connections: int | None = None
    """How many of the pod's sockets with it are in that trouble."""
    resolver: bool | None = None
    """True if it is the first name server in the pod's resolv.conf."""


class Sockets(Record):
    peers: list[Peer] = []
    """The other ends that the pod's conditions name."""
    full_ports: list[int] = []
    """With ListenOverflow: the ports at which connections wait to be accepted."""
