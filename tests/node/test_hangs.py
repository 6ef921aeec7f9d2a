"""Running pods whose storage hangs or dies. Each gets its sentence in its PodUsage and in `why`, until it is mended."""

import json
import subprocess
import time

from tests.support.kube import TOP, dig, until
from tests.support.metrics import metric
from tests.support.real_node import FILES, QUICK, SLOWDOWN

WORK = "/test/workloads"
IDLE = [WORK, "idle"]
FUSE_SERVER = """
import stat, sys, fusepy
class Files(fusepy.Operations):
    def getattr(self, path, fh=None):
        return {"st_mode": (stat.S_IFDIR if path == "/" else stat.S_IFREG) | 0o777, "st_nlink": 1, "st_size": 9}
fusepy.FUSE(Files(), sys.argv[1], foreground=True, allow_other=True)
"""


def writer(name):
    return [WORK, "write", f"/data/{name}", "1000000"]


def disk(lab, name):
    lab.sh(
        f"cd {FILES}; truncate -s 32M {name}.img; mkfs.ext4 -qF {name}.img; mkdir -p /mnt/{name}; "
        f"mount -o loop,errors=remount-ro {name}.img /mnt/{name}",
        f"umount -l /mnt/{name}; rm {FILES}/{name}.img",
    )
    return {"hostPath": {"path": f"/mnt/{name}"}}


def fuse(lab, name):
    lab.run("sh", "-c", f"mkdir -p /mnt/{name}; cat > {FILES}/files.py", stdin=FUSE_SERVER.encode())
    lab.undo.append(f"umount -l /mnt/{name}")
    lab.background(name, f"-p KillSignal=SIGKILL python3 {FILES}/files.py /mnt/{name}")
    until(lambda: lab.sh(f"findmnt /mnt/{name}", check=False), 90)
    return {"hostPath": {"path": f"/mnt/{name}"}}


def troubles(kube, pod):
    conditions = dig(kube.usage(pod), "conditions") or ()
    return {c["type"]: c for c in conditions if c["type"] in ("Hung", "DeadMount")}


def wait_for_all(check, names, seconds):
    """What `check` still says of each name when the time is up. It returns None for one that is as it should be."""
    deadline = time.monotonic() + seconds * SLOWDOWN
    while True:
        misses = {name: miss for name in names if (miss := check(name))}
        if not misses or time.monotonic() > deadline:
            return [f"{name}: {miss}" for name, miss in misses.items()]
        names = list(misses)
        time.sleep(3)


def not_flagged(kube, pods, expected):
    """`expected` has a condition, its reason and words of its message, by the pod's name."""

    def check(name):
        kind, reason, *words = expected[name]
        found = troubles(kube, pods[name])
        is_right = kind in found and found[kind]["reason"] == reason and all(w in found[kind]["message"] for w in words)
        if is_right:
            print(f"{name}: {found[kind]['message']}")
        return None if is_right else f"wanted {expected[name]}, has {found}"

    return wait_for_all(check, list(expected), 130)


def not_cleared(kube, pods, names):
    return wait_for_all(lambda name: troubles(kube, pods[name]), names, 120)


def why(lab, kube):
    print(kube.cli("why", "-n", lab.namespace).stdout)
    findings = json.loads(kube.cli("why", "-n", lab.namespace, "-o", "json").stdout)["findings"]
    return [(found, {one["name"] for one in (found["subject"], *found.get("affects", ()))}) for found in findings]


