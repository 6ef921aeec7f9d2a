"""Real files and real writers under a fake node. Only the clock and the disk's size are made up."""

import json
import os
import random
import re
import shutil
import subprocess
import sys
from pathlib import Path
from tempfile import TemporaryDirectory

import msgspec
import pytest

from podthaw.api.record import format_time
from podthaw.explain.node_health.disks import disks_filling
from podthaw.node import cri, disk_places
from podthaw.node import disks as reader_module
from podthaw.node.discovery import detect_layout
from podthaw.node.disk_walk import folder_size
from podthaw.node.disks import DiskReader
from podthaw.node.kubelet_config import KubeletConfig, KubeletConfigReader
from podthaw.node.tree import LiveTree
from podthaw.usage.disks import DiskFacts
from podthaw.usage.growth import add_point, steady_growth
from podthaw.usage.node_checks import NodeScene
from podthaw_cli.backends import node_checks
from podthaw_sidecar.trimming import trimmed_pod
from tests.support.fake_node import BOOT_TIME, container_id, put
from tests.support.grpc_server import serving
from tests.support.in_process import in_process
from tests.support.sampling import Rig, uid

MIB = 1 << 20
SIZE = 1000 * MIB
INODES = 20_000
# Each line of its input is a path and a number of bytes to append. It keeps every file open.
WRITER = """
import sys
files = {}
for line in sys.stdin:
    path, size = line.split()
    if path not in files:
        files[path] = open(path, "ab", 0)
    files[path].write(bytes(int(size)))
    print(flush=True)
"""


