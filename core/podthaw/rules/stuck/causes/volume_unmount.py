"""VolumeUnmount: the tasks are gone, and something of the pod is still mounted."""

from podthaw.api.findings import MountHelper
from podthaw.api.pods import Pod
from podthaw.api.stuck import Action, MountEvidence, Stage
from podthaw.rules.stuck import mounts
from podthaw.rules.stuck.case import Case, Finding, Offer, kubelet_at_work, name_process
from podthaw.rules.stuck.causes.device_unprepare import device_unprepare
from podthaw.rules.stuck.causes.kubelet_stuck import lost_note
from podthaw.rules.stuck.causes.mount_reasons import UNREGISTERED, no_reason_found, why_mounted
from podthaw.rules.stuck.causes.mount_reasons import Why as Why
from podthaw.rules.stuck.offers import RELEASE, RESTART_COST, on_the_node
from podthaw.rules.stuck.platforms import LIST_HOLDERS
from podthaw.rules.stuck.progress import unconfirmed_volumes
from podthaw.rules.stuck.reports import (
    NETWORK,
    only_timeouts,
    reported,
    stop_failures,
    unmount_failures,
    unrecognised_failures,
)
from podthaw.rules.text import listing
from podthaw.rules.waits import WAITS

_THEN = "The kubelet then unmounts the volume, within about two minutes."
_PODS_HERE = "`kubectl get pods -A -o wide --field-selector spec.nodeName={node}`"
STEPS = {
    "HeldByPod": f"Restart the holder's pod: `kubectl delete pod {{other_pod}} -n {{other_namespace}}`. This destroys that pod's unsaved state. {_THEN}",
    "HeldByProcess": f"Kill the holder: {RELEASE}. This destroys that process's unsaved state. {_THEN}",
    "HeldByDaemon": f"Restart the holder's service: {RELEASE}. {RESTART_COST} {_THEN}",
    "DeadServer": (
        f"Bring the server {{server}} back, which destroys nothing. Failing that, unmount it by force: {RELEASE}. "
        "This destroys unwritten data for every pod that shares the mount, and on CephFS or FUSE breaks it until they "
        "are recreated."
    ),
    "UnmountWaitsForServer": "Bring the server {server} back, which destroys nothing. The unmount then ends by itself.",
    "UnmountHangs": (
        f"Bring the volume's server back, which destroys nothing. Failing that, end the unmount by force: {RELEASE}. "
        "This destroys unwritten data on that mount."
    ),
    "SomeUnmountHangs": (
        "Check that the storage behind the pod's volumes answers; `kubectl describe pod {pod} -n {namespace}` lists "
        "them. This destroys nothing. The unmount ends by itself once its server is back."
    ),
    "CsiPluginGone": (
        f"Bring the driver's node plugin back to {{node}}: `kubectl get daemonsets -A` shows its DaemonSet, and "
        f"`kubectl get csinode {{node}} -o yaml` whether it has registered. This destroys nothing. {_THEN}"
    ),
    "CsiPluginFails": (
        "Read `kubectl logs {other_pod} -n {other_namespace} --all-containers`, or restart the plugin: "
        "`kubectl delete pod {other_pod} -n {other_namespace}`. That destroys the node's other mounts of this driver "
        "if it serves them itself, as FUSE drivers do."
    ),
    "CsiPlugin": f"Check that the volume's CSI node plugin runs, among {_PODS_HERE}, and read its log. This destroys nothing.",
    "StaleSubPath": (
        f"Unmount it: {RELEASE}. This destroys nothing: what it pointed to is gone. The kubelet then finishes."
    ),
    "VolumeUnmount": (
        f"Find what keeps it busy with {on_the_node(LIST_HOLDERS + ' {mount}')}, which destroys nothing, and stop that. "
        "The kubelet then unmounts it."
    ),
    "AwaitRetry": (
        "Wait two minutes for the kubelet's next try, which destroys nothing. If it is still busy then, a loop device "
        "or an NFS export on {node} holds it."
    ),
    "UnmountByHand": (
        f"{RELEASE} either unmounts it or says why not. This destroys nothing, since it refuses a busy mount."
    ),
    "UnmountFails": (
        "Mend what the error names; `kubectl describe pod {pod} -n {namespace}` lists the pod's volumes. "
        "This destroys nothing."
    ),
}
_KILLABLE_WAITS = ("NFS", "CIFS", "Ceph")  # SIGKILL does not end a wait for a disk


def _noun(path: str) -> str:
    if mounts.is_rootfs(path):
        return f"the container's rootfs {path}"
    return f"the {'raw block volume' if mounts.is_raw_block(path) else 'subPath' if mounts.is_sub_path(path) else 'volume'} {path}"


