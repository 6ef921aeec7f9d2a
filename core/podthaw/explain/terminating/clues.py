"""Questions about a terminating pod that several rules, or the verdict on force deletion, have to ask.

Some ask which stages of the teardown the kubelet has not confirmed. It stops the containers and the sandbox, has the
DRA drivers unprepare the pod's devices, sets the final phase, waits for the volumes to be unmounted, removes the pod's
cgroup, and deletes the object. So each sign of a later stage confirms the earlier ones, which a mere absence from
/proc does not.
"""

import re

from msgspec.structs import replace

from podthaw.api.evidence import Quote, QuoteSource
from podthaw.api.stuck import MountEvidence
from podthaw.bundle.case import Case, is_at_or_below, is_by_admission, tells_of_starting
from podthaw.explain.terminating.reports import (
    NETWORK_ERROR,
    last_step_failures,
    steps_after_the_unmount,
    stop_failures,
    unmount_failures,
    volume_failures,
)
from podthaw.kube.objects import Event
from podthaw.kube.pods import Pod
from podthaw.node import mount_paths
from podthaw.quotes import quote

# open /var/lib/kubelet/pods/UID/volumes/kubernetes.io~csi/pvc-1/vol_data.json: no such file or directory
LOST_VOL_DATA = re.compile(r"(/[^\s\[\]\"]+)/vol_data\.json")
# remove /var/lib/kubelet/pods/UID/volumes/kubernetes.io~nfs/data: directory not empty
_NOT_EMPTY = re.compile(
    r"(?:remove|rmdir\(?\)?(?: volume at path)?) (/[\w./-]+/pods/([0-9a-f-]{32,36})/volumes/[\w.~-]+/[\w.-]+(?:/mount)?): "
    r"directory not empty"
)


def filled_mount_point(case: Case) -> tuple[str, Quote] | None:
    """The pod's own folder that cannot be removed since files lie in it, and the error that says so."""
    for said in volume_failures(case):
        match = _NOT_EMPTY.search(said.text)
        if not match or match[2] != (case.pod and case.pod.cgroup_uid) or "/.." in match[1]:
            continue
        if not any(is_at_or_below(mount.path, match[1]) for mount in case.held_mounts):
            return match[1], said
    return None


def lost_vol_data(case: Case) -> Quote | None:
    """The error for a lost vol_data.json. Without that file the kubelet cannot tell which driver unmounts a volume."""
    return next(
        (said for said in unmount_failures(case) + last_step_failures(case) if LOST_VOL_DATA.search(said.text)), None
    )


def last_start_event(case: Case) -> Event | None:
    """The last Event on what the pod waited for to start. None if it says that an image has arrived."""
    event = next((event for event in reversed(case.events) if tells_of_starting(event)), None)
    return None if event is None or event.reason == "Pulled" else event


def left_mounted(case: Case, pod: Pod) -> list[MountEvidence]:
    """The pod's volumes that are still mounted, and the rootfs of each ended container. The sandbox may still run."""
    volumes = [mount for mount in case.held_mounts if f"/{pod.cgroup_uid}/" in f"{mount.path}/"]
    ended = pod.container_names if case.no_task_left else {}
    roots = [m for m in case.held_mounts if mount_paths.is_rootfs(m.path) and any(key in m.path for key in ended)]
    return roots + volumes


def busy_rootfs(case: Case) -> bool:
    """True if a busy rootfs is what keeps the runtime from finishing a container."""
    pod = case.pod
    if pod is None or case.stopped_shim or any(NETWORK_ERROR.search(said.text) for said in stop_failures(case)):
        return False
    roots = {mount.path for mount in left_mounted(case, pod) if mount_paths.is_rootfs(mount.path)}
    holders = case.evidence.holders if case.evidence else None
    # A rootfs also stays mounted while the runtime hangs for any other reason.
    busy = (
        holders is None or any(h.mount in roots for h in holders) or any("busy" in q.text for q in stop_failures(case))
    )
    return bool(roots) and busy


def refused_dry_run(case: Case, of_finalizers: bool) -> Quote | None:
    dry_run = case.facts.dry_run
    if dry_run is None or not dry_run.refusal or dry_run.removes_finalizers != of_finalizers:
        return None
    return replace(quote(QuoteSource.ADMISSION, dry_run.refusal), at=dry_run.at)


def refusal_of_the_delete(case: Case) -> Quote | None:
    """Admission's refusal of the kubelet's last delete, from the kubelet's log or from a dry run.

    The dry run is made as podthaw, which a rule can treat differently. So it counts only if nothing but the delete is left.
    """
    evidence = case.evidence
    logged = next((said for said in last_step_failures(case) if is_by_admission(said.text)), None)
    only_the_delete_is_left = (
        case.nothing_runs and not case.held_mounts and not (evidence and evidence.leftover_cgroups)
    )
    if only_the_delete_is_left and (said := refused_dry_run(case, of_finalizers=False)):
        return said
    return logged


def _storage_volumes(pod: Pod) -> list[str]:
    return [volume.name for volume in pod.spec.telling_volumes if volume.host_path is None]


def has_started(pod: Pod) -> bool | None:
    """Whether one of its containers, other than an init container, has run. None if the kubelet has reported on none."""
    statuses = pod.status.container_statuses
    return any(status.ever_ran for status in statuses) if statuses else None


def may_still_start(pod: Pod) -> bool:
    """True if it is not known to have started, and the kubelet may still be starting it or mounting for it."""
    return not has_started(pod) and (not pod.finished or bool(_storage_volumes(pod)))


def may_hold_devices(pod: Pod) -> bool:
    has_claims = bool(pod.spec.resource_claims) or pod.status.extended_resource_claim_status is not None
    return has_claims and not pod.finished


def unconfirmed_volumes(case: Case) -> list[str]:
    """The volumes whose unmount the kubelet has not confirmed.

    An unmount leaves the mount table first, and can then hang in a process that was not found, such as a driver.
    """
    pod, evidence = case.pod, case.evidence
    if pod is None or evidence is None or pod.kubelet_is_done:
        return []
    if not evidence.leftover_cgroups or steps_after_the_unmount(case):
        return []
    return _storage_volumes(pod)
