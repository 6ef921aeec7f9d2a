"""Follows the kubelet and the runtime, and tells when one is dead, stopped, frozen, hung or restarting over and over.

A read of a well node takes a few small files of two remembered processes, and one CRI call. Any of these can be amiss for
a moment, as in an ordinary restart. So a trouble is first only suspected, and is told once it has lasted for its time in
`_PATIENCE`. The dear reads wait for a suspicion: the scan for a new process, the threads' stacks, systemd and the logs.

The runtime is the process that listens on the CRI socket, so a containerd that only serves Docker is never taken for it.
The kubelet cannot be called from a pod's network. But it reads or writes something every second, and the kernel counts
those system calls. One that does so and still fails the node shows in its Lease, which is read rarely, or on a cue.
"""

import os
import re
import time
from collections import Counter, deque
from collections.abc import Callable

from podthaw.api.evidence import QuoteSource, Tracer
from podthaw.api.stuck import FROZEN_STATES, NodeServices
from podthaw.errors import first_line
from podthaw.masking import mask
from podthaw.node import parse, scan
from podthaw.node.cgroups import CgroupReader
from podthaw.node.cri_ping import Ping, Pong
from podthaw.node.daemon_logs import RESTART_WINDOW_SECONDS, read_daemon_log, read_unit_state
from podthaw.node.discovery import CgroupLayout, find_pods
from podthaw.node.pool import DeadlinePool
from podthaw.node.runtime import SOCKETS, STATE_FOLDERS
from podthaw.node.services import Manager, daemon_of, kubelet_unit, runtime_unit
from podthaw.node.threads import read_status, read_tasks, read_waits, unit_in, unit_or_pod_of
from podthaw.node.tree import LiveTree, Tree, node_root
from podthaw.node.waits import wait_of
from podthaw.text import clip, printable
from podthaw.usage.daemons import Daemon, DaemonFacts, DaemonLog, KernelWait, Trouble, UnitState
from podthaw.usage.node_checks import NodeScene
from podthaw.usage.samples import TICKS_PER_SECOND, Stat, TaskSample

_WELL_SECONDS = 10
_SUSPICIOUS_SECONDS = 5
_THOROUGH_SECONDS = 1
_MAX_SEARCH_SECONDS = 600  # between scans for a daemon that is not found
_PING_SECONDS = 1
_STACK_SECONDS = 2
_MIN_DETAILS_SECONDS, _MAX_DETAILS_SECONDS = 10, 60  # between reads of systemd and the logs, as a trouble ages
# How long a trouble must last: in a sidecar, and in a thorough read, for which somebody waits.
_PATIENCE = {
    Trouble.DEAD: (18, 2),  # kubeadm's unit waits 10 s before a restart
    Trouble.RESTARTING: (0, 0),
    Trouble.STOPPED: (9, 2),
    Trouble.TRACED: (9, 2),
    Trouble.FROZEN: (9, 2),
    Trouble.HUNG: (19, 12),  # a kubelet with nothing else to do writes its Lease every 10 s
    Trouble.STARVED: (120, 12),
    Trouble.NOT_SERVING: (90, 2),  # a runtime refuses calls while it loads its containers
    Trouble.NO_HEARTBEAT: (60, 0),  # after an API outage, a kubelet can take 45 s to drop its dead connection
}
_MAX_THOROUGH_SECONDS = 15
_MIN_SILENT_READS = 3  # so that one stall of the whole node, or of the sidecar, proves nothing
_START_SECONDS = 90  # for which a new process need not serve
_LOOP_RESTARTS = 3
_STABLE_SECONDS = 60  # a run this long, and twice as long as those before it, ends a restart loop
_LEASE_SECONDS = 300
_CUED_LEASE_SECONDS = 15
_MAX_FRAMES = 12
_FREEZER_WAITS = ("do_freezer_trap", "__refrigerator")
_COMMANDS = {"containerd": "containerd", "cri-o": "crio"}
# /proc/PID/cgroup on v2 and on v1. Seen from a cgroup namespace, the path begins with /.. once or more.
#   0::/system.slice/containerd.service
#   7:freezer:/
_V2_CGROUP = re.compile(rb"(?m)^0::(?:/\.\.)*(.*)$")
_V1_CGROUP = re.compile(rb"(?m)^\d+:freezer:(?:/\.\.)*(.*)$")

