"""StuckPods and PodReleases in the cluster. The role podthaw-release is enough for all of it."""

from contextlib import AbstractContextManager
from functools import cached_property

from msgspec.structs import replace

from podthaw.api.kinds import RELEASE, STUCK_POD
from podthaw.api.record import UNRESOLVED, fit_name
from podthaw.api.release import PodRelease, ReleaseSpec, release_of
from podthaw.api.stuck import ClaimFate, Phase, RemedyRecord, StuckPod, new_id, stuck_pod_of
from podthaw.bundle.from_api import ApiReader, read_pod
from podthaw.bundle.related import RelatedObjects
from podthaw.errors import UnusableInput
from podthaw.kube.client import ApiError
from podthaw.remedy.approval import reach_of
from podthaw_cli.backends.cluster import Cluster
from podthaw_cli.proposals import PodRemedy, Proposal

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

    def create(self, record: StuckPod, remedy: RemedyRecord, dry_run: bool) -> PodRelease:
        """The PodRelease names the remedy and its reach as they were shown, however long the user took to answer."""
        with self._explaining():
            name, uid = record.metadata.name, record.spec.pod_uid
            spec = ReleaseSpec(
                name, uid, remedy.action, remedy.target, dry_run, self._user, reach_of(remedy), remedy.id
            )
            document = RELEASE.document({"name": fit_name(name, new_id()[:5])}, spec=spec)
            return release_of(self._client.request("POST", RELEASE.path(), document))

    def release(self, known: PodRelease) -> PodRelease:
        with self._explaining():
            if (document := self._client.get(RELEASE, known.metadata.name)) is None:
                raise UnusableInput(f"the PodRelease {known.metadata.name} was deleted")
            return release_of(document)

    def withdraw(self, release: PodRelease) -> None:
        with self._explaining():
            self._client.delete(RELEASE, release.metadata.name, None, release.metadata.uid)
