"""What `why`, `describe` and `top` do about visits: choose the nodes for --visit, and offer one where it would help."""

import shlex
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, cast

import click
from msgspec.structs import replace

from podthaw.api.kinds import NODE
from podthaw.api.stuck import Cause
from podthaw.api.usage import CONDITIONS, DISK_FILLING, HUNG, PodUsage
from podthaw.bundle.model import ListAll, Subject
from podthaw.errors import NotFound, UnusableInput
from podthaw.explain.crashing.log_patterns import LogCause
from podthaw.explain.finding import Finding
from podthaw.explain.nodes.causes import NodeCause
from podthaw.explain.nodes.evidence import SICK_NODES
from podthaw.explain.pod_status import is_ready
from podthaw.explain.pods import PodCause
from podthaw.explain.probes.causes import ProbeCause
from podthaw.kube.pods import Pod
from podthaw.reading import NO_PODTHAW, Unread
from podthaw.text import listing
from podthaw_cli.backends.base import NOT_INSTALLED, Backend
from podthaw_cli.render.explanation import Explanation
from podthaw_cli.scope import Scope
from podthaw_cli.subjects import WORKLOAD_KINDS, is_of_workload
from podthaw_cli.visit.reach import nodes_with_a_sidecar, why_no_visit
from podthaw_cli.visit.steps import with_visit_for_debug_pod, without_a_sidecar

if TYPE_CHECKING:
    from podthaw_cli.backends.visit import VisitingCluster, Visits

_TOO_BRIEF = Unread(
    "how long this has lasted, slow leaks, and who ended a container",
    "a visit sees a few seconds; those take podthaw's install, as do release, inspect and history",
)
_WHAT_IT_DOES = "which sends a short-lived privileged pod"
_MAX_NODES_ASKED_ABOUT = 5  # for an offer, which must not slow the answer down
# The node's own state can decide or deepen these. A node that has no address or room for a new pod gains nothing.
_GAINS_FROM_A_VISIT = {
    PodCause.UNEXPLAINED,
    ProbeCause.TIMEOUT,
    ProbeCause.TOO_EARLY,
    ProbeCause.UNREACHABLE,
    ProbeCause.FAILS,
    ProbeCause.COMMAND_FAILS,
    ProbeCause.NOT_LISTENING,
    NodeCause.DISK_PRESSURE,
    NodeCause.MEMORY_PRESSURE,
    NodeCause.PID_PRESSURE,
    NodeCause.PROBLEM,
    LogCause.NO_SPACE_LEFT,
    LogCause.VOLUME_IO_ERROR,
    LogCause.THREADS_EXHAUSTED,
    LogCause.INOTIFY_LIMIT,
    # Of a stuck pod, all but those that the API explains in full, or that keep a pod from starting.
    *(set(Cause) - {Cause.FINALIZER, Cause.ADMISSION_BLOCKED, Cause.NODE_UNREACHABLE, Cause.RUNTIME_DOWN}),
}


def _nodes_by_need(pods: Iterable[Pod]) -> list[str]:
    """First those with a pod that is terminating or not ready, and then those with the most pods."""
    placed = [(pod, node) for pod in pods if (node := pod.spec.node_name) and not pod.finished]
    troubled = {node for pod, node in placed if pod.deadline is not None or is_ready(pod) is False}
    counts = Counter(node for _, node in placed)
    return sorted(counts, key=lambda node: (node not in troubled, -counts[node], node))


def _pods_among(subjects: Iterable[Subject], explanation: Explanation) -> list[Pod]:
    return [pod for subject in subjects if (pod := explanation.bundle.pods.get(subject.uid or ""))]


def _nodes_of(finding: Finding, explanation: Explanation) -> list[str]:
    if finding.subject.kind == NODE.name:
        return [finding.subject.name]
    pods = _pods_among((finding.subject, *finding.affects), explanation)
    return list(dict.fromkeys(pod.spec.node_name for pod in pods if pod.spec.node_name))


def _nodes_in(explanation: Explanation) -> list[str]:
    """All that the answer is about, and first those where a visit tells most."""
    findings = [finding for finding in explanation.findings if not finding.is_over]
    findings.sort(key=lambda finding: finding.cause not in _GAINS_FROM_A_VISIT)
    nodes = [node for finding in findings for node in _nodes_of(finding, explanation)]
    nodes += _nodes_by_need(_pods_among(explanation.visited, explanation))
    return list(dict.fromkeys([*nodes, *sorted(explanation.bundle.asked_nodes)]))


def _visit(backend: Backend, scope: Scope, nodes: list[str]) -> "VisitingCluster":
    from podthaw_cli.visit.node import visit_node  # on use, so that an answer without a visit stays quick

    cluster = cast("VisitingCluster", backend)  # as open_backend makes it for --visit
    cluster.visit([node for node in nodes if scope.node in (None, node)], visit_node)
    return cluster


