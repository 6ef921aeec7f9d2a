"""Reads a cgroup's counters on v1 and v2, and defines each figure as the kubelet does.

Two figures need more than the cgroup's own files. `DiskTotals` adds up I/O across stacked devices, and `SwapLimits` works
out how much more the cgroup may swap out.
"""

import re
from collections.abc import Collection, Mapping
from functools import cached_property

from msgspec.structs import replace

from podthaw.api.stuck import Freezer
from podthaw.node import parse
from podthaw.node.discovery import CgroupLayout, Dirs, PodCgroups
from podthaw.node.tree import DeadlineTree, Tree
from podthaw.usage import rates
from podthaw.usage.figures import FIGURES
from podthaw.usage.samples import CgroupSample, PodSample

_BLOCK = "sys/dev/block"
_MAX_DEVICES = 512  # a file with more is not the kernel's
_MAX_CACHED_STACKS = 256
_STACKING_MAJORS = ("9", "252", "253", "254")  # md, and those that device-mapper usually gets

_DeviceStack = tuple[set[str], set[str]]  # devices that are connected: those on top, and those under another

# The first line of v2's cpu.stat on every kernel. It has a fast path, since it is read for each pod every second.
#   usage_usec 1234567
_USAGE_FIRST = re.compile(rb"usage_usec (\d{1,18})\n")
_V1_IO = "blkio.throttle.io_service_bytes"
_ADDED_UP = [figure.name for figure in FIGURES if figure.adds_up]
# By whether the node is on v2: each figure that is one number in one file.
_DECLARED = {
    v2: [(figure.name, file) for figure in FIGURES if (file := figure.v2 if v2 else figure.v1)] for v2 in (False, True)
}
# Each file's controller. On v2 all have the same folder.
_FILES = {
    v2: {file.name: "cpu" if v2 else file.name.partition(".")[0] for _, file in declared}
    for v2, declared in _DECLARED.items()
}


class DiskTotals:
    """Adds up a cgroup's I/O. The kernel counts it on each layer of a stack such as LVM, RAID or a loop device."""

    def __init__(self, tree: Tree) -> None:
        self._tree = tree
        self._stacks: dict[frozenset[str], list[_DeviceStack] | None] = {}

    def total(self, transfers: parse.Transfers | None) -> tuple[int | None, int | None]:
        """The bytes read and written.

        A stack counts as the sum of its top devices. If a lower device shows more, it was also used directly, and
        counts instead.
        """
        if transfers is None:
            return None, None
        used = {device: pair for device, pair in transfers.items() if any(pair)}
        if len(used) > _MAX_DEVICES:
            return None, None
        if len(used) < 2:
            return next(iter(used.values()), (0, 0))
        stacks = self._known_stacks(frozenset(used)) or _guess_stacks(used)
        read, written = (
            sum(max([sum(used[d][side] for d in tops), *(used[d][side] for d in lower)]) for tops, lower in stacks)
            for side in (0, 1)
        )
        return read, written

    def forget(self) -> None:
        """Empties the cache, since device numbers are reused."""
        self._stacks = {}

    def _known_stacks(self, devices: frozenset[str]) -> list[_DeviceStack] | None:
        if devices not in self._stacks:
            if len(self._stacks) >= _MAX_CACHED_STACKS:
                self.forget()
            described = [device for device in devices if self._tree.read(f"{_BLOCK}/{device}/dev")]
            self._stacks[devices] = _stacks({d: self._under(d, devices) for d in devices}) if described else None
        return self._stacks[devices]

    def _under(self, top: str, candidates: Collection[str]) -> set[str]:
        """All devices below one. A partition stands for its disk, which is what a cgroup counts."""
        queue = [top]
        for device in queue:
            found = self._behind_loop(device, candidates)
            for name in self._tree.names(f"{_BLOCK}/{device}/slaves"):
                found.add(parse.text(self._tree.read(f"{_BLOCK}/{device}/slaves/{name}/dev") or b"").strip())
                found |= {disk for disk in candidates if self._tree.read(f"{_BLOCK}/{disk}/{name}/dev")}
            if len(queue) < _MAX_DEVICES:
                queue += found - {"", *queue}
        return set(queue[1:])

    def _behind_loop(self, device: str, candidates: Collection[str]) -> set[str]:
        """The devices that hold a loop device's backing file."""
        if not (file := parse.text(self._tree.read(f"{_BLOCK}/{device}/loop/backing_file") or b"")):
            return set()
        mounts = parse.mountinfo(DeadlineTree(self._tree).read("proc/1/mountinfo", whole=True)) or []
        holding = [mount for mount in reversed(mounts) if file.startswith(mount.path.rstrip("/") + "/")]
        if (mount := max(holding, key=lambda mount: len(mount.path), default=None)) is None:
            return set()
        partition = mount.source.rpartition("/")[2]
        return {mount.device} | {disk for disk in candidates if self._tree.read(f"{_BLOCK}/{disk}/{partition}/dev")}


