"""Finds a pod that is about to reach a limit on its storage or the end of a volume, or that fills its node's disk."""

from podthaw.api.usage import DISK_FILLING
from podthaw.bundle.model import Bundle, Subject
from podthaw.explain.finding import Finding
from podthaw.explain.node_health.disk_words import amount, held_and_by, how_brief, pace, time_left
from podthaw.explain.running.inputs import Results, context_of, frame_of
from podthaw.reading import Unread
from podthaw.usage.disks import Bound, Gauge
from podthaw.usage.growth import FORECAST_REACH

# What has the limit, and what the limit is called.
_LIMITS = {
    Bound.POD: ("The pod", "its ephemeral-storage limit"),
    Bound.CONTAINER: ("Container {}", "its ephemeral-storage limit"),
    Bound.EMPTY_DIR: ("The emptyDir {}", "its sizeLimit"),
    Bound.VOLUME: ("The volume {}", "its size"),
}
_RAISE_LIMIT = "Make {owner} write less or remove old files, or raise its ephemeral-storage limit."
# By the condition's reason.
DISK_STEPS: dict[str, str] = {
    Bound.POD: _RAISE_LIMIT,
    Bound.CONTAINER: _RAISE_LIMIT,
    Bound.EMPTY_DIR: "Make {owner} write less or remove old files, or raise the emptyDir's sizeLimit.",
    Bound.VOLUME: "Remove files from the volume, or expand it: raise the storage request of its claim, "
    "if its StorageClass allows expansion.",
    Bound.NODE: "Stop what it writes, and remove the files. `kubectl podthaw why node/{node}` says who would be evicted.",
}


def _about_a_limit(gauge: Gauge, when: str) -> str:
    who, limit = _LIMITS[gauge.bound]
    floor = "at least " if gauge.is_partial else ""
    summary = (
        f"{who.format(gauge.name)} holds {floor}{amount(gauge, gauge.used)} of {limit} of {amount(gauge, gauge.size)}."
    )
    is_volume = gauge.bound == Bound.VOLUME
    if is_volume and gauge.is_full:
        summary += " It is full, so writes to it fail."
    elif gauge.growth and gauge.room > 0:
        outcome = "it is full" if is_volume else "the kubelet evicts the pod"
        summary += f" It gains {pace(gauge, gauge.growth.per_second)}, so {outcome} {when}.{how_brief(gauge)}"
    elif is_volume:
        summary += f" Only {amount(gauge, gauge.available)} can still be written."
    else:
        summary += " The kubelet evicts a pod that is over it."
    places = gauge.growers or [place for place in gauge.places if place.bytes > gauge.used / 2]
    if places and gauge.bound != Bound.EMPTY_DIR:
        summary += f" It has {held_and_by(gauge, places[0])}."
    elif places and (writer := places[0].writer):
        summary += f" It is written by {writer.command} (PID {writer.pid})."
    return summary


def _about_the_node(gauge: Gauge, when: str) -> str:
    what = "uses up the inodes of" if gauge.of_inodes else "fills"
    summary = f"The pod {what} its node's disk: it has {held_and_by(gauge, gauge.places[0])}."
    if gauge.is_full:
        return f"{summary} The disk is full."
    if gauge.room <= 0:
        return f"{summary} The disk is past the threshold at which the kubelet evicts pods."
    return f"{summary} {'The kubelet begins to evict pods' if gauge.threshold else 'The disk is full'} {when}.{how_brief(gauge)}"


def _urgency(gauge: Gauge) -> float:
    if gauge.room <= 0 or gauge.is_full:
        return -1
    return float("inf") if gauge.seconds_left is None else gauge.seconds_left


def disk_filling(subject: Subject, bundle: Bundle) -> Results:
    frame = frame_of(subject, bundle)
    if (disk := frame.history.disk) is None:
        return
    slack = frame.threshold(DISK_FILLING, 1, 1.5)
    gauge = min((gauge for gauge in disk.gauges if gauge.is_short(slack)), key=_urgency, default=None)
    if gauge is None:
        if not disk.is_checked:
            yield Unread(DISK_FILLING, "its files and volumes could not all be measured")
        return
    left = gauge.seconds_left or 0
    when = time_left(gauge) + context_of(subject, bundle).at_time(gauge.at + left)
    summary = _about_the_node(gauge, when) if gauge.bound == Bound.NODE else _about_a_limit(gauge, when)
    figures = {}
    if gauge.room > 0 and gauge.runs_out(slack * FORECAST_REACH):
        figures["storage.seconds_to_limit"] = max(0, round(gauge.at + left - frame.sample.at))
    yield Finding(subject, DISK_FILLING, summary, reason=gauge.bound.value, figures=figures)
