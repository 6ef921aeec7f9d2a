"""MERGED"""

import re
from typing import NamedTuple

from msgspec.structs import replace

from podthaw.api.evidence import Holder, MountHelper, Quote
from podthaw.api.kinds import POD
from podthaw.api.stuck import Action, Cause, MountEvidence, Stage
from podthaw.bundle.case import Case, kubelet_at_work, kubelet_not_done, name_process, pod_values
from podthaw.bundle.model import CsiDriver, Subject
from podthaw.explain.finding import Finding
from podthaw.explain.terminating.clues import busy_rootfs, left_mounted, lost_note
from podthaw.explain.terminating.reports import (
    device_failures,
    kernel_quotes,
    may_hold_devices,
    may_still_start,
    only_timeouts,
    reported,
    stop_failures,
    unconfirmed_volumes,
    unmount_failures,
    unrecognised_failures,
)
from podthaw.explain.terminating.steps import RELEASE, RESTART_COST, SOME_MOUNT, Step, on_the_node, stuck_because
from podthaw.explain.terminating.suggestions import kill_outsider, on_a_mount, restart_a_daemon
from podthaw.kube.pods import Pod
from podthaw.node import mount_paths
from podthaw.node.waits import KUBELETS, RUNTIMES, WAITS
from podthaw.quotes import gist
from podthaw.remedy.model import Remedy, UnmountMethod, UnmountTarget
from podthaw.remedy.platforms import LIST_HOLDERS
from podthaw.text import listing

# MERGED: DeviceUnprepare: a DRA driver has not released the pod's devices, so the kubelet does not go on to its volumes.

_DEVICE_UNPREPARE_PODS_HERE = "`kubectl get pods -A -o wide --field-selector spec.nodeName={node}`"
_DEVICE_UNPREPARE_THEN = "This destroys nothing, and the kubelet then finishes by itself."
_DRA_DRIVER_GONE = Step(
    "DraDriverGone",
    "Bring the node plugin of the driver {driver} back to {node}, also if you meant to uninstall it: "
    f"`kubectl get daemonsets -A` shows whether it is still deployed. {_DEVICE_UNPREPARE_THEN}",
)
_DRA_DRIVER_FAILS = Step(
    "DraDriverFails",
    "Find the driver with `kubectl describe resourceclaim {claim} -n {namespace}`, and its node plugin among "
    f"{_DEVICE_UNPREPARE_PODS_HERE}. Read that plugin's log, and restart it or bring it back. {_DEVICE_UNPREPARE_THEN}",
)
_SOME_DRA_DRIVER_FAILS = Step(
    "SomeDraDriverFails",
    "Find the driver with `kubectl describe resourceclaims -n {namespace}`, and its node plugin among "
    f"{_DEVICE_UNPREPARE_PODS_HERE}. Read that plugin's log, and restart it or bring it back. {_DEVICE_UNPREPARE_THEN}",
)
# DRA driver gpu.example.com is not registered
# plugin name gpu.example.com not found in the list of registered DRA plugins
_UNREGISTERED = re.compile(r"DRA driver ([\w.-]+) is not registered|plugin name ([\w.-]+) not found in the list")


def _claim_names(pod: Pod) -> list[str]:
    """A claim that was made from a template has its name in the pod's status."""
    claims = [*pod.spec.resource_claims, *pod.status.resource_claim_statuses, pod.status.extended_resource_claim_status]
    return list(dict.fromkeys(claim.resource_claim_name for claim in claims if claim and claim.resource_claim_name))


def _stopped_short_of_its_last_phase(case: Case, pod: Pod) -> bool:
    """Between stopping the sandbox and setting that phase, the kubelet does nothing but unprepare the devices."""
    runtime = case.evidence.runtime if case.evidence else None
    if runtime and (runtime.problem or any(sandbox.state != "NotReady" for sandbox in runtime.sandboxes)):
        return False
    if pod.running_containers or may_still_start(pod) or stop_failures(case) or unmount_failures(case):
        return False
    return may_hold_devices(pod)