_stack_pool = DeadlinePool(4)


def _telling_wait(tasks: list[TaskSample]) -> KernelWait | None:
    """The wait of most threads among those that do not merely idle. A wait for storage comes first."""
    unusual = [
        task
        for task in tasks
        if task.status.state == "D"
        or wait_of(task.wchan, task.stack)
        or (task.status.state == "S" and (task.wchan or "").endswith(("pipe_write", "sock_alloc_send_pskb")))
        or (task.status.state == "S" and task.wchan in (*_FREEZER_WAITS, "locks_lock_inode_wait"))
    ]
    if not unusual:
        return None
    sizes = Counter(task.wchan for task in unusual)
    task = max(unusual, key=lambda task: (wait_of(task.wchan, task.stack) is not None, sizes[task.wchan]))
    return KernelWait(sizes[task.wchan], task.wchan, list(task.stack[:_MAX_FRAMES]))


class _Followed:
    """One daemon through its restarts."""

    def __init__(self, tree: Tree, command: str, unit: str | None, speaker: QuoteSource) -> None:
        self._tree = tree
        self._speaker = speaker
        self.command = command
        self.unit = unit
        self.stat: Stat | None = None
        self.cgroup: bytes | None = None  # /proc/PID/cgroup of its last process
        self.idle_since: float | None = None  # it has made no read or write since
        self.is_starting = False  # it was seen to end, and its successor has answered no call yet
        self._calls: tuple[int | None, int | None] = (None, None)
        self._read_at = 0.0
        self._ends = deque[float](maxlen=100)
        self._suspicion: Trouble | None = None
        self._since = 0.0
        self._recovered_at: float | None = None
        self._runnable = deque[bool](maxlen=5)  # whether a thread waited for a CPU, at each read of this silence
        self._wait: KernelWait | None = None
        self._frozen_cgroup: str | None = None
        self._details_at = float("-inf")
        self._details_of: Trouble | None = None
        self.unit_state: UnitState | None = None
        self._log: DaemonLog | None = None

    @property
    def started_at(self) -> float:
        return self.stat.start_ticks / TICKS_PER_SECOND if self.stat else 0

    def _stat(self, pid: int) -> Stat | None:
        stat = parse.stat(self._tree.read(f"proc/{pid}/stat"), self._tree.page_size)
        return stat if stat and stat.state not in "ZX" else None

    def adopt(self, pid: int, now: float) -> None:
        if stat := self._stat(pid):
            self.stat = stat
            self.command = clip(printable(stat.command), 64)
            self.cgroup = self._tree.read(f"proc/{pid}/cgroup")
            self.unit = unit_in(self.cgroup or b"") or self.unit
            self._calls = (None, None)
            self._details_of = None
            self._runnable.clear()
            self.refresh(now)

    def refresh(self, now: float) -> None:
        """Rereads the remembered process, and forgets it if it has ended."""
        if self.stat is None:
            return
        stat = self._stat(self.stat.pid)
        if stat is None or stat.start_ticks != self.stat.start_ticks:
            self.stat = self.idle_since = self._details_of = None
            self._ends.append(now)
            self.is_starting = True
            return
        io = self._tree.read(f"proc/{stat.pid}/io")
        calls = parse.keyed(io, b"syscr:"), parse.keyed(io, b"syscw:")
        if not any(calls):  # the kernel does not count them
            calls = stat.ticks, None
        if calls != self._calls:
            self.idle_since = None
        elif self.idle_since is None:
            self.idle_since = self._read_at
        self.stat, self._calls, self._read_at = stat, calls, now

    def halt(self, layout: CgroupLayout) -> Trouble | None:
        """What keeps the process from running at all."""
        if self.stat is None:
            return Trouble.DEAD
        if self.stat.state == "T":
            return Trouble.STOPPED
        if self.stat.state == "t" and self.idle_since is not None:  # strace stops it at each call, and lets it go on
            return Trouble.TRACED
        self._frozen_cgroup = None
        cgroup = (_V2_CGROUP if layout.v2 else _V1_CGROUP).search(
            self._tree.read(f"proc/{self.stat.pid}/cgroup") or b""
        )
        if cgroup and (mount := layout.mount_of("freezer")):
            path = parse.text(cgroup[1])
            cgroups = CgroupReader(self._tree, layout)
            if cgroups.freezer(mount + path)[0] in FROZEN_STATES:
                while path and not cgroups.freezer(mount + path)[1]:
                    path = path.rpartition("/")[0]
                self._frozen_cgroup = clip(path, 400) or None
                return Trouble.FROZEN
        return None

    def kind_of_silence(self) -> Trouble:
        """Reads the threads of a process that does not respond. One that waits for a CPU is slow, and not hung."""
        assert self.stat is not None
        pid = self.stat.pid

        def read() -> list[TaskSample]:
            tasks, _ = read_tasks(self._tree, pid)
            for task, (_, wchan, stack) in zip(tasks, read_waits(self._tree, tasks), strict=True):
                task.wchan, task.stack = wchan, stack
            return tasks

        # A read that runs out of time, as on a starved node, does not count towards a hang.
        if tasks := _stack_pool.run({pid: read}, _STACK_SECONDS).get(pid):
            self._wait = _telling_wait(tasks)
            if self._wait and self._wait.wchan in _FREEZER_WAITS:
                return Trouble.FROZEN
            self._runnable.append(any(task.status.state == "R" for task in tasks))
        return Trouble.STARVED if 2 * sum(self._runnable) > len(self._runnable) else Trouble.HUNG

    def read_details(self, trouble: Trouble, now: float) -> None:
        """Asks systemd and the logs, less often as the trouble ages."""
        has_ended = trouble in (Trouble.DEAD, Trouble.RESTARTING)
        age = now - self._since if self._suspicion else 0
        pause = min(max(_MIN_DETAILS_SECONDS, age / 4), _MAX_DETAILS_SECONDS)
        if trouble is self._details_of and now - self._details_at < pause:
            return
        is_same_trouble = trouble is self._details_of
        self._details_at, self._details_of = now, trouble
        root = node_root(self._tree.prefix)
        state = read_unit_state(root, self.unit) if self.unit and has_ended else None
        if has_ended:
            seconds = RESTART_WINDOW_SECONDS + (now - state.ended_at if state and state.ended_at else age)
        else:
            seconds = min(now - self.started_at, age + 60)
        log = read_daemon_log(root, self.unit, self._speaker, has_ended, seconds)
        # A read that timed out, or a log that has rotated, must not take away what was known.
        if state or not is_same_trouble:
            self.unit_state = state
        if log.error or not (is_same_trouble and self._log and (self._log.error or log.unread)):
            self._log = log

    @property
    def _is_main_process(self) -> bool:
        """RKE2, k0s and k3s restart their children themselves, so their unit says nothing of those."""
        return self.command.startswith(("k3s", "kubelite")) or daemon_of(self.unit or "") is not None

    def _restarts(self, now: float) -> int:
        """Of the last ten minutes. Where systemd tells them apart, those that a person asked for do not count."""
        seen = sum(now - at < RESTART_WINDOW_SECONDS for at in self._ends)
        if not self._is_main_process:
            return seen
        logged = self._log.restarts if self._log and now - self._details_at < RESTART_WINDOW_SECONDS else 0
        automatic = self.unit_state.restarts if self.unit_state else None
        if automatic is None:
            return max(seen, logged)
        if self._log and self._log.unread and self.stat is None and self._suspicion and now - self._since > 30:
            return automatic  # each run is too short to be seen
        return min(max(seen, logged), automatic)

    def _is_looping(self, now: float, thorough: bool) -> bool:
        recent = [at for at in self._ends if now - at < RESTART_WINDOW_SECONDS]
        if self.stat:
            usual_run = (recent[-1] - recent[0]) / (len(recent) - 1) if len(recent) >= _LOOP_RESTARTS else 0
            if now - self.started_at > max(_STABLE_SECONDS, 2 * usual_run):
                return False
            if not thorough and len(recent) < _LOOP_RESTARTS and self._suspicion is not Trouble.RESTARTING:
                return False
        elif not thorough and self._suspicion is None and len(recent) < _LOOP_RESTARTS:
            return False  # an ordinary restart is over by the next read, and costs no child
        self.read_details(Trouble.DEAD, now)
        state = self.unit_state
        if state and self._is_main_process and state.active not in ("active", "activating"):
            return False
        return self._restarts(now) >= _LOOP_RESTARTS

    def _has_lasted(self, trouble: Trouble, now: float, thorough: bool) -> bool:
        if trouble is Trouble.HUNG and len(self._runnable) < _MIN_SILENT_READS:
            return False
        if trouble is Trouble.NOT_SERVING and now - self.started_at < _START_SECONDS:
            return False
        return now - self._since >= _PATIENCE[trouble][thorough]

    def judge(self, trouble: Trouble | None, since: float, now: float, thorough: bool) -> Daemon:
        """Takes what this read found amiss, and since when. The result has a trouble once that has lasted."""
        if trouble in (None, Trouble.DEAD, Trouble.NOT_SERVING) and self._is_looping(now, thorough):
            trouble = Trouble.RESTARTING
        pid = self.stat.pid if self.stat else None
        if trouble is None:
            if self._suspicion:
                self._recovered_at = now
            self._suspicion = self._wait = None
            self._runnable.clear()
            return Daemon(self.command, pid, self.unit, recovered_at=self._recovered_at)
        pair = {trouble, self._suspicion}
        if not (len(pair) == 1 or pair in ({Trouble.HUNG, Trouble.STARVED}, {Trouble.DEAD, Trouble.RESTARTING})):
            self._since = since
        self._suspicion = trouble
        daemon = Daemon(self.command, pid, self.unit, suspected=True, since=self._since)
        if not self._has_lasted(trouble, now, thorough):
            return daemon
        daemon.trouble = trouble
        if trouble in (Trouble.DEAD, Trouble.RESTARTING):
            daemon.restarts = self._restarts(now)
            daemon.log = self._log
            daemon.unit_state = state = self.unit_state if self._is_main_process else None
            if state and state.ended_at and trouble is Trouble.DEAD:
                daemon.since = min(self._since, state.ended_at)
        elif trouble is Trouble.TRACED:
            daemon.tracer = self._tracer()
        elif trouble is Trouble.FROZEN:
            daemon.frozen_cgroup = self._frozen_cgroup
        elif trouble is not Trouble.STOPPED:
            self.read_details(trouble, now)
            daemon.wait, daemon.log = self._wait, self._log
        return daemon

    def _tracer(self) -> Tracer | None:
        status = self.stat and read_status(self._tree, self.stat.pid, self.stat.pid)
        tid = status.tracer_pid if status else None
        thread = read_status(self._tree, tid, tid) if tid else None
        if not (tid and thread):
            return None
        pid = thread.pid or tid
        process = read_status(self._tree, pid, pid) or thread
        return Tracer(tid, pid, clip(process.command, 64), *unit_or_pod_of(self._tree, pid))


