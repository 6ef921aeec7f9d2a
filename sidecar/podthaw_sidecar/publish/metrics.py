"""The sidecar's Prometheus series. They are built at each scrape, so they vanish with their pod.

The lines are written here: prometheus-client validates and escapes each label of each series anew, which for a
node's 2,000 series costs a fifth of the sidecar's CPU.
"""

from collections.abc import Callable, Iterator, Mapping
from functools import lru_cache
from typing import NamedTuple, TypeVar

from prometheus_client import ProcessCollector, generate_latest

from podthaw.api.disks import Filesystem
from podthaw.api.health import SidecarHealth
from podthaw.api.node_health import NODE_CONDITIONS
from podthaw.api.usage import Gpu, NodeStatus, Orphan
from podthaw.explain.alert_text import node_detail, pod_condition_detail, workload_name
from podthaw.kube.pods import Pod
from podthaw.text import printable, short_id
from podthaw.usage.figures import FIGURES, Metric
from podthaw.usage.frame import CgroupFrame, PodFrame
from podthaw_sidecar.endings.troubles import Trouble
from podthaw_sidecar.sampler.loop import Sampler, clock

_MAX_CONTAINERS = 64  # per pod

T = TypeVar("T")
Table = Mapping[Metric, Callable[[T], float | None]]


class ClusterFacts(NamedTuple):
    """What only a sidecar in a cluster knows."""

    writes: int
    orphans: list[Orphan] | None
    health: SidecarHealth | None
    endings: Mapping[str, int]  # by who ended the container
    checks: NodeStatus  # only what the node's checks say
    crashes: Mapping[Trouble, int]
    evictions: Mapping[Trouble, int]


POD_SERIES: Table[PodFrame] = {figure.pod_metric: figure.pod_scraper() for figure in FIGURES if figure.pod_metric}
CONTAINER_SERIES: Table[CgroupFrame] = {
    f.container_metric: f.container_scraper() for f in FIGURES if f.container_metric
}
CONDITION_SERIES: Table[int] = {
    Metric("pod_condition", "1 for each condition that a pod has. Absent while it has not."): lambda one: one
}
GPU_SERIES: Table[Gpu] = {
    Metric("pod_gpu_busy_ratio", "The share of the time in which a pod keeps a GPU busy.", 100): lambda gpu: (
        gpu.percent
    ),
    Metric("pod_gpu_memory_bytes", "What a pod holds of a GPU's memory."): lambda gpu: gpu.memory_bytes,
}
ENDING_SERIES: Table[int] = {
    Metric("container_endings_total", "Containers of this node that ended badly, by who ended them."): lambda n: n
}
NODE_CONDITION_SERIES: Table[int] = {
    Metric(
        "node_condition", "1 if the node has the condition, and 0 if not. Absent while it is unchecked."
    ): lambda n: n
}
# What the alerts quote. These have series of their own, since a label that changes would restart an alert.
CONDITION_INFO_SERIES: Table[int] = {
    Metric("pod_condition_info", "The workload of a pod that has a condition, and the reason."): lambda one: one
}
NODE_INFO_SERIES: Table[int] = {
    Metric("node_condition_info", "The reason and the culprit of a condition that the node has."): lambda one: one
}
PROBLEM_INFO_SERIES: Table[int] = {
    Metric("sidecar_problem_info", "The reason of each problem of this sidecar's."): lambda one: one
}
CRASH_SERIES: Table[int] = {
    Metric("workload_crashes", "Crashes in a row of one container. Absent 5 minutes after the last."): lambda n: n
}
EVICTION_SERIES: Table[int] = {
    Metric("workload_evicted_pods", "Pods that the kubelet has evicted in the last 5 minutes."): lambda n: n
}
FORECAST_SERIES: Table[int] = {
    Metric("node_seconds_to_limit", "The time until the node reaches a condition's limit, at this pace."): lambda n: n
}
FILESYSTEM_SERIES: Table[Filesystem] = {
    Metric("node_filesystem_used_bytes", "What the files of a filesystem take."): lambda f: f.used_bytes,
    Metric("node_filesystem_size_bytes", "The size of a filesystem."): lambda f: f.size_bytes,
    Metric("node_filesystem_used_inodes", "The inodes that a filesystem has in use."): lambda f: f.used_inodes,
    Metric("node_filesystem_inodes", "All the inodes of a filesystem."): lambda f: f.inodes,
}
SAMPLER_SERIES: Table[Sampler] = {
    Metric("sidecar_ticks_total", "Samples taken."): lambda s: s.ticks,
    Metric("sidecar_missed_ticks_total", "Samples skipped because the one before was late."): lambda s: s.missed_ticks,
    Metric("sidecar_failed_ticks_total", "Samples that ended in an error."): lambda s: s.failed_ticks,
    Metric("sidecar_tick_seconds_total", "Wall time spent sampling."): lambda s: s.tick_seconds,
    Metric("sidecar_last_tick_age_seconds", "Time since the last sample that worked."): lambda s: clock() - s.last_tick,
    Metric("sidecar_proc_workers", "Threads that read /proc for sampling."): lambda s: s.pool.workers,
    Metric("sidecar_hung_processes", "Processes whose /proc files are being read or do not answer."): lambda s: (
        s.view.hung_processes
    ),
    Metric("node_pods", "Pod cgroups on the node."): lambda s: len(s.view.pods),
}
CLUSTER_SERIES: Table[ClusterFacts] = {
    Metric("sidecar_api_writes_total", "Write requests sent to the API server."): lambda facts: facts.writes,
    Metric("sidecar_degraded", "1 if podthaw status lists a problem of this sidecar's."): lambda facts: (
        bool(facts.health.problems) if facts.health else None
    ),
    Metric("sidecar_unpublished_pods", "Pods whose PodUsage is due and not yet written."): lambda facts: (
        facts.health.unpublished_pods if facts.health else None
    ),
    Metric("node_orphaned_pods", "Pods whose object is gone while their processes run."): lambda facts: (
        None if facts.orphans is None else len(facts.orphans)
    ),
    Metric("node_orphaned_processes", "The processes of those pods."): lambda facts: (
        None if facts.orphans is None else sum(orphan.processes for orphan in facts.orphans)
    ),
}


