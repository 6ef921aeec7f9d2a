"""Runs the analyzers of a running pod, and keeps its conditions up to date with what they find.

Each analyzer answers for one type of condition, which is the `cause` of its Finding. A new condition takes an analyzer,
a line in ANALYZERS, and its type in `api.usage.CONDITIONS`.

The sampler knows a pod only by its cgroup, and the names of the pod, its containers and its neighbours can arrive later.
So the analyzers run on a Bundle without names, and a condition keeps the frame in which it was found. When a status
needs the message, that one analyzer runs again on the same frame, with the names as they are by then.

Frozen and ThreadPinned have no analyzer, and are read from the frame. Analyzers run only after a full sample, while
ThreadPinned follows each read of the processes, and an inspection reports both without running any analyzer.
"""

from functools import partial

from podthaw.api import usage
from podthaw.api.kinds import POD
from podthaw.bundle.model import Bundle, Subject
from podthaw.explain.analyzer import Analyzer, analyze
from podthaw.explain.finding import Finding
from podthaw.explain.running import disks, exhaustion, hangs, memory, slowness, sockets
from podthaw.reading import Unread
from podthaw.usage.conditions import MessageContext, PodConditions, track_condition
from podthaw.usage.frame import PodFrame
from podthaw.usage.node import NodeLoad
from podthaw.usage.recent import PodHistory

ANALYZERS: dict[str, Analyzer] = {
    usage.OOM_KILLED: memory.oom_killed,
    usage.HUNG: hangs.hung,
    usage.DEAD_MOUNT: hangs.dead_mount,
    usage.NEAR_MEMORY_LIMIT: memory.near_memory_limit,
    usage.MEMORY_GROWING: memory.memory_growing,
    usage.MEMORY_STALLED: memory.memory_stalled,
    usage.TMPFS_FULL: memory.tmpfs_full,
    usage.DISK_FILLING: disks.disk_filling,
    usage.NEAR_OPEN_FILES_LIMIT: exhaustion.near_open_files_limit,
    usage.NEAR_TASK_LIMIT: exhaustion.near_task_limit,
    usage.NEAR_PORT_LIMIT: sockets.near_port_limit,
    usage.LISTEN_OVERFLOW: sockets.listen_overflow,
    usage.PEER_UNANSWERED: sockets.peer_unanswered,
    usage.SOCKETS_LEAKING: sockets.sockets_leaking,
    usage.THROTTLED: slowness.throttled,
    usage.CPU_CONTENDED: slowness.cpu_contended,
    usage.IO_STALLED: slowness.io_stalled,
    usage.ZOMBIES_PILING: exhaustion.zombies_piling,
    usage.GPU_IDLE: exhaustion.gpu_idle,
}

# These are raised only once they have lasted, since a start-up or a single burst is throttled or stalled too.
_MUST_LAST = {usage.MEMORY_STALLED, usage.THROTTLED, usage.CPU_CONTENDED, usage.IO_STALLED}
# A condition stays this long after it was last found, except for those that cannot flap.
_LINGER_SECONDS = 45
_CLEARED_AT_ONCE = {usage.OOM_KILLED, usage.HUNG, usage.DEAD_MOUNT, usage.GPU_IDLE}


def _unnamed(frame: PodFrame) -> Subject:
    return Subject(POD.name, frame.uid, uid=frame.uid)


def _message(finding: Finding, frame: PodFrame, context: MessageContext) -> str:
    """The finding's summary, with names and dates."""
    subject = Subject.of_pod(context.pod) if context.pod else _unnamed(frame)
    pods = [*map(context.pod_of, frame.node.pods), context.pod]
    bundle = Bundle(
        boot_time=context.boot_time,
        pods={pod.metadata.uid: pod for pod in pods if pod},
        frames={subject.uid or "": frame},
    )
    named = analyze(subject, bundle, [ANALYZERS[finding.cause]])
    return named[0].summary if named else finding.summary


def _unchecked_types(frame: PodFrame, unread: list[Unread]) -> frozenset[str]:
    types = {reading.what for reading in unread}
    if frame.sample.pod.frozen is None:
        types.add(usage.FROZEN)
    if frame.table is None:
        types.add(usage.THREAD_PINNED)
    return frozenset(types)


def update_conditions(uid: str, history: PodHistory, node: NodeLoad, window: float, hold_seconds: float) -> PodFrame:
    """Call this after each sample, once the processes have been read too. `hold_seconds` is how long a stall must last.

    Returns the frame that was analyzed, whose figures hold until the history's next sample or table.
    """
    history.update_trends()
    frame = PodFrame(history, window, uid=uid, node=node)
    now = frame.sample.at
    unread: list[Unread] = []
    findings = analyze(_unnamed(frame), Bundle(frames={uid: frame}), ANALYZERS.values(), unread)

    before = history.conditions.tracked
    tracked = {
        kind: condition
        for kind, condition in before.items()
        if kind not in _CLEARED_AT_ONCE and condition.lingers(now, _LINGER_SECONDS)
    }
    if findings:
        found_in = frame.detached()
        for finding in findings:
            kind = finding.cause
            message = partial(_message, finding, found_in)
            hold = hold_seconds if kind in _MUST_LAST else 0
            tracked[kind] = track_condition(before.get(kind), finding, message, finding.since, now, hold)
    if any(finding.cause == usage.HUNG for finding in findings):
        tracked.pop(usage.IO_STALLED, None)  # Hung says the same and more, so this does not linger as Easing
    raised_types = frozenset(kind for kind, condition in tracked.items() if condition.raised)
    history.conditions = PodConditions(now, tracked, _unchecked_types(frame, unread), raised_types)
    return frame
