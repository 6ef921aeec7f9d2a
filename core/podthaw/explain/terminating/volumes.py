"""Rules for what is left once the containers have ended: DeviceUnprepare and VolumeUnmount.

VolumeUnmount tries the reasons for which a mount can stay in turn: a process holds it, its server is dead, its
plugin does not run, its device has failed, it is a stale subPath, or the error is a known one. If none is seen, it names
the likeliest, and suggests nothing that could lose data.
"""

import re
from typing import NamedTuple

from msgspec.structs import replace

from podthaw.api.evidence import Holder, MountHelper, Quote
from podthaw.api.kinds import POD
from podthaw.api.stuck import Action, Cause, DiskFault, MountEvidence, Stage
from podthaw.bundle.case import Case, kubelet_at_work, kubelet_not_done, name_process, pod_values
from podthaw.bundle.model import CsiDriver, Subject
from podthaw.bundle.related import device_claim_names
from podthaw.explain.finding import Finding
from podthaw.explain.terminating.clues import (
    busy_rootfs,
    filled_mount_point,
    left_mounted,
    lost_vol_data,
    may_hold_devices,
    may_still_start,
    unconfirmed_volumes,
)
from podthaw.explain.terminating.disks import device_trouble
from podthaw.explain.terminating.known_errors import (
    DEAD_MOUNT,
    DEVICE_FAILED,
    IO_ERROR,
    MOUNTED_ERRORS,
    UNMOUNTED_ERRORS,
)
from podthaw.explain.terminating.plugins import fault_of_plugin
from podthaw.explain.terminating.reports import (
    as_reported,
    device_failures,
    kernel_quotes,
    only_timeouts,
    stop_failures,
    unmount_failures,
    unrecognised_failures,
)
from podthaw.explain.terminating.steps import (
    RELEASE_COMMAND,
    RESTART_COST,
    SOME_MOUNT,
    NextStep,
    on_the_node,
    stuck_because,
)
from podthaw.explain.terminating.suggestions import kill_outsider, on_a_mount, restart_a_daemon
from podthaw.kube.pods import Pod
from podthaw.node import mount_paths
from podthaw.node.waits import KUBELETS, RUNTIMES, WAITS
from podthaw.quotes import gist
from podthaw.remedy.commands import KUBELET_LOG, LIST_HOLDERS
from podthaw.remedy.model import Remedy, UnmountMethod, UnmountTarget
from podthaw.text import listing

_LIST_PODS_ON_NODE = "`kubectl get pods -A -o wide --field-selector spec.nodeName={node}`"

# DeviceUnprepare

_KUBELET_THEN_FINISHES = "This destroys nothing, and the kubelet then finishes by itself."
_DRA_DRIVER_GONE = NextStep(
    "DraDriverGone",
    "Bring the node plugin of the driver {driver} back to {node}, also if you meant to uninstall it: "
    f"`kubectl get daemonsets -A` shows whether it is still deployed. {_KUBELET_THEN_FINISHES}",
)
_DRA_DRIVER_FAILS = NextStep(
    "DraDriverFails",
    "Find the driver with `kubectl describe resourceclaim {claim} -n {namespace}`, and its node plugin among "
    f"{_LIST_PODS_ON_NODE}. Read that plugin's log, and restart it or bring it back. {_KUBELET_THEN_FINISHES}",
)
_SOME_DRA_DRIVER_FAILS = NextStep(
    "SomeDraDriverFails",
    "Find the driver with `kubectl describe resourceclaims -n {namespace}`, and its node plugin among "
    f"{_LIST_PODS_ON_NODE}. Read that plugin's log, and restart it or bring it back. {_KUBELET_THEN_FINISHES}",
)
_NAMED_DRA_DRIVER_FAILS = NextStep(
    "NamedDraDriverFails",
    f"Look for the node plugin of {{driver}} among {_LIST_PODS_ON_NODE}. If it is gone, bring it back, also if you meant "
    f"to uninstall it. Otherwise read its log, and restart it. {_KUBELET_THEN_FINISHES}",
)
# DRA driver gpu.example.com is not registered
# plugin name gpu.example.com not found in the list of registered DRA plugins
_DRA_DRIVER_UNREGISTERED = re.compile(
    r"DRA driver ([\w.-]+) is not registered|plugin name ([\w.-]+) not found in the list"
)