def _stacks(under: dict[str, set[str]]) -> list[_DeviceStack]:
    """Groups the devices that are connected, given those that lie under each."""
    groups: list[set[str]] = []
    for device, lower in under.items():
        group = {device} | (lower & under.keys())
        overlapping = [other for other in groups if other & group]
        groups = [other for other in groups if not other & group] + [group.union(*overlapping)]
    covered = {lower for devices in under.values() for lower in devices}
    return [(group - covered, group & covered) for group in groups]


def _guess_stacks(used: parse.Transfers) -> list[_DeviceStack]:
    """For a recording that lacks sysfs: a device that can stack lies on those that show the very same bytes."""
    under: dict[str, set[str]] = {device: set() for device in used}
    tops = {pair: device for device, pair in used.items() if device.partition(":")[0] in _STACKING_MAJORS}
    for device, pair in used.items():
        if tops.get(pair, device) != device:
            under[tops[pair]].add(device)
    return _stacks(under)


class SwapLimits:
    """Reads how much more of a cgroup's memory the kernel may swap out. On a node without swap it reads no cgroup file.

    On v2, memory.swap.max limits swap alone. On v1, memory.memsw.limit_in_bytes limits memory and swap together.
    With a swappiness of 0, a cgroup at its limit is not swapped at all. See get_scan_count in the kernel's mm/vmscan.c.
    """

    def __init__(self, tree: Tree) -> None:
        self._tree = tree

    @cached_property
    def total_bytes(self) -> int:
        return parse.meminfo_bytes(self._tree.read("proc/meminfo", whole=True), b"SwapTotal") or 0

    @cached_property
    def _nodes_swappiness(self) -> int | None:
        return parse.number(self._tree.read("proc/sys/vm/swappiness"))

    def forget(self) -> None:
        """Empties the cache, since swap can be turned on and off at any time."""
        for name in ("total_bytes", "_nodes_swappiness"):
            self.__dict__.pop(name, None)

    def _allowed_on_v2(self, folder: str) -> int | None:
        limit = self._tree.read(f"{folder}/memory.swap.max")
        return self.total_bytes if limit == b"max\n" else parse.number(limit)

    def _allowed_on_v1(self, folder: str, sample: CgroupSample, swappiness: int | None) -> int | None:
        both = parse.number(self._tree.read(f"{folder}/memory.memsw.limit_in_bytes"))
        if both is None and swappiness is None:
            return None
        # Where the kernel does not account swap, there is no such file and no limit.
        return self.total_bytes if both is None else both - (sample.limit_bytes or 0)

    def room_bytes(self, folder: str, v2: bool, sample: CgroupSample, memory_stat: bytes | None) -> int | None:
        """See `CgroupSample.swap_room_bytes`."""
        if v2:
            swappiness = self._nodes_swappiness
            allowed = self._allowed_on_v2(folder)
        else:
            swappiness = parse.number(self._tree.read(f"{folder}/memory.swappiness"))
            allowed = self._allowed_on_v1(folder, sample, swappiness)
        if allowed is None:
            return None
        room = min(allowed, self.total_bytes) - (sample.swap_bytes or 0)
        # Memory that is locked by mlock, or lies on a tmpfs that is mounted with noswap, as the kubelet's are.
        locked = parse.keyed(memory_stat, b"unevictable" if v2 else b"total_unevictable") or 0
        if swappiness == 0 or 2 * locked > sample.swappable_bytes:
            room = min(0, room)
        return max(0, room) if v2 else room


