"""Adds to a finding how the failing revision differs from the one before, if that one was well.

A revision was well if its pods are still ready. If they are gone, that cannot be seen any more, and it is taken to have
been well if the trouble began with the rollout.

`rollouts_of` lists all of a workload's rollouts that its revisions still show, for the timeline.
"""

from datetime import datetime
from typing import NamedTuple

from msgspec.structs import replace

from podthaw.api.record import format_time, unix_seconds
from podthaw.bundle.model import Subject
from podthaw.explain.finding import Change, Finding
from podthaw.explain.pod_context import kubectl_name
from podthaw.explain.pod_status import is_ready, own_containers
from podthaw.explain.workloads.causes import CreationCause, WorkloadCause
from podthaw.explain.workloads.context import WorkloadContext, is_controlled_by
from podthaw.explain.workloads.templates import RESTART, Difference, differences
from podthaw.kube.pods import REVISION_HASH_LABEL, Pod, controller_among
from podthaw.kube.workloads import ControllerRevision, DaemonSet, Deployment, ReplicaSet, RevisionTemplate, StatefulSet
from podthaw.text import clip

_RollingContext = WorkloadContext[Deployment | StatefulSet | DaemonSet]

_REVISION = "deployment.kubernetes.io/revision"
_REUSED = "deployment.kubernetes.io/revision-history"
_SOON_AFTER_SECONDS = 3600
_MAX_FIELDS = 20
_MAX_SUMMARY = 480
_UNDO = " To go back to revision {number}: `kubectl rollout undo {workload} -n {namespace} --to-revision={number}`."
_UNDO_AT_THE_MANAGER = " {manager} manages it and would revert a rollback, so undo the change there."
_AFTER_A_MIGRATION = " That does not undo a migration of its data, on which the old revision may not run."
_THEN_DELETE = " Then delete the broken pod, since a StatefulSet waits for it."

# The fields that can cause trouble at each stage. Once a container runs, any can.
_CONTAINERS = {"containers", "initContainers"}
_FOR_SCHEDULING = _CONTAINERS | {
    *("resources", "nodeSelector", "affinity", "tolerations", "volumes", "ports", "hostNetwork", "schedulerName"),
    *("topologySpreadConstraints", "priorityClassName", "runtimeClassName", "schedulingGates", "resourceClaims"),
}
_FOR_PULLING = _CONTAINERS | {"image", "imagePullPolicy", "imagePullSecrets", "serviceAccountName"}
_FOR_CONFIGURING = _CONTAINERS | {"env", "envFrom", "securityContext", "volumeMounts", "image"}
_FOR_THE_SANDBOX = {
    "volumes",
    "resources",
    "runtimeClassName",
    "securityContext",
    "hostNetwork",
    "nodeName",
    "annotations",
}
_FOR_RESOURCES = _CONTAINERS | {"resources"}
_BY_CAUSE: dict[str, set[str]] = {
    CreationCause.CPU_QUOTA_EXCEEDED: _FOR_RESOURCES,
    CreationCause.MEMORY_QUOTA_EXCEEDED: _FOR_RESOURCES,
    CreationCause.STORAGE_QUOTA_EXCEEDED: _FOR_RESOURCES,
    CreationCause.QUOTA_EXCEEDED: _FOR_RESOURCES,
    CreationCause.QUOTA_NEEDS_RESOURCES: _FOR_RESOURCES,
    CreationCause.LIMIT_RANGE_VIOLATED: _FOR_RESOURCES,
    CreationCause.QUOTA_SCOPE_MISSING: {"priorityClassName", "affinity"},
    CreationCause.POD_SECURITY_VIOLATED: _CONTAINERS
    | {"securityContext", "volumes", "ports", "hostNetwork", "hostPID", "hostIPC", "serviceAccountName"},
    CreationCause.SERVICE_ACCOUNT_MISSING: {"serviceAccountName"},
    CreationCause.PRIORITY_CLASS_MISSING: {"priorityClassName"},
    CreationCause.RUNTIME_CLASS_MISSING: {"runtimeClassName"},
}
_BY_ANY_FIELD = (
    CreationCause.WEBHOOK_DENIED,
    CreationCause.ADMISSION_POLICY_DENIED,
    CreationCause.SPEC_INVALID,
    CreationCause.CREATION_REFUSED,
    WorkloadCause.ROLLOUT_STALLED,
)


