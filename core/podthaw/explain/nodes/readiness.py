"""Why a node is not Ready.

Ready=False is the kubelet's own word, and its message names the part that fails. Ready=Unknown is the control plane's:
the kubelet has fallen silent. Then only what came just before, and what other nodes did, can say more.
"""

import re
from datetime import datetime

from msgspec.structs import replace

from podthaw.api.record import format_time, parse_time
from podthaw.bundle.model import Bundle, Subject
from podthaw.bundle.related import is_network_plugin
from podthaw.explain.control_plane import SYSTEM_NAMESPACE
from podthaw.explain.finding import Finding
from podthaw.explain.nodes.causes import NodeCause
from podthaw.explain.nodes.evidence import last_report, reported_at
from podthaw.explain.nodes.host import (
    how_to_restart_kubelet,
    how_to_restart_runtime,
    node_finding,
    node_step,
    runtime_name,
)
from podthaw.explain.quoting import quote_event, quote_node_condition
from podthaw.kube.nodes import SHUTDOWN_TAINT, ZONE_LABEL, Node
from podthaw.kube.objects import Event, ObjectCondition
from podthaw.kube.pods import Pod
from podthaw.quotes import gist
from podthaw.reading import Unread, value_or
from podthaw.remedy.commands import fill
from podthaw.text import capitalised, clip, duration_in_words, listing, printable

JOINING_SECONDS = 300
LEAVING_SECONDS = 600  # an autoscaler stops the machine first, and the Node goes later
_KUBELET_START_SECONDS = 30
_TOGETHER_SECONDS = 90  # between two nodes that fall silent for one reason
_MIN_TOGETHER = 2
_LAST_WORDS_SECONDS = 180  # the control plane notices silence after 40 to 50 s, and the kubelet's GC runs each minute
_STRAIN_SECONDS = 600
_RESTART_LOOP_SECONDS = 300
_MIN_RESTARTS = 3


# [container runtime is down, PLEG is not healthy: pleg was last seen active 3m7.6s ago; threshold is 3m0s]
# container runtime not ready: RuntimeReady=false reason:DockerDaemonNotReady message:docker: failed to get docker version
_RUNTIME_DOWN = re.compile(r"container runtime is down|container runtime not ready|RuntimeReady=false")
# [container runtime status check may not have completed yet, PLEG is not healthy: pleg has yet to be successful]
_JUST_STARTED = re.compile(
    r"may not have completed yet|has yet to be successful|CSINode is not yet|missing node capacity"
)
_RUNTIME_NEVER_ANSWERED = re.compile(r"may not have completed yet|has yet to be successful")
_PLEG = re.compile(r"pleg was last seen active (?:([\dhm]{1,12})(?:\.\d{1,12})?(s) ago)?|PLEG is not healthy: (?!pleg)")
# container runtime network not ready: NetworkReady=false reason:NetworkPluginNotReady message:Network plugin returns
# error: cni plugin not initialized
_NETWORK = re.compile(r"network not ready|NetworkReady=false|NetworkPluginNotReady")
# rpc error: code = Unavailable desc = connection error: desc = "transport: Error while dialing: dial unix
# /run/containerd/containerd.sock: connect: no such file or directory"
_SOCKET_FAILS = re.compile(r"dial unix \S{0,200}(?:containerd|crio|docker)|Cannot connect to the Docker daemon")
# Failed to start ContainerManager system validation failed - Following Cgroup subsystem not mounted: [memory]
_NO_CGROUP = re.compile(r"Cgroup subsystem not mounted: \[([\w ]{1,80})\]")
_RUNTIME_CONDITIONS = ("ContainerRuntimeUnhealthy", "ContainerRuntimeProblem")

# By the reason of an Event that came shortly before the silence.
_STRAINS = {
    "SystemOOM": "it ran out of memory",
    "NodeHasInsufficientMemory": "it ran low on memory",
    "NodeHasDiskPressure": "it ran low on disk space",
    "NodeHasInsufficientPID": "it ran low on process IDs",
    "TaskHung": "tasks hung in its kernel",
    "KernelOops": "its kernel had an oops",
    "SpotInterrupted": "its spot instance was reclaimed",
    "SpotInterruption": "its spot instance was reclaimed",
    "PreemptScheduled": "its spot instance was reclaimed",
    "RebootScheduled": "the cloud scheduled a reboot",
}

