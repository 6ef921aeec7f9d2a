"""The check of the kubelet and the runtime, on real processes and a real gRPC socket. Only the passing of time is made up."""

import ctypes
import os
import signal
import subprocess
import sys
import time
from dataclasses import dataclass
from typing import Annotated

import msgspec
import pytest
from pure_protobuf.annotations import Field
from pure_protobuf.message import BaseMessage

from podthaw.api.evidence import QuoteSource
from podthaw.api.stuck import NodeServices
from podthaw.explain.node_health.daemons import daemon_findings, sick_daemons
from podthaw.kube.pods import pod_of
from podthaw.node import cri, daemon_logs, daemons, logs
from podthaw.node.cri_ping import Ping, Pong
from podthaw.node.daemon_logs import parse_unit_state, summarise_log
from podthaw.node.daemons import DaemonReader
from podthaw.node.discovery import detect_layout
from podthaw.node.tree import LiveTree
from podthaw.reading import Unread
from podthaw.usage.daemons import Daemon, DaemonFacts, KernelWait, UnitState
from podthaw.usage.node_checks import KubeletLease, NodeScene
from tests.support import grpc_server
from tests.support.fake_node import put
from tests.support.stand_in_daemons import KUBELET, RUNTIME, SOCKET

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="reads real processes")

# The systemd lines and the kubelet's error are as public reports show them.
BAD_FLAG = [
    'E0823 13:53:14.926448    8691 run.go:72] "command failed" err="failed to parse kubelet flag: unknown flag: --fast"',
    "kubelet.service: Main process exited, code=exited, status=1/FAILURE",
    "kubelet.service: Failed with result 'exit-code'.",
    "kubelet.service: Scheduled restart job, restart counter is at 3.",
]
NO_RUNTIME = (
    'E0823 13:53:14.926448    8691 run.go:72] "command failed" err="failed to run Kubelet: validate service connection: '
    'validate CRI v1 runtime API for endpoint \\"unix:///run/containerd/containerd.sock\\": rpc error: code = Unavailable"'
)


class Host:
    """A folder that shows only our own processes, through links into the real /proc."""

    def __init__(self, root, monkeypatch):
        self.root, self.children, self.logs = root, [], {}
        self.skipped, self.lease, self.lease_reads, self.pods = 0, None, 0, {}
        self.units, self.journals, self.children_started = {}, {}, 0
        self.reader = DaemonReader(sleep=lambda seconds: time.sleep(0.03))
        put(root / "proc/1/status", "Name:\tsystemd\nState:\tS (sleeping)\n")
        put(root / "sys/fs/cgroup/cgroup.controllers", "")
        monkeypatch.setattr(daemons, "_PING_SECONDS", 0.25)
        monkeypatch.setattr(daemons, "read_unit_state", self._unit_state)
        monkeypatch.setattr(logs, "unit_journal_backwards", self._journal)
        monkeypatch.chdir(root)  # a socket's path has at most 107 bytes

    def _unit_state(self, root, unit):
        self.children_started += 1
        return self.units.get(unit)

    def _journal(self, root, unit, seconds):
        self.children_started += 1
        return iter([(time.time(), line) for line in reversed(self.journals.get(unit, []))])

    def start(self, script, unit, *arguments):
        reading, writing = os.pipe()
        environment = os.environ | {"PYTHONPATH": os.path.dirname(os.path.dirname(os.path.dirname(__file__)))}
        child = subprocess.Popen([sys.executable, "-c", script, *arguments], stdout=writing, env=environment)
        self.children.append(child)
        self.logs[child.pid] = reading, writing
        os.read(reading, 1)
        put(self.root / f"proc/{child.pid}/cgroup", f"0::/system.slice/{unit}\n")
        for name in ("stat", "status", "io", "task"):
            (self.root / f"proc/{child.pid}/{name}").symlink_to(f"/proc/{child.pid}/{name}")
        return child

    def kubelet(self, name="kubelet", unit="kubelet.service"):
        return self.start(KUBELET, unit, name, "0.002")

    def runtime(self, name="containerd", unit="containerd.service", socket=SOCKET, service="runtime.v1.RuntimeService"):
        (self.root / socket).parent.mkdir(parents=True, exist_ok=True)
        return self.start(RUNTIME, unit, name, socket, service)

    def end(self, child):
        child.kill()
        child.wait()
        for name in ("stat", "status", "io", "task", "cgroup"):
            (self.root / f"proc/{child.pid}/{name}").unlink()
        (self.root / f"proc/{child.pid}").rmdir()

    def fill_log(self, child):
        descriptor = os.open(f"/proc/self/fd/{self.logs[child.pid][1]}", os.O_WRONLY | os.O_NONBLOCK)
        with pytest.raises(BlockingIOError):
            while True:
                os.write(descriptor, b".")
        os.close(descriptor)

    def _lease(self):
        self.lease_reads += 1
        return self.lease

    def read(self, thorough=False):
        time.sleep(0.02)
        tree = LiveTree(str(self.root))
        now = time.clock_gettime(time.CLOCK_BOOTTIME) + self.skipped
        self.scene = NodeScene("node1", now, 1_767_600_000, self.pods, kubelet_lease=self._lease)
        facts = self.reader.read(tree, detect_layout(tree), self.scene, thorough)
        self.facts = msgspec.json.decode(msgspec.json.encode(facts), type=DaemonFacts)
        return list(daemon_findings(self.facts, self.scene))

    def watch(self, seconds):
        """Reads as the sidecar does, until there is a finding or the time is up."""
        until = self.skipped + seconds
        while self.skipped + self.reader.seconds <= until:
            self.skipped += self.reader.seconds
            if found := self.read():
                print(*(f"{finding.summary}\n{finding.next_step}" for finding in found), sep="\n")
                return found
        return []


