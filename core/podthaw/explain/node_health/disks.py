"""Finds a disk of the node that runs out of space or inodes: who fills it, and whom the kubelet evicts for it."""

import shlex
from collections.abc import Iterator

from msgspec.structs import replace

from podthaw.api.node_health import DISK_FILLING, INODES_FILLING, Culprit, NodeFinding
from podthaw.explain.node_health.disk_words import amount, held, held_and_by, how_brief, pace, time_left
from podthaw.explain.nodes.eviction_message import LOW_ON
from podthaw.reading import Unread
from podthaw.text import capitalised, format_bytes, join_with_and, listing
from podthaw.usage.disks import DiskFacts, Gauge, Kind, NodeDisk, Place
from podthaw.usage.growth import FORECAST_REACH, Growth
from podthaw.usage.node_checks import NodeScene

_PRESSURE_SECONDS = 300  # the kubelet's default evictionPressureTransitionPeriod
_LARGE_SHARE = 0.1
_NAMED_IN_SUMMARY = 2
_KINDS = {
    Kind.EMPTY_DIR: "emptyDirs",
    Kind.LAYER: "writable layers",
    Kind.LOG: "pods' logs",
    Kind.VOLUME: "volumes",
    Kind.DELETED: "deleted files",
}
_STEPS = {
    Kind.EMPTY_DIR: "Make {who} remove what it no longer needs, or replace the pod, which empties its emptyDir. "
    "With a sizeLimit on the emptyDir, only that pod is evicted next time.",
    Kind.LAYER: "Make {who} remove what it no longer needs, or replace the pod, which drops its writable layer. "
    "With an ephemeral-storage limit, only that pod is evicted next time.",
    Kind.LOG: "Make {who} log less, or lower the kubelet's containerLogMaxSize and containerLogMaxFiles.",
    Kind.VOLUME: "Stop what {who} writes to that volume, and remove files from it. It is a folder of the node, "
    "so neither an eviction nor deleting the pod frees it.",
    Kind.DELETED: "Make the process close the file, or restart {who}. du does not show a deleted file, "
    "and evicting other pods does not free it.",
    Kind.FILE: "Stop what {who} writes to that file, and truncate the file. Evicting pods does not free it.",
    Kind.FOLDER: "Remove what is not needed from {name} on the node, and stop what writes there. "
    "Evicting pods does not free it.",
}
_SEARCH = "Find what takes it, on the node: `du -x{option} -d3 {path} | sort -{order} | tail`. Or give the node a larger disk."


def _owner(scene: NodeScene, place: Place) -> str | None:
    if place.pod:
        return f"pod {place.pod_name or scene.pod_name(place.pod).full_name}"
    return f"the unit {place.writer.unit}" if place.writer and place.writer.unit else None


def _culprit(scene: NodeScene, gauge: Gauge, place: Place) -> Culprit:
    culprit = Culprit(scene.pod_name(place.pod) if place.pod else None, detail=held(gauge, place))
    if culprit.pod and place.pod_name:  # its object may be gone by now
        culprit.pod.namespace, _, culprit.pod.name = place.pod_name.partition("/")
    if place.writer:
        culprit.unit, culprit.pid, culprit.command = place.writer.unit, place.writer.pid, place.writer.command
    return culprit


def _evicted(scene: NodeScene, gauge: Gauge) -> list[str]:
    """The pods that the kubelet has just evicted for this resource."""
    found = []
    for uid, pod in scene.pods.items():
        low_on = LOW_ON.search(pod.status.message or "") if pod.status.reason == "Evicted" else None
        if low_on and low_on[1] == ("inodes" if gauge.of_inodes else "ephemeral-storage"):
            disruption = pod.disruption.last_transition_time if pod.disruption else None
            ended_at = disruption.timestamp() if disruption else pod.finished_at
            if ended_at and scene.boot_time + scene.at - ended_at - (scene.clock_skew or 0) < _PRESSURE_SECONDS:
                found.append(uid)
    return found


def _next_evicted(scene: NodeScene, disk: NodeDisk, gauge: Gauge) -> str | None:
    """The kubelet takes pods over their request first, then the lowest priority, then the most over the request."""
    ranked = []
    for uid, (size, inodes) in disk.counted.items():
        if (pod := scene.pods.get(uid)) and not pod.finished and not pod.is_critical:
            if pod.spec.priority is None:  # a recording leaves it out
                return None
            over = inodes if gauge.of_inodes else size - (pod.request("ephemeral-storage") or 0)
            ranked.append((over <= 0, pod.spec.priority, -over, uid))
    return min(ranked)[-1] if ranked else None