def test_pods_whose_storage_hangs_or_dies(lab, kube, tmp_path):
    lab.configure(QUICK | {"sustainedSeconds": 20})
    source = TOP / "tests/support/one_writer.c"
    subprocess.run(["cc", "-static", "-pthread", "-o", tmp_path / "one_writer", source], check=True)
    lab.run(
        "sh", "-ec", f"cd {FILES}; cat > one_writer; chmod +x one_writer", stdin=(tmp_path / "one_writer").read_bytes()
    )
    nfs, frozen = lab.nfs_export(), disk(lab, "frozen")
    lab.sh("mkdir -p /srv/export/gone")
    wanted = {
        "nfs": (writer("nfs"), nfs),
        "nfs-idle": (IDLE, nfs),
        "stale": (IDLE, {"nfs": {"server": "127.0.0.1", "path": "/gone"}}),
        "frozen": (writer("frozen"), frozen),
        "threads": (["/test/one_writer", "/data/threads"], frozen),
        "suspended": (writer("file"), lab.block_device()),
        "read-only": (IDLE, disk(lab, "faulty")),
        "fuse": ("while :; do test -e /data/file; sleep 2; done", fuse(lab, "stopped")),
        "dead-fuse": (IDLE, fuse(lab, "dead")),
        "busy": ([WORK, "write", "/data/file", "20000"], disk(lab, "busy")),
    }
    created = {name: lab.create(name, command, volume=volume) for name, (command, volume) in wanted.items()}
    pods = {name: lab.running(pod) for name, pod in created.items()}
    until(lambda: lab.sh("cat /srv/export/nfs", check=False) == "x", 150)

    lab.sh("fsfreeze -f /mnt/frozen", "fsfreeze -u /mnt/frozen")
    lab.sh("dmsetup suspend --nolockfs --noflush podthaw-test", "dmsetup resume podthaw-test")
    lab.sh(
        "systemctl kill -s STOP podthaw-test-stopped; systemctl kill -s KILL podthaw-test-dead; rmdir /srv/export/gone"
    )
    lab.sh("echo test > /sys/fs/ext4/$(basename $(findmnt -no SOURCE /mnt/faulty))/trigger_fs_error")
    first = {
        "frozen": ("Hung", "FrozenFilesystem", "workloads (PID", "percpu_rwsem_wait", "/mnt/frozen"),
        "threads": ("Hung", "FrozenFilesystem", "(flusher) of one_writer (PID"),
        "suspended": ("Hung", "SuspendedDevice", "the suspended block device podthaw-test"),
        "fuse": ("Hung", "FUSE", "/mnt/stopped", "is stopped by a signal"),
        "dead-fuse": ("DeadMount", "Disconnected", "Transport endpoint is not connected", "restart does not help"),
        "stale": ("DeadMount", "StaleHandle", "Stale file handle"),
        "read-only": ("DeadMount", "ReadOnly", "/mnt/faulty"),
    }
    misses = not_flagged(kube, pods, first)
    told = why(lab, kube)
    misses += [
        f"why does not say {kind} of {name}"
        for name, (kind, *_) in first.items()
        if not any(found["cause"] == kind and name in names for found, names in told)
    ]
    misses += [f"{name} is flagged" for name in ("busy", "nfs", "nfs-idle") if troubles(kube, pods[name])]
    if metric(lab.metrics(), "podthaw_pod_condition", pod="frozen", condition="Hung") != 1:
        misses.append("the metric lacks Hung")
    if "Hung" not in kube.cli("check", "-n", lab.namespace, "--fail-on=Hung", status=(0, 1)).stdout:
        misses.append("check does not fail on Hung")

    lab.sh("fsfreeze -u /mnt/frozen; dmsetup resume podthaw-test; systemctl kill -s CONT podthaw-test-stopped")
    lab.sh(f"umount -l /mnt/dead; kill -9 {lab.pids(pods['dead-fuse'])[0]}")
    lab.cut_off_nfs()
    pods["starting"] = lab.create("starting", IDLE, volume=nfs)
    second = {
        "nfs": ("Hung", "NFS", "an NFS server", "the volume data at /data (127.0.0.1:/)"),
        "nfs-idle": ("DeadMount", "Unanswered", "127.0.0.1:/"),
        "starting": ("Hung", "MountFromServer", "mount.nfs", "the volume data from 127.0.0.1"),
    }
    misses += not_flagged(kube, pods, second)
    if not any(found["cause"] == "Hung" and names >= second.keys() for found, names in why(lab, kube)):
        misses.append("why does not tell the pods of the dead NFS server as one finding")
    misses += not_cleared(kube, pods, ["frozen", "threads", "suspended", "fuse", "dead-fuse", "busy"])

    lab.sh(lab.undo.pop())  # the NFS server is back
    misses += not_cleared(kube, pods, list(second))
    assert not misses, "\n".join(misses)
