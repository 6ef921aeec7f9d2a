"""Picks the errors about stopping pods out of the logs of the kubelet, the runtime and the kernel. No other text is kept.

A line is first parsed into a message and its fields. The formats are klog, logfmt, and the JSON form of each. The message
is then matched against the known errors, and kept with the pods or containers that it names. The kernel's lines name no
pod, so they are kept by topic, such as a task or a device, and `kernel_topics` tells which topics are one pod's.

A pod chooses parts of these lines, and one line can have megabytes. So each pattern of a format is anchored at the start
of a line, where a pod's text cannot stand. It also repeats possessively, since `re` keeps some 200 bytes for each step
that it could undo.
"""

import re
from collections import deque
from collections.abc import Collection, Iterable, Iterator
from enum import Enum, auto
from itertools import islice
from typing import NamedTuple

import msgspec

from podthaw.api.evidence import Quote, QuoteSource
from podthaw.api.record import Record
from podthaw.api.stuck import Evidence, MountEvidence
from podthaw.masking import mask
from podthaw.node import parse
from podthaw.node.mount_paths import server_of
from podthaw.node.waits import wait_of
from podthaw.quotes import quote
from podthaw.usage import kernel_log

LogEntry = tuple[float | None, str]  # one line of a log, and its time

_MAX_CONTINUATION_LINES = 2000
_MAX_FIELDS = 64
_STRING = r'"([^"\\]*+(?:\\.[^"\\]*+)*+)"'
#   E1225 10:00:00.000000     812 pod_workers.go:1301] "Error syncing pod, skipping" err="…" pod="shop/db-0"
_KLOG = re.compile(rf"([IWEF])\d{{4}} [\d:.]{{8,15}} +\d+ [\w.-]+:\d+\] (?:{_STRING})?")
#   time="2026-12-25T10:00:00Z" level=error msg="StopPodSandbox for \"5a5a…\" failed" error="…"
_LOGFMT = re.compile(rf'time="[^"]*" level=(\w+) msg={_STRING}')
# klog prints a value of several lines as err=<, then each line after a tab, and then " >".
_FIELD = re.compile(rf"(?<!\w)(\w++)=(?:{_STRING}|<\n((?:\t.*+\n?)*+)|(\[[^\]]{{0,500}}\]|\S*+))")
_CONTINUES = ("\t", " >", "Unmounting arguments:", "Output:")
_ERROR_LEVELS = ("error", "fatal", "panic")

MAX_ERROR_LINES = 400
_MAX_PER_POD = 4
# Incidental errors are counted apart, so that they never crowd out one that a verdict rests on.
_MAX_INCIDENTAL = 100
_MAX_INCIDENTAL_PER_POD = 2
_MAX_NAMES = 4
_MAX_NAME_LENGTH = 320
_BATCH_CHARACTERS = 2 << 20
_ENTRY_OVERHEAD = 100