def _blamed(gauge: Gauge) -> tuple[list[Place], bool]:
    """The places to name, and whether they are known to have caused it."""
    growers = gauge.growers
    if gauge.growth:
        is_explained = sum(place.per_second for place in growers) >= gauge.growth.per_second / 2
    else:
        is_explained = bool(growers) and sum(place.gained or 0 for place in growers) >= gauge.gained / 2
    if is_explained:
        return growers, all(place.writer or place.kind != Kind.VOLUME for place in growers)
    present = [place for place in gauge.places if not place.is_gone and place not in growers]
    present.sort(key=lambda place: (-place.amount(gauge.of_inodes), place.writer is None))
    # A folder that is too large to walk can hide any growth. One that is known to stand still is not what grows.
    least = _LARGE_SHARE * (gauge.used if gauge.gained < gauge.size / 100 else gauge.gained)
    suspects = [
        place
        for place in present
        if (place.is_partial and place.pod)
        or (place.amount(gauge.of_inodes) >= least and not (gauge.growth and place.gained is not None))
    ]
    return growers + suspects, False


def _state(gauge: Gauge, reason: str, is_assumed: bool, scene: NodeScene) -> str:
    disk = f"The disk at {gauge.name}"
    left = (
        f"{amount(gauge, gauge.available)} of {f'{gauge.size:,}' if gauge.of_inodes else format_bytes(gauge.size)} left"
    )
    note = ", assumed, since its settings could not be read" if is_assumed else ""
    threshold = f"the kubelet's eviction threshold of {amount(gauge, gauge.threshold)} ({gauge.signal}{note})"
    if reason == "Full":
        return f"{disk} {'has no inodes left' if gauge.of_inodes else 'is full'}, so writes to it fail."
    if reason == "PastThreshold":
        return f"{disk} has {left}, which is below {threshold}."
    if reason == "Evicted":
        return f"{disk} fell below {threshold}, and now has {left}."
    assert gauge.growth is not None
    outcome = f"reaches {threshold}" if gauge.threshold else "runs out"
    when = f"{time_left(gauge)}, at {scene.date(scene.at + (gauge.seconds_left or 0))}"
    return (
        f"{disk} {outcome} {when}. It has {left}, and loses {pace(gauge, gauge.growth.per_second)}.{how_brief(gauge)}"
    )


def _who(scene: NodeScene, disk: NodeDisk, gauge: Gauge, blamed: list[Place], is_sure: bool) -> Iterator[str]:
    for place in blamed[:_NAMED_IN_SUMMARY]:
        verb = "had" if place.is_gone else "has"
        yield f"{capitalised(_owner(scene, place) or 'outside pods, the node')} {verb} {held_and_by(gauge, place)}."
    if disk.is_pulling and not is_sure:
        yield "The runtime is pulling an image."
    elif not blamed and gauge.growth:
        is_known = disk.is_surveyed and gauge.is_compared
        yield "No pod's files grow that fast." if is_known else "Who fills it is not known yet."
    elif not blamed:
        yield "No one pod holds much of it." if disk.is_surveyed else "Not every pod could be measured."
    if gauge.of_inodes or (blamed and (blamed[0].is_gone or blamed[0].bytes >= gauge.used / 2)):
        return
    sizes = [(size, _KINDS[kind]) for kind, size in disk.bytes_by_kind.items() if kind in _KINDS]
    sizes.append((disk.image_bytes or 0, "images"))
    floor = "" if disk.is_surveyed else "at least "
    large = [entry for entry in sorted(sizes, reverse=True) if entry[0] > gauge.used / 100]
    if parts := [f"{floor}{format_bytes(size)} of {what}" for size, what in large]:
        yield f"The {format_bytes(gauge.used)} in use include {join_with_and(parts)}."


