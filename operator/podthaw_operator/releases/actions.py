"""MERGED"""

from collections.abc import Callable
from typing import NamedTuple

from msgspec.structs import replace

from podthaw.api.kinds import POD
from podthaw.api.record import format_time
from podthaw.api.stuck import Action, ActionRecord, Diagnosis, Outcome, StuckStatus
from podthaw.kube.client import ApiError, Client
from podthaw.kube.pods import Pod
from podthaw_operator.context import Context
from podthaw_operator.stuck.observation import PodChange
from podthaw_operator.stuck.writer import RecordWriter

# MERGED: ForceDelete: deletes the pod's object with no grace period.


def force_delete_plan(target: tuple[str, ...]) -> str:
    return "force-delete the pod"


def force_delete_done(target: tuple[str, ...], diagnosis: Diagnosis | None) -> str:
    return f"Force-deleted the pod. {diagnosis.force_delete_reason if diagnosis else ''}".strip()


def force_delete_carry_out(client: Client, pod: Pod, target: tuple[str, ...]) -> None:
    [uid] = target
    client.delete(POD, pod.metadata.name, pod.metadata.namespace, uid, grace=0)


# MERGED: RemoveFinalizers: takes the allowed or approved ones off the pod, unless the pod or its finalizers have changed.


def remove_finalizers_plan(target: tuple[str, ...]) -> str:
    return f"remove the finalizer{'s' * (len(target) > 1)} {', '.join(target)}"


def remove_finalizers_done(target: tuple[str, ...], diagnosis: Diagnosis | None) -> str:
    return f"Removed the finalizer{'s' * (len(target) > 1)} {', '.join(target)}."


def remove_finalizers_carry_out(client: Client, pod: Pod, target: tuple[str, ...]) -> None:
    metadata = pod.metadata
    patch = [
        {"op": "test", "path": "/metadata/uid", "value": metadata.uid},
        {"op": "test", "path": "/metadata/finalizers", "value": metadata.finalizers},
        {"op": "replace", "path": "/metadata/finalizers", "value": [f for f in metadata.finalizers if f not in target]},
    ]
    client.request("PATCH", POD.path(metadata.name, metadata.namespace), patch, "application/json-patch+json")


# MERGED: Carries out one of the operator's own actions, with its start on record first.


class Executor(NamedTuple):
    plan: Callable[[tuple[str, ...]], str]  # completes "About to …" and "Would …"
    done: Callable[[tuple[str, ...], Diagnosis | None], str]
    carry_out: Callable[[Client, Pod, tuple[str, ...]], None]  # names the pod's UID, so that a successor is never hit


EXECUTORS: dict[str, Executor] = {
    Action.FORCE_DELETE: Executor(force_delete_plan, force_delete_done, force_delete_carry_out),
    Action.REMOVE_FINALIZERS: Executor(remove_finalizers_plan, remove_finalizers_done, remove_finalizers_carry_out),
}


def change_pod(context: Context, writer: RecordWriter, status: StuckStatus, pod: Pod, change: PodChange) -> None:
    executor, at = EXECUTORS[change.action], format_time(context.client.now())
    plan = executor.plan(change.target)

    def record(outcome: Outcome, detail: str) -> None:
        action = ActionRecord(change.id, change.action, at, outcome, detail[:600], ", ".join(change.target))
        action.dry_run = change.dry_run
        if change.release:
            action.release, action.requested_by = change.release.metadata.name, change.release.spec.requested_by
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
