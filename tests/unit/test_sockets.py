"""The conditions about sockets, through the sampler, on real sockets in a network namespace of the test's own.

The cgroup is a fake and the test turns the clock, so only what the kernel times, such as a retransmission, takes time.
"""

import os
import shutil
import socket
import subprocess
import sys
import time

import pytest

from podthaw.api.usage import LISTEN_OVERFLOW, NEAR_PORT_LIMIT, PEER_UNANSWERED, SOCKETS_LEAKING
from podthaw.bundle.capture import capture_samples
from podthaw.explain.running.peers import SOCKET_CONDITIONS
from podthaw.node import socket_scans
from podthaw.node.sockets import listener_of, listening_rows
from podthaw.node.tree import LiveTree, MemoryTree
from podthaw.usage.sockets import SocketGroup, _close_wait, sampling_rank
from podthaw.usage.status import pod_usage
from podthaw_cli.backends.bundle import _replay
from podthaw_sidecar.sampler import loop
from tests.support.fake_node import FakeNode
from tests.support.sampling import uid

POD = r"""
import ctypes, fcntl, resource, select, struct, sys, threading
from socket import *
fcntl.ioctl(socket(), 0x8914, struct.pack("16sH22x", b"lo", 0x41))  # brings it up
resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
held = []
def sysctl(name, value):
    with open(f"/proc/sys/net/ipv4/{name}", "w") as file:
        file.write(value)
def listen(port, host="127.0.0.1", backlog=1000):
    return create_server((host, port), family=AF_INET6 if ":" in host else AF_INET, backlog=backlog)
def pair(server):
    return create_connection(server.getsockname()[:2]), server.accept()[0]
def connect_in_background(port):
    held.append(client := socket())
    client.setblocking(False)
    client.connect_ex(("127.0.0.1", port))
def deafen(sock):  # a filter that drops every packet
    program = ctypes.create_string_buffer(struct.pack("HBBI", 6, 0, 0, 0))
    sock.setsockopt(SOL_SOCKET, 26, struct.pack("HP", 1, ctypes.addressof(program)))
def udp(host, port):
    sock = socket(AF_INET6 if ":" in host else AF_INET, SOCK_DGRAM)
    sock.bind((host, port))
    return sock
def ask(server, connected=True):
    client = socket(server.family, SOCK_DGRAM)
    if connected:
        client.connect(server.getsockname())
    for _ in range(2):
        client.sendto(b"query", server.getsockname())
    return client
for line in sys.stdin:
    exec(line)
    print(flush=True)
"""


