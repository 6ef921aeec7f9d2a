"""The two things that hold most objects: a pod, and a finalizer."""

import json
from collections.abc import Iterator, Mapping

from podthaw.api.kinds import POD
from podthaw.api.objects import ApiObject, Blocker
from podthaw.api.pods import Pod
from podthaw.api.stuck import Diagnosis
from podthaw.rules.stuck.causes.finalizer import owner_of
from podthaw.rules.stuck.steps import fill
from podthaw.rules.text import listing

_REMOVE = (
    "Repair the finalizer's controller, or: `kubectl patch {resource} {name} %s--type=json -p {patch}`. "
    "This destroys the chance of the clean-up that the finalizer stands for."
)
_LOOK = "Give it its grace period; `kubectl podthaw why {name} -n {namespace}` says more. This destroys nothing."
_DELETE = "`kubectl delete pod {name} -n {namespace}`, which destroys the pod."
_SCALE = "Scale down or delete {workload} in {namespace}, or it replaces the pod. This destroys the pod."

Diagnoses = Mapping[str, Diagnosis]  # by the pod's UID


def held_by_pod(pod: Pod, diagnoses: Diagnoses) -> Blocker:
    metadata = pod.metadata
    values = {"name": metadata.name, "namespace": metadata.namespace or "default", "workload": pod.workload or ""}
    if diagnosis := diagnoses.get(metadata.uid):
        summary, step = f"The pod is stuck ({diagnosis.cause}). {diagnosis.summary}", diagnosis.next_step
    elif pod.deadline is not None:
        summary, step = "The pod is terminating, and not overdue yet.", fill(_LOOK, values)
    else:
        summary = f"The pod has not been deleted{', though it has finished' * pod.finished}."
        step = fill(_SCALE if pod.workload and not pod.finished else _DELETE, values)
    return Blocker(POD.name, metadata.name, summary, step, metadata.namespace, metadata.finalizers)


def held_by_finalizers(found: ApiObject, resource: str, but: str | None = None) -> Iterator[Blocker]:
    """`resource` is what kubectl calls it."""
    metadata = found.metadata
    if not (names := [name for name in metadata.finalizers if name != but]):
        return
    path = f"/metadata/finalizers/{metadata.finalizers.index(names[0])}"
    patch = [{"op": "test", "path": path, "value": names[0]}, {"op": "remove", "path": path}]
    values = {"resource": resource, "name": metadata.name, "namespace": metadata.namespace or ""}
    step = fill(
        _REMOVE % ("-n {namespace} " if metadata.namespace else ""),
        values | {"patch": json.dumps(patch, separators=(",", ":"))},
    )
    owned = listing(f"{name} (usually removed by {owner_of(name)})" for name in names)
    summary = f"It waits for the finalizer{'s' * (len(names) > 1)} {owned}."
    yield Blocker(found.kind, metadata.name, summary, step, metadata.namespace, names)
