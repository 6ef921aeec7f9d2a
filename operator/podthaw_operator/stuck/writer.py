"""MERGED"""

import logging
import time

from msgspec.structs import replace

from podthaw.api.kinds import POD, POD_USAGE, STUCK_POD
from podthaw.api.record import NODE_LABEL, Json, format_time, node_label, parse_time, to_json
from podthaw.api.stuck import ActionRecord, Outcome, Phase, Request, StuckPod, StuckStatus, stuck_pod_of
from podthaw.api.usage import TeamDiagnosis
from podthaw.explain.terminating.team import requester_for
from podthaw.kube.client import ApiError, Client
from podthaw.kube.events import post_event
from podthaw.kube.pods import Pod, new_pod_usage
from podthaw.remedy.catalog import ACTIONS, operators_part, sidecars_part
from podthaw_operator import metrics
from podthaw_operator.releases.status import asked_by, tell_bystanders

# MERGED: Writes the operator's part of one StuckPod, and the Events that go with it.

_NEWS_SECONDS = 1800  # Events expire after an hour, and a restart must not post them anew


class RecordWriter:
    """Holds the record as the API server last returned it."""

    def __init__(self, client: Client, document: Json, posted: set[str]) -> None:
        self._client, self._posted = client, posted
        self.record: StuckPod = stuck_pod_of(document)
        self.missed_news = False  # the sidecar wrote meanwhile
        self.owes_events = False
        self.owes_bystanders = False

    def _written(self, document: Json) -> None:
        before, self.record = self.record.status, stuck_pod_of(document)
        self.missed_news |= sidecars_part(before) != sidecars_part(self.record.status)

    def save(self, status: StuckStatus) -> None:
        if status != operators_part(self.record.status):
            metadata = {"name": self.record.metadata.name, "uid": self.record.metadata.uid}
            self._written(self._client.apply(STUCK_POD, STUCK_POD.document(metadata, status=status), "status"))

    def _patch_spec(self, spec: Json) -> None:
        node = self.record.spec.node_name
        # The label is how the node's sidecar finds the record, so one that was removed is put back.
        metadata = {"uid": self.record.metadata.uid, "labels": {NODE_LABEL: node and node_label(node)}}
        self._written(
            self._client.merge(STUCK_POD, self.record.metadata.name, None, {"metadata": metadata, "spec": spec})
        )

    def ask(self, probe_id: str) -> None:
        self._patch_spec({"probeID": probe_id})

    def request(self, request: Request | None) -> None:
        self._patch_spec({"request": request and to_json(request)})

    def announce(self, told: TeamDiagnosis | None = None) -> None:
        """Each cause, outcome and orphaning gets one Event on the pod and one on the record. Each bystander gets one too.

        The pod's team reads the Event on the pod, so that one has `told` in place of the full summary, and no details.
        """
        self.owes_bystanders = not tell_bystanders(self._client, self.record, self._posted)
        self.owes_events = self.owes_bystanders
        try:
            self._post_all(told)
        except ApiError as error:
            if error.status not in (429, 500):  # an API server that will not take Events must not hold up the work
                raise
            self.owes_events = True

    def _post_all(self, told: TeamDiagnosis | None) -> None:
        status, diagnosis = self.record.status, self.record.status.diagnosis
        if diagnosis and told and status.phase != Phase.RESOLVED:
            reason, cause = "Orphaned" if status.phase == Phase.ORPHANED else "StuckTerminating", diagnosis.cause
            self._post(f"{reason}/{cause}", reason, f"{cause}: {diagnosis.summary}", f"{cause}: {told.summary}", True)
        for action in status.actions:
            if action.outcome != Outcome.STARTED and self._client.now() - parse_time(action.at) < _NEWS_SECONDS:
                self._post_outcome(action)

    def _post_outcome(self, action: ActionRecord) -> None:
        failed = action.outcome not in (Outcome.SUCCEEDED, Outcome.DRY_RUN)
        name = action.action if action.action in ACTIONS else "Unknown"  # a PodRelease can name anything
        message = action.detail
        for_the_team = f"podthaw's action {name} has the outcome {action.outcome}. The StuckPod has the details."
        if action.release:
            message += f" {asked_by(action.requested_by)}"
            for_the_team += f" {asked_by(requester_for(self.record.spec.namespace, action.requested_by))}"
        if self._post(action.id, f"{name}{action.outcome}", message, for_the_team, failed):
            metrics.ACTIONS.labels(name, action.outcome).inc()

    def _post(self, key: str, reason: str, message: str, for_the_team: str, warning: bool) -> bool:
        if key in self._posted:
            return False
        spec, metadata = self.record.spec, self.record.metadata
        if spec.namespace:
            pod = POD.reference(spec.pod_name, spec.pod_uid) | {"namespace": spec.namespace}
            post_event(self._client, pod, key, reason, for_the_team, warning)
        new = post_event(self._client, STUCK_POD.reference(metadata.name, metadata.uid), key, reason, message, warning)
        self._posted.add(key)
        return new


