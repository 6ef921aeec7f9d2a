"""All that a node knows of one container's end."""

from msgspec import Struct

from podthaw.api.checkup import Checkup
from podthaw.api.shutdown import Shutdown
from podthaw.api.usage import UsageStatus
from podthaw.kube.objects import Event
from podthaw.kube.pods import Pod, Terminated
from podthaw.reading import Reading
from podthaw.usage.fault_log import LoggedFault
from podthaw.usage.node import PodOf
from podthaw.usage.signals import ContainerSignals


class EndingEvidence(Struct, frozen=True):
    pod: Pod  # as last seen, with its probes and what disrupted it
    container: str
    terminated: Terminated
    boot_time: float  # by the API server's clock
    usage: UsageStatus  # the pod's last minute. It has `oom` if the kernel killed in this run of the container
    signals: Reading[ContainerSignals]
    faults: Reading[list[LoggedFault]]  # of the whole node, in the last minute
    pod_of: PodOf
    events: Reading[list[Event]] | None = None  # the pod's, oldest first. None if they were not asked for
    pids: frozenset[int] = frozenset()  # the container's processes, as last sampled
    had_started: bool | None = None  # whether this run had passed its startup probe
    was_replaced: bool = False  # its image or its resources were changed during this run
    is_gone: bool = False  # the pod's object
    noticed_at: float = 0  # its end, since boot
    clock_skew: int = 0  # added to a time that the kubelet wrote, it gives the API server's
    checkup: Checkup | None = None
    shutdown: Shutdown | None = None
