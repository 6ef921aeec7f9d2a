"""Tells each HistoryRequest how many answers to expect, and removes one that its command left behind."""

from podthaw.api.history import REQUEST_SECONDS, HistoryRequest, HistoryStatus
from podthaw.api.kinds import HISTORY_REQUEST
from podthaw.api.record import from_json, parse_time
from podthaw.kube.loops import Loop, apart_from_the_others
from podthaw.kube.watch_cache import WatchCache
from podthaw_operator.context import Context


class HistoryRequests:
    def __init__(self, context: Context) -> None:
        self._context = context
        self.loop = Loop("Tending HistoryRequests", self._tend, 30)
        self.cache = WatchCache(context.client, HISTORY_REQUEST, lambda d: from_json(d, HistoryRequest), self.loop.wake)

    def _tend(self) -> None:
        context, client = self._context, self._context.client
        for request in self.cache.values() if context.leading else ():
            name, namespace, uid = request.metadata.name, request.metadata.namespace, request.metadata.uid
            with apart_from_the_others(f"Tending the HistoryRequest {name}"):
                if client.now() - parse_time(request.metadata.creation_timestamp or "") > 2 * REQUEST_SECONDS:
                    client.delete(HISTORY_REQUEST, name, namespace, uid)
                elif request.status.nodes is None and context.sidecars and not request.spec.node_names:
                    identity = {"name": name, "namespace": namespace, "uid": uid}
                    document = HISTORY_REQUEST.document(identity, status=HistoryStatus(context.sidecars))
                    client.apply(HISTORY_REQUEST, document, "status")
