"""What `podthaw check` did not see, and so does not pass. Each line says where, when, and what to do."""

from collections.abc import Iterable, Iterator
from dataclasses import replace

from podthaw.api.record import format_time
from podthaw.rules.history.coverage import Cause, Hole
from podthaw.rules.history.placements import Leak, Placement
from podthaw.rules.text import capitalised, count, listing
from podthaw_cli.commands.judging import LEAKED, NOT_MEASURED
from podthaw_cli.render.reports import Problem
from podthaw_cli.scope import Scope
from podthaw_cli.sources.past import Answers, in_words, latest_of_each
from podthaw_cli.times import local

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
