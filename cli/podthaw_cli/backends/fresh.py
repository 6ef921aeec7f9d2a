"""Asks the nodes for the figures of pods whose PodUsage is missing or may be out of date."""

import time
from collections.abc import Callable, Collection, Mapping
from concurrent.futures import ThreadPoolExecutor

from podthaw.api.history import MAX_NAMED_NODES, HistorySpec
from podthaw.api.record import format_time
from podthaw.api.usage import NodeUsage, PodUsage
from podthaw.history.model import NodeHistory
from podthaw.kube.client import ApiError
from podthaw.kube.pods import Pod
from podthaw.text import count, listing
from podthaw.usage.budget import BEHIND_SECONDS
from podthaw_cli.backends.history import HistoryResult, NoHistory
from podthaw_cli.freshness import is_behind, is_doubtful, is_stale

_MAX_NODES_TO_REFRESH = 20  # each answer is a write. Pods with no figures at all are asked for on any number of nodes
_MAX_REQUESTS = 10  # every sidecar watches each request, so beyond this one request goes to all nodes
_TIMEOUT_SECONDS = 5
# A command that repeats waits this long before it asks again, and longer where many nodes answer.
_MIN_INTERVAL_SECONDS = 15
_ANSWERS_PER_SECOND = 5

_AskNodes = Callable[
    [HistorySpec, Collection[str], float], HistoryResult
]  # the request, the nodes to wait for, and for how long


def _requests(nodes: list[str], pod_name: str | None) -> list[HistorySpec]:
    batches = [nodes[start : start + MAX_NAMED_NODES] for start in range(0, len(nodes), MAX_NAMED_NODES)]
    if len(batches) > _MAX_REQUESTS:
        return [HistorySpec(pod_name=pod_name, current=True)]
    return [HistorySpec(pod_name=pod_name, node_names=batch, current=True) for batch in batches]


def _nodes_of(pods: list[Pod]) -> set[str]:
    return {pod.spec.node_name for pod in pods if pod.spec.node_name}


def _doubtful(known: Mapping[str, PodUsage], pods: list[Pod], now: float) -> list[Pod]:
    return [pod for pod in pods if (usage := known.get(pod.metadata.uid)) and is_doubtful(usage.status, now)]


def _clear_lag_where_caught_up(known: Mapping[str, PodUsage], reports: list[NodeUsage], now: float) -> None:
    caught_up = {
        node.metadata.name
        for node in reports
        if not is_stale(node.status, now) and node.status.sidecar and not node.status.sidecar.behind_since
    }
    for usage in known.values():
        if usage.spec.node_name in caught_up:
            usage.status.max_lag_seconds = None


def _newer(answered: Mapping[str, PodUsage], known: Mapping[str, PodUsage]) -> dict[str, PodUsage]:
    return {
        uid: usage
        for uid, usage in answered.items()
        if uid not in known or (usage.status.sampled_at or "") > (known[uid].status.sampled_at or "")
    }


