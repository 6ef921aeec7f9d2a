"""Makes each cause really happen, and checks podthaw's answer. Where a next step is a command, it is run."""

import json
import re
import time

import pytest

from podthaw.api.kinds import NODE_USAGE, POD
from tests.support.kube import dig, throughout, until
from tests.support.metrics import metric
from tests.support.real_node import FILES

WORK = "/test/workloads"
UNMOUNT_BACKOFF_SECONDS = 122  # the kubelet's longest wait between two tries
IDLE, WRITE = [WORK, "idle"], [WORK, "write", "/data/file"]


def assert_freed_unaided(node, pod):
    until(lambda: not node.kube.find(pod), 90, "the pod is gone")
    assert not dig(node.kube.record(pod), "status.actions")


def test_a_frozen_pod_is_released_within_15_seconds(node, kube):
    node.configure(intervals={})
    pod = node.start("frozen", "sleep 1000 & sleep 1000 & wait")
    cgroup, pids = node.cgroup(pod), node.pids(pod)
    node.freeze(cgroup)
    kube.delete_pod(pod)
    if node.v2:
        return assert_freed_unaided(node, pod)
    until(lambda: kube.record(pod))
    appeared = time.monotonic()
    status = node.diagnosed(pod, "Frozen")
    until(lambda: not kube.find(pod))
    seconds = time.monotonic() - appeared
    record = kube.record_with(pod, "status.phase", "Resolved")
    print(
        f"gone {seconds:.1f} s after the StuckPod appeared\n{kube.kubectl('get', 'stuckpod', record['metadata']['name'])}"
    )
    print(kube.cli("why", "-n", node.namespace, "frozen").stdout)
    assert seconds < 15
    assert cgroup.endswith(status["diagnosis"]["blocker"]) and f"PID {pids[0]}" in status["diagnosis"]["summary"]
    assert set(pids) <= {task["pid"] for task in record["status"]["evidence"]["tasks"]}
    assert [(a["action"], a["outcome"]) for a in record["status"]["actions"]] == [("KillAndThaw", "Succeeded")]
    assert {"StuckTerminating", "KillAndThawSucceeded"} <= {event["reason"] for event in kube.events(pod)}
    return None


def test_a_dry_run_leaves_a_frozen_pod_and_says_what_it_would_do(node, kube):
    if node.v2:
        pytest.skip("on v2 a frozen pod dies by itself")
    node.configure(mode="DryRun")
    pod = node.start("frozen", IDLE)
    node.freeze(node.cgroup(pod))
    kube.delete_pod(pod)
    status = kube.record_with(pod, "status.actions.0.outcome", "DryRun")["status"]
    assert re.fullmatch(r"Would kill \d+ processes and thaw /.*pod.*\.", status["actions"][0]["detail"])
    throughout(lambda: kube.find(pod), 20)
    print(kube.kubectl("get", "pods", "-n", node.namespace), kube.cli("why", "-n", node.namespace).stdout)
    assert len(kube.record(pod)["status"]["actions"]) == 1
    node.record("frozen")
    node.by_hand(status)
    until(lambda: not kube.find(pod))


def test_a_frozen_child_cgroup_beside_a_task_that_forks(node, kube):
    node.configure(mode="Off")
    pod = node.start("nested", "sleep 1000 & while :; do sleep 0.2; done")
    child = node.container_cgroup(pod) + "/outer/inner"
    sleeper = node.sh("pgrep -nfx 'sleep 1000'")
    node.sh(f"mkdir -p {child}; echo {sleeper} > {child}/cgroup.procs")
    node.freeze(child)
    node.freeze(child.removesuffix("/inner"))
    kube.delete_pod(pod)
    if node.v2:
        node.configure()
        return assert_freed_unaided(node, pod)
    assert node.diagnosed(pod, "Frozen")["diagnosis"]["blocker"].endswith("/outer")
    node.record("frozen-child")
    node.configure()
    until(lambda: not kube.find(pod), 120)
    assert (
        "/outer/inner"
        in kube.record_with(pod, "status.actions.0.outcome", "Succeeded")["status"]["actions"][0]["detail"]
    )
    return None


