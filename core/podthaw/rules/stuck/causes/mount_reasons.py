"""Why a mount of a pod stays once its tasks are gone. The steps are those of VolumeUnmount."""

import re
from typing import NamedTuple

from podthaw.api.findings import Holder, Quote
from podthaw.api.objects import CsiDriver
from podthaw.api.pods import Pod
from podthaw.api.stuck import Action, MountEvidence
from podthaw.rules.stuck import mounts, offers
from podthaw.rules.stuck.case import Case, Offer, name_process, pod_values
from podthaw.rules.stuck.reports import kernel_quotes, unmount_failures
from podthaw.rules.stuck.restarts import restart_a_daemon
from podthaw.rules.waits import KUBELETS, RUNTIMES, WAITS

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
    step: str
    values: dict[str, str] = {}
    shared_by: str | None = None
    quotes: list[Quote] = []
    offers: list[Offer] = []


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
        step = "HeldByDaemon" if restart.offers else restart.step
        return Why(mount, words, step, restart.values, offers=restart.offers)
    kills = [
        offer
        for other in holders
        if other.mount == mount.path
        for offer in offers.kill_outsider(case, Action.KILL_HOLDER, other, mount=mount.path, device=mount.device)
    ][:3]
    if holder.pod:
        return Why(mount, words, "HeldByPod", pod_values(holder.pod), offers=kills)
    if not kills:
        return Why(mount, words, "VolumeUnmount")
    return Why(mount, words, "HeldByProcess", {"target": kills[0].target}, offers=kills)


def _unmount(case: Case, mount: MountEvidence, by_force: bool = False) -> list[Offer]:
    """Never while anything holds it: after a lazy unmount a holder still writes, with the disk attached elsewhere."""
    holders = case.evidence.holders if case.evidence else None
    if holders is None or any(holder.mount == mount.path for holder in holders):
        return []
    if by_force:  # which fails the open requests of every mount of the same export
        return [offers.on_a_mount(case, Action.UNMOUNT, mount, how="force")]
    return [Offer(Action.UNMOUNT, mount.path, {"mount": mount.path, "device": mount.device, "how": "plain"})]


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
        return Why(mount, words, "DeadServer", {"server": server}, server, logged, _unmount(case, mount, by_force=True))
    return None


def _stale_sub_path(case: Case, pod: Pod, left: list[MountEvidence]) -> Why | None:
    mount = next((mount for mount in left if mounts.is_sub_path(mount.path)), None)
    errors = unmount_failures(case)
    # The kubelet unmounts subPaths before their volume, so one that stays is what it failed on.
    if mount is None or (errors and not any(_STALE.search(said.text) for said in errors)):
        return None
    words = "the kubelet cannot clean up this bind mount, whose target is probably stale"
    return Why(mount, words, "StaleSubPath", offers=_unmount(case, mount))


def _csi_plugin(case: Case, pod: Pod, left: list[MountEvidence]) -> Why | None:
    errors = unmount_failures(case)
    unregistered = next(filter(None, (UNREGISTERED.search(said.text) for said in errors)), None)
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


def no_reason_found(case: Case, mount: MountEvidence) -> Why:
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
        words, unmount = f"{lead}. Suspect its server {server}", _unmount(case, mount, by_force=True)
        return Why(mount, words, "DeadServer", {"server": server}, server, offers=unmount)
    return Why(mount, lead, "UnmountByHand", offers=_unmount(case, mount))


def why_mounted(case: Case, pod: Pod, left: list[MountEvidence]) -> Why | None:
    return next(
        filter(None, (why(case, pod, left) for why in (_held, _dead_server, _stale_sub_path, _csi_plugin))), None
    )
