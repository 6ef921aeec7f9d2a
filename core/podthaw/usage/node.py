"""Turns a window of a node's samples into its figures: who uses the node, and how crowded it is.

Use is split into three parts that add up to the whole: pods, services (the cgroups outside pods), and the kernel, which
is whatever the other two leave. `NodeLoad` is worked out first, for both the NodeUsage and each pod's conditions.
"""

from collections.abc import Callable, Iterable, Mapping, Sequence

from msgspec import Struct
from msgspec.structs import replace

from podthaw.api.usage import BusiestProcess, Consumer, Cpu, Io, LargestProcess, Memory, NodeStatus, Pressure
from podthaw.kube.pods import Pod
from podthaw.text import clip, printable
from podthaw.usage import rates
from podthaw.usage.rates import percent_of_time
from podthaw.usage.recent import PodHistory, window_of
from podthaw.usage.samples import NS_PER_TICK, CgroupSample, NodeSample, Stat

PODS, SERVICES, KERNEL = "pods", "services", "kernel"
_BY_OVER_REQUEST, _BY_CPU, _BY_MEMORY, _BY_IO = 5, 3, 4, 2  # how many of the heaviest are listed
_BUSY_MILLICORES = 100
_MAX_BUSY_SERVICES = 3
_MAX_NAMED = 3
_NAMED_SHARE = 0.2  # of the heaviest's excess
_CROWDED_SHARE = 0.6  # of the node's CPUs. Below it a task that is ready soon finds a free one

PodOf = Callable[[str], Pod | None]  # by the UID in the cgroup's name


def consumer_millicores(consumer: Consumer) -> int:
    return (consumer.cpu and consumer.cpu.millicores) or 0


def consumer_working_set(consumer: Consumer) -> int:
    return (consumer.memory and consumer.memory.working_set_bytes) or 0


def consumer_io_rate(consumer: Consumer) -> int:
    io = consumer.io or Io()
    return (io.read_bytes_per_second or 0) + (io.write_bytes_per_second or 0)


def request_millicores(consumer: Consumer) -> int:
    return (consumer.cpu and consumer.cpu.request_millicores) or 0


def millicores_over_request(consumer: Consumer) -> int:
    """CPU use above the pod's request. A service has no request, so all of its use counts."""
    return consumer_millicores(consumer) - request_millicores(consumer)


class NodeLoad(Struct, frozen=True):
    """How busy the node is and who uses it, which is what the conditions of one pod need to know of it."""

    at: float = 0
    cpus: int | None = None
    millicores: int | None = None
    steal_percent: int | None = None
    available_bytes: int | None = None
    pods: Mapping[str, Consumer] = {}  # by the cgroup's UID, which is also their name
    services: Sequence[Consumer] = ()
    working_set_bytes: int | None = None
    swap_free_bytes: int | None = None
    io_uring: bool = False  # a pod waits there, which counts as the node's I/O pressure too
    window_seconds: float = 0

    @property
    def crowded(self) -> bool | None:
        if self.millicores is None or not self.cpus:
            return None
        return self.millicores >= _CROWDED_SHARE * 1000 * self.cpus

    def named_pods(self, pod_of: PodOf) -> dict[str, Consumer]:
        """`pods`, each with its real name and its CPU request where its object is known."""
        return {uid: _named(used, pod) if (pod := pod_of(uid)) else used for uid, used in self.pods.items()}


def most_over_request(load: NodeLoad, pod_of: PodOf) -> list[tuple[str | None, Consumer]]:
    """Who takes a crowded node's CPUs, each with its UID if it is a pod.

    A pod that has just started has no figures yet. So nobody is named who takes little beside the use that is unaccounted
    for: the largest of the known pods can be the new one's victim.
    """
    users = [*load.named_pods(pod_of).items(), *((None, service) for service in load.services)]
    users.sort(key=lambda entry: -millicores_over_request(entry[1]))
    unaccounted = (load.millicores or 0) - sum(consumer_millicores(used) for _, used in users)
    largest = millicores_over_request(users[0][1]) if users else 0
    least = max(0, _NAMED_SHARE * largest, unaccounted / 2)
    return [entry for entry in users[:_MAX_NAMED] if millicores_over_request(entry[1]) > least]


def use_and_request(millicores: int, request: int | None, is_pod: bool) -> str:
    if request:
        return f"{millicores}m on a request of {request}m"
    return f"{millicores}m with no request" if is_pod else f"{millicores}m"


