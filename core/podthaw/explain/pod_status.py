"""What a pod's own object says is wrong with it: it is stuck, has failed, crashes, or is not ready.

Figures cannot show any of that, since a pod that is stuck or waits to be restarted looks idle.
"""

from datetime import datetime
from typing import NamedTuple

from msgspec.structs import replace

from podthaw.api.config import Intervals
from podthaw.api.record import Condition, format_time
from podthaw.api.usage import (
    CRASH_LOOPING,
    FAILED,
    FLAG_ORDER,
    NOT_READY,
    POD_STATES,
    RESTARTED,
    STUCK_TERMINATING,
    UsageStatus,
)
from podthaw.kube.pods import ContainerStatus, Pod, Terminated
from podthaw.text import clip, count

_RECENT_SECONDS = 600  # a container that runs this long has its back-off reset by the kubelet
_BACKING_OFF = "CrashLoopBackOff"
_ORDINARY_WAITS = (None, "ContainerCreating", "PodInitializing")
_FIRST_STATUS_SECONDS = 2  # the kubelet sets startTime and a first Ready=False together
_LONGEST_REASON = 60


class Patience(NamedTuple):
    """How many seconds a state may last before it is flagged."""

    overdue: float = Intervals().stuck_after_seconds
    starting: float = 0
    unready: float = 0

    @classmethod
    def for_publishing(cls, intervals: Intervals) -> "Patience":
        """A healthy pod is unready while it starts and ends, which must cost no API write."""
        return cls(intervals.stuck_after_seconds, intervals.sustained_seconds, intervals.window_seconds)


_AT_ONCE = Patience()


def _seconds(stamp: datetime | None) -> float | None:
    return stamp.timestamp() if stamp else None


def _is_recent(at: float | None, now: float | None) -> bool:
    """An unknown time counts as recent."""
    return at is None or now is None or now - at < _RECENT_SECONDS


def _condition(kind: str, reason: str, message: str, since: float | None, pod: Pod) -> Condition:
    since = since or _seconds(pod.status.start_time or pod.metadata.creation_timestamp) or 0
    return Condition(kind, "True", clip(reason, _LONGEST_REASON), message, format_time(since))


def own_containers(pod: Pod) -> list[ContainerStatus]:
    """Without those of `kubectl debug`, whose endings say nothing of the pod."""
    return pod.status.init_container_statuses + pod.status.container_statuses


def last_exit(container: ContainerStatus) -> Terminated | None:
    return next(iter(container.endings), None)


def exit_in_words(ending: Terminated) -> str:
    code = "an unknown exit code" if ending.exit_code is None else f"exit code {ending.exit_code}"
    reason = f" ({clip(ending.reason, _LONGEST_REASON)})" if ending.reason else ""
    when = f" at {format_time(ending.finished_at.timestamp())}" if ending.finished_at else ""
    return f"{code}{reason}{when}"


def has_completed(container: ContainerStatus) -> bool:
    """An OOM kill of a child can leave the exit code 0."""
    ending = container.state.terminated
    return ending is not None and ending.exit_code == 0 and ending.reason != "OOMKilled"


def is_ready(pod: Pod) -> bool | None:
    """None if the object does not say."""
    if condition := pod.ready_condition:
        return condition.status == "True"
    states = [container.ready for container in pod.status.container_statuses]
    if False in states or pod.status.phase in ("Pending", "Unknown"):
        return False
    return True if states and all(states) else None


def _stuck(pod: Pod, now: float | None, patience: Patience) -> Condition | None:
    if pod.deadline is None or (now is not None and now - pod.deadline < patience.overdue):
        return None
    message = f"The pod was deleted, and should have been gone by {format_time(pod.deadline)}. podthaw why says what holds it."
    return _condition(STUCK_TERMINATING, "Overdue", message, pod.deadline, pod)


def _failed(pod: Pod) -> Condition:
    reason = pod.status.reason
    message = f"The pod has failed ({clip(reason, _LONGEST_REASON)})." if reason else "The pod has failed."
    for container in own_containers(pod):
        if (ending := container.state.terminated) and not has_completed(container):
            message += f" Container {container.name} ended with {exit_in_words(ending)}."
            reason = reason or ending.reason
            break
    return _condition(FAILED, reason or FAILED, message, pod.finished_at, pod)


def _keeps_ending(pod: Pod, container: ContainerStatus, now: float | None) -> bool:
    """Also between two back-offs, when it runs for a moment."""
    if container.waiting_reason == _BACKING_OFF:
        return True
    ending = last_exit(container)
    if ending is None or container.restart_count < 2:
        return False
    # Under restartPolicy Always a container is started again even after a success, and so can loop with exit code 0.
    before = container.last_state.terminated
    loops_on_success = before is not None and before.exit_code == 0 and container in pod.status.container_statuses
    if has_completed(container) and not loops_on_success:
        return False
    ended = _seconds(ending.finished_at)
    return _is_recent(ended, now) and _is_recent(_seconds(ending.started_at), ended)


