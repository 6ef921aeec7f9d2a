"""VolumeUnmount: the tasks are gone, and something of the pod is still mounted."""

import re
from typing import NamedTuple

from podthaw.api.findings import Holder, MountHelper, Quote
from podthaw.api.objects import CsiDriver
from podthaw.api.pods import Pod
from podthaw.api.stuck import MountEvidence, Stage
from podthaw.rules.stuck import mounts
from podthaw.rules.stuck.case import Case, Finding, kubelet_at_work, name_process, pod_values
from podthaw.rules.stuck.causes.kubelet_stuck import lost_note
from podthaw.rules.stuck.reports import NETWORK, kernel_quotes, only_timeouts, reported, stop_failures, unmount_failures
from podthaw.rules.waits import WAITS

_THEN = "The kubelet then unmounts the volume, within about two minutes."
_PODS_HERE = "`kubectl get pods -A -o wide --field-selector spec.nodeName={node}`"
STEPS = {
    "HeldByPod": f"Restart the holder's pod: `kubectl delete pod {{other_pod}} -n {{other_namespace}}`. This destroys that pod's unsaved state. {_THEN}",
    "HeldByProcess": f"On {{node}}: `kill {{pid}}`. This destroys that process's unsaved state. {_THEN}",
    "HeldByDaemon": f"On {{node}}: `systemctl restart {{unit}}`. Running containers outlive that, so it destroys nothing. {_THEN}",
    "DeadServer": (
        "Bring the server {server} back, which destroys nothing. Failing that, on {node}: `umount -f -l {mount}`. "
        "This destroys unwritten data on that mount."
    ),
    "UnmountWaitsForServer": "Bring the server {server} back, which destroys nothing. The unmount then ends by itself.",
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
        "On {node}: `umount {mount}`. This destroys nothing: what it pointed to is gone. The kubelet then finishes."
    ),
    "VolumeUnmount": (
        "On {node}, find what keeps it busy with `fuser -vm {mount}`, which destroys nothing, and stop that. "
        "The kubelet then unmounts it."
    ),
    "AwaitRetry": (
        "Wait two minutes for the kubelet's next try, which destroys nothing. If it is still busy then, a loop device "
        "or an NFS export on {node} holds it."
    ),
    "UnmountByHand": (
        "On {node}: `umount {mount}` either frees it or says why not. This destroys nothing, since it refuses a busy mount."
    ),
    "UnmountFails": (
        "Mend what the error names; `kubectl describe pod {pod} -n {namespace}` lists the pod's volumes. "
        "This destroys nothing."
    ),
}
_HOW = {
    "WorkingDirectory": "has its working directory",
    "Root": "has its root",
    "Program": "runs a program",
    "OpenFile": "has a file open",
    "Mapping": "has a file mapped",
}
_DAEMON_UNITS = ("kubelet.service", "containerd.service", "crio.service")
_UNREGISTERED = re.compile(r"driver name (\S+) not found in the list of registered CSI drivers")
_NO_SOCKET = re.compile(r"dial unix \S+: connect: ")
_STALE = re.compile(r"(?i)stale (?:nfs )?file handle|transport endpoint is not connected|subPath")


class Why(NamedTuple):
    """One reason for which a mount stays."""

    mount: MountEvidence
    words: str
    step: str
    values: dict[str, str] = {}
    shared_by: str | None = None
    quotes: list[Quote] = []


def _noun(path: str) -> str:
    if mounts.is_rootfs(path):
        return f"the container's rootfs {path}"
    return f"the {'raw block volume' if mounts.is_raw_block(path) else 'subPath' if mounts.is_sub_path(path) else 'volume'} {path}"


def _home(holder: Holder, pod: Pod) -> str:
    """The summary goes into an Event in the pod's namespace, which must not name another's pods."""
    if holder.pod and holder.pod.startswith(f"{pod.metadata.namespace}/"):
        return f"of the pod {holder.pod}"
    if holder.pod_uid:
        return "of a pod in another namespace" if holder.pod else f"of the pod with the UID {holder.pod_uid}"
    return f"of {holder.unit}" if holder.unit else "on the node"


def _held(case: Case, pod: Pod, left: list[MountEvidence]) -> Why | None:
    holders = (case.evidence.holders if case.evidence else None) or []
    found = next(((holder, mount) for holder in holders for mount in left if mount.path == holder.mount), None)
    if found is None:
        return None
    holder, mount = found
    others = len({other.pid for other in holders}) - 1
    words = f"{name_process(holder)} {_home(holder, pod)} {_HOW.get(holder.through, 'holds something')} in it"
    words += f", and {others} more hold it" if others else ""
    if holder.pod:
        return Why(mount, words, "HeldByPod", pod_values(holder.pod))
    if holder.unit in _DAEMON_UNITS and holder.unit.startswith(f"{holder.command}."):
        return Why(mount, words, "HeldByDaemon", {"unit": holder.unit})
    return (
        Why(mount, words, "HeldByProcess", {"pid": str(holder.pid)})
        if holder.pid != 1
        else Why(mount, words, "UnmountByHand")
    )


def _plugin_step(driver: CsiDriver | None) -> tuple[str, dict[str, str]]:
    return ("CsiPluginFails", pod_values(driver.pod)) if driver and driver.pod else ("CsiPlugin", {})


