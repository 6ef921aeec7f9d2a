"""Each thing that makes a running pod slow, growing or killed, on real processes. `describe` must say which."""

import json
import re
import time

import pytest

from podthaw.api.kinds import NAMESPACES, NODE_USAGE, SNAPSHOT
from podthaw.api.record import NAMESPACE, parse_time
from tests.support.kube import dig, until
from tests.support.metrics import metric
from tests.support.real_node import FILES, SLOWDOWN

WORK = "/test/workloads"
MIB = 1 << 20


def limits(**amounts):
    return {"resources": {"limits": amounts}}


def flagged(kube, pod, kind, words="", seconds=150):
    """The condition, once its message has those words. `describe` says it too."""

    def found():
        conditions = dig(kube.usage(pod), "conditions") or ()
        return next((c for c in conditions if c["type"] == kind and words in c["message"]), None)

    condition = until(found, seconds, lambda: f"{kind}, {words!r}: {json.dumps(kube.usage(pod))}")
    print(text := kube.cli("describe", "-n", pod["metadata"]["namespace"], pod["metadata"]["name"]).stdout)
    assert f"  {kind} (" in text
    return condition


def kills(kube, pod, namespace=None):
    snapshots = kube.items(SNAPSHOT, namespace or pod["metadata"]["namespace"])
    return [s for s in snapshots if (s["spec"]["reason"], s["spec"]["podUID"]) == ("OOMKill", pod["metadata"]["uid"])]


def kill_events(kube, pod):
    return [event for event in kube.events(pod) if event["reason"] == "OOMKilled"]


def test_a_steady_leak_is_flagged_with_the_time_left_and_then_its_kill_is_explained(node, kube):
    pod = node.start("leaky", f"{WORK} hold 8 & {WORK} leak 400; true", **limits(memory="128Mi"))
    condition = flagged(kube, pod, "MemoryGrowing", "in leaker (PID", 280)
    usage = kube.usage(pod)
    assert not kills(kube, pod) and "limit of 128Mi" in condition["message"]
    assert metric(node.metrics(), "podthaw_pod_condition", pod="leaky", condition="MemoryGrowing") == 1
    assert "MemoryGrowing" in kube.cli("check", "-n", node.namespace, "--fail-on=MemoryGrowing", status=1).stdout
    kube.cli("check", "-n", node.namespace)
    [snapshot] = until(lambda: kills(kube, pod), 240)
    oom = snapshot["status"]["oom"]
    left = parse_time(oom["at"]) - parse_time(usage["sampledAt"])
    print(f"predicted {usage['memory']['secondsToLimit']} s, killed after {left:.0f} s")
    assert usage["memory"]["secondsToLimit"] == pytest.approx(left, rel=0.3)
    assert oom["victims"][0]["command"] == "leaker"
    assert oom["memory"]["growthBytesPerSecond"] == pytest.approx(400 << 10, rel=0.3)
    flagged(kube, pod, "OOMKilled", "leaker (PID")


