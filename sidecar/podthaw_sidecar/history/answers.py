"""Answers HistoryRequests. A request's namespace is all that keeps a team to its own pods."""

import logging
import math
import random
import time
from collections.abc import Callable

from podthaw.api.history import REQUEST_LABEL, REQUEST_SECONDS, AnswerSpec, AnswerStatus, HistoryRequest
from podthaw.api.kinds import HISTORY_ANSWER, HISTORY_REQUEST, NAMESPACES
from podthaw.api.record import Identity, Json, digest, fit_name, from_json, parse_time
from podthaw.api.usage import PodUsage, UsageSpec
from podthaw.history.codec import to_parts
from podthaw.history.model import Report
from podthaw.kube.client import ApiError
from podthaw.kube.watch import WatchCache
from podthaw.text import clip
from podthaw_sidecar.context import Context
from podthaw_sidecar.history.query import Question, read
from podthaw_sidecar.history.recorder import Recorder
from podthaw_sidecar.history.writer import Unavailable
from podthaw_sidecar.pods import LocalPods
from podthaw_sidecar.publish.pods import published_usage

log = logging.getLogger(__name__)

_STORE_SECONDS = 25
_LONGEST_TEXT = 64  # of a time or a namespace's name
_ANSWERS_PER_SECOND = 200  # in the whole cluster, to one request
# What one namespace may cause in the long run: writes in the whole cluster, and this node's time.
_WRITES_PER_SECOND, _TIME_SHARE = 20, 0.1
_CREDIT_SECONDS = 600  # so much of that may be used at once. Beyond it a request is refused
# Refusals are writes too. They have a second account of the same size, beyond which a request is ignored.


