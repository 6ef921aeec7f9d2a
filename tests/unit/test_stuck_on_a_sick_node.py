"""A stuck pod beside a failed disk, a plugin that hangs or a kernel that leaks, and the errors that have a meaning."""

import json
import re
import shlex
import subprocess
import time
from types import SimpleNamespace

import pytest

from podthaw.api.node_health import NodeFinding, PodName
from podthaw.api.record import to_json
from podthaw.explain.terminating.node_faults import faults_that_bear_on
from podthaw.node import plugins
from podthaw.node.log_lines import known_kernel_lines, known_lines
from podthaw.node.mount_devices import MountDevices
from podthaw.node.tree import LiveTree
from podthaw.usage.samples import Mount
from podthaw_cli.backends import node_checks
from podthaw_sidecar import evidence
from tests.support import scripted_checks
from tests.support.fake_node import BOOT_TIME, FakeNode, container_id, put
from tests.support.in_process import in_process
from tests.unit.test_causes_above_the_kernel import DONE, SANDBOX, TIMEOUT, expect, nothing_left, only_the_sandbox

PLUGIN_UID = "bbbbbbbb-1111-4222-8333-444455556666"
PLUGIN = "kube-system/plugin-k2x7p"
NET_DEVICE = "unregister_netdevice: waiting for eth0 to become free. Usage count = 1"
READ_ONLY = "EXT4-fs (vda): Remounting filesystem read-only"
STATUS_FILE = "open /var/lib/containerd/io.containerd.grpc.v1.cri/containers/5d2e/.tmp-status1"


def logged(scene, kernel=(), kubelet=(), ago=10):
    """The lines go through the same filters as on a node."""
    at = BOOT_TIME + 1010 - ago
    line = 'E1225 10:00:00.000000 812 pod_workers.go:1] "Error syncing pod, skipping" err={} podUID="{}"'
    lines = known_lines((at, line.format(json.dumps(error), scene.uid)) for error in kubelet)
    lines += known_kernel_lines((at, text) for text in kernel)
    scene.answer("logs", {"lines": list(map(to_json, lines)), "daemonsRead": True})


def ended(scene, error=None, facts=None, **options):
    plugin = scene.pod(name="plugin-k2x7p", namespace="kube-system", uid=PLUGIN_UID)
    scene.save("pods.json", scene.pod(overdue=300, running=False, **options), plugin)
    scene.witnesses()
    sandboxes = [{"id": container_id("sandbox")[:12], "state": "Ready"}] if (scene.folder / "1/proc/6").exists() else []
    runtime = {"name": "containerd", "reply": "Answered"}
    scene.answer("runtime", {"runtime": runtime, "pods": {scene.uid: {"sandboxes": sandboxes}}})
    if error:
        scene.save("events.json", scene.event("FailedKillPod" if "illing" in error else "", error))
    if facts:
        put(scene.folder / "facts.json", json.dumps({scene.uid: facts}))


def actions(diagnosis):
    return [remedy["action"] for remedy in diagnosis.get("remedies", ())]


def stop_error(text):
    return f'error killing pod: failed to "KillPodSandbox" for "u" with KillPodSandboxError: "rpc error: code = Unknown desc = {text}"'


def unmount_error(text):
    return f'UnmountVolume.TearDown failed for volume "data" (UniqueName: "kubernetes.io/csi/d^pvc-1") pod "u" (UID: "u") : {text}'


def volume(scene):
    return f"/var/lib/kubelet/pods/{scene.uid}/volumes/kubernetes.io~csi/pvc-1/mount"


def mount_table(scene, table):
    for sample in "01":
        put(scene.folder / sample / "proc/1/mountinfo", table)


# The node's disk


@pytest.mark.parametrize("kernel", [[], [READ_ONLY]])
def test_a_read_only_disk_is_the_cause_and_no_restart_is_offered(scene, kernel, tmp_path):
    only_the_sandbox(scene)
    mount_table(scene, "1 0 254:1 / / rw - ext4 /dev/vda ro,errors=remount-ro\n")
    ended(scene, TIMEOUT)
    logged(scene, kernel)
    diagnosis = expect(scene, "NodeDisk", "/dev/vda, mounted on /, has gone read-only", "kubectl drain node1", *kernel)
    assert actions(diagnosis) == [] and diagnosis["forceDelete"] == "Unsafe"
    in_process("capture", tmp_path / "copy.tar.gz", "--from", scene.folder)
    assert "NodeDisk" in in_process("why", "-n", "shop", "--from", tmp_path / "copy.tar.gz").out


