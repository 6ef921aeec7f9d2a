"""The cluster as a backend. Everything is read with the user's own rights.

Those rights differ. An administrator reads StuckPods and NodeUsages. A namespace's team reads only its own pods and
PodUsages, so a list that is forbidden falls back on what the user may read, with a notice. Without podthaw in the
cluster, stuck pods are diagnosed here, from what the API alone says.
"""

import os
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property
from itertools import islice
from typing import Any

import msgspec
from msgspec.structs import replace

from podthaw.api.health import Health
from podthaw.api.history import HistorySpec
from podthaw.api.kinds import (
    CLUSTER_ROLE_BINDING,
    EVENT,
    NODE_USAGE,
    POD,
    POD_USAGE,
    SIDECAR_NAME,
    SNAPSHOT,
    STUCK_POD,
    Kind,
)
from podthaw.api.record import (
    HOME_VARIABLE,
    UNRESOLVED,
    Json,
    from_json,
    parse_time,
)
from podthaw.api.release import BROKEN_BY_RELEASE
from podthaw.api.stuck import Phase, Safety, StuckPod, stuck_pod_of
from podthaw.api.usage import NodeUsage, PodSnapshot, PodUsage, UsageStatus
from podthaw.bundle.batching import BatchCollector
from podthaw.bundle.case import case_of
from podthaw.bundle.from_api import ApiReader
from podthaw.bundle.model import Bundle, ListAll, Query, Subject
from podthaw.errors import NotFound, UnusableInput, first_line
from podthaw.explain.terminating.diagnosis import examine
from podthaw.explain.terminating.on_record import STUCK_AFTER_SECONDS
from podthaw.health import describe_component
from podthaw.history.coverage import Leak
from podthaw.history.endings import fold
from podthaw.kube.client import ApiError, Client, if_allowed
from podthaw.kube.connection import Impersonation
from podthaw.kube.health import HealthReader
from podthaw.kube.pods import Metadata, Pod, pod_of
from podthaw.kube.selectors import parse_selector
from podthaw.reading import Reading, value_or
from podthaw.text import count
from podthaw_cli.backends.base import (
    NOT_INSTALLED,
    NoSuchPod,
    as_stuck_pod,
    flagged_by_uid,
    has_finished_since,
    not_yet_stuck_notices,
    snapshots_in_scope,
    unmeasured_usage,
    was_oom_killed,
)
from podthaw_cli.backends.cluster_history import ClusterHistory, request_history, running_sidecars
from podthaw_cli.backends.fresh import UsageRefresher
from podthaw_cli.backends.history import HistoryResult
from podthaw_cli.backends.logs import collect_in_scope
from podthaw_cli.backends.team import LIMITED_VIEW, TRUSTED_SECONDS, as_of_now, published_record, with_team_steps
from podthaw_cli.freshness import is_stale
from podthaw_cli.scope import Scope

_INSTALL = "install it with kubectl podthaw install --image IMAGE (docs/install.md)"
_MAX_TROUBLES = 5
_MAX_NAMES = 20_000
_TROUBLE_FIELDS = (b'"conditions":', b'"shutdowns":', b'"checkups":', b'"nodeFaults":', b'"starved":')


def _has_old_evidence(record: StuckPod, now: float) -> bool:
    sampled_at = record.status.evidence.sampled_at if record.status.evidence else None
    return (
        sampled_at is not None
        and now - parse_time(sampled_at) > TRUSTED_SECONDS
        and record.status.phase != Phase.RESOLVED
    )


def _never_safe_if_stale(record: StuckPod, now: float) -> StuckPod:
    diagnosis = record.status.diagnosis
    if diagnosis and diagnosis.force_delete == Safety.SAFE and _has_old_evidence(record, now):
        reason = "The evidence is stale: check that podthaw's operator runs."
        record.status.diagnosis = replace(diagnosis, force_delete=Safety.UNKNOWN, force_delete_reason=reason)
    return record


def _lacks_evidence(record: StuckPod, now: float) -> bool:
    diagnosis = record.status.diagnosis
    diagnosed_here = not record.metadata.uid
    return (
        diagnosed_here
        or diagnosis is None
        or diagnosis.force_delete == Safety.UNKNOWN
        or _has_old_evidence(record, now)
    )


