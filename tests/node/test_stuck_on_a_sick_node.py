"""Pods that stay because of their plugin, their device or the node's disk. All are deleted together, and waited for once."""

from podthaw.api.kinds import CLAIM, POD, VOLUME
from tests.node.test_storage import plugin  # noqa: F401
from tests.support.chain import apply
from tests.support.kube import dig, until
from tests.support.real_node import FILES

IDLE = ["/test/workloads", "idle"]
BROKEN_TABLE = "0 131072 error"
# The runtime's call for one pod hangs, and those for the others go through.
HANGING_CNI = """#!/bin/sh
case "$CNI_COMMAND $CNI_ARGS" in DEL*K8S_POD_NAME=network*) [ ! -e FILES/cni-hangs ] || kill -STOP $$;; esac
exec /usr/lib/cni/bridge.real
""".replace("FILES", FILES)


def folder_of(pod, volume):
    return f"/var/lib/kubelet/pods/{pod['metadata']['uid']}/volumes/kubernetes.io~{volume}"


def claimed(name):
    return {"persistentVolumeClaim": {"claimName": name}}


def local_claim(lab, name, path):
    common = {"accessModes": ["ReadWriteOnce"], "storageClassName": ""}
    here = {"matchExpressions": [{"key": "kubernetes.io/hostname", "operator": "In", "values": [lab.name]}]}
    local = {
        "capacity": {"storage": "1Mi"},
        "local": {"path": path},
        "nodeAffinity": {"required": {"nodeSelectorTerms": [here]}},
    }
    volume = f"{lab.namespace}-{name}"
    request = {"resources": {"requests": {"storage": "1Mi"}}, "volumeName": volume}
    claim = CLAIM.document({"name": name, "namespace": lab.namespace}, spec=common | request)
    apply(lab.kube, VOLUME.document({"name": volume}, spec=common | local), claim)
    return volume


def misses(lab, *expected):
    """Each is a pod, its cause and words of its summary. None of these faults has a remedy that restarts or removes."""
    missed = []
    for pod, cause, words in expected:
        try:
            remedies = lab.diagnosed(pod, cause, 20 if missed else 150, words)["diagnosis"].get("remedies", ())
            assert {remedy["action"] for remedy in remedies} <= {"Unmount"}, remedies
        except AssertionError as error:
            missed.append(f"{pod['metadata']['name']}: {error}")
    return missed


def test_files_in_a_mount_point_and_plugins_that_are_stopped(lab, kube, plugin):  # noqa: F811
    lab.undo.append(
        f"mv /usr/lib/cni/bridge.real /usr/lib/cni/bridge; rm -rf {FILES}/cni-hangs /var/lib/kubelet/rescued-*"
    )
    lab.run(
        "sh", "-ec", "cd /usr/lib/cni; mv bridge bridge.real; cat > bridge; chmod +x bridge", stdin=HANGING_CNI.encode()
    )
    lab.sh(f"mkdir -p {FILES}/local")
    volume = local_claim(lab, "local", f"{FILES}/local")
    pods = [lab.create("db", IDLE, volume=claimed("data")), lab.create("files", IDLE, volume=claimed("local"))]
    csi, files, network = map(lab.running, [*pods, lab.create("network", IDLE)])
    try:
        folder = folder_of(files, f"local-volume/{volume}")
        lab.sh(f"umount {folder}; echo rows > {folder}/table.db", f"rm -f {folder}/table.db")
        [pid] = lab.pids(next(kube.items(POD, lab.namespace, labelSelector="app=csi")))
        lab.sh(f"kill -STOP {pid}", f"kill -CONT {pid}")
        lab.sh(f"touch {FILES}/cni-hangs", f"rm -f {FILES}/cni-hangs; pkill -CONT -x bridge")
        for pod in (csi, files, network):
            kube.delete_pod(pod)
        missed = misses(
            lab,
            (files, "VolumeUnmount", "files lie in its mount point"),
            (csi, "VolumeUnmount", f"(PID {pid}) is stopped by a signal"),
            (network, "NetworkTeardown", "is stopped by a signal"),
        )
        lab.record("plugins-stopped")
        assert not missed
        lab.sh(f"rm {FILES}/cni-hangs")
        for pod in (csi, network, files):  # the next step, as it is printed, but without the debug pod
            if step := dig(kube.find(pod) and kube.record(pod), "status.diagnosis.nextStep"):
                lab.sh(step.split("`")[1].partition(" -m -- ")[2], check=False)
        until(lambda: not any(map(kube.find, (csi, files, network))), 180, "the pods are gone")
        assert lab.sh("cat /var/lib/kubelet/rescued-*/*/table.db") == "rows"
    finally:
        lab.clean_up()
        kube.kubectl("delete", "--wait=false", "pv", volume)


def test_a_failed_device_under_a_volume_and_a_read_only_disk(lab, kube, plugin):  # noqa: F811
    """The read-only disk lies under one pod's emptyDirs alone, since the node's root could not be mended again."""
    pods = [lab.create("db", IDLE, volume=claimed("data")), lab.create("scratch", IDLE, volume={"emptyDir": {}})]
    csi, scratch = map(lab.running, pods)
    lab.block_device()
    folder = folder_of(csi, f"csi/{lab.namespace}-data/mount")
    lab.sh(f"umount {folder}; mount --bind /mnt/disk {folder}", f"umount -l {folder}")
    lab.sh(f"touch {FILES}/csi-fails", f"rm {FILES}/csi-fails")
    lab.sh(
        f"dmsetup suspend podthaw-test; dmsetup load podthaw-test --table '{BROKEN_TABLE}'; dmsetup resume podthaw-test; "
        "dd if=/dev/zero of=/mnt/disk/file bs=4k count=1 conv=fsync || true"
    )
    disk, folder = f"{FILES}/kubelet-disk", folder_of(scratch, "empty-dir")
    lab.sh(
        f"truncate -s 16M {disk}; mkfs.ext4 -qF {disk}; mount -o loop,errors=remount-ro {disk} {folder}; "
        f"mkdir {folder}/data; touch {folder}/data/file; "
        f"echo test > /sys/fs/ext4/$(basename $(findmnt -no SOURCE {folder}))/trigger_fs_error",
        f"umount -l {folder}; rm {disk}",
    )
    for pod in (csi, scratch):
        kube.delete_pod(pod)
    missed = misses(
        lab,
        (csi, "VolumeUnmount", "its device /dev/mapper/podthaw-test returns errors"),
        (scratch, "NodeDisk", "read-only file system"),
    )
    lab.record("failed-disks")
    lab.clean_up()
    assert not missed
    until(lambda: not any(map(kube.find, (csi, scratch))), 180, "the pods are gone")
