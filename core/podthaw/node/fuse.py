"""The state of a FUSE connection and of its server, read without sending the server a request.

A request could cost a call to an object store. And once a server has read one, not even SIGKILL ends the wait for it.
"""

import os
from functools import partial

import msgspec

from podthaw.api.stuck import MountEvidence
from podthaw.node import mount_paths, parse
from podthaw.node.mounts import descriptor_field
from podthaw.node.pool import DeadlinePool
from podthaw.node.threads import open_files, pod_of_process, read_status
from podthaw.node.tree import LiveTree, Tree, node_root
from podthaw.text import clip
from podthaw.usage.hangs import FuseServer

# When a connection ends, the kernel lifts its limit on background requests to this, so as to fail them all.
_NO_LIMIT = 2**32 - 1
_SEARCH_SECONDS = 3
_MAX_FILES = 64  # of one process. A server opens /dev/fuse as it starts
_pool = DeadlinePool(2)


def _connection_file(mount: MountEvidence, name: str) -> str:
    return f"{mount_paths.FUSE_CONNECTIONS}/{mount_paths.fuse_connection(mount)}/{name}"


def _connection_number(tree: Tree, mount: MountEvidence, name: str) -> int | None:
    path = _connection_file(mount, name)
    return parse.number(tree.measure(path, lambda: LiveTree(node_root(tree.prefix)).read(path)))


def waiting_requests(tree: Tree, mount: MountEvidence) -> int | None:
    """How many requests the server has not answered. None for another type of mount, or if fusectl is not mounted."""
    return _connection_number(tree, mount, "waiting") if mount.type.startswith("fuse") else None


def is_disconnected(tree: Tree, mount: MountEvidence) -> bool | None:
    """True if the server has ended, or the connection was aborted. None if fusectl is not mounted."""
    limit = _connection_number(tree, mount, "max_background")
    return None if limit is None else limit == _NO_LIMIT


def _device_descriptor(tree: LiveTree, pid: int) -> str | None:
    return next((number for number, target in open_files(tree, pid, _MAX_FILES) if target == "/dev/fuse"), None)


def _search(tree: LiveTree, mount: MountEvidence) -> FuseServer | None:
    """Recent kernels name the connection in fdinfo, as `fuse_connection: 115`. On others the server is the process
    that was given the mount point, or the only one on a node with only one connection."""
    holders = {pid: number for pid in tree.pids() if (number := _device_descriptor(tree, pid))}
    is_only_one = len(LiveTree(node_root(tree.prefix)).names(mount_paths.FUSE_CONNECTIONS)) == len(holders) == 1
    for pid, number in holders.items():
        connection = descriptor_field(tree.read(f"proc/{pid}/fdinfo/{number}"), b"fuse_connection")
        if connection is not None:
            is_server = str(connection) == mount_paths.fuse_connection(mount)
        else:
            is_server = is_only_one or os.fsencode(mount.path) in (tree.read(f"proc/{pid}/cmdline") or b"").split(b"\0")
        if is_server and (status := read_status(tree, pid, pid)):
            return FuseServer(pid, clip(status.command, 64), status.state, pod_of_process(tree, pid))
    return None


def find_server(tree: Tree, mount: MountEvidence) -> FuseServer | None:
    """None if it cannot be told. This reads the open files of every process, so call it rarely."""

    def search() -> bytes | None:
        key = (tree.prefix, mount.device)
        server = _pool.run({key: partial(_search, LiveTree(tree.prefix), mount)}, _SEARCH_SECONDS).get(key)
        return msgspec.json.encode(server) if server else None

    found = tree.measure(_connection_file(mount, "server.json"), search)
    try:
        return msgspec.json.decode(found, type=FuseServer) if found else None
    except (msgspec.DecodeError, ValueError, RecursionError):
        return None
