"""Takes checkups of the node's containers when a cue asks for one, keeps the latest, and says which to publish.

One thread does all of it. It never sleeps between the two reads of a look, so a stop signal gets its look at once.
`cues` decides when a container is worth a look, and `look` takes it.
"""

import threading
import time
from collections import deque
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import NamedTuple, TypeVar

from podthaw.api.checkup import Checkup, Standstill
from podthaw.api.ending import FailedProbe
from podthaw.api.inspection import why_inspections_are_off
from podthaw.api.record import format_time
from podthaw.api.usage import UsageStatus
from podthaw.explain.probes.node_view import ProbeReason, failing_seconds, probe_reason
from podthaw.explain.probes.settings import port_number
from podthaw.kube.pod_spec import Probe
from podthaw.kube.pods import Pod, bare_id
from podthaw.kube.watch import Backoff
from podthaw.node.cgroups import CgroupReader
from podthaw.node.discovery import list_pod
from podthaw.node.pool import DeadlinePool
from podthaw_sidecar.checkups.cues import Cue, Cues
from podthaw_sidecar.checkups.look import MAX_THREADS, Look, Overflows, Request
from podthaw_sidecar.context import SidecarContext
from podthaw_sidecar.sampler.loop import clock

_T = TypeVar("_T")

_GAP_SECONDS = 0.5  # between the two reads of a look
_READ_SECONDS = 2
_MAX_CGROUPS = 128
_MIN_SCAN_SECONDS, _MAX_SCAN_SECONDS = 1, 3
_LOOKS_PER_SECOND = 0.5  # of a container with few threads. One with many counts as up to five
_SOCKETS_PER_LOOK = 250  # to read that many costs as much as one more look
_MAX_LOOKS_AT_ONCE = 20
_RESERVED_LOOKS = 10  # of those, for containers that may be about to be killed
_KEEP_SECONDS = 180  # after a container's end, which the pod's status reports late
_MAX_KEPT = 200
_MAX_PUBLISHED = 8  # for one pod
_MIN_WRITE_GAP_SECONDS, _MAX_WRITE_GAP_SECONDS = 10, 300
_STALE_SECONDS = 180


class Published(NamedTuple):
    revision: int  # changes only when what the checkups say does
    checkups: list[Checkup]


class _Taken(NamedTuple):
    at: float
    checkup: Checkup


@dataclass(slots=True)
class _Followed:
    cues: Cues
    latest: _Taken | None = None
    at_stop: _Taken | None = None
    asked_to_stop_at: float | None = None
    overflows: Overflows | None = None
    is_looking: bool = False
    ended_at: float | None = None
    gist: object = None  # of the checkup that was last worth a write. None while none is published
    write_gap: float = _MIN_WRITE_GAP_SECONDS
    next_write_at: float = 0


class _Unfinished(NamedTuple):
    due: float
    followed: _Followed
    look: Look


def _reason(cues: Cues, checkup: Checkup, probe: Probe | None) -> ProbeReason | None:
    """What the checkup would blame if that probe failed."""
    failed = FailedProbe(port=port_number(cues.spec, probe))
    seen = probe_reason(failed, checkup, UsageStatus(), cues.pod, cues.spec.name, probe)
    return seen.word if seen and seen.word != ProbeReason.NOTHING_SEEN else None


def _gist(cues: Cues, checkup: Checkup) -> object:
    """Leaves out what changes while the trouble stays the same: figures, PIDs, and the waits of a loop that retries."""
    listeners = sorted((one.address, one.port) for one in checkup.listeners or () if one.is_own is not False)
    stuck = {w.kind for w in checkup.waits or () if w.standstill in (Standstill.DEADLOCKED, Standstill.BLOCKED)}
    reason = _reason(cues, checkup, cues.spec.readiness_probe or cues.spec.startup_probe)
    return reason, listeners, stuck, checkup.peers, checkup.waits is None


