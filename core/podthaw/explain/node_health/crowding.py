"""Names the noisy neighbour: who takes the node's CPUs far beyond their request, while other pods wait."""

from collections.abc import Iterator

from podthaw.api.kinds import OPERATOR_NAME, SIDECAR_NAME
from podthaw.api.node_health import CPU_CROWDED, Culprit, NodeFinding
from podthaw.text import as_text, count, join_with_and
from podthaw.usage.crowding import Crowding, HeavyUser
from podthaw.usage.node import use_and_request
from podthaw.usage.node_checks import NodeScene

_CULPRITS_SHARE = 0.25  # of the node's CPUs. With less taken beyond the requests, the node is only full

_FOR_A_POD = (
    "Give {name} a CPU limit, or a request that matches its use, so that it is scheduled where there is room. Raising "
    "the requests of the pods that wait also gives them more. See what it does: `kubectl podthaw inspect {pod}`."
)
_FOR_A_SERVICE = "See on the node what {name} does. If it must run, cap it with systemd's CPUQuota."
_FOR_STEAL = "No request or limit helps. Drain the node, or give it a machine type with CPUs of its own."


def _culprit(user: HeavyUser, scene: NodeScene) -> Culprit:
    uid, unit = (user.name, None) if user.is_pod else (None, user.name)
    use = use_and_request(user.millicores, user.request_millicores, user.is_pod)
    return scene.culprit(uid, unit, user.pid, user.command, use)


def _name(culprit: Culprit) -> str:
    return f"pod {culprit.pod.full_name}" if culprit.pod else f"the service {culprit.unit}"


def _in_words(culprit: Culprit) -> str:
    process = f", most of all in {as_text(culprit.command)} (PID {culprit.pid})" if culprit.command else ""
    return f"{_name(culprit)} uses {culprit.detail}{process}"


def _step(culprit: Culprit) -> str:
    if (pod := culprit.pod) is None:
        return _FOR_A_SERVICE.format(name=culprit.unit)
    target = f"{pod.name} -n {pod.namespace}" if pod.namespace else pod.name
    return _FOR_A_POD.format(name=_name(culprit), pod=target)


def _is_our_own(uid: str, scene: NodeScene) -> bool:
    pod = scene.pods.get(uid)
    if pod is None or pod.metadata.namespace != scene.home:
        return False
    return pod.workload in (f"DaemonSet/{SIDECAR_NAME}", f"Deployment/{OPERATOR_NAME}")


def cpu_crowded(facts: Crowding, scene: NodeScene) -> Iterator[NodeFinding]:
    """A node that one job fills, with nobody else to wait, is well used and not sick."""
    if facts.since is None:
        return
    users = [] if facts.steal_percent else facts.heavy_users
    blamed = {user.name for user in users}
    victims = [uid for uid in facts.waiting_pods if uid not in blamed and not _is_our_own(uid, scene)]
    if not victims:
        return
    waiting = f"{count(len(victims), 'pod')} {'waits' if len(victims) == 1 else 'wait'}"
    culprits = [_culprit(user, scene) for user in users]
    if facts.steal_percent:
        reason, step = "Steal", _FOR_STEAL
        summary = f"The hypervisor withholds {facts.steal_percent}% of the CPU time that the node wants, and {waiting} for it."
    elif (
        sum(user.millicores - user.request_millicores for user in users) >= _CULPRITS_SHARE * facts.capacity_millicores
    ):
        reason, step = "NoisyNeighbour", _step(culprits[0])
        summary = (
            f"The node uses {facts.millicores}m of its {facts.capacity_millicores}m, and {waiting} for a CPU: "
            f"{join_with_and([_in_words(culprit) for culprit in culprits])}."
        )
    else:
        return
    yield NodeFinding(
        CPU_CROWDED,
        reason,
        summary,
        step,
        since=scene.date(facts.since),
        culprits=culprits,
        victims=[scene.pod_name(uid) for uid in victims],
    )
