"""The sources of evidence about a stuck pod. To add one, write its two functions and list it in `SOURCES`.

    kernel    cgroups, tasks, stacks and mounts
    kubelet   for how many seconds a live kubelet has known of the pod's deletion, by its Lease
    runtime   the container runtime's sandboxes and containers, over CRI
    logs      errors in the logs of the kubelet, the runtime and the kernel
    holders   who keeps a mount busy, once the pod's own tasks no longer do
    plugins   which processes of the CSI, CNI and DRA plugins' pods do not get on, once the pod's own tasks are gone
    node      what the node's own checks find
    reach     whom a remedy would affect: the pods that share a filesystem, and where a tracer belongs

`from_node` reads them, and folds their parts into one Evidence.
"""

import os
import time
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any, Generic, NamedTuple, TypeVar

from msgspec.structs import replace

from podthaw.api.evidence import Holder, NodeFault, PluginProcess, Sharing, Tracer
from podthaw.api.record import LOGS_VARIABLE, Record
from podthaw.api.stuck import Evidence, MountEvidence
from podthaw.bundle.case import Case
from podthaw.errors import first_line
from podthaw.node import fuse, logs, mount_paths
from podthaw.node.evidence import compare_samples
from podthaw.node.log_lines import (
    MAX_ERROR_LINES,
    LogEntry,
    LogLine,
    kernel_topics,
    known_kernel_lines,
    known_lines_backwards,
    quotes_about,
)
from podthaw.node.mounts import devices_on, find_holders, mounted_devices
from podthaw.node.plugins import find_halted_plugins
from podthaw.node.pool import DeadlinePool
from podthaw.node.roles import correct_sandbox_flags
from podthaw.node.runtime import PodInRuntime, RuntimeSample, read_runtime
from podthaw.node.teardown import StateReader
from podthaw.node.threads import read_status, unit_or_pod_of
from podthaw.node.tree import LiveTree, Tree, node_root
from podthaw.node.waits import wait_of
from podthaw.reading import Reading, Unread
from podthaw.text import clip, short_id
from podthaw.usage.samples import PodState

Observed = TypeVar("Observed")

WHOLE_NODE = "*"  # the key of a reading that stands for every pod with none of its own

_MAX_HOLDERS = 8

_LOGS_SECONDS = 4
_logs_pool = DeadlinePool(4)

_MAX_TRACERS = 4
_MAX_SHARING_PODS = 500  # the list is never cut, so a longer one counts as unknown

_MAX_RUNTIME_OBJECTS = 16


class PodOfInterest(NamedTuple):
    """A pod that the sources are asked about."""

    cgroup_uid: str
    container_names: Mapping[str, str]  # by the runtime's ID
    full_name: str | None = None
    pod_names: Callable[[str], str | None] = lambda uid: None  # of the node's other pods
    seen: Evidence = Evidence("", complete=False)  # so far, for a source that builds on others
    kubelet_is_done: bool = False  # then only finalizers keep it, and no error in a log applies any more


PodsOfInterest = Mapping[str, PodOfInterest]


@dataclass(frozen=True)
class EvidenceSource(Generic[Observed]):
    name: str
    read: Callable[[Tree, PodsOfInterest], Mapping[str, Observed]]
    """Takes one sample, with the same keys as the subjects. It may leave pods out, and raises OSError if it fails."""
    summarise: Callable[[Observed | None, Observed, PodOfInterest], Evidence]
    """Takes the earlier sample, if there is one, and the last. It is pure, and sets only this source's own fields."""
    recorded_as: type[Observed] | None = None
    """The type of a reading that does not come from the tree's files, and so is recorded as JSON."""
    builds_on: tuple[str, ...] = ()
    """The sources whose evidence it needs. Such a source is read only in the last sample, and not for a frozen pod."""
    proves_absence: bool = True
    """Whether force deletion can be Safe only if this source did not fail."""
    always_answers: bool = False
    """If so, a recording that has other sources' files and not this one's is damaged."""


class MountHolders(Record):
    found: list[Holder] = []
    finished: bool = False  # every process was read


