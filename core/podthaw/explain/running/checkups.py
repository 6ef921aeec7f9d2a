"""Puts into words the checkups that podthaw's sidecar has published for a pod."""

from podthaw.api.checkup import Checkup, Standstill, ThreadWait, WaitObject
from podthaw.api.record import parse_time
from podthaw.explain.pod_context import PodContext
from podthaw.explain.probes.node_view import wait_in_words
from podthaw.kube.pods import ContainerStatus
from podthaw.text import duration_in_words

_MAX_WAITS = 3
_CLOCK_SLACK_SECONDS = 2
_NO_CHECKUP = " podthaw's DaemonSet would add what the container listens on, and what its threads wait for."


def _taken_at(checkup: Checkup) -> float | None:
    try:
        return parse_time(checkup.at)
    except ValueError:
        return None


def checkup_of(context: PodContext, status: ContainerStatus) -> Checkup | None:
    """Only one of the container's present run."""
    usage = context.bundle.usage.get(context.pod.metadata.uid)
    if usage is None or status.state.running is None:
        return None
    began = status.running_since.timestamp() if status.running_since else 0
    own = (checkup for checkup in usage.checkups if checkup.container == status.name)
    return next((one for one in own if (_taken_at(one) or -1) >= began + _CLOCK_SLACK_SECONDS), None)


def as_seen(context: PodContext, checkup: Checkup, sentence: str) -> str:
    """Dates a sentence of podthaw's own, such as "It was idle."."""
    now, at = context.bundle.now, _taken_at(checkup)
    if now is None or at is None or now - at < 1:
        return sentence
    return f"At the last look, {duration_in_words(now - at)} ago, {sentence[0].lower()}{sentence[1:]}"


def telling_waits(checkup: Checkup) -> list[ThreadWait]:
    """The gravest first. A wait for a child comes last, since the child's own wait says more."""
    order = [str(standstill) for standstill in Standstill]

    def rank(wait: ThreadWait) -> tuple[bool, int]:
        return wait.kind == WaitObject.CHILD, order.index(wait.standstill) if wait.standstill in order else 0

    return sorted(checkup.waits or (), key=rank)[:_MAX_WAITS]


def waits_in_words(checkup: Checkup) -> str:
    """A sentence about "it", the container. Empty if its threads were not read."""
    if checkup.frozen:
        return "It was frozen."
    if checkup.is_idle is False and checkup.millicores:
        return f"It was at work, at {checkup.millicores}m of CPU."
    if waits := telling_waits(checkup):
        return f"It was waiting: {'; '.join(map(wait_in_words, waits))}."
    return ""


def what_it_waits_for(context: PodContext, status: ContainerStatus) -> str:
    """To append to a summary. It is empty, or begins with a space."""
    checkup = checkup_of(context, status)
    words = waits_in_words(checkup) if checkup else ""
    return f" {as_seen(context, checkup, words)}" if checkup and words else ""


def what_the_daemon_set_adds(context: PodContext) -> str:
    """To append to a next step. A pod that has been unready for long has a published status wherever a sidecar runs."""
    is_unwatched = context.pod.metadata.uid not in context.bundle.usage
    return _NO_CHECKUP if is_unwatched and context.pod.running_containers and not context.bundle.is_saved else ""
