"""Fetches a packed recording from a node's sidecar: through `kubectl exec`, or else through the API server.

Exec has no limit on size and leaves nothing in etcd, but needs a working kubelet and runtime. The other way is a
HistoryRequest in podthaw's namespace, which an admission policy allows only to those who may exec there, or who have
the role podthaw-capture. Viewers of that namespace can read the answer on its way, so exec comes first for those who may.
"""

import base64
import time
from collections.abc import Iterator
from contextlib import suppress

from podthaw.api.history import (
    HISTORY_REQUEST_SECONDS,
    REQUEST_LABEL,
    CaptureSpec,
    HistoryAnswer,
    HistoryRequest,
    HistorySpec,
)
from podthaw.api.kinds import HISTORY_ANSWER, HISTORY_REQUEST, NODE_USAGE, POD
from podthaw.api.node_health import KUBELET_UNHEALTHY, RUNTIME_UNHEALTHY
from podthaw.api.record import GROUP, Identity, from_json
from podthaw.api.usage import NodeUsage
from podthaw.errors import UnusableInput
from podthaw.kube.client import ApiError, Client, if_allowed, is_allowed
from podthaw_cli.backends.cluster import Cluster
from podthaw_cli.backends.installation import kubectl
from podthaw_cli.scope import Scope

ROLE = "podthaw-capture"
_EXEC_START_SECONDS = 10  # an exec hangs, and does not fail, while the runtime does
_EXEC_SLACK_SECONDS = 300
_RECEIPT_SECONDS = 30
_GZIP_IN_BASE64 = "H4sI"
_UPGRADE = "podthaw in this cluster is too old to send a recording through the API server: upgrade it"


def _may(cluster: Cluster, **attributes: str) -> bool:
    """In podthaw's namespace."""
    return is_allowed(cluster.client, namespace=cluster.home, **attributes)


def _may_exec(cluster: Cluster) -> bool:
    return _may(cluster, verb="create", resource=POD.plural, subresource="exec")


def require_the_right(cluster: Cluster) -> None:
    """Only for a clear message: the API server decides again when it is asked for the recording."""
    if not (_may_exec(cluster) or _may(cluster, verb="capture", group=GROUP, resource=HISTORY_REQUEST.plural)):
        raise UnusableInput(
            f"you may not record a whole node: ask for the role {ROLE}, or give -n to record your own namespace"
        )


def why_exec_cannot_work(cluster: Cluster, scope: Scope, node: str, sidecar: str) -> str | None:
    if not _may_exec(cluster):
        return "you may not exec in its sidecar"
    document = if_allowed(lambda: cluster.client.get(NODE_USAGE, node))
    conditions = (
        {condition.type for condition in from_json(document, NodeUsage).status.conditions} if document else set()
    )
    for condition, daemon in ((RUNTIME_UNHEALTHY, "runtime"), (KUBELET_UNHEALTHY, "kubelet")):
        if condition in conditions:
            return f"its {daemon} does not work"
    try:
        kubectl(scope, "exec", "-n", cluster.home, sidecar, "--", "true", purpose="exec", seconds=_EXEC_START_SECONDS)
    except UnusableInput as error:
        return str(error)
    return None


def through_exec(cluster: Cluster, scope: Scope, node: str, sidecar: str, samples: int, interval: float) -> bytes:
    command = ["podthaw", "capture", "-", f"--samples={samples}", f"--interval={interval}"]
    seconds = samples * (interval + 30) + _EXEC_SLACK_SECONDS
    return kubectl(
        scope, "exec", "-n", cluster.home, sidecar, "--", *command, purpose=f"record {node}", seconds=seconds
    )


def _answers(client: Client, request: Identity) -> Iterator[HistoryAnswer | None]:
    """Each answer as it comes, and None every few seconds."""
    selector = f"{REQUEST_LABEL}={request.uid}"
    version = ""
    for page, documents in client.streamed_pages(HISTORY_ANSWER, request.namespace, labelSelector=selector):
        yield from (from_json(document, HistoryAnswer) for document in documents)
        version = page["metadata"]["resourceVersion"]
    while True:
        for event in client.watch(HISTORY_ANSWER, request.namespace, False, version, 2, labelSelector=selector):
            version = event["object"]["metadata"]["resourceVersion"]
            if event["type"] == "ADDED":
                yield from_json(event["object"], HistoryAnswer)
        yield None


def _gather(client: Client, request: Identity, node: str) -> bytes:
    """Raises a ValueError that says why there is no recording."""
    parts: dict[int, str] = {}
    began = time.monotonic()
    for answer in _answers(client, request):
        # Any node's sidecar can write an answer, but admission holds it to its own node's name.
        if answer is None or answer.spec.node_name != node:
            if time.monotonic() - began > (2 * HISTORY_REQUEST_SECONDS if parts else _RECEIPT_SECONDS):
                break
            continue
        if answer.status.problem:
            raise ValueError(answer.status.problem)
        if answer.spec.part == 1 and not answer.status.data.startswith(_GZIP_IN_BASE64):
            raise ValueError(_UPGRADE)
        parts[answer.spec.part] = answer.status.data
        numbers = range(1, answer.spec.parts + 1)
        if numbers and parts.keys() >= set(numbers):
            return b"".join(base64.b64decode(parts[number]) for number in numbers)
    raise ValueError("its sidecar did not finish in time" if parts else "its sidecar does not answer either")


def through_the_api(cluster: Cluster, node: str, samples: int, interval: float) -> bytes:
    client = cluster.client
    spec = HistorySpec(node_names=[node], capture=CaptureSpec(samples, round(1000 * interval)))
    document = HISTORY_REQUEST.document({"generateName": "podthaw-capture-", "namespace": cluster.home}, spec=spec)
    request = from_json(client.request("POST", HISTORY_REQUEST.path(None, cluster.home), document), HistoryRequest)
    try:
        if request.spec.capture is None:  # an older CRD drops the field
            raise ValueError(_UPGRADE)
        return _gather(client, request.metadata, node)
    except ValueError as error:
        raise UnusableInput(f"cannot record {node}: {error}") from error
    finally:
        with suppress(ApiError):  # or else the operator removes it. Its answers go with it
            client.delete(HISTORY_REQUEST, request.metadata.name, cluster.home, request.metadata.uid)