def _dead_server(case: Case, pod: Pod, left: list[MountEvidence]) -> Why | None:
    helpers = case.evidence.mount_helpers if case.evidence else []
    for mount, server in ((mount, server) for mount in left if (server := mounts.server_of(mount))):
        kinds = [wait.blocker for wait in WAITS if wait.filesystems and mount.type.startswith(wait.filesystems)]
        hung = next((h for h in helpers if h.mount == mount.path or (h.mount is None and h.waits_for in kinds)), None)
        logged = [said for said in kernel_quotes(case) if server in said.text]
        if hung is None and not logged:
            continue
        proof = f"{name_process(hung)} waits for it" if hung else "the kernel says so"
        if mounts.is_tunnel(mount):
            words = f"its server on {server} is the CSI driver's own tunnel, which does not answer ({proof})"
            return Why(mount, words, *_plugin_step(mounts.driver_of(mount, case.facts)), quotes=logged)
        searched = case.evidence is not None and case.evidence.holders is not None
        words = f"its server {server} does not answer, and {proof}. "
        words += "No process holds the mount" if searched else "Nothing has to hold the mount for that"
        return Why(mount, words, "DeadServer", {"server": server}, server, logged)
    return None


def _stale_sub_path(case: Case, pod: Pod, left: list[MountEvidence]) -> Why | None:
    mount = next((mount for mount in left if mounts.is_sub_path(mount.path)), None)
    errors = unmount_failures(case)
    # The kubelet unmounts subPaths before their volume, so one that stays is what it failed on.
    if mount is None or (errors and not any(_STALE.search(said.text) for said in errors)):
        return None
    return Why(mount, "the kubelet cannot clean up this bind mount, whose target is probably stale", "StaleSubPath")


def _csi_plugin(case: Case, pod: Pod, left: list[MountEvidence]) -> Why | None:
    errors = unmount_failures(case)
    unregistered = next(filter(None, (_UNREGISTERED.search(said.text) for said in errors)), None)
    csi = [(mount, mounts.driver_of(mount, case.facts)) for mount in left if mounts.csi_volume(mount.path)]
    for mount, driver in csi:
        name = driver.name if driver else unregistered[1] if unregistered else None
        unreachable = any(_NO_SOCKET.search(said.text) for said in errors) and not (driver and driver.pod)
        if (driver and driver.registered is False) or (unregistered and unregistered[1] == name) or unreachable:
            words = f"the node plugin of its CSI driver{f' {name}' if name else ''} is not running on the node"
            return Why(mount, words, "CsiPluginGone", shared_by=name and f"{name} on {pod.spec.node_name}")
    if not csi or not errors:
        return None
    mount, driver = next(((m, d) for m, d in csi if (mounts.csi_volume(m.path) or "") in errors[0].text), csi[0])
    words = f"the node plugin of its CSI driver{f' {driver.name}' if driver else ''} fails to unmount it"
    return Why(mount, words, *_plugin_step(driver), shared_by=driver.name if driver else None)


def _no_reason_found(case: Case, mount: MountEvidence) -> Why:
    searched = case.evidence is not None and case.evidence.holders is not None
    server, driver = mounts.server_of(mount), mounts.driver_of(mount, case.facts)
    lead = "no process holds it" if searched else "whether a process holds it is not known"
    if searched and any("target is busy" in said.text for said in unmount_failures(case)):
        return Why(mount, "it was busy at the kubelet's last try, and no process holds it now", "AwaitRetry")
    if mounts.csi_volume(mount.path):
        plugin = f"the node plugin of its CSI driver{f' {driver.name}' if driver else ''}"
        or_server = f", or its server {server}" if server and not mounts.is_tunnel(mount) else ""
        return Why(
            mount, f"{lead}, and only {plugin} can unmount it. Suspect that plugin{or_server}", *_plugin_step(driver)
        )
    if server:
        return Why(mount, f"{lead}. Suspect its server {server}", "DeadServer", {"server": server}, server)
    return Why(mount, lead, "UnmountByHand" if searched else "VolumeUnmount")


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
    step = "UnmountWaitsForServer" if server else "SomeMount"
    return Finding(
        path, summary, Stage.VOLUMES, step, {"server": server or ""}, server, may_be_slowness=not hung.waits_for
    )


def volume_unmount(case: Case) -> Finding | None:
    pod = kubelet_at_work(case)
    if pod is None or not (case.no_task_left if case.evidence else not pod.running_containers) or lost_note(case):
        return None
    if hung := case.hung_unmount:
        return _unmount_hangs(case, hung)
    left, errors = _left_mounted(case, pod), unmount_failures(case)
    rootfs = busy_rootfs(case)
    left, errors = [m for m in left if mounts.is_rootfs(m.path) == rootfs], stop_failures(case) if rootfs else errors
    ending = f" Meanwhile {reported(errors[0], 400)}" if errors else ""
    if not left:
        gone = errors and _UNREGISTERED.search(errors[0].text)
        step = "CsiPluginGone" if gone else "UnmountFails"
        summary = f"A volume cannot be unmounted.{ending}"
        return Finding("volume", summary, Stage.VOLUMES, step, quotes=errors[:1]) if errors else None
    found = next(
        filter(None, (why(case, pod, left) for why in (_held, _dead_server, _stale_sub_path, _csi_plugin))), None
    )
    why = found or _no_reason_found(case, left[0])
    return Finding(
        why.mount.path,
        f"The pod's containers have ended, but {_noun(why.mount.path)} is still mounted: {why.words}.{ending}",
        Stage.STOP if mounts.is_rootfs(why.mount.path) else Stage.VOLUMES,
        why.step,
        {"mount": why.mount.path, **why.values},
        why.shared_by,
        [*errors[:1], *why.quotes],
        may_be_slowness=(found is None or why.step == "StaleSubPath") and only_timeouts(errors),
    )
