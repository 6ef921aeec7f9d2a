import json
import os
import re

import pytest

from podthaw.api.kinds import NODE_USAGE, SNAPSHOT
from podthaw.api.record import parse_time
from tests.support.kube import dig, until
from tests.support.metrics import metric

WORK = "/test/workloads"


def usage_with(kube, pod, test, seconds=120):
    return until(
        lambda: (usage := kube.usage(pod)) and test(usage) and usage, seconds, lambda: json.dumps(kube.usage(pod))
    )


def test_a_limited_pod_reads_its_limit_and_the_kubelets_working_set(node, kube):
    node.configure({"heartbeatSeconds": 15})
    resources = {"limits": {"cpu": "200m", "memory": "128Mi"}}
    pod = node.start(
        "spin",
        f"head -c 20M /dev/zero > /data/fill; exec {WORK} spin",
        volume={"emptyDir": {"medium": "Memory"}},
        resources=resources,
    )
    usage = usage_with(
        kube, pod, lambda usage: dig(usage, "cpu.pattern") == "Sustained" and "ThreadPinned" in str(usage)
    )
    assert usage["cpu"]["millicores"] == pytest.approx(200, rel=0.1)
    # On a crowded node it does not reach its quota in every period.
    kernel = dict(map(str.split, node.sh(f"cat {node.container_cgroup(pod, 'cpu')}/cpu.stat").splitlines()))
    throttled = 100 * int(kernel["nr_throttled"]) / int(kernel["nr_periods"])
    assert usage["cpu"]["limitMillicores"] == 200 and usage["cpu"]["throttledPercent"] > max(50, throttled - 20)
    assert [c["name"] for c in usage["containers"]] == ["app"]
    assert {(c["type"], c["reason"]) for c in usage["conditions"]} >= {("ThreadPinned", "AtLimit")}
    print(kube.kubectl("get", "podusages", "-A"))

    def compared():
        summary = json.loads(kube.kubectl("get", "--raw", f"/api/v1/nodes/{node.name}/proxy/stats/summary"))
        ours = {
            (u["metadata"]["name"], c.get("name")): c
            for u in kube.cli_items("top", "-A")
            for c in u["status"].get("containers", [])
        }
        return {
            key: (dig(ours.get(key), "memory.workingSetBytes"), container["memory"]["workingSetBytes"])
            for entry in summary["pods"]
            for container in entry["containers"]
            if (key := (entry["podRef"]["name"], container["name"]))
        }

    def agreeing():
        pairs = compared()
        return (
            all(ours and abs(ours - theirs) <= max(0.02 * theirs, 1 << 20) for ours, theirs in pairs.values()) and pairs
        )

    pairs = until(agreeing, 60, compared)  # both sides lag by up to 15 s
    assert pairs["spin", "app"][0] > 20 << 20
    print("working set, ours and the kubelet's:", pairs)


def test_an_idle_parent_is_told_from_its_spinning_child_and_agrees_with_ps_and_psutil(node, kube):
    pod = node.start("family", [WORK, "child"], resources={"limits": {"cpu": "400m"}})
    parent_pid, child_pid = node.pids(pod)
    node.configure({"heartbeatSeconds": 10})
    # The parent was the runtime's init first, and what that used counts until the window has moved past it.
    usage = usage_with(
        kube,
        pod,
        lambda u: (
            u.get("windowSeconds", 0) >= 9
            and dig(u, "processes.0.millicores") > 360
            and not dig(u, "processes.1.millicores")
        ),
    )
    by_pid = {process["pid"]: process for process in usage["processes"]}
    parent, child = by_pid[parent_pid], by_pid[child_pid]
    assert (parent["millicores"], parent["containerPID"], child["ppid"], child["command"]) == (
        0,
        1,
        parent_pid,
        "spinner",
    )
    assert parent["treeMillicores"] == child["millicores"] == pytest.approx(400, rel=0.1)
    ps = node.sh(f"ps -o ppid=,nlwp=,ni=,vsz=,rss= -p {child_pid}").split()
    assert list(map(int, ps)) == [
        child["ppid"],
        child["threads"],
        child["nice"],
        child["vmsBytes"] >> 10,
        child["rssBytes"] >> 10,
    ]
    if "LAB_SHARE" in os.environ:  # the lab's guest has psutil, and a kind node has not
        percent = float(node.sh(f"python3 -c 'import psutil; print(psutil.Process({child_pid}).cpu_percent(5))'"))
        assert child["millicores"] == pytest.approx(10 * percent, rel=0.1)
        print("millicores, ours and psutil's:", child["millicores"], 10 * percent)


