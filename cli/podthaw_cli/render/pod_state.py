"""A pod's phase, readiness, restarts and last exits, as its own object gives them."""

from collections.abc import Iterator

from podthaw.api.pods import Pod
from podthaw.rules.text import count
from podthaw.rules.usage.pod_state import exit_in_words, has_completed, is_ready, last_exit, own_containers

_READINESS = {True: "ready", False: "not ready", None: "readiness unknown"}


def summary(pod: Pod) -> str:
    """Such as: Running, not ready (1 of 2 containers), 57 restarts."""
    phase = pod.status.phase or "phase unknown"
    if pod.status.reason:
        phase += f" ({pod.status.reason})"
    parts = [phase]
    if pod.deadline is not None:
        parts.append("being deleted")
    readiness, expected = _READINESS[is_ready(pod)], {spec.name for spec in pod.long_running_containers}
    if len(expected) > 1 and is_ready(pod) is not None:
        ready = sum(bool(container.ready) for container in own_containers(pod) if container.name in expected)
        readiness += f" ({ready} of {len(expected)} containers)"
    parts.append(readiness)
    if containers := own_containers(pod):
        parts.append(count(sum(container.restart_count for container in containers), "restart"))
    return ", ".join(parts)


def exits(pod: Pod) -> Iterator[str]:
    """Of each container that has ended, but for an init container that simply completed."""
    for container in own_containers(pod):
        ending, state = container.state.terminated, container.waiting_reason
        is_init = container in pod.status.init_container_statuses
        if is_init and has_completed(container) and not container.restart_count:
            continue
        if last := last_exit(container):
            words = f"{container.name}: {exit_in_words(last)}"
            if ending and (before := container.last_state.terminated):
                words += f", and before that {exit_in_words(before)}"
            yield f"{words}; now in {state}" if state else words


def earlier_restarts(pod: Pod) -> Iterator[str]:
    """For those that are too long ago to be flagged."""
    for container in own_containers(pod):
        if container.restart_count:
            ending = container.last_state.terminated
            last = f", the last after {exit_in_words(ending)}" if ending else ""
            yield f"Container {container.name} has had {count(container.restart_count, 'restart')}{last}."
