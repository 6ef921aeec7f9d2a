"""Parses the log formats of the kubelet and the runtime: klog, logfmt, and the JSON of each.

A pod chooses parts of these lines, and one line can have megabytes. So each pattern is anchored at the start of a line,
where a pod's text cannot stand, and repeats possessively, since `re` keeps some 200 bytes for each step it could undo.
"""

import re
from collections import deque
from collections.abc import Iterable, Iterator
from itertools import islice
from typing import NamedTuple

import msgspec

from podthaw.api.findings import Speaker

Entry = tuple[float | None, str]  # one line of a log, and its time

_MOST_CONTINUED = 2000
_MOST_FIELDS = 64
_STRING = r'"([^"\\]*+(?:\\.[^"\\]*+)*+)"'
#   E1225 10:00:00.000000     812 pod_workers.go:1301] "Error syncing pod, skipping" err="…" pod="shop/db-0"
_KLOG = re.compile(rf"([IWEF])\d{{4}} [\d:.]{{8,15}} +\d+ [\w.-]+:\d+\] (?:{_STRING})?")
#   time="2026-12-25T10:00:00Z" level=error msg="StopPodSandbox for \"5a5a…\" failed" error="…"
_LOGFMT = re.compile(rf'time="[^"]*" level=(\w+) msg={_STRING}')
# klog prints a value of several lines as err=<, then each line after a tab, and then " >".
_FIELD = re.compile(rf"(?<!\w)(\w++)=(?:{_STRING}|<\n((?:\t.*+\n?)*+)|(\[[^\]]{{0,500}}\]|\S*+))")
_CONTINUES = ("\t", " >", "Unmounting arguments:", "Output:")
_ERROR_LEVELS = ("error", "fatal", "panic")


class Message(NamedTuple):
    speaker: Speaker
    is_error: bool
    text: str
    fields: dict[str, str]


class _PodName(msgspec.Struct):
    namespace: str = ""
    name: str = ""


class _JsonLine(msgspec.Struct, rename={"pod_uid": "podUID", "pod_name": "podName", "cgroup_name": "cgroupName"}):
    """Only these fields are decoded, whatever else a line holds.

    {"ts":1790766762840.18,"msg":"Error syncing pod, skipping","pod":{"name":"db-0","namespace":"shop"},"err":"…"}
    {"error":"…","level":"error","msg":"StopPodSandbox for … failed","time":"2026-09-30T11:16:14.526388Z"}
    """

    msg: str = ""
    level: str | None = None  # only the runtime's lines have it
    error: str = ""
    id: str = ""
    v: int | None = None  # the kubelet's verbosity, which its errors lack
    err: str | None = None
    pod: _PodName | str = ""
    pod_uid: str = ""
    pod_name: str = ""
    cgroup_name: msgspec.Raw = msgspec.Raw()


def is_continuation(line: str) -> bool:
    return line.startswith(_CONTINUES)


def joined(newest_first: Iterable[Entry]) -> Iterator[Entry]:
    """An error of several lines arrives as several entries. Of very many, the first are kept, and the closing one."""
    rest = deque[str](maxlen=_MOST_CONTINUED)
    closing: list[str] = []  # it names the pod
    for at, line in newest_first:
        if not is_continuation(line):
            yield at, "\n".join((line, *rest, *closing))
            rest.clear()
            closing.clear()
        elif line.startswith(" >") and not rest and not closing:
            closing.append(line)
        else:
            rest.appendleft(line)


def _unquoted(text: str) -> str:
    """Undoes the escapes of Go's %q that matter here. Other escapes stay, so that the text stays printable."""
    text = text.replace("\\\\", "\0")
    return text.replace('\\"', '"').replace("\\n", "\n").replace("\\t", "\t").replace("\0", "\\")


def _fields(line: str, start: int) -> dict[str, str]:
    found: dict[str, str] = {}
    for field in islice(_FIELD.finditer(line, start), _MOST_FIELDS):
        name, quoted, block, bare = field.groups("")
        found.setdefault(name, _unquoted(quoted) or block.strip() or bare)
    return found


def _of_the_runtime(level: str, text: str, fields: dict[str, str]) -> Message | None:
    if level not in (*_ERROR_LEVELS, "warning", "warn"):
        return None
    return Message(Speaker.RUNTIME, level in _ERROR_LEVELS, text, fields)


def _from_json(line: str) -> Message | None:
    try:
        entry = msgspec.json.decode(line, type=_JsonLine)
    except (msgspec.DecodeError, ValueError, RecursionError):
        return None
    if entry.level is not None:
        return _of_the_runtime(entry.level.lower(), entry.msg, {"error": entry.error, "id": entry.id})
    fields = {
        "err": entry.err or "",
        "pod": entry.pod if isinstance(entry.pod, str) else f"{entry.pod.namespace}/{entry.pod.name}",
        "podUID": entry.pod_uid,
        "podName": entry.pod_name,
        "cgroupName": bytes(entry.cgroup_name).decode(),
    }
    return Message(Speaker.KUBELET, entry.v is None, entry.msg, fields)


def parse(line: str, is_wrapped: bool = False) -> Message | None:
    """None for a line of another format, and for what the runtime logs below a warning."""
    if logfmt := _LOGFMT.match(line):
        text = _unquoted(logfmt[2])
        # k0s logs each line of its children as a message of its own.
        if not is_wrapped and line.find("component=", logfmt.end()) >= 0 and (inner := parse(text, is_wrapped=True)):
            return inner
        return _of_the_runtime(logfmt[1].lower(), text, _fields(line, logfmt.end()))
    if klog := _KLOG.match(line):
        is_error = klog[1] in "EF"
        if klog[2] is None:
            return Message(Speaker.KUBELET, is_error, line[klog.end() :], {})
        return Message(Speaker.KUBELET, is_error, _unquoted(klog[2]), _fields(line, klog.end()))
    return _from_json(line) if line.startswith('{"') else None
