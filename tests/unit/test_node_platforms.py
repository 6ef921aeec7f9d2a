"""Restarts and commands on each platform. The cgroups and units are those of each one's own source."""

import shlex

import pytest

from podthaw.api.stuck import Evidence
from podthaw.kube.pods import pod_of
from podthaw.node.tree import LiveTree
from podthaw.remedy.model import Remedy, ServiceTarget
from podthaw_sidecar.actions import services
from podthaw_sidecar.actions.executor import Impossible, Permit
from podthaw_sidecar.actions.runner import executor_of
from tests.support.gpus import gpu_node, install_stand_in, open_device, status
from tests.support.remedy_scenes import RemedyScene

USUAL, K3S = "/run/containerd/containerd.sock", "/run/k3s/containerd/containerd.sock"


def units(**by_command):
    return [(command, f"system.slice/{unit}.service") for command, unit in by_command.items()]


DOCKERS = units(containerd="containerd")
# PID 1's name, the runtime's socket, and each daemon's name and cgroup.
PLATFORMS = {
    "kubeadm": ("systemd", USUAL, units(kubelet="kubelet", containerd="containerd")),
    "renamed": ("systemd", USUAL, units(kubelet="snap.kubelet.daemon", containerd="k8s-containerd")),
    "rc.local": ("systemd", USUAL, units(kubelet="rc-local", containerd="rc-local")),
    "k3s": ("systemd", K3S, DOCKERS + units(**{"k3s-server": "k3s", "containerd": "k3s"})),
    "k3s-agent": ("systemd", K3S, units(**{"k3s-agent": "k3s-agent", "containerd": "k3s-agent"})),
    "k3s-on-openrc": ("init", K3S, [("k3s-server", "openrc.k3s"), ("containerd", "openrc.k3s")]),
    "rke2-server": ("systemd", K3S, units(kubelet="rke2-server", containerd="rke2-server")),
    "rke2-agent": ("systemd", K3S, units(kubelet="rke2-agent", containerd="rke2-agent")),
    "k0s": ("systemd", "/run/k0s/containerd.sock", units(kubelet="k0sworker", containerd="k0sworker")),
    "microk8s": (
        "systemd",
        "/var/snap/microk8s/common/run/containerd.sock",
        units(kubelite="snap.microk8s.daemon-kubelite", containerd="snap.microk8s.daemon-containerd"),
    ),
    "in-docker": ("systemd", USUAL, [("kubelet", f"system.slice/docker-{'a' * 64}.scope"), *DOCKERS]),
    "talos": (
        "init",
        USUAL,
        [("containerd", "system/runtime"), ("containerd", "podruntime/runtime"), ("kubelet", "podruntime/kubelet")],
    ),
    "bottlerocket": (
        "systemd",
        USUAL,
        units(containerd="host-containerd")
        + [(name, f"runtime.slice/{name}.service") for name in ("containerd", "kubelet")],
    ),
}


def on(scene, platform, each=lambda node, app: None, runtime=None, lists=None, without=(), **pod):
    init, socket, daemons = PLATFORMS[platform]
    for _, node, _, app in scene.samples():
        node.daemon(1, init, "init.scope")
        for pid, (command, cgroup) in enumerate(daemons, 500):
            if command not in without:
                node.daemon(pid, command, cgroup)
        each(node, app)
    scene.save("pods.json", scene.pod(overdue=300, **pod))
    scene.witnesses()
    answer = {"name": "containerd", "reply": "Answered", "socket": socket} | (runtime or {})
    scene.answer("runtime", {"runtime": answer, "pods": {scene.uid: lists or {}}})


def a_task(node, app, **facts):
    app.set_pids(7)
    node.process(7, inner=1, **{"ppid": 3} | facts)


def assert_restart(diagnosis, expected):
    """`expected` is the unit that podthaw offers to restart, or else the words of the step by hand."""
    offered = [r for r in diagnosis.get("remedies", ()) if r["action"] == "RestartService"]
    if " " in expected:
        assert not offered and expected in diagnosis["nextStep"] and "RestartService" not in diagnosis["nextStep"]
    else:
        assert [(r["target"], r["byHand"]) for r in offered] == [(expected, f"systemctl restart {expected}")]
        assert "--action RestartService" in diagnosis["nextStep"]


def by_hand(unit):
    return f"`systemctl restart {unit}.service` as root on node1"