@pytest.fixture
def host(tmp_path_factory, monkeypatch):
    host = Host(tmp_path_factory.mktemp("n"), monkeypatch)
    yield host
    for child in host.children:
        child.kill()
        child.wait()
        for descriptor in host.logs[child.pid]:
            os.close(descriptor)


@pytest.fixture
def pair(host):
    pair = host.kubelet(), host.runtime()
    assert host.read() == []
    return pair


def pod(uid, phase="Running", ready="True", **metadata):
    status = {"phase": phase, "conditions": [{"type": "Ready", "status": ready}]}
    return pod_of(
        {"metadata": {"name": uid, "namespace": "shop", "uid": uid, **metadata}, "spec": {}, "status": status}
    )


def actions(finding):
    return [remedy.action for remedy in finding.remedies]


def test_a_well_node_and_an_ordinary_restart_raise_nothing_and_cost_no_child_and_few_requests(host, pair):
    host.pods = {"a": pod("a")}
    assert host.watch(200) == [] and host.lease_reads == 1
    host.end(pair[0])
    assert host.watch(10) == []
    host.kubelet()
    assert host.watch(100) == [] and host.children_started == 0


def test_a_kubelet_that_was_stopped_through_systemd(host, pair):
    host.pods = {
        "well": pod("well"),
        "new": pod("new", "Pending"),
        "old": pod("old", deletionTimestamp="2026-01-01T00:00:00Z"),
    }
    host.units["kubelet.service"] = UnitState("loaded", "inactive", "success", 0, 0)
    host.journals["kubelet.service"] = [
        'E0823 13:53:14.926448    8691 kubelet.go:1] "Something old" err="unrelated"',
        "Stopping kubelet.service...",
        "kubelet.service: Deactivated successfully.",
    ]
    host.end(pair[0])
    [found] = host.watch(30)
    assert (found.type, found.reason, actions(found)) == ("KubeletUnhealthy", "Dead", ["RestartService"])
    assert "`systemctl stop`" in found.summary and "unrelated" not in found.summary
    assert [victim.name for victim in found.victims] == ["old", "new"] and found.whole_node
    assert "`kubectl podthaw release node/node1`" in found.next_step and "`systemctl restart kubelet" in found.next_step
    host.reader = DaemonReader(sleep=lambda seconds: None)  # a capture, which never saw it run
    assert [finding.reason for finding in host.read(thorough=True)] == ["Dead"]
    host.kubelet()
    assert host.watch(10) == []


