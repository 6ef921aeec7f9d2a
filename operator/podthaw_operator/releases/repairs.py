"""Steps the PodReleases that name a node: repairs of a daemon or of a running pod.

They have no StuckPod. The operator makes the checks that need the whole cluster, and sets `status.requestedAt`. The
sidecar then checks for itself, acts, and writes `status.actions`, from which the operator ends the release. This runs in
the work queue's thread, so that repairs and stuck pods share one rate limit.
"""

import time

from podthaw.api.kinds import RELEASE
from podthaw.api.record import Json
from podthaw.api.release import PodRelease, ReleasePhase, ReleaseStatus, release_of
from podthaw.bundle.repair_subject import read_repair_subject
from podthaw.explain.terminating.team import requester_for
from podthaw.kube.client import ApiError
from podthaw.kube.events import post_event
from podthaw.kube.watch import log_object_errors
from podthaw.remedy.approval import repair_objection
from podthaw.remedy.catalog import ACTIONS
from podthaw.remedy.policy import ActionLimiter, is_dry_run
from podthaw_operator.context import OperatorContext
from podthaw_operator.releases.lifecycle import repair_status
from podthaw_operator.releases.status import asked_by, outcome_of, read_unfinished, write_status

_RECHECK_SECONDS = 5  # no event marks the end of a pause, a rate limit or a deadline


class RepairReleases:
    def __init__(self, context: OperatorContext, limiter: ActionLimiter) -> None:
        self._context = context
        self._client = context.client
        self._limiter = limiter
        self._stepped: dict[str, tuple[str | None, float]] = {}  # by UID: the resourceVersion, and when
        self._counted_earlier_ones = False

    def step(self) -> None:
        if not self._counted_earlier_ones and self._context.releases.listed:
            self._count_earlier_ones()
        repairs = sorted((r for r in self._context.releases.values() if r.is_repair), key=lambda r: r.created_at)
        self._stepped = {r.action_id: self._stepped[r.action_id] for r in repairs if r.action_id in self._stepped}
        for cached in repairs:
            version, at = self._stepped.get(cached.action_id, (None, 0))
            is_due = version != cached.metadata.resource_version or time.monotonic() > at + _RECHECK_SECONDS
            if is_due and self._context.leading:
                self._stepped[cached.action_id] = cached.metadata.resource_version, time.monotonic()
                with log_object_errors(f"Tending the PodRelease {cached.metadata.name}"):
                    if release := read_unfinished(self._client, cached):
                        self._advance(release)

    def _count_earlier_ones(self) -> None:
        """Counts an earlier leader's repairs against the rate limit."""
        for release in [release_of(document) for document in self._client.items(RELEASE)]:
            if release.status.requested_at:
                age = release.status.seconds_since_request(self._client.now())
                dry_run = release.spec.dry_run or any(map(is_dry_run, release.status.actions))
                self._limiter.record(time.monotonic() - age, release.spec.node_name, dry_run)
        self._counted_earlier_ones = True

    def _advance(self, release: PodRelease) -> None:
        spec = release.spec
        config = self._context.config.remediation
        dry_run = spec.dry_run or config.mode == "DryRun"
        subject = read_repair_subject(self._client, spec)
        status = repair_status(
            release,
            self._client.now(),
            repair_objection(spec, subject, config),
            self._context.nodes_healthy,
            self._limiter.allows(time.monotonic(), spec.node_name, config, dry_run),
        )
        is_new_request = status.requested_at != release.status.requested_at
        # The Event comes first: whoever asked may delete the PodRelease, and their name must stay on record.
        if subject and spec.action and (status.finished or (is_new_request and not dry_run)):
            self._post_event(subject.reference, release, status)
        if is_new_request:
            self._limiter.record(time.monotonic(), spec.node_name, dry_run)
        try:
            write_status(self._client, release, status)
        except ApiError as error:
            if error.status != 409:  # the sidecar has just written its outcome, which brings the next step
                raise

    def _post_event(self, subject: Json, release: PodRelease, status: ReleaseStatus) -> None:
        """A pod's team reads the Event on the pod, so that one has no details."""
        spec = release.spec
        action = spec.action if spec.action in ACTIONS else "Unknown"
        outcome = outcome_of(spec, status) if status.finished else "Approved"
        if spec.pod_name:
            news = f"has the outcome {outcome}" if status.finished else "was approved for this pod, which is kept"
            message = f"podthaw's action {action} {news}. {asked_by(requester_for(spec.namespace, spec.requested_by))}"
        else:
            message = f"{asked_by(spec.requested_by)} {action} of {spec.target}: {status.detail}"
        failed = status.phase in (ReleasePhase.FAILED, ReleasePhase.REFUSED)
        try:
            post_event(self._client, subject, release.action_id, f"{action}{outcome}", message, failed)
        except ApiError as error:
            if error.status not in (429, 500):  # an API server that will not take Events must not hold up the work
                raise
