"""File descriptors and PIDs that run out, the zombies that take PIDs, and a GPU that is held and not used."""

from collections import Counter

from podthaw.api.usage import GPU_IDLE, NEAR_OPEN_FILES_LIMIT, NEAR_TASK_LIMIT, ZOMBIES_PILING
from podthaw.bundle.model import Bundle, Subject
from podthaw.explain.finding import Finding
from podthaw.explain.running.inputs import (
    NO_PROCESSES,
    Results,
    container_preference,
    context_of,
    frame_of,
    process_name,
)
from podthaw.reading import Unread
from podthaw.text import capitalised, count, format_bytes
from podthaw.usage.frame import CgroupFrame

IDLE_SECONDS = 600  # longer than loading a model or writing a checkpoint takes
_MIN_GPU_BYTES = 256 << 20


def near_open_files_limit(subject: Subject, bundle: Bundle) -> Results:
    frame = frame_of(subject, bundle)
    counted = [
        (process.open_files / process.open_files_limit, process)
        for process in frame.pod.processes
        if process.open_files is not None and process.open_files_limit
    ]
    if not counted:
        yield Unread(NEAR_OPEN_FILES_LIMIT, "no process's descriptors could be counted")
        return
    share, process = max(counted, key=lambda entry: entry[0])
    if share < frame.threshold(NEAR_OPEN_FILES_LIMIT, 0.9, 0.75):
        return
    where = context_of(subject, bundle).container_or_pod(process.container_id)
    summary = (
        f"{process_name(process)} in {where} has {process.open_files:,} of its "
        f"{process.open_files_limit:,} file descriptors open. At the limit, open and accept fail with "
        '"Too many open files". Restart it if it leaks them, or else raise its ulimit -n.'
    )
    yield Finding(subject, NEAR_OPEN_FILES_LIMIT, summary, reason="AtLimit" if share >= 1 else "NearLimit")


def _who_takes_pids(cgroup: CgroupFrame, pids: int) -> str:
    """A sentence on the zombies or the process that accounts for half of the PIDs, or else on the commonest command."""
    processes, tasks = cgroup.processes, cgroup.tasks
    if not processes or tasks is None:
        return ""
    if 2 * (tasks.zombie or 0) >= pids:
        return f" Zombies take {tasks.zombie:,} of them."
    most_threads = max(processes, key=lambda process: process.stat.threads)
    if 2 * most_threads.stat.threads >= pids:
        return f" {process_name(most_threads)} has {count(most_threads.stat.threads, 'thread')}."
    [(command, alike)] = Counter(process.stat.command for process in processes).most_common(1)
    return f" Of its {count(tasks.processes, 'process')}, at least {alike:,} are {command}." if alike > 1 else ""


def near_task_limit(subject: Subject, bundle: Bundle) -> Results:
    frame = frame_of(subject, bundle)
    if frame.sample.pod.task_count is None:
        yield Unread(NEAR_TASK_LIMIT, "the pids controller is not enabled")
        return
    threshold = frame.threshold(NEAR_TASK_LIMIT, 0.9, 0.75)
    near = []
    for key, cgroup in frame.cgroups.items():
        pids, limit = cgroup.latest.task_count or 0, cgroup.latest.task_limit
        if limit and pids >= threshold * limit:
            near.append((pids / limit * container_preference(key), key, pids, limit))
    if not near:
        return
    _, key, pids, limit = max(near, key=lambda entry: entry[0])
    where = context_of(subject, bundle).container_or_pod(key)
    setter = "the runtime or systemd" if key else "the kubelet's podPidsLimit"
    summary = (
        f"{capitalised(where)} uses {pids:,} of its {limit:,} PIDs. At the limit, which {setter} sets, "
        f"no process or thread can be started.{_who_takes_pids(frame.cgroups[key], pids)}"
    )
    yield Finding(subject, NEAR_TASK_LIMIT, summary, reason="AtLimit" if pids >= limit else "NearLimit")


def zombies_piling(subject: Subject, bundle: Bundle) -> Results:
    frame = frame_of(subject, bundle)
    tasks = frame.pod.tasks
    if tasks is None or tasks.zombie is None:
        yield Unread(ZOMBIES_PILING, NO_PROCESSES)
        return
    if tasks.zombie < frame.threshold(ZOMBIES_PILING, 50, 25):
        return
    processes = {process.stat.pid: process for process in frame.pod.processes}
    parents = Counter(process.stat.ppid for process in processes.values() if process.stat.state == "Z")
    parent = next((processes[pid] for pid, _ in parents.most_common(1) if pid in processes), None)
    summary = f"The pod has {count(tasks.zombie, 'zombie')}, each of which keeps a PID."
    if parent is not None:
        where = context_of(subject, bundle).container_or_pod(parent.container_id)
        advice = (
            "It is the container's PID 1, which also inherits orphans: make it wait for children, or start it under an init such as tini."
            if parent.container_pid == 1
            else "They go when it waits for them, or when it ends."
        )
        summary += f" {process_name(parent)} in {where} does not reap its children. {advice}"
    yield Finding(subject, ZOMBIES_PILING, summary, reason="NotReaped")


def gpu_idle(subject: Subject, bundle: Bundle) -> Results:
    frame = frame_of(subject, bundle)
    if (reading := frame.history.gpus) is None:
        return
    percent, held = frame.gpu_total
    if percent is None or held is None:
        yield Unread(GPU_IDLE, "the driver does not give the pod's use")
        return
    if reading.idle_since is None or reading.at - reading.idle_since < IDLE_SECONDS or held < _MIN_GPU_BYTES:
        return
    largest = max(reading.uses, key=lambda use: use.memory_bytes or 0).pid
    who = next((f", most of it in {process_name(p)}" for p in frame.pod.processes if p.stat.pid == largest), "")
    summary = (
        f"The pod holds {format_bytes(held)} of GPU memory{who}, and has done no work on a GPU for "
        f"{IDLE_SECONDS // 60} minutes or more. If it should be at work, podthaw inspect says what it waits for."
    )
    yield Finding(subject, GPU_IDLE, summary, reason="HoldsMemory", since=reading.idle_since)
