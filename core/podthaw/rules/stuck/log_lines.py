"""Picks the errors about stopping pods out of the logs of the kubelet and the runtime. No other text is ever kept."""

import re
from collections.abc import Collection, Iterable, Iterator
from enum import Enum, auto
from itertools import islice
from typing import NamedTuple

from podthaw.api.findings import Quote, Speaker
from podthaw.api.record import Record
from podthaw.masking import mask
from podthaw.rules.stuck.log_formats import Entry, Message, is_continuation, joined, parse
from podthaw.rules.stuck.quoting import quote

MOST_LINES = 400
_MOST_PER_POD = 4
# Incidental errors are counted apart, so that they never crowd out one that a verdict rests on.
_MOST_INCIDENTAL, _MOST_INCIDENTAL_PER_POD = 100, 2
_MOST_NAMES, _LONGEST_NAME = 4, 320
_BATCH_CHARACTERS, _ENTRY_OVERHEAD = 2 << 20, 100

_OPERATION = re.compile(r"(?s)Operation for (?>.*? failed\. No retries permitted until )(?>.*?\. Error: )(.*)")
_UNMOUNT = re.compile(r"(?:operationExecutor\.)?Un(?:mount|map)Volume[\w.]* failed")
# How the kubelet's errors begin when a DRA driver does not unprepare a pod's devices, from Kubernetes 1.27 on.
UNPREPARE = re.compile(
    r"unprepare dynamic resources: |NodeUnprepareResources? |DRA driver \S+ is not registered"
    r"|(?:failed to )?get (?:gRPC client for (?:DRA )?driver|DRA Plugin client) "
)
_SYNC_FAILED = "Error syncing pod, skipping"
_OF_STOPPING = (
    r'\[?failed to "Kill(?:Container|PodSandbox)"|mounted volumes=|detected running containers'
    r"|error killing terminating pod: |unable to (?:get pod|read pod status) prior to final pod termination: "  # 1.36
)
_OF_STARTING = re.compile(
    r'\[?failed to "(?:StartContainer|InitContainer|CreatePodSandbox|ConfigPodSandbox|SetupNetwork)"'
    r"|unmounted volumes=|network is not ready|context canceled"
)
# A message of the kubelet's, and how its error must begin. The same messages also tell of starts, which quote specs.
_KUBELET = {
    _SYNC_FAILED: re.compile(f"{_OF_STOPPING}|{UNPREPARE.pattern}"),
    "Failed to delete status for pod": re.compile(""),
    "Failed to delete cgroup paths": re.compile(""),
    "There were many similar errors. Turn up verbosity to see them.": re.compile("orphaned pod "),
    "Could not construct volume information": re.compile(""),
}  # fmt: skip
_RUNTIME = re.compile(
    r"(?:Stop|Remove)(?:Container|PodSandbox) for |(?:[Ff]ailed to handle|Failed to handle backOff) .*(?:TaskExit|event)"
    r"|Stopping container \S+ with stop signal(?:\(\w*\))? timed out"  # CRI-O names the signal from 1.33 on
    r"|Killing container \S+ failed|Error (?:stopping|deleting) network"
)
# These quote a container's spec, its commands or its output.
_OF_RUNNING = re.compile(r"(?i)start|creat|pull|RunPodSandbox|hook|probe|exec|attach|log|Error syncing")
_IS_GONE = re.compile(r"code = NotFound|not found$")  # which every pod's removal brings about
_UID = re.compile(r"(?:\b(?<!pvc-)|(?<=pod))[0-9a-f]{8}(?:[-_][0-9a-f]{4}){3}[-_][0-9a-f]{12}")  # pvc-UID is a volume
_ID = re.compile(r"\b([0-9a-f]{12})[0-9a-f]{52}\b")


class LogLine(Record):
    quote: Quote
    about: list[str]  # pods by UID or as namespace/name, and containers and sandboxes by short ID

    def __post_init__(self) -> None:
        self.about = [mask(name, _LONGEST_NAME) for name in self.about]  # an older recording has whole errors here


class _Form(Enum):
    KNOWN = auto()
    UNRECOGNISED = auto()  # the kubelet cannot go on with the pod, for a reason that we do not know
    INCIDENTAL = auto()  # any other error that mentions the pod


class _Error(NamedTuple):
    text: str
    about: list[str]
    form: _Form = _Form.KNOWN


def _distinct(names: Iterable[str]) -> list[str]:
    return list(dict.fromkeys(islice(names, 4 * _MOST_NAMES)))[:_MOST_NAMES]


def _uids_in(text: str) -> list[str]:
    return _distinct(uid[0].replace("_", "-") for uid in _UID.finditer(text))