RESTARTS = {  # of the kubelet, and of the runtime
    "kubeadm": ("kubelet.service", "containerd.service"),
    "renamed": ("snap.kubelet.daemon.service", "k8s-containerd.service"),
    "rc.local": (by_hand("rc-local"),) * 2,
    "k3s": (by_hand("k3s"),) * 2,
    "k3s-agent": ("k3s-agent.service",) * 2,
    "k3s-on-openrc": ("whatever starts the kubelet", "whatever starts the runtime"),
    "rke2-server": (by_hand("rke2-server"),) * 2,
    "rke2-agent": ("rke2-agent.service",) * 2,
    "k0s": ("k0sworker.service",) * 2,
    "microk8s": (by_hand("snap.microk8s.daemon-kubelite"), "snap.microk8s.daemon-containerd.service"),
    "in-docker": ("whatever starts the kubelet", "containerd.service"),
    "talos": ("`talosctl -n node1 service kubelet restart`", "`talosctl -n node1 reboot`"),
    "bottlerocket": tuple(f"`sudo sheltie systemctl restart {name}.service`" for name in ("kubelet", "containerd")),
}


@pytest.mark.parametrize("platform", PLATFORMS)
def test_a_stuck_kubelet_is_restarted_in_the_platforms_way(scene, platform):
    on(scene, platform, running=False, status={"phase": "Succeeded"})
    diagnosis = scene.diagnosis()
    assert diagnosis["cause"] == "KubeletStuck"
    assert_restart(diagnosis, RESTARTS[platform][0])


@pytest.mark.parametrize("platform", PLATFORMS)
def test_a_silent_runtime_is_restarted_in_the_platforms_way(scene, platform):
    on(scene, platform, a_task, runtime={"reply": "Silent", "problem": "late"})
    diagnosis = scene.diagnosis()
    assert diagnosis["cause"] == "RuntimeDown"
    assert_restart(diagnosis, RESTARTS[platform][1])


@pytest.mark.parametrize(
    ("platform", "crictl"),
    [
        ("kubeadm", "crictl rmp"),
        ("rke2-server", f"/var/lib/rancher/rke2/bin/crictl -r unix://{K3S} rmp"),
        ("k0s", "crictl -r unix:///run/k0s/containerd.sock rmp"),
        ("talos", None),
        ("bottlerocket", None),
    ],
)
def test_the_steps_for_a_sandbox_that_stays(scene, platform, crictl):
    on(scene, platform, lists={"sandboxes": [{"id": "a", "state": "Ready"}]}, running=False)
    diagnosis = scene.diagnosis()
    assert_restart(diagnosis, RESTARTS[platform][1])
    command = diagnosis["remedies"][0].get("byHand")
    assert command.startswith(crictl) if crictl else command is None


@pytest.mark.parametrize("platform", ["kubeadm", "rke2-agent", "rke2-server", "talos", "bottlerocket"])
def test_a_kubelet_that_has_died_is_known_by_what_is_left(scene, platform):
    on(scene, platform, a_task, without=["kubelet"])
    scene.save("node.json", scene.node("Unknown", "NodeStatusUnknown"))
    diagnosis = scene.diagnosis()
    assert diagnosis["cause"] == "NodeUnreachable"
    assert_restart(diagnosis, RESTARTS[platform][0])


def test_a_distribution_with_no_daemon_left_is_known_by_its_cgroup(scene):
    def only_shims(node, app):
        a_task(node, app)
        node.service("rke2-agent.service").set_pids(3)

    gone = {"reply": "Gone", "socket": None, "problem": "it has no process and no socket"}
    on(scene, "rke2-agent", only_shims, gone, without=["kubelet", "containerd"])
    assert_restart(scene.diagnosis(), "rke2-agent.service")


@pytest.mark.parametrize(
    ("platform", "words"),
    [
        ("kubeadm", "journalctl -u kubelet --grep UID"),
        ("k3s-agent", "journalctl -u k3s-agent --grep UID"),
        ("microk8s", "journalctl -u snap.microk8s.daemon-kubelite --grep UID"),
        ("rke2-agent", "chroot /host grep UID /var/lib/rancher/rke2/agent/logs/kubelet.log"),
        ("k3s-on-openrc", "look for UID in the log of whatever starts the kubelet"),
        ("talos", "`talosctl -n node1 logs kubelet | grep UID`"),
        ("bottlerocket", "`sudo sheltie journalctl -u kubelet | grep UID` in the admin container of node1"),
    ],
)
def test_the_step_names_the_log_that_the_kubelet_writes(scene, platform, words):
    on(scene, platform, a_task)
    scene.save("pods.json", scene.pod(overdue=100, deletionGracePeriodSeconds=600))
    assert words.replace("UID", scene.uid) in scene.diagnosis()["nextStep"]


@pytest.mark.parametrize(
    ("platform", "words"),
    [
        ("kubeadm", "-m -- systemctl daemon-reexec"),
        ("bottlerocket", "sheltie systemctl daemon-reexec"),
        ("talos", "reboot"),
    ],
)
def test_the_step_for_zombies_of_init(scene, platform, words):
    on(scene, platform, lambda node, app: a_task(node, app, state="Z", ppid=1))
    assert words in scene.diagnosis()["nextStep"]


