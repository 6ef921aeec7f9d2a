"""Endings that come from what happened to the whole pod: an eviction, a preemption, a deadline, a node's shutdown."""

from typing import NamedTuple

from podthaw.api.ending import EndedBy, EndingReason, Eviction
from podthaw.api.record import unix_seconds
from podthaw.explain.endings.run import RESTARTING_ALL, SIGKILL, SIGTERM, Run
from podthaw.explain.nodes.eviction_message import SHUTDOWN_REASONS, SHUTDOWN_WORDS, eviction_of
from podthaw.kube.pods import Pod

_CLOCK_SKEW_SECONDS = 2  # between the API server and the node


class Removal(NamedTuple):
    by: EndedBy
    reason: EndingReason | None = None
    eviction: Eviction | None = None


# By the reason of the pod's DisruptionTarget condition.
_DISRUPTIONS: dict[str | None, Removal] = {
    "PreemptionByScheduler": Removal(EndedBy.PREEMPTION, EndingReason.SCHEDULER),
    "PreemptionByKubeScheduler": Removal(EndedBy.PREEMPTION, EndingReason.SCHEDULER),
    "DeletionByTaintManager": Removal(EndedBy.EVICTION, EndingReason.TAINT),
    "DeletionByDeviceTaintManager": Removal(EndedBy.EVICTION, EndingReason.TAINT),
    "DeletionByPodGC": Removal(EndedBy.EVICTION, EndingReason.POD_GC),
    "EvictionByEvictionAPI": Removal(EndedBy.EVICTION, EndingReason.EVICTION_API),
}
_PREEMPTED_BY_KUBELET = Removal(EndedBy.PREEMPTION, EndingReason.CRITICAL_POD)


def _evicted(message: str) -> Removal:
    eviction = eviction_of(message)
    if eviction is None:
        return Removal(EndedBy.EVICTION)
    is_own_limit = eviction.limit_bytes is not None
    return Removal(
        EndedBy.EVICTION, EndingReason.STORAGE_LIMIT if is_own_limit else EndingReason.NODE_PRESSURE, eviction
    )


def _by_the_kubelet(pod: Pod) -> Removal | None:
    """Some kubelets lose the status's reason and message, and keep the condition."""
    reason, condition = pod.status.reason, pod.disruption
    if condition and condition.reason != "TerminationByKubelet":
        condition = None
    message = pod.status.message or (condition and condition.message) or ""
    if reason in SHUTDOWN_REASONS or any(words in message for words in SHUTDOWN_WORDS):
        return Removal(EndedBy.NODE_RESTART, EndingReason.NODE_SHUTDOWN)
    if reason == "Preempting" or message.startswith(("Preempted in order", "Pod was preempted by Kubelet")):
        return _PREEMPTED_BY_KUBELET
    if reason == "DeadlineExceeded":
        return Removal(EndedBy.DEADLINE)
    if reason == "Evicted" or condition:
        return _evicted(message)
    return None


def _by_events(run: Run) -> Removal | None:
    """The kubelet holds back the pod's reason until all its containers have ended. Its Event comes at once."""
    for event in run.events("Evicted"):
        return _evicted(event.message)
    if run.events("Preempting"):
        return _PREEMPTED_BY_KUBELET
    if run.events("DeadlineExceeded"):
        return Removal(EndedBy.DEADLINE)
    return None


def deleted_at(pod: Pod) -> float | None:
    """When the deletion was asked for. A shorter grace period moves the deadline by as much."""
    if pod.deadline is None:
        return None
    return pod.deadline - (pod.metadata.deletion_grace_period_seconds or 0)


def _ended_after(run: Run, moment: float | None) -> bool:
    """A stop by the runtime counts whatever the clocks say, so that a node's wrong clock makes no rollout look bad."""
    if run.runtime_signal or moment is None or run.ended_at is None:
        return True
    return run.ended_at >= moment - _CLOCK_SKEW_SECONDS


def was_deleted(run: Run) -> bool:
    """Whether the pod's deletion had begun when the container ended."""
    if run.pod.deadline is None:
        return run.evidence.is_gone and run.may_have_been_stopped
    return _ended_after(run, deleted_at(run.pod))


def _was_stopped_by_the_kubelet(run: Run) -> bool:
    """The kubelet's reason has no time, so it could be younger than this ending."""
    if run.runtime_signal or run.evidence.terminated.was_lost:
        return True
    if not run.may_have_been_stopped:
        return False
    status = next((status for status in run.pod.statuses if status.name == run.spec.name), None)
    is_an_earlier_run = status is not None and status.last_state.terminated == run.evidence.terminated
    is_a_stop = run.code_signal in (SIGKILL, SIGTERM) or run.is_restarted_after_success
    return is_a_stop and not is_an_earlier_run


def removal_of(run: Run) -> Removal | None:
    """What removed the pod, if that is why this container ended. A plain deletion is none."""
    removal = _by_the_kubelet(run.pod) or _by_events(run)
    if removal and _was_stopped_by_the_kubelet(run):
        return removal
    condition = run.pod.disruption
    # The condition can be left over from an eviction that was not carried out.
    if condition is None or not was_deleted(run) or not run.may_have_been_stopped:
        return None
    return (
        _DISRUPTIONS.get(condition.reason) if _ended_after(run, unix_seconds(condition.last_transition_time)) else None
    )


def is_sidecar_at_pods_end(run: Run) -> bool:
    """The kubelet stops a native sidecar once the containers that it serves are done."""
    pod = run.pod
    if not run.is_native_sidecar or not run.may_have_been_stopped or pod.spec.restart_policy == "Always":
        return False
    endings = [status.state.terminated for status in pod.status.container_statuses]
    is_retried = pod.spec.restart_policy == "OnFailure"
    are_done = bool(endings) and all(ending and not (is_retried and ending.exit_code) for ending in endings)
    ends = [run.kubelets_time(ending.finished_at) for ending in endings if ending]
    return (pod.finished or are_done) and _ended_after(run, max(filter(None, ends), default=None))


def was_restarted_with_its_pod(run: Run) -> bool:
    """Whether the kubelet killed it because another container's exit met the restart rule RestartAllContainers."""
    condition = run.pod.condition("AllContainersRestarting")
    is_restarting = (condition and condition.status == "True") or run.evidence.terminated.reason == RESTARTING_ALL
    return bool(is_restarting and (run.runtime_signal or (not run.is_traced and run.code_signal == SIGKILL)))