@pytest.mark.parametrize(
    "table",
    [
        "1 0 254:1 / / ro - ext4 /dev/dm-0 ro\n2 1 254:2 / /var rw - xfs /dev/vdb rw\n",
        "1 0 7:0 / / ro - squashfs /dev/loop0 ro\n",
        "1 0 254:1 / / rw - ext4 /dev/vda rw,errors=remount-ro\n",
    ],
)
def test_a_root_that_is_read_only_by_design_has_not_failed(scene, table):
    only_the_sandbox(scene)
    mount_table(scene, table)
    ended(scene, TIMEOUT)
    assert "RemoveSandbox" in actions(expect(scene, "RuntimeStuck"))


@pytest.mark.parametrize(
    ("error", "fault", "cause", "words"),
    [
        (f"{STATUS_FILE}: read-only file system", None, "NodeDisk", "refuses writes"),
        (f"{STATUS_FILE}: input/output error", None, "NodeDisk", "returns errors"),
        (f"{STATUS_FILE}: no space left on device", None, "NodeDisk", "Free space on node1"),
        (f"{STATUS_FILE}: no space left on device", "InodesFilling", "NodeDisk", "is out of inodes"),
        ("write /sys/fs/cgroup/kubelet/x: no space left on device", None, "RuntimeStuck", ""),
        ("deadline exceeded", "DiskFilling", "RuntimeStuck", "A disk of the node is filling up."),
    ],
)
def test_the_disk_is_blamed_only_for_an_error_of_its_own(scene, error, fault, cause, words):
    only_the_sandbox(scene)
    ended(scene, stop_error(error))
    if fault:
        scene.answer("node", [{"type": fault, "summary": "ops/backup has filled it."}])
    diagnosis = expect(scene, cause, words)
    assert (actions(diagnosis) == []) == (cause == "NodeDisk") and "ops/backup" not in diagnosis["summary"]
    assert bool(fault) == any("ops/backup" in said["text"] for said in diagnosis["quotes"])


@pytest.mark.parametrize("has_remedy", [True, False])
def test_a_dead_kubelet_is_the_cause_while_its_node_still_counts_as_ready(scene, has_remedy):
    only_the_sandbox(scene)
    ended(scene, stop_error("rpc error: code = Canceled desc = context canceled"))
    scene.answer("node", [{"type": "KubeletUnhealthy", "summary": "It is not running.", "hasRemedy": has_remedy}])
    diagnosis = expect(scene, "NodeUnreachable", "its kubelet does not work")
    assert "RemoveSandbox" not in actions(diagnosis) and diagnosis["forceDelete"] != "Safe"
    assert has_remedy or (actions(diagnosis) == [] and "why node/node1" in diagnosis["nextStep"])


def test_a_stopped_kubelet_is_resumed_with_no_word_of_what_a_restart_costs(scene):
    only_the_sandbox(scene)
    for _, node, _, _ in scene.samples():
        node.daemon(700, "kubelet", "system.slice/kubelet.service", state="T")
    ended(scene)
    scene.answer("node", [{"type": "KubeletUnhealthy", "summary": "It is stopped.", "hasRemedy": True}])
    step = expect(scene, "NodeUnreachable", "stopped by a signal")["nextStep"]
    assert "--action ResumeProcess`. This destroys nothing." in step


def test_a_plugins_own_read_only_root_is_not_the_nodes_disk(scene):
    nothing_left(scene)
    ended(scene, unmount_error("rpc error: code = Internal desc = open /tmp/state: read-only file system"))
    expect(scene, "VolumeUnmount")


def test_the_sidecar_puts_the_findings_that_reach_a_pod_into_its_evidence(tmp_path, monkeypatch):
    monkeypatch.setattr(evidence, "_GAP_SECONDS", 0)
    tree = LiveTree(str(FakeNode(tmp_path / "node", "v2").root))
    context = SimpleNamespace(sampler=SimpleNamespace(tree=tree), client=SimpleNamespace(now=time.time))
    pods = SimpleNamespace(last_known=lambda uid: None, by_cgroup={}, deletion_seen={})
    finding = NodeFinding("DiskFailing", "IOErrors", "sdb fails.", "Mend it.", victims=[PodName("db", uid="a-1")])
    collector = evidence.EvidenceCollector(context, pods, evidence.KubeletWatch(None, "node1"), lambda: [finding])
    faults = {
        uid: [fault.summary for fault in one.node_faults] for uid, one in collector.observe({"a-1", "b-2"}).items()
    }
    assert faults == {"a-1": ["sdb fails."], "b-2": []}