def _named(consumer: Consumer, pod: Pod) -> Consumer:
    cpu = replace(consumer.cpu or Cpu(), request_millicores=rates.scaled(pod.request("cpu"), 1000))
    return replace(consumer, name=pod.metadata.name, namespace=pod.metadata.namespace or "default", cpu=cpu)


def _rate(readings: Iterable[tuple[float, int | None]], factor: float = 1) -> int | None:
    return rates.scaled(rates.per_second(rates.last_run(readings)), factor)


def _consumer(name: str, millicores: int | None, working_set: int | None, io: Io | None = None) -> Consumer:
    return Consumer(
        name,
        cpu=None if millicores is None else Cpu(millicores),
        memory=None if working_set is None else Memory(working_set),
        io=None if io == Io() else io,
    )


def _consumer_from_series(
    name: str, series: Sequence[tuple[float, CgroupSample]], millicores: int | None = None
) -> Consumer:
    io = Io(*(_rate((at, sample.get(counter)) for at, sample in series) for counter in ("read_bytes", "write_bytes")))
    used = rates.first_known(millicores, _rate(((at, sample.cpu_ns) for at, sample in series), 1e-6))
    return _consumer(name, used, series[-1][1].working_set_bytes, io)


def _busiest_process(samples: Sequence[NodeSample], path: str) -> BusiestProcess | None:
    before, after = samples[0].processes.get(path, {}), samples[-1].processes.get(path, {})
    seconds = _span(samples)
    used = [
        BusiestProcess(pid, stat.command, round((stat.ticks - was.ticks) * NS_PER_TICK / 1e6 / seconds))
        for pid, stat in after.items()
        if seconds > 0 and (was := before.get(pid)) and was.start_ticks == stat.start_ticks and stat.ticks > was.ticks
    ]
    return max(used, key=lambda process: process.millicores, default=None)


def _largest_process(stats: Iterable[Stat]) -> LargestProcess | None:
    largest = max(stats, key=lambda stat: stat.rss_bytes, default=None)
    return LargestProcess(largest.pid, largest.command, largest.rss_bytes) if largest and largest.rss_bytes else None


def _span(samples: Sequence[NodeSample]) -> float:
    return samples[-1].at - samples[0].at


def _services(samples: Sequence[NodeSample]) -> dict[str, Consumer]:
    found = {}
    for path, latest in samples[-1].services.items():
        # A service that an earlier sample lacks began at zero, unless it has used more CPU than fits in the window.
        could_be_new = (latest.cpu_ns or 0) <= 1e9 * (samples[-1].cpus or 1) * _span(samples)
        born = CgroupSample(cpu_ns=0, read_bytes=0, write_bytes=0) if could_be_new else CgroupSample()
        series = [(sample.at, sample.services.get(path, born)) for sample in samples[:-1]] + [(samples[-1].at, latest)]
        found[path] = _consumer_from_series(clip(printable(path.rpartition("/")[2]), 100), series)
        found[path].busiest_process = busiest = _busiest_process(samples, path)
        if busiest and found[path].cpu:  # the process was read a little later, and must not exceed its service
            busiest.millicores = min(busiest.millicores, consumer_millicores(found[path]))
    return found


def _millicores(samples: Sequence[NodeSample]) -> int | None:
    readings = ((sample.at, sample.whole.cpu_ns) for sample in samples)
    cpus = samples[-1].cpus
    used = rates.millicores(rates.last_run(readings, rates.ceiling_ns(cpus)))
    return min(used, 1000 * cpus) if used and cpus else used  # a starved reader's clock lags its counters


def _parts(samples: Sequence[NodeSample], services: Iterable[Consumer]) -> list[Consumer]:
    """The use of pods, services and the kernel. A cgroup with no counter of its own falls to the kernel's part."""
    pods = _consumer_from_series(PODS, [(sample.at, sample.pods) for sample in samples])
    services = list(services)
    used = _millicores(samples)
    working_set = samples[-1].whole.working_set_bytes
    outside = _consumer(
        SERVICES,
        sum(map(consumer_millicores, services)) if any(service.cpu for service in services) else None,
        sum(map(consumer_working_set, services)) if any(service.memory for service in services) else None,
    )
    kernel = _consumer(
        KERNEL,
        None
        if used is None or not pods.cpu
        else max(0, used - consumer_millicores(pods) - consumer_millicores(outside)),
        None
        if working_set is None or not pods.memory
        else max(0, working_set - consumer_working_set(pods) - consumer_working_set(outside)),
    )
    kernel.busiest_process = _busiest_process(samples, "")
    return [pods, outside, kernel]