class Disk(Rig):
    def __init__(self, folder, monkeypatch, config="kind: KubeletConfiguration"):
        super().__init__(folder, monkeypatch)
        self.root, self.pods, self.writers, self.reader = folder, {}, {}, DiskReader()
        self.used, self.inodes, self.claim_used, self.facts = 700 * MIB, 1000, 0, None
        self.layers = ""
        self.node.daemon(7, "kubelet", "system.slice/kubelet.service")
        put(folder / "proc/7/cmdline", "kubelet\0--config\0/etc/kubelet.yaml\0")
        put(folder / "etc/kubelet.yaml", config)
        monkeypatch.setattr(reader_module, "_statvfs", self.statvfs)
        self.sampler.disks.latest = lambda: self.facts

    def statvfs(self, root, mount):
        size, used, reserved = (SIZE, self.used, 20 * MIB) if mount.path == "/" else (100 * MIB, self.claim_used, 0)
        free, inodes = size - used, INODES - self.inodes
        return os.statvfs_result((1, 1, size, free, max(0, free - reserved), INODES, inodes, inodes, 0, 255))

    def add_pod(self, number, name, limit=None, size_limit=None, priority=0, host_path=None, **spec):
        container = {"name": "app", "resources": {"limits": {"ephemeral-storage": limit} if limit else {}}}
        volume = {"name": "cache", "emptyDir": {"sizeLimit": size_limit}}
        status = {"name": "app", "containerID": f"containerd://{container_id('app')}", "state": {"running": {}}}
        self.pods[uid(number)] = trimmed_pod(
            {
                "metadata": {"name": name, "namespace": "shop", "uid": uid(number)},
                "spec": {"containers": [container], "volumes": [volume], "priority": priority} | spec,
                "status": {"phase": "Running", "containerStatuses": [status]},
            }
        )
        for kind in ("emptyDir", "log", "layer"):
            self.path(number, kind).parent.mkdir(parents=True)
        upper = f"rw,upperdir=/var/lib/containerd/snapshots/{number}/fs"
        self.layers += f"{90 + number} 1 0:{90 + number} / /run/{number}/rootfs rw - overlay overlay {upper}\n"
        put(self.root / "proc/1/mountinfo", "1 0 254:1 / / rw - ext4 /dev/vda rw\n" + self.layers)
        mounts = f"2 0 0:{90 + number} / / rw - overlay overlay {upper}\n"
        if host_path:
            mounts += f"3 2 254:1 {host_path} /data rw - ext4 /dev/vda rw\n"
        pid = self.add_writer(number, mounts)
        self.node.pod(uid(number)).container("app").set_pids(pid)
        put(self.root / f"proc/{pid}/cgroup", f"0::/{self.node.pod(uid(number)).path}\n")
        return pid

    def add_writer(self, key, mounts=""):
        """Its files in /proc are the real ones, but for a mount table that shows the test's folder as the node's root."""
        process = subprocess.Popen([sys.executable, "-Sc", WRITER], stdin=subprocess.PIPE, stdout=subprocess.PIPE)
        self.writers[key] = process
        folder = self.root / f"proc/{process.pid}"
        with open(self.root / "etc/kubelet.yaml") as file, open(f"/proc/self/fdinfo/{file.fileno()}") as info:
            mount_id = re.search(r"mnt_id:\s+(\d+)", info.read())[1]
        put(folder / "mountinfo", f"{mounts}{mount_id} 2 254:1 / {self.root} ro - ext4 /dev/vda rw\n")
        put(folder / "cgroup", "0::/system.slice/backup.service\n")
        for name in ("fd", "fdinfo", "io", "stat"):
            (folder / name).symlink_to(f"/proc/{process.pid}/{name}")
        (folder / "ns").mkdir()
        (folder / "ns/mnt").symlink_to(f"mnt:[{process.pid}]")
        return process.pid

    def path(self, number, kind):
        name = self.pods[uid(number)].metadata.name
        empty_dir = f"var/lib/kubelet/pods/{uid(number)}/volumes/kubernetes.io~empty-dir/cache"
        paths = {
            "emptyDir": f"{empty_dir}/data",
            "deleted": f"{empty_dir}/spool",
            "log": f"var/log/pods/shop_{name}_{uid(number)}/app/0.log",
            "layer": f"var/lib/containerd/snapshots/{number}/fs/data",
        }
        return self.root / paths[kind]

    def write(self, key, path, size):
        path = self.path(key, path) if isinstance(path, str) else path
        path.parent.mkdir(parents=True, exist_ok=True)
        process = self.writers[key]
        process.stdin.write(f"{path} {size}\n".encode())
        process.stdin.flush()
        process.stdout.readline()
        if path.name == "spool":
            path.unlink(missing_ok=True)
        self.used += size

    def step(self, seconds=15):
        self.now += seconds
        scene = NodeScene("node1", self.now, BOOT_TIME, self.pods)
        tree = LiveTree(str(self.root))
        facts = self.reader.read(tree, detect_layout(tree), scene)
        self.facts = msgspec.json.decode(msgspec.json.encode(facts), type=DiskFacts)
        self.tick()
        self.tick()
        self.now -= 2
        return list(disks_filling(self.facts, scene))

    def until_found(self, act, found=None):
        for _ in range(40):
            act()
            findings = self.step()
            if result := found() if found else findings:
                return result[0]
        pytest.fail("nothing was found")

    def flags(self):
        return [condition for condition in self.usage().conditions if condition.type == "DiskFilling"]

    def end(self):
        for process in self.writers.values():
            process.communicate()


@pytest.fixture
def disk(tmp_path, monkeypatch):
    made = Disk(tmp_path, monkeypatch)
    yield made
    made.end()


