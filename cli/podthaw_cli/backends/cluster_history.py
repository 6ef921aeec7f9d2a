"""Asks a cluster for its past: creates a HistoryRequest, gathers the nodes' answers, and finds out where pods ran.

The role podthaw-history is enough for this. Whatever else the user may read makes it quicker or more exact.
"""

import time
from collections.abc import Callable, Collection
from contextlib import suppress

from msgspec.structs import replace

from podthaw.api.history import PLACEMENTS_LABEL, REQUEST_LABEL, HistoryAnswer, HistoryRequest, HistorySpec
from podthaw.api.kinds import EVENT, HISTORY_ANSWER, HISTORY_REQUEST, POD
from podthaw.api.record import SIDECAR_SELECTOR, Identity, Json, from_json
from podthaw.api.usage import NodeUsage
from podthaw.history.codec import UnreadableHistory, report_from_parts
from podthaw.history.coverage import Placement, Placements, decode_placements
from podthaw.history.model import NodeHistory
from podthaw.kube.client import ApiError, Client, if_allowed
from podthaw.kube.pods import pod_of
from podthaw_cli.backends.history import (
    HistoryResult,
    NoHistory,
    apply_selector,
    placements_from_events,
    placements_from_history,
    placements_from_pods,
)
from podthaw_cli.freshness import is_stale
from podthaw_cli.scope import Scope

_ANSWER_TIMEOUT_SECONDS = 30  # since the last answer. A node gives its store 25
_OPERATOR_TIMEOUT_SECONDS = 20  # since the request. A new operator waits 15 for the Lease

_EVENT_TTL_SECONDS = 6 * 3600  # an hour by default, and three on OpenShift


def _create_request(client: Client, spec: HistorySpec, namespace: str | None, home: str) -> Identity:
    """Creates the request in the namespace that it is about, or else in podthaw's own.

    Only podthaw's own can ask about all namespaces, about a node, or about a namespace that is gone or terminating.
    """
    places = [(home, replace(spec, namespaces=[namespace or "*"]))]
    if namespace is not None and not spec.services:
        places.insert(0, (namespace, spec))
    refusals = []
    for place, asked in places:
        document = HISTORY_REQUEST.document({"generateName": "podthaw-", "namespace": place}, spec=asked)
        try:
            return from_json(client.request("POST", HISTORY_REQUEST.path(None, place), document)["metadata"], Identity)
        except ApiError as error:
            if error.status not in (403, 404):
                raise
            refusals.append(error)
    first = refusals[0]
    if first.status == 404 and '"' not in str(first):
        raise NoHistory("this cluster has no HistoryRequests: upgrade podthaw as docs/install.md says")
    if first.status == 403 and "cannot create resource" in str(first):
        raise NoHistory(f"you may not ask for the history: ask for the role podthaw-history in {places[0][0]}")
    raise NoHistory(f"the history cannot be asked for: {first}")


class _AnswerAssembler:
    """Puts each node's answer together from its parts."""

    def __init__(self) -> None:
        self._parts: dict[str, dict[int, str]] = {}
        self.reports: dict[str, NodeHistory] = {}
        self.last_answer_at = time.monotonic()

    def add(self, document: Json) -> None:
        answer = from_json(document, HistoryAnswer)
        node = answer.spec.node_name
        self.last_answer_at = time.monotonic()
        parts = self._parts.setdefault(node, {})
        parts[answer.spec.part] = answer.status.data
        if len(parts) == answer.spec.parts:
            try:
                self.reports[node] = replace(report_from_parts([parts[number] for number in sorted(parts)]), node=node)
            except UnreadableHistory as error:
                self.reports[node] = NodeHistory(node, problem=f"its answer cannot be read: {error}")
            del self._parts[node]


def _gather(client: Client, request: Identity, nodes: Collection[str] | None, timeout: float) -> HistoryResult:
    """Waits for `nodes`. If they are unknown, it waits for as many nodes as the operator writes into the request."""
    found = _AnswerAssembler()
    selector = f"{REQUEST_LABEL}={request.uid}"
    version = ""
    expected: int | None = None
    for page, documents in client.streamed_pages(HISTORY_ANSWER, request.namespace, labelSelector=selector):
        for document in documents:
            found.add(document)
        version = page["metadata"]["resourceVersion"]

    def is_complete() -> bool:
        if nodes is not None:
            return found.reports.keys() >= set(nodes)
        return len(found.reports) >= expected if expected else False

    while not is_complete() and time.monotonic() - found.last_answer_at < timeout:
        for event in client.watch(HISTORY_ANSWER, request.namespace, False, version, 1, labelSelector=selector):
            version = event["object"]["metadata"]["resourceVersion"]
            if event["type"] == "ADDED":
                found.add(event["object"])
            if is_complete():
                break
        if nodes is None and expected is None:
            document = client.request("GET", HISTORY_REQUEST.path(request.name, request.namespace))
            expected = from_json(document, HistoryRequest).status.nodes
    reports = [found.reports[node] for node in sorted(found.reports)]
    if nodes is None:
        return HistoryResult(reports, more_silent=None if expected is None else max(0, expected - len(reports)))
    return HistoryResult(reports, silent=sorted(set(nodes) - found.reports.keys()))


