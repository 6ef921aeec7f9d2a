"""Remedies on a real node, beyond those that end the tests of their causes."""

import json

from podthaw.api.kinds import RELEASE
from tests.support.kube import dig, throughout, until
from tests.support.real_node import FILES, ON_CALL

IDLE = ["/test/workloads", "idle"]


def test_a_stopped_shim_is_resumed(node, kube):
    pod = node.start("shim", IDLE)
    shim = node.sh(f"ps -o ppid= -p {node.pids(pod)[0]}")
    node.sh(f"kill -STOP {shim}", f"kill -CONT {shim}")
    kube.delete_pod(pod)
    node.diagnosed(pod, "NotKilled")
    assert node.release(pod, "ResumeProcess")["spec"]["target"] == shim


def test_a_hung_poststart_hook_is_killed_and_its_application_gets_sigterm(node, kube):
    node.sh(f"rm -f {FILES}/got-sigterm")
    hook = {"postStart": {"exec": {"command": ["sh", "-c", "sleep 1001; true"]}}}
    pod = node.create("hooked", "trap 'touch /test/got-sigterm; exit' TERM; sleep 1000 & wait", 5, lifecycle=hook)
    until(lambda: node.sh("pgrep -fx 'sleep 1001'", check=False), 240)
    node.undo.append("pkill -fx 'sleep 1001'")
    kube.delete_pod(pod)
    node.diagnosed(pod, "HookRunning")
    assert node.release(pod, "KillHook")["status"]["detail"].startswith("Killed 2 processes of the postStart hook")
    assert node.sh(f"ls {FILES}/got-sigterm")


def test_a_finalizer(node, kube):
    pod = node.start("held", IDLE, metadata={"finalizers": ["example.com/backup"]})
    kube.delete_pod(pod)
    kube.record_with(pod, "status.diagnosis.remedies.0.action", "RemoveFinalizers", 180)
    node.release(pod, "RemoveFinalizers")


def test_orphans_are_killed_and_then_the_kubelet_is_brought_back(own_shell, kube):
    node = own_shell
    forced, waiting = map(node.running, [node.create(name, IDLE) for name in ("forced", "waiting")])
    [pid] = node.pids(forced)
    node.sh("systemctl stop kubelet", "systemctl start kubelet")
    kube.delete_pod(forced, grace=0)
    kube.delete_pod(waiting)
    kube.record_with(forced, "status.diagnosis.remedies.0.action", "KillOrphans")
    print(kube.cli("why", "-n", node.namespace, "forced").stdout)
    node.release(forced, "KillOrphans")
    assert not node.sh(f"ls -d /proc/{pid}", check=False) and node.pids(waiting)
    node.diagnosed(waiting, "NodeUnreachable", 150, "has no kubelet process")
    node.release(waiting, "RestartService", backoff=30)  # for the kubelet's own start


def test_a_fuse_connection_that_a_running_pod_shares(lab, kube):
    assert "Unsupported value" in kube.kubectl(
        "patch", "podthawconfig", "default", "--type=merge", "-p", '{"spec": {"remediation": {"automatic": ["AbortFuse"]}}}', check=False
    ).stderr  # fmt: skip
    lab.configure(
        killUnkilled=True, forceDelete=True, automatic=["ResumeProcess", "LiftLimits", "KillHook", "RemoveSandbox"]
    )
    volume, read = lab.hung_fuse("read"), ["cat", "/data/file"]
    first, second, _ = map(
        lab.running, [lab.create(n, c, volume=volume) for n, c in (("a", read), ("b", read), ("web", IDLE))]
    )
    for pod in (first, second):
        kube.delete_pod(pod)
    lab.diagnosed(second, "BlockedIO")
    [remedy] = lab.diagnosed(first, "BlockedIO")["diagnosis"]["remedies"]
    assert remedy["affects"] == [f"{lab.namespace}/b", f"{lab.namespace}/web"]
    lab.record("fuse-shared")
    throughout(lambda: "actions" not in kube.record(first)["status"], 15)

    spec = {"podUID": first["metadata"]["uid"], "action": "AbortFuse", "requestedBy": ON_CALL}
    spec |= {"stuckPod": kube.record(first)["metadata"]["name"], "reach": {"affects": remedy["affects"][:1]}}
    kube.kubectl(
        "apply", f"--as={ON_CALL}", "-f-", stdin=json.dumps(RELEASE.document({"name": lab.namespace}, spec=spec))
    )
    until(lambda: dig(kube.get(RELEASE, lab.namespace), "status.phase") == "Refused")
    assert "1 pod more than was approved" in kube.get(RELEASE, lab.namespace)["status"]["detail"]
    assert "Would abort" in kube.cli("release", "a", "-n", lab.namespace, "--dry-run").stdout and kube.find(first)
    lab.release(first, "AbortFuse")
    assert not kube.find(second) and "actions" not in kube.record(second)["status"]
    print(kube.kubectl("get", "podreleases"))


