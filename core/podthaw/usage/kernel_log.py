"""Parses the kernel log's lines about the node's own faults, as Linux 4.18 to 6.12 words them.

`parse_line` reads one line. `KernelReports` follows the log: it counts repeats, joins the lines of an oops, and forgets a
filesystem's errors when it is mounted anew. Neither says whether a fault still holds.

A pod must not be able to forge a report. It chooses its threads' names, which begin some lines, and its files' names, which
end some. A thread's name has at most 15 bytes. So each pattern is anchored at the start, and has no `.*` in its first 16.
"""

import re
from enum import StrEnum
from typing import NamedTuple

from msgspec import Struct

_MAX_LINE = 400
_MAX_REPORTS = 32  # of each kind
_MAX_MOUNTS = 1024
_DUMP_SECONDS = 5  # for the lines that follow an oops or a lockup, which a serial console slows down


class Kind(StrEnum):
    IO_ERROR = "IOError"
    CORRUPTION = "Corruption"
    READ_ONLY = "ReadOnly"
    SHUT_DOWN = "ShutDown"
    HUNG_TASK = "HungTask"
    SOFT_LOCKUP = "SoftLockup"
    HARD_LOCKUP = "HardLockup"
    RCU_STALL = "RCUStall"
    WORKQUEUE_STALL = "WorkqueueStall"
    OOPS = "Oops"
    BUG = "Bug"  # one that the kernel survives without killing the task
    MEMORY_FAILURE = "MemoryFailure"
    UNCORRECTED = "Uncorrected"
    CORRECTED = "Corrected"
    NET_DEVICE = "NetDevice"
    TRANSMIT_TIMEOUT = "TransmitTimeout"
    NEIGHBOR_TABLE = "NeighborTable"
    # These two end a fault.
    MOUNTED = "Mounted"
    UNPOISONED = "Unpoisoned"


STORAGE_KINDS = (Kind.IO_ERROR, Kind.CORRUPTION, Kind.READ_ONLY, Kind.SHUT_DOWN)
LOCKUP_KINDS = (Kind.HARD_LOCKUP, Kind.SOFT_LOCKUP, Kind.RCU_STALL, Kind.WORKQUEUE_STALL)

