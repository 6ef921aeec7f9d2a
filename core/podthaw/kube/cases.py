"""Reads what a Case needs from the API, as far as the reader's rights go."""

from collections.abc import Iterator
from contextlib import contextmanager

from podthaw.api.kinds import NAMESPACES, NODE, POD
from podthaw.api.pods import Event, Node, Pod, pod_of
from podthaw.api.record import from_json
from podthaw.api.stuck import StuckSpec
from podthaw.kube.client import ApiError, Client
from podthaw.kube.events import termination_events
from podthaw.rules.stuck.case import NodeState


@contextmanager
def _if_allowed() -> Iterator[None]:
    try:
        yield
    except ApiError as error:
        if error.status != 403:
            raise


def read_node_state(client: Client, name: str | None) -> NodeState:
    if name is not None:
        with _if_allowed():
            node = client.get(NODE, name)
            return NodeState.of(None if node is None else from_json(node, Node).ready)
    return NodeState.UNKNOWN


def read_events(client: Client, pod: Pod) -> list[Event]:
    with _if_allowed():
        return termination_events(client, pod.metadata.namespace, pod.metadata.uid)
    return []


def read_namespace_annotations(client: Client, pod: Pod) -> dict[str, str]:
    """A refusal is not passed over: the namespace may have opted out."""
    namespace = client.get(NAMESPACES, pod.metadata.namespace or "") or {"metadata": {}}
    return dict(namespace["metadata"].get("annotations", {}))


def read_pod(client: Client, spec: StuckSpec) -> Pod | None:
    """The pod that a StuckPod is about, and never a successor of the same name."""
    document = client.get(POD, spec.pod_name, spec.namespace) if spec.namespace else None
    return pod_of(document) if document and document["metadata"]["uid"] == spec.pod_uid else None