@pytest.mark.parametrize(
    ("kind", "words"),
    [
        ("emptyDir", "in the emptyDir cache, growing by 16Mi a minute, written by"),
        ("log", "in the log of container app, growing by 16Mi a minute, written by"),
        ("layer", "in the writable layer of container app, growing by 16Mi a minute, written by"),
        ("deleted", "growing by 16Mi a minute, held open by"),
    ],
)
def test_the_pod_that_grows_is_named_before_the_threshold_and_the_largest_is_not(disk, kind, words):
    pid = disk.add_pod(0, "filler")
    disk.add_pod(1, "large")
    disk.write(1, "emptyDir", 40 * MIB)
    disk.step()
    finding = disk.until_found(lambda: disk.write(0, kind, 4 * MIB))
    print(finding.summary, finding.next_step, disk.flags(), sep="\n")
    room = SIZE - 20 * MIB - disk.used - 150 * MIB
    assert (finding.type, finding.reason, finding.warning, finding.likely) == ("DiskFilling", "Filling", True, False)
    assert finding.seconds_left == pytest.approx(room / (4 * MIB / 15), rel=0.05) and finding.seconds_left > 120
    assert [(culprit.pod.name, culprit.pid) for culprit in finding.culprits] == [("filler", pid)]
    assert words in finding.summary and "imagefs.available<15%" in finding.summary
    assert [victim.name for victim in finding.victims] == ["large"]
    [flag] = disk.flags()
    assert flag.reason == "NodeDisk" and words in flag.message and "large" not in flag.message
    field = {"emptyDir": "empty_dir", "layer": "writable_layer", "deleted": "deleted_open"}.get(kind, kind)
    assert getattr(disk.usage().storage, f"{field}_bytes") == pytest.approx(disk.used - 740 * MIB, rel=0.3)


@pytest.mark.parametrize("object_stays", [True, False])
def test_the_culprit_is_named_after_its_files_are_gone(disk, object_stays):
    disk.add_pod(0, "filler")
    disk.add_pod(1, "bystander")
    disk.used = 790 * MIB
    disk.until_found(lambda: disk.write(0, "emptyDir", 4 * MIB), lambda: [1] * (disk.used > 830 * MIB))
    assert disk.step()[0].reason == "PastThreshold"
    shutil.rmtree(disk.root / f"var/lib/kubelet/pods/{uid(0)}")
    disk.node.pod(uid(0)).remove()
    disk.used = 790 * MIB
    evicted = disk.pods[uid(0 if object_stays else 1)]
    evicted.status.phase, evicted.status.reason = "Failed", "Evicted"
    evicted.status.message = "The node was low on resource: ephemeral-storage. Threshold quantity: 1, available: 0."
    ended = {"finishedAt": format_time(BOOT_TIME + disk.now)}
    state = evicted.statuses[0].state
    evicted.statuses[0].state = msgspec.convert({"terminated": ended}, type(state))
    if not object_stays:
        del disk.pods[uid(0)]
    for _ in range(3):
        [finding] = disk.step()
        print(finding.summary, finding.next_step)
        assert (finding.reason, finding.culprits[0].pod.name) == ("Evicted", "filler")
        assert "filler had 44Mi" in finding.summary
        assert [victim.name for victim in finding.victims] == [evicted.metadata.name]
    assert disk.step(300) == []


def test_a_service_that_writes_to_a_pods_host_path_takes_the_blame(disk):
    disk.add_pod(0, "reader", host_path="/srv/dumps")
    pid = disk.add_writer("service")
    finding = disk.until_found(lambda: disk.write("service", disk.root / "srv/dumps/db.sql", 5 * MIB))
    print(finding.summary, finding.next_step)
    assert [(c.pod, c.unit, c.pid) for c in finding.culprits] == [(None, "backup.service", pid)]
    assert not disk.flags()


def test_a_deleted_file_of_another_pod_is_not_named(disk):
    disk.add_pod(0, "shipper")
    disk.add_pod(1, "secret-project")
    disk.write(0, disk.path(1, "log").with_name("spool"), 20 * MIB)
    disk.used = 990 * MIB
    disk.step()
    disk.until_found(lambda: disk.write(0, disk.path(1, "log").with_name("spool"), 20 * MIB), disk.flags)
    assert "the deleted file of another pod" in disk.flags()[0].message


def test_a_disk_that_is_found_full_blames_no_small_pod(disk):
    disk.add_pod(0, "small")
    disk.write(0, "emptyDir", 15 * MIB)
    disk.used = 980 * MIB
    [finding] = disk.step()
    print(finding.summary, finding.next_step)
    assert (finding.reason, finding.warning, finding.culprits) == ("Full", False, [])
    assert "15Mi of emptyDirs" in finding.summary and not disk.flags()
    assert disk.facts.filesystems[0].used_bytes == 980 * MIB


