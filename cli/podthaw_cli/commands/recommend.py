"""`podthaw recommend`: gathers the history for `sizing`, and prints its advice as a table, a document or patches.

`-o patch` gives a strategic merge patch for each workload that can take one, and the amounts in words for the others.
"""

from collections.abc import Callable, Collection, Sequence
from dataclasses import replace
from functools import partial
from itertools import groupby
from typing import NamedTuple

import click

from podthaw.api.history import HistorySpec
from podthaw.api.kinds import POD
from podthaw.api.record import Json, format_time, to_json
from podthaw.errors import NotFound, UnusableInput
from podthaw.history.coverage import Hole, HoleCause
from podthaw.history.model import PodPast
from podthaw.history.runs import workload_of
from podthaw.kube.selectors import Selector, parse_selector
from podthaw_cli.backends import open_backend
from podthaw_cli.backends.base import Backend, require_clock
from podthaw_cli.backends.history import describe_hole
from podthaw_cli.backends.workloads import POD_SPECS, WorkloadTemplates
from podthaw_cli.commands.lookup import Takes, answer_about
from podthaw_cli.commands.suggestions import scope_hint, with_hint
from podthaw_cli.render.description import paragraph
from podthaw_cli.render.output import Row, cores, duration, notify, print_document, print_table, say, share, size
from podthaw_cli.scope import Scope
from podthaw_cli.sizing import Recommendation, WorkloadTemplate, recommendations
from podthaw_cli.subjects import WORKLOAD_KINDS
from podthaw_cli.times import parse_length, parse_moment

TAKES = Takes("recommend", (POD.name, *WORKLOAD_KINDS), whole_kinds=True, custom_kinds=True)
_MIB = 1 << 20

_AMOUNTS = (("request_millicores", cores), ("limit_millicores", cores), ("request_bytes", size), ("limit_bytes", size))
_HEADER = ("WORKLOAD", "CONTAINER", "PODS", "WATCHED", "CPU-REQUEST", "CPU-LIMIT", "MEMORY-REQUEST", "MEMORY-LIMIT")
_WIDE_HEADER = ("AVERAGE-CPU", "P90-CPU", "PEAK-CPU", "THROTTLED", "P99-MEMORY", "PEAK-MEMORY", "OOM")
_A_DAY_SECONDS = 86400
_HARMLESS_GAP_SECONDS = 600  # such as the upgrade of a sidecar, or the reboot of a node
_MAX_REASONS = 3  # in an error's one line


class _Patch(NamedTuple):
    document: Json | None  # None if the workload gets no patch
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
    for resource, format_amount, before, after in (
        ("cpu", _cpu, (old.request_millicores, old.limit_millicores), (new.request_millicores, cpu_limit)),
        ("memory", _memory, (old.request_bytes, old.limit_bytes), (new.request_bytes, new.limit_bytes)),
    ):
        if item.raises_only and before == after:
            continue
        for key, value in zip(("requests", "limits"), after, strict=True):
            if value:
                found.setdefault(key, {})[resource] = format_amount(value)
    return found


def _describe_amounts(items: Sequence[Recommendation]) -> str:
    def describe(item: Recommendation) -> str:
        resources = _resources(item)
        amounts = (f"{key}.{name}: {value}" for key in resources for name, value in resources[key].items())
        return f"for {item.container}, {', '.join(amounts)}"

    return "; ".join(map(describe, items))


def _why_no_patch(
    workload: str, template: WorkloadTemplate | None, is_readable: bool, has_pod_resources: bool
) -> str | None:
    kind = workload.partition("/")[0]
    if kind == "Job":
        return "a Job's pod template cannot be changed. Create it anew"
    if kind == "Pod":
        return "a pod has no template. Create it anew, or resize it in place where Kubernetes allows that,"
    if kind not in POD_SPECS:
        return f"podthaw does not know where a {kind} keeps its containers. Edit it"
    if is_readable and template is None:
        return "it does not exist now. If you create it again, do so"
    if template is not None:
        has_pod_resources = template.has_pod_resources
    if has_pod_resources:
        return "its containers must fit the resources that it sets for the whole pod. Edit both"
    return None


