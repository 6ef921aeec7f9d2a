"""Which of a pod's containers have ended in a way that is still trouble."""

import signal
from enum import Enum, auto
from typing import NamedTuple

from podthaw.explain.pod_context import PodContext
from podthaw.explain.pod_status import BACKING_OFF, SIGKILLED, has_completed, last_exit, own_containers
from podthaw.kube.pods import ContainerStatus, Pod, Terminated
from podthaw.text import count, duration_in_words

_SHORT_RUN_SECONDS = 600  # a container that runs this long has its back-off reset by the kubelet
_MAX_BACK_OFF_SECONDS = 300
_MAX_CYCLE_SECONDS = 3600  # two crashes that are further apart are no loop
_MAX_OOM_CYCLE_SECONDS = 6 * 3600  # a leak takes longer
_MIN_PROOF_SECONDS = 60  # a container has got over its crashes once it has run this long, and thrice its last run
_MAX_PROOF_SECONDS = 3600
# By their numbers on Linux, which are not those of every machine that runs the command.
_SIGNALS = {7: "SIGBUS", 10: "SIGUSR1", 12: "SIGUSR2", 24: "SIGXCPU", 25: "SIGXFSZ", 31: "SIGSYS"}
_SAME_EVERYWHERE = (1, 2, 3, 4, 5, 6, 8, 9, 11, 13, 14, 15)


class Course(Enum):
    LOOPING = auto()
    ENDED = auto()  # once so far, or for good
    READY_AGAIN = auto()


class Crash(NamedTuple):
    status: ContainerStatus
    ending: Terminated
    course: Course
    called_exit: bool = False  # by the node's record, so an exit code above 128 is no signal

    @property
    def runs_again(self) -> bool:
        return self.status.state.running is not None

    @property
    def signal_name(self) -> str | None:
        if self.called_exit:
            return None
        number = self.ending.signal or (self.ending.exit_code or 0) - 128
        return signal.Signals(number).name if number in _SAME_EVERYWHERE else _SIGNALS.get(number)


def is_sidecar(pod: Pod, name: str) -> bool:
    return any(spec.name == name and spec.restart_policy == "Always" for spec in pod.spec.init_containers)


def container_title(pod: Pod, name: str) -> str:
    if is_sidecar(pod, name):
        return f"Sidecar container {name}"
    is_init = any(status.name == name for status in pod.status.init_container_statuses)
    return f"Init container {name}" if is_init else f"Container {name}"


def _has_done_its_part(pod: Pod, status: ContainerStatus) -> bool:
    """True of an init container that has completed or been followed by the app, and of a sidecar once the app has ended."""
    apps = pod.status.container_statuses
    if any(app is status for app in apps):
        return False
    if is_sidecar(pod, status.name):
        has_ended = bool(apps) and all(app.state.terminated for app in apps)
        return pod.finished or (has_ended and pod.spec.restart_policy != "Always")
    return has_completed(status) or any(app.state.running for app in apps)


def _after_a_success(pod: Pod, status: ContainerStatus, ending: Terminated) -> Course | None:
    """Under restartPolicy Always a container is started again even then. A recording does not have the policy."""
    if pod.finished or pod.spec.restart_policy != "Always":
        return None
    before = status.last_state.terminated
    if (ending.seconds_run or 0) >= _SHORT_RUN_SECONDS:
        return None
    if before and before.exit_code == 0:
        return Course.LOOPING
    return Course.ENDED if pod.has_details and pod.metadata.owner_references else None


