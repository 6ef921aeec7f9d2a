"""Whose history it is, and what happened to it besides its figures."""

from collections.abc import Iterator

from podthaw.api.pods import ContainerSpec, Pod
from podthaw.api.record import Condition, parse_time
from podthaw.api.usage import CONDITIONS, OOM_KILLED, Cpu, Memory, Oom, OomScope
from podthaw.rules.history.model import RESTARTED, WHOLE, Columns, Mark, Run, Seconds, Seen, Sizes
from podthaw.rules.samples import CgroupSample
from podthaw.rules.text import clip, short_id
from podthaw.rules.usage import kills, rates
from podthaw.rules.usage.history import PodHistory
from podthaw.rules.usage.node import Surroundings, bytes_of, millicores_of

NODE_UID = "node"
DELETED = "Deleted"
_MOST_NAMES, _MOST_LABELS, _MOST_SERVICES = 64, 32, 5
_JOB_SUFFIX_DIGITS = 8  # a CronJob names each Job after its time, in minutes


def workload_of(run: Run) -> str:
    """A CronJob's pods are owned by a new Job each time."""
    kind, _, name = (run.workload or f"Pod/{run.name}").partition("/")
    stem, _, suffix = name.rpartition("-")
    is_scheduled = kind == "Job" and stem and suffix.isdigit() and len(suffix) == _JOB_SUFFIX_DIGITS
    return f"CronJob/{stem}" if is_scheduled else f"{kind}/{name}"


def belongs_to(run: Run, workload: str) -> bool:
    return workload.lower() in ((run.workload or "").lower(), workload_of(run).lower())


def _sizes(spec: Pod | ContainerSpec, sample: CgroupSample | None, is_init: bool = False) -> Sizes:
    """The limits are the cgroup's, which are those that hold."""
    limits = sample or CgroupSample()
    cpu, memory = rates.scaled(spec.request("cpu"), 1000) or None, rates.scaled(spec.request("memory")) or None
    return Sizes(cpu, limits.limit_millicores, memory, limits.limit_bytes, is_init)


def facts_of(history: PodHistory) -> object:
    """All that `run_of` takes from a history, in a form that is quick to compare."""
    cgroups = (entry for sample in history.samples for entry in ((None, sample.pod), *sample.containers.items()))
    return {key: (c.limit_millicores, c.limit_bytes) for key, c in cgroups}, history.conditions.unchecked


def run_of(pod: Pod, history: PodHistory | None, deleted: bool) -> Run:
    names, metadata = pod.container_names, pod.metadata
    samples = history.samples if history else ()
    by_name = {names[key]: c for sample in samples for key, c in sample.containers.items() if key in names}
    sizes = {WHOLE: _sizes(pod, samples[-1].pod)} if samples else {}
    for specs, is_init in ((pod.spec.containers, False), (pod.spec.init_containers, True)):
        sizes |= {spec.name: _sizes(spec, by_name[spec.name], is_init) for spec in specs if spec.name in by_name}
    unchecked = history.conditions.unchecked if history else None
    # Any pod that is deleted ends in one of those phases too.
    ran_to_its_end = pod.finished and (pod.deadline is None or (pod.workload or "").startswith("Job/"))
    return Run(
        metadata.uid,
        metadata.namespace or "default",
        metadata.name,
        pod.workload,
        dict(list(metadata.labels.items())[:_MOST_LABELS]),
        {short_id(key): name for key, name in names.items()},
        sizes,
        pod.status.phase if ran_to_its_end else DELETED if deleted else None,
        [] if unchecked is None else sorted(CONDITIONS.keys() - unchecked),
    )


def updated(old: Run | None, new: Run) -> Run:
    """What has gone from the pod, such as an init container's cgroup, stays known."""
    if old:
        new.container_names = dict(list((old.container_names | new.container_names).items())[-_MOST_NAMES:])
        new.sizes, new.judged = old.sizes | new.sizes, sorted({*old.judged, *new.judged})
        new.ending = old.ending or new.ending
    return new


def restarts(pod: Pod) -> Iterator[Mark]:
    for status in pod.statuses:
        ending = status.last_state.terminated
        if ending and ending.container_id and ending.finished_at:
            at, reason = round(ending.finished_at.timestamp()), clip(ending.reason or "Unknown", 40)
            message = f"Container {status.name} ended ({reason}), to be started again."
            yield Mark(RESTARTED, ending.container_id[-12:], at, at, message, reason, status.name)


def kill_mark(key: str, at: int, oom: Oom) -> Mark:
    own_limit = None if oom.scope == OomScope.NODE else oom.limit_bytes
    return Mark(OOM_KILLED, key, at, at, kills.in_words(oom), oom.scope or "", oom.container, own_limit)


def condition_mark(condition: Condition, until: int) -> Mark:
    at = round(parse_time(condition.last_transition_time))
    return Mark(condition.type, str(at), at, until, condition.message, condition.reason)


def node_seconds(node: Surroundings, at: int, until: int) -> Seconds:
    """The node is read once in each window, so its figures are that window's. Services stand in for containers."""

    def columns(millicores: int | None, held: int | None) -> Columns:
        return Columns([millicores], [None if held is None else held >> 10])

    series, processes = {WHOLE: columns(node.millicores, node.working_set_bytes)}, []
    for weight in (millicores_of, bytes_of):
        for service in sorted(node.services, key=weight, reverse=True)[:_MOST_SERVICES]:
            cpu, memory = service.cpu or Cpu(), service.memory or Memory()
            series[service.name] = columns(cpu.millicores, memory.working_set_bytes)
    for service in node.services:
        if busy := service.busiest_process:
            processes.append(Seen(busy.pid, busy.command, busy.millicores, 0, container_id=service.name))
    return Seconds(at, until, series, dict.fromkeys(range(until - at), processes) if processes else {})