def test_a_pod_that_logs_on_a_disk_which_others_filled_is_not_blamed(disk):
    disk.add_pod(0, "logger")
    disk.write(0, "log", 20 * MIB)
    disk.used = 900 * MIB
    for _ in range(12):
        disk.write(0, "log", 64 << 10)
        [finding] = disk.step()
        assert (finding.reason, finding.culprits, disk.flags()) == ("PastThreshold", [], [])


def test_a_pull_that_takes_a_third_of_the_room_raises_nothing(disk):
    disk.add_pod(0, "quiet")
    disk.add_writer("runtime")
    for _ in range(10):
        disk.write("runtime", disk.root / "var/lib/containerd/content/ingest/5a5a/data", 4 * MIB)
        assert disk.step() == []
    assert disk.facts.disks[0].is_pulling


@pytest.mark.parametrize("max_entries", [200_000, 300])
def test_inodes(disk, monkeypatch, max_entries):
    monkeypatch.setattr(reader_module, "_URGENT_ENTRIES", max_entries)
    pid = disk.add_pod(0, "sessions")
    disk.inodes = 16_000

    def make_files():
        for number in range(disk.inodes, disk.inodes + 200):
            disk.path(0, "emptyDir").with_name(str(number)).touch()
        disk.inodes += 200

    finding = disk.until_found(make_files)
    print(finding.summary)
    assert (finding.type, finding.culprits[0].pod.name, finding.culprits[0].pid) == ("InodesFilling", "sessions", pid)
    assert finding.seconds_left == pytest.approx((19_000 - disk.inodes) / 200 * 15, rel=0.05)
    assert ("at least 301 inodes" in finding.summary) == finding.likely == (max_entries == 300)


def test_bursts_rotation_and_a_disk_at_rest_raise_nothing_and_walk_nothing(disk):
    disk.add_pod(0, "quiet")
    disk.used = 200 * MIB
    disk.step()
    measured_at = disk.facts.pods[uid(0)].measured_at
    for gain in [0] * 5 + [5] * 5 + [0] * 5 + [5, 5, 5, -15] * 5 + [595] + [0] * 20:
        disk.used += gain * MIB
        assert disk.step() == []
    assert disk.facts.pods[uid(0)].measured_at == measured_at


@pytest.mark.parametrize(
    ("limits", "reason", "words"),
    [
        ({"limit": "40Mi"}, "PodLimit", "of its ephemeral-storage limit of 40Mi"),
        ({"limit": "1Gi", "size_limit": "40Mi"}, "EmptyDirLimit", "of its sizeLimit of 40Mi"),
    ],
)
def test_a_pods_own_limit(disk, limits, reason, words):
    disk.used = 100 * MIB
    pid = disk.add_pod(0, "limited", **limits)
    flag = disk.until_found(lambda: disk.write(0, "emptyDir", 2 * MIB), disk.flags)
    print(flag.message)
    assert flag.reason == reason and words in flag.message and f"(PID {pid})" in flag.message
    left = (140 * MIB - disk.used) / (2 * MIB / 15)
    assert disk.usage().storage.seconds_to_limit == pytest.approx(left, rel=0.1) and left > 120
    for _ in range(8):
        disk.step()
    assert not disk.flags()


def limited(name, limit):
    return {"name": name, "resources": {"limits": {"ephemeral-storage": limit}}}


@pytest.mark.parametrize(
    ("kind", "is_sidecar", "is_evicted"), [("layer", False, True), ("emptyDir", False, False), ("layer", True, False)]
)
def test_a_containers_limit_counts_no_empty_dir_and_binds_no_sidecar(disk, kind, is_sidecar, is_evicted):
    disk.used = 100 * MIB
    app, other = limited("app", "20Mi"), limited("other", "1Gi")
    if is_sidecar:
        disk.add_pod(0, "two", containers=[other], initContainers=[app | {"restartPolicy": "Always"}])
    else:
        disk.add_pod(0, "two", containers=[app, other])
    for _ in range(9):
        disk.write(0, kind, 2 * MIB)
        disk.step()
    assert [flag.reason for flag in disk.flags()] == (["ContainerLimit"] if is_evicted else [])