def _stopped_short_of_its_final_phase(case: Case, pod: Pod) -> bool:
    """Between stopping the sandbox and setting the pod's final phase, the kubelet does nothing but unprepare the devices."""
    runtime = case.evidence.runtime if case.evidence else None
    if runtime and (runtime.problem or any(sandbox.state != "NotReady" for sandbox in runtime.sandboxes)):
        return False
    if pod.running_containers or may_still_start(pod) or stop_failures(case) or unmount_failures(case):
        return False
    return may_hold_devices(pod)


def device_unprepare(case: Case) -> Finding | None:
    """A DRA driver has not released the pod's devices, so the kubelet does not go on to its volumes."""
    pod = kubelet_not_done(case)
    if pod is None or case.tasks:
        return None
    errors = device_failures(case)
    if not errors and not _stopped_short_of_its_final_phase(case, pod):
        return None
    claims = device_claim_names(pod)
    devices = f"the devices of the ResourceClaim {listing(claims)}" if claims else "its devices"
    lead = "The pod's containers have ended, but"
    if errors and (match := _DRA_DRIVER_UNREGISTERED.search(errors[0].text)):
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
            values={"driver": driver},
            shared_by=shared_by,
            quotes=errors[:1],
        )
    drivers = case.facts.device_drivers
    for driver, plugin_pod in drivers.items():
        if fault := fault_of_plugin(case, plugin_pod):
            summary = (
                f"{lead} only the DRA driver {driver} can release {devices}, and its node plugin {fault.explanation}."
            )
            return stuck_because(
                case,
                Cause.DEVICE_UNPREPARE,
                driver,
                summary,
                Stage.DEVICES,
                fault.step,
                values=fault.values,
                quotes=errors[:1],
            )
    who = f"DRA driver {listing(drivers)}".strip()
    if errors:
        summary = f"{lead} its {who} fails to release {devices}: {gist(errors[0])}"
    else:
        summary = (
            f"{lead} the kubelet has not called it finished. It first has the {who} release {devices}, "
            "so suspect that driver. No error of it was seen."
        )
    step, values = (_DRA_DRIVER_FAILS, {"claim": claims[0]}) if len(claims) == 1 else (_SOME_DRA_DRIVER_FAILS, {})
    if len(drivers) == 1:
        step, values = _NAMED_DRA_DRIVER_FAILS, {"driver": next(iter(drivers))}
    blocker = claims[0] if claims else "devices"
    return stuck_because(
        case,
        Cause.DEVICE_UNPREPARE,
        blocker,
        summary,
        Stage.DEVICES,
        step,
        values=values,
        quotes=errors[:1],
        may_be_slowness=not errors,
    )


# VolumeUnmount

