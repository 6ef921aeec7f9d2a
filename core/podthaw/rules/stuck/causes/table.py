"""The causes, deepest first. The first that fits is the diagnosis."""

from collections.abc import Callable, Mapping
from typing import NamedTuple

from podthaw.api.stuck import Cause
from podthaw.rules.stuck import restarts
from podthaw.rules.stuck.case import Case, Finding
from podthaw.rules.stuck.causes import (
    admission_blocked,
    blocked_io,
    core_dump,
    device_unprepare,
    finalizer,
    freezer,
    hook_running,
    kubelet_stuck,
    network_teardown,
    never_started,
    node_overloaded,
    node_unreachable,
    not_killed,
    runtime_down,
    runtime_stuck,
    starved,
    stuck_in_kernel,
    traced,
    unknown,
    unreaped,
    volume_unmount,
)

Rule = Callable[[Case], Finding | None]


class CauseEntry(NamedTuple):
    cause: Cause
    rule: Rule
    steps: Mapping[str, str]
    in_kernel: bool = False  # the kernel's state alone shows it, with no pod object


CAUSES = (
    CauseEntry(Cause.FROZEN, freezer.frozen, freezer.STEPS, in_kernel=True),
    CauseEntry(Cause.FREEZING, freezer.freezing, freezer.STEPS, in_kernel=True),
    CauseEntry(Cause.BLOCKED_IO, blocked_io.blocked_io, blocked_io.STEPS, in_kernel=True),
    CauseEntry(Cause.TRACED, traced.traced, traced.STEPS, in_kernel=True),
    CauseEntry(Cause.UNREAPED, unreaped.unreaped, unreaped.STEPS, in_kernel=True),
    CauseEntry(Cause.STARVED, starved.starved, starved.STEPS, in_kernel=True),
    CauseEntry(Cause.CORE_DUMP, core_dump.core_dump, core_dump.STEPS, in_kernel=True),
    CauseEntry(Cause.STUCK_IN_KERNEL, stuck_in_kernel.stuck_in_kernel, stuck_in_kernel.STEPS, in_kernel=True),
    CauseEntry(Cause.RUNTIME_DOWN, runtime_down.runtime_down, runtime_down.STEPS),
    CauseEntry(Cause.HOOK_RUNNING, hook_running.hook_running, hook_running.STEPS),
    CauseEntry(Cause.NEVER_STARTED, never_started.never_started, never_started.STEPS),
    CauseEntry(Cause.NOT_KILLED, not_killed.not_killed, not_killed.STEPS),
    CauseEntry(Cause.NETWORK_TEARDOWN, network_teardown.network_teardown, network_teardown.STEPS),
    CauseEntry(Cause.RUNTIME_STUCK, runtime_stuck.runtime_stuck, runtime_stuck.STEPS),
    CauseEntry(Cause.DEVICE_UNPREPARE, device_unprepare.device_unprepare, device_unprepare.STEPS),
    # The kubelet unmounts volumes last, so they are also still there when an earlier stage hangs.
    CauseEntry(Cause.VOLUME_UNMOUNT, volume_unmount.volume_unmount, volume_unmount.STEPS),
    CauseEntry(Cause.ADMISSION_BLOCKED, admission_blocked.admission_blocked, admission_blocked.STEPS),
    CauseEntry(Cause.KUBELET_STUCK, kubelet_stuck.kubelet_stuck, kubelet_stuck.STEPS),
    CauseEntry(Cause.FINALIZER, finalizer.finalizer, finalizer.STEPS),
    CauseEntry(Cause.NODE_UNREACHABLE, node_unreachable.node_unreachable, node_unreachable.STEPS),
    # It also puts aside those above it whose findings may be mere slowness.
    CauseEntry(Cause.NODE_OVERLOADED, node_overloaded.node_overloaded, node_overloaded.STEPS),
)

RULES = {entry.cause: entry.rule for entry in CAUSES}
KERNEL_RULES = {entry.cause: entry.rule for entry in CAUSES if entry.in_kernel}
STEPS = {name: text for entry in CAUSES for name, text in entry.steps.items()} | unknown.STEPS | restarts.STEPS