@pytest.mark.parametrize("platform", ["talos", "bottlerocket"])
def test_a_node_with_no_shell_gets_its_tools_from_the_pod(scene, platform):
    on(scene, platform, lambda node, app: a_task(node, app, dumping=1))
    arguments = shlex.split(scene.diagnosis()["nextStep"].split("`")[1])
    assert "--image=busybox:musl" in arguments and arguments[-4:] == ["sh", "kill", "-9", "7"]


def test_a_remedy_by_hand_on_talos_runs_from_a_pod(scene):
    on(scene, "talos", a_task)
    arguments = shlex.split(scene.diagnosis()["remedies"][0]["byHand"])
    assert arguments[:3] == ["kubectl", "debug", "node/node1"] and arguments[-1] == "echo 7 | xargs kill -9"


@pytest.mark.parametrize(
    ("platform", "info", "labels"),
    [
        ("kubeadm", {"kubeletVersion": "v1.33.1", "osImage": "Ubuntu 24.04"}, {"zone": "a"}),
        ("k3s", {"kubeletVersion": "v1.33.1+k3s1"}, {"node-role.kubernetes.io/control-plane": "true"}),
        ("rke2-agent", {"kubeletVersion": "v1.33.1+rke2r1"}, None),
        ("k0s", {"kubeletVersion": "v1.33.1+k0s"}, {}),
        ("microk8s", {}, {"microk8s.io/cluster": "true"}),
        ("talos", {"osImage": "Talos (v1.11.0)"}, {}),
        ("bottlerocket", {"osImage": "Bottlerocket OS 1.40.0 (aws-k8s-1.33)"}, {}),
    ],
)
def test_with_no_evidence_the_node_object_tells_the_platform(scene, platform, info, labels):
    node = scene.node("False", "KubeletNotReady", "container runtime is down")
    node["status"]["nodeInfo"], node["metadata"]["labels"] = info, labels
    scene.folder.mkdir()
    scene.save("node.json", node)
    scene.save("pods.json", scene.pod(overdue=300))
    assert_restart(scene.diagnosis(), RESTARTS[platform][1])


@pytest.fixture
def restart(tmp_path, scene, monkeypatch):
    """Returns the executor for a unit whose main process is a real one that ignores the restart."""
    node = RemedyScene(tmp_path / "node", scene.uid, None)
    node.unit |= {"ActiveState": "active", "MainPID": node.spawn("rke2")}
    monkeypatch.setattr(
        "podthaw_sidecar.actions.children._run", lambda command: "".join(f"{k}={v}\n" for k, v in node.unit.items())
    )
    monkeypatch.setattr(services, "_STOP_SECONDS", 0)

    def executor(unit, rejected=()):
        offer = Remedy("RestartService", ServiceTarget(unit))
        permit = Permit(scene.uid, None, offer, Evidence("", True), lambda: list(rejected), [])
        return executor_of("RestartService")(LiveTree(node.root), permit)

    executor.node = node
    yield executor
    node.end()


@pytest.mark.parametrize("unit", sorted({unit for both in RESTARTS.values() for unit in both if " " not in unit}))
def test_the_executor_accepts_each_unit_that_is_advised_and_guards_the_kubelets_pods(restart, scene, unit):
    assert restart(unit).plan() == f"restart {unit}"
    if "containerd" not in unit:
        with pytest.raises(Impossible, match="would kill 1 running pod"):
            restart(unit, [pod_of(scene.pod())])


@pytest.mark.parametrize("unit", ["k3s.service", "rke2-server.service", "docker.service", "sshd.service"])
def test_the_executor_refuses_a_unit_that_runs_more(restart, unit):
    with pytest.raises(Impossible, match="may run more"):
        restart(unit)


def test_an_agent_is_never_killed_and_is_awaited_until_it_is_active(restart):
    executor, node = restart("rke2-agent.service"), restart.node
    executor.carry_out()
    assert executor.under_way() and node.processes[-1].poll() is None
    node.node.process(node.unit["MainPID"], "rke2", "Z")
    node.unit["ActiveState"] = "activating"
    assert executor.under_way()
    node.unit["ActiveState"] = "active"
    assert not executor.under_way()


@pytest.mark.parametrize("folder", ["usr/local/lib", "usr/lib/nvidia/tesla"])
def test_nvml_is_found_on_talos_and_bottlerocket(tmp_path, monkeypatch, folder):
    with gpu_node(tmp_path) as node:
        state = install_stand_in(node.tree.root, folder=folder)
        monkeypatch.setenv("STAND_IN_GPU", str(state))
        state.write_text(f"ok {node.trainer.main.pid} 60 4096")
        open_device(node.tree.root, node.trainer.main.pid, 5, "/dev/nvidia0")
        assert status(node)["gpus"][0]["percent"] == 60
