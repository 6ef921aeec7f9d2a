"""Follows whether a node's CPUs are all busy. It reads no file, so it costs a starved sidecar next to nothing."""

from podthaw.api.node_health import CPU_CROWDED
from podthaw.api.usage import CPU_CONTENDED, Consumer
from podthaw.node.discovery import CgroupLayout
from podthaw.node.tree import Tree
from podthaw.reading import Reading, Unread
from podthaw.usage.conditions import MessageContext
from podthaw.usage.crowding import Crowding, HeavyUser
from podthaw.usage.node import consumer_millicores, most_over_request, request_millicores
from podthaw.usage.node_checks import NodeScene
from podthaw.usage.status import status_of_frame

_BUSY_SHARE, _STILL_BUSY_SHARE = 0.9, 0.75
_STEAL_PERCENT, _STILL_STEAL_PERCENT = 25, 12
_LASTING_SECONDS = 30  # a start-up or a burst takes all the CPUs too
_QUIET_SECONDS, _BUSY_SECONDS = 15.0, 5.0


def _pod_user(uid: str, used: Consumer, scene: NodeScene) -> HeavyUser:
    frame = scene.frame_of(uid)
    busiest = next(iter(status_of_frame(frame, MessageContext()).processes), None) if frame else None
    if busiest is None or not busiest.millicores:
        return HeavyUser(uid, True, consumer_millicores(used), request_millicores(used))
    return HeavyUser(uid, True, consumer_millicores(used), request_millicores(used), busiest.pid, busiest.command)


def _service_user(used: Consumer) -> HeavyUser:
    if (busiest := used.busiest_process) is None:
        return HeavyUser(used.name, False, consumer_millicores(used))
    return HeavyUser(used.name, False, consumer_millicores(used), 0, busiest.pid, busiest.command)


def _is_waiting(uid: str, scene: NodeScene) -> bool:
    frame = scene.frame_of(uid)
    return frame is not None and CPU_CONTENDED in frame.history.conditions.tracked


class CrowdingReader:
    def __init__(self) -> None:
        self.seconds = _QUIET_SECONDS
        self._since: float | None = None
        self._ranked: tuple[float, Crowding] | None = None
        self._heavy_since: dict[str, float] = {}  # by a pod's UID or a service's name

    def read(self, tree: Tree, layout: CgroupLayout, scene: NodeScene, thorough: bool = False) -> Reading[Crowding]:
        """A node that stays busy is ranked once for each window of its figures, and not at each read."""
        if self._ranked and self._ranked[0] == scene.load.at and not thorough:
            return self._ranked[1]
        facts = self._read(scene, thorough)
        self._ranked = (scene.load.at, facts) if isinstance(facts, Crowding) and facts.since is not None else None
        return facts

    def _read(self, scene: NodeScene, thorough: bool) -> Reading[Crowding]:
        load = scene.load
        if load.millicores is None or not load.cpus:
            return Unread(CPU_CROWDED, "there is no figure for the node's CPU use")
        self.seconds = _BUSY_SECONDS if load.crowded else _QUIET_SECONDS
        capacity = 1000 * load.cpus
        is_raised = CPU_CROWDED in scene.raised
        is_busy = load.millicores >= capacity * (_STILL_BUSY_SHARE if is_raised else _BUSY_SHARE)
        is_stolen = (load.steal_percent or 0) >= (_STILL_STEAL_PERCENT if is_raised else _STEAL_PERCENT)
        if not (is_busy or is_stolen):
            self._since = None
            self._heavy_since = {}
            return Crowding(capacity, load.millicores)
        began = load.at - load.window_seconds
        if self._since is None:
            self._since = began
        heavy = most_over_request(load, scene.pods.get)
        keys = [uid or used.name for uid, used in heavy]
        self._heavy_since = {key: self._heavy_since.get(key, began) for key in keys}

        def has_lasted(since: float) -> bool:
            return thorough or scene.at - since >= _LASTING_SECONDS

        # While the heaviest is new, the others may be only its victims, or what the window has left of an earlier burst.
        is_settled = is_raised or is_stolen or not heavy or has_lasted(self._heavy_since[keys[0]])
        if not (has_lasted(self._since) and is_settled):
            return Crowding(capacity, load.millicores)
        waiting = [uid for uid in load.pods if _is_waiting(uid, scene)]
        if not waiting:
            return Crowding(capacity, load.millicores, since=self._since)
        users = [
            _pod_user(uid, used, scene) if uid else _service_user(used)
            for rank, (uid, used) in enumerate(heavy)
            if rank == 0 or has_lasted(self._heavy_since[keys[rank]])
        ]
        return Crowding(
            capacity, load.millicores, load.steal_percent if is_stolen else None, self._since, users, waiting
        )
