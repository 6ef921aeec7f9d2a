"""The facts of the checks of the kernel's reports, the network interfaces, the clock and the last boot."""

from enum import StrEnum

from msgspec import Struct

from podthaw.usage.hangs import MountFault, PodMount
from podthaw.usage.kernel_log import KernelReport
from podthaw.usage.node_checks import NodeScene

REPORT_SECONDS = 3600  # a line older than this is of no interest, unless what it reports still holds
REBOOT_SECONDS = 3600
_CLOCK_SLACK_SECONDS = 10


class TroubledFilesystem(Struct, omit_defaults=True):
    """One that has stopped working, or lies on a device with errors."""

    path: str
    type: str
    devices: list[str]  # its own, and then those below it whose errors reach it
    redundant_devices: list[str] = []  # below multipath or RAID
    fault: MountFault | None = None
    mounted_at: float | None = None  # if the log tells
    is_node_disk: bool = False
    volume: str | None = None  # the PersistentVolume's name, or an inline volume's
    pod_uids: list[str] = []
    claimant_uid: str | None = (
        None  # a pod for which the kubelet has mounted it, and no other volume that may be a claim
    )


class HungTask(Struct, omit_defaults=True):
    """A task that the kernel has reported, and that has not run since we first looked."""

    report: KernelReport  # its PID is the node's
    stack: tuple[str, ...] = ()
    mount: PodMount | None = None  # its pod's only volume of the kind that it waits for
    suspended_devices: list[str] = []  # under that volume


class KernelFacts(Struct, omit_defaults=True):
    reports: list[KernelReport] = []
    log_problem: str | None = None  # why reports can be missing
    shares_the_kernel: bool = False  # the node is a container, as in kind
    has_oopsed: bool = False  # by the kernel's taint, which outlasts the log
    filesystems: list[TroubledFilesystem] | None = None  # None if the mount table cannot be read
    mapped_names: dict[str, str] = {}  # of their devices, such as {"dm-3": "vg-data"}
    detached_devices: list[str] = []
    hung_tasks: list[HungTask] = []
    hung_task_problem: str | None = None  # why the kernel reports none
    arp_entries: dict[str, int] = {}  # by the pod's UID, and the node's under "". Read only when the table is full


class DownInterface(Struct, omit_defaults=True):
    name: str
    since: float
    is_switched_off: bool = False  # and has not merely lost its carrier
    bond: str | None = None  # of which it is a member
    is_bond_up: bool = False


class InterfaceFacts(Struct, omit_defaults=True):
    down: list[DownInterface] = []


class ClockFacts(Struct, omit_defaults=True):
    seconds_ahead: int  # of the API server's clock
    is_confirmed: bool = False  # the read before found much the same
    is_synchronized: bool | None = None  # by NTP or PTP, as the kernel has it. Read only when the clock is off


class BootEnd(StrEnum):
    CLEAN = "Clean"
    UNCLEAN = "Unclean"
    PANIC = "Panic"
    UNKNOWN = "Unknown"


class LastLine(Struct):
    text: str
    unix_time: float | None = None


class RebootFacts(Struct, omit_defaults=True):
    end: BootEnd | None = None  # of the boot before. None if the node has not restarted lately
    lines: list[LastLine] = []  # that tell how it ended
    by_power_key: bool = False
    why_unknown: str | None = None


def has_rebooted_lately(scene: NodeScene) -> bool | None:
    """By the Node's age, or None without it. The journal cannot tell: a machine image can hold that of its own build."""
    if scene.at >= REBOOT_SECONDS:
        return False
    return None if scene.joined_at is None else scene.joined_at < scene.boot_time - _CLOCK_SLACK_SECONDS
