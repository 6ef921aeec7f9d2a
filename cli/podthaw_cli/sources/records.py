"""Builds the records that the command line has not been given."""

from podthaw.api.config import Intervals
from podthaw.api.pods import Pod
from podthaw.api.record import Identity
from podthaw.api.stuck import Phase, StuckPod, StuckSpec, StuckStatus, stuck_pod_name
from podthaw.api.usage import PodUsage, UsageSpec
from podthaw.errors import UnusableInput
from podthaw.rules.stuck.case import Case
from podthaw.rules.stuck.diagnosis import diagnose
from podthaw.rules.text import count

STUCK_AFTER_SECONDS = Intervals().stuck_after_seconds


class NoSuchPod(UnusableInput):
    """No pod of that name runs."""


def not_yet_stuck(pods: int) -> list[str]:
    notice = f"Left out: {count(pods, 'terminating pod')} not yet {STUCK_AFTER_SECONDS} s overdue. Name one to see it."
    return [notice] if pods else []


def unmeasured(pod: Pod) -> PodUsage:
    identity = Identity(pod.metadata.name, namespace=pod.metadata.namespace)
    return PodUsage(identity, UsageSpec(pod.metadata.uid, pod.spec.node_name, pod.workload))


def has_finished_since(pod: Pod, since: float) -> bool:
    return pod.finished and (pod.finished_at or since) >= since and any(status.ever_ran for status in pod.statuses)


def was_oom_killed(pod: Pod, since: float | None) -> bool:
    kills = [ending for status in pod.statuses for ending in status.endings if ending.reason == "OOMKilled"]
    return any(since is None or kill.finished_at is None or kill.finished_at.timestamp() >= since for kill in kills)


def diagnosed(case: Case, uid: str, node: str | None, orphaned: bool = False) -> StuckPod:
    pod = case.pod
    spec = (
        StuckSpec(pod.metadata.name, pod.metadata.uid, pod.metadata.namespace, pod.spec.node_name)
        if pod
        else StuckSpec(uid, uid, None, node)
    )
    status = StuckStatus(
        phase=Phase.ORPHANED if orphaned else Phase.STUCK,
        diagnosis=diagnose(case, spec.node_name or node, spec.pod_uid, orphaned),
        evidence=case.evidence,
    )
    return StuckPod(Identity(stuck_pod_name(spec.namespace, spec.pod_name, spec.pod_uid)), spec, status)
