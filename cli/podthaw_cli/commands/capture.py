"""`podthaw capture`: records this machine or a cluster's node, or makes a stripped copy of a recording."""

import io
import sys
from contextlib import AbstractContextManager
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from podthaw.api.history import MAX_HISTORY_POINTS, HistorySpec
from podthaw.api.record import format_time
from podthaw.api.usage import PodSnapshot
from podthaw.bundle import archive, sources
from podthaw.bundle.capture import add_readings, capture_samples, keep_what_is_read
from podthaw.bundle.model import ListSnapshots
from podthaw.bundle.recording import Recording, pack_recording, unpack_recording
from podthaw.errors import UnusableInput
from podthaw.history.model import NodeHistory
from podthaw.memory import COMMAND_GROWTH, MIB, memory_cap, own_cgroup_memory
from podthaw.reading import Unread, value_or
from podthaw.text import count
from podthaw_cli.backends.node_checks import copy_checks, record_checks
from podthaw_cli.render.output import notify, print_document
from podthaw_cli.scope import Scope
from podthaw_cli.times import parse_moment

if TYPE_CHECKING:
    from podthaw_cli.backends.cluster import Cluster

_SPARE_BYTES = 16 * MIB  # left free, in case the sidecar grows during the capture


def _endings_on(cluster: "Cluster", node: str) -> list[PodSnapshot] | None:
    """The records that list an ending on the node. None if they cannot be read."""
    from podthaw.explain.endings.records import occurrences, records_among

    snapshots = cluster.objects().read(ListSnapshots(None))
    if isinstance(snapshots, Unread):
        return None
    return [
        record.snapshot
        for record in records_among(snapshots, cluster.home)
        if any(occurrence.node_name == node for occurrence in occurrences(record))
    ]


def add_api_objects(recording: Recording, cluster: "Cluster", node: str) -> None:
    """Adds the node, its pods, the records of their endings, and what the API knows of those that are being deleted."""
    from podthaw.api.kinds import NODE, POD
    from podthaw.api.record import from_json
    from podthaw.kube.nodes import Node
    from podthaw.kube.pods import pod_of

    client = cluster.client
    recording.pods = [pod_of(pod) for pod in client.items(POD, fieldSelector=f"spec.nodeName={node}")]
    recording.lists_every_pod = True
    recording.nodes = [from_json(client.request("GET", NODE.path(node)), Node)]
    for pod in (pod for pod in recording.pods if pod.deadline is not None):
        events = value_or(cluster.objects().events(pod), [])
        recording.events += events
        recording.facts[pod.metadata.uid] = cluster.objects().facts(pod, events)
    recording.snapshots = _endings_on(cluster, node)
    add_readings(recording.samples[-1], sources.KUBELET_SOURCE, cluster.kubelet_waits(node))


def _strip_samples(recording: Recording) -> None:
    """Drops what no reader uses. It works in place, so that memory never holds two copies of all samples."""
    for number, tree in enumerate(recording.samples):
        recording.samples[number] = keep_what_is_read(tree)
        copy_checks(tree, recording.samples[number])


def _history_of(scope: Scope, node: str, since: str) -> list[NodeHistory]:
    from podthaw_cli.backends.cluster import Cluster

    cluster = Cluster(replace(scope, node=node, all_namespaces=True))
    start = parse_moment("--since", since, cluster.now())
    answers = cluster.past(HistorySpec(format_time(start), points=MAX_HISTORY_POINTS, percentiles=True, services=True))
    notify(*answers.notices(start, cluster.now()))
    return answers.reports


def _from_node(scope: Scope, node: str, samples: int, interval: float) -> Recording:
    """Either way, the cluster's own authorisation decides who may see a whole node: whoever may exec in its sidecar."""
    from podthaw.api.kinds import NODE
    from podthaw_cli.backends import node_capture
    from podthaw_cli.backends.cluster import Cluster
    from podthaw_cli.commands.suggestions import near_hint, with_hint

    cluster = Cluster(scope)
    with cluster.explaining("cluster-admin"):
        if cluster.client.get(NODE, node) is None:
            raise UnusableInput(with_hint(f'the node "{node}" was not found', near_hint(cluster, NODE, node)))
        if (sidecar := cluster.sidecars().get(node)) is None:
            raise UnusableInput(f"no podthaw sidecar runs on {node}: check kubectl get pods -n {cluster.home} -o wide")
        if reason := node_capture.why_exec_cannot_work(cluster, scope, node, sidecar):
            notify(
                f"Recording {node} through the API server ({reason}).",
                f"Until it is fetched, whoever may view {cluster.home} can read the recording.",
            )
            packed = node_capture.through_the_api(cluster, node, samples, interval)
        else:
            packed = node_capture.through_exec(cluster, scope, node, sidecar, samples, interval)
        recording = unpack_recording(archive.read_tar(io.BytesIO(packed), f"the answer from {node}"), node)
        _strip_samples(recording)  # an older sidecar masks less
        add_api_objects(recording, cluster, node)
    return recording


def _cap_memory_within_cgroup() -> AbstractContextManager[None]:
    """With --node, the samples are taken in the sidecar's container, where an OOM kill would end the sidecar too."""
    room = COMMAND_GROWTH
    if memory := own_cgroup_memory():
        room = max(0, min(room, memory.limit - memory.held - _SPARE_BYTES))
    return memory_cap(
        room, f"the samples need more than the {room // MIB} MiB of memory that there is for them: take fewer"
    )


def _write(recording: Recording, path: Path) -> None:
    if str(path) == "-":
        archive.write_tar(pack_recording(recording), sys.stdout.buffer)
    else:
        archive.write_files(pack_recording(recording), path)


def write_capture(
    scope: Scope,
    path: Path,
    from_node: str | None,
    here: bool,
    original: Path | None,
    samples: int,
    interval: float,
    output: str | None,
    since: str | None,
) -> None:
    if since and not from_node:
        raise UnusableInput("--since needs --node, since only a sidecar has a history")
    if [bool(from_node), here, original is not None].count(True) > 1:
        raise UnusableInput("give only one of --node, --local and --from")
    to_stdout = str(path) == "-"
    if to_stdout and sys.stdout.isatty():
        raise UnusableInput("a recording is binary: redirect it, or give a path")
    if not to_stdout:
        archive.require_free(path)
    if original is not None:
        recording = unpack_recording(archive.read_files(original), archive.name_of(original))
        _strip_samples(recording)
        notify(*(f"Left out: {reason}." for reason in recording.unread[:20]))
        _write(recording, path)
    elif from_node:
        history = _history_of(scope, from_node, since) if since else None
        recording = _from_node(scope, from_node, samples, interval)
        recording.history = history
        _write(recording, path)
    else:
        with _cap_memory_within_cgroup():
            recording = Recording(capture_samples(scope.root, samples, interval))
            record_checks(scope.root, recording.samples[-1])
            _write(recording, path)
    if to_stdout:
        return
    if output:
        print_document({"path": str(path), "samples": len(recording.samples)}, output)
    else:
        notify(f"Wrote {count(len(recording.samples), 'sample')} to {path}.")