def _left_mounted(case: Case, pod: Pod) -> list[MountEvidence]:
    """A rootfs is mounted for as long as its container runs, which the sandbox's may still do."""
    volumes = [mount for mount in case.held_mounts if f"/{pod.cgroup_uid}/" in f"{mount.path}/"]
    ended = pod.container_names if case.no_task_left else {}
    roots = [m for m in case.held_mounts if mounts.is_rootfs(m.path) and any(key in m.path for key in ended)]
    return roots + volumes


def busy_rootfs(case: Case) -> bool:
    """Whether that is what keeps the runtime from finishing a container."""
    pod = case.pod
    if pod is None or case.stopped_shim or any(NETWORK.search(said.text) for said in stop_failures(case)):
        return False
    roots = {mount.path for mount in _left_mounted(case, pod) if mounts.is_rootfs(mount.path)}
    holders = case.evidence.holders if case.evidence else None
    # It also stays mounted while the runtime hangs for any other reason.
    busy = (
        holders is None or any(h.mount in roots for h in holders) or any("busy" in q.text for q in stop_failures(case))
    )
    return bool(roots) and busy


def _unmount_hangs(case: Case, hung: MountHelper) -> Finding:
    """The mount table no longer has the volume's source, so the server's name comes from the API."""
    path = hung.mount or ""
    server = case.facts.servers.get(path.rpartition("/")[2])
    kind = next((wait.waiting_for for wait in WAITS if wait.blocker == hung.waits_for), "the kernel")
    words = f"its server {server} does not answer, and" if server else f"in a wait for {kind},"
    summary = f"The pod's containers have ended, but {_noun(path)} is still being unmounted: {words} {name_process(hung)} hangs."
    step, ends = "UnmountWaitsForServer" if server else "SomeMount", []
    if hung.waits_for in _KILLABLE_WAITS:
        step = "DeadServer" if server else "UnmountHangs"
        ends = [Offer(Action.UNMOUNT, path, {"mount": path, "pid": str(hung.pid), "how": "abandon"})]
    values = {"server": server or ""}
    return Finding(path, summary, Stage.VOLUMES, step, values, server, may_be_slowness=not hung.waits_for, offers=ends)


def _some_unmount_hangs(case: Case, hung: MountHelper, volumes: list[str]) -> Finding:
    """No remedy is offered, since the unmount may be another pod's."""
    servers = sorted(set(case.facts.servers.values()))
    kind = next((wait.waiting_for for wait in WAITS if wait.blocker == hung.waits_for), "the kernel")
    summary = (
        f"The pod's containers have ended, and its volume {listing(volumes)} is probably still being unmounted: "
        f"{name_process(hung)} hangs in a wait for {kind}, though which mount it has could not be read."
    )
    if hung.waits_for == "NFS" and len(servers) == 1:
        return Finding(volumes[0], summary, Stage.VOLUMES, "UnmountWaitsForServer", {"server": servers[0]}, servers[0])
    return Finding(volumes[0], summary, Stage.VOLUMES, "SomeUnmountHangs", may_be_slowness=not hung.waits_for)


def volume_unmount(case: Case) -> Finding | None:
    pod = kubelet_at_work(case)
    if pod is None or not (case.no_task_left if case.evidence else not pod.running_containers) or lost_note(case):
        return None
    if hung := case.hung_unmount:
        return _unmount_hangs(case, hung)
    if device_unprepare(case):  # the kubelet has not tried to unmount anything yet
        return None
    left, errors = _left_mounted(case, pod), unmount_failures(case)
    if not left and not errors and (hung := case.unplaced_unmount) and (volumes := unconfirmed_volumes(case)):
        return _some_unmount_hangs(case, hung, volumes)
    rootfs = busy_rootfs(case)
    left, errors = [m for m in left if mounts.is_rootfs(m.path) == rootfs], stop_failures(case) if rootfs else errors
    ending = f" Meanwhile {reported(errors[0], 400)}" if errors else ""
    if not left:
        gone = errors and UNREGISTERED.search(errors[0].text)
        step = "CsiPluginGone" if gone else "UnmountFails"
        summary = f"A volume cannot be unmounted.{ending}"
        return Finding("volume", summary, Stage.VOLUMES, step, quotes=errors[:1]) if errors else None
    found = why_mounted(case, pod, left)
    if found is None and not errors and unrecognised_failures(case):  # the kubelet fails at an earlier step
        return None
    why = found or no_reason_found(case, left[0])
    return Finding(
        why.mount.path,
        f"The pod's containers have ended, but {_noun(why.mount.path)} is still mounted: {why.words}.{ending}",
        Stage.STOP if mounts.is_rootfs(why.mount.path) else Stage.VOLUMES,
        why.step,
        {"mount": why.mount.path, **why.values},
        why.shared_by,
        [*errors[:1], *why.quotes],
        may_be_slowness=(found is None or why.step == "StaleSubPath") and only_timeouts(errors),
        offers=why.offers,
        step_without_remedy="UnmountWaitsForServer" if why.step == "DeadServer" else "VolumeUnmount",
    )
