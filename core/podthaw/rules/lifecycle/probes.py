"""Knows how old a StuckPod's evidence is, by the operator's own clock: it cannot be older than the probe it answers."""

from copy import copy

from podthaw.api.stuck import Evidence
from podthaw.rules.actions.policy import FRESH_SECONDS

_FIRST_INTERVAL = 5
SLOWEST_PROBE_SECONDS = 60
ANSWER_SECONDS = FRESH_SECONDS + 0.1  # by then a sidecar that has not answered counts as silent


class Probes:
    def __init__(self) -> None:
        self._asked: dict[str, float] = {}
        self._count = 0
        self.latest: str | None = None

    def copy(self) -> "Probes":
        return copy(self)  # every attribute is replaced, and none changed in place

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

    def seconds_to_next(
        self, evidence: Evidence | None, now: float, least_interval: float, at_once: bool = False
    ) -> float:
        """0 if a probe is due. One that is unanswered is first given its time."""
        if self.latest is None:
            return 0
        waiting = self.unanswered_for(evidence, now)
        if waiting is not None and waiting <= FRESH_SECONDS:
            return ANSWER_SECONDS - waiting
        interval = max(least_interval, min(SLOWEST_PROBE_SECONDS, _FIRST_INTERVAL * 2.0 ** min(self._count // 2, 8)))
        return 0 if at_once else max(0, self._asked[self.latest] + interval - now)
