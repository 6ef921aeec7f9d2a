"""The rule for a task that waits in the kernel for a filesystem or a device: BlockedIO."""

from podthaw.api.stuck import Action, Cause, MountEvidence, Stage
from podthaw.bundle.case import Case, name_processes, pod_values
from podthaw.explain.finding import Finding
from podthaw.explain.kernel_waits import Blockage, blockage_of
from podthaw.explain.terminating.disks import device_trouble
from podthaw.explain.terminating.reports import kernel_quotes
from podthaw.explain.terminating.steps import RELEASE_COMMAND, SOME_MOUNT, NextStep, on_the_node, stuck_because
from podthaw.explain.terminating.suggestions import on_a_mount, other_users
from podthaw.node import mount_paths
from podthaw.node.waits import WAITS, WaitKind
from podthaw.quotes import gist
from podthaw.remedy.model import DeviceTarget, MountTarget, Remedy
from podthaw.text import capitalised, listing

_FORCE_UNMOUNT = (
    f"Failing that: {on_the_node('umount -f {mount}')}. This destroys unwritten data for every user of that mount."
)
_KERNEL_LOG = on_the_node("dmesg")
_NFS = NextStep("NFS", f"Bring the NFS server {{server}} back, which destroys nothing. {_FORCE_UNMOUNT}")
_CIFS = NextStep("CIFS", f"Bring the SMB server {{server}} back, which destroys nothing. {_FORCE_UNMOUNT}")
_CEPH = NextStep(
    "Ceph",
    f"Restore the connection to Ceph, which destroys nothing. {_FORCE_UNMOUNT} It also shuts the filesystem down for "
    "every pod that shares it, even after Ceph is back, until each is recreated.",
)
_FUSE = NextStep(
    "FUSE",
    f"Abort the FUSE connection: {RELEASE_COMMAND}. This destroys unwritten data, and breaks the mount for all its users.",
)
_SOME_FUSE = NextStep(
    "SomeFuse",
    f"Find out which of the servers hangs, and give its mount to {RELEASE_COMMAND} with `--target`, which aborts that "
    "connection. This destroys unwritten data, and breaks the mount for all its users.",
)
_FROZEN_FILESYSTEM = NextStep(
    "FrozenFilesystem", f"Unfreeze it: {RELEASE_COMMAND}. This destroys any snapshot that is being taken of it."
)
_SUSPENDED_DEVICE = NextStep(
    "SuspendedDevice",
    f"Resume it: {RELEASE_COMMAND}. This can destroy the snapshot or resize for which it was suspended.",
)
_SOME_SUSPENDED_DEVICE = NextStep(
    "SomeSuspendedDevice",
    f"Make sure that the pod uses that device, then: {on_the_node('dmsetup resume {device}')}. "
    "This can destroy the snapshot or resize for which it was suspended.",
)
_BLOCK_DEVICE = NextStep(
    "BlockDevice",
    f"Look for I/O errors on {{device}} in {_KERNEL_LOG}, and restore the path to the storage. This destroys nothing.",
)
_LOST_DEVICE = NextStep(
    "LostDevice",
    "Attach {device} to {node} again, or restore the way to it, which destroys nothing. If the task still waits then, "
    "drain and reboot the node, which destroys the work of every pod on it.",
)
_GPU = NextStep("GPU", "Drain and reboot {node}. This destroys the work of every pod on it.")
_UNKNOWN_WAIT = NextStep(
    "UnknownWait",
    f"Read the stack in the evidence, and {_KERNEL_LOG}, which destroys nothing. "
    "If the wait never ends, only a reboot frees the task.",
)
_FILESYSTEM = NextStep(
    "Filesystem", f"Restore the way from {{node}} to {{server}}, which destroys nothing. {_FORCE_UNMOUNT}"
)
_VIRTIOFS = NextStep(
    "Virtiofs",
    "Restore the virtiofs server that shares {server}, which runs on the machine that hosts {node}. That destroys "
    "nothing. Failing that, restart {node} from that machine, which destroys the work of every pod on it.",
)
_TUNNEL = NextStep(
    "Tunnel",
    "Restart the CSI driver's node plugin, which is among `kubectl get pods -A -o wide --field-selector "
    "spec.nodeName={node}`, and check its way to the storage. That interrupts the node's other mounts of this "
    "driver, and destroys nothing.",
)
_NAMED_TUNNEL = NextStep(
    "NamedTunnel",
    "Restart the CSI driver's node plugin: `kubectl delete pod {other_pod} -n {other_namespace}`, and check its way "
    "to the storage. That interrupts the node's other mounts of this driver, and destroys nothing.",
)
_SOME_EXPORT = NextStep("SomeExport", "Bring the server {server} back, which destroys nothing.")
_SOME_FROZEN_FILESYSTEM = NextStep(
    "SomeFrozenFilesystem",
    f"Give each mount that the summary names to {RELEASE_COMMAND} with `--target`, which unfreezes it, and fails on one that "
    "is not frozen. This destroys any snapshot that is being taken of it.",
)