_DEVICE = r"(?P<about>[\w!-]{1,32})"
_TASK = r"(?P<command>.{0,60}):(?P<pid>\d{1,10})"
_BTRFS = rf"BTRFS \w+ \(device {_DEVICE}(?::? state \w+)?\): "
# The statuses by which a healthy device turns a request down.
_REFUSALS = "operation not supported|nonblocking retry|invalid|duration limit|open zones|active zones"
_PATTERNS = (
    # I/O error, dev sdb, sector 2048 op 0x1:(WRITE) flags 0x800 phys_seg 1 prio class 2
    # print_req_error: critical medium error, dev sdb, sector 2048
    # A device may refuse to discard or to zero a range, and the kernel then does without.
    (
        Kind.IO_ERROR,
        rf"(?:blk_update_request: |print_req_error: )?(?!{_REFUSALS})[A-Za-z/ ]{{1,30}} error, "
        rf"dev {_DEVICE}, sector \d+\b(?! op 0x\w+:\((?:DISCARD|WRITE_ZEROES|WRITE_SAME)\))",
    ),
    # Buffer I/O error on dev dm-3, logical block 0, lost async page write
    (Kind.IO_ERROR, rf"Buffer I/O error on dev(?:ice)? {_DEVICE}, logical block"),
    # EXT4-fs warning (device dm-3): ext4_end_bio:343: I/O error 10 writing to inode 12 starting block 8705)
    (Kind.IO_ERROR, rf"EXT4-fs warning \(device {_DEVICE}\): ext4_end_bio:\d+: I/O error"),
    # EXT4-fs (dm-3): I/O error while writing superblock
    (Kind.IO_ERROR, rf"EXT4-fs \({_DEVICE}\): I/O error while writing superblock"),
    # XFS (sdb): metadata I/O error in "xfs_imap_to_bp+0x5c/0xa0 [xfs]" at daddr 0x60 len 32 error 5
    # XFS (sdb): log I/O error -5
    (Kind.IO_ERROR, rf"XFS \({_DEVICE}\): (?:metadata I/O error in .* error (?!74$|117$)\d+$|log I/O error|writeback error on)"),
    # sdb: writeback error on inode 131, offset 0, sector 192
    (Kind.IO_ERROR, rf"{_DEVICE}: writeback error on inode \d+, offset"),
    # BTRFS error (device sdb): bdev /dev/sdb errs: wr 1, rd 0, flush 0, corrupt 0, gen 0
    (Kind.IO_ERROR, rf"(?=BTRFS error){_BTRFS}bdev \S+ errs: (?!wr 0, rd 0, flush 0)"),
    # EXT4-fs (vda): Remounting filesystem read-only
    (Kind.READ_ONLY, rf"EXT4-fs \({_DEVICE}\): Remounting filesystem read-only"),
    # Aborting journal on device dm-3-8.
    (Kind.READ_ONLY, rf"Aborting journal on device {_DEVICE}-\d+\.$"),
    # BTRFS info (device sdb: state EA): forced readonly
    (Kind.READ_ONLY, rf"{_BTRFS}forced readonly"),
    # EXT4-fs (sdb): shut down requested (2)
    (Kind.SHUT_DOWN, rf"EXT4-fs \({_DEVICE}\): shut down requested"),
    # XFS (sdb): Log I/O Error Detected.  Shutting down filesystem
    # XFS (sdb): Metadata I/O Error (0x1) detected at xfs_trans_cancel+0x13b/0x160 [xfs] (fs/xfs/xfs_trans.c:1097).  Shutting down filesystem.
    # XFS (sdb): Filesystem has been shut down due to log error (0x2).
    (
        Kind.SHUT_DOWN,
        rf"XFS \({_DEVICE}\): (?:(?:Log I/O|I/O Error|Metadata I/O|Corruption of|All device|Block device|User initiated)"
        r".* Shutting down filesystem|xfs_do_force_shutdown\(|User initiated shutdown|Filesystem has been shut down)",
    ),
    # EXT4-fs error (device sdb): ext4_lookup:1855: inode #2: comm ls: deleted inode referenced: 12
    (Kind.CORRUPTION, rf"EXT4-fs error \(device {_DEVICE}\)"),
    # XFS (sdb): Metadata CRC error detected at xfs_agi_read_verify+0x8e/0x110 [xfs], xfs_agi block 0x2
    (Kind.CORRUPTION, rf"XFS \({_DEVICE}\): (?:Metadata (?:corruption|CRC error) detected|Corruption detected)"),
    # BTRFS warning (device sdb): csum failed root 5 ino 257 off 0 csum 0x8941f998 expected csum 0x3f2b6a0c mirror 1
    (Kind.CORRUPTION, rf"{_BTRFS}(?:csum failed|corrupt (?:leaf|node)|parent transid verify failed)"),
    # EXT4-fs (sdb): mounted filesystem with ordered data mode. Quota mode: none.
    (Kind.MOUNTED, rf"EXT4-fs \({_DEVICE}\): mounted filesystem"),
    # XFS (sdb): Mounting V5 Filesystem
    (Kind.MOUNTED, rf"XFS \({_DEVICE}\): Mounting V\d [Ff]ilesystem"),
    # BTRFS info (device sdb): first mount of filesystem 0b5c2a1e-7f3d-4c8a-9e21-5d6f7a8b9c0d
    (Kind.MOUNTED, rf"{_BTRFS}(?:first mount of filesystem|has skinny extents|using \w+ \S+ checksum algorithm)"),
    # INFO: task postgres:4711 blocked for more than 120 seconds.
    (Kind.HUNG_TASK, rf"INFO: task {_TASK} blocked (?:in I/O wait )?for more than (?P<seconds>\d{{1,9}}) seconds\.$"),
    # watchdog: BUG: soft lockup - CPU#3 stuck for 23s! [python:4711]
    (Kind.SOFT_LOCKUP, rf"watchdog: BUG: soft lockup - CPU#(?P<about>\d+) stuck for (?P<seconds>\d{{1,9}})s! \[{_TASK}\]$"),
    # NMI watchdog: Watchdog detected hard LOCKUP on cpu 3
    (Kind.HARD_LOCKUP, r"(?:(?:NMI )?watchdog: )?(?:CPU\d+: )?Watchdog detected hard LOCKUP on cpu (?P<about>\d+)"),
    # rcu: INFO: rcu_preempt detected stalls on CPUs/tasks:
    (Kind.RCU_STALL, r"(?:rcu: )?INFO: rcu_\w+ (?:self-detected stall on CPU|detected stalls on CPUs/tasks)"),
    # BUG: workqueue lockup - pool cpus=1 node=0 flags=0x0 nice=0 stuck for 58s!
    (Kind.WORKQUEUE_STALL, r"BUG: workqueue lockup - pool.* stuck for (?P<seconds>\d{1,9})s!"),
    # Oops: 0002 [#1] PREEMPT SMP NOPTI
    # general protection fault, probably for non-canonical address 0xdead000000000108: 0000 [#1] SMP PTI
    # Internal error: Oops - BUG: 00000000f2000800 [#1] SMP
    (Kind.OOPS, r"[A-Za-z][\w ,:()-]{1,110}: [0-9a-f]{1,16} \[#\d+\][A-Z_ ]*$"),
    # BUG: Bad page state in process java  pfn:1a2b3
    (Kind.BUG, r"BUG: (?:Bad page (?:state|map|cache) in process|scheduling while atomic: |spinlock [a-z ]+ on CPU#)"),
    # Memory failure: 0x1a2b3: recovery action for dirty LRU page: Recovered
    (Kind.MEMORY_FAILURE, r"Memory failure: 0x[0-9a-f]+: recovery action for"),
    # Memory failure: 0x1a2b3: Sending SIGBUS to java:4711 due to hardware memory corruption
    # MCE: Killing java:4711 due to hardware memory corruption fault at 7f3a1c226000
    (
        Kind.MEMORY_FAILURE,
        r"(?:Memory failure: 0x[0-9a-f]+: |MCE: )(?:Sending SIGBUS to|Killing) (?P<command>(?:\\x..|[^\\]){0,15}):(?P<pid>\d{1,10}) "
        r"due to hardware memory corruption(?: fault at [0-9a-f]+)?$",
    ),
    # Memory failure: Unpoison: Software-unpoisoned page 0x1a2b3
    # Unpoison: 0x1a2b3: software-unpoisoned page
    (Kind.UNPOISONED, r"(?:Memory failure: )?Unpoison: (?:S|0x[0-9a-f]+: s)oftware-unpoisoned page"),
    # EDAC MC0: 1 UE memory read error on CPU_SrcID#0_MC#0_Chan#1_DIMM#0 (channel:1 slot:0 page:0x1a2b3 …
    (Kind.UNCORRECTED, r"EDAC MC\d+: \d+ UE [\w -]{0,80}on .* \(.*page:0x"),
    (Kind.CORRECTED, r"EDAC MC\d+: \d+ CE [\w -]{0,80}on .* \(.*page:0x"),
    # Without the number in braces, it is the firmware's record of the boot before.
    # {1}[Hardware Error]: event severity: recoverable
    (Kind.UNCORRECTED, r"\{\d+\}\[Hardware Error\]: event severity: (?:recoverable|fatal)"),
    (Kind.CORRECTED, r"\{\d+\}\[Hardware Error\]: event severity: corrected"),
    # mce: Uncorrected hardware memory error in user-access at 1a2b3000
    (Kind.UNCORRECTED, r"mce: Uncorrected hardware memory error"),
    (Kind.CORRECTED, r"mce: \[Hardware Error\]: Machine check events logged"),
    # nvme 0000:3b:00.0: PCIe Bus Error: severity=Uncorrected (Fatal), type=Transaction Layer, (Receiver ID)
    (Kind.UNCORRECTED, r"[\w-]+ [0-9a-f:.]{12,13}: (?:AER: )?PCIe Bus Error: severity=Uncorrect\w+ \(Fatal\)"),
    # unregister_netdevice: waiting for eth0 to become free. Usage count = 1
    (Kind.NET_DEVICE, r"unregister_netdevice: waiting for (?P<about>\S{1,60}) to become free"),
    # NETDEV WATCHDOG: eth0 (ixgbe): transmit queue 3 timed out
    # ixgbe 0000:3b:00.0 eth0: NETDEV WATCHDOG: CPU: 2: transmit queue 3 timed out 5120 ms
    (Kind.TRANSMIT_TIMEOUT, r"NETDEV WATCHDOG: (?P<about>\S{1,60}) \(\S*\): transmit queue \d+ timed out"),
    (Kind.TRANSMIT_TIMEOUT, r"\S+ \S+ (?P<about>\S{1,60}): NETDEV WATCHDOG: CPU: \d+: transmit queue \d+ timed out \d+ ms$"),
    # neighbour: arp_cache: neighbor table overflow!
    (Kind.NEIGHBOR_TABLE, r"neighbour: (?P<about>arp_cache|ndisc_cache): neighbor table overflow!"),
)  # fmt: skip
_COMPILED = [(kind, re.compile(pattern)) for kind, pattern in _PATTERNS]
# A firewall can log thousands of packets a second. Each line above has one of these words, and those lines have none.
_WORTH_MATCHING = re.compile(
    r"rror|XFS|EXT4|BTRFS|BUG|INFO|LOCKUP|\[#|journal|memory|Memory|poison|EDAC|netdevice|WATCHDOG|neighbor"
)