def frozen_filesystem(lab, name):
    pod = lab.start(name, WRITE, volume=lab.block_device())
    pid = lab.pids(pod)[0]
    lab.sh("fsfreeze --freeze /mnt/disk", "fsfreeze --unfreeze /mnt/disk")
    lab.await_blocked(pid, "percpu_rwsem_wait")
    return pod, pid


def test_a_cgroup_stuck_in_freezing(lab, kube):
    lab.configure(mode="Off")
    pod, pid = frozen_filesystem(lab, "freezing")
    lab.freeze(lab.cgroup(pod))
    kube.delete_pod(pod)
    diagnosis = lab.diagnosed(pod, "Freezing")["diagnosis"]
    assert f"held up by workloads (PID {pid})" in diagnosis["summary"] and "BlockedIO" in diagnosis["otherCauses"]
    lab.record("freezing")
    lab.configure()
    action = kube.record_with(pod, "status.actions.0.outcome", "Failed", 120)["status"]["actions"][0]
    assert "thawed" in action["detail"] and f"still there: PID {pid}" in action["detail"]
    lab.by_hand(lab.diagnosed(pod, "BlockedIO"))
    until(lambda: not kube.find(pod), 180)


def blocked_by(lab, pod, blocker, named, recording):
    lab.kube.delete_pod(pod)
    status = lab.diagnosed(pod, "BlockedIO")
    assert (status["diagnosis"]["blocker"], status["diagnosis"]["forceDelete"]) == (blocker, "Unsafe")
    assert named in status["diagnosis"]["summary"] and status["evidence"]["tasks"][0]["stack"]
    lab.record(recording)


def test_fsfreeze(lab):
    pod, _ = frozen_filesystem(lab, "fsfreeze")
    blocked_by(lab, pod, "FrozenFilesystem", "/mnt/disk", "fsfreeze")
    lab.release(pod, "UnfreezeFilesystem")


@pytest.mark.parametrize("freezes", [False, True])
def test_a_suspended_block_device(lab, freezes):
    pod = lab.start("suspended", WRITE, volume=lab.block_device())
    lab.sh(f"dmsetup suspend {'' if freezes else '--nolockfs --noflush'} podthaw-test", "dmsetup resume podthaw-test")
    lab.await_blocked(lab.pids(pod)[0], "percpu_rwsem_wait" if freezes else "fsync")
    blocked_by(lab, pod, "BlockDevice", "podthaw-test", "suspended-and-frozen" if freezes else "suspended-device")
    lab.release(pod, "ResumeDevice")


def test_a_hung_fuse_server(lab):
    pod = lab.start("fuse", ["cat", "/data/file"], volume=lab.hung_fuse("read"))
    blocked_by(lab, pod, "FUSE", "/mnt/fuse", "fuse")
    assert lab.release(pod, "AbortFuse")["status"]["reach"] == {}


def test_a_dead_nfs_server_groups_its_pods(lab, kube):
    volume = lab.nfs_export()
    pods = [lab.start(name, [WORK, "write", f"/data/{name}"], volume=volume) for name in ("nfs-a", "nfs-b")]
    until(lambda: lab.sh("cat /srv/export/nfs-[ab]", check=False) == "xx", 150)
    lab.cut_off_nfs()
    for pod in pods:
        lab.await_blocked(lab.pids(pod)[0], "nfs")
    kube.delete_pod(pods[0])
    lab.diagnosed(pods[0], "BlockedIO")
    blocked_by(lab, pods[1], "NFS", "127.0.0.1:/", "nfs")
    assert kube.cli("why", "-n", lab.namespace).stdout.startswith("2 pods, BlockedIO: 127.0.0.1")
    lab.assert_only_reported_then_freed(pods[0], lambda *_: lab.clean_up())


