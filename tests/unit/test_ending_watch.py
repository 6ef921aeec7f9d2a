"""The watcher between the real sampler, the real log of signals and the rules. tests/cluster has it with an API server."""

import time
from types import SimpleNamespace

import pytest

from podthaw.api.record import format_time, parse_time
from podthaw.api.usage import Memory, Victim
from podthaw.usage.oom_log import OomKill
from podthaw_sidecar.context import SidecarContext
from podthaw_sidecar.endings import watch as watching
from podthaw_sidecar.trimming import trimmed_pod
from tests.support.fake_node import container_id
from tests.support.sampling import Rig, uid
from tests.unit.test_signal_tracing import APP, INIT, KILL, RUNC, Node, death

LIVENESS = {"livenessProbe": {"tcpSocket": {"port": 80}}}


class Watched:
    """It is also the API server, the pod watch and the publisher."""

    home = "podthaw-system"

    def __init__(self, tmp_path, monkeypatch):
        self.rig, self.traced = Rig(tmp_path / "node", monkeypatch, "v2"), Node(tmp_path / "traced")
        self.rig.sampler.kills.reads_the_log = True
        monkeypatch.setattr(watching, "clock", lambda: self.rig.now)
        monkeypatch.setattr(watching, "_POLL_SECONDS", 0)
        self.boot_time = time.time() - self.rig.now
        monkeypatch.setattr(time, "time", lambda: self.boot_time + self.rig.now)
        self.skew, self.events, self.lists, self.published = 0, [], [], []
        self.cache = SimpleNamespace(listed=True)
        context = SidecarContext(self, "node", self.rig.sampler, configured=True)
        sources = watching.Sources(lambda _: self.traced.log.of(APP, self.rig.now), lambda _: None, lambda _: None)
        self.watch = watching.EndingWatch(context, self, sources, self, None)
        self.rig.app.set_memory(1 << 20)
        self.passes(20)

    def passes(self, seconds):
        for _ in range(seconds):
            self.rig.tick()

    def now(self):
        return time.time() + self.skew

    def items(self, kind, namespace, fieldSelector):
        self.lists.append("Events")
        return (event for event in self.events if fieldSelector.endswith(event["involvedObject"]["uid"]))

    def records(self, *_, **__):
        self.lists.append("records")
        return []

    def last_known(self, uid):
        return None

    def add(self, pod, status):
        self.published.append(status)

    def ends(self, code, *traced, ago=0, key="app", container=None, **metadata):
        self.traced.log.add(list(traced), self.rig.now)
        at, own_id = time.time() - ago, f"containerd://{container_id(key)}"
        end = {
            "exitCode": code,
            "containerID": own_id,
            "startedAt": format_time(at - 60),
            "finishedAt": format_time(at),
        }
        document = {
            "metadata": {"name": key, "namespace": "shop", "uid": uid(0)} | metadata,
            "spec": {"containers": [{"name": "app"} | (container or {})]},
            "status": {"containerStatuses": [{"name": "app", "containerID": own_id, "lastState": {"terminated": end}}]},
        }
        self.watch.pod_changed(None, trimmed_pod(document))

    def settled(self):
        self.cache.listed = True
        self.passes(3)
        self.watch.step()
        return self.published


@pytest.fixture
def node(tmp_path, monkeypatch):
    return Watched(tmp_path, monkeypatch)


def test_a_strangers_kill_is_named_and_dated_by_the_api_servers_clock(node):
    node.skew, at = 600, node.rig.now
    node.ends(137, node.traced.sent(at, KILL, 9, INIT), death(at + 0.003, INIT, True))
    [status] = node.settled()
    assert "SIGKILL from kill (PID 4900, child of sh) on the node, in ssh.service" in status.ending.message
    for stamp in (status.ending.at, status.sampled_at):
        assert 0 <= node.now() - parse_time(stamp) < 30


def test_an_oom_kill_has_its_victim_and_is_counted_in_its_last_minute(node):
    at, memory = node.rig.now, Memory(working_set_bytes=64 << 20, rss_bytes=64 << 20)
    where = {"cgroup": "/", "pod_uid": uid(0), "container_id": container_id("app"), "scope": "Container"}
    kill = OomKill(at, "key", [Victim(100, "java", 64 << 20)], counted=1, limit_bytes=64 << 20, memory=memory, **where)
    node.ends(137, death(at, INIT, True))
    node.rig.sampler.kills.report(kill)  # the log can be later than the status
    [status] = node.settled()
    assert (status.ending.by, status.ending.reason, status.memory.oom_kills) == ("OOMKiller", "ContainerLimit", 1)
    assert "limit of 64Mi" in status.ending.message and "chose java" in status.ending.message


def test_a_static_pods_events_are_found_under_its_hash(node):
    at, message = node.rig.now, "Container app failed liveness probe, will be restarted"
    about = {"involvedObject": {"uid": "hash"}, "lastTimestamp": format_time(time.time() - 1)}
    node.events = [about | {"reason": "Killing", "message": message}]
    stop = node.traced.sent(at - 1, RUNC, 15, INIT), death(at, INIT, False)
    node.ends(0, *stop, container=LIVENESS, annotations={"kubernetes.io/config.mirror": "hash"})
    [status] = node.settled()
    assert (status.ending.by, status.ending.is_likely) == ("LivenessProbe", False)


def test_a_first_start_among_old_failed_pods_takes_one_list(node):
    node.cache.listed = False
    for number in range(500):
        node.ends(1, ago=7200, key=f"job-{number}", uid=f"uid-{number}", container=LIVENESS)
    assert len(node.settled()) == 500 and node.lists == ["records"]
