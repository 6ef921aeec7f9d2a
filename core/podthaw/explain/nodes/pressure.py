"""Pods that the kubelet evicted: for the node's lack of memory, disk space or PIDs, or for a storage limit of their own.

Under pressure the kubelet first evicts the pods that exceed their requests, however small they are. So its words "has
larger consumption of" blame a pod that uses a few KiB and requests nothing. Only the pod's share of the node tells a
culprit from a bystander, unless the node's sidecar has seen who took the most.
"""

from typing import NamedTuple

from msgspec.structs import replace

from podthaw.api.ending import Eviction
from podthaw.api.node_health import FaultRole
from podthaw.api.record import unix_seconds
from podthaw.bundle.model import Subject
from podthaw.explain.finding import Finding
from podthaw.explain.node_health.roles import culprit_in_words, fault_of, is_victim
from podthaw.explain.nodes.causes import EvictionCause
from podthaw.explain.nodes.conditions import FREE_INODES, PRESSURES
from podthaw.explain.nodes.ending import ended_at, quote_ending
from podthaw.explain.nodes.eviction_message import (
    CONTAINER_LIMIT,
    EMPTY_DIR,
    HAD_CONDITION,
    LOW_ON,
    POD_LIMIT,
    THRESHOLD,
    USE,
)
from podthaw.explain.nodes.ties import shortage_behind
from podthaw.explain.pod_context import PodContext
from podthaw.explain.pod_status import own_containers
from podthaw.kube.objects import ObjectCondition
from podthaw.kube.pod_spec import parse_quantity
from podthaw.quotes import gist
from podthaw.text import as_text, format_bytes

_CULPRIT_SHARE = 0.1  # of what the node can allocate
_CULPRIT_BYTES = 1 << 30  # if the node's size is unknown

_CONDITIONS_BY_RESOURCE = {
    "memory": "MemoryPressure",
    "pids": "PIDPressure",
    **dict.fromkeys(("ephemeral-storage", "inodes", "nodefs", "imagefs", "nodefsInodes"), "DiskPressure"),
    **{condition: condition for condition in PRESSURES},
}

_RAISE_SIZE_LIMIT = (
    "Raise the sizeLimit of the volume {volume} in {owner}, or have the program clean up what it writes there. "
    "Data that must grow belongs on a PersistentVolumeClaim."
)
_RAISE_STORAGE_LIMIT = (
    "Raise the ephemeral-storage limit in {owner}, or write less: logs, files outside volumes and emptyDirs all count. "
    "Data that must grow belongs on a PersistentVolumeClaim."
)
_REQUEST_MEMORY = (
    "Raise the memory request in {owner} to what it really uses, so that it is placed where there is room, and give it a "
    "limit. If its use keeps growing, look for a leak."
)
_REQUEST_STORAGE = (
    "Have it write less to its logs and outside its volumes, or move that data to a PersistentVolumeClaim. "
    "An ephemeral-storage request and limit in {owner} get it a node with room, and protect its neighbours."
)
_STOP_THE_LEAK = (
    "Find what piles up processes or threads in {owner}. The kubelet's podPidsLimit protects its neighbours."
)
_DESCRIBE = (
    "Read its Events and its node's: `kubectl describe pod {pod} -n {namespace}`, `kubectl describe node {node}`."
)


class _Use(NamedTuple):
    who: str  # such as "container app"
    used: float
    request: float


def _size(quantity: str) -> str:
    return format_bytes(parse_quantity(quantity) or 0)


def _uses(message: str) -> list[_Use]:
    """The largest first."""
    uses = [
        _Use(
            f"container {name}" if kind == "Container" else "pod", parse_quantity(used) or 0, parse_quantity(asked) or 0
        )
        for kind, name, used, asked in USE.findall(message)
    ]
    return sorted(uses, key=lambda use: -use.used)


def _recorded_uses(context: PodContext) -> list[_Use]:
    """Memory in the last minute before the eviction, the largest first. The kubelet names only what exceeds its request."""
    uses = []
    for status in own_containers(context.pod):
        record = context.ending_of(status)
        memory = record.status.memory if record and record.is_latest else None
        if memory and memory.working_set_bytes is not None:
            spec = context.pod.spec.container(status.name)
            request = spec.request("memory") if spec else None
            uses.append(_Use(f"container {status.name}", memory.working_set_bytes, request or 0))
    return sorted(uses, key=lambda use: -use.used)


