"""`podthaw history`."""

from dataclasses import replace

from podthaw.api.history import MOST_POINTS, HistorySpec
from podthaw.api.record import format_time, to_json
from podthaw.errors import UnusableInput
from podthaw.history.model import WHOLE
from podthaw.history.steps import ALL_IN_ONE
from podthaw_cli.backends.base import present_of
from podthaw_cli.backends.opening import open_source
from podthaw_cli.backends.workloads import parse_target
from podthaw_cli.render.history import chart_width, history_of, print_csv, print_history
from podthaw_cli.render.output import notify, print_document
from podthaw_cli.scope import Scope
from podthaw_cli.times import local, parse_length, parse_moment

_POINTS = 900  # for JSON and CSV: every second that a node has


def show_history(scope: Scope, since: str | None, until: str | None, step: str | None, output: str | None) -> None:
    target = parse_target(scope.pod or "")
    is_node = target.kind == "Node"
    source = open_source(replace(scope, pod=target.pod, node=target.name if is_node else None))
    now = present_of(source)
    end = parse_moment("--until", until, now) if until else int(now)
    start = parse_moment("--since", since, now) if since else end - (15 * 86400 if source.is_saved else 3600)
    if start >= end:
        raise UnusableInput("--since must be before --until")
    length = min(parse_length("--step", step), ALL_IN_ONE) if step else None
    points = -(-(end - start) // length) if length else _POINTS if output else 4 * chart_width()
    if points > MOST_POINTS:
        raise UnusableInput(
            f"--step {step} would give over {MOST_POINTS:,} steps: choose a longer one, or a shorter span"
        )
    workload = f"Node/{target.name}" if is_node else target.workload  # a node owns only its static pods
    spec = HistorySpec(format_time(start), until and format_time(end), points, target.pod, workload, services=is_node)
    spec.step_seconds = length
    answers = source.past(spec)
    found = [entry for entry in answers.pasts() if is_node == (entry[1].run.namespace is None)]
    found.sort(key=lambda entry: (entry[1].run.name, [step.at for step in entry[1].steps.get(WHOLE, ())][:1]))
    notices, title = answers.notices(start, end), f"{target.kind.lower()}/{target.name}"
    if not found or not (output or any(past.steps.get(WHOLE) for _, past in found)):
        what = "ran, but was never sampled" if found else "has no history"
        where = "" if is_node else f" {source.where}"
        told = [f"{title} {what}{where} between {local(start)} and {local(end)}.", *notices, *answers.late_start(start)]
        raise UnusableInput(" ".join(told))
    if output == "csv":
        print_csv(found)
    elif output:
        print_document({"items": [to_json(history_of(node, past)) for node, past in found]}, output)
    else:
        print_history(title, found)
    notify(*notices, *source.notices)
