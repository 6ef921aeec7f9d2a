"""Answers HistoryRequests. A request's namespace is all that confines a team to its own pods.

Any tenant can make every node write, so each namespace is rate-limited. A request is charged for the writes that it
causes in the whole cluster, or for this node's time, whichever costs more. A namespace that is over its limit is refused.
Refusals are writes too, so they have a second limit of the same size, beyond which a request is ignored.
"""

import logging
import math
import random
import time
from collections.abc import Callable
from functools import partial

from podthaw.api.history import HISTORY_REQUEST_SECONDS, REQUEST_LABEL, AnswerSpec, AnswerStatus, HistoryRequest
from podthaw.api.kinds import HISTORY_ANSWER, HISTORY_REQUEST, NAMESPACES
from podthaw.api.record import Identity, Json, digest, fit_name, from_json, parse_time
from podthaw.api.usage import PodUsage, UsageSpec
from podthaw.history.codec import report_to_parts
from podthaw.history.model import NodeHistory
from podthaw.kube.client import ApiError
from podthaw.kube.watch import WatchCache
from podthaw.text import clip
from podthaw_sidecar.context import SidecarContext
from podthaw_sidecar.history.captures import Captures
from podthaw_sidecar.history.query import HistoryQuery, read_history
from podthaw_sidecar.history.recorder import Recorder
from podthaw_sidecar.history.writer import HistoryUnavailable
from podthaw_sidecar.pods import LocalPods
from podthaw_sidecar.publish.pods import published_usage

log = logging.getLogger(__name__)

_QUERY_TIMEOUT_SECONDS = 25
_MAX_TEXT_LENGTH = 64  # of a time or a namespace's name
_ANSWERS_PER_SECOND = 200  # in the whole cluster, to one request
# The rate limit of one namespace.
_WRITES_PER_SECOND = 20  # in the whole cluster
_TIME_SHARE = 0.1  # of this node's time
_BURST_SECONDS = 600  # so many seconds' worth may be used at once


class _RateLimit:
    """For each namespace, the monotonic time by which the cost of its requests so far is paid off."""

    def __init__(self) -> None:
        self._paid_until: dict[str | None, float] = {}

    def wait_seconds(self, namespace: str | None, now: float) -> int:
        """How long the namespace must wait. It is within its limit if this is 0."""
        return max(0, math.ceil(self._paid_until.get(namespace, now) - now - _BURST_SECONDS))

    def charge(self, namespace: str | None, seconds: float, now: float) -> None:
        self._paid_until[namespace] = max(now, self._paid_until.get(namespace, now)) + min(seconds, _BURST_SECONDS)

    def forget_paid(self, now: float) -> None:
        self._paid_until = {namespace: at for namespace, at in self._paid_until.items() if at > now}


