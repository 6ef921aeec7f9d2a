"""The node's disk is filled in three ways, its inodes are used up, and pods run into their own limits.

A file of ballast first takes nearly all the room, since the guest writes slowly. Only the emptyDir's pod goes on until
its eviction: the kubelet does not see a deleted file, and would evict the lab's other pods for it.
"""

import json
import os
import time
from pathlib import Path

import pytest

from podthaw.api.kinds import NODE, NODE_USAGE, POD
from podthaw.api.record import parse_time
from tests.support.kube import dig, until
from tests.support.real_node import FILES
from tests.support.workloads import build_workloads

KIB_PER_SECOND = 512
FILES_PER_SECOND = 30
ROOM_SECONDS = 130
BALLAST = "/var/ballast"
EMPTY_DIR = {"emptyDir": {}}
CLAIM = """
apiVersion: v1
kind: PersistentVolume
metadata: {{name: podthaw-test-disk}}
spec:
  capacity: {{storage: 64Mi}}
  accessModes: [ReadWriteOnce]
  local: {{path: /mnt/disk}}
  claimRef: {{namespace: {namespace}, name: data}}
  nodeAffinity: {{required: {{nodeSelectorTerms: [{{matchExpressions: [{{key: kubernetes.io/os, operator: Exists}}]}}]}}}}
---
apiVersion: v1
kind: PersistentVolumeClaim
metadata: {{name: data, namespace: {namespace}}}
spec: {{accessModes: [ReadWriteOnce], storageClassName: "", volumeName: podthaw-test-disk, resources: {{requests: {{storage: 64Mi}}}}}}
"""