_IF_LOST = (
    "If the machine is off for certain, `kubectl delete node {node}` lets its pods start elsewhere. If it still runs, "
    "two copies of a pod can then write to the same data."
)
_CHECK_WHAT_THEY_SHARE = (
    "Look for what these nodes share: the network path, firewall or load balancer to the API server, a zone, expired "
    "kubelet certificates, or an update. The kubelet's log on any of them says what it cannot reach. Do not delete the "
    "nodes, since their pods may still run."
)
_START_THE_MACHINE = (
    "Start the machine again, or wait if it is rebooting. If it stays off, `kubectl delete node {node}` lets its pods "
    "start elsewhere."
)
_LET_IT_WRITE_CSI_NODE = (
    "Check that the kubelet is not newer than the API server (`kubectl version`, `kubectl get node {node}`), and that "
    "its certificate is for the user system:node:{node}."
)
_ENABLE_CGROUP = (
    "Enable it on the kernel's command line, and reboot. For memory, as on a Raspberry Pi, add "
    "cgroup_enable=memory cgroup_memory=1."
)
_READ_PLUGIN_LOG = "Read the log of the network plugin: `kubectl logs {pod} -n {namespace} --all-containers`."
_INSTALL_PLUGIN = (
    "Install a network plugin (CNI), or see why its DaemonSet has no running pod on this node: "
    "`kubectl get daemonsets -A`, `kubectl get pods -A --field-selector spec.nodeName={node}`. "
    "The plugin must write its config to /etc/cni/net.d on the node."
)


def is_joining(node: Node, bundle: Bundle) -> bool:
    return not bundle.has_lasted(node.metadata.creation_timestamp, JOINING_SECONDS)


def lacks_only_a_network(ready: ObjectCondition) -> bool:
    """Then the kubelet still runs the pods that use the host's network."""
    message = ready.message
    has_worse = _RUNTIME_DOWN.search(message) or _PLEG.search(message) or "shutting down" in message
    return ready.status == "False" and _NETWORK.search(message) is not None and not has_worse


def is_unready_as_expected(node: Node, ready: ObjectCondition, bundle: Bundle) -> bool:
    """Whether the node is not Ready only because it is joining or leaving, or its kubelet has just started."""
    since = ready.last_transition_time
    if node.is_being_removed and not bundle.has_lasted(since, LEAVING_SECONDS):
        return True
    if ready.status != "False":
        return ready.reason == "NodeStatusNeverUpdated" and is_joining(node, bundle)
    if _RUNTIME_DOWN.search(ready.message) or "shutting down" in ready.message:
        return False
    if is_joining(node, bundle):
        return True
    return _JUST_STARTED.search(ready.message) is not None and not bundle.has_lasted(since, _KUBELET_START_SECONDS)


def _is_shortly_before(event: Event, moment: datetime | None, seconds: float) -> bool:
    """Whether the Event came at most `seconds` before the moment, or at any time after it."""
    return moment is not None and event.last_seen >= moment.timestamp() - seconds


def _socket_errors(node: Node, ready: ObjectCondition, bundle: Bundle) -> list[Event]:
    """Of this outage: those from before the node was last Ready belong to an earlier one."""
    recovered = max((event.last_seen for event in bundle.events_with(node, "NodeReady")), default=0)
    return [
        event
        for event in bundle.events_with(node, "ContainerGCFailed", "ImageGCFailed")
        if _SOCKET_FAILS.search(event.message)
        and event.last_seen > recovered
        and _is_shortly_before(event, ready.last_transition_time, _LAST_WORDS_SECONDS)
    ]


def _runtime_down(node: Node, ready: ObjectCondition, bundle: Bundle, is_likely: bool = False) -> Finding:
    name, runtime = node.metadata.name, runtime_name(node)
    errors = [quote_event(event) for event in _socket_errors(node, ready, bundle)[:1]]
    if ready.status == "False":
        summary = f"Node {name} is NotReady because its container runtime, {runtime}, is down. No pod can start or stop there."
    else:
        summary = f"The container runtime of node {name}, {runtime}, went down, and the kubelet has not reported since."
    if errors:
        error = gist(errors[0], 300).rpartition("dial unix ")[2].rstrip('".')
        summary += f" The kubelet cannot reach its socket: {error}."
    step = f"Bring {runtime} back: {how_to_restart_runtime(node)}."
    quotes = [quote_node_condition(ready), *errors]
    return node_finding(
        node, NodeCause.CONTAINER_RUNTIME_DOWN, summary, step, ready.last_transition_time, quotes, is_likely
    )


