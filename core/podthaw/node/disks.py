"""Reads how full the node's disks and its pods' volumes are, and measures a pod's files only when there is a reason.

    each read                     one statvfs for each of the node's disks, and for each volume with a filesystem of its own
    a disk is getting short       every pod, and the node's processes and usual folders: a *survey*
    a pod has a limit             that pod, once the disks have gained an eighth of its room, and then while it grows
    a pod is new, or has written  that pod, as far as a small budget of CPU time goes
    otherwise                     each pod about once an hour, from the same budget
    a capture                     a survey before its samples, and two more after them if a disk has grown meanwhile

A place that has gone is remembered for a while, so the pod that filled a disk is still named after its eviction.
"""

import os
import time
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import partial
from operator import itemgetter
from typing import NamedTuple

from msgspec.structs import replace

from podthaw.api.disks import Filesystem, Storage
from podthaw.api.node_health import DISK_FILLING
from podthaw.kube.pods import Pod
from podthaw.node import parse
from podthaw.node.discovery import CgroupLayout, CgroupSubtree, find_pods, list_pod
from podthaw.node.disk_places import LOCAL_TYPES, Activity, DiskMap, Measurement, Surveyor
from podthaw.node.disk_walk import lower_io_priority
from podthaw.node.kubelet_config import KubeletConfig, KubeletConfigReader
from podthaw.node.pool import DeadlinePool
from podthaw.node.runtime import image_store_bytes
from podthaw.node.threads import pod_of_process
from podthaw.node.tree import LiveTree, Tree
from podthaw.reading import Reading, Unread
from podthaw.text import short_id
from podthaw.usage.disks import Bound, DiskFacts, Gauge, Kind, NodeDisk, Place, PodDisk, Writer, with_claim
from podthaw.usage.growth import FORECAST_REACH, Growth, Point, add_point, brief_growth, steady_growth
from podthaw.usage.node_checks import NodeScene
from podthaw.usage.samples import Mount

_EVERY_SECONDS = 15
_SHORT_SECONDS = 5  # between reads while a disk runs out
_SURVEY_SECONDS = 10
_RESTING_SECONDS = 600  # between surveys of a disk that is short of room and does not change
_ROUTINE_SECONDS = 3600
_MAP_SECONDS = 900
_MAP_SECONDS_WITH_NEW_PODS = 40
_REMEMBER_SECONDS = 600
_EARLY = 2  # a gauge is looked into at this slack, so that its places are known by the time it is flagged
_ROUTINE_CPU_SHARE = 0.00005
_ROUTINE_BURST_SECONDS = 0.5
_URGENT_CPU_SHARE = 0.05  # for one owner
_SURVEY_CPU_SHARE = 0.1
_ROUTINE_ENTRIES = 10_000  # of one folder
_URGENT_ENTRIES = 200_000
_WRITTEN_BYTES = 16 << 20
_MEASURE_SECONDS = 15  # for all the owners of one read
_MEASUREMENTS_TO_LIMIT = 40  # in the time that a growing pod has left
_CAPTURE_STEP_SECONDS = 2  # between the surveys of a capture
_NOTABLE_GAIN = {False: 256 << 10, True: 50}  # in bytes, and in inodes
_MAX_PLACES = 12
_MAX_PIDS = 512  # of one container
_STORAGE = "ephemeral-storage"
_EPHEMERAL = (Kind.LAYER, Kind.LOG, Kind.EMPTY_DIR)  # what the kubelet counts against a pod


@dataclass(slots=True)
class _Track:
    """One place, over time."""

    place: Place
    bytes: list[Point] = field(default_factory=list)
    inodes: list[Point] = field(default_factory=list)

    def since(self, began: float, of_inodes: bool) -> Place:
        """The place, with its gain since then. With one measurement since, the one before is the base."""
        points = self.inodes if of_inodes else self.bytes
        if len(points) < 2 or points[-1][0] < began:
            return self.place
        at, amount = next((point for point in points[:-1] if point[0] >= began), points[-2])
        return replace(self.place, gained=points[-1][1] - amount, gained_seconds=points[-1][0] - at)


