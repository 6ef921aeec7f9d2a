"""The parts of a pod's history that are not figures.

A Run says which pod the history is of: its names, its workload, its requests and limits, and how it ended. A Mark says
what happened to it: a restart, an OOM kill or a condition. The node has a Run too, with its services as containers.
"""

from collections.abc import Iterator, Sequence

from podthaw.api.ending import EndedBy, Ending
from podthaw.api.record import Condition, parse_time
from podthaw.api.usage import CONDITIONS, FAILED, OOM_KILLED, Cpu, Memory, Oom, OomScope
from podthaw.history.model import (
    ENDED_MARK,
    RESTART_MARK,
    WHOLE,
    CgroupSeconds,
    HistoryMark,
    PodRun,
    PodSeconds,
    RecordedProcess,
    RequestsAndLimits,
)
from podthaw.kube.pod_spec import ContainerSpec
from podthaw.kube.pods import Pod
from podthaw.text import clip, short_id
from podthaw.usage import rates
from podthaw.usage.node import NodeLoad, PodOf, consumer_millicores, consumer_working_set
from podthaw.usage.oom import describe_oom
from podthaw.usage.recent import PodHistory
from podthaw.usage.samples import CgroupSample

NODE_UID = "node"
DELETED = "Deleted"
MAX_LABELS = 32

_MAX_CONTAINER_NAMES = 64
_MAX_SERVICES = 5
_STATUS_KILL = "status:"  # begins the key of a kill that the pod's status told of
_SAME_KILL_SECONDS = 60
_DAY = 86400
_FIRST_SCHEDULED_AT = 1_577_836_800  # 2020, before which no CronJob counted in minutes


def _is_scheduled_time(suffix: str, created_at: int | None) -> bool:
    """A CronJob names each Job after its scheduled time, in minutes since 1970. A date such as 20261229 is none."""
    if not (len(suffix) == 8 and suffix.isascii() and suffix.isdigit()):
        return False
    scheduled_at = 60 * int(suffix)
    if created_at is None:
        return scheduled_at > _FIRST_SCHEDULED_AT
    return created_at - 14 * _DAY <= scheduled_at <= created_at + _DAY


def workload_of(run: PodRun) -> str:
    """Such as Deployment/web. A Job that a CronJob made counts as the CronJob, since each run has a new Job."""
    kind, _, name = (run.workload or f"Pod/{run.name}").partition("/")
    stem, _, suffix = name.rpartition("-")
    if kind == "Job" and stem and _is_scheduled_time(suffix, run.created_at):
        return f"CronJob/{stem}"
    return f"{kind}/{name}"


def belongs_to(run: PodRun, workload: str) -> bool:
    return workload.lower() in ((run.workload or "").lower(), workload_of(run).lower())


def _sizes(spec: Pod | ContainerSpec, sample: CgroupSample | None, is_init: bool = False) -> RequestsAndLimits:
    """The limits come from the cgroup, since those are the ones in force."""
    limits = sample or CgroupSample()
    cpu = rates.scaled(spec.request("cpu"), 1000) or None
    memory = rates.scaled(spec.request("memory")) or None
    return RequestsAndLimits(cpu, limits.limit_millicores, memory, limits.limit_bytes, is_init)


def run_inputs(history: PodHistory) -> object:
    """All that `run_of` takes from a history, in a form that is quick to compare."""
    cgroups = (entry for sample in history.samples for entry in ((None, sample.pod), *sample.containers.items()))
    return {key: (c.limit_millicores, c.limit_bytes) for key, c in cgroups}, history.conditions.unchecked


def _started_at(pod: Pod, node_lag: int) -> int | None:
    times = [ending.started_at for status in pod.statuses for ending in status.endings if ending.started_at]
    if pod.status.start_time and (pod.running_containers or any(s.restart_count for s in pod.statuses) or not times):
        times.append(pod.status.start_time)  # the status does not tell when the first container began
    return round(min(times).timestamp()) + node_lag if times else None


def _is_unready(pod: Pod) -> bool | None:
    if pod.finished or pod.deadline is not None:
        return None
    return any(status.ready is False and not status.state.terminated for status in pod.status.container_statuses)


