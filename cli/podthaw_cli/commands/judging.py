"""What `podthaw check` finds in one pod."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import pairwise
from string import ascii_letters
from typing import NamedTuple

from podthaw.api.pods import parse_quantity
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
from podthaw.rules.history.model import WHOLE, Past, Step
from podthaw.rules.history.steps import culprit_of_memory, merged
from podthaw.rules.text import in_a_row
from podthaw.rules.usage import rates
from podthaw_cli.render.output import cores, size
from podthaw_cli.render.reports import Problem
from podthaw_cli.times import local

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