def _read_holders(tree: Tree, subjects: PodsOfInterest) -> dict[str, MountHolders]:
    ended = {key: subject.seen for key, subject in subjects.items() if Case.of_evidence(subject.seen).no_task_left}
    held = {key: mounts for key, seen in ended.items() if (mounts := [m for m in seen.mounts if m.held])}
    if not held:
        return {}
    search = find_holders(LiveTree(tree.prefix), [mount for mounts in held.values() for mount in mounts])
    readings = {}
    for key, mounts in held.items():
        paths = {mount.path for mount in mounts}
        sandbox = {task.pid for task in ended[key].tasks}
        theirs = [holder for holder in search.holders if holder.mount in paths and holder.pid not in sandbox]
        readings[key] = MountHolders(theirs[:_MAX_HOLDERS], search.finished)
    return readings


def _summarise_holders(before: MountHolders | None, after: MountHolders, subject: PodOfInterest) -> Evidence:
    if not after.found and not after.finished:
        return Evidence("", complete=True, unasked=["some processes, of which one could hold a mount"])
    holders = [replace(holder, pod=holder.pod_uid and subject.pod_names(holder.pod_uid)) for holder in after.found]
    return Evidence("", complete=True, holders=holders)


HOLDERS_SOURCE = EvidenceSource(
    "holders", _read_holders, _summarise_holders, recorded_as=MountHolders, builds_on=("kernel",), proves_absence=False
)


def _read_kernel(tree: Tree, subjects: PodsOfInterest) -> dict[str, PodState]:
    states = StateReader(tree).read({subject.cgroup_uid: subject.container_names for subject in subjects.values()})
    return {key: states[subject.cgroup_uid] for key, subject in subjects.items()}


def _summarise_kernel(before: PodState | None, after: PodState, subject: PodOfInterest) -> Evidence:
    return compare_samples("", before, after, subject.container_names)


KERNEL_SOURCE = EvidenceSource("kernel", _read_kernel, _summarise_kernel)


def _read_kubelet(tree: Tree, subjects: PodsOfInterest) -> dict[str, int]:
    """One sample cannot tell. The sidecar, which watches the Lease, puts its own reader in this one's place."""
    return {}


def _summarise_kubelet(before: int | None, after: int, subject: PodOfInterest) -> Evidence:
    return Evidence("", complete=True, kubelet_waited_seconds=after)


KUBELET_SOURCE = EvidenceSource("kubelet", _read_kubelet, _summarise_kubelet, recorded_as=int)


def _read_node(tree: Tree, subjects: PodsOfInterest) -> dict[str, list[NodeFault]]:
    """The sidecar, which runs the node's checks, puts its own reader in this one's place."""
    return {}


def _summarise_node(before: list[NodeFault] | None, after: list[NodeFault], subject: PodOfInterest) -> Evidence:
    return Evidence("", complete=True, node_faults=after)


NODE_SOURCE = EvidenceSource("node", _read_node, _summarise_node, recorded_as=list[NodeFault], proves_absence=False)


def _awaits_a_plugin(subject: PodOfInterest) -> bool:
    return not subject.kubelet_is_done and Case.of_evidence(subject.seen).no_task_left


def _read_plugins(tree: Tree, subjects: PodsOfInterest) -> dict[str, list[PluginProcess]]:
    if not any(map(_awaits_a_plugin, subjects.values())):
        return {}
    return {WHOLE_NODE: find_halted_plugins(LiveTree(tree.prefix))}


def _summarise_plugins(
    before: list[PluginProcess] | None, after: list[PluginProcess], subject: PodOfInterest
) -> Evidence:
    halted = [replace(process, pod=subject.pod_names(process.pod_uid or "")) for process in after]
    return Evidence("", complete=True, halted_plugins=halted if _awaits_a_plugin(subject) else [])


PLUGINS_SOURCE = EvidenceSource(
    "plugins",
    _read_plugins,
    _summarise_plugins,
    recorded_as=list[PluginProcess],
    builds_on=("kernel",),
    proves_absence=False,
)


