"""Checkups of real processes and loopback sockets: what they find, when they are taken, and when they are published."""

import itertools
import signal
import socket
import sys
import time
from contextlib import ExitStack
from pathlib import Path

import psutil
import pytest

from podthaw.explain.probes.messages import Role, Symptom
from podthaw_sidecar.inspect import sleepers
from tests.support.kube import until
from tests.support.probe_faults import build_probe_faults
from tests.support.probed_node import ProbedNode

UNUSED_PORT = 1
POD_IP = "10.244.0.7"


def http(port, **settings):
    return {"httpGet": {"path": "/", "port": port}, **settings}


@pytest.fixture(scope="module")
def faults(tmp_path_factory):
    return build_probe_faults(tmp_path_factory.mktemp("faults"))


@pytest.fixture
def node(tmp_path, monkeypatch):
    probed = ProbedNode(tmp_path, monkeypatch)
    yield probed
    probed.close()


@pytest.fixture
def connect():
    with ExitStack() as stack:

        def to(port, request=b""):
            client = stack.enter_context(socket.socket())
            client.settimeout(0.05)
            if client.connect_ex(("127.0.0.1", port)) == 0:
                client.sendall(request)

        yield to


def settle(pod, threads=1):
    def asleep():
        states = [
            path.read_text().rpartition(") ")[2][0] for path in Path(f"/proc/{pod.process.pid}/task").glob("*/stat")
        ]
        return len(states) == threads and "R" not in states

    until(asleep, 5)
    time.sleep(0.03)
    pod.account()


def test_the_first_kill_of_a_program_on_another_port_is_told_though_it_exits_at_once(node, faults):
    pod = node.start(faults, "serve", "0.0.0.0", 0)
    settle(pod)
    node.declare(pod, ip=POD_IP, livenessProbe=http(UNUSED_PORT))
    node.run(20)  # the earliest kill, by the default settings
    pod.process.terminate()
    pod.process.wait()
    node.checkups.take_now(pod.uid, pod.id)
    node.pods = {}
    node.run(2)
    seen = node.seen(pod)
    assert (seen.word, seen.is_likely) == ("WrongPort", False)
    assert f"listened on port {pod.port}," in seen.sentence


def test_a_deadlock_long_after_the_start_is_seen_before_the_kill_and_outranks_the_queue(node, faults, connect):
    pod = node.start(faults, "deadlock", "127.0.0.1", 0)
    node.declare(pod, age=3600, livenessProbe=http(pod.port))
    node.run(15, lambda: pod.use_cpu(0.001))
    assert node.checkups.looks == 0
    for _ in range(3):
        connect(pod.port, b"GET /")
    settle(pod, threads=2)
    node.run(20)
    pod.process.terminate()
    assert pod.process.wait() == 0
    node.checkups.take_now(pod.uid, pod.id)
    node.run(1)
    seen = node.seen(pod, symptom=Symptom.TIMEOUT)
    assert (seen.word, seen.is_likely) == ("Deadlocked", False) and "a mutex that thread" in seen.sentence
    assert [one.queued for one in node.checkups.latest(pod.id).listeners if one.port == pod.port] == [2]
    assert node.seen(pod, symptom=Symptom.HTTP_STATUS) is None


IDLE_POOL = """
import socket, threading
from concurrent.futures import ThreadPoolExecutor
pool = ThreadPoolExecutor(1)
pool.submit(int).result()
server = socket.create_server(("127.0.0.1", 0)) if {listens} else None
print(server.getsockname()[1] if server else 0, flush=True)
threading.Event().wait()
"""


@pytest.mark.parametrize(("listens", "word"), [(False, "NotListening"), (True, "Deadlocked")])
def test_threads_that_all_wait_for_good_are_deadlocked_only_if_they_have_a_port_to_serve(node, listens, word):
    pod = node.start(sys.executable, "-SIc", IDLE_POOL.format(listens=listens))
    settle(pod, threads=2)
    node.declare(pod, ready=False, readinessProbe=http(pod.port or UNUSED_PORT))
    node.run(14)
    assert node.seen(pod, Role.READINESS).word == word


TAKE_TURNS = """
import fcntl, os, socket, sys, time
server = socket.create_server(("127.0.0.1", 0))
for _ in range(2):
    if not os.fork():
        fcntl.lockf(lock := open(sys.argv[1], "w"), fcntl.LOCK_EX)
        server.accept() if sys.argv[2] == "accept" else time.sleep(60)
time.sleep(0.1)
print(server.getsockname()[1], flush=True)
os.wait()
"""


