"""From the kernel's log, a counter or the runtime to exactly one report of each OOM kill."""

import pytest

from podthaw.api.usage import OomScope
from podthaw.node.kmsg import logged_kills
from podthaw.node.tree import LiveTree
from podthaw.usage import oom
from podthaw.usage.conditions import MessageContext
from tests.support.fake_node import container_id, put
from tests.support.in_process import in_process
from tests.support.kernel_log import kill_records
from tests.support.sampling import Rig, uid

MIB = 1 << 20
STATS = {"anon": 40 * MIB, "file": 23 * MIB, "kernel": MIB, "sock": 0, "shmem": 22 * MIB, "slab_reclaimable": 0}
CHILD = (4242, "worker", 40 << 10)


@pytest.fixture(params=["v1", "v2"])
def rig(tmp_path, monkeypatch, request):
    rig = Rig(tmp_path, monkeypatch, request.param)
    for cgroup in (rig.pod, rig.app):
        cgroup.set_parts(anon=3 * MIB, limit=64 * MIB)
    rig.sampler.kills.reads_the_log = True
    for _ in range(20):
        rig.tick()
    return rig


def read(rig, records):
    put(rig.node.root / "dev/kmsg", records)
    return logged_kills(LiveTree(rig.node.root))


def log(rig, *arguments, **options):
    for kill in read(rig, kill_records(rig.now, *arguments, **options)):
        rig.sampler.kills.report(kill)


def reported(rig, ticks=12):
    for _ in range(ticks):
        rig.tick()
    found = [killed.kill for killed in rig.sampler.kills.killed]
    rig.sampler.kills.killed.clear()
    return found


def count_kills(rig, number):
    for cgroup in (rig.pod, rig.app) if rig.node.v2 else (rig.app,):
        cgroup.set_memory(4 * MIB, limit=64 * MIB, oom_kills=number)
    rig.sampler.look_closely(uid(0))


def test_a_kill_is_a_condition_at_once_though_the_pod_is_not_sampled_again(rig):
    rig.sampler.look_closely(uid(0))
    rig.tick()
    rig.now += 0.5
    log(rig, [CHILD], rig.app.path, rig.app.path, stats=STATS)
    rig.tick()
    assert [condition.type for condition in rig.usage().conditions] == ["OOMKilled"]


def test_a_kill_between_two_samples_has_its_victim_memory_and_growth(rig):
    rig.now += 0.5
    log(rig, [CHILD], rig.app.path, rig.app.path, stats=STATS)
    rig.tick(cpu_seconds=0.4)
    [kill] = reported(rig, 0)
    words = oom.describe_oom(oom.oom_of(kill, MessageContext()))
    assert words == (
        f"worker (PID 4242) in container {container_id('app')[:12]} was OOM-killed, holding 40Mi, because the container "
        "reached its memory limit of 64Mi. The container's memory was 40Mi anonymous and 22Mi tmpfs. "
        "It had grown from 3Mi within 1 second."
    )
    status = oom.usage_at_kill(rig.usage(), oom.oom_of(kill, MessageContext()))
    assert (status.memory.working_set_bytes, status.memory.oom_kills) == (64 * MIB, 1)
    assert [(c.type, c.reason) for c in status.conditions] == [("OOMKilled", "ContainerLimit")]


def test_a_slow_leak_that_takes_little_cpu_is_not_called_a_burst(rig):
    for second in range(1, 61):
        for cgroup in (rig.pod, rig.app):
            cgroup.set_parts(anon=(2 + second) * MIB, limit=64 * MIB)
        rig.tick(cpu_seconds=0.0003 * second)
    rig.now += 0.5
    log(rig, [CHILD], rig.app.path, rig.app.path, stats={"anon": 63 * MIB, "file": 0})
    [kill] = reported(rig, 1)
    assert kill.memory.growth_bytes_per_second == pytest.approx(MIB, rel=0.15)