@lru_cache(maxsize=512)
def _labels(**labels: str) -> str:
    escaped = (value.replace("\\", r"\\").replace('"', r"\"").replace("\n", r"\n") for value in labels.values())
    return "{" + ",".join(f'{key}="{value}"' for key, value in zip(labels, escaped, strict=True)) + "}"


def _lines(table: Table[T], subjects: Mapping[str, T]) -> list[str]:
    """`subjects` are by their labels, as text."""
    lines = []
    for (suffix, help_text, divisor), read in table.items():
        name = f"podthaw_{suffix}"
        lines.append(f"# HELP {name} {help_text}\n# TYPE {name} {'counter' if name.endswith('_total') else 'gauge'}\n")
        lines += [  # adding 0 turns a bool into a number
            f"{name}{labels} {value / divisor if divisor else value + 0}\n"
            for labels, subject in subjects.items()
            if (value := read(subject)) is not None
        ]
    return lines


def _node_lines(status: NodeStatus) -> list[str]:
    conditions = {_labels(condition=kind): 0 for kind in NODE_CONDITIONS if kind not in (status.unchecked or ())}
    conditions |= {_labels(condition=condition.type): 1 for condition in status.conditions}
    forecasts: dict[str, int] = {}
    for finding in status.findings:
        if finding.seconds_left is not None:
            labels = _labels(condition=finding.type)
            forecasts[labels] = min(finding.seconds_left, forecasts.get(labels, finding.seconds_left))
    filesystems = {_labels(path=printable(filesystem.path)): filesystem for filesystem in status.filesystems}
    lines = _lines(NODE_CONDITION_SERIES, conditions) + _lines(FORECAST_SERIES, forecasts)
    return lines + _lines(FILESYSTEM_SERIES, filesystems)


