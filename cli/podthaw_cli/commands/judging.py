"""What `podthaw check` finds in one pod."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from string import ascii_letters
from typing import NamedTuple

from podthaw.api.pods import parse_quantity
from podthaw.api.usage import CONDITIONS, OOM_KILLED, Cpu, Memory, UsageStatus
from podthaw.errors import UnusableInput
from podthaw.rules.history.model import WHOLE, Past, Step
from podthaw.rules.history.steps import culprit_of_memory, merged
from podthaw.rules.text import in_a_row
from podthaw.rules.usage import rates
from podthaw_cli.render.output import cores, size
from podthaw_cli.render.reports import Problem
from podthaw_cli.times import local

NOT_MEASURED, LEAKED = "NotMeasured", "LeakedProcesses"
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
    by_spelling = {kind.lower(): kind for kind in CONDITIONS}
    words = [word.strip() for text in fail_on for word in text.split(",")]
    if (unknown := next((word for word in words if word.lower() not in (*by_spelling, "all")), None)) is not None:
        raise UnusableInput(f"--fail-on takes all, or some of {', '.join(CONDITIONS)}; not {unknown!r}")
    named = {by_spelling[word.lower()] for word in words if word.lower() != "all"}
    millicores = None if max_cpu is None else _millicores(max_cpu)
    memory_bytes = None if max_memory is None else _bytes(max_memory)
    return Demands(millicores, memory_bytes, set(CONDITIONS) if "all" in map(str.lower, words) else named, named)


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
        yield from (self._problem(kind, found[kind]) for kind in found if kind in demands.chosen - {OOM_KILLED})
        if (missing := sorted(demands.named & self.unjudged - found.keys())) and not self.glimpsed:
            yield self._problem(NOT_MEASURED, f"there are no figures by which to judge {in_a_row(missing)}")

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
        return [*self._conditions(demands), *self._kills(), *self._budgets(demands)]
