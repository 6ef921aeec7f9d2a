"""The sandbox is known by what the runtime does to it, and not by its name.

The OOM scores are those of containerd's podsandbox/helpers_linux.go, CRI-O's server/sandbox_run.go and the kubelet's
qos/policy.go. OpenShift's build/pause/Dockerfile.Rhel installs pause as /usr/bin/pod.
"""

import pytest

from podthaw.api.stuck import Evidence
from podthaw.kube.pods import pod_of
from podthaw.node.cgroups import CgroupReader
from podthaw.node.discovery import detect_layout, find_pod
from podthaw.node.processes import ProcessReader
from podthaw.node.tree import LiveTree
from podthaw.remedy.model import PodTarget, Remedy
from podthaw_sidecar.actions.executor import Permit
from podthaw_sidecar.actions.runner import executor_of
from tests.support.fake_node import container_id, put
from tests.support.remedy_scenes import RemedyScene

INFRA, GUARANTEED = -998, -997
CNI = 'error killing pod: failed to "KillPodSandbox": error removing pod from CNI network "multus": plugin type="multus-shim" failed (delete)'


def one_unnamed_container(scene, name, each=lambda node: None, **facts):
    """The application has ended, and the network plugin fails."""
    for _, node, pod, _ in scene.samples():
        pod.container("other").set_pids(6)
        node.process(6, name, ppid=3, inner=1, **facts)
        each(node)
    scene.save("pods.json", scene.pod(overdue=300, running=False))
    scene.save("events.json", scene.event("FailedKillPod", CNI))


def runtime_lists(scene, **objects):
    scene.answer("runtime", {"runtime": {"name": "cri-o", "reply": "Answered"}, "pods": {scene.uid: objects}})


@pytest.mark.parametrize(
    ("name", "score", "cause"),
    [
        ("pod", INFRA, "NetworkTeardown"),
        ("catatonit", INFRA, "NetworkTeardown"),
        ("pod", None, "NetworkTeardown"),
        ("pause", GUARANTEED, "NotKilled"),
        ("pod", 1000, "NotKilled"),
        ("runc:[0:PARENT]", INFRA, "NotKilled"),
        ("qemu-system-x86", INFRA, "NotKilled"),
    ],
)
def test_only_the_infra_process_counts_as_the_sandbox(scene, name, score, cause):
    one_unnamed_container(scene, name, oom_score=score)
    diagnosis = scene.diagnosis()
    assert (diagnosis["cause"], diagnosis["forceDelete"]) == (cause, "Unsafe")
    assert ("--action Kill" in diagnosis["nextStep"]) == (cause == "NotKilled")


@pytest.mark.parametrize(("uid_map", "cause"), [("0 1000 1\n", "NetworkTeardown"), ("0 0 4294967295\n", "NotKilled")])
def test_the_name_decides_where_the_runtime_may_not_lower_a_score(scene, uid_map, cause):
    one_unnamed_container(scene, "pause", lambda node: put(node.root / "proc/1/uid_map", uid_map), oom_score=200)
    assert scene.diagnosis()["cause"] == cause


@pytest.mark.parametrize(
    ("name", "listed_as", "threads", "cause"),
    [("catatonit", "sandboxes", 1, "NetworkTeardown"), ("pause", "containers", 1, "NotKilled"), ("exe", "sandboxes", 2, "NotKilled")],
)  # fmt: skip
def test_a_recording_without_scores_goes_by_the_runtimes_list(scene, name, listed_as, threads, cause):
    one_unnamed_container(scene, name, lambda node: threads > 1 and node.process(6, name, ppid=3, tid=7))
    state = "Ready" if listed_as == "sandboxes" else "Running"
    runtime_lists(scene, **{listed_as: [{"id": container_id("other")[:12], "state": state}]})
    assert scene.diagnosis()["cause"] == cause


def test_a_sandbox_with_no_infra_container_still_holds_the_address(scene):
    for _, _, pod, _ in scene.samples():
        pod.child(f"crio-{container_id('other')}")
    scene.save("pods.json", scene.pod(overdue=300, running=False))
    scene.witnesses()
    runtime_lists(scene, sandboxes=[{"id": container_id("other")[:12], "state": "Ready"}])
    diagnosis = scene.diagnosis()
    assert (diagnosis["cause"], diagnosis["blocker"], diagnosis["forceDelete"]) == (
        "RuntimeStuck",
        "sandbox",
        "Unknown",
    )


@pytest.mark.parametrize("workload", ["pause", "pod"])
def test_kill_spares_the_sandbox_and_not_a_workload_that_has_its_name(tmp_path, scene, workload):
    node = RemedyScene(tmp_path, scene.uid, None)
    try:
        sandbox = node.spawn("catatonit", inner=1, oom_score=INFRA)
        node.cgroup.container("sandbox").set_pids(sandbox)
        node.cgroup.container("starting").set_pids(node.spawn(workload, inner=1, oom_score=GUARANTEED))
        permit = Permit(
            scene.uid, pod_of(scene.pod()), Remedy("Kill", PodTarget(scene.uid)), Evidence("", True), list, []
        )
        executor_of("Kill")(LiveTree(tmp_path), permit).carry_out()
        assert node.processes[-1].wait(5) == -9 and node.processes[-2].poll() is None
    finally:
        node.end()


def test_usage_leaves_out_the_sandbox_and_keeps_a_container_that_has_its_name(scene):
    for _, node, pod, app in scene.samples():
        for cgroup, pid, name, score in ((pod.container("sandbox"), 6, "pod", INFRA), (app, 7, "app", 990)):
            cgroup.set_pids(pid)
            node.process(pid, name, inner=1, oom_score=score)
        pod.container("starting").set_pids(8)
        node.process(8, "pause", inner=1, oom_score=990)
    scene.save("pods.json", scene.pod())
    assert {found["id"] for found in scene.usage()["containers"]} == {container_id("app"), container_id("starting")}


def test_traffic_is_read_through_the_pods_own_process_and_not_through_conmon(scene):
    [(_, node, pod, app)] = scene.samples(1)
    pod.child(f"crio-conmon-{container_id('app')}.scope").set_pids(5)
    app.set_pids(7)
    node.process(5, "conmon", start=99, on_the_node=True)
    node.process(7, ppid=5, inner=1)
    for pid, namespace, received in ((1, 1, 9000), (5, 1, 9000), (7, 2, 70)):
        node.set_network(pid, namespace, received)
    layout = detect_layout(tree := LiveTree(node.root))
    reader = ProcessReader(CgroupReader(tree, layout), lambda: 1000, 256, every_thread=False)
    assert reader.read(find_pod(tree, layout, scene.uid), thorough=True).extras.network.received_bytes == 70
