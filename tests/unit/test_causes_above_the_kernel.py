"""The runtime, the kubelet, storage, the network and admission, in shapes that the lab cannot all produce."""

import json

import pytest

from tests.support.fake_node import container_id, put

SANDBOX = "5a" * 32
DONE = {"phase": "Succeeded"}
TIMEOUT = 'error killing pod: failed to "KillPodSandbox" for "u" with KillPodSandboxError: "rpc error: code = DeadlineExceeded desc = context deadline exceeded"'
CNI = (
    f'error killing pod: failed to "KillPodSandbox" for "{"0" * 36}" with KillPodSandboxError: "rpc error: code = Unknown desc = '
    f'failed to destroy network for sandbox \\"{SANDBOX}\\": {"and then " * 150}plugin type=\\"calico\\" failed (delete): connection is unauthorized"'
)


def waiting(reason="ContainerCreating", name="app"):
    return {"name": name, "state": {"waiting": {"reason": reason}}}


def nothing_left(scene, *mounts, cgroup=False):
    for _, node, pod, _ in scene.samples():
        node.set_mounts(*mounts)
        cgroup or pod.remove()


def only_the_sandbox(scene, *mounts):
    for _, node, pod, _ in scene.samples():
        pod.container("sandbox").set_pids(6)
        node.process(6, "pause", ppid=3)
        node.set_mounts(*mounts)


def running(scene, each=lambda node: None, **task):
    for _, node, _, app in scene.samples():
        app.set_pids(7)
        node.process(7, ppid=3, **task)
        node.process(3, "containerd-shim")
        each(node)
    scene.save("pods.json", scene.pod(overdue=300))


def expect(scene, cause, *words, verdict=None):
    diagnosis = scene.diagnosis()
    text = " ".join(diagnosis[key] for key in ("summary", "nextStep", "forceDeleteReason"))
    text += "".join(f" {remedy.get('byHand')}" for remedy in diagnosis.get("remedies", ()))
    assert (diagnosis["cause"], [word for word in words if word not in text]) == (cause, []), diagnosis
    assert verdict in (None, diagnosis["forceDelete"]), diagnosis
    return diagnosis


@pytest.mark.parametrize(
    "message", ["PLEG is not healthy: pleg was last seen active 3m7s ago", "container runtime is down"]
)
def test_a_nodes_condition_blames_the_runtime_and_not_the_kubelet(scene, message):
    running(scene)
    scene.save("node.json", scene.node("False", "KubeletNotReady", message))
    diagnosis = expect(scene, "RuntimeDown", message, "The kubelet is up", "systemctl restart containerd")
    assert diagnosis["quotes"][0]["source"] == "node" and "NodeUnreachable" not in diagnosis["otherCauses"]


def test_a_kubelet_that_calls_its_node_not_ready_is_not_said_to_be_away(scene):
    nothing_left(scene)
    scene.save("pods.json", scene.pod(overdue=300, running=False))
    scene.save("node.json", scene.node("False", "KubeletNotReady", "node is shutting down"))
    expect(scene, "NodeUnreachable", "is up", "node is shutting down", verdict="Unknown")


@pytest.mark.parametrize(("answers", "cause"), [(False, "RuntimeDown"), (True, "NotKilled")])
def test_a_stopped_containerd_counts_unless_another_one_serves_the_kubelet(scene, answers, cause):
    running(scene, lambda node: node.process(500, "containerd", "T"))
    if answers:
        scene.answer("runtime", {"runtime": {"name": "containerd", "reply": "Answered"}})
    expect(scene, cause, "echo 7 | xargs kill -9" if answers else "kill -CONT 500")


def test_a_runtime_that_k3s_runs_is_not_restarted_as_a_service_of_its_own(scene):
    running(scene)
    down = {"name": "containerd", "reply": "Silent", "socket": "/run/k3s/containerd/containerd.sock", "problem": "late"}
    scene.answer("runtime", {"runtime": down})
    assert "remedies" not in expect(scene, "RuntimeDown")


