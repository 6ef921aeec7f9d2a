"""BlockedIO: a task waits in the kernel for a filesystem or a device."""

from podthaw.api.stuck import MountEvidence, Stage, TaskEvidence
from podthaw.rules.stuck.case import Case, Finding, name_processes
from podthaw.rules.waits import WaitKind, starved_of_memory, wait_of

STEPS = {
    "NFS": (
        "Bring the NFS server {server} back, which destroys nothing. Failing that, on {node}: `umount -f {mount}`. "
        "This destroys unwritten data for every user of that mount."
    ),
    "CIFS": (
        "Bring the SMB server {server} back, which destroys nothing. Failing that, on {node}: `umount -f {mount}`. "
        "This destroys unwritten data for every user of that mount."
    ),
    "Ceph": (
        "Restore the connection to Ceph, which destroys nothing. Failing that, on {node}: `umount -f {mount}`. "
        "This destroys unwritten data for every user of that mount."
    ),
    "FUSE": (
        "On {node}: `echo 1 > /sys/fs/fuse/connections/{connection}/abort`. "
        "This destroys unwritten data, and breaks the mount for all its users."
    ),
    "FrozenFilesystem": "On {node}: `fsfreeze --unfreeze {mount}`. This destroys any snapshot that is being taken of it.",
    "SuspendedDevice": (
        "On {node}: `dmsetup resume {device}`. This can destroy the snapshot or resize for which it was suspended."
    ),
    "BlockDevice": (
        "Look for I/O errors on {device} with `dmesg` on {node}, and restore the path to the storage. "
        "This destroys nothing."
    ),
    "GPU": "Drain and reboot {node}. This destroys the work of every pod on it.",
    "UnknownWait": (
        "Read the stack in the evidence and `dmesg` on {node}, which destroys nothing. "
        "If the wait never ends, only a reboot frees the task."
    ),
}


def _blocked(case: Case, task: TaskEvidence) -> bool:
    wait = wait_of(task.wchan, task.stack)
    if not task.steady or task.state in "ZXtT":
        return False
    if wait and wait.spins:
        return task.state != "S" or bool(task.kill_pending)
    # A task that ran in between is doing ordinary I/O, unless it keeps retrying while it should be dying.
    if task.ran and not task.kill_pending:
        return False
    if wait:
        return task.state == "D" or (task.state == "S" and wait.blocker != "BlockDevice")
    explained = task.core_dumping or starved_of_memory(task.wchan, task.stack) or case.held_by_freezer(task)
    return task.state == "D" and not explained


def _suspects(case: Case, wait: WaitKind) -> list[MountEvidence]:
    mounts = case.evidence.mounts if case.evidence else []
    fitting = {m.device: m for m in reversed(mounts) if wait.filesystems and m.type.startswith(wait.filesystems)}
    # Every pod sees the node's own disk through /etc/hosts; were that blocked, the node would be too.
    return [m for m in reversed(fitting.values()) if m.path not in ("/", "/var", "/var/lib", "/var/lib/kubelet")]


def blocked_io(case: Case) -> Finding | None:
    blocked = [task for task in case.tasks if _blocked(case, task)]
    if not blocked or case.evidence is None:
        return None
    wait = next(filter(None, (wait_of(task.wchan, task.stack) for task in blocked)), None)
    blocked = [task for task in blocked if wait_of(task.wchan, task.stack) is wait]
    who, where = name_processes(blocked), blocked[0].wchan or next(iter(blocked[0].stack), "an unknown function")
    if wait is None:
        return Finding("Unknown", f"The kernel keeps {who} waiting in {where}.", Stage.STOP, "UnknownWait")
    suspects, suspended = _suspects(case, wait), case.evidence.suspended_devices
    if wait.blocker == "BlockDevice" and suspended:
        ours = [name for name in suspended if any(mount.source.endswith(f"/{name}") for mount in suspects)] or suspended
        summary = f"The suspended block device {' or '.join(ours)} keeps {who} waiting in {where}."
        return Finding(
            wait.blocker, summary, Stage.STOP, "SuspendedDevice", {"device": ours[0]} if len(ours) == 1 else {}
        )
    mounts = " or ".join(f"{mount.source} on {mount.path}" for mount in suspects[:3])
    summary = f"{wait.waiting_for[0].upper()}{wait.waiting_for[1:]}{f' ({mounts})' if mounts else ''} keeps {who} waiting in {where}."
    if len(suspects) != 1:
        return Finding(wait.blocker, summary, Stage.STOP, wait.blocker)
    mount = suspects[0]
    server = mount.source.lstrip("/").partition("/")[0].rstrip(":") or mount.source
    values = {
        "mount": mount.path,
        "connection": mount.device.partition(":")[2],
        "server": server,
        "device": mount.source,
    }
    remote = wait.blocker in ("NFS", "CIFS", "Ceph")
    return Finding(wait.blocker, summary, Stage.STOP, wait.blocker, values, server if remote else None)