class Checkups:
    def __init__(self, context: SidecarContext, pods: Callable[[], Mapping[str, Pod]]) -> None:
        """`pods` gives the node's pods by their cgroup's UID, in a new mapping after each change."""
        self._context = context
        self._pods = pods
        self._reader = CgroupReader(context.sampler.tree, context.sampler.view.layout)
        self._pool = DeadlinePool(4)
        self._woken = threading.Event()
        self._stop_signals: deque[tuple[str, float]] = deque(maxlen=_MAX_KEPT)
        self._pods_seen: Mapping[str, Pod] = {}
        self._followed: dict[str, _Followed] = {}  # by the container's ID, also those that have just ended
        self._by_pod: dict[str, list[_Followed]] = {}  # the running ones, by the cgroup's UID
        self._unfinished: deque[_Unfinished] = deque()
        self._allowance = float(_MAX_LOOKS_AT_ONCE)
        self._scanned_at = self._next_scan = 0.0
        self._scan_seconds: float = _MAX_SCAN_SECONDS
        self._revision = 0
        self.published: dict[str, Published] = {}  # by the cgroup's UID
        self.looks = 0
        self.backoff = Backoff("Taking checkups")

    def latest(self, container_id: str) -> Checkup | None:
        """From any thread: the checkup that says most about the container's failing probe."""
        if (followed := self._followed.get(bare_id(container_id))) is None:
            return None
        before, at_stop, cues = followed.latest, followed.at_stop, followed.cues
        if before is None or at_stop is None:
            return taken.checkup if (taken := before or at_stop) else None
        probe = cues.killing_probe or Probe()
        if at_stop.at - before.at > failing_seconds(probe):
            return at_stop.checkup
        earlier, later = _reason(cues, before.checkup, probe), _reason(cues, at_stop.checkup, probe)
        tells_more = later is not None and (earlier is None or (later == ProbeReason.DEADLOCKED and later != earlier))
        return at_stop.checkup if tells_more else before.checkup

    def take_now(self, pod_uid: str, container_id: str) -> None:
        """From any thread: the container was sent its stop signal. It returns at once."""
        self._stop_signals.append((bare_id(container_id), clock()))
        self._woken.set()

    def run(self) -> None:
        while True:
            self._woken.clear()
            try:
                due = self.step()
            except Exception as error:
                time.sleep(self.backoff.failed(error))
            else:
                self.backoff.succeeded()
                self._woken.wait(max(0, due - clock()))

    def step(self) -> float:
        """Does what is due, and returns when more will be."""
        if (pods := self._pods()) is not self._pods_seen:
            self._follow(pods)
        self._look_at_the_stopping()
        while self._unfinished and self._unfinished[0].due <= clock():
            self._finish(self._unfinished.popleft())
            self._look_at_the_stopping()
        if clock() >= self._next_scan:
            self._scan()
        return min(self._next_scan, self._unfinished[0].due) if self._unfinished else self._next_scan

    def _follow(self, pods: Mapping[str, Pod]) -> None:
        now = clock()
        for uid in self._pods_seen.keys() - pods.keys():
            self._replace(uid, [], now)
        for uid, pod in pods.items():
            if self._pods_seen.get(uid) is not pod:
                self._replace(uid, self._containers_of(pod, now), now)
        self._pods_seen = pods
        ended = sorted((one.ended_at, key) for key, one in self._followed.items() if one.ended_at is not None)
        for number, (ended_at, key) in enumerate(ended):
            if now - ended_at > _KEEP_SECONDS or number < len(ended) - _MAX_KEPT:
                del self._followed[key]
        probes = [one.cues.killing_probe for group in self._by_pod.values() for one in group]
        shortest = min((probe.period_seconds for probe in probes if probe), default=float("inf"))
        self._scan_seconds = min(_MAX_SCAN_SECONDS, max(_MIN_SCAN_SECONDS, shortest / 3))
        self._next_scan = min(self._next_scan, self._scanned_at + _MIN_SCAN_SECONDS)

    def _containers_of(self, pod: Pod, now: float) -> list[_Followed]:
        """No probe kills a container of a pod that is being deleted."""
        if not pod.is_live or not self._context.in_scope(pod):
            return []
        found = []
        for status in pod.running_containers:
            key, spec = bare_id(status.container_id or ""), pod.spec.container(status.name)
            if not key or spec is None:
                continue
            if followed := self._followed.get(key):
                if followed.cues.pod.metadata.uid != pod.metadata.uid:
                    continue  # a pod's status can claim any ID
                followed.cues.update(pod, spec, status, now)
                followed.ended_at = None
            else:
                age = max(0, time.time() - status.running_since.timestamp()) if status.running_since else 0
                followed = self._followed[key] = _Followed(Cues(pod, spec, status, now - age, now))
                last = status.last_state.terminated
                earlier = self._followed.get(bare_id(last.container_id or "")) if last else None
                if last and earlier and earlier.asked_to_stop_at is not None:  # whatever its exit code was
                    followed.cues.note_earlier_kill(last.seconds_run)
            if followed.cues.killing_probe or followed.cues.unready_since is not None:
                found.append(followed)
            else:
                del self._followed[key]
        return found

    def _replace(self, uid: str, running: list[_Followed], now: float) -> None:
        for followed in self._by_pod.pop(uid, ()):
            if not any(followed is one for one in running):
                followed.ended_at = now
        if running:
            self._by_pod[uid] = running
        if uid in self.published:
            self._publish(uid, now)

    def _look_at_the_stopping(self) -> None:
        while self._stop_signals:
            key, at = self._stop_signals.popleft()
            followed = self._followed.get(key)
            if followed is None or followed.ended_at is not None or followed.asked_to_stop_at is not None:
                continue
            followed.asked_to_stop_at = at
            if followed.cues.killing_probe and self._allowance > -_RESERVED_LOOKS:
                self._begin(followed)

    def _scan(self) -> None:
        now = clock()
        self._allowance = min(_MAX_LOOKS_AT_ONCE, self._allowance + (now - self._scanned_at) * _LOOKS_PER_SECOND)
        self._scanned_at = now
        self._next_scan = now + self._scan_seconds
        sampler = self._context.sampler
        if sampler.stalled or not self._context.configured:  # then every CPU counter seems to stand still
            return
        sampled_pods = sampler.view.pods
        due = []
        for uid, containers in self._by_pod.items():
            if (sampled := sampled_pods.get(uid)) is None:
                continue
            for followed in containers:
                if followed.asked_to_stop_at is not None and self._is_stopping(followed, now):
                    continue
                if cue := followed.cues.due(sampled, now):
                    due.append((cue, followed))
                elif (young := followed.cues.next_young_look(now)) is not None:
                    self._next_scan = min(self._next_scan, max(young, now + _GAP_SECONDS))
        due.sort(key=lambda one: (one[0].value, one[1].latest.at if one[1].latest else 0))
        for cue, followed in due:
            reserve = 0 if cue in (Cue.YOUNG, Cue.SILENT) else _RESERVED_LOOKS
            if self._allowance >= reserve + 1 and not followed.is_looking:
                followed.cues.looked(cue, now)
                self._begin(followed)
                self._look_at_the_stopping()
        for uid in {*self.published, *self._unready_pods()}:
            self._publish(uid, now)

    def _unready_pods(self) -> list[str]:
        return [
            followed.cues.pod.cgroup_uid
            for followed in self._followed.values()
            if followed.latest and followed.cues.unready_since is not None and followed.ended_at is None
        ]

    def _is_stopping(self, followed: _Followed, now: float) -> bool:
        """A container that outlives its grace period was only sent a signal, as by `crictl` or `docker kill`."""
        assert followed.asked_to_stop_at is not None
        if now - followed.asked_to_stop_at > followed.cues.pod.grace_seconds + _KEEP_SECONDS:
            followed.asked_to_stop_at = followed.at_stop = None
        return followed.asked_to_stop_at is not None

    def _within_the_deadline(self, followed: _Followed, read: Callable[[], _T]) -> _T | None:
        key = followed.cues.container_id
        return self._pool.run({key: read}, _READ_SECONDS).get(key)

    def _time(self) -> str:
        return format_time(self._context.client.now())

    def _request(self, followed: _Followed) -> Request | None:
        cues, view = followed.cues, self._context.sampler.view
        uid, spec = cues.pod.cgroup_uid, cues.spec
        if uid not in view.pods or (frame := view.frame(uid)) is None:
            return None
        probes = (spec.startup_probe, spec.liveness_probe, spec.readiness_probe)
        return Request(
            spec.name,
            cues.container_id,
            list_pod(self._reader.tree, view.layout, uid, list(view.pods[uid].roots), _MAX_CGROUPS),
            frame.history.samples,
            frozenset(port for probe in probes if (port := port_number(spec, probe))),
            cues.pod.spec.host_network,
            frame.has_sandboxed_runtime,
            may_trace=self._context.configured and not why_inspections_are_off(self._context.settings.config),
            overflows=followed.overflows,
        )

    def _begin(self, followed: _Followed) -> None:
        if (request := self._request(followed)) is None:
            return
        look = Look(self._reader, request)
        is_at_stop = followed.asked_to_stop_at is not None
        checkup = self._within_the_deadline(followed, lambda: look.begin(clock(), self._time()))
        self.looks += 1
        self._allowance -= 1 + 4 * look.threads_read / MAX_THREADS
        if checkup is None:
            return
        if is_at_stop or followed.latest is None:  # the container may not live to the second read
            self._keep(followed, checkup)
        followed.is_looking = True
        self._unfinished.append(_Unfinished(clock() + _GAP_SECONDS, followed, look))

    def _finish(self, unfinished: _Unfinished) -> None:
        followed, look = unfinished.followed, unfinished.look
        followed.is_looking = False
        if checkup := self._within_the_deadline(followed, lambda: look.finish(clock(), self._time())):
            self._allowance -= look.sockets_read / _SOCKETS_PER_LOOK
            followed.overflows = look.overflows
            self._keep(followed, checkup)

    def _keep(self, followed: _Followed, checkup: Checkup) -> None:
        is_signalled = any(key == followed.cues.container_id for key, _ in list(self._stop_signals))
        if is_signalled or followed.asked_to_stop_at is not None:
            checkup.is_stopping = True
            followed.at_stop = _Taken(clock(), checkup)
        else:
            followed.latest = _Taken(clock(), checkup)

    def _is_worth_publishing(self, followed: _Followed, now: float) -> bool:
        """As late as the condition NotReady, so that a normal start costs no write. Only an idle wait is told sooner."""
        cues, taken = followed.cues, followed.latest
        if taken is None or cues.unready_since is None or taken.at < cues.unready_since:
            return False
        if now - taken.at > _STALE_SECONDS or (taken.checkup.is_idle is None and followed.is_looking):
            return False
        intervals = self._context.settings.config.intervals
        patience: float = intervals.window_seconds if cues.was_ready else intervals.sustained_seconds
        if not cues.was_ready and taken.checkup.is_idle:
            awaited = [probe for probe in (cues.spec.startup_probe, cues.spec.readiness_probe) if probe]
            patience = min(patience, patience / 2 + sum(probe.initial_delay_seconds for probe in awaited))
        return followed.gist is not None or now - cues.unready_since >= patience

    def _publish(self, uid: str, now: float) -> None:
        checkups: list[Checkup] = []
        has_news = False
        for followed in self._by_pod.get(uid, ()):
            if len(checkups) >= _MAX_PUBLISHED or not self._is_worth_publishing(followed, now):
                followed.gist = None
                continue
            assert followed.latest is not None
            checkups.append(followed.latest.checkup)
            is_first = followed.gist is None
            if not is_first and now < followed.next_write_at:
                continue
            if (gist := _gist(followed.cues, followed.latest.checkup)) != followed.gist:
                has_news = True
                followed.gist = gist
                followed.next_write_at = now + followed.write_gap
                followed.write_gap = min(2 * followed.write_gap, _MAX_WRITE_GAP_SECONDS)
        before = self.published.get(uid)
        if not checkups:
            self.published.pop(uid, None)
        elif before is None or has_news or len(checkups) != len(before.checkups):
            self._revision += 1
            self.published[uid] = Published(self._revision, checkups)
        else:
            self.published[uid] = Published(before.revision, checkups)
