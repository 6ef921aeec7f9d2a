"""Collects from the API server, as far as the reader's rights go."""

import time
from bisect import insort
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from contextlib import suppress
from itertools import islice
from typing import Any, TypeVar, cast

import msgspec

from podthaw.api.evidence import Quote
from podthaw.api.kinds import CONFIG_MAP, EVENT, NAMESPACES, NODE, NODE_USAGE, POD, SECRET, SNAPSHOT, Kind
from podthaw.api.record import SICK_LABEL, Json, format_time, from_json
from podthaw.api.stuck import StuckSpec
from podthaw.api.usage import NodeStatus, NodeUsage, PodSnapshot
from podthaw.bundle.case import is_by_admission, tells_of_starting, tells_of_stopping
from podthaw.bundle.container_logs import MAX_HEAD_BYTES, MAX_READ_LINES, MAX_TAIL_BYTES, log_lines
from podthaw.bundle.index import EventIndex
from podthaw.bundle.model import (
    ApiFacts,
    DryRun,
    Get,
    GetNodeUsage,
    ListAll,
    ListEvents,
    ListEventsWithReason,
    ListNodeUsages,
    ListPlugins,
    ListRemaining,
    ListSnapshots,
    NodeState,
    NodeSummary,
    ObjectReader,
    Query,
    ReadLog,
    Subject,
)
from podthaw.bundle.related import RelatedObjects, is_plugin
from podthaw.bundle.snapshots import checked_node_status, checked_snapshot
from podthaw.history.endings import REASON_LABEL
from podthaw.kube.client import ApiError, Client, if_allowed
from podthaw.kube.nodes import Node
from podthaw.kube.objects import ApiObject, Event, in_core_terms
from podthaw.kube.pods import Pod, pod_of
from podthaw.kube.records import RECORDS, object_of
from podthaw.masking import clip_before_masking
from podthaw.quotes import quote
from podthaw.reading import DENIED, NO_PODTHAW, NOT_WORTH_TELLING, Reading, Unread, unread_among

T = TypeVar("T")

_CACHE_SECONDS = 15  # a crowd of stuck pods asks for the same namespace and the same node
_MAX_REMAINING = 20
_MAX_EVENTS = 100  # of each sort, for one pod
_LOG_TIMEOUT = 5
_DRY_RUN_TIMEOUT = 35  # a webhook may take 30 s
_SLOW_DRY_RUN_SECONDS = 1
_ALL_SLOW_DRY_RUNS_SECONDS = 20


def _why(error: ApiError) -> str:
    if error.status == 403:
        return DENIED
    return f"HTTP {error.status}" if error.status else "no answer"


def worth_a_dry_run(pod: Pod) -> bool:
    """The kubelet reports the pod as finished before its last delete."""
    return pod.deadline is not None and (pod.finished or not pod.spec.node_name)


def _send_dry_run(client: Client, pod: Pod, removes_finalizers: bool) -> None:
    path, uid = POD.path(pod.metadata.name, pod.metadata.namespace), pod.metadata.uid
    if removes_finalizers:
        patch = {"metadata": {"uid": uid, "finalizers": None}}
        client.slow_request("PATCH", path, patch, "application/merge-patch+json", _DRY_RUN_TIMEOUT, dryRun="All")
    else:
        # A delete that has a body takes its options from there, and ignores the query.
        options = {"dryRun": ["All"], "gracePeriodSeconds": 0, "preconditions": {"uid": uid}}
        client.slow_request("DELETE", path, options, "application/json", _DRY_RUN_TIMEOUT, dryRun="All")


def dry_run(client: Client, pod: Pod) -> Reading[DryRun]:
    """Asks whether admission would let a terminating pod's object go. Nothing is changed."""
    removes_finalizers = bool(pod.metadata.finalizers) and pod.metadata.deletion_grace_period_seconds == 0
    try:
        _send_dry_run(client, pod, removes_finalizers)
    except ApiError as error:
        if is_by_admission(str(error)):
            return DryRun(removes_finalizers, quote("", str(error)).text, format_time(client.now()))
        if error.status in (404, 409):  # the pod has gone or changed meanwhile
            return NOT_WORTH_TELLING
        return Unread("admission, by a dry run", _why(error))
    return DryRun(removes_finalizers)