def record_findings(scene, monkeypatch, *findings):
    monkeypatch.setattr(node_checks, "CHECKS", scripted_checks.CHECKS)
    facts = {"at": 1010, "facts": {"findings": list(map(to_json, findings))}}
    put(scene.folder / "1/sources/check-disk.json", json.dumps(facts))


@pytest.mark.parametrize(
    ("error", "kind", "whole_node", "cause"),
    [
        ("read-only file system", "FilesystemReadOnly", True, "FilesystemReadOnly"),
        ("no space left on device", "InodesFilling", True, "InodesFilling"),
        ("read-only file system", "DiskFilling", True, "NodeDisk"),
        ("input/output error", "DiskFailing", False, "NodeDisk"),  # of another pod's volume
    ],
)
def test_a_stuck_pod_is_led_only_to_the_fault_of_that_disk(scene, monkeypatch, error, kind, whole_node, cause):
    only_the_sandbox(scene)
    ended(scene, stop_error(f"{STATUS_FILE}: {error}"))
    record_findings(scene, monkeypatch, NodeFinding(kind, "So", "It is so.", "Mend it.", whole_node=whole_node))
    question = ("why", "db-0", "-n", "shop", "--from", scene.folder)
    answer = json.loads(in_process(*question, "-o", "json").out)
    assert [finding["cause"] for finding in answer["findings"]] == [cause]
    assert "Force delete: Unsafe" in in_process(*question).out
    quotes = [said["text"] for said in answer["items"][0]["status"]["diagnosis"]["quotes"]]
    assert (f"{kind}: It is so." in quotes) == whole_node


def test_another_volumes_failed_disk_does_not_list_the_stuck_pod(scene, monkeypatch):
    only_the_sandbox(scene)
    ended(scene, stop_error(f"{STATUS_FILE}: input/output error"))
    own, other = (
        NodeFinding("DiskFailing", "So", f"{a} fails.", "", about=a, whole_node=a == "vda") for a in ("vda", "sdb")
    )
    record_findings(scene, monkeypatch, own, other)
    answer = json.loads(in_process("why", "db-0", "-n", "shop", "--from", scene.folder, "-o", "json").out)
    assert answer["findings"] and not any("sdb" in finding["summary"] for finding in answer["findings"])


def test_a_runtime_that_died_of_a_full_disk_is_not_restarted(scene):
    only_the_sandbox(scene)
    ended(scene)
    scene.answer("runtime", {"runtime": {"name": "containerd", "reply": "Gone", "problem": "no socket"}})
    last_error = {"source": "runtime", "text": "write /var/lib/containerd/meta.db: no space left on device"}
    scene.answer("node", [{"type": "RuntimeUnhealthy", "summary": "containerd is dead.", "quotes": [last_error]}])
    assert actions(expect(scene, "NodeDisk", "is full")) == []


def test_a_runtime_that_waits_in_the_kernel_is_not_restarted(scene):
    for _, node, pod, _ in scene.samples():
        pod.remove()
        node.daemon(800, "containerd", "system.slice/containerd.service", state="D")
    ended(scene)
    scene.answer("runtime", {"runtime": {"name": "containerd", "reply": "Silent", "problem": "late"}})
    assert actions(expect(scene, "RuntimeDown", "No kill or restart")) == []


def test_only_present_faults_that_reach_the_pod_are_evidence():
    def finding(kind, **fields):
        return NodeFinding(kind, "", "", "", **fields)

    findings = [
        finding("DiskFailing", victims=[PodName("db", uid="u")]),
        finding("FilesystemReadOnly", victims=[PodName("other", uid="v")]),
        finding("DiskFilling", whole_node=True, warning=True),
        finding("LowMemory", whole_node=True),
        finding("Rebooted", whole_node=True),
    ]
    assert [fault.type for fault in faults_that_bear_on("u", findings)] == ["DiskFailing", "LowMemory"]


# The network plugin


def cni_call(scene, pod=None, **task):
    only_the_sandbox(scene)
    for _, node, _, _ in scene.samples():
        node.daemon(800, "containerd", "system.slice/containerd.service")
        node.process(7001, "calico", ppid=800, **task)
        if pod:
            put(node.root / "proc/7001/cni-del", pod)
    ended(scene, TIMEOUT, {"networkPods": [PLUGIN]})


