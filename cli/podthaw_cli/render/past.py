"""The text of `podthaw history`."""

import shutil
from collections.abc import Callable, Iterator, Sequence
from operator import attrgetter
from typing import NamedTuple

from podthaw.rules.history.model import WHOLE, Mark, Past, Seen, Step
from podthaw.rules.history.moment import throttled_percent
from podthaw.rules.history.peaks import peaks
from podthaw.rules.history.steps import culprit_of_memory, merged
from podthaw.rules.text import count, length_of_time
from podthaw.rules.usage import rates
from podthaw_cli.render import chart
from podthaw_cli.render.description import paragraph
from podthaw_cli.render.output import Row, cores, print_table, say, share, size
from podthaw_cli.times import local

CPU, MEMORY = attrgetter("peak_millicores"), attrgetter("peak_working_set_bytes")
_MOST_PEAKS, _MOST_MARKS, _MOST_PODS = 3, 12, 20
_NOTABLE_MILLICORES = 50
_FIGURES = ("CPU", "PEAK-CPU", "THROTTLED", "MEMORY", "PEAK-MEMORY")


def chart_width() -> int:
    return max(20, min(160, shutil.get_terminal_size((100, 24)).columns) - chart.MARGIN - 1)


def _figures(steps: Sequence[Step]) -> Row:
    if not steps:
        return [None] * len(_FIGURES)
    whole = merged(steps)
    cpu = cores(rates.scaled(whole.millicores)), cores(whole.peak_millicores), share(throttled_percent(whole), 100)
    return *cpu, size(whole.working_set_bytes), size(whole.peak_working_set_bytes)


class _Peak(NamedTuple):
    past: Past
    what: str
    at: int | None
    used: str
    process: str | None


def _process(seen: Seen, past: Past, figure: str) -> str:
    where = past.run.container_names.get(seen.container_id or "", None if past.run.namespace else seen.container_id)
    who = f"{'short-lived children of ' * seen.by_children}{seen.command} (PID {seen.pid})"
    return f"{who}{f' in {where}' if where else ''}, {figure}"


def _cpu_peak(step: Step, past: Past) -> _Peak:
    process = next((_process(seen, past, cores(seen.millicores)) for seen in step.busiest), None)
    return _Peak(past, "CPU", step.cpu_peak_at, cores(CPU(step)), process)


def _memory_peak(step: Step, past: Past) -> _Peak:
    seen = culprit_of_memory(step)
    process = _process(seen, past, f"{size(seen.rss_bytes)} when it was read") if seen else None
    return _Peak(past, "memory", step.memory_peak_at, size(MEMORY(step)), process)


def _peaks(pasts: Sequence[Past]) -> Iterator[_Peak]:
    for described, value_of, least in ((_cpu_peak, CPU, _NOTABLE_MILLICORES), (_memory_peak, MEMORY, 0)):
        found = [
            (step, past) for past in pasts for step in peaks(past.steps.get(WHOLE, ()), value_of, _MOST_PEAKS, least)
        ]
        for step, past in sorted(found, key=lambda entry: -value_of(entry[0]))[:_MOST_PEAKS]:
            yield described(step, past)


def _print_charts(steps: Sequence[Step], marks: Sequence[Mark], of_several: bool) -> None:
    since = min([*(step.at for step in steps), *(mark.until for mark in marks)])
    axis = chart.Axis.over(since, max([*(step.until for step in steps), *(mark.at for mark in marks)]), chart_width())
    each = f"{length_of_time(axis.seconds)} a column{', in any one pod' * of_several}"
    second, reading = (f"the highest {one} in {each}" if axis.seconds > 1 else each for one in ("second", "reading"))
    charts: list[tuple[str, Callable[[Step], int | None], int, Callable[[int | None], str]]] = [
        (f"CPU, {second}", CPU, 10, cores),
        (f"Memory (working set), {second}", MEMORY, 1 << 20, size),
        (f"GPU, {reading}", lambda step: step.gpus.percent if step.gpus else None, 100, lambda used: f"{used}%"),
        (f"GPU memory, {reading}", lambda step: step.gpus.memory_bytes if step.gpus else None, 1 << 20, size),
    ]
    for title, value_of, least, spell in charts:
        if all(value_of(step) is None for step in steps):
            continue
        say()
        say(title)
        for line in chart.bars(chart.highest_by_column(axis, steps, value_of), least, spell):
            say(line)
        rule, labels = chart.time_rows(axis)
        for line in (rule, *[chart.marks_row(axis, marks)] * bool(marks), labels):
            say(line)


def _print_marks(pasts: Sequence[Past], form: str) -> None:
    marks = sorted(((mark, past) for past in pasts for mark in past.marks), key=lambda entry: entry[0].at)
    if marks:
        say()
    if len(marks) > _MOST_MARKS:
        paragraph(f"The last {_MOST_MARKS} of {len(marks):,} marks follow, and -o json has them all.")
    for mark, past in marks[-_MOST_MARKS:]:
        lasted = f" for {length_of_time(mark.until - mark.at)}" if mark.until > mark.at else ""
        pod = f" in {past.run.name}" * (len(pasts) > 1)
        paragraph(f"{chart.symbol_of(mark)} {local(mark.at, form)} {mark.type}{lasted}{pod}: {mark.message}")


def _print_members(found: Sequence[tuple[str, Past]]) -> None:
    say()
    if len(found) > 1:
        heaviest = sorted(
            found, key=lambda entry: -max((MEMORY(s) or 0 for s in entry[1].steps.get(WHOLE, ())), default=0)
        )
        rows = [
            (p.run.name, node, p.run.ending, *_figures(p.steps.get(WHOLE, ()))) for node, p in heaviest[:_MOST_PODS]
        ]
        print_table(("POD", "NODE", "ENDED", *_FIGURES), rows, indent="  ")
        if len(found) > _MOST_PODS:
            paragraph(f"{count(len(found) - _MOST_PODS, 'smaller pod')} are left out.")
        return
    past = found[0][1]
    part, whole = ("CONTAINER", "the pod") if past.run.namespace else ("SERVICE", "the node")
    print_table(
        (part, *_FIGURES), [(key or whole, *_figures(past.steps[key])) for key in sorted(past.steps)], indent="  "
    )


def print_history(title: str, found: Sequence[tuple[str, Past]]) -> None:
    pasts = [past for _, past in found]
    steps = [step for past in pasts for step in past.steps.get(WHOLE, ())]
    since, until = min(step.at for step in steps), max(step.until for step in steps)
    form, several = "%H:%M:%S" if until - since < 86400 else "%b %d %H:%M:%S", len(pasts) > 1
    node, run = found[0][0], pasts[0].run
    about = f", {count(len(pasts), 'pod')}" if several else f" on {node}" * bool(run.namespace)
    ending = f" ({run.ending})" if run.ending and not several else ""
    say(f"{title}{about}{ending}, from {local(since)} to {local(until, form)}")
    _print_charts(steps, [mark for past in pasts for mark in past.marks], several)
    say()
    rows = [
        (what, at and local(at, form), value, *[past.run.name] * several, process)
        for past, what, at, value, process in _peaks(pasts)
    ]
    print_table(("PEAK", "AT", "USED", *["POD"] * several, "TOP-PROCESS"), rows, indent="  ")
    _print_members(found)
    _print_marks(pasts, form)
