"""Asks the engine about one object, or about everything in a scope. `why` and `check` both start here."""

import dataclasses
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from msgspec.structs import replace

from podthaw.api.kinds import NAMESPACES, NODE, POD, QUOTA, Kind
from podthaw.api.stuck import Phase, StuckPod
from podthaw.bundle.model import (
    Bundle,
    Get,
    GetNodeUsage,
    ListAll,
    ListEventsWithReason,
    ListNodeUsages,
    ListSnapshots,
    ListStuck,
    Query,
    Subject,
)
from podthaw.bundle.recording import NOT_SAVED
from podthaw.errors import NotFound, UnusableInput
from podthaw.explain.blockers import HoldCause
from podthaw.explain.engine import Conclusion, Engine, settle
from podthaw.explain.finding import Finding, Impact
from podthaw.explain.kinds import KINDS
from podthaw.explain.nodes.drain import drain_blocked_by
from podthaw.explain.nodes.evidence import SICK_NODES
from podthaw.explain.nodes.kind import unready_bystanders
from podthaw.explain.past.focus import WORKLOADS, owners_among
from podthaw.explain.terminating.on_record import finding_on_record, subject_of_stuck_pod
from podthaw.explain.workloads.quotas import untraceable_refusals
from podthaw.explain.workloads.unlisted import FAILED_CREATE, examine_controller, unlisted_controllers
from podthaw.kube.nodes import Node, node_by_name
from podthaw.kube.objects import ApiObject
from podthaw.kube.pods import Pod
from podthaw.kube.policies import Quota
from podthaw.kube.selectors import parse_selector
from podthaw.reading import NOT_WORTH_TELLING, Reading, Unread, value_or
from podthaw_cli.backends.base import Backend
from podthaw_cli.commands.force_deleted import force_deleted_findings, of_workloads
from podthaw_cli.render.explanation import MISSING_FROM_FILES, Explanation
from podthaw_cli.render.remedies import full_pod_name
from podthaw_cli.scope import Scope
from podthaw_cli.times import parse_moment

MAX_PODS_FOR_LOGS = 80  # in a scope with more, the logs of Ready pods are not read
_MAX_SAVED_PODS_FOR_LOGS = 500
_NO_OBJECTS = Unread("Kubernetes' objects", "there are only the kernel's files")


def _is_all_well(conclusion: Conclusion) -> bool:
    """A node's warning explains no pod's trouble, so it must not end the search."""
    return all(f.impact == Impact.LEFTOVER or (f.evidence and f.is_weak) for f in conclusion.findings)


def _with_team_step(finding: Finding, is_held: bool) -> Finding:
    """Says whose step it is, for a user who has rights in one namespace at most."""
    namespace = finding.subject.namespace
    if not finding.subject.name:  # it could not be read, and its step says whom to ask
        return finding
    if namespace is None or finding.cause == HoldCause.CONTROLLER_LATE:
        return replace(finding, next_step=f"Ask a cluster administrator for this: {finding.next_step}")
    if not is_held:
        return finding
    note = f"Changing or deleting it takes the role edit in {namespace}: if you lack that, ask whoever has it."
    return replace(finding, next_step=f"{finding.next_step} {note}")