def _known_uses(context: PodContext, message: str, kind: str) -> list[_Use]:
    return _uses(message) or (_recorded_uses(context) if kind == "MemoryPressure" else [])


def _use_in_words(use: _Use) -> str:
    request = f"a request of {format_bytes(use.request)}" if use.request else "no request"
    return f"{format_bytes(use.used)}, with {request}"


def _pressure_type(message: str) -> str | None:
    match = LOW_ON.search(message) or HAD_CONDITION.search(message)
    return _CONDITIONS_BY_RESOURCE.get(match[1]) if match else None


def lasting_pressure(context: PodContext, message: str) -> ObjectCondition | None:
    """The node's condition, if it has been true ever since the eviction."""
    kind = _pressure_type(message)
    condition = context.node.status.condition(kind) if kind and context.node else None
    if condition is None or condition.status != "True":
        return None
    began, ended = condition.last_transition_time, ended_at(context.pod)
    is_later_pressure = began and ended and (began - ended).total_seconds() > 60  # the condition follows with a delay
    return None if is_later_pressure else condition


def _shortage(context: PodContext, message: str, kind: str) -> str:
    """Such as "node1 ran low on memory (80Mi left, below the threshold of 100Mi)"."""
    if "inodes" in message.lower():
        return f"{context.pod.spec.node_name} ran low on inodes"
    lacks = "disk space, its ephemeral-storage" if kind == "DiskPressure" else PRESSURES[kind].lacks
    figures = ""
    if match := THRESHOLD.search(message):
        threshold, left = match.groups() if kind == "PIDPressure" else map(_size, match.groups())
        figures = f" ({left} left, below the threshold of {threshold})"
    return f"{context.pod.spec.node_name} ran low on {lacks}{figures}"


def _for_its_own_use(context: PodContext, message: str, kind: str) -> Finding | None:
    uses = _known_uses(context, message, kind)
    resource = "memory" if kind == "MemoryPressure" else "ephemeral-storage"
    allocatable = parse_quantity(context.node.status.allocatable.get(resource, "")) if context.node else None
    used = sum(use.used for use in uses)
    if not uses or used < (allocatable * _CULPRIT_SHARE if allocatable else _CULPRIT_BYTES):
        return None
    share = f", which is {uses[0].used / allocatable:.0%} of the node's" if allocatable else ""
    summary = (
        f"The kubelet evicted the pod when node {_shortage(context, message, kind)}. "
        f"Its {uses[0].who} itself used {_use_in_words(uses[0])}{share}."
    )
    return context.finding(
        EvictionCause.OWN_USE,
        summary,
        context.step(_REQUEST_MEMORY if resource == "memory" else _REQUEST_STORAGE),
        quotes=[quote_ending(context.pod, message)],
        since=ended_at(context.pod),
        variant=resource,
    )


def _as_a_bystander(context: PodContext, message: str, kind: str, heaviest_user: str) -> Finding:
    """It has the cause and the subject of the node's own finding, so that the two are told as one."""
    pod, uses = context.pod, _known_uses(context, message, kind)
    still = f", and still has {kind}" if lasting_pressure(context, message) else ""
    did = "rejected and marked Evicted" if HAD_CONDITION.search(message) else "evicted"
    summary = f"Node {_shortage(context, message, kind)}{still}, so its kubelet {did} pods such as {pod.metadata.name}."
    # The kubelet's figure for a container leaves the pod's volumes out.
    on_disk = [v.name for v in pod.spec.volumes if v.empty_dir is not None and not v.is_in_memory]
    if heaviest_user:
        summary += f" The heaviest user was {heaviest_user}."
    elif kind == "DiskPressure" and on_disk and did == "evicted":
        used = f"Its {uses[0].who} used only {_use_in_words(uses[0])}, but" if uses else "It may be the cause:"
        summary += f" {used} the kubelet does not say how much its emptyDir {on_disk[0]} held."
    elif uses:
        verdict = "did not fill the disk" if kind == "DiskPressure" else "was not the cause"
        summary += f" That pod {verdict}: its {uses[0].who} used only {_use_in_words(uses[0])}."
    return context.finding(
        PRESSURES[kind].cause,
        summary,
        context.step(FREE_INODES if "inodes" in message.lower() else PRESSURES[kind].step),
        quotes=[quote_ending(pod, message)],
        since=ended_at(pod),
        subject=Subject.of_node(pod.spec.node_name or ""),
    )


