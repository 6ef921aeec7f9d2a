"""Reads how far the node is from the kubelet's eviction threshold and from the OOM killer, and who holds its memory."""

from functools import partial

from podthaw.api.node_health import LOW_MEMORY
from podthaw.node import kmsg, parse
from podthaw.node.cgroups import CgroupReader
from podthaw.node.discovery import USAGE_CONTROLLERS, CgroupLayout, holds_pods
from podthaw.node.kubelet_config import KubeletConfigReader
from podthaw.node.limits import holders
from podthaw.node.limits.holders import MAX_HOLDERS, AllPodsCgroup, RestedScan
from podthaw.node.threads import unit_in
from podthaw.node.tree import Tree
from podthaw.reading import Reading, Unread
from podthaw.usage.growth import Point, add_point, steady_growth
from podthaw.usage.node_checks import NodeScene
from podthaw.usage.node_limits import OOM_KILL_SECONDS, Holder, MemoryFacts, MemoryRoom, NodeKill
from podthaw.usage.oom_log import OomKill, OomLogParser

_QUIET_SECONDS, _LOW_SECONDS = 20, 5
_RESCAN_STEPS = 50  # the holders are read again once what is left has moved by one such part of the total
_MAX_KILLED_PODS = 50
_MEMINFO = (b"MemTotal", b"MemAvailable", b"AnonPages", b"Cached", b"Buffers", b"Inactive(file)", b"SwapFree")


def _of_the_node(meminfo: bytes | None) -> MemoryRoom | None:
    """For the kubelet, the root cgroup's usage is its anonymous and file pages, without the kernel's own memory."""
    values = [value for key in _MEMINFO if (value := parse.meminfo_bytes(meminfo, key)) is not None]
    if len(values) < len(_MEMINFO):
        return None
    total, available, anonymous, cached, buffers, inactive, swap_free = values
    working_set = max(0, anonymous + cached + buffers - inactive)
    return MemoryRoom(total, max(0, total - working_set), available + min(swap_free, anonymous))


def _of_all_pods(cgroups: CgroupReader, folder: str) -> MemoryRoom | None:
    """None if they have no limit, or are far from it even with all their cache."""
    dirs = dict.fromkeys(USAGE_CONTROLLERS if cgroups.layout.v2 else ["memory"], folder)
    limit = parse.limit(cgroups.tree.read(f"{folder}/{'memory.max' if cgroups.layout.v2 else 'memory.limit_in_bytes'}"))
    if not limit or 2 * (cgroups.memory_bytes(dirs) or 0) < limit:
        return None
    sample = cgroups.sample(dirs)
    if sample.working_set_bytes is None or sample.unreclaimable_bytes is None:
        return None
    swappable = min(sample.swap_room_bytes or 0, sample.swappable_bytes)
    available, reclaimable = limit - sample.working_set_bytes, limit - sample.unreclaimable_bytes + max(0, swappable)
    return MemoryRoom(limit, max(0, available), max(0, reclaimable), pods_only=True)


def _over_request(holder: Holder, scene: NodeScene) -> float:
    """The kubelet evicts by this too. A pod that keeps to its request is not what has made the node short."""
    return holder.amount - scene.memory_request(holder.pod_uid)


def _heaviest(tree: Tree, layout: CgroupLayout, scene: NodeScene, pods_only: bool) -> list[Holder]:
    cgroups = CgroupReader(tree, layout)
    found = holders.by_cgroup(tree, layout, lambda dirs: cgroups.totals(dirs).working_set_bytes, pods_only)
    heaviest = sorted(found, key=lambda entry: -_over_request(entry[0], scene))[:MAX_HOLDERS]
    for holder, dirs in heaviest:
        processes = holders.processes_in(cgroups, dirs["memory"])
        holders.with_top_process(holder, ((process, process.rss_bytes) for process in processes))
    return [holder for holder, _ in heaviest]


def _is_node_wide(kill: OomKill) -> bool:
    """Not so for a kill at the limit of a pod, or of a service."""
    return kill.cgroup is not None and (kill.full_cgroup is None or holds_pods(kill.full_cgroup))


def _killed(kill: OomKill) -> Holder:
    victim = kill.victims[0]
    unit = None if kill.pod_uid else unit_in(f"0::{kill.cgroup}".encode())
    amount = max(kill.anon_bytes, victim.rss_bytes)
    return Holder(amount, kill.pod_uid, unit, victim.pid, victim.command, victim.rss_bytes, alike=1)


