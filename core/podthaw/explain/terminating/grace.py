"""Pods that are on their way out and are not stuck: one in its grace period, and one that was force-deleted."""

from collections.abc import Iterator, Sequence

from msgspec.structs import replace

from podthaw.api.kinds import POD
from podthaw.api.record import parse_time
from podthaw.api.shutdown import PROCESSES_STILL_RUN, Shutdown, ShutdownReason
from podthaw.api.usage import NodeUsage
from podthaw.bundle.model import Subject
from podthaw.explain.endings.shutdown import shutdown_in_words
from podthaw.explain.finding import CauseWord, Certainty, Finding, Impact
from podthaw.explain.pod_context import PodContext
from podthaw.kube.objects import Event
from podthaw.kube.pods import Pod
from podthaw.remedy.commands import fill
from podthaw.text import duration_in_words, printable

_REPORT_SECONDS = 30  # within which a NodeUsage lists a pod that its sidecar has posted an Event about
_DO_NOT_FORCE = "Do not force-delete it: its processes would run on beside a replacement."
_WAIT_FOR_THE_KUBELET = (
    "Until they have ended, keep a replacement from writing to the same data. "
    "`kubectl podthaw why {pod} -n {namespace}` says whether they still run."
)


class GraceCause(CauseWord):
    NO_HANDLER = ShutdownReason.NO_HANDLER.value
    IGNORED = ShutdownReason.IGNORED.value
    BLOCKED = ShutdownReason.BLOCKED.value
    NOT_PASSED_ON = ShutdownReason.NOT_PASSED_ON.value
    CANNOT_RUN = ShutdownReason.CANNOT_RUN.value
    HOOK = ShutdownReason.HOOK.value
    STOPPED_LAST = ShutdownReason.STOPPED_LAST.value
    SLOW = ShutdownReason.SLOW.value
    FORCE_DELETED = PROCESSES_STILL_RUN


_NEVER_STOPS = (GraceCause.NO_HANDLER, GraceCause.IGNORED, GraceCause.BLOCKED, GraceCause.NOT_PASSED_ON)
# A healthy pod goes through these in every rollout, so they are told only of a pod that is named.
_ROUTINE = (GraceCause.HOOK, GraceCause.STOPPED_LAST, GraceCause.SLOW)


def grace_left(pod: Pod, now: float | None) -> str | None:
    """Completes "The pod is", if it is in its grace period."""
    if pod.deadline is None or now is None or now >= pod.deadline:
        return None
    whole, left = duration_in_words(pod.grace_seconds), duration_in_words(max(1, pod.deadline - now))
    return f"terminating, and not stuck: its grace period of {whole} has {left} to go"


def lingering_in_words(shutdown: Shutdown) -> tuple[str, str]:
    """As `shutdown_in_words`, with what is to come."""
    sentence, step = shutdown_in_words(shutdown)
    if shutdown.reason in _NEVER_STOPS:
        sentence += " It will take the whole grace period, and then be killed."
    return printable(sentence), step


def still_lingering(pod: Pod, shutdowns: Sequence[Shutdown]) -> list[Shutdown]:
    """The pod's object is newer than its PodUsage."""
    running = {status.name for status in pod.running_containers}
    return [shutdown for shutdown in shutdowns if shutdown.container in running]


def in_its_grace_period(context: PodContext) -> Iterator[Finding]:
    pod, bundle = context.pod, context.bundle
    status = bundle.usage.get(pod.metadata.uid)
    if status is None or pod.deadline is None or (state := grace_left(pod, bundle.now)) is None:
        return
    for shutdown in still_lingering(pod, status.shutdowns):
        if shutdown.reason not in tuple(GraceCause) or (shutdown.reason in _ROUTINE and not context.is_named):
            continue
        sentence, step = lingering_in_words(shutdown)
        finding = context.finding(
            GraceCause(shutdown.reason),
            f"The pod {pod.metadata.name} is {state}. {sentence}",
            f"{step} {_DO_NOT_FORCE}",
            is_likely=shutdown.is_likely,
            variant=shutdown.container,
        )
        yield replace(finding, since=pod.deadline - pod.grace_seconds, impact=Impact.LEFTOVER, is_weak=True)


def unended(began: Sequence[Event], ended: Sequence[Event]) -> list[Event]:
    """Of the Events ProcessesStillRun, those that no ProcessesEnded follows."""
    over = {event.involved_object.uid for event in ended}
    return [event for event in began if event.involved_object.uid and event.involved_object.uid not in over]


def force_deleted(events: Sequence[Event], nodes: Sequence[NodeUsage], now: float | None) -> Iterator[Finding]:
    """A sidecar that restarts never posts ProcessesEnded, so the nodes' own lists decide where they can be read."""
    listed = {pod.pod_uid for node in nodes for pod in node.status.force_deleted_pods}
    are_fresh = [now is not None and parse_time(n.status.valid_until or "1970-01-01") > now for n in nodes]
    knows_all = bool(nodes) and all(are_fresh)
    for event in events:
        pod = event.involved_object
        is_new = now is not None and now - event.last_seen < _REPORT_SECONDS
        is_certain = is_new or (knows_all and pod.uid in listed)
        if knows_all and not is_certain:
            continue
        doubt = "" if is_certain else " No end of them has been reported since."
        yield Finding(
            Subject(POD.name, pod.name or "", pod.namespace, pod.uid),
            GraceCause.FORCE_DELETED,
            f"{printable(event.message)}{doubt}",
            fill(_WAIT_FOR_THE_KUBELET, {"pod": pod.name or "", "namespace": pod.namespace or "default"}),
            certainty=Certainty.of(not is_certain),
            since=event.last_seen or None,
            impact=Impact.DEGRADED,
        )