class _Revision(NamedTuple):
    number: int
    template: RevisionTemplate
    made: datetime | None
    pods: list[Pod]
    has_ready_pods: bool
    created: datetime | None
    earlier_numbers: tuple[int, ...] = ()  # of a ReplicaSet that rollbacks have reused, the oldest first


class Rollout(NamedTuple):
    number: int
    at: float | None
    changes: list[str]  # empty if the revision before it is gone
    is_reused: bool  # it is a rollback, or a change back to an earlier template
    back_to: int | None


def _first_made(pods: list[Pod]) -> datetime | None:
    return min(filter(None, (pod.metadata.creation_timestamp for pod in pods)), default=None)


def _of_replica_set(found: ReplicaSet, pods: list[Pod]) -> _Revision:
    annotations = found.metadata.annotations
    number = annotations.get(_REVISION, "")
    own = [pod for pod in pods if is_controlled_by(pod, found)]
    made = _first_made(own) if _REUSED in annotations else found.metadata.creation_timestamp  # a rollback reuses it
    has_ready_pods = any(map(is_ready, own)) if own else found.status.ready_replicas > 0
    earlier = tuple(int(text[:18]) for text in annotations.get(_REUSED, "").split(",") if text.isdecimal())
    own_number = int(number[:18]) if number.isdecimal() else 0
    created = found.metadata.creation_timestamp
    return _Revision(own_number, found.spec.template, made, own, has_ready_pods, created, earlier)


def _of_controller_revision(found: ControllerRevision, pods: list[Pod]) -> _Revision:
    """A StatefulSet's pod has the revision's name as its label, and a DaemonSet's only the hash."""
    name = found.metadata.name
    own = [pod for pod in pods if pod.metadata.labels.get(REVISION_HASH_LABEL) in (name, name.rpartition("-")[2])]
    created = found.metadata.creation_timestamp
    return _Revision(found.revision, found.data.spec.template, created, own, any(map(is_ready, own)), created)


def _revisions(context: _RollingContext) -> list[_Revision]:
    """Oldest first."""
    workload, pods = context.workload, context.live_pods
    if workload.metadata.generation == 1 and not context.bundle.is_saved:
        return []
    if not isinstance(workload, Deployment):
        revisions = [_of_controller_revision(found, pods) for found in context.revisions(ControllerRevision)]
    elif workload.metadata.annotations.get(_REVISION) == "1":
        revisions = []
    else:
        revisions = [_of_replica_set(found, pods) for found in context.revisions(ReplicaSet)]
    return sorted(revisions, key=lambda revision: (revision.number, revision.made.timestamp() if revision.made else 0))


def _changes_between(old: _Revision | None, new: _Revision) -> list[str]:
    before, after = old.template.document if old else {}, new.template.document
    changed = differences(before, after) if before and after else []
    return list(dict.fromkeys(difference.text for difference in changed))[:_MAX_FIELDS]


def _rolled_back_at(context: _RollingContext, revision: _Revision, after: float) -> float | None:
    """Of the present revision. Nothing records it, but its first new pod or the end of the rollout comes soon after."""
    progressing = context.workload.status.condition("Progressing")
    moments = [pod.metadata.creation_timestamp for pod in revision.pods]
    moments.append(progressing.last_update_time if progressing else None)
    return min((moment.timestamp() for moment in moments if moment and moment.timestamp() >= after), default=None)


def rollouts_of(context: _RollingContext) -> list[Rollout]:
    """Oldest first. A rollback gives an old revision a new number, and leaves it its time of creation."""
    by_number = {n: revision for revision in _revisions(context) for n in (*revision.earlier_numbers, revision.number)}
    rollouts = []
    latest = 0.0
    for number, revision in sorted(by_number.items()):
        at = unix_seconds(revision.created)
        back_to = max((earlier for earlier in revision.earlier_numbers if earlier < number), default=None)
        is_reused = back_to is not None or (at is not None and at < latest)
        if is_reused:
            at = _rolled_back_at(context, revision, latest) if number == max(by_number) else None
        rollouts.append(Rollout(number, at, _changes_between(by_number.get(number - 1), revision), is_reused, back_to))
        latest = max(latest, at or 0)
    return rollouts