_STEP_BY_WAIT = {step.name: step for step in (_NFS, _CIFS, _CEPH, _FUSE, _FROZEN_FILESYSTEM, _BLOCK_DEVICE, _GPU)}


def _suggest_remedies(case: Case, wait: WaitKind, suspects: list[MountEvidence]) -> list[Remedy]:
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


def _on_a_suspended_device(case: Case, blockage: Blockage, waiting: str) -> Finding:
    """A device that is not seen to lie below one of the pod's filesystems is named, but gets no remedy."""
    named = blockage.suspended
    summary = f"{capitalised(blockage.waiting_for)} {waiting}"
    if not blockage.is_seen_below:
        step = _SOME_SUSPENDED_DEVICE if len(named) == 1 else SOME_MOUNT
        return stuck_because(
            case, Cause.BLOCKED_IO, "BlockDevice", summary, Stage.STOP, step, values={"device": named[0]}
        )
    resumes = [Remedy(Action.RESUME_DEVICE, DeviceTarget(name), other_users(case, name)) for name in named]
    return stuck_because(
        case,
        Cause.BLOCKED_IO,
        "BlockDevice",
        summary,
        Stage.STOP,
        _SUSPENDED_DEVICE,
        values={"target": named[0]},
        suggested=resumes,
    )


def _on_one_mount(case: Case, wait: WaitKind, mount: MountEvidence, summary: str) -> Finding:
    server = mount_paths.server_of(mount)
    if mount_paths.is_tunnel(mount):
        summary += f" The server on {server} is not the storage itself, but the CSI driver's own tunnel to it."
        if (driver := case.driver_of(mount)) and driver.pod:
            return stuck_because(
                case, Cause.BLOCKED_IO, wait.blocker, summary, Stage.STOP, _NAMED_TUNNEL, values=pod_values(driver.pod)
            )
        return stuck_because(
            case, Cause.BLOCKED_IO, wait.blocker, summary, Stage.STOP, _TUNNEL if case.pod else SOME_MOUNT
        )
    values = {"mount": mount.path, "server": server or mount.source, "device": mount.source}
    if mount.type == "virtiofs":
        step = _VIRTIOFS
    elif wait.blocker == "BlockDevice" and (trouble := device_trouble(case, mount)[0]):
        summary = f"The device {mount.source} {trouble}. {summary}"
        step = _LOST_DEVICE
    elif wait in WAITS:
        step = _STEP_BY_WAIT[wait.blocker]
    else:
        step = _FILESYSTEM
    return stuck_because(
        case,
        Cause.BLOCKED_IO,
        wait.blocker,
        summary,
        Stage.STOP,
        step,
        values=values,
        shared_by=server,
        suggested=_suggest_remedies(case, wait, [mount]),
    )


def blocked_io(case: Case) -> Finding | None:
    """A task waits in the kernel for a filesystem or a device."""
    if (blockage := blockage_of(case)) is None:
        return None
    wait, suspects, first = blockage.wait, blockage.mounts, blockage.tasks[0]
    errors = [said for said in kernel_quotes(case) if not said.text.startswith("INFO: task")]
    waiting = f"keeps {name_processes(blockage.tasks)} waiting in {blockage.function}."
    logged = f" The kernel logged: {gist(errors[0], 200)}" if errors else ""
    if wait is None:
        module = f" Its stack passes through the module {listing(first.modules, 2)}." if first.modules else ""
        return stuck_because(
            case, Cause.BLOCKED_IO, "Unknown", f"The kernel {waiting}{module}{logged}", Stage.STOP, _UNKNOWN_WAIT
        )
    # A device that is suspended elsewhere on the node is a guess, and a failed one below the pod is not.
    if blockage.suspended and (blockage.is_seen_below or not any(mount.fault for mount in suspects)):
        return _on_a_suspended_device(case, blockage, waiting)
    named = " or ".join(f"{mount.source} on {mount.path}" for mount in suspects[:3])
    what = blockage._replace(suspended=[]).waiting_for
    if named:
        what += f" ({named})"
    summary = f"{capitalised(what)} {waiting}{logged}"
    if len(suspects) == 1:
        return _on_one_mount(case, wait, suspects[0], summary)
    if server := blockage.server:
        return stuck_because(
            case,
            Cause.BLOCKED_IO,
            wait.blocker,
            summary,
            Stage.STOP,
            _SOME_EXPORT,
            values={"server": server},
            shared_by=server,
        )
    if candidates := _suggest_remedies(case, wait, suspects):
        step = _SOME_FUSE if wait.blocker == "FUSE" else _SOME_FROZEN_FILESYSTEM
        return stuck_because(case, Cause.BLOCKED_IO, wait.blocker, summary, Stage.STOP, step, suggested=candidates)
    return stuck_because(case, Cause.BLOCKED_IO, wait.blocker, summary, Stage.STOP, _GPU if wait.spins else SOME_MOUNT)
