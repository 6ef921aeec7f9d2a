"""How often podthaw may act."""

from collections.abc import Sequence

from podthaw.api.config import Remediation
from podthaw.api.stuck import ActionRecord, Outcome


def is_rehearsal(action: ActionRecord) -> bool:
    return action.dry_run or action.outcome == Outcome.DRY_RUN


def backoff_seconds(actions: Sequence[ActionRecord]) -> float:
    tried = sum(not is_rehearsal(record) and not record.refused_by_operator for record in actions)
    return min(300, 5 * 2**tried) if tried else 0


def too_many_unhealthy(nodes: int, unhealthy: int, config: Remediation) -> bool:
    """Many nodes down at once points at the network or the control plane, where evidence misleads."""
    return unhealthy >= 2 and 100 * unhealthy > config.max_unhealthy_nodes_percent * nodes


class ActionLimiter:
    """A sliding minute of actions. Rehearsals have the same limits but their own count, so they delay no real action."""

    def __init__(self) -> None:
        self._taken: list[tuple[float, str | None, bool]] = []

    def record(self, at: float, node: str | None, dry_run: bool) -> None:
        self._taken.append((at, node, dry_run))

    def allows(self, now: float, node: str | None, config: Remediation, dry_run: bool) -> bool:
        self._taken = [entry for entry in self._taken if entry[0] > now - 60]
        nodes = [where for _, where, rehearsal in self._taken if rehearsal == dry_run]
        return len(nodes) < config.max_actions_per_minute and nodes.count(node) < config.max_actions_per_node_per_minute