# The line before an oops says what went wrong:
#   BUG: kernel NULL pointer dereference, address: 0000000000000008
_HEADLINE = re.compile(
    r"BUG: (?:kernel NULL pointer|unable to handle)|Unable to handle kernel |kernel BUG at \S+:\d+!$"
)
# And the lines after it say in which task, and where:
#   CPU: 1 UID: 0 PID: 4711 Comm: java Kdump: loaded Tainted: G           OE      6.12.9 #1
#   RIP: 0010:nv_dma_map+0x1c/0x90 [nvidia]
#   pc : nv_dma_map+0x1c/0x90 [nvidia]
_RUNNING_TASK = re.compile(
    r"CPU: \d+ (?:UID: \d+ )?PID: (?P<pid>\d{1,10}) Comm: (?P<command>.{0,80}?) (?:Kdump: loaded )?(?:Not tainted|Tainted: )"
)
_INSTRUCTION = re.compile(r"(?:RIP: 0010:|pc : )(\w{1,80})[\w.]*\+0x[0-9a-f]+/0x[0-9a-f]+(?: \[(\w{1,60})[ \w]*\])?$")
_WITH_A_DUMP = (Kind.OOPS, Kind.BUG, Kind.SOFT_LOCKUP, Kind.HARD_LOCKUP)