@dataclass(slots=True)
class _Owner:
    """A pod, or the node apart from its pods."""

    born_at: float | None  # None if it was there before the reader
    measured_at: float = float("-inf")
    cost: float = 0  # of its last measurement, in CPU seconds
    last: Measurement | None = None
    tracks: dict[tuple[Kind, str, int], _Track] = field(default_factory=dict)
    limits: dict[tuple[Bound, str], list[Point]] = field(default_factory=dict)
    disk: PodDisk = field(default_factory=PodDisk)
    room: float = float("inf")  # to its nearest limit
    due_at: float = float("inf")  # while it grows towards one
    gained_before: int = 0  # the disks' gain at its last measurement
    written: float = 0  # since then, by its cgroup

    def places(self) -> list[Place]:
        return self.last.places if self.last else []

    def take(self, measurement: Measurement | None, now: float) -> list[_Track]:
        """Returns the places that have gone, or lost most of what they held."""
        empty_at = self.measured_at if self.last else self.born_at
        before, self.tracks = self.tracks, {}
        for place in measurement.places if measurement else ():
            key = place.kind, place.path, place.writer.pid if place.writer and not place.path else 0
            old = before.get(key)
            if old and 2 * place.bytes >= old.place.bytes and 2 * place.inodes >= old.place.inodes:
                track = before.pop(key)
                track.place = place if place.writer else replace(place, writer=_last_writer(old.place, place))
            else:
                track = _Track(place)
                if empty_at is not None and empty_at < now and place.kind in _EPHEMERAL and not old:
                    track.bytes, track.inodes = [(empty_at, 0)], [(empty_at, 0)]
            if not place.is_partial:
                add_point(track.bytes, now, place.bytes)
                add_point(track.inodes, now, place.inodes)
            self.tracks[key] = track
        self.last = measurement
        self.measured_at = now
        return list(before.values())


def _last_writer(old: Place, new: Place) -> Writer | None:
    """It stands while the place does not grow, as when its process has just been killed."""
    return old.writer if new.bytes - old.bytes <= old.bytes // 4 else None


@dataclass(slots=True)
class _Level:
    """The bytes or the inodes of one filesystem, over time."""

    points: list[Point] = field(default_factory=list)
    short_at: float = float("-inf")
    growing_since: float = 0  # while it was last short of room and grew
    grew_at: float = float("-inf")
    surveyed_used: int = 0


class _Survey(NamedTuple):
    """A thorough read."""

    began: float  # by time.monotonic
    facts: DiskFacts
    root: str
    mounts: dict[str, Mount]  # by device, as are the gauges
    gauges: dict[str, list[Gauge]]


def _sleep_until(moment: float) -> None:
    time.sleep(max(0, moment - time.monotonic()))


def _total(places: list[Place], *kinds: Kind) -> int:
    return sum(place.bytes for place in places if place.kind in kinds)


def _storage(measurement: Measurement, has_logs: bool) -> Storage:
    places = measurement.places
    return Storage(
        _total(places, Kind.LAYER) if measurement.has_layers else None,
        _total(places, Kind.EMPTY_DIR),
        _total(places, Kind.LOG) if has_logs else None,
        _total(places, Kind.DELETED) if measurement.has_all_files else None,
        _total(places, Kind.VOLUME) or None,
        at_least=any(place.is_partial for place in places),
    )


def _limits(pod: Pod | None, places: list[Place], has_one_disk: bool) -> Iterator[tuple[Bound, str, int, list[Place]]]:
    """Each limit that the kubelet enforces, with the places that it counts."""
    if pod is None or pod.is_critical or pod.finished:
        return
    for volume in pod.spec.volumes:
        if volume.empty_dir and not volume.is_in_memory and (limit := volume.empty_dir.limit_bytes):
            counted = [place for place in places if (place.kind, place.name) == (Kind.EMPTY_DIR, volume.name)]
            yield Bound.EMPTY_DIR, volume.name, limit, counted
    kinds = (Kind.LAYER, Kind.LOG) if has_one_disk else (Kind.LOG,)
    running = sum(spec.limit(_STORAGE) or 0 for spec in pod.long_running_containers)
    if whole := int(max([running, *(spec.limit(_STORAGE) or 0 for spec in pod.spec.init_containers)])):
        yield Bound.POD, "", whole, [place for place in places if place.kind in _EPHEMERAL]
    for spec in pod.spec.containers:  # a sidecar's limit only adds to the pod's
        if 0 < (limit := int(spec.limit(_STORAGE) or 0)) < whole:
            yield Bound.CONTAINER, spec.name, limit, [p for p in places if p.name == spec.name and p.kind in kinds]