class CgroupReader:
    def __init__(self, tree: Tree, layout: CgroupLayout) -> None:
        self.tree = tree
        self.layout = layout
        self.disks = DiskTotals(tree)
        self.swap = SwapLimits(tree)

    def _file(self, dirs: Dirs, controller: str, name: str) -> bytes | None:
        return self.tree.read(f"{dirs[controller]}/{name}") if controller in dirs else None

    def cpu_file(self, dirs: Dirs) -> str | None:
        if "cpuacct" not in dirs:
            return None
        return f"{dirs['cpuacct']}/{'cpu.stat' if self.layout.v2 else 'cpuacct.usage'}"

    def cpu_ns_in(self, data: bytes | None) -> int | None:
        if not self.layout.v2:
            return parse.number(data)
        if data and (first_line := _USAGE_FIRST.match(data)):
            return int(first_line[1]) * 1000
        microseconds = parse.keyed(data, b"usage_usec")
        return None if microseconds is None else microseconds * 1000

    def cpu_ns(self, dirs: Dirs) -> int | None:
        path = self.cpu_file(dirs)
        return self.cpu_ns_in(self.tree.read(path)) if path else None

    def pod_cpu_ns(self, pod: PodCgroups) -> int | None:
        own = None if pod.scattered else self.cpu_ns(pod.dirs)
        return rates.total(map(self.cpu_ns, pod.containers.values())) if own is None else own

    def memory_bytes(self, dirs: Dirs) -> int | None:
        return parse.number(self._file(dirs, "memory", "memory.current" if self.layout.v2 else "memory.usage_in_bytes"))

    def memory_files(self, dirs: Dirs) -> tuple[str, ...]:
        """The paths of the cgroup's memory usage and of its peak. Empty if it has no memory controller."""
        names = ("current", "peak") if self.layout.v2 else ("usage_in_bytes", "max_usage_in_bytes")
        return tuple(f"{dirs['memory']}/memory.{name}" for name in names if "memory" in dirs)

    def _memory_alone(self, dirs: Dirs, before: CgroupSample | None) -> CgroupSample:
        usage, peak = [parse.number(self.tree.read(path)) for path in self.memory_files(dirs)] or (None, None)
        if before and (usage, peak) == (before.usage_bytes, before.peak_usage_bytes):
            return before
        working_set = self._working_set(usage, self._file(dirs, "memory", "memory.stat"))
        return CgroupSample(usage_bytes=usage, working_set_bytes=working_set, peak_usage_bytes=peak)

    def sample_memory(
        self, pod: PodCgroups, at: float, before: Mapping[str | None, CgroupSample] | None = None
    ) -> PodSample:
        """Reads only the working sets, with a fifth of the reads of `sample_pod`. `before` is by container."""
        containers = {key: self._memory_alone(dirs, (before or {}).get(key)) for key, dirs in pod.containers.items()}
        return PodSample(at, self._memory_alone(pod.dirs, None), containers)

    def task_count(self, dirs: Dirs) -> int | None:
        """Threads and zombies together."""
        return parse.number(self._file(dirs, "pids", "pids.current"))

    def populated(self, dirs: Dirs) -> bool | None:
        """Whether a live task is in the cgroup or below it, by the kernel's own flag. Only v2 has one."""
        flag = parse.keyed(self._file(dirs, "freezer" if self.layout.v2 else "unified", "cgroup.events"), b"populated")
        return None if flag is None else bool(flag)

    def threads(self, path: str) -> list[int] | None:
        """The TIDs in one cgroup. A process whose last thread is exiting is in this list, and not in `members`."""
        unified = self.layout.v2 or path.startswith(f"{self.layout.mount_of('unified')}/")
        return parse.pids(self.tree.read(f"{path}/{'cgroup.threads' if unified else 'tasks'}"))

    def members(self, path: str) -> list[int] | None:
        """The PIDs in one cgroup. A threaded v2 cgroup lists only its threads."""
        listed = parse.pids(self.tree.read(f"{path}/cgroup.procs"))
        if listed is not None:
            return listed
        tids = self.threads(path)
        if tids is None:
            return None
        statuses = ((tid, parse.status(self.tree.read(f"proc/{tid}/status"))) for tid in tids[:1000])
        return list(dict.fromkeys((status and status.pid) or tid for tid, status in statuses))

    def freezer(self, path: str) -> tuple[Freezer | None, bool | None]:
        """The state, and whether the cgroup was frozen itself."""
        if self.layout.v2:
            requested = parse.number(self.tree.read(f"{path}/cgroup.freeze"))
            frozen = parse.keyed(self.tree.read(f"{path}/cgroup.events"), b"frozen")
            self_frozen = None if requested is None else bool(requested)
            if frozen is None:
                return None, self_frozen
            if frozen:
                return Freezer.FROZEN, self_frozen
            return Freezer.FREEZING if requested else Freezer.THAWED, self_frozen
        state = Freezer.__members__.get(parse.text(self.tree.read(f"{path}/freezer.state") or b"").strip())
        if state is Freezer.THAWED:
            return state, False
        own = parse.number(self.tree.read(f"{path}/freezer.self_freezing"))
        if own is None and parse.number(self.tree.read(f"{path}/freezer.parent_freezing")) == 0 and state:
            own = 1
        return state, None if own is None else bool(own)

    def _frozen(self, path: str) -> bool | None:
        """Reads one file, where `freezer` reads up to three."""
        if self.layout.v2:
            frozen = parse.keyed(self.tree.read(f"{path}/cgroup.events"), b"frozen")
            return None if frozen is None else bool(frozen)
        state = self.tree.read(f"{path}/freezer.state")
        return state.startswith((b"FROZEN", b"FREEZING")) if state else None

    def sample(self, dirs: Dirs, with_pressure: bool = False) -> CgroupSample:
        v2 = self.layout.v2
        sample = CgroupSample()
        read = self.tree.read
        files = {name: read(f"{dirs[owner]}/{name}") if owner in dirs else None for name, owner in _FILES[v2].items()}
        for name, file in _DECLARED[v2]:
            data = files[file.name]
            if file.key:
                sample.set(name, parse.keyed(data, file.key))
            elif file.is_limit:
                sample.set(name, parse.limit(data))
            else:
                sample.set(name, parse.number(data))
        sample.working_set_bytes = self._working_set(sample.usage_bytes, files["memory.stat"])
        if sample.cache_bytes is not None:  # the kernel counts tmpfs as cache too
            sample.cache_bytes = max(0, sample.cache_bytes - (sample.shmem_bytes or 0))
        sample.dirty_bytes = self._dirty_bytes(files["memory.stat"])
        if self.swap.total_bytes and "memory" in dirs:
            sample.swap_room_bytes = self.swap.room_bytes(dirs["memory"], v2, sample, files["memory.stat"])
        if v2:
            sample.cpu_ns = self.cpu_ns_in(files["cpu.stat"])
            sample.throttled_ns = rates.scaled(parse.keyed(files["cpu.stat"], b"throttled_usec"), 1000)
            sample.kernel_bytes = parse.kernel_bytes(files["memory.stat"])
            self._add_v2_formats(sample, dirs, with_pressure)
        else:
            sample.cpu_ns = self.cpu_ns(dirs)
            sample.throttled_ns = parse.keyed(files["cpu.stat"], b"throttled_time")
            self._add_v1_formats(sample, dirs)
        return sample

    def _add_v2_formats(self, sample: CgroupSample, dirs: Dirs, with_pressure: bool) -> None:
        quota, _, period = (self._file(dirs, "cpu", "cpu.max") or b"").partition(b" ")
        sample.limit_millicores = parse.quota_millicores(quota, period)
        sample.read_bytes, sample.write_bytes = self._io_bytes(dirs)
        if with_pressure:
            cpu = self._file(dirs, "cpu", "cpu.pressure")
            sample.cpu_stall_us, sample.cpu_full_stall_us = parse.stall_us(cpu), parse.full_stall_us(cpu)
            sample.memory_stall_us = parse.stall_us(self._file(dirs, "cpu", "memory.pressure"))
            sample.io_stall_us = parse.stall_us(self._file(dirs, "cpu", "io.pressure"))

    def _add_v1_formats(self, sample: CgroupSample, dirs: Dirs) -> None:
        quota_us = self._file(dirs, "cpu", "cpu.cfs_quota_us")
        if parse.number(quota_us):
            sample.limit_millicores = parse.quota_millicores(quota_us, self._file(dirs, "cpu", "cpu.cfs_period_us"))
        sample.read_bytes, sample.write_bytes = self._io_bytes(dirs)

    def _io_bytes(self, dirs: Dirs) -> tuple[int | None, int | None]:
        if self.layout.v2:
            return self.disks.total(parse.io_by_device(self._file(dirs, "blkio", "io.stat")))
        transferred = self._file(dirs, "blkio", f"{_V1_IO}_recursive") or self._file(dirs, "blkio", _V1_IO)
        total = self.disks.total(parse.blkio_by_device(transferred))
        return (None, None) if total == (0, 0) and self._v1_leaves_io_uncounted else total

    @cached_property
    def _v1_leaves_io_uncounted(self) -> bool:
        """Some kernels count only where an I/O limit is set. Then even the root, which booted the node, shows none."""
        return parse.keyed(self.tree.read(f"{self.layout.mount_of('blkio')}/{_V1_IO}"), b"Total") == 0

    def totals(self, dirs: Dirs) -> CgroupSample:
        """Reads only CPU time, the working set and disk I/O, with a third of the reads of `sample`."""
        sample = CgroupSample(self.cpu_ns(dirs))
        stat = self._file(dirs, "memory", "memory.stat")
        sample.working_set_bytes = self._working_set(self.memory_bytes(dirs), stat)
        sample.read_bytes, sample.write_bytes = self._io_bytes(dirs)
        return sample

    def _dirty_bytes(self, memory_stat: bytes | None) -> int | None:
        v2 = self.layout.v2
        dirty = parse.keyed(memory_stat, b"file_dirty" if v2 else b"total_dirty")
        writeback = parse.keyed(memory_stat, b"file_writeback" if v2 else b"total_writeback")
        return None if dirty is None or writeback is None else dirty + writeback

    def _working_set(self, usage: int | None, memory_stat: bytes | None) -> int | None:
        inactive_file = parse.keyed(memory_stat, b"inactive_file" if self.layout.v2 else b"total_inactive_file")
        return None if usage is None or inactive_file is None else max(0, usage - inactive_file)

    def _unchanged(self, dirs: Dirs, before: CgroupSample | None) -> CgroupSample | None:
        """Returns `before` if the cgroup has not run since, and holds as much memory as it did."""
        if before is None or None in (before.cpu_ns, before.usage_bytes):
            return None
        return before if self.cpu_ns(dirs) == before.cpu_ns and self.memory_bytes(dirs) == before.usage_bytes else None

    def sample_pod(
        self, pod: PodCgroups, at: float, before: PodSample | None = None, sandboxes: Collection[str | None] = ()
    ) -> PodSample:
        """Reads the pod's cgroup and its containers'.

        If nothing in the pod's own cgroup differs from `before`, its containers are not read again. Nor is a sandbox
        that has not run and holds as much memory as it did.
        """
        own = self.sample(pod.dirs, with_pressure=True)
        is_scattered = pod.scattered
        if (
            before
            and not is_scattered
            and not self.swap.total_bytes  # a container's swap limit can change with no sign in the pod's cgroup
            and None not in (own.cpu_ns, own.usage_bytes)
            and own == replace(before.pod, frozen=None)
            and before.containers.keys() == pod.containers.keys()
        ):
            containers = before.containers
        else:
            sandbox_samples = {key: before.containers.get(key) for key in sandboxes if key} if before else {}
            containers = {
                key: self._unchanged(dirs, sandbox_samples.get(key)) or self.sample(dirs)
                for key, dirs in pod.containers.items()
            }
        for name in _ADDED_UP:
            if is_scattered or own.get(name) is None:
                own.set(name, rates.total(container.get(name) for container in containers.values()))
        freezer = self.layout.mount_of("freezer")
        states = {self._frozen(member.path) for member in pod.members if member.mount == freezer} - {None}
        own.frozen = any(states) if states else None
        return PodSample(at, own, containers)