class _LeaseWatch:
    """Tells since when the kubelet's Lease has been overdue at each read. While the API server is away, it tells nothing."""

    def __init__(self) -> None:
        self._read_at = float("-inf")
        self._renewed_at: float | None = None
        self._overdue_since: float | None = None

    def overdue_since(self, scene: NodeScene, now: float) -> float | None:
        # The node controller marks every pod not Ready once the Lease has run out, and the sidecar sees that for free.
        ready = (pod.ready_condition for pod in scene.pods.values())
        is_cued = self._overdue_since is not None or not any(c and c.status == "True" for c in ready)
        if now - self._read_at >= (_CUED_LEASE_SECONDS if is_cued else _LEASE_SECONDS):
            self._read_at = now
            lease = scene.kubelet_lease()
            # The kubelet dates its Lease by the node's clock, which is ours.
            if lease is None or time.time() - lease.renewed_at < lease.seconds:
                self._overdue_since = None
            elif self._overdue_since is None or lease.renewed_at != self._renewed_at:
                self._overdue_since = now
            self._renewed_at = lease.renewed_at if lease else None
        return self._overdue_since

    def is_confirmed(self, seconds: float) -> bool:
        return self._overdue_since is not None and self._read_at - self._overdue_since >= seconds


class DaemonReader:
    def __init__(self, sleep: Callable[[float], None] = time.sleep) -> None:
        self.seconds: float = _WELL_SECONDS
        self._sleep = sleep
        self._kubelet: _Followed | None = None
        self._runtime: _Followed | None = None
        self._services: NodeServices | None = None
        self._search_at = float("-inf")
        self._search_pause = _WELL_SECONDS
        self._socket: str | None = None  # relative to the node's root
        self._open_ping: Ping | None = None  # the oldest call that is still unanswered
        self._lease = _LeaseWatch()

    def read(self, tree: Tree, layout: CgroupLayout, scene: NodeScene, thorough: bool = False) -> DaemonFacts:
        tree = LiveTree(tree.prefix)  # a capture's tree would give the first reading of a file again
        now = scene.at
        facts = self._read_once(tree, layout, scene, now, thorough)
        while thorough and now - scene.at < _MAX_THOROUGH_SECONDS and (now == scene.at or _is_in_doubt(facts)):
            began = time.monotonic()
            self._sleep(_THOROUGH_SECONDS)
            facts = self._read_once(tree, layout, scene, now + _THOROUGH_SECONDS, thorough)
            now += max(_THOROUGH_SECONDS, time.monotonic() - began)
        is_amiss = any(daemon and daemon.suspected for daemon in (facts.kubelet, facts.runtime))
        self.seconds = _SUSPICIOUS_SECONDS if is_amiss else _WELL_SECONDS
        return facts

    def _read_once(self, tree: Tree, layout: CgroupLayout, scene: NodeScene, now: float, thorough: bool) -> DaemonFacts:
        followed = [daemon for daemon in (self._kubelet, self._runtime) if daemon]
        for daemon in followed:
            daemon.refresh(now)
        has_searched_all = True
        is_search_due = len(followed) < 2 and now >= self._search_at
        if is_search_due or any(daemon.stat is None for daemon in followed):
            has_searched_all = self._search(tree, layout, scene, now)
        facts = DaemonFacts(services=self._services, is_cgroup_v2=layout.v2)
        if self._kubelet and (self._kubelet.stat or has_searched_all):
            facts.kubelet = self._judge_kubelet(self._kubelet, layout, scene, now, thorough)
        if self._runtime and (self._runtime.stat or has_searched_all):
            facts.runtime = self._judge_runtime(self._runtime, tree, layout, now, thorough)
        return facts

    def _judge_kubelet(
        self, kubelet: _Followed, layout: CgroupLayout, scene: NodeScene, now: float, thorough: bool
    ) -> Daemon:
        if trouble := kubelet.halt(layout):
            return kubelet.judge(trouble, now, now, thorough)
        if kubelet.idle_since is not None:
            return kubelet.judge(kubelet.kind_of_silence(), kubelet.idle_since, now, thorough)
        overdue_since = self._lease.overdue_since(scene, now)
        is_confirmed = self._lease.is_confirmed(_PATIENCE[Trouble.NO_HEARTBEAT][thorough])
        if overdue_since is not None and is_confirmed and now - kubelet.started_at > _START_SECONDS:
            return kubelet.judge(Trouble.NO_HEARTBEAT, overdue_since, now, thorough)
        return kubelet.judge(None, now, now, thorough)

    def _judge_runtime(
        self, runtime: _Followed, tree: Tree, layout: CgroupLayout, now: float, thorough: bool
    ) -> Daemon:
        trouble = runtime.halt(layout)
        path = node_root(tree.prefix) + (self._socket or "")
        if trouble is None:
            pong = self._ping(path)
            # CRI-O listens before it restores its containers, and answers only after that.
            may_be_loading = runtime.is_starting and now - runtime.started_at < _START_SECONDS
            if pong is Pong.ANSWERED:
                runtime.is_starting = False
            elif pong is Pong.REFUSED or may_be_loading:
                trouble = Trouble.NOT_SERVING
            else:
                trouble = runtime.kind_of_silence()
        daemon = runtime.judge(trouble, now, now, thorough)
        daemon.socket = self._socket and f"/{self._socket}"
        if daemon.trouble == Trouble.NOT_SERVING:
            daemon.refusal = _refusal(path)
        return daemon

    def _ping(self, path: str) -> Pong:
        """Silent only while neither a new call nor the first unanswered one has an answer."""
        ping = Ping(path)
        pong = ping.wait(_PING_SECONDS)
        earlier = self._open_ping
        earlier_pong = earlier.wait(0) if earlier else None
        if pong is Pong.SILENT and earlier_pong is Pong.SILENT:
            ping.close()
            return pong
        if earlier:
            earlier.close()
        self._open_ping = ping if pong is Pong.SILENT else None
        return Pong.ANSWERED if pong is Pong.SILENT and earlier_pong is Pong.ANSWERED else pong

    def _search(self, tree: Tree, layout: CgroupLayout, scene: NodeScene, now: float) -> bool:
        """Looks for the daemons that have no known process. False if it may have missed one."""
        was_following_both = self._kubelet is not None and self._runtime is not None
        self._search_pause = _WELL_SECONDS if was_following_both else min(2 * self._search_pause, _MAX_SEARCH_SECONDS)
        self._search_at = now + self._search_pause
        found = scan.scan_processes(tree)
        # One in a PID namespace of its own belongs to a cluster that runs in containers on this node.
        daemons = [
            d for d in found.daemons if d.status and (d.status.pid_nesting < 0 or d.status.container_pid is None)
        ]
        if self._services is None or (self._kubelet is None and any(d.is_kubelet for d in daemons)):
            self._services = scan.read_services(tree, daemons, find_pods(tree, layout).kubelet_services)
        if self._kubelet is None or self._kubelet.stat is None:
            has_none = found.finished and not any(daemon.is_kubelet for daemon in found.daemons)
            self._find_kubelet(tree, daemons, self._services, now, has_none)
        if self._runtime is None or self._runtime.stat is None:
            self._find_runtime(tree, daemons, self._services, scene, now, found.finished)
        return found.finished

    def _find_kubelet(
        self, tree: Tree, daemons: list[scan.Daemon], services: NodeServices, now: float, has_none: bool
    ) -> None:
        kubelet = self._kubelet or _Followed(tree, "kubelet", kubelet_unit(services), QuoteSource.KUBELET)
        if pid := _kubelet_among(tree, daemons, kubelet.unit):
            kubelet.adopt(pid, now)
        if kubelet.stat or (self._kubelet is None and has_none and _is_down(tree, services, kubelet.unit)):
            self._kubelet = kubelet

    def _find_runtime(
        self,
        tree: Tree,
        daemons: list[scan.Daemon],
        services: NodeServices,
        scene: NodeScene,
        now: float,
        saw_all: bool,
    ) -> None:
        root = node_root(tree.prefix)
        sockets = [self._socket] if self._socket else _sockets_for(scene)
        try:
            socket, pid = _serving_socket(root, sockets)
        except PermissionError:
            return
        runtime = self._runtime
        if runtime is None:
            if socket is None:  # the files that a runtime leaves behind tell which one served the kubelet
                socket = next((path for path in sockets if os.path.exists(root + path) and _has_pods(root, path)), None)
            command = _command_at(socket) if socket else _command_by_state(root)
            if command is None:
                return
            unit = runtime_unit(services, command, socket and f"/{socket}")
            runtime = _Followed(tree, command, unit, QuoteSource.RUNTIME)
        self._socket = self._socket or socket
        namesake = _runtime_among(tree, daemons, runtime)
        if self._socket and (pid := pid or namesake):  # a new process may not listen yet
            runtime.adopt(pid, now)
        elif namesake:  # it may serve on a socket that we do not know, or not listen yet
            self._runtime = None
            return
        if runtime.stat or (self._runtime is None and saw_all and _is_down(tree, services, runtime.unit)):
            self._runtime = runtime