def device_unprepare(case: Case) -> Finding | None:
    pod = kubelet_not_done(case)
    if pod is None or case.tasks:
        return None
    errors = device_failures(case)
    if not errors and not _stopped_short_of_its_last_phase(case, pod):
        return None
    claims = _claim_names(pod)
    devices = f"the devices of the ResourceClaim {listing(claims)}" if claims else "its devices"
    lead = "The pod's containers have ended, but"
    if errors and (match := _UNREGISTERED.search(errors[0].text)):
        driver = match[1] or match[2]
        summary = f"{lead} the DRA driver {driver} is not running on the node, and only it can release {devices}."
        shared_by = f"{driver} on {pod.spec.node_name}"
        return stuck_because(
            case,
            Cause.DEVICE_UNPREPARE,
            driver,
            summary,
            Stage.DEVICES,
            _DRA_DRIVER_GONE,
            {"driver": driver},
            shared_by,
            errors[:1],
        )
    if errors:
        summary = f"{lead} its DRA driver fails to release {devices}: {gist(errors[0])}"
    else:
        summary = (
            f"{lead} the kubelet has not called it finished. It first has the DRA driver release {devices}, "
            "so suspect that driver. No error of it was seen."
        )
    step, values = (_DRA_DRIVER_FAILS, {"claim": claims[0]}) if len(claims) == 1 else (_SOME_DRA_DRIVER_FAILS, {})
    blocker = claims[0] if claims else "devices"
    return stuck_because(
        case,
        Cause.DEVICE_UNPREPARE,
        blocker,
        summary,
        Stage.DEVICES,
        step,
        values,
        quotes=errors[:1],
        may_be_slowness=not errors,
    )


# MERGED: VolumeUnmount: the tasks are gone, and something of the pod is still mounted.

_VOLUME_UNMOUNT_THEN = "The kubelet then unmounts the volume, within about two minutes."
_VOLUME_UNMOUNT_PODS_HERE = "`kubectl get pods -A -o wide --field-selector spec.nodeName={node}`"
_HELD_BY_POD = Step(
    "HeldByPod",
    f"Restart the holder's pod: `kubectl delete pod {{other_pod}} -n {{other_namespace}}`. This destroys that pod's unsaved state. {_VOLUME_UNMOUNT_THEN}",
)
_HELD_BY_PROCESS = Step(
    "HeldByProcess", f"Kill the holder: {RELEASE}. This destroys that process's unsaved state. {_VOLUME_UNMOUNT_THEN}"
)
_HELD_BY_DAEMON = Step(
    "HeldByDaemon", f"Restart the holder's service: {RELEASE}. {RESTART_COST} {_VOLUME_UNMOUNT_THEN}"
)
_DEAD_SERVER = Step(
    "DeadServer",
    f"Bring the server {{server}} back, which destroys nothing. Failing that, unmount it by force: {RELEASE}. "
    "This destroys unwritten data for every pod that shares the mount, and on CephFS or FUSE breaks it until they "
    "are recreated.",
)
_UNMOUNT_WAITS_FOR_SERVER = Step(
    "UnmountWaitsForServer", "Bring the server {server} back, which destroys nothing. The unmount then ends by itself."
)
_UNMOUNT_HANGS = Step(
    "UnmountHangs",
    f"Bring the volume's server back, which destroys nothing. Failing that, end the unmount by force: {RELEASE}. "
    "This destroys unwritten data on that mount.",
)
_SOME_UNMOUNT_HANGS = Step(
    "SomeUnmountHangs",
    "Check that the storage behind the pod's volumes answers; `kubectl describe pod {pod} -n {namespace}` lists "
    "them. This destroys nothing. The unmount ends by itself once its server is back.",
)
_CSI_PLUGIN_GONE = Step(
    "CsiPluginGone",
    f"Bring the driver's node plugin back to {{node}}: `kubectl get daemonsets -A` shows its DaemonSet, and "
    f"`kubectl get csinode {{node}} -o yaml` whether it has registered. This destroys nothing. {_VOLUME_UNMOUNT_THEN}",
)
_CSI_PLUGIN_FAILS = Step(
    "CsiPluginFails",
    "Read `kubectl logs {other_pod} -n {other_namespace} --all-containers`, or restart the plugin: "
    "`kubectl delete pod {other_pod} -n {other_namespace}`. That destroys the node's other mounts of this driver "
    "if it serves them itself, as FUSE drivers do.",
)
_CSI_PLUGIN = Step(
    "CsiPlugin",
    f"Check that the volume's CSI node plugin runs, among {_VOLUME_UNMOUNT_PODS_HERE}, and read its log. This destroys nothing.",
)
_STALE_SUB_PATH = Step(
    "StaleSubPath",
    f"Unmount it: {RELEASE}. This destroys nothing: what it pointed to is gone. The kubelet then finishes.",
)
_VOLUME_UNMOUNT = Step(
    "VolumeUnmount",
    f"Find what keeps it busy with {on_the_node(LIST_HOLDERS + ' {mount}')}, which destroys nothing, and stop that. "
    "The kubelet then unmounts it.",
)
_AWAIT_RETRY = Step(
    "AwaitRetry",
    "Wait two minutes for the kubelet's next try, which destroys nothing. If it is still busy then, a loop device "
    "or an NFS export on {node} holds it.",
)
_UNMOUNT_BY_HAND = Step(
    "UnmountByHand",
    f"{RELEASE} either unmounts it or says why not. This destroys nothing, since it refuses a busy mount.",
)
_UNMOUNT_FAILS = Step(
    "UnmountFails",
    "Mend what the error names; `kubectl describe pod {pod} -n {namespace}` lists the pod's volumes. "
    "This destroys nothing.",
)
_KILLABLE_WAITS = ("NFS", "CIFS", "Ceph")  # SIGKILL does not end a wait for a disk