class _NodeKills:
    """Opens the kernel's log only once the node's counter shows a kill, and reads on only when that rises."""

    def __init__(self) -> None:
        self._log: kmsg.KernelLog | None = None
        self._parser = OomLogParser()
        self._count: int | None = None
        self.latest: NodeKill | None = None
        self.unexplained_at = float("-inf")

    def update(self, tree: Tree, layout: CgroupLayout, scene: NodeScene) -> None:
        before, self._count = self._count, kmsg.node_kill_count(tree)
        if self.latest and scene.at - self.latest.at > OOM_KILL_SECONDS:
            self.latest = None
        if not self._count or self._count == before:
            return
        is_first_reading = self._log is None
        try:
            self._log = self._log or kmsg.open_log(tree)
            kills = list(kmsg.kills_so_far(self._log, self._parser, quiet_seconds=0.3))
        except OSError:
            self.unexplained_at = self.unexplained_at if before is None else scene.at
            return
        if is_first_reading and before != 0:  # the log reaches back to before our start
            kills = [kill for kill in kills if scene.at - kill.at <= OOM_KILL_SECONDS]
        if kills := [kill for kill in kills if _is_node_wide(kill)]:
            # The log's clock drifts, so ours is better for a kill that has just happened.
            is_recent = before is not None and not 0 <= scene.at - kills[-1].at <= 3 * _QUIET_SECONDS
            self._note(kills, scene.at if is_recent else kills[-1].at, tree, layout, scene)

    def _note(self, kills: list[OomKill], at: float, tree: Tree, layout: CgroupLayout, scene: NodeScene) -> None:
        earlier = self.latest
        kill = NodeKill(at, _killed(kills[-1]), len(kills), pods_only=kills[-1].full_cgroup is not None)
        kill.count += earlier.count if earlier else 0
        uids = [*(one.pod_uid for one in reversed(kills) if one.pod_uid), *(earlier.pod_uids if earlier else ())]
        kill.pod_uids = list(dict.fromkeys(uids))[:_MAX_KILLED_PODS]
        # What a victim held is free by now, and it may well have been the heaviest.
        candidates = [*map(_killed, kills), *_heaviest(tree, layout, scene, kill.pods_only)]
        by_owner: dict[tuple[str | None, str | None], Holder] = {}
        for holder in sorted(candidates, key=lambda holder: -_over_request(holder, scene)):
            by_owner.setdefault((holder.pod_uid, holder.unit), holder)
        kill.holders = list(by_owner.values())[:MAX_HOLDERS]
        self.latest = kill


class MemoryReader:
    def __init__(self) -> None:
        self.seconds: float = _QUIET_SECONDS
        self._all_pods = AllPodsCgroup("memory")
        self._config = KubeletConfigReader()
        self._kills = _NodeKills()
        self._holders: RestedScan[list[Holder]] = RestedScan()
        self._used: list[Point] = []
        self._was_low = False

    def read(self, tree: Tree, layout: CgroupLayout, scene: NodeScene, thorough: bool = False) -> Reading[MemoryFacts]:
        node = _of_the_node(tree.read("proc/meminfo", whole=True))
        if node is None:
            return Unread("/proc/meminfo cannot be read")
        rooms = [node]
        folder = self._all_pods.folder(tree, layout)
        if folder and (pods := _of_all_pods(CgroupReader(tree, layout), folder)):
            rooms.append(pods)
        config = self._config.read(tree, scene.at)
        if not config.is_assumed:
            for one in rooms:
                one.threshold_bytes, _ = config.threshold(["memory.available"], one.total_bytes)
        raised = LOW_MEMORY in scene.raised
        room = min(rooms, key=lambda one: (not one.is_low(raised), one.left_bytes))
        is_low = room.is_low(raised)
        facts = MemoryFacts(room, confirmed=is_low and (self._was_low or raised or thorough or room.is_evicting))
        # A node that is packed within its requests stays low for good, with no finding, and must not cost more for that.
        self.seconds = _LOW_SECONDS if is_low and (raised or not self._was_low) else _QUIET_SECONDS
        self._was_low = is_low
        if not self._used or scene.at > self._used[-1][0]:
            add_point(self._used, scene.at, node.total_bytes - node.reclaimable_bytes)
        if facts.confirmed:
            facts.growth = steady_growth(self._used)
            key = room.pods_only, room.is_evicting, raised, room.left_bytes * _RESCAN_STEPS // room.total_bytes
            scan = partial(_heaviest, tree, layout, scene, room.pods_only)
            facts.holders = self._holders.get(key, scene.at, scan, is_urgent=raised)
        else:
            self._holders.forget()
        self._kills.update(tree, layout, scene)
        facts.kill = self._kills.latest
        facts.unexplained_kill = scene.at - self._kills.unexplained_at <= OOM_KILL_SECONDS
        return facts