def _patch_for(
    items: Sequence[Recommendation], templates: WorkloadTemplates, with_pod_resources: Collection[str]
) -> _Patch:
    """`items` are those of one workload. `with_pod_resources` has NAMESPACE/WORKLOAD, as the history knows them."""
    namespace, workload = items[0].namespace, items[0].workload
    items = [item for item in items if item.recommended and _resources(item)]
    if not items:
        return _Patch(None, [])
    template = templates.get(namespace, workload)
    is_readable = templates.are_readable(workload)
    if reason := _why_no_patch(workload, template, is_readable, f"{namespace}/{workload}" in with_pod_resources):
        return _Patch(
            None, [f"{workload} gets no patch, since {reason} with these amounts: {_describe_amounts(items)}."]
        )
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
            f"Where it is injected, set these amounts: {_describe_amounts(absent)}."
        )
    if not items:
        return _Patch(None, notes)
    if template and template.controller:
        notes.append(f"{workload} is managed by {template.controller}, which may undo a patch: set the amounts there.")
    kind_name, _, name = workload.partition("/")
    kind, path = POD_SPECS[kind_name]
    body: Json = {}
    for item in items:
        containers = body.setdefault("initContainers" if item.init_container else "containers", [])
        containers.append({"name": item.container, "resources": _resources(item)})
    for key in reversed(path):
        body = {key: body}
    return _Patch(kind.document({"name": name, "namespace": namespace}, **body), notes)


def _change(item: Recommendation, name: str, format_amount: Callable[[int | None], str]) -> str:
    old, new = getattr(item.current, name), getattr(item.recommended or item.current, name)
    before, after = ("none" if value is None else format_amount(value) for value in (old, new))
    return f"{before} → {'?' if item.raises_only and old == new else after}"


def _row(item: Recommendation, wide: bool) -> Row:
    changes = [_change(item, name, format_amount) for name, format_amount in _AMOUNTS]
    row = item.workload, item.container, item.pods, duration(item.observed_seconds), *changes
    if not wide:
        return row
    used = item.used
    cpu = map(cores, (used.average_millicores, used.p90_millicores, used.peak_millicores))
    memory = size(used.p99_working_set_bytes), size(used.peak_working_set_bytes), used.oom_kills
    return *row, *cpu, share(used.throttled_percent, 100), *memory


def short_watch_notes(items: Sequence[Recommendation]) -> list[str]:
    if any(item.recommended and item.observed_seconds < _A_DAY_SECONDS for item in items):
        return ["What was watched for less than a day may not have had its daily peak."]
    return []


def _notes(items: Sequence[Recommendation]) -> list[str]:
    notes = [f"{item.workload}, {item.container}: {note}" for item in items for note in item.notes]
    return notes + short_watch_notes(items)


def _print_table(items: list[Recommendation], wide: bool) -> None:
    header = [*_HEADER, *_WIDE_HEADER] if wide else [*_HEADER]
    rows = [_row(item, wide) for item in items]
    if len({item.namespace for item in items}) > 1:
        header.insert(0, "NAMESPACE")
        rows = [(item.namespace, *row) for item, row in zip(items, rows, strict=True)]
    print_table(header, rows)
    notes = _notes(items)
    if any(not item.raises_only and not item.current.limit_millicores for item in items):
        notes.append(
            "A container needs no CPU limit. One is shown in case a policy demands it, and -o patch adds none."
        )
    if notes:
        say()
    for note in notes:
        paragraph(note)


def _print_patches(
    items: list[Recommendation], templates: WorkloadTemplates, pasts: list[PodPast], notices: list[str]
) -> None:
    """Each patch has its caveats as comments, since it may be applied long after standard error was read."""
    with_pod_resources = {
        f"{past.run.namespace}/{workload_of(past.run)}" for past in pasts if past.run.has_pod_resources
    }
    workloads = [list(own) for _, own in groupby(items, lambda item: (item.namespace, item.workload))]
    patches = [_patch_for(own, templates, with_pod_resources) for own in workloads]
    notes = [note for patch in patches for note in patch.notes] + _notes(items)
    printable = [
        (own, patch.document, patch.notes) for own, patch in zip(workloads, patches, strict=True) if patch.document
    ]
    if not printable:
        raise UnusableInput(" ".join(["there is nothing to patch.", *notes[:_MAX_REASONS]]))
    notify(*notes)
    for number, (own, document, caveats) in enumerate(printable):
        if number:
            click.echo("---")
        for caveat in (*_notes(own), *caveats, *notices):
            say(f"# {caveat}")
        print_document(document, "yaml")