_KUBELET_THEN_UNMOUNTS = "The kubelet then unmounts the volume, within about two minutes."
_HELD_BY_POD = NextStep(
    "HeldByPod",
    f"Restart the holder's pod: `kubectl delete pod {{other_pod}} -n {{other_namespace}}`. This destroys that pod's unsaved state. {_KUBELET_THEN_UNMOUNTS}",
)
_HELD_BY_PROCESS = NextStep(
    "HeldByProcess",
    f"Kill the holder: {RELEASE_COMMAND}. This destroys that process's unsaved state. {_KUBELET_THEN_UNMOUNTS}",
)
_HELD_BY_DAEMON = NextStep(
    "HeldByDaemon", f"Restart the holder's service: {RELEASE_COMMAND}. {RESTART_COST} {_KUBELET_THEN_UNMOUNTS}"
)
_DEAD_SERVER = NextStep(
    "DeadServer",
    f"Bring the server {{server}} back, which destroys nothing. Failing that, unmount it by force: {RELEASE_COMMAND}. "
    "This destroys unwritten data for every pod that shares the mount, and on CephFS or FUSE breaks it until they "
    "are recreated.",
)
_UNMOUNT_WAITS_FOR_SERVER = NextStep(
    "UnmountWaitsForServer", "Bring the server {server} back, which destroys nothing. The unmount then ends by itself."
)
_UNMOUNT_HANGS = NextStep(
    "UnmountHangs",
    f"Bring the volume's server back, which destroys nothing. Failing that, end the unmount by force: {RELEASE_COMMAND}. "
    "This destroys unwritten data on that mount.",
)
_SOME_UNMOUNT_HANGS = NextStep(
    "SomeUnmountHangs",
    "Check that the storage behind the pod's volumes answers; `kubectl describe pod {pod} -n {namespace}` lists "
    "them. This destroys nothing. The unmount ends by itself once its server is back.",
)
_CSI_PLUGIN_GONE = NextStep(
    "CsiPluginGone",
    f"Bring the driver's node plugin back to {{node}}: `kubectl get daemonsets -A` shows its DaemonSet, and "
    f"`kubectl get csinode {{node}} -o yaml` whether it has registered. This destroys nothing. {_KUBELET_THEN_UNMOUNTS}",
)
_CSI_PLUGIN_FAILS = NextStep(
    "CsiPluginFails",
    "Read `kubectl logs {other_pod} -n {other_namespace} --all-containers`, or restart the plugin: "
    "`kubectl delete pod {other_pod} -n {other_namespace}`. That destroys the node's other mounts of this driver "
    "if it serves them itself, as FUSE drivers do.",
)
_CSI_PLUGIN = NextStep(
    "CsiPlugin",
    f"Check that the volume's CSI node plugin runs, among {_LIST_PODS_ON_NODE}, and read its log. This destroys nothing.",
)
_STALE_SUB_PATH = NextStep(
    "StaleSubPath",
    f"Unmount it: {RELEASE_COMMAND}. This destroys nothing: what it pointed to is gone. The kubelet then finishes.",
)
_VOLUME_UNMOUNT = NextStep(
    "VolumeUnmount",
    f"Find what keeps it busy with {on_the_node(LIST_HOLDERS + ' {mount}')}, which destroys nothing, and stop that. "
    "The kubelet then unmounts it.",
)
_AWAIT_RETRY = NextStep(
    "AwaitRetry",
    "Wait two minutes for the kubelet's next try, which destroys nothing. If it is still busy then, a loop device "
    "or an NFS export on {node} holds it.",
)
_UNMOUNT_BY_HAND = NextStep(
    "UnmountByHand",
    f"{RELEASE_COMMAND} either unmounts it or says why not. This destroys nothing, since it refuses a busy mount.",
)
_UNMOUNT_FAILS = NextStep(
    "UnmountFails",
    f"podthaw does not know this error. Read what comes before it in the kubelet's log: {KUBELET_LOG}. "
    "This destroys nothing.",
)
_MOVE_AWAY = """sh -c 'mountpoint -q "$0" || {{ mv "$0" "$(mktemp -d "$1".XXXX)" && mkdir "$0"; }}' {folder} {rescue}"""
_FILES_IN_MOUNT_POINT = NextStep(
    "FilesInMountPoint",
    f"Move them away: {on_the_node(_MOVE_AWAY)}. This destroys nothing, and the kubelet then finishes. They can be data "
    "that the pod meant to write to the volume, so look through them before you delete them.",
)
_UNMOUNT_DEAD = NextStep(
    "UnmountDead", f"Unmount it: {RELEASE_COMMAND}. This destroys nothing more: what was not written is lost already."
)
_CHECK_SERVER = NextStep(
    "CheckServer",
    "Check that the server {server} answers from {node}, which destroys nothing. podthaw offers to unmount it by force "
    "once the kernel or a hung unmount shows that it does not.",
)
_KILLABLE_WAITS = ("NFS", "CIFS", "Ceph")  # SIGKILL does not end a wait for a disk
_WAYS_OF_HOLDING = {
    "WorkingDirectory": "has its working directory",
    "Root": "has its root",
    "Program": "runs a program",
    "OpenFile": "has a file open",
    "Mapping": "has a file mapped",
}
# driver name csi.example.com not found in the list of registered CSI drivers
_CSI_DRIVER_UNREGISTERED = re.compile(r"driver name (\S+) not found in the list of registered CSI drivers")
# dial unix /var/lib/kubelet/plugins/csi.example.com/csi.sock: connect: connection refused
_NO_SOCKET = re.compile(r"dial unix \S+: connect: ")
# error cleaning subPath mounts for volume "data": … stale NFS file handle
_STALE = re.compile(r"(?i)stale (?:nfs )?file handle|transport endpoint is not connected|subPath")


