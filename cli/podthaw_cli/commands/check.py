"""`podthaw check`."""

from collections import Counter
from collections.abc import Sequence
from pathlib import Path

from podthaw.api.history import HistorySpec
from podthaw.api.record import format_time, parse_time, to_json
from podthaw.api.stuck import Phase, StuckPod
from podthaw.api.usage import NOT_READY, OOM_KILLED, SnapshotReason, UsageStatus
from podthaw.errors import UnusableInput
from podthaw.explain.pod_status import state_conditions
from podthaw.history.coverage import Cause
from podthaw.history.model import WHOLE
from podthaw.kube.pods import Pod
from podthaw.text import count, in_a_row
from podthaw_cli.backends.base import Source, present_of
from podthaw_cli.backends.history import Answers, NoHistory, as_notices
from podthaw_cli.backends.opening import open_source
from podthaw_cli.commands.check_rules import (
    LEAKED,
    NOT_MEASURED,
    Demands,
    Judged,
    demands_of,
    failing_holes,
    hole_problems,
    leak_problems,
)
from podthaw_cli.render import tables
from podthaw_cli.render.findings import Name, Problem, Report, as_junit, as_markdown
from podthaw_cli.render.output import notify, print_document, print_table, say
from podthaw_cli.scope import Scope
from podthaw_cli.times import is_doubtful, local, parse_moment

_DEFAULT_SECONDS = 6 * 3600  # as long as a snapshot is kept


def _stuck(record: StuckPod) -> Problem:
    diagnosis = record.status.diagnosis
    return Problem(
        LEAKED if record.status.phase == Phase.ORPHANED else "Stuck",
        record.spec.namespace,
        record.spec.pod_name,
        f"{diagnosis.cause}: {diagnosis.summary}" if diagnosis else "not diagnosed yet",
    )


def _history(source: Source, start: int, required: bool) -> tuple[Answers, list[Problem]]:
    """A recording with no history is a moment, and is judged as one. A cluster has a past, seen or not."""
    try:
        return source.past(HistorySpec(format_time(start), placements=True)), []
    except NoHistory as error:
        if required:
            raise
        detail = f"Leaked processes, and the pods that were deleted since {local(start)}, are unknown, because {error}."
        return Answers(), [] if source.is_saved else [Problem(NOT_MEASURED, source.namespace, "node/?", detail)]


def _states_since(pod: Pod, now: float | None, start: int) -> dict[str, str]:
    """An ending before the span counts only while its container still waits to be started again."""
    is_waiting = any(container.waiting_reason for container in pod.statuses) and not pod.finished
    return {
        state.type: state.message
        for state in state_conditions(pod, now)
        if state.type == NOT_READY or is_waiting or not 0 < parse_time(state.last_transition_time) < start
    }


def _pods(source: Source, answers: Answers, demands: Demands, start: int, only_since: bool) -> list[Judged]:
    """With `only_since`, a pod's history is all that counts where there is one: its status tells of its whole life."""
    found: dict[str, Judged] = {}
    now = source.now()

    def pod(uid: str, namespace: str | None, name: str) -> Judged:
        return found.setdefault(uid, Judged(namespace, name))

    def add_lifelong(judged: Judged, status: UsageStatus) -> None:
        if not (only_since and judged.past and judged.past.steps.get(WHOLE)):
            judged.lifelong.append(status)

    for _, past in answers.pasts():
        pod(past.run.uid, past.run.namespace, past.run.name).past = past
    for usage in (*source.usages(), *source.finished(start), *source.unsampled()):
        judged = pod(usage.spec.pod_uid, usage.metadata.namespace, usage.metadata.name)
        if not is_doubtful(usage.status, now):
            judged.present = usage.status
            add_lifelong(judged, usage.status)
    for snapshot in source.snapshots():
        spec, status = snapshot.spec, snapshot.status
        is_kill, measured = spec.reason == SnapshotReason.OOM_KILL, tables.millicores_of(status) is not None
        if (is_kill or measured) and not (only_since and parse_time(status.sampled_at or format_time(0)) < start):
            # That of a pod which still runs is from earlier, and must not pass for a measurement of all of it.
            is_gone = spec.pod_uid not in found or found[spec.pod_uid].glimpsed
            judged = pod(spec.pod_uid, spec.namespace, spec.pod_name)
            judged.killed, judged.glimpsed = judged.killed or is_kill, is_gone
            if measured and (is_gone or judged.lifelong):
                add_lifelong(judged, status)
    for listed in source.listed_pods or ():
        metadata, states = listed.metadata, _states_since(listed, now, start)
        if metadata.uid in found or demands.chosen & states.keys():
            pod(metadata.uid, metadata.namespace, metadata.name).states = states
    for name in source.oom_killed(start if only_since else None):
        alike = [judged for judged in found.values() if (judged.namespace, judged.name) == name]
        (alike[-1] if alike else found.setdefault(str(name), Judged(*name, glimpsed=True))).killed = True
    return list(found.values())