def test_a_limit_is_unchecked_until_its_pod_is_measured_and_such_pods_go_first(disk, monkeypatch):
    for number in range(4):
        disk.add_pod(number, f"pod{number}", limit="40Mi" if number == 2 else None)
    disk.reader._budget = 0
    disk.step()
    assert [key for key, pod in disk.facts.pods.items() if not pod.is_checked] == [uid(2)]
    measure, order = disk.reader._measure_one, []
    monkeypatch.setattr(disk.reader, "_measure_one", lambda *args: order.append(args[4]) or measure(*args))
    disk.reader._budget = 1
    disk.step()
    assert order[0] == uid(2) and disk.facts.pods[uid(2)].is_checked


@pytest.mark.parametrize(
    ("kind", "access", "is_checked"),
    [("nfs4", "rw", False), ("fuse.s3fs", "rw", False), ("nfs4", "ro", True), ("tmpfs", "rw", True)],
)
def test_a_volume_that_can_fill_and_is_not_watched_is_unchecked(disk, kind, access, is_checked):
    disk.add_pod(0, "web")
    path = f"/var/lib/kubelet/pods/{uid(0)}/volumes/kubernetes.io~csi/pvc-1/mount"
    with open(disk.root / "proc/1/mountinfo", "a") as table:
        table.write(f"70 1 0:70 / {path} {access} - {kind} server:/export rw\n")
    disk.step()
    assert ("DiskFilling" not in disk.usage().unchecked) == is_checked


def test_a_pod_that_only_sends_is_not_taken_for_the_writer_of_its_host_path(disk):
    disk.add_pod(0, "shipper", host_path="/srv/spool")

    def spool_and_ship():
        put(disk.root / f"srv/spool/{disk.now}", bytes(5 * MIB))
        disk.write(0, Path("/dev/null"), 5 * MIB)

    finding = disk.until_found(spool_and_ship)
    assert finding.likely and [culprit.pid for culprit in finding.culprits] == [None] and not disk.flags()


def test_what_a_pod_holds_open_takes_bounded_memory_and_a_large_file_is_still_seen(disk, monkeypatch):
    monkeypatch.setattr(disk_places, "_MAX_OPEN_FILES", 5, raising=False)
    pid = disk.add_pod(0, "hoarder")
    for number in range(30):
        disk.write(0, disk.path(0, "emptyDir").with_name(str(number)), 1)
    disk.write(0, "deleted", 2 * MIB)
    tree = LiveTree(str(disk.root))
    surveyor = disk_places.Surveyor(tree, disk_places.DiskMap(tree, KubeletConfig()), uid(0), 100)
    measured = surveyor.pod({"app": [pid]}, None, disk_places.Activity())
    assert len(measured.activity.file_bytes) == 6
    assert [place.bytes for place in measured.places if place.kind == "DeletedOpen"] == [2 * MIB]


def test_a_namespace_for_each_process_does_not_pile_up_mount_tables(disk, monkeypatch):
    monkeypatch.setattr(disk_places, "_MAX_MOUNTS", 2)
    disk.add_pod(0, "unsharer")
    pids = [disk.add_writer(key) for key in "abcdef"]
    for key in "abcdef":
        disk.write(key, disk.path(0, "emptyDir").with_name(key), 1)
    tree = LiveTree(str(disk.root))
    surveyor = disk_places.Surveyor(tree, disk_places.DiskMap(tree, KubeletConfig()), uid(0), 100)
    assert len(surveyor.pod({"app": pids}, None, disk_places.Activity()).activity.file_bytes) >= 6
    assert sum(map(len, surveyor._tables.values())) <= 4