class _StuckMount(NamedTuple):
    """A mount that stays, why it does, and what to do about it."""

    mount: MountEvidence
    explanation: str  # follows "is still mounted:"
    step: NextStep
    values: dict[str, str] = {}
    shared_by: str | None = None
    quotes: list[Quote] = []
    suggested: list[Remedy] = []
    holder: Subject | None = None  # the pod that holds it


def _owner_of(holder: Holder, pod: Pod) -> str:
    """Where the holder runs. The summary goes into an Event in the pod's namespace, so it names no pod of another."""
    if holder.pod and holder.pod.startswith(f"{pod.metadata.namespace}/"):
        return f"of the pod {holder.pod}"
    if holder.pod_uid:
        return "of a pod in another namespace" if holder.pod else f"of the pod with the UID {holder.pod_uid}"
    return f"of {holder.unit}" if holder.unit else "on the node"


def _held_by_a_process(case: Case, pod: Pod, left: list[MountEvidence]) -> _StuckMount | None:
    holders = (case.evidence.holders if case.evidence else None) or []
    found = next(((holder, mount) for holder in holders for mount in left if mount.path == holder.mount), None)
    if found is None:
        return None
    holder, mount = found
    others = len({other.pid for other in holders}) - 1
    explanation = f"{name_process(holder)} {_owner_of(holder, pod)} {_WAYS_OF_HOLDING.get(holder.through, 'holds something')} in it"
    if others:
        explanation += f", and {others} more hold it"
    if holder.pod_uid is None and holder.command in (*KUBELETS, *RUNTIMES):
        restart = restart_a_daemon(case, holder.command, holder.unit)
        step = _HELD_BY_DAEMON if restart.suggested else restart.step
        return _StuckMount(mount, explanation, step, restart.values, suggested=restart.suggested)
    kills = [
        remedy
        for other in holders
        if other.mount == mount.path
        for remedy in kill_outsider(case, Action.KILL_HOLDER, other, mount)
    ][:3]
    if holder.pod:
        namespace, _, name = holder.pod.partition("/")
        holding_pod = Subject(POD.name, name, namespace, holder.pod_uid)
        return _StuckMount(
            mount, explanation, _HELD_BY_POD, pod_values(holder.pod), suggested=kills, holder=holding_pod
        )
    if not kills:
        return _StuckMount(mount, explanation, _VOLUME_UNMOUNT)
    return _StuckMount(mount, explanation, _HELD_BY_PROCESS, {"target": kills[0].target.name}, suggested=kills)


def _suggest_unmount(case: Case, mount: MountEvidence, by_force: bool = False) -> list[Remedy]:
    """Suggests nothing unless the mount is known to have no holder.

    After a lazy unmount a holder could still write, while the disk is attached to another node.
    """
    holders = case.evidence.holders if case.evidence else None
    if holders is None or any(holder.mount == mount.path for holder in holders):
        return []
    if by_force:  # which fails the open requests of every mount of the same export
        target = UnmountTarget(mount.path, UnmountMethod.FORCE, mount.device, mount.type)
        return [on_a_mount(case, Action.UNMOUNT, mount, target)]
    return [Remedy(Action.UNMOUNT, UnmountTarget(mount.path, UnmountMethod.PLAIN, mount.device))]


def _describe_plugin(driver_name: str | None) -> str:
    plugin = "the node plugin of its CSI driver"
    return f"{plugin} {driver_name}" if driver_name else plugin


def _plugin_step(driver: CsiDriver | None) -> tuple[NextStep, dict[str, str]]:
    return (_CSI_PLUGIN_FAILS, pod_values(driver.pod)) if driver and driver.pod else (_CSI_PLUGIN, {})