class NodeLogs(Record):
    lines: list[LogLine] = []
    unasked: list[str] = []
    daemons_read: bool = False  # the kubelet's and the runtime's logs, whole


def _daemon_logs(root: str) -> NodeLogs:
    found = [logs.journal_backwards(root), *(logs.file_backwards(root + path) for path in logs.FILES)]
    if all(entries is None for entries in found):
        raise OSError("the node has no journal and no known log file")
    is_whole = True

    def until_cut(entries: Iterator[LogEntry]) -> Iterator[LogEntry]:
        nonlocal is_whole
        try:
            yield from entries
        except logs.CutShort:
            is_whole = False

    lines = [line for entries in found if entries is not None for line in known_lines_backwards(until_cut(entries))]
    if is_whole and sum(not line.quote.incidental for line in lines) < MAX_ERROR_LINES:
        return NodeLogs(lines, daemons_read=True)
    return NodeLogs(lines, ["the older lines of the kubelet's and the runtime's logs, which are too many or too slow"])


def _kernel_logs(prefix: str) -> NodeLogs:
    return NodeLogs(known_kernel_lines(logs.read_kernel_log(f"{prefix}dev/kmsg", time.time() - time.monotonic())))


def _try_logs(what: str, read: Callable[[], NodeLogs]) -> Reading[NodeLogs]:
    try:
        return read()
    except OSError as error:
        return Unread(what, error.strerror or first_line(error))


def _read_logs(tree: Tree, subjects: PodsOfInterest) -> dict[str, NodeLogs]:
    if all(subject.kubelet_is_done for subject in subjects.values()):
        return {}
    if os.environ.get(LOGS_VARIABLE) == "off":
        return {WHOLE_NODE: NodeLogs(unasked=["the logs, since evidence.logs is off"])}
    readers = {
        "the logs of the kubelet and the runtime": partial(_daemon_logs, node_root(tree.prefix)),
        "the kernel's log": partial(_kernel_logs, tree.prefix),
    }
    jobs = {(tree.prefix, what): partial(_try_logs, what, read) for what, read in readers.items()}
    results = _logs_pool.run(jobs, _LOGS_SECONDS)
    readings = [results.get((tree.prefix, what), Unread(what, "no answer in time")) for what in readers]
    merged = NodeLogs()
    for reading in readings:
        if isinstance(reading, Unread):
            merged.unasked.append(str(reading))
        else:
            merged.lines += reading.lines
            merged.unasked += reading.unasked
            merged.daemons_read |= reading.daemons_read
    return {WHOLE_NODE: merged}


def _summarise_logs(before: NodeLogs | None, after: NodeLogs, subject: PodOfInterest) -> Evidence:
    runtime = subject.seen.runtime
    names = {subject.cgroup_uid, subject.full_name or "", *map(short_id, subject.container_names)}
    if runtime:
        names |= {found.id for found in runtime.sandboxes + runtime.containers}
    quotes = quotes_about(after.lines, kernel_topics(subject.seen)) + quotes_about(after.lines, names)
    quotes.sort(key=lambda said: said.at or "")
    logs_read = after.daemons_read or not after.unasked
    return Evidence("", complete=True, quotes=quotes, unasked=after.unasked, logs_read=logs_read)


LOGS_SOURCE = EvidenceSource(
    "logs", _read_logs, _summarise_logs, recorded_as=NodeLogs, builds_on=("kernel", "runtime"), proves_absence=False
)


class RemedyReach(Record):
    sharing: list[Sharing] = []
    tracers: list[Tracer] = []


def _candidates(seen: Evidence) -> list[MountEvidence]:
    """The filesystems that a remedy could act on."""
    waits = {wait for task in seen.tasks if (wait := wait_of(task.wchan, task.stack))}
    waited_for = tuple(kind for wait in waits for kind in wait.filesystems)
    return [m for m in seen.mounts if not m.node_disk and (m.type.startswith(waited_for) or mount_paths.server_of(m))]


