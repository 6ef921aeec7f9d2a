"""Finds out, before anything is created, whether a visit can work, and what its pod may ask for.

The kubelet turns every pod away under disk or PID pressure, except a critical one. But to admit a critical pod that
does not fit, it evicts others, whatever the pod's preemptionPolicy. So the pod is critical only under such pressure,
and only if it is known to fit. The kubelet can count pods that the API does not, such as an evicted one that it has yet
to tear down. So a critical pod also requests nothing, unless its namespace forces it to, and leaves some slots spare.
"""

from collections import Counter
from concurrent.futures import ThreadPoolExecutor

from podthaw.api.kinds import NODE, POD, can_run_a_sidecar
from podthaw.api.record import Json, from_json
from podthaw.errors import UnusableInput
from podthaw.explain.scheduling.occupants import POD_SLOTS, number_of, requests_of
from podthaw.kube.client import ApiError, Client, if_allowed, is_allowed
from podthaw.kube.nodes import Node
from podthaw.kube.pods import pod_of
from podthaw.text import clip, join_with_and
from podthaw_cli.visit.job import CRITICAL, VisitJob

_RIGHTS = (
    ("create", "batch", "jobs"),
    ("delete", "batch", "jobs"),
    ("create", "", "pods"),  # for the dry run
    ("get", "", "pods"),
    ("list", "", "pods"),
    ("create", "", "pods/exec"),
)
_PRESSURES = ("DiskPressure", "PIDPressure")
_MILLICORES = 250  # with no request, the collector would get next to no time on a busy node
_SLOTS_FOR_A_CRITICAL_POD = 3
OTHER_NAMESPACE = "name another namespace with --visit-namespace"


class CannotVisit(UnusableInput):
    def __init__(self, job: VisitJob, reason: str) -> None:
        super().__init__(f"cannot visit {job.node}: {reason}")


def _require_rights(client: Client, job: VisitJob) -> None:
    def has(right: tuple[str, str, str]) -> bool:
        verb, group, path = right
        resource, _, subresource = path.partition("/")
        return is_allowed(
            client, verb=verb, group=group, resource=resource, subresource=subresource, namespace=job.namespace
        )

    with ThreadPoolExecutor(len(_RIGHTS)) as pool:
        answers = list(pool.map(has, _RIGHTS))
    missing = [f"{verb} {path}" for (verb, _, path), allowed in zip(_RIGHTS, answers, strict=True) if not allowed]
    if missing:
        raise CannotVisit(
            job,
            f"RBAC does not let you {join_with_and(missing)} in the namespace {job.namespace}. "
            f"Ask for the role edit there, or {OTHER_NAMESPACE}",
        )


def usable_node(client: Client, job: VisitJob) -> Node | None:
    """Raises if no pod can start there. None if the user may not read nodes."""
    document = if_allowed(lambda: client.get(NODE, job.node) or {})
    if document is None:
        return None
    if not document:
        raise CannotVisit(job, "there is no such node. kubectl get nodes lists them")
    node = from_json(document, Node)
    if not can_run_a_sidecar(node.metadata.labels):
        kind = "Windows" if node.metadata.labels.get("kubernetes.io/os") == "windows" else "virtual"
        raise CannotVisit(job, f"it is a {kind} node, and a visit reads a Linux kernel. Leave out --visit")
    if not node.ready:
        message = node.ready_condition and node.ready_condition.message
        detail = f" ({clip(message, 200).rstrip('.')})" if message else ""
        raise CannotVisit(
            job, f"it is not Ready{detail}, so it starts no pod. Log in to it, and check the kubelet and the runtime"
        )
    return node


def _free_resources(client: Client, node: Node) -> dict[str, float] | None:
    """What the node's pods have not requested. None if the user may not list them."""
    selector = f"spec.nodeName={node.metadata.name},status.phase!=Succeeded,status.phase!=Failed"
    pods = if_allowed(lambda: list(map(pod_of, client.items(POD, fieldSelector=selector))))
    if pods is None or not node.status.allocatable:
        return None
    taken: Counter[str] = Counter()
    for pod in pods:
        taken.update(requests_of(pod))
    return {name: number_of(amount) - taken[name] for name, amount in node.status.allocatable.items()}


