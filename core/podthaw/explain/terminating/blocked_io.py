"""BlockedIO: a task waits in the kernel for a filesystem or a device."""

from podthaw.api.stuck import Action, Cause, MountEvidence, Stage, TaskEvidence
from podthaw.bundle.case import Case, name_processes, pod_values
from podthaw.explain.finding import Finding
from podthaw.explain.terminating.clues import (
    known_wait,
)
from podthaw.explain.terminating.reports import kernel_quotes
from podthaw.explain.terminating.steps import RELEASE, SOME_MOUNT, Step, on_the_node, stuck_because
from podthaw.explain.terminating.suggestions import on_a_mount, other_users, sharing_of
from podthaw.node import mount_paths
from podthaw.node.waits import WAITS, WaitKind, awaits_its_namespace, in_the_refrigerator, starved_of_memory
from podthaw.quotes import gist
from podthaw.remedy.model import DeviceTarget, MountTarget, Remedy
from podthaw.text import listing

_FORCE_IT = (
    f"Failing that: {on_the_node('umount -f {mount}')}. This destroys unwritten data for every user of that mount."
)
_KERNEL_LOG = on_the_node("dmesg")
_NFS = Step("NFS", f"Bring the NFS server {{server}} back, which destroys nothing. {_FORCE_IT}")
_CIFS = Step("CIFS", f"Bring the SMB server {{server}} back, which destroys nothing. {_FORCE_IT}")
_CEPH = Step(
    "Ceph",
    f"Restore the connection to Ceph, which destroys nothing. {_FORCE_IT} It also shuts the filesystem down for "
    "every pod that shares it, even after Ceph is back, until each is recreated.",
)
_FUSE = Step(
    "FUSE",
    f"Abort the FUSE connection: {RELEASE}. This destroys unwritten data, and breaks the mount for all its users.",
)
_SOME_FUSE = Step(
    "SomeFuse",
    f"Find out which of the servers hangs, and give its mount to {RELEASE} with `--target`, which aborts that "
    "connection. This destroys unwritten data, and breaks the mount for all its users.",
)
_FROZEN_FILESYSTEM = Step(
    "FrozenFilesystem", f"Unfreeze it: {RELEASE}. This destroys any snapshot that is being taken of it."
)
_SUSPENDED_DEVICE = Step(
    "SuspendedDevice", f"Resume it: {RELEASE}. This can destroy the snapshot or resize for which it was suspended."
)
_SOME_SUSPENDED_DEVICE = Step(
    "SomeSuspendedDevice",
    f"Make sure that the pod uses that device, then: {on_the_node('dmsetup resume {device}')}. "
    "This can destroy the snapshot or resize for which it was suspended.",
)
_BLOCK_DEVICE = Step(
    "BlockDevice",
    f"Look for I/O errors on {{device}} in {_KERNEL_LOG}, and restore the path to the storage. This destroys nothing.",
)
_GPU = Step("GPU", "Drain and reboot {node}. This destroys the work of every pod on it.")
_UNKNOWN_WAIT = Step(
    "UnknownWait",
    f"Read the stack in the evidence, and {_KERNEL_LOG}, which destroys nothing. "
    "If the wait never ends, only a reboot frees the task.",
)
_FILESYSTEM = Step("Filesystem", f"Restore the way from {{node}} to {{server}}, which destroys nothing. {_FORCE_IT}")
_VIRTIOFS = Step(
    "Virtiofs",
    "Restore the virtiofs server that shares {server}, which runs on the machine that hosts {node}. That destroys "
    "nothing. Failing that, restart {node} from that machine, which destroys the work of every pod on it.",
)
_TUNNEL = Step(
    "Tunnel",
    "Restart the CSI driver's node plugin, which is among `kubectl get pods -A -o wide --field-selector "
    "spec.nodeName={node}`, and check its way to the storage. That interrupts the node's other mounts of this "
    "driver, and destroys nothing.",
)
_NAMED_TUNNEL = Step(
    "NamedTunnel",
    "Restart the CSI driver's node plugin: `kubectl delete pod {other_pod} -n {other_namespace}`, and check its way "
    "to the storage. That interrupts the node's other mounts of this driver, and destroys nothing.",
)
_SOME_EXPORT = Step("SomeExport", "Bring the server {server} back, which destroys nothing.")
_SOME_FROZEN_FILESYSTEM = Step(
    "SomeFrozenFilesystem",
    f"Give each mount that the summary names to {RELEASE} with `--target`, which unfreezes it, and fails on one that "
    "is not frozen. This destroys any snapshot that is being taken of it.",
)


