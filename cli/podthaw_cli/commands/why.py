"""`podthaw why`: the root causes of whatever is wrong with one object, or with everything in scope."""

import shlex
import time
from dataclasses import replace
from functools import partial

from podthaw.api.kinds import NAMESPACES
from podthaw.api.record import format_time
from podthaw.errors import NotFound, UnusableInput
from podthaw.kube.objects import ApiObject
from podthaw.kube.policies import Namespace
from podthaw.text import listing
from podthaw_cli.backends import open_backend
from podthaw_cli.backends.base import NOT_INSTALLED, Backend, not_yet_stuck_notices
from podthaw_cli.commands.investigation import Investigation
from podthaw_cli.commands.lookup import Takes, answer_about
from podthaw_cli.commands.suggestions import API_KINDS, as_typed, scope_hint
from podthaw_cli.commands.visiting import visit_nodes_of, with_offer_of_a_visit, with_what_visits_leave_open
from podthaw_cli.commands.why_past import (
    HistoryCache,
    of_what_is_gone,
    with_lead_up,
    with_recent_endings,
    with_the_past,
    with_timeline,
)
from podthaw_cli.commands.why_subject import find_subject, namesake
from podthaw_cli.render.explanation import Explanation, print_explanation, print_explanation_document
from podthaw_cli.render.output import notify, say
from podthaw_cli.render.ticket import print_ticket
from podthaw_cli.scope import Scope
from podthaw_cli.times import local_time

Answer = tuple[Backend, Scope, ApiObject | None, Explanation]

_TAKES = Takes("why", API_KINDS, whole_kinds=True)
_WATCH_SECONDS = 5
_WATCH_SHARE = 0.2  # of the time, at most, is spent on asking


def _namespace_notices(explanation: Explanation) -> list[str]:
    bundle = explanation.bundle
    names = [
        subject.name
        for subject in explanation.visited
        if subject.kind == NAMESPACES.name and (found := bundle.find(Namespace, subject.name)) and found.terminating
    ]
    if not names or bundle.asked_about:
        return []
    return [f"Namespaces being deleted: {listing(names, 5)}. See what holds one with: podthaw why namespace/{names[0]}"]


def _without_pods_told_of(notices: list[str], explanation: Explanation) -> list[str]:
    """The backend counts each terminating pod that is not stuck as left out, but a finding may be about it."""
    stuck = {record.spec.pod_uid for record in explanation.records}
    leaving = {uid for uid, pod in explanation.bundle.pods.items() if pod.deadline is not None} - stuck
    told = {subject.uid for finding in explanation.findings for subject in (finding.subject, *finding.affects)}
    counted = not_yet_stuck_notices(len(leaving))
    if not any(notice in counted for notice in notices):
        return notices
    return [notice for notice in notices if notice not in counted] + not_yet_stuck_notices(len(leaving - told))


def notices_of(backend: Backend, explanation: Explanation) -> list[str]:
    return [*_namespace_notices(explanation), *dict.fromkeys(_without_pods_told_of(backend.notices, explanation))]


def _question(scope: Scope, namespace: str | None, since: float | None) -> str:
    """As a command that gives the same span later on. It has no path, which would tell of the asker's machine."""
    words = ["podthaw", "why", *scope.words]
    if namespace or not (scope.words or scope.local):
        words += ["-n", namespace] if namespace else ["-A"]
    options = {
        "-l": scope.selector,
        "--node": scope.node,
        "--since": since and format_time(since),
        "--context": scope.context,
        "--from": scope.recording and scope.recording.name,
    }
    words += [word for option, value in options.items() if value for word in (option, value)]
    words += [flag for flag, is_given in (("--local", scope.local), ("--visit", scope.visit)) if is_given]
    return shlex.join(words)


def _print_ticket(backend: Backend, scope: Scope, found: ApiObject | None, explanation: Explanation) -> None:
    question = _question(scope, backend.namespace, explanation.bundle.since)
    explanation = with_lead_up(backend, scope, with_recent_endings(backend, scope, explanation))
    print_ticket(explanation, found, question, backend.where, backend.now(), notices_of(backend, explanation))


def _print(
    backend: Backend, scope: Scope, found: ApiObject | None, explanation: Explanation, output: str | None
) -> None:
    explanation = with_offer_of_a_visit(backend, with_timeline(backend, explanation))
    if output == "markdown":
        _print_ticket(backend, scope, found, explanation)
        return
    if output in ("json", "yaml"):
        print_explanation_document(explanation, output)
    else:
        explanation = with_recent_endings(backend, scope, explanation)
        has_wider_view = not (
            scope.all_namespaces or scope.recording or backend.is_saved or backend.is_team or found or scope.pod
        )
        print_explanation(explanation, found, backend.where, backend.now(), output == "wide", has_wider_view)
    is_all_clear = not (explanation.findings or explanation.records)
    notify(*(notice for notice in notices_of(backend, explanation) if not (is_all_clear and notice == NOT_INSTALLED)))


