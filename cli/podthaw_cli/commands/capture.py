"""`podthaw capture`: records this machine, a node, a namespace or a workload, or strips or cuts a recording."""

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
from podthaw.bundle.capture import add_readings, keep_what_is_read, record_node
from podthaw.bundle.model import ListSnapshots
from podthaw.bundle.recording import Recording, pack_recording, unpack_recording
from podthaw.bundle.redaction import redacted
from podthaw.errors import UnusableInput
from podthaw.history.model import NodeHistory
from podthaw.memory import COMMAND_GROWTH, MIB, memory_cap, own_cgroup_memory
from podthaw.node.tree import LiveTree
from podthaw.reading import Unread, value_or
from podthaw.text import count
from podthaw_cli.backends.node_checks import copy_checks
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
    if recording.pods is None:  # a visit brings them, from before and after its samples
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


def _from_sidecar(
    cluster: "Cluster", scope: Scope, node: str, sidecar: str, samples: int, interval: float
) -> Recording:
    """Either way, the cluster's own authorisation decides who may see a whole node."""
    from podthaw_cli.backends import node_capture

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
    return recording


def _from_node(scope: Scope, node: str, samples: int, interval: float) -> Recording:
    from podthaw.api.kinds import NODE
    from podthaw.kube.client import if_allowed
    from podthaw_cli.backends import node_capture
    from podthaw_cli.backends.cluster import Cluster
    from podthaw_cli.commands.capture_answers import add_answers_of_node
    from podthaw_cli.commands.suggestions import near_hint, with_hint

    cluster = Cluster(scope)
    with cluster.explaining(f"{node_capture.ROLE}, and view across the cluster"):
        if not (scope.visit or cluster.lacks_podthaw()):
            node_capture.require_the_right(cluster)
        if cluster.client.get(NODE, node) is None:
            raise UnusableInput(with_hint(f'the node "{node}" was not found', near_hint(cluster, NODE, node)))
        sidecars = if_allowed(cluster.sidecars) if scope.visit else cluster.sidecars()
        if sidecar := (sidecars or {}).get(node):
            node_capture.require_the_right(cluster)
            recording = _from_sidecar(cluster, scope, node, sidecar, samples, interval)
        elif scope.visit:
            from podthaw_cli.visit.node import visit_node

            recording = visit_node(cluster, scope, node, samples, interval)
        else:
            raise UnusableInput(
                f"no podthaw sidecar runs on {node}: add --visit, which records it with a short-lived privileged pod"
            )
        add_api_objects(recording, cluster, node)
        add_answers_of_node(recording, cluster, scope, node)
    return recording


def _cut(scope: Scope, with_logs: bool, since: str | None) -> Recording:
    from podthaw_cli.backends import open_backend
    from podthaw_cli.commands.capture_answers import cut_recording

    return cut_recording(open_backend(scope), scope, with_logs, since)


def _stripped(recording: Recording) -> Recording:
    if recording.answers and recording.answers.cut.namespace:  # cut anew, which notes what goes with its logs
        from podthaw_cli.backends.answers import AnsweredReplay
        from podthaw_cli.commands.capture_answers import cut_recording

        stripped = cut_recording(AnsweredReplay(recording, Scope()), Scope(), with_logs=False, since=None)
        stripped.history = recording.history
        return stripped
    _strip_samples(recording)
    if recording.answers:
        recording.answers_document = redacted(recording.answers, with_logs=False)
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
    with_logs: bool,
) -> None:
    is_cut = bool(scope.namespace or scope.words)
    if is_cut and (here or scope.root != "/"):
        raise UnusableInput(
            "this machine's pods have no names or namespaces: record it whole, or leave out --local and --root"
        )
    if with_logs and not is_cut:
        raise UnusableInput("--logs needs -n or a workload: a whole node's recording never holds a container's log")
    if scope.visit and not (from_node or is_cut):
        raise UnusableInput("--visit needs to know where to go: give --node, -n or a workload")
    if since and not (from_node or is_cut):
        raise UnusableInput("--since needs --node or -n, since only a sidecar has a history")
    if not is_cut and [bool(from_node), here, original is not None].count(True) > 1:
        raise UnusableInput("give only one of --node, --local and --from")
    to_stdout = str(path) == "-"
    if to_stdout and sys.stdout.isatty():
        raise UnusableInput("a recording is binary: redirect it, or give a path")
    if not to_stdout:
        archive.require_free(path)
    if is_cut:
        recording = _cut(replace(scope, node=from_node, recording=original), with_logs, since)
        _write(recording, path)
    elif original is not None:
        recording = _stripped(unpack_recording(archive.read_files(original), archive.name_of(original)))
        notify(*(f"Left out: {reason}." for reason in recording.unread[:20]))
        _write(recording, path)
    elif from_node:
        history = _history_of(scope, from_node, since) if since else None
        recording = _from_node(scope, from_node, samples, interval)
        recording.history = history
        _write(recording, path)
    else:
        with _cap_memory_within_cgroup():
            recording = Recording(record_node(LiveTree(scope.root), samples, interval))
            _write(recording, path)
    if to_stdout:
        return
    if output:
        print_document({"path": str(path), "samples": len(recording.samples)}, output)
    elif recording.answers and recording.answers.cut.namespace:
        logs = "with the logs that why read: look through them before you share it" if with_logs else "without logs"
        notify(f"Wrote {recording.answers.cut} ({count(len(recording.pods or ()), 'pod')}) to {path}, {logs}.")
    else:
        notify(f"Wrote {count(len(recording.samples), 'sample')} to {path}.")
