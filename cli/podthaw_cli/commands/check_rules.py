"""MERGED"""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from itertools import pairwise
from string import ascii_letters
from typing import NamedTuple

from podthaw.api.record import format_time
from podthaw.api.usage import (
    CONDITIONS,
    CRASH_LOOPING,
    FAILED,
    NOT_READY,
    OOM_KILLED,
    POD_STATES,
    RESTARTED,
    Cpu,
    Memory,
    UsageStatus,
)
from podthaw.errors import UnusableInput
from podthaw.history.coverage import Cause, Hole, Leak, Placement
from podthaw.history.model import WHOLE, Past, Step
from podthaw.history.steps import culprit_of_memory, merged
from podthaw.kube.pods import parse_quantity
from podthaw.text import capitalised, count, in_a_row, listing
from podthaw.usage import rates
from podthaw_cli.backends.history import Answers, in_words, latest_of_each
from podthaw_cli.render.findings import Problem
from podthaw_cli.render.output import cores, size
from podthaw_cli.scope import Scope
from podthaw_cli.times import local

# MERGED: What `podthaw check` finds in one pod.

NOT_MEASURED, LEAKED = "NotMeasured", "LeakedProcesses"
_OPTIONAL_STATES = (FAILED, RESTARTED, NOT_READY)  # not part of `all`, since sound tests cause them too
_LOOP_SECONDS = 600  # two endings within this are a crash loop
_MOST_PLAIN_CPUS = 64  # a larger number with no unit has lost its m
_LEAST_PLAIN_BYTES, _MOST_BYTES = 1 << 20, 64 << 40


class Demands(NamedTuple):
    millicores: int | None
    memory_bytes: int | None
    chosen: set[str]  # the conditions to fail on
    named: set[str]  # those of them that must also have been judged


def _quantity(flag: str, text: str, example: str) -> tuple[float, str, str]:
    """Its value, and its number and unit as they were typed."""
    if not (value := parse_quantity(text)):
        raise UnusableInput(f"{flag} takes a quantity such as {example}, not {text!r}")
    number = text.rstrip(ascii_letters)
    return value, number, text.removeprefix(number)


def _millicores(text: str) -> int:
    """Kubernetes takes any unit for any resource, and a budget of 100M CPUs would pass every pod."""
    cpus, number, unit = _quantity("--max-cpu", text, "500m")
    if unit not in ("", "m", "u", "n"):
        raise UnusableInput(f"--max-cpu {text} is {cpus:,.0f} CPUs: did you mean {number}m?")
    if not unit and cpus > _MOST_PLAIN_CPUS:
        raise UnusableInput(
            f"--max-cpu {text} is {cpus:,.0f} CPUs: write {number}m, or {cpus * 1000:.0f}m if you mean it"
        )
    if cpus < 0.001:
        raise UnusableInput(f"--max-cpu {text} is less than 1m, a thousandth of a CPU")
    return round(cpus * 1000)


def _bytes(text: str) -> int:
    value, number, unit = _quantity("--max-memory", text, "256Mi")
    if unit in ("m", "u", "n") or value < 1 or (not unit and value < _LEAST_PLAIN_BYTES):
        raise UnusableInput(f"--max-memory {text} is {value:g} bytes: did you mean {number}Mi?")
    if value > _MOST_BYTES:
        raise UnusableInput(f"--max-memory {text} is more than any node has: give a quantity such as 256Mi")
    return round(value)


def demands_of(max_cpu: str | None, max_memory: str | None, fail_on: Sequence[str]) -> Demands:
    known = (*CONDITIONS, CRASH_LOOPING, *_OPTIONAL_STATES)
    by_spelling = {kind.lower(): kind for kind in known}
    words = [word.strip() for text in fail_on for word in text.split(",")]
    if (unknown := next((word for word in words if word.lower() not in (*by_spelling, "all")), None)) is not None:
        raise UnusableInput(f"--fail-on takes all, or some of {', '.join(known)}; not {unknown!r}")
    named = {by_spelling[word.lower()] for word in words if word.lower() != "all"}
    chosen = {CRASH_LOOPING, *named, *(CONDITIONS if "all" in map(str.lower, words) else ())}
    millicores = None if max_cpu is None else _millicores(max_cpu)
    memory_bytes = None if max_memory is None else _bytes(max_memory)
    return Demands(millicores, memory_bytes, chosen, named)


def _about_the_peak(step: Step) -> str:
    when = f" at {local(step.memory_peak_at)}" if step.memory_peak_at else ""
    if seen := culprit_of_memory(step):
        return f"{when}, with {size(seen.rss_bytes)} in {seen.command} (PID {seen.pid})"
    return when


