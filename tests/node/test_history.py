"""The history on a real node, with real processes and a real disk."""

import json
import time

import pytest

from podthaw.api.kinds import NODE_USAGE, POD, SNAPSHOT
from podthaw.api.record import format_time, parse_time
from tests.support.kube import dig, items, until
from tests.support.metrics import metric
from tests.support.real_node import FILES, QUICK

WORK = "/test/workloads"
MIB = 1 << 20


def replace_sidecar(node, kube):
    old = node.sidecar()
    kube.delete_pod(old)

    def is_new():
        new = node.sidecar()
        return new and new["metadata"]["uid"] != old["metadata"]["uid"] and dig(new, "status.containerStatuses.0.ready")

    until(is_new, 400, "a new sidecar")


def shown(kube, *arguments, **options):
    result = kube.cli(*arguments, **options)
    print("$ podthaw", *arguments, f"\n{result.stdout}{result.stderr}")
    return result.stdout


def deleted_job(node, kube):
    """It holds 300 MiB for a part of its 3 seconds."""
    container = {"name": "app", "image": node.image, "command": ["timeout", "3", WORK, "hold", "300"]}
    spec = {
        "nodeName": node.name,
        "restartPolicy": "Never",
        "volumes": [{"name": "test", "hostPath": {"path": FILES}}],
        "containers": [container | {"volumeMounts": [{"name": "test", "mountPath": "/test"}]}],
    }
    job = {"apiVersion": "batch/v1", "kind": "Job", "metadata": {"name": "import", "namespace": node.namespace}}
    kube.kubectl("create", "-f", "-", stdin=json.dumps(job | {"spec": {"backoffLimit": 0, "template": {"spec": spec}}}))
    [pod] = until(lambda: list(kube.items(POD, node.namespace, labelSelector="job-name=import")))
    final = until(lambda: dig(usage := kube.usage(pod), "finishedAt") and usage, 240)
    assert final["memory"]["highestWorkingSetBytes"] == pytest.approx(300 * MIB, rel=0.05)
    kube.kubectl("delete", "job", "-n", node.namespace, "import")
    until(lambda: not kube.find(pod))
    return pod["metadata"]["name"]


def test_a_deleted_job_a_short_burst_and_a_known_load_after_the_sidecar_was_replaced(node, kube, tmp_path):
    """They share one test because each has to wait for minutes."""
    here = "-n", node.namespace
    job, deleted_at = deleted_job(node, kube), time.monotonic()
    asked = {"requests": {"cpu": "250m", "memory": "512Mi"}, "limits": {"memory": "1Gi"}}
    node.start("known", f"{WORK} hold 100 & {WORK} threads 2 100; true", resources=asked)
    web = node.start("web", f"cp {WORK} /tmp/reindex; /tmp/reindex burst 5 & {WORK} idle; true")
    time.sleep(20)
    node.sh("pkill -USR1 -x reindex")
    burst_at = kube.now()
    time.sleep(25)
    replace_sidecar(node, kube)

    [past] = kube.cli_items("history", *here, web["metadata"]["name"])
    near = [point for point in past["points"] if abs(parse_time(point["at"]) - burst_at) < 10]
    top = max(point.get("millicores", 0) for point in near)  # an emulated node may not have a whole CPU to give
    hot = [point for point in near if point.get("millicores", 0) > 0.4 * top > 100]
    assert 4 <= sum(point["seconds"] for point in hot) <= 6
    assert max(hot, key=lambda point: point["millicores"])["busiestProcesses"][0]["command"] == "reindex"
    assert "reindex (PID" in shown(kube, "history", *here, "web")
    assert "reindex" in shown(kube, "top", *here, "--at", format_time(burst_at + 8))

    time.sleep(max(0, deleted_at + 300 - time.monotonic()))
    for snapshot in kube.items(SNAPSHOT, node.namespace):
        kube.delete(SNAPSHOT, snapshot["metadata"]["name"], node.namespace, snapshot["metadata"]["uid"])
    text = shown(kube, "check", *here, "--max-memory=256Mi", status=1)
    assert f"OverMemoryBudget  {node.namespace}  {job}" in text and "1 problem" in text
    shown(kube, "history", *here, "job/import")

    assert "?" in shown(kube, "recommend", *here, "known")
    shown(kube, "recommend", *here, "--min-span=2m", "-o", "wide")
    [advice] = kube.cli_items("recommend", *here, "known", "--min-span=2m")
    assert advice["used"]["averageMillicores"] == pytest.approx(100, rel=0.15)
    assert 100 < advice["recommended"]["requestMillicores"] < 160
    assert 100 * MIB < advice["recommended"]["requestBytes"] <= advice["recommended"]["limitBytes"] <= 150 * MIB
    refusal = kube.cli("recommend", *here, "known", "--min-span=2m", "-o", "patch", status=2)
    assert not refusal.stdout and "with these amounts: for" in refusal.stderr

    assert "kubelet.service" in shown(kube, "history", f"node/{node.name}")
    kube.cli("capture", tmp_path / "past.tar.gz", "--node", node.name, "--since=20m")
    assert items("history", "--from", tmp_path / "past.tar.gz", *here, "web")[0]["podUID"] == web["metadata"]["uid"]


def test_a_full_a_read_only_and_a_frozen_disk_cost_the_history_alone(lab, kube):
    def problems():
        """A new sidecar misses samples on an emulated node, with any disk, so those are counted apart."""
        found = dig(kube.get(NODE_USAGE, lab.name), "status.sidecar.problems") or ()
        return {problem["reason"]: problem["message"] for problem in found if problem["reason"] != "MissedSamples"}

    def missed():
        return metric(lab.metrics(), "podthaw_sidecar_missed_ticks_total")

    def has_history():
        return kube.cli("history", "-n", lab.namespace, "web", status=(0, 2)).returncode == 0

    def use(path):
        kube.configure(intervals=QUICK, history={"path": path})
        until(lambda: path in json.dumps(dig(lab.sidecar(), "spec.volumes")), 200)
        until(lambda: dig(lab.sidecar(), "status.containerStatuses.0.ready"), 400)

    an_error = """mount -o remount,errors=remount-ro /mnt/disk
    echo test > /sys/fs/ext4/$(basename $(readlink -f /dev/mapper/podthaw-test))/trigger_fs_error
    if touch /mnt/disk/new; then false; fi"""
    lab.block_device()
    lab.start("web", [WORK, "threads", "2", "50"])
    use("/mnt/disk/history")
    try:
        for reason, fault, cure in (
            ("HistoryFails", "head -c 99M /dev/zero > /mnt/disk/fill || true; sync", "rm /mnt/disk/fill"),
            ("HistoryHangs", "fsfreeze -f /mnt/disk", "fsfreeze -u /mnt/disk"),
            ("HistoryFails", an_error, "true"),
        ):
            until(has_history, 120)
            lab.sh(fault, cure)
            until(lambda: reason in problems(), 200, problems)  # noqa: B023
            missed_before = missed()
            time.sleep(35)  # longer than the history waits between writes
            assert missed() - missed_before < 5
            assert problems().keys() == {reason} and "history" in shown(kube, "status", status=1)
            assert "web" in shown(kube, "top", "-n", lab.namespace) and not has_history()
            assert dig(lab.sidecar(), "status.containerStatuses.0.restartCount") == 0
            lab.sh(cure)
    finally:
        lab.sh("fsfreeze -u /mnt/disk", check=False)
        use("/var/lib/podthaw")
    until(lambda: not problems(), 120, problems)