def _next_step(scene: NodeScene, disk: NodeDisk, gauge: Gauge, blamed: list[Place]) -> str:
    if blamed:
        who = _owner(scene, blamed[0]) or "the process"
        if blamed[0].is_gone:
            return f"The files are gone. Keep {who} from writing as much again, or give it a volume of its own."
        return _STEPS[blamed[0].kind].format(who=who, name=blamed[0].name)
    if not gauge.of_inodes and (disk.is_pulling or (disk.image_bytes or 0) > gauge.used / 2):
        return "Remove unused images, on the node: `crictl rmi --prune`. Or give the node a larger disk."
    option, order = (" --inodes", "n") if gauge.of_inodes else ("h", "h")
    return _SEARCH.format(option=option, path=shlex.quote(gauge.name), order=order)


def _reason(scene: NodeScene, disk: NodeDisk, gauge: Gauge, kind: str, evicted: list[str]) -> str | None:
    if gauge.is_full:
        return "Full"
    if gauge.room < 0:
        return "PastThreshold"
    reach = FORECAST_REACH * (1.5 if kind in scene.raised else 1)
    blamed, is_sure = _blamed(gauge)
    if gauge.growth and gauge.growth.is_brief and disk.is_pulling and not any(place.pod for place in blamed):
        reach /= 30  # to one minute
    elif not is_sure and (disk.is_pulling or not gauge.is_compared):
        reach /= 4  # a pull ends by itself, and the next survey may name the culprit
    elif not blamed:
        reach /= 2
    if gauge.runs_out(reach):
        return "Filling"
    return "Evicted" if evicted else None


def _finding(facts: DiskFacts, scene: NodeScene, disk: NodeDisk, gauge: Gauge) -> NodeFinding | None:
    kind = INODES_FILLING if gauge.of_inodes else DISK_FILLING
    evicted = _evicted(scene, gauge) if gauge.threshold else []
    if (reason := _reason(scene, disk, gauge, kind, evicted)) is None:
        return None
    if reason != "Filling" and not gauge.runs_out():
        gauge = replace(gauge, growth=None)
    blamed, is_sure = _blamed(gauge)
    sentences = [_state(gauge, reason, facts.thresholds_are_assumed, scene), *_who(scene, disk, gauge, blamed, is_sure)]
    victims = evicted
    if evicted:
        sentences.append(f"The kubelet has evicted {listing(scene.pod_name(uid).full_name for uid in evicted)}.")
    elif gauge.threshold and (first := _next_evicted(scene, disk, gauge)):
        victims = [first]
        sentences.append(f"The kubelet would evict {scene.pod_name(first).full_name} first.")
    is_sure_of_threshold = not facts.thresholds_are_assumed or reason in ("Full", "Evicted")
    is_brief = gauge.growth is not None and gauge.growth.is_brief
    return NodeFinding(
        kind,
        reason,
        " ".join(sentences),
        _next_step(scene, disk, gauge, blamed),
        about=gauge.name,
        since=scene.date(scene.at - gauge.growth.seconds) if gauge.growth and not is_brief else None,
        likely=(bool(blamed) and not is_sure) or not is_sure_of_threshold or is_brief,
        warning=reason == "Filling",
        seconds_left=round(gauge.seconds_left or 0) if reason == "Filling" else None,
        culprits=[_culprit(scene, gauge, place) for place in blamed],
        victims=[scene.pod_name(uid) for uid in victims],
        whole_node=reason != "Filling",
    )


def _burst_or_flood(scene: NodeScene, disk: NodeDisk, gauge: Gauge, growth: Growth) -> Unread:
    owners = [owner for place in gauge.growers if (owner := _owner(scene, place))]
    to = " to an image pull" if disk.is_pulling else f" to {owners[0]}" if owners else ""
    return Unread(
        INODES_FILLING if gauge.of_inodes else DISK_FILLING,
        f"the disk at {gauge.name} loses {pace(gauge, growth.per_second)}{to}, but a few seconds cannot tell a burst "
        "from a flood: look again in a minute",
    )


def disks_filling(facts: DiskFacts, scene: NodeScene) -> Iterator[NodeFinding | Unread]:
    for path in facts.unread:
        for kind in (DISK_FILLING, INODES_FILLING):
            yield Unread(kind, f"the disk at {path} does not answer")
    for disk in facts.disks:
        for gauge in disk.gauges:
            if gauge.short_at is not None and (finding := _finding(facts, scene, disk, gauge)):
                yield finding
            elif gauge.growth and gauge.growth.is_brief and gauge.growth.uses_up(gauge.room):
                yield _burst_or_flood(scene, disk, gauge, gauge.growth)