class HistoryResponder:
    def __init__(
        self, context: SidecarContext, pods: LocalPods, recorder: Recorder | None, wake: Callable[[], None]
    ) -> None:
        self._context, self._pods, self._recorder = context, pods, recorder
        self._done: set[str] = set()  # the UIDs of the requests that were answered
        self._captures = Captures(context)
        self._answer_limit = _RateLimit()
        self._refusal_limit = _RateLimit()
        self.cache = WatchCache(context.client, HISTORY_REQUEST, self._for_this_node, lambda *_: wake())

    def _for_this_node(self, document: Json) -> HistoryRequest | None:
        request = from_json(document, HistoryRequest)
        spec = request.spec
        node = self._context.node
        if spec.node_names and node not in spec.node_names:
            return None
        if spec.capture and (spec.node_names != [node] or request.metadata.namespace != self._context.client.home):
            return None
        # Every sidecar caches every tenant's requests, so their size is bounded. Clipping makes no invalid value valid.
        spec.node_names = [node] * len(spec.node_names)  # only their number is used
        spec.since = spec.since and clip(spec.since, _MAX_TEXT_LENGTH)
        spec.until = spec.until and clip(spec.until, _MAX_TEXT_LENGTH)
        spec.namespaces = [clip(name, _MAX_TEXT_LENGTH) for name in spec.namespaces]
        return request

    def step(self) -> None:
        context = self._context
        pending = sorted(self.cache.values(), key=lambda request: request.metadata.creation_timestamp or "")
        self._done &= {request.metadata.uid for request in pending}
        self._answer_limit.forget_paid(time.monotonic())
        self._refusal_limit.forget_paid(time.monotonic())
        if not (self._pods.cache.listed and context.configured):
            return
        for request in pending:
            metadata = request.metadata
            is_old = context.client.now() - parse_time(metadata.creation_timestamp or "") > HISTORY_REQUEST_SECONDS
            if metadata.uid in self._done or is_old:
                continue
            if request.spec.capture:
                self._done.add(metadata.uid)
                self._captures.begin(request, partial(self._write_part, metadata))
                continue
            nodes = len(request.spec.node_names) or context.settings.sidecars
            if (report := self._rate_limited_report(request, nodes)) is None:
                continue
            time.sleep(random.uniform(0, nodes / _ANSWERS_PER_SECOND))
            self._write(metadata, report_to_parts(report))
            self._done.add(metadata.uid)

    def _rate_limited_report(self, request: HistoryRequest, nodes: int) -> NodeHistory | None:
        """The answer, a refusal, or None to ignore the request. A refusal does not lengthen the wait that it names."""
        namespace = request.metadata.namespace
        now = time.monotonic()
        write_cost = nodes / _WRITES_PER_SECOND
        wait = self._answer_limit.wait_seconds(namespace, now)
        if not wait:
            report = self._report(request)
            time_cost = (time.monotonic() - now) / _TIME_SHARE
            self._answer_limit.charge(namespace, max(write_cost, time_cost), now)
            return report
        if self._refusal_limit.wait_seconds(namespace, now):
            return None
        self._refusal_limit.charge(namespace, write_cost, now)
        return NodeHistory(self._context.node, problem=f"this namespace has asked too often: try again in {wait} s")

    def _query(self, request: HistoryRequest) -> HistoryQuery:
        spec = request.spec
        client = self._context.client
        own = request.metadata.namespace
        is_privileged = own == client.home  # whoever may create objects there is root on every node
        asked = spec.namespaces[0] if is_privileged and spec.namespaces else own
        since = parse_time(spec.since) if spec.since else client.now()
        if spec.since and not is_privileged:  # an earlier namespace of the same name may have been another team's
            namespace = client.get(NAMESPACES, own or "")
            since = max(since, parse_time(namespace["metadata"]["creationTimestamp"]) if namespace else client.now())
        until = parse_time(spec.until) if spec.until else client.now() + 5
        return HistoryQuery(
            int(since),
            int(until),
            namespace=None if asked == "*" else asked,
            points=spec.points,
            pod_name=spec.pod_name,
            workload=spec.workload,
            percentiles=spec.percentiles,
            services=spec.services and is_privileged,
            step_seconds=spec.step_seconds,
        )

    def _report(self, request: HistoryRequest) -> NodeHistory:
        node = self._context.node
        try:
            query = self._query(request)
        except (ValueError, OverflowError):
            return NodeHistory(node, problem="the request's times are not in RFC 3339")
        try:
            report = self._past(query) if request.spec.since else NodeHistory(node)
        except HistoryUnavailable as error:
            report = NodeHistory(node, problem=str(error))
        if request.spec.current:
            report.current = self._current(query)
        return report

    def _past(self, query: HistoryQuery) -> NodeHistory:
        if self._recorder is None:
            raise HistoryUnavailable("the sidecar was given no folder for it")
        if self._context.sampler.stalled:
            raise HistoryUnavailable("the sidecar has stopped sampling")
        self._recorder.record()
        if self._recorder.clock.doubted_since is not None:  # the query's times would find nothing
            raise HistoryUnavailable("the API server's clock has jumped: run podthaw status")
        return self._recorder.writer.ask(
            lambda store: read_history(store, query, self._context.node), _QUERY_TIMEOUT_SECONDS
        )

    def _current(self, query: HistoryQuery) -> list[PodUsage]:
        context = self._context
        if context.sampler.stalled:
            return []
        view = context.sampler.view
        usages = []
        for uid, pod in self._pods.by_cgroup.items():
            metadata = pod.metadata
            is_asked = query.namespace in (None, metadata.namespace) and query.pod_name in (None, metadata.name)
            if is_asked and uid in view.pods and (history := view.history(uid)):
                spec = UsageSpec(metadata.uid, context.node, pod.workload)
                identity = Identity(metadata.name, namespace=metadata.namespace)
                usages.append(PodUsage(identity, spec, published_usage(context, history, pod)))
        return usages

    def _write_part(self, request: Identity, number: int, parts: int, status: AnswerStatus) -> bool:
        context = self._context
        metadata = {
            "name": fit_name(request.name, f"{digest(f'{request.uid}{context.node}')}-{number}"),
            "namespace": request.namespace,
            "labels": {REQUEST_LABEL: request.uid},
            "ownerReferences": [HISTORY_REQUEST.reference(request.name, request.uid)],
        }
        spec = AnswerSpec(context.node, number, parts)
        document = HISTORY_ANSWER.document(metadata, spec=spec, status=status)
        return context.client.create(HISTORY_ANSWER, document) is not None

    def _write(self, request: Identity, parts: list[str]) -> None:
        try:
            for number, data in enumerate(parts, 1):
                self._write_part(request, number, len(parts), AnswerStatus(data))
        except ApiError as error:
            if not error.about_one_object:
                raise
            log.info("Cannot answer the HistoryRequest %s: %s", request.name, error)
