"""Watches the PodReleases that name this node: says what is on offer, and hands each repair to the remediator.

Both rest on evidence that is taken for that very PodRelease, and neither needs the kubelet or the runtime.
"""

import time
from collections.abc import Callable
from functools import partial

from podthaw.api.kinds import RELEASE
from podthaw.api.record import Json, to_json
from podthaw.api.release import Offer, PodRelease, ReleasePhase, ReleaseStatus, release_of
from podthaw.api.stuck import Evidence, Request
from podthaw.bundle.repair_subject import read_repair_subject
from podthaw.explain.node_health.offer import node_repairs
from podthaw.explain.repairs import Repairs, pod_repairs
from podthaw.kube.watch import WatchCache, log_object_errors
from podthaw.remedy.approval import why_not_repairable
from podthaw_sidecar.actions.runner import Job, OwnStatus, Remediator
from podthaw_sidecar.context import SidecarContext
from podthaw_sidecar.evidence import EvidenceCollector
from podthaw_sidecar.node_health.runner import NodeHealth

_NO_EVIDENCE = Evidence("", complete=False)
_CHECK_SECONDS = 20
_LATE_LEASE_SHARE = 0.4  # of its duration. The kubelet renews it after a quarter


class RepairReleases:
    def __init__(
        self,
        context: SidecarContext,
        observer: EvidenceCollector,
        remediator: Remediator,
        node_health: NodeHealth,
        wake: Callable[[], None],
    ) -> None:
        """It must run in the thread of the StuckPods, whose remediator it shares."""
        self._context = context
        self._client = context.client
        self._observer = observer
        self._remediator = remediator
        self._node_health = node_health
        self._wake = wake
        self._statuses: dict[str, OwnStatus] = {}  # by the UID of each release that has been taken up
        self.cache = WatchCache(
            context.client, RELEASE, self._if_open, lambda old, new: wake(), labelSelector=context.selector
        )

    def _if_open(self, document: Json) -> PodRelease | None:
        """The release, if it is the sidecar's turn: it is a question, or the operator has let the node go ahead."""
        release = release_of(document)
        is_due = not release.spec.action or release.status.requested_at is not None
        return release if release.spec.node_name == self._context.node and is_due and not release.finished else None

    def step(self) -> None:
        """Takes up one release, an approved one first, so that stuck pods get their turn in between."""
        releases = self.cache.values()
        self._statuses = {r.action_id: self._statuses[r.action_id] for r in releases if r.action_id in self._statuses}
        if waiting := [release for release in releases if release.action_id not in self._statuses]:
            self._take_up(min(waiting, key=lambda release: (not release.spec.action, release.created_at)))
            self._wake()
        for status in self._statuses.values():
            if status.unsaved:
                status.save()

    def _take_up(self, cached: PodRelease) -> None:
        # The watch may not show yet what an earlier sidecar wrote.
        document = self._client.get(RELEASE, cached.metadata.name)
        release = self._if_open(document) if document and document["metadata"]["uid"] == cached.action_id else None
        actions = release.status.actions if release else []
        status = OwnStatus(self._context, RELEASE, cached.metadata, actions)
        try:
            if release and actions:
                self._remediator.close_interrupted(release.spec.pod_uid, status)
            elif release and release.spec.action:
                self._repair(release, status)
            elif release:
                self._answer(release)
        except Exception:
            if status.actions:  # otherwise nothing was begun, and it can be taken up again
                self._statuses[cached.action_id] = status
            raise
        self._statuses[cached.action_id] = status

    def _look(self, release: PodRelease) -> tuple[Repairs, Evidence]:
        subject = read_repair_subject(self._client, release.spec)
        if why := why_not_repairable(subject):
            return Repairs(Offer(why)), _NO_EVIDENCE
        if subject is None or subject.pod is None:
            return self._look_at_daemons(), _NO_EVIDENCE
        evidence = self._observer.observe({release.spec.pod_uid})[release.spec.pod_uid]
        return pod_repairs(subject.pod, evidence), evidence

    def _look_at_daemons(self) -> Repairs:
        facts = self._node_health.check_now("daemons", _CHECK_SECONDS)
        scene = self._node_health.scene()
        lease = scene.kubelet_lease()  # which is dated by this node's clock
        is_late = lease is not None and time.time() - lease.renewed_at > _LATE_LEASE_SHARE * lease.seconds
        return node_repairs(facts, scene, is_late)

    def _answer(self, release: PodRelease) -> None:
        offer = self._look(release)[0].offer
        status = ReleaseStatus(ReleasePhase.SUCCEEDED, offer.summary, offer=offer)
        with log_object_errors(f"Answering the PodRelease {release.metadata.name}"):
            self._context.write_status(RELEASE, to_json(release.metadata), to_json(status))

    def _repair(self, release: PodRelease, status: OwnStatus) -> None:
        spec = release.spec
        repairs, evidence = self._look(release)
        request = Request(
            release.action_id, spec.action, spec.dry_run, evidence.id, "", spec.target, release.metadata.name
        )
        check = partial(self._remediator.checks.check_repair, request, repairs, evidence)
        self._remediator.run([Job(request, check, status)], time.monotonic())
