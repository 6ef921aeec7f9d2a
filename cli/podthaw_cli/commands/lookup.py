"""Runs a command on the subject that was typed, and says what to type instead if there is no such thing.

A right name costs no request here. Only when the command raises NotFound are other readings of the words tried, and
then the names that exist are listed for a suggestion.
"""

from collections.abc import Callable, Collection
from dataclasses import replace
from typing import NamedTuple, TypeVar, cast

from podthaw.api.kinds import NAMESPACES, NODE, POD
from podthaw.errors import NotFound, UnusableInput
from podthaw.text import join_with_or, listing
from podthaw_cli.backends.base import Backend
from podthaw_cli.commands.suggestions import API_KINDS, name_hint, namespace_exists, near_hint, scope_hint, with_hint
from podthaw_cli.scope import Scope
from podthaw_cli.subjects import (
    WORKLOAD_KINDS,
    TypedSubject,
    is_of_workload,
    near_kind,
    parse_subject,
    unknown_kind,
)

T = TypeVar("T")
BackendT = TypeVar("BackendT", bound=Backend)


class Takes(NamedTuple):
    """The subjects that a command answers for."""

    command: str
    kinds: Collection[str] = (POD.name,)
    whole_kinds: bool = False  # also a kind with no name, as in `top pods`
    custom_kinds: bool = False  # also any owner of pods, such as Rollout/web


def scope_of(scope: Scope, typed: TypedSubject) -> Scope:
    if typed.kind is None and typed.name is None:
        return scope
    pod = typed.name if typed.kind in (None, POD.name) else None
    named = replace(scope, kind=typed.kind, name=typed.name, pod=pod)
    if typed.namespace is None:
        return named
    if scope.namespace not in (None, typed.namespace) and not scope.all_namespaces:
        raise UnusableInput(
            f"{typed.namespace}/{typed.name} names one namespace, and -n {scope.namespace} another: give only one"
        )
    return replace(named, namespace=typed.namespace, all_namespaces=False)


def _knows_pod(backend: Backend) -> bool:
    """Whether the scope's pod exists, or is gone and has a StuckPod."""
    try:
        return bool(backend.pods() or backend.stuck())
    except UnusableInput:
        return False


def _is_namespace(source: Backend, namespace: str, pod: str | None) -> bool:
    """A user who may not read a Namespace can still have the right to list its pods."""
    exists = namespace_exists(source, namespace)
    return source.names(POD, namespace, pod) is not None if exists is None else exists


def _first_reading(source: Backend, scope: Scope, typed: TypedSubject, takes: Takes) -> TypedSubject:
    if typed.kind and typed.name is None:  # a pod can be called job
        word = scope.words[0].lower()
        is_a_pod = not takes.whole_kinds or (typed.prefix and source.names(POD, source.namespace, word))
        return TypedSubject(name=word) if is_a_pod else typed
    if typed.kind is None and typed.namespace and typed.prefix:  # the prefix is no kind of the table
        is_ruled_out = scope.namespace not in (None, typed.namespace) and not scope.all_namespaces
        if takes.custom_kinds and (is_ruled_out or not _is_namespace(source, typed.namespace, typed.name)):
            return TypedSubject(typed.prefix, typed.name)
        if is_ruled_out and not _is_namespace(source, typed.namespace, typed.name):
            raise unknown_kind(typed.prefix)
    if typed.kind and typed.kind not in API_KINDS:
        if not takes.custom_kinds:
            raise unknown_kind(typed.kind)
        return typed._replace(kind=typed.kind.partition(".")[0])
    return typed


def _pods_of_workload(backend: Backend, scope: Scope) -> list[str]:
    kind = scope.kind or ""
    pods = backend.pods() if kind in WORKLOAD_KINDS else None
    return [p.metadata.name for p in pods or () if is_of_workload(p.metadata.name, p.workload, kind, scope.name)]


def _kinds_in_words(takes: Takes) -> str:
    words = ("a workload" if kind in WORKLOAD_KINDS else f"a {kind.lower()}" for kind in takes.kinds)
    return join_with_or(list(dict.fromkeys(words)))


def wrong_kind(backend: Backend, scope: Scope, takes: Takes) -> str:
    """What to type in place of a kind that the command does not take."""
    typed = "/".join(filter(None, [(scope.kind or "").lower(), scope.name]))
    refusal = f"{takes.command} takes {_kinds_in_words(takes)}, and not {typed}"
    why = f"podthaw why {typed}" + (f" -n {scope.namespace}" if scope.namespace else "")
    if pods := _pods_of_workload(backend, scope):
        return f"{refusal}: name one of its pods ({listing(sorted(pods))}), or run {why}"
    if scope.kind == NODE.name and takes.command == "recommend":
        return f"{refusal}: give --node {scope.name or 'NAME'} for its pods"
    return f"{refusal}: run {why} to see what is wrong with it"


def _with_suggestion(error: NotFound, source: Backend, asked: Scope, typed: TypedSubject, takes: Takes) -> str:
    backend = source.about(asked)
    if typed.kind and typed.name is None and asked.pod:
        return with_hint(str(error), f"Give a name, as in podthaw {takes.command} {typed.kind.lower()} NAME.")
    other_name = name_hint(backend, asked, takes.kinds)
    prefix = typed.prefix if typed.kind is None else None
    if prefix is None or namespace_exists(source, prefix.lower()) is not False:
        return with_hint(str(error), scope_hint(backend, asked, other_name) or other_name)
    where = source.where if source.is_saved else "in the cluster"
    neither = f"{prefix} is neither a kind that podthaw knows nor a namespace {where}"
    near = near_kind(prefix)
    hint = f"Did you mean {near}/{typed.name}?" if near else other_name or near_hint(source, NAMESPACES, prefix.lower())
    return with_hint(str(error) if takes.custom_kinds else neither, hint)


def answer_about(source: BackendT, scope: Scope, takes: Takes, answer: Callable[[BackendT, Scope], T]) -> T:
    """Calls `answer` with the subject in the scope's `kind`, `name` and `pod`, and with a backend about that scope."""

    def ask(asked: Scope) -> T:
        return answer(cast(BackendT, source.about(asked)), asked)

    typed = parse_subject(scope.words)
    asked = scope_of(scope, _first_reading(source, scope, typed, takes))
    is_taken = asked.kind is None or asked.kind in takes.kinds or asked.kind not in API_KINDS
    try:
        if not is_taken:
            raise NotFound(wrong_kind(source.about(asked), asked, takes))
        return ask(asked)
    except NotFound as error:
        # podthaw prints a pod as NAMESPACE/NAME, and a namespace can be called jobs or services.
        namespace = typed.prefix if typed.kind and scope.namespace in (None, typed.prefix) else None
        if namespace and typed.name:
            as_pod = scope_of(scope, TypedSubject(POD.name, typed.name, namespace))
            if _knows_pod(source.about(as_pod)):
                return ask(as_pod)
        if not is_taken:
            raise
        raise NotFound(_with_suggestion(error, source, asked, typed, takes)) from error