def _is_in_doubt(facts: DaemonFacts) -> bool:
    return any(daemon and daemon.suspected and not daemon.trouble for daemon in (facts.kubelet, facts.runtime))


def _kubelet_among(tree: Tree, daemons: list[scan.Daemon], unit: str | None) -> int | None:
    """The one in its unit, or else one started some other way. A k3s in a login's scope is only `k3s kubectl`."""
    candidates = []
    for daemon in daemons:
        found = unit_in(tree.read(f"proc/{daemon.pid}/cgroup") or b"")
        if daemon.command == "kubelet" or (daemon.is_kubelet and not (found or "").startswith("session-")):
            candidates.append((found != unit, daemon.pid))
    return min(candidates)[1] if candidates else None


def _runtime_among(tree: Tree, daemons: list[scan.Daemon], runtime: _Followed) -> int | None:
    """Only one in the runtime's unit or cgroup, since Docker, Talos and Bottlerocket run a second containerd."""
    for daemon in daemons:
        cgroup = tree.read(f"proc/{daemon.pid}/cgroup") or b""
        is_in_place = cgroup == runtime.cgroup or (runtime.unit is not None and unit_in(cgroup) == runtime.unit)
        if daemon.command == runtime.command and is_in_place:
            return daemon.pid
    return None