@pytest.mark.parametrize(
    ("runtime", "pod", "verdict"),
    [
        ({"reply": "Answered"}, {"sandboxes": [{"id": "a", "state": "NotReady"}]}, "Safe"),
        ({"reply": "Answered"}, {"sandboxes": [{"id": "a", "state": "Ready"}]}, "Unknown"),
        ({"reply": "Answered"}, {"containers": [{"id": "a", "state": "Running"}]}, "Unknown"),
        ({"reply": "Silent", "problem": "late"}, {}, "Unknown"),
    ],
)
def test_safe_needs_the_runtime_to_agree(scene, runtime, pod, verdict):
    nothing_left(scene)
    scene.save("pods.json", scene.pod(overdue=300, running=False))
    scene.witnesses()
    scene.answer("runtime", {"runtime": {"name": "cri-o", **runtime}, "pods": {scene.uid: pod}})
    assert scene.diagnosis()["forceDelete"] == verdict


@pytest.mark.parametrize(
    ("reason", "message", "cause", "words"),
    [
        ("FailedKillPod", TIMEOUT, "RuntimeStuck", ["KillPodSandbox", "context deadline exceeded"]),
        ("FailedKillPod", CNI, "NetworkTeardown", ["plugin calico", "connection is unauthorized"]),
        (
            "FailedSync",
            "error determining status: remove netns: unlinkat /var/run/netns/cni-1: device or resource busy",
            "NetworkTeardown",
            ["network namespace is busy"],
        ),
    ],
)
def test_an_error_is_quoted_with_its_reason(scene, reason, message, cause, words):
    nothing_left(scene)
    scene.save("pods.json", scene.pod(overdue=300, running=False, status=DONE))
    scene.save("events.json", scene.event(reason, message))
    diagnosis = expect(scene, cause, *words)
    assert diagnosis["forceDelete"] != "Safe"
    assert (diagnosis["quotes"][0]["text"][-25:], diagnosis["quotes"][0]["at"]) == (message[-25:], scene.ago(10))


def test_a_denied_signal_keeps_its_reason(scene):
    running(scene)
    error = f'error killing pod: [failed to "KillContainer": {"x" * 900}: unable to signal init: permission denied"]'
    scene.save("events.json", scene.event("FailedKillPod", error))
    expect(scene, "NotKilled", "permission denied")


@pytest.mark.parametrize(
    ("event_age", "sandbox_stopped_ago", "grace", "cause"),
    [
        (10, None, 30, "NetworkTeardown"),
        (10, 200, 30, "NetworkTeardown"),
        (210, 200, 30, "Finalizer"),
        (1800, None, 30, "Finalizer"),
        (10, None, 0, "Finalizer"),
    ],
)
def test_a_failure_explains_nothing_once_it_has_ended(scene, event_age, sandbox_stopped_ago, grace, cause):
    nothing_left(scene)
    stopped = {
        "type": "PodReadyToStartContainers",
        "status": "False",
        "lastTransitionTime": scene.ago(sandbox_stopped_ago or 0),
    }
    status = DONE | {"conditions": [stopped] * bool(sandbox_stopped_ago)}
    metadata = {"finalizers": ["example.com/hold"], "deletionGracePeriodSeconds": grace}
    scene.save("pods.json", scene.pod(overdue=300, running=False, status=status, **metadata))
    scene.save("events.json", scene.event("FailedKillPod", CNI, event_age))
    expect(scene, cause, "Force deletion will not remove the pod")


@pytest.mark.parametrize(
    ("cgroup", "dry_run", "cause", "words", "verdict"),
    [
        (True, None, "KubeletStuck", "its empty cgroup /sys/fs/cgroup/kubepods.slice/", "Safe"),
        (False, None, "Unknown", "Suspect an admission webhook", "Safe"),
        (False, {}, "KubeletStuck", "would accept its last delete", "Safe"),
        (
            False,
            {"refusal": 'admission webhook "a.b" denied the request: no'},
            "AdmissionBlocked",
            "a.b refuses",
            "Refused",
        ),
        (True, {"refusal": 'admission webhook "a.b" denied the request: no'}, "KubeletStuck", "cgroup", "Safe"),
        (False, {"refusal": "ValidatingAdmissionPolicy 'p' with binding"}, "AdmissionBlocked", "policy p", "Refused"),
    ],
)
def test_when_only_the_object_is_left(scene, cgroup, dry_run, cause, words, verdict):
    nothing_left(scene, cgroup=cgroup)
    scene.witnesses()
    scene.save("pods.json", scene.pod(overdue=300, running=False, status=DONE))
    put(scene.folder / "facts.json", json.dumps({scene.uid: {"dryRun": dry_run}}))
    expect(scene, cause, words, verdict=verdict)