#   Operation for "{volumeName:…}" failed. No retries permitted until …. Error: UnmountVolume.TearDown failed …
_OPERATION = re.compile(r"(?s)Operation for (?>.*? failed\. No retries permitted until )(?>.*?\. Error: )(.*)")
#   UnmountVolume.TearDown failed for volume "data" (UniqueName: "…") pod "0b5c2a1e-…": …
_UNMOUNT = re.compile(r"(?:operationExecutor\.)?Un(?:mount|map)Volume[\w.]* failed")
# How the kubelet's errors begin when a DRA driver does not unprepare a pod's devices, from Kubernetes 1.27 on.
UNPREPARE_ERROR = re.compile(
    r"unprepare dynamic resources: |NodeUnprepareResources? |DRA driver \S+ is not registered"
    r"|(?:failed to )?get (?:gRPC client for (?:DRA )?driver|DRA Plugin client) "
)
_SYNC_FAILED = "Error syncing pod, skipping"
#   failed to "KillContainer" for "app" with KillContainerError: "rpc error: code = DeadlineExceeded …"
_STOP_ERRORS = (
    r'\[?failed to "Kill(?:Container|PodSandbox)"|mounted volumes=|detected running containers'
    r"|error killing terminating pod: |unable to (?:get pod|read pod status) prior to final pod termination: "  # 1.36
)
#   failed to "StartContainer" for "app" with CrashLoopBackOff: "back-off 5m0s restarting failed container=app …"
_START_ERRORS = re.compile(
    r'\[?failed to "(?:StartContainer|InitContainer|CreatePodSandbox|ConfigPodSandbox|SetupNetwork)"'
    r"|unmounted volumes=|network is not ready|context canceled"
)
# The kubelet's known messages, each with how its error must begin. They also report failed starts, which quote specs.
_KUBELET_ERRORS = {
    _SYNC_FAILED: re.compile(f"{_STOP_ERRORS}|{UNPREPARE_ERROR.pattern}"),
    "Failed to delete status for pod": re.compile(""),
    "Failed to delete cgroup paths": re.compile(""),
    "There were many similar errors. Turn up verbosity to see them.": re.compile("orphaned pod "),
    "Could not construct volume information": re.compile(""),
}  # fmt: skip
#   StopContainer for "5a5a…" failed
#   Stopping container 5a5a… with stop signal timed out. Killing...
_RUNTIME_ERRORS = re.compile(
    r"(?:Stop|Remove)(?:Container|PodSandbox) for |(?:[Ff]ailed to handle|Failed to handle backOff) .*(?:TaskExit|event)"
    r"|Stopping container \S+ with stop signal(?:\(\w*\))? timed out"  # CRI-O names the signal from 1.33 on
    r"|Killing container \S+ failed|Error (?:stopping|deleting) network"
)
# Messages with these words can quote a container's spec, its commands or its output.
_MAY_QUOTE_SPEC = re.compile(r"(?i)start|creat|pull|RunPodSandbox|hook|probe|exec|attach|log|Error syncing")
#   F1225 10:00:00.000000 …
#   time="2026-12-25T10:00:00Z" level=fatal msg=…
_FATAL_LEVEL = re.compile(r'F\d{4} |time="[^"]*" level=(?:fatal|panic) ')
# The kubelet logs these as errors, and then exits.
_FATAL_MESSAGE = re.compile(
    r"command failed|Failed to (?:run kubelet|start ContainerManager|start cAdvisor|listen and serve|initialize internal)"
)
_PLUGIN_FAILED = re.compile(r"failed to load plugin")  # only a warning, though containerd then serves no CRI
_IS_GONE = re.compile(r"code = NotFound|not found$")  # every pod's removal causes such errors
_UID = re.compile(r"(?:\b(?<!pvc-)|(?<=pod))[0-9a-f]{8}(?:[-_][0-9a-f]{4}){3}[-_][0-9a-f]{12}")  # pvc-UID is a volume
_ID = re.compile(r"\b([0-9a-f]{12})[0-9a-f]{52}\b")

_MAX_KERNEL_LINES = 64
# The kernel's known errors, each with its kind of topic. The pattern's group completes the topic, as in "server files".
_KERNEL_ERRORS = [
    (topic, re.compile(pattern))
    for topic, pattern in (
        # INFO: task postgres:4711 blocked for more than 120 seconds.
        ("task", r"INFO: task (.{1,15}:\d+) blocked for more than \d+ seconds"),
        # watchdog: BUG: soft lockup - CPU#3 stuck for 23s! [python:4711]
        ("task", r"watchdog: BUG: soft lockup - CPU#\d+ stuck for \d+s! \[(.{1,15}:\d+)\]"),
        # nfs: server 10.0.0.5 not responding, still trying
        ("server", r"nfs: server (\S+) not responding"),
        # CIFS: VFS: \\files has not responded in 180 seconds. Reconnecting...
        ("server", r"CIFS:? VFS: (?:\\\\|Server )(\S+) has not responded"),
        # libceph: osd3 (1)10.0.0.7:6801 socket closed (con state OPEN)
        ("filesystem", r"lib(ceph): (?:mon|osd|mds)\d+ .*(?:socket closed|socket error|connect error)"),
        # Lustre: fs-OST0001-osc-…: Connection to fs-OST0001 (at 10.0.0.8@tcp) was lost; …
        ("filesystem", r"(?i)(lustre)(?:Error)?: .*Connection to .* was lost"),
        # NVRM: Xid (PCI:0000:3b:00): 79, …
        ("gpu", r"NVRM: (?:Xid|GPU .* has fallen off the bus)()"),
        # [drm:amdgpu_job_timedout [amdgpu]] *ERROR* ring gfx timeout, …
        ("gpu", r"(?:\[drm:amdgpu_\w+.*|amdgpu .*)(?:ring \S+ timeout|GPU reset)()"),
    )
]
_NET_DEVICE = "network device"
#   nfs: server 10.0.0.5 OK
_RECOVERED = re.compile(r"nfs: server (\S+) OK")


