"""`podthaw snapshots`: how containers ended, and what ran in a pod just before an OOM kill, a burn or a deletion."""

from functools import partial

from podthaw.api.kinds import POD, SNAPSHOT
from podthaw.api.usage import PodSnapshot
from podthaw.history.endings import job_family
from podthaw.usage import oom
from podthaw_cli.backends import open_backend
from podthaw_cli.backends.base import Backend
from podthaw_cli.commands.lookup import Takes, answer_about
from podthaw_cli.commands.suggestions import name_hint, scope_hint, with_hint
from podthaw_cli.render import tables
from podthaw_cli.render.endings import print_ending, when
from podthaw_cli.render.output import cores, notify, print_items, print_table, say, size
from podthaw_cli.scope import Scope
from podthaw_cli.subjects import WORKLOAD_KINDS, is_of_workload

TAKES = Takes("snapshots", (POD.name, *WORKLOAD_KINDS), whole_kinds=True, custom_kinds=True)


def _is_of(snapshot: PodSnapshot, kind: str, name: str | None) -> bool:
    """An ending can be recorded under a Job's CronJob, or under the family of Jobs with generated names."""
    workload = snapshot.spec.workload
    if workload is None:
        return False
    ending = snapshot.status.ending
    pods = [snapshot.spec.pod_name, *(one.pod_name for one in (ending.recent if ending else ()))]
    if kind == "Job" and name:
        if workload == job_family(f"Job/{name}"):
            return True
        if workload.startswith("CronJob/"):
            return any(pod.rpartition("-")[0] == name for pod in pods)
    return any(is_of_workload(pod, workload, kind, name) for pod in pods)


def _time_of(snapshot: PodSnapshot) -> str:
    status = snapshot.status
    return status.ending.at if status.ending else status.sampled_at or ""


def _print_snapshot(snapshot: PodSnapshot, now: float | None, in_full: bool, wide: bool) -> None:
    spec, status = snapshot.spec, snapshot.status
    millicores, working_set = tables.used_millicores(status), tables.working_set_of(status)
    used = f"{cores(millicores)}, {size(working_set)}"
    if status.ending:
        is_measured = millicores is not None or working_set is not None
        print_ending(snapshot, status.ending, used if is_measured else None, now, in_full)
    else:
        say(
            f"{spec.namespace}/{spec.pod_name} on {spec.node_name}: {spec.reason}, {when(status.sampled_at, now)} ({used})"
        )
        if status.oom:
            say(f"  {oom.describe_oom(status.oom)}")
    if in_full and status.processes:
        print_table(tables.process_header(wide), tables.process_rows(status.processes, wide), indent="  ")
        if status.truncated:
            say("  The lightest processes are left out.")


def read_snapshots(backend: Backend, scope: Scope) -> list[PodSnapshot]:
    """The oldest first."""
    snapshots = sorted(backend.snapshots(moved=True), key=_time_of)
    if scope.kind and scope.workload:
        snapshots = [snapshot for snapshot in snapshots if _is_of(snapshot, scope.kind, scope.name)]
    return snapshots


def why_there_are_none(backend: Backend, scope: Scope) -> str:
    subject = scope.pod or (scope.name and scope.workload)
    hint = scope_hint(backend, scope) or name_hint(backend, scope, TAKES.kinds if scope.workload else [POD.name])
    return with_hint(f"No snapshots {f'of {subject} ' if subject else ''}{backend.where}.", hint)


def _show(backend: Backend, scope: Scope, output: str | None) -> None:
    snapshots = read_snapshots(backend, scope)
    notify(*dict.fromkeys(backend.notices))
    if output in ("json", "yaml"):
        print_items(SNAPSHOT, snapshots, output)
        return
    subject = scope.pod or (scope.name and scope.workload)
    if not snapshots:
        notify(why_there_are_none(backend, scope))
    wide = output == "wide"
    for snapshot in snapshots:
        _print_snapshot(snapshot, backend.now(), in_full=bool(subject) or wide, wide=wide)


def show_snapshots(scope: Scope, output: str | None) -> None:
    answer_about(open_backend(scope), scope, TAKES, partial(_show, output=output))
