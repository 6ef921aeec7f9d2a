"""Replaces figures that may be out of date with the nodes' own, where few nodes have to be asked."""

import time
from collections.abc import Callable, Mapping

from podthaw.api.history import HistorySpec
from podthaw.api.pods import Pod
from podthaw.api.record import format_time
from podthaw.api.usage import NodeUsage, PodUsage
from podthaw.kube.client import ApiError
from podthaw.rules.text import count
from podthaw.rules.usage.budget import BEHIND_SECONDS
from podthaw.rules.usage.freshness import is_behind, is_doubtful, is_stale
from podthaw_cli.sources.past import Answers, NoHistory

_MOST_NODES = 20  # each answer is a write
_PATIENCE_SECONDS = 5
_AGAIN_SECONDS = 15  # for a command that repeats


class Freshener:
    def __init__(
        self, nodes: Callable[[], list[NodeUsage] | None], ask: Callable[[HistorySpec, float], Answers]
    ) -> None:
        self._nodes, self._ask = nodes, ask
        self._answered: dict[str, PodUsage] = {}
        self._asked_at, self._advice = float("-inf"), ""

    def _fetch(self, nodes: set[str], pod_name: str | None, now: float) -> None:
        self._asked_at, self._advice = time.monotonic(), ""
        if len(nodes) > _MOST_NODES:
            self._advice = " Name a pod or give --node for fresh ones."
            return
        try:
            answers = self._ask(
                HistorySpec(pod_name=pod_name, node_names=sorted(nodes), current=True), _PATIENCE_SECONDS
            )
        except (NoHistory, ApiError) as error:
            self._advice = f" For fresh ones the nodes are asked, but {error}."
            return
        self._answered = {usage.spec.pod_uid: usage for report in answers.reports for usage in report.current}
        for usage in self._answered.values():
            usage.status.valid_until = format_time(now + 2 * BEHIND_SECONDS)

    def renew(self, known: dict[str, PodUsage], pods: list[Pod], pod_name: str | None, now: float) -> list[str]:
        """Changes `known`, and returns a notice of what stays doubtful."""

        def doubtful() -> list[Pod]:
            found = ((pod, known.get(pod.metadata.uid)) for pod in pods)
            return [
                pod for pod, usage in found if (is_doubtful(usage.status, now) if usage else pod.running_containers)
            ]

        if not doubtful():
            return []
        reports = self._nodes()
        alive = {node.metadata.name: node.status for node in reports or () if not is_stale(node.status, now)}
        caught_up = {name for name, status in alive.items() if status.sidecar and not status.sidecar.behind_since}
        for usage in (usage for usage in known.values() if usage.spec.node_name in caught_up):
            usage.status.max_lag_seconds = None
        nodes = {name for pod in doubtful() if (name := pod.spec.node_name) and (reports is None or name in alive)}
        if nodes and time.monotonic() - self._asked_at >= _AGAIN_SECONDS:
            self._fetch(nodes, pod_name, now)
        known |= _newer(self._answered, known)
        behind = sum(is_behind(known[uid].status, now) for uid in {pod.metadata.uid for pod in pods} & known.keys())
        why = "may have changed since, for the write budget is short"
        return [f"The figures of {count(behind, 'pod')} are marked behind: they {why}.{self._advice}"] if behind else []


def _newer(answered: Mapping[str, PodUsage], known: Mapping[str, PodUsage]) -> dict[str, PodUsage]:
    return {
        uid: usage
        for uid, usage in answered.items()
        if uid not in known or (usage.status.sampled_at or "") > (known[uid].status.sampled_at or "")
    }