def _while_it_runs_again(context: PodContext, status: ContainerStatus, ending: Terminated) -> Course | None:
    is_oom_kill = ending.is_oom_kill
    ran = ending.seconds_run or 0
    is_repeated = status.restart_count >= 2 and ran < (_MAX_OOM_CYCLE_SECONDS if is_oom_kill else _MAX_CYCLE_SECONDS)
    proof = _SHORT_RUN_SECONDS if is_oom_kill and status.ready else _MIN_PROOF_SECONDS
    if is_repeated or ran < _SHORT_RUN_SECONDS:
        proof = int(min(max(proof, 3 * ran), _MAX_PROOF_SECONDS))
    started = status.running_since
    if started is None:
        started, proof = ending.finished_at, proof + _MAX_BACK_OFF_SECONDS
    is_on_trial = not ending.was_lost and not context.bundle.has_lasted(started, proof)
    if context.bundle.seconds_since(started) is None:
        is_on_trial = is_repeated and not ending.was_lost
    if not status.ready and is_on_trial and (is_repeated or ending.exit_code != 0 or is_oom_kill):
        return Course.LOOPING if is_repeated else Course.ENDED
    spec = context.pod.spec.container(status.name)
    may_be_oom_kill = is_oom_kill or (ending.exit_code == SIGKILLED and spec is not None and spec.limit("memory"))
    if is_on_trial and (is_repeated or (may_be_oom_kill and ran < _SHORT_RUN_SECONDS)):
        return Course.READY_AGAIN
    if context.bundle.is_after_since(ending.finished_at) and status.ready:
        return Course.READY_AGAIN
    return None


def _course_of(context: PodContext, status: ContainerStatus, ending: Terminated) -> Course | None:
    if _has_done_its_part(context.pod, status):
        return None
    if status.waiting_reason == BACKING_OFF:
        return Course.LOOPING
    if has_completed(status):
        return _after_a_success(context.pod, status, ending)
    if status.state.terminated:
        return Course.LOOPING if status.restart_count >= 2 and not context.pod.finished else Course.ENDED
    return _while_it_runs_again(context, status, ending) if status.state.running else None


def crashes_of(context: PodContext) -> list[Crash]:
    """From the pod's status alone, so it makes no query."""
    crashes = []
    for status in own_containers(context.pod):
        ending = last_exit(status)
        if ending is None and status.waiting_reason == BACKING_OFF:
            ending = Terminated()
        if ending is not None and (course := _course_of(context, status, ending)):
            crashes.append(Crash(status, ending, course))
    # The kubelet gives the containers that a failed pod never started an ending too.
    real = [crash for crash in crashes if crash.ending.reason != "ContainerStatusUnknown"]
    return real or crashes[:1]


def crash_in_words(context: PodContext, crash: Crash) -> str:
    """Such as "Container app is in a crash loop (CrashLoopBackOff, 5 restarts) with exit code 1 after 2 seconds"."""
    ending, restarts = crash.ending, count(crash.status.restart_count, "restart")
    how = "an unknown exit code" if ending.exit_code is None else f"exit code {ending.exit_code}"
    name = "OOMKilled" if ending.is_oom_kill else crash.signal_name
    if name:
        how += f" ({name})"
    if (ran := ending.seconds_run) is not None:
        how += f" after {duration_in_words(ran)}" if ran >= 1 else " at once"
    who = container_title(context.pod, crash.status.name)
    if crash.course is Course.LOOPING:
        return f"{who} is in a crash loop ({BACKING_OFF}, {restarts}) with {how}"
    if crash.course is Course.READY_AGAIN:
        return f"{who} is ready for now, after {restarts}, and last ended with {how}"
    return f"{who} ended with {how}"


def course_in_words(crash: Crash) -> str:
    """A sentence to follow one that has told how it ended. Empty if it has ended only once."""
    restarts = count(crash.status.restart_count, "restart")
    if crash.course is Course.LOOPING:
        return f"The container is in a crash loop ({BACKING_OFF}, {restarts})."
    return f"The container is ready for now, after {restarts}." if crash.course is Course.READY_AGAIN else ""


def in_two_sentences(lead: str, reason: str, detail: str = "") -> str:
    """`lead` has no full stop. The others are a sentence each, and `reason` starts with no name."""
    if not detail:
        return f"{lead}. {reason}"
    return f"{lead}; {reason[0].lower()}{reason[1:]} {detail}"
