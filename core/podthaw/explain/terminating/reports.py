"""The errors that the kubelet, the runtime and the kernel have reported about a pod, and which of them still hold.

They come from Events and from logs, and are sorted here by the stage of the teardown that failed. An error no longer
holds once it is too old to be part of a retry loop, or once a later stage has been reached.
"""

import re
from datetime import datetime
from functools import lru_cache

from podthaw.api.evidence import Quote, QuoteSource, RuntimeReply
from podthaw.api.record import parse_time
from podthaw.bundle.case import Case, tells_of_stopping
from podthaw.node.log_lines import UNPREPARE_ERROR
from podthaw.quotes import gist, quote

# The kubelet retries within seconds, but a call can hang for 2 minutes, and a repeated Event is let through every 5.
_MAX_LOG_AGE_SECONDS = 180
_MAX_EVENT_AGE_SECONDS = 600
_RETRY_SECONDS = 30
_HUNG_RETRY_SECONDS = 150  # a call that has timed out can do so again

# failed to destroy network for sandbox "5a5a…": plugin type="calico" failed (delete): …
NETWORK_ERROR = re.compile(r"destroy network|network namespace|\bnetns\b|\bCNI\b|cni plugin|networkPlugin|tear ?down network|plugin type=")  # fmt: skip
# rpc error: code = DeadlineExceeded desc = context deadline exceeded. The runtime logs the same as "context canceled".
_TIMEOUT = re.compile(r"(?i)deadline ?exceeded|timeout|timed out|context canceled")
# UnmountVolume.TearDown failed for volume "data" …
_VOLUME = re.compile(r"(?i)^(?!\[?(?:error killing|failed to \"Kill)).{0,80}?(?:Un(?:mount|map)Volume|unmount(?!ed))")
# orphaned pod "UID" found, but error occurred when trying to remove the volumes dir: …
_VOLUMES_LEFT = re.compile("mounted volumes=|orphaned pod |Could not construct volume")
# Failed to delete cgroup paths: …
_AFTER_THE_UNMOUNT = re.compile("Failed to delete |failed to delete cgroup")
_LAST_STEPS = re.compile(f"{_VOLUMES_LEFT.pattern}|{_AFTER_THE_UNMOUNT.pattern}")
# Ready=False: PLEG is not healthy: pleg was last seen active 3m10s ago
_RUNTIME_CONDITION = re.compile(
    r"container runtime (?:is down|status check|not ready)|PLEG is not healthy|^ContainerRuntime"
)


def _seconds(said: Quote) -> float | None:
    return None if said.at is None else parse_time(said.at)


@lru_cache(maxsize=128)
def _quote_of_event(message: str, at: datetime | None) -> Quote:
    """Cached, since one diagnosis asks for each Event many times."""
    return quote(QuoteSource.EVENT, message, at)


def _teardown_quotes(case: Case) -> list[Quote]:
    """From Events and logs, but not the kernel's. Oldest first, after those that have no time."""
    events = [_quote_of_event(e.message, e.last_timestamp) for e in case.events if tells_of_stopping(e)]
    logged = [*(case.evidence.quotes if case.evidence else ()), *case.facts.quotes]
    return sorted((q for q in logged + events if q.source != QuoteSource.KERNEL), key=lambda said: said.at or "")


def _is_old(case: Case, said: Quote) -> bool:
    at = _seconds(said)
    now = case.now
    assert case.pod is not None
    max_age = _MAX_EVENT_AGE_SECONDS if said.source == QuoteSource.EVENT else _MAX_LOG_AGE_SECONDS
    return at is not None and now is not None and now - at > max_age + case.pod.grace_seconds


def _stopping_has_since_worked(case: Case, said: Quote, later_steps: list[Quote]) -> bool:
    assert case.pod is not None
    at = _seconds(said)
    runtime = case.evidence.runtime if case.evidence else None
    if runtime and runtime.reply == RuntimeReply.ANSWERED and not runtime.sandboxes:
        return True
    if at is not None and any((_seconds(later) or 0) > at for later in later_steps):
        return True
    # The sandbox counts as stopped before its network is torn down, so an error from after that still holds.
    if (stopped := case.pod.sandbox_stopped) is None:
        return False
    if at is None or stopped.last_transition_time is None:
        return at is None
    timed_out = _TIMEOUT.search(said.text) or "signal: killed" in said.text  # as the runtime ends a late CNI plugin
    retry_seconds = _HUNG_RETRY_SECONDS if timed_out and not case.pod.finished else _RETRY_SECONDS
    return at < stopped.last_transition_time.timestamp() and (case.now is None or case.now - at > retry_seconds)