def test_a_child_that_lived_under_a_second_is_named_once_and_outlives_its_namespace(node, kube):
    node.sh(f"rm -f {FILES}/go; mkfifo {FILES}/go")
    pod = node.start("parent", f"while read line </test/go; do {WORK} hold 200; done", **limits(memory="48Mi"))
    if node.v2:  # as the kubelet's singleProcessOOMKill does
        node.sh(f"find {node.container_cgroup(pod)} -name memory.oom.group -exec sh -c 'echo 0 > $0' {{}} \\;")
    until(lambda: dig(kube.usage(pod), "memory"))
    first_process = node.pids(pod)
    for number in (1, 2):
        node.sh(f"echo > {FILES}/go")
        until(lambda number=number: len(kills(kube, pod)) == len(kill_events(kube, pod)) == number)
    flagged(kube, pod, "OOMKilled", "workloads (PID")
    for snapshot in kills(kube, pod):
        status, oom = snapshot["status"], snapshot["status"]["oom"]
        [victim] = oom["victims"]
        delay = parse_time(snapshot["metadata"]["creationTimestamp"]) - parse_time(oom["at"])
        print(f"the snapshot came {delay:.0f} s after the kill: {oom}")
        assert delay <= 5 * SLOWDOWN
        assert oom["scope"] in ("Container", "Pod") and (oom["limitBytes"], oom["container"]) == (48 * MIB, "app")
        assert 40 * MIB < victim["rssBytes"] < 52 * MIB and 40 * MIB < oom["memory"]["rssBytes"] <= 48 * MIB
        assert status["memory"]["workingSetBytes"] == 48 * MIB and status["memory"]["oomKills"] >= 1
        assert oom["memory"]["growthBytesPerSecond"] > 4 * MIB
    assert node.pids(pod) == first_process
    kube.delete_pod(node.sidecar())  # its successor finds the same kills in the kernel's log
    time.sleep(5)
    node.install()
    until(lambda: metric(node.metrics(), "podthaw_pod_condition", pod="parent", condition="OOMKilled"))
    time.sleep(10)
    assert len(kills(kube, pod)) == len(kill_events(kube, pod)) == 2
    kube.request("DELETE", NAMESPACES.path(node.namespace))
    until(lambda: not kube.get(NAMESPACES, node.namespace) and len(kills(kube, pod, NAMESPACE)) == 2, 180)
    print(text := kube.cli("describe", "-n", node.namespace, "parent").stdout)
    assert "Its last OOM kill: workloads (PID" in text


def test_a_kill_for_the_whole_node_says_so(lab, kube):
    pod = lab.start("greedy", f"sleep 5; {WORK} hold 3900; sleep 1000")
    [snapshot, *_] = until(lambda: kills(kube, pod), 400)
    kube.delete_pod(pod)
    print(text := kube.cli("snapshots", "-n", lab.namespace, "greedy").stdout)
    oom = snapshot["status"]["oom"]
    assert oom["scope"] == "Node" and oom["victims"][0]["rssBytes"] > 2000 * MIB and "because the node" in text


def test_a_full_dev_shm_is_not_called_cache(node, kube):
    pod = node.start("shm", "head -c 100M /dev/zero > /dev/shm/fill; sleep 1000", **limits(memory="70Mi"))
    flagged(kube, pod, "TmpfsFull", "The tmpfs /dev/shm holds 64Mi of 64Mi")
    flagged(kube, pod, "NearMemoryLimit", "The tmpfs /dev/shm holds 64Mi")
    memory = kube.usage(pod)["memory"]
    assert memory["shmemBytes"] >= 64 * MIB and memory["cacheBytes"] < 6 * MIB
    node.record("full-shm")


def test_bursts_against_a_quota_are_told_from_a_crowded_node(node, kube):
    pod = node.start("bursty", [WORK, "threads", "2", "240"], **limits(cpu="300m"))
    assert flagged(kube, pod, "Throttled", "own CPU limit of 300m")["reason"] == "Bursts"
    assert [condition["type"] for condition in kube.usage(pod)["conditions"]] == ["Throttled"]


def test_a_noisy_neighbour_is_named_only_to_those_who_may_know_it(node, kube):
    victim = node.start("victim", [WORK, "threads", "2", "400"], resources={"requests": {"cpu": "20m"}})
    own, other = node.namespace, kube.new_namespace(labels={"pod-security.kubernetes.io/enforce": "privileged"})
    node.namespace = other
    try:
        node.start("hog", [WORK, "crowd", "4"], resources={"requests": {"cpu": "200m"}})
        condition = flagged(kube, victim, "CPUContended", "Most over their share: a pod in another namespace (", 240)
        assert condition["reason"] == "CrowdedNode" and not re.search(f"hog|{other}", json.dumps(kube.usage(victim)))
        until(lambda: f"{other}/hog (" in kube.cli("describe", "-n", own, "victim").stdout)
        kube.kubectl("create", "rolebinding", "tenant", "-n", own, "--clusterrole=podthaw-view", "--user=tenant")
        kube.kubectl("create", "role", "pods", "-n", own, "--verb=get,list", "--resource=pods,events")
        kube.kubectl("create", "rolebinding", "pods", "-n", own, "--role=pods", "--user=tenant")
        as_tenant = kube.cli("describe", "-n", own, "victim", "--as=tenant")
        assert "CPUContended" in as_tenant.stdout and "hog" not in as_tenant.stdout + as_tenant.stderr
        print(kube.cli("describe", f"node/{node.name}").stdout)
        node.record("noisy-neighbour")
    finally:
        node.namespace = own
        kube.request("DELETE", NAMESPACES.path(other))
    until(lambda: "CPUContended" not in json.dumps(kube.usage(victim).get("conditions")), 180)