def _incidental(message: Message, error: str, about: list[str]) -> _Error | None:
    if not message.is_error or _OF_RUNNING.search(message.text, 0, 100) or _IS_GONE.search(error):
        return None
    return _Error(f"{message.text}: {error}" if error else message.text, about, _Form.INCIDENTAL)


def _of_the_kubelet(message: Message) -> _Error | None:
    text, fields = message.text, message.fields
    error = fields.get("err", "")
    if operation := _OPERATION.match(text) or _OPERATION.match(error):
        return _Error(operation[1], _uids_in(operation[1])) if _UNMOUNT.match(operation[1]) else None
    if _UNMOUNT.match(text):
        return _Error(error or text, _uids_in(error or text))
    if not error:
        return None
    pod = fields.get("podUID") or fields.get("podName") or fields.get("pod")
    about = (_uids_in(pod) or [pod[:_LONGEST_NAME]]) if pod else []
    if text in _KUBELET and _KUBELET[text].match(error):
        said = error if text.startswith(("Error syncing", "There were")) else f"{text}: {error}"
        return _Error(said, about or _uids_in(fields.get("cgroupName") or error))
    if text == _SYNC_FAILED and not _OF_STARTING.match(error):
        return _Error(error, about, _Form.UNRECOGNISED)
    return _incidental(message, error, about)


def _of_the_runtime(message: Message) -> _Error | None:
    error = message.fields.get("error", "")
    ids = _distinct(found[1] for text in (message.text, message.fields.get("id", "")) for found in _ID.finditer(text))
    return _Error(error or message.text, ids) if _RUNTIME.match(message.text) else _incidental(message, error, ids)


def _errors(newest_first: Iterable[Entry]) -> Iterator[tuple[float | None, Speaker, _Error]]:
    seen = set()  # some errors are logged ten times a second
    for at, line in joined(newest_first):
        body = hash(line.partition("] ")[2] if line.startswith(tuple("IWEF")) else line)  # without klog's time
        if body in seen:
            continue
        seen.add(body)
        if message := parse(line):
            error = _of_the_kubelet(message) if message.speaker is Speaker.KUBELET else _of_the_runtime(message)
            if error and error.about:
                yield at, message.speaker, error


def _newest_errors(batches: Iterable[Iterable[Entry]]) -> list[LogLine]:
    """The batches are oldest first, and the entries of each are newest first."""
    kept: dict[tuple[str, ...], LogLine] = {}  # newest first
    for batch in batches:
        found: dict[tuple[str, ...], LogLine] = {}
        room = {False: MOST_LINES, True: _MOST_INCIDENTAL}  # by whether a line is incidental
        for at, speaker, error in _errors(batch):
            key, is_incidental = (error.text[:90], *error.about), error.form is _Form.INCIDENTAL
            if key not in found and room[is_incidental]:
                room[is_incidental] -= 1
                said = quote(speaker, error.text, at)
                said.unrecognised, said.incidental = error.form is not _Form.KNOWN, is_incidental
                found[key] = LogLine(said, error.about)
        for key, line in kept.items():
            if key not in found and room[line.quote.incidental]:
                room[line.quote.incidental] -= 1
                found[key] = line
        kept = found
    return list(reversed(kept.values()))


def _batches(oldest_first: Iterable[Entry]) -> Iterator[Iterable[Entry]]:
    """A batch ends between two messages, unless one message fills it twice over."""
    batch: list[Entry] = []
    size = 0
    for entry in oldest_first:
        if size > (2 * _BATCH_CHARACTERS if is_continuation(entry[1]) else _BATCH_CHARACTERS):
            yield reversed(batch)
            batch, size = [], 0
        batch.append(entry)
        size += len(entry[1]) + _ENTRY_OVERHEAD
    yield reversed(batch)


def known_lines(oldest_first: Iterable[Entry]) -> list[LogLine]:
    """The result is oldest first, and of an error that repeats, the last stands. The log may have any length."""
    return _newest_errors(_batches(oldest_first))


def known_lines_backwards(newest_first: Iterable[Entry]) -> list[LogLine]:
    """As `known_lines`, but it holds only one entry at a time."""
    return _newest_errors([newest_first])


def quotes_about(lines: Iterable[LogLine], names: Collection[str]) -> list[Quote]:
    quotes = [line.quote for line in lines if any(name in names for name in line.about)]
    incidental = [said for said in quotes if said.incidental][-_MOST_INCIDENTAL_PER_POD:]
    return incidental + [said for said in quotes if not said.incidental][-_MOST_PER_POD:]
