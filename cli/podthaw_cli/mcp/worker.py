"""Answers one call, in a process of its own: the question on standard input, and the text on standard output.

So each call reads afresh, cannot hold up another, and gives its memory back. A credential plugin that it starts is
nowhere near the protocol's streams. Exit status 2 means that the text is an error. SIGTERM cancels the call, and lets it
delete its HistoryRequest.
"""

import dataclasses
import gc
import pickle
import signal
import sys
from contextlib import nullcontext, redirect_stdout

from podthaw.errors import UnusableInput
from podthaw.kube.connection import Impersonation
from podthaw.masking import mask
from podthaw_cli.backends import open_backend
from podthaw_cli.backends.base import Backend
from podthaw_cli.backends.cluster import Cluster
from podthaw_cli.mcp.answers import answer
from podthaw_cli.mcp.fitting import answer_text, error_text
from podthaw_cli.mcp.read_only import ReadOnlyClient
from podthaw_cli.mcp.tools import Question, Usage
from podthaw_cli.options import limits_for_file
from podthaw_cli.scope import Scope


def _open(question: Question, started: Scope) -> tuple[Backend, Scope]:
    scope = dataclasses.replace(
        started,
        words=tuple(question.subject.split()),
        namespace=question.namespace or None,
        all_namespaces=question.all_namespaces,
        selector=getattr(question, "selector", "") or None,
        node=getattr(question, "node", "") or None,
    )
    if scope.recording:
        return open_backend(scope, for_figures=isinstance(question, Usage)), scope
    impersonation = Impersonation(scope.as_user, scope.as_groups, scope.as_uid)
    client = ReadOnlyClient("podthaw-mcp", scope.kubeconfig, scope.context, impersonation=impersonation)
    client.namespace = started.namespace or client.namespace  # a default, which a subject such as shop/db-0 overrides
    return Cluster(scope, client), scope


def reply(question: Question, started: Scope) -> tuple[str, bool]:
    """The text, and whether it is an error."""
    try:
        with limits_for_file(str(started.recording)) if started.recording else nullcontext():
            return answer_text(answer(question, *_open(question, started))), False
    except UnusableInput as error:
        return error_text(" ".join(mask(str(error)).split())), True


def main() -> int:
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    gc.set_threshold(50_000)  # as the command does
    question, started = pickle.load(sys.stdin.buffer)  # from the server, which built both
    try:
        with redirect_stdout(sys.stderr):
            text, is_error = reply(question, started)
    except KeyboardInterrupt:
        return 130
    sys.stdout.buffer.write(text.encode())
    return 2 if is_error else 0


if __name__ == "__main__":
    sys.exit(main())
