"""A hook or a probe under CRI-O, with processes placed as in its internal/oci/runtime_oci.go and runtime_pod.go."""

import subprocess

import pytest

from podthaw.api.stuck import Evidence
from podthaw.bundle import sources
from podthaw.bundle.case import Case
from podthaw.bundle.from_node import evidence_of, read_sources
from podthaw.bundle.model import NodeState
from podthaw.bundle.sources import PodOfInterest
from podthaw.explain.terminating.diagnosis import examine
from podthaw.kube.pods import pod_of
from podthaw.node.tree import LiveTree
from podthaw.remedy.model import Remedy, ServiceTarget
from podthaw_sidecar.actions import children
from podthaw_sidecar.actions.executor import Impossible, Permit
from podthaw_sidecar.actions.runner import executor_of
from tests.support.fake_node import container_id, put
from tests.support.remedy_scenes import RemedyScene

CRIO, MONITOR, EXEC_MONITOR, RUNC = 900, 901, 902, 903


@pytest.fixture
def node(tmp_path, scene):
    made = RemedyScene(tmp_path / "node", scene.uid, None)
    made.node.daemon(CRIO, "crio", "system.slice/crio.service")
    yield made
    made.end()


def advice(node, scene):
    """The diagnosis of a pod with a preStop command, and the permit for each of its remedies."""
    pod = pod_of(scene.pod(overdue=5, container={"lifecycle": {"preStop": {"exec": {"command": ["x"]}}}}))
    subject = PodOfInterest(scene.uid, pod.container_names)
    looks = [read_sources(LiveTree(node.root), {"pod": subject}, [sources.KERNEL_SOURCE]) for _ in range(2)]
    evidence = evidence_of("", "pod", subject, *looks)
    _, finding, diagnosis = examine(Case(pod, evidence, NodeState.READY, [], 5, uid=scene.uid, node_name="node1"))
    return diagnosis, {remedy.action: Permit(scene.uid, pod, remedy, evidence, list, []) for remedy in finding.remedies}


def killed(node):
    ended = set()
    for process in node.processes:
        try:
            process.wait(0.03)
            ended.add(process.pid)
        except subprocess.TimeoutExpired:
            continue
    return ended


@pytest.mark.parametrize(
    "layout", ["default", "monitor_cgroup=pod", "monitor_exec_cgroup=container", "hostPID", "conmon-rs"]
)
def test_the_hook_is_advised_and_killed_and_nothing_else(node, scene, layout):
    host_pid, one_monitor = layout == "hostPID", layout == "conmon-rs"
    node.node.process(MONITOR, "conmonrs" if one_monitor else "conmon", on_the_node=True)
    node.node.process(EXEC_MONITOR, "conmon", ppid=CRIO, start=200, on_the_node=True)
    node.node.process(RUNC, "runc", ppid=CRIO, on_the_node=True)
    app = node.spawn(ppid=MONITOR, inner=1, on_the_node=host_pid)
    shell = node.spawn(
        "bash", ppid=MONITOR if host_pid else RUNC, start=150, on_the_node=host_pid
    )  # an orphan, or kubectl exec
    hook = node.spawn("sh", ppid=MONITOR if one_monitor else EXEC_MONITOR, start=201, on_the_node=host_pid)
    child = node.spawn("curl", ppid=hook, start=202, on_the_node=host_pid)
    node.app.set_pids(app, shell, hook, child, *([EXEC_MONITOR] if layout == "monitor_exec_cgroup=container" else []))
    if layout in ("monitor_cgroup=pod", "conmon-rs"):
        node.cgroup.child(f"crio-conmon-{container_id('app')}.scope").set_pids(MONITOR)
    diagnosis, permits = advice(node, scene)
    assert diagnosis.remedies[0].by_hand == f"kill -9 {hook} $(pgrep -P {hook})"
    executor_of("KillHook")(LiveTree(node.root), permits["KillHook"]).carry_out()
    assert killed(node) == {hook, child}


@pytest.mark.parametrize(
    ("monitor", "parents", "host_pid"), [("conmon", [RUNC], False), ("containerd-shim", [MONITOR, MONITOR], True)]
)
def test_killing_the_hook_is_not_advised_where_the_executor_finds_none(node, scene, monitor, parents, host_pid):
    node.node.process(MONITOR, monitor, on_the_node=True)
    node.node.process(RUNC, "runc", ppid=CRIO, on_the_node=True)
    others = [node.spawn("sh", ppid=parent, start=200, on_the_node=host_pid) for parent in parents]
    node.app.set_pids(node.spawn(ppid=MONITOR, inner=1, on_the_node=host_pid), *others)
    diagnosis, permits = advice(node, scene)
    assert (diagnosis.cause, list(permits)) == ("HookRunning", ["Kill"])


def test_a_stopped_conmon_in_the_pods_cgroup_is_seen_as_the_shim(node, scene):
    node.node.process(MONITOR, "conmon", "T", on_the_node=True)
    node.cgroup.child(f"crio-conmon-{container_id('app')}.scope").set_pids(MONITOR)
    node.node.zombies(MONITOR, [7], node.app)
    diagnosis, permits = advice(node, scene)
    assert (diagnosis.cause, permits["ResumeProcess"].remedy.target.name) == ("Unreaped", str(MONITOR))


@pytest.mark.parametrize("is_a_probe", [True, False])
def test_only_a_containers_conmon_in_crios_cgroup_stops_a_restart(node, monkeypatch, is_a_probe):
    node.node.process(EXEC_MONITOR, "conmon", ppid=CRIO, on_the_node=True)
    flags = ["-e", "--sync", "--exec-process-spec", "/tmp/exec-process-1"] if is_a_probe else ["-b", "/run/bundle"]
    put(node.root / f"proc/{EXEC_MONITOR}/cmdline", "\0".join(["/usr/bin/conmon", "-c", container_id("app"), *flags]))
    node.node.service("crio.service").set_pids(CRIO, EXEC_MONITOR)
    unit = "LoadState=loaded\nKillMode=control-group\nControlGroup=/system.slice/crio.service\n"
    monkeypatch.setattr(children, "_run", lambda command: unit)
    offer = Remedy("RestartService", ServiceTarget("crio.service"))
    permit = Permit(node.uid, None, offer, Evidence("", True), list, [])
    if is_a_probe:
        assert executor_of("RestartService")(LiveTree(node.root), permit).plan() == "restart crio.service"
    else:
        with pytest.raises(Impossible, match="would kill running containers"):
            executor_of("RestartService")(LiveTree(node.root), permit)