# MERGED: Why a mount of a pod stays once its tasks are gone. The steps are those of VolumeUnmount.

_HOW = {
    "WorkingDirectory": "has its working directory",
    "Root": "has its root",
    "Program": "runs a program",
    "OpenFile": "has a file open",
    "Mapping": "has a file mapped",
}
UNREGISTERED = re.compile(r"driver name (\S+) not found in the list of registered CSI drivers")
_NO_SOCKET = re.compile(r"dial unix \S+: connect: ")
_STALE = re.compile(r"(?i)stale (?:nfs )?file handle|transport endpoint is not connected|subPath")


class Why(NamedTuple):
    """One reason for which a mount stays."""

    mount: MountEvidence
    words: str
    step: Step
    values: dict[str, str] = {}
    shared_by: str | None = None
    quotes: list[Quote] = []
    suggested: list[Remedy] = []
    holder: Subject | None = None  # a pod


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
    if holder.pod_uid is None and holder.command in (*KUBELETS, *RUNTIMES):
        restart = restart_a_daemon(case, holder.command, holder.unit)
        step = _HELD_BY_DAEMON if restart.suggested else restart.step
        return Why(mount, words, step, restart.values, suggested=restart.suggested)
    kills = [
        offer
        for other in holders
        if other.mount == mount.path
        for offer in kill_outsider(case, Action.KILL_HOLDER, other, mount)
    ][:3]
    if holder.pod:
        namespace, _, name = holder.pod.partition("/")
        holding_pod = Subject(POD.name, name, namespace, holder.pod_uid)
        return Why(mount, words, _HELD_BY_POD, pod_values(holder.pod), suggested=kills, holder=holding_pod)
    if not kills:
        return Why(mount, words, _VOLUME_UNMOUNT)
    return Why(mount, words, _HELD_BY_PROCESS, {"target": kills[0].target.name}, suggested=kills)


def _unmount(case: Case, mount: MountEvidence, by_force: bool = False) -> list[Remedy]:
    """Never while anything holds it: after a lazy unmount a holder still writes, with the disk attached elsewhere."""
    holders = case.evidence.holders if case.evidence else None
    if holders is None or any(holder.mount == mount.path for holder in holders):
        return []
    if by_force:  # which fails the open requests of every mount of the same export
        return [
            on_a_mount(
                case, Action.UNMOUNT, mount, UnmountTarget(mount.path, UnmountMethod.FORCE, mount.device, mount.type)
            )
        ]
    return [Remedy(Action.UNMOUNT, UnmountTarget(mount.path, UnmountMethod.PLAIN, mount.device))]


def _plugin_step(driver: CsiDriver | None) -> tuple[Step, dict[str, str]]:
    return (_CSI_PLUGIN_FAILS, pod_values(driver.pod)) if driver and driver.pod else (_CSI_PLUGIN, {})


def _dead_server(case: Case, pod: Pod, left: list[MountEvidence]) -> Why | None:
    helpers = case.evidence.mount_helpers if case.evidence else []
    for mount, server in ((mount, server) for mount in left if (server := mount_paths.server_of(mount))):
        kinds = [wait.blocker for wait in WAITS if wait.filesystems and mount.type.startswith(wait.filesystems)]
        hung = next((h for h in helpers if h.mount == mount.path or (h.mount is None and h.waits_for in kinds)), None)
        logged = [said for said in kernel_quotes(case) if server in said.text]
        if hung is None and not logged:
            continue
        proof = f"{name_process(hung)} waits for it" if hung else "the kernel says so"
        if mount_paths.is_tunnel(mount):
            words = f"its server on {server} is the CSI driver's own tunnel, which does not answer ({proof})"
            return Why(mount, words, *_plugin_step(case.driver_of(mount)), quotes=logged)
        searched = case.evidence is not None and case.evidence.holders is not None
        words = f"its server {server} does not answer, and {proof}. "
        words += "No process holds the mount" if searched else "Nothing has to hold the mount for that"
        return Why(mount, words, _DEAD_SERVER, {"server": server}, server, logged, _unmount(case, mount, by_force=True))
    return None