@pytest.mark.parametrize("kernel", [[], [NET_DEVICE]])
def test_a_leaked_network_device_takes_a_reboot(scene, kernel):
    cni_call(scene, state="D", stack=["msleep", "netdev_run_todo", "rtnetlink_rcv_msg"])
    logged(scene, kernel)
    words = ("calico (PID 7001) waits for that in netdev_run_todo", "Only a reboot helps", *kernel)
    assert actions(expect(scene, "NetworkTeardown", *words, verdict="Unsafe")) == []


@pytest.mark.parametrize(("ago", "cause"), [(10, "NetworkTeardown"), (200, "RuntimeStuck")])
def test_the_kernels_line_alone_counts_while_it_repeats(scene, ago, cause):
    only_the_sandbox(scene)
    ended(scene, TIMEOUT)
    logged(scene, [NET_DEVICE], ago=ago)
    assert ("probably" in expect(scene, cause)["summary"]) == (ago == 10)


@pytest.mark.parametrize(
    ("is_own", "state", "cause", "words"),
    [
        (True, "S", "NetworkTeardown", "kubectl logs plugin-k2x7p"),
        (True, "T", "NetworkTeardown", "kill -CONT 7001"),
        (False, "T", "RuntimeStuck", "RemoveSandbox"),
    ],
)
def test_a_cni_plugin_that_does_not_return_is_blamed_by_its_own_pod(scene, is_own, state, cause, words):
    cni_call(scene, scene.uid if is_own else PLUGIN_UID, state=state)
    assert (actions(expect(scene, cause, words)) == []) == is_own


def test_a_stopped_cni_plugin_is_named_before_any_error_and_also_in_a_copy(scene, tmp_path):
    """The runtime ends the sandbox's process before it calls the plugin."""
    for _, node, pod, _ in scene.samples():
        pod.remove()
        node.daemon(800, "containerd", "system.slice/containerd.service")
        node.process(7001, "calico", ppid=800, state="T")
        put(node.root / "proc/7001/cni-del", scene.uid)
    ended(scene)
    expect(scene, "NetworkTeardown", "kill -CONT 7001", verdict="Unknown")
    in_process("capture", tmp_path / "copy.tar.gz", "--from", scene.folder)
    assert "kill -CONT 7001" in in_process("why", "-n", "shop", "--from", tmp_path / "copy.tar.gz").out


def test_only_the_pods_uid_is_taken_from_a_real_plugins_environment():
    environment = {"CNI_COMMAND": "DEL", "CNI_ARGS": f"K8S_POD_NAME=a;K8S_POD_UID={PLUGIN_UID};B=1", "TOKEN": "hunter2"}
    with subprocess.Popen(["/bin/sh", "-c", "echo; read x"], env=environment, stdin=-1, stdout=-1) as process:
        process.stdout.readline()
        assert plugins._network_call(LiveTree(), process.pid).target == PLUGIN_UID


@pytest.mark.parametrize(
    ("error", "words", "restarts"),
    [
        ("error getting ClusterInformation: connection is unauthorized: Unauthorized", "its token", True),
        ('connection is unauthorized: clusterinformations "default" is forbidden: User "x"', "ClusterRole", False),
        ('Get "https://10.96.0.1:443/apis/crd": dial tcp 10.96.0.1:443: i/o timeout', "kube-proxy", False),
        ("dial tcp 127.0.0.1:50051: connect: connection refused", "its agent", True),
        ('failed to find plugin "calico" in path [/opt/cni/bin]', "/etc/cni/net.d", True),
        ("netplugin failed with no error message: signal: killed", "does not finish", False),
        ("fork/exec /opt/cni/bin/calico: resource temporarily unavailable", "why node/node1", False),
        ("a riddle", "kubectl logs plugin-k2x7p", False),
    ],
)
def test_a_network_plugin_is_restarted_only_where_that_helps(scene, error, words, restarts):
    only_the_sandbox(scene)
    ended(scene, stop_error(f"failed to destroy network for sandbox {SANDBOX}: {error}"), {"networkPods": [PLUGIN]})
    assert ("kubectl delete pod plugin-k2x7p" in expect(scene, "NetworkTeardown", words)["nextStep"]) == restarts