# After so long without a repeat, the next line begins a new report. The kernel repeats the one about a network device every 10 s.
_QUIET_SECONDS = {
    Kind.NET_DEVICE: 25,
    Kind.NEIGHBOR_TABLE: 300,
    Kind.READ_ONLY: 1e12,
    Kind.SHUT_DOWN: 1e12,
    Kind.OOPS: 1e12,
}
_USUAL_QUIET_SECONDS = 3600


class KernelLine(NamedTuple):
    kind: Kind
    about: str = ""  # a block device such as dm-3, a CPU's number, an interface or a table
    command: str | None = None
    pid: int | None = None  # of the thread, in the machine's PID namespace
    seconds: int | None = None  # for which it has been blocked or stuck


def parse_line(text: str) -> KernelLine | None:
    """None for a line that tells of no fault of the node."""
    if not _WORTH_MATCHING.search(text):
        return None
    for kind, pattern in _COMPILED:
        if match := pattern.match(text):
            fields = match.groupdict()
            pid = int(fields["pid"]) if "pid" in fields else None
            seconds = int(fields["seconds"]) if "seconds" in fields else None
            return KernelLine(kind, fields.get("about", ""), fields.get("command"), pid, seconds)
    return None


class KernelReport(Struct, omit_defaults=True):
    """The lines of one kind about one thing."""

    kind: Kind
    about: str
    text: str  # the first line, which says most about the cause
    first_at: float
    last_at: float
    lines: int = 1  # the kernel limits their rate, so there can have been more faults
    seconds: int | None = None
    command: str | None = None
    pid: int | None = None
    function: str | None = None
    module: str | None = None
    # The reader adds these, if it finds the task.
    pod_uid: str | None = None
    unit: str | None = None


