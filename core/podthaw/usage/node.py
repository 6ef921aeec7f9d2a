"""Turns two samples of a node into its figures: who uses it, and how crowded it is."""

from collections.abc import Callable, Iterable, Mapping, Sequence

from msgspec import Struct
from msgspec.structs import replace

from podthaw.api.usage import BusiestProcess, Consumer, Cpu, Io, Memory, NodeStatus, Pressure
from podthaw.kube.pods import Pod
from podthaw.text import clip, printable
from podthaw.usage import rates
from podthaw.usage.figures import percent_of_time
from podthaw.usage.recent import PodHistory, window_of
from podthaw.usage.samples import NS_PER_TICK, CgroupSample, NodeSample

PODS, SERVICES, KERNEL = "pods", "services", "kernel"
_BY_SHARE, _BY_CPU, _BY_MEMORY, _BY_IO = 5, 3, 4, 2  # how many of the heaviest are listed
_BUSY_MILLICORES, _MOST_BUSY = 100, 3
_CROWDED_SHARE = 0.6  # of the node's CPUs. Below it a task that is ready soon finds a free one

PodOf = Callable[[str], Pod | None]  # by the UID in the cgroup's name


def millicores_of(consumer: Consumer) -> int:
    return (consumer.cpu and consumer.cpu.millicores) or 0


def bytes_of(consumer: Consumer) -> int:
    return (consumer.memory and consumer.memory.working_set_bytes) or 0


def io_of(consumer: Consumer) -> int:
    io = consumer.io or Io()
    return (io.read_bytes_per_second or 0) + (io.write_bytes_per_second or 0)


def over_its_share(consumer: Consumer) -> int:
    """A pod's share is its request. A service has none."""
    return millicores_of(consumer) - ((consumer.cpu and consumer.cpu.request_millicores) or 0)


class Surroundings(Struct, frozen=True):
    """What the rules about one pod know of its node."""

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

    @property
    def crowded(self) -> bool | None:
        if self.millicores is None or not self.cpus:
            return None
        return self.millicores >= _CROWDED_SHARE * 1000 * self.cpus

    def named_pods(self, pod_of: PodOf) -> dict[str, Consumer]:
        return {uid: _named(used, pod) if (pod := pod_of(uid)) else used for uid, used in self.pods.items()}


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


def _of_series(name: str, series: Sequence[tuple[float, CgroupSample]], millicores: int | None = None) -> Consumer:
    io = Io(*(_rate((at, sample.get(counter)) for at, sample in series) for counter in ("read_bytes", "write_bytes")))
    used = rates.first_known(millicores, _rate(((at, sample.cpu_ns) for at, sample in series), 1e-6))
    return _consumer(name, used, series[-1][1].working_set_bytes, io)


def _busiest_process(samples: Sequence[NodeSample], path: str) -> BusiestProcess | None:
    before, after, seconds = samples[0].processes.get(path, {}), samples[-1].processes.get(path, {}), _span(samples)
    used = [
        BusiestProcess(pid, stat.command, round((stat.ticks - was.ticks) * NS_PER_TICK / 1e6 / seconds))
        for pid, stat in after.items()
        if seconds > 0 and (was := before.get(pid)) and was.start_ticks == stat.start_ticks and stat.ticks > was.ticks
    ]
    return max(used, key=lambda process: process.millicores, default=None)


def _span(samples: Sequence[NodeSample]) -> float:
    return samples[-1].at - samples[0].at


def _services(samples: Sequence[NodeSample]) -> dict[str, Consumer]:
    found = {}
    for path, latest in samples[-1].services.items():
        # One that was not there before has used all of its time since.
        could_be_new = (latest.cpu_ns or 0) <= 1e9 * (samples[-1].cpus or 1) * _span(samples)
        born = CgroupSample(cpu_ns=0, read_bytes=0, write_bytes=0) if could_be_new else CgroupSample()
        series = [(sample.at, sample.services.get(path, born)) for sample in samples[:-1]] + [(samples[-1].at, latest)]
        found[path] = _of_series(clip(printable(path.rpartition("/")[2]), 100), series)
        found[path].busiest_process = busiest = _busiest_process(samples, path)
        if busiest and found[path].cpu:  # it was read a little later
            busiest.millicores = min(busiest.millicores, millicores_of(found[path]))
    return found