def _began_with_the_rollout(context: _RollingContext, new: _Revision, finding: Finding) -> bool:
    progressing = context.workload.status.condition("Progressing")
    if progressing and progressing.reason in ("ProgressDeadlineExceeded", "ReplicaSetUpdated", "NewReplicaSetCreated"):
        return True  # the new revision has never been available
    began = finding.since or context.bundle.now
    return new.made is not None and began is not None and began - new.made.timestamp() < _SOON_AFTER_SECONDS


def _last_good(context: _RollingContext, revisions: list[_Revision], finding: Finding) -> _Revision | None:
    *older, new = revisions
    if serving := [revision for revision in older if revision.has_ready_pods]:
        return serving[-1]
    was_broken_too = any(revision.pods for revision in older)
    return older[-1] if not was_broken_too and _began_with_the_rollout(context, new, finding) else None


def _fields_that_can_cause(finding: Finding, pods: list[Pod]) -> set[str] | None:
    """None for any."""
    if not pods:
        return _BY_CAUSE.get(finding.cause)
    if pods[0].spec.node_name is None:
        return _FOR_SCHEDULING
    containers = own_containers(pods[0])
    reasons = [container.waiting_reason or "" for container in containers]
    if any("Image" in reason for reason in reasons):
        return _FOR_PULLING
    if "CreateContainerConfigError" in reasons:
        return _FOR_CONFIGURING
    has_got_further = "CreateContainerError" in reasons or any(container.ever_ran for container in containers)
    return None if has_got_further else _FOR_THE_SANDBOX


def _how_to_undo(context: _RollingContext, good: _Revision, new: _Revision) -> str:
    if manager := controller_among(context.workload.metadata.owner_references):
        return context.step(_UNDO_AT_THE_MANAGER, manager=kubectl_name(Subject(manager.kind, manager.name)))
    step = _UNDO
    if isinstance(context.workload, StatefulSet) and new.pods:
        step += _THEN_DELETE
    if any(status.ever_ran for pod in new.pods for status in pod.statuses):
        step += _AFTER_A_MIGRATION
    return context.step(step, number=str(good.number))


def _with_suspect(
    context: _RollingContext, finding: Finding, good: _Revision, new: _Revision, suspects: list[Difference]
) -> Finding:
    named = "; ".join(clip(suspect.text, 120) for suspect in suspects[:2])
    summary = finding.summary if finding.summary.endswith((".", "…")) else f"{finding.summary}."
    summary += f" This came with revision {new.number}: {named}."
    step = finding.next_step
    if "rollout undo" not in step and good.number and not context.is_paused:
        step += _how_to_undo(context, good, new)
    return replace(finding, summary=summary if len(summary) <= _MAX_SUMMARY else finding.summary, next_step=step)


def with_change(context: _RollingContext, finding: Finding) -> Finding:
    uids = {subject.uid for subject in finding.affects}
    pods = [pod for pod in context.live_pods if pod.metadata.uid in uids]
    if not pods and finding.cause not in _BY_CAUSE and finding.cause not in _BY_ANY_FIELD:
        return finding
    revisions = _revisions(context)
    if len(revisions) < 2:
        return finding
    new = revisions[-1]
    new_uids = {pod.metadata.uid for pod in new.pods}
    good = _last_good(context, revisions, finding)
    if good is None or any(pod.metadata.uid not in new_uids for pod in pods):
        return finding
    old_template, new_template = good.template.document, new.template.document
    changed = differences(old_template, new_template) if old_template and new_template else []
    if not changed:
        return finding
    fields = _fields_that_can_cause(finding, pods)
    suspects = [d for d in changed if d.field != RESTART and (fields is None or d.field in fields)]
    texts = list(dict.fromkeys(difference.text for difference in suspects + changed))[:_MAX_FIELDS]
    at = format_time(new.made.timestamp()) if new.made else None
    finding = replace(finding, change=Change(new.number or None, at, texts))
    hits_others = finding.group is not None and any(other.kind == context.kind for other in finding.affects)
    return _with_suspect(context, finding, good, new, suspects) if suspects and not hits_others else finding