@pytest.mark.parametrize(
    ("error", "words", "offered"),
    [
        ("unknown error after kill: unable to signal init: permission denied", "AppArmor", []),
        ("failed to kill sandbox container: ttrpc: closed: unknown", "pod's shim", ["RestartService"]),
        ('exec: "runc": executable file not found in $PATH', "Put the program back", []),
    ],
)
def test_a_sandbox_is_not_removed_through_the_call_that_fails(scene, error, words, offered):
    only_the_sandbox(scene)
    ended(scene, stop_error(error))
    assert actions(expect(scene, "RuntimeStuck", words)) == offered


def test_another_plugins_pod_is_not_restarted_for_one_that_was_uninstalled(scene):
    only_the_sandbox(scene)
    ended(scene, stop_error('plugin type="calico" failed (delete): Unauthorized'), {"networkPods": [PLUGIN]})
    assert "plugin-k2x7p" not in expect(scene, "NetworkTeardown", "whether it was uninstalled")["nextStep"]


# The pods of plugins


@pytest.mark.parametrize(
    ("root", "task", "found"),
    [
        ("/var/lib/kubelet/plugins/disk.example.com", {"state": "T"}, [("T", None)]),
        ("/var/lib/kubelet", {"state": "D", "stack": ["rpc_wait_bit_killable"]}, [("D", "NFS")]),
        ("/var/lib/kubelet", {}, []),
        (f"/var/lib/kubelet/pods/{PLUGIN_UID}/etc-hosts", {"state": "T"}, []),
    ],
)
def test_a_halted_plugin_is_found_by_what_it_mounts(tmp_path, monkeypatch, root, task, found):
    monkeypatch.setattr(plugins, "_STEADY_SECONDS", 0)
    node = FakeNode(tmp_path)
    node.pod(PLUGIN_UID).container("plugin").set_pids(50)
    node.process(50, "csi-driver", **task)
    put(tmp_path / "proc/50/mountinfo", f"9 1 254:1 {root} /csi rw - ext4 /dev/vda rw\n")
    halted = plugins.find_halted_plugins(LiveTree(str(tmp_path)))
    assert [(process.state, process.waits_for) for process in halted] == found


@pytest.mark.parametrize(
    ("process", "down", "words"),
    [
        ({"state": "T"}, {}, ["csi-driver (PID 50) is stopped by a signal", "kill -CONT 50"]),
        ({"state": "D", "waitsFor": "NFS", "function": "rpc_wait"}, {}, ["an NFS server, in rpc_wait", "is no use"]),
        ({"state": "T", "podUID": "another"}, {}, ["Suspect that plugin"]),
        (None, {PLUGIN: "its container csi is in CrashLoopBackOff"}, ["CrashLoopBackOff", "why plugin-k2x7p"]),
    ],
)
def test_a_csi_plugins_own_trouble_is_told(scene, process, down, words):
    nothing_left(scene, (volume(scene), "ext4", "/dev/sdb"))
    ended(scene, facts={"drivers": [{"volume": "pvc-1", "name": "d", "pod": PLUGIN}], "pluginsDown": down})
    if process:
        scene.answer("plugins", [{"pid": 50, "command": "csi-driver", "podUID": PLUGIN_UID} | process])
    diagnosis = expect(scene, "VolumeUnmount", *words, verdict="Unsafe")
    assert actions(diagnosis) == [] and "plugin-k2x7p" not in diagnosis["summary"]


@pytest.mark.parametrize("witness", ["the log", "the claim"])
def test_a_dra_driver_is_named(scene, witness):
    nothing_left(scene, cgroup=True)
    ended(scene, spec={"resourceClaims": [{"name": "gpu", "resourceClaimName": "gpu-0"}]})
    if witness == "the log":
        error = "plugin name gpu.example.com not found in the list of registered DRA plugins"
        logged(scene, kubelet=[f"failed to get gRPC client for driver gpu.example.com: {error}"])
    else:
        claim = {"apiVersion": "resource.k8s.io/v1", "kind": "ResourceClaim"}
        status = {"allocation": {"devices": {"results": [{"driver": "gpu.example.com"}]}}}
        scene.save("claims.json", claim | {"metadata": {"name": "gpu-0", "namespace": "shop"}, "status": status})
    assert expect(scene, "DeviceUnprepare", "DRA driver gpu.example.com")["forceDelete"] != "Safe"


# Volumes


