"""Writes what the operator has to say about one stuck pod: in its StuckPod, in Events, and in its PodUsage.

The StuckPod is for those who run the cluster. The pod's own team reads only its namespace, so it gets a diagnosis with
no name from any other, in the field `diagnosis` of the PodUsage. A PodUsage is in the pod's namespace, lives as long as
the pod, and cannot be written by the role `edit`. An Event would not do: it expires, can be forged by its readers, and
cannot be created in a terminating namespace, where an existing PodUsage can still be patched.
"""

import logging
import time

from msgspec.structs import replace

from podthaw.api.kinds import POD, POD_USAGE, STUCK_POD
from podthaw.api.record import NODE_LABEL, Json, format_time, node_label, parse_time, to_json
from podthaw.api.release import BROKEN_BY_RELEASE
from podthaw.api.stuck import ActionRecord, Outcome, Phase, Request, StuckPod, StuckStatus, stuck_pod_of
from podthaw.api.usage import TeamDiagnosis
from podthaw.explain.terminating.team import requester_for
from podthaw.kube.client import ApiError, Client
from podthaw.kube.events import post_event
from podthaw.kube.pods import Pod, new_pod_usage
from podthaw.remedy.bystanders import harmed_by, message_to_bystander
from podthaw.remedy.catalog import ACTIONS, operators_part, sidecars_part
from podthaw_operator import metrics
from podthaw_operator.releases.status import asked_by

log = logging.getLogger(__name__)

_MAX_OUTCOME_AGE_SECONDS = 1800  # Events expire after an hour, and a restart must not post them again
_RENEW_SECONDS = 240  # between writes of a team's diagnosis that has not changed
_PROBES_PER_RENEWAL = 4  # at least, so that in a crowd renewals slow down with the probes and stay a small part of them
_VALID_RENEWALS = 2.5  # a renewal waits for the next probe, and one may fail


def tell_bystanders(client: Client, record: StuckPod, posted: set[str]) -> bool:
    """Post a Warning Event on each other pod that a remedy has harmed. Returns False if one must be tried again.

    The sidecar lists those pods in the StuckPod before it acts, so the Events follow even if either program dies midway.
    `posted` holds the keys of the Events that were posted already, and is added to.
    """
    all_posted = True
    for action in record.status.actions:
        for bystander in harmed_by(action):
            key = f"{action.id}/{bystander.uid}"
            if key in posted:
                continue
            pod = POD.reference(bystander.name, bystander.uid) | {"namespace": bystander.namespace}
            shown = replace(action, requested_by=requester_for(bystander.namespace, action.requested_by))
            try:
                post_event(client, pod, action.id, BROKEN_BY_RELEASE, message_to_bystander(shown, bystander))
            except ApiError as error:
                if error.status not in (429, 500):  # 500 can be one namespace's webhook, so the others are still tried
                    raise
                log.warning("Cannot post an Event for %s/%s: %s", bystander.namespace, bystander.name, error)
                all_posted = False
            else:
                posted.add(key)
    return all_posted


