"""`podthaw top`: a table of pods, containers, processes, threads or groups of pods."""

import sys
import time
from collections.abc import Callable, Iterable
from itertools import compress
from typing import Any

import click
from msgspec.structs import replace

from podthaw.api.kinds import POD_USAGE
from podthaw.api.usage import PodUsage, Process
from podthaw.errors import UnusableInput
from podthaw_cli.backends import open_backend
from podthaw_cli.backends.base import NOT_FLAGGED, PastUsage, flagged_usages
from podthaw_cli.freshness import is_doubtful
from podthaw_cli.render import description, tables
from podthaw_cli.render.output import Row, notify, print_items, print_table
from podthaw_cli.render.tables import SORT_KEYS, group_usages, sort_usages, total_usage, used_millicores
from podthaw_cli.scope import Scope

_WATCH_SECONDS = 3
_PROCESS_SORT_KEYS: dict[str, Callable[[Process], Any]] = {
    "cpu": lambda process: -(process.tree_millicores or 0),
    "memory": lambda process: -process.rss_bytes,
    "name": lambda process: process.command,
}


def _print_groups(usages: list[PodUsage], group_by: str, sort_by: str, now: float | None) -> None:
    groups = group_usages(usages, group_by)
    totals = {name: replace(members[0], status=total_usage(members)) for name, members in groups.items()}
    rows = []
    for name in sorted(groups, key=lambda name: (SORT_KEYS[sort_by](totals[name]), name or "")):
        doubtful = sum(used_millicores(u.status) is None or is_doubtful(u.status, now) for u in groups[name])
        flagged = sum(bool(usage.status.conditions) for usage in groups[name])
        rows.append((name, len(groups[name]), *tables.usage_cells(totals[name].status, False), doubtful, flagged))
    print_table((group_by.upper(), "PODS", *tables.usage_header(False), "STALE-OR-UNKNOWN", "FLAGGED"), rows)


def _header(view: str, wide: bool, with_gpus: bool) -> Row:
    if view == "containers":
        return ("CONTAINER", *tables.usage_header(wide))
    if view == "processes":
        return tables.process_header(wide, with_gpus)
    if view == "threads":
        return tables.THREAD_HEADER
    gpus = tables.GPU_HEADER if with_gpus else ()
    return (*tables.usage_header(wide), *gpus, "PATTERN", "FLAG", "TOP-PROCESS")


def _rows(usage: PodUsage, view: str, wide: bool, with_gpus: bool, sort_by: str, now: float | None) -> Iterable[Row]:
    status = usage.status
    if view == "containers":
        return [
            (tables.container_name(container), *tables.usage_cells(container, wide)) for container in status.containers
        ]
    if view == "processes":
        return tables.process_rows(sorted(status.processes, key=_PROCESS_SORT_KEYS[sort_by]), wide, with_gpus)
    if view == "threads":
        return tables.thread_rows(status.processes)
    top_process = status.processes[0].command if status.processes else None
    figures = tables.usage_cells(status, wide)
    if with_gpus:
        figures += tables.gpu_cells(status)
    return [(*figures, tables.cpu_pattern_of(usage, now), tables.flags_of(status), top_process)]


def _print(usages: list[PodUsage], scope: Scope, view: str, wide: bool, sort_by: str, now: float | None) -> None:
    shown = {
        "NAMESPACE": scope.all_namespaces or len({usage.metadata.namespace for usage in usages}) > 1,
        "POD": True,
        "AGE": any(usage.status.valid_until for usage in usages),
        "NODE": wide,
    }
    rows: list[Row] = []
    with_gpus = any(usage.status.gpus for usage in usages)
    for usage in usages:
        pod = (usage.metadata.namespace, usage.metadata.name, tables.freshness(usage.status, now), usage.spec.node_name)
        rows += [(*compress(pod, shown.values()), *row) for row in _rows(usage, view, wide, with_gpus, sort_by, now)]
    print_table((*compress(shown, shown.values()), *_header(view, wide, with_gpus)), rows)
    for usage in usages:
        if view == "pods":
            if remark := description.about_kernel_memory(usage.status):
                notify(f"{usage.metadata.name}: {remark}")
        elif tables.state_of(usage.status):  # the other views have no column for flags, nor a row for a dead container
            notify(f"{usage.metadata.name}: {tables.flags_of(usage.status)}")
    if view == "containers":
        _notify_of_omitted_containers(usages)


def _notify_of_omitted_containers(usages: list[PodUsage]) -> None:
    for usage in usages:
        listed, omitted = len(usage.status.containers), usage.status.omitted_containers
        if omitted:
            notify(
                f"Only the {listed} busiest of the {listed + omitted} containers of {usage.metadata.name} are listed."
            )


def show_top(
    scope: Scope,
    output: str | None,
    group_by: str | None,
    sort_by: str,
    watch: bool,
    at: str | None = None,
    **views: bool,
) -> None:
    view = next((name for name in ("threads", "processes", "containers") if views[name]), "pods")
    if group_by and view != "pods":
        raise UnusableInput(f"--group-by adds up pods, so it does not go with --{view}")
    if watch and scope.recording is not None:
        raise UnusableInput("a recording does not change: play it with podthaw live --from")
    if at and watch:
        raise UnusableInput("--at does not go with --watch")
    if at and view == "threads":
        raise UnusableInput("--at does not go with --threads, which are not recorded")
    backend = open_backend(scope, for_figures=True)
    past = PastUsage(backend, scope, at) if at else None
    while True:
        usages = sort_usages(past.usages(past.at) if past else flagged_usages(backend), sort_by)
        if watch and sys.stdout.isatty():
            click.clear()
        if output in ("json", "yaml"):
            print_items(POD_USAGE, usages, output)
        elif not usages:
            notify(f"No pods found {backend.where}.")
        elif group_by:
            _print_groups(usages, group_by, sort_by, backend.now())
        else:
            _print(usages, scope, view, output == "wide", sort_by, backend.now())
            if view in ("processes", "threads") and any(usage.status.truncated for usage in usages):
                hint = "" if at else " podthaw inspect POD shows them all."
                notify(f"Only the heaviest processes are listed.{hint}")
        if usages and output not in ("json", "yaml") and (past or backend.listed_pods is None):
            notify(NOT_FLAGGED)
        notify(*backend.notices)
        backend.notices.clear()
        if not watch:
            return
        click.echo("---" if output == "yaml" else "")
        time.sleep(0 if scope.local else _WATCH_SECONDS)
