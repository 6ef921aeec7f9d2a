"""The facts of the checks for what a node runs out of. The readers are in `node.limits`.

A reader looks for the holders only while a limit is near, so an empty list of them says nothing on a well node.
"""

from podthaw.api.record import Record
from podthaw.usage.growth import Growth

ROOT = 0
OOM_KILL_SECONDS = 600  # how long a node stays flagged after it ran out of memory
_RAISE_SHARE, _KEEP_SHARE = 0.9, 0.8
_MEMORY_MARGIN_SHARE = 0.1
_MAX_MEMORY_MARGIN = 2 << 30
_KEEP_MARGIN_FACTOR = 1.25
_NOTABLE_LEAK_SHARE = 0.1  # of the range. A few leaked addresses harm nothing while many are free
_NOTABLE_LEAK = 25  # where the range's size is unknown, or huge


def is_near(used: int, limit: int, raised: bool) -> bool:
    return used >= (_KEEP_SHARE if raised else _RAISE_SHARE) * limit > 0


class Holder(Record):
    """A pod or a unit, and how much of something it holds. With neither, a process outside both."""

    amount: int
    pod_uid: str | None = None
    unit: str | None = None
    pid: int | None = None  # the process that holds most of it
    command: str | None = None
    process_amount: int = 0
    alike: int = 0  # how many of its processes with that command hold some, at least
    zombies: int = 0  # of the amount, if that is PIDs. `pid` is then their parent, if they are most of it


class Counted(Record):
    """A limit that the kernel keeps a counter for."""

    name: str  # of the setting
    used: int
    limit: int
    confirmed: bool = False  # it was near at the read before too
    holders: list[Holder] = []  # the heaviest first
    pods_only: bool = False
    is_rough: bool = False  # the holders' amounts may be off


class InotifyUser(Record):
    """What one user ID holds of one of the two limits."""

    uid: int
    of_watches: bool
    used: int  # as far as it can be seen
    limit: int
    refused: bool = False  # the kernel has just refused one more
    holders: list[Holder] = []
    pod_uids: list[str] = []  # every pod among the holders


class InotifyFacts(Record):
    near: list[InotifyUser] = []
    complete: bool = True  # False if the last count of every process ran out of time


class Flows(Record):
    """The tracked connections from one address, or to it."""

    address: str
    entries: int
    peer: str  # the commonest other end: a destination with its port, or a source
    peer_entries: int
    pod_uid: str | None = None  # of the pod that has the address


class ConntrackTable(Record):
    """Each network namespace has its own count, and all have the same limit."""

    entries: int
    pod_uid: str | None = None  # absent for the node's namespace
    confirmed: bool = False
    overflowed: bool = False  # it was full at some time since the read before
    dropped: int = 0  # packets, in `seconds`
    seconds: float = 0
    sampled: int = 0  # the entries that were read, which the flows' numbers are part of
    senders: list[Flows] = []
    receivers: list[Flows] = []


class ConntrackFacts(Record):
    limit: int = 0  # 0 if there is none, or nothing is tracked
    tables: list[ConntrackTable] = []  # those that are nearly full


class AddressRange(Record):
    """One address family of one network of the host-local plugin."""

    folder: str
    is_ipv6: bool
    reserved: int
    leaked: int
    examples: list[str] = []
    before_boot: int = 0  # of the leaked
    size: int | None = None
    subnet: str | None = None

    @property
    def is_notable(self) -> bool:
        if self.leaked >= _NOTABLE_LEAK or self.size is None:
            return self.leaked >= _NOTABLE_LEAK
        return self.leaked >= _NOTABLE_LEAK_SHARE * self.size or self.reserved >= _RAISE_SHARE * self.size


class AddressFacts(Record):
    ranges: list[AddressRange] = []  # those with a leak
    socket: str | None = None  # the runtime's


class MemoryRoom(Record):
    """The memory of the whole node, or of the cgroup that holds all pods. The kubelet evicts for either."""

    total_bytes: int
    available_bytes: int  # as the kubelet counts it: the total less the working set
    reclaimable_bytes: int  # what is free, or the kernel can free. It is OOM at 0
    threshold_bytes: int | None = None  # below which the kubelet evicts. Absent if it is unknown
    pods_only: bool = False

    @property
    def to_eviction(self) -> int:
        return self.available_bytes - (self.threshold_bytes or 0)

    @property
    def left_bytes(self) -> int:
        """Until the kubelet evicts or the kernel kills, whichever is first."""
        return min(self.to_eviction, self.reclaimable_bytes)

    @property
    def is_evicting(self) -> bool:
        return bool(self.threshold_bytes) and self.to_eviction < 0

    def is_low(self, raised: bool, margin_share: float = 1) -> bool:
        """The working set includes active cache. A node that is merely full of that is low only once the kubelet evicts."""
        margin = margin_share * min(_MEMORY_MARGIN_SHARE * self.total_bytes, _MAX_MEMORY_MARGIN)
        if raised:
            margin *= _KEEP_MARGIN_FACTOR
        return self.is_evicting or self.reclaimable_bytes - (self.threshold_bytes or 0) < margin


class NodeKill(Record):
    """The latest OOM kill for which the node, or all pods together, had run out."""

    at: float
    killed: Holder
    count: int = 1  # of such kills, each soon after the one before
    pods_only: bool = False
    holders: list[Holder] = []
    pod_uids: list[str] = []  # of all those kills


class MemoryFacts(Record):
    room: MemoryRoom  # the tighter of the two
    confirmed: bool = False
    growth: Growth | None = None  # of what cannot be reclaimed. Only while it is low
    holders: list[Holder] = []  # those furthest over their request first
    kill: NodeKill | None = None
    unexplained_kill: bool = False  # there was one lately, and the kernel's log cannot tell whose memory ran out
