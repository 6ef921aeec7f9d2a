"""The output of `podthaw history`: charts and tables for people, and JSON and CSV for programs."""

import csv
import shutil
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from operator import attrgetter
from typing import NamedTuple

from podthaw.api.record import Record, format_time
from podthaw.api.usage import OOM_KILLED
from podthaw.history.model import ENDED_MARK, RESTART_MARK, WHOLE, HistoryMark, HistoryStep, PodPast, RecordedProcess
from podthaw.history.query import find_peaks, throttled_percent
from podthaw.history.runs import each_ending_once
from podthaw.history.steps import culprit_of_memory, merge_steps
from podthaw.text import count, duration_in_words, printable
from podthaw.usage import rates
from podthaw_cli.render.description import paragraph
from podthaw_cli.render.output import Row, cores, print_table, say, share, size
from podthaw_cli.times import local_time

_BLOCKS = " ▁▂▃▄▅▆▇█"
_HEIGHT = 6
_MARGIN = 9
_LABEL_GAP = 4

_PEAK_CPU = attrgetter("peak_millicores")
_PEAK_MEMORY = attrgetter("peak_working_set_bytes")
_MAX_PEAKS = 3
_MAX_MARKS = 12
_MAX_PODS = 20
_NOTABLE_MILLICORES = 50
_FIGURES = ("CPU", "PEAK-CPU", "THROTTLED", "MEMORY", "PEAK-MEMORY")

_CSV_NUMBERS = {
    "seconds": "seconds",
    "millicores": "millicores",
    "peakMillicores": "peak_millicores",
    "throttledPercent": "throttled_percent",
    "workingSetBytes": "working_set_bytes",
    "peakWorkingSetBytes": "peak_working_set_bytes",
    "peakGpuPercent": "peak_gpu_percent",
    "peakGpuMemoryBytes": "peak_gpu_memory_bytes",
}


