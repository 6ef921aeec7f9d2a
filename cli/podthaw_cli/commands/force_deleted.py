"""Finds the pods in scope whose object is gone while their processes run, before they count as orphans.

The sidecars' Events tell of them, since a namespace's team may read those.
"""

from podthaw.api.shutdown import PROCESSES_ENDED, PROCESSES_STILL_RUN
from podthaw.bundle.model import ListEventsWithReason
from podthaw.explain.finding import Finding
from podthaw.explain.terminating.grace import force_deleted, unended
from podthaw.kube.objects import Event
from podthaw.reading import value_or
from podthaw_cli.backends.base import Backend
from podthaw_cli.scope import Scope


def _events(backend: Backend, scope: Scope, reason: str) -> list[Event]:
    [events] = backend.collect([ListEventsWithReason(reason, backend.namespace)])
    return [event for event in value_or(events, []) if scope.pod in (None, event.involved_object.name)]


def force_deleted_findings(backend: Backend, scope: Scope) -> list[Finding]:
    if scope.selector or scope.node or scope.local:  # an Event has neither the pod's labels nor its node
        return []
    began = _events(backend, scope, PROCESSES_STILL_RUN)
    events = unended(began, _events(backend, scope, PROCESSES_ENDED)) if began else []
    if not events:
        return []
    return list(force_deleted(events, [] if backend.is_saved else backend.nodes(), backend.estimated_now()))
