"""MERGED"""

import re
import time
from collections import Counter
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from itertools import pairwise
from typing import NamedTuple

from podthaw.api.inspection import ARGUMENTS_ANNOTATION, InspectionPhase, InspectionStatus, Profile, Wait
from podthaw.api.usage import Process, UsageStatus
from podthaw.kube.pods import Pod
from podthaw.masking import MASK
from podthaw.node import parse
from podthaw.node.cgroups import CgroupReader
from podthaw.node.discovery import Root, list_pod
from podthaw.node.pool import DeadlinePool
from podthaw.node.processes import ProcessReader
from podthaw.node.tree import DeadlineTree
from podthaw.node.waits import wait_of
from podthaw.text import printable
from podthaw.usage.recent import PodHistory
from podthaw.usage.samples import ProcessTable
from podthaw.usage.status import capped, pod_usage
from podthaw_sidecar.inspect import perf
from podthaw_sidecar.inspect.perf import summarise
from podthaw_sidecar.inspect.summary import judge
from podthaw_sidecar.inspect.symbols import FrameNamer
from podthaw_sidecar.inspect.tools import ToolFailed
from podthaw_sidecar.inspect.waits import WaitWatch
from podthaw_sidecar.sampler.loop import clock

# MERGED: Masks a command line. It keeps what looks like a name, a path or a small number, and hides all else.
# MERGED:
# MERGED: This is stricter than `podthaw.masking.mask`, because an argument can be a secret with no name before it.

_MOST, _LONGEST = 24, 100
_MOST_BYTES = 8192
_SECRET_NAME = re.compile(
    r"(?i)pass|pwd|secret|token|key|cred|auth|sign|salt|seed|cookie|session|bearer|private|dsn|licen[cs]e|"
    r"(?<![a-z])(?:pw|pin|psk|sk|otp|pat|jwt|code|header|hook)(?![a-z])"
)
# As in mysql -p, redis-cli -a, curl -u and -H, and the scripts of sh -c and node -e.
_SECRET_LETTERS = "pPaukwHced"
_PIECE = r"(?:[A-Z]?[a-z]{1,16}|\d{1,5}[kKmMgGsh]?i?|v\d{1,2})"
_PLAIN = re.compile(rf"[./:]*{_PIECE}(?:[-_./:,]+{_PIECE}){{0,7}}/?")
_CODE_FILE = re.compile(r"[\w./-]+\.(?:py|pyz|jar|war|[cm]?js|ts|rb|php|pl|sh|dll|ya?ml|json|toml|conf|ini)")
_JAVA_CLASS = re.compile(r"(?:[a-z]{1,20}\.){0,8}(?:[A-Z][a-z]{2,20}){1,6}")
_FLAG = re.compile(
    r"--[a-zA-Z][-\w.]{0,50}|-D[\w.-]{1,60}|-XX:[-+]?\w{1,50}|-X[a-z]{1,12}\d{0,6}[kKmMgG]?|-[a-zA-Z]|-[a-z][-a-z.]{1,30}"
)
_VARIABLE = re.compile(r"[A-Za-z_][\w.]{0,50}")
_URL = re.compile(r"([a-z][a-z0-9+:]{0,20}://)(?:.*@)?([\w.-]{1,60}(?::\d{1,5})?)?(/?)([/?#;].*)?", re.DOTALL)
_HARMLESS_FLAGS = ("-cp", "-classpath", "-ea", "-port", "-addr", "-config", "-workers")


def _value(text: str) -> str:
    if url := _URL.fullmatch(text):
        return f"{url[1]}{f'{MASK}@' * ('@' in text)}{url[2] or ''}{url[3]}{f'/{MASK}' * bool(url[4])}"
    looks_like_a_login = re.fullmatch(r"[^:./]+:[^:]*[^:\d][^:]*", text) and not text.endswith((":app", ":application"))
    is_plain = _PLAIN.fullmatch(text) or _CODE_FILE.fullmatch(text) or _JAVA_CLASS.fullmatch(text)
    return text if is_plain and not looks_like_a_login and len(text) <= _LONGEST else MASK


def _hides_its_value(name: str) -> bool:
    return bool(_SECRET_NAME.search(name)) or (len(name) == 2 and name[0] == "-" and name[1] in _SECRET_LETTERS)