def _sharing(tree: Tree, subject: PodOfInterest, used: dict[str, set[str]] | None) -> list[Sharing]:
    """`used` has each pod's devices, and is None if they could not all be read."""

    def others(devices: set[str]) -> list[str] | None:
        if used is None:
            return None
        uids = sorted(uid for uid, theirs in used.items() if uid != subject.cgroup_uid and theirs & devices)
        return uids if len(uids) <= _MAX_SHARING_PODS else None

    own = {mount.device: mount for mount in _candidates(subject.seen)}
    found = [Sharing(device, others({device}), fuse.waiting_requests(tree, mount)) for device, mount in own.items()]
    stacks = {name: devices_on(tree, name) for name in subject.seen.suspended_devices}
    return found + [Sharing(name, others(devices)) for name, devices in stacks.items() if devices & own.keys()]


def _tracers(tree: Tree, seen: Evidence) -> list[Tracer]:
    found = []
    for tid in sorted({task.tracer.pid for task in seen.tasks if task.tracer})[:_MAX_TRACERS]:
        thread = read_status(tree, tid, tid)
        if thread and (process := read_status(tree, pid := thread.pid or tid, pid)):
            found.append(Tracer(tid, pid, clip(process.command, 64), *unit_or_pod_of(tree, pid)))
    return found


def _read_reach(tree: Tree, subjects: PodsOfInterest) -> dict[str, RemedyReach]:
    live = LiveTree(tree.prefix)  # other pods' mount tables stay out of a recording
    daemons = {daemon.pid for subject in subjects.values() for daemon in subject.seen.daemons}
    used = mounted_devices(live, daemons) if any(_candidates(subject.seen) for subject in subjects.values()) else None
    found = {key: RemedyReach(_sharing(live, s, used), _tracers(live, s.seen)) for key, s in subjects.items()}
    return {key: reach for key, reach in found.items() if reach.sharing or reach.tracers}


def _summarise_reach(before: RemedyReach | None, after: RemedyReach, subject: PodOfInterest) -> Evidence:
    sharing = [
        replace(entry, pods=entry.pods and sorted(subject.pod_names(uid) or uid for uid in entry.pods))
        for entry in after.sharing
    ]
    tracers = [replace(tracer, pod=tracer.pod_uid and subject.pod_names(tracer.pod_uid)) for tracer in after.tracers]
    return Evidence("", complete=True, sharing=sharing, tracers=tracers)


REACH_SOURCE = EvidenceSource(
    "reach", _read_reach, _summarise_reach, recorded_as=RemedyReach, builds_on=("kernel",), proves_absence=False
)


def _read_runtime(tree: Tree, subjects: PodsOfInterest) -> dict[str, RuntimeSample]:
    return {WHOLE_NODE: read_runtime(node_root(tree.prefix), next(iter(subjects.values())).seen.daemons)}


def _summarise_runtime(before: RuntimeSample | None, after: RuntimeSample, subject: PodOfInterest) -> Evidence:
    pod = after.pods.get(subject.cgroup_uid) or PodInRuntime()
    sandboxes = sorted(pod.sandboxes, key=lambda sandbox: sandbox.state == "NotReady")[:_MAX_RUNTIME_OBJECTS]
    containers = sorted(pod.containers, key=lambda container: container.state == "Exited")[:_MAX_RUNTIME_OBJECTS]
    runtime = after.runtime and replace(after.runtime, sandboxes=sandboxes, containers=containers)
    tasks = correct_sandbox_flags(subject.seen.tasks, sandboxes, containers)
    return Evidence("", complete=True, tasks=tasks, runtime=runtime, unasked=[after.unasked] if after.unasked else [])


RUNTIME_SOURCE = EvidenceSource(
    "runtime", _read_runtime, _summarise_runtime, recorded_as=RuntimeSample, builds_on=("kernel",), always_answers=True
)


SOURCES: tuple[EvidenceSource[Any], ...] = (
    HOLDERS_SOURCE,
    KERNEL_SOURCE,
    KUBELET_SOURCE,
    LOGS_SOURCE,
    NODE_SOURCE,
    PLUGINS_SOURCE,
    REACH_SOURCE,
    RUNTIME_SOURCE,
)
