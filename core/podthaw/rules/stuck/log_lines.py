"""Picks the known errors out of the logs of the kubelet and the runtime. No other text is ever kept."""

import json
import re
from collections import deque
from collections.abc import Collection, Iterable, Iterator
from typing import NamedTuple

from podthaw.api.findings import Quote, Speaker
from podthaw.api.record import Record
from podthaw.rules.stuck.quoting import quote

MOST_LINES = 400
_MOST_PER_POD = 4
_MOST_CONTINUED = 19
_STRING = r'"((?:[^"\\]|\\.)*)"'
# Anchored, so that text which a pod chose, further on in a line or on a continued one, cannot pass for a message.
_KLOG = re.compile(r"[IWEF]\d{4} [\d:.]{8,15} +\d+ [\w.-]+:\d+\] (.*)", re.DOTALL)
_LOGFMT = re.compile(rf'time="[^"]*" level=(\w+) msg={_STRING}(.*)')
_FIELD = re.compile(rf"(\w+)=(?:{_STRING}|<\n((?:\t.*\n)*) >|\S*)")
_CONTINUES = ("\t", " >", "Unmounting arguments:", "Output:")
_OPERATION = re.compile(r"Operation for .*? failed\. No retries permitted until .*?\. Error: (.*)", re.DOTALL)
_UNMOUNT = re.compile(r"(?:operationExecutor\.)?Un(?:mount|map)Volume[\w.]* failed")
# How the kubelet's errors begin when a DRA driver does not unprepare a pod's devices, from Kubernetes 1.27 on.
UNPREPARE = re.compile(
    r"unprepare dynamic resources: |NodeUnprepareResources? |DRA driver \S+ is not registered"
    r"|(?:failed to )?get (?:gRPC client for (?:DRA )?driver|DRA Plugin client) "
)
_SYNC_FAILED = "Error syncing pod, skipping"
_OF_STOPPING = r'\[?failed to "Kill(?:Container|PodSandbox)"|mounted volumes=|detected running containers'
_OF_STARTING = re.compile(
    r'\[?failed to "(?:StartContainer|InitContainer|CreatePodSandbox|ConfigPodSandbox|SetupNetwork)"'
    r"|unmounted volumes=|network is not ready|context canceled"
)
_UNRECOGNISED = "The kubelet fails to sync the pod, with an error that podthaw does not know and so does not quote."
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
    r"|Stopping container \S+ with stop signal timed out|Killing container \S+ failed|Error (?:stopping|deleting) network"
)
_UID = re.compile(r"\b[0-9a-f]{8}(?:[-_][0-9a-f]{4}){3}[-_][0-9a-f]{12}|(?<=pod)[0-9a-f]{8}(?:[-_][0-9a-f]{4}){3}[-_][0-9a-f]{12}")  # fmt: skip
_ID = re.compile(r"\b([0-9a-f]{12})[0-9a-f]{52}\b")


class LogLine(Record):
    quote: Quote
    about: list[str]  # pods by UID or as namespace/name, and containers and sandboxes by short ID


class _KubeletError(NamedTuple):
    text: str | None  # None for an error of an unknown form
    whom: str  # the text that says which pod it is about


Entry = tuple[float | None, str]  # one line of a log, and its time


def _unquoted(text: str) -> str:
    return re.sub(r"\\(.)", lambda match: {"n": "\n", "t": "\t"}.get(match[1], match[1]), text)


def _fields(text: str) -> dict[str, str]:
    found: dict[str, str] = {}
    for name, quoted, block in _FIELD.findall(text):
        found.setdefault(name, _unquoted(quoted) or block.strip())
    return found


def _joined(newest_first: Iterable[Entry]) -> Iterator[Entry]:
    """An error of several lines arrives as several entries."""
    rest = deque[str](maxlen=_MOST_CONTINUED)
    for at, line in newest_first:
        if line.startswith(_CONTINUES):
            rest.appendleft(line)
        else:
            yield at, "\n".join((line, *rest))
            rest.clear()