def _recorded_eviction(context: PodContext) -> Eviction | None:
    """If it says who had taken the most. It lasts longer than the node's finding, and a namespace's team may read it."""
    records = filter(None, map(context.ending_of, own_containers(context.pod)))
    evictions = (record.ending.eviction for record in records if record.is_latest)
    return next((eviction for eviction in evictions if eviction and eviction.heaviest_user), None)


def _as_the_heaviest(context: PodContext, message: str, kind: str, who: str) -> Finding:
    summary = f"The kubelet evicted the pod when node {_shortage(context, message, kind)}. The heaviest user was {who}."
    steps = {"MemoryPressure": _REQUEST_MEMORY, "DiskPressure": _REQUEST_STORAGE}
    return context.finding(
        EvictionCause.OWN_USE,
        summary,
        context.step(steps.get(kind, _STOP_THE_LEAK)),
        quotes=[quote_ending(context.pod, message)],
        since=ended_at(context.pod),
        variant=kind,
    )


def _for_a_shortage(context: PodContext, message: str, kind: str) -> Finding:
    pod, match = context.pod, LOW_ON.search(message) or HAD_CONDITION.search(message)
    shortage = shortage_behind(context, match and match[1], unix_seconds(ended_at(pod)))
    found = shortage.evidence if shortage else None
    hedge = "probably " if found and found.likely else ""
    recorded = _recorded_eviction(context)
    if recorded and recorded.is_heaviest_user:
        return _as_the_heaviest(context, message, kind, as_text(recorded.heaviest_user or ""))
    if found and (fault := fault_of(found, pod)) and fault.role == FaultRole.CULPRIT:
        detail = f" ({as_text(fault.detail)})" if fault.detail else ""
        return _as_the_heaviest(context, message, kind, f"{hedge}this pod itself{detail}")
    # A finding that lasts names whoever has the most now, which is someone else once the culprit is evicted too.
    then = as_text(recorded.heaviest_user or "") if recorded else ""
    if own_use := _for_its_own_use(context, message, kind):
        who = then or (hedge + culprit_in_words(found.culprits[0]) if found and found.culprits else "")
        return replace(own_use, summary=f"{own_use.summary} The heaviest user was {who}.") if who else own_use
    if shortage is None:
        return _as_a_bystander(context, message, kind, then)
    did = "rejected" if HAD_CONDITION.search(message) else "evicted"
    summary = shortage.summary
    if found and (found.warning or not is_victim(found, pod)):  # or else it tells of this eviction itself
        summary += f" For that, the kubelet {did} pods such as {pod.metadata.name}."
    if then and not (found and found.culprits and found.culprits[0].pod):
        summary += f" The heaviest user then was {then}."
    quotes = [quote_ending(pod, message), *shortage.quotes]
    return replace(shortage, summary=summary, quotes=quotes, stands_for=(PRESSURES[kind].cause,))


def evicted(context: PodContext, message: str) -> Finding:
    """`message` is the kubelet's, from the pod's status or from an Event."""
    said = quote_ending(context.pod, message)

    def finding(cause: EvictionCause, why: str, step: str, variant: str = "") -> Finding:
        summary = f"The kubelet evicted the pod{why}"
        return context.finding(cause, summary, step, quotes=[said], since=ended_at(context.pod), variant=variant)

    if match := EMPTY_DIR.search(message):
        why = f" because its emptyDir volume {match[1]} grew beyond its sizeLimit of {match[2]}."
        return finding(EvictionCause.EMPTY_DIR_LIMIT, why, context.step(_RAISE_SIZE_LIMIT, volume=match[1]), match[1])
    if match := CONTAINER_LIMIT.search(message):
        why = f" because container {match[1]} wrote more than its ephemeral-storage limit of {match[2]}."
        return finding(EvictionCause.STORAGE_LIMIT, why, context.step(_RAISE_STORAGE_LIMIT))
    if match := POD_LIMIT.search(message):
        why = f" because it wrote more than its containers' total ephemeral-storage limit of {match[1]}."
        return finding(EvictionCause.STORAGE_LIMIT, why, context.step(_RAISE_STORAGE_LIMIT))
    if kind := _pressure_type(message):
        return _for_a_shortage(context, message, kind)
    why = f", for a reason that podthaw does not know: {gist(said, 300)}" if message else ", and gave no reason."
    return finding(EvictionCause.EVICTED, why, context.step(_DESCRIBE))
