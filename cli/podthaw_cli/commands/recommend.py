"""`podthaw recommend`."""

from dataclasses import replace
from itertools import groupby

import click

from podthaw.api.history import HistorySpec
from podthaw.api.record import Json, format_time, to_json
from podthaw.errors import UnusableInput
from podthaw.rules.history.recommend import Recommendation, recommendations
from podthaw_cli.render.description import paragraph
from podthaw_cli.render.output import Row, cores, duration, notify, print_document, print_table, say, share, size
from podthaw_cli.scope import Scope
from podthaw_cli.sources.earlier import present_of
from podthaw_cli.sources.opening import open_source
from podthaw_cli.sources.targets import parse_target
from podthaw_cli.times import parse_length, parse_moment

_TEMPLATE = ("spec", "template", "spec")
_POD_SPECS = {
    **dict.fromkeys(("Deployment", "StatefulSet", "DaemonSet", "ReplicaSet"), ("apps/v1", _TEMPLATE)),
    "Job": ("batch/v1", _TEMPLATE),
    "CronJob": ("batch/v1", ("spec", "jobTemplate", *_TEMPLATE)),
    "Pod": ("v1", ("spec",)),
}
_AMOUNTS = (("request_millicores", cores), ("limit_millicores", cores), ("request_bytes", size), ("limit_bytes", size))
_USED = ("AVERAGE-CPU", "P90-CPU", "PEAK-CPU", "THROTTLED", "P99-MEMORY", "PEAK-MEMORY", "OOM")
_A_DAY_SECONDS = 86400


def _row(item: Recommendation, wide: bool) -> Row:
    changes = [
        f"{spell(getattr(item.current, name)).replace('-', 'none')} → "
        f"{spell(getattr(item.recommended, name)) if item.recommended else '?'}"
        for name, spell in _AMOUNTS
    ]
    used = item.used
    cpu = (
        *map(cores, (used.average_millicores, used.p90_millicores, used.peak_millicores)),
        share(used.throttled_percent, 100),
    )
    memory = size(used.p99_working_set_bytes), size(used.peak_working_set_bytes), used.oom_kills
    return item.workload, item.container, item.pods, duration(item.observed_seconds), *changes, *(cpu + memory) * wide


def _notes(items: list[Recommendation]) -> list[str]:
    return [f"{item.workload}, {item.container}: {note}" for item in items for note in item.notes]


def _print(items: list[Recommendation], wide: bool) -> None:
    several = len({item.namespace for item in items}) > 1
    header = ("WORKLOAD", "CONTAINER", "PODS", "WATCHED", "CPU-REQUEST", "CPU-LIMIT", "MEMORY-REQUEST", "MEMORY-LIMIT")
    rows = [(*[item.namespace] * several, *_row(item, wide)) for item in items]
    print_table((*["NAMESPACE"] * several, *header, *_USED * wide), rows)
    notes = _notes(items)
    if any(item.recommended and item.observed_seconds < _A_DAY_SECONDS for item in items):
        notes.append("What was watched for less than a day may not have had its daily peak.")
    if any(item.recommended and not item.current.limit_millicores for item in items):
        notes.append(
            "A container needs no CPU limit. One is shown in case a policy demands it, and -o patch adds none."
        )
    if notes:
        say()
    for note in notes:
        paragraph(note)


def _resources(item: Recommendation) -> Json:
    """A CPU limit is set only where there is one, since a new one can only slow the container down."""
    new = item.recommended or item.current
    limit = new.limit_millicores if item.current.limit_millicores else None
    found = {}
    for key, cpu, memory in (
        ("requests", new.request_millicores, new.request_bytes),
        ("limits", limit, new.limit_bytes),
    ):
        found[key] = ({"cpu": f"{cpu}m"} if cpu else {}) | ({"memory": f"{memory >> 20}Mi"} if memory else {})
    return {key: amounts for key, amounts in found.items() if amounts}


def _patch(namespace: str, workload: str, items: list[Recommendation], notes: list[str]) -> Json | None:
    kind, _, name = workload.partition("/")
    if kind not in _POD_SPECS:
        notes.insert(0, f"{workload} gets none, since podthaw does not know where a {kind} keeps its containers.")
        return None
    (version, path), patch = _POD_SPECS[kind], Json()
    for item in items:
        containers = patch.setdefault("initContainers" if item.init_container else "containers", [])
        containers.append({"name": item.container, "resources": _resources(item)})
    for key in reversed(path):
        patch = {key: patch}
    return {"apiVersion": version, "kind": kind, "metadata": {"name": name, "namespace": namespace}, **patch}


def _print_patches(items: list[Recommendation]) -> None:
    notes = _notes(items)
    by_workload = groupby((item for item in items if item.recommended), lambda item: (item.namespace, item.workload))
    patches = list(filter(None, (_patch(*key, list(own), notes) for key, own in by_workload)))
    if not patches:
        raise UnusableInput(" ".join(["there is nothing to patch.", *notes[:1]]))
    notify(*notes)
    for number, patch in enumerate(patches):
        click.echo("---\n" * bool(number), nl=False)
        print_document(patch, "yaml")


def show_recommendations(scope: Scope, since: str, min_span: str, output: str | None) -> None:
    target, least_seconds = parse_target(scope.pod) if scope.pod else None, parse_length("--min-span", min_span)
    if target and target.kind == "Node":
        raise UnusableInput("give a workload such as deployment/web, or --node for the pods of one node")
    pod, workload = (target.pod, target.workload) if target else (None, None)
    source = open_source(replace(scope, pod=pod))
    now = present_of(source)
    start = parse_moment("--since", since, now)
    answers = source.past(HistorySpec(format_time(start), pod_name=pod, workload=workload, percentiles=True))
    items, notices = recommendations((past for _, past in answers.pasts()), least_seconds), answers.notices(start, now)
    if not items and (target or notices):
        raise UnusableInput(
            " ".join([f"there is no history of {scope.pod or 'any container'} {source.where}.", *notices])
        )
    if output == "patch":
        _print_patches(items)
    elif output in ("json", "yaml"):
        print_document({"items": list(map(to_json, items))}, output)
    elif items:
        _print(items, wide=output == "wide")
    else:
        notify(f"No container has a history {source.where}.")
    notify(*notices, *source.notices)