def _ending(pod: Pod, deleted: bool, ended_badly: bool) -> str | None:
    # A pod that is deleted while it runs also ends as Succeeded or Failed, so the phase alone does not tell.
    if pod.finished and (pod.deadline is None or (pod.workload or "").startswith("Job/")):
        # The kubelet says Succeeded of any exit code 0, also of a program that obeyed an eviction or a probe.
        return FAILED if ended_badly or pod.status.reason else pod.status.phase
    return DELETED if deleted else None


def run_of(pod: Pod, history: PodHistory | None, deleted: bool, node_lag: int = 0, ended_badly: bool = False) -> PodRun:
    """`node_lag` is added to the times that the kubelet wrote."""
    names = pod.container_names
    metadata = pod.metadata
    samples = history.samples if history else ()
    by_name = {names[key]: c for sample in samples for key, c in sample.containers.items() if key in names}
    sizes = {WHOLE: _sizes(pod, samples[-1].pod)} if samples else {}
    for specs, is_init in ((pod.spec.containers, False), (pod.spec.init_containers, True)):
        sizes |= {spec.name: _sizes(spec, by_name[spec.name], is_init) for spec in specs if spec.name in by_name}
    unchecked = history.conditions.unchecked if history else None
    return PodRun(
        metadata.uid,
        metadata.namespace or "default",
        metadata.name,
        pod.workload,
        dict(list(metadata.labels.items())[:MAX_LABELS]),
        {short_id(key): name for key, name in names.items()},
        sizes,
        _ending(pod, deleted, ended_badly),
        [] if unchecked is None else sorted(CONDITIONS.keys() - unchecked),
        started_at=_started_at(pod, node_lag),
        marks_endings=True,
        created_at=round(metadata.creation_timestamp.timestamp()) if metadata.creation_timestamp else None,
        unready=_is_unready(pod),
        has_pod_resources=pod.spec.resources is not None,
    )


def merge_runs(old: PodRun | None, new: PodRun, now: int) -> PodRun:
    """Adds to `new` what has gone from the pod since `old`, such as an init container's cgroup, and returns it."""
    if old:
        new.container_names = dict(list((old.container_names | new.container_names).items())[-_MAX_CONTAINER_NAMES:])
        new.sizes = old.sizes | new.sizes
        new.checked_conditions = sorted({*old.checked_conditions, *new.checked_conditions})
        is_corrected = (old.ending, new.ending) == ("Succeeded", FAILED)  # who ended it is known a moment later
        new.ending = FAILED if is_corrected else old.ending or new.ending
        new.started_at = min(filter(None, (old.started_at, new.started_at)), default=None)
        became_ready = old.unready and new.unready is False
        new.ready_at = now if became_ready else new.ready_at or old.ready_at
        if new.unready is None:
            new.unready = old.unready
    return new


def _limit_of(run: PodRun | None, container: str | None) -> int | None:
    return run.sizes.get(container, RequestsAndLimits()).limit_bytes if run and container else None


def _status_kill(key: str, at: int, container: str | None, limit_bytes: int | None) -> HistoryMark:
    message = f"Container {container} was OOM-killed, as the pod's status tells."
    return HistoryMark(OOM_KILLED, f"{_STATUS_KILL}{key}", at, at, message, "", container, limit_bytes)


def run_key(container_id: str) -> str:
    """The key of the marks about one run of a container."""
    return container_id[-12:]


def ended_mark(container_id: str, at: int, ending: Ending) -> HistoryMark:
    return HistoryMark(
        ENDED_MARK,
        run_key(container_id),
        at,
        at,
        ending.message or f"Container {ending.container} ended.",
        ending.by,
        ending.container,
        exit_code=ending.exit_code,
        signal=ending.signal,
        detail=ending.reason,
        is_likely=ending.is_likely,
    )


def each_ending_once(marks: Sequence[HistoryMark]) -> list[HistoryMark]:
    """For a list that people read. An ending stands for the restart after it, and an OOM kill for the ending that it caused."""
    ended = {mark.key for mark in marks if mark.type == ENDED_MARK}
    kills = [mark for mark in marks if mark.type == OOM_KILLED]

    def is_repeat(mark: HistoryMark) -> bool:
        if mark.type == ENDED_MARK and mark.reason == EndedBy.OOM_KILLER:
            return any(_is_same_kill(kill, mark) for kill in kills)
        return mark.type == RESTART_MARK and mark.key in ended

    return [mark for mark in marks if not is_repeat(mark)]


def _is_same_kill(kill: HistoryMark, mark: HistoryMark) -> bool:
    return kill.container in (None, mark.container) and abs(kill.at - mark.at) <= _SAME_KILL_SECONDS