def _millicores(samples: Sequence[NodeSample]) -> int | None:
    readings = ((sample.at, sample.whole.cpu_ns) for sample in samples)
    used, cpus = rates.millicores(rates.last_run(readings, rates.ceiling_ns(samples[-1].cpus))), samples[-1].cpus
    return min(used, 1000 * cpus) if used and cpus else used  # a starved reader's clock lags its counters


def _parts(samples: Sequence[NodeSample], services: Iterable[Consumer]) -> list[Consumer]:
    """A cgroup with no counter of its own is counted in none, and so falls to the kernel's part."""
    pods, services = _of_series(PODS, [(sample.at, sample.pods) for sample in samples]), list(services)
    used, held = _millicores(samples), samples[-1].whole.working_set_bytes
    outside = _consumer(
        SERVICES,
        sum(map(millicores_of, services)) if any(service.cpu for service in services) else None,
        sum(map(bytes_of, services)) if any(service.memory for service in services) else None,
    )
    kernel = _consumer(
        KERNEL,
        None if used is None or not pods.cpu else max(0, used - millicores_of(pods) - millicores_of(outside)),
        None if held is None or not pods.memory else max(0, held - bytes_of(pods) - bytes_of(outside)),
    )
    kernel.busiest_process = _busiest_process(samples, "")
    return [pods, outside, kernel]


def busy_services(samples: Sequence[NodeSample]) -> list[str]:
    """Those whose processes are worth reading, with "" for the root cgroup."""
    services = _services(samples)
    ranked = sorted(
        (services | {"": _parts(samples, services.values())[-1]}).items(), key=lambda s: -millicores_of(s[1])
    )
    return [path for path, service in ranked[:_MOST_BUSY] if millicores_of(service) >= _BUSY_MILLICORES]


def surroundings(samples: Sequence[NodeSample], histories: Mapping[str, PodHistory]) -> Surroundings:
    used, stolen = _millicores(samples), _rate(((sample.at, sample.steal_ns) for sample in samples), 1e-6)
    seconds, latest = _span(samples), samples[-1]
    pods = {
        uid: _of_series(
            uid,
            [(sample.at, sample.pod) for sample in window_of(history.samples, seconds)],
            rates.millicores(history.cpu.last(seconds)),
        )
        for uid, history in histories.items()
    }
    steal = None if used is None or stolen is None else round(100 * stolen / max(used + stolen, _BUSY_MILLICORES))
    services = list(_services(samples).values())
    held = latest.whole.working_set_bytes
    return Surroundings(
        latest.at,
        latest.cpus,
        used,
        steal,
        latest.available_bytes,
        pods,
        services,
        held,
        swap_free_bytes=latest.swap_free_bytes,
        io_uring=any(history.waits_in_io_uring for history in histories.values()),
    )


def _heaviest(consumers: Iterable[Consumer]) -> list[Consumer]:
    consumers, chosen = list(consumers), set()
    for weight, most in (
        (over_its_share, _BY_SHARE),
        (millicores_of, _BY_CPU),
        (bytes_of, _BY_MEMORY),
        (io_of, _BY_IO),
    ):
        chosen |= {id(c) for c in sorted(consumers, key=weight, reverse=True)[:most] if weight(c) > 0}
    return sorted((c for c in consumers if id(c) in chosen), key=lambda c: (-over_its_share(c), -bytes_of(c), c.name))


def node_status(samples: Sequence[NodeSample], around: Surroundings, pod_of: PodOf) -> NodeStatus:
    latest = samples[-1]
    cpu, memory, io = [
        percent_of_time([(sample.at, sample.whole.get(f"{resource}_stall_us")) for sample in samples])
        for resource in ("cpu", "memory", "io")
    ]
    return NodeStatus(
        window_seconds=round(_span(samples)) or None,
        cpus=latest.cpus,
        cpu=None if around.millicores is None else Cpu(around.millicores, steal_percent=around.steal_percent),
        memory_total_bytes=latest.total_bytes,
        memory_available_bytes=latest.available_bytes,
        memory_working_set_bytes=latest.whole.working_set_bytes,
        pressure=None if (cpu, memory, io) == (None,) * 3 else Pressure(cpu, memory, io, around.io_uring or None),
        pods=len(around.pods),
        parts=_parts(samples, around.services),
        services=_heaviest(around.services),
        heaviest_pods=_heaviest(around.named_pods(pod_of).values()),
    )
