"""Cuts a pod's record down to what the sidecar uses.

The sidecar keeps a record of each pod of its node. A pod's author can fill 1.5 MB with labels, volumes or containers,
which as records take ten times that.
"""

from itertools import islice

from podthaw.api.pods import TEMPLATE_HASH_LABEL, ContainerStatus, Owner, Pod, Requests, pod_of
from podthaw.api.record import Json
from podthaw.rules.history.runs import MOST_LABELS

_MAX_CONTAINERS = 64  # of each kind. Any that has run is kept besides
_MAX_ITEMS = 16
_LONGEST_NAME = 253
_RESOURCES = ("cpu", "memory")


def _only_cpu_and_memory(resources: Requests | None) -> None:
    if resources:
        resources.requests = {name: value for name, value in resources.requests.items() if name in _RESOURCES}


def _trimmed_statuses(statuses: list[ContainerStatus]) -> list[ContainerStatus]:
    return [status for number, status in enumerate(statuses) if number < _MAX_CONTAINERS or status.ever_ran]


def trimmed_pod(document: Json) -> Pod:
    pod = pod_of(document)
    metadata, spec, status = pod.metadata, pod.spec, pod.status

    labels = dict(islice(metadata.labels.items(), MOST_LABELS))
    if TEMPLATE_HASH_LABEL in metadata.labels:
        labels[TEMPLATE_HASH_LABEL] = metadata.labels[TEMPLATE_HASH_LABEL]
    metadata.labels = labels
    metadata.finalizers = metadata.finalizers[:_MAX_ITEMS]
    metadata.owner_references = [
        Owner(owner.kind[:_LONGEST_NAME], owner.name[:_LONGEST_NAME], controller=True)
        for owner in metadata.owner_references
        if owner.controller
    ]

    status.container_statuses = _trimmed_statuses(status.container_statuses)
    status.init_container_statuses = _trimmed_statuses(status.init_container_statuses)
    status.ephemeral_container_statuses = _trimmed_statuses(status.ephemeral_container_statuses)
    status.resource_claim_statuses = status.resource_claim_statuses[:_MAX_ITEMS]

    reported = {one.name for one in pod.statuses}
    for containers in (spec.containers, spec.init_containers):
        containers[_MAX_CONTAINERS:] = [one for one in containers[_MAX_CONTAINERS:] if one.name in reported]
        for container in containers:
            _only_cpu_and_memory(container.resources)
    _only_cpu_and_memory(spec.resources)
    spec.overhead = None  # it is already taken off the pod's requests
    spec.volumes = [volume for volume in spec.volumes if volume.host_path]  # by which a CSI plugin is known
    spec.resource_claims = spec.resource_claims[:_MAX_ITEMS]
    return pod
