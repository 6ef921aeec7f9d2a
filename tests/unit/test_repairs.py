"""What is on offer for a running pod or a daemon, and the executors' own checks. The guards are in tests/cluster."""

import tempfile
from types import SimpleNamespace

import pytest
from msgspec.structs import replace

from podthaw.api.record import format_time
from podthaw.api.release import release_of
from podthaw.api.stuck import Evidence, NodeServices
from podthaw.bundle.from_node import evidence_of, read_base_sources, read_sources
from podthaw.bundle.sources import PodOfInterest
from podthaw.explain.repairs import SickDaemon, daemon_remedies, daemon_repairs, pod_repairs
from podthaw.kube.pods import pod_of
from podthaw.node import cri
from podthaw.node.tree import LiveTree
from podthaw.remedy.policy import ActionLimiter
from podthaw_operator.releases.lifecycle import repair_status
from podthaw_operator.releases.repairs import RepairReleases
from podthaw_sidecar.actions import children, thaw
from podthaw_sidecar.actions.check import tolerates_node
from podthaw_sidecar.actions.executor import Impossible, Permit
from podthaw_sidecar.actions.runner import executor_of
from tests.support import grpc_server
from tests.support.fake_node import container_id, put
from tests.support.remedy_scenes import RemedyScene

UID = "aaaaaaaa-1111-4222-8333-444455556666"
POD = pod_of(
    {
        "metadata": {"name": "db", "namespace": "shop", "uid": UID},
        "spec": {"nodeName": "node1"},
        "status": {"containerStatuses": [{"name": "app", "containerID": f"containerd://{container_id('app')}"}]},
    }
)


@pytest.fixture
def scene():
    with grpc_server.serving() as serve, tempfile.TemporaryDirectory() as root:  # a socket needs a short path
        scene = RemedyScene(root, UID, serve)
        scene.node.process(1, "systemd", on_the_node=True)
        scene.serve, scene.tree = serve, LiveTree(f"{root}/")
        yield scene
        scene.end()


def look(scene):
    subjects = {UID: PodOfInterest(UID, POD.container_names)}
    before, after = read_base_sources(scene.tree, subjects), read_sources(scene.tree, subjects)
    return pod_repairs(POD, evidence_of("e", UID, subjects[UID], before, after))


def executor(scene, remedy, uid=UID):
    return executor_of(remedy.action)(scene.tree, Permit(uid, None, remedy, Evidence("", False), list, []))


@pytest.mark.parametrize(
    ("fault", "offered"), [("UnfreezeFilesystem", True), ("ResumeDevice", True), ("AbortFuse", False)]
)
def test_a_hung_pod_is_offered_only_what_breaks_nothing(scene, fault, offered):
    getattr(scene, fault)()
    offer = look(scene).offer
    assert not offer.well and [remedy.action for remedy in offer.remedies] == ([fault] if offered else [])


def test_a_pending_kill_is_said_and_needs_an_approval_of_its_own(scene):
    pid = scene.task()
    assert look(scene).offer.well
    scene.app.set_freezer("FROZEN")
    [before] = look(scene).offer.remedies
    scene.node.process(pid, kill=True)
    [after] = look(scene).offer.remedies
    assert "SIGKILL" not in before.destroys and f"PID {pid} has been sent SIGKILL" in after.destroys
    assert before.id != after.id


def test_a_cgroup_above_the_pod_is_not_thawed(scene):
    scene.task()
    scene.node.all_pods().set_freezer("FROZEN")
    scene.cgroup.set_freezer("FROZEN", own=False)
    scene.app.set_freezer("FROZEN")
    offer = look(scene).offer
    assert not offer.remedies and not offer.well and "lies above the pod" in offer.summary


def test_a_pod_that_cannot_be_read_is_not_called_well(scene):
    scene.app.set_pids(scene.task(), 0)
    assert not look(scene).offer.well


def freeze_under_containerd(scene, task_status):
    """Returns the list of the containers that containerd is asked to resume."""
    resumed = []

    def resume(request):
        resumed.append(request.container_id)
        scene.app.set_freezer("THAWED")
        return cri.Empty()

    answers = {"Version": cri.Version("containerd"), "Status": cri.StatusResponse()}
    answers |= {"ListPodSandbox": cri.Sandboxes(), "ListContainers": cri.Containers()}
    routes = {f"/runtime.v1.RuntimeService/{name}": (cri.Empty, lambda _, a=a: a) for name, a in answers.items()}
    state = thaw.TaskResponse(thaw.Task(task_status))
    routes["/containerd.services.tasks.v1.Tasks/Get"] = thaw.TaskRequest, lambda _: state
    routes["/containerd.services.tasks.v1.Tasks/Resume"] = thaw.TaskRequest, resume
    (scene.root / "run/containerd").mkdir(parents=True)
    scene.serve(scene.root / "run/containerd/containerd.sock", routes)
    scene.task()
    scene.app.set_freezer("FROZEN")
    return resumed


@pytest.mark.parametrize("task_status", [0, 5], ids=["UNKNOWN", "PAUSING"])
def test_nothing_is_thawed_while_containerd_is_busy_with_it(scene, task_status):
    freeze_under_containerd(scene, task_status)
    with pytest.raises(Impossible, match="checkpoint"):
        executor(scene, look(scene).remedies[0])