class _Axis(NamedTuple):
    since: int
    seconds: int  # of a column
    columns: int

    @classmethod
    def over(cls, since: int, until: int, width: int) -> "_Axis":
        seconds = -(-(until - since) // width)
        return cls(since, seconds, -(-(until - since) // seconds))

    def covered(self, at: int, until: int) -> range:
        """The columns that a span touches."""
        first = (at - self.since) // self.seconds
        last = (max(at, until - 1) - self.since) // self.seconds
        return range(max(0, min(first, self.columns - 1)), min(self.columns, last + 1))


def _highest_by_column(
    axis: _Axis, steps: Iterable[HistoryStep], value_of: Callable[[HistoryStep], int | None]
) -> list[int | None]:
    columns: list[int | None] = [None] * axis.columns
    for step in steps:
        if (value := value_of(step)) is not None:
            for index in axis.covered(step.at, step.until):
                columns[index] = max(value, columns[index] or 0)
    return columns


def _bars(columns: Sequence[int | None], min_top: int, format_value: Callable[[int | None], str]) -> Iterator[str]:
    """The rows of a chart, from the top. An unknown value is a gap, and 0 is the lowest block."""
    top = max([min_top, *filter(None, columns)])
    eighths = [0 if value is None else max(1, round(8 * _HEIGHT * value / top)) for value in columns]
    labels = {_HEIGHT - 1: format_value(top), 0: "0"}
    for row in reversed(range(_HEIGHT)):
        label = labels.get(row, "")
        line = "".join(_BLOCKS[min(8, max(0, height - 8 * row))] for height in eighths)
        yield f"{label:>{_MARGIN - 2}} {'┤' if label else '│'}{line}".rstrip()


def _symbol_of(mark: HistoryMark) -> str:
    return {OOM_KILLED: "K", RESTART_MARK: "R", ENDED_MARK: "E"}.get(mark.type, "~")


def _marks_row(axis: _Axis, marks: Sequence[HistoryMark]) -> str:
    row = [" "] * axis.columns
    for mark in sorted(marks, key=lambda mark: "~REK".index(_symbol_of(mark))):
        for index in axis.covered(mark.at, mark.until):
            row[index] = _symbol_of(mark)
    return (" " * _MARGIN + "".join(row)).rstrip()


def _time_rows(axis: _Axis) -> tuple[str, str]:
    span = axis.seconds * axis.columns
    if span <= 1200:
        time_format = "%H:%M:%S"
    elif span <= 86400:
        time_format = "%H:%M"
    else:
        time_format = "%b %d %H:%M"
    pitch = len(local_time(axis.since, time_format)) + _LABEL_GAP
    ticks = range(0, max(1, axis.columns - pitch + _LABEL_GAP + 1), pitch)
    rule = "".join("┬" if index in ticks else "─" for index in range(axis.columns))
    labels = "".join(local_time(axis.since + index * axis.seconds, time_format).ljust(pitch) for index in ticks)
    return f"{'└':>{_MARGIN}}{rule}", (" " * _MARGIN + labels).rstrip()


def chart_width() -> int:
    return max(20, min(160, shutil.get_terminal_size((100, 24)).columns) - _MARGIN - 1)


def _figures(steps: Sequence[HistoryStep]) -> Row:
    if not steps:
        return [None] * len(_FIGURES)
    whole = merge_steps(steps)
    cpu = cores(rates.scaled(whole.millicores)), cores(whole.peak_millicores), share(throttled_percent(whole), 100)
    return *cpu, size(whole.working_set_bytes), size(whole.peak_working_set_bytes)


class _Peak(NamedTuple):
    past: PodPast
    what: str
    at: int | None
    used: str
    process: str | None


def _describe_process(process: RecordedProcess, past: PodPast, figure: str) -> str:
    text = f"{process.command} (PID {process.pid})"
    if process.by_children:
        text = f"short-lived children of {text}"
    service = None if past.run.namespace else process.container_id  # in a node's history it names the service or pod
    if where := past.run.container_names.get(process.container_id or "", service):
        text += f" in {where}"
    return f"{text}, {figure}"


def _cpu_peak(step: HistoryStep, past: PodPast) -> _Peak:
    process = next((_describe_process(busy, past, cores(busy.millicores)) for busy in step.busiest), None)
    return _Peak(past, "CPU", step.cpu_peak_at, cores(_PEAK_CPU(step)), process)


def _memory_peak(step: HistoryStep, past: PodPast) -> _Peak:
    culprit = culprit_of_memory(step, of_a_node=past.run.namespace is None)
    process = _describe_process(culprit, past, f"{size(culprit.rss_bytes)} when it was read") if culprit else None
    return _Peak(past, "memory", step.memory_peak_at, size(_PEAK_MEMORY(step)), process)


def _peaks(pasts: Sequence[PodPast]) -> Iterator[_Peak]:
    for described, value_of, minimum in ((_cpu_peak, _PEAK_CPU, _NOTABLE_MILLICORES), (_memory_peak, _PEAK_MEMORY, 0)):
        found = [
            (step, past)
            for past in pasts
            for step in find_peaks(past.steps.get(WHOLE, ()), value_of, _MAX_PEAKS, minimum)
        ]
        for step, past in sorted(found, key=lambda entry: -value_of(entry[0]))[:_MAX_PEAKS]:
            yield described(step, past)


def _print_charts(steps: Sequence[HistoryStep], marks: Sequence[HistoryMark], of_several: bool) -> None:
    since = min([*(step.at for step in steps), *(mark.until for mark in marks)])
    axis = _Axis.over(since, max([*(step.until for step in steps), *(mark.at for mark in marks)]), chart_width())
    each = f"{duration_in_words(axis.seconds)} a column"
    if of_several:
        each += ", in any one pod"
    second, reading = (f"the highest {one} in {each}" if axis.seconds > 1 else each for one in ("second", "reading"))
    charts: list[tuple[str, Callable[[HistoryStep], int | None], int, Callable[[int | None], str]]] = [
        (f"CPU, {second}", _PEAK_CPU, 10, cores),
        (f"Memory (working set), {second}", _PEAK_MEMORY, 1 << 20, size),
        (f"GPU, {reading}", lambda step: step.gpus.percent if step.gpus else None, 100, lambda used: f"{used}%"),
        (f"GPU memory, {reading}", lambda step: step.gpus.memory_bytes if step.gpus else None, 1 << 20, size),
    ]
    for title, value_of, minimum, format_value in charts:
        if all(value_of(step) is None for step in steps):
            continue
        say()
        say(title)
        for line in _bars(_highest_by_column(axis, steps, value_of), minimum, format_value):
            say(line)
        rule, labels = _time_rows(axis)
        say(rule)
        if marks:
            say(_marks_row(axis, marks))
        say(labels)


def _print_marks(pasts: Sequence[PodPast], time_format: str) -> None:
    marks = sorted(
        ((mark, past) for past in pasts for mark in each_ending_once(past.marks)), key=lambda entry: entry[0].at
    )
    if marks:
        say()
    if len(marks) > _MAX_MARKS:
        paragraph(f"The last {_MAX_MARKS} of {len(marks):,} marks follow, and -o json has them all.")
    for mark, past in marks[-_MAX_MARKS:]:
        lasted = f" for {duration_in_words(mark.until - mark.at)}" if mark.until > mark.at else ""
        pod = f" in {past.run.name}" if len(pasts) > 1 else ""
        paragraph(f"{_symbol_of(mark)} {local_time(mark.at, time_format)} {mark.type}{lasted}{pod}: {mark.message}")


def _highest_memory(past: PodPast) -> int:
    return max((step.peak_working_set_bytes or 0 for step in past.steps.get(WHOLE, ())), default=0)


def _print_pods(found: Sequence[tuple[str, PodPast]]) -> None:
    heaviest = sorted(found, key=lambda entry: -_highest_memory(entry[1]))[:_MAX_PODS]
    rows = [(past.run.name, node, past.run.ending, *_figures(past.steps.get(WHOLE, ()))) for node, past in heaviest]
    print_table(("POD", "NODE", "ENDED", *_FIGURES), rows, indent="  ")
    if len(found) > _MAX_PODS:
        paragraph(f"{count(len(found) - _MAX_PODS, 'smaller pod')} are left out.")


def _print_parts(past: PodPast) -> None:
    """A pod's containers, or a node's services."""
    part, whole = ("CONTAINER", "the pod") if past.run.namespace else ("SERVICE", "the node")
    rows = [(key or whole, *_figures(past.steps[key])) for key in sorted(past.steps)]
    print_table((part, *_FIGURES), rows, indent="  ")


def _print_peaks(pasts: Sequence[PodPast], time_format: str) -> None:
    several = len(pasts) > 1
    rows = []
    for peak in _peaks(pasts):
        pod = [peak.past.run.name] if several else []
        rows.append((peak.what, peak.at and local_time(peak.at, time_format), peak.used, *pod, peak.process))
    pod_header = ["POD"] if several else []
    print_table(("PEAK", "AT", "USED", *pod_header, "TOP-PROCESS"), rows, indent="  ")


def _subject(title: str, found: Sequence[tuple[str, PodPast]]) -> str:
    if len(found) > 1:
        return f"{title}, {count(len(found), 'pod')}"
    node, past = found[0]
    if past.run.namespace:
        title += f" on {node}"
    if past.run.ending:
        title += f" ({past.run.ending})"
    return title


def print_history(title: str, found: Sequence[tuple[str, PodPast]]) -> None:
    """`found` has each pod's past with the name of its node."""
    pasts = [past for _, past in found]
    steps = [step for past in pasts for step in past.steps.get(WHOLE, ())]
    since, until = min(step.at for step in steps), max(step.until for step in steps)
    time_format = "%H:%M:%S" if until - since < 86400 else "%b %d %H:%M:%S"
    several = len(pasts) > 1
    say(f"{_subject(title, found)}, from {local_time(since)} to {local_time(until, time_format)}")
    _print_charts(steps, [mark for past in pasts for mark in past.marks], several)
    say()
    _print_peaks(pasts, time_format)
    say()
    if several:
        _print_pods(found)
    else:
        _print_parts(pasts[0])
    _print_marks(pasts, time_format)


# The records of `-o json`.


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
    exit_code: int | None = None
    signal: str | None = None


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


def _process_record(process: RecordedProcess, past: PodPast) -> PastProcess:
    container = past.run.container_names.get(process.container_id or "", process.container_id)
    rss = process.rss_bytes if past.run.namespace else process.rss_bytes or None
    return PastProcess(process.pid, process.command, container, process.millicores, rss, process.by_children)


def _point(step: HistoryStep, past: PodPast) -> Point:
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
        [_process_record(process, past) for process in step.busiest],
        _process_record(step.largest, past)
        if step.largest and (past.run.namespace or step.largest.rss_bytes)
        else None,
        step.gpus.percent if step.gpus else None,
        step.gpus.memory_bytes if step.gpus else None,
    )


def _mark(mark: HistoryMark) -> PastMark:
    until = format_time(mark.until) if mark.until > mark.at else None
    return PastMark(
        mark.type,
        format_time(mark.at),
        mark.message,
        until,
        mark.reason or None,
        mark.container,
        mark.exit_code,
        mark.signal,
    )


def history_of(node: str, past: PodPast) -> History:
    run = past.run
    points = {key: [_point(step, past) for step in past.steps[key]] for key in sorted(past.steps)}
    history = History(run.name, node, points.pop(WHOLE, []), list(map(_mark, past.marks)))
    parts = [Part(*entry) for entry in points.items()]
    if run.namespace is None:
        history.services = parts
    else:
        history.namespace = run.namespace
        history.pod_uid = run.uid
        history.workload = run.workload
        history.ending = run.ending
        history.containers = parts
    return history


def _csv_text(value: str | None) -> str:
    """Escapes a cell that begins like a formula. A spreadsheet would run it, and any pod can name a process so."""
    text = printable(value or "")
    return f"'{text}" if text.lstrip().startswith(("=", "+", "-", "@")) else text


def print_csv(found: Sequence[tuple[str, PodPast]]) -> None:
    writer = csv.writer(sys.stdout, lineterminator="\n")
    writer.writerow(
        ["at", "namespace", "name", "node", "container", *_CSV_NUMBERS, "busiestProcess", "largestProcess", "marks"]
    )
    for node, past in found:
        for key in sorted(past.steps):
            for step in past.steps[key]:
                point = _point(step, past)
                marks = past.marks if key == WHOLE else ()
                heaviest = next(iter(point.busiest_processes), None), point.largest_process
                processes = [process.command if process else None for process in heaviest]
                present = " ".join(dict.fromkeys(m.type for m in marks if m.at <= step.until and m.until > step.at))
                names = map(_csv_text, (past.run.namespace, past.run.name, node, key))
                numbers = (getattr(point, name) for name in _CSV_NUMBERS.values())
                writer.writerow([point.at, *names, *numbers, *map(_csv_text, (*processes, present))])