def _notable(places: list[Place], of_inodes: bool) -> tuple[Place, ...]:
    largest = sorted(places, key=lambda place: -place.amount(of_inodes))[: _MAX_PLACES // 2]
    growing = sorted((p for p in places if (p.gained or 0) > 0), key=lambda place: -place.per_second)
    return tuple(dict.fromkeys(growing[:_MAX_PLACES] + largest))


class DiskReader:
    def __init__(self) -> None:
        self.seconds: float = _EVERY_SECONDS
        self._stat_pool = DeadlinePool(8)
        self._walk_pool = DeadlinePool(4)
        self._kubelet = KubeletConfigReader()
        self._config = KubeletConfig()
        self._map: DiskMap | None = None
        self._mapped: tuple[float, set[str]] = (0, set())  # when, and the pods that had started by then
        self._levels: dict[tuple[str, bool], _Level] = {}  # by device, and whether it counts inodes
        self._owners: dict[str | None, _Owner] = {}
        self._gone: list[tuple[float, _Track]] = []
        self._cgroups: dict[str, list[CgroupSubtree]] = {}
        self._gained = 0  # by the node's disks, with nothing taken off for what was freed
        self._read_at: float | None = None
        self._surveyed_at = self._surveyed_before = self._images_at = float("-inf")
        self._survey_cost = 0.0
        self._image_bytes: int | None = None
        self._budget = _ROUTINE_BURST_SECONDS
        self._is_brief = False  # all its reads lie within one capture
        self._last_survey: _Survey | None = None

    def read_growth(self, tree: Tree, layout: CgroupLayout, scene: NodeScene) -> Reading[DiskFacts]:
        """For a capture, after its first thorough read. If a disk has grown since, this finds how fast, and where."""
        if (first := self._last_survey) is None:
            return self.read(tree, layout, scene, thorough=True)
        facts: Reading[DiskFacts] = first.facts
        if self._has_grown(first):
            self._is_brief = True
            began = first.began
            for _ in range(2):
                _sleep_until(began + _CAPTURE_STEP_SECONDS)
                began = time.monotonic()
                facts = self.read(tree, layout, scene._replace(at=first.facts.at + began - first.began), thorough=True)
        return facts

    def _has_grown(self, survey: _Survey) -> bool:
        """Whether a filesystem has gained enough since that it, or a pod's limit, could run out."""
        _sleep_until(survey.began + _CAPTURE_STEP_SECONDS * 3 / 4)
        jobs = {device: partial(_statvfs, survey.root, mount) for device, mount in survey.mounts.items()}
        seconds = time.monotonic() - survey.began
        room_to_a_limit = min(owner.room for owner in self._owners.values())
        for device, status in self._stat_pool.run(jobs, 2).items():
            if status is None:
                continue
            used_bytes = (status.f_blocks - status.f_bfree) * status.f_frsize
            for gauge in survey.gauges.get(device, ()):
                gained = (status.f_files - status.f_ffree if gauge.of_inodes else used_bytes) - gauge.used
                room = gauge.room if gauge.of_inodes else min(gauge.room, room_to_a_limit)
                growth = Growth(gained / seconds, seconds, is_brief=True)
                if gained >= _NOTABLE_GAIN[gauge.of_inodes] and growth.uses_up(room, _EARLY * FORECAST_REACH):
                    return True
        return False

    def read(self, tree: Tree, layout: CgroupLayout, scene: NodeScene, thorough: bool = False) -> Reading[DiskFacts]:
        if not tree.is_live:
            return Unread(DISK_FILLING, "the recording has no figures of the disks")
        tree = LiveTree(tree.prefix)  # a capture stores the facts, and none of the files behind them
        now = scene.at
        began = time.monotonic()
        disks = self._disk_map(tree, scene)
        if not disks.disks:
            return Unread(DISK_FILLING, "the node's mounts cannot be read")
        self._follow_pods(tree, layout, scene, thorough)
        volumes = {
            uid: [(with_claim(name, scene.pods.get(uid)), mount) for name, mount in mounts]
            for uid, mounts in disks.volumes.items()
        }
        for uid, owner in self._owners.items():
            if uid and owner.last and owner.last.other_disks:
                volumes.setdefault(uid, []).extend(owner.last.other_disks)
        mounts = {mount.device: mount for own in volumes.values() for _, mount in own if mount.type in LOCAL_TYPES}
        mounts |= disks.disks
        gauges = self._read_gauges(disks, mounts, now)
        own = {device: gauges[device] for device in disks.disks if device in gauges}
        is_survey = thorough or self._needs_survey(own, now)
        if is_survey or not scene.starved:
            self._measure(tree, layout, scene, is_survey)
        if is_survey:
            self._surveyed_before = self._surveyed_at
            self._surveyed_at = now
            self._survey_cost = sum(owner.cost for owner in self._owners.values() if owner.measured_at >= now)
            for device, pair in own.items():
                for gauge in pair:
                    self._levels[device, gauge.of_inodes].surveyed_used = gauge.used
        self._read_at = now
        found = tuple(self._node_disk(disks, device, pair, now, thorough) for device, pair in own.items())
        is_urgent = any(gauge.runs_out() and (gauge.seconds_left or 0) < 600 for pair in own.values() for gauge in pair)
        self.seconds = _SHORT_SECONDS if is_urgent else _EVERY_SECONDS
        unread = tuple(mount.path for device, mount in disks.disks.items() if device not in own)
        facts = DiskFacts(now, found, self._pod_disks(found, volumes, gauges), unread, self._config.is_assumed)
        if thorough:
            self._last_survey = _Survey(began, facts, disks.root, mounts, gauges)
        return facts

    def _disk_map(self, tree: Tree, scene: NodeScene) -> DiskMap:
        """A pod's volumes are mounted by the time that it has started."""
        config = self._kubelet.read(tree, scene.at)
        started = {uid for uid, pod in scene.pods.items() if pod.status.phase == "Running"}
        mapped_at, mapped_pods = self._mapped
        max_age = _MAP_SECONDS if started == mapped_pods else _MAP_SECONDS_WITH_NEW_PODS
        if not (self._map and self._map.disks) or config is not self._config or scene.at - mapped_at > max_age:
            self._config = config
            self._map = DiskMap(tree, config)
            self._mapped = scene.at, started
        return self._map

    def _read_gauges(self, disks: DiskMap, mounts: dict[str, Mount], now: float) -> dict[str, list[Gauge]]:
        jobs = {device: partial(_statvfs, disks.root, mount) for device, mount in mounts.items()}
        self._levels = {key: level for key, level in self._levels.items() if key[0] in mounts}
        found: dict[str, list[Gauge]] = {}
        results = self._stat_pool.run(jobs, 2)
        for device, mount in mounts.items():
            if (status := results.get(device)) is None or not status.f_blocks:
                continue
            block = status.f_frsize
            figures = [(False, status.f_blocks * block, status.f_bfree * block, status.f_bavail * block)]
            if status.f_files:
                figures.append((True, status.f_files, status.f_ffree, status.f_ffree))
            roles = [role for role, own in _roles(disks) if own and own.device == device]
            bound = Bound.NODE if device in disks.disks else Bound.VOLUME
            for of_inodes, size, free, available in figures:
                level = self._levels.setdefault((device, of_inodes), _Level())
                used = size - free
                if level.points and bound == Bound.NODE and not of_inodes:
                    self._gained += max(0, used - level.points[-1][1])
                if not level.points or now > level.points[-1][0]:
                    add_point(level.points, now, used)
                signals = [f"{role}.{'inodesFree' if of_inodes else 'available'}" for role in roles]
                threshold, signal = self._config.threshold(signals, size)
                growth = _growth(level.points, available - threshold, self._is_brief)
                gauge = Gauge(bound, mount.path, of_inodes, used, size, available, growth, threshold, signal, now)
                if gauge.is_short(_EARLY) or gauge.may_be_a_burst:  # its places will tell
                    level.short_at = now
                    if growth:
                        level.growing_since, level.grew_at = now - growth.seconds, now
                found.setdefault(device, []).append(gauge)
        return found

    def _needs_survey(self, own: dict[str, list[Gauge]], now: float) -> bool:
        age = now - self._surveyed_at
        if age < max(_SURVEY_SECONDS - 1, self._survey_cost / _SURVEY_CPU_SHARE):
            return False
        for device, pair in own.items():
            for gauge in pair:
                level = self._levels[device, gauge.of_inodes]
                has_leapt = abs(gauge.used - level.surveyed_used) > gauge.size / 500
                if level.short_at != now:
                    if has_leapt and level.short_at >= self._surveyed_at > now - _REMEMBER_SECONDS:
                        return True  # once more, to see whose files have gone
                    continue
                # A slow leak needs few surveys.
                wait = min((gauge.seconds_left or 0) / 30, _RESTING_SECONDS) if gauge.growth else _RESTING_SECONDS
                if gauge.growth and self._surveyed_before < level.growing_since:
                    wait = 0
                if age >= wait or (has_leapt and age >= self._survey_cost / _URGENT_CPU_SHARE):
                    return True
        return False

    def _follow_pods(self, tree: Tree, layout: CgroupLayout, scene: NodeScene, thorough: bool) -> None:
        now = scene.at
        if thorough:
            self._cgroups = find_pods(tree, layout).roots
        uids = {None, *scene.pods, *scene.load.pods, *(self._cgroups if thorough else ())}
        for uid in self._owners.keys() - uids:
            self._gone += [(now, track) for track in self._owners.pop(uid).tracks.values()]
        for uid in uids - self._owners.keys():
            pod = scene.pods.get(uid or "")
            # A capture has not seen what the disk gained meanwhile, so any young pod would pass for the cause.
            created = pod.metadata.creation_timestamp if pod and not thorough else None
            born_at = created.timestamp() - scene.boot_time if created else None
            room = min((limit for _, _, limit, _ in _limits(pod, [], True)), default=float("inf"))
            self._owners[uid] = _Owner(
                born_at if born_at and now - born_at < _REMEMBER_SECONDS else None,
                disk=PodDisk(is_checked=room == float("inf")),
                room=room,
                gained_before=self._gained,
            )
        self._gone = [entry for entry in self._gone if now - entry[0] < _REMEMBER_SECONDS][-200:]
        passed = now - (self._read_at or now)
        self._budget = min(_ROUTINE_BURST_SECONDS, self._budget + passed * _ROUTINE_CPU_SHARE)
        for uid, consumer in scene.load.pods.items():
            if consumer.io and consumer.io.write_bytes_per_second:
                self._owners[uid].written += consumer.io.write_bytes_per_second * passed

    def _due(self, scene: NodeScene, is_survey: bool) -> list[tuple[str | None, bool]]:
        """Who is to be measured, and whether that is urgent. The urgent come first, then the longest unmeasured, and
        then those with the lowest limit."""
        due = []
        for uid, owner in self._owners.items():
            age = scene.at - owner.measured_at
            gained = self._gained - owner.gained_before
            is_near_limit = scene.at >= owner.due_at or gained > owner.room / 8 or (owner.disk.gauges and age > 60)
            if is_survey or is_near_limit:
                if self._is_brief or age >= max(owner.cost / _URGENT_CPU_SHARE, 1):
                    due.append((uid, True))
                continue
            has_written = age > 25 and min(gained, owner.written) > _WRITTEN_BYTES
            if (has_written or age > _ROUTINE_SECONDS) and uid and _runs(scene, uid):
                due.append((uid, False))
        owners = self._owners
        return sorted(due, key=lambda entry: (not entry[1], owners[entry[0]].measured_at, owners[entry[0]].room))

    def _measure(self, tree: Tree, layout: CgroupLayout, scene: NodeScene, is_survey: bool) -> None:
        due = [entry for entry in self._due(scene, is_survey) if entry[1] or self._budget > 0]
        if not due:
            return
        began = time.monotonic()
        cpu_began = time.thread_time()
        disks = DiskMap(tree, self._config)  # afresh, since a new container can get the device number of an old one
        if any(uid and uid not in self._cgroups and _runs(scene, uid) for uid, _ in due):
            self._cgroups = find_pods(tree, layout).roots
        log_folders = {name.rpartition("_")[2]: name for name in LiveTree(disks.root).names(disks.logs_dir[1:])}
        if not due[0][1]:
            self._budget -= time.thread_time() - cpu_began
        for uid, is_urgent in due:
            spent = time.monotonic() - began
            if spent > _MEASURE_SECONDS or (not is_urgent and self._budget <= 0):
                break
            owner = self._owners[uid]
            surveyor = Surveyor(tree, disks, uid, _URGENT_ENTRIES if is_urgent else _ROUTINE_ENTRIES)
            job = partial(self._measure_one, tree, layout, scene, surveyor, uid, log_folders.get(uid or ""))
            if (result := self._walk_pool.run({uid: job}, _MEASURE_SECONDS).get(uid)) is None:
                owner.disk = replace(owner.disk, gauges=(), is_checked=False)
                continue
            measurement, owner.cost = result
            if not is_urgent:
                self._budget -= owner.cost
            self._gone += [(scene.at, track) for track in owner.take(measurement, scene.at + spent)]
            owner.gained_before = self._gained
            owner.written = 0
            if uid:
                gauges = self._limit_gauges(owner, scene.pods.get(uid), disks)
                is_checked = not any(gauge.is_partial for gauge in gauges)
                short = tuple(gauge for gauge in gauges if gauge.is_short(_EARLY))
                storage = _storage(measurement, uid in log_folders)
                owner.disk = PodDisk(storage, owner.measured_at, short, is_checked, _total(measurement.places, *Kind))

    def _measure_one(
        self, tree: Tree, layout: CgroupLayout, scene: NodeScene, surveyor: Surveyor, uid: str | None, logs: str | None
    ) -> tuple[Measurement, float]:
        """On a worker's thread. Also returns the CPU time that it took."""
        began = time.thread_time()
        lower_io_priority()
        last = self._owners[uid].last
        before = last.activity if last else Activity()
        if uid is None:
            volumes = [p.path for owner in list(self._owners.values()) for p in owner.places() if p.kind == Kind.VOLUME]
            measurement = surveyor.node(_pids_outside_pods(tree), volumes, before)
        else:
            pod = scene.pods.get(uid)
            containers = _containers(tree, layout, uid, self._cgroups.get(uid, []), pod)
            measurement = surveyor.pod(containers, logs, before)
            if pod:
                measurement.places[:] = [replace(place, pod_name=pod.full_name) for place in measurement.places]
        return measurement, time.thread_time() - began

    def _limit_gauges(self, owner: _Owner, pod: Pod | None, disks: DiskMap) -> list[Gauge]:
        now = owner.measured_at
        has_one_disk = len({mount.device for _, mount in _roles(disks) if mount}) == 1
        gauges = []
        owner.due_at = float("inf")
        for bound, name, limit, places in _limits(pod, owner.places(), has_one_disk):
            used = sum(place.bytes for place in places)
            logs = [place.bytes for place in places if place.kind == Kind.LOG]
            # The kubelet rotates logs, so their growth counts only where they alone could reach the limit.
            logs_fit = len(logs) * self._config.max_log_bytes < limit
            points = owner.limits.setdefault((bound, name), [])
            is_partial = any(place.is_partial for place in places)
            if is_partial:
                points.clear()
            else:
                add_point(points, now, used - sum(logs) if logs_fit else used)
            growth = brief_growth(points) if self._is_brief else steady_growth(points)
            earlier_at, earlier = points[max(-3, -len(points))] if points else (now, 0)
            if points and points[-1][1] > earlier:
                left = (limit - used) * (now - earlier_at) / (points[-1][1] - earlier)
                owner.due_at = min(owner.due_at, now + left / _MEASUREMENTS_TO_LIMIT)
            began = now - (growth.seconds if growth else _REMEMBER_SECONDS)
            paths = {place.path for place in places}
            tracked = [track.since(began, False) for track in owner.tracks.values() if track.place.path in paths]
            gauge = Gauge(bound, name, False, used, limit, limit - used, growth, at=now, is_partial=is_partial)
            gauges.append(replace(gauge, places=_notable(tracked, False)))
        owner.room = max(1 << 20, min((gauge.room for gauge in gauges), default=float("inf")))
        return gauges

    def _node_disk(self, disks: DiskMap, device: str, gauges: list[Gauge], now: float, thorough: bool) -> NodeDisk:
        space = gauges[0]
        filesystem = Filesystem(space.name, space.used, space.size)
        filesystem.available_bytes = space.available
        filesystem.eviction_threshold_bytes = None if self._config.is_assumed else space.threshold or None
        for inodes in gauges[1:]:
            filesystem.used_inodes, filesystem.inodes = inodes.used, inodes.size
        levels = [self._levels[device, gauge.of_inodes] for gauge in gauges]
        if not thorough and all(now - level.short_at > _REMEMBER_SECONDS for level in levels):
            return NodeDisk(filesystem, device, tuple(gauges))
        fresh = [owner for owner in self._owners.values() if now - owner.measured_at <= 2 * _RESTING_SECONDS]
        tracks = [track for owner in fresh for track in owner.tracks.values() if track.place.device == device]
        by_kind: dict[Kind, int] = {}
        counted: dict[str, tuple[int, int]] = {}
        for place in {track.place.path or id(track): track.place for track in tracks}.values():
            by_kind[place.kind] = by_kind.get(place.kind, 0) + place.bytes
            if place.pod and place.kind in _EPHEMERAL:
                size, count = counted.get(place.pod, (0, 0))
                counted[place.pod] = size + place.bytes, count + place.inodes
        image_bytes = None
        if disks.imagefs and disks.imagefs.device == device:
            image_bytes = self._images(disks, now, by_kind.get(Kind.LAYER, 0))
        outside = self._owners[None].last
        is_whole = len(fresh) == len(self._owners) and not any(t.place.is_partial and t.place.pod for t in tracks)
        return NodeDisk(
            filesystem,
            device,
            tuple(self._with_places(gauge, device, tracks, now) for gauge in gauges),
            by_kind,
            image_bytes,
            bool(outside and outside.is_pulling),
            is_whole,
            counted,
        )

    def _images(self, disks: DiskMap, now: float, layer_bytes: int) -> int | None:
        if now - self._images_at > _RESTING_SECONDS / 2:
            self._images_at = now
            self._image_bytes = image_store_bytes(disks.root)
            if self._image_bytes is not None and "containerd" in disks.images_dir:  # which counts the writable layers
                self._image_bytes = max(0, self._image_bytes - layer_bytes) or None
        return self._image_bytes

    def _with_places(self, gauge: Gauge, device: str, tracks: list[_Track], now: float) -> Gauge:
        level = self._levels[device, gauge.of_inodes]
        began = level.growing_since if now - level.grew_at < _REMEMBER_SECONDS else now - _REMEMBER_SECONDS
        places = [track.since(began, gauge.of_inodes) for track in tracks]
        gone = [track.since(began, gauge.of_inodes) for _, track in self._gone if track.place.device == device]
        places += [replace(place, is_gone=True) for place in gone if (place.gained or 0) > 0]
        amounts = [used for at, used in level.points if at >= began] or [gauge.used]
        gauge = replace(
            gauge,
            places=_notable(places, gauge.of_inodes),
            is_compared=self._surveyed_before >= began,
            gained=max(amounts) - amounts[0],
            short_at=level.short_at if now - level.short_at < _REMEMBER_SECONDS else None,
        )
        if self._is_brief and gauge.room <= 0:
            # Whoever writes just now has not filled the disk, unless it holds much of what is over the threshold.
            held = sum(place.amount(gauge.of_inodes) for place in gauge.growers)
            if 2 * held <= -gauge.room or not held:
                return replace(gauge, growth=None)
        return gauge

    def _pod_disks(
        self, disks: tuple[NodeDisk, ...], volumes: dict[str, list[tuple[str, Mount]]], gauges: dict[str, list[Gauge]]
    ) -> dict[str, PodDisk]:
        """A pod with nothing to add keeps the same record from read to read, which makes it cheap to compare."""
        pods = {uid: owner.disk for uid, owner in self._owners.items() if uid}
        added: list[tuple[str, Gauge]] = []
        for uid in volumes.keys() & pods.keys():
            for name, mount in volumes[uid]:
                if mount.device not in gauges:
                    pods[uid] = replace(pods[uid], is_checked=False)
                added += [(uid, replace(g, name=name)) for g in gauges.get(mount.device, ()) if g.is_short(_EARLY)]
        for gauge in (gauge for disk in disks for gauge in disk.gauges if gauge.places and gauge.is_short(_EARLY)):
            growers = [place for place in gauge.growers if place.writer or place.kind != Kind.VOLUME]
            for uid in {place.pod for place in growers if place.pod} & pods.keys():
                if own := tuple(place for place in growers if place.pod == uid and not place.is_gone):
                    added.append((uid, replace(gauge, places=own)))
        for uid, gauge in added:
            pods[uid] = replace(pods[uid], gauges=(*pods[uid].gauges, gauge))
        return pods


def _runs(scene: NodeScene, uid: str) -> bool:
    pod = scene.pods.get(uid)
    return bool(pod.running_containers) if pod else uid in scene.load.pods


def _roles(disks: DiskMap) -> tuple[tuple[str, Mount | None], ...]:
    return ("nodefs", disks.nodefs), ("imagefs", disks.imagefs)


def _growth(points: list[Point], room: int, is_brief: bool) -> Growth | None:
    """None also where no pace could matter, or the growth is too small to have taken the disk past its threshold."""
    if is_brief:
        return brief_growth(points)
    gained = points[-1][1] - min(map(itemgetter(1), points))
    growth = steady_growth(points) if gained * _EARLY * FORECAST_REACH >= room else None
    return growth if growth and 2 * growth.per_second * growth.seconds > -room else None


def _statvfs(root: str, mount: Mount) -> os.statvfs_result | None:
    """None also once it is unmounted, when the path would give the figures of the disk below."""
    path = root + mount.path[1:]
    try:
        if mount.path != "/" and mount.type != "btrfs":  # whose subvolumes have device numbers of their own
            device = os.stat(path).st_dev
            if f"{os.major(device)}:{os.minor(device)}" != mount.device:
                return None
        return os.statvfs(path)
    except OSError:
        return None


def _pids_outside_pods(tree: Tree) -> Iterator[int]:
    for pid in tree.pids():
        if tree.first_names(f"proc/{pid}/fd", 1) and pod_of_process(tree, pid) is None:
            yield pid


def _containers(
    tree: Tree, layout: CgroupLayout, uid: str, roots: list[CgroupSubtree], pod: Pod | None
) -> dict[str, list[int]]:
    """The PIDs by the container's name. Where the pod's object is known, the sandbox is left out."""
    names = pod.container_names if pod else {}
    found: dict[str, list[int]] = {}
    for member in list_pod(tree, layout, uid, [root for root in roots if root.mount == roots[0].mount], 128).members:
        key = member.container_id
        if key is None or (names and key not in names):
            continue
        if pids := parse.pids(tree.read(f"{member.path}/cgroup.procs", whole=True)):
            found.setdefault(names.get(key) or short_id(key), []).extend(pids[:_MAX_PIDS])
    return found
