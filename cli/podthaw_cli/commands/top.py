"""`podthaw top`."""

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
from podthaw_cli.backends.base import NOT_FLAGGED, Earlier, flagged_usages
from podthaw_cli.backends.opening import open_source
from podthaw_cli.render import description, tables
from podthaw_cli.render.output import Row, notify, print_items, print_table
from podthaw_cli.render.tables import SORT_KEYS, grouped, groups_added_up, in_order, millicores_of
from podthaw_cli.scope import Scope
from podthaw_cli.times import is_doubtful

_WATCH_SECONDS = 3
_PROCESS_SORT_KEYS: dict[str, Callable[[Process], Any]] = {
    "cpu": lambda process: -(process.tree_millicores or 0),
    "memory": lambda process: -process.rss_bytes,
    "name": lambda process: process.command,
}


def _print_groups(usages: list[PodUsage], group_by: str, sort_by: str, now: float | None) -> None:
    groups = grouped(usages, group_by)
    totals = {name: replace(members[0], status=groups_added_up(members)) for name, members in groups.items()}
    rows = []
    for name in sorted(groups, key=lambda name: (SORT_KEYS[sort_by](totals[name]), name or "")):
        doubtful = sum(millicores_of(u.status) is None or is_doubtful(u.status, now) for u in groups[name])
        flagged = sum(bool(usage.status.conditions) for usage in groups[name])
        rows.append((name, len(groups[name]), *tables.usage_cells(totals[name].status, False), doubtful, flagged))
    print_table((group_by.upper(), "PODS", *tables.usage_header(False), "STALE-OR-UNKNOWN", "FLAGGED"), rows)


def _header(view: str, wide: bool, with_gpus: bool) -> Row:
    usage = tables.usage_header(wide)
    return {
        "pods": (*usage, *tables.GPU_HEADER * with_gpus, "PATTERN", "FLAG", "TOP-PROCESS"),
        "containers": ("CONTAINER", *usage),
        "processes": tables.process_header(wide, with_gpus),
        "threads": tables.THREAD_HEADER,
    }[view]


def _rows(usage: PodUsage, view: str, wide: bool, with_gpus: bool, sort_by: str, now: float | None) -> Iterable[Row]:
    status = usage.status
    if view == "containers":
        return [(tables.name_of(container), *tables.usage_cells(container, wide)) for container in status.containers]
    if view == "processes":
        return tables.process_rows(sorted(status.processes, key=_PROCESS_SORT_KEYS[sort_by]), wide, with_gpus)
    if view == "threads":
        return tables.thread_rows(status.processes)
    top_process = status.processes[0].command if status.processes else None
    figures = *tables.usage_cells(status, wide), *(tables.gpu_cells(status) if with_gpus else ())
    return [(*figures, tables.condition_of(usage, now), tables.flags_of(status), top_process)]


def _print(usages: list[PodUsage], scope: Scope, view: str, wide: bool, sort_by: str, now: float | None) -> None:
    namespaces = scope.all_namespaces or len({usage.metadata.namespace for usage in usages}) > 1
    shown = (namespaces, True, any(usage.status.valid_until for usage in usages), wide)
    rows: list[Row] = []
    with_gpus = any(usage.status.gpus for usage in usages)
    for usage in usages:
        pod = (usage.metadata.namespace, usage.metadata.name, tables.freshness(usage.status, now), usage.spec.node_name)
        rows += [(*compress(pod, shown), *row) for row in _rows(usage, view, wide, with_gpus, sort_by, now)]
    print_table((*compress(("NAMESPACE", "POD", "AGE", "NODE"), shown), *_header(view, wide, with_gpus)), rows)
    if view == "pods":
        notify(
            *(f"{u.metadata.name}: {remark}" for u in usages if (remark := description.about_kernel_memory(u.status)))
        )
    else:  # these views have no column for flags, and no row for a container that is down
        notify(*(f"{u.metadata.name}: {tables.flags_of(u.status)}" for u in usages if tables.state_of(u.status)))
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
    if at and (watch or view == "threads"):
        raise UnusableInput(f"--at does not go with --{'watch' if watch else 'threads, which are not recorded'}")
    source = open_source(scope, for_figures=True)
    earlier = Earlier(source, scope, at) if at else None
    while True:
        usages = in_order(earlier.usages(earlier.at) if earlier else flagged_usages(source), sort_by)
        if watch and sys.stdout.isatty():
            click.clear()
        if output in ("json", "yaml"):
            print_items(POD_USAGE, usages, output)
        elif not usages:
            notify(f"No pods found {source.where}.")
        elif group_by:
            _print_groups(usages, group_by, sort_by, source.now())
        else:
            _print(usages, scope, view, output == "wide", sort_by, source.now())
            if view in ("processes", "threads") and any(usage.status.truncated for usage in usages):
                notify(f"Only the heaviest processes are listed.{' podthaw inspect POD shows them all.' * (not at)}")
        if usages and output not in ("json", "yaml") and (earlier or source.listed_pods is None):
            notify(NOT_FLAGGED)
        notify(*source.notices)
        source.notices.clear()
        if not watch:
            return
        click.echo("---" if output == "yaml" else "")
        time.sleep(0 if scope.local else _WATCH_SECONDS)
