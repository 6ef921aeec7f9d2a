"""Tells since when the runtime has worked again. The kubelet grants a pod its whole grace period anew after that."""

from collections.abc import Collection

from podthaw.api.stuck import Evidence


class RuntimeWatch:
    def __init__(self) -> None:
        self._down = False
        self._back_at = float("-inf")

    def shorten_waits(self, found: Collection[Evidence], now: float) -> None:
        """The time for which the runtime was down does not count as the kubelet's."""
        answers = [evidence.runtime for evidence in found if evidence.runtime]
        if answers:
            was_down, self._down = self._down, answers[0].problem is not None
            self._back_at = now if was_down and not self._down else self._back_at
        for evidence in found:
            if evidence.kubelet_waited_seconds is not None:
                evidence.kubelet_waited_seconds = int(min(evidence.kubelet_waited_seconds, now - self._back_at))