def test_a_ptrace_stopped_task(node, kube):
    pod = node.start("traced", "sleep 1000 & wait")
    node.background("tracer", f"{FILES}/workloads trace {node.pids(pod)[-1]}")
    kube.delete_pod(pod)
    status = node.diagnosed(pod, "Traced")
    assert (
        status["diagnosis"]["blocker"] == f"workloads (PID {node.sh('systemctl show -P MainPID podthaw-test-tracer')})"
    )
    assert "of podthaw-test-tracer.service" in status["diagnosis"]["remedies"][0]["summary"]
    node.record("traced")
    node.release(pod, "KillTracer")


def test_a_hung_prestop_hook_is_named_and_left_to_the_kubelet(node, kube):
    node.configure({"stuckAfterSeconds": 1}, killUnkilled=True)
    pod = node.start("prestop", IDLE, grace=45, lifecycle={"preStop": {"exec": {"command": ["sleep", "1000"]}}})
    kube.delete_pod(pod)
    until(lambda: len(node.pids(pod)) == 2)
    node.record("prestop")
    until(lambda: "preStop hook of container app" in kube.cli("why", "-n", node.namespace, "prestop").stdout)
    assert_freed_unaided(node, pod)


def test_a_hung_poststart_hook_is_killed_only_when_opted_in(node, kube):
    pod = node.create("poststart", IDLE, lifecycle={"postStart": {"exec": {"command": ["sleep", "1001"]}}})
    until(lambda: node.sh("pgrep -fx 'sleep 1001'", check=False), 240)
    node.undo.append("pkill -fx 'sleep 1001'")
    kube.delete_pod(pod)
    assert node.diagnosed(pod, "HookRunning")["diagnosis"]["blocker"] == "app/postStart"
    node.record("poststart")
    assert dig(kube.record(pod), "status.conditions.0.reason") == "NotEnabled"
    node.configure(killUnkilled=True)
    kube.record_with(pod, "status.actions.0.outcome", "Succeeded", 120)
    until(lambda: not kube.find(pod), 120)


def test_a_stopped_shim(node, kube):
    pod = node.start("shim", IDLE)
    shim = node.sh(f"ps -o ppid= -p {node.pids(pod)[0]}")
    node.sh(f"kill -STOP {shim}", f"kill -CONT {shim}")
    kube.delete_pod(pod)
    status = node.diagnosed(pod, "NotKilled")
    assert f"(PID {shim}) is stopped" in status["diagnosis"]["summary"] and "actions" not in status
    node.record("stopped-shim")
    node.configure(killUnkilled=True, forceDelete=True)
    kube.record_with(pod, "status.actions.0.outcome", "Succeeded", 120)
    status = node.diagnosed(pod, "Unreaped")
    assert status["diagnosis"]["forceDelete"] == "Unsafe"
    node.record("killed-under-stopped-shim")
    node.sh(f"kill -CONT {shim}")
    until(lambda: not kube.find(pod), 180)
    assert dig(kube.record_with(pod, "status.phase", "Resolved"), "status.conditions.0.reason") == "PodGone"


def test_a_busy_volume(node, kube):
    node.configure(forceDelete=True)
    pod = node.start("volume", IDLE, volume={"emptyDir": {"medium": "Memory"}})
    mount = f"/var/lib/kubelet/pods/{pod['metadata']['uid']}/volumes/kubernetes.io~empty-dir/data"
    node.background("holder", f"--working-directory={mount} sleep 1000")
    kube.delete_pod(pod)
    holder = f"sleep (PID {node.sh('systemctl show -P MainPID podthaw-test-holder')}) of podthaw-test-holder.service"
    node.diagnosed(pod, "VolumeUnmount", words="target is busy")
    diagnosis = node.diagnosed(pod, "VolumeUnmount", words=holder)[
        "diagnosis"
    ]  # on a starved node a search can run out
    assert (diagnosis["blocker"], diagnosis["forceDelete"]) == (mount, "Unsafe")
    node.record("held-volume")
    node.configure()
    node.release(pod, "KillHolder", backoff=UNMOUNT_BACKOFF_SECONDS)


