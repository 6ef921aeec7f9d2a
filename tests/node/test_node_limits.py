"""Each thing that a node runs out of. A pod holds most of it, and the guest's limit is then lowered to what is in use."""

import json
import os
import re
import time
from pathlib import Path

from podthaw.api.kinds import NODE, NODE_USAGE, POD
from tests.support.kube import dig, until
from tests.support.real_node import FILES, SLOWDOWN
from tests.support.workloads import build_workloads

HOARD = "/test/hoard"
ADDRESSES = "/var/lib/cni/networks/lab"
CONNTRACK = "net.netfilter.nf_conntrack_max"
HOARDERS = {
    "instances": f"exec {HOARD} instances 70",
    "watches": f"exec {HOARD} watches 4000 /dev/shm",
    "threads": f"exec {HOARD} threads 1500",
    "files": f"exec {HOARD} files 12000",
    "flows": f"exec {HOARD} flows 2000 10.244.0.1",
}
# For a guest without crictl: `crictl -r SOCKET pods -q` lists the same IDs.
CRICTL = (
    """command -v crictl >/dev/null || crictl() { ctr -n k8s.io c ls -q 'labels."io.cri-containerd.kind"==sandbox'; }"""
)


def copy_hoard(node, folder):
    binary = build_workloads(folder, "hoard").read_bytes()
    node.run("sh", "-ec", f"cd {FILES}; cat > new; chmod +x new; mv new hoard", stdin=binary)


def lower(node, name, value):
    node.sh(f"sysctl -qw {name}={value}", f"sysctl -qw {name}={node.sh(f'sysctl -n {name}')}")


def findings(node, ended=False):
    listed = dig(node.kube.get(NODE_USAGE, node.name), "status.findings") or []
    return [finding for finding in listed if ended or "endedAt" not in finding]


def await_findings(node, name, expected, seconds=120, ended=False):
    """Each is a type, a reason and words of its summary. Returns the misses, and saves the objects for a replay."""
    began = time.monotonic()
    found = {}
    while len(found) < len(expected) and time.monotonic() - began < seconds * SLOWDOWN:
        time.sleep(3)
        for finding in findings(node, ended):
            for one in set(expected) - found.keys():
                if (finding["type"], finding["reason"]) == one[:2] and all(w in finding["summary"] for w in one[2:]):
                    found[one] = finding
                    print(f"after {time.monotonic() - began:.0f} s: {finding['summary']}\n  {finding['nextStep']}")
    misses = [f"{one} is not in {findings(node, ended)}" for one in expected if one not in found]
    if not ended:
        print(text := node.kube.cli("why", f"node/{node.name}").stdout)
        answer = json.loads(node.kube.cli("why", f"node/{node.name}", "-o", "json").stdout)
        causes = {finding["cause"] for finding in answer["findings"]}
        misses += [f"why lacks {one[0]}: {text}" for one in found if one[0] not in causes]
    if folder := os.environ.get("RECORDINGS"):
        objects = [node.kube.get(NODE_USAGE, node.name), node.kube.get(NODE, node.name)]
        objects += [{"apiVersion": "v1", "kind": "Pod", **pod} for pod in node.kube.items(POD, node.namespace)]
        Path(folder, f"{name}.json").write_text(json.dumps({"kind": "List", "items": objects}))
    return misses


def await_well(node, *types):
    until(lambda: not [f for f in findings(node) if f["type"] in types], 150, lambda: f"still {findings(node)}")


