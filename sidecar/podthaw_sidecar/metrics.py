"""The sidecar's Prometheus series. They are built at each scrape, so they vanish with their pod.

The lines are written here: prometheus-client validates and escapes each label of each series anew, which for a
node's 2,000 series costs a fifth of the sidecar's CPU.
"""

from collections.abc import Callable, Iterator
from typing import NamedTuple

from prometheus_client import ProcessCollector, generate_latest

from podthaw.api.pods import Pod
from podthaw.rules import rates
from podthaw.rules.history import PodHistory
from podthaw.rules.processes import count_tasks, sandboxes
from podthaw.rules.text import short_id
from podthaw_sidecar.sampler import Sampler, clock

_MOST_CONTAINERS = 64  # per pod


class Series(NamedTuple):
    name: str  # a counter's ends in _total
    help: str
    divisor: float | None = None


POD_SERIES = (
    Series("pod_cpu_usage_seconds_total", "CPU time of the pod's cgroup.", 1e9),
    Series("pod_memory_working_set_bytes", "Memory in use less inactive file cache."),
    Series("pod_oom_kills_total", "Processes killed for lack of memory."),
    Series("pod_pressure_cpu_waiting_seconds_total", "Time in which some task waited for a CPU.", 1e6),
    Series("pod_pressure_memory_waiting_seconds_total", "Time in which some task waited for memory.", 1e6),
    Series("pod_pressure_io_waiting_seconds_total", "Time in which some task waited for I/O.", 1e6),
    Series("pod_frozen", "1 if the pod's cgroup, or one inside it, is frozen."),
    Series("pod_thread_pinned", "1 if a thread stays pinned to a core or at its CPU limit."),
    Series("pod_uninterruptible_processes", "Processes in state D."),
    Series("pod_zombie_processes", "Processes in state Z."),
)
CONTAINER_SERIES = (
    Series("container_cpu_usage_seconds_total", "CPU time of the container's cgroup.", 1e9),
    Series("container_cpu_periods_total", "Quota periods that have passed. Absent without a quota."),
    Series("container_cpu_throttled_periods_total", "Quota periods that were throttled. Absent without a quota."),
    Series("container_memory_working_set_bytes", "Memory in use less inactive file cache."),
    Series("container_memory_rss_bytes", "Anonymous memory."),
    Series("container_memory_cache_bytes", "Page cache."),
    Series("container_memory_swap_bytes", "Swap in use."),
    Series("container_memory_limit_bytes", "The memory limit. Absent without one."),
    Series("container_io_read_bytes_total", "Read from block devices."),
    Series("container_io_written_bytes_total", "Written to block devices."),
    Series("container_processes", "Processes."),
    Series("container_threads", "Threads."),
)
SAMPLER_SERIES = (
    Series("sidecar_ticks_total", "Samples taken."),
    Series("sidecar_missed_ticks_total", "Samples skipped because the one before was late."),
    Series("sidecar_tick_seconds_total", "Wall time spent sampling."),
    Series("sidecar_last_tick_age_seconds", "Time since the last sample."),
    Series("sidecar_proc_workers", "Threads that read /proc for sampling."),
    Series("sidecar_hung_processes", "Processes whose /proc files are being read or do not answer."),
    Series("node_pods", "Pod cgroups on the node."),
)
CLUSTER_SERIES = (
    Series("sidecar_api_writes_total", "Write requests sent to the API server."),
    Series("node_orphaned_pods", "Pods whose object is gone while their processes run."),
    Series("node_orphaned_processes", "The processes of those pods."),
)

Values = tuple[float | None, ...]
Row = tuple[str, Values]  # labels as text


def _labels(**labels: str) -> str:
    escaped = (value.replace("\\", r"\\").replace('"', r"\"").replace("\n", r"\n") for value in labels.values())
    return "{" + ",".join(f'{key}="{value}"' for key, value in zip(labels, escaped, strict=True)) + "}"