def test_the_command_moves_the_files_out_of_an_unmounted_mount_point(scene, tmp_path):
    folder = tmp_path / "kubelet" / volume(scene).removeprefix("/var/lib/kubelet/")
    put(folder / "table.db", "rows")
    nothing_left(scene, cgroup=True)
    ended(scene, unmount_error(f"remove {folder}: directory not empty"), status=DONE)
    diagnosis = expect(scene, "VolumeUnmount", "files lie in its mount point", verdict="Unknown")
    subprocess.run(shlex.split(re.search("-m -- (.*?)`", diagnosis["nextStep"])[1]), check=True)
    [rescued] = tmp_path.glob("kubelet/rescued-pvc-1.*/mount/table.db")
    assert (rescued.read_text(), list(folder.iterdir()), actions(diagnosis)) == ("rows", [], [])


def test_another_pods_folder_is_never_moved(scene):
    nothing_left(scene, cgroup=True)
    ended(scene, unmount_error(f"remove {volume(scene).replace(scene.uid, PLUGIN_UID)}: directory not empty"))
    assert "mv " not in expect(scene, "VolumeUnmount")["nextStep"]


@pytest.mark.parametrize(
    ("error", "is_mounted", "words", "offered"),
    [
        ("rpc error: code = NotFound desc = volume not mounted", False, "Unmounting is no use", []),
        ("remove FOLDER: device or resource busy", False, "another mount namespace", []),
        ("umount: FOLDER: target is busy", False, "keeps it busy", []),
        ("unlinkat FOLDER/a: operation not permitted", False, "chattr", []),
        ("stat FOLDER: transport endpoint is not connected", True, "the mount is dead", ["Unmount"]),
        ("stat FOLDER: input/output error", True, "returns I/O errors", ["Unmount"]),
        ("rpc error: code = Aborted desc = an operation with the given Volume ID 1 already exists", True, "earlier call", []),
        ("rpc error: code = NotFound desc = no such disk", True, "no longer knows the volume", []),
    ],
)  # fmt: skip
def test_an_unmounts_error_has_its_own_step(scene, error, is_mounted, words, offered):
    nothing_left(scene, *[(volume(scene), "ext4", "/dev/sdb")] * is_mounted)
    ended(scene, unmount_error(error.replace("FOLDER", volume(scene))))
    scene.answer("holders", {"finished": True}, scene.uid)
    assert actions(expect(scene, "VolumeUnmount", words)) == offered


@pytest.mark.parametrize(
    ("sysfs", "kernel", "words"),
    [
        ("Gone sdb", [], "its device /dev/mapper/data is no longer attached"),
        ("Works dm-3 sdb", ["I/O error, dev sdb, sector 2048 op 0x1:(WRITE)"], "/dev/mapper/data returns errors"),
        ("Works dm-3 sdb", ["I/O error, dev sdc, sector 2048 op 0x1:(WRITE)"], "fails to unmount"),
    ],
)
def test_the_device_under_a_mount(scene, sysfs, kernel, words):
    nothing_left(scene, (volume(scene), "ext4", "/dev/mapper/data"))
    put(scene.folder / "1/sys/mount-devices/0:50", sysfs)
    ended(scene, unmount_error("rpc error: code = Internal desc = exit status 32"))
    logged(scene, kernel)
    expect(scene, "VolumeUnmount", words, verdict="Unsafe")


@pytest.mark.parametrize(("state", "fault"), [("running", None), ("offline", "Offline"), (None, "Gone")])
def test_sysfs_tells_a_disk_that_is_gone_or_offline(tmp_path, state, fault):
    put(tmp_path / "sys/class/block/vda/dev", "254:0\n")
    if state:
        put(tmp_path / "sys/dev/block/8:17/uevent", "DEVNAME=sdb1\n")
        put(tmp_path / "sys/class/block/sdb1/partition", "1\n")
        put(tmp_path / "sys/class/block/sdb/device/state", f"{state}\n")
    mount = Mount("/data", "ext4", "/dev/sdb1", "8:17", "/")
    assert MountDevices(LiveTree(str(tmp_path))).with_disks(mount).fault == fault


@pytest.mark.parametrize("kernel", [[], ["nfs: server 192.0.2.7 not responding, still trying"]])
def test_no_unmount_is_forced_without_evidence_that_the_server_is_dead(scene, kernel):
    nothing_left(scene, (f"/var/lib/kubelet/pods/{scene.uid}/volumes/kubernetes.io~nfs/data", "nfs4", "192.0.2.7:/a"))
    ended(scene)
    scene.answer("holders", {"finished": True}, scene.uid)
    logged(scene, kernel)
    assert actions(expect(scene, "VolumeUnmount", "192.0.2.7")) == ["Unmount"] * len(kernel)