class Answers:
    def __init__(self, context: Context, pods: LocalPods, recorder: Recorder | None, wake: Callable[[], None]) -> None:
        self._context, self._pods, self._recorder = context, pods, recorder
        self._done: set[str] = set()
        self._paid_until: dict[str | None, float] = {}  # by namespace
        self._refusals_paid_until: dict[str | None, float] = {}
        self.cache = WatchCache(context.client, HISTORY_REQUEST, self._for_this_node, lambda *_: wake())

    def _for_this_node(self, document: Json) -> HistoryRequest | None:
        request = from_json(document, HistoryRequest)
        spec, node = request.spec, self._context.node
        if spec.node_names and node not in spec.node_names:
            return None
        # Any tenant can make a request, and every sidecar holds it. A text that is cut was invalid, and stays so.
        spec.node_names = [node] * len(spec.node_names)  # only their number is used
        spec.since = spec.since and clip(spec.since, _LONGEST_TEXT)
        spec.until = spec.until and clip(spec.until, _LONGEST_TEXT)
        spec.namespaces = [clip(name, _LONGEST_TEXT) for name in spec.namespaces]
        return request

    def step(self) -> None:
        context = self._context
        pending = sorted(self.cache.values(), key=lambda request: request.metadata.creation_timestamp or "")
        self._done &= {request.metadata.uid for request in pending}
        for account in (self._paid_until, self._refusals_paid_until):
            for namespace in [namespace for namespace, at in account.items() if at <= time.monotonic()]:
                del account[namespace]
        for request in pending if self._pods.cache.listed and context.configured else ():
            metadata = request.metadata
            is_old = context.client.now() - parse_time(metadata.creation_timestamp or "") > REQUEST_SECONDS
            if metadata.uid in self._done or is_old:
                continue
            nodes = len(request.spec.node_names) or context.settings.sidecars
            if (report := self._charged_report(request, nodes)) is None:
                continue
            time.sleep(random.uniform(0, nodes / _ANSWERS_PER_SECOND))
            self._write(metadata, to_parts(report))
            self._done.add(metadata.uid)

    def _charged_report(self, request: HistoryRequest, nodes: int) -> Report | None:
        """The answer, a refusal, or None to ignore it. A refusal does not lengthen the wait that it names."""
        namespace, now = request.metadata.namespace, time.monotonic()
        paid_until = max(now, self._paid_until.get(namespace, now))
        wait = math.ceil(paid_until - now - _CREDIT_SECONDS)
        if wait <= 0:
            report = self._report(request)
            cost = max(nodes / _WRITES_PER_SECOND, (time.monotonic() - now) / _TIME_SHARE)
            self._paid_until[namespace] = paid_until + min(cost, _CREDIT_SECONDS)
            return report
        paid_until = max(now, self._refusals_paid_until.get(namespace, now))
        if paid_until > now + _CREDIT_SECONDS:
            return None
        self._refusals_paid_until[namespace] = paid_until + min(nodes / _WRITES_PER_SECOND, _CREDIT_SECONDS)
        return Report(self._context.node, problem=f"this namespace has asked too often: try again in {wait} s")

    def _question(self, request: HistoryRequest) -> Question:
        spec, client, own = request.spec, self._context.client, request.metadata.namespace
        is_privileged = own == client.home  # whoever may create objects there is root on every node
        asked = spec.namespaces[0] if is_privileged and spec.namespaces else own
        since = parse_time(spec.since) if spec.since else client.now()
        if spec.since and not is_privileged:  # an earlier namespace of the same name may have been another team's
            namespace = client.get(NAMESPACES, own or "")
            since = max(since, parse_time(namespace["metadata"]["creationTimestamp"]) if namespace else client.now())
        until = parse_time(spec.until) if spec.until else client.now() + 5
        details = spec.points, spec.pod_name, spec.workload, spec.percentiles, spec.services and is_privileged
        return Question(int(since), int(until), None if asked == "*" else asked, *details, spec.step_seconds)

    def _report(self, request: HistoryRequest) -> Report:
        node = self._context.node
        try:
            question = self._question(request)
        except (ValueError, OverflowError):
            return Report(node, problem="the request's times are not in RFC 3339")
        try:
            report = self._past(question) if request.spec.since else Report(node)
        except Unavailable as error:
            report = Report(node, problem=str(error))
        if request.spec.current:
            report.current = self._current(question)
        return report

    def _past(self, question: Question) -> Report:
        if self._recorder is None:
            raise Unavailable("the sidecar was given no folder for it")
        if self._context.sampler.stalled:
            raise Unavailable("the sidecar has stopped sampling")
        self._recorder.record()
        if self._recorder.clock.doubted_since is not None:  # the question's times would find nothing
            raise Unavailable("the API server's clock has jumped: run podthaw status")
        return self._recorder.keeper.ask(lambda store: read(store, question, self._context.node), _STORE_SECONDS)

    def _current(self, question: Question) -> list[PodUsage]:
        context, view, usages = self._context, self._context.sampler.view, []
        for uid, pod in () if context.sampler.stalled else self._pods.by_cgroup.items():
            metadata = pod.metadata
            is_asked = question.namespace in (None, metadata.namespace) and question.pod_name in (None, metadata.name)
            if is_asked and uid in view.pods and (history := view.history(uid)):
                spec = UsageSpec(metadata.uid, context.node, pod.workload)
                identity = Identity(metadata.name, namespace=metadata.namespace)
                usages.append(PodUsage(identity, spec, published_usage(context, history, pod)))
        return usages

    def _write(self, request: Identity, parts: list[str]) -> None:
        context = self._context
        for number, data in enumerate(parts, 1):
            metadata = {
                "name": fit_name(request.name, f"{digest(f'{request.uid}{context.node}')}-{number}"),
                "namespace": request.namespace,
                "labels": {REQUEST_LABEL: request.uid},
                "ownerReferences": [HISTORY_REQUEST.reference(request.name, request.uid)],
            }
            spec = AnswerSpec(context.node, number, len(parts))
            try:
                context.client.create(
                    HISTORY_ANSWER, HISTORY_ANSWER.document(metadata, spec=spec, status=AnswerStatus(data))
                )
            except ApiError as error:
                if not error.about_one_object:
                    raise
                log.info("Cannot answer the HistoryRequest %s: %s", request.name, error)
                return
