"""The history as JSON and CSV, for programs."""

import csv
import sys
from collections.abc import Sequence

from podthaw.api.record import Record, format_time
from podthaw.rules.history.model import WHOLE, Mark, Past, Seen, Step
from podthaw.rules.history.moment import throttled_percent
from podthaw.rules.text import printable
from podthaw.rules.usage import rates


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


def _process(seen: Seen, past: Past) -> PastProcess:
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
        [_process(seen, past) for seen in step.busiest],
        _process(step.largest, past) if step.largest and past.run.namespace else None,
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
