"""What a node's own checks say, for `describe node/NAME` and `top nodes`."""

from collections.abc import Iterator

from podthaw.api.health import STARVED
from podthaw.api.node_health import NODE_CONDITIONS, NodeFinding, topics_of
from podthaw.api.usage import NodeStatus
from podthaw.text import join_with_and
from podthaw_cli.freshness import is_stale
from podthaw_cli.render.output import Row, format_age, share, size

FILESYSTEM_HEADER = ("FILESYSTEM", "USED", "SIZE", "USED/SIZE", "INODES", "INODES/ALL")

_MAX_ENDED = 3


def _in_words(kinds: list[str]) -> str:
    return join_with_and(topics_of(kinds))


def _present(finding: NodeFinding, now: float | None) -> str:
    age = f" ({format_age(finding.since, now)})" if now and finding.since else ""
    hedge = "Likely: " if finding.likely else ""
    return f"{finding.type}{age}: {hedge}{finding.summary}"


def _ended(finding: NodeFinding, now: float | None) -> str:
    when = f"{format_age(finding.ended_at, now)} ago" if now else f"at {finding.ended_at}"
    if finding.interrupted:
        return f"{finding.type}, last seen {when} and not checked since: {finding.summary}"
    return f"Over: {finding.type}, last seen {when}: {finding.summary}"


def trouble_sentences(status: NodeStatus, now: float | None) -> Iterator[str]:
    """What is wrong and what to do, or else what was checked."""
    present = [finding for finding in status.findings if finding.ended_at is None]
    for finding in present:
        yield _present(finding, now)
        yield f"Next step: {finding.next_step}"
    if status.unchecked is None:
        yield "Its sidecar is too old to check the node's daemons, disks, limits and kernel."
    elif not present and (well := [kind for kind in NODE_CONDITIONS if kind not in status.unchecked]):
        verb = "was" if is_stale(status, now) else "is"
        yield f"Nothing {verb} wrong among what was checked: {_in_words(well)}."
    if status.sidecar:
        yield from (f"Its sidecar is starved. {p.message}" for p in status.sidecar.problems if p.reason == STARVED)
    ended = [finding for finding in status.findings if finding.ended_at is not None]
    for finding in ended[:_MAX_ENDED]:
        yield _ended(finding, now)
    by_reason: dict[str, list[str]] = {}
    reasons = {entry.value: entry.reason for entry in status.unavailable}
    for kind in status.unchecked or ():
        by_reason.setdefault(reasons.get(kind, "no reason was given"), []).append(kind)
    for reason, kinds in by_reason.items():
        what = (
            "the node's daemons, disks, limits and kernel" if len(kinds) >= len(NODE_CONDITIONS) else _in_words(kinds)
        )
        yield f"Not checked: {what} ({reason})."


def filesystem_rows(status: NodeStatus) -> Iterator[Row]:
    for one in status.filesystems:
        space = size(one.used_bytes), size(one.size_bytes), share(one.used_bytes, one.size_bytes)
        yield one.path, *space, one.used_inodes, share(one.used_inodes, one.inodes)


def node_flags(status: NodeStatus) -> str:
    """Empty only for a node that was checked."""
    if status.conditions:
        return ",".join(condition.type for condition in status.conditions)
    return "unchecked" if status.unchecked is None or set(NODE_CONDITIONS) <= set(status.unchecked) else ""