def test_a_finalizer_is_removed_only_when_allow_listed(node, kube):
    pod = node.start("finalizer", IDLE, metadata={"finalizers": ["example.com/backup"]})
    kube.delete_pod(pod)
    node.diagnosed(pod, "Finalizer")
    assert "actions" not in kube.record_with(pod, "status.diagnosis.forceDelete", "Safe")["status"]
    node.record("finalizer")
    node.configure(removableFinalizers=["example.com/backup"])
    until(lambda: not kube.find(pod), 120)
    kube.record_with(pod, "status.actions.0.outcome", "Succeeded")


def test_a_stopped_kubelet_its_orphans_and_a_pod_that_shuts_down_after_it_returns(own_shell, kube):
    node = own_shell
    node.configure(killUnkilled=True, forceDelete=True)
    slow = node.create("slow", "trap 'sleep 20; touch /test/clean; exit' TERM; sleep 1000 & wait", grace=30)
    slow, forced = node.running(slow), node.start("forced", IDLE)
    node.sh(f"rm -f {FILES}/clean; systemctl stop kubelet", "systemctl start kubelet")
    kube.delete_pod(slow)
    kube.delete_pod(forced, grace=0)
    assert node.diagnosed(slow, "NodeUnreachable", 150)["diagnosis"]["forceDelete"] == "Unsafe"
    orphan = kube.record_with(forced, "status.diagnosis.forceDelete", "Unsafe")
    assert (orphan["status"]["phase"], orphan["spec"]["podName"]) == ("Orphaned", "forced")
    assert kube.get(NODE_USAGE, node.name)["status"]["orphans"][0]["podUID"] == forced["metadata"]["uid"]
    assert metric(node.metrics(), "podthaw_node_orphaned_pods") == 1
    node.record("stopped-kubelet", through_kubelet=False)
    throughout(lambda: kube.find(slow), 20)  # by now the deletion is more than twice the grace period old
    node.clean_up()
    assert_freed_unaided(node, slow)
    assert node.sh(f"ls {FILES}/clean")
    kube.record_with(forced, "status.phase", "Resolved", 120)


def test_a_static_pod_outlives_its_mirror_even_when_frozen(node, kube):
    node.configure(killUnkilled=True, forceDelete=True)
    folder = node.sh("ls -d /etc/static-pods /etc/kubernetes/manifests 2>/dev/null | head -1")
    spec = {
        "terminationGracePeriodSeconds": 1,
        "containers": [{"name": "app", "image": node.image, "command": ["sleep", "1002"]}],
    }
    manifest = json.dumps(POD.document({"name": "static", "namespace": node.namespace}, spec=spec))
    node.run("sh", "-c", f"cat > {folder}/static.yaml", stdin=manifest.encode())
    node.undo.append(f"rm {folder}/static.yaml")
    mirror = node.running(until(lambda: kube.get(POD, f"static-{node.name}", node.namespace), 120))
    until(lambda: dig(kube.usage(mirror), "containers.0.name") == "app")
    pid = node.sh("pgrep -fx 'sleep 1002'")
    ask = f"cri.sandboxes_of('/proc/1/root/run/containerd/containerd.sock', 60, '{mirror['metadata']['annotations']['kubernetes.io/config.hash']}')"
    assert "'file'" in node.in_sidecar("python", "-c", f"from podthaw.node import cri; print({ask})")
    node.freeze(node.cgroup({"metadata": {"uid": mirror["metadata"]["annotations"]["kubernetes.io/config.hash"]}}))
    kube.merge(POD, mirror["metadata"]["name"], node.namespace, {"metadata": {"finalizers": ["example.com/hold"]}})
    kube.delete_pod(mirror)
    kube.record_with(mirror, "status.conditions.0.reason", "MirrorPod")
    throughout(lambda: "actions" not in kube.record(mirror)["status"], 30)
    assert node.sh("pgrep -fx 'sleep 1002'") == pid and "ShdPnd:\t0000000000000000" in node.sh(
        f"cat /proc/{pid}/status"
    )


