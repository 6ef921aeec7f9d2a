"""Faults of the runtime, the network, admission and the node's load, each made to really happen."""

import gzip
import json
import time

import pytest

from podthaw.api.kinds import CONFIG_MAP, NAMESPACES, NODE
from tests.support.chain import apply, webhook_with_no_backend
from tests.support.kube import dig, throughout, until
from tests.support.real_node import FILES

IDLE = ["/test/workloads", "idle"]
RUNTIME_BACKOFF_SECONDS = 15  # the kubelet retries a failed stop after 10 s, with up to half as much of jitter
FAILING_CNI = """#!/bin/sh
[ "$CNI_COMMAND" = DEL ] || exec /usr/lib/cni/bridge.real
echo '{"cniVersion": "0.4.0", "code": 999, "msg": "error getting ClusterInformation: connection is unauthorized: Unauthorized"}'
exit 1
"""


def is_ready(node):
    return any(
        c["type"] == "Ready" and c["status"] == "True" for c in node.kube.get(NODE, node.name)["status"]["conditions"]
    )


@pytest.mark.parametrize(
    ("name", "fault", "undo", "words"),
    [
        ("runtime-stopped", "systemctl stop containerd", "systemctl start containerd", "containerd, is not running"),
        ("runtime-hung", "pkill -STOP -x containerd", "pkill -CONT -x containerd", "is stopped by a signal"),
        ("runtime-frozen", "systemctl freeze containerd", "systemctl thaw containerd", "did not answer"),
    ],
    ids=["stopped", "hung", "frozen"],
)
def test_a_runtime_that_is_down_is_the_one_cause_and_nothing_is_killed_for_it(lab, kube, name, fault, undo, words):
    if "freeze" in fault and not lab.v2:
        pytest.skip("systemd freezes a service only on v2")
    lab.configure(killUnkilled=True, forceDelete=True)
    pod = lab.start("app", IDLE)
    [pid] = lab.pids(pod)
    lab.sh(fault, undo)
    kube.delete_pod(pod)
    assert lab.diagnosed(pod, "RuntimeDown", words=words)["diagnosis"]["blocker"] == "containerd"
    if name != "runtime-frozen":  # the kubelet's own word comes late, and must change nothing
        until(lambda: not is_ready(lab), 240, "the node is not Ready")
        throughout(lambda: dig(kube.record(pod), "status.diagnosis.cause") == "RuntimeDown", 10)
        assert "node" in [said["source"] for said in lab.diagnosed(pod, "RuntimeDown")["diagnosis"]["quotes"]]
    assert lab.causes_seen(pod) == {"RuntimeDown"} and lab.sh(f"ps -o state= -p {pid}") == "S"
    lab.record(name, through_kubelet=False)
    lab.configure()
    lab.release(pod, "ResumeProcess" if name == "runtime-hung" else "RestartService", backoff=RUNTIME_BACKOFF_SECONDS)
    until(lambda: is_ready(lab), 120)


def test_a_network_plugin_that_fails_to_delete(lab, kube):
    lab.configure(forceDelete=True)
    pod = lab.start("network", IDLE)
    lab.undo.append("mv /usr/lib/cni/bridge.real /usr/lib/cni/bridge")
    script = "cd /usr/lib/cni; mv bridge bridge.real; cat > bridge; chmod +x bridge"
    lab.run("sh", "-ec", script, stdin=FAILING_CNI.encode())
    kube.delete_pod(pod)
    diagnosis = lab.diagnosed(pod, "NetworkTeardown", words="connection is unauthorized: Unauthorized")["diagnosis"]
    assert "plugin bridge" in diagnosis["summary"] and diagnosis["forceDelete"] == "Unsafe"
    throughout(lambda: dig(kube.record(pod), "status.diagnosis.cause") == "NetworkTeardown", 45)
    lab.record("cni-fails")
    lab.configure()
    lab.assert_only_reported_then_freed(pod, lambda _: lab.clean_up())


def test_a_webhook_with_no_backend(node, kube):
    node.configure(forceDelete=True)
    pod = node.start("guarded", IDLE, grace=8)
    kube.delete_pod(pod)
    apply(kube, webhook_with_no_backend(node.namespace, "DELETE"))

    def remove_it(*_):
        kube.kubectl("delete", "--ignore-not-found", "validatingwebhookconfiguration", node.namespace)

    try:
        diagnosis = node.diagnosed(pod, "AdmissionBlocked", words="force will not help")["diagnosis"]
        assert (diagnosis["blocker"], diagnosis["forceDelete"]) == ("guard.example.com", "Refused")
        assert (
            "guard.example.com"
            in kube.kubectl("delete", "pod", "guarded", "-n", node.namespace, "--force", check=False).stderr
        )
        node.record("webhook")
        node.configure()
        node.assert_only_reported_then_freed(pod, remove_it)
    finally:
        remove_it()


