"""`podthaw history`: the past of a pod, a workload or a node."""

import math
from dataclasses import replace
from functools import partial
from typing import NamedTuple

from podthaw.api.history import MAX_HISTORY_POINTS, HistorySpec
from podthaw.api.kinds import NODE, POD
from podthaw.api.record import format_time, to_json
from podthaw.errors import NotFound, UnusableInput
from podthaw.history.model import WHOLE, PodPast
from podthaw.history.steps import ONE_STEP_SECONDS
from podthaw_cli.backends import open_backend
from podthaw_cli.backends.base import Backend, require_clock
from podthaw_cli.commands.lookup import Takes, answer_about
from podthaw_cli.render.history import chart_width, history_of, print_csv, print_history
from podthaw_cli.render.output import notify, print_document
from podthaw_cli.scope import Scope
from podthaw_cli.subjects import WORKLOAD_KINDS
from podthaw_cli.times import local_time, parse_length, parse_moment

TAKES = Takes("history", (POD.name, *WORKLOAD_KINDS, NODE.name), custom_kinds=True)
_POINTS = 900  # for JSON and CSV: every second that a node has
_POINTS_PER_COLUMN = 4  # of a chart
_DEFAULT_SECONDS = 3600
_DEFAULT_RECORDING_SECONDS = 15 * 86400  # all that a recording can hold


def _points_for(seconds: int, step_seconds: int | None, output: str | None) -> int:
    if step_seconds:
        return math.ceil(seconds / step_seconds)
    return _POINTS if output else _POINTS_PER_COLUMN * chart_width()


class FoundHistory(NamedTuple):
    title: str
    pasts: list[tuple[str, PodPast]]  # each with the name of its node
    notices: list[str]
    late_start: list[str]  # a notice, if the history begins after the span does


def read_history(
    backend: Backend, scope: Scope, since: str | None, until: str | None, step: str | None, output: str | None
) -> FoundHistory:
    is_node = scope.kind == NODE.name
    if is_node:
        backend = backend.about(replace(scope, node=scope.name))
    now = require_clock(backend)
    end = parse_moment("--until", until, now) if until else int(now)
    default_seconds = _DEFAULT_RECORDING_SECONDS if backend.is_saved else _DEFAULT_SECONDS
    start = parse_moment("--since", since, now) if since else end - default_seconds
    if start >= end:
        raise UnusableInput("--since must be before --until")
    length = min(parse_length("--step", step), ONE_STEP_SECONDS) if step else None
    points = _points_for(end - start, length, output)
    if points > MAX_HISTORY_POINTS:
        raise UnusableInput(
            f"--step {step} would give over {MAX_HISTORY_POINTS:,} steps: choose a longer one, or a shorter span"
        )
    workload = f"Node/{scope.name}" if is_node else scope.workload  # a node owns only its static pods
    spec = HistorySpec(format_time(start), until and format_time(end), points, scope.pod, workload, services=is_node)
    spec.step_seconds = length
    answers = backend.past(spec)
    found = [(node, past) for node, past in answers.pasts() if is_node == (past.run.namespace is None)]
    found.sort(key=lambda entry: (entry[1].run.name, [step.at for step in entry[1].steps.get(WHOLE, ())][:1]))
    notices = answers.notices(start, end)
    title = f"{(scope.kind or POD.name).lower()}/{scope.name}"
    if not found or not (output or any(past.steps.get(WHOLE) for _, past in found)):
        what = "ran, but was never sampled" if found else "has no history"
        where = "" if is_node else f" {backend.where}"
        sentences = [
            f"{title} {what}{where} between {local_time(start)} and {local_time(end)}.",
            *notices,
            *answers.late_start(start),
        ]
        raise NotFound(" ".join(sentences))
    return FoundHistory(title, found, [*notices, *backend.notices], answers.late_start(start))


def _show(
    backend: Backend, scope: Scope, since: str | None, until: str | None, step: str | None, output: str | None
) -> None:
    title, found, notices, _ = read_history(backend, scope, since, until, step, output)
    if output == "csv":
        print_csv(found)
    elif output:
        print_document({"items": [to_json(history_of(node, past)) for node, past in found]}, output)
    else:
        print_history(title, found)
    notify(*notices)


def show_history(scope: Scope, since: str | None, until: str | None, step: str | None, output: str | None) -> None:
    answer_about(open_backend(scope), scope, TAKES, partial(_show, since=since, until=until, step=step, output=output))