def with_dry_run(facts: ApiFacts, answer: Reading[DryRun]) -> ApiFacts:
    if isinstance(answer, Unread):
        return msgspec.structs.replace(facts, unasked=[*facts.unasked, *unread_among([answer])])
    return msgspec.structs.replace(facts, dry_run=answer)


def event_of(document: Json) -> Event:
    fields = in_core_terms(document)
    for name in ("reason", "message"):
        fields[name] = clip_before_masking(fields[name])
    return from_json(fields, Event)


def events_of(client: Client, pod: Pod) -> list[Event]:
    """The pod's newest Events, oldest first, without podthaw's own."""
    # Each sort has its own limit, so that a flood of other Events cannot push out a failure to stop.
    by_sort: dict[tuple[bool, bool], list[Event]] = defaultdict(list)
    for document in client.items(EVENT, pod.metadata.namespace, fieldSelector=f"involvedObject.uid={pod.metadata.uid}"):
        if document.get("source", {}).get("component", "").startswith("podthaw"):
            continue
        event = event_of(document)
        is_of_stopping = tells_of_stopping(event)
        newest = by_sort[is_of_stopping, tells_of_starting(event) and not is_of_stopping]
        insort(newest, event, key=lambda event: event.last_seen)
        del newest[:-_MAX_EVENTS]
    return sorted((event for sort in sorted(by_sort) for event in by_sort[sort]), key=lambda event: event.last_seen)


def related_facts(pod: Pod, events: list[Event], reader: ObjectReader) -> ApiFacts:
    return RelatedObjects(pod, reader).facts(stopping_fails=any(map(tells_of_stopping, events)))


def annotations_of_namespace(client: Client, name: str | None) -> dict[str, str]:
    """A refusal is not passed over: the namespace may have opted out."""
    namespace = client.get(NAMESPACES, name) if name else None
    return dict(namespace["metadata"].get("annotations", {})) if namespace else {}


def read_pod(client: Client, spec: StuckSpec) -> Pod | None:
    """The pod that a StuckPod is about, and never a successor of the same name."""
    document = client.get(POD, spec.pod_name, spec.namespace) if spec.namespace else None
    return pod_of(document) if document and document["metadata"]["uid"] == spec.pod_uid else None


def _record_of(document: Json, kind: Kind) -> ApiObject | Pod:
    # An answer that holds only metadata names the group of PartialObjectMetadata.
    return pod_of(document) if kind == POD else object_of(document | {"apiVersion": kind.api_version}, kind.name)


def _share_fields(record: msgspec.Struct, other: msgspec.Struct) -> None:
    for name in record.__struct_fields__:
        if getattr(record, name) == (value := getattr(other, name)):
            setattr(record, name, value)


def _sharing_equal_parts(pods: Iterable[Pod]) -> Iterator[Pod]:
    """A list has replicas next to each other. They take far less memory if they share what they have in common."""
    previous = None
    for pod in pods:
        if previous:
            for container, other in zip(pod.spec.all_containers, previous.spec.all_containers, strict=False):
                _share_fields(container, other)
            _share_fields(pod.spec, previous.spec)
            _share_fields(pod.metadata, previous.metadata)
        yield pod
        previous = pod


class _Resource(Kind):
    """A kind whose plural is given, since only discovery knows a custom one's."""

    @property
    def plural(self) -> str:
        return self.name