def _with_diagnosis(usage: PodUsage, published: PodUsage | None) -> PodUsage:
    """Copies the diagnosis from the published PodUsage. The operator writes it, so a node's own answer lacks it."""
    return replace(usage, diagnosis=published.diagnosis if published else None)


def _is_fresh(usage: PodUsage | None, now: float) -> bool:
    return usage is not None and not is_stale(usage.status, now)


class Cluster:
    is_saved = False
    unread: Sequence[str] = ()

    def __init__(self, scope: Scope, client: Client | None = None) -> None:
        self._scope = scope
        self.client = client or Client(
            "podthaw",
            scope.kubeconfig,
            scope.context,
            impersonation=Impersonation(scope.as_user, scope.as_groups, scope.as_uid),
        )
        self.namespace = None if scope.all_namespaces else scope.namespace or self.client.namespace
        self.where = f"in the namespace {self.namespace}" if self.namespace else "in the cluster"
        self.notices: list[str] = []
        self.listed_pods: list[Pod] | None = None
        self.is_team = False
        self._objects = ApiReader(self.client)
        self._collector = BatchCollector(self._objects)
        self._refresher = UsageRefresher(self._node_usages, lambda: if_allowed(self.sidecars), self._ask_nodes)

    @cached_property
    def home(self) -> str:
        """podthaw's namespace, from a binding that no tenant can forge. A user who may not read it gets the default."""
        if HOME_VARIABLE in os.environ:
            return self.client.home
        binding = if_allowed(lambda: self.client.get(CLUSTER_ROLE_BINDING, SIDECAR_NAME))
        subjects = (binding or {}).get("subjects", ())
        return next((s["namespace"] for s in subjects if "namespace" in s), self.client.home)

    def about(self, scope: Scope) -> "Cluster":
        return Cluster(scope, self.client)

    def names(self, kind: Kind, namespace: str | None = None, name: str | None = None) -> list[Subject] | None:
        documents = self.client.items(kind, namespace, True, fieldSelector=name and f"metadata.name={name}")
        with self.explaining():
            found = if_allowed(lambda: [document["metadata"] for document in islice(documents, _MAX_NAMES)])
        return None if found is None else [Subject(kind.name, one["name"], one.get("namespace")) for one in found]

    def collect(self, queries: Sequence[Query[Any]]) -> list[Reading[Any]]:
        with self.explaining():
            return collect_in_scope(self._collector, queries, self._scope)

    def pods(self) -> list[Pod] | None:
        scope = self._scope
        if scope.pod:
            with self.explaining():
                return if_allowed(lambda: list(map(pod_of, self._pod_documents())))
        [listed] = self.collect([ListAll(POD, self.namespace, parse_selector(scope.selector or ""), scope.node)])
        return value_or(listed, None)

    def _usages_with_conditions(self, **query: object) -> list[PodUsage]:
        named = f"metadata.name={self._scope.pod}" if self._scope.pod else None
        texts = map(bytes, self.client.raw_items(POD_USAGE, self.namespace, fieldSelector=named, **query))
        # Most have no condition, and are not worth decoding.
        return [
            msgspec.json.decode(text, type=PodUsage)
            for text in texts
            if any(field in text for field in _TROUBLE_FIELDS)
        ]

    def _cached_usages_with_conditions(self) -> list[PodUsage]:
        """The API server's cache is five times faster than its store, but answers 429 while it is being filled."""
        try:
            return self._usages_with_conditions(resourceVersion="0")
        except ApiError as error:
            if error.status != 429:
                raise
            return self._usages_with_conditions()

    def flagged(self) -> dict[str, UsageStatus]:
        try:
            usages = self._cached_usages_with_conditions()
        except (ApiError, msgspec.ValidationError) as error:
            if not isinstance(error, ApiError) or error.status not in (403, 404):  # stuck() tells of both
                self.notices.append(f"The pods' conditions could not be read: {first_line(error)}")
            return {}
        return flagged_by_uid(usage for usage in usages if _is_fresh(usage, self.now()))

    def objects(self) -> ApiReader:
        return self._objects

    def health(self) -> HealthReader:
        return HealthReader(self.client, self.home)

    def _explain_error(self, error: ApiError, role: str) -> str:
        reason = first_line(error).rstrip(".")
        if error.status == 0:
            return f"cannot reach the cluster at {self.client.server} ({reason}): check KUBECONFIG and --context"
        if error.status == 401:
            return "the cluster rejected your credentials: log in again"
        if error.status == 403 and "cannot impersonate" in reason:
            return f"access denied ({reason})"
        if error.status == 403:
            return f"access denied ({reason}): ask for the role {role}"
        if error.status == 404:
            # The API server quotes the name of a missing object. With no name, the resource itself is missing.
            return reason if '"' in reason else f"podthaw is not installed in this cluster: {_INSTALL}"
        return f"the API server answered {error.status}: {reason}"

    @contextmanager
    def explaining(self, role: str = "view") -> Iterator[None]:
        """Turns the API server's refusal into one line that says what to do."""
        try:
            yield
        except ApiError as error:
            lacks_namespace = error.status == 404 and str(error).startswith('namespaces "')
            raise (NotFound if lacks_namespace else UnusableInput)(self._explain_error(error, role)) from error
        except msgspec.ValidationError as error:
            raise UnusableInput(f"the cluster holds an object that this podthaw cannot read: {error}") from error

    def lacks_podthaw(self) -> bool:
        """Asks discovery, which every user may read. A list would be refused before it is found not to exist."""
        with self.explaining():
            try:
                self.client.request("GET", f"/apis/{POD_USAGE.api_version}")
            except ApiError as error:
                if error.status not in (403, 404):
                    raise
                return error.status == 404
        return False

    def now(self) -> float:
        return self.client.now()

    def estimated_now(self) -> float:
        return self.now()

    def troubles(self, nodes: Collection[str | None]) -> list[str]:
        """Why an answer may be missing: what is wrong with the operator and with these nodes' sidecars, if readable."""
        named = set(filter(None, nodes))
        only_node = next(iter(named)) if len(named) == 1 else None
        try:
            reader = self.health()
            components = [reader.operator(), *reader.sidecars(only_node)]
        except (ApiError, msgspec.ValidationError):
            return []
        unwell = [s for s in components if s.state in (Health.DEGRADED, Health.STARTING) and s.node in (None, *named)]
        troubles = [describe_component(status) for status in unwell[:_MAX_TROUBLES]]
        if len(unwell) > _MAX_TROUBLES:
            others = count(len(unwell) - _MAX_TROUBLES, "node")
            troubles.append(f"More is wrong with podthaw on {others}: run podthaw status.")
        return troubles

    def _notify_of_troubles(self, nodes: Collection[str | None]) -> None:
        if nodes:
            self.notices += [trouble for trouble in self.troubles(nodes) if trouble not in self.notices]

    def _pod_documents(self, metadata_only: bool = False) -> Iterator[Json]:
        scope = self._scope
        terms = [
            f"{field}={value}"
            for field, value in (("metadata.name", scope.pod), ("spec.nodeName", scope.node))
            if value
        ]
        return self.client.items(
            POD, self.namespace, metadata_only, labelSelector=scope.selector, fieldSelector=",".join(terms) or None
        )

    def pod_names(self) -> list[str]:
        with self.explaining():
            return [document["metadata"]["name"] for document in self._pod_documents(metadata_only=True)]

    def oom_killed(self, since: float | None = None) -> list[tuple[str | None, str]]:
        with self.explaining():
            return [
                (pod.metadata.namespace, pod.metadata.name)
                for pod in map(pod_of, self._pod_documents())
                if was_oom_killed(pod, since)
            ]

    def sidecars(self) -> dict[str, str]:
        return running_sidecars(self.client, self.home)

    def _published_usages(self) -> dict[str, PodUsage]:
        named = f"metadata.name={self._scope.pod}" if self._scope.pod else None
        documents = self.client.items(POD_USAGE, self.namespace, fieldSelector=named)
        usages = [from_json(document, PodUsage) for document in documents]
        for usage in usages:
            usage.diagnosis = usage.diagnosis and as_of_now(usage.diagnosis, self.now())
        return {usage.spec.pod_uid: usage for usage in usages}

    def finished(self, since: float) -> list[PodUsage]:
        with self.explaining():
            pods = [pod for pod in map(pod_of, self._pod_documents()) if has_finished_since(pod, since)]
            published = self._published_usages() if pods else {}
        final = {uid: usage for uid, usage in published.items() if usage.status.finished_at}
        return [
            _with_diagnosis(final.get(pod.metadata.uid) or unmeasured_usage(pod), published.get(pod.metadata.uid))
            for pod in pods
        ]

    def _node_usages(self) -> list[NodeUsage] | None:
        """None if the user may not list them."""
        named = f"metadata.name={self._scope.node}" if self._scope.node else None
        documents = self._list(NODE_USAGE, fields=named)
        return None if documents is None else [from_json(document, NodeUsage) for document in documents]

    def _ask_nodes(self, spec: HistorySpec, nodes: Collection[str], timeout: float) -> HistoryResult:
        return request_history(self.client, spec, self.namespace, self.home, nodes, timeout)

    def unsampled(self) -> list[PodUsage]:
        return []

    def leaks(self, answers: HistoryResult) -> list[Leak]:
        return answers.record.leaks if answers.record else []

    def past(self, spec: HistorySpec, timeout: float | None = None) -> HistoryResult:
        with self.explaining():
            return ClusterHistory(self.client, self._scope, self.namespace, self.home, timeout).ask(
                spec, self._node_usages
            )

    def usages(self) -> list[PodUsage]:
        """One for each running pod. Where none is published, or it may be out of date, the node's sidecar is asked."""
        with self.explaining():
            published = self._published_usages()
            self.listed_pods = list(map(pod_of, self._pod_documents()))
            pods = [pod for pod in self.listed_pods if pod.spec.node_name and not pod.finished]
            if self._scope.pod and not pods:
                raise NoSuchPod(f"no pod {self._scope.pod} runs {self.where}; podthaw history shows one that has ended")
            return self._usages_of(pods, published)

    def _usages_of(self, pods: list[Pod], published: dict[str, PodUsage]) -> list[PodUsage]:
        known = {uid: usage for uid, usage in published.items() if usage.status.sampled_at}
        self.notices += self._refresher.renew(known, pods, self._scope.pod, self.now())
        now = self.now()
        self._notify_of_troubles({p.spec.node_name for p in pods if not _is_fresh(known.get(p.metadata.uid), now)})
        return [
            _with_diagnosis(known.get(pod.metadata.uid) or unmeasured_usage(pod), published.get(pod.metadata.uid))
            for pod in pods
        ]

    def nodes(self, with_checks: bool = True) -> list[NodeUsage]:
        with self.explaining():
            return self._node_usages() or []

    def _list(self, kind: Kind, namespace: str | None = None, fields: str | None = None) -> list[Json] | None:
        """None if the user may not list them."""
        return if_allowed(lambda: list(self.client.items(kind, namespace, fieldSelector=fields)))

    def _moved_snapshots(self) -> list[Json]:
        if self.namespace in (None, self.home):
            return []
        return self._list(SNAPSHOT, self.home) or []

    def snapshots(self, moved: bool = False) -> list[PodSnapshot]:
        with self.explaining():
            documents = list(self.client.items(SNAPSHOT, self.namespace))
            if moved:
                documents += self._moved_snapshots()
            found = fold((from_json(document, PodSnapshot) for document in documents), self.home)
            selected = None
            if self._scope.selector:
                pods = [pod["metadata"] for pod in self._pod_documents(metadata_only=True)]
                selected = {pod["uid"] for pod in pods} | {f"{pod['namespace']}/{pod['name']}" for pod in pods}
        return snapshots_in_scope(found, self._scope, self.namespace, selected)

    def _all_records(self) -> list[StuckPod]:
        try:
            documents = self.client.items(STUCK_POD, labelSelector=None if self._scope.pod else UNRESOLVED)
            return list(map(stuck_pod_of, documents))
        except ApiError as error:
            if error.status not in (403, 404):
                raise
            self.is_team = error.status == 403
            self.notices.append(LIMITED_VIEW if self.is_team else NOT_INSTALLED)
            return []

    def _records_in_scope(self) -> list[StuckPod]:
        scope = self._scope
        return [
            _never_safe_if_stale(record, self.now())
            for record in self._all_records()
            if self.namespace in (None, record.spec.namespace)
            and scope.node in (None, record.spec.node_name)
            and scope.pod in (None, record.spec.pod_name)
        ]

    def kubelet_waits(self, node: str) -> dict[str, int]:
        """By pod UID, how long the node's sidecar last said that a live kubelet has known of the deletion."""
        return {
            record.spec.pod_uid: evidence.kubelet_waited_seconds
            for record in self._all_records()
            if record.spec.node_name == node
            and (evidence := record.status.evidence)
            and evidence.kubelet_waited_seconds is not None
        }

    def _diagnose(self, pod: Pod, bundle: Bundle) -> StuckPod:
        bundle.collect_pod(self._objects, pod)
        bundle.now = self.now()
        examination = examine(case_of(pod.metadata.uid, bundle))
        record = as_stuck_pod(examination)
        return with_team_steps(record, examination) if self.is_team else record

    def _published_records(self) -> dict[str, StuckPod]:
        """The diagnoses that the operator has put in the pods' own namespaces, by the pod's UID."""
        usages = if_allowed(self._published_usages) or {}
        return {uid: published_record(usage, usage.diagnosis) for uid, usage in usages.items() if usage.diagnosis}

    def harm_done_to(self, pod: Pod) -> list[str]:
        fields = f"involvedObject.uid={pod.metadata.uid},reason={BROKEN_BY_RELEASE}"
        with self.explaining():
            events = self._list(EVENT, pod.metadata.namespace, fields)
        if events is None:
            self.notices.append(
                "You may not list Events, which would tell if another pod's remedy has broken this one."
            )
        return [event.get("message", "") for event in events or ()]

    def _pod_metadata(self, pods: list[Pod] | None) -> list[Metadata]:
        if pods is not None:
            return [pod.metadata for pod in pods]
        return [from_json(document["metadata"], Metadata) for document in self._pod_documents(metadata_only=True)]

    def stuck(self, pods: list[Pod] | None = None) -> list[StuckPod]:
        """Each pod's StuckPod where there is one, and otherwise a diagnosis from what the API alone says."""
        bundle = Bundle()
        with self.explaining():
            in_scope = self._pod_metadata(pods)
            terminating = [(found, found.deletion_timestamp) for found in in_scope if found.deletion_timestamp]
            records = self._records_in_scope()
            by_uid = {r.spec.pod_uid: r for r in records if r.status.diagnosis and r.status.phase != Phase.RESOLVED}
            if self.is_team and terminating:
                by_uid = self._published_records()
            items = [record for record in records if record.status.phase == Phase.ORPHANED and not self._scope.selector]
            for metadata, deadline in terminating:
                overdue = self.now() - deadline.timestamp()
                if record := by_uid.get(metadata.uid):
                    items.append(record)
                elif overdue >= (0 if self._scope.pod else STUCK_AFTER_SECONDS) and (
                    document := self.client.get(POD, metadata.name, metadata.namespace)
                ):
                    items.append(self._diagnose(pod_of(document), bundle))
        self._notify_of_troubles({item.spec.node_name for item in items if _lacks_evidence(item, self.now())})
        listed = {item.spec.pod_uid for item in items}
        if not self._scope.pod:
            self.notices += not_yet_stuck_notices(sum(metadata.uid not in listed for metadata, _ in terminating))
        if self._scope.pod and not in_scope and not items:
            return [self._last_record_of_gone_pod(records)]
        return items

    def _last_record_of_gone_pod(self, records: list[StuckPod]) -> StuckPod:
        if records:
            return max(records, key=lambda record: record.metadata.creation_timestamp or "")
        no_record = "you may not read the records of pods that are gone" if self.is_team else "no record of one"
        raise NotFound(f"there is no pod {self._scope.pod} {self.where}, and {no_record}")