@pytest.mark.parametrize(("holder", "word"), [("accept", "NothingSeen"), ("sleep", "Blocked")])
def test_workers_that_wait_for_their_turn_to_accept_are_not_blocked(node, tmp_path, holder, word):
    pod = node.start(sys.executable, "-SIc", TAKE_TURNS, tmp_path / "lock", holder)
    settle(pod)
    node.declare(pod, ready=False, readinessProbe=http(pod.port))
    node.run(14)
    assert node.seen(pod, Role.READINESS).word == word


POLLS_A_FILE = """
import ctypes, mmap, sys, threading, time
with open(sys.argv[1], "w+b") as file:
    file.write(bytes(4096))
    file.flush()
    mapped = mmap.mmap(file.fileno(), 4096)
polled = ctypes.byref(ctypes.c_char.from_buffer(mapped))
threading.Thread(target=ctypes.CDLL(None).poll, args=(polled, 1, -1)).start()
time.sleep(0.1)
mapped.madvise(mmap.MADV_DONTNEED)
print(0, flush=True)
time.sleep(60)
"""


def test_a_look_faults_in_no_page_since_its_file_could_be_on_a_hung_mount(node, tmp_path):
    pod = node.start(sys.executable, "-SIc", POLLS_A_FILE, tmp_path / "mapped")
    settle(pod, threads=2)
    node.declare(pod, ready=False)
    node.run(14)
    assert node.checkups.latest(pod.id).waits
    [mapping] = [one for one in psutil.Process(pod.process.pid).memory_maps() if one.path.endswith("/mapped")]
    assert mapping.rss == 0


def test_a_throttled_start_is_blamed_on_the_limit(node, faults):
    pod = node.start(faults, "busy", "127.0.0.1", 0, listens=False)
    pod.cgroup.set_quota(50)
    seconds = itertools.count(1)

    def throttle():
        passed = next(seconds)
        pod.use_cpu(0.05, periods=10 * passed, throttled=10 * passed, throttled_seconds=0.95 * passed)

    node.declare(pod, livenessProbe=http(UNUSED_PORT))
    node.run(20, throttle)
    seen = node.seen(pod, symptom=Symptom.REFUSED)
    assert seen.word == "Throttled" and "CPU limit of 50m. Nothing listened on port 1 yet." in seen.sentence


def test_the_faults_of_unready_containers_are_told_apart(node, faults, connect):
    pods = {
        "NotListening": node.start(faults, "silent", "127.0.0.1", 0, listens=False),
        "LoopbackOnly": node.start(faults, "serve", "127.0.0.1", 0),
        "WrongIPFamily": node.start(faults, "serve", "0.0.0.0", 0),
        "Stopped": node.start(faults, "serve", "127.0.0.1", 0),
        "Frozen": node.start(faults, "serve", "127.0.0.1", 0),
        "NothingSeen": node.start(faults, "serve", "127.0.0.1", 0),
    }
    pods["Stopped"].process.send_signal(signal.SIGSTOP)
    pods["Frozen"].cgroup.set_freezer("FROZEN")
    ips = {"LoopbackOnly": POD_IP, "WrongIPFamily": "fd00::7"}
    for word, pod in pods.items():
        settle(pod)
        node.declare(pod, False, ips.get(word, "127.0.0.1"), readinessProbe=http(pod.port or UNUSED_PORT))
    node.run(14)
    assert [node.seen(pod, Role.READINESS).word for pod in pods.values()] == list(pods)


def test_a_queue_is_called_full_only_once_it_drops_connections(node, faults, connect):
    pod = node.start(faults, "full", "127.0.0.1", 0)
    connect(pod.port)
    settle(pod)
    node.declare(pod, ready=False, readinessProbe=http(pod.port))
    node.run(13)
    assert node.seen(pod, Role.READINESS).sentence.endswith("was open, but 1 connection waited to be accepted.")
    for _ in range(3):
        connect(pod.port)
    node.run(6)
    assert node.seen(pod, Role.READINESS).word == "AcceptQueueFull"


def test_a_port_of_another_container_is_not_taken_for_its_own(node, faults):
    other = node.start(faults, "serve", "0.0.0.0", 0)
    pod = node.start(faults, "silent", "127.0.0.1", 0, listens=False)
    settle(pod)
    node.declare(pod, False, POD_IP, readinessProbe=http(UNUSED_PORT), livenessProbe=http(other.port))
    node.run(14)
    assert node.seen(pod, Role.READINESS).word == "NotListening"
    assert node.checkups.latest(pod.id).listeners[0].is_own is False


