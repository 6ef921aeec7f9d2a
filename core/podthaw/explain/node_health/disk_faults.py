"""DiskFailing and FilesystemReadOnly. A device that holds none of the node's filesystems raises neither."""

from collections.abc import Iterator

from podthaw.api.evidence import Quote, QuoteSource
from podthaw.api.node_health import DISK_FAILING, FILESYSTEM_READ_ONLY, NodeFinding, PodName
from podthaw.quotes import quote
from podthaw.remedy.commands import DEBUG_PREFIX, fill
from podthaw.text import as_text, count, listing
from podthaw.usage.disks import with_claim
from podthaw.usage.hangs import MountFault
from podthaw.usage.kernel import REPORT_SECONDS, KernelFacts, TroubledFilesystem
from podthaw.usage.kernel_log import KernelReport, Kind
from podthaw.usage.node_checks import NodeScene

_PRESENT_SECONDS = 600  # after the last error
DRAIN = "`kubectl drain {node} --ignore-daemonsets`"
DMESG = f"`{DEBUG_PREFIX}dmesg`"
_REPLACE_THE_DISK = (
    f"Move the pods away with {DRAIN}, and repair the disk or replace the node. No restart of a daemon or a pod helps."
)
_REPAIR = {"xfs": "xfs_repair", "btrfs": "btrfs check", "f2fs": "fsck.f2fs"}


def quotes_of(reports: list[KernelReport], scene: NodeScene) -> list[Quote]:
    return [quote(QuoteSource.KERNEL, report.text, scene.boot_time + report.last_at) for report in reports]


def pod_list(pods: list[PodName]) -> str:
    return listing(pod.full_name for pod in pods)


def _device(name: str, facts: KernelFacts) -> str:
    return f"{as_text(facts.mapped_names[name])} ({name})" if name in facts.mapped_names else name


def _filesystem(filesystem: TroubledFilesystem, scene: NodeScene) -> str:
    if filesystem.volume is None:
        return as_text(filesystem.path)
    pod = scene.pods.get(filesystem.claimant_uid or "")
    return f"the volume {as_text(with_claim(filesystem.volume, pod))}"


def _users(filesystems: list[TroubledFilesystem], scene: NodeScene) -> list[PodName]:
    return [scene.pod_name(uid) for uid in dict.fromkeys(uid for one in filesystems for uid in one.pod_uids)]


def _who_suffers(filesystems: list[TroubledFilesystem], scene: NodeScene) -> str:
    if any(filesystem.is_node_disk for filesystem in filesystems):
        return "It is the node's own disk, so every pod can suffer."
    users = _users(filesystems, scene)
    return f"It is used by {pod_list(users)}." if users else "No pod has it mounted."


def _errors(filesystem: TroubledFilesystem, facts: KernelFacts) -> list[KernelReport]:
    """Since it was mounted. Before that, another disk can have had the name."""
    return [
        report
        for report in facts.reports
        if report.kind in (Kind.IO_ERROR, Kind.CORRUPTION)
        and report.about in (*filesystem.devices, *filesystem.redundant_devices)
        and report.last_at >= (filesystem.mounted_at or 0)
    ]


def _root_error(filesystem: TroubledFilesystem, errors: list[KernelReport]) -> KernelReport:
    """The layers above a failing device repeat its errors, so this is the lowest device's among the latest."""
    latest = max(report.last_at for report in errors)
    devices = filesystem.redundant_devices + filesystem.devices[::-1]
    recent = [report for report in errors if latest - report.last_at < _PRESENT_SECONDS]
    # What RAID or multipath has hidden comes last.
    return min(
        recent,
        key=lambda r: (r.about in filesystem.redundant_devices, r.kind is not Kind.IO_ERROR, devices.index(r.about)),
    )


