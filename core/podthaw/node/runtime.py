"""Finds the runtime that the kubelet uses, and asks it."""

import os
import time
from collections.abc import Sequence
from typing import TYPE_CHECKING

from podthaw.api.evidence import Reply, RuntimeEvidence, RuntimeObject
from podthaw.api.record import Record
from podthaw.api.stuck import Neighbour
from podthaw.errors import first_line
from podthaw.masking import mask
from podthaw.node.waits import RUNTIMES
from podthaw.text import clip, printable, short_id

if TYPE_CHECKING:
    from podthaw.node.cri import Listing

# A distribution's own socket comes first, since Docker's containerd can run beside it. /var/run is a link to /run.
SOCKETS = (
    "run/k3s/containerd/containerd.sock",  # RKE2's too
    "run/k0s/containerd.sock",
    "var/snap/microk8s/common/run/containerd.sock",
    "run/crio/crio.sock",
    "run/cri-dockerd.sock",
    "run/containerd/containerd.sock",
    "run/dockershim.sock",  # containerd's, on older Bottlerocket and EKS nodes
)
_STATE_FOLDERS = {"run/crio": "cri-o"} | {
    f"{state}/io.containerd.runtime.v2.task/k8s.io": "containerd"
    for state in (
        "run/containerd",
        "run/k3s/containerd",
        "run/k0s/containerd",
        "var/snap/microk8s/common/run/containerd",
    )
}
ANSWER_SECONDS = 5
_SANDBOX_STATES = {0: "Ready", 1: "NotReady"}
_CONTAINER_STATES = {0: "Created", 1: "Running", 2: "Exited"}


class PodInRuntime(Record):
    sandboxes: list[RuntimeObject] = []
    containers: list[RuntimeObject] = []


class RuntimeReading(Record):
    runtime: RuntimeEvidence | None = None
    pods: dict[str, PodInRuntime] = {}  # by the UID that the kubelet knows
    unasked: str | None = None


def _answered(listing: "Listing", socket: str) -> RuntimeReading:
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
    unready = next((c for c in listing.conditions if c.type == "RuntimeReady" and not c.status), None)
    problem = clip(printable(mask(unready.message or unready.reason or "it is not ready")), 300) if unready else None
    return RuntimeReading(RuntimeEvidence(clip(printable(listing.name), 40), Reply.ANSWERED, socket, problem), pods)


def _ask(root: str, path: str, daemons: Sequence[Neighbour], deadline: float) -> RuntimeReading | None:
    """None where something else listens."""
    name = "cri-o" if "crio" in path else "cri-dockerd" if "cri-dockerd" in path else "containerd"
    if daemons and all(daemon.state in ("T", "t") for daemon in daemons):
        return RuntimeReading(RuntimeEvidence(name, Reply.SILENT, f"/{path}", "its process is stopped"))
    began = time.monotonic()
    from podthaw.node import cri  # on use: it takes 3 MiB, and most nodes never have a stuck pod

    try:
        seconds = max(ANSWER_SECONDS / 3, deadline - began)
        return _answered(cri.list_everything(root + path, seconds), f"/{path}")
    except cri.NotServed:
        return None
    except PermissionError:
        return RuntimeReading(unasked="the runtime, whose socket only root may use")
    except (TimeoutError, BlockingIOError):  # the second once its queue of connections is full
        return RuntimeReading(RuntimeEvidence(name, Reply.SILENT, f"/{path}", f"it did not answer in {seconds:.0f} s"))
    except OSError as error:
        problem = "nothing listens on its socket" if isinstance(error, ConnectionRefusedError) else first_line(error)
        return RuntimeReading(RuntimeEvidence(name, Reply.REFUSED, f"/{path}", clip(printable(problem), 300)))


def _without_a_socket(root: str, daemons: Sequence[Neighbour]) -> RuntimeReading:
    """A runtime that is shut down removes its socket, and leaves the folders of the containers that still run."""
    for folder, name in _STATE_FOLDERS.items():
        if not daemons and os.path.isdir(root + folder):
            return RuntimeReading(RuntimeEvidence(name, Reply.GONE, None, "it has no process and no socket"))
    return RuntimeReading(unasked="the runtime, for which no CRI socket was found")


def read_runtime(root: str, node_daemons: Sequence[Neighbour]) -> RuntimeReading:
    daemons = [daemon for daemon in node_daemons if daemon.command in RUNTIMES]
    deadline, readings = time.monotonic() + ANSWER_SECONDS, []
    for path in (path for path in SOCKETS if os.path.exists(root + path)):
        if reading := _ask(root, path, daemons, deadline):
            if reading.pods:  # the kubelet's has a sandbox at least for whoever asks
                return reading
            readings.append(reading)
    return readings[0] if readings else _without_a_socket(root, daemons)
