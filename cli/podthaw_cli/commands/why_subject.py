"""Finds the object that the argument of `why` names."""

import dataclasses

from podthaw.api.kinds import NAMESPACES, NODE, POD, Kind
from podthaw.bundle.model import Get, GetNodeUsage, Subject
from podthaw.errors import NotFound, UnusableInput
from podthaw.kube.nodes import node_by_name
from podthaw.kube.objects import ApiObject
from podthaw.reading import NOT_WORTH_TELLING, Unread
from podthaw.text import listing
from podthaw_cli.backends.base import Backend
from podthaw_cli.commands.suggestions import API_KINDS, as_typed, existing
from podthaw_cli.scope import Scope
from podthaw_cli.subjects import WORKLOAD_KINDS

_MAX_NAMESAKES = 6


def _the_only(found: list[Subject], backend: Backend) -> Subject | None:
    if len(found) > 1:
        choices = listing((as_typed(subject, backend.namespace) for subject in found), _MAX_NAMESAKES)
        raise UnusableInput(f"several objects are called {found[0].name}, so give one of them: {choices}")
    return found[0] if found else None


def _find(backend: Backend, kind: Kind, name: str) -> ApiObject:
    namespace = backend.namespace if kind.namespaced else None
    where = f" {backend.where}" if kind.namespaced or backend.is_saved else ""
    missing = NotFound(f"there is no {kind.name} {name}{where}")
    if kind.namespaced and namespace is None:
        if (listed := backend.names(kind, None, name)) is None:
            raise UnusableInput(f"you may not list {kind.plural} in every namespace: give -n in place of -A")
        if (subject := _the_only(listed, backend)) is None:
            raise missing
        namespace = subject.namespace
    [found] = backend.collect([Get(kind, name, namespace)])
    if isinstance(found, ApiObject):
        return found
    if kind == NODE and backend.is_saved and not isinstance(backend.collect([GetNodeUsage(name)])[0], Unread):
        return node_by_name(name)  # its own evidence was saved, and its object not
    if isinstance(found, Unread) and found != NOT_WORTH_TELLING:
        raise UnusableInput(f"cannot read {found}")
    raise missing


def _scope_around(kind: Kind, name: str, namespace: str | None, scope: Scope) -> Scope:
    """Selects every pod that could bear on the object."""
    namespace = name if kind == NAMESPACES else namespace
    return dataclasses.replace(
        scope, pod=None, selector=None, node=None, namespace=namespace, all_namespaces=namespace is None
    )


def _whole_kind(kind: Kind, scope: Scope) -> Scope:
    if scope.node and kind != NODE:
        raise UnusableInput(f"--node selects pods, and not {kind.plural}: leave out one of the two")
    if kind.namespaced:
        return scope
    everywhere = dataclasses.replace(scope, namespace=None, all_namespaces=True)
    return dataclasses.replace(everywhere, kind=None) if kind == NAMESPACES else everywhere  # with all that they hold


def find_subject(backend: Backend, scope: Scope) -> tuple[Scope, ApiObject | None]:
    """The scope to ask about, and the object if the argument names one that is no pod. `backend` is about `scope`."""
    kind = API_KINDS[scope.kind or POD.name]
    if kind == POD:
        return scope, None
    if scope.local:
        raise UnusableInput(f"a {kind.name} is in the API and not on this machine: leave out --local")
    if scope.name is None:
        return _whole_kind(kind, scope), None
    if kind == NAMESPACES and backend.is_saved and backend.names(kind, None, scope.name):
        around = _scope_around(kind, scope.name, None, scope)
        if not isinstance(backend.collect([Get(kind, scope.name)])[0], ApiObject):  # a dump has only what is in it
            return dataclasses.replace(around, kind=None, name=None), None
    found = _find(backend, kind, scope.name)
    return _scope_around(kind, scope.name, found.metadata.namespace, scope), found


def namesake(backend: Backend, name: str) -> Subject | None:
    """The one object that a name means if no pod has it. A workload stands for its Service and its claim."""
    found = existing(backend, [kind for kind in API_KINDS if kind != POD.name], backend.namespace, name)
    if in_namespaces := {subject.namespace for subject in found if subject.kind in WORKLOAD_KINDS}:
        found = [
            subject
            for subject in found
            if subject.kind in WORKLOAD_KINDS
            or (name if subject.kind == NAMESPACES.name else subject.namespace) not in in_namespaces
        ]
    return _the_only(found, backend)
