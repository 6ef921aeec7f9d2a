"""The status of the PodthawConfig."""

from podthaw.api.config import ConfigStatus
from podthaw.api.record import Condition, Json, format_time, from_json, keep_transition_times, to_json

_OURS = ("observedGeneration", "mode", "desiredSidecars", "readySidecars", "conditions")  # the rest is kopf's


def _conditions(daemon_set: Json | None, problem: str | None, degraded: str | None) -> dict[str, tuple[bool, str, str]]:
    """By type: whether it is true, its reason and its message."""
    status = (daemon_set or {}).get("status", {})
    desired, ready = status.get("desiredNumberScheduled", 0), status.get("numberReady", 0)
    observed = daemon_set is not None and status.get("observedGeneration") == daemon_set["metadata"]["generation"]
    rolling = not problem and (not observed or status.get("updatedNumberScheduled", 0) < desired)
    counts = f"{ready} of {desired} sidecars are ready."
    if problem:
        readiness = (False, "ReconcileFailed", problem)
    elif rolling or ready < desired:
        readiness = (False, "RollingOut" if rolling else "SidecarsNotReady", counts)
    elif desired:
        readiness = (
            True,
            "SidecarsReady",
            f"{counts[:-1]}, but podthaw is degraded: run podthaw status." if degraded else counts,
        )
    else:
        readiness = (False, "NoNodes", "No node matches the selector and tolerations.")
    if problem or degraded:
        health = (True, "ReconcileFailed" if problem else "Unhealthy", problem or degraded or "")
    else:
        health = (False, "Reconciled", "The DaemonSet is as configured.")
    return {
        "Ready": readiness,
        "Progressing": (rolling, "RollingOut" if rolling else "Settled", counts),
        "Degraded": health,
    }


def status_patch(
    config: Json, mode: str, daemon_set: Json | None, problem: str | None, degraded: str | None, now: float
) -> Json:
    """A merge patch of the status, which is empty if nothing has changed."""
    written, generation = config.get("status", {}), config["metadata"]["generation"]
    counts = (daemon_set or {}).get("status", {})
    conditions = [
        Condition(kind, str(true), reason, message, format_time(now), generation)
        for kind, (true, reason, message) in _conditions(daemon_set, problem, degraded).items()
    ]
    conditions = keep_transition_times(conditions, from_json(written, ConfigStatus).conditions)
    status = to_json(
        ConfigStatus(generation, mode, counts.get("desiredNumberScheduled"), counts.get("numberReady"), conditions)
    )
    # A CRD from before `mode` drops it, and writing it again and again would not help.
    unchanged = all(status.get(key) == written.get(key) for key in _OURS if key != "mode" or "mode" in written)
    return {} if unchanged else {key: status.get(key) for key in _OURS}
