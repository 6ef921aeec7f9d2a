"""Keeps the team's diagnosis of one stuck pod in the field `diagnosis` of its PodUsage.

A PodUsage is in the pod's namespace, lives as long as the pod, and cannot be written by `edit`. An Event expires, can
be forged by its readers, and cannot be created in a terminating namespace, where an existing PodUsage can still be patched.
"""

import logging
import time

from msgspec.structs import replace

from podthaw.api.kinds import POD_USAGE
from podthaw.api.pods import Pod
from podthaw.api.record import format_time
from podthaw.api.usage import TeamDiagnosis
from podthaw.kube.client import ApiError, Client
from podthaw.kube.pod_usages import new_pod_usage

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
