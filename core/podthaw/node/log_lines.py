"""MERGED"""

import re
from collections import deque
from collections.abc import Collection, Iterable, Iterator
from enum import Enum, auto
from itertools import islice
from typing import NamedTuple

import msgspec

from podthaw.api.evidence import Quote, Speaker
from podthaw.api.record import Record
from podthaw.api.stuck import Evidence
from podthaw.masking import mask
from podthaw.node.mount_paths import server_of
from podthaw.node.waits import wait_of
from podthaw.quotes import quote

# MERGED: Parses the log formats of the kubelet and the runtime: klog, logfmt, and the JSON of each.
# MERGED:
# MERGED: A pod chooses parts of these lines, and one line can have megabytes. So each pattern is anchored at the start of a line,
# MERGED: where a pod's text cannot stand, and repeats possessively, since `re` keeps some 200 bytes for each step it could undo.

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


def _log_formats_of_the_runtime(level: str, text: str, fields: dict[str, str]) -> Message | None:
    if level not in (*_ERROR_LEVELS, "warning", "warn"):
        return None
    return Message(Speaker.RUNTIME, level in _ERROR_LEVELS, text, fields)


def _from_json(line: str) -> Message | None:
    try:
        entry = msgspec.json.decode(line, type=_JsonLine)
    except (msgspec.DecodeError, ValueError, RecursionError):
        return None
    if entry.level is not None:
        return _log_formats_of_the_runtime(entry.level.lower(), entry.msg, {"error": entry.error, "id": entry.id})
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
        return _log_formats_of_the_runtime(logfmt[1].lower(), text, _fields(line, logfmt.end()))
    if klog := _KLOG.match(line):
        is_error = klog[1] in "EF"
        if klog[2] is None:
            return Message(Speaker.KUBELET, is_error, line[klog.end() :], {})
        return Message(Speaker.KUBELET, is_error, _unquoted(klog[2]), _fields(line, klog.end()))
    return _from_json(line) if line.startswith('{"') else None


# MERGED: Picks the errors about stopping pods out of the logs of the kubelet and the runtime. No other text is ever kept.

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


def _log_lines_of_the_runtime(message: Message) -> _Error | None:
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
            error = (
                _of_the_kubelet(message) if message.speaker is Speaker.KUBELET else _log_lines_of_the_runtime(message)
            )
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


# MERGED: Picks the known errors out of the kernel's log, and tells which of them bear on one pod.

_MOST_LINES = 64
# What a line is about, and the line. The group completes the first.
_KNOWN = [
    (topic, re.compile(pattern))
    for topic, pattern in (
        ("task", r"INFO: task (.{1,15}:\d+) blocked for more than \d+ seconds"),
        ("task", r"watchdog: BUG: soft lockup - CPU#\d+ stuck for \d+s! \[(.{1,15}:\d+)\]"),
        ("server", r"nfs: server (\S+) not responding"),
        ("server", r"CIFS:? VFS: (?:\\\\|Server )(\S+) has not responded"),
        ("filesystem", r"lib(ceph): (?:mon|osd|mds)\d+ .*(?:socket closed|socket error|connect error)"),
        ("filesystem", r"(?i)(lustre)(?:Error)?: .*Connection to .* was lost"),
        ("device", r"(?:blk_update_request: |print_req_error: )?[\w/ ]{1,30} error, dev ([\w-]+),"),
        ("device", r"Buffer I/O error on dev(?:ice)? ([\w-]+),"),
        ("device", r"(?:EXT4-fs error \(device |XFS \()([\w-]+)\): .*(?:comm |I/O [Ee]rror|[Ss]hut(?:ting)? ?down)"),
        ("gpu", r"NVRM: (?:Xid|GPU .* has fallen off the bus)()"),
        ("gpu", r"(?:\[drm:amdgpu_\w+.*|amdgpu .*)(?:ring \S+ timeout|GPU reset)()"),
    )
]
_RECOVERED = re.compile(r"nfs: server (\S+) OK")


def known_kernel_lines(entries: Iterable[Entry]) -> list[LogLine]:
    """The last word on each task, server and device, oldest first."""
    found: dict[str, Entry] = {}
    for at, text in entries:
        if recovered := _RECOVERED.match(text):
            found.pop(f"server {recovered[1]}", None)
        for topic, pattern in _KNOWN:
            if match := pattern.match(text):
                about = f"{topic} {match[1].lower() if topic == 'filesystem' else match[1]}"
                found.pop(about, None)
                found[about] = at, text
                break
        if len(found) > _MOST_LINES:
            del found[next(iter(found))]
    return [LogLine(quote(Speaker.KERNEL, text, at), [about]) for about, (at, text) in found.items()]


def kernel_topics(evidence: Evidence) -> set[str]:
    """What a kernel line can be about, of one pod's."""
    topics = {f"task {task.command}:{task.tid}" for task in evidence.tasks}
    for mount in evidence.mounts:
        name = mount.source.rpartition("/")[2]
        disk = re.sub(r"(?<=\d)p\d+$|(?<=^[svh]d[a-z])\d+$|(?<=^xvd[a-z])\d+$", "", name)
        mapped = f"dm-{mount.device.partition(':')[2]}" if mount.source.startswith("/dev/mapper/") else name
        topics |= {f"server {server_of(mount)}", f"filesystem {mount.type}"}
        topics |= {f"device {device}" for device in (name, disk, mapped)}
    waits = (wait_of(task.wchan, task.stack) for task in evidence.tasks)
    if any(task.outlived_kill and not task.stack for task in evidence.tasks) or any(w and w.spins for w in waits):
        topics.add("gpu ")
    return topics
