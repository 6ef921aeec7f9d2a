"""StuckPods and PodReleases in the cluster. The role podthaw-release is enough for all of it."""

import time
from contextlib import AbstractContextManager, suppress
from functools import cached_property

from msgspec.structs import replace

from podthaw.api.kinds import NODE, NODE_USAGE, POD, POD_USAGE, RELEASE, STUCK_POD
from podthaw.api.record import NODE_LABEL, UNRESOLVED, Json, fit_name, node_label
from podthaw.api.release import Offer, PodRelease, ReleaseSpec, release_of
from podthaw.api.stuck import ClaimFate, Phase, RemedyRecord, StuckPod, new_id, stuck_pod_of
from podthaw.bundle.from_api import ApiReader, read_pod
from podthaw.bundle.related import RelatedObjects
from podthaw.errors import UnusableInput
from podthaw.kube.client import ApiError, if_allowed
from podthaw.kube.pods import pod_of
from podthaw.remedy.approval import reach_of
from podthaw_cli.backends.cluster import Cluster
from podthaw_cli.proposals import PodRemedy, Proposal

POLL_SECONDS = 0.5
_MAX_OFFER_SECONDS = 90
_WHO_AM_I = "/apis/authentication.k8s.io/v1/selfsubjectreviews"


class Releases:
    def __init__(self, cluster: Cluster) -> None:
        self.cluster = cluster
        self._client = cluster.client

    def _explaining(self) -> AbstractContextManager[None]:
        return self.cluster.explaining("podthaw-release")

    @cached_property
    def _user(self) -> str:
        review = {"apiVersion": "authentication.k8s.io/v1", "kind": "SelfSubjectReview"}
        return str(self._client.request("POST", _WHO_AM_I, review)["status"]["userInfo"]["username"])

    def open_records(self) -> list[StuckPod]:
        with self._explaining():
            records = map(stuck_pod_of, self._client.items(STUCK_POD, labelSelector=UNRESOLVED))
            return [record for record in records if record.status.phase != Phase.RESOLVED]

    def record(self, known: StuckPod) -> StuckPod | None:
        with self._explaining():
            document = self._client.get(STUCK_POD, known.metadata.name)
            return stuck_pod_of(document) if document else None

    def with_current_claims(self, proposal: Proposal) -> Proposal:
        """Reads the pods' claims again if the user may, since a StuckPod can be a minute behind on a deleted one."""
        try:
            return Proposal([PodRemedy(self._reread_claims(record), remedy) for record, remedy in proposal.members])
        except ApiError:  # the role podthaw-release alone cannot read pods, so the StuckPod's claims are shown
            return proposal

    def _reread_claims(self, record: StuckPod) -> StuckPod:
        pod = read_pod(self._client, record.spec)
        diagnosis = record.status.diagnosis
        if pod is None or diagnosis is None:
            return record
        claims = {claim.name: claim for claim in diagnosis.deleted_claims}
        for claim in RelatedObjects(pod, ApiReader(self._client)).deleted_claims():
            if claim.reason != ClaimFate.UNREAD and (claim.reclaim_policy or claim.name not in claims):
                claims[claim.name] = claim
        diagnosis = replace(diagnosis, deleted_claims=list(claims.values()))
        return replace(record, status=replace(record.status, diagnosis=diagnosis))

    def node_to_repair(self, name: str) -> ReleaseSpec | None:
        """None if there is no such node. The role podthaw-release reads only its NodeUsage."""
        with self._explaining():
            found = if_allowed(lambda: self._client.get(NODE, name)) or self._client.get(NODE_USAGE, name)
            return ReleaseSpec(node_name=name) if found else None

    def pod_to_repair(self, namespace: str, name: str) -> ReleaseSpec | None:
        """None unless such a pod is on a node, and not being deleted. The role podthaw-release reads only its PodUsage."""
        with self._explaining():
            if document := if_allowed(lambda: self._client.get(POD, name, namespace)):
                pod = pod_of(document)
                uid, node = pod.metadata.uid, pod.spec.node_name if pod.deadline is None else None
            elif usage := if_allowed(lambda: self._client.get(POD_USAGE, name, namespace)):
                uid, node = usage["spec"]["podUID"], usage["spec"].get("nodeName")
            else:
                return None
            return ReleaseSpec(pod_uid=uid, node_name=node, namespace=namespace, pod_name=name) if node else None

    def offer(self, subject: ReleaseSpec, timeout: float) -> Offer:
        """Asks the node what is wrong and what is on offer, with a PodRelease that has no action and is deleted again."""
        seconds = min(timeout, _MAX_OFFER_SECONDS)
        deadline = time.monotonic() + seconds
        question = self._post(subject)
        try:
            while (offer := self.release(question).status.offer) is None:
                if time.monotonic() > deadline:
                    silence = f"podthaw's sidecar on {subject.node_name} gave no answer in {seconds:.0f} s."
                    why = self.cluster.troubles([subject.node_name]) or ["The node may be down or cut off."]
                    raise UnusableInput(" ".join([silence, *why, "Nothing more can be done from here."]))
                time.sleep(POLL_SECONDS)
            return offer
        finally:
            with suppress(UnusableInput):  # it expires by itself too
                self.withdraw(question)

    def create(self, subject: ReleaseSpec, remedy: RemedyRecord, dry_run: bool) -> PodRelease:
        """The PodRelease names the remedy and its reach as they were shown, however long the user took to answer."""
        approved = replace(subject, action=remedy.action, target=remedy.target, dry_run=dry_run)
        return self._post(replace(approved, reach=reach_of(remedy), remedy_id=remedy.id))

    def _post(self, spec: ReleaseSpec) -> PodRelease:
        metadata: Json = {"name": fit_name(spec.subject.replace("/", "."), new_id()[:5])}
        if spec.node_name:
            metadata["labels"] = {NODE_LABEL: node_label(spec.node_name)}
        with self._explaining():
            document = RELEASE.document(metadata, spec=replace(spec, requested_by=self._user))
            return release_of(self._client.request("POST", RELEASE.path(), document))

    def release(self, known: PodRelease) -> PodRelease:
        with self._explaining():
            if (document := self._client.get(RELEASE, known.metadata.name)) is None:
                raise UnusableInput(f"the PodRelease {known.metadata.name} was deleted")
            return release_of(document)

    def withdraw(self, release: PodRelease) -> None:
        with self._explaining():
            self._client.delete(RELEASE, release.metadata.name, None, release.metadata.uid)
