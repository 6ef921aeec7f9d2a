"""The stage for a pod that was ended from outside: evicted, preempted, rejected, shut down or out of time."""

from collections.abc import Callable, Iterator
from functools import partial

from msgspec.structs import replace

from podthaw.api.ending import EndedBy
from podthaw.bundle.model import Subject
from podthaw.explain.endings.findings import cause_of, record_in_words
from podthaw.explain.endings.records import EndingRecord
from podthaw.explain.endings.steps import ending_step
from podthaw.explain.engine import Result
from podthaw.explain.finding import Finding, Includes
from podthaw.explain.nodes.admission import rejected, was_rejected
from podthaw.explain.nodes.causes import NOT_READY_CAUSES, EvictionCause, NodeCause
from podthaw.explain.nodes.ending import ended_at, quote_ending, still_matters
from podthaw.explain.nodes.eviction_message import SHUTDOWN_REASONS, SHUTDOWN_WORDS
from podthaw.explain.nodes.preemption import preempted, preempted_by_the_kubelet, waits_after_a_preemption
from podthaw.explain.nodes.pressure import evicted, lasting_pressure
from podthaw.explain.pod_context import PodContext
from podthaw.explain.pod_status import SIGKILLED, SIGTERMED, own_containers
from podthaw.kube.nodes import NOT_READY_TAINT, UNREACHABLE_TAINT
from podthaw.kube.pods import Pod
from podthaw.text import count, listing

_REMOVERS = (EndedBy.EVICTION, EndedBy.PREEMPTION, EndedBy.DEADLINE)
_NODE_TAINTS = (NOT_READY_TAINT, UNREACHABLE_TAINT)

_AFTER_A_SHUTDOWN = (
    "If the shutdown was not planned, see why the machine stopped: a spot instance, an update or the power. "
    "The ended pods stay until deleted. This deletes every failed pod of the namespace, with its logs: "
    "`kubectl delete pods -n {namespace} --field-selector status.phase=Failed`."
)
_RAISE_DEADLINE = (
    "Raise or remove activeDeadlineSeconds in the pod template of {owner}, or find why it takes that long."
)
_TOLERATE = "See who tainted the node and why: `kubectl describe node {node}`. If the pod should stay there, give {owner} a toleration."
_FIND_THE_EVICTOR = (
    "A drain, an autoscaler or a descheduler does that: see `kubectl describe node {node}`, or the audit log. "
    "A PodDisruptionBudget limits how many go at once."
)
_RUN_IT_AGAIN = "Run it again if no controller has. The node's cloud provider or autoscaler knows why it went."


def _shut_down(context: PodContext) -> Finding:
    pod, node = context.pod, Subject.of_node(context.pod.spec.node_name or "")
    return context.finding(
        NodeCause.SHUT_DOWN,
        f"Node {node.name} was shut down or rebooted, so its kubelet ended its pods and rejected new ones.",
        context.step(_AFTER_A_SHUTDOWN),
        quotes=[quote_ending(pod, pod.status.message)] if pod.status.message else [],
        since=ended_at(pod),
        subject=node,
        caused_by=node,
        only_by=NOT_READY_CAUSES,
    )


def _out_of_time(context: PodContext) -> Finding:
    pod, seconds = context.pod, context.pod.spec.active_deadline_seconds
    limit = f" of {count(seconds, 'second')}" if seconds else ""
    summary = f"The kubelet ended the pod because it ran longer than its activeDeadlineSeconds{limit}."
    if pod.statuses and not any(status.ever_ran for status in pod.statuses):
        summary += " None of its containers had started by then."
    return context.finding(EvictionCause.DEADLINE, summary, context.step(_RAISE_DEADLINE), since=ended_at(pod))


def _evicted_by_a_taint(context: PodContext) -> Finding:
    name = context.pod.spec.node_name or ""
    taints = [taint.key for taint in context.node.spec.taints if taint.effect == "NoExecute"] if context.node else []
    which = f"the NoExecute taint {listing(taints)}" if taints else "a NoExecute taint"
    is_for_sickness = any(key in _NODE_TAINTS for key in taints)
    return context.finding(
        EvictionCause.BY_TAINT,
        f"The pod was evicted because node {name} got {which}, which it does not tolerate, or not for that long.",
        context.step(_TOLERATE),
        since=ended_at(context.pod),
        caused_by=Subject.of_node(name) if is_for_sickness else None,
        only_by=NOT_READY_CAUSES,
    )


