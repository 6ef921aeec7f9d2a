"""The rule for a sandbox whose network is not torn down: NetworkTeardown.

A plugin that hangs gives no error of its own, and the kubelet reports only a timeout of the runtime. Removing the
sandbox or restarting the runtime would run the same plugin again, so this rule comes before RuntimeStuck.
"""

import re

from podthaw.api.evidence import Quote
from podthaw.api.node_health import NET_DEVICE_STUCK
from podthaw.api.record import parse_time
from podthaw.api.stuck import Cause, Stage
from podthaw.bundle.case import Case, kubelet_at_work, name_process, pod_values
from podthaw.explain.finding import Finding
from podthaw.explain.terminating.known_errors import NETWORK_ERRORS
from podthaw.explain.terminating.plugins import fault_of_plugin, fault_of_process, halted_process
from podthaw.explain.terminating.reports import NETWORK_ERROR, kernel_quotes, node_quotes, only_timeouts, stop_failures
from podthaw.explain.terminating.steps import NextStep, on_the_node, stuck_because
from podthaw.quotes import gist

_NET_DEVICE_SECONDS = 60  # the kernel repeats its line every 10 s for as long as it waits
_RETRIES = "The kubelet retries. Force deletion can leak the pod's address."
_AMONG_THE_PODS = "`kubectl get pods -A -o wide --field-selector spec.nodeName={node}`"
_RESTART = NextStep(
    "RestartNetworkPlugin",
    "Run `kubectl delete pod {other_pod} -n {other_namespace}`. This destroys nothing, though new pods on {node} wait "
    f"until it is back. {_RETRIES}",
)
_FIND_AND_RESTART = NextStep(
    "FindNetworkPlugin", f"Delete its pod, which is among {_AMONG_THE_PODS}. This destroys nothing. {_RETRIES}"
)
_MAYBE_UNINSTALLED = NextStep(
    "PluginUninstalled",
    "Check whether it was uninstalled. Then install it again until its old pods are gone, or remove its file from /etc/cni/net.d on "
    f"{{node}}. Otherwise delete its pod, which is among {_AMONG_THE_PODS}. This destroys nothing. {_RETRIES}",
)
_NETWORK_PLUGIN = NextStep(
    "NetworkPlugin",
    "Read the plugin's log: `kubectl logs {other_pod} -n {other_namespace} --all-containers`. This destroys nothing. "
    + _RETRIES,
)
_NETWORK_TEARDOWN = NextStep(
    "NetworkTeardown",
    f"Read the log of the network plugin, which is among {_AMONG_THE_PODS}. This destroys nothing. {_RETRIES}",
)
_NET_DEVICE_LEAKED = NextStep(
    "NetDeviceLeaked",
    "Only a reboot helps: no kill or restart ends that wait. Drain and reboot {node}, which destroys the work of every "
    "pod on it, and then upgrade its kernel.",
)
_BUSY_NETWORK_NAMESPACE = NextStep(
    "BusyNetworkNamespace",
    "Something on {node} still has the network namespace mounted, usually a container that mounts the node's /run "
    f"without propagation. Restart that, or on old kernels: {on_the_node('sysctl fs.may_detach_mounts=1')}. "
    "This destroys nothing.",
)
# plugin type="calico" failed (delete): …
_PLUGIN = re.compile(r'(?:plugin type=|CNI network )\\*"([\w.-]+)')


def _plugin_pod(case: Case, plugin: str | None) -> str | None:
    """The network plugin's pod. If there are several, such as Multus beside Calico, the one that the error names."""
    pods = case.facts.network_pods
    named = [pod for pod in pods if plugin and plugin.partition("-")[0] in pod.partition("/")[2]] or pods
    return named[0] if len(named) == 1 else None


def _network_error(case: Case) -> Quote | None:
    """A plugin that is not ready fails every teardown, which counts for a pod that is seen to have a sandbox."""
    unready = [said for said in node_quotes(case) if "NetworkPluginNotReady" in said.text and case.tasks]
    return next(
        (said for said in stop_failures(case) + unready if NETWORK_ERROR.search(said.text) or said in unready), None
    )


def _finding(case: Case, summary: str, step: NextStep, values: dict[str, str], quotes: list[Quote]) -> Finding:
    return stuck_because(
        case, Cause.NETWORK_TEARDOWN, "network", summary, Stage.NETWORK, step, values=values, quotes=quotes
    )


def _net_device_lines(case: Case) -> list[Quote]:
    lines = [said for said in kernel_quotes(case) if said.text.startswith("unregister_netdevice: ")]
    recent = [q for q in lines if not (q.at and case.now) or case.now - parse_time(q.at) < _NET_DEVICE_SECONDS]
    return recent or [said for fault in case.node_faults if fault.type == NET_DEVICE_STUCK for said in fault.quotes]


