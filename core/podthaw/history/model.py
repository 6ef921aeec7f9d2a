"""History format 1: what a node stores, what it answers, and what a recording takes along.

Each record is encoded as an array. So a field is only ever added at the end, with a default, and none is removed.
Times are Unix seconds by the API server's clock, and `None` is unknown.
"""

from msgspec import Struct, field

from podthaw.api.usage import PodUsage

FORMAT = 1
WHOLE = ""  # the key of a pod's own series, beside its containers'
RESTARTED = "Restarted"

Distribution = dict[int, int]  # seconds, by the bucket of `distribution`


class Compact(Struct, array_like=True, gc=False):
    pass


class Seen(Compact):
    """A process at one moment."""

    pid: int
    command: str
    millicores: int | None
    rss_bytes: int
    by_children: bool = False  # the CPU time is that of children that have exited
    container_id: str | None = None
    ppid: int = 0
    state: str = ""
    nice: int = 0
    threads: int = 0
    vms_bytes: int = 0
    user_ticks: int = 0
    system_ticks: int = 0


class Columns(Compact):
    """One cgroup, with a value for each second. A single value stands for all."""

    millicores: list[int | None]
    kib: list[int | None]  # the working set
    periods: int | None = None
    throttled_periods: int | None = None
    limit_millicores: int | None = None


class GpuLevel(Compact):
    """Over all of a pod's GPUs. A batch has the latest reading, and a step the highest of its batches."""

    percent: int | None = None
    memory_bytes: int | None = None


class Carry(Compact):
    """What the next sidecar needs to go on where this one was. Its times are since boot."""

    at: float
    cpu_ns: int
    highest_millicores: int | None
    highest_working_set: int | None
    hot_since: float | None = None
    hot_seconds: float = 0
    cgroup_uid: str | None = None  # of a static pod


class Seconds(Compact):
    """A few seconds of one pod."""

    at: int
    until: int
    series: dict[str, Columns]  # by the container's short ID
    processes: dict[int, list[Seen]] = {}  # the busiest and the largest, by the second's index, where they were read
    highest_millicores: int | None = None  # over 15 s
    carry: Carry | None = None
    gpus: GpuLevel | None = None


class Step(Compact):
    """Any span of one cgroup."""

    at: int
    until: int
    seconds: int  # those that were observed
    millicores: float | None = None  # the average
    peak_millicores: int | None = None  # over one second
    cpu_peak_at: int | None = None
    highest_millicores: int | None = None  # over 15 s; only of a whole pod
    working_set_bytes: int | None = None  # the average
    peak_working_set_bytes: int | None = None
    memory_peak_at: int | None = None
    periods: int | None = None
    throttled_periods: int | None = None
    busiest: list[Seen] = []  # around the peak of the CPU
    largest: Seen | None = None  # at the peak of memory
    gpus: GpuLevel | None = None
    limit_millicores: int | None = None  # the latest CPU limit under which periods were counted
    earlier_periods: int = 0  # the part of `periods` that was counted under another limit
    earlier_throttled_periods: int = 0


class Spread(Compact):
    millicores: Distribution = {}
    kib: Distribution = {}


class Mark(Compact):
    """An OOM kill, a restart, or the span of a condition."""

    type: str
    key: str
    at: int
    until: int
    message: str
    reason: str = ""
    container: str | None = None
    limit_bytes: int | None = None  # that an OOM kill was for


class Sizes(Compact):
    request_millicores: int | None = None
    limit_millicores: int | None = None
    request_bytes: int | None = None
    limit_bytes: int | None = None
    is_init: bool = False


class Run(Compact):
    """Whose history it is, as last seen. A node's own has no namespace."""

    uid: str
    namespace: str | None
    name: str
    workload: str | None = None
    labels: dict[str, str] = {}
    container_names: dict[str, str] = {}  # by the short ID
    sizes: dict[str, Sizes] = {}  # by the container's name
    ending: str | None = None  # Succeeded, Failed or Deleted
    judged: list[str] = []  # the conditions that were ever checked
    started_at: int | None = None
    created_at: int | None = None
    unready: bool | None = None  # whether a container was not Ready, as last seen before the pod began to end
    ready_at: int | None = None  # when it last became Ready after it had been seen not to be
    has_pod_resources: bool = False  # it has requests or limits for the whole pod


class Past(Compact):
    """One pod within the span that was asked for. It has no steps if it ran and was never sampled."""

    run: Run
    steps: dict[str, list[Step]] = {}  # by the container's name
    marks: list[Mark] = []
    spreads: dict[str, Spread] = {}


class Report(Compact):
    """One node's answer."""

    node: str
    pasts: list[Past] = []
    recorded: list[tuple[int, int]] = []  # the spans in which the node was watched, as far as they are kept
    problem: str | None = None  # why there is no history
    truncated: bool = False  # the oldest pods are left out
    current: list[PodUsage] = field(default_factory=list)
    lost: list[tuple[int, int]] = []  # the spans whose data was damaged or deleted
