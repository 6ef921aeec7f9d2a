"""Carries out one of the operator's own actions, with its start on record first."""

import importlib
from typing import Protocol, cast

from msgspec.structs import replace

from podthaw.api.pods import Pod
from podthaw.api.record import format_time
from podthaw.api.stuck import ActionRecord, Diagnosis, Outcome, StuckStatus
from podthaw.kube.client import ApiError, Client
from podthaw.rules.actions.table import Program, actions_of
from podthaw.rules.lifecycle.model import PodChange
from podthaw_operator.context import Context
from podthaw_operator.stuck.writer import RecordWriter


class Executor(Protocol):
    """A module in `executors`."""

    def plan(self, target: tuple[str, ...]) -> str:
        """Completes "About to …" and "Would …"."""

    def done(self, target: tuple[str, ...], diagnosis: Diagnosis | None) -> str: ...

    def carry_out(self, client: Client, pod: Pod, target: tuple[str, ...]) -> None:
        """Names the pod's UID in its request, so that a successor is never hit."""


EXECUTORS = {
    name: cast(Executor, importlib.import_module(f"{__package__}.executors.{entry.executor}"))
    for name, entry in actions_of(Program.OPERATOR).items()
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