def test_a_pod_above_memory_high_is_stalled_and_not_idle(node, kube):
    if not node.v2:
        pytest.skip("only v2 has memory.high")
    pod = node.start("high", [WORK, "grow", "2"], **limits(memory="512Mi"))
    node.sh(f"echo 24M > {node.container_cgroup(pod)}/memory.high")
    assert flagged(kube, pod, "MemoryStalled", "against a memory.high of 24Mi")["reason"] == "MemoryHigh"
    print(top := kube.cli("top", "-n", node.namespace).stdout)
    assert "MemoryStalled" in top and "Idle" not in top
    assert "MemoryStalled" in kube.kubectl("get", "podusages", "-n", node.namespace)
    node.record("memory-high")


def test_a_descriptor_leak(node, kube):
    pod = node.start("files", [WORK, "files", "256"])
    flagged(kube, pod, "NearOpenFilesLimit", "of its 256 file descriptors open")
    until(lambda: dig(kube.usage(pod), "processes.0.openFiles") >= 230)
    assert kube.usage(pod)["processes"][0]["openFilesLimit"] == 256
    node.record("descriptors")


def test_a_pid_limit(node, kube):
    pod = node.start("threads", f"sleep 15; exec {WORK} threads 95")
    node.sh(f"echo 100 > {node.cgroup(pod, 'pids')}/pids.max")  # as the kubelet's podPidsLimit does
    assert "has 95 threads" in flagged(kube, pod, "NearTaskLimit", "of its 100 PIDs")["message"]
    assert kube.usage(pod)["tasks"]["limit"] == 100


def test_500_zombies_and_the_parent_that_does_not_reap(node, kube):
    pod = node.start("undead", [WORK, "zombies", "500"])
    message = flagged(kube, pod, "ZombiesPiling", "500 zombies")["message"]
    assert f"workloads (PID {node.pids(pod)[0]}) in container app does not reap" in message


def test_a_host_process_that_burns_cpu_is_named_and_the_parts_add_up(node, kube):
    node.background("burner", f"-p CPUQuota=50% {FILES}/workloads spin")

    def listed():
        status = kube.get(NODE_USAGE, node.name)["status"]
        named = {s["name"]: s for s in status.get("services", ()) if "busiestProcess" in s}
        return (burner := named.get("podthaw-test-burner.service")) and (status, burner)

    status, burner = until(listed, 120, lambda: kube.get(NODE_USAGE, node.name))
    print(text := kube.cli("describe", f"node/{node.name}").stdout)
    assert burner["cpu"]["millicores"] == pytest.approx(500, rel=0.15)
    assert re.search(r"podthaw-test-burner.service uses \d+m, \d+m of it in spinner", text)
    assert sum(p["cpu"]["millicores"] for p in status["parts"]) == pytest.approx(status["cpu"]["millicores"], rel=0.1)
    in_use = sum(part["memory"]["workingSetBytes"] for part in status["parts"])
    assert in_use == pytest.approx(status["memoryWorkingSetBytes"], rel=0.02)
    node.record("host-process")