@pytest.mark.parametrize(
    ("reason", "message", "words"),
    [
        ("Pulling", 'Pulling image "app:1"', "still pulling"),
        ("Failed", 'Failed to pull image "app:1": not found', "cannot be pulled"),
        (
            "FailedMount",
            "Unable to attach or mount volumes: unmounted volumes=[data]: timed out",
            "waited for a volume",
        ),
        ("FailedCreatePodSandBox", "no addresses left", "its sandbox"),
    ],
)
def test_a_pod_that_never_started_says_for_what_it_waited(scene, reason, message, words):
    only_the_sandbox(scene, (f"/var/lib/kubelet/pods/{scene.uid}/volumes/token", "tmpfs", "tmpfs"))
    status = {"phase": "Pending", "containerStatuses": [waiting()]}
    scene.save("pods.json", scene.pod(overdue=300, status=status, finalizers=["example.com/hold"]))
    scene.save("events.json", scene.event(reason, message))
    assert "Finalizer" not in expect(scene, "NeverStarted", words, "not done", verdict="Unsafe").get("otherCauses", ())


@pytest.mark.parametrize(
    ("policy", "cause", "words"),
    [("Always", "NotKilled", "native sidecar proxy was never stopped"), (None, "NeverStarted", "init container proxy")],
)
def test_no_hook_runs_in_a_container_whose_turn_has_not_come(scene, policy, cause, words):
    running(scene)
    init = {
        "name": "proxy",
        "containerID": f"containerd://{container_id('app')}",
        "state": {"running": {}},
        "started": False,
    }
    status = {"containerStatuses": [waiting("PodInitializing")], "initContainerStatuses": [init]}
    spec, hook = {"initContainers": [{"name": "proxy", "restartPolicy": policy}]}, {"lifecycle": {"postStart": {}}}
    scene.save("pods.json", scene.pod(overdue=300, container=hook, spec=spec, status=status))
    assert "HookRunning" not in expect(scene, cause, words).get("otherCauses", ())


VOLUMES = "/var/lib/kubelet/pods/UID/volumes"


@pytest.mark.parametrize(
    ("path", "kind", "source", "words"),
    [
        (f"{VOLUMES}/kubernetes.io~csi/pvc-1/mount", "ext4", "/dev/nvme1n1", "CSI node plugin"),
        (
            "/var/lib/kubelet/plugins/kubernetes.io/csi/volumeDevices/publish/pvc-1/UID",
            "devtmpfs",
            "udev",
            "raw block volume",
        ),
        (f"{VOLUMES}/kubernetes.io~nfs/data", "nfs4", "192.0.2.7:/export", "Suspect its server 192.0.2.7"),
        ("/var/lib/kubelet/pods/UID/volume-subpaths/data/app/0", "ext4", "/dev/sdb", "probably stale"),
        (f"/run/containerd/task/k8s.io/{container_id('app')}/rootfs", "overlay", "overlay", "the container's rootfs"),
    ],
)
def test_what_is_left_mounted_is_told_apart(scene, path, kind, source, words):
    path = path.replace("UID", scene.uid)
    only_the_sandbox(scene, (path, kind, source)) if kind == "overlay" else nothing_left(scene, (path, kind, source))
    scene.save("pods.json", scene.pod(overdue=300, running=kind == "overlay"))
    assert expect(scene, "VolumeUnmount", words, verdict="Unsafe")["blocker"] == path


@pytest.mark.parametrize(("target", "named"), [(None, True), ("ours", True), ("/mnt/another", False)])
def test_a_hung_umount_names_the_server_unless_it_was_given_another_mount(scene, target, named):
    path = f"/var/lib/kubelet/pods/{scene.uid}/volumes/kubernetes.io~nfs/data"
    for _, node, _, _ in scene.samples():
        node.set_mounts((path, "nfs4", "192.0.2.7:/export"))
        node.process(70, "umount.nfs4", "D", stack=["rpc_wait_bit_killable [sunrpc]"])
        put(node.root / "proc/70/cmdline", f"umount\0{path if target == 'ours' else target}\0" if target else "")
    scene.save("pods.json", scene.pod(overdue=300, running=False))
    assert ("192.0.2.7 does not answer" in expect(scene, "VolumeUnmount")["summary"]) == named


