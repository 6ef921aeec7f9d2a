"""`podthaw why`."""

import dataclasses

import click
from msgspec.structs import replace

from podthaw.api.kinds import NAMESPACES, POD, STUCK_POD, Kind
from podthaw.api.record import Record, to_json
from podthaw.api.stuck import StuckPod
from podthaw.bundle.model import Bundle, Get, Subject
from podthaw.errors import UnusableInput
from podthaw.explain.blockers import CONTROLLER_LATE, POD_NOT_DELETED, POD_TERMINATING
from podthaw.explain.finding import Finding
from podthaw.explain.kinds import ENGINE
from podthaw.kube.objects import ApiObject
from podthaw.reading import NOT_WORTH_TELLING, Unread
from podthaw.text import listing
from podthaw_cli.backends.base import Source
from podthaw_cli.backends.opening import open_source
from podthaw_cli.render.findings import print_line, print_stuck_pods
from podthaw_cli.render.output import as_document, duration, notify, print_document, print_items, say
from podthaw_cli.render.remedies import full_name as full_name
from podthaw_cli.scope import Scope

_MOST_SHOWN = 20


class Blocker(Record):
    """A Finding as `-o json` gives it."""

    kind: str
    name: str
    summary: str
    next_step: str
    namespace: str | None = None
    finalizers: list[str] = []


def _as_blocker(finding: Finding, bundle: Bundle) -> Blocker:
    subject, summary, finalizers = finding.subject, finding.summary, finding.finalizers
    if pod := bundle.pods.get(subject.uid or ""):
        finalizers = pod.metadata.finalizers
        if finding.cause not in (POD_TERMINATING, POD_NOT_DELETED):
            summary = f"The pod is stuck ({finding.cause}). {summary}"
    return Blocker(subject.kind, subject.name, summary, finding.next_step, subject.namespace, finalizers)


def _find(source: Source, bundle: Bundle, query: Get) -> ApiObject:
    found = bundle.collect(source.objects(), query)
    if isinstance(found, ApiObject):
        return found
    if isinstance(found, Unread) and found != NOT_WORTH_TELLING:
        raise UnusableInput(f"cannot read {found}")
    where = f" {source.where}" if query.kind.namespaced or source.is_saved else ""
    raise UnusableInput(f"there is no {query.kind.name} {query.name}{where}")


def _stuck_pods(source: Source) -> list[StuckPod]:
    """Whoever may not list pods still learns of the rest, and is told that the pods were not read."""
    try:
        return source.stuck()
    except UnusableInput:
        return []


def _with_team_step(finding: Finding) -> Finding:
    """Says whose step it is, for a user who has rights in one namespace at most."""
    namespace = finding.subject.namespace
    if not finding.subject.name:  # it could not be read, and its step says whom to ask
        return finding
    if namespace is None or finding.cause == CONTROLLER_LATE:
        return replace(finding, next_step=f"Ask a cluster administrator for this: {finding.next_step}")
    note = f"Changing or deleting it takes the role edit in {namespace}: if you lack that, ask whoever has it."
    return replace(finding, next_step=f"{finding.next_step} {note}")


def _print(found: ApiObject, blockers: list[Blocker], records: list[StuckPod], source: Source, wide: bool) -> None:
    now = source.now()
    since, subject = found.metadata.deletion_timestamp, f"The {found.kind} {found.metadata.name}"
    if since is None:
        say(f"{subject} is not being deleted.{' It is in use:' * bool(blockers)}")
    else:
        how_long = f"for {duration(now - since.timestamp())}" if now else f"since {since:%Y-%m-%d %H:%M:%S %Z}"
        say(f"{subject} has been terminating {how_long}{'. This holds it:' if blockers else '.'}")
    explained = {record.spec.pod_name for record in records}
    others = [blocker for blocker in blockers if blocker.kind != POD.name or blocker.name not in explained]
    for blocker in others if wide else others[:_MOST_SHOWN]:
        click.echo()
        say(f"{blocker.kind} {'/'.join(filter(None, [blocker.namespace, blocker.name]))}")
        print_line("Why", blocker.summary)
        print_line("Next step", blocker.next_step)
    if not wide and len(others) > _MOST_SHOWN:
        say(f"And {len(others) - _MOST_SHOWN} more, which -o wide shows.")
    if records:
        click.echo()
        print_stuck_pods(records, now, wide, source.is_saved)


