"""Says in one sentence what an inspected pod is doing.

The first of `_RULES` that applies gives the verdict. If none does, the pod is busy, and its hottest function gives it.
docs/inspecting.md lists the thresholds.
"""

from podthaw.api.checkup import Standstill, ThreadWait, WaitObject
from podthaw.api.inspection import Activity, Function, Profile
from podthaw.api.usage import FROZEN, UsageStatus
from podthaw.node.waits import WAITS, wait_of
from podthaw.text import count, printable

_SLEEPS = {"nanosleep", "clock_nanosleep"}
# Calls that ask whether something has happened. A flood of reads or writes may well be real work.
_POLLING_CALLS = {"ioctl", "poll", "ppoll", "select", "pselect6", "epoll_wait", "epoll_pwait", "sched_yield", "wait4"}
_FORKS = {"clone", "clone3", "fork", "vfork"}
_BUSY_MILLICORES = 20
_ENOUGH_SAMPLES = 20
_NOTABLE_SHARE = 0.1

_Verdict = tuple[Activity, str]


def _frozen(usage: UsageStatus, profile: Profile, millicores: int) -> _Verdict | None:
    if any(condition.type == FROZEN for condition in usage.conditions) and millicores < _BUSY_MILLICORES:
        return Activity.FROZEN, "frozen: its cgroup is frozen, so its tasks do not run"
    return None


def _who_waits(wait: ThreadWait) -> str:
    process = f"{wait.command} (PID {wait.pid})"
    if wait.threads > 1:
        return f"{count(wait.threads, 'thread')} of {process} wait for {wait.waits_for}"
    if wait.tid != wait.pid:
        return f"thread {wait.tid} of {process} waits for {wait.waits_for}"
    return f"{process} waits for {wait.waits_for}"


def _waits_in(profile: Profile, standstill: Standstill) -> list[ThreadWait]:
    return [wait for wait in profile.thread_waits if wait.standstill == standstill]


def _deadlocked(usage: UsageStatus, profile: Profile, millicores: int) -> _Verdict | None:
    if not (waits := _waits_in(profile, Standstill.DEADLOCKED)):
        return None
    own = [wait for wait in waits if wait.pid == waits[0].pid][:3]
    doubt = "" if "mutex" in own[0].waits_for else ", unless it is meant to do nothing until a signal"
    return Activity.DEADLOCKED, f"deadlocked{doubt}: {', and '.join(map(_who_waits, own))}"


def _off_the_cpu(profile: Profile, millicores: int) -> _Verdict:
    if blocked := _waits_in(profile, Standstill.BLOCKED):
        return Activity.BLOCKED, f"blocked: {_who_waits(blocked[0])}"
    unclear = _waits_in(profile, Standstill.UNCLEAR)
    serving = _waits_in(profile, Standstill.WAITS_FOR_WORK)
    if on_sockets := [wait for wait in unclear if wait.kind == WaitObject.SOCKET]:
        doubt = "The kernel cannot tell an answer that is late from a subscription that is quiet"
        return Activity.WAITING, f"waiting: {_who_waits(on_sockets[0])}. {doubt}"
    # Every pool of threads waits on a futex, and every pipeline on a pipe, so in a server these mean nothing.
    if unclear and not serving:
        return Activity.IDLE, f"idle or blocked, which look the same here: {_who_waits(unclear[0])}"
    resting = sorted(_waits_in(profile, Standstill.RESTS), key=lambda wait: wait.kind == WaitObject.CHILD)
    if waits := serving or resting:
        return Activity.IDLE, f"idle: {millicores}m of CPU, and {_who_waits(waits[0])}"
    return Activity.IDLE, f"idle: {millicores}m of CPU"


def _quiet(usage: UsageStatus, profile: Profile, millicores: int) -> _Verdict | None:
    if profile.waits and millicores < 300:
        longest = profile.waits[0]
        wait = next((kind for kind in WAITS if kind.blocker == longest.blocker), wait_of(longest.function, ()))
        if wait is None:
            what = "the kernel"
        elif wait.blocker == "BlockDevice":
            what = "disk"
        else:
            what = wait.waiting_for
        return Activity.WAITING, f"waiting on {what}: {count(longest.threads, 'thread')} in {longest.function}"
    return _off_the_cpu(profile, millicores) if millicores < _BUSY_MILLICORES else None


