"""The checks of the kernel's reports, the interfaces, the clock and a reboot, from a node's files to the findings."""

import os
import shutil
import subprocess
import sys
import time
from datetime import UTC, datetime
from types import SimpleNamespace

import msgspec
import pytest

from podthaw.api.record import LOGS_VARIABLE, format_time
from podthaw.bundle.node_readers import READERS
from podthaw.explain.node_health.checks import CHECKS
from podthaw.explain.node_health.report import run_analyzer
from podthaw.kube.pods import pod_of
from podthaw.node import logs, parse, reboot
from podthaw.node.discovery import detect_layout
from podthaw.node.tree import LiveTree
from podthaw.reading import Unread
from podthaw.usage.node_checks import NodeScene
from podthaw.usage.samples import ProcessSample, ProcessTable
from podthaw_sidecar.trimming import trimmed_pod
from tests.support.fake_node import BOOT_TIME, ROOT_MOUNT, FakeNode, put
from tests.support.kube import until

DB, WEB = "11111111-1111-4111-8111-111111111111", "22222222-2222-4222-8222-222222222222"
VOLUME = f"/var/lib/kubelet/pods/{DB}/volumes/kubernetes.io~csi/pvc-1/mount"
WRITE_FAILED = "I/O error, dev {}, sector 2048 op 0x1:(WRITE) flags 0x800 phys_seg 1 prio class 2"
HUNG = "INFO: task {}:{} blocked for more than 120 seconds."


class Machine:
    """A node with the pods db and web. Its kernel's log is a pipe."""

    def __init__(self, root, **options):
        self.node, self.root, self.at = FakeNode(root, **options), root, 10_000.0
        (root / "dev").mkdir()
        os.mkfifo(root / "dev/kmsg")
        self.log = os.open(root / "dev/kmsg", os.O_RDWR)
        self.scene = {"clock_skew": 0, "joined_at": BOOT_TIME + 30}
        started = {"startTime": format_time(BOOT_TIME - 500)}
        self.pods = {
            uid: pod_of({"metadata": {"name": name, "namespace": "shop", "uid": uid}, "spec": {}, "status": started})
            for uid, name in ((DB, "db"), (WEB, "web"))
        }
        self.readers = {}
        if not options:
            put(root / "proc/sys/kernel/hung_task_timeout_secs", "120\n")
            self.device("vda", "254:1")

    def device(self, name, number, slaves=(), **files):
        put(self.root / f"sys/dev/block/{number}/uevent", f"DEVNAME={name}\n")
        for path, text in {"dev": number, **files, **{f"slaves_{slave}_dev": "" for slave in slaves}}.items():
            put(self.root / "sys/class/block" / name / path.replace("_", "/"), f"{text}\n")

    def mount_volume(self, kind="ext4", options="rw", uuid="LVM-1"):
        self.device("sdb", "8:16")
        self.device("sdb1", "8:17", partition=1)
        self.device("dm-3", "253:3", ["sdb1"], dm_name="vg-data", dm_uuid=uuid)
        line = f"50 1 253:3 / {VOLUME} rw - {kind} /dev/mapper/vg-data {options}\n"
        put(self.root / "proc/1/mountinfo", ROOT_MOUNT + line)

    def run(self, uid, pid, name="app", mounts="", **facts):
        container = self.node.pod(uid).container("app")
        container.set_pids(pid)
        self.node.process(pid, name, **facts)
        put(self.root / f"proc/{pid}/cgroup", f"0::/{container.path}\n")
        put(self.root / f"proc/{pid}/mountinfo", "9 8 0:90 / / rw - overlay overlay rw\n" + mounts)

    def say(self, *lines, ago=0, priority=3):
        for line in lines:
            os.write(self.log, f"{priority},1,{round((self.at - ago) * 1e6)},-;{line}\n".encode())

    def check(self, after=0, name="kernel", thorough=False):
        """The findings by type, from facts that have been through a recording."""
        self.at += after
        tree = LiveTree(str(self.root))
        scene = NodeScene("node1", self.at, BOOT_TIME, self.pods, **self.scene)
        [check] = [check for check in CHECKS if check.name == name]
        facts = self.readers.setdefault(name, READERS[name]()).read(tree, detect_layout(tree), scene, thorough)
        if not isinstance(facts, Unread):
            facts = msgspec.json.decode(msgspec.json.encode(facts), type=check.facts)
        result = run_analyzer(check, facts, scene)
        self.unchecked = result.unchecked
        for finding in result.findings:
            print(f"{finding.type}: {finding.summary}\n  {finding.next_step}")
        assert len({finding.type for finding in result.findings}) == len(result.findings)
        return {finding.type: finding for finding in result.findings}


