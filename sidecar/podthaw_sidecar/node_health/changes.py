"""Decides when the node's findings have changed enough for the NodeUsage to be written at once."""

from podthaw.api.node_health import NodeFinding
from podthaw.api.usage import NodeStatus
from podthaw_sidecar.node_health.tracker import main_culprit

_MIN_GAP_SECONDS = 10
_FORECAST_ERROR = 0.15  # of the time left


def _present(status: NodeStatus) -> list[NodeFinding]:
    return [finding for finding in status.findings if finding.ended_at is None]


def _essence(finding: NodeFinding) -> tuple[object, ...]:
    """What a person or the operator acts on, without the figures."""
    has_forecast = finding.seconds_left is not None
    return finding.type, finding.about, finding.reason, finding.warning, has_forecast, main_culprit(finding)


def _offers(finding: NodeFinding) -> list[tuple[object, ...]]:
    return [(r.action, r.target, r.id, r.affects, r.affects_unknown, r.whole_node) for r in finding.remedies]


def _forecast_is_off(written: int | None, latest: int | None, age_seconds: float) -> bool:
    """A summary has the time left in words, which go out of date even if the forecast was right."""
    if written is None or latest is None or age_seconds < max(_MIN_GAP_SECONDS, min(written, latest) / 50):
        return False
    return abs(written - latest) > _FORECAST_ERROR * latest


def findings_changed(written: NodeStatus, latest: NodeStatus, age_seconds: float) -> bool:
    old, new = _present(written), _present(latest)
    return len(old) != len(new) or any(
        _essence(before) != _essence(after)
        or _offers(before) != _offers(after)
        or _forecast_is_off(before.seconds_left, after.seconds_left, age_seconds)
        for before, after in zip(old, new, strict=True)
    )
