"""Knows how old a StuckPod's evidence is, by the operator's own clock: it cannot be older than the probe it answers."""

import time

from podthaw.api.stuck import Evidence, new_id
from podthaw.rules.policy import FRESH_SECONDS
from podthaw_operator.report import Report

_FIRST_INTERVAL, _LONGEST_INTERVAL = 5, 60


class Probes:
    def __init__(self) -> None:
        self._asked: dict[str, float] = {}
        self._count = 0
        self.latest: str | None = None

    def asked(self, probe_id: str, at: float) -> None:
        self._asked = dict([*self._asked.items(), (probe_id, at)][-2:])
        self.latest = probe_id
        self._count += 1

    @property
    def first(self) -> bool:
        return len(self._asked) == 1

    def hurry(self) -> None:
        self._count = min(self._count, 1)

    def asked_at(self, evidence: Evidence | None) -> float | None:
        """The earliest that the evidence can have been taken. None if it answers no recent probe of this process."""
        return self._asked.get(evidence.probe_id or "") if evidence else None

    def unanswered_for(self, evidence: Evidence | None, now: float) -> float | None:
        if self.latest is None or (evidence and evidence.probe_id == self.latest):
            return None
        return now - self._asked[self.latest]

    def current(self, evidence: Evidence | None, now: float) -> Evidence | None:
        """The evidence, unless the sidecar has fallen silent since."""
        silent = (self.unanswered_for(evidence, now) or 0) > FRESH_SECONDS
        return None if silent or self.asked_at(evidence) is None else evidence

    def _next_at(self, pace: float) -> float:
        """`pace` is the least interval that keeps all cases together within the write budget."""
        if self.latest is None:
            return 0
        interval = min(_LONGEST_INTERVAL, _FIRST_INTERVAL * 2 ** min(self._count // 2, 8))
        return float(self._asked[self.latest] + max(interval, pace))

    def tend(self, report: Report, pace: float, at_once: bool = False) -> float:
        """Asks for evidence if it is due, and returns the seconds until there is something to do."""
        now, spec = time.monotonic(), report.record.spec
        if spec.node_name is None:
            return 300
        waiting = self.unanswered_for(report.record.status.evidence, now)
        if waiting is not None and waiting <= FRESH_SECONDS:
            return FRESH_SECONDS + 0.1 - waiting
        if at_once or now >= self._next_at(pace):
            report.ask(probe_id := new_id())
            self.asked(probe_id, now)
            return FRESH_SECONDS + 0.1
        return self._next_at(pace) - now