class ApiReader:
    """An ObjectReader and a PodReader. A lost connection or login raises ApiError."""

    def __init__(self, client: Client) -> None:
        self._client = client
        self._cache: dict[Hashable, Any] = {}
        self._cache_expires_at = 0.0
        self._slow_dry_run_seconds = 0.0

    def _cached(self, key: Hashable, read: Callable[[], T]) -> T:
        if time.monotonic() > self._cache_expires_at:
            self._cache = {}
            self._cache_expires_at = time.monotonic() + _CACHE_SECONDS
        cache = self._cache  # another thread may replace it meanwhile
        if key not in cache:
            cache[key] = read()
        return cast(T, cache[key])

    def _get(self, kind: Kind, name: str, namespace: str | None) -> ApiObject | Pod | None:
        read = self._client.get_metadata if kind == CONFIG_MAP else self._client.get
        document = read(kind, name, namespace)
        return None if document is None else _record_of(document, kind)

    def _list(self, query: ListAll) -> Sequence[ApiObject | Pod | Event]:
        kind, namespace = query.kind, query.namespace
        selectors = {
            "labelSelector": str(query.selector) or None,
            "fieldSelector": query.node and f"spec.nodeName={query.node}",
        }
        if kind == POD:
            return list(_sharing_equal_parts(self._client.records(POD, Pod, namespace, **selectors)))
        if kind == EVENT:
            return list(map(event_of, self._client.records(EVENT, dict, namespace)))
        if kind == CONFIG_MAP:
            return [_record_of(document, kind) for document in self._client.items(kind, namespace, True, **selectors)]
        listed = list(self._client.records(kind, RECORDS[kind.name], namespace, **selectors))
        for found in listed:  # the items of a list do not name their kind
            found.kind, found.api_version = kind.name, kind.api_version
        return listed

    def _events(self, subject: Subject) -> list[Event]:
        fields = f"involvedObject.kind={subject.kind},involvedObject.name={subject.name}"
        documents = self._client.items(EVENT, subject.namespace or "default", fieldSelector=fields)
        return EventIndex(map(event_of, documents)).about(subject)

    def _log(self, query: ReadLog) -> Reading[list[Quote]]:
        try:
            text = self._client.get_text(
                f"{POD.path(query.pod, query.namespace)}/log",
                _LOG_TIMEOUT,
                container=query.container,
                previous=str(query.previous).lower(),
                timestamps="true",
                tailLines=None if query.from_start else MAX_READ_LINES,
                limitBytes=MAX_HEAD_BYTES if query.from_start else MAX_TAIL_BYTES,
            )
        except ApiError as error:  # a kubelet that does not answer must not end the whole question
            return Unread(str(query), _why(error))
        return log_lines(text, query.from_start)

    def _plugins(self, node: str) -> list[Pod]:
        # From the API server's cache, which has an index by node. Its store has none.
        documents = self._client.items(POD, fieldSelector=f"spec.nodeName={node}", resourceVersion="0", limit=None)
        return list(filter(is_plugin, map(pod_of, documents)))

    def _remaining(self, resource: str, group: str, namespace: str) -> list[ApiObject]:
        client = self._client
        version = client.request("GET", f"/apis/{group}")["preferredVersion"]["groupVersion"] if group else "v1"
        served = client.request("GET", f"/apis/{version}" if group else "/api/v1")["resources"]
        kind = next((entry["kind"] for entry in served if entry["name"] == resource), resource)
        documents = client.items(_Resource(version, resource), namespace, True, limit=_MAX_REMAINING)
        return [
            from_json({"metadata": document["metadata"], "kind": kind}, ApiObject)
            for document in islice(documents, _MAX_REMAINING)
        ]

    def _snapshots(self, query: ListSnapshots) -> Reading[list[PodSnapshot]]:
        found = []
        try:
            for text in self._client.raw_items(
                SNAPSHOT, query.namespace, labelSelector=f"{REASON_LABEL}={query.reason}"
            ):
                with suppress(msgspec.ValidationError):  # one that podthaw did not write must not hide the others
                    found.append(checked_snapshot(msgspec.json.decode(text, type=PodSnapshot)))
        except ApiError as error:
            if error.status != 404:
                raise
            return Unread(str(query), NO_PODTHAW)
        return found

    def _node_usages(self, query: Query[Any], **selectors: object) -> Reading[dict[str, NodeStatus]]:
        found = {}
        try:
            for text in self._client.raw_items(NODE_USAGE, None, **selectors):
                with suppress(msgspec.ValidationError):  # that node then counts as one with no report
                    usage = msgspec.json.decode(text, type=NodeUsage)
                    found[usage.metadata.name] = checked_node_status(usage.status)
        except ApiError as error:
            if error.status != 404:
                raise
            return Unread(str(query), NO_PODTHAW)
        return found

    def _node_usage(self, query: GetNodeUsage) -> Reading[NodeStatus | None]:
        """By a list, whose 404 tells a missing CRD from a missing object."""
        found = self._node_usages(query, fieldSelector=f"metadata.name={query.node}")
        return found if isinstance(found, Unread) else found.get(query.node)

    def _answer(self, query: Query[Any]) -> object:
        match query:
            case Get(kind) | ListAll(kind) if kind == SECRET:
                return NOT_WORTH_TELLING  # even its metadata can hold its values, in an annotation of kubectl
            case Get(kind, name, namespace):
                return self._cached(query, lambda: self._get(kind, name, namespace))
            case ListAll():
                return self._list(query)
            case ListEvents(subject):
                return self._events(subject)
            case ListEventsWithReason(reason, namespace):
                documents = self._client.items(EVENT, namespace, fieldSelector=f"reason={reason}")
                return sorted(map(event_of, documents), key=lambda event: event.last_seen)
            case ReadLog():
                return self._log(query)
            case ListPlugins(node):
                return self._cached(query, lambda: self._plugins(node))
            case ListRemaining(resource, group, namespace):
                return self._remaining(resource, group, namespace)
            case ListSnapshots():
                return self._snapshots(query)
            case GetNodeUsage():
                return self._node_usage(query)
            case ListNodeUsages(only_sick):
                return self._node_usages(query, labelSelector=SICK_LABEL if only_sick else None)
        raise TypeError(query)

    def read(self, query: Query[T]) -> Reading[T]:
        try:
            return cast(T, self._answer(query))
        except ApiError as error:
            if error.status in (0, 401):
                raise
            return Unread(str(query), _why(error))
        except msgspec.ValidationError as error:
            return Unread(str(query), str(error))

    def node(self, name: str | None) -> Reading[NodeSummary]:
        def read(name: str) -> NodeSummary:
            document = self._client.get(NODE, name)
            return NodeSummary(NodeState.GONE) if document is None else NodeSummary.of(from_json(document, Node))

        if name is None:
            return NodeSummary()
        return if_allowed(lambda: read(name)) or Unread(f"the Node {name}", DENIED)

    def events(self, pod: Pod) -> Reading[list[Event]]:
        events = if_allowed(lambda: events_of(self._client, pod))
        return Unread(f"the Events of {pod.full_name}", DENIED) if events is None else events

    def facts(self, pod: Pod, events: list[Event]) -> ApiFacts:
        """With the dry run, so the caller must be able to wait for a slow webhook."""
        facts = related_facts(pod, events, self)
        return with_dry_run(facts, self._dry_run(pod)) if worth_a_dry_run(pod) else facts

    def _dry_run(self, pod: Pod) -> Reading[DryRun]:
        """Gives up after a few slow ones. A webhook that hangs would otherwise cost its timeout for each pod."""
        if self._slow_dry_run_seconds > _ALL_SLOW_DRY_RUNS_SECONDS:
            return Unread("admission, which was slow to answer for other pods")
        began = time.monotonic()
        answer = self._cached(("dry run", pod.metadata.uid), lambda: dry_run(self._client, pod))
        if (seconds := time.monotonic() - began) > _SLOW_DRY_RUN_SECONDS:
            self._slow_dry_run_seconds += seconds
        return answer
