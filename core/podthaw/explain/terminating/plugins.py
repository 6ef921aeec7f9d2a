"""What is wrong with the CSI, CNI or DRA plugin itself: its pod does not run, or a process of it does not get on."""

from typing import NamedTuple

from podthaw.api.evidence import PluginProcess
from podthaw.bundle.case import Case, name_process, pod_values
from podthaw.explain.terminating.steps import NextStep, on_the_node
from podthaw.node.waits import WAITS

_KUBELET_RETRIES = "and the kubelet then finishes by itself"
_PLUGIN_STOPPED = NextStep(
    "PluginStopped",
    f"Unless someone is debugging it, resume it: {on_the_node('kill -CONT {pid}')}. This destroys nothing, "
    f"{_KUBELET_RETRIES}.",
)
_PLUGIN_TRACED = NextStep(
    "PluginTraced",
    f"Have the debugger let go of it; {on_the_node('grep TracerPid /proc/{pid}/status')} shows which it is. "
    f"This destroys nothing, {_KUBELET_RETRIES}.",
)
_PLUGIN_DOWN = NextStep(
    "PluginDown",
    "Get the plugin to run: `kubectl podthaw why {other_pod} -n {other_namespace}` says why it does not. "
    f"This destroys nothing, {_KUBELET_RETRIES}.",
)
_PLUGIN_AWAITS_STORAGE = NextStep(
    "PluginAwaitsStorage",
    "Restore the way from {node} to that storage, which destroys nothing. Restarting the plugin is no use, since the "
    "new one would wait for the same storage.",
)
_PLUGIN_IN_THE_KERNEL = NextStep(
    "PluginInTheKernel",
    "No kill or restart ends a wait in the kernel. `kubectl podthaw why node/{node}` shows what the kernel reports. If "
    "the wait lasts, drain and reboot {node}, which destroys the work of every pod on it.",
)


class PluginFault(NamedTuple):
    explanation: str  # completes "the plugin …". It names no pod, since a summary goes into an Event
    step: NextStep
    values: dict[str, str]


def fault_of_process(process: PluginProcess) -> PluginFault | None:
    """None for a process that only sleeps or runs."""
    who = name_process(process)
    values = {"pid": str(process.pid)}
    if process.frozen and process.pod:
        return PluginFault(f"is frozen, with its process {who}", _PLUGIN_DOWN, pod_values(process.pod))
    if process.state == "T":
        return PluginFault(f"does not answer: its process {who} is stopped by a signal", _PLUGIN_STOPPED, values)
    if process.state == "t":
        return PluginFault(f"does not answer: a debugger holds its process {who}", _PLUGIN_TRACED, values)
    if process.state != "D":
        return None
    wait = next((wait for wait in WAITS if wait.blocker == process.waits_for), None)
    explanation = f"hangs: its process {who} waits for {wait.waiting_for if wait else 'the kernel'}"
    if process.function:
        explanation += f", in {process.function}"
    return PluginFault(explanation, _PLUGIN_AWAITS_STORAGE if wait and wait.filesystems else _PLUGIN_IN_THE_KERNEL, {})


def halted_process(case: Case, plugin_pod: str | None) -> PluginProcess | None:
    halted = case.evidence.halted_plugins if case.evidence and plugin_pod else []
    return next((process for process in halted if process.pod == plugin_pod), None)


def fault_of_plugin(case: Case, plugin_pod: str | None) -> PluginFault | None:
    """`plugin_pod` is given as namespace/name."""
    if process := halted_process(case, plugin_pod):
        return fault_of_process(process)
    if plugin_pod and (state := case.facts.plugins_down.get(plugin_pod)):
        return PluginFault(f"is down: {state}", _PLUGIN_DOWN, pod_values(plugin_pod))
    return None
