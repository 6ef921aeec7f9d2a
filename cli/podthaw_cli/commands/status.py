"""`podthaw status`: the health of the operator and of each sidecar."""

from podthaw.api.health import Health
from podthaw.api.kinds import NODE
from podthaw.api.node_health import NODE_CONDITIONS
from podthaw.api.record import to_json
from podthaw.errors import UnusableInput
from podthaw.health import ComponentStatus, describe_component
from podthaw.text import count, listing
from podthaw_cli.backends.cluster import Cluster
from podthaw_cli.commands.suggestions import near_hint, with_hint
from podthaw_cli.render.output import Row, duration, format_age, notify, print_document, print_table, say
from podthaw_cli.scope import Scope

_HEADER = (
    "COMPONENT",
    "NODE",
    "STATE",
    "VERSION",
    "REPORTED",
    "SAMPLE-AGE",
    "MISSED",
    "UNPUBLISHED",
    "REFUSED",
    "CANNOT-READ",
)
_MAX_UNCHECKED = 2  # more are counted, and -o wide lists them
_MAX_SICK_NODES = 10
_MODES = {
    "Off": "podthaw only diagnoses",
    "DryRun": "podthaw records what it would do, and does nothing",
    "Safe": "podthaw kills frozen pods that are overdue, and does what is approved",
}


def _row(status: ComponentStatus, now: float) -> Row:
    reported = status.version is not None
    missed = None
    if status.samples is not None:
        missed = f"{(status.missed_samples or 0) + (status.failed_samples or 0)}/{status.samples}"
    values = [entry.value for entry in status.unavailable]
    if len(unchecked := [value for value in values if value in NODE_CONDITIONS]) > _MAX_UNCHECKED:
        values = [value for value in values if value not in unchecked] + [count(len(unchecked), "node condition")]
    unreadable = ",".join(values)
    if not unreadable and reported and status.node:
        unreadable = "nothing"
    return (
        status.component,
        status.node,
        status.state,
        status.version,
        status.reported_at and f"{format_age(status.reported_at, now)} ago",
        None if status.sample_age_seconds is None else duration(status.sample_age_seconds),
        missed,
        status.unpublished_pods,
        sum(write.count for write in status.refused_writes) if reported else None,
        unreadable,
    )


def _print_unavailable(components: list[ComponentStatus]) -> None:
    nodes_by_reason: dict[str, list[str]] = {}
    for status in components:
        for entry in status.unavailable:
            nodes_by_reason.setdefault(f"{entry.value}: {entry.reason}", []).append(status.node or "")
    for reason, nodes in nodes_by_reason.items():
        say(f"Not read on {listing(nodes)}, {reason}.")


def _print_sick_nodes(components: list[ComponentStatus]) -> None:
    sick = [status for status in components if status.node_conditions]
    for status in sick[:_MAX_SICK_NODES]:
        say(f"The node {status.node} has {listing(status.node_conditions)}. Run: podthaw why node/{status.node}")
    if more := len(sick[_MAX_SICK_NODES:]):
        say(f"podthaw top nodes flags {count(more, 'more node')}.")


def _print(components: list[ComponentStatus], now: float, wide: bool) -> None:
    print_table(_HEADER, [_row(status, now) for status in components])
    unwell = [status for status in components if status.state != Health.HEALTHY]
    say()
    for status in unwell:
        say(describe_component(status))
    if wide:
        _print_unavailable(components)
    if not unwell:
        say(f"podthaw is healthy on {count(len(components) - 1, 'node')}.")
    _print_sick_nodes(components)
    if (mode := components[0].mode) in _MODES:
        say(f"The mode is {mode}: {_MODES[mode]}.")


def show_status(scope: Scope, output: str | None) -> int:
    cluster = Cluster(scope)
    with cluster.explaining():
        reader = cluster.health()
        components = [reader.operator(), *reader.sidecars(scope.node)]
    if scope.node and len(components) == 1:
        refusal = f"there is no node {scope.node}, or it is not meant to run a sidecar"
        raise UnusableInput(with_hint(refusal, near_hint(cluster, NODE, scope.node)))
    if output in ("json", "yaml"):
        print_document({"items": [to_json(status) for status in components]}, output)
    else:
        _print(components, cluster.now(), wide=output == "wide")
    if reader.forbidden:
        notify(
            f"You may not list {' or '.join(reader.forbidden)}, so a sidecar that is missing or silent may show late."
        )
    return 0 if all(status.state == Health.HEALTHY for status in components) else 1