@pytest.mark.parametrize("is_paused", [True, False])
def test_what_containerd_paused_is_resumed_through_it(scene, is_paused):
    resumed = freeze_under_containerd(scene, 4 if is_paused else 2)
    thawing = executor(scene, look(scene).remedies[0])
    thawing.carry_out()
    assert thawing.verify(0).outcome == "Succeeded" and resumed == ([container_id("app")] if is_paused else [])
    assert all(process.poll() is None for process in scene.processes)


def test_a_frozen_daemon_is_thawed_through_systemd_and_then_by_its_cgroup(scene, monkeypatch):
    calls = []
    monkeypatch.setattr(children, "_run", lambda command: calls.append(command[5:]))
    (cgroup := scene.node.service("kubelet.service")).set_freezer("FROZEN")
    [remedy] = daemon_repairs(None, SickDaemon("kubelet", 7, "kubelet.service", frozen_cgroup=f"/{cgroup.path}"))
    thawing = executor(scene, remedy, uid="")
    thawing.carry_out()
    assert thawing.verify(0) == ("Succeeded", "Thawed kubelet (PID 7).") and calls == [
        ["thaw", "--", "kubelet.service"]
    ]
    with pytest.raises(Impossible, match="no longer frozen"):
        executor(scene, remedy, uid="")


def test_a_start_does_not_approve_a_restart_and_some_units_get_neither():
    dead = SickDaemon("kubelet", None, "kubelet.service")
    [start], [restart] = daemon_remedies("n", None, dead), daemon_remedies("n", None, dead._replace(pid=7))
    assert (start.summary, restart.summary) == ("start kubelet.service on n", "restart kubelet.service on n")
    assert start.id != restart.id and start.whole_node
    assert not daemon_remedies("n", NodeServices("Talos"), dead)
    assert not daemon_remedies("n", None, dead._replace(unit="k3s.service"))
    [agent] = daemon_remedies("n", None, SickDaemon("containerd", None, "k3s-agent.service"))
    assert agent.summary.startswith("restart") and "both restart" in agent.destroys


def test_a_start_is_refused_once_the_daemon_runs_again(scene, monkeypatch):
    monkeypatch.setattr(children, "_run", lambda command: "LoadState=loaded\nMainPID=7")
    with pytest.raises(Impossible, match="only its start was approved"):
        executor(scene, daemon_repairs(None, SickDaemon("kubelet", None, "kubelet.service"))[0])


@pytest.mark.parametrize("live_restore", ["true", "false", None])
def test_a_restart_that_takes_docker_along_needs_live_restore(scene, monkeypatch, live_restore):
    dockerd = scene.spawn("dockerd")
    if live_restore:
        put(scene.root / f"proc/{dockerd}/root/etc/docker/daemon.json", f'{{"live-restore": {live_restore}}}')
    units = {"containerd.service": "BoundBy=docker.service", "docker.service": f"MainPID={dockerd}"}
    monkeypatch.setattr(children, "_run", lambda command: f"LoadState=loaded\nKillMode=process\n{units[command[-1]]}")
    [remedy] = daemon_repairs(None, SickDaemon("containerd", 7, "containerd.service"))
    if live_restore == "true":
        assert executor(scene, remedy).plan() == "restart containerd.service"
    else:
        with pytest.raises(Impossible, match=r"live-restore\. Drain the node"):
            executor(scene, remedy)


@pytest.mark.parametrize(
    ("toleration", "expected"),
    [
        ({"operator": "Exists"}, True),
        ({"key": "gone", "operator": "Exists", "effect": "NoExecute", "tolerationSeconds": 300}, True),
        ({"key": "gone", "value": "yes"}, True),
        ({"key": "gone", "value": "no"}, False),
        ({"operator": "Exists", "effect": "NoSchedule"}, False),
    ],
)
def test_a_restarted_kubelet_minds_only_no_execute_taints(toleration, expected):
    taints = [{"key": "gone", "value": "yes", "effect": "NoExecute"}, {"key": "full", "effect": "NoSchedule"}]
    assert tolerates_node({"tolerations": [toleration]}, {"spec": {"taints": taints}}) is expected


def test_a_repair_expires_while_it_waits_and_when_the_node_is_silent():
    spec = {"nodeName": "n", "action": "Thaw", "target": "t", "remedyID": "i", "reach": {}}
    release = release_of({"metadata": {"name": "r", "creationTimestamp": format_time(0)}, "spec": spec})
    paused = replace(release, status=repair_status(release, 1, None, False, True))
    stale = repair_status(paused, 301, None, True, True)
    assert (stale.phase, stale.requested_at) == ("Refused", None) and "Paused" in stale.detail
    asked = replace(release, status=repair_status(paused, 299, None, True, True))
    assert repair_status(asked, 350, None, True, True) == asked.status
    silent = repair_status(asked, 500, None, True, True)
    assert silent.phase == "Failed" and "may have been carried out" in silent.detail


@pytest.mark.parametrize("requested_at", ["soon", "2999-01-01T00:00:00Z"])
def test_a_sidecar_cannot_halt_the_operator_with_a_bad_time_in_its_repair(requested_at):
    document = {
        "metadata": {"name": "r", "creationTimestamp": format_time(0)},
        "spec": {"nodeName": "n", "action": "Thaw"},
        "status": {"phase": "Running", "requestedAt": requested_at},
    }
    client = SimpleNamespace(items=lambda kind: [document], now=lambda: 10)
    context = SimpleNamespace(client=client, releases=SimpleNamespace(listed=True, values=list))
    RepairReleases(context, ActionLimiter()).step()  # which comes before the work on every stuck pod
    assert repair_status(release_of(document), 10, None, True, True).phase == "Failed"
