"""A cgroup at its memory limit is swapped out and not killed, for as long as there is swap that it may use."""

import pytest

from podthaw.usage.node import NodeLoad
from tests.support.fake_node import put
from tests.support.in_process import in_process
from tests.support.sampling import Rig

MIB = 1 << 20
LIMIT, UNLIMITED = 1024, None


def give_swap(node, total=16384, free=16000, swappiness=60):
    put(node.root / "proc/meminfo", f"MemTotal: 16777216 kB\nSwapTotal: {total << 10} kB\nSwapFree: {free << 10} kB\n")
    put(node.root / "proc/sys/vm/swappiness", f"{swappiness}\n")


def fill(cgroup, held, swapped, allowed, swappiness=60, locked=0):
    """All in MiB. `allowed` is the swap that the cgroup may use."""
    cgroup.set_parts(anon=held * MIB, limit=LIMIT * MIB)
    folder = cgroup.folder("memory")
    stat = (folder / "memory.stat").read_text()
    if cgroup.node.v2:
        put(folder / "memory.stat", f"{stat}unevictable {locked * MIB}\n")
        put(folder / "memory.swap.current", f"{swapped * MIB}\n")
        put(folder / "memory.swap.max", "max\n" if allowed is None else f"{allowed * MIB}\n")
    else:
        both = 9223372036854771712 if allowed is None else (LIMIT + allowed) * MIB
        put(folder / "memory.stat", f"{stat}total_swap {swapped * MIB}\ntotal_unevictable {locked * MIB}\n")
        put(folder / "memory.memsw.limit_in_bytes", f"{both}\n")
        put(folder / "memory.swappiness", f"{swappiness}\n")


def flags(scene):
    return [condition["type"] for condition in scene.usage().get("conditions", ())]


@pytest.mark.parametrize("version", ["v1", "v2"])
@pytest.mark.parametrize(
    ("case", "is_near"),
    [
        ({"allowed": 4096}, False),
        ({"allowed": UNLIMITED}, False),
        ({"allowed": 0, "swapped": 0}, True),  # the kubelet's NoSwap, which leaves the pod's own cgroup unlimited
        ({"allowed": 4096, "swapped": 4080}, True),
        ({"allowed": 4096, "pod_allowed": 110}, True),
        ({"allowed": 4096, "free": 10}, True),
        ({"allowed": UNLIMITED, "swapped": 0, "total": 0, "free": 0}, True),
        ({"allowed": 4096, "swappiness": 0}, True),
        ({"allowed": 4096, "locked": 970}, True),
    ],
    ids=str,
)
def test_a_kill_is_near_only_where_swap_cannot_take_the_memory(scene, version, case, is_near):
    case = {"swapped": 100, "pod_allowed": UNLIMITED, "total": 16384, "free": 16000, "swappiness": 60} | case
    for _, node, pod, app in scene.samples(version=version):
        give_swap(node, case["total"], case["free"], case["swappiness"])
        for cgroup, allowed in ((pod, case["pod_allowed"]), (app, case["allowed"])):
            fill(cgroup, 980, case["swapped"], allowed, case["swappiness"], case.get("locked", 0))
    assert flags(scene) == ["NearMemoryLimit"] * is_near


def test_a_limit_of_the_pod_alone_is_near_though_its_sandbox_may_swap(scene):
    for _, node, pod, app in scene.samples():
        give_swap(node)
        fill(pod, 980, 0, UNLIMITED)
        fill(pod.container("sandbox"), 1, 0, UNLIMITED)
        fill(app, 979, 0, 0)
        app.write("", memory_max="max\n")
    assert flags(scene) == ["NearMemoryLimit"]


def test_on_v1_what_was_swapped_out_counts_against_a_limit_that_allows_no_swap(scene):
    for _, node, pod, app in scene.samples(version="v1"):
        give_swap(node)
        fill(pod, 600, 400, UNLIMITED)
        fill(app, 600, 400, 0)
    text = in_process("describe", scene.uid, "--from", scene.folder).out
    assert "NearMemoryLimit" in text and "It has 400Mi in swap too, and is 24Mi from a kill." in text


def test_a_recording_without_the_swap_limit_keeps_its_warning(scene):
    for _, node, pod, app in scene.samples():
        give_swap(node)
        for cgroup in (pod, app):
            cgroup.set_parts(anon=980 * MIB, limit=LIMIT * MIB)
    assert flags(scene) == ["NearMemoryLimit"]


def leak(scene, start, allowed):
    """2 MiB a second for four minutes. What passes 1000 MiB goes to swap."""
    for index, node, pod, app in scene.samples(count=9, seconds=30):
        give_swap(node)
        total = start + 60 * index
        fill(pod, min(total, 1000), max(0, total - 1000), UNLIMITED)
        fill(app, min(total, 1000), max(0, total - 1000), allowed)
    return scene.usage()


def test_a_leak_with_swap_to_spare_is_not_said_to_end_at_the_limit(scene):
    assert "conditions" not in leak(scene, 400, 8192)


def test_a_leak_is_followed_into_swap_and_ends_when_that_is_full(scene):
    usage = leak(scene, 1100, 1000)
    [condition] = usage["conditions"]
    assert (condition["type"], condition["reason"]) == ("MemoryGrowing", "Swap")
    assert usage["memory"]["secondsToLimit"] == (LIMIT + 1000 - 1580) / 2 and "its swap" in condition["message"]


@pytest.mark.parametrize("version", ["v1", "v2"])
def test_the_sidecar_reads_no_swap_limit_until_the_node_has_swap(tmp_path, monkeypatch, version):
    rig = Rig(tmp_path, monkeypatch, version)
    give_swap(rig.node, total=0, free=0)
    for cgroup in (rig.pod, rig.app):
        fill(cgroup, 980, 0, UNLIMITED)
    rig.tick()
    assert not [path for path in rig.reads if path.endswith(("swap.max", "memsw.limit_in_bytes", "swappiness"))]
    assert [condition.type for condition in rig.usage().conditions] == ["NearMemoryLimit"]
    give_swap(rig.node)
    for _ in range(130):
        rig.sampler.surroundings = NodeLoad(at=rig.now)
        rig.tick()
    assert not rig.usage().conditions


@pytest.mark.parametrize("version", ["v1", "v2"])
def test_the_sidecar_sees_a_new_swap_limit_of_a_container_that_is_idle(tmp_path, monkeypatch, version):
    rig = Rig(tmp_path, monkeypatch, version)
    give_swap(rig.node)
    fill(rig.pod, 980, 0, UNLIMITED)
    for allowed, expected in ((0, ["NearMemoryLimit"]), (4096, [])):
        fill(rig.app, 980, 0, allowed)
        for _ in range(70):
            rig.sampler.surroundings = NodeLoad(at=rig.now)
            rig.tick()
        assert [condition.type for condition in rig.usage().conditions] == expected
