"""MERGED"""

import re
from datetime import datetime
from functools import lru_cache

from podthaw.api.evidence import Quote, Speaker
from podthaw.api.record import parse_time
from podthaw.bundle.case import Case, tells_of_stopping
from podthaw.kube.pods import Pod
from podthaw.node.log_lines import UNPREPARE
from podthaw.quotes import gist, quote

# MERGED: What the kubelet and others have reported about a pod, and whether it still holds.

# The kubelet retries within seconds, but a call can hang for 2 minutes, and a repeated Event is let through every 5.
_LOG_SECONDS, _EVENT_SECONDS = 180, 600
_RETRY_SECONDS = 30

NETWORK = re.compile(r"destroy network|network namespace|\bnetns\b|\bCNI\b|cni plugin|networkPlugin|tear ?down network|plugin type=")  # fmt: skip
TIMEOUT = re.compile(
    r"(?i)deadline ?exceeded|timeout|timed out|context canceled"
)  # the last is the runtime's side of one
_VOLUME = re.compile(r"(?i)^(?!\[?(?:error killing|failed to \"Kill)).{0,80}?(?:Un(?:mount|map)Volume|unmount(?!ed))")
_VOLUMES_LEFT = re.compile("mounted volumes=|orphaned pod |Could not construct volume")
_AFTER_THE_UNMOUNT = re.compile("Failed to delete |failed to delete cgroup")
_LAST_STEPS = re.compile(f"{_VOLUMES_LEFT.pattern}|{_AFTER_THE_UNMOUNT.pattern}")
_RUNTIME_CONDITION = re.compile(
    r"container runtime (?:is down|status check|not ready)|PLEG is not healthy|^ContainerRuntime"
)


def _seconds(said: Quote) -> float | None:
    return None if said.at is None else parse_time(said.at)


@lru_cache(maxsize=128)
def _quote_of_event(message: str, at: datetime | None) -> Quote:
    """One diagnosis asks for each many times."""
    return quote(Speaker.EVENT, message, at)


def _all(case: Case) -> list[Quote]:
    """Oldest first, with what has no time before the rest."""
    events = [_quote_of_event(e.message, e.last_timestamp) for e in case.events if tells_of_stopping(e)]
    logged = [*(case.evidence.quotes if case.evidence else ()), *case.facts.quotes]
    return sorted((q for q in logged + events if q.source != Speaker.KERNEL), key=lambda said: said.at or "")


def _is_old(case: Case, said: Quote) -> bool:
    at, now = _seconds(said), case.now
    assert case.pod is not None
    lasts = _EVENT_SECONDS if said.source == Speaker.EVENT else _LOG_SECONDS
    return at is not None and now is not None and now - at > lasts + case.pod.grace_seconds


def _stopping_has_since_worked(case: Case, said: Quote, later_steps: list[Quote]) -> bool:
    assert case.pod is not None
    at, runtime = _seconds(said), case.evidence.runtime if case.evidence else None
    if runtime and runtime.reply == "Answered" and not runtime.sandboxes:
        return True
    if at is not None and any((_seconds(later) or 0) > at for later in later_steps):
        return True
    # The sandbox counts as stopped before its network is torn down, so a failure that goes on after that stands.
    if (stopped := case.pod.sandbox_stopped) is None:
        return False
    if at is None or stopped.last_transition_time is None:
        return at is None
    return at < stopped.last_transition_time.timestamp() and (case.now is None or case.now - at > _RETRY_SECONDS)


def _is_of_a_later_step(said: Quote) -> bool:
    """Later than stopping the containers and the sandbox."""
    text = said.text
    return said.source != Speaker.RUNTIME and bool(
        UNPREPARE.match(text) or _VOLUME.search(text) or _LAST_STEPS.match(text)
    )


