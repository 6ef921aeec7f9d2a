"""What a PodUsage says of a pod's sockets."""

from podthaw.api.record import Record


class Peer(Record):
    condition: str
    """The type of the condition that is about it."""
    address: str
    """Its IP address, as the pod sees it. For a Service that is the cluster IP."""
    port: int | None = None
    """Its port. Absent for a client of the pod."""
    connections: int | None = None
    """How many of the pod's sockets with it are in that trouble."""


class Sockets(Record):
    peers: list[Peer] = []
    """The other ends that the pod's conditions name."""
