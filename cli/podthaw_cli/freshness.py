"""How far the figures that a sidecar has published can be trusted."""

from podthaw.api.record import parse_time
from podthaw.api.usage import NodeStatus, UsageStatus
from podthaw.usage.budget import BEHIND_SECONDS


def is_stale(status: UsageStatus | NodeStatus, now: float | None) -> bool:
    """True if the sidecar has missed a heartbeat."""
    return status.valid_until is not None and now is not None and parse_time(status.valid_until) < now


def is_behind(status: UsageStatus | NodeStatus, now: float | None) -> bool:
    """True if the figures are not recent, and the write budget may be delaying a change."""
    if not isinstance(status, UsageStatus) or not (status.max_lag_seconds and status.sampled_at and now):
        return False
    return now - parse_time(status.sampled_at) > BEHIND_SECONDS


def is_doubtful(status: UsageStatus | NodeStatus, now: float | None) -> bool:
    return is_stale(status, now) or is_behind(status, now)