def busy_services(samples: Sequence[NodeSample]) -> list[str]:
    """The cgroups whose processes are worth reading. "" is the root cgroup, where the kernel's threads are."""
    services = _services(samples)
    *_, kernel = _parts(samples, services.values())
    ranked = sorted((services | {"": kernel}).items(), key=lambda item: -consumer_millicores(item[1]))
    return [path for path, service in ranked[:_MAX_BUSY_SERVICES] if consumer_millicores(service) >= _BUSY_MILLICORES]


def node_load_of(
    samples: Sequence[NodeSample], histories: Mapping[str, PodHistory], largest: Mapping[str, Stat] | None = None
) -> NodeLoad:
    """`largest` has the largest process of services whose processes are not in the samples."""
    used = _millicores(samples)
    stolen = _rate(((sample.at, sample.steal_ns) for sample in samples), 1e-6)
    seconds = _span(samples)
    latest = samples[-1]
    pods = {
        uid: _consumer_from_series(
            uid,
            [(sample.at, sample.pod) for sample in window_of(history.samples, seconds)],
            rates.millicores(history.cpu.last(seconds)),
        )
        for uid, history in histories.items()
    }
    for uid in sorted(pods, key=lambda uid: consumer_working_set(pods[uid]))[-_BY_MEMORY:]:
        if tables := histories[uid].tables:
            pods[uid].largest_process = _largest_process(process.stat for process in tables[-1].processes.values())
    services = _services(samples)
    for path, service in services.items():
        if stats := latest.processes.get(path):
            service.largest_process = _largest_process(stats.values())
        elif largest and path in largest:
            service.largest_process = _largest_process([largest[path]])
    steal = None if used is None or stolen is None else round(100 * stolen / max(used + stolen, _BUSY_MILLICORES))
    return NodeLoad(
        at=latest.at,
        cpus=latest.cpus,
        millicores=used,
        steal_percent=steal,
        available_bytes=latest.available_bytes,
        pods=pods,
        services=list(services.values()),
        working_set_bytes=latest.whole.working_set_bytes,
        swap_free_bytes=latest.swap_free_bytes,
        io_uring=any(history.waits_in_io_uring for history in histories.values()),
        window_seconds=seconds,
    )


def _heaviest(consumers: Iterable[Consumer]) -> list[Consumer]:
    """The top few by each measure, with those furthest over their CPU request first."""
    consumers = list(consumers)
    chosen = set()
    for weight, top in (
        (millicores_over_request, _BY_OVER_REQUEST),
        (consumer_millicores, _BY_CPU),
        (consumer_working_set, _BY_MEMORY),
        (consumer_io_rate, _BY_IO),
    ):
        chosen |= {id(c) for c in sorted(consumers, key=weight, reverse=True)[:top] if weight(c) > 0}
    return sorted(
        (c for c in consumers if id(c) in chosen),
        key=lambda c: (-millicores_over_request(c), -consumer_working_set(c), c.name),
    )


def node_status(samples: Sequence[NodeSample], load: NodeLoad, pod_of: PodOf) -> NodeStatus:
    latest = samples[-1]
    cpu, memory, io = [
        percent_of_time([(sample.at, sample.whole.get(f"{resource}_stall_us")) for sample in samples])
        for resource in ("cpu", "memory", "io")
    ]
    return NodeStatus(
        window_seconds=round(_span(samples)) or None,
        cpus=latest.cpus,
        cpu=None if load.millicores is None else Cpu(load.millicores, steal_percent=load.steal_percent),
        memory_total_bytes=latest.total_bytes,
        memory_available_bytes=latest.available_bytes,
        memory_working_set_bytes=latest.whole.working_set_bytes,
        pressure=None if (cpu, memory, io) == (None, None, None) else Pressure(cpu, memory, io, load.io_uring or None),
        pods=len(load.pods),
        parts=_parts(samples, load.services),
        services=_heaviest(load.services),
        heaviest_pods=_heaviest(load.named_pods(pod_of).values()),
    )