def _prevents_lowering(hole: Hole, since: float) -> bool:
    """True for a missing node, and for a long gap after `since`, which is the span that lowering would rest on."""
    is_long_gap = hole.cause == HoleCause.GAP and hole.until - max(hole.at, since) > _HARMLESS_GAP_SECONDS
    return hole.is_missing_node or is_long_gap


def _why_pods_are_unseen(scope: Scope, holes: list[Hole], namespace: str, workload: str) -> str | None:
    """Why some of that workload's pods may be missing from the answers."""
    is_one_pod = workload.startswith("Pod/")
    if scope.name and not is_one_pod and (scope.workload or "").lower() != workload.lower():
        return f"only a part of its pods was asked about. Ask about {workload.lower()}"
    if scope.node and not is_one_pod:
        return "only its pods on one node were asked about. Ask without --node"
    if hole := next((hole for hole in holes if hole.may_hide(namespace, workload)), None):
        reason = f"one of its pods may have used more unseen, as {describe_hole(hole)}"
        if hole.cause in (HoleCause.GONE, HoleCause.DAMAGED):
            reason += ". A --since that begins after that leaves it out"
        return reason
    return None


def _of_selected_workloads(pasts: list[PodPast], matches: Selector) -> list[PodPast]:
    """A selector chooses workloads. All of their pods count, since all of them get the new amounts."""
    chosen = {(past.run.namespace, workload_of(past.run)) for past in pasts if matches(past.run.labels)}
    return [past for past in pasts if (past.run.namespace, workload_of(past.run)) in chosen]


def _of_kind(pasts: list[PodPast], scope: Scope) -> list[PodPast]:
    """For a kind with no name, as in `recommend deployments`."""
    if scope.name or scope.kind not in WORKLOAD_KINDS:
        return pasts
    return [past for past in pasts if workload_of(past.run).startswith(f"{scope.kind}/")]


class Advice(NamedTuple):
    backend: Backend
    items: list[Recommendation]
    templates: WorkloadTemplates
    pasts: list[PodPast]
    notices: list[str]


def read_advice(source: Backend, scope: Scope, since: str, min_seconds: int) -> Advice:
    pod, workload = scope.pod, scope.workload if scope.name else None
    matches = parse_selector(scope.selector or "")
    backend = source.about(replace(scope, selector=None))
    now = require_clock(backend)
    start = parse_moment("--since", since, now)
    spec = HistorySpec(format_time(start), pod_name=pod, workload=workload, percentiles=True, placements=True)
    answers = backend.past(spec)
    pasts = _of_selected_workloads(_of_kind([past for _, past in answers.pasts()], scope), matches)
    holes = [hole for hole in answers.holes(start, now) if _prevents_lowering(hole, now - min_seconds)]
    templates = WorkloadTemplates(getattr(backend, "client", None), backend.namespace)
    with backend.explaining():
        items = recommendations(
            pasts, min_seconds, lambda *key: _why_pods_are_unseen(scope, holes, *key), templates.get
        )
    notices = answers.notices(start, now)
    if not items and (scope.name or notices):
        what = (workload or pod or "any container").lower()
        raise NotFound(" ".join([f"there is no history of {what} {backend.where}.", *notices]))
    if backend.is_saved and any(not item.raises_only and not item.workload.startswith("Pod/") for item in items):
        notices.append("A recording holds one node's history. Pods on other nodes may have used more.")
    return Advice(backend, items, templates, pasts, notices)


def _show(source: Backend, scope: Scope, since: str, min_seconds: int, output: str | None) -> None:
    backend, items, templates, pasts, notices = read_advice(source, scope, since, min_seconds)
    if output == "patch":
        _print_patches(items, templates, pasts, notices)
    elif output in ("json", "yaml"):
        print_document({"items": list(map(to_json, items))}, output)
    elif items:
        _print_table(items, wide=output == "wide")
    else:
        notify(with_hint(f"No container has a history {backend.where}.", scope_hint(backend, scope)))
    notify(*notices, *backend.notices)


def show_recommendations(scope: Scope, since: str, min_span: str, output: str | None) -> None:
    show = partial(_show, since=since, min_seconds=parse_length("--min-span", min_span), output=output)
    answer_about(open_backend(scope), scope, TAKES, show)
