"""`podthaw check`."""

from collections import Counter
from collections.abc import Sequence
from pathlib import Path

from podthaw.api.history import HistorySpec
from podthaw.api.record import format_time, parse_time, to_json
from podthaw.api.stuck import Phase
from podthaw.api.usage import OOM_KILLED, SnapshotReason, UsageStatus
from podthaw.errors import UnusableInput
from podthaw.rules.history.model import WHOLE
from podthaw.rules.text import count, in_a_row
from podthaw.rules.usage.freshness import is_doubtful
from podthaw_cli.commands.judging import NOT_MEASURED, Judged, demands_of
from podthaw_cli.render import tables
from podthaw_cli.render.output import notify, print_document, print_table, say
from podthaw_cli.render.reports import Problem, Report, as_junit, as_markdown
from podthaw_cli.scope import Scope
from podthaw_cli.sources.earlier import present_of
from podthaw_cli.sources.opening import open_source
from podthaw_cli.sources.past import Answers, NoHistory, what_happened
from podthaw_cli.sources.source import Source
from podthaw_cli.times import local, parse_moment

_DEFAULT_SECONDS = 6 * 3600  # as long as a snapshot is kept


def _stuck(source: Source) -> list[Problem]:
    return [
        Problem(
            "LeakedProcesses" if record.status.phase == Phase.ORPHANED else "Stuck",
            record.spec.namespace,
            record.spec.pod_name,
            f"{d.cause}: {d.summary}" if (d := record.status.diagnosis) else "not diagnosed yet",
        )
        for record in source.stuck()
    ]


def _history(source: Source, start: int, required: bool) -> Answers:
    try:
        return source.past(HistorySpec(format_time(start)))
    except NoHistory as error:
        if required:
            raise
        if not source.is_saved:
            source.notices.append(f"Deleted pods are judged only by their snapshots, since {error}.")
        return Answers()


def _pods(source: Source, answers: Answers, start: int, only_since: bool) -> list[Judged]:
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
    for usage in (*source.usages(), *source.finished(start)):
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


def run_check(
    scope: Scope,
    max_cpu: str | None,
    max_memory: str | None,
    output: str | None,
    fail_on: Sequence[str] = (),
    since: str | None = None,
    junit: Path | None = None,
    markdown: Path | None = None,
) -> int:
    demands, source = demands_of(max_cpu, max_memory, fail_on), open_source(scope)
    problems = _stuck(source)  # first, since that also tells the API server's time
    now = present_of(source) if since else source.now() or 0
    start = parse_moment("--since", since, now) if since else max(0, int(now) - _DEFAULT_SECONDS)
    answers = _history(source, start, required=bool(since))
    pods = _pods(source, answers, start, only_since=bool(since))
    found = [problem for judged in pods for problem in judged.problems(demands)]
    problems += sorted(found, key=lambda problem: problem.problem != OOM_KILLED)
    if since:
        for hole in answers.holes(start, now):
            detail = f"it {what_happened(hole)}, so pods can have run unseen"
            problems.append(Problem(NOT_MEASURED, None, f"node/{hole.node or '?'}", detail))
    passed_over = Counter(kind for judged in pods for kind in (demands.chosen - demands.named) & judged.unjudged)
    unchecked = [f"{kind} in {count(number, 'pod')}" for kind, number in sorted(passed_over.items())]
    notices = [f"Not checked: {in_a_row(unchecked)}."] * bool(unchecked)
    notices += [*(answers.late_start(start) if since else answers.notices(start, now)), *dict.fromkeys(source.notices)]
    names = list(dict.fromkeys((judged.namespace, judged.name) for judged in pods))
    report = Report(len(names), problems, format_time(start) if since else None)
    span = f" since {local(start)}" if since else ""
    summary = f"Checked {count(len(names), 'pod')} {source.where}{span}: {count(len(problems), 'problem')}."
    if output:
        print_document(to_json(report), output)
    else:
        if problems:
            rows = [(p.problem, p.namespace, p.pod, p.detail) for p in problems]
            print_table(("PROBLEM", "NAMESPACE", "POD", "DETAIL"), rows)
        say(summary)
    notify(*notices)
    if junit:
        _write(junit, as_junit(report, names, notices), "w")
    if markdown:
        _write(markdown, as_markdown(report, summary, notices), "a")
    return 1 if problems else 0