def _is_down(tree: Tree, services: NodeServices, unit: str | None) -> bool:
    """For a daemon that was never seen, and so may only have a name that we do not know."""
    if services.manager in (Manager.TALOS, Manager.BOTTLEROCKET):
        return True
    state = read_unit_state(node_root(tree.prefix), unit) if unit else None
    return state is not None and state.load in ("loaded", "masked") and state.active != "active"


def _command_at(socket: str) -> str:
    return next((command for command in ("crio", "cri-dockerd") if command in socket), "containerd")


def _has_pods(root: str, socket: str) -> bool:
    """Whether Kubernetes' containers lie beside the socket. Docker's containerd has none."""
    beside = f"{os.path.dirname(socket)}/"
    return beside != "run/" and any(
        f"{path}/".startswith(beside) and os.path.isdir(root + path) for path in STATE_FOLDERS
    )


def _command_by_state(root: str) -> str | None:
    """A runtime that is shut down removes its socket, and leaves the folders of the containers that still run."""
    return next((_COMMANDS[name] for folder, name in STATE_FOLDERS.items() if os.path.isdir(root + folder)), None)


def _sockets_for(scene: NodeScene) -> list[str]:
    """The sockets that can be the kubelet's. Its containers' IDs name the runtime, as in cri-o://5a5a…."""
    ids = (status.container_id for pod in scene.pods.values() for status in pod.running_containers)
    scheme = next(filter(None, ids), "").partition("://")[0]
    command = (_COMMANDS | {"docker": "cri-dockerd"}).get(scheme)
    return [socket for socket in SOCKETS if command in (None, _command_at(socket))]


def _serving_socket(root: str, sockets: list[str]) -> tuple[str | None, int | None]:
    """The first socket that does not refuse CRI calls, and the process behind it."""
    for socket in sockets:
        ping = Ping(root + socket)
        pong = ping.wait(_PING_SECONDS)
        ping.close()
        if pong is not Pong.REFUSED:
            return socket, None if ping.server_pid == 1 else ping.server_pid  # systemd can listen on a daemon's behalf
    return None, None


def _refusal(path: str) -> str | None:
    from podthaw.node import cri  # on use: it takes 1 MiB

    try:
        cri.call(path, _STACK_SECONDS, "Version", cri.Version)
    except FileNotFoundError:
        return "its socket is gone"
    except ConnectionRefusedError:
        return "nothing listens on its socket"
    except OSError as error:
        return clip(printable(mask(first_line(error))), 300)
    return None