def _require_scope(backend: Backend, scope: Scope, explanation: Explanation) -> None:
    """An answer about a namespace or a node that does not exist must not pass for an all-clear."""
    if scope.name or explanation.bundle.pods:
        return
    if not (hint := scope_hint(backend, scope)):
        if scope.selector and not explanation.visited:
            backend.notices.append(f"Nothing {backend.where} has the labels {scope.selector}: look for a typo.")
        return
    if not (explanation.findings or explanation.records or (explanation.past and explanation.past.pasts)):
        raise UnusableInput(hint[0].lower() + hint[1:])
    backend.notices.append(hint)  # its pods' processes can outlive it


def _investigate(source: Backend, asked: Scope, since: str | None, history: HistoryCache) -> Answer:
    scope, found = find_subject(source, asked)
    backend = source if scope is asked else source.about(scope)
    investigation = Investigation(backend, scope, since)
    if found:
        explanation = investigation.of_object(found)
    elif scope.kind and not scope.name:
        explanation = investigation.of_kind(API_KINDS[scope.kind])
    else:
        explanation = investigation.of_scope()
    explanation = with_the_past(backend, scope, explanation, history)
    _require_scope(backend, scope, explanation)
    return backend, scope, found, explanation


def _pod_or_namesake(backend: Backend, scope: Scope, since: str | None, history: HistoryCache) -> Answer:
    """What exists comes before what is gone."""
    try:
        return _investigate(backend, scope, since, history)
    except NotFound:
        if scope.kind or not scope.name or not (other := namesake(backend, scope.name)):
            if gone := of_what_is_gone(backend, scope, since, history):
                return backend, scope, None, gone
            raise
    instead = replace(scope, kind=other.kind, pod=None, namespace=other.namespace, all_namespaces=not other.namespace)
    answer = _investigate(backend.about(instead), instead, since, history)
    answer[0].notices.insert(
        0, f"No pod is called {scope.name}, so this is about {as_typed(other, backend.namespace)}."
    )
    return answer


def ask_why(source: Backend, scope: Scope, since: str | None, history: HistoryCache) -> Answer:
    return answer_about(source, scope, _TAKES, partial(_pod_or_namesake, since=since, history=history))


def _ask_with_visits(source: Backend, scope: Scope, since: str | None) -> Answer:
    """The API's answer comes first. It tells which nodes matter, and a name with a typo then creates no pod."""
    history = HistoryCache()
    backend, _, _, explanation = ask_why(source, scope, since, history)
    visit_nodes_of(backend, scope, explanation)
    backend, asked, found, explanation = ask_why(source, scope, since, history)
    return backend, asked, found, with_what_visits_leave_open(backend, scope, explanation)


def _watch(source: Backend, scope: Scope, since: str | None, output: str | None) -> None:
    """Prints the answer again whenever its causes change. After the first answer, an error does not end it."""
    shown: object = None
    history = HistoryCache()
    while True:
        began = time.monotonic()
        try:
            backend, asked, found, explanation = ask_why(source, scope, since, history)
        except UnusableInput as error:
            if shown is None:
                raise
            if shown != str(error):
                notify(f"{local_time(time.time())}: {error}")
            shown = str(error)
        else:
            causes = {(finding.subject, finding.cause, finding.variant) for finding in explanation.findings}
            if shown != (causes, explanation.state, explanation.fate):
                if output not in ("json", "yaml"):
                    say(f"--- {local_time(time.time())}")
                elif output == "yaml":
                    say("---")
                _print(backend, asked, found, explanation, output)
            shown = causes, explanation.state, explanation.fate
        time.sleep(max(_WATCH_SECONDS, (time.monotonic() - began) / _WATCH_SHARE))


def show_why(scope: Scope, output: str | None, since: str | None = None, watch: bool = False) -> None:
    if watch and scope.recording:
        raise UnusableInput("a recording does not change: leave out --watch")
    if watch and output == "markdown":
        raise UnusableInput("a page is written once: leave out --watch")
    source = open_backend(scope)
    if scope.recording:
        from podthaw_cli.backends.answers import as_it_was_asked  # on use: the replay is slow to import

        source, scope = as_it_was_asked(source, scope)
    if watch:
        _watch(source, scope, since, output)
    elif scope.visit:
        _print(*_ask_with_visits(source, scope, since), output)
    else:
        _print(*ask_why(source, scope, since, HistoryCache()), output)
