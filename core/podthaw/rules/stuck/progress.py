"""Which steps of a pod's teardown the kubelet has not confirmed.

The kubelet stops the containers and the sandbox, has the DRA drivers unprepare the pod's devices, sets the final phase,
waits for the volumes to be unmounted, removes the pod's cgroup, and deletes the object. So each sign of a later step
confirms the earlier ones, which a mere absence from /proc does not.
"""

from podthaw.api.pods import Pod
from podthaw.rules.stuck.case import Case
from podthaw.rules.stuck.reports import steps_after_the_unmount


def _storage_volumes(pod: Pod) -> list[str]:
    return [volume.name for volume in pod.spec.volumes if volume.host_path is None]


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
    """An unmount leaves the mount table first, and can then hang in a process that was not found, such as a driver."""
    pod, evidence = case.pod, case.evidence
    if pod is None or evidence is None or pod.kubelet_is_done:
        return []
    if not evidence.leftover_cgroups or steps_after_the_unmount(case):
        return []
    return _storage_volumes(pod)
