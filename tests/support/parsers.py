"""Every parser of kernel files with an example, for the property tests and the fuzzer."""

from podthaw.api.ending import Fault
from podthaw.node import parse
from podthaw.usage.fault_log import LoggedFault, parse_fault
from podthaw.usage.samples import Mount, NetworkSample, Stat, Status

PARSERS = [
    (parse.number, b"4096\n", 4096),
    (parse.limit, b"9223372036854710272\n", None),
    (lambda data: parse.keyed(data, b"file"), b"inactive_file 1\nfile_mapped 2\nfile 345\n", 345),
    (lambda data: parse.quota_millicores(data, b"100000"), b"20000", 200),
    (parse.stall_us, b"some avg10=0.00 avg60=0.00 avg300=0.00 total=1234\n", 1234),
    (parse.io_by_device, b"7:0 \n8:0 8:16 rbytes=10 wbytes=20 rios=1 wios=2 dbytes=9\n", {"8:16": (10, 20)}),
    (parse.blkio_by_device, b"8:0 Read 10\n8:0 Write 20\n8:0 Total 30\nTotal 30\n", {"8:0": (10, 20)}),
    (parse.pids, b"7\n0\n", [7, 0]),
    (
        lambda data: parse.stat(data, 4096),
        b"7 (a) b) S 1 7 7 0 -1 4194560 5 0 0 0 11 22 3 4 20 -5 2 0 900 8192 2 18446744073709551615 0 0\n",
        Stat(7, "a) b", "S", 1, 11, 22, 7, -5, 2, 900, 8192, 8192, b"5 0 0 0 2"),
    ),
    (
        parse.status,
        b"Name:\ta\\nb\nState:\tt (tracing stop)\nTgid:\t7\nPPid:\t1\nTracerPid:\t9\nNSpid:\t7\t1\nCoreDumping:\t0\n"
        b"SigPnd:\t0000000000000000\nShdPnd:\t0000000000004100\nvoluntary_ctxt_switches:\t3\nnonvoluntary_ctxt_switches:\t4\n",
        Status("a\nb", "t", 7, 1, 9, 1, True, False, 7),
    ),
    (parse.process_io, b"rchar: 1\nread_bytes: 2\nwrite_bytes: 3\ncancelled_write_bytes: 4\n", (2, 3)),
    (
        parse.stack,
        b"[<0>] rpc_wait.isra.0+0xd/0x60 [sunrpc]\n[<0>] 0xffff\n[<0>] vfs_read+0x1/0x2\n",
        ("rpc_wait", "vfs_read"),
    ),
    (parse.wchan, b"0", None),
    (
        parse.mountinfo,
        b"9 1 0:5 / /a\\040b rw shared:1 - nfs4 srv:/x rw\n",
        [Mount("/a b", "nfs4", "srv:/x", "0:5", "/")],
    ),
    (parse.full_stall_us, b"some avg10=0.00 total=9\nfull avg10=0.00 total=5\n", 5),
    (parse.kernel_bytes, b"kernel_stack 1\npagetables 2\nslab_reclaimable 3\nslab 4\n", 7),
    (lambda data: parse.meminfo_bytes(data, b"Inactive(file)"), b"Inactive: 1 kB\nInactive(file):   2 kB\n", 2048),
    (parse.cpu_ticks, b"cpu  1 2 4 100 200 8 16 7 0 0\ncpu0 1\n", (31, 7)),
    (parse.run_delay_ns, b"5000 1234 7\n", 1234),
    (parse.open_files_limit, b"Limit\nMax open files            1024                 4096   files\n", 1024),
    (
        lambda data: parse.network(data, None),
        b"Inter-|\n face |\n    lo: 9 1 0 0 0 0 0 0 9 1 0 0 0 0 0 0\n  eth0:1234 1 0 2 0 0 0 0   56 1 0 3 0 0 0 0\n",
        NetworkSample(1234, 56, 5, None),
    ),
    (parse.uptime, b"12.34 5.00\n", 12.34),
    (parse.boot_time, b"cpu 1\nbtime 1700000000\n", 1700000000),
    (parse.cpu_count, b"cpu  1\ncpu0 1\ncpu1 1\n", 2),
    (
        lambda data: parse_fault(0, parse.text(data or b"", errors="replace")),
        b"sh[1326]: segfault at 8 ip 000000000052b2c8 sp 00007ffd0606ffc0 error 6 in busybox[401000+184000]",
        LoggedFault(0, 1326, Fault("sh", "segfault", "0x8", "Write", "busybox", mapping_offset="0x12a2c8")),
    ),
]


def check_parsers(data):
    for parser, _, _ in PARSERS:
        value = parser(data)
        if isinstance(value, dict):  # bytes read and written, by device
            value = [number for pair in value.values() for number in pair]
        assert all(
            part >= 0
            for part in (value if isinstance(value, tuple | list) else [value])
            if isinstance(part, int | float)
        )