class RecordWriter:
    """Writes the operator's part of one StuckPod, and its Events. `record` is as the API server last returned it."""

    def __init__(self, client: Client, document: Json, posted: set[str]) -> None:
        self._client = client
        self._posted = posted
        self.record: StuckPod = stuck_pod_of(document)
        self.sidecar_wrote = False  # between the read and one of these writes
        self.events_pending = False
        self.bystander_events_pending = False

    def _written(self, document: Json) -> None:
        before = self.record.status
        self.record = stuck_pod_of(document)
        self.sidecar_wrote |= sidecars_part(before) != sidecars_part(self.record.status)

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

    def post_events(self, team_diagnosis: TeamDiagnosis | None = None) -> None:
        """Post the Events that are due: for each cause, outcome and orphaning, one on the pod and one on the record.

        The pod's team reads the Event on the pod, so that one has the summary of `team_diagnosis`, and no details.
        Each bystander gets an Event too.
        """
        self.bystander_events_pending = not tell_bystanders(self._client, self.record, self._posted)
        self.events_pending = self.bystander_events_pending
        try:
            self._post_all(team_diagnosis)
        except ApiError as error:
            if error.status not in (429, 500):  # an API server that will not take Events must not hold up the work
                raise
            self.events_pending = True

    def _post_all(self, team_diagnosis: TeamDiagnosis | None) -> None:
        status = self.record.status
        diagnosis = status.diagnosis
        if diagnosis and team_diagnosis and status.phase != Phase.RESOLVED:
            reason = "Orphaned" if status.phase == Phase.ORPHANED else "StuckTerminating"
            cause = diagnosis.cause
            self._post(
                f"{reason}/{cause}",
                reason,
                f"{cause}: {diagnosis.summary}",
                f"{cause}: {team_diagnosis.summary}",
                warning=True,
            )
        for action in status.actions:
            if (
                action.outcome != Outcome.STARTED
                and self._client.now() - parse_time(action.at) < _MAX_OUTCOME_AGE_SECONDS
            ):
                self._post_outcome(action)

    def _post_outcome(self, action: ActionRecord) -> None:
        failed = action.outcome not in (Outcome.SUCCEEDED, Outcome.DRY_RUN)
        name = action.action if action.action in ACTIONS else "Unknown"  # a PodRelease can name anything
        message = action.detail
        team_message = f"podthaw's action {name} has the outcome {action.outcome}. The StuckPod has the details."
        if action.release:
            message += f" {asked_by(action.requested_by)}"
            team_message += f" {asked_by(requester_for(self.record.spec.namespace, action.requested_by))}"
        if self._post(action.id, f"{name}{action.outcome}", message, team_message, failed):
            metrics.ACTIONS_TOTAL.labels(name, action.outcome).inc()

    def _post(self, key: str, reason: str, message: str, team_message: str, warning: bool) -> bool:
        """Returns True if the Event on the record is new, and was not posted by an earlier operator."""
        if key in self._posted:
            return False
        spec = self.record.spec
        metadata = self.record.metadata
        if spec.namespace:
            pod = POD.reference(spec.pod_name, spec.pod_uid) | {"namespace": spec.namespace}
            post_event(self._client, pod, key, reason, team_message, warning)
        new = post_event(self._client, STUCK_POD.reference(metadata.name, metadata.uid), key, reason, message, warning)
        self._posted.add(key)
        return new


class TeamWriter:
    """Keeps the team's diagnosis in the pod's PodUsage, and renews it before it goes stale."""

    def __init__(self, client: Client) -> None:
        self._client = client
        self.latest: TeamDiagnosis | None = None
        self._due: TeamDiagnosis | None = None  # with its times, until it is written
        self._renew_at = float("-inf")

    @property
    def owes_a_write(self) -> bool:
        return self._due is not None

    def diagnosed(self, diagnosis: TeamDiagnosis, min_probe_interval: float) -> None:
        """Makes a write due if the diagnosis has changed, or the written one is getting old."""
        before = self.latest
        self.latest = diagnosis
        changed = before is None or replace(before, evidence_sampled_at=diagnosis.evidence_sampled_at) != diagnosis
        if changed or self._due or time.monotonic() >= self._renew_at:
            now = self._client.now()
            interval = max(_RENEW_SECONDS, _PROBES_PER_RENEWAL * min_probe_interval)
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
        client = self._client
        name, namespace = pod.metadata.name, pod.metadata.namespace
        usage = client.get(POD_USAGE, name, namespace) or client.create(POD_USAGE, new_pod_usage(pod))
        if usage is None or usage["spec"]["podUID"] != pod.metadata.uid:
            return False
        identity = {"name": name, "namespace": namespace, "uid": usage["metadata"]["uid"]}
        client.apply(POD_USAGE, POD_USAGE.document(identity, diagnosis=diagnosis))
        return True
