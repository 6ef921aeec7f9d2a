"""Watches this node's StuckPods: answers the operator's probes, and hands its requests to the remediator."""

import threading
import time
from collections.abc import Callable
from functools import partial

from msgspec.structs import replace

from podthaw.api.kinds import STUCK_POD
from podthaw.api.record import UNRESOLVED
from podthaw.api.stuck import Phase, StuckPod, stuck_pod_of
from podthaw.kube.watch import WatchCache
from podthaw.remedy.catalog import sidecars_part
from podthaw.remedy.urgency import awaits_an_action
from podthaw_sidecar.actions.runner import Job, OwnStatus, Remediator
from podthaw_sidecar.context import SidecarContext
from podthaw_sidecar.evidence import EvidenceCollector
from podthaw_sidecar.pods import LocalPods

_MAX_BATCH = 100  # probes answered in one step
_MAX_ROUTINE_BESIDE_URGENT = 20  # routine probes that may share a step with urgent work
_SLOW_ACTION_POLL_SECONDS = 2


class StuckPods:
    def __init__(
        self, context: SidecarContext, pods: LocalPods, observer: EvidenceCollector, wake: Callable[[], None]
    ) -> None:
        self._context = context
        self._observer = observer
        self.remediator = Remediator(context, pods, observer)
        self._pods = pods
        self._wake = wake
        self._statuses: dict[str, OwnStatus] = {}
        self._poll: threading.Timer | None = None
        self.cache = WatchCache(
            context.client,
            STUCK_POD,
            lambda document: record if (record := stuck_pod_of(document)).spec.node_name == context.node else None,
            lambda old, new: wake(),
            labelSelector=f"{context.selector},{UNRESOLVED}",
        )

    def stuck_uids(self) -> set[str]:
        return {record.spec.pod_uid for record in self.cache.values()}

    def step(self) -> None:
        records = self.cache.values()
        self._statuses = {r.metadata.uid: self._statuses.get(r.metadata.uid) or self._adopt(r) for r in records}
        requested = [
            (r, request)
            for r in records
            if (request := r.spec.request) and request.id not in self._status_of(r).actions
        ]
        probed = self._next_to_answer([record for record in records if self._probe_is_open(record)], bool(requested))
        if uids := {record.spec.pod_uid for record in probed} | {record.spec.pod_uid for record, _ in requested}:
            evidence = self._observer.observe(uids)
            for record in probed:
                self._status_of(record).set_evidence(
                    replace(evidence[record.spec.pod_uid], probe_id=record.spec.probe_id)
                )
            check = self.remediator.checks.check
            jobs = [
                Job(request, partial(check, r, request, evidence[r.spec.pod_uid]), self._status_of(r))
                for r, request in requested
            ]
            self.remediator.run(jobs, time.monotonic())
        if self.remediator.follow_slow_actions():
            self._wake_soon()
        for status in self._statuses.values():
            if status.unsaved:
                status.save()

    def _wake_soon(self) -> None:
        if self._poll:
            self._poll.cancel()
        self._poll = threading.Timer(_SLOW_ACTION_POLL_SECONDS, self._wake)
        self._poll.daemon = True
        self._poll.start()

    def _next_to_answer(self, probed: list[StuckPod], has_requests: bool) -> list[StuckPod]:
        """Evidence on thousands of pods takes long, so they go in batches. Those that can end in an action go first."""
        frozen = set(self._pods.frozen_terminating())
        urgent = [r for r in probed if r.spec.pod_uid in frozen or awaits_an_action(r.status)]
        batch_size = _MAX_BATCH
        if urgent or has_requests:
            batch_size = min(len(urgent), _MAX_BATCH) + _MAX_ROUTINE_BESIDE_URGENT
        urgent_uids = {record.metadata.uid for record in urgent}
        ordered = sorted(probed, key=lambda r: (r.spec.pod_uid not in frozen, r.metadata.uid not in urgent_uids))
        if len(ordered) > batch_size:
            self._wake()
        return ordered[:batch_size]

    def _status_of(self, record: StuckPod) -> OwnStatus:
        return self._statuses[record.metadata.uid]

    def _probe_is_open(self, record: StuckPod) -> bool:
        evidence, probe_id = self._status_of(record).evidence, record.spec.probe_id
        answered = evidence is not None and evidence.probe_id == probe_id
        return probe_id is not None and not answered and record.status.phase != Phase.RESOLVED

    def _adopt(self, record: StuckPod) -> OwnStatus:
        written = sidecars_part(record.status)
        status = OwnStatus(self._context, STUCK_POD, record.metadata, written.actions, written.evidence)
        self.remediator.close_interrupted(record.spec.pod_uid, status)
        return status