def _forking(usage: UsageStatus, profile: Profile, millicores: int) -> _Verdict | None:
    short_lived = (usage.cpu and usage.cpu.short_lived_millicores) or 0
    if short_lived < 0.4 * millicores:
        return None
    forks = sum(call.count for call in profile.syscalls if call.name in _FORKS)
    parent = max(usage.processes, key=lambda process: process.short_lived_millicores or 0, default=None)
    who = f" of {parent.command} (PID {parent.pid})" if parent and parent.short_lived_millicores else ""
    counted = f", in {count(forks, 'fork')}" if forks else ""
    return Activity.FORKING, f"forking: short-lived children{who} use {short_lived}m of {millicores}m{counted}"


def _polling(usage: UsageStatus, profile: Profile, millicores: int) -> _Verdict | None:
    if not profile.syscalls or not usage.window_seconds:
        return None
    top = profile.syscalls[0]
    total = sum(call.count for call in profile.syscalls)
    sleeps = sum(call.count for call in profile.syscalls if call.name in _SLEEPS)
    per_cpu_second = top.count / (usage.window_seconds * millicores / 1000)
    if top.name in _POLLING_CALLS and top.count >= 0.8 * total and per_cpu_second >= 2000 and top.count >= 20 * sleeps:
        return Activity.POLLING, f"polling: {top.count:,} {top.name} calls for {count(sleeps, 'sleep')}"
    return None


def _place(function: Function) -> str:
    line = f" at {function.file}:{function.line}" if function.file else ""
    return f"`{function.name}`{line}" + (f", under `{function.caller}`" if function.caller else "")


def _share(function: Function, samples: int) -> str:
    if samples < _ENOUGH_SAMPLES:
        return f"{function.samples} of only {count(samples, 'sample')}; a longer --seconds takes more"
    return f"{function.samples / samples:.0%} of samples"


def _hot_function(profile: Profile) -> _Verdict | None:
    if not profile.functions or not profile.samples:
        return None
    top = profile.functions[0]
    samples = profile.samples
    in_kernel = [function for function in profile.functions if function.kernel]
    in_user_code = [function for function in profile.functions if not function.kernel]
    call = f", mostly called through {profile.syscalls[0].name}" if profile.syscalls else ""
    if samples >= _ENOUGH_SAMPLES:
        if not top.kernel and not top.name.startswith("[") and top.samples >= 0.6 * samples:
            return Activity.SPINNING, f"spinning in user code in {_place(top)} ({_share(top, samples)})"
        if sum(function.samples for function in in_kernel) >= 0.6 * samples:
            return Activity.IN_KERNEL, f"busy in the kernel, most in `{in_kernel[0].name}`{call}"
    # Of a few samples, only a majority says anything.
    notable = samples * (_NOTABLE_SHARE if samples >= _ENOUGH_SAMPLES else 0.5)
    if in_user_code and (own := in_user_code[0]).samples >= notable:
        where = f"{own.name[1:-1]}, which has no symbols" if own.name.startswith("[") else _place(own)
        return Activity.COMPUTING, f"busy in user code, most in {where} ({_share(own, samples)})"
    if top.samples >= notable:
        return Activity.IN_KERNEL, f"busy partly in the kernel, most in `{top.name}` ({_share(top, samples)}){call}"
    return None


_RULES = (_frozen, _deadlocked, _quiet, _forking, _polling)


def activity_verdict(usage: UsageStatus, profile: Profile) -> _Verdict:
    millicores = usage.cpu.millicores if usage.cpu else None
    if millicores is None:
        if answer := _hot_function(profile):
            return answer[0], printable(f"{answer[1]}. The pod's CPU use could not be read")
        return Activity.CANNOT_TELL, "cannot tell: the pod's CPU use could not be read"
    answers = (rule(usage, profile, millicores) for rule in _RULES)
    activity, words = (
        next(filter(None, answers), None) or _hot_function(profile) or _undecided(usage, profile, millicores)
    )
    blocked = _waits_in(profile, Standstill.BLOCKED)
    if blocked and activity not in (Activity.BLOCKED, Activity.DEADLOCKED, Activity.FROZEN, Activity.WAITING):
        words += f". Meanwhile, {_who_waits(blocked[0])}"
    return activity, printable(words)


def _undecided(usage: UsageStatus, profile: Profile, millicores: int) -> _Verdict:
    top = usage.processes[0] if usage.processes else None
    who = f", most of it in {top.command} (PID {top.pid})" if top and 2 * (top.millicores or 0) > millicores else ""
    why = "no function or system call stands out" if profile.source == "perf" else "without perf nothing shows where"
    if profile.samples is not None and profile.samples < _ENOUGH_SAMPLES:
        why = f"perf took only {count(profile.samples, 'sample')}; a longer --seconds takes more"
    return Activity.CANNOT_TELL, f"cannot tell: it uses {millicores}m{who}, and {why}"
