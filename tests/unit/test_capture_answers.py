"""Both ends of a capture through the API server. The whole way, with its admission, is in tests/cluster."""

import base64
import gzip
import time
from types import SimpleNamespace

from podthaw.api.history import AnswerSpec, AnswerStatus, CaptureSpec, HistoryRequest, HistorySpec
from podthaw.api.kinds import HISTORY_ANSWER
from podthaw.api.record import Identity, format_time
from podthaw_cli.backends.node_capture import through_the_api
from podthaw_sidecar.history import captures
from podthaw_sidecar.history.answers import HistoryResponder


def test_only_the_named_node_is_believed():
    def answer(node):
        status = AnswerStatus(base64.b64encode(gzip.compress(node.encode())).decode())
        return HISTORY_ANSWER.document({"name": node}, spec=AnswerSpec(node, 1, 1), status=status)

    client = SimpleNamespace(
        request=lambda method, path, document: document | {"metadata": {"name": "c", "uid": "u"}},
        streamed_pages=lambda *_, **__: [({}, [answer("impostor"), answer("node1")])],
        delete=lambda *_: None,
    )
    packed = through_the_api(SimpleNamespace(client=client, home="podthaw-system"), "node1", 1, 1)
    assert gzip.decompress(packed) == b"node1"


def test_a_sidecar_that_restarts_does_not_record_again(monkeypatch):
    """The recording may be what killed it, and the parts of two recordings do not fit together."""
    answers, recordings = {}, []

    def create(kind, document):
        return document if answers.setdefault(document["metadata"]["name"], document) is document else None

    def killed(root, spec):
        recordings.append(spec)
        return b""  # so no part is sent

    monkeypatch.setattr(captures, "_record", killed)
    monkeypatch.setattr(captures, "start_thread", lambda name, run: run())
    client = SimpleNamespace(create=create, now=time.time)
    sampler = SimpleNamespace(tree=SimpleNamespace(prefix="/"))
    context = SimpleNamespace(client=client, node="node1", configured=True, sampler=sampler)
    identity = Identity("c", uid="u", creation_timestamp=format_time(time.time()))
    request = HistoryRequest(identity, HistorySpec(capture=CaptureSpec(1, 100)))
    for _ in range(2):
        responder = HistoryResponder(context, SimpleNamespace(cache=SimpleNamespace(listed=True)), None, list)
        responder.cache = SimpleNamespace(values=lambda: [request])
        responder.step()
    assert len(recordings) == 1 and "restarted" in list(answers.values())[-1]["status"]["problem"]