def _has_just_restarted(container: ContainerStatus, now: float | None) -> bool:
    ending = container.last_state.terminated
    return ending is not None and not has_completed(container) and _is_recent(_seconds(ending.finished_at), now)


def _restarts(pod: Pod, now: float | None) -> Condition | None:
    looping = [container for container in own_containers(pod) if _keeps_ending(pod, container, now)]
    restarted = [container for container in own_containers(pod) if _has_just_restarted(container, now)]
    if not (looping or restarted):
        return None
    container = (looping or restarted)[0]
    ending = last_exit(container) or Terminated()
    what = "keeps ending" if looping else "ended and is started again"
    message = (
        f"Container {container.name} {what}: {count(container.restart_count, 'restart')}, and last "
        f"{exit_in_words(ending)}. kubectl logs --previous shows its last output."
    )
    kind = CRASH_LOOPING if looping else RESTARTED
    return _condition(kind, ending.reason or "Exited", message, _seconds(ending.finished_at), pod)


def _why_not_ready(pod: Pod, unready: list[ContainerStatus]) -> tuple[str, str]:
    if pod.spec.node_name is None:
        return "Unscheduled", "The pod is not scheduled to a node."
    for container in unready:
        if ending := container.state.terminated:
            return ending.reason or "Exited", f"Container {container.name} ended with {exit_in_words(ending)}."
    if pod.status.phase == "Pending":
        return "Starting", "The pod has not finished starting."
    if unready:
        return "ContainerNotReady", f"Container {unready[0].name} is not ready."
    return "PodNotReady", "The pod is not ready, though no container says so: check its node and its readiness gates."


def _unready_since(pod: Pod) -> float | None:
    return _seconds(pod.ready_condition.last_transition_time if pod.ready_condition else pod.status.start_time)


def _has_lasted(pod: Pod, now: float | None, patience: Patience) -> bool:
    started = _seconds(pod.status.start_time)
    since = _unready_since(pod)
    if since is None or now is None:
        return not patience.starting
    was_ready = started is not None and since - started > _FIRST_STATUS_SECONDS
    return max(0, now - since) >= (patience.unready if was_ready else patience.starting)


def _not_ready(pod: Pod, now: float | None, patience: Patience) -> Condition | None:
    containers = own_containers(pod)
    since = _seconds(pod.ready_condition.last_transition_time) if pod.ready_condition else None
    advice = "kubectl describe pod shows its Events."
    for container in containers:
        if (reason := container.waiting_reason) and reason not in _ORDINARY_WAITS:
            message = f"Container {container.name} cannot start ({clip(reason, _LONGEST_REASON)}). {advice}"
            return _condition(NOT_READY, reason, message, since, pod)
    if is_ready(pod) is not False or not _has_lasted(pod, now, patience):
        return None
    unready = [container for container in containers if not container.ready and not has_completed(container)]
    if not unready and any(map(has_completed, pod.status.container_statuses)):
        return None  # one container of a Job is done, and the others work on
    reason, message = _why_not_ready(pod, unready)
    return _condition(NOT_READY, reason, f"{message} {advice}", since, pod)


def state_conditions(pod: Pod, now: float | None, patience: Patience = _AT_ONCE) -> list[Condition]:
    if pod.deadline is not None:  # its containers are meant to end
        if stuck := _stuck(pod, now, patience):
            return [stuck]
        if is_ready(pod) is False and not pod.finished:
            return [_condition(NOT_READY, "Terminating", "The pod is being deleted.", None, pod)]
        return []
    if pod.finished:
        return [_failed(pod)] if pod.status.phase == FAILED else []
    restarts = _restarts(pod, now)
    if restarts and restarts.type == CRASH_LOOPING:
        return [restarts]  # it is ready and not by turns, and each turn would cost a write
    return [condition for condition in (restarts, _not_ready(pod, now, patience)) if condition]


def next_change_at(pod: Pod, now: float, patience: Patience) -> float:
    """The first time after `now` at which `state_conditions` can answer differently for this same object."""
    times = [] if pod.deadline is None else [pod.deadline + patience.overdue]
    for container in own_containers(pod):
        times += [
            ending.finished_at.timestamp() + _RECENT_SECONDS for ending in container.endings if ending.finished_at
        ]
    if (since := _unready_since(pod)) is not None:
        times += [since + patience.starting, since + patience.unready]
    return min((at for at in times if at > now), default=float("inf"))


def with_states(status: UsageStatus, states: list[Condition]) -> UsageStatus:
    """The status with these in place of the states that it had, and the gravest condition first."""
    conditions = states + [condition for condition in status.conditions if condition.type not in POD_STATES]
    conditions.sort(key=lambda c: FLAG_ORDER.index(c.type) if c.type in FLAG_ORDER else len(FLAG_ORDER))
    return replace(status, conditions=conditions)