class Investigation:
    """One question. `backend` is about `scope`."""

    def __init__(self, backend: Backend, scope: Scope, since: str | None = None, reads_logs: bool = True) -> None:
        """`reads_logs` is about Ready pods. The log of a pod that is in trouble is always read."""
        self._backend = backend
        self._scope = scope
        self._since = since
        self._reads_logs = reads_logs
        self._bundle = Bundle(is_saved=backend.is_saved)
        self._engine = Engine(KINDS, self._bundle, self._collect)
        self._records: list[StuckPod] = []
        self._knows_every_stuck_pod = False
        self._unchecked: list[Unread] = []

    def _stuck_in(self, namespace: str | None) -> Reading[list[StuckPod]]:
        """For a terminating pod that the answer leads to, such as the one that still has a volume."""
        if self._knows_every_stuck_pod and self._backend.namespace in (None, namespace):
            return []
        around = dataclasses.replace(
            self._scope, namespace=namespace, all_namespaces=False, pod=None, selector=None, node=None
        )
        try:
            return self._backend.about(around).stuck()
        except UnusableInput as error:
            return Unread(str(ListStuck(namespace)), str(error))

    def _collect(self, queries: Sequence[Query[Any]]) -> list[Reading[Any]]:
        readings = iter(self._backend.collect([query for query in queries if not isinstance(query, ListStuck)]))
        return [self._stuck_in(q.namespace) if isinstance(q, ListStuck) else next(readings) for q in queries]

    def _add_records(self, records: list[StuckPod]) -> None:
        scope = self._scope
        self._records = sorted(records, key=full_pod_name)
        self._bundle.add_stuck(records)
        self._knows_every_stuck_pod = not (scope.pod or scope.selector or scope.node)

    def _listed_objects(self) -> list[Subject]:
        """All but the pods."""
        scope, namespace = self._scope, self._backend.namespace
        if scope.node:
            return [Subject.of_node(scope.node)]
        selector = parse_selector(scope.selector or "")
        kinds = [entry.record.KIND for entry in KINDS.values() if entry.listed and entry.record.KIND != POD]
        queries = [ListAll(kind, namespace, selector) for kind in kinds if kind.namespaced or namespace is None]
        self._bundle.collect_all(self._collect, queries)
        subjects = [Subject.of_object(found) for q in queries for found in value_or(self._bundle.answer(q), [])]
        if namespace is not None and not scope.selector:
            query = Get(NAMESPACES, namespace)
            [found] = self._collect([query])
            self._bundle.store(query, NOT_WORTH_TELLING if isinstance(found, Unread) else found)
            subjects.append(Subject(NAMESPACES.name, namespace))
        return subjects

    def _nodes_without_an_object(self, subjects: list[Subject]) -> list[Subject]:
        """Of a recording or this machine, if their own evidence has findings."""
        bundle = self._bundle
        bundle.collect_all(self._collect, [SICK_NODES])
        sick = [name for name, status in value_or(bundle.answer(SICK_NODES), {}).items() if status.findings]
        names = [name for name in sick if self._scope.node in (None, name)]
        for name, found in zip(names, self._collect([Get(NODE, name) for name in names]), strict=True):
            bundle.store(Get(NODE, name), found if isinstance(found, Node) else node_by_name(name))
        return [subject for subject in map(Subject.of_node, names) if subject not in subjects]

    def _refused_controllers(self, listed: list[Subject]) -> tuple[list[Subject], list[Finding]]:
        """Those that are not listed: as further subjects, or as findings if only their Events are known."""
        bundle, selector = self._bundle, parse_selector(self._scope.selector or "")
        query = ListEventsWithReason(FAILED_CREATE, self._backend.namespace)
        bundle.collect_all(self._collect, [query])
        events = unlisted_controllers(value_or(bundle.answer(query), []), set(listed))
        results = settle(
            events,
            lambda subject: examine_controller(subject, events[subject], selector, bundle),
            bundle,
            self._collect,
        ).values()
        return [r for r in results if isinstance(r, Subject)], [r for r in results if isinstance(r, Finding)]

    def _blocked_drains(self, subjects: list[Subject]) -> list[Finding]:
        """Of the nodes that these pods run on. Explaining the pods reads those nodes anyway."""
        bundle = self._bundle
        by_node: dict[str, list[Pod]] = {}
        for subject in subjects:
            pod = bundle.pods.get(subject.uid or "")
            if pod and pod.is_live and pod.spec.node_name:
                by_node.setdefault(pod.spec.node_name, []).append(pod)
        results = settle(by_node, lambda node: drain_blocked_by(by_node[node], node, bundle), bundle, self._collect)
        return [finding for findings in results.values() for finding in findings]

    def _findings_of_gone_pods(self) -> list[Finding]:
        return [
            replace(finding_on_record(subject_of_stuck_pod(record), diagnosis), impact=Impact.LEFTOVER)
            for record in self._records
            if record.spec.pod_uid not in self._bundle.pods
            and record.status.phase != Phase.RESOLVED
            and (diagnosis := record.status.diagnosis)
        ]

    def _is_worth_a_closer_look(self, conclusion: Conclusion) -> bool:
        if not self._reads_logs or not _is_all_well(conclusion):
            return False
        pods = sum(subject.kind == POD.name for subject in conclusion.visited)
        if self._backend.is_saved:
            return 0 < pods <= _MAX_SAVED_PODS_FOR_LOGS
        if pods > MAX_PODS_FOR_LOGS or (pods and self._backend.namespace is None):
            why = f"they are read for up to {MAX_PODS_FOR_LOGS} pods of one namespace"
            self._unchecked.append(Unread("the logs of Ready pods", why))
            return False
        return pods > 0

    def _known_nodes(self) -> list[Node]:
        """Those that cost no request."""
        query = ListAll(NODE)
        listed = self._collect([query])[0] if self._backend.is_saved else self._bundle.answers.get(query, [])
        return value_or(listed, [])

    def _doubts(self) -> list[Unread]:
        """What can be wrong in a scope with no finding, and would not show there."""
        bundle, namespace = self._bundle, self._backend.namespace
        quotas: Reading[list[Quota]] = bundle.answers.get(ListAll(QUOTA, namespace), [])
        nodes = [] if namespace is None else self._known_nodes()
        return [*untraceable_refusals(value_or(quotas, [])), *unready_bystanders(nodes, bundle)]

    def _for_this_user(self, findings: list[Finding], is_held: bool = False) -> list[Finding]:
        if not self._backend.is_team:
            return findings
        # The backend has already given the stuck pods a team's steps.
        return [f if f.subject.uid in self._bundle.stuck else _with_team_step(f, is_held) for f in findings]

    def _has_a_heartbeat(self) -> bool:
        [nodes] = self._collect([ListAll(NODE)])
        return any(node.has_heartbeat for node in value_or(nodes, []))

    def _explain(
        self, subjects: list[Subject], known: Sequence[Finding] = (), is_whole_scope: bool = False
    ) -> Explanation:
        bundle = self._bundle
        bundle.now = self._backend.estimated_now()
        bundle.now_may_lag = self._backend.is_saved and self._backend.now() is None and not self._has_a_heartbeat()
        if self._since is not None:
            if bundle.now is None:
                raise UnusableInput(f"--since needs a clock, and there is no time {self._backend.where}")
            bundle.since = parse_moment("--since", self._since, bundle.now)
        if is_whole_scope and not self._scope.node:
            controllers, refusals = self._refused_controllers(subjects)
            subjects = [*subjects, *controllers]
            known = [*known, *refusals]
            if self._backend.namespace is not None:
                known = [*known, *self._blocked_drains(subjects)]
        bundle.asked_nodes = frozenset(subject.name for subject in subjects if subject.kind == NODE.name)
        if bundle.pods or bundle.asked_nodes:  # or else each pod would be analyzed twice
            bundle.collect_all(self._collect, [SICK_NODES])
        conclusion = self._engine.explain(subjects, known)
        if self._is_worth_a_closer_look(conclusion):
            bundle.looks_closer = True
            conclusion = self._engine.explain(subjects, known)
        if is_whole_scope and not self._scope.node and _is_all_well(conclusion):
            self._unchecked += self._doubts()
        findings = self._for_this_user(conclusion.findings)
        touched = {subject.uid for finding in findings for subject in (finding.subject, *finding.affects)}
        records = {record.spec.pod_uid: record for record in self._records}
        records |= {uid: record for uid, record in bundle.stuck.items() if uid in touched}
        state = self._engine.state(bundle.asked_about) if bundle.asked_about and not findings else None
        # Where the nodes' records would have decided, the finding itself says that they are missing.
        optional = (ListSnapshots, ListNodeUsages, GetNodeUsage)
        answers = [answer for query, answer in bundle.answers.items() if not isinstance(query, optional)]
        readings = [*answers, *conclusion.unjudged, *self._unchecked]
        unchecked = dict.fromkeys(r for r in readings if isinstance(r, Unread) and r != NOT_WORTH_TELLING)
        return Explanation(bundle, findings, list(records.values()), conclusion.visited, list(unchecked), state)

    def of_scope(self, stuck: list[StuckPod] | None = None, pods_only: bool = False) -> Explanation:
        """About the pod that the scope names, or else all that is in it. `stuck` spares it asking for those again."""
        backend, bundle = self._backend, self._bundle
        with ThreadPoolExecutor(1) as pool:
            # A cluster's two long lists come side by side. With --local, the samples are only taken by stuck().
            flagged = None if backend.is_saved else pool.submit(backend.flagged)
            pods = backend.pods()
            force_deleted = force_deleted_findings(backend, self._scope)
            try:
                self._add_records(backend.stuck(pods) if stuck is None else stuck)
            except NotFound:
                if not force_deleted:
                    raise
        bundle.pods |= {pod.metadata.uid: pod for pod in pods or ()}
        bundle.usage = flagged.result() if flagged else backend.flagged()
        subjects = [Subject.of_pod(pod) for pod in pods or ()]
        if self._scope.pod:
            bundle.asked_about = subjects[0] if len(subjects) == 1 else None
        elif self._scope.local:
            self._unchecked.append(_NO_OBJECTS)
        elif not pods_only:
            subjects += self._listed_objects()
        if (
            backend.is_saved
            and backend.namespace is None
            and not (self._scope.pod or self._scope.selector or pods_only)
        ):
            subjects += self._nodes_without_an_object(subjects)
        if pods is None and backend.is_saved and not self._scope.local:
            self._unchecked.append(Unread(POD.plural, NOT_SAVED))
        self._unchecked += [Unread(MISSING_FROM_FILES, reason) for reason in backend.unread]
        is_whole_scope = not (self._scope.pod or self._scope.local or pods_only)
        if self._scope.selector:
            force_deleted = of_workloads(force_deleted, owners_among(subjects, bundle))
        not_yet_orphans = [finding for finding in force_deleted if finding.subject.uid not in bundle.stuck]
        return self._explain(subjects, [*self._findings_of_gone_pods(), *not_yet_orphans], is_whole_scope)

    def of_kind(self, kind: Kind) -> Explanation:
        """About every object of one kind that is in scope, as in `why deployments`."""
        backend, scope = self._backend, self._scope
        if kind == POD:
            return self.of_scope(pods_only=True)
        query = ListAll(kind, backend.namespace if kind.namespaced else None, parse_selector(scope.selector or ""))
        self._bundle.collect_all(self._collect, [query])
        if isinstance(listed := self._bundle.answer(query), Unread):
            raise UnusableInput(f"cannot read {listed}")
        self._bundle.usage = backend.flagged()
        self._unchecked += [Unread(MISSING_FROM_FILES, reason) for reason in backend.unread]
        if kind == NODE and scope.node:
            listed = [found for found in listed if found.metadata.name == scope.node]
        return self._explain(list(map(Subject.of_object, listed)))

    def of_object(self, found: ApiObject) -> Explanation:
        backend, bundle = self._backend, self._bundle
        subject = bundle.asked_about = Subject.of_object(found)
        self._unchecked += [Unread(MISSING_FROM_FILES, reason) for reason in backend.unread]
        can_be_held = KINDS[found.kind].holders is not None
        bundle.store(Get(found.KIND, subject.name, subject.namespace), found)
        if can_be_held:
            self._add_stuck_pods_if_readable()
        if backend.namespace is not None or backend.is_saved or self._scope.visit:
            bundle.usage = backend.flagged()
        subjects = [subject]
        if found.KIND == NODE and self._scope.visit:
            subjects += self._pods_that_a_visit_tells_of(subject.name)
        is_whole_scope = found.KIND == NAMESPACES and not found.terminating
        if is_whole_scope:
            pods = backend.pods() or []
            bundle.pods |= {pod.metadata.uid: pod for pod in pods}
            subjects = [*map(Subject.of_pod, pods), *self._listed_objects()]
        explanation = self._explain(subjects, self._force_deleted_of(subject, is_whole_scope), is_whole_scope)
        if not can_be_held:
            return explanation
        blockers = self._for_this_user(self._engine.blockers(found), is_held=True)
        holding = {finding.subject.uid for finding in blockers}
        known = {record.spec.pod_uid for record in explanation.records}
        more = [record for uid, record in bundle.stuck.items() if uid in holding - known]
        return explanation._replace(blockers=blockers, records=[*explanation.records, *more])

    def _pods_that_a_visit_tells_of(self, node: str) -> list[Subject]:
        """To ask about them later would take another visit."""
        bundle, query = self._bundle, ListAll(POD, node=node)
        bundle.collect_all(self._collect, [query])
        pods = value_or(bundle.all(Pod, node=node), [])
        return [Subject.of_pod(pod) for pod in pods if pod.metadata.uid in bundle.usage or pod.deadline is not None]

    def _force_deleted_of(self, subject: Subject, is_whole_scope: bool) -> list[Finding]:
        if subject.kind == NODE.name:
            return force_deleted_findings(self._backend, dataclasses.replace(self._scope, node=subject.name))
        if subject.kind in WORKLOADS:
            return of_workloads(force_deleted_findings(self._backend, self._scope), frozenset([subject]))
        return force_deleted_findings(self._backend, self._scope) if is_whole_scope else []

    def _add_stuck_pods_if_readable(self) -> None:
        """A user who may not list pods still gets the other findings, and the list of pods is told as unread."""
        self._knows_every_stuck_pod = True
        try:
            self._bundle.add_stuck(self._backend.stuck())
        except UnusableInput:
            return
