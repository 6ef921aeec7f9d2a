"""Gives each OOM kill one snapshot and one Event."""

from collections import deque
from typing import NamedTuple

from podthaw.api.kinds import POD
from podthaw.api.pods import Pod
from podthaw.api.usage import OOM_KILLED, Memory, UsageStatus
from podthaw.kube.events import post_event
from podthaw.rules.usage import kills
from podthaw.rules.usage.standing import Naming
from podthaw_sidecar.context import Context
from podthaw_sidecar.local_pods import LocalPods
from podthaw_sidecar.publishing.snapshots import Snapshots
from podthaw_sidecar.sampling.kills import Killed

_MOST_WAITING = 50


class _Event(NamedTuple):
    pod: Pod
    key: str
    message: str


class KillPublisher:
    def __init__(self, context: Context, pods: LocalPods, snapshots: Snapshots) -> None:
        self._context, self._pods, self._snapshots = context, pods, snapshots
        self._events: deque[_Event] = deque(maxlen=_MOST_WAITING)

    def step(self) -> None:
        context, killed = self._context, self._context.sampler.kills.killed
        while killed:
            self._take(killed.popleft())
        self._snapshots.write_kills()
        while self._events and context.may_write(urgent=True):
            pod, key, message = self._events[0]
            subject = POD.reference(pod.metadata.name, pod.metadata.uid) | {"namespace": pod.metadata.namespace}
            post_event(context.client, subject, key, OOM_KILLED, message, host=context.node)
            self._events.popleft()

    def _take(self, killed: Killed) -> None:
        context, history = self._context, killed.history
        pod = self._pods.by_cgroup.get(killed.uid) or self._pods.last_known(killed.uid)
        if pod is None or not context.in_scope(pod) or self._snapshots.has_kill(pod, killed.kill.key):
            return
        oom = kills.oom_of(killed.kill, Naming(pod, context.boot_time))
        status = context.usage(history.at_its_fullest(), pod) if history else UsageStatus(oom.at)
        status.memory = status.memory or Memory()
        status.memory.oom_kills = (history and history.oom_kills) or killed.kill.counted
        self._snapshots.take_kill(pod, killed.kill.key, kills.at_the_kill(status, oom))
        self._events.append(_Event(pod, killed.kill.key, kills.in_words(oom)))
