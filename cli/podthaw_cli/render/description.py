"""The text of `podthaw describe`: sentences first, and then the figures."""

import shutil
import sys
import textwrap
from collections.abc import Iterable, Iterator

from podthaw.api.pods import Pod
from podthaw.api.usage import (
    CONDITIONS,
    CRASH_LOOPING,
    RESTARTED,
    Consumer,
    Cpu,
    Io,
    Memory,
    NodeUsage,
    PodUsage,
    UsageStatus,
)
from podthaw.rules.text import in_a_row, printable
from podthaw.rules.usage.freshness import is_doubtful
from podthaw.rules.usage.memory_words import made_of
from podthaw_cli.render import pod_state, remarks, tables
from podthaw_cli.render.output import Row, age, cores, print_table, say, size

_WIDEST = 120
_MOST_PROCESSES = 10


def paragraph(text: str) -> None:
    """Wrapped only for a terminal, so that a sentence can be searched for in a pipe."""
    width = min(_WIDEST, shutil.get_terminal_size().columns) if sys.stdout.isatty() else sys.maxsize
    wrapper = textwrap.TextWrapper(width, "  ", "    ", break_long_words=False, break_on_hyphens=False)
    for line in wrapper.wrap(printable(text)):
        say(line)


def _table(header: Row, rows: Iterable[Row]) -> None:
    if rows := list(rows):
        say()
        print_table(header, rows, indent="  ")


def _sampled(usage: PodUsage | NodeUsage, now: float | None) -> str:
    status = usage.status
    if status.sampled_at is None or now is None:
        return ""
    if is_doubtful(status, now):
        return f": {tables.freshness(status, now).split()[0].upper()}, last sampled {age(status.sampled_at, now)} ago. What follows may no longer be true"
    return f", sampled {age(status.sampled_at, now)} ago" + (
        f" over {status.window_seconds}s" if status.window_seconds else ""
    )


def _findings(status: UsageStatus, pod: Pod | None, now: float | None, has_other_trouble: bool) -> Iterator[str]:
    for condition in status.conditions:
        since = f" ({age(condition.last_transition_time, now)})" if now else ""
        yield f"{condition.type}{since}: {condition.message}"
    troubles = list(remarks.troubles_of_a_pod(status))
    if pod and not any(condition.type in (CRASH_LOOPING, RESTARTED) for condition in status.conditions):
        troubles += pod_state.earlier_restarts(pod)
    yield from troubles
    if pod is None:
        yield "The pod's object was not read, so it may be crashing, unready or stuck: its figures cannot tell."
    is_flagged = has_other_trouble or bool(status.conditions)
    if status.finished_at:
        yield "It has ended, so only its highest figures are left."
    elif status.unchecked is None:
        measured = status.cpu or status.memory
        yield "Its sidecar is too old to judge it." if measured else "There are no figures, so nothing was checked."
    elif pod and pod.deadline is None and not is_flagged and len(status.unchecked) < len(CONDITIONS):
        scope = " among what was checked" if status.unchecked else " that its figures can show"
        yield f"Nothing {'else ' * bool(troubles)}is wrong{scope}."
    yield from remarks.about_a_pod(status)


def _known(*parts: tuple[str, object]) -> str:
    return ", ".join(words.format(value) for words, value in parts if value not in (None, "-"))


