"""MERGED"""

from collections import Counter

from podthaw.text import amount, capitalised, count
from podthaw.usage.conditions import Finding, Naming
from podthaw.usage.frame import UNKNOWN, Answer, PodFrame, named, rather_a_container
from podthaw.usage.gpus import added_up
from podthaw.usage.processes import count_tasks

# MERGED: Descriptors and PIDs that run out, and the zombies that take PIDs.


def near_open_files_limit(look: PodFrame) -> Answer:
    counted = [
        (process.open_files / process.open_files_limit, process)
        for process in look.processes()
        if process.open_files is not None and process.open_files_limit
    ]
    if not counted:
        return UNKNOWN
    share, process = max(counted, key=lambda entry: entry[0])
    if share < look.threshold(0.9, 0.75):
        return None
    return Finding(
        "AtLimit" if share >= 1 else "NearLimit",
        lambda naming: (
            f"{named(process)} in {naming.subject(process.container_id)} has {process.open_files:,} of its "
            f"{process.open_files_limit:,} file descriptors open. At the limit, open and accept fail with "
            '"Too many open files". Restart it if it leaks them, or else raise its ulimit -n.'
        ),
    )


def _who_takes_pids(look: PodFrame, key: str | None, tasks: int) -> str:
    """Whichever accounts for half of them."""
    processes = look.processes(key)
    counted = count_tasks(look.history.tables[-1], key) if processes else None
    if counted is None:
        return ""
    if 2 * (counted.zombie or 0) >= tasks:
        return f" Zombies take {counted.zombie:,} of them."
    most_threads = max(processes, key=lambda process: process.stat.threads)
    if 2 * most_threads.stat.threads >= tasks:
        return f" {named(most_threads)} has {count(most_threads.stat.threads, 'thread')}."
    [(command, alike)] = Counter(process.stat.command for process in processes).most_common(1)
    return f" Of its {count(counted.processes, 'process')}, at least {alike:,} are {command}." if alike > 1 else ""


def near_task_limit(look: PodFrame) -> Answer:
    if look.samples[-1].pod.task_count is None:
        return UNKNOWN
    near = [
        (tasks / limit * rather_a_container(key), key, tasks, limit)
        for key, sample in look.cgroups()
        if (limit := sample.task_limit) and (tasks := sample.task_count or 0) >= look.threshold(0.9, 0.75) * limit
    ]
    if not near:
        return None
    _, key, tasks, limit = max(near, key=lambda entry: entry[0])
    who, setter = _who_takes_pids(look, key, tasks), "the runtime or systemd" if key else "the kubelet's podPidsLimit"
    return Finding(
        "AtLimit" if tasks >= limit else "NearLimit",
        lambda naming: (
            f"{capitalised(naming.subject(key))} uses {tasks:,} of its {limit:,} PIDs. At the limit, which {setter} sets, "
            f"no process or thread can be started.{who}"
        ),
    )


def zombies_piling(look: PodFrame) -> Answer:
    tasks = count_tasks(look.history.tables[-1]) if look.history.tables else None
    if tasks is None or (zombies := tasks.zombie) is None:
        return UNKNOWN
    if zombies < look.threshold(50, 25):
        return None
    processes = {process.stat.pid: process for process in look.processes()}
    parents = Counter(process.stat.ppid for process in processes.values() if process.stat.state == "Z")
    parent = next((processes[pid] for pid, _ in parents.most_common(1) if pid in processes), None)

    def words(naming: Naming) -> str:
        piled = f"The pod has {count(zombies, 'zombie')}, each of which keeps a PID."
        if parent is None:
            return piled
        advice = (
            "It is the container's PID 1, which also inherits orphans: make it wait for children, or start it under an init such as tini."
            if parent.container_pid == 1
            else "They go when it waits for them, or when it ends."
        )
        return f"{piled} {named(parent)} in {naming.subject(parent.container_id)} does not reap its children. {advice}"

    return Finding("NotReaped", words)


# MERGED: A pod that holds a GPU's memory and does no work on it.

IDLE_SECONDS = 600  # longer than loading a model or writing a checkpoint takes
_LEAST_BYTES = 256 << 20


def gpu_idle(look: PodFrame) -> Answer:
    if (reading := look.history.gpus) is None:
        return None
    percent, held = added_up(reading.uses)
    if percent is None or held is None:
        return UNKNOWN
    if reading.idle_since is None or reading.at - reading.idle_since < IDLE_SECONDS or held < _LEAST_BYTES:
        return None
    largest = max(reading.uses, key=lambda use: use.memory_bytes or 0).pid
    who = next((f", most of it in {named(p)}" for p in look.processes() if p.stat.pid == largest), "")
    return Finding(
        "HoldsMemory",
        lambda naming: (
            f"The pod holds {amount(held)} of GPU memory{who}, and has done no work on a GPU for "
            f"{IDLE_SECONDS // 60} minutes or more. If it should be at work, podthaw inspect says what it waits for."
        ),
        since=reading.idle_since,
    )
