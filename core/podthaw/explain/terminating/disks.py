"""The rule for a pod that cannot be torn down since its node's disk takes no writes: NodeDisk.

The runtime and the kubelet write their state before they go on, so no restart and no removal of a sandbox gets past such
a disk. `device_trouble` asks the same of the device under one of the pod's volumes.
"""

import re

from podthaw.api.evidence import NodeFault, Quote
from podthaw.api.node_health import DISK_FAILING, DISK_FILLING, FILESYSTEM_READ_ONLY, INODES_FILLING
from podthaw.api.record import parse_time
from podthaw.api.stuck import Cause, DiskFault, MountEvidence, Stage
from podthaw.bundle.case import Case
from podthaw.explain.finding import Finding
from podthaw.explain.terminating.reports import (
    as_reported,
    device_failures,
    failures,
    kernel_quotes,
    node_quotes,
    unknown_errors_of,
    unmount_failures,
)
from podthaw.explain.terminating.steps import NextStep, stuck_because
from podthaw.node.log_lines import device_names
from podthaw.quotes import gist

NO_SPACE = "disk space"  # the blocker, if the disk is full
_DISK_FAILED = NextStep(
    "NodeDiskFailed",
    "No restart helps. Drain the node, so that its pods are made elsewhere: `kubectl drain {node} --ignore-daemonsets "
    "--delete-emptydir-data --skip-wait-for-delete-timeout=60`. Then replace it, or repair the disk and reboot it. "
    "This destroys the work of every pod on it.",
)
_DISK_FULL = NextStep(
    "NodeDiskFull",
    "Free space on {node}; no restart helps before that. `kubectl podthaw why node/{node}` shows who filled the disk, "
    "and with what. This destroys only what you delete, and the kubelet then finishes by itself.",
)
_FAULTS: dict[str, str] = {
    DiskFault.READ_ONLY: "has gone read-only",
    DiskFault.GONE: "is no longer attached to the node",
    DiskFault.OFFLINE: "is offline",
}
# open /var/lib/containerd/io.containerd.grpc.v1.cri/containers/5d2e…/.tmp-status1: read-only file system
_DISK_ERROR = re.compile(
    r"(?i)(/[^\s:\"]{1,1000})\W{0,3}: (read-only file system|no space left on device|input/output error|structure needs cleaning)"
)
# The daemons' own folders, and the volumes that the kubelet keeps in its folder.
_NODE_PATH = re.compile(r"/(?:containerd|containers|crio|docker|cni|kubelet|rancher|k0s)\b|^/var/log/|^/tmp/|^/run/")
_OTHER_FILESYSTEM = re.compile(
    r"^/(?:sys|proc)/|/volumes/(?!kubernetes\.io~(?:empty-dir|configmap)/|[^/]+/[^/]+/vol_data\.json)"
    r"|/volume-subpaths/|/volumeDevices/|/globalmount|/mounts/"
)


def device_trouble(case: Case, mount: MountEvidence) -> tuple[str, list[Quote]]:
    """What is wrong with the device under a mount, as in "has gone read-only", and the kernel's word on it."""
    names = device_names(mount)
    created = case.pod.metadata.creation_timestamp if case.pod else None
    logged = [said for said in kernel_quotes(case) if names & set(re.findall(r"[\w-]+", said.text))]
    if mount.fault:
        return _FAULTS.get(mount.fault, "has failed"), logged[:1]
    # An older line can be about another disk that had the same name.
    logged = [said for said in logged if not (created and said.at) or parse_time(said.at) >= created.timestamp()]
    return "returns errors" if logged else "", logged[:1]


def _errors_of_the_disk(case: Case) -> dict[str, Quote]:
    """By the error's name. A daemon that is down has its last error in the node's findings."""
    last_errors = [said for fault in case.node_faults for said in fault.quotes]
    # A plugin's paths are its own container's, except for the kubelet's folder.
    of_plugins = [said for said in (*unmount_failures(case), *device_failures(case)) if "rpc error" in said.text]
    found: dict[str, Quote] = {}
    for said in (*failures(case), *reversed(unknown_errors_of(case)), *node_quotes(case), *last_errors):
        for path, error in _DISK_ERROR.findall(said.text):
            if said in of_plugins and "/kubelet/" not in path:
                continue
            # inotify has the same error for having no watch left.
            if _NODE_PATH.search(path) and not _OTHER_FILESYSTEM.search(path) and "inotify" not in said.text:
                found.setdefault(error.lower(), said)
    return found


def _fault(case: Case, *types: str) -> NodeFault | None:
    return next((fault for fault in case.node_faults if fault.type in types), None)


def _stage(case: Case) -> Stage:
    if case.tasks or (case.pod and case.pod.running_containers):
        return Stage.STOP
    return Stage.VOLUMES if case.held_mounts else Stage.OBJECT


def node_disk(case: Case) -> Finding | None:
    """The disk on which the kubelet or the runtime keeps its state is read-only, failing or full."""
    pod = case.pod
    if pod is None or pod.mirror or pod.kubelet_is_done:
        return None
    errors = _errors_of_the_disk(case)
    full = errors.pop("no space left on device", None)
    error = next(iter(errors.values()), None)
    quotes: list[Quote] = []
    blocker, step = "disk", _DISK_FAILED
    if case.evidence and case.evidence.failed_node_disks:
        disk = case.evidence.failed_node_disks[0]
        trouble, quotes = device_trouble(case, disk)
        blocker, what = disk.path, f"has failed: {disk.source}, mounted on {disk.path}, {trouble}"
    elif error and (fault := _fault(case, FILESYSTEM_READ_ONLY, DISK_FAILING)):
        what, quotes = "has failed", fault.quotes[:1]
    elif error and "read-only file system" not in errors:
        what = "returns errors"
    elif error:  # since Linux 6.6, ext4 can refuse writes and still be listed as rw
        what = "refuses writes"
    elif full:
        fault = _fault(case, DISK_FILLING, INODES_FILLING)
        what = "is full, or out of inodes"
        if fault:
            what = "is out of inodes" if fault.type == INODES_FILLING else "is full"
        blocker, error, step = NO_SPACE, full, _DISK_FULL
    else:
        return None
    summary = f"The node's disk {what}, so the runtime and the kubelet cannot finish with the pod."
    if quotes:
        summary += f" The kernel logged: {gist(quotes[0], 200)}."
    if error:
        summary += f" Meanwhile {as_reported(error, 300)}"
        quotes = [*quotes, error]
    return stuck_because(case, Cause.NODE_DISK, blocker, summary, _stage(case), step, quotes=quotes)