def _word(word: str) -> str:
    name, equals, value = word.partition("=")
    if word[:2] != "--" and word[2:3] not in ("", "=") and _hides_its_value(word[:2]) and name not in _HARMLESS_FLAGS:
        return word[:2] + MASK  # the value is attached
    if word.startswith("-") and not _FLAG.fullmatch(name):
        return word if word in ("-", "--") else MASK
    if equals and value.strip("=") and (word.startswith("-") or _VARIABLE.fullmatch(name)):
        return f"{name}={MASK if _hides_its_value(name) else _value(value)}"
    return name + equals if word.startswith("-") else _value(word)


def masked(command_line: bytes) -> list[str]:
    words = command_line[:_MOST_BYTES].decode(errors="replace").rstrip("\0").split("\0")
    words = words[0].split() if len(words) == 1 else words  # a process that has rewritten its title
    if len(command_line) > _MOST_BYTES:
        words[-1:] = [MASK]  # a URL that is cut before its @ would show its login as the host
    shown = [word if re.fullmatch(r"[\w./+-]{1,100}:?", word) else MASK for word in words[:1]]
    for before, word in pairwise(words[:_MOST]):
        is_hidden = (
            "=" not in before and not _CODE_FILE.fullmatch(before) and _hides_its_value(before.rpartition("/")[2])
        )
        # A flag that follows may be the next flag, or a password that begins with a dash.
        shown.append(MASK if is_hidden and not re.match(r"--[a-z][-a-z]+(?:=|$)", word) else _word(word))
    return shown + ["…"] * (len(words) > _MOST)


# MERGED: Watches one pod closely for a few seconds.

_READS = 5000
_MOST_PROCESSES, _MOST_THREADS = 300, 1500
_PROFILED_THREADS = 32  # each costs a descriptor for every counted system call
_MOST_COMMAND_LINES = 100
_BUSY_MILLICORES = 10
_PAUSE_SECONDS = 0.4
_TASKS_KEPT_THROUGHOUT = 500  # of a larger pod only the first and the last tables are kept
_pool = DeadlinePool(8)


class Permits(NamedTuple):
    arguments: bool = False
    jvms: bool = False


