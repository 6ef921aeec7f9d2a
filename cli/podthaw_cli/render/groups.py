"""Sorts pods, groups them and adds them up."""

from collections.abc import Callable
from typing import Any

from podthaw.api.usage import Cpu, Memory, PodUsage, UsageStatus
from podthaw.rules.usage import rates
from podthaw_cli.render.tables import millicores_of, working_set_of

SORT_KEYS: dict[str, Callable[[PodUsage], Any]] = {
    "cpu": lambda usage: -(millicores_of(usage.status) or 0),
    "memory": lambda usage: -(working_set_of(usage.status) or 0),
    "name": lambda usage: 0,
}
_GROUP_KEYS: dict[str, Callable[[PodUsage], str | None]] = {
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
        groups.setdefault(_GROUP_KEYS[group_by](usage), []).append(usage)
    return groups
