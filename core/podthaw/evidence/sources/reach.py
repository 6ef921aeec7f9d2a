"""Whom a remedy would reach: the pods that share a filesystem, and where a tracer belongs."""

from msgspec.structs import replace

from podthaw.api.findings import Sharing, Tracer
from podthaw.api.record import Record
from podthaw.api.stuck import Evidence, MountEvidence
from podthaw.evidence.source import EvidenceSource, Subject, Subjects
from podthaw.kernel import parse
from podthaw.kernel.sharing import devices_on, mounted_devices
from podthaw.kernel.tasks import home_of_process, read_status
from podthaw.kernel.tree import LiveTree, Tree
from podthaw.node.root import node_root
from podthaw.rules.stuck import mounts
from podthaw.rules.text import clip
from podthaw.rules.waits import wait_of

_MOST_TRACERS = 4
_MOST_PODS = 500  # a list is never cut, so a longer one counts as unknown


class Reach(Record):
    sharing: list[Sharing] = []
    tracers: list[Tracer] = []


def _candidates(seen: Evidence) -> list[MountEvidence]:
    """The filesystems that a remedy could act on."""
    waits = {wait for task in seen.tasks if (wait := wait_of(task.wchan, task.stack))}
    waited_for = tuple(kind for wait in waits for kind in wait.filesystems)
    return [m for m in seen.mounts if not m.node_disk and (m.type.startswith(waited_for) or mounts.server_of(m))]


def _waiting_requests(tree: Tree, mount: MountEvidence) -> int | None:
    if not mount.type.startswith("fuse"):
        return None
    node = LiveTree(node_root(tree.prefix))
    return parse.number(node.read(f"{mounts.FUSE_CONNECTIONS}/{mounts.fuse_connection(mount)}/waiting"))


def _sharing(tree: Tree, subject: Subject, used: dict[str, set[str]] | None) -> list[Sharing]:
    def others(devices: set[str]) -> list[str] | None:
        uids = sorted(uid for uid, theirs in (used or {}).items() if uid != subject.cgroup_uid and theirs & devices)
        return None if used is None or len(uids) > _MOST_PODS else uids

    own = {mount.device: mount for mount in _candidates(subject.seen)}
    found = [Sharing(device, others({device}), _waiting_requests(tree, mount)) for device, mount in own.items()]
    stacks = {name: devices_on(tree, name) for name in subject.seen.suspended_devices}
    return found + [Sharing(name, others(devices)) for name, devices in stacks.items() if devices & own.keys()]


def _tracers(tree: Tree, seen: Evidence) -> list[Tracer]:
    found = []
    for tid in sorted({task.tracer.pid for task in seen.tasks if task.tracer})[:_MOST_TRACERS]:
        thread = read_status(tree, tid, tid)
        if thread and (process := read_status(tree, pid := thread.pid or tid, pid)):
            found.append(Tracer(tid, pid, clip(process.command, 64), *home_of_process(tree, pid)))
    return found


def _read(tree: Tree, subjects: Subjects) -> dict[str, Reach]:
    live = LiveTree(tree.prefix)  # other pods' mount tables stay out of a recording
    daemons = {daemon.pid for subject in subjects.values() for daemon in subject.seen.daemons}
    used = mounted_devices(live, daemons) if any(_candidates(subject.seen) for subject in subjects.values()) else None
    found = {key: Reach(_sharing(live, s, used), _tracers(live, s.seen)) for key, s in subjects.items()}
    return {key: reach for key, reach in found.items() if reach.sharing or reach.tracers}


def _summarise(before: Reach | None, after: Reach, subject: Subject) -> Evidence:
    sharing = [
        replace(entry, pods=entry.pods and sorted(subject.pod_names(uid) or uid for uid in entry.pods))
        for entry in after.sharing
    ]
    tracers = [replace(tracer, pod=tracer.pod_uid and subject.pod_names(tracer.pod_uid)) for tracer in after.tracers]
    return Evidence("", complete=True, sharing=sharing, tracers=tracers)


SOURCE = EvidenceSource("reach", _read, _summarise, recorded_as=Reach, builds_on=("kernel",), proves_absence=False)