def _leaked_device(case: Case) -> Finding | None:
    """A leak on another pod's device need not block this pod, so the kernel's line alone also takes a stop that times out."""
    agents = filter(None, (halted_process(case, pod) for pod in case.facts.network_pods))
    waiting = next((process for process in (*case.network_calls, *agents) if process.waits_for == "NetDevice"), None)
    logged, errors = _net_device_lines(case)[:1], stop_failures(case)
    if not only_timeouts(errors) or case.stopped_shim:
        return None
    summary = "The kernel cannot free a network interface, since a reference to it has leaked"
    if waiting:
        summary += f", and the network plugin {name_process(waiting)} waits for that in {waiting.function}."
    elif logged and errors and case.pod and not case.pod.spec.host_network:
        summary += ". That is probably why the teardown of the sandbox's network times out."
    else:
        return None
    if logged:
        summary += f" The kernel logged: {gist(logged[0])}"
    return _finding(case, summary, _NET_DEVICE_LEAKED, {}, logged)


def _log_step(plugin_pod: str | None) -> tuple[NextStep, dict[str, str]]:
    return (_NETWORK_PLUGIN, pod_values(plugin_pod)) if plugin_pod else (_NETWORK_TEARDOWN, {})


def _hung_call(case: Case) -> Finding | None:
    """Any call takes a few seconds on a busy node, so one that only sleeps counts once the kubelet has timed out."""
    if not case.network_calls:
        return None
    call = case.network_calls[0]
    plugin_pod = _plugin_pod(case, call.command)
    lead = "The sandbox's network is not torn down, since"
    if fault := fault_of_process(call):
        return _finding(case, f"{lead} the network plugin {fault.explanation}.", fault.step, fault.values, [])
    if fault := fault_of_plugin(case, plugin_pod):
        summary = f"{lead} the plugin {name_process(call)} waits for its agent, which {fault.explanation}."
        return _finding(case, summary, fault.step, fault.values, [])
    if not stop_failures(case):
        return None
    summary = f"{lead} the network plugin {name_process(call)} does not return. It usually waits for its agent, a lock or the API server."
    return _finding(case, summary, *_log_step(plugin_pod), [])


def _failed_call(case: Case, said: Quote) -> Finding:
    if "netns" in said.text and "resource busy" in said.text:
        summary = f"The sandbox's network namespace is busy, and cannot be removed: {gist(said)}"
        return _finding(case, summary, _BUSY_NETWORK_NAMESPACE, {}, [said])
    plugin = next(reversed(_PLUGIN.findall(said.text)), None)
    plugin_pod = _plugin_pod(case, plugin)
    lead = f"The network plugin {plugin}" if plugin else "The network plugin"
    lead += " cannot tear down the sandbox's network"
    meaning = NETWORK_ERRORS.find(said.text)
    fault = fault_of_plugin(case, plugin_pod)
    if fault and (meaning is None or meaning.restart_helps or only_timeouts([said])):
        return _finding(
            case, f"{lead}, and its pod {fault.explanation}. The error: {gist(said)}", fault.step, fault.values, [said]
        )
    step, values = _log_step(plugin_pod)
    if meaning is None:
        return _finding(case, f"{lead}: {gist(said)}", step, values, [said])
    if plugin and plugin.partition("-")[0] not in (plugin_pod or "").partition("/")[2]:
        restart = ("No pod of its name was found, so", _MAYBE_UNINSTALLED)
    else:
        restart = ("To restart it,", _RESTART if plugin_pod else _FIND_AND_RESTART)
    return stuck_because(
        case,
        Cause.NETWORK_TEARDOWN,
        "network",
        f"{lead}, since {meaning.clause}: {gist(said)}",
        Stage.NETWORK,
        meaning.step,
        values=values,
        quotes=[said],
        further_step=restart if meaning.restart_helps else None,
    )


def network_teardown(case: Case) -> Finding | None:
    """The network plugin fails to remove the sandbox, or hangs in it."""
    pod = kubelet_at_work(case)
    if pod is None or (case.evidence and not case.no_task_left):
        return None
    # The runtime ends the sandbox's process before it calls the plugin. The pod gets its final phase only after both.
    is_in_a_call = case.network_calls and not pod.finished
    sandbox_is_left = not pod.kubelet_is_done and bool(case.tasks or stop_failures(case) or is_in_a_call)
    if sandbox_is_left and (finding := _leaked_device(case)):
        return finding
    is_halted = sandbox_is_left and any(map(fault_of_process, case.network_calls[:1]))  # which says more than its error
    if not is_halted and (said := _network_error(case)):
        return _failed_call(case, said)
    return _hung_call(case) if sandbox_is_left else None
