"""The reader of the check of the kernel's reports.

It has its own descriptor of /dev/kmsg, and reads what is new without waiting. So a flood costs it no more than one ring
buffer a read, and a quiet log one system call. Everything else is read only when a line gives a reason, except the mount
table, which is read every few minutes since a filesystem's fault outlasts its line.
"""

import os
import time
from contextlib import suppress

from msgspec.structs import replace

from podthaw.errors import first_line
from podthaw.masking import mask
from podthaw.node import parse
from podthaw.node.block_devices import is_attached, mapped_name
from podthaw.node.discovery import CgroupLayout
from podthaw.node.disk_faults import DiskFaultReader, one_pid_per_container
from podthaw.node.hung_tasks import HungTaskReader, detector_problem, is_named
from podthaw.node.kmsg import KernelLog, open_log
from podthaw.node.threads import read_status, unit_or_pod_of
from podthaw.node.tree import DeadlineTree, Tree
from podthaw.usage.kernel import REPORT_SECONDS, KernelFacts, TroubledFilesystem
from podthaw.usage.kernel_log import LOCKUP_KINDS, STORAGE_KINDS, KernelReport, KernelReports, Kind
from podthaw.usage.node_checks import NodeScene
from podthaw.usage.samples import TICKS_PER_SECOND

_MACHINES_PID_NAMESPACE = "pid:[4026531836]"  # PROC_PID_INIT_INO
_TAINT_DIE = 1 << 7
_MOUNTS_SECONDS = 300
_MOUNTS_SECONDS_WITHOUT_LOG = 60
_LOST_LINES_SECONDS = 300
_OWNER_SECONDS = 60  # a pod's tables of processes go back no further
_ARP_SECONDS = 60
_REMOVABLE = ("fd", "sr")  # floppies and CDs, which udev probes though they are empty
_WITH_A_TASK = (*LOCKUP_KINDS, Kind.OOPS, Kind.BUG, Kind.MEMORY_FAILURE)
_OTHER_KINDS = (Kind.UNCORRECTED, Kind.CORRECTED, Kind.NET_DEVICE, Kind.TRANSMIT_TIMEOUT, Kind.NEIGHBOR_TABLE)


def _namespace(tree: Tree, pid: int, kind: str) -> str | None:
    with suppress(OSError):
        return os.readlink(f"{tree.prefix}proc/{pid}/ns/{kind}")
    return None


def _add_owner(tree: Tree, scene: NodeScene, report: KernelReport, pid: int) -> None:
    """An oops kills its task, so the sampler's recent tables of processes are searched too."""
    status = read_status(tree, pid, pid)
    if status and is_named(status.command, report.command):
        stat = parse.stat(DeadlineTree(tree).read(f"proc/{pid}/stat"), tree.page_size)
        if stat is None or stat.start_ticks / TICKS_PER_SECOND <= report.last_at + 1:  # or the PID was used again
            report.unit, report.pod_uid = unit_or_pod_of(tree, pid)
        return
    if scene.at - report.last_at > _OWNER_SECONDS:
        return
    for uid in list(scene.pods):
        frame = scene.frame_of(uid)
        for table in frame.history.tables if frame else ():
            for process in table.processes.values():
                stat = process.stat if process.stat.pid == pid else (process.threads or {}).get(pid)
                if stat and is_named(stat.command, report.command):
                    report.pod_uid = uid
                    return


def _arp_entries(tree: Tree, layout: CgroupLayout) -> dict[str, int]:
    """All network namespaces share one limit. /proc/PID/net/arp has a heading, and a line for each entry of one."""
    nodes_own = _namespace(tree, 1, "net")
    pids = {"": 1}
    for uid, running in one_pid_per_container(tree, layout, skip=set()):
        if running and _namespace(tree, running[0], "net") not in (nodes_own, None):
            pids[uid] = running[0]
    counts = {uid: sum(1 for _ in tree.lines(f"proc/{pid}/net/arp")) - 1 for uid, pid in pids.items()}
    return {uid: entries for uid, entries in counts.items() if entries > 0}