@pytest.fixture
def machine(tmp_path):
    machine = Machine(tmp_path)
    yield machine
    os.close(machine.log)


def names(pods):
    return [pod.name for pod in pods]


def test_errors_of_unused_devices_old_lines_and_a_programs_lines_raise_nothing(machine):
    machine.say("watchdog: BUG: soft lockup - CPU#3 stuck for 23s! [app:7]", WRITE_FAILED.format("vda"), ago=5000)
    machine.say(*map(WRITE_FAILED.format, ("fd0", "loop7", "sdz")), "EXT4-fs (sdz): Remounting filesystem read-only")
    machine.say(HUNG.format("gone", 4711))
    machine.say(WRITE_FAILED.format("vda"), priority=11)
    assert machine.check() == machine.check(15) == machine.unchecked == {}


def test_a_failing_disk_is_followed_up_to_its_volume_and_the_pods_that_use_it(machine):
    machine.mount_volume()
    machine.run(WEB, 20, mounts="10 9 253:3 / /data rw - ext4 /dev/mapper/vg-data rw\n")
    exporter = "10 9 254:1 / /host rw - ext4 /dev/vda rw\n11 10 253:3 / /host/mnt rw - ext4 /dev/mapper/vg-data rw\n"
    machine.run("33333333-3333-4333-8333-333333333333", 30, mounts=exporter)
    machine.say(WRITE_FAILED.format("sdb"), "Buffer I/O error on dev dm-3, logical block 0, lost async page write")
    failing = machine.check()["DiskFailing"]
    assert failing.summary.startswith("The device sdb, which holds the volume pvc-1, returns I/O errors")
    assert names(failing.victims) == ["db", "web"] and not (failing.warning or failing.whole_node)
    assert machine.check(700)["DiskFailing"].warning
    assert machine.check(3000) == {}


@pytest.mark.parametrize(("others", "words"), [([], "pvc-1 of the claim shop/data,"), (["logs"], "pvc-1,")])
def test_the_claim_is_named_where_the_pod_has_only_one(machine, others, words):
    volumes = [{"name": name, "persistentVolumeClaim": {"claimName": name}} for name in (*others, "data")]
    metadata = {"name": "db", "namespace": "shop", "uid": DB}
    machine.pods[DB] = trimmed_pod({"metadata": metadata, "spec": {"volumes": volumes}})
    machine.mount_volume()
    machine.say(WRITE_FAILED.format("sdb"))
    assert words in machine.check()["DiskFailing"].summary


def test_the_errors_of_a_disk_that_had_the_name_before_do_not_count(machine):
    machine.mount_volume()
    machine.say(WRITE_FAILED.format("sdb"), "EXT4-fs (dm-3): Remounting filesystem read-only", ago=60)
    machine.say("EXT4-fs (dm-3): mounted filesystem with ordered data mode. Quota mode: none.", ago=5)
    assert machine.check() == {}


def test_a_failed_path_of_a_multipath_device_has_no_victims(machine):
    machine.mount_volume(uuid="mpath-3600")
    machine.say(WRITE_FAILED.format("sdb"))
    failing = machine.check()["DiskFailing"]
    assert (failing.reason, failing.warning, failing.victims) == ("Degraded", True, [])


def test_a_detached_device_counts_only_while_a_pod_has_it(machine):
    staged = "50 1 8:16 / /var/lib/kubelet/plugins/kubernetes.io/csi/d/1/globalmount rw - xfs /dev/sdb rw\n"
    put(machine.root / "proc/1/mountinfo", ROOT_MOUNT + staged + f"51 1 8:16 / {VOLUME} rw - xfs /dev/sdb rw\n")
    machine.say(WRITE_FAILED.format("sdb"), "XFS (sdb): Filesystem has been shut down due to log error (0x2).")
    assert [finding.reason for finding in machine.check().values()] == ["Detached", "ShutDown"]
    put(machine.root / "proc/1/mountinfo", ROOT_MOUNT + staged)
    assert machine.check(15) == {}


