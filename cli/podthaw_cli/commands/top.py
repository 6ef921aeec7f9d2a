"""`podthaw top`: a table of pods, containers, processes, threads or groups of pods."""

import dataclasses
import sys
import time
from collections.abc import Callable, Iterable
from itertools import compress
from typing import Any, NamedTuple

import click
from msgspec.structs import replace

from podthaw.api.kinds import NAMESPACES, NODE, POD, POD_USAGE
from podthaw.api.usage import PodUsage, Process
from podthaw.errors import NotFound, UnusableInput
from podthaw_cli.backends import open_backend
from podthaw_cli.backends.base import NOT_FLAGGED, Backend, PastUsage, flagged_usages
from podthaw_cli.commands.lookup import Takes, answer_about
from podthaw_cli.commands.suggestions import scope_hint
from podthaw_cli.commands.top_nodes import node_usages, print_nodes
from podthaw_cli.commands.visiting import offer_visit_for_missing_figures, offering_a_visit, visit_for_figures
from podthaw_cli.freshness import is_doubtful
from podthaw_cli.render import description, tables
from podthaw_cli.render.output import Row, notify, print_items, print_table
from podthaw_cli.render.tables import SORT_KEYS, group_usages, sort_usages, total_usage, used_millicores
from podthaw_cli.scope import Scope
from podthaw_cli.subjects import WORKLOAD_KINDS, is_of_workload

TAKES = Takes("top", (POD.name, *WORKLOAD_KINDS, NAMESPACES.name, NODE.name), whole_kinds=True)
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


class _Table(NamedTuple):
    output: str | None
    view: str
    group_by: str | None
    sort_by: str


def _of_subject(usages: list[PodUsage], scope: Scope) -> list[PodUsage]:
    if scope.kind not in WORKLOAD_KINDS:
        return usages
    return [u for u in usages if is_of_workload(u.metadata.name, u.spec.workload, scope.kind, scope.name)]


def pod_usages(backend: Backend, scope: Scope, past: PastUsage | None, may_be_gone: bool = False) -> list[PodUsage]:
    usages = _of_subject(past.usages(past.at) if past else flagged_usages(backend), scope)
    if not (usages or may_be_gone) and scope.name and scope.kind in WORKLOAD_KINDS:
        raise NotFound(f"no pod of {scope.kind.lower()}/{scope.name} runs {backend.where}")
    return usages


def _print_pods(backend: Backend, scope: Scope, table: _Table, past: PastUsage | None, usages: list[PodUsage]) -> None:
    output, view = table.output, table.view
    if output in ("json", "yaml"):
        print_items(POD_USAGE, usages, output)
        return
    if not usages:
        notify(f"No pods found {backend.where}.")
        return
    if table.group_by:
        _print_groups(usages, table.group_by, table.sort_by, backend.now())
    else:
        _print(usages, scope, view, output == "wide", table.sort_by, backend.now())
        if view in ("processes", "threads") and any(usage.status.truncated for usage in usages):
            hint = "" if past or scope.visit else " podthaw inspect POD shows them all."
            notify(f"Only the heaviest processes are listed.{hint}")
    if past or backend.listed_pods is None:
        notify(NOT_FLAGGED)


def pod_selection(scope: Scope) -> Scope:
    """The pods that a node or a namespace stands for."""
    if scope.kind == NODE.name:
        return scope.on_named_node()
    if scope.kind == NAMESPACES.name:
        return dataclasses.replace(scope, namespace=scope.name, all_namespaces=scope.name is None)
    return scope


def _clear_if(watch: bool) -> None:
    if watch and sys.stdout.isatty():
        click.clear()


def _show(source: Backend, asked: Scope, table: _Table, watch: bool, at: str | None) -> None:
    scope = pod_selection(asked)
    backend = source if scope is asked else source.about(scope)
    is_plain = table.view == "pods" and not table.group_by
    shows_nodes = scope.kind == NODE.name and is_plain and not (at or scope.selector)
    if is_plain and scope.kind not in (None, POD.name) and scope.name is None:
        table = table._replace(group_by="workload" if scope.kind in WORKLOAD_KINDS else scope.kind.lower())
    visit_for_figures(backend, scope)
    past = PastUsage(backend, scope, at) if at else None
    is_first = True
    while True:
        if shows_nodes:
            nodes = node_usages(backend, scope)
            _clear_if(watch)
            print_nodes(nodes, table.output, table.sort_by, backend.now())
        else:
            usages = pod_usages(backend, scope, past, may_be_gone=not is_first)
            _clear_if(watch)
            _print_pods(backend, scope, table, past, sort_usages(usages, table.sort_by))
            if is_first:
                offer_visit_for_missing_figures(backend, usages)
            if is_first and not usages and (hint := scope_hint(backend, dataclasses.replace(scope, kind=None))):
                notify(hint)
        notify(*backend.notices)
        backend.notices.clear()
        if not watch:
            return
        is_first = False
        click.echo("---" if table.output == "yaml" else "")
        time.sleep(0 if scope.local else _WATCH_SECONDS)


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
    table = _Table(output, view, group_by, sort_by)
    source = open_backend(scope, for_figures=True)

    def show(backend: Backend, asked: Scope) -> None:
        with offering_a_visit(backend, pod_selection(asked)):
            _show(backend, asked, table, watch, at)

    answer_about(source, scope, TAKES, show)
