"""What the nodes' answers do not cover."""

from itertools import pairwise

from podthaw.rules.history.model import Report

_HARMLESS_SECONDS = 3  # no pod starts, runs and is removed in less


def gaps(report: Report, since: float, until: float) -> list[tuple[int, int]]:
    """Between the start of the node's history and its last second."""
    between = ((earlier[1], later[0]) for earlier, later in pairwise(sorted(report.recorded)))
    return [(at, end) for at, end in between if min(end, until) - max(at, since) > _HARMLESS_SECONDS]


def begins_at(report: Report) -> int | None:
    return min((span[0] for span in report.recorded), default=None)