def test_a_starved_node_is_told_to_wait_and_its_pods_end_once_the_load_is_off(lab, kube):
    lab.configure(killUnkilled=True, forceDelete=True)
    pods = [lab.create(f"slow-{number}", IDLE) for number in range(3)]
    pods = list(map(lab.running, pods))
    burn = f"sh -c 'for n in $(seq 40); do {FILES}/workloads spin & done; wait'"
    lab.background("burn", f"-p CPUWeight=1200 -p KillSignal=SIGKILL {burn}")
    time.sleep(25)  # the pressure is an average over 10 s
    for pod in pods:
        kube.delete_pod(pod)
    until(lambda: any("NodeOverloaded" in lab.causes_seen(pod) for pod in pods), 120)
    print(kube.cli("why", "-n", lab.namespace).stdout)
    lab.record("overloaded", through_kubelet=False)
    patience = time.monotonic() + 120  # on v1, a runtime this starved takes more than seven minutes
    until(lambda: time.monotonic() > patience or not any(map(kube.find, pods)), 180)
    assert set().union(*map(lab.causes_seen, pods)) <= {"NodeOverloaded", "Unknown"}
    lab.sh("systemctl kill -s KILL podthaw-test-burn")
    until(lambda: not any(map(kube.find, pods)), 300, "the pods have ended by themselves")
    assert not any(dig(kube.record(pod), "status.actions") for pod in pods)


def test_a_namespace_that_a_config_maps_finalizer_holds(node, kube):
    name = kube.new_namespace()
    kube.create(
        CONFIG_MAP, CONFIG_MAP.document({"name": "keep", "namespace": name, "finalizers": ["example.com/keep"]})
    )
    kube.request("DELETE", NAMESPACES.path(name))

    def blocker():
        [found] = json.loads(kube.cli("why", f"namespace/{name}", "-o", "json").stdout)["blockers"]
        return found["kind"] == "ConfigMap" and found

    found = until(blocker, 120)
    print(kube.cli("why", f"namespace/{name}").stdout)
    assert (found["name"], found["finalizers"]) == ("keep", ["example.com/keep"])
    assert f"podthaw why namespace/{name}" in kube.cli("why", "-n", name).stderr
    node.follow({"diagnosis": found})
    until(lambda: not kube.get(NAMESPACES, name), 120)


def test_a_secret_that_the_kubelet_logs_reaches_no_record_and_no_recording(lab, kube, tmp_path):
    secret = f"planted-{lab.namespace}"
    verbosity = "curl -sk -X PUT https://127.0.0.1:10250/debug/flags/v -d"
    lab.sh(f"{verbosity} 4", f"{verbosity} 0")
    # Some kubelets log the spec of each container that they start, and all log the output of a hook that fails.
    environment = [{"name": "PASSWORD", "value": secret}]
    hook = {"preStop": {"exec": {"command": ["sh", "-c", f"env >&2; exit 1 # {secret}"]}}}
    pod = lab.start("secretive", IDLE, 5, {"emptyDir": {"medium": "Memory"}}, env=environment, lifecycle=hook)
    lab.sh(f"{verbosity} 0")
    mount = f"/var/lib/kubelet/pods/{pod['metadata']['uid']}/volumes/kubernetes.io~empty-dir/data"
    lab.background("holder", f"--working-directory={mount} sleep 1000")
    kube.delete_pod(pod)
    status = lab.diagnosed(pod, "VolumeUnmount", words="target is busy")
    logged = lab.sh("journalctl -u kubelet --since=-5min --all | grep planted-")
    print(logged)
    kube.cli("capture", tmp_path / "node.tar.gz", "--node", lab.name)
    recording = gzip.decompress((tmp_path / "node.tar.gz").read_bytes()).decode(errors="replace")
    ours = [event for event in kube.events(pod) if event["reason"] == "StuckTerminating"]
    assert f"PASSWORD={secret}" in logged and "target is busy" in recording
    assert secret not in recording + json.dumps([status, ours])
