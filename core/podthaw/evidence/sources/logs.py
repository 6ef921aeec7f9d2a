"""Errors in the logs of the kubelet, the runtime and the kernel."""

import os
import time
from collections.abc import Callable, Iterator
from functools import partial

from podthaw.api.record import LOGS_VARIABLE, Record
from podthaw.api.stuck import Evidence
from podthaw.errors import first_line
from podthaw.evidence.source import WHOLE_NODE, EvidenceSource, Subject, Subjects
from podthaw.kernel.pool import DeadlinePool
from podthaw.kernel.tree import Tree
from podthaw.node import logs
from podthaw.node.root import node_root
from podthaw.rules.stuck.kernel_lines import kernel_topics, known_kernel_lines
from podthaw.rules.stuck.log_formats import Entry
from podthaw.rules.stuck.log_lines import MOST_LINES, LogLine, known_lines_backwards, quotes_about
from podthaw.rules.text import short_id

_SECONDS = 4
_pool = DeadlinePool(4)


class Logs(Record):
    lines: list[LogLine] = []
    unasked: list[str] = []
    daemons_read: bool = False  # the kubelet's and the runtime's logs, whole


def _daemons(root: str) -> Logs:
    found = [logs.journal_backwards(root), *(logs.file_backwards(root + path) for path in logs.FILES)]
    if all(entries is None for entries in found):
        raise OSError("the node has no journal and no known log file")
    is_whole = True

    def until_cut(entries: Iterator[Entry]) -> Iterator[Entry]:
        nonlocal is_whole
        try:
            yield from entries
        except logs.CutShort:
            is_whole = False

    lines = [line for entries in found if entries is not None for line in known_lines_backwards(until_cut(entries))]
    if is_whole and sum(not line.quote.incidental for line in lines) < MOST_LINES:
        return Logs(lines, daemons_read=True)
    return Logs(lines, ["the older lines of the kubelet's and the runtime's logs, which are too many or too slow"])


def _kernel(prefix: str) -> Logs:
    return Logs(known_kernel_lines(logs.read_kernel_log(f"{prefix}dev/kmsg", time.time() - time.monotonic())))


def _trying(what: str, read: Callable[[], Logs]) -> Logs:
    try:
        return read()
    except OSError as error:
        return Logs(unasked=[f"{what}: {error.strerror or first_line(error)}"])


def _read(tree: Tree, subjects: Subjects) -> dict[str, Logs]:
    if all(subject.kubelet_is_done for subject in subjects.values()):
        return {}
    if os.environ.get(LOGS_VARIABLE) == "off":
        return {WHOLE_NODE: Logs(unasked=["the logs, since evidence.logs is off"])}
    readers = {
        "the logs of the kubelet and the runtime": partial(_daemons, node_root(tree.prefix)),
        "the kernel's log": partial(_kernel, tree.prefix),
    }
    results = _pool.run({(tree.prefix, what): partial(_trying, what, read) for what, read in readers.items()}, _SECONDS)
    parts = [results.get((tree.prefix, what)) or Logs(unasked=[f"{what}: no answer in time"]) for what in readers]
    lines = [line for part in parts for line in part.lines]
    unasked = [what for part in parts for what in part.unasked]
    return {WHOLE_NODE: Logs(lines, unasked, any(part.daemons_read for part in parts))}


def _summarise(before: Logs | None, after: Logs, subject: Subject) -> Evidence:
    runtime = subject.seen.runtime
    names = {subject.cgroup_uid, subject.full_name or "", *map(short_id, subject.container_names)}
    names |= {found.id for found in runtime.sandboxes + runtime.containers} if runtime else set()
    quotes = quotes_about(after.lines, kernel_topics(subject.seen)) + quotes_about(after.lines, names)
    quotes.sort(key=lambda said: said.at or "")
    logs_read = after.daemons_read or not after.unasked
    return Evidence("", complete=True, quotes=quotes, unasked=after.unasked, logs_read=logs_read)


SOURCE = EvidenceSource(
    "logs", _read, _summarise, recorded_as=Logs, builds_on=("kernel", "runtime"), proves_absence=False
)