def test_logs_that_are_rotated_below_the_limit_raise_nothing(disk):
    disk.used = 100 * MIB
    disk.add_pod(0, "chatty", limit="60Mi")
    for _ in range(10):
        disk.write(0, "log", 4 * MIB)
        disk.step()
        assert not disk.flags()


def test_a_claim_and_figures_that_stop_coming(disk):
    disk.add_pod(0, "db", volumes=[{"name": "data", "persistentVolumeClaim": {"claimName": "data-db"}}])
    path = f"/var/lib/kubelet/pods/{uid(0)}/volumes/kubernetes.io~csi/pvc-1/mount"
    with open(disk.root / "proc/1/mountinfo", "a") as table:
        table.write(f"70 1 8:16 / {path} rw - ext4 /dev/sdb rw\n")

    def write():
        disk.claim_used += 5 * MIB

    flag = disk.until_found(write, disk.flags)
    print(flag.message)
    assert flag.reason == "VolumeSize" and "The volume pvc-1 of the claim shop/data-db holds" in flag.message
    assert disk.usage().storage.seconds_to_limit == pytest.approx((100 * MIB - disk.claim_used) / MIB * 3, rel=0.1)
    disk.now += 200
    disk.tick()
    disk.tick()
    assert disk.usage().storage is None and "DiskFilling" in disk.usage().unchecked


def test_a_capture_names_the_largest_holder_and_asks_the_runtime_for_its_images(disk):
    pid = disk.add_pod(0, "large")
    disk.write(0, "deleted", 90 * MIB)
    disk.used = 880 * MIB
    answer = cri.ImageFsInfo([cri.FilesystemUsage(cri.UInt64Value(300 * MIB))])
    (disk.root / "run/containerd").mkdir(parents=True)
    with serving() as serve, TemporaryDirectory() as short:  # a socket's path has at most 108 bytes
        os.symlink(disk.root, root := f"{short}/root")
        routes = {"/runtime.v1.ImageService/ImageFsInfo": (cri.Empty, lambda request: answer)}
        serve(f"{root}/run/containerd/containerd.sock", routes)
        tree = LiveTree(root)
        facts = disk.reader.read(tree, detect_layout(tree), NodeScene("node1", disk.now, BOOT_TIME), thorough=True)
    [finding] = disks_filling(facts, NodeScene("node1", disk.now, BOOT_TIME, disk.pods))
    assert (finding.reason, finding.likely) == ("PastThreshold", True)
    assert [(culprit.pod.name, culprit.pid) for culprit in finding.culprits] == [("large", pid)]
    assert "include 300Mi of images and 90Mi of deleted files" in finding.summary


def test_a_recording_has_a_pods_storage_and_leaves_its_limits_unchecked(disk, tmp_path_factory, monkeypatch):
    monkeypatch.setattr(node_checks, "CHECKS", [check for check in node_checks.CHECKS if check.name == "disks"])
    disk.add_pod(0, "large")
    disk.write(0, "emptyDir", 5 * MIB)
    path = tmp_path_factory.mktemp("capture") / "node.tar.gz"
    in_process("capture", path, "--root", disk.root, "--samples=1")
    [usage] = json.loads(in_process("top", "pods", "-A", "--from", path, "-o", "json").out)["items"]
    assert usage["status"]["storage"]["emptyDirBytes"] == pytest.approx(5 * MIB, rel=0.01)
    assert "DiskFilling" in usage["status"]["unchecked"]


def growth_of(used_at, seconds, step=15):
    points = []
    for at in range(0, seconds + 1, step):
        add_point(points, at, int(used_at(at)))
    assert len(points) < 120
    return steady_growth(points)


