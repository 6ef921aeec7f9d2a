"""Finds the pods in scope whose object is gone while their processes run, before they count as orphans.

The sidecars' Events tell of them, since a namespace's team may read those.
"""

from podthaw.api.shutdown import PROCESSES_ENDED, PROCESSES_STILL_RUN
from podthaw.bundle.model import ListEventsWithReason, Subject
from podthaw.explain.finding import Finding
from podthaw.explain.past.pod_entries import owner_by_name
from podthaw.explain.terminating.grace import force_deleted, unended
from podthaw.kube.objects import Event
from podthaw.reading import value_or
from podthaw_cli.backends.base import Backend
from podthaw_cli.scope import Scope


def _events(backend: Backend, scope: Scope, reason: str) -> list[Event]:
    [events] = backend.collect([ListEventsWithReason(reason, backend.namespace)])
    return [
        event
        for event in value_or(events, [])
        if scope.pod in (None, event.involved_object.name) and scope.node in (None, event.reporting_instance)
    ]


def force_deleted_findings(backend: Backend, scope: Scope) -> list[Finding]:
    """The selector is not applied, since an Event does not have its pod's labels: see `of_workloads`."""
    if scope.local:
        return []
    began = _events(backend, scope, PROCESSES_STILL_RUN)
    events = unended(began, _events(backend, scope, PROCESSES_ENDED)) if began else []
    if not events:
        return []
    return list(force_deleted(events, [] if backend.is_saved else backend.nodes(), backend.estimated_now()))


def of_workloads(findings: list[Finding], workloads: frozenset[Subject]) -> list[Finding]:
    """Those whose pod has the name that one of these workloads gives its pods."""
    return [one for one in findings if owner_by_name(one.subject.namespace, one.subject.name, workloads) in workloads]
