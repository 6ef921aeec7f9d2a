"""`recommend -o patch`: a strategic merge patch for each workload that can take one, and words for the others."""

from collections.abc import Collection, Sequence
from typing import NamedTuple

from podthaw.api.record import Json
from podthaw.rules.history.recommend import Recommendation, Template
from podthaw_cli.sources.templates import POD_SPECS, Templates

_MIB = 1 << 20


class Patch(NamedTuple):
    document: Json | None
    notes: list[str]


def _cpu(millicores: int) -> str:
    return f"{millicores}m"


def _memory(value: int) -> str:
    return str(value) if value % _MIB else f"{value // _MIB}Mi"


def _resources(item: Recommendation) -> Json:
    """A request goes with its limit, since the API server derives a missing one from the other.

    A CPU limit is set only where there is one, since a new one can only slow the container down.
    """
    old, new = item.current, item.recommended or item.current
    cpu_limit = new.limit_millicores if old.limit_millicores else None
    found: Json = {}
    for resource, spell, before, after in (
        ("cpu", _cpu, (old.request_millicores, old.limit_millicores), (new.request_millicores, cpu_limit)),
        ("memory", _memory, (old.request_bytes, old.limit_bytes), (new.request_bytes, new.limit_bytes)),
    ):
        if item.raises_only and before == after:
            continue
        for key, value in zip(("requests", "limits"), after, strict=True):
            if value:
                found.setdefault(key, {})[resource] = spell(value)
    return found


def _in_words(items: Sequence[Recommendation]) -> str:
    def of(item: Recommendation) -> str:
        resources = _resources(item)
        amounts = (f"{key}.{name}: {value}" for key in resources for name, value in resources[key].items())
        return f"for {item.container}, {', '.join(amounts)}"

    return "; ".join(map(of, items))


def _why_none(workload: str, template: Template | None, is_readable: bool, has_pod_resources: bool) -> str | None:
    kind = workload.partition("/")[0]
    if kind == "Job":
        return "a Job's pod template cannot be changed. Create it anew"
    if kind == "Pod":
        return "a pod has no template. Create it anew, or resize it in place where Kubernetes allows that,"
    if kind not in POD_SPECS:
        return f"podthaw does not know where a {kind} keeps its containers. Edit it"
    if is_readable and template is None:
        return "it does not exist now. If you create it again, do so"
    if template.has_pod_resources if template else has_pod_resources:
        return "its containers must fit the resources that it sets for the whole pod. Edit both"
    return None


def patch_for(items: Sequence[Recommendation], templates: Templates, with_pod_resources: Collection[str]) -> Patch:
    """`items` are those of one workload. `with_pod_resources` has NAMESPACE/WORKLOAD, as the history knows them."""
    namespace, workload = items[0].namespace, items[0].workload
    if not (items := [item for item in items if item.recommended and _resources(item)]):
        return Patch(None, [])
    template, is_readable = templates.get(namespace, workload), templates.are_readable(workload)
    if reason := _why_none(workload, template, is_readable, f"{namespace}/{workload}" in with_pod_resources):
        return Patch(None, [f"{workload} gets no patch, since {reason} with these amounts: {_in_words(items)}."])
    notes = []
    if template is None:
        notes.append(
            f"{workload} itself was not read, so its patch rests on its pods. Remove from the patch any container "
            "that a webhook injects, and compare it with the workload's present amounts."
        )
    elif absent := [item for item in items if item.container not in template.containers]:
        items = [item for item in items if item not in absent]
        notes.append(
            f"The pod template of {workload} lacks a container, which is injected or was removed, so no patch has it. "
            f"Where it is injected, set these amounts: {_in_words(absent)}."
        )
    if not items:
        return Patch(None, notes)
    if template and template.controller:
        notes.append(f"{workload} is managed by {template.controller}, which may undo a patch: set the amounts there.")
    kind_name, _, name = workload.partition("/")
    (kind, path), body = POD_SPECS[kind_name], Json()
    for item in items:
        containers = body.setdefault("initContainers" if item.init_container else "containers", [])
        containers.append({"name": item.container, "resources": _resources(item)})
    for key in reversed(path):
        body = {key: body}
    return Patch(kind.document({"name": name, "namespace": namespace}, **body), notes)
