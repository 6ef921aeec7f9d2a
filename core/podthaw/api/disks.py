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


class Storage(Record):
    writable_layer_bytes: int | None = None
    """What its containers have written outside any volume."""
    empty_dir_bytes: int | None = None
    """Its emptyDirs on disk."""
    log_bytes: int | None = None
    """Its containers' logs."""
    deleted_open_bytes: int | None = None
    """Files that are deleted, and that its processes still hold open."""
