"""Finds each ended run of a container, once, in the changes of the node's pod objects.

    running ──> its status says terminated ──> settling ──> handed out, and its ID remembered
       └──────> its pod is gone ──> the kernel or its cgroup tells the end ──┘

A run is known by its container ID. The same end shows first in `state` and then in `lastState`, and a short run may show
only there. The kubelet can report the exit before the reason, such as Evicted, so an end settles for a moment.

Nothing here reads a clock or takes a lock: the caller does both.
"""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from msgspec.structs import replace

from podthaw.kube.pods import ContainerStatus, Pod, Terminated, bare_id
from podthaw.usage.recent import PodHistory
from podthaw_sidecar.trimming import revision_of

_SETTLE_SECONDS = 2
_LONGEST_SETTLE_SECONDS = 6  # while the kubelet has neither finished the pod nor begun to restart the container
_REMEMBER_SECONDS = 600  # after an ID has left its pod's status


@dataclass(slots=True)
class Run:
    id: str
    container: str
    pod: Pod  # as last seen
    revision: int | None = None  # of its spec, when it was first seen running
    running: ContainerStatus | None = None  # when it was last seen running
    had_started: bool | None = None
    gone_at: float | None = None  # when its pod's object went
    terminated: Terminated | None = None
    noticed_at: float = 0  # when its end was
    is_inherited: bool = False  # it was in the first list of pods as ended, so an earlier sidecar may have reported it
    history: PodHistory | None = None  # the pod's, when its end was noticed

    @property
    def was_replaced(self) -> bool:
        return self.revision is not None and self.revision != revision_of(self.pod, self.container)

    def is_settled(self, now: float) -> bool:
        if self.terminated is None:
            return False
        if self.gone_at is not None or self.is_inherited:
            return True
        is_undecided = not self.pod.finished and any(
            status.name == self.container and status.state.terminated for status in self.pod.statuses
        )
        return now - self.noticed_at >= (_LONGEST_SETTLE_SECONDS if is_undecided else _SETTLE_SECONDS)

    def completed(self, ending: Terminated) -> Terminated:
        """Adds what the kubelet leaves out of the end of a container that it has lost."""
        if self.running is None:
            return ending
        started_at = ending.started_at or self.running.running_since
        return replace(ending, container_id=ending.container_id or self.id, started_at=started_at)


def _endings_by_id(status: ContainerStatus, running_id: str | None) -> Iterator[tuple[str, Terminated]]:
    """The kubelet gives no ID for a container that it has lost. That end belongs to the run that was last seen running."""
    current_id = bare_id(status.container_id or "")
    if ending := status.last_state.terminated:
        has_stopped = status.state.running is None or current_id != running_id
        if key := bare_id(ending.container_id or "") or (running_id if has_stopped else None):
            yield key, ending
    if (ending := status.state.terminated) and (key := bare_id(ending.container_id or "") or running_id or current_id):
        yield key, ending


class Runs:
    def __init__(self) -> None:
        self._by_pod: dict[str, dict[str, Run]] = {}  # those not handed out, by the cgroup's UID and then their ID
        self._handed_out: dict[str, float] = {}  # when each ID was last in a pod's status
        self.waiting: dict[str, Run] = {}  # those that have ended, or whose pod is gone

    def of_pod(self, cgroup_uid: str) -> list[Run]:
        return list(self._by_pod.get(cgroup_uid, {}).values())

    def see(self, pod: Pod, now: float, is_first_list: bool = False) -> list[Run]:
        """Takes a new version of a pod, and returns the runs whose end it tells for the first time."""
        runs = self._by_pod.setdefault(pod.cgroup_uid, {})
        for run in runs.values():
            if run.pod.full_name != pod.full_name:  # anyone can claim the cgroup of a gone pod, as its mirror
                continue
            run.pod = pod
            if run.gone_at is not None and run.terminated is None:  # a static pod has a new mirror
                run.gone_at = None
                del self.waiting[run.id]
        for status in pod.statuses:
            self._see_container(runs, pod, status)
        ended = [run for run in runs.values() if run.terminated and run.id not in self.waiting]
        for run in ended:
            run.noticed_at = now
            run.is_inherited = is_first_list
            self.waiting[run.id] = run
        if not runs:
            del self._by_pod[pod.cgroup_uid]
        return ended

    def _see_container(self, runs: dict[str, Run], pod: Pod, status: ContainerStatus) -> None:
        before = next((run for run in runs.values() if run.container == status.name and not run.terminated), None)
        for key, ending in _endings_by_id(status, before.id if before else None):
            if key in self._handed_out:
                continue
            run = runs.setdefault(key, Run(key, status.name, pod))
            if run.terminated is None or run.terminated.was_lost or not ending.was_lost:
                run.terminated = run.completed(ending)
        current_id = bare_id(status.container_id or "")
        if before and before.terminated is None and current_id and current_id != before.id:
            before.terminated = before.completed(Terminated())  # two restarts lay between two versions of the status
        if status.state.running and current_id and current_id not in self._handed_out:
            run = runs.setdefault(current_id, Run(current_id, status.name, pod, revision_of(pod, status.name)))
            run.running = status
            run.had_started = run.had_started or status.started  # the kubelet can set it back as it stops the container

    def pod_is_gone(self, pod: Pod, now: float) -> None:
        for run in self.of_pod(pod.cgroup_uid):
            if run.pod.metadata.uid == pod.metadata.uid:
                run.gone_at = now
                self.waiting[run.id] = run

    def hand_out(self, run: Run, now: float) -> None:
        del self.waiting[run.id]
        runs = self._by_pod[run.pod.cgroup_uid]
        del runs[run.id]
        if not runs:
            del self._by_pod[run.pod.cgroup_uid]
        self._handed_out[run.id] = now

    def forget_old(self, pods: Iterable[Pod], now: float) -> None:
        present = {key for pod in pods for key in pod.container_names}
        seen = {key: now if key in present else at for key, at in self._handed_out.items()}
        self._handed_out = {key: at for key, at in seen.items() if now - at < _REMEMBER_SECONDS}