def test_a_burst_is_a_spike_and_one_thread_in_fifty_that_burns_on_is_pinned(node, kube):
    # First and with a request, since a small node gives a BestEffort pod too little CPU for a spike.
    burst = node.start("burst", [WORK, "burst", "3"], resources={"requests": {"cpu": "400m"}})
    usage_with(kube, burst, lambda usage: dig(usage, "cpu.pattern") == "Idle")
    node.sh(f"kill -USR1 {node.pids(burst)[0]}")
    spike = usage_with(kube, burst, lambda usage: dig(usage, "cpu.pattern") == "Spike", 15)
    assert spike["cpu"]["peakMillicores"] > 500 > spike["cpu"]["millicores"]
    burn = node.start("burn", [WORK, "threads", "50", "1000"], resources={"limits": {"cpu": "600m"}})
    assert usage_with(kube, burn, lambda usage: dig(usage, "cpu.since"))["cpu"]["pattern"] == "Spike"
    node.configure({"heartbeatSeconds": 10})
    usage = usage_with(
        kube,
        burn,
        lambda u: dig(u, "cpu.since") and parse_time(u["sampledAt"]) - parse_time(u["cpu"]["since"]) >= 120,
        400,
    )
    assert usage["cpu"]["pattern"] == "Sustained" and usage["cpu"]["average1mMillicores"] == pytest.approx(600, rel=0.1)
    thread = usage["processes"][0]["hottestThread"]
    assert (thread["name"], usage["tasks"]["threads"]) == ("queue", 52) and thread["millicores"] > 500
    events = [event for event in kube.events(burn) if event["reason"] == "ThreadPinned"]
    assert len(events) == 1 and f"Thread {thread['tid']} (queue)" in events[0]["message"]
    assert [s["spec"]["podName"] for s in kube.items(SNAPSHOT, node.namespace)] == ["burn"]
    assert dig(kube.usage(burst), "cpu.pattern") == "Idle"
    node.record("pinned-thread")


def test_short_lived_children_are_credited_to_the_shell_that_forks_them(node, kube):
    pod = node.start("forker", "while :; do /bin/true; done", resources={"limits": {"cpu": "400m"}})

    def shell_of(usage):
        return next(
            (p for p in usage.get("processes", ()) if p.get("containerPID") == 1 and p["command"] == "sh"), None
        )

    # A slow start fills the first window with the runtime's own short-lived processes.
    usage = usage_with(
        kube, pod, lambda u: u.get("windowSeconds", 0) >= 9 and shell_of(u) and u["cpu"]["millicores"] > 360
    )
    shell, used = shell_of(usage), usage["cpu"]["millicores"]
    assert shell["shortLivedMillicores"] > 0.5 * used
    assert shell["treeMillicores"] == pytest.approx(used, rel=0.1)


def test_a_zombie_is_counted_though_no_cgroup_lists_it(node, kube):
    pod = node.start("undead", [WORK, "zombie"])
    usage_with(kube, pod, lambda usage: dig(usage, "tasks.zombie") == 1)


def test_the_process_table_from_before_an_oom_kill_and_a_deletion_outlives_the_pod(node, kube):
    pod = node.start("hog", [WORK, "grow", "4"], resources={"limits": {"memory": "64Mi"}})
    usage_with(kube, pod, lambda usage: dig(usage, "memory.oomKills"))
    kube.delete_pod(pod)
    until(lambda: not kube.find(pod))
    until(lambda: {s["spec"]["reason"] for s in kube.items(SNAPSHOT, node.namespace)} == {"OOMKill", "Deleted"})
    killed = next(
        s for s in kube.cli_items("snapshots", "-n", node.namespace, "hog") if s["spec"]["reason"] == "OOMKill"
    )
    assert max((p["rssBytes"], p["command"]) for p in killed["status"]["processes"]) > (40 << 20, "")
    assert "grower" in kube.cli("snapshots", "-n", node.namespace, "hog").stdout
    assert "OOMKilled" in kube.cli("check", "-n", node.namespace, status=1).stdout


def test_top_lists_pods_whose_usage_is_not_published(node, kube):
    kube.configure(publishing={"namespaces": ["elsewhere"]})
    pod = node.start("quiet", [WORK, "idle"])
    until(lambda: dig(kube.cli_items("top", "-n", node.namespace), "0.status.memory.workingSetBytes"))
    assert kube.usage(pod) is None