def _dead_server(case: Case, pod: Pod, left: list[MountEvidence]) -> _StuckMount | None:
    helpers = case.mount_helpers
    for mount in left:
        server = mount_paths.server_of(mount)
        if not server:
            continue
        kinds = [wait.blocker for wait in WAITS if wait.filesystems and mount.type.startswith(wait.filesystems)]
        hung = next((h for h in helpers if h.mount == mount.path or (h.mount is None and h.waits_for in kinds)), None)
        addresses = server.split(",")  # Ceph has several
        logged = [said for said in kernel_quotes(case) if any(address in said.text for address in addresses)]
        if hung is None and not logged:
            continue
        proof = f"{name_process(hung)} waits for it" if hung else "the kernel says so"
        if mount_paths.is_tunnel(mount):
            explanation = f"its server on {server} is the CSI driver's own tunnel, which does not answer ({proof})"
            return _StuckMount(mount, explanation, *_plugin_step(case.driver_of(mount)), quotes=logged)
        searched = case.evidence is not None and case.evidence.holders is not None
        explanation = f"its server {server} does not answer, and {proof}. "
        explanation += "No process holds the mount" if searched else "Nothing has to hold the mount for that"
        return _StuckMount(
            mount,
            explanation,
            _DEAD_SERVER,
            {"server": server},
            server,
            logged,
            _suggest_unmount(case, mount, by_force=True),
        )
    return None


def _halted_plugin(case: Case, pod: Pod, left: list[MountEvidence]) -> _StuckMount | None:
    for mount in left:
        if (driver := case.driver_of(mount)) and (fault := fault_of_plugin(case, driver.pod)):
            explanation = f"{_describe_plugin(driver.name)} {fault.explanation}"
            return _StuckMount(mount, explanation, fault.step, fault.values, f"{driver.name} on {pod.spec.node_name}")
    return None


def _failed_device(case: Case, pod: Pod, left: list[MountEvidence]) -> _StuckMount | None:
    errors = [said.text for said in unmount_failures(case)]
    if any(_CSI_DRIVER_UNREGISTERED.search(text) or "is busy" in text for text in errors):
        return None
    for mount in left:
        trouble, logged = device_trouble(case, mount)
        if mount.fault or (trouble and errors):  # an error that the kernel once logged need not keep it mounted
            # The last unmount of a filesystem writes to its device, and so would wait for one that is only offline.
            suggested = [] if mount.fault == DiskFault.OFFLINE else _suggest_unmount(case, mount)
            explanation = f"its device {mount.source} {trouble}"
            return _StuckMount(mount, explanation, DEVICE_FAILED, quotes=logged, suggested=suggested)
    return None


def _known_error(case: Case, pod: Pod, left: list[MountEvidence]) -> _StuckMount | None:
    for said in unmount_failures(case):
        named = [mount for mount in left if (mount_paths.csi_volume(mount.path) or mount.path) in said.text]
        if (meaning := MOUNTED_ERRORS.find(said.text)) is None:
            continue
        mount = (named or left)[0]
        if meaning.restart_helps:
            return _StuckMount(mount, meaning.clause, *_plugin_step(case.driver_of(mount)), quotes=[said])
        suggested = (
            _suggest_unmount(case, mount) if meaning in (DEAD_MOUNT, IO_ERROR) and (named or len(left) == 1) else []
        )
        step = _UNMOUNT_DEAD if suggested and meaning == DEAD_MOUNT else meaning.step
        return _StuckMount(mount, meaning.clause, step, quotes=[said], suggested=suggested)
    return None


def _stale_sub_path(case: Case, pod: Pod, left: list[MountEvidence]) -> _StuckMount | None:
    mount = next((mount for mount in left if mount_paths.is_sub_path(mount.path)), None)
    errors = unmount_failures(case)
    # The kubelet unmounts subPaths before their volume, so one that stays is what it failed on.
    if mount is None or (errors and not any(_STALE.search(said.text) for said in errors)):
        return None
    explanation = "the kubelet cannot clean up this bind mount, whose target is probably stale"
    return _StuckMount(mount, explanation, _STALE_SUB_PATH, suggested=_suggest_unmount(case, mount))


def _plugin_or_error(case: Case, pod: Pod, left: list[MountEvidence]) -> _StuckMount | None:
    errors = unmount_failures(case)
    unregistered = next(filter(None, (_CSI_DRIVER_UNREGISTERED.search(said.text) for said in errors)), None)
    unregistered_name = unregistered[1] if unregistered else None
    csi = [(mount, case.driver_of(mount)) for mount in left if mount_paths.csi_volume(mount.path)]
    for mount, driver in csi:
        name = driver.name if driver else unregistered_name
        unreachable = any(_NO_SOCKET.search(said.text) for said in errors) and not (driver and driver.pod)
        if (driver and driver.registered is False) or (unregistered and unregistered_name == name) or unreachable:
            explanation = f"{_describe_plugin(name)} is not running on the node"
            return _StuckMount(
                mount, explanation, _CSI_PLUGIN_GONE, shared_by=name and f"{name} on {pod.spec.node_name}"
            )
    if known := _known_error(case, pod, left):
        return known
    if not csi or not errors:
        return None
    mount, driver = next(((m, d) for m, d in csi if (mount_paths.csi_volume(m.path) or "") in errors[0].text), csi[0])
    name = driver.name if driver else None
    explanation = f"{_describe_plugin(name)} fails to unmount it"
    return _StuckMount(mount, explanation, *_plugin_step(driver), shared_by=name)