class Filling:
    def __init__(self, node):
        self.node, self.kube, self.misses = node, node.kube, []
        self.inode_threshold = 0

    def create(self, name, mode, path, rate, volume=EMPTY_DIR, **container):
        command = ["/test/disk_writer", mode, path, str(rate), f"/test/go-{name}"]
        return self.node.create(name, command, volume=volume, **container)

    def start(self, *names):
        self.node.sh(f"cd {FILES}; touch " + " ".join(f"go-{name}" for name in names))

    def stop(self, name):
        self.node.sh(f"rm {FILES}/go-{name}")

    def room(self):
        """The time, and the bytes and the inodes above the kubelet's thresholds."""
        blocks, available, size, inodes = map(int, self.node.sh("stat -fc '%b %a %S %d' /").split())
        return self.kube.now(), (available - blocks // 10) * size, inodes - self.inode_threshold

    def leave_room(self):
        change = self.room()[1] - ROOM_SECONDS * KIB_PER_SECOND * 1024
        self.node.sh(
            f"""touch {BALLAST}; size=$(($(stat -c %s {BALLAST}) + {change}))
            truncate -s "<$size" {BALLAST}; fallocate -l $size {BALLAST}"""
        )

    def configure_kubelet(self):
        """Unused images are removed before an eviction, and the lab has no registry to get them from again."""
        self.inode_threshold = self.room()[2] - 200 * FILES_PER_SECOND
        images = f"{FILES}/images.tar"
        self.node.sh(
            f"""ctr -n k8s.io images export {images} lab.local/pause:1 lab.local/busybox:1
            cp /etc/kubelet.yaml /etc/kubelet.yaml.saved
            sed -i -E '/^(containerLogMaxSize|imageGCHigh|eviction)/d' /etc/kubelet.yaml
            echo 'containerLogMaxSize: 1Gi
imageGCHighThresholdPercent: 100
evictionPressureTransitionPeriod: 10s
evictionHard: {{nodefs.available: 10%, nodefs.inodesFree: "{self.inode_threshold}"}}' >> /etc/kubelet.yaml
            systemctl restart kubelet""",
            f"""rm -f {BALLAST} {FILES}/go-*; mv /etc/kubelet.yaml.saved /etc/kubelet.yaml; systemctl restart kubelet
            ctr -n k8s.io images import {images}; rm {images}""",
        )

    def expect(self, is_true, what):
        if not is_true:
            print(f"MISS: {what}")
            self.misses.append(what)

    def expect_time(self, name, predicted, true):
        print(f"{name}: predicted {predicted:.0f} s, true {true:.0f} s")
        self.expect(
            predicted == pytest.approx(true, rel=0.3), f"{name}: {predicted:.0f} s predicted, {true:.0f} s true"
        )

    def findings(self, kind, pod):
        status = self.kube.get(NODE_USAGE, self.node.name)["status"]
        found = [f for f in status.get("findings", ()) if f["type"] == kind and dig(f, "culprits.0.pod.name") == pod]
        return [finding | {"at": parse_time(status["sampledAt"])} for finding in found]

    def warned(self, kind, name, words):
        """The finding, once it names the pod. None if it does not before the room is gone."""
        deadline = time.monotonic() + ROOM_SECONDS - 30
        while not (found := [f for f in self.findings(kind, name) if "secondsLeft" in f]):
            if time.monotonic() > deadline:
                self.expect(False, f"{name}: no warning in {self.kube.get(NODE_USAGE, self.node.name)['status']}")
                return None
            time.sleep(2)
        print(summary := found[0]["summary"])
        self.expect(words in summary and "disk_writer (PID" in summary, f"{name}: {summary}")
        self.record(name)
        return found[0]

    def check_pace(self, name, finding, index):
        """The true time follows from the room that the guest itself sees go."""
        first = self.room()
        time.sleep(12)
        last = self.room()
        self.stop(name)
        if finding:
            reached_at = last[0] + last[index] * (last[0] - first[0]) / (first[index] - last[index])
            self.expect_time(name, finding["secondsLeft"], reached_at - finding["at"])

    def why(self, *subject):
        print(text := self.kube.cli("why", *subject).stdout)
        return " ".join(text.split())

    def record(self, name):
        if folder := os.environ.get("RECORDINGS"):
            node = self.node
            items = [self.kube.get(kind, node.name) for kind in (NODE, NODE_USAGE)]
            items += [POD.document(p["metadata"]) | p for p in self.kube.items(POD, node.namespace)]
            Path(folder, f"disk-{name}.json").write_text(
                json.dumps({"apiVersion": "v1", "kind": "List", "items": items})
            )

    def flagged(self, pod, reason, rate, limit_bytes, began):
        """A pod's own condition. Its writer keeps its pace, so the true time follows from the limit."""
        name = pod["metadata"]["name"]
        usage = self.kube.usage(pod) or {}
        flag = next((c for c in usage.get("conditions", ()) if c["type"] == "DiskFilling"), None)
        self.expect(flag and flag["reason"] == reason, f"{name}: {usage.get('conditions')} {usage.get('storage')}")
        print(self.kube.cli("describe", "-n", self.node.namespace, name).stdout)
        if flag and (left := dig(usage, "storage.secondsToLimit")):
            self.expect_time(name, left, began + limit_bytes / rate / 1024 - parse_time(usage["sampledAt"]))
        else:
            self.expect(False, f"{name}: no time left")
        self.stop(name)


def test_each_way_to_fill_a_disk_is_flagged_in_time(lab, kube, tmp_path):
    writer = build_workloads(tmp_path, "disk_writer").read_bytes()
    lab.run("sh", "-ec", f"cd {FILES}; rm -f go-*; cat > disk_writer; chmod +x disk_writer", stdin=writer)
    lab.block_device()
    lab.sh(f"fallocate -l 64M {FILES}/disk")
    (tmp_path / "claim.yaml").write_text(CLAIM.format(namespace=lab.namespace))
    kube.kubectl("apply", "-f", str(tmp_path / "claim.yaml"))
    fill = Filling(lab)
    try:
        limit = {"limits": {"ephemeral-storage": "6Mi"}}
        pods = [
            fill.create("log", "log", "-", KIB_PER_SECOND),
            fill.create("deleted", "deleted", "/tmp/spool", KIB_PER_SECOND),
            fill.create("empty-dir", "file", "/data/file", KIB_PER_SECOND),
            fill.create("inodes", "inodes", "/data", FILES_PER_SECOND),
            fill.create("limited", "file", "/tmp/file", 16, resources=limit),
            fill.create("claim", "file", "/data/file", 160, {"persistentVolumeClaim": {"claimName": "data"}}),
        ]
        _, _, empty_dir, _, limited, claim = map(lab.running, pods)
        fill.configure_kubelet()
        claim_bytes = int(lab.sh("df -B1 --output=avail /mnt/disk | tail -1"))

        fill.leave_room()
        began = kube.now()
        fill.start("log", "inodes", "limited", "claim")
        fill.check_pace("log", fill.warned("DiskFilling", "log", "the log of container app"), 1)
        fill.leave_room()
        finding = fill.warned("InodesFilling", "inodes", "inodes in the emptyDir data")
        fill.check_pace("inodes", finding, 2)
        fill.expect("InodesFilling" in (text := fill.why(f"node/{lab.name}")) or "inodes" in text, text)
        lab.sh("find /var/lib/kubelet/pods/*/volumes/*empty-dir/data -name '[0-9]*' -type f -delete")

        fill.leave_room()
        fill.start("deleted")
        fill.check_pace("deleted", fill.warned("DiskFilling", "deleted", "the deleted file /tmp/spool"), 1)
        fill.leave_room()
        fill.flagged(limited, "PodLimit", 16, 6 << 20, began)
        fill.flagged(claim, "VolumeSize", 160, claim_bytes, began)

        lab.sh(f"truncate -s 0 /var/log/pods/{lab.namespace}_log_*/app/0.log")  # or the kubelet could evict that pod
        fill.leave_room()
        fill.start("empty-dir")
        finding = fill.warned("DiskFilling", "empty-dir", "in the emptyDir data")
        fill.expect("emptyDir data" in (text := fill.why(f"node/{lab.name}")), text)
        fill.expect("of images" in text, "the runtime was not asked what its images take")
        until(lambda: fill.room()[1] < 0, 2 * ROOM_SECONDS, "the threshold is reached")
        if finding:
            fill.expect_time("empty-dir", finding["secondsLeft"], kube.now() - finding["at"])
        until(lambda: dig(kube.find(empty_dir), "status.reason") == "Evicted", 180, "the eviction")
        lab.sh(f"rm {BALLAST}")
        time.sleep(25)
        fill.expect(fill.findings("DiskFilling", "empty-dir"), "the culprit is forgotten")
        fill.record("evicted")
        fill.expect("emptyDir data" in (text := fill.why("-n", lab.namespace, "empty-dir")), text)
    finally:
        lab.sh(f"rm -f {BALLAST} {FILES}/go-*")
        kube.kubectl("delete", "pod", "claim", "-n", lab.namespace, "--ignore-not-found", check=False)
        kube.kubectl("delete", "-f", str(tmp_path / "claim.yaml"), "--wait=false", check=False)
    assert not fill.misses