def _stale_sub_path(case: Case, pod: Pod, left: list[MountEvidence]) -> Why | None:
    mount = next((mount for mount in left if mount_paths.is_sub_path(mount.path)), None)
    errors = unmount_failures(case)
    # The kubelet unmounts subPaths before their volume, so one that stays is what it failed on.
    if mount is None or (errors and not any(_STALE.search(said.text) for said in errors)):
        return None
    words = "the kubelet cannot clean up this bind mount, whose target is probably stale"
    return Why(mount, words, _STALE_SUB_PATH, suggested=_unmount(case, mount))


def _csi_plugin(case: Case, pod: Pod, left: list[MountEvidence]) -> Why | None:
    errors = unmount_failures(case)
    unregistered = next(filter(None, (UNREGISTERED.search(said.text) for said in errors)), None)
    csi = [(mount, case.driver_of(mount)) for mount in left if mount_paths.csi_volume(mount.path)]
    for mount, driver in csi:
        name = driver.name if driver else unregistered[1] if unregistered else None
        unreachable = any(_NO_SOCKET.search(said.text) for said in errors) and not (driver and driver.pod)
        if (driver and driver.registered is False) or (unregistered and unregistered[1] == name) or unreachable:
            words = f"the node plugin of its CSI driver{f' {name}' if name else ''} is not running on the node"
            return Why(mount, words, _CSI_PLUGIN_GONE, shared_by=name and f"{name} on {pod.spec.node_name}")
    if not csi or not errors:
        return None
    mount, driver = next(((m, d) for m, d in csi if (mount_paths.csi_volume(m.path) or "") in errors[0].text), csi[0])
    words = f"the node plugin of its CSI driver{f' {driver.name}' if driver else ''} fails to unmount it"
    return Why(mount, words, *_plugin_step(driver), shared_by=driver.name if driver else None)


def no_reason_found(case: Case, mount: MountEvidence) -> Why:
    searched = case.evidence is not None and case.evidence.holders is not None
    server, driver = mount_paths.server_of(mount), case.driver_of(mount)
    lead = "no process holds it" if searched else "whether a process holds it is not known"
    if searched and any("target is busy" in said.text for said in unmount_failures(case)):
        return Why(mount, "it was busy at the kubelet's last try, and no process holds it now", _AWAIT_RETRY)
    if mount_paths.csi_volume(mount.path):
        plugin = f"the node plugin of its CSI driver{f' {driver.name}' if driver else ''}"
        or_server = f", or its server {server}" if server and not mount_paths.is_tunnel(mount) else ""
        return Why(
            mount, f"{lead}, and only {plugin} can unmount it. Suspect that plugin{or_server}", *_plugin_step(driver)
        )
    if server:
        words, unmount = f"{lead}. Suspect its server {server}", _unmount(case, mount, by_force=True)
        return Why(mount, words, _DEAD_SERVER, {"server": server}, server, suggested=unmount)
    return Why(mount, lead, _UNMOUNT_BY_HAND, suggested=_unmount(case, mount))


def why_mounted(case: Case, pod: Pod, left: list[MountEvidence]) -> Why | None:
    return next(
        filter(None, (why(case, pod, left) for why in (_held, _dead_server, _stale_sub_path, _csi_plugin))), None
    )


def _noun(path: str) -> str:
    if mount_paths.is_rootfs(path):
        return f"the container's rootfs {path}"
    return f"the {'raw block volume' if mount_paths.is_raw_block(path) else 'subPath' if mount_paths.is_sub_path(path) else 'volume'} {path}"