def test_five_limits_each_used_up_by_one_pod(lab, kube, tmp_path):
    copy_hoard(lab, tmp_path)
    for pod in [lab.create(name, command) for name, command in HOARDERS.items()]:
        lab.running(pod)
    for name in HOARDERS:
        until(lambda name=name: "holding" in kube.kubectl("logs", "-n", lab.namespace, name), 120, name)
    types = ("NearInotifyLimit", "NearPIDLimit", "NearFileHandleLimit", "NearConntrackLimit")
    misses = [f"false alarm: {finding}" for finding in findings(lab) if finding["type"] in types]
    counts = "cut -d/ -f2 /proc/loadavg | cut -d' ' -f1; cut -f1 /proc/sys/fs/file-nr; conntrack -C"
    tasks, files, connections = map(int, lab.sh(counts).split())
    usual = lab.sh(f"sysctl -n {CONNTRACK}")
    who = f"pod {lab.namespace}/"
    try:
        lower(lab, "fs.inotify.max_user_instances", 70)
        lower(lab, "fs.inotify.max_user_watches", 4000)
        lower(lab, "kernel.threads-max", round(tasks / 0.93))
        lower(lab, "fs.file-max", round(files / 0.93))
        lower(lab, CONNTRACK, round(connections / 0.94))
        expected = [
            ("NearInotifyLimit", "AtLimit", "inotify instances", f"{who}instances, with 70, in instances (PID"),
            ("NearInotifyLimit", "AtLimit", "inotify watches", f"{who}watches, with 4,000, in watches (PID"),
            ("NearPIDLimit", "NearLimit", f"{who}threads", "threads (PID"),
            ("NearFileHandleLimit", "NearLimit", f"{who}files", "files (PID"),
            ("NearConntrackLimit", "NearLimit", f"{who}flows", "10.244.0.1:9999 (UDP)"),
        ]
        misses += await_findings(lab, "node-limits", expected)
        # A full table refuses a new shell too, so the one that fills it also puts it right.
        lab.sh(f"trap 'sysctl -qw {CONNTRACK}={usual}' EXIT; sysctl -qw {CONNTRACK}=1500; sleep 65")
        expected = [("NearConntrackLimit", "AtLimit", f"{who}flows", "The kernel dropped")]
        misses += await_findings(lab, "node-conntrack-full", expected, 30, ended=True)
    finally:
        lab.clean_up()
    assert not misses, "\n".join(misses)
    kube.kubectl("delete", "pod", "-n", lab.namespace, *HOARDERS)  # 70 instances are near the usual limit too
    await_well(lab, *types)


def test_leaked_addresses_keep_a_pod_from_starting_until_the_next_step_releases_them(lab, kube):
    # Two more that must stay: one that is set aside, and one of a container that runs and is no sandbox of the runtime's.
    lab.sh(
        f"""cd {ADDRESSES}; set -- $(for n in $(seq 200 254); do [ -e 10.244.0.$n ] || echo 10.244.0.$n; done)
        echo spared > $1
        id=$(grep -hoE '[0-9a-f]{{64}}' /proc/{lab.sidecar_pid()}/cgroup | tail -1)
        printf '%s\\r\\nspared' $id > $2""",
        f"grep -l spared {ADDRESSES}/10.* | xargs -r rm",
    )
    live = set(lab.sh(f"ls {ADDRESSES}").split())
    lab.sh(
        f"""cd {ADDRESSES}; for n in $(seq 2 254); do
          [ -e 10.244.0.$n ] || printf 'dead%060d\\r\\neth0' $n > 10.244.0.$n
        done; touch -d '10 minutes ago' 10.244.0.*""",
        f"grep -l ^dead0000 {ADDRESSES}/10.* | xargs -r rm",
    )
    pod = lab.create("waiting", ["/test/workloads", "idle"])
    expected = [("PodAddressesLeaked", "Exhausted", "10.244.0.0/24 has none left")]
    assert not await_findings(lab, "node-addresses-leaked", expected)
    [finding] = [finding for finding in findings(lab) if finding["type"] == "PodAddressesLeaked"]
    assert "waiting" in [victim["name"] for victim in finding["victims"]]
    lab.sh(f"{CRICTL}\n{re.search('`(.*)`', finding['nextStep'])[1]}")
    assert live <= set(lab.sh(f"ls {ADDRESSES}").split())
    assert not lab.sh(f"grep -l ^dead0000 {ADDRESSES}/10.*", check=False)
    lab.running(pod)
    await_well(lab, "PodAddressesLeaked")


def test_low_memory_is_flagged_before_an_eviction_and_after_the_kernel_kills(lab, kube, tmp_path):
    copy_hoard(lab, tmp_path)
    available = int(lab.sh("awk '/MemAvailable/ {print $2}' /proc/meminfo")) >> 10
    once = f"[ -e /data/ran ] && exec sleep 9999; touch /data/ran; exec {HOARD} mebibytes {available - 280}"
    pod = lab.start("hog", once, volume={"emptyDir": {}})
    who = f"pod {lab.namespace}/hog"
    expected = [("LowMemory", "NearThreshold", who, "mebibytes (PID")]
    misses = await_findings(lab, "node-low-memory", expected, 180)
    if dig(kube.find(pod), "status.phase") != "Running":
        misses.append("the pod was evicted first")
    time.sleep(20)  # so that the history has the peak
    lab.sh("echo f > /proc/sysrq-trigger")  # the OOM killer of the whole node, which chooses the hog
    expected = [("LowMemory", "OOMKill", "The node ran out of memory", "killed mebibytes (PID", who)]
    misses += await_findings(lab, "node-oom-kill", expected, 60)
    print(history := kube.cli("history", f"node/{lab.name}", "--since=5m").stdout)
    if f"in {who}" not in history:
        misses.append("the node's memory peak does not name the hog")
    assert not misses, "\n".join(misses)
