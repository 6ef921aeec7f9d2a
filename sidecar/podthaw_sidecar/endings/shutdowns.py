"""Looks at containers that were asked to stop and still run, while there is still something to see.

A deletion or the runtime's stop signal only notes the container. A thread of its own looks at it a second later, again
after five seconds and then seldom, and once more just before the kill. A container that has stopped by then costs one
failed read of its cgroup.
"""

import threading
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

from podthaw.api.shutdown import Shutdown
from podthaw.explain.endings.shutdown import StopEvidence, explain_shutdown
from podthaw.kube.pods import Pod, bare_id
from podthaw.kube.watch import Loop
from podthaw.node.cgroups import CgroupReader
from podthaw.node.discovery import list_pod
from podthaw.node.pool import DeadlinePool
from podthaw.node.stopping import container_pids, is_frozen, read_stopping
from podthaw.reading import Reading, value_or
from podthaw.usage.signals import ContainerSignals
from podthaw.usage.stopping import StoppingProcess
from podthaw_sidecar.context import SidecarContext
from podthaw_sidecar.sampler.loop import clock

LINGER_SECONDS = 5  # after which a shutdown is published
_FIRST_LOOK_SECONDS = 1  # the kubelet grants at least two
_LOOK_SECONDS = 30
_LAST_LOOK_SECONDS = 1.5  # before the deadline
_OVERDUE_SECONDS = 15
_MIN_GAP_SECONDS = 0.2  # so that the containers of a drain are looked at together
_IDLE_SECONDS = 600
_READ_SECONDS = 1
_KEPT_SECONDS = 300  # after the container's end, for its ending to be recorded
_MAX_CONTAINERS = 1000
_MAX_PUBLISHED = 8  # for one pod


class _Look(NamedTuple):
    at: float
    processes: list[StoppingProcess] | None  # None if they could not be listed
    cpu_ns: int | None = None
    is_frozen: bool = False
    folder: str | None = None  # of its cgroup


@dataclass(slots=True)
class _Stopping:
    pod: Pod
    container: str
    began_at: float
    grace_seconds: int
    due_at: float
    saw_it_begin: bool = True  # false for a deletion from before this sidecar, whose signal the trace lacks
    looked_at: float | None = None
    folder: str | None = None
    cpu_ns: int | None = None
    blocked: frozenset[int] = frozenset()
    shutdown: Shutdown | None = None

    def was_given_up(self, look: _Look) -> bool:
        """No SIGKILL has followed the signal, so it was a reload, or for an exec, or the kubelet was restarted."""
        is_overdue = look.at > self.began_at + max(self.grace_seconds, self.pod.grace_seconds) + _OVERDUE_SECONDS
        return is_overdue and self.pod.deadline is None and not any(one.kill_pending for one in look.processes or ())

    def next_look(self, now: float) -> float:
        last = self.began_at + self.grace_seconds - _LAST_LOOK_SECONDS
        return min(at for at in (self.began_at + LINGER_SECONDS, last, now + _LOOK_SECONDS) if at > now)


