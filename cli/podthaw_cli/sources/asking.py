"""Asks the nodes through a HistoryRequest, and gathers their answers."""

import time
from collections.abc import Collection
from contextlib import suppress

from msgspec.structs import replace

from podthaw.api.history import PLACEMENTS_LABEL, REQUEST_LABEL, HistoryAnswer, HistoryRequest, HistorySpec
from podthaw.api.kinds import HISTORY_ANSWER, HISTORY_REQUEST
from podthaw.api.record import Identity, Json, from_json
from podthaw.kube.client import ApiError, Client
from podthaw.rules.history import placements
from podthaw.rules.history.model import Report
from podthaw.rules.history.transport import Unreadable, from_parts
from podthaw_cli.sources.past import Answers, NoHistory

PATIENCE_SECONDS = 30  # since the last answer. A node gives its store 25
_OPERATOR_SECONDS = 20  # since the request. A new operator waits 15 for the Lease


def _create(client: Client, spec: HistorySpec, namespace: str | None, home: str) -> Identity:
    """In podthaw's own namespace for more than one, and for one that is gone or going."""
    places = [(home, replace(spec, namespaces=[namespace or "*"]))]
    places = places if namespace is None or spec.services else [(namespace, spec), *places]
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


class _Gathering:
    def __init__(self) -> None:
        self._parts: dict[str, dict[int, str]] = {}
        self.reports: dict[str, Report] = {}
        self.heard_at = time.monotonic()

    def add(self, document: Json) -> None:
        answer = from_json(document, HistoryAnswer)
        node, self.heard_at = answer.spec.node_name, time.monotonic()
        parts = self._parts.setdefault(node, {})
        parts[answer.spec.part] = answer.status.data
        if len(parts) == answer.spec.parts:
            try:
                self.reports[node] = replace(from_parts([parts[number] for number in sorted(parts)]), node=node)
            except Unreadable as error:
                self.reports[node] = Report(node, problem=f"its answer cannot be read: {error}")
            del self._parts[node]


def _gather(client: Client, request: Identity, nodes: Collection[str] | None, patience: float) -> Answers:
    """Without the nodes' names, the operator tells their number."""
    found, selector, version = _Gathering(), f"{REQUEST_LABEL}={request.uid}", ""
    expected: int | None = None
    for page, documents in client.streamed_pages(HISTORY_ANSWER, request.namespace, labelSelector=selector):
        for document in documents:
            found.add(document)
        version = page["metadata"]["resourceVersion"]

    def is_complete() -> bool:
        return len(found.reports) >= (expected or float("inf")) if nodes is None else found.reports.keys() >= set(nodes)

    while not is_complete() and time.monotonic() - found.heard_at < patience:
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
        return Answers(reports, [], None if expected is None else max(0, expected - len(reports)))
    return Answers(reports, sorted(set(nodes) - found.reports.keys()))


def _operators_answer(client: Client, request: Identity, deadline: float) -> placements.Placements | None:
    while True:
        selector = f"{PLACEMENTS_LABEL}={request.uid}"
        for document in client.items(HISTORY_ANSWER, request.namespace, labelSelector=selector):
            answer = from_json(document, HistoryAnswer)
            if not answer.spec.node_name:  # which no sidecar may write
                with suppress(Unreadable):
                    return placements.decode(answer.status.data)
        if time.monotonic() >= deadline:
            return None
        time.sleep(0.5)


def ask(
    client: Client, spec: HistorySpec, namespace: str | None, home: str, nodes: Collection[str] | None, patience: float
) -> Answers:
    """`nodes` are those to wait for."""
    request = _create(client, spec, namespace, home)
    deadline = time.monotonic() + _OPERATOR_SECONDS
    try:
        answers = _gather(client, request, nodes, patience)
        if spec.placements:
            answers.record = _operators_answer(client, request, deadline)
            answers.record_is_missing = answers.record is None
        return answers
    finally:
        with suppress(ApiError):  # or else the operator removes it
            client.delete(HISTORY_REQUEST, request.name, request.namespace, request.uid)