def _is_of_a_later_step(said: Quote) -> bool:
    """True if the error is from a stage after the containers and the sandbox were stopped."""
    text = said.text
    return said.source != QuoteSource.RUNTIME and bool(
        UNPREPARE_ERROR.match(text) or _VOLUME.search(text) or _LAST_STEPS.match(text)
    )


def failures(case: Case) -> list[Quote]:
    """The errors of the pod's teardown that still hold, the latest first."""
    if case.pod is None or case.pod.kubelet_is_done:
        return []
    recent = [said for said in _teardown_quotes(case) if not said.unrecognised and not _is_old(case, said)]
    later = [said for said in recent if _is_of_a_later_step(said)]
    return [said for said in reversed(recent) if said in later or not _stopping_has_since_worked(case, said, later)]


def stop_failures(case: Case) -> list[Quote]:
    """Errors of stopping the containers and the sandbox. One that gives a reason comes before a bare timeout."""
    found = [said for said in failures(case) if not _is_of_a_later_step(said)]
    return sorted(found, key=lambda said: bool(_TIMEOUT.search(said.text)) and not NETWORK_ERROR.search(said.text))


def unmount_failures(case: Case) -> list[Quote]:
    found = [said for said in failures(case) if said.source != QuoteSource.RUNTIME and _VOLUME.search(said.text)]
    return [said for said in found if not UNPREPARE_ERROR.match(said.text)]


def volume_failures(case: Case) -> list[Quote]:
    """Each error by which the kubelet says that a volume is still there."""
    return unmount_failures(case) + [said for said in failures(case) if _VOLUMES_LEFT.match(said.text)]


def device_failures(case: Case) -> list[Quote]:
    """Errors of unpreparing the pod's DRA devices. The kubelet sets the final phase only once that has worked."""
    if case.pod is None or case.pod.finished:
        return []
    return [said for said in failures(case) if said.source != QuoteSource.RUNTIME and UNPREPARE_ERROR.match(said.text)]


def unknown_errors_of(case: Case) -> list[Quote]:
    """The errors of an unknown form since the pod was deleted, oldest first."""
    pod = case.pod
    if pod is None or pod.deadline is None or pod.kubelet_is_done:
        return []
    deleted_at = pod.deadline - pod.grace_seconds
    recent = [said for said in _teardown_quotes(case) if said.unrecognised and not _is_old(case, said)]
    return [said for said in recent if (_seconds(said) or deleted_at) >= deleted_at]


def unrecognised_failures(case: Case) -> list[Quote]:
    """The errors of an unknown form by which the kubelet says that it cannot go on with the pod."""
    return [said for said in unknown_errors_of(case) if not said.incidental]


def steps_after_the_unmount(case: Case) -> list[Quote]:
    """Errors of removing the pod's cgroup or its object, which the kubelet tries only once its volumes are gone."""
    return [said for said in failures(case) if _AFTER_THE_UNMOUNT.match(said.text)]


def last_step_failures(case: Case) -> list[Quote]:
    """Errors of removing the pod's folders, its cgroup and its object."""
    return [said for said in failures(case) if _LAST_STEPS.match(said.text)]


def kernel_quotes(case: Case) -> list[Quote]:
    return (
        [said for said in reversed(case.evidence.quotes) if said.source == QuoteSource.KERNEL] if case.evidence else []
    )


def node_quotes(case: Case) -> list[Quote]:
    return [
        quote(
            QuoteSource.NODE, f"{c.type}={c.status}: {c.message or c.reason}".removesuffix(": "), c.last_transition_time
        )
        for c in case.node_troubles
    ]


def runtime_conditions(case: Case) -> list[Quote]:
    """The node's conditions that blame its container runtime."""
    return [said for said in node_quotes(case) if _RUNTIME_CONDITION.search(said.text)]


def as_reported(said: Quote, limit: int = 450) -> str:
    speaker = "runtime" if said.source == QuoteSource.RUNTIME else "kubelet"
    return f"the {speaker} reports: {gist(said, limit)}"


def only_timeouts(quotes: list[Quote]) -> bool:
    return all(_TIMEOUT.search(said.text) for said in quotes)