def test_twenty_wedged_pods_do_not_slow_the_sidecar_or_keep_it_from_ending(lab, kube):
    volume = lab.block_device()
    busy = lab.start("busy", [WORK, "spin"], resources={"limits": {"cpu": "100m"}})
    wedged = [lab.create(f"wedged-{n}", [WORK, "write", f"/data/{n}", "3000000"], volume=volume) for n in range(20)]
    for pod in (busy, *wedged):
        lab.running(pod)
    lab.sh("fsfreeze --freeze /mnt/disk; sleep 4", "fsfreeze --unfreeze /mnt/disk")
    for pod in wedged:
        kube.delete_pod(pod)
    for pod in wedged:
        kube.record_with(pod, "status.diagnosis.cause", "BlockedIO", 240)
    began, before = time.monotonic(), lab.metrics()
    time.sleep(60)
    seconds, after = time.monotonic() - began, lab.metrics()

    def growth(name, **labels):
        return metric(after, name, **labels) - metric(before, name, **labels)

    pid = lab.sidecar_pid()
    threads = int(lab.sh(f"ls /proc/{pid}/task | wc -l"))
    print(f"{growth('podthaw_sidecar_ticks_total'):.0f} ticks in {seconds:.0f} s, {threads} threads")
    assert growth("podthaw_sidecar_ticks_total") == pytest.approx(seconds, abs=3) and threads < 64
    assert growth("podthaw_pod_cpu_usage_seconds_total", pod="busy") == pytest.approx(0.1 * seconds, rel=0.15)
    kube.delete_pod(lab.sidecar())
    until(lambda: not lab.sh(f"ls -d /proc/{pid}", check=False), 60, "the sidecar has ended")
    lab.clean_up()
    lab.install()


def test_kill_spares_the_sandbox_of_a_pod_with_many_threads(node, kube):
    pod = node.start("many", [WORK, "threads", "50"])
    shim = node.sh(f"ps -o ppid= -p {node.pids(pod)[0]}")
    pause = node.sh(f"pgrep -x -P {shim} pause")
    node.sh(f"kill -STOP {shim}", f"kill -CONT {shim}")
    node.configure(killUnkilled=True)
    kube.delete_pod(pod)
    status = kube.record_with(pod, "status.actions.0.outcome", "Succeeded", 120)["status"]
    assert status["actions"][0]["detail"].startswith("Killed 1 process;") and node.sh(f"ps -o state= -p {pause}") == "S"


def test_a_killed_init_of_a_nested_pid_namespace_does_not_end_the_grace_period(node, kube):
    if node.v2:
        pytest.skip("only on v1 does a frozen task outlive SIGKILL")
    node.configure({"stuckAfterSeconds": 1})
    pod = node.start("nest", [WORK, "nest"], grace=60, securityContext={"capabilities": {"add": ["SYS_ADMIN"]}})
    nested, child = node.sh("pgrep -x nested"), node.container_cgroup(pod) + "/job"
    node.sh(f"mkdir {child}; echo {nested} > {child}/cgroup.procs")
    node.freeze(child)
    node.sh(f"kill -KILL {nested}")
    kube.delete_pod(pod)
    node.record("nested-pid-namespace")
    [item] = json.loads(node.in_sidecar("podthaw", "why", "--local", "-o", "json", pod["metadata"]["uid"]))["items"]
    tasks = {task["command"]: task for task in item["status"]["evidence"]["tasks"]}
    assert (
        tasks["nested"]["killPending"]
        and "containerInit" not in tasks["nested"]
        and tasks["workloads"]["containerInit"]
    )
    assert "killDelivered" not in item["status"]["evidence"]


def test_a_volume_that_only_the_kubelets_own_mount_namespace_holds(lab, kube):
    override = "/etc/systemd/system/kubelet.service.d"
    restart = "systemctl daemon-reload; systemctl restart kubelet"
    lab.sh(
        f"mkdir -p {override}; printf '[Service]\\nMountFlags=slave\\n' > {override}/own.conf; {restart}",
        f"rm -r {override}; {restart}",
    )
    lab.configure(forceDelete=True)
    pod = lab.start("own-mounts", IDLE, volume={"emptyDir": {"medium": "Memory"}})
    mount = f"/var/lib/kubelet/pods/{pod['metadata']['uid']}/volumes/kubernetes.io~empty-dir/data"
    assert not lab.sh(f"grep {mount} /proc/1/mountinfo", check=False)
    lab.background("holder", f"nsenter -m -t {lab.sh('pgrep -x kubelet')} sh -c 'cd {mount}; exec sleep 1000'")
    kube.delete_pod(pod)
    diagnosis = lab.diagnosed(pod, "VolumeUnmount")["diagnosis"]
    assert (diagnosis["blocker"], diagnosis["forceDelete"]) == (mount, "Unsafe")
    lab.record("kubelet-mounts")
    lab.configure()
    lab.release(pod, "KillHolder", backoff=UNMOUNT_BACKOFF_SECONDS)