class KernelReports:
    def __init__(self) -> None:
        self._by_kind: dict[Kind, dict[str, KernelReport]] = {}
        self._headline = (0.0, "")
        self._dumping: KernelReport | None = None
        self.mounted_at: dict[str, float] = {}  # by the device's name

    def of(self, *kinds: Kind) -> list[KernelReport]:
        return [report for kind in kinds for report in self._by_kind.get(kind, {}).values()]

    def forget(self, report: KernelReport) -> None:
        self._by_kind.get(report.kind, {}).pop(report.about, None)

    def feed(self, at: float, text: str) -> KernelLine | None:
        text = text[:_MAX_LINE]
        line = parse_line(text)
        if line is None:
            if _HEADLINE.match(text):
                self._headline = at, text
            elif self._dumping:
                self._read_dump(self._dumping, at, text)
        elif line.kind is Kind.MOUNTED:
            self._note_mount(line.about, at)
        elif line.kind is Kind.UNPOISONED:  # the kernel allows that only if no failure was real
            self._by_kind.pop(Kind.MEMORY_FAILURE, None)
        else:
            self._add(line, at, text)
        return line

    def _note_mount(self, device: str, at: float) -> None:
        for kind in STORAGE_KINDS:
            self._by_kind.get(kind, {}).pop(device, None)
        self.mounted_at.pop(device, None)
        self.mounted_at[device] = at
        if len(self.mounted_at) > _MAX_MOUNTS:
            del self.mounted_at[next(iter(self.mounted_at))]

    def _add(self, line: KernelLine, at: float, text: str) -> None:
        about = str(line.pid) if line.kind is Kind.HUNG_TASK else line.about
        reports = self._by_kind.setdefault(line.kind, {})
        report = reports.pop(about, None)
        is_repeat = report is not None and at - report.last_at <= _QUIET_SECONDS.get(line.kind, _USUAL_QUIET_SECONDS)
        if report and is_repeat:
            report.last_at = at
            report.lines += 1
        else:
            if line.kind is Kind.OOPS and self._headline[1] and at - self._headline[0] < _DUMP_SECONDS:
                text = self._headline[1]
            report = KernelReport(line.kind, about, text, at, at)
        report.seconds = line.seconds
        if line.pid is not None and line.pid != report.pid:
            report.command, report.pid = line.command, line.pid
            report.pod_uid = report.unit = None
        # Later oopses follow from the first, so only its dump is read.
        self._dumping = report if line.kind in _WITH_A_DUMP and not is_repeat else None
        reports[about] = report
        if len(reports) > _MAX_REPORTS:
            del reports[next(iter(reports))]

    def _read_dump(self, report: KernelReport, at: float, text: str) -> None:
        if at - report.last_at > _DUMP_SECONDS or text.startswith(("---[ end trace", "Call Trace:", "Call trace:")):
            self._dumping = None
        elif report.pid is None and (task := _RUNNING_TASK.match(text)):
            report.command, report.pid = task["command"], int(task["pid"])
        elif report.function is None and (instruction := _INSTRUCTION.match(text)):
            report.function, report.module = instruction.groups()