def _lines(table: tuple[Series, ...], rows: list[Row]) -> list[str]:
    lines = []
    for index, (suffix, help_text, divisor) in enumerate(table):
        name = f"podthaw_{suffix}"
        lines.append(f"# HELP {name} {help_text}\n# TYPE {name} {'counter' if name.endswith('_total') else 'gauge'}\n")
        lines += [  # adding 0 turns a bool into a number
            f"{name}{labels} {value / divisor if divisor else value + 0}\n"
            for labels, values in rows
            if (value := values[index]) is not None
        ]
    return lines


def _pod_values(history: PodHistory, cpu_ns: int | None, sustained_seconds: float) -> Values:
    own, tasks = history.samples[-1].pod, count_tasks(history.tables[-1]) if history.tables else None
    return (
        *(cpu_ns, own.working_set_bytes, history.oom_kills, own.cpu_stall_us, own.memory_stall_us, own.io_stall_us),
        None if own.frozen is None else history.frozen,
        None if tasks is None else history.pinned_thread(sustained_seconds) is not None,
        *((tasks.uninterruptible, tasks.zombie) if tasks else (None, None)),
    )


def _container_rows(history: PodHistory, pod_labels: str, pod: Pod | None) -> Iterator[Row]:
    latest, table = history.samples[-1], history.tables[-1] if history.tables else None
    if pod:  # only the instance that runs now, so that no two series have the same labels
        names = pod.current_container_names
    else:
        hidden = sandboxes(table) if table else set()
        names = {key: short_id(key) for key in latest.containers if key not in hidden}
    running = {name: key for key, name in names.items() if key in latest.containers}
    for name, key in list(running.items())[:_MOST_CONTAINERS]:
        c, tasks = latest.containers[key], count_tasks(table, key) if table else None
        yield (
            f"{pod_labels[:-1]},{_labels(container=name)[1:]}",
            (
                rates.first_known(table.cpu_ns.get(key) if table and table.at >= latest.at else None, c.cpu_ns),
                *((c.periods, c.throttled_periods) if c.limit_millicores or c.periods else (None, None)),
                *(c.working_set_bytes, c.rss_bytes, c.cache_bytes, c.swap_bytes, c.limit_bytes),
                *(c.read_bytes, c.write_bytes),
                *((tasks.processes, tasks.threads) if tasks else (None, None)),
            ),
        )


class Exposition:
    def __init__(
        self,
        sampler: Sampler,
        pod_of: Callable[[str], Pod | None] | None = None,
        cluster_values: Callable[[], Values] | None = None,
    ) -> None:
        self._sampler, self._pod_of, self._cluster_values = sampler, pod_of, cluster_values
        self._process = ProcessCollector("podthaw", registry=None)

    def render(self) -> bytes:
        sampler = self._sampler
        pods: dict[tuple[str, str], Row] = {}
        containers: list[Row] = []
        with sampler.lock:
            for uid, tracked in sampler.pods.items():
                pod = self._pod_of(uid) if self._pod_of else None
                key = (pod.metadata.namespace or "", pod.metadata.name) if pod else ("", uid)
                if tracked.history.samples and key not in pods:
                    labels = _labels(namespace=key[0], pod=key[1])
                    pods[key] = (
                        labels,
                        _pod_values(tracked.history, tracked.cpu_ns, sampler.intervals.sustained_seconds),
                    )
                    containers += _container_rows(tracked.history, labels, pod)
            own = (
                *(sampler.ticks, sampler.missed_ticks, sampler.tick_seconds, clock() - sampler.last_tick),
                *(sampler.pool.workers, sum(len(pod.processes.reading) for pod in sampler.pods.values())),
                len(sampler.pods),
            )
        lines = _lines(POD_SERIES, list(pods.values())) + _lines(CONTAINER_SERIES, containers)
        lines += _lines(SAMPLER_SERIES, [("", own)])
        if self._cluster_values:
            lines += _lines(CLUSTER_SERIES, [("", self._cluster_values())])
        return "".join(lines).encode() + generate_latest(self._process)