class UsageRefresher:
    """Caches the nodes' answers and rate-limits the requests, for commands that repeat."""

    def __init__(
        self,
        node_usages: Callable[[], list[NodeUsage] | None],
        sidecar_nodes: Callable[[], Collection[str] | None],
        ask: _AskNodes,
    ) -> None:
        """`node_usages` and `sidecar_nodes` return None if the user may not list them."""
        self._node_usages = node_usages
        self._sidecar_nodes = sidecar_nodes
        self._ask = ask
        self._answered: dict[str, PodUsage] = {}
        self._ask_again_at = float("-inf")
        self._refusal: str | None = None  # why the last request failed
        self._node_problems: dict[str, str] = {}  # why a node gave no figures when it was last asked

    def renew(self, known: dict[str, PodUsage], pods: list[Pod], pod_name: str | None, now: float) -> list[str]:
        """Updates `known`, and returns notices of the pods whose figures are still missing or behind."""
        missing = [pod for pod in pods if pod.metadata.uid not in known and pod.running_containers]
        unreachable: set[str] = set()
        too_many = False
        if missing or _doubtful(known, pods, now):
            reports = self._node_usages()
            _clear_lag_where_caught_up(known, reports or [], now)
            needed = _nodes_of(missing)
            outdated = _nodes_of(_doubtful(known, pods, now))
            if reports is not None:
                unreachable = self._unreachable(needed, outdated, reports, now)
            too_many = len(outdated - needed - unreachable) > _MAX_NODES_TO_REFRESH
            nodes = (needed if too_many else needed | outdated) - unreachable
            if nodes and time.monotonic() >= self._ask_again_at:
                self._fetch(sorted(nodes), pod_name, now)
            known |= _newer(self._answered, known)
        return self._missing_notices(known, pods, unreachable) + self._behind_notices(known, pods, too_many, now)

    def _unreachable(self, needed: set[str], outdated: set[str], reports: list[NodeUsage], now: float) -> set[str]:
        """The nodes that are not worth waiting for. A sidecar answers even if it cannot write its NodeUsage."""
        alive = {node.metadata.name for node in reports if not is_stale(node.status, now)}
        if needed - alive:
            alive |= needed.intersection(self._sidecar_nodes() or ())
        return (needed | outdated) - alive

    def _fetch(self, nodes: list[str], pod_name: str | None, now: float) -> None:
        def ask(spec: HistorySpec) -> list[NodeHistory]:
            return self._ask(spec, spec.node_names or nodes, _TIMEOUT_SECONDS).reports

        reports: list[NodeHistory] = []
        self._refusal = None
        try:
            with ThreadPoolExecutor(_MAX_REQUESTS) as pool:
                reports = [report for found in pool.map(ask, _requests(nodes, pod_name)) for report in found]
        except (NoHistory, ApiError) as error:
            self._refusal = str(error).rstrip(".")
        answers = max(len(nodes), len(reports))
        self._ask_again_at = time.monotonic() + max(_MIN_INTERVAL_SECONDS, answers / _ANSWERS_PER_SECOND)
        self._node_problems = dict.fromkeys(set(nodes) - {report.node for report in reports}, "no sidecar answered")
        self._node_problems |= {report.node: report.problem for report in reports if report.problem}
        answered = [usage for report in reports for usage in report.current]
        for usage in answered:
            usage.status.valid_until = format_time(now + 2 * BEHIND_SECONDS)
        # What a silent node said earlier stays, and is marked stale once its time has passed.
        earlier = {uid: usage for uid, usage in self._answered.items() if usage.spec.node_name in self._node_problems}
        self._answered = earlier | {usage.spec.pod_uid: usage for usage in answered}

    def _why_missing(self, pod: Pod, unreachable: set[str]) -> str:
        if not pod.running_containers:
            return "no container runs"
        if pod.spec.node_name in unreachable:
            return "no sidecar reports"
        if self._refusal:
            return f"no PodUsage is published, and {self._refusal}"
        return self._node_problems.get(pod.spec.node_name or "", "not sampled yet")

    def _missing_notices(self, known: dict[str, PodUsage], pods: list[Pod], unreachable: set[str]) -> list[str]:
        by_reason: dict[str, list[Pod]] = {}
        for pod in pods:
            if pod.metadata.uid not in known:
                by_reason.setdefault(self._why_missing(pod, unreachable), []).append(pod)
        return [
            f"No figures for {count(len(alike), 'pod')} on {listing(sorted(_nodes_of(alike)))}: {reason}."
            for reason, alike in by_reason.items()
        ]

    def _behind_notices(self, known: dict[str, PodUsage], pods: list[Pod], too_many: bool, now: float) -> list[str]:
        behind = sum(is_behind(known[pod.metadata.uid].status, now) for pod in pods if pod.metadata.uid in known)
        if not behind:
            return []
        notice = (
            f"The figures of {count(behind, 'pod')} are marked behind: they may have changed since, "
            "for the write budget is short."
        )
        if too_many:
            notice += " Name a pod or give --node for fresh ones."
        elif self._refusal:
            notice += f" For fresh ones the nodes are asked, but {self._refusal}."
        return [notice]