class _Message(NamedTuple):
    speaker: QuoteSource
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


def _is_continuation(line: str) -> bool:
    return line.startswith(_CONTINUES)


def _joined(newest_first: Iterable[LogEntry]) -> Iterator[LogEntry]:
    """Joins the entries of an error that has several lines. Of very many, the first are kept, and the closing one."""
    rest = deque[str](maxlen=_MAX_CONTINUATION_LINES)
    closing: list[str] = []  # the line " >", which goes on to name the pod
    for at, line in newest_first:
        if not _is_continuation(line):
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
    for field in islice(_FIELD.finditer(line, start), _MAX_FIELDS):
        name, quoted, block, bare = field.groups("")
        found.setdefault(name, _unquoted(quoted) or block.strip() or bare)
    return found


def _runtime_message(level: str, text: str, fields: dict[str, str]) -> _Message | None:
    if level not in (*_ERROR_LEVELS, "warning", "warn"):
        return None
    return _Message(QuoteSource.RUNTIME, level in _ERROR_LEVELS, text, fields)


def _from_json(line: str) -> _Message | None:
    try:
        entry = msgspec.json.decode(line, type=_JsonLine)
    except (msgspec.DecodeError, ValueError, RecursionError):
        return None
    if entry.level is not None:
        return _runtime_message(entry.level.lower(), entry.msg, {"error": entry.error, "id": entry.id})
    fields = {
        "err": entry.err or "",
        "pod": entry.pod if isinstance(entry.pod, str) else f"{entry.pod.namespace}/{entry.pod.name}",
        "podUID": entry.pod_uid,
        "podName": entry.pod_name,
        "cgroupName": parse.text(bytes(entry.cgroup_name)),
    }
    return _Message(QuoteSource.KUBELET, entry.v is None, entry.msg, fields)


def _parse_line(line: str, is_wrapped: bool = False) -> _Message | None:
    """None for a line of another format, and for what the runtime logs below a warning."""
    if logfmt := _LOGFMT.match(line):
        text = _unquoted(logfmt[2])
        # k0s logs each line of its children as a message of its own.
        if (
            not is_wrapped
            and line.find("component=", logfmt.end()) >= 0
            and (inner := _parse_line(text, is_wrapped=True))
        ):
            return inner
        return _runtime_message(logfmt[1].lower(), text, _fields(line, logfmt.end()))
    if klog := _KLOG.match(line):
        is_error = klog[1] in "EF"
        if klog[2] is None:
            return _Message(QuoteSource.KUBELET, is_error, line[klog.end() :], {})
        return _Message(QuoteSource.KUBELET, is_error, _unquoted(klog[2]), _fields(line, klog.end()))
    return _from_json(line) if line.startswith('{"') else None


def daemon_error(line: str) -> tuple[str, bool] | None:
    """The error in a line of a kubelet or a runtime, and whether the daemon exits on it."""
    if (message := _parse_line(line)) is None:
        return None
    error = message.fields.get("err") or message.fields.get("error")
    text = f"{message.text}: {error}" if error else message.text
    if _FATAL_LEVEL.match(line) or (message.is_error and _FATAL_MESSAGE.match(message.text)):
        return text.removeprefix("command failed: "), True
    if _PLUGIN_FAILED.match(message.text) or (message.is_error and not _MAY_QUOTE_SPEC.search(message.text, 0, 100)):
        return text, False
    return None


class LogLine(Record):
    quote: Quote
    about: list[str]  # pods by UID or as namespace/name, and containers and sandboxes by short ID

    def __post_init__(self) -> None:
        self.about = [mask(name, _MAX_NAME_LENGTH) for name in self.about]  # an older recording has whole errors here


