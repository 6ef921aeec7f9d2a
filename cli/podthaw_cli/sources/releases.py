"""StuckPods and PodReleases in the cluster. The role podthaw-release is enough for all of it."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property

from podthaw.api.kinds import RELEASE, STUCK_POD
from podthaw.api.record import UNRESOLVED, fit_name
from podthaw.api.release import PodRelease, ReleaseSpec, release_of
from podthaw.api.stuck import Phase, Remedy, StuckPod, new_id, stuck_pod_of
from podthaw.errors import UnusableInput, first_line
from podthaw.kube.client import ApiError
from podthaw.rules.actions.approval import reach_of
from podthaw_cli.sources.cluster import Cluster

_WHO_AM_I = "/apis/authentication.k8s.io/v1/selfsubjectreviews"


class Releases:
    def __init__(self, cluster: Cluster) -> None:
        self.cluster, self._client = cluster, cluster.client

    @contextmanager
    def _explaining(self) -> Iterator[None]:
        with self.cluster.explaining():
            try:
                yield
            except ApiError as error:
                if error.status == 403 and "cannot impersonate" not in str(error):
                    reason = first_line(error).rstrip(".")
                    raise UnusableInput(f"access denied ({reason}): ask for the role podthaw-release") from error
                raise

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

    def create(self, record: StuckPod, remedy: Remedy, dry_run: bool) -> PodRelease:
        """It names the remedy and its reach as they were shown, however long the person then took to answer."""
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