def _of_the_kubelet(message: str, fields: dict[str, str]) -> _KubeletError | None:
    error = fields.get("err", "")
    if operation := _OPERATION.match(message) or _OPERATION.match(error):
        return _KubeletError(operation[1], operation[1]) if _UNMOUNT.match(operation[1]) else None
    if _UNMOUNT.match(message):
        return _KubeletError(error or message, error or message)
    pod = fields.get("podUID") or fields.get("podName") or fields.get("pod")
    if message in _KUBELET and error and _KUBELET[message].match(error):
        text = error if message.startswith(("Error syncing", "There were")) else f"{message}: {error}"
        return _KubeletError(text, pod or fields.get("cgroupName") or error)
    if message == _SYNC_FAILED and pod and not _OF_STARTING.match(error):
        return _KubeletError(None, pod)
    return None


def _from_klog(rest: str) -> _KubeletError | None:
    if structured := re.match(_STRING, rest):
        fields = _fields(rest[structured.end() :])
        if cgroup := re.search(r" cgroupName=(\[.*?\])", rest):
            fields["cgroupName"] = cgroup[1]
        return _of_the_kubelet(_unquoted(structured[1]), fields)
    return _of_the_kubelet(rest, {})


def _from_json(line: str) -> _KubeletError | None:
    try:
        entry = json.loads(line)
    except (ValueError, RecursionError):
        return None
    pod = entry.get("pod")
    named = {"pod": f"{pod.get('namespace')}/{pod.get('name')}"} if isinstance(pod, dict) else {}
    return _of_the_kubelet(str(entry.get("msg")), {key: str(value) for key, value in entry.items()} | named)


def _known(at: float | None, line: str) -> LogLine | None:
    if logfmt := _LOGFMT.match(line):
        message = _unquoted(logfmt[2])
        if "component=" in logfmt[3] and (wrapped := _known(at, message)):  # k0s wraps its children's lines
            return wrapped
        if logfmt[1] in ("error", "warning") and _RUNTIME.match(message):
            ids, error = _ID.findall(message), _fields(logfmt[3]).get("error")
            return LogLine(quote(Speaker.RUNTIME, error or message, at), ids) if ids else None
        return None
    klog = _KLOG.match(line)
    found = _from_klog(klog[1]) if klog else _from_json(line) if line.startswith('{"') else None
    if found is None:
        return None
    error, whom = found
    # A claim's volume is named pvc-UID, which is not the pod's.
    uids = [uid.replace("_", "-") for uid in _UID.findall(re.sub(r"pvc-[0-9a-f-]{36}", "", whom))]
    said = quote(Speaker.KUBELET, error or _UNRECOGNISED, at)
    said.unrecognised = error is None
    return LogLine(said, list(dict.fromkeys(uids))[:4] or [whom[:320]])


def known_lines(entries: Iterable[Entry]) -> list[LogLine]:
    """Oldest first, as the entries must be."""
    return known_lines_backwards(reversed(list(entries)))


def known_lines_backwards(newest_first: Iterable[Entry]) -> list[LogLine]:
    """The result is oldest first, and of an error that repeats, the last stands. It holds one entry at a time."""
    found: dict[tuple[str, ...], LogLine] = {}
    seen = set()  # some errors are logged ten times a second
    for at, text in _joined(newest_first):
        if (body := hash(text.partition("] ")[2] or text)) not in seen and len(found) < MOST_LINES:
            seen.add(body)
            if line := _known(at, text):
                found.setdefault((line.quote.text[:60], *line.about), line)
    return list(reversed(found.values()))


def quotes_about(lines: Iterable[LogLine], names: Collection[str]) -> list[Quote]:
    return [line.quote for line in lines if any(name in names for name in line.about)][-_MOST_PER_POD:]
