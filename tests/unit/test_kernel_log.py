"""The kernel's lines about the node, in the forms that its source gives them from Linux 4.18 to 6.12."""

import pytest

from podthaw.usage.kernel_log import KernelReports, Kind, parse_line

# A kind, what it is about, and the line.
LINES = r"""
IOError sdb I/O error, dev sdb, sector 2048 op 0x1:(WRITE) flags 0x800 phys_seg 1 prio class 2
IOError nvme0n1 print_req_error: critical medium error, dev nvme0n1, sector 96673920 flags 80700
IOError vda blk_update_request: I/O error, dev vda, sector 0 op 0x1:(WRITE) flags 0x800 phys_seg 0 prio class 0
IOError dm-3 Buffer I/O error on dev dm-3, logical block 0, lost async page write
IOError sdb1 Buffer I/O error on device sdb1, logical block 8705
IOError dm-3 EXT4-fs warning (device dm-3): ext4_end_bio:343: I/O error 10 writing to inode 12 starting block 8705)
IOError dm-3 EXT4-fs (dm-3): I/O error while writing superblock
IOError sdb XFS (sdb): metadata I/O error in "xfs_imap_to_bp+0x5c/0xa0 [xfs]" at daddr 0x60 len 32 error 5
IOError sdb XFS (sdb): log I/O error -5
IOError sdb sdb: writeback error on inode 131, offset 0, sector 192
IOError sdb BTRFS error (device sdb state EA): bdev /dev/sdb errs: wr 1, rd 0, flush 0, corrupt 0, gen 0
ReadOnly vda EXT4-fs (vda): Remounting filesystem read-only
ReadOnly dm-3 Aborting journal on device dm-3-8.
ReadOnly sdb BTRFS info (device sdb: state EA): forced readonly
ShutDown sdb EXT4-fs (sdb): shut down requested (2)
ShutDown sdb XFS (sdb): Log I/O Error Detected.  Shutting down filesystem
ShutDown sdb XFS (sdb): Corruption of in-memory data (0x8) detected at xfs_trans_cancel+0x13b/0x160 [xfs] (fs/xfs/xfs_trans.c:1097).  Shutting down filesystem.
ShutDown sdb XFS (sdb): Filesystem has been shut down due to log error (0x2).
Corruption sdb EXT4-fs error (device sdb): ext4_lookup:1855: inode #2: comm ls: deleted inode referenced: 12
Corruption sdb XFS (sdb): Metadata CRC error detected at xfs_agi_read_verify+0x8e/0x110 [xfs], xfs_agi block 0x2
Mounted sdb EXT4-fs (sdb): mounted filesystem 0b5c2a1e-7f3d-4c8a-9e21-5d6f7a8b9c0d r/w with ordered data mode. Quota mode: none.
Mounted sdb XFS (sdb): Mounting V5 Filesystem
HungTask - INFO: task kworker/u4:2:4711 blocked for more than 120 seconds.
SoftLockup 3 watchdog: BUG: soft lockup - CPU#3 stuck for 23s! [runc:[2:INIT]:4711]
HardLockup 3 NMI watchdog: Watchdog detected hard LOCKUP on cpu 3
HardLockup 2 watchdog: CPU1: Watchdog detected hard LOCKUP on cpu 2
RCUStall - INFO: rcu_sched self-detected stall on CPU
RCUStall - rcu: INFO: rcu_preempt detected stalls on CPUs/tasks:
WorkqueueStall - BUG: workqueue lockup - pool cpus=1 node=0 flags=0x0 nice=0 stuck for 58s!
Oops - Oops: 0002 [#1] PREEMPT SMP NOPTI
Oops - Oops: general protection fault, probably for non-canonical address 0xdead000000000108: 0000 [#1] PREEMPT SMP PTI
Oops - Internal error: Oops - BUG: 00000000f2000800 [#1] SMP
Bug - BUG: Bad page state in process java  pfn:1a2b3
MemoryFailure - Memory failure: 0x1a2b3: Sending SIGBUS to java:4711 due to hardware memory corruption
Unpoisoned - Memory failure: Unpoison: Software-unpoisoned page 0x1a2b3
Unpoisoned - Unpoison: 0x1a2b3: software-unpoisoned page
Uncorrected - EDAC MC0: 1 UE memory read error on CPU_SrcID#0_MC#0_Chan#1_DIMM#0 (channel:1 slot:0 page:0x1a2b3 offset:0x0 grain:32)
Corrected - {1}[Hardware Error]: event severity: corrected
NetDevice eth0 unregister_netdevice: waiting for eth0 to become free. Usage count = 1
TransmitTimeout eth0 NETDEV WATCHDOG: eth0 (ixgbe): transmit queue 3 timed out
TransmitTimeout eth0 ixgbe 0000:3b:00.0 eth0: NETDEV WATCHDOG: CPU: 2: transmit queue 3 timed out 5120 ms
NeighborTable arp_cache neighbour: arp_cache: neighbor table overflow!
""".strip().splitlines()


