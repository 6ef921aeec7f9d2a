"""Cuts a pod's object down to what the sidecar uses.

A pod's author can fill 1.5 MB with labels, volumes or containers, which as records take ten times that. So every list and
every text has a bound. A trimmed pod has no images, so its `has_details` is false, though its probes and limits are there.
"""

from itertools import islice

from podthaw.api.record import Json
from podthaw.history.runs import MAX_LABELS
from podthaw.kube.pod_spec import ContainerSpec, PodSpec, PortCheck, Probe, Quantities, Requests, VolumeMount
from podthaw.kube.pods import TEMPLATE_HASH_LABEL, ContainerStatus, Owner, Pod, PodCondition, pod_of

_MAX_CONTAINERS = 64  # of each kind, plus every container that has run
_MAX_ITEMS = 16
_LONGEST_NAME = 253
_LONGEST_MESSAGE = 500
_RESOURCES = ("cpu", "memory", "ephemeral-storage")
_CONDITIONS = ("PodReadyToStartContainers", "Ready", "AllContainersRestarting")
_BY_THE_KUBELET = "TerminationByKubelet"


class TrimmedContainer(ContainerSpec):
    revision: int = 0  # a hash of what the kubelet restarts the container for, if it changes


def _revision(container: Json) -> int:
    """From the document, since a Pod holds the resources in force, and those change only after the restart."""
    policies = container.get("resizePolicy") or ()
    restarting = [
        policy.get("resourceName") for policy in policies if policy.get("restartPolicy") == "RestartContainer"
    ]
    resources = container.get("resources") or {}
    sizes = [(resources.get(kind) or {}).get(name) for kind in ("requests", "limits") for name in restarting]
    return hash((container.get("image"), *sizes))


def revision_of(pod: Pod, container: str) -> int | None:
    spec = pod.spec.container(container)
    return spec.revision if isinstance(spec, TrimmedContainer) else None


def _quantities(quantities: Quantities) -> Quantities:
    return {name: quantities[name] for name in _RESOURCES if name in quantities}


def _resources(resources: Requests | None) -> Requests | None:
    if resources is None:
        return None
    return Requests(_quantities(resources.requests), _quantities(resources.limits or {}) or None)


def _clip_check(check: PortCheck | None) -> None:
    if check:
        check.host = check.host and check.host[:_LONGEST_NAME]


def _probe(probe: Probe | None) -> Probe | None:
    if probe:
        _clip_check(probe.http_get)
        _clip_check(probe.tcp_socket)
    return probe


def _container(spec: ContainerSpec, document: Json, in_memory: set[str]) -> TrimmedContainer:
    probes = [probe for probe in (spec.startup_probe, spec.liveness_probe, spec.readiness_probe) if probe]
    probed = {check.port for probe in probes for check in (probe.http_get, probe.tcp_socket) if check}
    ports = [port for number, port in enumerate(spec.ports or ()) if number < _MAX_ITEMS or (port.name or "") in probed]
    mounts = [VolumeMount(m.name, m.mount_path[:_LONGEST_NAME]) for m in spec.volume_mounts if m.name in in_memory]
    return TrimmedContainer(
        spec.name,
        spec.lifecycle,
        _resources(spec.resources),
        spec.restart_policy,
        ports=ports or None,
        startup_probe=_probe(spec.startup_probe),
        liveness_probe=_probe(spec.liveness_probe),
        readiness_probe=_probe(spec.readiness_probe),
        volume_mounts=tuple(mounts[:_MAX_ITEMS]),
        revision=_revision(document),
    )


def _spec(pod: Pod, document: Json) -> PodSpec:
    spec = pod.spec
    reported = {status.name for status in pod.statuses}
    in_memory = [volume for volume in spec.volumes if volume.is_in_memory][:_MAX_ITEMS]
    in_memory_names = {volume.name for volume in in_memory}
    on_disk = [v for v in spec.volumes if v.empty_dir and v.empty_dir.limit_bytes and not v.is_in_memory][:_MAX_ITEMS]
    of_plugins = [volume for volume in spec.telling_volumes if volume.host_path]  # by which a CSI plugin is known
    claims_and_csi = [volume for volume in spec.volumes if volume.csi or pod.claim_of(volume)][:_MAX_ITEMS]

    def containers(specs: list[ContainerSpec], key: str) -> list[ContainerSpec]:
        return [
            _container(one, document[key][number], in_memory_names)
            for number, one in enumerate(specs)
            if number < _MAX_CONTAINERS or one.name in reported
        ]

    return PodSpec(
        spec.node_name,
        spec.termination_grace_period_seconds,
        containers(spec.containers, "containers"),
        containers(spec.init_containers, "initContainers"),
        _resources(spec.resources),
        of_plugins + in_memory + on_disk + claims_and_csi,
        spec.resource_claims[:_MAX_ITEMS],
        restart_policy=spec.restart_policy,
        active_deadline_seconds=spec.active_deadline_seconds,
        host_network=spec.host_network,
        priority=spec.priority,
    )


def _statuses(statuses: list[ContainerStatus]) -> list[ContainerStatus]:
    kept = [status for number, status in enumerate(statuses) if number < _MAX_CONTAINERS or status.ever_ran]
    for status in kept:
        for state in (status.state, status.last_state):
            if state.waiting:
                state.waiting.message = None
            if state.terminated:
                state.terminated.message = None  # it can be the end of the container's log
    return kept


def _conditions(pod: Pod) -> list[PodCondition]:
    kept = [
        PodCondition(c.type, c.status, c.last_transition_time) for c in pod.status.conditions if c.type in _CONDITIONS
    ]
    if disruption := pod.disruption:
        # Only the kubelet's message has facts, such as the resource that ran short. Another's may name another tenant.
        is_the_kubelets = disruption.reason == _BY_THE_KUBELET
        disruption.message = disruption.message[:_LONGEST_MESSAGE] if disruption.message and is_the_kubelets else None
        disruption.reason = disruption.reason and disruption.reason[:_LONGEST_NAME]
        kept.append(disruption)
    return kept


def trimmed_pod(document: Json) -> Pod:
    pod = pod_of(document)
    metadata, status = pod.metadata, pod.status

    labels = dict(islice(metadata.labels.items(), MAX_LABELS))
    if TEMPLATE_HASH_LABEL in metadata.labels:
        labels[TEMPLATE_HASH_LABEL] = metadata.labels[TEMPLATE_HASH_LABEL]
    metadata.labels = labels
    metadata.finalizers = metadata.finalizers[:_MAX_ITEMS]
    metadata.owner_references = [
        Owner(owner.kind[:_LONGEST_NAME], owner.name[:_LONGEST_NAME], controller=True)
        for owner in metadata.owner_references
        if owner.controller
    ]

    status.container_statuses = _statuses(status.container_statuses)
    status.init_container_statuses = _statuses(status.init_container_statuses)
    status.ephemeral_container_statuses = _statuses(status.ephemeral_container_statuses)
    status.resource_claim_statuses = status.resource_claim_statuses[:_MAX_ITEMS]
    status.conditions = _conditions(pod)
    status.message = status.message and status.message[:_LONGEST_MESSAGE]
    status.nominated_node_name = None

    pod.spec = _spec(pod, document.get("spec", {}))
    return pod