def ending_marks(pod: Pod, run: PodRun, node_lag: int, now: int) -> Iterator[HistoryMark]:
    """The restarts and OOM kills that the pod's status tells of."""
    for status in pod.statuses:
        for ending in status.endings:
            at = max(1, min(now, round(ending.finished_at.timestamp()) + node_lag)) if ending.finished_at else now
            key = run_key(ending.container_id or "")
            reason = clip(ending.reason or "Unknown", 40)
            if ending is status.last_state.terminated and key and ending.finished_at:
                message = f"Container {status.name} ended ({reason}), to be started again."
                yield HistoryMark(RESTART_MARK, key, at, at, message, reason, status.name)
            if reason == OOM_KILLED:
                yield _status_kill(key or status.name, at, status.name, _limit_of(run, status.name))


def without_repeated_kills(marks: Sequence[HistoryMark]) -> list[HistoryMark]:
    """Leaves out a kill from the pod's status where the node told of the same kill."""
    seen = [mark for mark in marks if mark.type == OOM_KILLED and not mark.key.startswith(_STATUS_KILL)]

    def is_repeat(mark: HistoryMark) -> bool:
        return mark.key.startswith(_STATUS_KILL) and any(_is_same_kill(kill, mark) for kill in seen)

    return [mark for mark in marks if not is_repeat(mark)]


def kills_among(marks: Sequence[HistoryMark]) -> list[HistoryMark]:
    """Earlier releases stored a kill from the pod's status only as the reason of a restart."""
    kills = {mark.key: mark for mark in marks if mark.type == OOM_KILLED}
    for mark in marks:
        if mark.type == RESTART_MARK and mark.reason == OOM_KILLED:
            kill = _status_kill(mark.key, mark.at, mark.container, None)
            kills.setdefault(kill.key, kill)
    return without_repeated_kills(list(kills.values()))


def kill_mark(key: str, at: int, oom: Oom, run: PodRun | None) -> HistoryMark:
    """The mark keeps the limit of that time, since the pod may be resized later."""
    own_limit = None if oom.scope == OomScope.NODE else oom.limit_bytes or _limit_of(run, oom.container)
    return HistoryMark(OOM_KILLED, key, at, at, describe_oom(oom), oom.scope or "", oom.container, own_limit)


def condition_mark(condition: Condition, until: int) -> HistoryMark:
    at = round(parse_time(condition.last_transition_time))
    return HistoryMark(condition.type, str(at), at, until, condition.message, condition.reason)


def _largest_of_the_node(node: NodeLoad, pod_of: PodOf) -> list[RecordedProcess]:
    """The largest process of the pod or service that holds most memory. Its `container_id` says which that is."""
    owners = [*node.pods.values(), *node.services]
    owner = max((one for one in owners if one.largest_process), key=consumer_working_set, default=None)
    if owner is None or (process := owner.largest_process) is None:
        return []
    name = owner.name
    if name in node.pods:
        pod = pod_of(name)
        name = f"pod {pod.full_name if pod else name}"
    return [RecordedProcess(process.pid, process.command, None, process.rss_bytes, container_id=name)]


def node_seconds(node: NodeLoad, at: int, until: int, pod_of: PodOf) -> PodSeconds:
    """The node is read once in each window, so its figures are that window's. Services stand in for containers."""

    def columns(millicores: int | None, held: int | None) -> CgroupSeconds:
        return CgroupSeconds([millicores], [None if held is None else held >> 10])

    series = {WHOLE: columns(node.millicores, node.working_set_bytes)}
    processes = []
    for weight in (consumer_millicores, consumer_working_set):
        for service in sorted(node.services, key=weight, reverse=True)[:_MAX_SERVICES]:
            cpu, memory = service.cpu or Cpu(), service.memory or Memory()
            series[service.name] = columns(cpu.millicores, memory.working_set_bytes)
    for service in node.services:
        if busy := service.busiest_process:
            processes.append(RecordedProcess(busy.pid, busy.command, busy.millicores, 0, container_id=service.name))
    # A busy process counts only for the seconds that list it, and the largest holds until the next that has any.
    seconds = range(until - at if processes else 1)
    processes += _largest_of_the_node(node, pod_of)
    return PodSeconds(at, until, series, dict.fromkeys(seconds, processes) if processes else {})