def _write(path: Path, text: str, mode: str) -> None:
    try:
        with path.open(mode, encoding="utf-8") as file:
            file.write(text)
    except OSError as error:
        raise UnusableInput(f"cannot write {path}: {error.strerror}") from error


def _write_reports(
    report: Report, names: Sequence[Name], summary: str, notices: list[str], junit: Path | None, markdown: Path | None
) -> None:
    if junit:
        _write(junit, as_junit(report, names, notices), "w")
    if markdown:
        _write(markdown, as_markdown(report, summary, notices), "a")


def _nothing_matches(source: Source, scope: Scope, span: str) -> str:
    labels = f" with the labels {scope.selector}" if scope.selector else ""
    node = f" on the node {scope.node}" if scope.node else ""
    where = source.where
    if source.is_saved and source.namespace:
        where = f"in the namespace {source.namespace} {where}"
    return f"no pod{labels} ran{node} {where}{span}: look for a typo, or give --allow-empty if that is expected"


def _not_checked(pods: list[Judged], demands: Demands) -> list[str]:
    passed_over = Counter(kind for judged in pods for kind in (demands.chosen - demands.named) & judged.unjudged)
    unchecked = [f"{kind} in {count(number, 'pod')}" for kind, number in sorted(passed_over.items())]
    return [f"Not checked: {in_a_row(unchecked)}."] if unchecked else []


def _print(report: Report, summary: str, output: str | None) -> None:
    if output:
        print_document(to_json(report), output)
        return
    if report.items:
        rows = [(p.problem, p.namespace, p.pod, p.detail) for p in report.items]
        print_table(("PROBLEM", "NAMESPACE", "POD", "DETAIL"), rows)
    say(summary)


def run_check(
    scope: Scope,
    max_cpu: str | None,
    max_memory: str | None,
    output: str | None,
    fail_on: Sequence[str] = (),
    since: str | None = None,
    junit: Path | None = None,
    markdown: Path | None = None,
    allow_empty: bool = False,
) -> int:
    demands, source, strict = demands_of(max_cpu, max_memory, fail_on), open_source(scope), since is not None
    stuck = source.stuck()  # first, since that also tells the API server's time
    now = present_of(source) if strict else source.now() or 0
    start = max(0, int(now) - _DEFAULT_SECONDS) if since is None else parse_moment("--since", since, now)
    answers, no_history = _history(source, start, required=strict)
    pods = _pods(source, answers, demands, start, only_since=strict)
    everywhere, listed = source.namespace is None, {record.spec.pod_uid for record in stuck}
    leaks = [leak for leak in source.leaks(answers) if leak.pod_uid not in listed]
    all_holes = answers.holes(start, now)
    holes = failing_holes(all_holes, answers, source.home if everywhere else None, strict)

    problems = [*map(_stuck, stuck), *leak_problems(leaks, answers, scope, everywhere, source.is_team)]
    found = [problem for judged in pods for problem in judged.problems(demands)]
    problems += sorted(found, key=lambda problem: problem.problem != OOM_KILLED)
    for reason in source.unread:
        problems.append(Problem(NOT_MEASURED, None, "file", f"{reason}. Pods can be missing: save it again."))
    is_empty = not (pods or problems or any(hole.pods for hole in holes))
    problems += [*no_history, *hole_problems(holes, start, source.is_team)]

    names = list(dict.fromkeys((judged.namespace, judged.name) for judged in pods))
    span = f" since {local(start)}" if strict else ""
    refusal = _nothing_matches(source, scope, span) if is_empty and not allow_empty else None
    if refusal:
        problems.insert(0, Problem(NOT_MEASURED, source.namespace, "pod/?", refusal))
    report = Report(len(names), problems, format_time(start) if strict else None)
    summary = f"Checked {count(len(names), 'pod')} {source.where}{span}: {count(len(problems), 'problem')}."
    notices = [
        *_not_checked(pods, demands),
        *as_notices(hole for hole in all_holes if hole.cause == Cause.GAP and hole not in holes),
        *(answers.late_start(start) if strict or any(h.cause == Cause.LATE_START for h in all_holes) else ()),
        *dict.fromkeys(source.notices),
    ]
    if not refusal:
        _print(report, summary, output)
        notify(*notices)
    _write_reports(report, names, summary, notices, junit, markdown)  # also then, so that CI shows no older report
    if refusal:
        raise UnusableInput(refusal)
    return 1 if problems else 0