def _likeliest_reason(case: Case, mount: MountEvidence) -> _StuckMount:
    searched = case.evidence is not None and case.evidence.holders is not None
    server = mount_paths.server_of(mount)
    driver = case.driver_of(mount)
    lead = "no process holds it" if searched else "whether a process holds it is not known"
    if searched and any("target is busy" in said.text for said in unmount_failures(case)):
        return _StuckMount(mount, "it was busy at the kubelet's last try, and no process holds it now", _AWAIT_RETRY)
    if mount_paths.csi_volume(mount.path):
        plugin = _describe_plugin(driver.name if driver else None)
        or_server = f", or its server {server}" if server and not mount_paths.is_tunnel(mount) else ""
        return _StuckMount(
            mount, f"{lead}, and only {plugin} can unmount it. Suspect that plugin{or_server}", *_plugin_step(driver)
        )
    if server:
        explanation = f"{lead}. Suspect its server {server}"
        errors = unmount_failures(case)
        if not errors or not only_timeouts(errors):
            return _StuckMount(mount, explanation, _CHECK_SERVER, {"server": server}, server)
        unmount = _suggest_unmount(case, mount, by_force=True)
        return _StuckMount(mount, explanation, _DEAD_SERVER, {"server": server}, server, suggested=unmount)
    return _StuckMount(mount, lead, _UNMOUNT_BY_HAND, suggested=_suggest_unmount(case, mount))


def _observed_reason(case: Case, pod: Pod, left: list[MountEvidence]) -> _StuckMount | None:
    for check in (_held_by_a_process, _dead_server, _halted_plugin, _failed_device, _stale_sub_path, _plugin_or_error):
        if stuck := check(case, pod, left):
            return stuck
    return None


def _describe_mount(path: str) -> str:
    if mount_paths.is_rootfs(path):
        return f"the container's rootfs {path}"
    if mount_paths.is_raw_block(path):
        return f"the raw block volume {path}"
    if mount_paths.is_sub_path(path):
        return f"the subPath {path}"
    return f"the volume {path}"


def _unmount_hangs(case: Case, hung: MountHelper) -> Finding:
    """The mount table no longer has the volume's source, so the server's name comes from the API."""
    path = hung.mount or ""
    server = case.facts.servers.get(path.rpartition("/")[2])
    kind = next((wait.waiting_for for wait in WAITS if wait.blocker == hung.waits_for), "the kernel")
    explanation = f"its server {server} does not answer, and" if server else f"in a wait for {kind},"
    summary = f"The pod's containers have ended, but {_describe_mount(path)} is still being unmounted: {explanation} {name_process(hung)} hangs."
    step = _UNMOUNT_WAITS_FOR_SERVER if server else SOME_MOUNT
    suggested = []
    if hung.waits_for in _KILLABLE_WAITS:
        step = _DEAD_SERVER if server else _UNMOUNT_HANGS
        suggested = [Remedy(Action.UNMOUNT, UnmountTarget(path, UnmountMethod.ABANDON, umount_pid=hung.pid))]
    values = {"server": server or ""}
    return stuck_because(
        case,
        Cause.VOLUME_UNMOUNT,
        path,
        summary,
        Stage.VOLUMES,
        step,
        values=values,
        shared_by=server,
        may_be_slowness=not hung.waits_for,
        suggested=suggested,
    )