class _Form(Enum):
    KNOWN = auto()
    UNRECOGNISED = auto()  # the kubelet cannot go on with the pod, for a reason that we do not know
    INCIDENTAL = auto()  # any other error that mentions the pod


class _Error(NamedTuple):
    text: str
    about: list[str]
    form: _Form = _Form.KNOWN


def _distinct(names: Iterable[str]) -> list[str]:
    return list(dict.fromkeys(islice(names, 4 * _MAX_NAMES)))[:_MAX_NAMES]


def _uids_in(text: str) -> list[str]:
    return _distinct(uid[0].replace("_", "-") for uid in _UID.finditer(text))


def _incidental(message: _Message, error: str, about: list[str]) -> _Error | None:
    if not message.is_error or _MAY_QUOTE_SPEC.search(message.text, 0, 100) or _IS_GONE.search(error):
        return None
    return _Error(f"{message.text}: {error}" if error else message.text, about, _Form.INCIDENTAL)


def _kubelet_error(message: _Message) -> _Error | None:
    text, fields = message.text, message.fields
    error = fields.get("err", "")
    if operation := _OPERATION.match(text) or _OPERATION.match(error):
        return _Error(operation[1], _uids_in(operation[1])) if _UNMOUNT.match(operation[1]) else None
    if _UNMOUNT.match(text):
        return _Error(error or text, _uids_in(error or text))
    if not error:
        return None
    pod = fields.get("podUID") or fields.get("podName") or fields.get("pod")
    about = (_uids_in(pod) or [pod[:_MAX_NAME_LENGTH]]) if pod else []
    if text in _KUBELET_ERRORS and _KUBELET_ERRORS[text].match(error):
        said = error if text.startswith(("Error syncing", "There were")) else f"{text}: {error}"
        return _Error(said, about or _uids_in(fields.get("cgroupName") or error))
    if text == _SYNC_FAILED and not _START_ERRORS.match(error):
        return _Error(error, about, _Form.UNRECOGNISED)
    return _incidental(message, error, about)


def _runtime_error(message: _Message) -> _Error | None:
    error = message.fields.get("error", "")
    ids = _distinct(found[1] for text in (message.text, message.fields.get("id", "")) for found in _ID.finditer(text))
    return (
        _Error(error or message.text, ids) if _RUNTIME_ERRORS.match(message.text) else _incidental(message, error, ids)
    )


def _errors(newest_first: Iterable[LogEntry]) -> Iterator[tuple[float | None, QuoteSource, _Error]]:
    """The errors that name a pod or a container, each text once."""
    seen = set()  # some errors are logged ten times a second
    for at, line in _joined(newest_first):
        body = hash(line.partition("] ")[2] if line.startswith(tuple("IWEF")) else line)  # without klog's time
        if body in seen:
            continue
        seen.add(body)
        if (message := _parse_line(line)) is None:
            continue
        error = _kubelet_error(message) if message.speaker is QuoteSource.KUBELET else _runtime_error(message)
        if error and error.about:
            yield at, message.speaker, error


def _newest_errors(batches: Iterable[Iterable[LogEntry]]) -> list[LogLine]:
    """The batches are oldest first, and the entries of each are newest first."""
    kept: dict[tuple[str, ...], LogLine] = {}  # newest first
    for batch in batches:
        found: dict[tuple[str, ...], LogLine] = {}
        room = {False: MAX_ERROR_LINES, True: _MAX_INCIDENTAL}  # by whether a line is incidental
        for at, speaker, error in _errors(batch):
            key = (error.text[:90], *error.about)
            is_incidental = error.form is _Form.INCIDENTAL
            if key not in found and room[is_incidental]:
                room[is_incidental] -= 1
                said = quote(speaker, error.text, at)
                said.unrecognised = error.form is not _Form.KNOWN
                said.incidental = is_incidental
                found[key] = LogLine(said, error.about)
        for key, line in kept.items():
            if key not in found and room[line.quote.incidental]:
                room[line.quote.incidental] -= 1
                found[key] = line
        kept = found
    return list(reversed(kept.values()))