def _figures(status: UsageStatus) -> Iterator[tuple[str, str]]:
    cpu, memory, io = status.cpu or Cpu(), status.memory or Memory(), status.io or Io()
    yield (
        "CPU",
        _known(
            ("{}", cores(cpu.millicores)),
            ("peak {}", cores(cpu.peak_millicores)),
            ("request {}", cores(cpu.request_millicores)),
            ("limit {}", cores(cpu.limit_millicores)),
            ("throttled {}%", cpu.throttled_percent or None),
        ),
    )
    yield (
        "Memory",
        _known(
            ("{} working set", size(memory.working_set_bytes)),
            ("highest {}", size(memory.highest_working_set_bytes)),
            ("request {}", size(memory.request_bytes)),
            ("limit {}", size(memory.limit_bytes)),
            ("swap {}", size(memory.swap_bytes or None)),
        ),
    )
    yield "Made of", made_of(memory) or ""
    yield "tmpfs", ", ".join(f"{t.path} {size(t.used_bytes)} of {size(t.size_bytes)}" for t in memory.tmpfs)
    yield (
        "Disk",
        _known(("reads {}/s", size(io.read_bytes_per_second)), ("writes {}/s", size(io.write_bytes_per_second))),
    )
    if network := status.network:
        yield (
            "Network",
            _known(
                ("receives {}/s", size(network.receive_bytes_per_second)),
                ("sends {}/s", size(network.transmit_bytes_per_second)),
                ("drops {}/min", network.dropped_packets_per_minute),
                ("retransmits {}/min", network.retransmits_per_minute),
            ),
        )
    for gpu in status.gpus:
        yield "GPU", _known(("{}", gpu.uuid), ("busy {}%", gpu.percent), ("holds {}", size(gpu.memory_bytes)))
    if waits := status.pressure:
        yield (
            "Waits",
            _known(
                ("for a CPU {}%", waits.cpu_percent),
                ("for memory {}%", waits.memory_percent),
                ("for I/O {}%", waits.io_percent),
            ),
        )
    if tasks := status.tasks:
        yield (
            "Tasks",
            _known(
                ("processes {}", tasks.processes),
                ("threads {}", tasks.threads),
                ("zombies {}", tasks.zombie or None),
                ("PID limit {}", tasks.limit),
            ),
        )


def print_pod(usage: PodUsage, pod: Pod | None, now: float | None, first: list[str], last: list[str]) -> None:
    """`first` are troubles that other objects tell of, and `last` are remarks. They stand around its own sentences."""
    status, node = usage.status, f" on {usage.spec.node_name}" if usage.spec.node_name else ""
    say(tables.full_name(usage) + node + _sampled(usage, now))
    for sentence in (*first, *_findings(status, pod, now, bool(first)), *last):
        paragraph(sentence)
    if status.unchecked:
        paragraph(f"Not checked, for lack of figures or of time: {in_a_row(status.unchecked)}.")
    state = [("State", pod_state.summary(pod)), *(("Exited", text) for text in pod_state.exits(pod))] if pod else []
    if figures := [(label, text) for label, text in (*state, *_figures(status)) if text]:
        say()
        for label, text in figures:
            say(f"  {label:<9}{text}")
    with_gpus = bool(status.gpus)
    if len(status.containers) > 1:
        rows = [(tables.name_of(c), *tables.usage_cells(c, wide=False)) for c in status.containers]
        _table(("CONTAINER", *tables.usage_header(wide=False)), rows)
    _table(
        tables.process_header(False, with_gpus),
        tables.process_rows(status.processes[:_MOST_PROCESSES], False, with_gpus),
    )


def _consumer_cells(consumer: Consumer) -> Row:
    cpu, memory, io = consumer.cpu or Cpu(), consumer.memory or Memory(), consumer.io or Io()
    transferred = size(io.read_bytes_per_second), size(io.write_bytes_per_second)
    return remarks.full_name(consumer), cores(cpu.millicores), size(memory.working_set_bytes), *transferred


def print_node(usage: NodeUsage, now: float | None, flagged: list[PodUsage]) -> None:
    status, columns = usage.status, ("CPU", "MEMORY", "READ/S", "WRITE/S")
    say(f"node/{usage.metadata.name}{_sampled(usage, now)}")
    for sentence in remarks.about_a_node(status):
        paragraph(sentence)
    for entry in status.unavailable:
        paragraph(f"Not available: {entry.value}, because {entry.reason}.")
    _table(("FLAGGED-POD", "FLAG"), ((tables.full_name(u), tables.flags_of(u.status)) for u in flagged))
    whole = Consumer("the node", cpu=status.cpu, memory=Memory(status.memory_working_set_bytes))
    _table(
        ("PART", *columns[:2]), (_consumer_cells(part)[:3] for part in (*status.parts, *[whole] * bool(status.parts)))
    )
    _table(
        ("SERVICE", *columns, "BUSIEST-PROCESS"),
        ((*_consumer_cells(s), s.busiest_process and s.busiest_process.command) for s in status.services),
    )
    _table(
        ("POD", *columns, "CPU-REQUEST"),
        ((*_consumer_cells(pod), cores((pod.cpu or Cpu()).request_millicores)) for pod in status.heaviest_pods),
    )
