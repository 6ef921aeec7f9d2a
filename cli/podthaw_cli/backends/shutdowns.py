"""What a sidecar would have published about a deleted pod's containers, from a recording."""

from podthaw.api.shutdown import Shutdown
from podthaw.explain.endings.shutdown import StopEvidence, explain_shutdown
from podthaw.kube.pods import Pod, bare_id
from podthaw.node.cgroups import CgroupReader
from podthaw.node.discovery import detect_layout, find_pods, list_pod
from podthaw.node.stopping import container_pids, is_frozen, read_stopping
from podthaw.node.tree import Tree


def recorded_shutdowns(samples: list[Tree], pod: Pod, boot_time: float | None) -> list[Shutdown]:
    if pod.deadline is None or pod.mirror:  # deleting a mirror pod stops nothing
        return []
    tree = samples[-1]
    layout = detect_layout(tree)
    cgroups = CgroupReader(tree, layout)
    listed = list_pod(tree, layout, pod.cgroup_uid, find_pods(tree, layout).roots.get(pod.cgroup_uid, []))
    began_at = None if boot_time is None else pod.deadline - pod.grace_seconds - boot_time
    shutdowns = []
    for status in pod.running_containers:
        container_id = bare_id(status.container_id or "")
        pids = container_pids(cgroups, listed, container_id) or []
        processes = read_stopping(tree, pids)
        if not processes or any(process.is_first and process.kill_pending for process in processes):
            continue
        earlier = read_stopping(samples[-2], pids) if len(samples) > 1 else []
        evidence = StopEvidence(
            pod,
            status.name,
            processes,
            pod.grace_seconds,
            began_at,
            is_frozen=is_frozen(cgroups, listed, container_id),
            was_blocked=frozenset(process.pid for process in earlier if process.state == "D"),
        )
        if (shutdown := explain_shutdown(evidence)).reason:
            shutdowns.append(shutdown)
    return shutdowns