def test_a_raw_block_volume_has_its_pod(machine):
    machine.device("sdb", "8:16")
    path = f"/var/lib/kubelet/plugins/kubernetes.io/csi/volumeDevices/publish/pvc-2/{DB}"
    put(machine.root / "proc/1/mountinfo", ROOT_MOUNT + f"50 1 0:5 /sdb {path} rw - devtmpfs udev rw\n")
    machine.say(WRITE_FAILED.format("sdb"))
    failing = machine.check()["DiskFailing"]
    assert names(failing.victims) == ["db"] and "pvc-2" in failing.summary


def test_a_read_only_filesystem_that_still_says_rw_lasts_as_long_as_its_mount(machine):
    machine.mount_volume()
    machine.say(WRITE_FAILED.format("sdb"), "EXT4-fs (dm-3): Remounting filesystem read-only")
    assert "read-only after I/O errors of sdb" in machine.check()["FilesystemReadOnly"].summary
    assert list(machine.check(100_000)) == ["FilesystemReadOnly"]
    machine.node.set_mounts()
    assert machine.check(15) == {}
    machine.mount_volume()
    assert machine.check(600) == {}


@pytest.mark.parametrize(("kind", "options"), [("ext4", "ro"), ("ext4", "rw,emergency_ro"), ("btrfs", "ro")])
def test_without_the_log_a_read_only_filesystem_is_found_and_the_rest_is_unchecked(machine, monkeypatch, kind, options):
    monkeypatch.setenv(LOGS_VARIABLE, "off")
    machine.mount_volume(kind, options)
    machine.say(WRITE_FAILED.format("sdb"))
    [finding] = machine.check().values()
    assert (finding.type, names(finding.victims), finding.quotes) == ("FilesystemReadOnly", ["db"], [])
    assert "evidence.logs is off" in machine.unchecked["DiskFailing"] and "FilesystemReadOnly" not in machine.unchecked


def test_a_filesystem_that_is_read_only_on_purpose_is_no_fault(machine):
    mounts = f"50 1 8:16 / /mnt ro - ext4 /dev/sdb ro\n51 1 8:16 / {VOLUME} rw - ext4 /dev/sdb ro\n"
    put(machine.root / "proc/1/mountinfo", ROOT_MOUNT + mounts)
    assert machine.check() == {}


def test_the_nodes_own_disk_calls_for_a_drain(machine):
    machine.say("EXT4-fs (vda): Remounting filesystem read-only")
    finding = machine.check()["FilesystemReadOnly"]
    assert finding.whole_node and "kubectl drain node1" in finding.next_step


def test_a_hung_task_has_its_pod_and_device_and_ends_when_it_runs(machine):
    machine.mount_volume()
    put(machine.root / "sys/devices/virtual/block/dm-3/dm/name", "vg-data\n")
    put(machine.root / "sys/devices/virtual/block/dm-3/dm/suspended", "1\n")
    mounts = "10 9 253:3 / /data rw - ext4 /dev/mapper/vg-data rw\n"
    machine.run(DB, 4711, "pöstgres", mounts, state="D", stack=["percpu_rwsem_wait", "vfs_write"])
    machine.say(HUNG.format(r"p\xc3\xb6stgres", 4711))
    assert machine.check() == {}
    hung = machine.check(15)["TasksHung"]
    assert "(PID 4711) of the pod shop/db hangs, waiting for the suspended block device vg-data" in hung.summary
    assert names(hung.victims) == ["db"] and "why pod/db -n shop" in hung.next_step
    machine.node.process(4711, "pöstgres", "D", switches=2)
    assert machine.check(15) == machine.check(15) == {}


def test_a_real_task_that_hangs_is_told_until_it_goes_on(tmp_path):
    """posix_spawn waits uninterruptibly for its child, which here opens a pipe that has no writer."""
    machine = Machine(tmp_path / "node", real_proc=True)
    os.mkfifo(pipe := tmp_path / "pipe")
    script = f"import os; os.posix_spawn('/bin/true', ['true'], {{}}, file_actions=[(os.POSIX_SPAWN_OPEN, 0, '{pipe}', 0, 0)])"
    with subprocess.Popen([sys.executable, "-c", script]) as child:
        tree = LiveTree()
        try:
            until(lambda: tree.read(f"proc/{child.pid}/task/{child.pid}/children"))
            time.sleep(0.1)
            machine.say(HUNG.format(parse.status(tree.read(f"proc/{child.pid}/status")).command, child.pid))
            machine.check()
            assert f"(PID {child.pid})" in machine.check(15)["TasksHung"].summary
        finally:
            os.close(os.open(pipe, os.O_RDWR))
    assert "TasksHung" not in machine.check(15)
    os.close(machine.log)


