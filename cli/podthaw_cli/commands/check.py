"""`podthaw check`."""

from collections import Counter
from collections.abc import Iterator, Sequence

from podthaw.api.pods import parse_quantity
from podthaw.api.record import Record, to_json
from podthaw.api.stuck import Phase
from podthaw.api.usage import CONDITIONS, OOM_KILLED, Cpu, Memory, SnapshotReason, UsageStatus
from podthaw.errors import UnusableInput
from podthaw.rules.text import count, in_a_row
from podthaw.rules.usage import rates
from podthaw_cli.render import tables
from podthaw_cli.render.output import cores, notify, print_document, print_table, say, size
from podthaw_cli.scope import Scope
from podthaw_cli.sources.opening import open_source

Name = tuple[str | None, str]


class Problem(Record):
    problem: str
    namespace: str | None
    pod: str
    detail: str


class Report(Record):
    checked: int
    items: list[Problem]


def _budget(flag: str, text: str | None, example: str, factor: int) -> int | None:
    if text is None:
        return None
    if not (value := parse_quantity(text)) or value * factor < 1:
        raise UnusableInput(f"{flag} takes a quantity such as {example}, not {text!r}")
    return round(value * factor)


def _over_budget(
    name: Name, statuses: list[UsageStatus], max_cpu: int | None, max_memory: int | None
) -> Iterator[Problem]:
    cpus, memories = [s.cpu or Cpu() for s in statuses], [s.memory or Memory() for s in statuses]
    cpu = rates.highest(value for c in cpus for value in (c.highest_millicores, c.millicores))
    memory = rates.highest(value for m in memories for value in (m.highest_working_set_bytes, m.working_set_bytes))
    for what, used, budget, spell in (("CPU", cpu, max_cpu, cores), ("Memory", memory, max_memory, size)):
        if budget is not None and used is None:
            yield Problem("NotMeasured", *name, f"there is no {what} figure to hold against the budget")
        elif budget is not None and used is not None and used > budget:
            yield Problem(f"Over{what}Budget", *name, f"used {spell(used)} of {spell(budget)}")


def _chosen(fail_on: Sequence[str]) -> tuple[set[str], set[str]]:
    """The conditions to fail on, and those of them that were named, which must also have been judged."""
    by_spelling = {kind.lower(): kind for kind in CONDITIONS}
    words = [word.strip() for text in fail_on for word in text.split(",")]
    if (unknown := next((word for word in words if word.lower() not in (*by_spelling, "all")), None)) is not None:
        raise UnusableInput(f"--fail-on takes all, or some of {', '.join(CONDITIONS)}; not {unknown!r}")
    named = {by_spelling[word.lower()] for word in words if word.lower() != "all"}
    return set(CONDITIONS) if "all" in map(str.lower, words) else named, named


def _unjudged(status: UsageStatus) -> set[str]:
    return set(CONDITIONS if status.unchecked is None else status.unchecked) - {c.type for c in status.conditions}


def _flagged(name: Name, status: UsageStatus, chosen: set[str], named: set[str]) -> Iterator[Problem]:
    """An OOM kill is a problem in any case."""
    yield from (Problem(c.type, *name, c.message) for c in status.conditions if c.type in chosen - {OOM_KILLED})
    if missing := sorted(named & _unjudged(status)):
        yield Problem("NotMeasured", *name, f"there are no figures by which to judge {in_a_row(missing)}")


def run_check(
    scope: Scope, max_cpu: str | None, max_memory: str | None, output: str | None, fail_on: Sequence[str] = ()
) -> int:
    chosen, named = _chosen(fail_on)
    budgets = _budget("--max-cpu", max_cpu, "500m", 1000), _budget("--max-memory", max_memory, "256Mi", 1)
    source = open_source(scope)
    usages, snapshots = source.usages(), source.snapshots()
    problems = [
        Problem(
            "LeakedProcesses" if record.status.phase == Phase.ORPHANED else "Stuck",
            record.spec.namespace,
            record.spec.pod_name,
            f"{d.cause}: {d.summary}" if (d := record.status.diagnosis) else "not diagnosed yet",
        )
        for record in source.stuck()
    ]
    seen: dict[Name, list[UsageStatus]] = {}
    passed_over: Counter[str] = Counter()
    for usage in usages:
        name = usage.metadata.namespace, usage.metadata.name
        status = UsageStatus() if tables.is_stale(usage.status, source.now()) else usage.status
        seen.setdefault(name, []).append(status)
        problems += _flagged(name, status, chosen, named)
        passed_over.update((chosen - named) & _unjudged(status))
    for snapshot in snapshots:
        if tables.millicores_of(snapshot.status) is not None:
            seen.setdefault((snapshot.spec.namespace, snapshot.spec.pod_name), []).append(snapshot.status)
    killed: set[Name] = {
        name for name, statuses in seen.items() if any(s.memory and s.memory.oom_kills for s in statuses)
    }
    killed |= {(s.spec.namespace, s.spec.pod_name) for s in snapshots if s.spec.reason == SnapshotReason.OOM_KILL}
    for name in sorted(killed.union(source.oom_killed()), key=str):
        problems.append(Problem("OOMKilled", *name, "a process was killed for lack of memory"))
    for name, statuses in seen.items():
        problems += _over_budget(name, statuses, *budgets)
    if output:
        print_document(to_json(Report(len(seen), problems)), output)
    else:
        if problems:
            print_table(
                ("PROBLEM", "NAMESPACE", "POD", "DETAIL"), [(p.problem, p.namespace, p.pod, p.detail) for p in problems]
            )
        say(f"Checked {count(len(seen), 'pod')} {source.where}: {count(len(problems), 'problem')}.")
    if passed_over:
        unchecked = [f"{kind} in {count(pods, 'pod')}" for kind, pods in sorted(passed_over.items())]
        notify(f"Not checked: {in_a_row(unchecked)}.")
    notify(*source.notices)
    return 1 if problems else 0