@dataclass
class Judged:
    """All that is known of one pod."""

    namespace: str | None
    name: str
    present: UsageStatus | None = None  # unless that is out of date
    lifelong: list[UsageStatus] = field(default_factory=list)  # whose highest values and counts are held against it
    past: Past | None = None
    states: dict[str, str] | None = None  # from its own object, each with its message. None if there is no object
    killed: bool = False
    glimpsed: bool = False  # it is gone, and only a snapshot or a kill tells of it

    @property
    def _whole(self) -> Step | None:
        return merged(steps) if self.past and (steps := self.past.steps.get(WHOLE)) else None

    def _problem(self, kind: str, detail: str) -> Problem:
        return Problem(kind, self.namespace, self.name, detail)

    @property
    def unjudged(self) -> set[str]:
        present = self.present or UsageStatus()
        unchecked = set(CONDITIONS if present.unchecked is None else present.unchecked)
        return unchecked - {c.type for c in present.conditions} - set(self.past.run.judged if self.past else ())

    def _conditions(self, demands: Demands) -> Iterator[Problem]:
        found = {m.type: f"From {local(m.at)}: {m.message}" for m in (self.past.marks if self.past else ())}
        found |= {c.type: c.message for c in (self.present.conditions if self.present else ())}
        chosen = demands.chosen - {OOM_KILLED, *POD_STATES}
        yield from (self._problem(kind, found[kind]) for kind in found if kind in chosen)
        if (missing := sorted(demands.named & self.unjudged - found.keys())) and not self.glimpsed:
            yield self._problem(NOT_MEASURED, f"there are no figures by which to judge {in_a_row(missing)}")

    def _past_states(self) -> dict[str, str]:
        """The history still tells of these once the pod is deleted, or has recovered."""
        if self.past is None:
            return {}
        found = {FAILED: "The pod has failed."} if self.past.run.ending == FAILED else {}
        restarts = sorted((m for m in self.past.marks if m.type == RESTARTED), key=lambda m: (m.container or "", m.at))
        for mark in restarts:
            found[RESTARTED] = f"At {local(mark.at)}: {mark.message}"
        for earlier, later in pairwise(restarts):
            if earlier.container == later.container and later.at - earlier.at < _LOOP_SECONDS:
                found[CRASH_LOOPING] = (
                    f"Container {later.container} kept ending, last at {local(later.at)} ({later.reason})."
                )
        return found

    def _states(self, demands: Demands) -> Iterator[Problem]:
        found = self._past_states() | (self.states or {})
        if CRASH_LOOPING in found:
            found.pop(RESTARTED, None)
        yield from (self._problem(kind, found[kind]) for kind in found if kind in demands.chosen)
        missing = sorted(demands.named.intersection(POD_STATES))
        if missing and self.states is None and self.past is None and not self.glimpsed:
            yield self._problem(NOT_MEASURED, f"there is no pod object by which to judge {in_a_row(missing)}")

    def _kills(self) -> Iterator[Problem]:
        marks = self.past.marks if self.past else []
        told = [mark.message for mark in marks if mark.type == OOM_KILLED]
        told = told or [mark.message for mark in marks if mark.reason == OOM_KILLED]  # a restart, by the pod's status
        if told or self.killed or any(status.memory and status.memory.oom_kills for status in self.lifelong):
            yield self._problem(OOM_KILLED, told[-1] if told else "a process was killed for lack of memory")

    def _budgets(self, demands: Demands) -> Iterator[Problem]:
        whole = self._whole or Step(0, 0, 0)
        cpus, memories = [s.cpu or Cpu() for s in self.lifelong], [s.memory or Memory() for s in self.lifelong]
        cpu = rates.highest(
            [whole.highest_millicores, *(v for c in cpus for v in (c.highest_millicores, c.millicores))]
        )
        held = (value for m in memories for value in (m.highest_working_set_bytes, m.working_set_bytes))
        peak = whole.peak_working_set_bytes
        for what, used, budget, spell in (
            ("CPU", cpu, demands.millicores, cores),
            ("Memory", rates.highest([peak, *held]), demands.memory_bytes, size),
        ):
            if budget is not None and used is None and not self.glimpsed:
                yield self._problem(NOT_MEASURED, f"there is no {what} figure to hold against the budget")
            elif budget is not None and used is not None and used > budget:
                when = _about_the_peak(whole) if what == "Memory" and used - (peak or 0) < 1024 else ""
                yield self._problem(f"Over{what}Budget", f"used {spell(used)} of {spell(budget)}{when}")

    def problems(self, demands: Demands) -> list[Problem]:
        return [*self._conditions(demands), *self._kills(), *self._states(demands), *self._budgets(demands)]


# MERGED: What `podthaw check` did not see, and so does not pass. Each line says where, when, and what to do.

_SYSTEM_NAMESPACES = ("kube-system", "local-path-storage")  # the second is kind's
_SETUP_SECONDS = 600  # from podthaw's installation, or a node's first pod, until the sidecar runs
_RESTART_SECONDS = 120  # that the replacement of a sidecar takes