class Inspection:
    def __init__(
        self,
        reader: CgroupReader,
        pod: Pod,
        roots: list[Root],
        boot_time: float,
        permits: Permits = Permits(),  # noqa: B008
        stranger: Callable[[int], str | None] = lambda pid: None,
    ) -> None:
        """`stranger` has the words for a process outside the pod."""
        self._reader, self._pod, self._roots, self._boot_time = reader, pod, roots, boot_time
        self._permits, self._stranger = permits, stranger
        self._processes = ProcessReader(reader, clock, _READS, every_thread=True)
        self._history = PodHistory(parse.cpu_count(reader.tree.read("proc/stat", whole=True)))
        self._looks = 0
        self._waits: dict[int, Counter[str]] = {}
        self._notes: list[str] = []

    def run(self, seconds: int) -> InspectionStatus:
        self._look()
        self._look_for(1)
        processes = self._usage().processes
        watch = WaitWatch(self._reader.tree, processes)
        try:
            profile = self._profile(processes, seconds)
        except ToolFailed as error:
            points = self._history.samples
            self._look_for(seconds - (points[-1].at - points[0].at))
            profile, self._notes = (
                Profile("proc"),
                [f"Read from /proc alone, with no functions or system calls: {error}."],
            )
        usage = self._usage()
        profile.thread_waits = watch.waits(usage.processes, self._stranger, self._notes)
        lasting = Counter(
            (seen.most_common(1)[0][0], watch.blockers.get(tid))
            for tid, seen in self._waits.items()
            if 2 * seen.total() >= self._looks
        )
        profile.waits = [Wait(function, threads, blocker) for (function, blocker), threads in lasting.most_common(5)]
        activity, verdict = judge(usage, profile)
        usage = capped(usage, _MOST_PROCESSES, _MOST_THREADS, containers=64)
        self._add_arguments(usage.processes)
        profile.note = printable(" ".join(dict.fromkeys(self._notes))) or None
        return InspectionStatus(InspectionPhase.SUCCEEDED, activity, verdict, usage, profile)

    def _profile(self, processes: list[Process], seconds: int) -> Profile:
        if not (threads := self._busiest_threads(processes)):
            raise ToolFailed("no thread of the pod could be read")
        by_use = sorted(processes, key=lambda process: -(process.millicores or 0))
        busy = {p.pid: p.command for p in by_use[:_PROFILED_THREADS] if (p.millicores or 0) >= _BUSY_MILLICORES}
        namer = FrameNamer(self._reader.tree, busy, self._permits.jvms, self._notes)
        with ExitStack() as cleanup:
            recording = perf.Recording(threads, seconds, cleanup)
            namer.start(seconds, cleanup)
            self._look_while(recording.running)
            syscalls = recording.finish(self._notes)
            namer.finish()
            profile = summarise(namer.named(recording.samples(self._notes)), busy | threads)
        profile.syscalls = syscalls
        return profile

    def _add_arguments(self, processes: list[Process]) -> None:
        if self._permits.arguments:
            tree = DeadlineTree(self._reader.tree)
            for process in processes[:_MOST_COMMAND_LINES]:
                process.arguments = masked(tree.read(f"proc/{process.pid}/cmdline") or b"")
        elif len({process.command for process in processes}) < len(processes):
            self._notes.append(
                f"To tell processes of one name apart by their arguments, annotate the namespace with {ARGUMENTS_ANNOTATION}=true."
            )

    def _usage(self) -> UsageStatus:
        return pod_usage(self._history, self._pod, self._boot_time)

    def _busiest_threads(self, processes: list[Process]) -> dict[int, str]:
        """Of those seen twice, since perf fails on a thread that is gone."""
        first = self._history.tables[0].processes if self._history.tables else {}
        weights = [
            (
                (thread.millicores or 0) + (process.short_lived_millicores or 0),
                thread.state == "D",
                thread.tid,
                thread.name,
            )
            for process in processes
            for thread in process.thread_list
            if process.pid in first and thread.tid in (first[process.pid].threads or ()) and thread.state != "Z"
        ]
        return {tid: name for _, _, tid, name in sorted(weights, reverse=True)[:_PROFILED_THREADS]}

    def _look_for(self, seconds: float) -> None:
        end = clock() + seconds
        self._look_while(lambda: clock() < end)

    def _look_while(self, going: Callable[[], bool]) -> None:
        cost = 0.0
        while going():
            time.sleep(min(2, max(_PAUSE_SECONDS, 10 * cost)))  # at most a tenth of a core, where it can be helped
            began = clock()
            self._look()
            cost = clock() - began

    def _look(self) -> None:
        cgroups = list_pod(self._reader.tree, self._reader.layout, self._pod.cgroup_uid, self._roots)
        self._history.add_sample_and_cpu(self._reader.sample_pod(cgroups, clock()))
        reader = self._processes = self._processes.for_next_read()
        table = _pool.run({reader: partial(reader.read, cgroups)}, 3).get(reader)
        if table is None:
            return
        self._history.add_table(table)
        tasks = len(table.processes) + sum(p.stat.threads for p in table.processes.values())
        if len(self._history.tables) > 3 and tasks > _TASKS_KEPT_THROUGHOUT:
            self._history.tables = [*self._history.tables[:2], table]
        self._looks += 1
        blocked = _pool.run({cgroups.uid: partial(self._blocked_threads, table)}, 1).get(cgroups.uid, {})
        for tid, function in blocked.items():
            self._waits.setdefault(tid, Counter())[function] += 1

    def _blocked_threads(self, table: ProcessTable) -> dict[int, str]:
        blocked = [
            (pid, tid) for pid, p in table.processes.items() for tid, t in (p.threads or {}).items() if t.state == "D"
        ]
        found = {}
        for pid, tid in blocked[:64]:
            wchan, stack = (self._reader.tree.read(f"proc/{pid}/task/{tid}/{name}") for name in ("wchan", "stack"))
            frames = parse.stack(wchan) + parse.stack(stack)
            wait = wait_of(None, frames)
            if function := next((frame for frame in frames if wait is None or wait.symbols.match(frame)), None):
                found[tid] = function
        return found