def _operators_answer(client: Client, request: Identity, deadline: float) -> Placements | None:
    while True:
        selector = f"{PLACEMENTS_LABEL}={request.uid}"
        for document in client.items(HISTORY_ANSWER, request.namespace, labelSelector=selector):
            answer = from_json(document, HistoryAnswer)
            if not answer.spec.node_name:  # only the operator may write an answer that names no node
                with suppress(UnreadableHistory):
                    return decode_placements(answer.status.data)
        if time.monotonic() >= deadline:
            return None
        time.sleep(0.5)


def request_history(
    client: Client, spec: HistorySpec, namespace: str | None, home: str, nodes: Collection[str] | None, timeout: float
) -> HistoryResult:
    """Makes one request, and deletes it afterwards. It gives up after `timeout` seconds without an answer."""
    request = _create_request(client, spec, namespace, home)
    deadline = time.monotonic() + _OPERATOR_TIMEOUT_SECONDS
    try:
        answers = _gather(client, request, nodes, timeout)
        if spec.placements:
            answers.record = _operators_answer(client, request, deadline)
            answers.record_is_missing = answers.record is None
        return answers
    finally:
        with suppress(ApiError):  # or else the operator removes it
            client.delete(HISTORY_REQUEST, request.name, request.namespace, request.uid)


def running_sidecars(client: Client, home: str) -> dict[str, str]:
    """The name of the running sidecar pod, by node."""
    pods = client.items(POD, home, labelSelector=SIDECAR_SELECTOR, fieldSelector="status.phase=Running")
    return {pod["spec"]["nodeName"]: pod["metadata"]["name"] for pod in pods}


class ClusterHistory:
    def __init__(
        self, client: Client, scope: Scope, namespace: str | None, home: str, timeout: float | None = None
    ) -> None:
        self._client = client
        self._timeout = timeout or _ANSWER_TIMEOUT_SECONDS
        self._scope = scope
        self._namespace = namespace
        self._home = home

    def ask(self, spec: HistorySpec, node_usages: Callable[[], list[NodeUsage] | None]) -> HistoryResult:
        node = self._scope.node or if_allowed(lambda: self._only_node(spec))
        # Before the request, so that a pod which is deleted meanwhile is in this list or in the operator's answer.
        existing = if_allowed(self._existing_pods) if spec.placements else None
        if node:
            named = replace(spec, node_names=[node])
            answers = request_history(self._client, named, self._namespace, self._home, [node], self._timeout)
        else:
            answers = self._ask_all(spec, node_usages(), {pod.node for pod in (existing or {}).values()})
        apply_selector(answers, self._scope)
        if spec.placements:
            answers.placed = [
                pod
                for pod in self._placements(answers, existing)
                if node in (None, pod.node) and (pod.name is None or spec.pod_name in (None, pod.name))
            ]
        return answers

    def _only_node(self, spec: HistorySpec) -> str | None:
        """The node of the pod that is asked about, unless an earlier pod of that name can have run on another."""
        if not (spec.pod_name and self._namespace and spec.since):
            return None
        document = self._client.get(POD, spec.pod_name, self._namespace)
        if document is None:
            return None
        metadata = document["metadata"]
        pod = pod_of(document)
        has_a_random_name = "generateName" in metadata and not (pod.workload or "").startswith("StatefulSet/")
        return pod.spec.node_name if has_a_random_name or metadata["creationTimestamp"] <= spec.since else None

    def _ask_all(self, spec: HistorySpec, usages: list[NodeUsage] | None, with_pods: set[str]) -> HistoryResult:
        now = self._client.now()
        dead = {usage.metadata.name for usage in usages or () if is_stale(usage.status, now)}
        awaited = None if usages is None else {usage.metadata.name for usage in usages} - dead
        if awaited is not None and (unreported := with_pods - awaited - dead):
            # A sidecar answers before it has written its first NodeUsage.
            awaited |= unreported.intersection(if_allowed(lambda: running_sidecars(self._client, self._home)) or ())
        answers = request_history(self._client, spec, self._namespace, self._home, awaited, self._timeout)
        answers.silent += sorted(dead - {report.node for report in answers.reports})
        if not (answers.reports or answers.silent) and answers.more_silent == 0:
            answers.more_silent = None
        return answers

    def _existing_pods(self) -> dict[str, Placement]:
        scope = self._scope
        terms = [
            f"{key}={value}" for key, value in (("metadata.name", scope.pod), ("spec.nodeName", scope.node)) if value
        ]
        documents = self._client.items(
            POD, self._namespace, labelSelector=scope.selector, fieldSelector=",".join(terms) or None
        )
        return placements_from_pods(map(pod_of, documents), self._client.now())

    def _gone_before(self, installed_at: int) -> list[Placement]:
        """Only the kubelets' Events tell of the pods that came and went before podthaw was installed."""
        existing = {pod["metadata"]["uid"] for pod in self._client.items(POD, self._namespace, metadata_only=True)}
        events = self._client.items(EVENT, self._namespace, fieldSelector="involvedObject.kind=Pod")
        return list(placements_from_events(events, existing, installed_at))

    def _placements(self, answers: HistoryResult, existing: dict[str, Placement] | None) -> list[Placement]:
        placed = [*(existing or {}).values(), *placements_from_history(answers.reports, existing or {})]
        if record := answers.record:
            # The operator knows no labels, and not whether a pod has started. So the pods' own objects come first.
            placed += [item for item in record.items if existing is None or item.until is not None]
            if self._client.now() - record.began_at < _EVENT_TTL_SECONDS:
                placed += if_allowed(lambda: self._gone_before(record.began_at)) or []
        return placed