def restart_loop(node: Node, ready: ObjectCondition, bundle: Bundle) -> Finding | None:
    """A kubelet that dies as it starts blames the runtime and the network, which it has not yet had time to check."""
    if not _JUST_STARTED.search(ready.message) or _RUNTIME_DOWN.search(ready.message):
        return None
    starts = [
        event
        for event in bundle.events_with(node, "Starting")
        if "kubelet" in event.message and not bundle.has_lasted(event.last_timestamp, _RESTART_LOOP_SECONDS)
    ]
    if len(starts) < _MIN_RESTARTS or _socket_errors(node, ready, bundle):
        return None
    summary = (
        f"Node {node.metadata.name} is NotReady because its kubelet keeps exiting as it starts: it has started "
        f"{len(starts)} times in {duration_in_words(_RESTART_LOOP_SECONDS)}."
    )
    step = (
        "Its last line before each exit says why, often a setting in its config, a cgroup, or a stale "
        f"cpu_manager_state file. To find and mend that, {how_to_restart_kubelet(node)}."
    )
    quotes = [quote_node_condition(ready), quote_event(starts[0])]
    return node_finding(node, NodeCause.KUBELET_RESTARTING, summary, step, ready.last_transition_time, quotes)


def _pleg(node: Node, ready: ObjectCondition, match: re.Match[str]) -> Finding:
    how_long = f" for {match[1]}{match[2]}" if match[1] else ""
    summary = (
        f"Node {node.metadata.name} is NotReady because PLEG is not healthy: the kubelet has not been able to list its "
        f"containers{how_long}. {runtime_name(node)} hangs on one of them, or is overloaded."
    )
    step = (
        "On the node, look for a container on which `crictl inspect` hangs, for a dead mount, and for a high load. "
        f"To restart the runtime, {how_to_restart_runtime(node)}."
    )
    since = ready.last_transition_time
    return node_finding(node, NodeCause.PLEG_UNHEALTHY, summary, step, since, [quote_node_condition(ready)])


def with_network_plugin(finding: Finding, node: Node, bundle: Bundle) -> Finding:
    """Leads a finding about the node's network to the plugin's pod on that node, or says that it has none."""
    pods = bundle.all(Pod, node=node.metadata.name)
    if isinstance(pods, Unread):
        return finding
    plugins = [pod for pod in pods if is_network_plugin(pod) and pod.deadline is None]
    if not plugins:
        is_whole_list = not bundle.is_saved or any(pod.metadata.namespace == SYSTEM_NAMESPACE for pod in pods)
        if not is_whole_list or finding.cause != NodeCause.NETWORK_PLUGIN_NOT_READY:
            return finding
        return replace(finding, summary=f"{finding.summary} No network plugin has a pod on it.", group="no plugin")
    failing = [pod for pod in plugins if not all(status.ready for status in pod.status.container_statuses)]
    plugin = (failing or plugins)[0]
    step = fill(_READ_PLUGIN_LOG, {"pod": plugin.metadata.name, "namespace": plugin.metadata.namespace or "default"})
    if failing:
        summary = f"{finding.summary} The plugin's pod {plugin.full_name} is not ready."
        return replace(finding, summary=summary, next_step=step, caused_by=Subject.of_pod(plugin))
    step += f" If its config is in /etc/cni/net.d, the runtime has not loaded it: {how_to_restart_runtime(node)}."
    return replace(finding, summary=f"{finding.summary} The plugin's pod {plugin.full_name} runs.", next_step=step)


def network_not_ready(node: Node, ready: ObjectCondition, bundle: Bundle) -> Finding:
    said = quote_node_condition(ready)
    detail = gist(said, 1000).rpartition("message:")[2].removeprefix("Network plugin returns error: ").rstrip("].")
    summary = (
        f"Node {node.metadata.name} is NotReady because its network plugin (CNI) is not ready: {clip(detail, 160)}. "
        "Only pods with hostNetwork can start there."
    )
    step = node_step(_INSTALL_PLUGIN, node)
    finding = node_finding(node, NodeCause.NETWORK_PLUGIN_NOT_READY, summary, step, ready.last_transition_time, [said])
    return with_network_plugin(finding, node, bundle)


def _shut_down(node: Node, ready: ObjectCondition, summary: str) -> Finding:
    step = node_step(_START_THE_MACHINE, node)
    return node_finding(
        node, NodeCause.SHUT_DOWN, summary, step, ready.last_transition_time, [quote_node_condition(ready)]
    )


