"""MERGED"""

import csv
import shutil
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from operator import attrgetter
from typing import NamedTuple

from podthaw.api.record import Record, format_time
from podthaw.api.usage import OOM_KILLED
from podthaw.history.model import RESTARTED, WHOLE, Mark, Past, Seen, Step
from podthaw.history.query import peaks, throttled_percent
from podthaw.history.steps import culprit_of_memory, merged
from podthaw.text import count, length_of_time, printable
from podthaw.usage import rates
from podthaw_cli.render.description import paragraph
from podthaw_cli.render.output import Row, cores, print_table, say, share, size
from podthaw_cli.times import local

# MERGED: Charts made of block characters.

_BLOCKS = " ▁▂▃▄▅▆▇█"
_HEIGHT = 6
MARGIN = 9
_LABEL_GAP = 4


class Axis(NamedTuple):
    since: int
    seconds: int  # of a column
    columns: int

    @classmethod
    def over(cls, since: int, until: int, width: int) -> "Axis":
        seconds = -(-(until - since) // width)
        return cls(since, seconds, -(-(until - since) // seconds))

    def covered(self, at: int, until: int) -> range:
        first, last = (at - self.since) // self.seconds, (max(at, until - 1) - self.since) // self.seconds
        return range(max(0, min(first, self.columns - 1)), min(self.columns, last + 1))


def highest_by_column(axis: Axis, steps: Iterable[Step], value_of: Callable[[Step], int | None]) -> list[int | None]:
    columns: list[int | None] = [None] * axis.columns
    for step in steps:
        if (value := value_of(step)) is not None:
            for index in axis.covered(step.at, step.until):
                columns[index] = max(value, columns[index] or 0)
    return columns


def bars(columns: Sequence[int | None], least_top: int, spell: Callable[[int | None], str]) -> Iterator[str]:
    """Unknown is a gap, and 0 the lowest block."""
    top = max([least_top, *filter(None, columns)])
    eighths = [0 if value is None else max(1, round(8 * _HEIGHT * value / top)) for value in columns]
    for row in reversed(range(_HEIGHT)):
        label = spell(top) if row == _HEIGHT - 1 else "" if row else "0"
        line = "".join(_BLOCKS[min(8, max(0, height - 8 * row))] for height in eighths)
        yield f"{label:>{MARGIN - 2}} {'┤' if label else '│'}{line}".rstrip()


def symbol_of(mark: Mark) -> str:
    return {OOM_KILLED: "K", RESTARTED: "R"}.get(mark.type, "~")


def marks_row(axis: Axis, marks: Sequence[Mark]) -> str:
    row = [" "] * axis.columns
    for mark in sorted(marks, key=lambda mark: "~RK".index(symbol_of(mark))):
        for index in axis.covered(mark.at, mark.until):
            row[index] = symbol_of(mark)
    return (" " * MARGIN + "".join(row)).rstrip()


def time_rows(axis: Axis) -> tuple[str, str]:
    span = axis.seconds * axis.columns
    form = "%H:%M:%S" if span <= 1200 else "%H:%M" if span <= 86400 else "%b %d %H:%M"
    pitch = len(local(axis.since, form)) + _LABEL_GAP
    ticks = range(0, max(1, axis.columns - pitch + _LABEL_GAP + 1), pitch)
    rule = "".join("┬" if index in ticks else "─" for index in range(axis.columns))
    labels = "".join(local(axis.since + index * axis.seconds, form).ljust(pitch) for index in ticks)
    return f"{'└':>{MARGIN}}{rule}", (" " * MARGIN + labels).rstrip()


# MERGED: The text of `podthaw history`.

CPU, MEMORY = attrgetter("peak_millicores"), attrgetter("peak_working_set_bytes")
_MOST_PEAKS, _MOST_MARKS, _MOST_PODS = 3, 12, 20
_NOTABLE_MILLICORES = 50
_FIGURES = ("CPU", "PEAK-CPU", "THROTTLED", "MEMORY", "PEAK-MEMORY")


def chart_width() -> int:
    return max(20, min(160, shutil.get_terminal_size((100, 24)).columns) - MARGIN - 1)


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


def _past_process(seen: Seen, past: Past, figure: str) -> str:
    where = past.run.container_names.get(seen.container_id or "", None if past.run.namespace else seen.container_id)
    who = f"{'short-lived children of ' * seen.by_children}{seen.command} (PID {seen.pid})"
    return f"{who}{f' in {where}' if where else ''}, {figure}"


def _cpu_peak(step: Step, past: Past) -> _Peak:
    process = next((_past_process(seen, past, cores(seen.millicores)) for seen in step.busiest), None)
    return _Peak(past, "CPU", step.cpu_peak_at, cores(CPU(step)), process)


def _memory_peak(step: Step, past: Past) -> _Peak:
    seen = culprit_of_memory(step)
    process = _past_process(seen, past, f"{size(seen.rss_bytes)} when it was read") if seen else None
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
    axis = Axis.over(since, max([*(step.until for step in steps), *(mark.at for mark in marks)]), chart_width())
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
        for line in bars(highest_by_column(axis, steps, value_of), least, spell):
            say(line)
        rule, labels = time_rows(axis)
        for line in (rule, *[marks_row(axis, marks)] * bool(marks), labels):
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
        paragraph(f"{symbol_of(mark)} {local(mark.at, form)} {mark.type}{lasted}{pod}: {mark.message}")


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


# MERGED: The history as JSON and CSV, for programs.


class PastProcess(Record):
    pid: int
    command: str
    container: str | None = None
    millicores: int | None = None
    rss_bytes: int | None = None
    short_lived_children: bool = False


class Point(Record):
    at: str
    seconds: int
    observed_seconds: int
    millicores: int | None = None
    peak_millicores: int | None = None
    cpu_peak_at: str | None = None
    throttled_percent: int | None = None
    working_set_bytes: int | None = None
    peak_working_set_bytes: int | None = None
    memory_peak_at: str | None = None
    busiest_processes: list[PastProcess] = []
    largest_process: PastProcess | None = None
    peak_gpu_percent: int | None = None
    peak_gpu_memory_bytes: int | None = None


class Part(Record):
    name: str
    points: list[Point]


class PastMark(Record):
    type: str
    at: str
    message: str
    until: str | None = None
    reason: str | None = None
    container: str | None = None


class History(Record):
    name: str
    node_name: str
    points: list[Point]
    marks: list[PastMark]
    namespace: str | None = None
    pod_uid: str | None = None
    workload: str | None = None
    ending: str | None = None
    containers: list[Part] = []
    services: list[Part] = []


def _time(seconds: int | None) -> str | None:
    return None if seconds is None else format_time(seconds)


def _past_documents_process(seen: Seen, past: Past) -> PastProcess:
    container = past.run.container_names.get(seen.container_id or "", seen.container_id)
    rss = seen.rss_bytes if past.run.namespace else None
    return PastProcess(seen.pid, seen.command, container, seen.millicores, rss, seen.by_children)


def _point(step: Step, past: Past) -> Point:
    return Point(
        format_time(step.at),
        step.until - step.at,
        step.seconds,
        rates.scaled(step.millicores),
        step.peak_millicores,
        _time(step.cpu_peak_at),
        throttled_percent(step),
        step.working_set_bytes,
        step.peak_working_set_bytes,
        _time(step.memory_peak_at),
        [_past_documents_process(seen, past) for seen in step.busiest],
        _past_documents_process(step.largest, past) if step.largest and past.run.namespace else None,
        step.gpus.percent if step.gpus else None,
        step.gpus.memory_bytes if step.gpus else None,
    )


def _mark(mark: Mark) -> PastMark:
    until = format_time(mark.until) if mark.until > mark.at else None
    return PastMark(mark.type, format_time(mark.at), mark.message, until, mark.reason or None, mark.container)


def history_of(node: str, past: Past) -> History:
    run, points = past.run, {key: [_point(step, past) for step in past.steps[key]] for key in sorted(past.steps)}
    history = History(run.name, node, points.pop(WHOLE, []), list(map(_mark, past.marks)))
    parts = [Part(*entry) for entry in points.items()]
    if run.namespace is None:
        history.services = parts
    else:
        history.namespace, history.pod_uid, history.workload = run.namespace, run.uid, run.workload
        history.ending, history.containers = run.ending, parts
    return history


_NUMBERS = {
    "seconds": "seconds",
    "millicores": "millicores",
    "peakMillicores": "peak_millicores",
    "throttledPercent": "throttled_percent",
    "workingSetBytes": "working_set_bytes",
    "peakWorkingSetBytes": "peak_working_set_bytes",
    "peakGpuPercent": "peak_gpu_percent",
    "peakGpuMemoryBytes": "peak_gpu_memory_bytes",
}


def _text(value: str | None) -> str:
    """A spreadsheet would run a process's name that begins like a formula."""
    text = printable(value or "")
    return f"'{text}" if text.lstrip().startswith(("=", "+", "-", "@")) else text


def print_csv(found: Sequence[tuple[str, Past]]) -> None:
    writer = csv.writer(sys.stdout, lineterminator="\n")
    writer.writerow(
        ["at", "namespace", "name", "node", "container", *_NUMBERS, "busiestProcess", "largestProcess", "marks"]
    )
    for node, past in found:
        for key in sorted(past.steps):
            for step in past.steps[key]:
                point, marks = _point(step, past), past.marks if key == WHOLE else ()
                heaviest = next(iter(point.busiest_processes), None), point.largest_process
                processes = [process.command if process else None for process in heaviest]
                present = " ".join(dict.fromkeys(m.type for m in marks if m.at <= step.until and m.until > step.at))
                names = map(_text, (past.run.namespace, past.run.name, node, key))
                numbers = (getattr(point, name) for name in _NUMBERS.values())
                writer.writerow([point.at, *names, *numbers, *map(_text, (*processes, present))])
