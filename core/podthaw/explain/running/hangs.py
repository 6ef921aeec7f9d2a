"""The conditions Hung and DeadMount, from what `node.hangs` has read. Their reasons are the keys of `hang_steps.ADVICE`."""

from podthaw.api.usage import DEAD_MOUNT, HUNG
from podthaw.bundle.case import Case
from podthaw.bundle.model import Bundle, Subject
from podthaw.explain.finding import Finding
from podthaw.explain.kernel_waits import Blockage, blockage_of
from podthaw.explain.running.hang_steps import ADVICE
from podthaw.explain.running.inputs import Results, context_of, frame_of
from podthaw.node import mount_paths
from podthaw.reading import Unread
from podthaw.text import capitalised, clip, count, duration_in_words, join_with_or, listing
from podthaw.usage.conditions import MessageContext
from podthaw.usage.hangs import Hang, HungMount, MountFault, PodMount
from podthaw.usage.processes import is_runtime_init

_MAX_FACTS_LENGTH = 700  # so that the advice still fits into the message
_SERVER_STATES = {"T": "is stopped by a signal", "t": "is stopped by a tracer", "D": "itself waits in the kernel"}
_FAULTS = {
    MountFault.DISCONNECTED: 'has lost its FUSE server, and each access fails with "Transport endpoint is not connected"',
    MountFault.STALE: 'is no longer known to its server, and each access fails with "Stale file handle"',
    MountFault.UNANSWERED: "does not answer, and whatever touches it hangs or fails",
    MountFault.SHUT_DOWN: 'was shut down, as after a disk error, and each access fails with "Input/output error"',
    MountFault.READ_ONLY: 'has become read-only, as after a disk error, and each write fails with "Read-only file system"',
}


def _finding(subject: Subject, kind: str, facts: str, reason: str, blocker: str | None, since: float) -> Finding:
    summary = f"{clip(facts, _MAX_FACTS_LENGTH)} {ADVICE[reason].brief}"
    return Finding(subject, kind, summary, reason=reason, since=since, blocker=blocker or "")


def _mount_in_words(mount: PodMount) -> str:
    """Such as "the volume data at /data (10.0.0.5:/export)"."""
    on_node = mount.on_node
    name = f" {mount.volume}" if mount.volume else ""
    place = f" at {mount.path_in_container}" if mount.path_in_container else ""
    source = f"{on_node.source} on {on_node.path}" if mount.is_on_node and not on_node.held else on_node.source
    return f"the volume{name}{place} ({source})"


def _who_waits(hang: Hang, blockage: Blockage, context: MessageContext) -> str:
    task = blockage.tasks[0]
    where = context.container_or_pod(hang.container_ids.get(task.tid))
    if is_runtime_init(task.command):
        return f"{capitalised(where)} cannot start: the runtime's {task.command} (PID {task.pid})"
    process = f"{hang.process_names.get(task.pid, task.command)} (PID {task.pid}) in {where}"
    return process if task.tid == task.pid else f"Thread {task.tid} ({task.command}) of {process}"


def _fuse_server_in_words(hang: Hang, blockage: Blockage, own_uid: str) -> str:
    devices = {mount.device for mount in blockage.mounts}
    requests = sum(entry.waiting_requests or 0 for entry in hang.evidence.sharing if entry.device in devices)
    if not requests:
        return ""
    unanswered = f"{count(requests, 'request')} unanswered"
    if (server := hang.fuse_server) is None:
        return f" The server has left {unanswered}."
    is_in_another_pod = server.pod_uid not in (None, own_uid)
    name = f"PID {server.pid} in another pod" if is_in_another_pod else f"{server.command} (PID {server.pid})"
    return f" The server, {name}, {_SERVER_STATES.get(server.state, 'is alive')} and has left {unanswered}."


def _reason_and_blocker(hang: Hang, blockage: Blockage) -> tuple[str, str | None]:
    wait, mounts = blockage.wait, blockage.mounts
    if wait is None:
        return "UnknownWait", None
    if blockage.suspended:
        return "SuspendedDevice", blockage.suspended[0]
    if wait.spins:
        return "GPU", None
    if blockage.server:
        return wait.blocker if wait.blocker in ("NFS", "CIFS", "Ceph") else "Server", blockage.server
    if len(mounts) != 1:
        return "BlockDevice" if wait.blocker == "BlockDevice" else "SomeMount", None
    [mount] = mounts
    if mount_paths.is_tunnel(mount):
        return "Tunnel", None
    if mount.type == "virtiofs":
        return "Virtiofs", mount.source
    # A path that only the container has must not go into a command for the node.
    is_on_node = all(own.is_on_node for own in hang.mounts if own.on_node is mount)
    if wait.blocker == "FUSE" or (wait.blocker == "FrozenFilesystem" and is_on_node):
        return wait.blocker, mount.path
    return ("BlockDevice", mount.source) if wait.blocker == "BlockDevice" else ("SomeMount", None)