_BY_WAIT = {step.name: step for step in (_NFS, _CIFS, _CEPH, _FUSE, _FROZEN_FILESYSTEM, _BLOCK_DEVICE, _GPU)}


def _blocked(case: Case, task: TaskEvidence) -> bool:
    wait = known_wait(case, task)
    if not task.steady or task.state in "ZXtT" or awaits_its_namespace(task.wchan, task.stack):
        return False
    if wait and wait.spins:
        return task.state != "S" or bool(task.kill_pending)
    # A task that ran in between is doing ordinary I/O, unless it keeps retrying while it should be dying.
    if task.ran and not task.kill_pending:
        return False
    if wait:
        return task.state == "D" or (task.state == "S" and wait.blocker != "BlockDevice")
    frozen = case.held_by_freezer(task) or in_the_refrigerator(task.wchan, task.stack)
    dumping = task.core_dumping or any(other.core_dumping for other in case.tasks if other.pid == task.pid)
    return task.state == "D" and not (dumping or frozen or starved_of_memory(task.wchan, task.stack))


def _suspects(case: Case, wait: WaitKind) -> list[MountEvidence]:
    everything = case.evidence.mounts if case.evidence else []
    fitting = {m.device: m for m in reversed(everything) if wait.filesystems and m.type.startswith(wait.filesystems)}
    # Every pod sees the node's own disk through /etc/hosts; were that blocked, the node would be too.
    found = [mount for mount in reversed(fitting.values()) if mount.path not in mount_paths.NODE_FOLDERS]
    return [mount for mount in found if not mount.node_disk] or found


def _has_open_requests(case: Case, mount: MountEvidence) -> bool:
    """A FUSE connection with none is not the one that hangs, whatever else the pod can see."""
    sharing = sharing_of(case, mount.device)
    return sharing is None or sharing.waiting_requests != 0


def _offers(case: Case, wait: WaitKind, suspects: list[MountEvidence]) -> list[Remedy]:
    if wait.blocker == "FrozenFilesystem":
        return [
            on_a_mount(case, Action.UNFREEZE_FILESYSTEM, mount, MountTarget(mount.path, mount.device))
            for mount in suspects[:3]
        ]
    with_a_connection = [mount for mount in suspects if wait.blocker == "FUSE" and mount.type.startswith("fuse")]
    return [
        on_a_mount(
            case, Action.ABORT_FUSE, mount, MountTarget(mount.path, mount.device, mount_paths.fuse_connection(mount))
        )
        for mount in with_a_connection[:3]
    ]


def _suspended_below(case: Case, suspects: list[MountEvidence], suspended: list[str]) -> list[str]:
    return [
        name
        for name in suspended
        if sharing_of(case, name) or any(mount.source.endswith(f"/{name}") for mount in suspects)
    ]


def _suspended(case: Case, ours: list[str], suspended: list[str], waiting: str) -> Finding:
    """A device that is not seen to lie under one of the pod's filesystems is named, and not offered."""
    named = ours or suspended
    summary = f"The suspended block device {' or '.join(named)} {waiting}"
    if not ours:
        step = _SOME_SUSPENDED_DEVICE if len(named) == 1 else SOME_MOUNT
        return stuck_because(case, Cause.BLOCKED_IO, "BlockDevice", summary, Stage.STOP, step, {"device": named[0]})
    resumes = [Remedy(Action.RESUME_DEVICE, DeviceTarget(name), other_users(case, name)) for name in ours]
    return stuck_because(
        case,
        Cause.BLOCKED_IO,
        "BlockDevice",
        summary,
        Stage.STOP,
        _SUSPENDED_DEVICE,
        {"target": ours[0]},
        suggested=resumes,
    )


