"""Reads what a Case needs from the API, as far as the reader's rights go."""

from typing import NamedTuple

from podthaw.api.kinds import NAMESPACES, NODE, POD
from podthaw.api.objects import ApiFacts
from podthaw.api.pods import Event, Node, NodeCondition, Pod, pod_of
from podthaw.api.record import from_json
from podthaw.api.stuck import NodeServices, StuckSpec
from podthaw.kube.client import Client
from podthaw.kube.dry_run import worth_a_dry_run
from podthaw.kube.events import termination_events
from podthaw.kube.objects import LiveObjects
from podthaw.kube.rights import if_allowed
from podthaw.rules.chain.facts import read_facts
from podthaw.rules.chain.objects import noting
from podthaw.rules.services import services_by_node_object
from podthaw.rules.stuck.case import NodeState, tells_of_stopping


class NodeFacts(NamedTuple):
    state: NodeState
    troubles: list[NodeCondition] = []  # the conditions that tell of something wrong
    services: NodeServices | None = None


def read_node(client: Client, name: str | None) -> NodeFacts:
    def read(name: str) -> NodeFacts:
        if (document := client.get(NODE, name)) is None:
            return NodeFacts(NodeState.GONE)
        node = from_json(document, Node)
        return NodeFacts(NodeState.of(node.ready), node.troubles, services_by_node_object(node))

    found = None if name is None else if_allowed(lambda: read(name))
    return found or NodeFacts(NodeState.UNKNOWN)


def read_all_facts(objects: LiveObjects, pod: Pod, events: list[Event]) -> ApiFacts:
    """With the dry run, for a caller that can wait for a slow webhook."""
    facts = read_facts(pod, objects, any(map(tells_of_stopping, events)))
    with noting(facts.unasked):
        facts.dry_run = objects.dry_run(pod) if worth_a_dry_run(pod) else None
    return facts


def read_events(client: Client, pod: Pod) -> list[Event]:
    return if_allowed(lambda: termination_events(client, pod.metadata.namespace, pod.metadata.uid)) or []


def read_namespace_annotations(client: Client, pod: Pod) -> dict[str, str]:
    return annotations_of_namespace(client, pod.metadata.namespace)


def annotations_of_namespace(client: Client, name: str | None) -> dict[str, str]:
    """A refusal is not passed over: the namespace may have opted out."""
    namespace = client.get(NAMESPACES, name) if name else None
    return dict(namespace["metadata"].get("annotations", {})) if namespace else {}


def read_pod(client: Client, spec: StuckSpec) -> Pod | None:
    """The pod that a StuckPod is about, and never a successor of the same name."""
    document = client.get(POD, spec.pod_name, spec.namespace) if spec.namespace else None
    return pod_of(document) if document and document["metadata"]["uid"] == spec.pod_uid else None
