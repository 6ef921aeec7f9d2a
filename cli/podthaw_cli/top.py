"""`podthaw top`."""

import sys
import time
from collections.abc import Callable
from typing import Any

import click

from podthaw.api.kinds import POD_USAGE
from podthaw.api.usage import Cpu, Memory, PodUsage, UsageStatus
from podthaw.errors import UnusableInput
from podthaw.rules import rates
from podthaw_cli import tables
from podthaw_cli.options import Scope
from podthaw_cli.output import Row, notify, print_items, print_table
from podthaw_cli.tables import millicores_of, working_set_of

_WATCH_SECONDS = 3
SORT_KEYS: dict[str, Callable[[PodUsage], Any]] = {
    "cpu": lambda usage: -(millicores_of(usage.status) or 0),
    "memory": lambda usage: -(working_set_of(usage.status) or 0),
    "name": lambda usage: 0,
}
GROUP_KEYS: dict[str, Callable[[PodUsage], str | None]] = {
    "workload": lambda usage: "/".join(
        filter(None, [usage.metadata.namespace, usage.spec.workload or f"Pod/{usage.metadata.name}"])
    ),
    "namespace": lambda usage: usage.metadata.namespace,
    "node": lambda usage: usage.spec.node_name,
}


def in_order(usages: list[PodUsage], sort_by: str) -> list[PodUsage]:
    return sorted(usages, key=lambda u: (SORT_KEYS[sort_by](u), u.metadata.namespace or "", u.metadata.name))


def added_up(members: list[PodUsage]) -> UsageStatus:
    """The sum of the pods that have figures. A request or limit is known only if all of those have one."""
    cpus = [u.status.cpu for u in members if u.status.cpu and u.status.cpu.millicores is not None]
    memories = [u.status.memory for u in members if u.status.memory and u.status.memory.working_set_bytes is not None]
    return UsageStatus(
        cpu=Cpu(
            millicores=rates.total(cpu.millicores for cpu in cpus),
            request_millicores=rates.total(cpu.request_millicores for cpu in cpus),
            limit_millicores=rates.total(cpu.limit_millicores for cpu in cpus),
            throttled_percent=rates.highest(cpu.throttled_percent for cpu in cpus),
        ),
        memory=Memory(
            working_set_bytes=rates.total(memory.working_set_bytes for memory in memories),
            request_bytes=rates.total(memory.request_bytes for memory in memories),
            limit_bytes=rates.total(memory.limit_bytes for memory in memories),
        ),
    )


def grouped(usages: list[PodUsage], group_by: str) -> dict[str | None, list[PodUsage]]:
    groups: dict[str | None, list[PodUsage]] = {}
    for usage in usages:
        groups.setdefault(GROUP_KEYS[group_by](usage), []).append(usage)
    return groups


def _group_table(usages: list[PodUsage], group_by: str, sort_by: str, now: float | None) -> tuple[Row, list[Row]]:
    rows = []
    for name, members in grouped(usages, group_by).items():
        total = PodUsage(members[0].metadata, members[0].spec, added_up(members))
        doubtful = sum(millicores_of(u.status) is None or tables.is_stale(u.status, now) for u in members)
        rows.append(
            (
                (SORT_KEYS[sort_by](total), name or ""),
                (name, len(members), *tables.usage_cells(total.status, False), doubtful),
            )
        )
    return (group_by.upper(), "PODS", *tables.USAGE_HEADER, "STALE-OR-UNKNOWN"), [
        row for _, row in sorted(rows, key=lambda r: r[0])
    ]


def _table(
    usages: list[PodUsage], view: str, wide: bool, sort_by: str, now: float | None
) -> tuple[Row, list[tuple[PodUsage, Row]]]:
    header = (*tables.USAGE_HEADER, *(tables.WIDE_USAGE_HEADER if wide else ()))
    if view == "containers":
        rows = [(u, (tables.name_of(c), *tables.usage_cells(c, wide))) for u in usages for c in u.status.containers]
        return ("CONTAINER", *header), list(rows)
    if view == "processes":
        keys: dict[str, Callable[[Any], Any]] = {
            "cpu": lambda p: -(p.tree_millicores or 0),
            "memory": lambda p: -p.rss_bytes,
            "name": lambda p: p.command,
        }
        return tables.process_header(wide), [
            (u, row) for u in usages for row in tables.process_rows(sorted(u.status.processes, key=keys[sort_by]), wide)
        ]
    if view == "threads":
        return tables.THREAD_HEADER, [(u, row) for u in usages for row in tables.thread_rows(u.status.processes)]
    return (*header, "PATTERN", "TOP-PROCESS"), [
        (
            u,
            (
                *tables.usage_cells(u.status, wide),
                tables.condition_of(u, now),
                next((p.command for p in u.status.processes), None),
            ),
        )
        for u in usages
    ]


def _print(usages: list[PodUsage], scope: Scope, view: str, wide: bool, sort_by: str, now: float | None) -> None:
    header, rows = _table(usages, view, wide, sort_by, now)
    namespaces = scope.all_namespaces or len({usage.metadata.namespace for usage in usages}) > 1
    ages = any(usage.status.valid_until for usage in usages)
    print_table(
        (*["NAMESPACE"] * namespaces, "POD", *["AGE"] * ages, *["NODE"] * wide, *header),
        (
            (
                *[u.metadata.namespace] * namespaces,
                u.metadata.name,
                *[tables.freshness(u.status, now)] * ages,
                *[u.spec.node_name] * wide,
                *row,
            )
            for u, row in rows
        ),
    )
    if view in ("processes", "threads") and any(usage.status.truncated for usage in usages):
        notify("Only the heaviest processes are listed. podthaw inspect POD shows them all.")


def show_top(scope: Scope, output: str | None, group_by: str | None, sort_by: str, watch: bool, **views: bool) -> None:
    view = next((name for name in ("threads", "processes", "containers") if views[name]), "pods")
    if group_by and view != "pods":
        raise UnusableInput(f"--group-by adds up pods, so it does not go with --{view}")
    if watch and scope.recording is not None:
        raise UnusableInput("a recording does not change: play it with podthaw live --from")
    source = scope.source()
    while True:
        usages = in_order(source.usages(), sort_by)
        if watch and sys.stdout.isatty():
            click.clear()
        if output in ("json", "yaml"):
            print_items(POD_USAGE, usages, output)
        elif not usages:
            notify(f"No pods found {source.where}.")
        elif group_by:
            print_table(*_group_table(usages, group_by, sort_by, source.now()))
        else:
            _print(usages, scope, view, output == "wide", sort_by, source.now())
        notify(*source.notices)
        if not watch:
            return
        click.echo("---" if output == "yaml" else "")
        time.sleep(0 if scope.local else _WATCH_SECONDS)