def _resource_choices(spare_cpus: float) -> list[Json]:
    """The best first. The others are for a namespace whose quota or LimitRange refuses it."""
    millicores = min(_MILLICORES, int(spare_cpus * 1000 / 2))
    small = {"cpu": "250m", "memory": "256Mi"}
    return [
        {"requests": {"cpu": f"{max(0, millicores)}m", "memory": "0"}, "limits": {"cpu": "2", "memory": "1Gi"}},
        {"requests": {"cpu": "0", "memory": "0"}, "limits": small},
        {"requests": small, "limits": small},
        {},  # the LimitRange's defaults
    ]


def explain_refusal(job: VisitJob, message: str) -> CannotVisit:
    """For the API server's refusal of the Job or its pod. Only its text tells which admission plugin refused."""
    where = f"the namespace {job.namespace}"
    reason = clip(message.split(" is forbidden: ", 1)[-1].rstrip("."), 400)
    if "violates PodSecurity" in message:
        return CannotVisit(
            job,
            f"Pod Security allows no privileged pod in {where}. With --visit-namespace, name one that has the label "
            "pod-security.kubernetes.io/enforce=privileged",
        )
    if "admission webhook" in message or "calling webhook" in message or "AdmissionPolicy" in message:
        return CannotVisit(
            job, f"a policy refuses the pod in {where} ({reason}). Have it exempted, or {OTHER_NAMESPACE}"
        )
    if "quota" in reason and job.priority_class and "PriorityClass" in reason:
        return CannotVisit(
            job,
            f"it is under pressure and admits only critical pods, and {where} has no quota for the priority class "
            f"{CRITICAL}. Add one, or {OTHER_NAMESPACE}",
        )
    if "quota" in reason:
        return CannotVisit(job, f"a quota in {where} has no room ({reason}). Raise it, or {OTHER_NAMESPACE}")
    return CannotVisit(job, f"{where} does not admit the pod ({reason}). Change that, or {OTHER_NAMESPACE}")


def _shortages(admitted: Json, free: dict[str, float]) -> list[str]:
    requests = requests_of(pod_of(admitted))
    return [name for name, amount in requests.items() if amount > 0 and amount > free.get(name, 0)]


def fit_to_cluster(client: Client, job: VisitJob) -> VisitJob:
    """The Job with the resources and the priority with which the namespace and the node will take its pod."""
    _require_rights(client, job)
    node = usable_node(client, job)
    free = _free_resources(client, node) if node else None
    if free and free.get(POD_SLOTS, 1) < 1:
        raise CannotVisit(job, "it runs as many pods as its kubelet allows, and a visit evicts none. Move one pod away")
    if node and (pressures := [condition.type for condition in node.troubles if condition.type in _PRESSURES]):
        if free is None:
            raise CannotVisit(
                job,
                f"it has {join_with_and(pressures)} and admits only critical pods, which can evict others. To rule "
                "that out, a visit must list the node's pods: ask for the right to list pods in all namespaces",
            )
        if free.get(POD_SLOTS, 0) < _SLOTS_FOR_A_CRITICAL_POD:
            raise CannotVisit(
                job,
                f"it has {join_with_and(pressures)} and runs nearly as many pods as its kubelet allows, so a visit "
                "could evict one. Move some pods away",
            )
        job = job._replace(priority_class=CRITICAL)

    spare_cpus = free.get("cpu", 0) if free and not job.priority_class else 0
    refusals = []
    for resources in _resource_choices(spare_cpus):
        candidate = job._replace(resources=resources)
        try:
            # A dry run of the Job would pass: Pod Security, quotas and most policies refuse only its pod.
            admitted = client.request("POST", POD.path(None, job.namespace), candidate.pod_document(), dryRun="All")
        except ApiError as error:
            if error.status == 404:
                raise CannotVisit(job, f"there is no namespace {job.namespace}: {OTHER_NAMESPACE}") from error
            if not error.may_be_about_one_object:
                raise
            refusals.append(explain_refusal(job, " ".join(str(error).split())))
            continue
        if not (short := _shortages(admitted, free) if free else []):
            return candidate
        reason = f"it has too little {join_with_and(short)} left for what pods in {job.namespace} must request"
        refusals.insert(0, CannotVisit(job, f"{reason}: {OTHER_NAMESPACE}"))
    raise refusals[0]