def _on_one_mount(case: Case, wait: WaitKind, mount: MountEvidence, summary: str) -> Finding:
    server = mount_paths.server_of(mount)
    if mount_paths.is_tunnel(mount):
        summary += f" The server on {server} is not the storage itself, but the CSI driver's own tunnel to it."
        if (driver := case.driver_of(mount)) and driver.pod:
            return stuck_because(
                case, Cause.BLOCKED_IO, wait.blocker, summary, Stage.STOP, _NAMED_TUNNEL, pod_values(driver.pod)
            )
        return stuck_because(
            case, Cause.BLOCKED_IO, wait.blocker, summary, Stage.STOP, _TUNNEL if case.pod else SOME_MOUNT
        )
    values = {"mount": mount.path, "server": server or mount.source, "device": mount.source}
    step = _VIRTIOFS if mount.type == "virtiofs" else _BY_WAIT[wait.blocker] if wait in WAITS else _FILESYSTEM
    return stuck_because(
        case,
        Cause.BLOCKED_IO,
        wait.blocker,
        summary,
        Stage.STOP,
        step,
        values,
        server,
        suggested=_offers(case, wait, [mount]),
    )


def blocked_io(case: Case) -> Finding | None:
    blocked = [task for task in case.tasks if _blocked(case, task)]
    if not blocked or case.evidence is None:
        return None
    wait = next(filter(None, (known_wait(case, task) for task in blocked)), None)
    blocked = [task for task in blocked if known_wait(case, task) == wait]
    first, errors = blocked[0], [said for said in kernel_quotes(case) if not said.text.startswith("INFO: task")]
    where = first.wchan or next(iter(first.stack), "an unknown function")
    waiting = f"keeps {name_processes(blocked)} waiting in {where}."
    logged = f" The kernel logged: {gist(errors[0], 200)}" if errors else ""
    if wait is None:
        module = f" Its stack passes through the module {listing(first.modules, 2)}." if first.modules else ""
        return stuck_because(
            case, Cause.BLOCKED_IO, "Unknown", f"The kernel {waiting}{module}{logged}", Stage.STOP, _UNKNOWN_WAIT
        )
    suspects = [mount for mount in _suspects(case, wait) if _has_open_requests(case, mount)]
    suspended = case.evidence.suspended_devices
    ours = _suspended_below(case, suspects, suspended)
    # Suspending a device freezes its filesystem too, and resuming it undoes both.
    if (wait.blocker == "BlockDevice" and suspended) or (wait.blocker == "FrozenFilesystem" and ours):
        return _suspended(case, ours, suspended, waiting)
    named = " or ".join(f"{mount.source} on {mount.path}" for mount in suspects[:3])
    what = "a virtiofs server" if suspects and all(m.type == "virtiofs" for m in suspects) else wait.waiting_for
    summary = f"{what[0].upper()}{what[1:]}{f' ({named})' if named else ''} {waiting}{logged}"
    if len(suspects) == 1:
        return _on_one_mount(case, wait, suspects[0], summary)
    servers = {None if mount_paths.is_tunnel(mount) else mount_paths.server_of(mount) for mount in suspects}
    if len(servers) == 1 and (server := servers.pop()):
        return stuck_because(
            case, Cause.BLOCKED_IO, wait.blocker, summary, Stage.STOP, _SOME_EXPORT, {"server": server}, server
        )
    if candidates := _offers(case, wait, suspects):
        step = _SOME_FUSE if wait.blocker == "FUSE" else _SOME_FROZEN_FILESYSTEM
        return stuck_because(case, Cause.BLOCKED_IO, wait.blocker, summary, Stage.STOP, step, suggested=candidates)
    return stuck_because(case, Cause.BLOCKED_IO, wait.blocker, summary, Stage.STOP, _GPU if wait.spins else SOME_MOUNT)