def _by_the_kubelets_word(node: Node, ready: ObjectCondition, bundle: Bundle) -> Finding:
    name, message = node.metadata.name, ready.message
    if "shutting down" in message:
        return _shut_down(
            node, ready, f"Node {name} is shutting down, so its kubelet ends its pods and refuses new ones."
        )
    if _RUNTIME_DOWN.search(message):
        return _runtime_down(node, ready, bundle)
    if loop := restart_loop(node, ready, bundle):
        return loop
    if match := _PLEG.search(message):
        return _runtime_down(node, ready, bundle) if _socket_errors(node, ready, bundle) else _pleg(node, ready, match)
    if _NETWORK.search(message):
        return network_not_ready(node, ready, bundle)
    if _RUNTIME_NEVER_ANSWERED.search(message):
        return _runtime_down(node, ready, bundle, is_likely=not _socket_errors(node, ready, bundle))
    said = quote_node_condition(ready)
    # failed to initialize CSINode: error updating CSINode annotation: timed out waiting for the condition; caused by: …
    if "failed to initialize CSINode" in message:
        summary = f"Node {name} is NotReady because its kubelet cannot write its CSINode object: {gist(said, 300)}"
        step = node_step(_LET_IT_WRITE_CSI_NODE, node)
    elif match := _NO_CGROUP.search(message):
        summary = (
            f"Node {name} is NotReady because a cgroup controller that its kubelet needs is not mounted: {match[1]}."
        )
        step = _ENABLE_CGROUP
    else:
        summary = f"Node {name} is NotReady, for a reason that podthaw does not know: {gist(said, 300)}"
        step = f"Look for that error in the kubelet's log: {how_to_restart_kubelet(node)}."
    return node_finding(node, NodeCause.NOT_READY, summary, step, ready.last_transition_time, [said])


def _silent_since(node: Node) -> float | None:
    ready = node.ready_condition
    if ready is None or ready.status != "Unknown" or ready.last_transition_time is None:
        return None
    if node.is_being_removed or node.taint(SHUTDOWN_TAINT):
        return None
    return ready.last_transition_time.timestamp()


def _runs_of_silence(nodes: list[Node]) -> list[list[Node]]:
    """Each node of a run fell silent soon after the one before."""
    silent = [(since, node) for node in nodes if (since := _silent_since(node)) is not None]
    runs: list[list[Node]] = []
    last = float("-inf")
    for since, node in sorted(silent, key=lambda pair: pair[0]):
        if since - last > _TOGETHER_SECONDS:
            runs.append([])
        runs[-1].append(node)
        last = since
    return [run for run in runs if len(run) >= _MIN_TOGETHER]


def _summaries_of_shared_silence(nodes: list[Node]) -> dict[str, str]:
    """By the node's name. The nodes of one run have the same."""
    all_zones = {node.metadata.labels.get(ZONE_LABEL) for node in nodes}
    summaries: dict[str, str] = {}
    for run in _runs_of_silence(nodes):
        names = sorted(node.metadata.name for node in run)
        zone, *other_zones = {node.metadata.labels.get(ZONE_LABEL) for node in run}
        where = f" All are in the zone {zone}." if zone and not other_zones and len(all_zones) > 1 else ""
        summary = (
            f"{len(run)} of {len(nodes)} nodes are NotReady, and their kubelets stopped posting status at about the "
            f"same time: {listing(names)}.{where} That points to something they share."
        )
        summaries |= dict.fromkeys(names, summary)
    return summaries


def _many_silent(node: Node, ready: ObjectCondition, bundle: Bundle) -> Finding | None:
    nodes = value_or(bundle.all(Node), [])
    summaries = bundle.derive("nodes that fell silent together", lambda: _summaries_of_shared_silence(nodes))
    summary = summaries.get(node.metadata.name)
    if summary is None:
        return None
    if _sidecar_outlives(node, ready, bundle):
        summary += " Where podthaw's sidecar still reports, the machine and its network are up: suspect the kubelets."
    since, quotes = ready.last_transition_time, [quote_node_condition(ready)]
    finding = node_finding(node, NodeCause.NODES_UNREACHABLE, summary, _CHECK_WHAT_THEY_SHARE, since, quotes)
    return replace(finding, group=summary)


def _reports_later(node: Node, moment: datetime | None) -> bool:
    """Whether something else on the node, such as node-problem-detector, has updated a condition since then."""
    beats = [condition.last_heartbeat_time for condition in node.status.conditions if condition.status != "Unknown"]
    return moment is not None and any(beat and beat > moment for beat in beats)