def _came_with_the_node(pod: Placement, hole: Hole, answers: Answers, home: str) -> bool:
    """The cluster's own pods and podthaw's always start before a node's first sidecar."""
    installed_at = answers.record.began_at if answers.record else 0
    return pod.namespace in (*_SYSTEM_NAMESPACES, home) and hole.until - max(installed_at, pod.at) <= _SETUP_SECONDS


def failing_holes(holes: Iterable[Hole], answers: Answers, home: str | None, strict: bool) -> list[Hole]:
    """`strict` is for a span that the user gave. `home` is podthaw's namespace, if all are checked."""
    found = []
    for hole in holes:
        is_restart = hole.cause == Cause.GAP and hole.until - hole.at <= _RESTART_SECONDS
        if not strict and (is_restart or hole.cause == Cause.LATE_START):
            continue
        if hole.cause == Cause.LATE_START and home:
            pods = [pod for pod in hole.pods if not _came_with_the_node(pod, hole, answers, home)]
            if pods or hole.perhaps_others:
                found.append(replace(hole, pods=pods))
        else:
            found.append(hole)
    return found


def _who(hole: Hole) -> str:
    names = sorted({f"{pod.namespace}/{pod.name}" for pod in hole.pods if pod.name})
    namespaces = sorted({pod.namespace for pod in hole.pods if not pod.name})
    parts = [listing(names)] if names else []
    if namespaces:
        parts.append(f"pods of {listing(namespaces)}")
    return ", and ".join(parts) or "any pod that ran there"


def _run(is_team: bool) -> str:
    """The start of a step that takes rights in the whole cluster."""
    return "Have a cluster administrator run" if is_team else "Run"


def _next_step(hole: Hole, is_team: bool) -> str:
    ends = [pod.until or hole.until for pod in hole.pods]
    last = max(ends) if ends and not hole.perhaps_others else hole.until
    later = f"--since {format_time(min(last + 1, hole.until))}"
    status = f"podthaw status --node {hole.node}" if hole.node else "podthaw status"
    if hole.cause == Cause.GONE:
        has_pods = any(pod.until is None for pod in hole.pods)
        return f"Run check before a node is deleted, or give {'a --since after its pods went' if has_pods else later}."
    if hole.cause == Cause.NO_SIDECAR:
        return f"{_run(is_team)} {status}, and let the PodthawConfig's nodeSelector and tolerations cover the node."
    if hole.cause == Cause.TRUNCATED:
        return "Give a shorter --since, or check one namespace at a time."
    if hole.cause == Cause.LATE_START and hole.perhaps_others:
        return f"Capture with a longer --since, or give {later}."
    if hole.cause == Cause.LATE_START:
        return f"Install podthaw before the pods start, or give {later}."
    if hole.cause in (Cause.SILENT, Cause.NO_HISTORY):
        return f"{_run(is_team)} {status}."
    if hole.cause == Cause.NODES_UNKNOWN and hole.reason:
        return f"{_run(is_team)} podthaw status. The operator and the CRDs must be as new as this command."
    return f"Run the pods again, and give {later}."


def hole_problems(holes: Iterable[Hole], start: int, is_team: bool) -> Iterator[Problem]:
    for hole, earlier in latest_of_each(holes):
        span = f"from {local(max(start, hole.at))} to {local(hole.until)}"
        what = in_words(hole) if hole.node else capitalised(in_words(hole))
        detail = f"{what}{earlier}. Not seen {span}: {_who(hole)}. {_next_step(hole, is_team)}"
        yield Problem(NOT_MEASURED, None, f"node/{hole.node or '?'}", detail)


def leak_problems(
    leaks: Iterable[Leak], answers: Answers, scope: Scope, everywhere: bool, is_team: bool
) -> Iterator[Problem]:
    """A pod that is gone has no labels, and perhaps no namespace, except in the history."""
    runs = {past.run.uid: past.run for _, past in answers.pasts()}
    for leak in leaks:
        if leak.pod_uid in answers.unselected or scope.node not in (None, leak.node):
            continue
        what = f"{count(leak.processes, 'process')} outlived the pod{f' on {leak.node}' if leak.node else ''}"
        if run := runs.get(leak.pod_uid):
            yield Problem(LEAKED, run.namespace, run.name, f"{what}. An administrator's podthaw why says more.")
        elif (leak.namespace or everywhere) and not scope.selector:
            yield Problem(LEAKED, leak.namespace, leak.pod_uid, f"{what}. An administrator's podthaw why says more.")
        else:
            detail = f"{what}, and it is unknown whether that pod was in scope. {_run(is_team)} podthaw why -A."
            yield Problem(NOT_MEASURED, leak.namespace, leak.pod_uid, detail)