def test_traffic_and_retransmits_agree_with_the_kernel(lab, kube):
    lab.configure({"heartbeatSeconds": 10})
    server = "import socket; c = socket.create_server(('', 9000)).accept()[0]\nwhile c.recv(65536): pass"
    client = (
        "import socket, sys, time; c = socket.create_connection((sys.argv[1], 9000))\n"
        "while True: c.sendall(bytes(20480)); time.sleep(0.2)"
    )
    sink = lab.start("sink", ["python3", "-c", server])
    address = until(lambda: dig(kube.find(sink), "status.podIP"))
    sender = lab.start("sender", ["python3", "-c", client, address])

    def figure(pod, name):
        return dig(kube.usage(pod), f"network.{name}") or 0

    for pod, name in ((sender, "transmitBytesPerSecond"), (sink, "receiveBytesPerSecond")):
        until(lambda pod=pod, name=name: figure(pod, name) == pytest.approx(100 << 10, rel=0.15), 120)
    rule = "INPUT -p tcp --dport 9000 -m statistic --mode nth --every 4 --packet 0 -j DROP"
    lab.sh(f"nsenter -n -t {lab.pids(sink)[0]} iptables -I {rule}")
    until(lambda: figure(sender, "retransmitsPerMinute") >= 60, 120)
    print(text := kube.cli("describe", "-n", lab.namespace, "sender").stdout)
    assert "TCP retransmits a minute" in text
    ours = metric(lab.metrics(), "podthaw_pod_network_retransmits_total", pod="sender")
    theirs = int(lab.sh(f"awk '/^Tcp: [0-9]/ {{print $13}}' /proc/{lab.pids(sender)[0]}/net/snmp"))
    assert 0.3 * theirs <= ours <= theirs


def test_a_slow_disk_names_its_heaviest_user(lab, kube):
    if not lab.v2:
        pytest.skip("pressure by pod needs v2")
    volume = lab.block_device()
    device = lab.sh("dmsetup info -c --noheadings -o major,minor podthaw-test")
    write = (
        "while :; do dd if=/dev/zero of=/data/{} bs={} count=8 oflag=direct conv=notrunc 2>/dev/null; sleep {}; done"
    )
    slow = lab.start("slow", write.format("slow", "4k", 0), volume=volume)
    lab.sh(f"echo '{device} wiops=2' > {lab.cgroup(slow)}/io.max")
    lab.start("bulk", write.format("bulk", "1M", 0.5), volume=volume)
    flagged(kube, slow, "IOStalled", "The heaviest use of the node's disks is by the pod bulk (")


def test_five_healthy_workloads_raise_nothing_in_ten_minutes(lab, kube):
    lab.configure({})
    lab.sh(f"head -c 600M /dev/zero > {FILES}/large; sync; echo 1 > /proc/sys/vm/drop_caches", f"rm {FILES}/large")
    lab.install()
    pods = [  # one at a time, since five starts at once do crowd an emulated node
        lab.start("server", [WORK, "threads", "30", "100"], **limits(memory="64Mi", cpu="1")),
        lab.start("cron", "while :; do sleep 5; ls -R /etc >/dev/null; done", **limits(memory="32Mi", cpu="500m")),
        lab.start("sawtooth", f"{WORK} hold 40 & exec {WORK} saw 120 45", **limits(memory="200Mi")),
        lab.start("warm-up", [WORK, "warm", "150"], **limits(memory="200Mi")),
        reader := lab.start("reader", [WORK, "read", "/test/large"], **limits(memory="128Mi")),
    ]
    ends_at = time.monotonic() + 600
    while time.monotonic() < ends_at:  # a condition lingers for longer than this pause
        assert not [usage for pod in pods if (usage := kube.usage(pod)) and usage.get("conditions")]
        time.sleep(10)
    print(
        kube.cli("top", "-n", lab.namespace, "-o", "wide").stdout,
        kube.cli("describe", "-n", lab.namespace, "reader").stdout,
    )
    assert [kube.usage(pod)["unchecked"] for pod in pods] == [[] if lab.v2 else ["MemoryStalled", "IOStalled"]] * 5
    assert kube.usage(reader)["memory"]["cacheBytes"] > 100 * MIB
    kube.cli("check", "-n", lab.namespace, "--fail-on=all")