def test_hung_tasks_are_unchecked_once_the_kernel_reports_no_more(machine):
    put(machine.root / "proc/sys/kernel/hung_task_warnings", "0\n")
    assert machine.check() == {} and list(machine.unchecked) == ["TasksHung"]


def test_inside_kind_a_pid_of_the_log_blames_nobody_and_a_hung_task_is_found_by_name(machine):
    (machine.root / "proc/1/ns").mkdir()
    (machine.root / "proc/1/ns/pid").symlink_to("pid:[4026532001]")
    machine.run(WEB, 4711, "java")
    machine.run(DB, 20, "postgres", state="D")
    machine.say("watchdog: BUG: soft lockup - CPU#3 stuck for 23s! [java:4711]")
    machine.say(HUNG.format("postgres", 90210), HUNG.format("elsewhere", 20))
    machine.check()
    found = machine.check(15)
    assert found["KernelLockup"].culprits == [] and "whole machine" in found["KernelLockup"].summary
    assert "postgres (PID 20) of the pod shop/db" in found["TasksHung"].summary and len(found["TasksHung"].quotes) == 1


@pytest.mark.parametrize(("started", "culprits"), [(100, ["web"]), (9990, [])])
def test_a_lockup_names_the_pod_that_ran_unless_the_pid_was_used_again(machine, started, culprits):
    machine.run(WEB, 4711, "java", start=started)
    machine.say("watchdog: BUG: soft lockup - CPU#3 stuck for 23s! [java:4711]", ago=30)
    lockup = machine.check()["KernelLockup"]
    assert [culprit.pod.name for culprit in lockup.culprits] == culprits and not lockup.warning
    assert machine.check(400)["KernelLockup"].warning
    assert machine.check(1500) == {}


def test_an_oops_names_the_pod_of_the_process_that_it_killed_and_stays_as_a_warning(machine):
    machine.node.process(4711, "java")
    stat = parse.stat((machine.root / "proc/4711/stat").read_bytes(), 4096)
    shutil.rmtree(machine.root / "proc/4711")
    history = SimpleNamespace(tables=[ProcessTable(9995, {4711: ProcessSample(stat, None)}, {}, True, {})])
    machine.scene["frame_of"] = {WEB: SimpleNamespace(history=history)}.get
    machine.say(
        "Oops: 0002 [#1] SMP", "CPU: 1 PID: 4711 Comm: java Not tainted 6.1.0 #1", "RIP: 0010:map+0x1/0x9 [acme]"
    )
    put(machine.root / "proc/sys/kernel/tainted", "128\n")
    oops = machine.check()["KernelOops"]
    assert "in map of the module acme" in oops.summary and "java (PID 4711) of the pod shop/web" in oops.summary
    assert oops.likely  # the pod ran at that moment, and need not be the cause
    assert not oops.warning and machine.check(100_000)["KernelOops"].warning
    machine.readers.clear()  # the sidecar restarts, and the log has wrapped
    assert machine.check()["KernelOops"].reason == "Tainted"


def test_corrected_errors_count_only_in_numbers(machine):
    corrected = "{1}[Hardware Error]: event severity: corrected"
    machine.say(corrected)
    assert machine.check() == {}
    machine.say(*[corrected] * 20)
    assert machine.check(15)["HardwareError"].warning
    machine.run(DB, 7, "postgres")
    machine.say("MCE: Killing postgres:7 due to hardware memory corruption fault at 7f3a1c226000")
    failed = machine.check(15)["HardwareError"]
    assert names(failed.victims) == ["db"] and not (failed.warning or failed.culprits)


def test_a_network_device_is_stuck_only_while_the_kernel_keeps_saying_so(machine):
    raised = []
    for _ in range(8):
        machine.say("unregister_netdevice: waiting for eth0 to become free. Usage count = 1")
        raised.append("NetDeviceStuck" in machine.check(10))
    assert raised == [False] * 6 + [True] * 2
    assert machine.check(30) == {}


def test_a_new_line_is_recent_though_the_logs_clock_has_drifted(machine):
    machine.check()
    machine.say(WRITE_FAILED.format("vda"), ago=4000)
    assert not machine.check(15)["DiskFailing"].warning