def _tell_of_nodes_left_alone(cluster: "VisitingCluster") -> None:
    visits = cluster.visits
    if visits.with_sidecar:
        cluster.notices.append(
            f"Not visited, since a sidecar reports from there: {listing(sorted(visits.with_sidecar))}."
        )
    elif not (visits.seen or visits.unseen):
        cluster.notices.append("No node was visited, since nothing that you asked about runs on one.")


def visit_nodes_of(backend: Backend, scope: Scope, explanation: Explanation) -> None:
    """For `why`, which finds the nodes by a first answer from the API, and then asks again."""
    _visit(backend, scope, _nodes_in(explanation))


def _pods_left_open(visits: "Visits", explanation: Explanation) -> tuple[list[str], list[str]]:
    """The running pods that no visit saw, and those that may hang. One whose node was not reached is told with that."""
    unsampled, maybe_hung = [], []
    for pod in _pods_among(explanation.visited, explanation):
        node = pod.spec.node_name or ""
        if not (pod.is_live and pod.running_containers) or node in visits.unseen or node in visits.with_sidecar:
            continue
        usage = visits.seen[node].usages.get(pod.metadata.uid) if node in visits.seen else None
        if usage is None:
            unsampled.append(pod.full_name)
        elif HUNG in (usage.status.unchecked or ()):
            maybe_hung.append(pod.full_name)
    return unsampled, maybe_hung


def with_what_visits_leave_open(backend: Backend, scope: Scope, explanation: Explanation) -> Explanation:
    """For the answer after the visits."""
    cluster = cast("VisitingCluster", backend)
    visits = cluster.visits
    _tell_of_nodes_left_alone(cluster)

    def for_a_visited_node(finding: Finding) -> Finding:
        seen = [visits.seen[node] for node in _nodes_of(finding, explanation) if node in visits.seen]
        if not seen:
            return finding
        if (
            finding.cause in CONDITIONS
            and not finding.evidence
            and (finding.since or 0) >= min(node.first_sight for node in seen)
        ):
            finding = replace(finding, since=None)  # that is when the visit came, and not when it began
        return replace(finding, next_step=without_a_sidecar(finding.next_step, scope))

    findings = list(map(for_a_visited_node, explanation.findings))
    reasons = set(visits.unseen.values())
    unchecked = [*visits.gaps(), *(gap for gap in explanation.unchecked if gap.why not in reasons)]
    unsampled, maybe_hung = _pods_left_open(visits, explanation)
    if unsampled:
        unchecked.append(Unread(listing(unsampled), "in no visit's samples, as when a pod has only just started"))
    if maybe_hung:
        unchecked.append(Unread(f"a hang in {listing(maybe_hung)}", "a thread was in a brief wait, or was not read"))
    for name in sorted(visits.seen.keys() - explanation.bundle.asked_nodes):  # an answer about a node tells its gaps
        gaps = visits.seen[name].node.status.unavailable
        unchecked += [Unread(f"the disks of node/{name}", gap.reason) for gap in gaps if gap.value == DISK_FILLING]
    if visits.seen:
        unchecked.append(_TOO_BRIEF)
    unseen = [*visits.unseen, *unsampled]
    return explanation._replace(findings=findings, unchecked=unchecked, unseen=unseen, has_visited=bool(visits.seen))


def _nodes_for_figures(backend: Backend, scope: Scope) -> list[str]:
    if scope.kind == NODE.name and not scope.selector:
        return _named_nodes(backend, scope)
    pods = backend.pods() or []
    if scope.kind in WORKLOAD_KINDS:
        pods = [pod for pod in pods if is_of_workload(pod.metadata.name, pod.workload, scope.kind, scope.name)]
    return _nodes_by_need(pods)


def visit_for_figures(backend: Backend, scope: Scope) -> None:
    """For `top` and `describe`, if --visit was given. They have nothing to show unless a node is reached."""
    if not scope.visit:
        return
    nodes = _nodes_for_figures(backend, scope)
    if not nodes:
        return
    cluster = _visit(backend, scope, nodes)
    visits = cluster.visits
    if not (visits.seen or visits.with_sidecar):
        raise UnusableInput(f"no node was reached: {visits.gaps()[0]}")
    _tell_of_nodes_left_alone(cluster)
    cluster.notices += [f"No figures from {gap.what} ({gap.why})." for gap in visits.gaps()]
    if visits.seen:
        cluster.notices.append(f"Not checked: {_TOO_BRIEF.what} ({_TOO_BRIEF.why}).")