def test_the_node_reports_itself_and_metrics_name_the_pod(node, kube):
    node.start("named", [WORK, "idle"])
    until(
        lambda: metric(
            node.metrics(),
            "podthaw_container_memory_working_set_bytes",
            namespace=node.namespace,
            pod="named",
            container="app",
        )
    )
    status = kube.get(NODE_USAGE, node.name)["status"]
    assert status["cpus"] == int(node.sh("getconf _NPROCESSORS_ONLN"))
    assert status["memoryTotalBytes"] == int(node.sh("awk '/MemTotal/ {print $2}' /proc/meminfo")) << 10
    has_pressure = node.v2 and bool(node.sh("cat /proc/pressure/cpu", check=False))
    assert ("pressure" not in [entry["value"] for entry in status.get("unavailable", ())]) == has_pressure


def test_io_through_a_stack_of_devices_counts_once(lab, kube):
    rate = 64 << 10
    script = f"while :; do dd if=/dev/zero of=/data/file bs={rate} count=1 oflag=direct conv=notrunc 2>/dev/null; sleep 1; done"
    lab.configure({"heartbeatSeconds": 10})
    pod = lab.start("writer", script, volume=lab.block_device())
    device = lab.sh("dmsetup info -c --noheadings -o major,minor podthaw-test")
    file = f"{lab.cgroup(pod, 'blkio')}/{'io.stat' if lab.v2 else 'blkio.throttle.io_service_bytes_recursive'}"

    def on_top():
        return int(re.search(rf"{device} (?:rbytes=\d+ wbytes=|Write )(\d+)", lab.sh(f"cat {file}"))[1])

    def ours():
        return metric(lab.metrics(), "podthaw_container_io_written_bytes_total", pod="writer") or 0

    if not lab.v2 and lab.sh("tail -n 1 /sys/fs/cgroup/blkio/blkio.throttle.io_service_bytes") == "Total 0":
        # This kernel counts only under a limit.
        assert "writeBytesPerSecond" not in usage_with(kube, pod, lambda u: u.get("windowSeconds", 0) >= 9).get(
            "io", {}
        )
        assert "podthaw_container_io_written_bytes_total{" not in lab.metrics()
        assert "counts only under an I/O limit" in str(kube.get(NODE_USAGE, lab.name)["status"]["unavailable"])
        limits = f"{lab.container_cgroup(pod, 'blkio')}/blkio.throttle.write_iops_device"
        lab.sh(f"for disk in /sys/block/*/dev; do echo $(cat $disk) 100000 > {limits} || true; done")

    counted = until(lambda: (total := ours()) > 30 * rate and total, 180)
    print(lab.sh(f"cat {file}"), counted)
    assert 0.6 * on_top() < counted <= 1.05 * on_top()


def test_status_names_the_node_and_its_release(node, kube):
    operator, sidecar = json.loads(kube.cli("status", "-o", "json", status=(0, 1)).stdout)["items"]
    print(kube.cli("status", "-o", "wide", status=(0, 1)).stdout)
    assert (operator["state"], sidecar["node"], sidecar["version"]) == ("Healthy", node.name, operator["version"])
    assert {problem["reason"] for problem in sidecar.get("problems", ())} <= {"MissedSamples"}  # the guest is slow


def test_the_nodes_memory_and_cpu_agree_with_the_kubelet_where_the_node_is_a_container(node, kube):
    if not node.sh("ls /.dockerenv /kind 2>/dev/null", check=False):
        pytest.skip("the node is a machine")
    node.configure({"heartbeatSeconds": 10})

    def pairs():
        theirs = json.loads(kube.kubectl("get", "--raw", f"/api/v1/nodes/{node.name}/proxy/stats/summary"))["node"]
        ours = kube.get(NODE_USAGE, node.name)["status"]
        return [
            (
                ours["memoryTotalBytes"] - ours["memoryAvailableBytes"],
                ours["memoryTotalBytes"] - theirs["memory"]["availableBytes"],
            ),
            (ours["cpu"]["millicores"], theirs["cpu"]["usageNanoCores"] // 10**6),
        ]

    def agreeing():
        (memory, cpu) = found = pairs()
        return memory[0] == pytest.approx(memory[1], rel=0.03) and cpu[0] == pytest.approx(cpu[1], rel=0.2) and found

    print("memory in use and millicores, ours and the kubelet's:", until(agreeing, 180, pairs))
