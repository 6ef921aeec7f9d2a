"""Tells of a pod whose object is gone while its containers still run, as after `kubectl delete --force`.

Its controller may start a replacement at once, which for a StatefulSet has the same name and the same volumes. The
kubelet still stops the old containers in its own time. A newer kubelet gives them two seconds and an older one the
spec's grace period, and neither shortens a stop that is under way, so only the latest time of the kill can be given.

Such a pod is not stuck yet. It is kept apart from the orphans, on which the operator acts.
"""

import threading
from dataclasses import dataclass

from msgspec.structs import replace

from podthaw.api.kinds import POD
from podthaw.api.record import format_time
from podthaw.api.shutdown import PROCESSES_ENDED, PROCESSES_STILL_RUN, ForceDeleted
from podthaw.kube.events import post_event
from podthaw.kube.pods import Pod
from podthaw.node.cgroups import CgroupReader
from podthaw.node.discovery import list_pod
from podthaw.node.stopping import container_pids
from podthaw.text import count, duration_in_words
from podthaw_sidecar.context import SidecarContext
from podthaw_sidecar.sampler.loop import clock

_SETTLE_SECONDS = 4  # the kubelet's shortest grace period of two, and the time that it takes to notice
_KUBELET_SECONDS = 2
_MAX_PODS = 250
_NAME_LABEL = "app.kubernetes.io/name"


@dataclass(slots=True)
class _Gone:
    pod: Pod
    at: float  # since boot
    record: ForceDeleted
    is_announced: bool = False


def _in_words(gone: _Gone, node: str) -> str:
    record, owner = gone.record, gone.pod.controller
    if owner and owner.kind == "StatefulSet":
        beside = f"Its StatefulSet may run a new {record.pod_name} beside them, with the same identity and volumes."
    else:
        beside = "A replacement may run beside them."
    kill = "kill" if record.killed_by > record.deleted_at else "have killed"
    return (
        f"The pod's object was removed at {record.deleted_at}, as by a force deletion, but node {node} still runs "
        f"{count(record.processes, 'process')} of it. {beside} The kubelet should {kill} them by {record.killed_by}."
    )


class ForceDeletions:
    def __init__(self, context: SidecarContext) -> None:
        self._context = context
        self._lock = threading.Lock()
        self._deadlines: dict[str, float] = {}  # by UID, as first seen: a force deletion rewrites a pod's deadline
        self._gone: dict[str, _Gone] = {}
        self.running: list[ForceDeleted] = []

    def pod_changed(self, old: Pod | None, new: Pod | None) -> None:
        if new and new.deadline is not None and new.metadata.deletion_grace_period_seconds:
            self._deadlines.setdefault(new.metadata.uid, new.deadline)
        if new or old is None:
            return
        metadata = old.metadata
        deadline = self._deadlines.pop(metadata.uid, None)
        if old.mirror or old.finished:  # a static pod outlives its mirror, and the kubelet has stopped a finished one
            return
        if metadata.namespace == self._context.client.home and metadata.labels.get(_NAME_LABEL) == "podthaw":
            return  # podthaw's pods have no grace period, so each of its rollouts looks like this
        now = self._context.client.now()
        killed_by = (deadline or now + old.spec.termination_grace_period_seconds) + _KUBELET_SECONDS
        record = ForceDeleted(
            metadata.uid, metadata.name, 0, format_time(now), format_time(killed_by), metadata.namespace
        )
        with self._lock:
            if len(self._gone) < _MAX_PODS:
                self._gone[metadata.uid] = _Gone(old, clock(), record)

    def _processes(self, pod: Pod) -> int | None:
        """Without the sandbox's. None if they could not be listed."""
        sampler = self._context.sampler
        view = sampler.view
        if (sampled := view.pods.get(pod.cgroup_uid)) is None:
            return 0
        cgroups = CgroupReader(sampler.tree, view.layout)
        listed = list_pod(sampler.tree, view.layout, pod.cgroup_uid, list(sampled.roots))
        lists = [container_pids(cgroups, listed, key) for key in listed.containers if key in pod.container_names]
        return sum(len(pids or ()) for pids in lists) or (None if None in lists else 0)

    def _post(self, gone: _Gone, reason: str, message: str) -> bool:
        """False if it has to wait for the write budget."""
        context, metadata = self._context, gone.pod.metadata
        if not context.may_write(urgent=True):
            return False
        subject = POD.reference(metadata.name, metadata.uid) | {"namespace": metadata.namespace}
        post_event(context.client, subject, "", reason, message, reason == PROCESSES_STILL_RUN, context.node)
        return True

    def _has_ended(self, gone: _Gone) -> None:
        after = duration_in_words(clock() - gone.at)
        message = f"The pod's processes have ended, within {after} of the removal of its object."
        if not gone.is_announced or self._post(gone, PROCESSES_ENDED, message):
            with self._lock:
                del self._gone[gone.record.pod_uid]

    def step(self) -> None:
        if not (self._gone or self.running):
            return
        with self._lock:
            settled = [gone for gone in self._gone.values() if clock() - gone.at >= _SETTLE_SECONDS]
        for gone in settled:
            if (processes := self._processes(gone.pod)) is not None:
                gone.record = replace(gone.record, processes=processes)
        self.running = [gone.record for gone in settled if gone.record.processes]
        for gone in settled:
            if not gone.record.processes:
                self._has_ended(gone)
            elif not gone.is_announced:
                gone.is_announced = self._post(gone, PROCESSES_STILL_RUN, _in_words(gone, self._context.node))