class KernelReader:
    seconds = 15.0

    def __init__(self) -> None:
        self._log: KernelLog | None = None
        self._reports = KernelReports()
        self._read_at: float | None = None
        self._lost_lines_at = float("-inf")
        self._shares_the_kernel = False
        self._disks = DiskFaultReader()
        self._filesystems: list[TroubledFilesystem] | None = None
        self._mounts_read_at = float("-inf")
        self._hung_tasks = HungTaskReader()
        self._arp_entries: dict[str, int] = {}
        self._arp_read_at = float("-inf")

    def read(self, tree: Tree, layout: CgroupLayout, scene: NodeScene, thorough: bool = False) -> KernelFacts:
        now = scene.at
        is_first = self._read_at is None
        if is_first:
            self._shares_the_kernel = _namespace(tree, 1, "pid") not in (_MACHINES_PID_NAMESPACE, None)
        news, problem = self._read_log(tree, now)
        self._read_at = now

        pause = _MOUNTS_SECONDS_WITHOUT_LOG if problem else _MOUNTS_SECONDS
        if self._filesystems != [] or news.intersection(STORAGE_KINDS) or now - self._mounts_read_at >= pause:
            self._filesystems = self._disks.read(tree, layout, self._reports, now, is_first or problem is not None)
            self._mounts_read_at = now
        if not self._shares_the_kernel:
            for report in self._reports.of(*news.intersection(_WITH_A_TASK)):
                if report.pid and not (report.pod_uid or report.unit):
                    _add_owner(tree, scene, report, report.pid)
        if Kind.NEIGHBOR_TABLE in news and now - self._arp_read_at >= _ARP_SECONDS and not scene.starved:
            is_full = any(now - report.last_at < _ARP_SECONDS for report in self._reports.of(Kind.NEIGHBOR_TABLE))
            self._arp_entries = _arp_entries(tree, layout) if is_full else {}
            self._arp_read_at = now

        devices = {name for found in self._filesystems or () for name in (*found.devices, *found.redundant_devices)}
        reports = [report for report in self._reports.of(*STORAGE_KINDS) if report.about in devices]
        for report in self._reports.of(*_WITH_A_TASK, *_OTHER_KINDS):
            if report.kind is Kind.OOPS or now - report.last_at < REPORT_SECONDS:
                reports.append(report)
        return KernelFacts(
            [replace(report, text=mask(report.text)) for report in reports],
            problem,
            self._shares_the_kernel,
            bool((parse.number(tree.read("proc/sys/kernel/tainted")) or 0) & _TAINT_DIE),
            self._filesystems,
            {name: mapped for name in devices if (mapped := mapped_name(tree, name))},
            sorted(name for name in devices if not is_attached(tree, name)),
            self._hung_tasks.read(tree, self._reports, now, self._shares_the_kernel, thorough),
            detector_problem(tree),
            self._arp_entries if any(report.kind is Kind.NEIGHBOR_TABLE for report in reports) else {},
        )

    def _read_log(self, tree: Tree, now: float) -> tuple[set[Kind], str | None]:
        """The kinds of the new lines, and why lines can be missing."""
        news: set[Kind] = set()
        # The log's clock stands still while the machine is suspended, and drifts by minutes over months.
        # But a new line was written since the last read.
        suspended = time.clock_gettime(time.CLOCK_BOOTTIME) - time.monotonic()
        earliest = self._read_at if self._log and self._read_at else 0
        try:
            self._log = self._log or open_log(tree)
            overruns = self._log.overruns
            for at, text in self._log.records():
                line = self._reports.feed(min(now, max(earliest, at + suspended)), text)
                if line and not (line.kind is Kind.IO_ERROR and line.about.startswith(_REMOVABLE)):
                    news.add(line.kind)
        except OSError as error:
            return news, f"the kernel's log is not read: {error.strerror or first_line(error)}"
        if self._log.overruns > overruns:
            self._lost_lines_at = now
        if now - self._lost_lines_at < _LOST_LINES_SECONDS:
            return news, "the kernel's log is flooded, and lines were overwritten before they were read"
        return news, None
