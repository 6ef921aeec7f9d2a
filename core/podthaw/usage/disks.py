"""The facts of the check of disk space and inodes, and the rules that its reader and its analyzers share.

Gauge   something that can run out: a disk of the node up to the kubelet's threshold, a volume, or a pod's limit
Place   somewhere that takes up a node's disk: an emptyDir, a container's log, a deleted file
"""

from enum import StrEnum

from msgspec import Struct

from podthaw.api.disks import Filesystem, Storage
from podthaw.kube.pods import Pod
from podthaw.usage.growth import FORECAST_REACH, Growth

_CULPRIT_SHARE = 0.1
_NEARLY_FULL_SHARE = 0.02
# A capture's few seconds of growth count only if the room is gone within so many seconds, or else is at most so many
# times what the growers hold already. For a volume, in which no grower is known, so much of it must be in use.
_IMMINENT_SECONDS = 60
_MAX_ROOM_PER_HELD = 60
_BURST_VOLUME_SHARE = 0.8


class Kind(StrEnum):
    LAYER = "WritableLayer"
    EMPTY_DIR = "EmptyDir"
    LOG = "Log"
    VOLUME = "Volume"  # a hostPath, or a claim that is a folder of the node's disk
    DELETED = "DeletedOpen"
    FILE = "File"  # open for writing, and in no other place of its owner
    FOLDER = "Folder"  # of the node, outside pods


class Bound(StrEnum):
    NODE = "NodeDisk"
    POD = "PodLimit"
    CONTAINER = "ContainerLimit"
    EMPTY_DIR = "EmptyDirLimit"
    VOLUME = "VolumeSize"


class Writer(Struct, frozen=True, omit_defaults=True):
    pid: int
    command: str
    unit: str | None = None


class Place(Struct, frozen=True, omit_defaults=True):
    kind: Kind
    name: str  # of the container or the volume, or a path as its owner sees it
    device: str
    bytes: int
    inodes: int
    pod: str | None = None
    path: str = ""  # on the node
    is_partial: bool = False  # the walk was cut off, so the figures are lower bounds
    writer: Writer | None = None
    pod_name: str | None = None  # namespace/name, for when the pod's object is gone
    is_gone: bool = False  # the figures are its last
    # Of the bytes or the inodes, whichever the gauge that lists this place counts. None if it was measured only once.
    gained: int | None = None
    gained_seconds: float = 0

    @property
    def per_second(self) -> float:
        return (self.gained or 0) / self.gained_seconds if self.gained_seconds else 0

    def amount(self, of_inodes: bool) -> int:
        return self.inodes if of_inodes else self.bytes


class Gauge(Struct, frozen=True, omit_defaults=True):
    bound: Bound
    name: str  # the mount point, the container or the volume
    of_inodes: bool
    used: int
    size: int
    available: int  # to a process that is not root, which is what the kubelet counts
    growth: Growth | None = None
    threshold: int = 0  # the kubelet evicts when less than this is available
    signal: str = ""  # the threshold as it is set, such as imagefs.available<15%
    at: float = 0  # when it was read
    is_partial: bool = False  # `used` is a lower bound
    places: tuple[Place, ...] = ()  # those that are large or grow. Only while it is short of room
    gained: int = 0  # in the time that the places' gains cover
    is_compared: bool = False  # two surveys fall in that time
    short_at: float | None = None  # when it was last short of room, if that was lately

    @property
    def room(self) -> int:
        return self.available - self.threshold

    @property
    def seconds_left(self) -> float | None:
        return max(0, self.room) / self.growth.per_second if self.growth else None

    @property
    def is_full(self) -> bool:
        """A filesystem refuses writes a little before its last block."""
        return self.available <= min(self.size // 200, 16 if self.of_inodes else 1 << 20)

    def runs_out(self, reach: float = FORECAST_REACH) -> bool:
        return self.growth is not None and self.growth.uses_up(self.room, reach) and not self.may_be_a_burst

    @property
    def may_be_a_burst(self) -> bool:
        """In a capture, an image pull or a download grows as fast as a flood does."""
        if not (self.growth and self.growth.is_brief) or self.room <= _IMMINENT_SECONDS * self.growth.per_second:
            return False
        if self.bound == Bound.VOLUME:
            return self.used < _BURST_VOLUME_SHARE * self.size
        return self.room > _MAX_ROOM_PER_HELD * sum(place.amount(self.of_inodes) for place in self.growers)

    def is_short(self, slack: float = 1) -> bool:
        """`slack` above 1 makes it true earlier. A node often rests just above its threshold, where image GC holds it."""
        if self.room <= 0 or self.is_full or self.runs_out(slack * FORECAST_REACH):
            return True
        return self.bound != Bound.NODE and self.room <= slack * _NEARLY_FULL_SHARE * self.size

    @property
    def _notable_amount(self) -> float:
        return min(self.size / 100, 1000 if self.of_inodes else 16 << 20)

    @property
    def growers(self) -> list[Place]:
        """The places that account for a real share of the growth, the fastest first."""
        if self.growth:
            least = _CULPRIT_SHARE * self.growth.per_second
            found = [place for place in self.places if place.per_second >= least and not place.is_gone]
            if self.bound == Bound.NODE:  # a disk on the brink is not the fault of whoever logs the next line
                found = [place for place in found if place.amount(self.of_inodes) >= self._notable_amount]
            found.sort(key=lambda place: -place.per_second)
        else:
            most = max([self.gained, *(place.gained or 0 for place in self.places)])
            least = max(_CULPRIT_SHARE * most, self._notable_amount)
            found = [place for place in self.places if (place.gained or 0) >= least]
            found.sort(key=lambda place: -(place.gained or 0))
        # Many can mount one folder of the node. The one who is seen to write there takes the blame from the others.
        written = [place for place in found if place.writer and place.path]
        return [p for p in found if p.writer or not any(is_within(other.path, p.path) for other in written)]


class PodDisk(Struct, frozen=True, omit_defaults=True):
    storage: Storage | None = None
    measured_at: float = 0
    gauges: tuple[Gauge, ...] = ()  # those that are short of room. The node's holds only this pod's places
    is_checked: bool = True
    total_bytes: int = 0


class NodeDisk(Struct, frozen=True, omit_defaults=True):
    filesystem: Filesystem
    device: str
    gauges: tuple[Gauge, ...]
    # The rest is there only while a gauge is short of room.
    bytes_by_kind: dict[Kind, int] = {}
    image_bytes: int | None = None
    is_pulling: bool = False
    is_surveyed: bool = False  # every pod was measured lately, and no walk was cut off
    counted: dict[str, tuple[int, int]] = {}  # by pod: the bytes and inodes by which the kubelet ranks it


class DiskFacts(Struct, frozen=True, omit_defaults=True):
    at: float
    disks: tuple[NodeDisk, ...]
    pods: dict[str, PodDisk] = {}
    unread: tuple[str, ...] = ()  # mount points that did not answer
    thresholds_are_assumed: bool = False

    @property
    def filesystems(self) -> list[Filesystem]:
        return [disk.filesystem for disk in self.disks]


def is_within(path: str, folder: str) -> bool:
    return bool(folder) and (path == folder or path.startswith(folder.rstrip("/") + "/"))


def with_claim(volume: str, pod: Pod | None) -> str:
    """A mount's path names the PersistentVolume. Whose that is can be told only in a pod with one claim."""
    if pod is None or len(pod.claims) != 1 or any(own.name == volume for own in pod.spec.volumes if own.csi):
        return volume
    return f"{volume} of the claim {pod.metadata.namespace}/{pod.claims[0]}"
