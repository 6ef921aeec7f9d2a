"""Dirty pages and memory emptyDirs, for which a higher limit is not the answer."""

import json

import msgspec
import pytest

from podthaw.kube.pods import drop_details, pod_of
from podthaw.node.kmsg import logged_kills
from podthaw.node.tree import LiveTree
from tests.support.fake_node import put
from tests.support.in_process import in_process
from tests.support.kernel_log import kill_records

MIB = 1 << 20
SCRATCH = {"volumes": [{"name": "scratch", "emptyDir": {"medium": "Memory"}}]}
MOUNTS = {"volumeMounts": [{"name": "scratch", "mountPath": "/scratch"}]}


def killed(scene, stats, pod, version="v2", parts=None, dirty=None, first="fetch"):
    for _, node, cgroup, app in scene.samples(version=version):
        node.process(100, first, inner=1)
        (cgroup.container("sandbox") if first == "pause" else app).set_pids(100)
        for one in (cgroup, app):
            one.set_parts(**(parts or {"anon": MIB}), limit=64 * MIB)
            if dirty is not None:
                path, prefix = one.folder("memory") / "memory.stat", "file" if node.v2 else "total"
                put(path, f"{path.read_text()}{prefix}_dirty {dirty - MIB}\n{prefix}_writeback {MIB}\n")
        put(node.root / "dev/kmsg", kill_records(990, [(90, "fetch", 2048)], app.path, app.path, stats=stats))
        put(
            node.root / "sources/oom-kills.json", msgspec.json.encode(logged_kills(LiveTree(node.root)))
        )  # as a capture keeps them
    scene.save("pods.json", pod)
    return in_process("describe", "db-0", "--from", scene.folder).out


def next_step(scene):
    return json.loads(in_process("why", "db-0", "--from", scene.folder, "-o", "json").out)["findings"][0]["nextStep"]


def crashed(scene, **options):
    pod = scene.pod(**options)
    ending = {"exitCode": 137, "reason": "OOMKilled", "finishedAt": scene.ago(20)}
    waiting = {"waiting": {"reason": "CrashLoopBackOff"}}
    pod["status"]["containerStatuses"][0] |= {"state": waiting, "lastState": {"terminated": ending}, "restartCount": 3}
    return pod


@pytest.mark.parametrize(
    "stats",
    [
        {"anon": 2 * MIB, "file": 60 * MIB, "file_dirty": 40 * MIB, "file_writeback": 19 * MIB},
        {"total_rss": 2 * MIB, "total_cache": 60 * MIB, "total_dirty": 40 * MIB, "total_writeback": 19 * MIB},
    ],
)
@pytest.mark.parametrize("is_crashing", [False, True])
def test_a_kill_for_dirty_pages_says_so_and_has_its_own_step(scene, stats, is_crashing):
    text = killed(scene, stats, crashed(scene) if is_crashing else scene.pod())
    assert "memory was 59Mi dirty pages waiting to be written" in text and "fsync" in text
    assert "fsync" in next_step(scene)


@pytest.mark.parametrize("version", ["v1", "v2"])
def test_a_report_without_that_figure_borrows_it_from_a_sample_and_says_so(scene, version):
    text = killed(scene, {"anon": 2 * MIB, "file": 60 * MIB}, scene.pod(), version, {"cache": 50 * MIB}, 49 * MIB)
    assert "In the nearest sample 98% of the cache was dirty pages" in text
    assert scene.usage()["memory"]["dirtyBytes"] == 49 * MIB


def test_a_few_dirty_pages_are_not_blamed_and_unknown_is_not_zero(scene):
    text = killed(scene, {"anon": 55 * MIB, "file": 8 * MIB, "file_dirty": 8 * MIB}, scene.pod())
    assert (
        "55Mi anonymous and 8Mi dirty" in text and "fsync" not in text and "dirtyBytes" not in scene.usage()["memory"]
    )


@pytest.mark.parametrize("first", ["pause", "runc:[2:INIT]"])
@pytest.mark.parametrize("has_volume", [True, False])
def test_a_tmpfs_that_outlives_the_container_is_no_memfd(scene, has_volume, first):
    pod = crashed(scene, spec=SCRATCH, container=MOUNTS) if has_volume else crashed(scene)
    text = killed(scene, {"anon": 0, "file": 62 * MIB, "shmem": 62 * MIB}, pod, parts={"shmem": 62 * MIB}, first=first)
    assert "No container runs" in text and "only a new pod frees" in text and "memfd" not in text
    assert ("emptyDir scratch outlives each restart" in text) == has_volume
    assert next_step(scene).startswith("Delete the pod") == has_volume


def test_a_volume_that_the_killed_container_does_not_mount_is_not_blamed(scene):
    text = killed(scene, {"anon": 0, "file": 62 * MIB, "shmem": 62 * MIB}, scene.pod(spec=SCRATCH))
    assert "memory was 62Mi tmpfs" in text and "scratch" not in text


def test_a_recording_keeps_memory_volumes(scene):
    assert drop_details(pod_of(scene.pod(spec=SCRATCH, container=MOUNTS))).spec.memory_volumes("app") == ["scratch"]