# MERGED: Keeps the team's diagnosis of one stuck pod in the field `diagnosis` of its PodUsage.
# MERGED:
# MERGED: A PodUsage is in the pod's namespace, lives as long as the pod, and cannot be written by `edit`. An Event expires, can
# MERGED: be forged by its readers, and cannot be created in a terminating namespace, where an existing PodUsage can still be patched.

log = logging.getLogger(__name__)

_RENEW_SECONDS = 240
_PROBES_PER_RENEWAL = 4  # at least, so that in a crowd renewals slow down with the probes and stay a small part of them
_VALID_RENEWALS = 2.5  # a renewal waits for the next probe, and one may fail


class TeamWriter:
    def __init__(self, client: Client) -> None:
        self._client = client
        self.latest: TeamDiagnosis | None = None
        self._due: TeamDiagnosis | None = None  # with its times, until it is written
        self._renew_at = float("-inf")

    @property
    def owes_a_write(self) -> bool:
        return self._due is not None

    def diagnosed(self, diagnosis: TeamDiagnosis, least_probe_interval: float) -> None:
        """Makes a write due if the diagnosis has changed, or the written one is getting old."""
        before, self.latest = self.latest, diagnosis
        changed = before is None or replace(before, evidence_sampled_at=diagnosis.evidence_sampled_at) != diagnosis
        if changed or self._due or time.monotonic() >= self._renew_at:
            now, interval = self._client.now(), max(_RENEW_SECONDS, _PROBES_PER_RENEWAL * least_probe_interval)
            valid_until = format_time(now + _VALID_RENEWALS * interval)
            self._due = replace(diagnosis, diagnosed_at=format_time(now), valid_until=valid_until)
            self._renew_at = time.monotonic() + interval

    def write(self, pod: Pod | None) -> None:
        """`pod` is None once it is gone. A refusal never holds up the work on the StuckPod."""
        if pod is None or self._due is None:
            self._due = None
            return
        try:
            if self._apply(pod, self._due):
                self._due = None
        except ApiError as error:
            if not error.may_be_about_one_object and error.status != 429:
                raise
            log.info("Cannot write the diagnosis to the PodUsage %s: %s", pod.full_name, error)
            if error.status == 403:  # a quota, a policy or a terminating namespace: try again at the next renewal
                self._due = None

    def _apply(self, pod: Pod, diagnosis: TeamDiagnosis) -> bool:
        """False if the sidecar has just created the PodUsage, or the name is still taken by that of an earlier pod."""
        client, name, namespace = self._client, pod.metadata.name, pod.metadata.namespace
        usage = client.get(POD_USAGE, name, namespace) or client.create(POD_USAGE, new_pod_usage(pod))
        if usage is None or usage["spec"]["podUID"] != pod.metadata.uid:
            return False
        identity = {"name": name, "namespace": namespace, "uid": usage["metadata"]["uid"]}
        client.apply(POD_USAGE, POD_USAGE.document(identity, diagnosis=diagnosis))
        return True
