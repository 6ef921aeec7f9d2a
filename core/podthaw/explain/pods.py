"""What is wrong with a pod.

A pod is scheduled, gets its volumes, sandbox and images, starts its containers, and passes its probes. What fails at one
stage leaves symptoms at all later ones, so the stages are asked in order, and the first that finds anything has the answer.
A stage must make no query for a pod whose own status shows that the stage went well. Only its node is read even then.
"""

import dataclasses
from collections.abc import Callable, Iterable, Iterator

from msgspec.structs import replace

from podthaw.api.kinds import JOB
from podthaw.api.stuck import Cause
from podthaw.bundle.model import Bundle, ListStuck, Subject
from podthaw.explain.crashing.exits import crashing
from podthaw.explain.crashing.ready_logs import errors_in_the_log
from podthaw.explain.crashing.waiting import init_container_waits
from podthaw.explain.engine import KindAnalyzers, Result
from podthaw.explain.finding import CauseWord, Certainty, Finding, Impact, Includes
from podthaw.explain.nodes.causes import NOT_READY_CAUSES, NodeCause
from podthaw.explain.nodes.eviction import being_removed, ended_by_its_node
from podthaw.explain.nodes.node import on_a_sick_node
from podthaw.explain.nodes.ties import with_its_node, with_its_nodes_disk
from podthaw.explain.pod_context import PodContext
from podthaw.explain.pod_status import is_ready, last_exit, own_containers
from podthaw.explain.probes.failures import cut_short_by_a_probe, killed_by_a_probe, not_ready
from podthaw.explain.quoting import quote_event
from podthaw.explain.running.checkups import what_it_waits_for, what_the_daemon_set_adds
from podthaw.explain.running.published import usage_conditions
from podthaw.explain.running.socket_symptoms import with_socket_trouble
from podthaw.explain.scheduling.unscheduled import not_scheduled
from podthaw.explain.starting.stage import not_started
from podthaw.explain.storage.hangs import hung_or_dead_mount
from podthaw.explain.storage.mounts import volumes_not_ready
from podthaw.explain.terminating.grace import grace_left, in_its_grace_period
from podthaw.explain.terminating.on_record import finding_on_record
from podthaw.kube.pods import Pod
from podthaw.quotes import gist
from podthaw.text import count, duration_in_words

_PATIENCE_SECONDS = 300  # for a pod that is not ready and shows no error
_AGE_UNKNOWN = "The files do not show how long this has lasted, so it may only be starting."
_LOOK = "Read its Events and its log: `kubectl describe pod {pod} -n {namespace}`, `kubectl logs {pod} -n {namespace} --all-containers`."


class PodCause(CauseWord):
    UNEXPLAINED = "Unexplained"


def _stuck_terminating(pod: Pod, bundle: Bundle) -> Iterator[Finding]:
    uid = pod.metadata.uid
    if uid not in bundle.stuck:
        bundle.answer(ListStuck(pod.metadata.namespace))
    diagnosis = bundle.stuck[uid].status.diagnosis if uid in bundle.stuck else None
    is_in_grace = not bundle.is_saved and not bundle.has_lasted(pod.metadata.deletion_timestamp, 0)
    if diagnosis is None or is_in_grace:
        return
    finding = replace(finding_on_record(Subject.of_pod(pod), diagnosis), since=pod.deadline)
    if diagnosis.cause in (Cause.NODE_UNREACHABLE, Cause.RUNTIME_DOWN) and pod.spec.node_name:
        node = Subject.of_node(pod.spec.node_name)
        finding = replace(finding, caused_by=node, only_by=(*NOT_READY_CAUSES, NodeCause.GONE))
    elif diagnosis.cause == Cause.NODE_DISK and pod.spec.node_name:
        finding = with_its_nodes_disk(finding, pod.spec.node_name, bundle)
    yield finding


def _like_its_siblings(context: PodContext) -> Iterator[Includes]:
    pod = context.pod
    endings = [(c.name, c.ready, end.exit_code, end.reason) for c in own_containers(pod) if (end := last_exit(c))]
    if is_ready(pod) or not any(code for _, _, code, _ in endings):
        return
    # The same exit code can have different causes, which the nodes' records tell apart.
    records = filter(None, map(context.ending_of, own_containers(pod)))
    if sibling := context.examined_sibling(*endings, *((r.ending.by, r.ending.reason) for r in records)):
        yield Includes(sibling)