def _hung_threads(subject: Subject, bundle: Bundle, hang: Hang, blockage: Blockage) -> Finding:
    frame = frame_of(subject, bundle)
    how_long = duration_in_words(frame.history.hangs.at - hang.since, int)
    facts = f"{_who_waits(hang, blockage, context_of(subject, bundle))} has waited {how_long} or more"
    if blockage.wait is None:
        modules = blockage.tasks[0].modules
        facts += f" in the kernel's {blockage.function}, for something that podthaw does not know."
        facts += f" Its stack passes through the module {listing(modules, 2)}." if modules else ""
    else:
        facts += f" for {blockage.waiting_for}, in {blockage.function}."
    mounts = [_mount_in_words(mount) for mount in hang.mounts if mount.on_node in blockage.mounts]
    if mounts:
        facts += f" The wait is on {join_with_or(mounts[:3])}."
    if len(blockage.tasks) > 1:
        facts += f" At least {len(blockage.tasks)} threads are in that wait."
    facts += _fuse_server_in_words(hang, blockage, frame.uid)
    return _finding(subject, HUNG, facts, *_reason_and_blocker(hang, blockage), hang.since)


def _hung_mount(subject: Subject, now: float, hung: HungMount) -> Finding:
    how_long = duration_in_words(now - hung.since, int)
    volume = f"the volume {hung.volume}" if hung.volume else "a volume"
    source = f" from {hung.server}" if hung.server else ""
    function = f" in {hung.function}" if hung.function else ""
    if hung.is_kubelet:
        facts = (
            f"The pod has no container, and a thread of the kubelet has waited {how_long} or more{function}, probably "
            f"for {volume}{source}."
        )
    else:
        facts = (
            f"The pod cannot start: {hung.command} (PID {hung.pid}) has been mounting {volume}{source} for {how_long} or more"
            f"{f', and waits{function}' if function else ''}."
        )
    if hung.server and not (mount_paths.is_loopback(hung.server) and hung.is_of_a_csi_driver):
        return _finding(subject, HUNG, facts, "MountFromServer", hung.server, hung.since)
    return _finding(subject, HUNG, facts, "Tunnel" if hung.server else "Mounting", None, hung.since)


def hung(subject: Subject, bundle: Bundle) -> Results:
    history = frame_of(subject, bundle).history
    hangs = history.hangs
    if hangs.hung_mount:
        yield _hung_mount(subject, hangs.at, hangs.hung_mount)
        return
    hang = hangs.hang
    blockage = blockage_of(Case.of_evidence(hang.evidence)) if hang else None
    if blockage and blockage.wait is None and history.frozen_since is not None:
        return  # on cgroup v1 a frozen task is in state D
    if hang and blockage:
        is_frozen = blockage.is_seen_below or (blockage.wait and blockage.wait.blocker == "FrozenFilesystem")
        if hang.is_brief and not is_frozen:
            yield Unread(HUNG, "the samples are too close together to tell a hang from a slow answer")
        else:
            yield _hung_threads(subject, bundle, hang, blockage)
    elif not hangs.threads_checked:
        yield Unread(HUNG, "not all of the pod's threads have been read")


def dead_mount(subject: Subject, bundle: Bundle) -> Results:
    hangs = frame_of(subject, bundle).history.hangs
    if not hangs.dead_mounts:
        if not hangs.mounts_checked:
            yield Unread(DEAD_MOUNT, "not all of the pod's mounts could be checked")
        return
    dead, *others = hangs.dead_mounts
    on_node = dead.mount.on_node
    facts = f"{capitalised(_mount_in_words(dead.mount))} {_FAULTS[dead.fault]}."
    if others:
        facts += f" The pod has {count(len(others), 'more dead mount')}."
    reason: str = dead.fault
    blocker = mount_paths.server_of(on_node) if ADVICE[reason].is_shared else on_node.path
    if dead.fault is MountFault.UNANSWERED and mount_paths.is_tunnel(on_node):
        reason, blocker = "Tunnel", None
    elif dead.fault is MountFault.DISCONNECTED and not dead.mount.is_on_node:
        reason, blocker = "LeftBehind", None
    yield _finding(subject, DEAD_MOUNT, facts, reason, blocker, dead.since)
