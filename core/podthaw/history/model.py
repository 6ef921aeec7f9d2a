"""The records of history format 1: what a node stores, what it answers, and what a recording takes along.

Trouble is usually over by the time someone looks, and the pod is often gone. So each sidecar records its own node, in
a SQLite file on that node's disk. There is no central store: a command creates a HistoryRequest, and each sidecar
answers with a NodeHistory. The API server's RBAC therefore decides who may read what.

Every 15 s the sidecar writes one PodSeconds for each pod, with a value for each second. As they age, the seconds are
downsampled into HistorySteps of a minute, and of an hour. An average would hide the burst that the user is looking
for, so a step of any length also keeps its highest second, the time of that second, and the processes that caused it.
Percentiles cannot be computed from steps, so each hour also has Distributions, which can be added up.

    stored      PodRun (who), PodSeconds and HistoryStep (usage), HistoryMark (what happened), Distributions
    answered    NodeHistory ──> one PodPast for each pod ──> its PodRun, steps, marks and distributions

Each record is encoded as an array, which is much smaller than a map. The order of its fields is therefore the format:
add a field only at the end and with a default, and never remove one. Names are free to change.

Times are Unix seconds by the API server's clock. `None` means unknown, and is never replaced by 0.
"""

from msgspec import Struct, field

from podthaw.api.usage import PodUsage

FORMAT = 1
WHOLE = ""  # the key of a pod's own series, beside its containers'
RESTART_MARK = "Restarted"
ENDED_MARK = "Ended"

Distribution = dict[int, int]  # how many seconds fell into each bucket. `steps` defines the buckets


class ArrayRecord(Struct, array_like=True, gc=False):
    pass


class RecordedProcess(ArrayRecord):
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


class CgroupSeconds(ArrayRecord):
    """One cgroup, with a value for each second. A list with a single value stands for every second."""

    millicores: list[int | None]
    kib: list[int | None]  # the working set
    periods: int | None = None
    throttled_periods: int | None = None
    limit_millicores: int | None = None


class GpuLevel(ArrayRecord):
    """Over all of a pod's GPUs. A batch has the latest reading, and a step the highest of its batches."""

    percent: int | None = None
    memory_bytes: int | None = None


class Checkpoint(ArrayRecord):
    """The sampler's state for one pod, from which the next sidecar resumes. Its times are seconds since boot."""

    at: float
    cpu_ns: int
    highest_millicores: int | None
    highest_working_set: int | None
    hot_since: float | None = None
    hot_seconds: float = 0
    cgroup_uid: str | None = None  # of a static pod


class PodSeconds(ArrayRecord):
    """A few seconds of one pod."""

    at: int
    until: int
    series: dict[str, CgroupSeconds]  # by the container's short ID
    # The busiest and the largest processes, by the second's index, for the seconds in which they were read.
    processes: dict[int, list[RecordedProcess]] = {}
    highest_millicores: int | None = None  # over 15 s
    checkpoint: Checkpoint | None = None
    gpus: GpuLevel | None = None


class HistoryStep(ArrayRecord):
    """One cgroup's usage over a span of any length."""

    at: int
    until: int
    seconds: int  # how many seconds of the span were observed
    millicores: float | None = None  # the average
    peak_millicores: int | None = None  # over one second
    cpu_peak_at: int | None = None
    highest_millicores: int | None = None  # over 15 s; only of a whole pod
    working_set_bytes: int | None = None  # the average
    peak_working_set_bytes: int | None = None
    memory_peak_at: int | None = None
    periods: int | None = None
    throttled_periods: int | None = None
    busiest: list[RecordedProcess] = []  # around the peak of the CPU
    largest: RecordedProcess | None = None  # at the peak of memory
    gpus: GpuLevel | None = None
    limit_millicores: int | None = None  # the latest CPU limit under which periods were counted
    earlier_periods: int = 0  # the part of `periods` that was counted under another limit
    earlier_throttled_periods: int = 0


class Distributions(ArrayRecord):
    """How one container's seconds are distributed, for percentiles."""

    millicores: Distribution = {}
    kib: Distribution = {}


class HistoryMark(ArrayRecord):
    """An OOM kill, a restart, a container's bad ending, or the span of a condition.

    An ending has `Ending.by` as its reason, and the same key as the restart that follows it.
    """

    type: str
    key: str
    at: int
    until: int
    message: str
    reason: str = ""
    container: str | None = None
    limit_bytes: int | None = None  # the memory limit at the time of an OOM kill
    exit_code: int | None = None  # this and the rest are an ending's
    signal: str | None = None
    detail: str | None = None  # `Ending.reason`
    is_likely: bool = False


class RequestsAndLimits(ArrayRecord):
    request_millicores: int | None = None
    limit_millicores: int | None = None
    request_bytes: int | None = None
    limit_bytes: int | None = None
    is_init: bool = False


class PodRun(ArrayRecord):
    """The pod that a history belongs to, as it was last seen. The node's own history has no namespace."""

    uid: str
    namespace: str | None
    name: str
    workload: str | None = None
    labels: dict[str, str] = {}
    container_names: dict[str, str] = {}  # by the short ID
    sizes: dict[str, RequestsAndLimits] = {}  # by the container's name
    ending: str | None = None  # Succeeded, Failed or Deleted
    checked_conditions: list[str] = []  # at any time in the run
    started_at: int | None = None
    created_at: int | None = None
    unready: bool | None = None  # whether a container was not Ready, as last seen before the pod began to end
    ready_at: int | None = None  # when it last became Ready after it had been seen not to be
    has_pod_resources: bool = False  # it has requests or limits for the whole pod
    marks_endings: bool = False  # a bad ending would have left a mark. An older sidecar made none


class PodPast(ArrayRecord):
    """One pod within the span that was asked for. It has no steps if it ran and was never sampled."""

    run: PodRun
    steps: dict[str, list[HistoryStep]] = {}  # by the container's name
    marks: list[HistoryMark] = []
    distributions: dict[str, Distributions] = {}


class NodeHistory(ArrayRecord):
    """One node's answer to a HistoryRequest."""

    node: str
    pasts: list[PodPast] = []
    recorded: list[tuple[int, int]] = []  # the spans in which the node was watched, back to the start of its history
    problem: str | None = None  # why there is no history
    truncated: bool = False  # the oldest pods are left out
    current: list[PodUsage] = field(default_factory=list)
    lost: list[tuple[int, int]] = []  # the spans whose data was damaged or deleted