def test_a_full_arp_table_names_the_pod_that_holds_it(machine):
    machine.run(WEB, 20)
    machine.run(DB, 30)
    for pid, namespace, entries in ((1, 1, 24), (20, 2, 1000), (30, 1, 24)):
        put(machine.root / f"proc/{pid}/net/arp", "IP address\n" + "10.0.0.1 0x1 0x0\n" * entries)
        (machine.root / f"proc/{pid}/ns").mkdir()
        (machine.root / f"proc/{pid}/ns/net").symlink_to(f"net:[{namespace}]")
    machine.say("neighbour: arp_cache: neighbor table overflow!")
    assert "shop/web holds 1,000 of the 1,024 entries" in machine.check()["NeighborTableFull"].summary
    assert machine.check(130) == {}


def test_only_an_interface_that_was_in_use_can_be_down(machine):
    def set_states(**states):
        for name, state in states.items():
            put(machine.root / f"sys/class/net/{name}/operstate", f"{state}\n")
            put(machine.root / f"sys/class/net/{name}/flags", "0x1003\n")

    set_states(lo="unknown", eth0="up", eth1="up", spare="up", unplugged="down", cni0="up")
    put(machine.root / "sys/devices/virtual/net/cni0/operstate", "")
    put(machine.root / "proc/1/net/route", "Iface\t\neth0\t0\neth1\t0\nunplugged\t0\ncni0\t0\n")
    assert machine.check(name="interfaces") == {}
    set_states(eth1="down", spare="down", cni0="down")
    assert machine.check(30, "interfaces") == {}
    assert machine.check(30, "interfaces")["InterfaceDown"].about == "eth1"
    assert machine.check(5000, "interfaces")["InterfaceDown"].reason == "NoCarrier"
    set_states(eth1="up")
    assert machine.check(30, "interfaces") == {}


def test_a_clock_is_off_after_two_readings_that_agree(machine):
    for skew in (0, -40, 0, -300):  # one late answer is no wrong clock
        machine.scene["clock_skew"] = skew
        assert machine.check(30, "clock") == {}
    assert "5 minutes ahead of the API server's" in machine.check(30, "clock")["ClockOff"].summary
    machine.scene["clock_skew"] = None
    assert machine.check(30, "clock") == {} and "ClockOff" in machine.unchecked


def after_a_reboot(machine, monkeypatch, *journal):
    at = datetime.fromtimestamp(BOOT_TIME - 90, UTC).isoformat()
    output = "".join(f"{at} node1 {line}\n" for line in reversed(journal)).encode()
    monkeypatch.setattr(reboot, "previous_boot_backwards", lambda root: logs._journal_entries(output, True))
    machine.at = 120
    machine.scene["joined_at"] = BOOT_TIME - 86400
    return machine.check(name="reboot")["Rebooted"]


def test_a_new_nodes_first_boot_is_no_reboot(machine):
    machine.at = 120
    assert machine.check(name="reboot") == machine.unchecked == {}


def test_a_clean_reboot(machine, monkeypatch):
    journal = (
        "systemd-logind[5]: Power key pressed short.",
        "systemd[1]: Reached target poweroff.target - System Power Off.",
    )
    finding = after_a_reboot(machine, monkeypatch, *journal)
    assert (finding.reason, names(finding.victims)) == ("Clean", ["db", "web"]) and "power button" in finding.summary
    assert machine.check(900, "reboot") == {}


@pytest.mark.parametrize(("written", "reason"), [(-80, "Panic"), (-5000, "Unclean")])
def test_a_panic_counts_only_if_it_ended_the_last_boot(machine, monkeypatch, written, reason):
    record = machine.root / "sys/fs/pstore/dmesg-ramoops-0"
    put(record, "Panic#1 Part1\n<0>[ 4711.123456] Kernel panic - not syncing: softlockup: hung tasks\n")
    os.utime(record, (BOOT_TIME + written,) * 2)
    finding = after_a_reboot(machine, monkeypatch, "kernel: watchdog: BUG: soft lockup - CPU#3 stuck for 23s! [app:7]")
    assert finding.reason == reason and "lockup" in finding.summary
    assert machine.check(3600, "reboot") == {}


def test_a_reboot_with_no_journal_is_not_called_clean(machine, monkeypatch):
    assert after_a_reboot(machine, monkeypatch).reason == "Unknown"