def _evicted_on_request(context: PodContext) -> Finding:
    is_cordoned = context.node is not None and context.node.spec.unschedulable
    summary = "The pod was evicted through the Eviction API"
    summary += f", as node {context.pod.spec.node_name} is being drained." if is_cordoned else "."
    return context.finding(EvictionCause.EVICTED, summary, context.step(_FIND_THE_EVICTOR), since=ended_at(context.pod))


def _lost_with_its_node(context: PodContext) -> Finding:
    node = Subject.of_node(context.pod.spec.node_name or "")
    summary = f"Node {node.name} was removed while pods ran on it, so Kubernetes marked them as failed."
    return context.finding(NodeCause.GONE, summary, _RUN_IT_AGAIN, since=ended_at(context.pod), subject=node)


# By the reason of the pod's DisruptionTarget condition.
_DISRUPTIONS: dict[str | None, Callable[[PodContext], Finding]] = {
    "PreemptionByScheduler": preempted,
    "PreemptionByKubeScheduler": preempted,
    "DeletionByTaintManager": _evicted_by_a_taint,
    "DeletionByPodGC": _lost_with_its_node,
    "EvictionByEvictionAPI": _evicted_on_request,
}


def _kubelets_message(pod: Pod) -> str:
    """Some kubelets lose the status's reason and message, and keep the condition."""
    disruption = pod.disruption
    is_the_kubelets = disruption is not None and disruption.reason == "TerminationByKubelet"
    return pod.status.message or (disruption and is_the_kubelets and disruption.message) or ""


def _was_killed(pod: Pod) -> bool:
    if pod.spec.restart_policy == "Always":  # such a pod never ends by itself
        return True
    endings = [status.state.terminated for status in own_containers(pod)]
    return any(ending and ending.exit_code in (SIGKILLED, SIGTERMED) and not ending.is_oom_kill for ending in endings)


def _removal_on_record(context: PodContext) -> EndingRecord | None:
    """The node saw why its pod was ended, which the pod's status can lose and the Events forget."""
    records = filter(None, map(context.ending_of, own_containers(context.pod)))
    return next((record for record in records if record.covers_it and record.ending.by in _REMOVERS), None)


def _as_recorded(context: PodContext, record: EndingRecord) -> Finding:
    step = context.step(ending_step(record.status), container=record.ending.container)
    words = record_in_words(record)
    return context.finding(cause_of(record), words, step, is_likely=record.is_likely, since=ended_at(context.pod))


def _explainer(context: PodContext) -> Callable[[PodContext], Finding] | None:
    pod, reason = context.pod, context.pod.status.reason
    message = _kubelets_message(pod)
    disruption = pod.disruption
    if reason in SHUTDOWN_REASONS or any(words in message for words in SHUTDOWN_WORDS):
        return _shut_down
    if reason == "Preempting" or message.startswith("Preempted in order"):
        return preempted_by_the_kubelet
    if reason == "DeadlineExceeded":
        return _out_of_time
    if reason == "Evicted" or (message and reason is None and disruption):
        return partial(evicted, message=message)
    if was_rejected(pod):
        return rejected
    if disruption and disruption.reason in _DISRUPTIONS:
        return _DISRUPTIONS[disruption.reason]
    if _was_killed(pod) and still_matters(context) and (events := context.events_with("Evicted")):
        return partial(evicted, message=events[0].message)
    if _was_killed(pod) and still_matters(context) and (record := _removal_on_record(context)):
        return partial(_as_recorded, record=record)
    return None


def being_removed(context: PodContext) -> Iterator[Finding]:
    """For a pod that is terminating and not stuck. A drain is routine, so its evictions are told only of a named pod."""
    disruption = context.pod.disruption
    explain = _DISRUPTIONS.get(disruption.reason) if disruption else None
    if explain and (explain is not _evicted_on_request or context.is_named):
        yield explain(context)


def ended_by_its_node(context: PodContext) -> Iterator[Result]:
    pod = context.pod
    if pod.spec.node_name is None:
        yield from waits_after_a_preemption(context)
    elif not pod.finished:
        if was_rejected(pod):  # an older kubelet leaves some of these Pending
            yield rejected(context)
    elif explain := _explainer(context):
        if still_matters(context) or lasting_pressure(context, _kubelets_message(pod)):
            yield replace(explain(context), record=_removal_on_record(context))
        else:
            # It adds no finding, and keeps the later stages from explaining the exit code of the kill.
            yield Includes(context.subject)