def test_on_the_host_network_the_nodes_other_listeners_are_left_out(node, faults):
    node.start(faults, "serve", "127.0.0.1", 0)
    pod = node.start(faults, "serve", "127.0.0.1", 0)
    node.declare(pod, ready=False, spec={"hostNetwork": True}, readinessProbe=http(UNUSED_PORT))
    node.run(14)
    assert [one.port for one in node.checkups.latest(pod.id).listeners] == [pod.port]


def test_with_inspections_off_nothing_that_takes_ptrace_is_read(node, faults):
    pod = node.start(faults, "serve", "127.0.0.1", 0)
    node.context.settings.config.inspection.enabled = False
    node.declare(pod, False, POD_IP, readinessProbe=http(pod.port))
    node.run(14)
    checkup = node.checkups.latest(pod.id)
    assert checkup.waits is None and checkup.listeners[0].is_own is None
    assert node.seen(pod, Role.READINESS).word == "LoopbackOnly"


def test_the_peer_that_a_container_waits_for_is_named(node, faults):
    peer = node.start(faults, "deaf", "127.0.0.1", 0)
    pod = node.start(faults, "ask", "127.0.0.1", peer.port, listens=False)
    settle(pod)
    node.declare(pod, ready=False)
    node.run(14)
    assert node.checkups.latest(pod.id).peers == [f"127.0.0.1:{peer.port}"]


def test_a_look_after_the_stop_signal_proves_no_listener_absent(node, faults):
    pod = node.start(faults, "silent", "127.0.0.1", 0, listens=False)
    settle(pod)
    node.declare(pod, age=3600, livenessProbe=http(UNUSED_PORT))
    node.run(2)
    node.checkups.take_now(pod.uid, pod.id)
    node.run(2)
    assert node.checkups.latest(pod.id).is_stopping
    assert node.seen(pod).word == "NothingSeen"


def test_a_healthy_start_costs_one_look_and_no_write(node, faults):
    pod = node.start(faults, "serve", "127.0.0.1", 0)
    probes = {"livenessProbe": http(pod.port), "readinessProbe": http(pod.port)}
    seconds = itertools.count()

    def answer_a_probe():
        assert not node.checkups.published
        if next(seconds) % 10 == 0:
            pod.use_cpu(0.001)

    node.declare(pod, ready=False, **probes)
    node.run(8, answer_a_probe)
    node.declare(pod, **probes)
    node.run(300, answer_a_probe)
    assert node.checkups.looks == 1


def test_looks_that_find_nothing_become_rare(node, faults):
    pod = node.start(faults, "serve", "127.0.0.1", 0)
    node.declare(pod, age=3600, livenessProbe=http(pod.port))
    node.run(600)
    assert 3 <= node.checkups.looks <= 7


def test_a_checkup_is_published_late_and_again_only_when_it_says_something_else(node, faults):
    pod = node.start(faults, "serve", "127.0.0.1", 0)
    settle(pod)
    node.declare(pod, ready=False, readinessProbe=http(pod.port))
    node.run(25)
    assert not node.checkups.published
    node.run(12)
    first = node.checkups.published[pod.uid].revision
    node.run(100)
    assert node.checkups.published[pod.uid].revision == first
    pod.cgroup.set_freezer("FROZEN")
    node.run(36)
    assert node.checkups.published[pod.uid].revision > first and node.checkups.published[pod.uid].checkups[0].frozen
    node.declare(pod, readinessProbe=http(pod.port))
    node.run(1)
    assert not node.checkups.published


def test_many_unready_containers_get_a_bounded_number_of_looks(node, faults):
    for _ in range(30):
        node.declare(node.start(faults, "silent", "127.0.0.1", 0, listens=False), ready=False, age=60)
    node.run(20)
    assert 10 <= node.checkups.looks <= 20


def test_a_server_that_waits_for_clients_costs_no_read_of_its_connections(node, faults, monkeypatch):
    tables_read = []
    monkeypatch.setattr(sleepers, "read_sockets", lambda *arguments: tables_read.append(arguments) or {})
    pod = node.start(faults, "serve", "127.0.0.1", 0)
    settle(pod)
    node.declare(pod, ready=False)
    node.run(14)
    assert node.checkups.latest(pod.id).waits[0].waits_for == f"clients on TCP port {pod.port}"
    assert not tables_read