def test_the_log_the_counter_and_the_runtime_make_one_report_of_a_group_kill(rig):
    count_kills(rig, 3)
    rig.tick()
    log(rig, [CHILD, (4200, "sh", 100)], rig.app.path, rig.pod.path, stats=STATS)
    rig.sampler.report_oom_killed(uid(0), {container_id("app")})
    [kill] = reported(rig)
    assert (kill.scope, [victim.command for victim in kill.victims]) == (OomScope.POD, ["worker", "sh"])
    log(rig, [CHILD], rig.app.path, rig.pod.path, stats=STATS)
    count_kills(rig, 4)
    assert len(reported(rig)) == 1


def test_a_kill_that_the_log_lacks_is_reported_once_and_claims_no_victim(rig):
    count_kills(rig, 1)
    rig.sampler.report_oom_killed(uid(0), {container_id("app")})
    [kill] = reported(rig)
    assert (kill.victims, kill.scope, reported(rig)) == ([], None, [])
    assert "did not tell of it" in rig.usage().conditions[0].message


def test_the_condition_goes_after_ten_minutes(rig):
    log(rig, [CHILD], rig.app.path, rig.app.path, stats=STATS)
    reported(rig, 590)
    assert rig.usage().conditions and not reported(rig, 25) and not rig.usage().conditions


def test_kills_from_before_the_sidecar_are_counted_and_not_reported(tmp_path, monkeypatch):
    rig = Rig(tmp_path, monkeypatch)
    rig.pod.set_memory(MIB, oom_kills=2)
    rig.tick()
    rig.sampler.report_oom_killed(uid(0), {"a", "b", "c"}, old=True)
    assert not reported(rig) and rig.usage().memory.oom_kills == 3 and not rig.usage().conditions


@pytest.mark.parametrize(
    ("full_cgroup", "words"),
    [(None, "the node ran out of memory"), ("kubepods.slice", "the node's pods together reached their limit of 64Mi")],
)
def test_a_kill_for_the_node_does_not_pass_the_nodes_memory_off_as_the_pods(rig, full_cgroup, words):
    rig.now += 0.5
    log(rig, [CHILD], rig.app.path, full_cgroup, stats={"anon": 3000 * MIB, "file": 0})
    [kill] = reported(rig)
    assert (kill.scope, kill.memory.rss_bytes) == (OomScope.NODE, 40 * MIB)
    assert words in oom.describe_oom(oom.oom_of(kill, MessageContext()))


def test_a_victim_cannot_blame_another_pod_by_its_name_and_a_program_cannot_write_a_kill(rig):
    name = ",task_memcg=/x) "
    records = kill_records(5, [(1, name, 8)], rig.app.path, rig.app.path)
    [kill] = read(rig, records + kill_records(9, [CHILD], rig.app.path, rig.app.path).replace(b"\n6,", b"\n14,"))
    assert (kill.pod_uid, kill.victims[0].command) == (uid(0), name)


def test_kills_in_quick_succession_stay_apart_also_where_only_the_first_has_its_details(rig):
    whole = kill_records(5, [CHILD], rig.app.path, rig.app.path)
    found = read(
        rig, whole + kill_records(5.1, [(7, "other", 8)]) + kill_records(5.2, [CHILD], rig.app.path, rig.app.path)
    )
    assert [[victim.pid for victim in kill.victims] for kill in found] == [[4242], [4242]]
    assert found[0].key != found[1].key


def test_a_recording_keeps_the_kill_and_none_of_the_log(rig, tmp_path_factory, monkeypatch):
    put(
        rig.node.root / "dev/kmsg",
        b"6,1,1,-;hunter2\n" + kill_records(990, [CHILD], rig.app.path, rig.app.path, stats=STATS),
    )
    for switch, expected in (("on", True), ("off", False)):
        monkeypatch.setenv("PODTHAW_LOGS", switch)
        folder = tmp_path_factory.mktemp(switch) / "recording"
        in_process("capture", folder, "--root", rig.node.root, "--interval=0.1")
        assert ("worker (PID 4242)" in in_process("describe", uid(0), "--from", folder).out) == expected
        assert not [path for path in folder.rglob("*") if path.is_file() and b"hunter2" in path.read_bytes()]