def _sidecar_outlives(node: Node, ready: ObjectCondition, bundle: Bundle) -> bool:
    """Whether podthaw's sidecar has reported since the kubelet fell silent, and still does."""
    status, since = last_report(node.metadata.name, bundle), ready.last_transition_time
    if status is None or since is None or bundle.is_stale(status):
        return False
    return (reported_at(status) or 0) > since.timestamp()


def _what_the_sidecars_silence_adds(node: Node, ready: ObjectCondition, bundle: Bundle) -> str | None:
    """None unless it fell silent with the kubelet. It needs neither the kubelet nor the runtime to go on reporting."""
    status, since = last_report(node.metadata.name, bundle), ready.last_transition_time
    if status is None or since is None or status.valid_until is None or not bundle.is_stale(status):
        return None
    last, due = reported_at(status), parse_time(status.valid_until)
    if last is None or last > since.timestamp() or due < since.timestamp() - _LAST_WORDS_SECONDS:
        return None
    words = (
        f" podthaw's sidecar there has not reported since {format_time(last)} either, so the machine is probably off, "
        "frozen or cut off from the API server."
    )
    if lasting := [found for found in status.findings if found.ended_at is None]:
        words += f" Its last report had {printable(lasting[0].type)}: {printable(lasting[0].summary)}"
    return words


def _kubelet_silent(node: Node, ready: ObjectCondition, bundle: Bundle) -> Finding:
    name, since = node.metadata.name, ready.last_transition_time
    quotes = [quote_node_condition(ready)]
    step = f"If the machine is up, bring its kubelet back: {how_to_restart_kubelet(node)}. {node_step(_IF_LOST, node)}"
    if ready.reason == "NodeStatusNeverUpdated":
        summary = f"Node {name} is NotReady: it was registered, and its kubelet has never posted a status."
        return node_finding(node, NodeCause.KUBELET_NOT_REPORTING, summary, step, since, quotes)
    when = f" at {format_time(since.timestamp())}" if since else ""
    summary = f"Node {name} is NotReady: its kubelet stopped posting status{when}."
    if _sidecar_outlives(node, ready, bundle):
        summary += (
            " podthaw's sidecar there has reported since, so the machine and its way to the API server were up, and the "
            "fault is the kubelet's, such as an expired certificate."
        )
        step = f"{capitalised(how_to_restart_kubelet(node))}."
    elif _reports_later(node, since):
        summary += " Another agent on it still reports, so the machine is up and the kubelet is down."
        step = f"{capitalised(how_to_restart_kubelet(node))}."
    elif both_silent := _what_the_sidecars_silence_adds(node, ready, bundle):
        summary += both_silent
    else:
        summary += " The kubelet is down, or the machine is off or cut off from the API server."
    strains = [
        event for event in bundle.events_with(node, *_STRAINS) if _is_shortly_before(event, since, _STRAIN_SECONDS)
    ]
    if strains:
        summary += f" Shortly before, {_STRAINS[strains[0].reason]}."
        quotes.append(quote_event(strains[0]))
    return node_finding(node, NodeCause.KUBELET_NOT_REPORTING, summary, step, since, quotes)


def _announced_a_shutdown(node: Node, ready: ObjectCondition, bundle: Bundle) -> bool:
    """The kubelet's Event says "Shutdown manager detected shutdown event", or else "… shutdown cancellation"."""
    last = next(iter(bundle.events_with(node, "Shutdown", "NodeReady", "Starting")), None)
    if last is None or last.reason != "Shutdown" or "cancel" in last.message:
        return False
    return _is_shortly_before(last, ready.last_transition_time, _STRAIN_SECONDS)


def _silent(node: Node, ready: ObjectCondition, bundle: Bundle) -> Finding:
    name = node.metadata.name
    if node.taint(SHUTDOWN_TAINT):
        return _shut_down(
            node, ready, f"Node {name} is NotReady: the cloud provider says that its machine is shut down."
        )
    if together := _many_silent(node, ready, bundle):
        return together
    if _announced_a_shutdown(node, ready, bundle):
        return _shut_down(node, ready, f"Node {name} is NotReady: its machine was shut down, and has not come back.")
    is_runtime_flagged = any(condition.type in _RUNTIME_CONDITIONS for condition in node.troubles)
    if is_runtime_flagged or _socket_errors(node, ready, bundle):
        return _runtime_down(node, ready, bundle, is_likely=True)
    return _kubelet_silent(node, ready, bundle)


def why_not_ready(node: Node, ready: ObjectCondition, bundle: Bundle) -> Finding:
    """For a Ready condition that is not True."""
    return _by_the_kubelets_word(node, ready, bundle) if ready.status == "False" else _silent(node, ready, bundle)