class Shutdowns:
    def __init__(self, context: SidecarContext) -> None:
        self._context = context
        self._pool = DeadlinePool(4)
        self._lock = threading.Lock()
        self._stopping: dict[str, _Stopping] = {}  # by the container's ID
        self._ended: dict[str, tuple[float, Shutdown]] = {}
        self._stops_are_traced = False  # known once one was. Where the node is a container, they are traced too late
        self.signals_of: Callable[[str], Reading[ContainerSignals]] | None = None
        self.loop = Loop("Looking at containers that do not stop", self.step, _IDLE_SECONDS)
        self.lingering: dict[str, list[Shutdown]] = {}  # by the pod's UID. Replaced whole, since other threads read it

    def asked_to_stop(self, pod_uid: str, container_id: str) -> None:
        """The runtime has sent the container its stop signal."""
        now = clock()
        self._stops_are_traced = True
        with self._lock:
            if known := self._stopping.get(container_id):
                known.due_at = min(known.due_at, now + _FIRST_LOOK_SECONDS)
            elif (pod := self._context.pod_of(pod_uid)) and (name := pod.container_names.get(container_id)):
                spec = pod.spec.container(name)
                grace = (spec and spec.probe_grace_seconds) or pod.grace_seconds
                self._add(container_id, _Stopping(pod, name, now, grace, now + _FIRST_LOOK_SECONDS))
        self.loop.wake()

    def pod_changed(self, old: Pod | None, new: Pod | None) -> None:
        pod = new or old
        if pod is None or pod.mirror or (new and new.deadline is None):
            return
        now = clock()
        is_news = old is None or old.deadline is None
        began_at = now
        if old is None and pod.deadline is not None:
            began_at = min(now, pod.deadline - pod.grace_seconds - self._context.boot_time)
        with self._lock:
            for status in pod.running_containers:
                container_id = bare_id(status.container_id or "")
                if known := self._stopping.get(container_id):
                    known.pod = pod
                elif is_news and container_id:
                    due_at = now + _FIRST_LOOK_SECONDS
                    stopping = _Stopping(pod, status.name, began_at, pod.grace_seconds, due_at, old is not None)
                    self._add(container_id, stopping)
            for status in pod.statuses:
                if status.state.terminated and (ended := self._stopping.get(bare_id(status.container_id or ""))):
                    ended.due_at = now
        self.loop.wake()

    def _add(self, container_id: str, stopping: _Stopping) -> None:
        if len(self._stopping) < _MAX_CONTAINERS:
            self._stopping[container_id] = stopping

    def of(self, container_id: str) -> Shutdown | None:
        """As of the last look, also once the container has ended. None if it was never seen to linger."""
        with self._lock:
            if stopping := self._stopping.get(container_id):
                return stopping.shutdown
            return self._ended[container_id][1] if container_id in self._ended else None

    def _look(self, cgroup_uid: str, container_id: str) -> _Look:
        sampler = self._context.sampler
        view = sampler.view
        if (sampled := view.pods.get(cgroup_uid)) is None:
            return _Look(clock(), [])
        cgroups = CgroupReader(sampler.tree, view.layout)
        pod = list_pod(sampler.tree, view.layout, cgroup_uid, list(sampled.roots))
        if not (pids := container_pids(cgroups, pod, container_id)):
            return _Look(clock(), None if pids is None else [])
        dirs = pod.containers[container_id]
        processes, frozen = read_stopping(sampler.tree, pids), is_frozen(cgroups, pod, container_id)
        return _Look(clock(), processes, cgroups.cpu_ns(dirs), frozen, next(iter(dirs.values()), None))

    def _signals(self, container_id: str, stopping: _Stopping) -> ContainerSignals | None:
        if self.signals_of is None or not (self._stops_are_traced and stopping.saw_it_begin):
            return None
        return value_or(self.signals_of(container_id), None)

    def _judge(self, container_id: str, stopping: _Stopping, look: _Look, processes: list[StoppingProcess]) -> None:
        stopping.folder = look.folder
        if any(process.is_first and process.kill_pending for process in processes):
            return  # its grace period is over, and what holds it now is a matter for a StuckPod
        millicores = None
        if stopping.looked_at and stopping.cpu_ns is not None and look.cpu_ns is not None:
            millicores = max(0, round((look.cpu_ns - stopping.cpu_ns) / 1e6 / max(0.1, look.at - stopping.looked_at)))
        evidence = StopEvidence(
            stopping.pod,
            stopping.container,
            processes,
            stopping.grace_seconds,
            stopping.began_at,
            self._signals(container_id, stopping),
            look.is_frozen,
            stopping.blocked,
            millicores,
        )
        shutdown = explain_shutdown(evidence)
        if shutdown.reason or stopping.shutdown is None:
            stopping.shutdown = shutdown
        stopping.looked_at, stopping.cpu_ns = look.at, look.cpu_ns
        stopping.blocked = frozenset(process.pid for process in processes if process.state == "D")

    def _end(self, container_id: str, now: float) -> None:
        with self._lock:
            shutdown = self._stopping.pop(container_id).shutdown
            if shutdown:
                recent = list(self._ended.items())[-_MAX_CONTAINERS:]
                self._ended = {key: ended for key, ended in recent if now - ended[0] < _KEPT_SECONDS}
                self._ended[container_id] = now, shutdown

    def _has_lost_its_cgroup(self, stopping: _Stopping) -> bool:
        return stopping.folder is not None and not self._context.sampler.tree.is_dir(stopping.folder)

    def step(self) -> None:
        """Takes the looks that are due, and sets when the loop runs next."""
        now = clock()
        with self._lock:
            watched = dict(self._stopping)
        due = {key: stopping for key, stopping in watched.items() if stopping.due_at <= now}
        for stopping in due.values():
            stopping.due_at = stopping.next_look(now)
        jobs = {key: partial(self._look, stopping.pod.cgroup_uid, key) for key, stopping in due.items()}
        looks = self._pool.run(jobs, _READ_SECONDS) if jobs else {}
        lingering: dict[str, list[Shutdown]] = {}
        for key, stopping in list(watched.items()):
            look = looks.get(key)
            if (look and (look.processes == [] or stopping.was_given_up(look))) or self._has_lost_its_cgroup(stopping):
                self._end(key, now)
                del watched[key]
                continue
            if look and look.processes:
                self._judge(key, stopping, look, look.processes)
            if stopping.shutdown and (stopping.looked_at or 0) >= stopping.began_at + LINGER_SECONDS:
                lingering.setdefault(stopping.pod.metadata.uid, []).append(stopping.shutdown)
        self.lingering = {uid: shutdowns[:_MAX_PUBLISHED] for uid, shutdowns in lingering.items()}
        waits = [min(LINGER_SECONDS, stopping.due_at - clock()) for stopping in watched.values()]
        self.loop.seconds = max(_MIN_GAP_SECONDS, min(waits, default=_IDLE_SECONDS))
