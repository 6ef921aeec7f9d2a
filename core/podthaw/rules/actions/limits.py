"""How often podthaw may act."""

from collections.abc import Sequence

from podthaw.api.config import Remediation
from podthaw.api.stuck import ActionRecord, Outcome


def backoff_seconds(actions: Sequence[ActionRecord]) -> float:
    tried = sum(record.outcome != Outcome.DRY_RUN and not record.refused_by_operator for record in actions)
    return min(300, 5 * 2**tried) if tried else 0


def too_many_unhealthy(nodes: int, unhealthy: int, config: Remediation) -> bool:
    """Many nodes down at once points at the network or the control plane, where evidence misleads."""
    return unhealthy >= 2 and 100 * unhealthy > config.max_unhealthy_nodes_percent * nodes


class ActionLimiter:
    """A sliding minute of actions."""

    def __init__(self) -> None:
        self._taken: list[tuple[float, str | None]] = []

    def record(self, at: float, node: str | None) -> None:
        self._taken.append((at, node))

    def allows(self, now: float, node: str | None, config: Remediation) -> bool:
        self._taken = [entry for entry in self._taken if entry[0] > now - 60]
        on_node = sum(where == node for _, where in self._taken)
        return len(self._taken) < config.max_actions_per_minute and on_node < config.max_actions_per_node_per_minute
