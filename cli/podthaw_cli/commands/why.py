"""`podthaw why`: why pods are stuck, or with KIND/NAME, what holds any object that `explain.kinds` knows.

A new kind of object needs no change here: its names come from the engine, which also collects what its analyzers read.
"""

import dataclasses

from msgspec.structs import replace

from podthaw.api.kinds import NAMESPACES, POD, STUCK_POD, Kind
from podthaw.api.stuck import StuckPod
from podthaw.bundle.model import Bundle, Get, Subject
from podthaw.errors import UnusableInput
from podthaw.explain.blockers import CONTROLLER_LATE
from podthaw.explain.finding import Finding
from podthaw.explain.kinds import ENGINE
from podthaw.kube.objects import ApiObject
from podthaw.reading import NOT_WORTH_TELLING, Unread
from podthaw.text import listing
from podthaw_cli.backends import open_backend
from podthaw_cli.backends.base import Backend
from podthaw_cli.render.findings import print_blockers, print_blockers_document, print_stuck_pods
from podthaw_cli.render.output import notify, print_items
from podthaw_cli.render.remedies import full_pod_name
from podthaw_cli.scope import Scope

# Each kind by every name that kubectl takes for it.
_KINDS = {
    name: entry.kind
    for entry in ENGINE.kinds.values()
    for name in (entry.short_name, entry.kind.name.lower(), entry.kind.plural)
}


def _find(backend: Backend, bundle: Bundle, query: Get) -> ApiObject:
    found = bundle.collect(backend.objects(), query)
    if isinstance(found, ApiObject):
        return found
    if isinstance(found, Unread) and found != NOT_WORTH_TELLING:
        raise UnusableInput(f"cannot read {found}")
    where = f" {backend.where}" if query.kind.namespaced or backend.is_saved else ""
    raise UnusableInput(f"there is no {query.kind.name} {query.name}{where}")


def _stuck_pods(backend: Backend) -> list[StuckPod]:
    """Empty for a user who may not list pods, who still gets the other findings. `Bundle.unread` names the gap."""
    try:
        return backend.stuck()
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


def _show_object(backend: Backend, kind: Kind, name: str, output: str | None) -> None:
    subject = Subject(kind.name, name, backend.namespace if kind.namespaced else None)
    bundle = Bundle()
    with backend.explaining():
        found = _find(backend, bundle, Get(kind, name, subject.namespace))
        records = _stuck_pods(backend)
        bundle.diagnoses = {r.spec.pod_uid: r.status.diagnosis for r in records if r.status.diagnosis}
        ENGINE.collect(subject, bundle, backend.objects())
        bundle.now = backend.now()
    findings = ENGINE.explain(subject, bundle)
    if backend.is_team:  # the backend has already given the stuck pods a team's steps
        findings = [f if f.subject.uid in bundle.diagnoses else _with_team_step(f) for f in findings]
    pod_uids = {finding.subject.uid for finding in findings if finding.subject.kind == POD.name}
    records = [record for record in records if record.spec.pod_uid in pod_uids]
    if output in ("json", "yaml"):
        print_blockers_document(findings, bundle, records, output)
    else:
        print_blockers(found, findings, bundle, records, output == "wide", backend.is_saved)
    notify(*(f"Could not read {what}." for what in bundle.unread))
    if pod_uids or backend.is_saved:  # a cluster's notices are all about pods
        notify(*backend.notices)


def _scope_around(kind: Kind, name: str, scope: Scope) -> Scope:
    """Selects every pod that could hold the object."""
    unfiltered = dataclasses.replace(scope, pod=None, selector=None, node=None, all_namespaces=False)
    if kind is NAMESPACES:
        return dataclasses.replace(unfiltered, namespace=name)
    if kind.namespaced:
        return unfiltered
    return dataclasses.replace(unfiltered, namespace=None, all_namespaces=True)


def _show_pods(backend: Backend, scope: Scope, output: str | None) -> None:
    records = sorted(backend.stuck(), key=full_pod_name)
    if output in ("json", "yaml"):
        print_items(STUCK_POD, records, output)
    elif records:
        print_stuck_pods(records, backend.now(), output == "wide", backend.is_saved)
    elif scope.pod:
        notify(f"The pod {scope.pod} is not stuck terminating. For what else may be wrong, use: podthaw describe")
    else:
        has_no_wider_view = scope.all_namespaces or scope.local or scope.recording or backend.is_team
        hint = "" if has_no_wider_view else " Use -A for every namespace."
        notify(f"No stuck pods {backend.where}.{hint}")
    if not scope.pod and (names := backend.terminating_namespaces()):
        notify(
            f"Namespaces being deleted: {listing(names, 5)}. See what holds one with: podthaw why namespace/{names[0]}"
        )
    notify(*backend.notices)


def show_why(scope: Scope, output: str | None) -> None:
    backend = open_backend(scope)
    prefix, _, name = (scope.pod or "").partition("/")
    # In a recording a pod can also be given as NAMESPACE/NAME, and its namespace can be called ns.
    kind = _KINDS.get(prefix.lower()) if name and not backend.has_pod(scope.pod or "") else None
    if kind is None:
        _show_pods(backend, scope, output)
    elif kind is POD:
        scope = dataclasses.replace(scope, pod=name)
        _show_pods(backend.about(scope), scope, output)
    elif scope.local:
        raise UnusableInput(f"a {kind.name} is in the API and not on this machine: leave out --local")
    else:
        _show_object(backend.about(_scope_around(kind, name, scope)), kind, name, output)
