"""Takes evidence, and remembers which it took."""

import time
from dataclasses import replace
from typing import Any

from podthaw.api.record import format_time
from podthaw.api.stuck import Evidence, new_id
from podthaw.evidence.collect import SOURCES, evidence_of, first_look, look
from podthaw.evidence.source import Subject, Subjects
from podthaw.evidence.sources import kubelet as kubelet_source
from podthaw.evidence.sources import logs
from podthaw.kernel.tree import Tree
from podthaw_sidecar.context import Context
from podthaw_sidecar.evidence.kubelet import KubeletWatch
from podthaw_sidecar.evidence.paced import Paced
from podthaw_sidecar.evidence.runtime import RuntimeWatch
from podthaw_sidecar.local_pods import LocalPods
from podthaw_sidecar.sampling.sampler import clock

_GAP_SECONDS = 1  # far longer than runc's brief freezes and ordinary disk waits
_VOUCH_SECONDS = 60


class Observer:
    def __init__(self, context: Context, pods: LocalPods, kubelet: KubeletWatch) -> None:
        self._context, self._pods, self._kubelet = context, pods, kubelet
        readers: dict[str, Any] = {
            kubelet_source.SOURCE.name: self._kubelet_waits,
            logs.SOURCE.name: Paced(logs.SOURCE.read),
        }
        self._sources = [replace(source, read=readers.get(source.name, source.read)) for source in SOURCES]
        self._runtime = RuntimeWatch()
        self._taken: dict[str, tuple[str, float]] = {}

    def _kubelet_waits(self, tree: Tree, subjects: Subjects) -> dict[str, int]:
        return {uid: self._kubelet.waited_seconds(self._pods.deletion_seen.get(uid)) for uid in subjects}

    def _subject(self, uid: str) -> Subject:
        pod = self._pods.last_known(uid)
        if pod is None:
            return Subject(uid, {}, None, self._pod_name)
        return Subject(
            pod.cgroup_uid, pod.container_names, pod.full_name, self._pod_name, kubelet_is_done=pod.kubelet_is_done
        )

    def _pod_name(self, cgroup_uid: str) -> str | None:
        pod = self._pods.by_cgroup.get(cgroup_uid)
        return pod.full_name if pod else None

    def observe(self, uids: set[str]) -> dict[str, Evidence]:
        """Two looks at each pod."""
        subjects, tree, began = {uid: self._subject(uid) for uid in uids}, self._context.sampler.tree, clock()
        before = first_look(tree, subjects, self._sources)
        time.sleep(_GAP_SECONDS)
        after = look(tree, subjects, self._sources)
        self._taken = {key: entry for key, entry in self._taken.items() if began - entry[1] < _VOUCH_SECONDS}
        found = {uid: evidence_of(new_id(), uid, subject, before, after) for uid, subject in subjects.items()}
        self._runtime.shorten_waits(found.values(), clock())
        for uid, evidence in found.items():
            evidence.sampled_at = format_time(self._context.client.now())
            self._taken[evidence.id] = uid, began
        return found

    def vouches_for(self, evidence_id: str, uid: str) -> bool:
        """Whether this process took that evidence of that pod a moment ago, by its own clock."""
        about, at = self._taken.get(evidence_id, ("", 0))
        return about == uid and clock() - at < _VOUCH_SECONDS