def test_a_restart_loop_quotes_the_error_and_offers_no_restart(host, pair):
    host.units["kubelet.service"] = UnitState("loaded", "activating", "exit-code", 4, 1)
    host.journals["kubelet.service"] = 4 * BAD_FLAG
    host.end(pair[0])
    [found] = host.watch(30)
    assert (found.reason, found.remedies) == ("Restarting", [])
    assert "4 times" in found.summary and "status 1" in found.summary and "unknown flag: --fast" in found.summary
    host.units["kubelet.service"] = UnitState("loaded", "active", "success", 0)  # mended, and started by hand
    host.kubelet()
    assert host.watch(10) == []


def test_restarts_by_hand_are_no_loop(host, pair):
    host.units["kubelet.service"] = UnitState("loaded", "active", "success", 0)
    kubelet = pair[0]
    for _ in range(4):
        host.end(kubelet)
        kubelet = host.kubelet()
        assert host.read() == []
    host.units["kubelet.service"] = UnitState("loaded", "active", "success", 5)
    host.end(kubelet)
    host.kubelet()
    assert [found.reason for found in host.read()] == ["Restarting"]


def test_a_kubelet_that_fails_on_a_dead_runtime_is_a_symptom(host, pair):
    host.units["kubelet.service"] = UnitState("loaded", "activating", "exit-code", 3, 1)
    host.journals["kubelet.service"] = 3 * [NO_RUNTIME, *BAD_FLAG[1:]]
    host.journals["containerd.service"] = [
        "panic: runtime error: index out of range, password=hunter2",
        "goroutine 1 [running]:",
        "containerd.service: Main process exited, code=exited, status=2/INVALIDARGUMENT",
    ]
    for child in pair:
        host.end(child)
    [found] = host.watch(30)
    assert (found.type, found.reason) == ("RuntimeUnhealthy", "Dead")
    assert "panic: runtime error" in found.summary and "kubelet is down as a result" in found.summary
    assert b"hunter2" not in msgspec.json.encode([found, host.facts])
    assert [daemon.command for daemon in sick_daemons(host.facts, host.scene)] == ["containerd"]
    host.runtime()
    assert host.watch(30) == []


def test_a_kubelet_that_died_of_a_runtime_that_is_back_only_needs_a_start(host, pair):
    host.units["kubelet.service"] = UnitState("loaded", "failed", "exit-code", 0, 1)
    host.journals["kubelet.service"] = [NO_RUNTIME, *BAD_FLAG[1:]]
    host.end(pair[0])
    [found] = host.watch(30)
    assert found.next_step.startswith("The runtime that it could not reach is back, so start it")


def test_a_stopped_a_frozen_and_a_traced_daemon(host, pair):
    kubelet, runtime = pair
    runtime.send_signal(signal.SIGSTOP)
    [found] = host.watch(20)
    assert (found.reason, actions(found)) == ("Stopped", ["ResumeProcess", "RestartService"])
    runtime.send_signal(signal.SIGCONT)
    assert host.watch(20) == []

    for path, asked in (("system.slice", 0), ("system.slice/kubelet.service", 1)):
        put(host.root / f"sys/fs/cgroup/{path}/cgroup.freeze", asked)
        put(host.root / f"sys/fs/cgroup/{path}/cgroup.events", f"frozen {asked}\n")
    [found] = host.watch(20)
    assert (found.reason, actions(found)) == ("Frozen", ["Thaw"]) and "/system.slice/kubelet.service" in found.summary
    (host.root / "sys/fs/cgroup/system.slice/kubelet.service/cgroup.events").unlink()

    if ctypes.CDLL(None).ptrace(16, kubelet.pid, 0, 0):  # PTRACE_ATTACH
        pytest.skip("ptrace is not allowed here")
    os.waitpid(kubelet.pid, 0)
    (host.root / f"proc/{os.getpid()}").symlink_to(f"/proc/{os.getpid()}")
    host.read()
    [found] = host.watch(30)
    assert (found.reason, found.culprits[0].pid) == ("Traced", os.getpid()) and "ResumeProcess" not in actions(found)