def test_the_pace_is_that_of_the_present_writer():
    noise = random.Random(1)
    assert growth_of(lambda at: 1000 * at + noise.uniform(-5000, 5000), 20_000).per_second == pytest.approx(1000, 0.2)
    assert growth_of(lambda at: 1000 * at + 1e9 * (at > 100), 200).per_second == pytest.approx(1000)
    assert growth_of(lambda at: 100 * at + 1000 * max(0, at - 3000), 3060).per_second == pytest.approx(1100)
    assert growth_of(lambda at: at // 60 * 60_000, 915).per_second == pytest.approx(1000, 0.25)
    assert growth_of(lambda at: 1e9 * (at > 100), 130) is None
    assert growth_of(lambda at: 1000 * min(at, 3000), 3060) is None


def test_a_walk_counts_as_du_does_and_stays_in_its_folder(tmp_path):
    top = tmp_path / "top"
    put(tmp_path / "outside/large", bytes(MIB))
    put(top / "a/file", bytes(100_000))
    os.link(top / "a/file", top / "link")
    (top / "out").symlink_to(tmp_path / "outside")
    os.mkfifo(top / "pipe")
    with open(top / os.fsdecode(b"sparse\xff"), "wb") as file:
        file.truncate(1 << 30)
    du = [int(subprocess.check_output(["du", "-s", unit, top]).split()[0]) for unit in ("-B1", "--inodes")]
    put(top / "mounted/large", bytes(MIB))
    assert folder_size(str(tmp_path), "/top", {"/top/mounted"}, 100, 5) == (*du, False)
    assert folder_size(str(tmp_path), "/top/out", (), 100, 5) is None
    assert folder_size(str(tmp_path), "/top", (), 2, 5).is_partial
    top.joinpath(*"d" * 60).mkdir(parents=True)
    assert folder_size(str(tmp_path), "/top", (), 100, 5).is_partial


def test_a_walk_does_not_keep_tmpfiles_from_removing_an_old_folder(tmp_path):
    put(tmp_path / "tmp/old/file", "")
    os.utime(tmp_path / "tmp/old", (1000, 1000))
    assert folder_size(str(tmp_path), "/tmp", (), 100, 5).inodes == 3
    assert os.stat(tmp_path / "tmp/old").st_atime == 1000


MEMORY_ONLY = "evictionHard: {memory.available: 1Gi}"


@pytest.mark.parametrize(
    ("config", "flags", "drop_in", "threshold"),
    [
        ("kind: KubeletConfiguration", "", None, (150, "imagefs.available<15%")),
        (MEMORY_ONLY, "", None, (0, "")),
        (f"{MEMORY_ONLY}\nmergeDefaultEvictionSettings: true", "", None, (150, "imagefs.available<15%")),
        ('{"evictionHard": {"nodefs.available": "0%", "imagefs.available": "100%"}}', "", None, (0, "")),
        ("evictionSoft: {nodefs.available: 20%}", "", None, (200, "nodefs.available<20%, soft")),
        ("kind: K", "--eviction-hard=nodefs.available<70", None, (70, "nodefs.available<70")),
        ("kind: K", "--config-dir=/etc/d", "evictionHard: {imagefs.available: 5%}", (100, "nodefs.available<10%")),
        ("evictionHard: [", "", None, None),
        ("evictionHard: 7", "", None, None),
    ],
)
def test_the_kubelets_threshold(tmp_path, monkeypatch, config, flags, drop_in, threshold):
    Disk(tmp_path, monkeypatch, config)
    put(tmp_path / "proc/7/cmdline", f"kubelet\0--config=/etc/kubelet.yaml\0{flags}")
    if drop_in:
        put(tmp_path / "etc/d/10-disk.conf", drop_in)
    read = KubeletConfigReader().read(LiveTree(str(tmp_path)), 0)
    assert read.is_assumed == (threshold is None)
    assert read.threshold(["nodefs.available", "imagefs.available"], 1000) == (
        threshold or (150, "imagefs.available<15%")
    )


def test_the_command_imports_the_readers_where_there_is_no_posix():
    as_on_windows = "import os, sys, shutil, subprocess; sys.modules['fcntl'] = None; del os.O_DIRECTORY, os.O_NOFOLLOW"
    subprocess.run([sys.executable, "-c", f"{as_on_windows}; import podthaw.bundle.node_readers"], check=True)