def show_what_holds(source: Source, kind: Kind, name: str, output: str | None) -> None:
    subject, bundle = Subject(kind.name, name, source.namespace if kind.namespaced else None), Bundle()
    with source.explaining():
        found = _find(source, bundle, Get(kind, name, subject.namespace))
        records = _stuck_pods(source)
        bundle.diagnoses = {r.spec.pod_uid: r.status.diagnosis for r in records if r.status.diagnosis}
        ENGINE.collect(subject, bundle, source.objects())
        bundle.now = source.now()
    findings = ENGINE.explain(subject, bundle)
    holding = {finding.subject.uid for finding in findings if finding.subject.kind == POD.name}
    records = [record for record in records if record.spec.pod_uid in holding]
    if source.is_team:
        findings = [f if f.subject.uid in bundle.diagnoses else _with_team_step(f) for f in findings]
    blockers = [_as_blocker(finding, bundle) for finding in findings]
    if output in ("json", "yaml"):
        items = [as_document(STUCK_POD, record) for record in records]
        print_document({"items": items, "blockers": list(map(to_json, blockers))}, output)
    else:
        _print(found, blockers, records, source, output == "wide")
    notify(
        *(f"Could not read {what}." for what in bundle.unread), *(source.notices if holding or source.is_saved else ())
    )


# MERGED: `podthaw why`.

_KINDS = {
    name: entry.kind
    for entry in ENGINE.kinds.values()
    for name in (entry.short_name, entry.kind.name.lower(), entry.kind.plural)
}


def _show_pods(source: Source, scope: Scope, output: str | None) -> None:
    records = sorted(source.stuck(), key=full_name)
    if output in ("json", "yaml"):
        print_items(STUCK_POD, records, output)
    elif records:
        print_stuck_pods(records, source.now(), output == "wide", source.is_saved)
    elif scope.pod:
        notify(f"The pod {scope.pod} is not stuck terminating. For what else may be wrong, use: podthaw describe")
    else:
        sees_no_more = scope.all_namespaces or scope.local or scope.recording or source.is_team
        hint = "" if sees_no_more else " Use -A for every namespace."
        notify(f"No stuck pods {source.where}.{hint}")
    if not scope.pod and (names := source.terminating_namespaces()):
        notify(
            f"Namespaces being deleted: {listing(names, 5)}. See what holds one with: podthaw why namespace/{names[0]}"
        )
    notify(*source.notices)


def show_why(scope: Scope, output: str | None) -> None:
    source = open_source(scope)
    prefix, _, name = (scope.pod or "").partition("/")
    # In a recording a pod can also be given as NAMESPACE/NAME, and its namespace can be called ns.
    kind = _KINDS.get(prefix.lower()) if name and not source.has_pod(scope.pod or "") else None
    if kind is None:
        _show_pods(source, scope, output)
    elif kind is POD:
        scope = dataclasses.replace(scope, pod=name)
        _show_pods(source.about(scope), scope, output)
    elif scope.local:
        raise UnusableInput(f"a {kind.name} is in the API and not on this machine: leave out --local")
    else:
        namespace = name if kind is NAMESPACES else scope.namespace if kind.namespaced else None
        everything = dataclasses.replace(
            scope,
            pod=None,
            namespace=namespace,
            all_namespaces=namespace is None and not kind.namespaced,
            selector=None,
            node=None,
        )
        show_what_holds(source.about(everything), kind, name, output)