@pytest.mark.parametrize("which", [0, 1], ids=["kubelet", "runtime"])
def test_a_daemon_whose_log_nobody_reads_hangs(host, pair, which):
    host.fill_log(pair[which])
    time.sleep(0.02)
    [found] = host.watch(35)
    assert (found.about, found.reason, actions(found)) == (("kubelet", "containerd")[which], "Hung", ["RestartService"])
    assert "pipe_write" in found.summary
    host.reader, following = DaemonReader(sleep=lambda seconds: None), host.reader
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(daemons, "_PING_SECONDS", 0.01)
        assert [finding.reason for finding in host.read(thorough=True)] == ["Hung"]
    host.reader = following
    os.read(host.logs[pair[which].pid][0], 1 << 20)
    assert host.watch(10) == []


def test_a_runtime_that_answers_late_does_not_hang(host, pair):
    for _ in range(5):
        host.fill_log(pair[1])
        assert host.watch(10) == []
        os.read(host.logs[pair[1].pid][0], 1 << 20)
        time.sleep(0.05)


def test_a_runtime_that_listens_before_it_serves_is_given_time_to_start(host, pair):
    """As CRI-O does, which restores its containers in between."""
    host.end(pair[1])
    host.fill_log(host.runtime())
    assert host.watch(80) == []
    assert [found.reason for found in host.watch(60)] == ["Hung"]


def test_a_runtime_whose_threads_cannot_be_read_in_time_is_not_called_hung(host, pair, monkeypatch):
    host.fill_log(pair[1])
    monkeypatch.setattr(daemons, "_STACK_SECONDS", 0)
    assert host.watch(40) == [] and host.facts.runtime.suspected


@pytest.mark.parametrize(("wait", "causes"), [(None, 1), (KernelWait(1, "pipe_write"), 2)])
def test_a_kubelet_that_waits_in_silence_for_a_hung_runtime_is_a_symptom(wait, causes):
    kubelet = Daemon("kubelet", 7, "kubelet.service", "Hung", suspected=True, since=60, wait=wait)
    runtime = Daemon("containerd", 8, "containerd.service", "Hung", suspected=True, since=50)
    found = list(daemon_findings(DaemonFacts(kubelet, runtime), NodeScene("node1", 100, 0)))
    assert found[0].type == "RuntimeUnhealthy" and len(found) == causes


def test_a_lease_counts_only_while_the_api_server_answers(host, pair):
    host.pods = {"a": pod("a", ready="False")}
    assert host.watch(100) == []  # an outage
    host.lease = KubeletLease(time.time() - 500, 40)
    assert host.watch(50) == []  # the kubelet may need this long to come back
    host.journals["kubelet.service"] = [
        'E0823 13:53:14.926448    8691 controller.go:145] "Failed to ensure lease exists, will retry" err="Unauthorized"',
        'E0823 13:53:15.926448    8691 kubelet.go:1] "Something else" err="later"',
    ]
    [found] = host.watch(60)
    assert found.reason == "NoHeartbeat" and "Unauthorized" in found.summary
    host.lease = KubeletLease(time.time(), 40)
    host.skipped += 15
    assert host.read() == []


def test_k3s_beside_dockers_containerd(host):
    docker = host.runtime(service="containerd.services.containers.v1.Containers")
    k3s = host.kubelet("k3s-agent", "k3s-agent.service")
    embedded = host.runtime(unit="k3s-agent.service", socket="run/k3s/containerd/containerd.sock")
    assert host.read() == [] and host.facts.runtime.pid == embedded.pid
    docker.send_signal(signal.SIGSTOP)
    assert host.watch(40) == []
    host.end(k3s)
    host.end(embedded)
    [found] = host.watch(30)
    assert (found.type, found.remedies[0].target) == ("KubeletUnhealthy", "k3s-agent.service")
    assert "runtime is down with it" in found.summary


def test_a_second_containerd_in_no_unit_does_not_stand_in_for_a_dead_one(host):
    host.kubelet()
    host.runtime(unit="../system/runtime", socket="system/run/containerd.sock")  # as on Talos
    runtime = host.runtime(unit="../podruntime/runtime")
    assert host.read() == []
    host.end(runtime)
    assert [(found.type, found.reason) for found in host.watch(30)] == [("RuntimeUnhealthy", "Dead")]


