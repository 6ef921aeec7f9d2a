"""Carries out the two actions that change a pod's object: ForceDelete and RemoveFinalizers.

The sidecar carries out all others. An action is put on record as Started first, so that if the operator dies midway,
the next one knows of it.
"""

from collections.abc import Callable
from typing import NamedTuple

from msgspec.structs import replace

from podthaw.api.kinds import POD
from podthaw.api.record import format_time
from podthaw.api.stuck import Action, ActionRecord, Diagnosis, Outcome, StuckStatus
from podthaw.kube.client import ApiError, Client
from podthaw.kube.pods import Pod
from podthaw_operator.context import OperatorContext
from podthaw_operator.stuck.machine import PodChange
from podthaw_operator.stuck.writer import RecordWriter


def _force_delete_plan(target: tuple[str, ...]) -> str:
    return "force-delete the pod"


def _force_delete_done(target: tuple[str, ...], diagnosis: Diagnosis | None) -> str:
    return f"Force-deleted the pod. {diagnosis.force_delete_reason if diagnosis else ''}".strip()


def _force_delete(client: Client, pod: Pod, target: tuple[str, ...]) -> None:
    """Delete the pod's object with no grace period."""
    [uid] = target
    client.delete(POD, pod.metadata.name, pod.metadata.namespace, uid, grace=0)


def _the_finalizers(names: tuple[str, ...]) -> str:
    noun = "finalizers" if len(names) > 1 else "finalizer"
    return f"the {noun} {', '.join(names)}"


def _remove_finalizers_plan(target: tuple[str, ...]) -> str:
    return f"remove {_the_finalizers(target)}"


def _remove_finalizers_done(target: tuple[str, ...], diagnosis: Diagnosis | None) -> str:
    return f"Removed {_the_finalizers(target)}."


def _remove_finalizers(client: Client, pod: Pod, target: tuple[str, ...]) -> None:
    """Take the allowed or approved finalizers off the pod. Fails if the pod or its finalizers have changed."""
    metadata = pod.metadata
    patch = [
        {"op": "test", "path": "/metadata/uid", "value": metadata.uid},
        {"op": "test", "path": "/metadata/finalizers", "value": metadata.finalizers},
        {"op": "replace", "path": "/metadata/finalizers", "value": [f for f in metadata.finalizers if f not in target]},
    ]
    client.request("PATCH", POD.path(metadata.name, metadata.namespace), patch, "application/json-patch+json")


class _Executor(NamedTuple):
    plan: Callable[[tuple[str, ...]], str]  # completes "About to …" and "Would …"
    done: Callable[[tuple[str, ...], Diagnosis | None], str]
    carry_out: Callable[[Client, Pod, tuple[str, ...]], None]  # names the pod's UID, so that a successor is never hit


_EXECUTORS: dict[str, _Executor] = {
    Action.FORCE_DELETE: _Executor(_force_delete_plan, _force_delete_done, _force_delete),
    Action.REMOVE_FINALIZERS: _Executor(_remove_finalizers_plan, _remove_finalizers_done, _remove_finalizers),
}


def change_pod(
    context: OperatorContext, writer: RecordWriter, status: StuckStatus, pod: Pod, change: PodChange
) -> None:
    executor = _EXECUTORS[change.action]
    at = format_time(context.client.now())
    plan = executor.plan(change.target)

    def record(outcome: Outcome, detail: str) -> None:
        action = ActionRecord(change.id, change.action, at, outcome, detail[:600], ", ".join(change.target))
        action.dry_run = change.dry_run
        if change.release:
            action.release = change.release.metadata.name
            action.requested_by = change.release.spec.requested_by
        writer.save(replace(status, actions=[*status.actions, action]))

    if change.dry_run:
        record(Outcome.DRY_RUN, f"Would {plan}.")
        return
    record(Outcome.STARTED, f"About to {plan}.")
    try:
        if not context.leading:
            raise ApiError(0, "this operator is no longer the leader")
        executor.carry_out(context.client, pod, change.target)
    except ApiError as error:
        record(Outcome.FAILED, f"Could not {plan}: {error}")
    else:
        record(Outcome.SUCCEEDED, executor.done(change.target, status.diagnosis))
