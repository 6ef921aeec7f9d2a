"""Finds the CRI socket of the runtime that the kubelet uses, and asks it for its sandboxes and containers."""

import os
import time
from collections.abc import Sequence
from typing import TYPE_CHECKING

from podthaw.api.evidence import RuntimeEvidence, RuntimeObject, RuntimeReply
from podthaw.api.record import Record
from podthaw.api.stuck import Neighbour
from podthaw.errors import first_line
from podthaw.masking import mask
from podthaw.node.services import DISTRIBUTION_SOCKETS, STANDARD_SOCKETS
from podthaw.node.waits import RUNTIMES
from podthaw.text import clip, printable, short_id

if TYPE_CHECKING:
    from podthaw.node.cri import RuntimeListing

_DOCKERSHIM_SOCKET = "/run/dockershim.sock"  # containerd's, on older Bottlerocket and EKS nodes
# Relative to the node's root. A distribution's own socket comes first, since Docker's containerd can run beside it.
# /var/run is a link to /run.
SOCKETS = tuple(
    path.removeprefix("/") for path in (*DISTRIBUTION_SOCKETS.values(), *STANDARD_SOCKETS, _DOCKERSHIM_SOCKET)
)
STATE_FOLDERS = {"run/crio": "cri-o"} | {
    f"{state}/io.containerd.runtime.v2.task/k8s.io": "containerd"
    for state in (
        "run/containerd",
        "run/k3s/containerd",
        "run/k0s/containerd",
        "var/snap/microk8s/common/run/containerd",
    )
}
CRI_TIMEOUT_SECONDS = 5
_SANDBOX_STATES = {0: "Ready", 1: "NotReady"}
_CONTAINER_STATES = {0: "Created", 1: "Running", 2: "Exited"}


class PodInRuntime(Record):
    sandboxes: list[RuntimeObject] = []
    containers: list[RuntimeObject] = []


class RuntimeSample(Record):
    """What the runtime said, or that it did not answer. Recordings store it."""

    runtime: RuntimeEvidence | None = None
    pods: dict[str, PodInRuntime] = {}  # by the UID that the kubelet knows
    unasked: str | None = None


def _answered(listing: "RuntimeListing", socket: str) -> RuntimeSample:
    pods: dict[str, PodInRuntime] = {}
    by_sandbox = {}
    for sandbox in listing.sandboxes:
        pod = by_sandbox[sandbox.id] = pods.setdefault(sandbox.metadata.uid, PodInRuntime())
        pod.sandboxes.append(RuntimeObject(short_id(sandbox.id), _SANDBOX_STATES.get(sandbox.state, "Unknown")))
    for container in listing.containers:
        if container.sandbox_id in by_sandbox:
            state = _CONTAINER_STATES.get(container.state, "Unknown")
            found = RuntimeObject(short_id(container.id), state, clip(container.metadata.name, 63))
            by_sandbox[container.sandbox_id].containers.append(found)
    problem = None
    if unready := next((c for c in listing.conditions if c.type == "RuntimeReady" and not c.status), None):
        problem = clip(printable(mask(unready.message or unready.reason or "it is not ready")), 300)
    return RuntimeSample(
        RuntimeEvidence(clip(printable(listing.name), 40), RuntimeReply.ANSWERED, socket, problem), pods
    )


def _name_by_socket(path: str) -> str:
    if "crio" in path:
        return "cri-o"
    return "cri-dockerd" if "cri-dockerd" in path else "containerd"


def _ask(root: str, path: str, daemons: Sequence[Neighbour], deadline: float) -> RuntimeSample | None:
    """None if the socket's server has no CRI."""
    name = _name_by_socket(path)
    if daemons and all(daemon.state in ("T", "t") for daemon in daemons):
        return RuntimeSample(RuntimeEvidence(name, RuntimeReply.SILENT, f"/{path}", "its process is stopped"))
    began = time.monotonic()
    from podthaw.node import cri  # on use: it takes 1 MiB, and most nodes never have a stuck pod

    try:
        seconds = max(CRI_TIMEOUT_SECONDS / 3, deadline - began)
        return _answered(cri.list_everything(root + path, seconds), f"/{path}")
    except cri.NotServed:
        return None
    except PermissionError:
        return RuntimeSample(unasked="the runtime, whose socket only root may use")
    except TimeoutError:
        return RuntimeSample(
            RuntimeEvidence(name, RuntimeReply.SILENT, f"/{path}", f"it did not answer in {seconds:.0f} s")
        )
    except OSError as error:
        problem = "nothing listens on its socket" if isinstance(error, ConnectionRefusedError) else first_line(error)
        return RuntimeSample(RuntimeEvidence(name, RuntimeReply.REFUSED, f"/{path}", clip(printable(problem), 300)))


def _without_a_socket(root: str, daemons: Sequence[Neighbour]) -> RuntimeSample:
    """A runtime that is shut down removes its socket, and leaves the folders of the containers that still run."""
    for folder, name in STATE_FOLDERS.items():
        if not daemons and os.path.isdir(root + folder):
            return RuntimeSample(RuntimeEvidence(name, RuntimeReply.GONE, None, "it has no process and no socket"))
    return RuntimeSample(unasked="the runtime, for which no CRI socket was found")


def read_runtime(root: str, node_daemons: Sequence[Neighbour]) -> RuntimeSample:
    daemons = [daemon for daemon in node_daemons if daemon.command in RUNTIMES]
    deadline = time.monotonic() + CRI_TIMEOUT_SECONDS
    readings = []
    for path in SOCKETS:
        if os.path.exists(root + path) and (reading := _ask(root, path, daemons, deadline)):
            if reading.pods:  # the kubelet's runtime has at least the sandbox of our own pod
                return reading
            readings.append(reading)
    return readings[0] if readings else _without_a_socket(root, daemons)


def image_store_bytes(root: str) -> int | None:
    """What the runtime says that its unpacked images take. None if it does not answer."""
    for path in SOCKETS:
        if os.path.exists(root + path):
            from podthaw.node import cri

            try:
                filesystems = cri.image_filesystems(root + path, 2)
            except cri.NotServed:
                continue
            except OSError:
                return None
            return sum(usage.used_bytes.value for usage in filesystems) or None
    return None