def test_a_kubelet_that_is_killed_while_the_runtime_is_stopped_is_no_symptom(host, pair):
    pair[1].send_signal(signal.SIGSTOP)
    host.end(pair[0])
    host.watch(30)
    host.skipped += 10
    found = host.read()
    assert [finding.reason for finding in found] == ["Stopped", "Dead"]
    assert "--action RestartService --target kubelet.service" in found[1].next_step


def test_a_runtime_that_serves_no_cri(host):
    host.kubelet()
    host.runtime(service="containerd.services.containers.v1.Containers")
    assert [type(found) for found in host.read()] == [Unread]  # it may be Docker's
    (host.root / "run/containerd/io.containerd.runtime.v2.task/k8s.io").mkdir(parents=True)
    host.skipped += 30
    assert host.watch(60) == []
    [found] = host.watch(60)
    assert found.reason == "NotServing" and host.facts.runtime.refusal in found.summary
    assert "a restart begins that anew" in found.next_step


@dataclass
class StateValue(BaseMessage):
    state: Annotated[int, Field(1)] = 0


@dataclass
class ContainerFilter(BaseMessage):
    state: Annotated[StateValue | None, Field(2)] = None


@dataclass
class ListContainersRequest(BaseMessage):
    filter: Annotated[ContainerFilter | None, Field(1)] = None


def test_the_ping_asks_for_a_state_that_docker_knows(host):
    def list_containers(request):
        if request.filter.state.state == 3:  # cri-dockerd passes CONTAINER_UNKNOWN on
            raise ValueError("invalid filter 'status=unknown'")
        return cri.Empty()

    with grpc_server.serving() as serve:
        serve("cri.sock", {"/runtime.v1.RuntimeService/ListContainers": (ListContainersRequest, list_containers)})
        assert Ping("cri.sock").wait(5) is Pong.ANSWERED


def test_a_node_with_no_known_daemon_is_unchecked(host):
    assert [found.what for found in host.read()] == ["KubeletUnhealthy", "RuntimeUnhealthy"]


def findings_of(manager="Systemd", **daemon):
    facts = DaemonFacts(
        Daemon("kubelet", 7), Daemon("containerd", unit="containerd.service", **daemon), NodeServices(manager)
    )
    return list(daemon_findings(facts, NodeScene("node1", 100, 0)))


def test_no_restart_is_offered_where_it_cannot_work():
    on_a_disk = KernelWait(2, "io_schedule", ["io_schedule", "jbd2_log_wait_commit"])
    for found, words in (
        (findings_of(trouble="Hung", pid=8, wait=on_a_disk), "block device"),
        (findings_of(trouble="Starved", pid=8), "Take load off"),
        (findings_of(trouble="Dead", unit_state=UnitState("masked", "inactive")), "systemctl unmask"),
        (findings_of("Talos", trouble="Dead"), "talosctl -n node1 reboot"),
    ):
        assert found[0].remedies == [] and words in found[0].next_step


def test_an_oom_kill_quotes_no_earlier_error():
    lines = [
        *BAD_FLAG,
        'E0823 13:53:15.926448    8691 kubelet.go:1] "Something else" err="harmless"',
        "kubelet.service: A process of this unit has been killed by the OOM killer.",
        "kubelet.service: Main process exited, code=killed, status=9/KILL",
    ]
    log = summarise_log([(0, line) for line in reversed(lines)], QuoteSource.KUBELET, True, 0)
    state = parse_unit_state(
        "ActiveState=failed\nExecMainCode=2\nExecMainStatus=9\nExecMainExitTimestampMonotonic=5000000\n"
    )
    assert (state.signal, state.exit_code, state.ended_at) == (9, None, 5)
    [found] = findings_of(trouble="Dead", log=log, unit_state=state)
    assert "for lack of memory" in found.summary and found.quotes == []


def test_the_logs_stay_unread_if_they_are_turned_off(monkeypatch):
    monkeypatch.setenv(daemon_logs.LOGS_VARIABLE, "off")
    assert daemon_logs.read_daemon_log("/nowhere/", "kubelet.service", QuoteSource.KUBELET, True, 60).unread
