"""What a stock kernel can be made to report without harm to the node, all at once."""

import json
import os
from contextlib import suppress
from pathlib import Path

from podthaw.api.kinds import NODE, NODE_USAGE, POD
from tests.support.chain import apply
from tests.support.kube import dig, until
from tests.support.real_node import FILES

IDLE = ["/test/workloads", "idle"]
FAILING = "podthaw-failing"
WRITES = "while :; do dd if=/dev/zero of=/data/file bs=4k count=1 conv=fsync status=none; sleep 2; done"
# It touches a page that the kernel takes for failed (MADV_HWPOISON), once the sampler has had time to see it.
POISONS = """
import mmap, os, time
page = mmap.mmap(-1, 4096, flags=mmap.MAP_PRIVATE)
page[0] = 1
while not os.path.exists("/test/go"):
    time.sleep(1)
page.madvise(100)
page[0] = 2
"""
SCANS = """
import os, socket, time
scanner = socket.socket(type=socket.SOCK_DGRAM)
scanner.setblocking(False)
while not os.path.exists("/test/go"):
    time.sleep(1)
for _ in range(30):
    for host in range(100, 250):
        try:
            scanner.sendto(b"", (f"10.244.0.{host}", 9))
        except OSError:
            pass
    time.sleep(1)
"""


def in_python(script):
    return ["sh", "-c", 'python -S -c "$0"; exec /test/workloads idle', script]


def set_sysctl(lab, name, value):
    lab.sh(f"sysctl -q {name}={value}", f"sysctl -q {name}={lab.sh(f'sysctl -n {name}')}")


def failing_claim(lab):
    """A local volume on a device-mapper device."""
    lab.sh(
        f"""cd {FILES}; truncate -s 64M failing; mkdir -p /mnt/failing; loop=$(losetup -f --show failing)
        dmsetup create {FAILING} --table "0 131072 linear $loop 0"
        mkfs.ext4 -qF -e remount-ro /dev/mapper/{FAILING}; mount /dev/mapper/{FAILING} /mnt/failing""",
        f"umount -l /mnt/failing; dmsetup remove --deferred {FAILING}; losetup -D; rm {FILES}/failing",
    )
    name = f"{lab.namespace}-data"
    size = {"storage": "64Mi"}
    common = {"accessModes": ["ReadWriteOnce"], "storageClassName": ""}
    here = {"matchExpressions": [{"key": "kubernetes.io/hostname", "operator": "In", "values": [lab.name]}]}
    volume = {
        "capacity": size,
        "local": {"path": "/mnt/failing"},
        "nodeAffinity": {"required": {"nodeSelectorTerms": [here]}},
    }
    claim = {"resources": {"requests": size}, "volumeName": name}
    apply(
        lab.kube,
        {"apiVersion": "v1", "kind": "PersistentVolume", "metadata": {"name": name}, "spec": common | volume},
        {
            "apiVersion": "v1",
            "kind": "PersistentVolumeClaim",
            "metadata": {"name": "data", "namespace": lab.namespace},
            "spec": common | claim,
        },
    )
    return {"persistentVolumeClaim": {"claimName": "data"}}


def present(lab):
    findings = dig(lab.kube.get(NODE_USAGE, lab.name), "status.findings") or ()
    return [finding for finding in findings if "endedAt" not in finding]


def record(lab):
    if folder := os.environ.get("RECORDINGS"):
        items = [lab.kube.get(NODE_USAGE, lab.name), lab.kube.get(NODE, lab.name), *lab.kube.items(POD, lab.namespace)]
        items = [{"apiVersion": "v1", "kind": "Pod"} | item for item in items]
        Path(folder, "kernel-reports.json").write_text(json.dumps({"apiVersion": "v1", "kind": "List", "items": items}))


def test_the_kernels_reports_name_their_devices_and_pods_and_end_with_their_faults(lab, kube):
    shop = lab.namespace
    # By the type: words of its summary, and its victims.
    expected = {
        "DiskFailing": ([FAILING, f"the claim {shop}/data", "I/O errors"], {"db", "backup"}),
        "FilesystemReadOnly": ([FAILING, "has gone read-only"], {"db", "backup"}),
        "TasksHung": ([f"{shop}/writer", "the suspended block device podthaw-test"], {"writer"}),
        "HardwareError": (["A page of memory has failed", f"{shop}/poisoned"], {"poisoned"}),
        "NeighborTableFull": ([f"{shop}/scanner holds"], set()),
        "ClockOff": (["ahead of the API server's", "probably the wrong one"], set()),
    }
    seen = {}

    def all_are_told():
        findings = present(lab)
        for finding in findings:
            words, victims = expected.get(finding["type"], ((), None))
            told = {victim["name"] for victim in finding.get("victims", ())}
            if told == victims and all(word in finding["summary"] for word in words):
                seen[finding["type"]] = finding
        return seen.keys() == expected.keys()

    def still_raised():
        return sorted({finding["type"] for finding in present(lab)} & expected.keys())

    assert still_raised() == []
    users = []
    try:
        lab.sh(f"rm -f {FILES}/go", f"rm -f {FILES}/go")
        users.append(lab.create("db", WRITES, volume=failing_claim(lab)))
        users.append(lab.create("backup", IDLE, volume={"hostPath": {"path": "/mnt/failing"}}))
        others = [
            lab.create("writer", WRITES, volume=lab.block_device()),
            lab.create("poisoned", in_python(POISONS), securityContext={"capabilities": {"add": ["SYS_ADMIN"]}}),
            lab.create("scanner", in_python(SCANS)),
        ]
        for pod in users + others:
            lab.running(pod)
        set_sysctl(lab, "kernel.hung_task_warnings", -1)
        set_sysctl(lab, "kernel.hung_task_timeout_secs", 10)
        set_sysctl(lab, "net.ipv4.neigh.default.gc_thresh3", 100)
        lab.sh("date -s '+2 minutes'", "date -s '-2 minutes'")
        lab.sh("dmsetup suspend podthaw-test", "dmsetup resume podthaw-test")
        lab.sh(f"dmsetup load {FAILING} --table '0 131072 error'; dmsetup resume {FAILING}")
        lab.sh(
            f"sleep 10; touch {FILES}/go",
            r"""modprobe hwpoison_inject; dmesg | sed -n 's/.*Memory failure: \(0x[0-9a-f]*\): recovery.*/\1/p' |
            while read -r page; do echo "$page" > /sys/kernel/debug/hwpoison/unpoison-pfn; done""",
        )
        with suppress(AssertionError):
            until(all_are_told, 150)
        findings = present(lab)
        answer = kube.cli("why", f"node/{lab.name}").stdout
        print(answer, kube.cli("why", "-n", shop, "pod/db").stdout, lab.sh("dmesg | grep -v overflow | tail -80"))
        record(lab)
    finally:
        for pod in users:
            kube.delete_pod(pod, grace=1)
        lab.clean_up()
        kube.kubectl("delete", "--wait=false", "--ignore-not-found", "pv", f"{shop}-data")
    with suppress(AssertionError):
        until(lambda: not still_raised(), 150)
    misses = [f"{kind} was not told rightly" for kind in expected if kind not in seen]
    misses += [f"`why` lacks {f['type']}" for f in findings if f["summary"][:40] not in " ".join(answer.split())]
    misses += [f"{kind} has outlasted its fault" for kind in still_raised()]
    assert not misses, json.dumps(findings, indent=1)
