"""The answer of `why` as one page of Markdown, to paste into a ticket.

The sentences are those of the text answer, which is printed into a list here. This module only lays them out: the
findings, the timeline, the evidence, and what was not checked.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field

import click

from podthaw.kube.objects import ApiObject
from podthaw.text import clip, count
from podthaw_cli.render.explanation import Explanation, print_explanation
from podthaw_cli.render.markdown import code, fenced, prose, table
from podthaw_cli.render.output import Line, LineKind, collected_lines
from podthaw_cli.render.timeline import entry_in_words, most_telling
from podthaw_cli.times import in_utc, local_time

# In characters. With the rest, a page stays within the 32,767 of a comment in Jira. GitHub takes twice that.
_FINDINGS_LENGTH = 13_000
_TIMELINE_LENGTH = 5_000
_EVIDENCE_LENGTH = 9_000
_NOTES_LENGTH = 3_000
_MAX_EVIDENCE_LINES = 30  # of one finding
_EVIDENCE_LINE_LENGTH = 500
_QUESTION_LENGTH = 400


@dataclass
class _Parts:
    findings: list[str] = field(default_factory=list)  # as Markdown
    evidence: list[tuple[str, list[str]]] = field(default_factory=list)  # each finding's heading and lines
    notes: list[str] = field(default_factory=list)


def _sorted_into_parts(lines: list[Line]) -> _Parts:
    parts = _Parts(evidence=[("", [])])
    for line in lines:
        if line.kind == LineKind.HEADING:
            parts.findings.append(f"\n### {prose(line.text)}\n")
            parts.evidence.append((line.text, []))
        elif line.kind == LineKind.FIELD:
            parts.findings.append(f"- **{line.label}:** {prose(line.text)}")
        elif line.kind == LineKind.COMMAND:  # never cut: half a command can do harm
            parts.findings.append(f"- **{line.label}:** {code(line.text)}")
        elif line.kind == LineKind.EVIDENCE:
            parts.evidence[-1][1].append(line.text.strip())
        elif line.kind == LineKind.NOTICE:
            parts.notes.append(line.text)
        elif line.text.strip():
            parts.findings.append(f"\n{prose(line.text)}\n")
    return parts


def _within(length: int, blocks: list[str], noun: str) -> list[str]:
    """The first blocks that fit, and a line on the rest."""
    used = 0
    for index, block in enumerate(blocks):
        used += len(block) + 1
        if used > length:
            left_out = count(len(blocks) - index, f"more {noun}")
            return [*blocks[:index], f"\nLeft out for length: {left_out}. `-o wide` has all.\n"]
    return blocks


def _timeline(explanation: Explanation) -> list[str]:
    past, entries = explanation.past, explanation.timeline
    if past is None or entries is None:
        return []
    heading = f"\n## Timeline since {local_time(past.since)}\n"
    if not entries:
        return [heading, "Nothing is on record."]
    shown = most_telling(entries)
    rows = [(local_time(entry.at, "%b %d %H:%M:%S"), *entry_in_words(entry, past.focus.namespace)) for entry in shown]
    lines = _within(_TIMELINE_LENGTH, table(("UTC", "Object", "What happened"), rows).split("\n"), "line")
    if len(shown) < len(entries):
        lines.append(
            f"\nLeft out: {len(entries) - len(shown):,} more that tell less. `--since` with `-o wide` has all."
        )
    return [heading, *lines]


def _evidence_block(heading: str, lines: list[str]) -> str:
    shown = [clip(line, _EVIDENCE_LINE_LENGTH) for line in lines[:_MAX_EVIDENCE_LINES]]
    while sum(map(len, shown)) > _EVIDENCE_LENGTH // 2:
        shown.pop()
    if len(shown) < len(lines):
        shown.append(f"Left out for length: {count(len(lines) - len(shown), 'more line')}.")
    return f"\n{prose(heading)}\n\n{fenced(shown)}\n"


def print_ticket(
    explanation: Explanation,
    named: ApiObject | None,
    question: str,
    where: str,
    now: float | None,
    notices: Sequence[str],
) -> None:
    """`now` is None if the time is only an estimate."""
    with in_utc():
        with collected_lines() as lines:
            print_explanation(
                explanation._replace(timeline=None),
                named,
                where,
                now,
                wide=False,
                has_wider_view=False,
                with_evidence=True,
            )
        timeline = _timeline(explanation)
        if now is not None:
            when = f"as of {local_time(now)}"
        elif explanation.bundle.now is not None:
            when = f"from objects that were saved at or after {local_time(explanation.bundle.now)}"
        else:
            when = "at an unknown time"
    parts = _sorted_into_parts(lines)
    page = ["## What podthaw found\n", f"{code(clip(question, _QUESTION_LENGTH))}, {when}.\n"]
    page += _within(_FINDINGS_LENGTH, parts.findings, "line")
    page += timeline
    if evidence := [_evidence_block(heading, own) for heading, own in parts.evidence if own]:
        page += ["\n## Evidence\n", *_within(_EVIDENCE_LENGTH, evidence, "block")]
    if notes := [f"- {prose(note)}" for note in (*parts.notes, *notices)]:
        page += ["\n## Limits of this answer\n", *_within(_NOTES_LENGTH, notes, "note")]
    text = "\n".join(page)
    while "\n\n\n" in text:
        text = text.replace("\n\n\n", "\n\n")
    click.echo(text.rstrip())
