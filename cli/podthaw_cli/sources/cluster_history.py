"""Asks a cluster for its past: chooses the nodes to wait for, and finds out where pods ran.

The role podthaw-history is enough for this. Whatever else the user may read makes it quicker or more exact.
"""

from collections.abc import Callable

from msgspec.structs import replace

from podthaw.api.history import HistorySpec
from podthaw.api.kinds import EVENT, POD
from podthaw.api.pods import pod_of
from podthaw.api.record import SIDECAR_SELECTOR
from podthaw.api.usage import NodeUsage
from podthaw.kube.client import Client
from podthaw.kube.rights import if_allowed
from podthaw.rules.history.placements import Placement
from podthaw.rules.usage.freshness import is_stale
from podthaw_cli.scope import Scope
from podthaw_cli.sources import witnesses
from podthaw_cli.sources.asking import PATIENCE_SECONDS, ask
from podthaw_cli.sources.past import Answers, selected

_EVENTS_KEPT_SECONDS = 6 * 3600  # an hour by default, and three on OpenShift


def running_sidecars(client: Client, home: str) -> dict[str, str]:
    """The name of the running sidecar pod, by node."""
    pods = client.items(POD, home, labelSelector=SIDECAR_SELECTOR, fieldSelector="status.phase=Running")
    return {pod["spec"]["nodeName"]: pod["metadata"]["name"] for pod in pods}


class ClusterHistory:
    def __init__(self, client: Client, scope: Scope, namespace: str | None, home: str) -> None:
        self._client, self._scope, self._namespace, self._home = client, scope, namespace, home

    def ask(self, spec: HistorySpec, node_usages: Callable[[], list[NodeUsage] | None]) -> Answers:
        node = self._scope.node or if_allowed(lambda: self._only_node(spec))
        # Before the request, so that a pod which is deleted meanwhile is in this list or in the operator's answer.
        existing = if_allowed(self._existing_pods) if spec.placements else None
        if node:
            named = replace(spec, node_names=[node])
            answers = ask(self._client, named, self._namespace, self._home, [node], PATIENCE_SECONDS)
        else:
            answers = self._ask_all(spec, node_usages(), {pod.node for pod in (existing or {}).values()})
        selected(answers, self._scope)
        if spec.placements:
            answers.placed = [
                pod
                for pod in self._placed(answers, existing)
                if node in (None, pod.node) and (pod.name is None or spec.pod_name in (None, pod.name))
            ]
        return answers

    def _only_node(self, spec: HistorySpec) -> str | None:
        """That of the pod which is asked about, unless an earlier pod of its name can have run on another."""
        if not (spec.pod_name and self._namespace and spec.since):
            return None
        document = self._client.get(POD, spec.pod_name, self._namespace)
        if document is None:
            return None
        metadata, pod = document["metadata"], pod_of(document)
        has_a_random_name = "generateName" in metadata and not (pod.workload or "").startswith("StatefulSet/")
        return pod.spec.node_name if has_a_random_name or metadata["creationTimestamp"] <= spec.since else None

    def _ask_all(self, spec: HistorySpec, usages: list[NodeUsage] | None, with_pods: set[str]) -> Answers:
        now = self._client.now()
        dead = {usage.metadata.name for usage in usages or () if is_stale(usage.status, now)}
        awaited = None if usages is None else {usage.metadata.name for usage in usages} - dead
        if awaited is not None and (unreported := with_pods - awaited - dead):
            # A sidecar answers before it has written its first NodeUsage.
            awaited |= unreported.intersection(if_allowed(lambda: running_sidecars(self._client, self._home)) or ())
        answers = ask(self._client, spec, self._namespace, self._home, awaited, PATIENCE_SECONDS)
        answers.silent += sorted(dead - {report.node for report in answers.reports})
        if not (answers.reports or answers.silent) and answers.more_silent == 0:
            answers.more_silent = None
        return answers

    def _existing_pods(self) -> dict[str, Placement]:
        scope = self._scope
        terms = [
            f"{key}={value}" for key, value in (("metadata.name", scope.pod), ("spec.nodeName", scope.node)) if value
        ]
        documents = self._client.items(
            POD, self._namespace, labelSelector=scope.selector, fieldSelector=",".join(terms) or None
        )
        return witnesses.from_pods(map(pod_of, documents), self._client.now())

    def _gone_before(self, installed_at: int) -> list[Placement]:
        """Only the kubelets' Events tell of the pods that came and went before podthaw was installed."""
        existing = {pod["metadata"]["uid"] for pod in self._client.items(POD, self._namespace, metadata_only=True)}
        events = self._client.items(EVENT, self._namespace, fieldSelector="involvedObject.kind=Pod")
        return list(witnesses.from_events(events, existing, installed_at))

    def _placed(self, answers: Answers, existing: dict[str, Placement] | None) -> list[Placement]:
        placed = [*(existing or {}).values(), *witnesses.from_history(answers.reports, existing or {})]
        if record := answers.record:
            # The operator knows no labels, and not whether a pod has started. So the pods' own objects come first.
            placed += [item for item in record.items if existing is None or item.until is not None]
            if self._client.now() - record.began_at < _EVENTS_KEPT_SECONDS:
                placed += if_allowed(lambda: self._gone_before(record.began_at)) or []
        return placed
