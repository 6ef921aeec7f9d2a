"""Reads how hard pressed the whole node is."""

from podthaw.kernel import parse
from podthaw.kernel.tree import Tree
from podthaw.rules.samples import LoadSample


def read_load(tree: Tree) -> LoadSample:
    stat, meminfo = tree.read("proc/stat", whole=True), tree.read("proc/meminfo", whole=True) or b""
    total, available = parse.meminfo_bytes(meminfo, b"MemTotal"), parse.meminfo_bytes(meminfo, b"MemAvailable")
    vmstat = tree.read("proc/vmstat", whole=True)
    paged_in, paged_out = parse.keyed(vmstat, b"pgpgin"), parse.keyed(vmstat, b"pgpgout")
    return LoadSample(
        cpus=parse.cpu_count(stat),
        runnable=parse.keyed(stat, b"procs_running"),
        cpu_stall_percent=parse.stall_percent(tree.read("proc/pressure/cpu"), b"some"),
        memory_stall_percent=parse.stall_percent(tree.read("proc/pressure/memory"), b"full"),
        io_stall_percent=parse.stall_percent(tree.read("proc/pressure/io"), b"full"),
        available_percent=100 * available / total if total and available is not None else None,
        paged_kib=None if paged_in is None or paged_out is None else paged_in + paged_out,
    )