@pytest.mark.parametrize(("namespace", "words"), [("shop", "of the pod shop/backup"), ("ops", "in another namespace")])
def test_a_summary_which_goes_into_an_event_names_no_pod_of_another_namespace(scene, namespace, words):
    path = f"/var/lib/kubelet/pods/{scene.uid}/volumes/x"
    nothing_left(scene, (path, "ext4", "/dev/sdb"))
    holder = {"pid": 9, "command": "tar", "mount": path, "through": "OpenFile", "podUID": "other"}
    scene.answer("holders", {"found": [holder]}, scene.uid)
    scene.save(
        "pods.json", scene.pod(overdue=300, running=False), scene.pod(name="backup", namespace=namespace, uid="other")
    )
    diagnosis = expect(scene, "VolumeUnmount", words, f"kubectl delete pod backup -n {namespace}")
    assert ("backup" in diagnosis["summary"]) == (namespace == "shop")


def load(node, runnable=1, cpu=0, memory=0, available=50):
    put(node.root / "proc/stat", (node.root / "proc/stat").read_text() + f"procs_running {runnable}\n")
    put(node.root / "proc/pressure/cpu", f"some avg10={cpu:.2f} avg60=0.00 avg300=0.00 total=1\n")
    put(node.root / "proc/pressure/memory", f"full avg10={memory:.2f} avg60=0.00 avg300=0.00 total=1\n")
    put(node.root / "proc/meminfo", f"MemTotal:  100 kB\nMemAvailable:  {available} kB\n")


@pytest.mark.parametrize(
    ("figures", "overdue", "cause"),
    [
        ({"runnable": 40, "cpu": 99}, 300, "NodeOverloaded"),
        ({"memory": 60, "available": 2}, 300, "NodeOverloaded"),
        ({"runnable": 40, "cpu": 99}, 3600, "NotKilled"),
        ({"runnable": 5, "cpu": 99}, 300, "NotKilled"),
        ({"memory": 60}, 300, "NotKilled"),
    ],
    ids=["CPU", "memory", "for too long", "one pod's quota", "one pod's memory limit"],
)
def test_only_a_starved_node_explains_slowness(scene, figures, overdue, cause):
    running(scene, lambda node: load(node, **figures))
    scene.save("pods.json", scene.pod(overdue=overdue))
    assert expect(scene, cause)["nextStep"].startswith("Wait") == (cause == "NodeOverloaded")


def test_a_starved_node_hides_no_real_cause(scene):
    running(scene, lambda node: (load(node, 40, 99), node.process(3, "containerd-shim", "T")))
    assert expect(scene, "NotKilled", "kill -CONT 3")["otherCauses"] == ["NodeOverloaded"]


def test_a_network_plugin_that_is_not_ready_holds_a_sandbox(scene):
    only_the_sandbox(scene)
    scene.save("pods.json", scene.pod(overdue=300, running=False))
    message = "container runtime network not ready: NetworkReady=false reason:NetworkPluginNotReady"
    scene.save("node.json", scene.node("False", "KubeletNotReady", message))
    expect(scene, "NetworkTeardown", "NetworkPluginNotReady")


def test_a_pod_that_never_started_and_that_the_kubelet_has_let_go_waits_for_its_finalizer(scene):
    nothing_left(scene)
    status, metadata = {"containerStatuses": [waiting()]}, {"finalizers": ["a/b"], "deletionGracePeriodSeconds": 0}
    scene.save("pods.json", scene.pod(overdue=300, status=status, **metadata))
    scene.witnesses()
    expect(scene, "Finalizer", verdict="Safe")


def test_a_mount_whose_holder_has_let_go_only_waits_for_the_next_try(scene):
    nothing_left(scene, (f"/var/lib/kubelet/pods/{scene.uid}/volumes/x", "tmpfs", "tmpfs"))
    scene.answer("holders", {"finished": True}, scene.uid)
    scene.save("pods.json", scene.pod(overdue=300, running=False))
    scene.save("events.json", scene.event("", "UnmountVolume.TearDown failed: target is busy."))
    expect(scene, "VolumeUnmount", "no process holds it now", "Wait two minutes")


def test_the_node_is_not_called_done_while_a_mount_of_the_pods_volume_hangs(scene):
    for _, node, pod, _ in scene.samples():
        pod.remove()
        node.process(40, "mount.nfs", "D", stack=["rpc_wait_bit_killable"])
        put(node.root / "proc/40/cmdline", f"mount.nfs\0/var/lib/kubelet/pods/{scene.uid}/volumes/nfs/data\0")
    scene.save("pods.json", scene.pod(overdue=300, running=False, status=DONE, finalizers=["example.com/hold"]))
    scene.witnesses()
    assert expect(scene, "Finalizer", "could yet mount it", verdict="Unknown")["summary"].startswith("The pod waits")
