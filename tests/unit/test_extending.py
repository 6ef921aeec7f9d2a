"""Follows docs/architecture.md on a copy of the source, and so holds it to the number of files that it names."""

import json
import shutil
import subprocess
import sys

import pytest

from tests.support.control_plane import Program
from tests.support.kube import podthaw
from tests.support.metrics import metric
from tests.support.source_copy import SourceCopy


@pytest.fixture
def source(tmp_path):
    return SourceCopy(tmp_path / "source")


def test_a_figure_takes_a_field_and_a_row(source, scene, tmp_path):
    source.follow("figure")
    for _, _, pod, app in scene.samples():
        for cgroup in (pod, app):
            cgroup.write("", memory_stat="inactive_file 0\nfile_dirty 3145728\n")
    header, row = podthaw("top", "--from", scene.folder, "-o", "wide", env=source.environment).stdout.splitlines()
    assert row[header.index("DIRTY") :].startswith("3Mi")
    [item] = json.loads(podthaw("top", "--from", scene.folder, "-o", "json", env=source.environment).stdout)["items"]
    assert item["status"]["containers"][0]["memory"]["dirtyBytes"] == 3 << 20
    sidecar = Program(tmp_path, "sidecar", "--standalone", f"--root={scene.folder / '0'}", env=source.environment)
    try:
        assert metric(sidecar.ready().get("/metrics"), "podthaw_container_memory_dirty_bytes") == 3 << 20
    finally:
        sidecar.stop()
    script = """
from podthaw.rules.samples import CgroupSample, PodSample
from podthaw.rules.usage.changes import gist, material
from podthaw.rules.usage.history import PodHistory
history, gists = PodHistory(1), []
for mib in (1, 2, 100):
    history.add_sample(PodSample(mib, CgroupSample(others={"dirty_bytes": mib << 20}), {}))
    gists.append(gist(history, 15, 60))
print([material(gists[0], later) for later in gists[1:]])
"""
    assert subprocess.check_output([sys.executable, "-c", script], env=source.environment) == b"[False, True]\n"


def test_a_source_and_a_cause_that_reads_it_are_recorded_and_replayed(source, scene, tmp_path):
    source.follow("source")
    source.follow("cause")
    list(scene.samples())
    scene.save("pods.json", scene.pod(overdue=300, running=False))
    recording = tmp_path / "captured"
    podthaw("capture", recording, "--root", scene.folder / "0", "--interval=0.1", env=source.environment)
    shutil.copy(scene.folder / "pods.json", recording)
    answer = recording / "1/sources/disk.json"
    assert json.loads(answer.read_text())["pods"][scene.uid] == pytest.approx(shutil.disk_usage(tmp_path).free, rel=0.1)
    assert "DiskFull" not in podthaw("why", "--from", recording, env=source.environment).stdout
    answer.write_text(json.dumps({"pods": {scene.uid: 0}}))
    out = podthaw("why", "--from", recording, env=source.environment).stdout
    assert "on node1: DiskFull" in out and "Free space on node1" in out
