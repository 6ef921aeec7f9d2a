"""The sidecar beside a noisy neighbour: its own weight, the work that it sheds, and whom it blames."""

import pytest

from podthaw.api.node_health import CPU_CROWDED
from podthaw.api.usage import Consumer, Cpu
from podthaw.explain.node_health.crowding import cpu_crowded
from podthaw.kube.pods import pod_of
from podthaw.node.crowding import CrowdingReader
from podthaw.usage.crowding import Crowding, HeavyUser
from podthaw.usage.node import NodeLoad, most_over_request
from podthaw.usage.node_checks import NodeScene
from podthaw_sidecar.sampler.loop import Sampler
from podthaw_sidecar.sampler.starvation import Starvation
from tests.support.fake_node import FakeNode
from tests.support.sampling import Rig, uid


@pytest.mark.parametrize(
    ("version", "file", "before", "millicores", "after"),
    [
        ("v2", "cpu.weight", 1, 250, 10),
        ("v1", "cpu.shares", 15, 250, 256),
        ("v2", "cpu.weight", 39, 250, 39),
        ("v2", "cpu.weight", 1, 0, 1),
    ],
)
def test_only_its_own_weight_is_raised_and_never_lowered(tmp_path, version, file, before, millicores, after):
    node = FakeNode(tmp_path, version)
    node.pod(uid(1)).container("sidecar")
    node.pod(uid(2)).container("app")
    plain = Sampler(str(tmp_path))
    plain.tick()
    own, other = (tmp_path / plain._pods[uid(n)].cgroups.dirs["cpu"] / file for n in (1, 2))
    for path in (own, other):
        path.write_text(f"{before}\n")
    Sampler(str(tmp_path), uid(1), millicores).tick()
    assert (int(own.read_text()), int(other.read_text())) == (after, before)
    beside_the_operator = Sampler(str(tmp_path), uid(1), millicores)
    beside_the_operator.operator_pod_uid = uid(2)
    beside_the_operator.tick()
    assert int(other.read_text()) == after


def test_a_pause_is_no_starvation_and_repeated_lateness_is_until_it_has_stopped():
    starvation = Starvation()
    for now in (0, 100, 200, 202):
        starvation.note_late_tick(now, 1)
        assert not starvation.lasts(now)
    starvation.note_late_tick(204, 1)
    starvation.note_late_tick(240, 1)
    assert starvation.lasts(280) and not starvation.lasts(290)


def test_a_starved_sampler_reads_every_counter_and_gets_round_to_every_pods_processes(tmp_path, monkeypatch):
    rig = Rig(tmp_path, monkeypatch)
    cgroups = []
    for number in range(1, 13):
        pod = rig.node.pod(uid(number))
        cgroups += [pod, app := pod.container("app")]
        rig.node.process(100 + number, "spin", inner=1)
        app.set_pids(100 + number)

    def tables_read_in(seconds):
        read = []
        for _ in range(seconds):
            for cgroup in cgroups:
                cgroup.set_cpu(rig.now - 1000)
            rig.tick()
            histories = {key: rig.sampler.history(key) for key in map(uid, range(1, 13))}
            assert all(history.cpu.last(1)[-1][0] == rig.now for history in histories.values())
            read += [key for key, history in histories.items() if history.tables[-1].at == rig.now]
        return read

    tables_read_in(5)
    assert len(tables_read_in(15)) == 15 * 12
    for _ in range(3):
        rig.sampler.starvation.note_late_tick(rig.now, 1)
    shed = tables_read_in(15)
    assert rig.sampler.is_starved and len(shed) == 18 and len(set(shed)) == 12


def load(at=100, used=2000, steal=None, **pods):
    users = {name: Consumer(name, cpu=Cpu(millicores)) for name, millicores in pods.items()}
    return NodeLoad(at, 2, used, steal, pods=users, window_seconds=15)


def test_the_victim_is_not_blamed_while_the_neighbour_has_no_figures():
    assert most_over_request(load(victim=400), {}.get) == []
    assert [name for name, _ in most_over_request(load(victim=200, hog=1750), {}.get)] == ["hog"]


@pytest.fixture
def findings(monkeypatch):
    monkeypatch.setattr("podthaw.node.crowding._is_waiting", lambda uid, scene: uid != "idle")
    reader = CrowdingReader()

    def at(now, **figures):
        scene = NodeScene("node1", now, 0, load=load(now, **figures))
        return list(cpu_crowded(reader.read(None, None, scene), scene))

    return at


def test_a_neighbour_is_named_once_it_has_lasted_and_a_burst_is_not(findings):
    crowded = {"victim": 200, "hog": 1750, "idle": 0}
    assert not findings(100, **crowded) and not findings(115, used=300, victim=300) and not findings(130, **crowded)
    [finding] = findings(145, **crowded)
    assert (finding.type, [victim.name for victim in finding.victims]) == (CPU_CROWDED, ["victim"])
    assert finding.summary.endswith("1 pod waits for a CPU: pod hog uses 1750m with no request.")


def test_a_burst_that_ends_as_the_neighbour_begins_is_not_blamed(findings):
    assert not findings(100, victim=200, starter=1750) and not findings(115, victim=200, starter=700, hog=1050)
    [finding] = findings(130, victim=200, starter=0, hog=1750)
    assert [culprit.pod.name for culprit in finding.culprits] == ["hog"]


def test_a_node_that_one_job_fills_is_well(findings):
    assert not findings(100, hog=1950, idle=0) and not findings(200, hog=1950, idle=0)


def test_steal_blames_no_pod(findings):
    findings(100, used=1000, steal=50, victim=950)
    [finding] = findings(130, used=1000, steal=50, victim=950)
    assert (finding.reason, finding.culprits) == ("Steal", [])


def test_a_culprit_that_has_just_been_deleted_keeps_its_name():
    gone = pod_of({"metadata": {"name": "hog", "namespace": "shop", "uid": uid(1)}})
    scene = NodeScene("node1", 0, 0, last_known={uid(1): gone}.get)
    assert (scene.pod_name(uid(1)).name, scene.pod_name(uid(2)).name) == ("hog", uid(2))


@pytest.mark.parametrize(("namespace", "is_a_victim"), [("podthaw-system", False), ("shop", True)])
def test_only_the_sidecar_in_podthaws_namespace_is_left_out_of_the_victims(namespace, is_a_victim):
    owner = {"kind": "DaemonSet", "name": "podthaw-sidecar", "controller": True}
    pod = pod_of({"metadata": {"name": "a", "namespace": namespace, "uid": "a", "ownerReferences": [owner]}})
    facts = Crowding(2000, 2000, None, 10, [HeavyUser("hog", True, 1900)], ["a"])
    assert bool(list(cpu_crowded(facts, NodeScene("node1", 100, 0, {"a": pod})))) is is_a_victim