def _unmount_hangs(case: Case, hung: MountHelper) -> Finding:
    """The mount table no longer has the volume's source, so the server's name comes from the API."""
    path = hung.mount or ""
    server = case.facts.servers.get(path.rpartition("/")[2])
    kind = next((wait.waiting_for for wait in WAITS if wait.blocker == hung.waits_for), "the kernel")
    words = f"its server {server} does not answer, and" if server else f"in a wait for {kind},"
    summary = f"The pod's containers have ended, but {_noun(path)} is still being unmounted: {words} {name_process(hung)} hangs."
    step, ends = _UNMOUNT_WAITS_FOR_SERVER if server else SOME_MOUNT, []
    if hung.waits_for in _KILLABLE_WAITS:
        step = _DEAD_SERVER if server else _UNMOUNT_HANGS
        ends = [Remedy(Action.UNMOUNT, UnmountTarget(path, UnmountMethod.ABANDON, umount_pid=hung.pid))]
    values = {"server": server or ""}
    return stuck_because(
        case,
        Cause.VOLUME_UNMOUNT,
        path,
        summary,
        Stage.VOLUMES,
        step,
        values,
        server,
        may_be_slowness=not hung.waits_for,
        suggested=ends,
    )


def _some_unmount_hangs(case: Case, hung: MountHelper, volumes: list[str]) -> Finding:
    """No remedy is offered, since the unmount may be another pod's."""
    servers = sorted(set(case.facts.servers.values()))
    kind = next((wait.waiting_for for wait in WAITS if wait.blocker == hung.waits_for), "the kernel")
    summary = (
        f"The pod's containers have ended, and its volume {listing(volumes)} is probably still being unmounted: "
        f"{name_process(hung)} hangs in a wait for {kind}, though which mount it has could not be read."
    )
    if hung.waits_for == "NFS" and len(servers) == 1:
        return stuck_because(
            case,
            Cause.VOLUME_UNMOUNT,
            volumes[0],
            summary,
            Stage.VOLUMES,
            _UNMOUNT_WAITS_FOR_SERVER,
            {"server": servers[0]},
            servers[0],
        )
    return stuck_because(
        case,
        Cause.VOLUME_UNMOUNT,
        volumes[0],
        summary,
        Stage.VOLUMES,
        _SOME_UNMOUNT_HANGS,
        may_be_slowness=not hung.waits_for,
    )


def volume_unmount(case: Case) -> Finding | None:
    pod = kubelet_at_work(case)
    if pod is None or not (case.no_task_left if case.evidence else not pod.running_containers) or lost_note(case):
        return None
    if hung := case.hung_unmount:
        return _unmount_hangs(case, hung)
    finding = _still_mounted(case, pod)
    # Until the devices are released, the kubelet does not try to unmount anything.
    return finding and replace(finding, superseded_by=(*finding.superseded_by, Cause.DEVICE_UNPREPARE))


def _still_mounted(case: Case, pod: Pod) -> Finding | None:
    left, errors = left_mounted(case, pod), unmount_failures(case)
    if not left and not errors and (hung := case.unplaced_unmount) and (volumes := unconfirmed_volumes(case)):
        return _some_unmount_hangs(case, hung, volumes)
    rootfs = busy_rootfs(case)
    left, errors = (
        [m for m in left if mount_paths.is_rootfs(m.path) == rootfs],
        stop_failures(case) if rootfs else errors,
    )
    ending = f" Meanwhile {reported(errors[0], 400)}" if errors else ""
    if not left:
        gone = errors and UNREGISTERED.search(errors[0].text)
        step = _CSI_PLUGIN_GONE if gone else _UNMOUNT_FAILS
        summary = f"A volume cannot be unmounted.{ending}"
        return (
            stuck_because(case, Cause.VOLUME_UNMOUNT, "volume", summary, Stage.VOLUMES, step, quotes=errors[:1])
            if errors
            else None
        )
    found = why_mounted(case, pod, left)
    if found is None and not errors and unrecognised_failures(case):  # the kubelet fails at an earlier step
        return None
    why = found or no_reason_found(case, left[0])
    return stuck_because(
        case,
        Cause.VOLUME_UNMOUNT,
        why.mount.path,
        f"The pod's containers have ended, but {_noun(why.mount.path)} is still mounted: {why.words}.{ending}",
        Stage.STOP if mount_paths.is_rootfs(why.mount.path) else Stage.VOLUMES,
        why.step,
        {"mount": why.mount.path, **why.values},
        why.shared_by,
        [*errors[:1], *why.quotes],
        may_be_slowness=(found is None or why.step == _STALE_SUB_PATH) and only_timeouts(errors),
        suggested=why.suggested,
        caused_by=why.holder,
        step_without_remedy=_UNMOUNT_WAITS_FOR_SERVER if why.step == _DEAD_SERVER else _VOLUME_UNMOUNT,
    )