def _batches(oldest_first: Iterable[LogEntry]) -> Iterator[Iterable[LogEntry]]:
    """A batch ends between two messages, unless one message fills it twice over."""
    batch: list[LogEntry] = []
    size = 0
    for entry in oldest_first:
        if size > (2 * _BATCH_CHARACTERS if _is_continuation(entry[1]) else _BATCH_CHARACTERS):
            yield reversed(batch)
            batch = []
            size = 0
        batch.append(entry)
        size += len(entry[1]) + _ENTRY_OVERHEAD
    yield reversed(batch)


def known_lines(oldest_first: Iterable[LogEntry]) -> list[LogLine]:
    """The errors in a log of any length, oldest first. Of an error that repeats, only the last is kept."""
    return _newest_errors(_batches(oldest_first))


def known_lines_backwards(newest_first: Iterable[LogEntry]) -> list[LogLine]:
    """As `known_lines`, but it holds only one entry at a time."""
    return _newest_errors([newest_first])


def quotes_about(lines: Iterable[LogLine], names: Collection[str]) -> list[Quote]:
    quotes = [line.quote for line in lines if any(name in names for name in line.about)]
    incidental = [said for said in quotes if said.incidental][-_MAX_INCIDENTAL_PER_POD:]
    return incidental + [said for said in quotes if not said.incidental][-_MAX_PER_POD:]


def _topic_of(text: str, line: kernel_log.KernelLine | None) -> str | None:
    if line and line.kind in kernel_log.STORAGE_KINDS:
        return f"device {line.about}"
    if line and line.kind is kernel_log.Kind.NET_DEVICE:
        return _NET_DEVICE
    for topic, pattern in _KERNEL_ERRORS:
        if match := pattern.match(text):
            return f"{topic} {match[1].lower() if topic == 'filesystem' else match[1]}"
    return None


def known_kernel_lines(entries: Iterable[LogEntry]) -> list[LogLine]:
    """The latest error about each task, server and device, oldest first."""
    found: dict[str, LogEntry] = {}
    for at, text in entries:
        if recovered := _RECOVERED.match(text):
            found.pop(f"server {recovered[1]}", None)
        line = kernel_log.parse_line(text)
        if line and line.kind is kernel_log.Kind.MOUNTED:
            found.pop(f"device {line.about}", None)
        elif about := _topic_of(text, line):
            found.pop(about, None)
            found[about] = at, text
        if len(found) > _MAX_KERNEL_LINES:
            del found[next(iter(found))]
    return [LogLine(quote(QuoteSource.KERNEL, text, at), [about]) for about, (at, text) in found.items()]


def device_names(mount: MountEvidence) -> set[str]:
    """The names that the kernel's log has for the devices under a mount. Without sysfs, its source suggests them."""
    if mount.disks:
        return set(mount.disks)
    if not mount.source.startswith("/dev/"):
        return set()
    name = mount.source.rpartition("/")[2]
    # The disk of a partition, such as nvme0n1p2, sda1 or xvda1.
    disk = re.sub(r"(?<=\d)p\d+$|(?<=^[svh]d[a-z])\d+$|(?<=^xvd[a-z])\d+$", "", name)
    return {f"dm-{mount.device.partition(':')[2]}"} if mount.source.startswith("/dev/mapper/") else {name, disk}


def kernel_topics(evidence: Evidence) -> set[str]:
    """The topics of `known_kernel_lines` that concern this pod: its tasks, servers, filesystems, devices and GPU."""
    topics = {f"task {task.command}:{task.tid}" for task in evidence.tasks}
    for mount in (*evidence.mounts, *evidence.failed_node_disks):
        topics |= {f"server {server_of(mount)}", f"filesystem {mount.type}"}
        topics |= {f"device {name}" for name in device_names(mount)}
    if all(task.sandbox for task in evidence.tasks) and (evidence.tasks or evidence.network_calls):
        topics.add(_NET_DEVICE)
    waits = (wait_of(task.wchan, task.stack) for task in evidence.tasks)
    if any(task.outlived_kill and not task.stack for task in evidence.tasks) or any(w and w.spins for w in waits):
        topics.add("gpu ")
    return topics