def _unexplained(context: PodContext) -> Iterator[Finding]:
    pod, bundle = context.pod, context.bundle
    if pod.finished or is_ready(pod) is not False or _is_partly_done(pod):
        return
    since = pod.ready_changed_at or pod.metadata.creation_timestamp
    if not bundle.has_lasted(since, _PATIENCE_SECONDS):
        return
    seconds = bundle.seconds_since(since)
    how_long = f" for {duration_in_words(seconds)}" if seconds and seconds > 0 else ""
    summary = f"The pod {pod.metadata.name} has not been ready{how_long}, and podthaw does not know why."
    quotes = [quote_event(event) for event in context.events if event.type == "Warning"][-1:]
    if quotes:
        summary += f" Its last warning was: {gist(quotes[0], 300)}"
    for status in pod.running_containers:
        if waits := what_it_waits_for(context, status):
            summary += f" Container {status.name} runs.{waits}"
    step = context.step(_LOOK) + what_the_daemon_set_adds(context)
    yield context.finding(PodCause.UNEXPLAINED, summary, step, quotes=quotes, is_likely=True)


def _is_partly_done(pod: Pod) -> bool:
    """A pod that runs to completion is not ready once one of its containers is done, while the others work on."""
    states = pod.status.container_statuses
    is_done = [state.state.terminated is not None and state.state.terminated.exit_code == 0 for state in states]
    return any(is_done) and all(done or state.ready for done, state in zip(is_done, states, strict=True))


_STAGES: tuple[Callable[[PodContext], Iterable[Result]], ...] = (
    ended_by_its_node,
    not_scheduled,
    on_a_sick_node,
    hung_or_dead_mount,
    volumes_not_ready,
    not_started,
    _like_its_siblings,
    killed_by_a_probe,
    crashing,
    init_container_waits,
    not_ready,
    usage_conditions,
    errors_in_the_log,
    _unexplained,
)


def _ask_the_stages(context: PodContext) -> list[Result]:
    results: list[Result] = []
    for stage in _STAGES:
        results += stage(context)
        if any(isinstance(result, Finding | Includes) for result in results):
            break
    return [*with_socket_trouble(context, results)]


def _without_patience(pod: Pod, bundle: Bundle) -> list[Result]:
    """Nothing in a pod's object changes while it waits. By its own timestamps, it has always just begun to."""
    return [
        replace(result, summary=f"{result.summary} {_AGE_UNKNOWN}", certainty=Certainty.LIKELY)
        if isinstance(result, Finding)
        else result
        for result in _ask_the_stages(PodContext(pod, dataclasses.replace(bundle, now=None)))
    ]


def _on_its_way_out(context: PodContext) -> list[Result]:
    """A pod that is terminating, and not stuck. On a node that is down, it will be."""
    results: list[Result] = [*being_removed(context), *in_its_grace_period(context)]
    return [*on_a_sick_node(context)] if context.is_named and not results else results


def _first_trouble(pod: Pod, bundle: Bundle) -> list[Result]:
    if pod.deadline is not None:
        return [*_stuck_terminating(pod, bundle)] or _on_its_way_out(PodContext(pod, bundle))
    context = PodContext(pod, bundle)
    if pod.status.phase == "Succeeded":  # also a server that was evicted, if it exits with 0 on SIGTERM
        return [*ended_by_its_node(context)] if pod.spec.restart_policy == "Always" else cut_short_by_a_probe(context)
    results = _ask_the_stages(context)
    is_waiting = bundle.now_may_lag and not pod.finished and is_ready(pod) is False
    if is_waiting and not any(isinstance(result, Finding) for result in results) and not context.events:
        results = _without_patience(pod, bundle)
    return results if pod.finished and not results else with_its_node(context, results)


def _state(pod: Pod, bundle: Bundle) -> str:
    if pod.deadline is not None:
        state = grace_left(pod, bundle.now) or "terminating, and not overdue"
        return f"is {state}" + (
            ". Its containers still run, so do not force-delete it" if pod.running_containers else ""
        )
    if pod.finished:
        return "has completed" if pod.status.phase == "Succeeded" else "has failed, and that trouble is over"
    restarts = sum(container.restart_count for container in own_containers(pod))
    earlier = f", after {count(restarts, 'earlier restart')}" if restarts else ""
    if is_ready(pod) is None:
        return f"does not say whether it is ready{earlier}"
    if is_ready(pod):
        where = f" on {pod.spec.node_name}" if pod.spec.node_name else ""
        return f"is running and ready{where}{earlier}"
    if _is_partly_done(pod):
        return f"is running, and some of its containers have completed{earlier}"
    return f"is not ready yet, with no error so far{earlier}"


def _impact(pod: Pod, bundle: Bundle) -> Impact:
    if pod.deadline is not None:
        record = bundle.stuck.get(pod.metadata.uid)
        blocks = record and record.status.diagnosis and record.status.diagnosis.blocks
        return Impact.BLOCKED if blocks else Impact.LEFTOVER
    owner = pod.controller
    if owner and owner.kind == JOB.name:
        return Impact.BLOCKED
    if pod.finished:
        return Impact.LEFTOVER
    # Whether a workload still serves is for its own kind to say.
    return Impact.DEGRADED if is_ready(pod) or (owner and not pod.mirror) else Impact.OUTAGE


ANALYZERS = KindAnalyzers(Pod, [_first_trouble], state=_state, impact=_impact)