def test_a_sandbox_that_nobody_stops_is_removed_through_the_runtime(lab, kube):
    pod = lab.start("sandbox", IDLE, grace=1)
    sandbox = lab.sh(f"pgrep -x pause -P $(ps -o ppid= -p {lab.pids(pod)[0]} | xargs)")
    # Until the node turns not Ready, a kubelet that gets next to no CPU looks like a runtime that does not finish.
    quota = "systemctl set-property --runtime kubelet CPUQuotaPeriodSec=1s CPUQuota="
    lab.sh(f"{quota}0.1%; sleep 1; kill -9 {lab.pids(pod)[0]}", quota)
    kube.delete_pod(pod)
    kube.record_with(pod, "status.diagnosis.remedies.0.action", "RemoveSandbox")
    result = kube.cli("release", "sandbox", "-n", lab.namespace, "--yes", "--timeout=25", status=1)
    print(result.stdout)
    assert "Stopped and removed the sandbox" in result.stdout and not lab.sh(f"ls -d /proc/{sandbox}", check=False)
    lab.clean_up()
    until(lambda: not kube.find(pod), 120)


def test_a_restart_is_refused_where_containers_would_die_with_it_and_ends_a_runtime_that_ignores_sigterm(lab, kube):
    folder, reload = "/etc/systemd/system/containerd.service.d", "systemctl daemon-reload"

    def override(setting):
        lab.sh(
            f"mkdir -p {folder}; printf '[Service]\\n{setting}\\n' > {folder}/test.conf; {reload}",
            f"rm -rf {folder}; {reload}",
        )

    pod = lab.start("app", IDLE)
    override("KillMode=control-group")
    lab.sh("pkill -STOP -x containerd", "pkill -CONT -x containerd")
    kube.delete_pod(pod)
    lab.diagnosed(pod, "RuntimeDown")
    refused = kube.cli("release", "app", "-n", lab.namespace, "--action=RestartService", "--yes", status=1).stdout
    print(refused)
    assert "would kill running containers" in refused
    override("KillSignal=SIGURG")  # which a Go program ignores
    release = lab.release(pod, "RestartService", first="ResumeProcess", backoff=30)
    assert "had to be killed" in release["status"]["detail"]


def test_a_stale_mount_of_a_dead_nfs_server_is_unmounted_by_force(lab, kube):
    pod = lab.start("nfs", IDLE, volume=lab.nfs_export())
    mount = f"/var/lib/kubelet/pods/{pod['metadata']['uid']}/volumes/kubernetes.io~nfs/data"
    lab.sh(f"touch {mount}/changed")  # so that its attributes are soon out of date, and a look at it has to ask
    lab.cut_off_nfs()
    lab.sh("sleep 62")
    kube.delete_pod(pod)
    status = lab.diagnosed(pod, "VolumeUnmount", words="its server 127.0.0.1 does not answer")
    print(status["evidence"])
    lab.record("nfs-still-mounted")
    lab.release(pod, "Unmount")
