"""Reads what the whole node uses, how that divides between its pods and its services, and how heavy its load is."""

from collections.abc import Callable, Collection

from podthaw.node import parse
from podthaw.node.cgroups import CgroupReader
from podthaw.node.discovery import CgroupLayout, Dirs, holds_pods
from podthaw.node.tree import DeadlineTree, Tree
from podthaw.usage import rates
from podthaw.usage.samples import NS_PER_TICK, CgroupSample, LoadSample, NodeSample, Stat

_MAX_SERVICES = 300
_MAX_DEPTH = 6
_MAX_PROCESSES = 300  # of one service
_MAX_CHILD_CGROUPS = 64
_MAX_LARGE_SERVICES = 3
_LARGE_SERVICE_BYTES = 64 << 20
_LARGEST_SECONDS = 900
_CHANGE_SHARE = 0.15
_ADDED_UP = ("cpu_ns", "working_set_bytes", "read_bytes", "write_bytes")


def cgroup_dirs(layout: CgroupLayout, path: str) -> Dirs:
    return {controller: mount + path for mount, controllers in layout.hierarchies.items() for controller in controllers}


def divide_cgroups(tree: Tree, mount: str) -> tuple[list[str], list[str]]:
    """The cgroups that hold all pods, and those of the services. None of them lies inside another."""
    pods = []
    services = []
    queue = [""]
    for parent in queue:
        for name in sorted(tree.subdirs(mount + parent) or ()):
            path = f"{parent}/{name}"
            if holds_pods(path):
                pods.append(path)
            elif path.count("/") < _MAX_DEPTH and (name.endswith(".slice") or tree.is_dir(f"{mount}{path}/kubepods")):
                queue.append(path)
            else:
                services.append(path)
    # Mounts and sockets have cgroups too, in which nothing runs.
    return pods, sorted(services, key=lambda path: path.endswith((".mount", ".socket", ".swap")))[:_MAX_SERVICES]


def _own_cgroup(reader: CgroupReader) -> CgroupSample | None:
    """The node's cgroup, if the node is itself a container as in kind.

    /proc then shows its host, and the kubelet reads this too.
    """
    dirs = cgroup_dirs(reader.layout, "")
    # The machine's own root has no memory.current on v2, and only it has a release_agent on v1.
    if reader.memory_bytes(dirs) is None or reader.tree.read(f"{dirs['memory']}/release_agent") is not None:
        return None
    return reader.sample(dirs, with_pressure=True)


def _machine(tree: Tree, busy_ticks: int | None, meminfo: bytes | None) -> CgroupSample:
    cpu, memory, io = (parse.stall_us(tree.read(f"proc/pressure/{name}")) for name in ("cpu", "memory", "io"))
    total, free, inactive = (parse.meminfo_bytes(meminfo, key) for key in (b"MemTotal", b"MemFree", b"Inactive(file)"))
    working_set = None
    if total is not None and free is not None and inactive is not None:
        working_set = max(0, total - free - inactive)
    return CgroupSample(
        cpu_ns=None if busy_ticks is None else busy_ticks * NS_PER_TICK,
        working_set_bytes=working_set,
        cpu_stall_us=cpu,
        memory_stall_us=memory,
        io_stall_us=io,
    )


def cgroup_pids(reader: CgroupReader, folder: str, with_children: bool) -> list[int]:
    """A few hundred at most."""
    tree = reader.tree
    folders = [folder]
    if with_children:
        for parent in folders:
            children = [f"{parent}/{name}" for name in tree.subdirs(parent) or ()]
            folders += children[: _MAX_CHILD_CGROUPS - len(folders)]
    pids = sorted({pid for path in folders for pid in reader.members(path) or () if pid})
    if len(pids) > _MAX_PROCESSES:  # the oldest, such as kswapd, and the youngest
        pids = pids[: _MAX_PROCESSES // 2] + pids[-_MAX_PROCESSES // 2 :]
    return pids


def _processes(reader: CgroupReader, folder: str, with_children: bool) -> dict[int, Stat]:
    proc = DeadlineTree(reader.tree)
    pids = cgroup_pids(reader, folder, with_children)
    stats = (parse.stat(proc.read(f"proc/{pid}/stat"), proc.page_size) for pid in pids)
    return {stat.pid: stat for stat in stats if stat}


class LargestProcesses:
    """The largest process of each service that holds much memory. One is read again once its memory has changed."""

    def __init__(self) -> None:
        self._known: dict[str, tuple[float, int, Stat | None]] = {}  # when it was read, and the working set then

    def read(self, tree: Tree, layout: CgroupLayout, sample: NodeSample) -> dict[str, Stat]:
        """By the service's path."""
        mount = layout.mount_of("memory")
        sizes = sorted(
            ((service.working_set_bytes or 0, path) for path, service in sample.services.items()), reverse=True
        )
        known = {}
        for size, path in sizes[:_MAX_LARGE_SERVICES]:
            if mount is None or size < _LARGE_SERVICE_BYTES:
                break
            earlier = self._known.get(path)
            if (
                earlier
                and sample.at - earlier[0] < _LARGEST_SECONDS
                and abs(size - earlier[1]) < _CHANGE_SHARE * earlier[1]
            ):
                known[path] = earlier
            else:
                stats = sample.processes.get(path) or _processes(CgroupReader(tree, layout), mount + path, True)
                known[path] = sample.at, size, max(stats.values(), key=lambda stat: stat.rss_bytes, default=None)
        self._known = known
        return {path: stat for path, (_, _, stat) in known.items() if stat}


def read_node(
    tree: Tree, layout: CgroupLayout, at: float, busy: Callable[[NodeSample], Collection[str]] = lambda sample: ()
) -> NodeSample:
    """`busy` chooses the services whose processes are read as well. With "" it chooses the root cgroup."""
    reader = CgroupReader(tree, layout)
    mount = layout.mount_of("cpuacct") or next(iter(layout.hierarchies))
    # These come first, so that on a starved node the walk of the services does not come between the clock and the counter.
    stat = tree.read("proc/stat", whole=True)
    meminfo = tree.read("proc/meminfo", whole=True)
    busy_ticks, steal_ticks = parse.cpu_ticks(stat)
    total, available = parse.meminfo_bytes(meminfo, b"MemTotal"), parse.meminfo_bytes(meminfo, b"MemAvailable")
    if (whole := _own_cgroup(reader)) is None:
        whole = _machine(tree, busy_ticks, meminfo)
    else:
        used = whole.working_set_bytes
        available = None if total is None or used is None else max(0, total - used)
    pod_paths, service_paths = divide_cgroups(tree, mount)
    parts = [reader.totals(cgroup_dirs(layout, path)) for path in pod_paths]
    pods = CgroupSample()
    for name in _ADDED_UP:
        pods.set(name, rates.total(part.get(name) for part in parts))
    services = {path: reader.totals(cgroup_dirs(layout, path)) for path in service_paths}
    steal_ns = None if steal_ticks is None else steal_ticks * NS_PER_TICK
    sample = NodeSample(at, parse.cpu_count(stat), whole, steal_ns, total, available, pods, services, {})
    sample.swap_free_bytes = parse.meminfo_bytes(meminfo, b"SwapFree")
    sample.processes = {path: _processes(reader, mount + path, with_children=bool(path)) for path in busy(sample)}
    return sample


def read_load(tree: Tree) -> LoadSample:
    stat = tree.read("proc/stat", whole=True)
    meminfo = tree.read("proc/meminfo", whole=True)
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