def _failing(
    error: KernelReport, filesystems: list[TroubledFilesystem], facts: KernelFacts, scene: NodeScene
) -> NodeFinding:
    device = _device(error.about, facts)
    held = listing(_filesystem(filesystem, scene) for filesystem in filesystems)
    exposed = [filesystem for filesystem in filesystems if error.about in filesystem.devices]
    is_node_disk = any(filesystem.is_node_disk for filesystem in exposed)
    # A filesystem that has stopped sends its device no more writes, so silence is no sign of health.
    is_over = scene.at - error.last_at >= _PRESENT_SECONDS and not any(filesystem.fault for filesystem in exposed)
    logged = f"{count(error.lines, 'line')} in the kernel's log, the last at {scene.date(error.last_at)}"
    if not exposed:
        reason = "Degraded"
        summary = (
            f"The device {device} returned I/O errors ({logged}). It lies under {held} through RAID or multipath, "
            "which has hidden them so far."
        )
        step = "Look at `cat /proc/mdstat` or `multipath -ll` on the node, and repair or replace that disk or path."
    elif error.kind is Kind.CORRUPTION:
        reason = "Corrupt"
        summary = f"The filesystem of {held}, on {device}, reports errors in its own data ({logged})."
        step = f"Back up what can be read, stop its pods, and run `{_repair(exposed[0])}` on the unmounted device."
    else:
        is_detached = error.about in facts.detached_devices
        reason = "Detached" if is_detached else "IOErrors"
        verb = "returned" if is_over else "returns"
        what = "was detached while it was mounted" if is_detached else f"{verb} I/O errors"
        summary = f"The device {device}, which holds {held}, {what} ({logged})."
        step = (
            "Check the disk, or its state and attachment at the storage provider, and back up what can be read. "
            f"Restarting a pod does not mend it. {DMESG} has every line."
        )
    if exposed:
        summary += f" {_who_suffers(exposed, scene)} No pod is known to have caused it."
    if is_node_disk:
        step = _REPLACE_THE_DISK
    return NodeFinding(
        DISK_FAILING,
        reason,
        summary,
        fill(step, {"node": scene.name}),
        about=error.about,
        since=scene.date(error.first_at),
        warning=is_over or not exposed,
        victims=_users(exposed, scene),
        whole_node=is_node_disk,
        quotes=quotes_of([error], scene),
    )


def _repair(filesystem: TroubledFilesystem) -> str:
    return _REPAIR.get(filesystem.type, "e2fsck")


def _stopped(filesystem: TroubledFilesystem, facts: KernelFacts, scene: NodeScene) -> NodeFinding:
    own = filesystem.devices[:1]
    said = [r for r in facts.reports if r.kind in (Kind.READ_ONLY, Kind.SHUT_DOWN) and r.about in own]
    errors = _errors(filesystem, facts)
    is_shut_down = filesystem.fault is MountFault.SHUT_DOWN
    what = "has shut down" if is_shut_down else "has gone read-only"
    on = f" on {_device(own[0], facts)}" if own else ""
    if errors and (error := _root_error(filesystem, errors)).kind is Kind.IO_ERROR:
        why = f" after I/O errors of {error.about}"
    else:
        why = " after errors in its own data" if errors else ""
    summary = (
        f"The filesystem of {_filesystem(filesystem, scene)}, {filesystem.type}{on}, {what}{why}, so "
        f"{'reads and writes fail' if is_shut_down else 'every write fails'}. {_who_suffers([filesystem], scene)}"
    )
    if not (said or errors or facts.log_problem):
        summary += " The kernel's log does not say why."
    if filesystem.is_node_disk:
        step = _REPLACE_THE_DISK
    else:
        step = (
            "It stays so until it is unmounted, so restarting a container does not help. Once the device works, stop every "
            f"pod that uses it, unmount it if the kubelet does not, check it with `{_repair(filesystem)}`, and start them again."
        )
    return NodeFinding(
        FILESYSTEM_READ_ONLY,
        str(filesystem.fault),
        summary,
        fill(step, {"node": scene.name}),
        about=filesystem.volume or filesystem.path,
        since=scene.date(min(report.first_at for report in said)) if said else None,
        victims=_users([filesystem], scene),
        whole_node=filesystem.is_node_disk,
        quotes=quotes_of(said + errors, scene),
    )


def _is_left_over(filesystem: TroubledFilesystem, facts: KernelFacts) -> bool:
    """True for a mount that nothing uses, of a volume that has moved on."""
    is_used = filesystem.is_node_disk or filesystem.pod_uids
    return not is_used and any(device in facts.detached_devices for device in filesystem.devices)


def disk_faults(facts: KernelFacts, scene: NodeScene) -> Iterator[NodeFinding]:
    filesystems = [filesystem for filesystem in facts.filesystems or () if not _is_left_over(filesystem, facts)]
    by_device: dict[str, tuple[KernelReport, list[TroubledFilesystem]]] = {}
    for filesystem in filesystems:
        if errors := [report for report in _errors(filesystem, facts) if scene.at - report.last_at < REPORT_SECONDS]:
            error = _root_error(filesystem, errors)
            by_device.setdefault(error.about, (error, []))[1].append(filesystem)
    for error, affected in by_device.values():
        yield _failing(error, affected, facts, scene)
    yield from (_stopped(filesystem, facts, scene) for filesystem in filesystems if filesystem.fault)