def _named_nodes(backend: Backend, scope: Scope) -> list[str]:
    """The one in scope, or else all, and first those that report trouble."""
    if scope.node:
        if backend.names(NODE, None, scope.node) == []:
            raise NotFound(f"there is no Node {scope.node}")
        return [scope.node]
    [nodes] = backend.collect([ListAll(NODE)])
    if isinstance(nodes, Unread):
        raise UnusableInput(f"cannot read {nodes}: name one, as in node/NAME")
    return [node.metadata.name for node in sorted(nodes, key=lambda node: not node.troubles)]


def _same_question_with_a_visit() -> str | None:
    """The command that the user gave. None if it has an option that a visit does not go with, or is no command."""
    context = click.get_current_context(silent=True)
    if context is None or context.params.get("visit") is not False:
        return None
    if any(context.params.get(name) for name in ("at", "recording", "local")):
        return None
    words = [context.find_root().info_name or "podthaw", context.info_name or "", *context.params["words"]]
    options: list[str] = []
    for option in context.command.params:
        value = context.params.get(option.name or "")
        if not isinstance(option, click.Option) or option.name == "watch" or not value or value == option.default:
            continue
        for one in value if option.multiple else [value]:
            options += [option.opts[0]] if option.is_flag else [option.opts[0], str(one)]
    return " ".join([words[0], shlex.join([*words[1:], *options, "--visit"])])


def _could_be_visited(backend: Backend, nodes: list[str], lacks_podthaw: bool) -> list[str]:
    nodes = nodes[:_MAX_NODES_ASKED_ABOUT]
    with_sidecar = set() if lacks_podthaw else nodes_with_a_sidecar(backend, nodes)
    return [node for node in nodes if node not in with_sidecar and not why_no_visit(backend, node)]


def with_offer_of_a_visit(backend: Backend, explanation: Explanation) -> Explanation:
    """Gives the command in place of a step's debug pod, or else in a notice, if a visit would add to the answer."""
    nodes_evidence = explanation.bundle.answers.get(SICK_NODES)
    lacks_podthaw = isinstance(nodes_evidence, Unread) and nodes_evidence.why == NO_PODTHAW
    # A user who may not read NodeUsages will hardly be allowed a privileged pod.
    may_visit = lacks_podthaw or isinstance(nodes_evidence, dict)
    if backend.is_saved or not may_visit or not (command := _same_question_with_a_visit()):
        return explanation
    gaining = [f for f in explanation.findings if f.cause in _GAINS_FROM_A_VISIT and not (f.is_over or f.evidence)]
    nodes = [node for finding in gaining for node in _nodes_of(finding, explanation)]
    if not explanation.findings and (lacks_podthaw or explanation.bundle.asked_about):
        nodes = _nodes_in(explanation)
    nodes = _could_be_visited(backend, list(dict.fromkeys(nodes)), lacks_podthaw)
    if not nodes:
        return explanation

    def step_for(step: str, on: Iterable[str | None]) -> str:
        return with_visit_for_debug_pod(step, command) if any(node in nodes for node in on) else step

    findings = [replace(f, next_step=step_for(f.next_step, _nodes_of(f, explanation))) for f in explanation.findings]
    for record in explanation.records:
        if diagnosis := record.status.diagnosis:
            diagnosis.next_step = step_for(diagnosis.next_step, [record.spec.node_name])
    if any(command in finding.next_step for finding in findings):
        backend.notices.append(
            "--visit reads the node's kernel state and the kubelet's log, from a short-lived privileged pod."
        )
    else:
        backend.notices[:] = [notice for notice in backend.notices if notice != NOT_INSTALLED]
        backend.notices.append(f"This is only what the API says. To look at the node too, {_WHAT_IT_DOES}: {command}")
    return explanation._replace(findings=findings)


def offer_visit_for_missing_figures(backend: Backend, usages: list[PodUsage]) -> None:
    """For a cluster in which only some nodes have a sidecar."""
    nodes = list(dict.fromkeys(u.spec.node_name for u in usages if u.spec.node_name and not u.status.sampled_at))
    if backend.is_saved or not nodes or not (command := _same_question_with_a_visit()):
        return
    if not isinstance(backend.collect([SICK_NODES])[0], Unread) and _could_be_visited(backend, nodes, False):
        backend.notices.append(f"To read a node that has no sidecar, {_WHAT_IT_DOES}: {command}")


@contextmanager
def offering_a_visit(backend: Backend, scope: Scope) -> Iterator[None]:
    """For `top` and `describe`: where they fail for lack of podthaw, the error has the command that works."""
    try:
        yield
    except UnusableInput as error:
        is_refusal = getattr(error.__cause__, "status", None) == 404 and not isinstance(error, NotFound)
        command = _same_question_with_a_visit()
        if not (is_refusal and command and backend.lacks_podthaw()):
            raise
        if _could_be_visited(backend, _nodes_for_figures(backend.about(scope), scope), lacks_podthaw=True):
            raise UnusableInput(f"{error}. Or read the nodes now, {_WHAT_IT_DOES}: {command}") from error
        raise
