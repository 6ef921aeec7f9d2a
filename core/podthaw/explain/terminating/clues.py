"""Questions about a terminating pod that several rules, or the verdict on force deletion, have to ask."""

import re

from msgspec.structs import replace

from podthaw.api.evidence import Quote, Speaker
from podthaw.api.stuck import MountEvidence, TaskEvidence
from podthaw.bundle.case import Case, is_by_admission, tells_of_starting
from podthaw.explain.terminating.reports import NETWORK, last_step_failures, stop_failures, unmount_failures
from podthaw.kube.objects import Event
from podthaw.kube.pods import Pod
from podthaw.node import mount_paths
from podthaw.node.waits import WaitKind, wait_of
from podthaw.quotes import quote

# open /var/lib/kubelet/pods/UID/volumes/kubernetes.io~csi/pvc-1/vol_data.json: no such file or directory
LOST_NOTE = re.compile(r"(/[^\s\[\]\"]+)/vol_data\.json")


def lost_note(case: Case) -> Quote | None:
    """Without its vol_data.json, the kubelet cannot tell which driver to ask to unmount a volume."""
    return next(
        (said for said in unmount_failures(case) + last_step_failures(case) if LOST_NOTE.search(said.text)), None
    )


def _by_module(case: Case, task: TaskEvidence) -> WaitKind | None:
    """A filesystem with no row in WAITS is known by its module, or where it is built in, by its functions' prefix."""
    for mount in case.evidence.mounts if case.evidence else ():
        kind = mount.type
        if kind in task.modules or any(frame.startswith(f"{kind}_") for frame in task.stack):
            name = kind.capitalize() if len(kind) > 5 else kind.upper()
            return WaitKind(name, re.compile(re.escape(kind)), (kind,), f"the {name} filesystem")
    return None


def known_wait(case: Case, task: TaskEvidence) -> WaitKind | None:
    """Any filesystem can wait for a page, which says nothing of a local disk unless the filesystem lies on one."""
    known, named = wait_of(task.wchan, task.stack), _by_module(case, task)
    if known and known.blocker == "BlockDevice" and named and not named.filesystems[0].startswith(known.filesystems):
        return named
    return known or named


def last_start_event(case: Case) -> Event | None:
    """None where the last word is that an image has arrived."""
    event = next((event for event in reversed(case.events) if tells_of_starting(event)), None)
    return None if event is None or event.reason == "Pulled" else event


def left_mounted(case: Case, pod: Pod) -> list[MountEvidence]:
    """A rootfs is mounted for as long as its container runs, which the sandbox's may still do."""
    volumes = [mount for mount in case.held_mounts if f"/{pod.cgroup_uid}/" in f"{mount.path}/"]
    ended = pod.container_names if case.no_task_left else {}
    roots = [m for m in case.held_mounts if mount_paths.is_rootfs(m.path) and any(key in m.path for key in ended)]
    return roots + volumes


def busy_rootfs(case: Case) -> bool:
    """Whether that is what keeps the runtime from finishing a container."""
    pod = case.pod
    if pod is None or case.stopped_shim or any(NETWORK.search(said.text) for said in stop_failures(case)):
        return False
    roots = {mount.path for mount in left_mounted(case, pod) if mount_paths.is_rootfs(mount.path)}
    holders = case.evidence.holders if case.evidence else None
    # It also stays mounted while the runtime hangs for any other reason.
    busy = (
        holders is None or any(h.mount in roots for h in holders) or any("busy" in q.text for q in stop_failures(case))
    )
    return bool(roots) and busy


def refused_dry_run(case: Case, of_finalizers: bool) -> Quote | None:
    dry_run = case.facts.dry_run
    if dry_run is None or not dry_run.refusal or dry_run.removes_finalizers != of_finalizers:
        return None
    return replace(quote(Speaker.ADMISSION, dry_run.refusal), at=dry_run.at)


def refusal_of_the_delete(case: Case) -> Quote | None:
    """A dry run is made under our name, which a rule can treat differently, so it counts once only the delete is left."""
    evidence = case.evidence
    logged = next((said for said in last_step_failures(case) if is_by_admission(said.text)), None)
    only_the_delete_is_left = (
        case.nothing_runs and not case.held_mounts and not (evidence and evidence.leftover_cgroups)
    )
    if only_the_delete_is_left and (said := refused_dry_run(case, of_finalizers=False)):
        return said
    return logged
