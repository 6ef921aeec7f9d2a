"""Disk space and inodes, of a node and of a pod."""

from podthaw.api.record import Record


class Filesystem(Record):
    path: str
    """Its mount point on the node."""
    used_bytes: int | None = None
    """What its files take."""
    size_bytes: int | None = None
    """Its size."""
    used_inodes: int | None = None
    """Inodes in use. Absent where the filesystem has no fixed number of them."""
    inodes: int | None = None
    """All its inodes."""
    available_bytes: int | None = None
    """What a process other than root can still write. The kubelet counts this."""
    eviction_threshold_bytes: int | None = None
    """The kubelet evicts pods when less than this is available. Absent if it has none, or it could not be read."""


class Storage(Record):
    writable_layer_bytes: int | None = None
    """What its containers have written outside any volume."""
    empty_dir_bytes: int | None = None
    """Its emptyDirs on disk."""
    log_bytes: int | None = None
    """Its containers' logs."""
    deleted_open_bytes: int | None = None
    """Files that are deleted, and that its processes still hold open."""
    volume_bytes: int | None = None
    """Its hostPaths and claims that are folders of the node's own disk. Other pods may share them."""
    at_least: bool = False
    """Whether a folder had too many files to count them all, so that the figures are lower bounds."""
    measured_at: str | None = None
    """When the figures were measured. For a pod that writes little, that can be hours before sampledAt."""
    seconds_to_limit: int | None = None
    """With DiskFilling, the time from sampledAt until the limit in its message is reached."""
