"""NetworkTeardown: the network plugin fails to remove the sandbox."""

import re

from podthaw.api.findings import Quote
from podthaw.api.stuck import Stage
from podthaw.rules.stuck.case import Case, Finding, kubelet_at_work, pod_values
from podthaw.rules.stuck.offers import on_the_node
from podthaw.rules.stuck.quoting import gist
from podthaw.rules.stuck.reports import NETWORK, node_quotes, stop_failures

_RETRIES = "The kubelet retries. Force deletion can leak the pod's address."
STEPS = {
    "NetworkPlugin": (
        "Mend what the error names, or restart the network plugin: `kubectl delete pod {other_pod} -n {other_namespace}`. "
        f"This destroys nothing, though new pods on {{node}} wait until it is back. {_RETRIES}"
    ),
    "NetworkTeardown": (
        "Mend what the error names, or restart the network plugin, which is among "
        f"`kubectl get pods -A -o wide --field-selector spec.nodeName={{node}}`. This destroys nothing. {_RETRIES}"
    ),
    "BusyNetworkNamespace": (
        "Something on {node} still has the network namespace mounted, usually a container that mounts the node's /run "
        f"without propagation. Restart that, or on old kernels: {on_the_node('sysctl fs.may_detach_mounts=1')}. "
        "This destroys nothing."
    ),
}
_PLUGIN = re.compile(r'(?:plugin type=|CNI network )\\*"([\w.-]+)')


def _plugin_pod(case: Case, plugin: str | None) -> str | None:
    """Of several, such as Multus beside Calico, the one that the error names."""
    pods = case.facts.network_pods
    named = [pod for pod in pods if plugin and plugin.partition("-")[0] in pod.partition("/")[2]] or pods
    return named[0] if len(named) == 1 else None


def _error(case: Case) -> Quote | None:
    """A plugin that is not ready fails every teardown, which counts for a pod that is seen to have a sandbox."""
    unready = [said for said in node_quotes(case) if "NetworkPluginNotReady" in said.text and case.tasks]
    return next((said for said in stop_failures(case) + unready if NETWORK.search(said.text) or said in unready), None)


def network_teardown(case: Case) -> Finding | None:
    said = _error(case)
    if kubelet_at_work(case) is None or said is None or (case.evidence and not case.no_task_left):
        return None
    plugin = next(reversed(_PLUGIN.findall(said.text)), None)
    values: dict[str, str]
    if "netns" in said.text and "resource busy" in said.text:
        lead, step, values = (
            "The sandbox's network namespace is busy, and cannot be removed",
            "BusyNetworkNamespace",
            {},
        )
    else:
        lead = f"The network plugin{f' {plugin}' if plugin else ''} cannot tear down the sandbox's network"
        pod = _plugin_pod(case, plugin)
        step, values = ("NetworkPlugin", pod_values(pod)) if pod else ("NetworkTeardown", {})
    return Finding("network", f"{lead}: {gist(said)}", Stage.NETWORK, step, values, quotes=[said])