class SocketPod:
    def __init__(self, folder, monkeypatch, process):
        self.process, self.folder, self.now = process, folder, 1000.0
        monkeypatch.setattr(loop, "clock", lambda: self.now)
        pod = FakeNode(folder).pod(uid(0))
        shutil.rmtree(folder / "proc")
        (folder / "proc").mkdir()
        own = os.getpid()  # it stands for the node's PID 1
        for name, target in (
            ("1", own),
            (own, own),
            (process.pid, process.pid),
            ("uptime", "uptime"),
            ("stat", "stat"),
        ):
            (folder / f"proc/{name}").symlink_to(f"/proc/{target}")
        self.cgroups = pod, pod.container("app")
        self.cgroups[1].set_pids(process.pid)
        self.sampler, self.tables_read = loop.Sampler(str(folder)), []
        lines = LiveTree.lines
        monkeypatch.setattr(LiveTree, "lines", lambda tree, path: (self.tables_read.append(path), lines(tree, path))[1])

    def do(self, code):
        self.process.stdin.write(code + "\n")
        self.process.stdin.flush()
        assert self.process.stdout.readline() == "\n"

    def run(self, seconds, each_round=None, is_idle=False):
        """Returns the status. `ever_raised` also has the conditions that came and went."""
        seen = set()
        for _ in range(seconds // 10):
            if each_round:
                self.do(each_round)
            self.now += 10
            for cgroup in () if is_idle else self.cgroups:
                cgroup.set_cpu(self.now / 4)
            self.sampler.tick()
            seen |= self.sampler.history(uid(0)).conditions.raised_types
        self.ever_raised = seen.intersection(SOCKET_CONDITIONS)
        return pod_usage(self.sampler.history(uid(0)), None, 0, 15)

    def scans(self, table):
        return sum(path.endswith(f"/net/{table}") for path in self.tables_read)


@pytest.fixture
def pod(tmp_path, monkeypatch):
    if subprocess.run(["sh", "-c", "unshare -nm true"], capture_output=True).returncode:
        pytest.skip("needs the right to make a network namespace")
    command = ["unshare", "-nm", sys.executable, "-SIc", POD]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as process:
        started = SocketPod(tmp_path / "node", monkeypatch, process)
        started.do("pass")
        started.run(20)
        yield started
        process.kill()


def only(status, kind):
    [condition] = [condition for condition in status.conditions if condition.type in SOCKET_CONDITIONS]
    assert condition.type == kind
    return condition


def peers(status):
    return [(peer.address, peer.port) for peer in status.sockets.peers] if status.sockets else []


def assert_all_well(pod, status):
    assert not pod.ever_raised
    assert not set(status.unchecked) & set(SOCKET_CONDITIONS)


LEAK = "for _ in range({}): client, served = pair(server); served.close(); held.append(client)"


@pytest.mark.parametrize(("host", "address"), [("127.0.0.1", "127.0.0.1:5432"), ("::1", "[::1]:5432")])
def test_a_client_that_never_closes_is_named_with_its_peer_until_it_does(pod, host, address):
    pod.do(f"server = listen(5432, {host!r})")
    status = pod.run(120, LEAK.format(20))
    message = only(status, SOCKETS_LEAKING).message
    assert f"(PID {pod.process.pid})" in message and f"connections to {address} in CLOSE-WAIT" in message
    assert peers(status) == [(host, 5432)]
    pod.do("held.clear()")
    assert pod.run(120, is_idle=True).conditions == []


def test_a_leak_is_followed_although_newer_sockets_get_lower_inode_numbers():
    def group(inodes):
        return SocketGroup("10.0.0.1", 80, len(inodes), inodes=tuple(sorted(inodes, key=sampling_rank)[:16]))

    seen = _close_wait(None, group(range(5000, 5140)), 0)
    assert _close_wait(seen, group([*range(5000, 5140), *range(3000, 3100)]), 10).times == 2
    assert _close_wait(seen, group(range(3000, 3140)), 10).times == 1


def test_a_server_that_never_closes_is_told_by_its_port(pod):
    pod.do("server = listen(8080)")
    pod.do("for _ in range(600): client, served = pair(server); client.close(); held.append(served)")
    status = pod.run(100)
    assert "600 connections from clients of its port 8080 in CLOSE-WAIT" in only(status, SOCKETS_LEAKING).message
    assert peers(status) == []


@pytest.mark.parametrize(
    ("once", "each_round"),
    [
        pytest.param(LEAK.format(200), "pair(server)", id="an idle pool"),
        pytest.param("for _ in range(600): create_connection(('127.0.0.1', 80)).close()", None, id="not accepted"),
        pytest.param(
            "pass",
            "held = [p[1] for p in [pair(server) for _ in range(510)]]",
            id="closed a moment later",
        ),
    ],
)
def test_what_only_looks_like_a_leak(pod, once, each_round):
    pod.do("server = listen(80)")
    pod.do(once)
    assert_all_well(pod, pod.run(120, each_round))
    assert pod.scans("tcp")


def test_the_pods_own_port_range_counts(pod):
    pod.do("sysctl('ip_local_port_range', '40000 40049'); server = listen(443)")
    pod.do("held = [pair(server) for _ in range(50)]")
    status = pod.run(70)
    condition = only(status, NEAR_PORT_LIMIT)
    assert condition.message.startswith("50 connections to one address, 127.0.0.1:443, have used up")
    assert "40000 to 40049" in condition.message and condition.reason == "HeldOpen"
    assert peers(status) == [("127.0.0.1", 443)]


def test_ports_are_not_short_while_the_connections_go_to_several_peers(pod):
    pod.do("sysctl('ip_local_port_range', '40000 40049'); servers = [listen(port) for port in (1, 2, 3)]")
    pod.do("held = [pair(server) for server in servers for _ in range(30)]")
    assert_all_well(pod, pod.run(70))


@pytest.mark.parametrize(("reuse", "raised"), [(0, {NEAR_PORT_LIMIT}), (1, set()), (2, set())])
def test_time_wait_takes_ports_unless_they_can_be_reused(pod, reuse, raised):
    pod.do(f"sysctl('ip_local_port_range', '40000 40049'); sysctl('tcp_tw_reuse', '{reuse}'); server = listen(443)")
    pod.do("for client, served in [pair(server) for _ in range(48)]: client.close(); served.close()")
    status = pod.run(70)
    assert pod.ever_raised == raised
    assert [condition.reason for condition in status.conditions] == ["TimeWait"] * len(raised)


def test_a_queue_that_overflows_is_named_with_its_port_and_process(pod):
    pod.do("metrics, server = listen(9090), listen(8080, backlog=4)")
    pod.do("clients = [create_connection(('127.0.0.1', 8080)) for _ in range(5)]")
    status = pod.run(100, "connect_in_background(8080); held.clear()")
    message = only(status, LISTEN_OVERFLOW).message
    assert "port 8080 overflows, and drops about 6 attempts to connect a minute" in message
    assert "holds 5 connections" in message and f"(PID {pod.process.pid})" in message
    assert status.sockets.full_ports == [8080]
    assert pod.run(100, is_idle=True).conditions == []


def test_the_queue_of_a_server_that_has_long_been_idle_is_told_within_three_minutes(pod):
    pod.do("server = listen(8080, backlog=1)")
    pod.run(20)
    pod.run(130, is_idle=True)
    pod.do("clients = [create_connection(('127.0.0.1', 8080)) for _ in range(2)]")
    only(pod.run(180, "connect_in_background(8080); held.clear()", is_idle=True), LISTEN_OVERFLOW)


def test_one_burst_of_overflows_raises_nothing(pod):
    pod.do("server = listen(8080, backlog=1); [connect_in_background(8080) for _ in range(30)]; held.clear()")
    assert_all_well(pod, pod.run(200))


def test_connects_that_get_no_answer_are_told_once_they_last(pod):
    pod.do("server = listen(5432); deafen(server); [connect_in_background(5432) for _ in range(3)]")
    time.sleep(1.2)
    pod.run(20)
    assert not pod.ever_raised
    status = pod.run(30, is_idle=True)
    condition = only(status, PEER_UNANSWERED)
    assert condition.reason == "Connect" and "Connects to 127.0.0.1:5432 have had no answer" in condition.message
    assert f"(PID {pod.process.pid})" in condition.message and "3 connections" in condition.message
    assert peers(status) == [("127.0.0.1", 5432)]


@pytest.mark.parametrize(("waiting", "raised"), [(1, set()), (3, {PEER_UNANSWERED})])
def test_a_prober_of_many_peers_is_well_while_connects_to_a_dead_one_do_not_pile_up(pod, waiting, raised):
    pod.do("held = [pair(server) for server in map(listen, range(9000, 9030))]")
    pod.do("servers = [listen(port) for port in (1, 2, 3)]; [deafen(server) for server in servers]")
    pod.do(f"for port in (1, 2, 3) * {waiting}: connect_in_background(port)")
    time.sleep(1.2)
    pod.run(90)
    assert pod.scans("tcp") and pod.ever_raised == raised


def test_data_that_is_resent_in_vain_counts_for_a_server_but_not_for_a_client_that_vanished(pod):
    pod.do("servers = listen(5432), listen(80); (client, db), (visitor, served) = map(pair, servers)")
    pod.do("deafen(db); deafen(visitor); client.send(b'query'); served.send(b'page')")
    time.sleep(3.8)
    status = pod.run(60)
    assert only(status, PEER_UNANSWERED).reason == "Data"
    assert peers(status) == [("127.0.0.1", 5432)]


def name_server(pod, host):
    (conf := pod.folder / "resolv.conf").write_text(f"search svc\nnameserver {host}\n")
    subprocess.run(
        ["nsenter", "-m", "-t", str(pod.process.pid), "mount", "--bind", conf, "/etc/resolv.conf"], check=True
    )
    pod.do(f"server = udp({host!r}, 53)")


@pytest.mark.parametrize("host", ["127.0.0.9", "::1"])
def test_a_dns_server_that_does_not_answer(pod, host):
    name_server(pod, host)
    status = pod.run(130, "held = ask(server)")
    assert only(status, PEER_UNANSWERED).reason == "DNS"
    assert peers(status) == [(host, 53)]
    assert status.sockets.peers[0].resolver is not os.path.islink("/etc/resolv.conf")


@pytest.mark.skipif(os.path.islink("/etc/resolv.conf"), reason="a pod's is never a link")
@pytest.mark.parametrize("waits", [True, False])
def test_unconnected_sockets_are_lookups_only_if_their_process_waits(pod, waits):
    name_server(pod, "127.0.0.9")
    if waits:
        pod.do("threading.Thread(target=select.poll().poll, daemon=True).start()")
    status = pod.run(90, "held = ask(server, connected=False)")
    assert peers(status) == [("127.0.0.9", 53)] * waits
    assert not waits or "seem to have had no answer" in only(status, PEER_UNANSWERED).message


def test_lookups_that_are_answered_and_metrics_that_never_are_raise_nothing(pod):
    name_server(pod, "127.0.0.9")
    pod.do("threading.Thread(target=select.poll().poll, daemon=True).start()")
    pod.do("statsd = udp('127.0.0.1', 8125); sender = ask(statsd, connected=False)")
    metrics = "[sender.sendto(b'hits:1|c', statsd.getsockname()) for _ in range(50)]"
    assert_all_well(pod, pod.run(200, metrics))
    assert not pod.sampler.history(uid(0)).sockets.is_following
    answered = "held = ask(server); [(server.sendto(*server.recvfrom(9)), held.recv(9)) for _ in range(2)]"
    assert_all_well(pod, pod.run(200, f"{metrics}; {answered}"))


def test_a_resolvers_idle_socket_is_not_blamed_for_metrics_that_get_no_reply(pod):
    """As nginx and Envoy keep one."""
    name_server(pod, "127.0.0.9")
    pod.do("resolver = udp('127.0.0.1', 0); resolver.connect(server.getsockname()); statsd = udp('127.0.0.1', 8125)")
    pod.do("sender = ask(statsd)")
    assert_all_well(pod, pod.run(200, "[sender.send(b'hits:1|c') for _ in range(5)]"))


def test_a_resolv_conf_behind_a_filesystem_that_could_hang_is_not_opened(pod):
    """ramfs stands for any type that is not known to be local."""
    script = "mount -t ramfs ramfs /etc && echo nameserver 127.0.0.9 > /etc/resolv.conf"
    subprocess.run(["nsenter", "-m", "-t", str(pod.process.pid), "sh", "-c", script], check=True)
    pod.do("server = udp('127.0.0.9', 53)")
    [peer] = pod.run(130, "held = ask(server)").sockets.peers
    assert not peer.resolver


def test_a_busy_server_is_scanned_ever_more_seldom_and_a_small_one_never(pod):
    pod.do("server = listen(80)")
    assert_all_well(pod, pod.run(300, "pair(server)"))
    assert pod.tables_read == []
    pod.do("held = [pair(server) for _ in range(400)]")
    assert_all_well(pod, pod.run(3600, "held.append(pair(server)); del held[0]"))
    assert 1 <= pod.scans("tcp") <= 12


def test_a_scan_that_had_to_wait_is_made_although_the_traffic_has_stopped(pod):
    pod.do("server = listen(80); held = [pair(server) for _ in range(500)]")
    pod.run(400, "pair(server)")
    pod.do("for client, served in held: served.close()")
    assert only(pod.run(1000), SOCKETS_LEAKING).reason == "Client"


def test_a_table_that_is_cut_short_leaves_the_conditions_unchecked(pod, monkeypatch):
    monkeypatch.setattr(socket_scans, "_MAX_TCP_ROWS", 50)
    pod.do("server = listen(80); held = [pair(server) for _ in range(100)]")
    assert {NEAR_PORT_LIMIT, PEER_UNANSWERED, SOCKETS_LEAKING} <= set(pod.run(200, "pair(server)").unchecked)


def test_a_pod_on_the_hosts_network_is_unchecked(pod):
    pod.cgroups[1].set_pids(os.getpid())
    assert set(SOCKET_CONDITIONS) <= set(pod.run(30).unchecked)
    assert pod.tables_read == []


def test_a_capture_keeps_what_a_scan_found_and_not_the_table(pod):
    pod.do("sysctl('ip_local_port_range', '40000 40599'); server = listen(443)")
    pod.do(LEAK.format(600))
    samples = capture_samples(str(pod.folder), 2, 0.05, with_evidence=False)
    assert sum(len(data) for path, data in samples[0].files.items() if "/net/" in path) < 12_000
    conditions = pod_usage(_replay(samples)[uid(0)], None, 0).conditions
    assert [condition.type for condition in conditions] == [NEAR_PORT_LIMIT, SOCKETS_LEAKING]
    assert "40000 to 40599" in conditions[0].message and f"(PID {pod.process.pid})" in conditions[1].message


def test_listeners_come_with_their_queues():
    with socket.create_server(("127.0.0.1", 0)) as server, socket.create_connection(server.getsockname()):
        found = {
            (one.address, one.port): one.queued for one in map(listener_of, listening_rows(LiveTree(), os.getpid()))
        }
        assert found[server.getsockname()] == 1
    assert listening_rows(MemoryTree(), 1) is None