def failures(case: Case) -> list[Quote]:
    """The errors of the pod's teardown that still hold, the latest first."""
    if case.pod is None or case.pod.kubelet_is_done:
        return []
    recent = [said for said in _all(case) if not said.unrecognised and not _is_old(case, said)]
    later = [said for said in recent if _is_of_a_later_step(said)]
    return [said for said in reversed(recent) if said in later or not _stopping_has_since_worked(case, said, later)]


def stop_failures(case: Case) -> list[Quote]:
    """Of stopping the containers and the sandbox. One that gives a reason comes before a bare timeout."""
    found = [said for said in failures(case) if not _is_of_a_later_step(said)]
    return sorted(found, key=lambda said: bool(TIMEOUT.search(said.text)) and not NETWORK.search(said.text))


def unmount_failures(case: Case) -> list[Quote]:
    found = [said for said in failures(case) if said.source != Speaker.RUNTIME and _VOLUME.search(said.text)]
    return [said for said in found if not UNPREPARE.match(said.text)]


def volume_failures(case: Case) -> list[Quote]:
    """Each error by which the kubelet says that a volume is still there."""
    return unmount_failures(case) + [said for said in failures(case) if _VOLUMES_LEFT.match(said.text)]


def device_failures(case: Case) -> list[Quote]:
    """Of unpreparing the pod's DRA devices. The kubelet sets the last phase only once that has worked."""
    if case.pod is None or case.pod.finished:
        return []
    return [said for said in failures(case) if said.source != Speaker.RUNTIME and UNPREPARE.match(said.text)]


def unknown_errors_of(case: Case) -> list[Quote]:
    """The errors of an unknown form since the pod was deleted, oldest first."""
    pod = case.pod
    if pod is None or pod.deadline is None or pod.kubelet_is_done:
        return []
    deleted_at = pod.deadline - pod.grace_seconds
    recent = [said for said in _all(case) if said.unrecognised and not _is_old(case, said)]
    return [said for said in recent if (_seconds(said) or deleted_at) >= deleted_at]


def unrecognised_failures(case: Case) -> list[Quote]:
    """Those of them by which the kubelet says that it cannot go on with the pod."""
    return [said for said in unknown_errors_of(case) if not said.incidental]


def steps_after_the_unmount(case: Case) -> list[Quote]:
    """Errors of removing the pod's cgroup or its object, which the kubelet tries only once its volumes are gone."""
    return [said for said in failures(case) if _AFTER_THE_UNMOUNT.match(said.text)]


def last_step_failures(case: Case) -> list[Quote]:
    """Of removing the pod's folders, its cgroup and its object."""
    return [said for said in failures(case) if _LAST_STEPS.match(said.text)]


def kernel_quotes(case: Case) -> list[Quote]:
    return [said for said in reversed(case.evidence.quotes) if said.source == Speaker.KERNEL] if case.evidence else []


def node_quotes(case: Case) -> list[Quote]:
    return [
        quote(Speaker.NODE, f"{c.type}={c.status}: {c.message or c.reason}".removesuffix(": "), c.last_transition_time)
        for c in case.node_troubles
    ]


def runtime_conditions(case: Case) -> list[Quote]:
    """The node's conditions that blame its container runtime."""
    return [said for said in node_quotes(case) if _RUNTIME_CONDITION.search(said.text)]


def reported(said: Quote, limit: int = 450) -> str:
    return f"the {'runtime' if said.source == Speaker.RUNTIME else 'kubelet'} reports: {gist(said, limit)}"


def only_timeouts(quotes: list[Quote]) -> bool:
    return all(TIMEOUT.search(said.text) for said in quotes)


# MERGED: Which steps of a pod's teardown the kubelet has not confirmed.
# MERGED:
# MERGED: The kubelet stops the containers and the sandbox, has the DRA drivers unprepare the pod's devices, sets the final phase,
# MERGED: waits for the volumes to be unmounted, removes the pod's cgroup, and deletes the object. So each sign of a later step
# MERGED: confirms the earlier ones, which a mere absence from /proc does not.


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