def test_500_zombies_on_a_starved_node_are_counted_and_blind_no_other_pod(node, kube):
    noisy = node.start("zombies", [WORK, "zombies", "515"])
    pod = node.start("held", IDLE, metadata={"finalizers": ["example.com/backup"]})
    for number in range(4):  # each weighs as much as a pod that requests 100m
        node.background(f"burn-{number}", f"-p Slice=kubepods-burstable.slice -p CPUWeight=4 {FILES}/workloads spin")
    # So does the sidecar. Its own request is meant for a real CPU, and buys too little of an emulated one to answer in time.
    file, weight = ("cpu.weight", 4) if node.v2 else ("cpu.shares", 40)
    own = f"{node.cgroup(node.sidecar(), 'cpu')}/{file}"
    node.sh(f"echo {weight} > {own}", f"echo {node.sh(f'cat {own}')} > {own}")
    kube.delete_pod(pod)
    assert kube.record_with(pod, "status.diagnosis.forceDelete", "Safe", 240)["status"]["evidence"]["complete"]
    assert until(lambda: dig(kube.usage(noisy), "tasks.zombie"), 120) == 515
    print(kube.cli("status", status=(0, 1)).stdout)


def test_a_process_with_several_threads_that_hangs_while_exiting(lab, kube):
    pod = lab.start("linger", [WORK, "linger", "/data/file"], volume=lab.hung_fuse("flush"))
    kube.delete_pod(pod)
    status = lab.diagnosed(pod, "BlockedIO", words="A FUSE server (Hung on /mnt/fuse)")
    exiting = [task for task in status["evidence"]["tasks"] if "do_exit" in task.get("stack", ())]
    assert exiting and exiting[0]["tid"] != exiting[0]["pid"] and lab.causes_seen(pod) == {"BlockedIO"}
    lab.record("last-thread")
    lab.sh("umount /sys/fs/fuse/connections", "systemctl start sys-fs-fuse-connections.mount")  # as on some nodes
    lab.release(pod, "AbortFuse")


def test_a_killed_task_that_its_quota_starves(lab, kube):
    if not lab.v2:
        pytest.skip("sets cpu.max")
    pod = lab.start("starved", [WORK, "hold", "2200"])
    cgroup = lab.container_cgroup(pod)
    until(lambda: int(lab.sh(f"cat {cgroup}/memory.current")) > 2200 << 20, 180)
    lab.sh(f"echo '1000 1000000' > {cgroup}/cpu.max", f"echo max > {cgroup}/cpu.max")
    kube.delete_pod(pod)
    lab.diagnosed(pod, "Starved", words="CPU quota")
    lab.record("starved")
    lab.release(pod, "LiftLimits")


def test_a_core_dump_whose_helper_hangs(lab, kube):
    lab.hung_fuse("read")
    pattern = "/proc/sys/kernel/core_pattern"
    before = lab.sh(f"cat {pattern}")
    lab.sh(f"echo '|/mnt/fuse/helper' > {pattern}", f"echo '{before}' > {pattern}")
    pod = lab.start("dumping", [WORK, "crash"])
    kube.delete_pod(pod)
    status = lab.diagnosed(pod, "CoreDump", words="SIGKILL has not ended it")
    assert "kernel.core_pattern" in status["diagnosis"]["nextStep"] and lab.causes_seen(pod) == {"CoreDump"}
    lab.record("core-dump")
    lab.assert_only_reported_then_freed(pod, lambda _: lab.clean_up())
