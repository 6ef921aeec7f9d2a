"""VolumeUnmount: the tasks are gone, and a volume is still mounted."""

from podthaw.api.pods import Pod
from podthaw.api.stuck import Stage
from podthaw.rules.stuck.case import Case, Finding, kubelet_at_work
from podthaw.rules.text import clip, listing

STEPS = {
    "VolumeUnmount": (
        "On {node}, find what keeps it busy with `fuser -vm {mount}`, which destroys nothing, and stop that. "
        "The kubelet then unmounts it."
    ),
}


def _tasks_gone(case: Case, pod: Pod) -> bool:
    return case.no_task_left if case.evidence else not pod.running_containers


def volume_unmount(case: Case) -> Finding | None:
    pod = kubelet_at_work(case)
    if pod is None or not _tasks_gone(case, pod):
        return None
    mounts = case.evidence.mounts if case.evidence else []
    if volumes := [mount.path for mount in mounts if mount.held and f"/{pod.cgroup_uid}/" in mount.path]:
        summary = f"No task is left, but the node still has {listing(volumes, 2)} mounted."
        return Finding(volumes[0], summary, Stage.VOLUMES, "VolumeUnmount", {"mount": volumes[0]})
    if event := case.event("", "unmount"):
        summary = f"A volume cannot be unmounted: {clip(event.message, 300)}"
        return Finding("volume", summary, Stage.VOLUMES, "VolumeUnmount")
    return None
