"""Pods whose figures mislead: they look idle and are broken, or look in trouble and are well."""

import json

import pytest

from podthaw.api.kinds import POD
from tests.support.kube import dig, throughout, until
from tests.support.real_node import FILES

WORK = "/test/workloads"
MIB = 1 << 20


def flags(kube, pod):
    return [condition["type"] for condition in dig(kube.usage(pod), "conditions") or ()]


def eventually(kube, pod, condition, seconds=150):
    until(condition, seconds, lambda: json.dumps(kube.usage(pod)))


def describe(kube, pod):
    print(text := kube.cli("describe", "-n", pod["metadata"]["namespace"], pod["metadata"]["name"]).stdout)
    return text


def test_a_crashing_an_unready_and_a_stuck_pod_are_flagged(node, kube):
    node.configure({"stuckAfterSeconds": 5, "windowSeconds": 10, "sustainedSeconds": 20})
    crashing = node.create("crashing", "exit 3")
    unready = node.start("unready", [WORK, "idle"], readinessProbe={"tcpSocket": {"port": 9}})
    held = node.start("held", [WORK, "idle"], metadata={"finalizers": ["example.test/hold"]})
    kube.delete_pod(held)
    expected = {"CrashLooping": crashing, "NotReady": unready, "StuckTerminating": held}
    for flag, pod in expected.items():
        eventually(kube, pod, lambda flag=flag, pod=pod: flag in flags(kube, pod), 240)
        assert "is wrong" not in describe(kube, pod)
    assert "exit code 3" in describe(kube, crashing)
    print(table := kube.kubectl("get", "podusages", "-n", node.namespace))
    assert "StuckTerminating" in table
    until(lambda: all(flag in kube.cli("top", "-n", node.namespace).stdout for flag in expected), 90)


def test_a_server_that_idles_in_io_uring_is_not_stalled(node, kube):
    if not node.v2:
        pytest.skip("pressure by pod needs cgroup v2")
    node.configure({"windowSeconds": 10, "sustainedSeconds": 20, "heartbeatSeconds": 10})
    pod = node.start("ring", [WORK, "uring"], securityContext={"seccompProfile": {"type": "Unconfined"}})
    [pid] = node.pids(pod)
    until(lambda: node.sh(f"cat /proc/{pid}/comm") == "ring")
    read_total = f"awk -F= '/^some/ {{print $NF}}' {node.cgroup(pod)}/io.pressure"
    before, after = map(int, node.sh(f"{read_total}; sleep 10; {read_total}").split())
    print(node.sh(f"uname -r; cat /proc/{pid}/wchan"), f"I/O pressure: {(after - before) / 1e5:.0f}%")
    if after - before < 5_000_000:
        pytest.skip("this kernel does not count a wait in io_uring as I/O pressure")
    eventually(kube, pod, lambda: dig(kube.usage(pod), "pressure.ioUring"))
    throughout(lambda: "IOStalled" not in flags(kube, pod), 60)
    text = describe(kube, pod)
    assert "waits in io_uring" in text and "disk I/O" not in text


def test_a_pod_at_its_limit_is_near_a_kill_only_without_swap(lab, kube):
    """The kubelet looks for swap only when it starts, and gives containers none, so the test raises the limit."""
    lab.configure({"windowSeconds": 10, "heartbeatSeconds": 10})
    pod = lab.start("full", [WORK, "hold", "120"], resources={"limits": {"memory": "128Mi"}})
    eventually(kube, pod, lambda: "NearMemoryLimit" in flags(kube, pod))
    lab.sh(
        f"cd {FILES}; dd if=/dev/zero of=swap bs=1M count=128 status=none; chmod 600 swap; mkswap -q swap; swapon swap",
        # swapoff charges the pages to the pod again, and fails if they do not fit.
        f"kill -9 $(find {lab.cgroup(pod)} -name cgroup.procs -exec cat {{}} +); sleep 2; swapoff {FILES}/swap; rm {FILES}/swap",
    )
    throughout(lambda: "NearMemoryLimit" in flags(kube, pod), 150)  # the sidecar sees the node's swap within 2 minutes
    name, unlimited = ("memory.swap.max", "max") if lab.v2 else ("memory.memsw.limit_in_bytes", "-1")
    lab.sh(f"for file in $(find {lab.cgroup(pod, 'memory')} -name {name}); do echo {unlimited} > $file; done")
    eventually(kube, pod, lambda: "NearMemoryLimit" not in flags(kube, pod), 240)
    # The kernel agrees: 40 MiB more go to swap, and nothing is killed.
    in_background = f"{WORK} hold 40 </dev/null >/dev/null 2>&1 &"
    kube.kubectl("exec", "-n", lab.namespace, "full", "--", "sh", "-c", in_background)
    eventually(kube, pod, lambda: (dig(kube.usage(pod), "memory.swapBytes") or 0) > 20 * MIB)
    assert not dig(kube.usage(pod), "memory.oomKills")


def test_the_size_of_a_process_is_exactly_that_of_ps(node, kube):
    node.configure({"heartbeatSeconds": 10})
    pod = node.start("sized", [WORK, "hold", "7"])
    [pid] = node.pids(pod)

    def sizes():
        return (dig(kube.usage(pod), "processes.0.rssBytes") or 0) >> 10, int(node.sh(f"ps -o rss= -p {pid}"))

    until(lambda: (both := sizes())[0] == both[1] > 7 << 10, 90, sizes)
    print("pages in stat and statm:", node.sh(f"cut -d' ' -f24 /proc/{pid}/stat; cut -d' ' -f2 /proc/{pid}/statm"))


def test_a_resize_that_the_node_cannot_grant_leaves_the_request_as_it_was(node, kube):
    node.configure({"heartbeatSeconds": 10})
    pod = node.start("resized", [WORK, "idle"], resources={"requests": {"cpu": "50m"}})
    cpus = node.sh("nproc")  # all of them, which fits the node, but not beside its other pods
    patch = {"spec": {"containers": [{"name": "app", "resources": {"requests": {"cpu": cpus}}}]}}
    path = POD.path("resized", node.namespace) + "/resize"
    kube.request("PATCH", path, patch, "application/strategic-merge-patch+json")
    until(lambda: "PodResizePending" in json.dumps(kube.find(pod)["status"]))
    seen = until(lambda: dig(kube.usage(pod), "sampledAt"))
    until(lambda: dig(kube.usage(pod), "sampledAt") != seen)
    assert dig(kube.usage(pod), "cpu.requestMillicores") == 50