def _cause_lines(facts: ClusterFacts, pod_of: Callable[[str], Pod | None]) -> list[str]:
    """No series while all is well."""
    gravest: dict[str, str] = {}
    for finding in facts.checks.findings:
        if finding.ended_at is None and finding.type not in gravest:
            detail = node_detail(finding, pod_of)
            gravest[finding.type] = _labels(condition=finding.type, reason=finding.reason, detail=detail)
    problems = facts.health.problems if facts.health else []
    return [
        *_lines(NODE_INFO_SERIES, dict.fromkeys(gravest.values(), 1)),
        *_lines(PROBLEM_INFO_SERIES, {_labels(reason=problem.reason): 1 for problem in problems}),
        *_lines(CRASH_SERIES, {_labels(**trouble._asdict()): n for trouble, n in facts.crashes.items()}),
        *_lines(EVICTION_SERIES, {_labels(**trouble._asdict()): n for trouble, n in facts.evictions.items()}),
    ]


def _condition_info(frame: PodFrame, kind: str, pod_labels: str, pod: Pod | None) -> str:
    tracked = frame.history.conditions.tracked.get(kind)
    reason = tracked.finding.reason if tracked else ""
    workload = workload_name(pod) if pod else ""
    own = _labels(condition=kind, workload=workload, reason=reason, detail=pod_condition_detail(kind, reason))
    return f"{pod_labels[:-1]},{own[1:]}"


def _containers(frame: PodFrame, pod_labels: str, pod: Pod | None) -> Iterator[tuple[str, CgroupFrame]]:
    cgroups = frame.cgroups
    if pod:  # only the instance that runs now, so that no two series have the same labels
        names = pod.current_container_names
    else:
        names = {key: short_id(key) for key in frame.sample.containers if key not in frame.sandboxes}
    running = {name: key for key, name in names.items() if key in cgroups}
    for name, key in list(running.items())[:_MAX_CONTAINERS]:
        yield f"{pod_labels[:-1]},{_labels(container=name)[1:]}", cgroups[key]


class Exposition:
    def __init__(
        self,
        sampler: Sampler,
        pod_of: Callable[[str], Pod | None] | None = None,
        cluster_facts: Callable[[], ClusterFacts] | None = None,
    ) -> None:
        self._sampler = sampler
        self._pod_of = pod_of
        self._cluster_facts = cluster_facts
        self._process = ProcessCollector("podthaw", registry=None)

    def _pods(self) -> Iterator[tuple[PodFrame, Pod | None]]:
        """Yields no pod while the sampler is stalled, so that old figures do not pass for fresh."""
        if self._sampler.stalled:
            return
        view = self._sampler.view
        for uid in view.pods:
            if frame := view.frame(uid):
                yield frame, self._pod_of(uid) if self._pod_of else None

    def render(self) -> bytes:
        pods: dict[str, PodFrame] = {}
        containers: dict[str, CgroupFrame] = {}
        conditions: dict[str, int] = {}
        reasons: dict[str, int] = {}
        gpus: dict[str, Gpu] = {}
        for frame, pod in self._pods():
            namespace, name = (pod.metadata.namespace or "", pod.metadata.name) if pod else ("", frame.uid)
            if (labels := _labels(namespace=namespace, pod=name)) not in pods:
                pods[labels] = frame
                containers.update(_containers(frame, labels, pod))
                for kind in frame.condition_types:
                    conditions[f'{labels[:-1]},condition="{kind}"}}'] = 1
                    reasons[_condition_info(frame, kind, labels, pod)] = 1
                for gpu in frame.gpus:
                    gpus[f"{labels[:-1]},{_labels(gpu=gpu.uuid)[1:]}"] = gpu
        lines = _lines(POD_SERIES, pods) + _lines(CONTAINER_SERIES, containers) + _lines(CONDITION_SERIES, conditions)
        lines += _lines(CONDITION_INFO_SERIES, reasons)
        lines += _lines(GPU_SERIES, gpus) + _lines(SAMPLER_SERIES, {"": self._sampler})
        if self._cluster_facts:
            facts = self._cluster_facts()
            lines += _lines(CLUSTER_SERIES, {"": facts}) + _node_lines(facts.checks)
            lines += _lines(ENDING_SERIES, {_labels(by=by): count for by, count in facts.endings.items()})
            lines += _cause_lines(facts, self._pod_of or (lambda uid: None))
        return "".join(lines).encode() + generate_latest(self._process)