@pytest.mark.parametrize("row", LINES)
def test_a_line_is_known(row):
    kind, about, text = row.split(" ", 2)
    line = parse_line(text)
    assert (line.kind, line.about or "-") == (kind, about)


@pytest.mark.parametrize(
    "text",
    [
        "operation not supported error, dev loop0, sector 0 op 0x9:(WRITE_ZEROES) flags 0x800800 phys_seg 0 prio class 2",
        "critical target error, dev sda, sector 4096 op 0x3:(DISCARD) flags 0x0 phys_seg 1 prio class 2",
        "invalid error, dev sda, sector 8 op 0x1:(WRITE) flags 0x8800 phys_seg 1 prio class 0",
        "EXT4-fs (sdb): re-mounted. Opts: errors=remount-ro",
        "EXT4-fs (sdb): error count since last fsck: 3",
        "BTRFS info (device sdb): bdev /dev/sdb errs: wr 7, rd 0, flush 0, corrupt 0, gen 0",  # at each mount, for good
        "[Hardware Error]: event severity: fatal",
        "WARNING: CPU: 1 PID: 7 at net/core/dev.c:1 f+0x1/0x2",
        "rcu: INFO: rcu_preempt detected expedited stalls on CPUs/tasks: { 1-... } 6 jiffies",
    ],
)
def test_a_harmless_line_is_no_report(text):
    assert parse_line(text) is None


def test_a_pod_cannot_forge_a_line_with_the_names_of_its_thread_and_its_program():
    for row in LINES:
        wanted = row.split(" ", 2)[2]
        for length in range(16):
            thread, program = wanted[:length], wanted[length:].replace("/", "_")
            for text in (
                f"{thread}[77]: segfault at 0 ip 0000000000401000 sp 00007ffd1c2e9a10 error 6 in {program}[401000+1000]",
                f"{thread} invoked oom-killer: gfp_mask=0xcc0(GFP_KERNEL), order=0, oom_score_adj=0",
            ):
                assert parse_line(text) is None, text


def test_an_oops_keeps_its_first_task_and_module():
    reports = KernelReports()
    for at, number, pid in ((10, 1, 4711), (900, 2, 99)):
        for text in (
            "BUG: kernel NULL pointer dereference, address: 0000000000000008",
            "#PF: supervisor read access in kernel mode",
            f"Oops: Oops: 0000 [#{number}] PREEMPT SMP NOPTI",
            f"CPU: 1 UID: 0 PID: {pid} Comm: my app Kdump: loaded Tainted: G           OE      6.12.9 #1",
            "RIP: 0010:dma_map.isra.0+0x1c/0x90 [acme]",
            "Call Trace:",
            "RIP: 0033:0x7f3a1c22650f",
        ):
            reports.feed(at, text)
    [oops] = reports.of(Kind.OOPS)
    assert (oops.command, oops.pid, oops.function, oops.module, oops.lines) == ("my app", 4711, "dma_map", "acme", 2)
    assert oops.text.startswith("BUG: kernel NULL pointer")


def test_a_flood_of_different_reports_takes_bounded_memory():
    reports = KernelReports()
    for number in range(2000):
        reports.feed(1, f"INFO: task app:{number} blocked for more than 120 seconds.")
        reports.feed(1, f"XFS (dm-{number}): Mounting V5 Filesystem")
    assert len(reports.of(*Kind)) == 32 and len(reports.mounted_at) == 1024