def _some_unmount_hangs(case: Case, hung: MountHelper, volumes: list[str]) -> Finding:
    """Suggests no remedy, since the unmount may be another pod's."""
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
            values={"server": servers[0]},
            shared_by=servers[0],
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
    """The pod's tasks are gone, and something of it is still mounted."""
    pod = kubelet_at_work(case)
    if pod is None or not (case.no_task_left if case.evidence else not pod.running_containers) or lost_vol_data(case):
        return None
    if hung := case.hung_unmount:
        return _unmount_hangs(case, hung)
    finding = _files_in_the_mount_point(case) or _still_mounted(case, pod)
    # Until the devices are released, the kubelet does not try to unmount anything.
    return finding and replace(finding, superseded_by=(*finding.superseded_by, Cause.DEVICE_UNPREPARE))


def _files_in_the_mount_point(case: Case) -> Finding | None:
    if (found := filled_mount_point(case)) is None:
        return None
    folder, said = found
    name = folder.removesuffix("/mount").rpartition("/")[2]
    summary = (
        f"The volume {name} is unmounted, but files lie in its mount point, on the node's own disk, and the kubelet "
        "removes only an empty folder. Something wrote there while the volume was not mounted."
    )
    values = {"folder": folder, "rescue": f"{folder.rpartition('/pods/')[0]}/rescued-{name}"}
    return stuck_because(
        case, Cause.VOLUME_UNMOUNT, folder, summary, Stage.VOLUMES, _FILES_IN_MOUNT_POINT, values=values, quotes=[said]
    )


def _no_mount_is_seen(case: Case, said: Quote) -> Finding:
    """Only the error tells, since there is no evidence, or the unmount itself has worked."""
    drivers = [driver for driver in case.facts.drivers if driver.volume in said.text] or case.facts.drivers
    driver = drivers[0] if len(drivers) == 1 and "kubernetes.io/csi" in said.text else None
    plugin = _describe_plugin(driver.name if driver else None)
    step, values = _plugin_step(driver) if "rpc error" in said.text else (_UNMOUNT_FAILS, {})
    why = ""
    if driver and (fault := fault_of_plugin(case, driver.pod)):
        why, step, values = f": {plugin} {fault.explanation}", fault.step, fault.values
    elif _CSI_DRIVER_UNREGISTERED.search(said.text) or _NO_SOCKET.search(said.text):
        why, step = f": {plugin} is not running on the node", _CSI_PLUGIN_GONE
    elif meaning := UNMOUNTED_ERRORS.find(said.text):
        why = f": {meaning.clause}"
        if not meaning.restart_helps:
            step = meaning.step
    summary = f"A volume cannot be unmounted{why}. Meanwhile {as_reported(said, 400)}"
    return stuck_because(
        case, Cause.VOLUME_UNMOUNT, "volume", summary, Stage.VOLUMES, step, values=values, quotes=[said]
    )


def _still_mounted(case: Case, pod: Pod) -> Finding | None:
    left = left_mounted(case, pod)
    errors = unmount_failures(case)
    if not left and not errors and (hung := case.unplaced_unmount) and (volumes := unconfirmed_volumes(case)):
        return _some_unmount_hangs(case, hung, volumes)
    rootfs = busy_rootfs(case)
    left = [mount for mount in left if mount_paths.is_rootfs(mount.path) == rootfs]
    if rootfs:
        errors = stop_failures(case)
    ending = f" Meanwhile {as_reported(errors[0], 400)}" if errors else ""
    if not left:
        return _no_mount_is_seen(case, errors[0]) if errors else None
    found = _observed_reason(case, pod, left)
    if found is None and not errors and unrecognised_failures(case):  # the kubelet fails at an earlier step
        return None
    stuck = found or _likeliest_reason(case, left[0])
    return stuck_because(
        case,
        Cause.VOLUME_UNMOUNT,
        stuck.mount.path,
        f"The pod's containers have ended, but {_describe_mount(stuck.mount.path)} is still mounted: {stuck.explanation}.{ending}",
        Stage.STOP if mount_paths.is_rootfs(stuck.mount.path) else Stage.VOLUMES,
        stuck.step,
        values={"mount": stuck.mount.path, **stuck.values},
        shared_by=stuck.shared_by,
        quotes=[*errors[:1], *stuck.quotes],
        may_be_slowness=(found is None or stuck.step == _STALE_SUB_PATH) and only_timeouts(errors),
        suggested=stuck.suggested,
        caused_by=stuck.holder,
        step_without_remedy=_UNMOUNT_WAITS_FOR_SERVER if stuck.step == _DEAD_SERVER else _VOLUME_UNMOUNT,
    )
