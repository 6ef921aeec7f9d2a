"""No command calls a pod well that its own object says is stuck, failed, crashing or not ready."""

import pytest

from podthaw.api.record import format_time
from podthaw.kube.pods import pod_of
from podthaw.usage.budget import WriteBudget
from podthaw_cli.commands.live import live_view
from podthaw_cli.render.live import level_at
from podthaw_cli.scope import Scope
from podthaw_sidecar.context import SidecarContext
from podthaw_sidecar.pods import LocalPods
from podthaw_sidecar.publish import pods as publishing
from podthaw_sidecar.publish.snapshots import Snapshots
from tests.support.fake_node import BOOT_TIME, FakeNode, container_id
from tests.support.in_process import in_process
from tests.support.sampling import Rig, uid

NOW = BOOT_TIME + 1010
RUNNING = {"running": {}}


def ago(seconds):
    return format_time(NOW - seconds)


def waiting(reason):
    return {"waiting": {"reason": reason}}


def ended(code, reason, seconds_ago, ran=1):
    times = {"startedAt": ago(seconds_ago + ran), "finishedAt": ago(seconds_ago)}
    return {"terminated": {"exitCode": code, "reason": reason, **times}}


def container(state=RUNNING, ready=True, restarts=0, last=None, name="app"):
    status = {"name": name, "state": state, "ready": ready, "restartCount": restarts, "lastState": last or {}}
    return status | {"containerID": f"containerd://{container_id(name)}"}


def status(*containers, phase="Running", age=86400, changed=None, ready=None, **more):
    """`changed` is how long ago its readiness last changed."""
    ready = all(c["ready"] for c in containers) if ready is None else ready
    condition = {"type": "Ready", "status": str(ready), "lastTransitionTime": ago(age if changed is None else changed)}
    return {"phase": phase, "startTime": ago(age), "conditions": [condition], "containerStatuses": containers, **more}


HEALTHY = status(container())
CRASHING = status(container(waiting("CrashLoopBackOff"), False, 57, ended(1, "Error", 100)), changed=100)
UNWELL = {
    "backing off": (CRASHING, "CrashLooping", "Running, not ready, 57 restarts", "exit code 1 (Error)"),
    "between two crashes": (
        status(container(restarts=9, last=ended(139, "Error", 300)), changed=1),
        *("CrashLooping", "Running, ready, 9 restarts", "exit code 139"),
    ),
    "looping with exit code 0": (
        status(container(ended(0, "Completed", 1), False, 5, ended(0, "Completed", 90)), changed=1),
        *("CrashLooping", "Running, not ready, 5 restarts", "exit code 0 (Completed)"),
    ),
    "killed before the sidecar began": (
        status(container(restarts=1, last=ended(137, "OOMKilled", 200, ran=9000)), changed=190),
        *("Restarted", "Running, ready, 1 restart", "exit code 137 (OOMKilled)"),
    ),
    "a crashing init container": (
        status(
            container(waiting("PodInitializing"), False),
            phase="Pending",
            initContainerStatuses=[container(waiting("CrashLoopBackOff"), False, 4, ended(2, "Error", 9), "setup")],
        ),
        *("CrashLooping", "Pending, not ready, 4 restarts", "setup: exit code 2"),
    ),
    "failing its probe": (
        status(container(ready=False), changed=90),
        *("NotReady", "Running, not ready, 0 restarts", "Container app is not ready"),
    ),
    "on a node that is not ready": (
        status(container(), ready=False, changed=90),
        *("NotReady", "Running, not ready", "check its node"),
    ),
    "recorded without conditions": (
        {"phase": "Running", "containerStatuses": [container(ready=False)]},
        *("NotReady", "Running, not ready", "Container app is not ready"),
    ),
    "without its image": (
        status(container(waiting("ImagePullBackOff"), False), phase="Pending", age=5),
        *("NotReady", "Pending, not ready", "cannot start (ImagePullBackOff)"),
    ),
    "evicted": (
        status(container(ended(137, "ContainerStatusUnknown", 50), False), phase="Failed", reason="Evicted"),
        *("Failed", "Failed (Evicted), not ready", "exit code 137"),
    ),
}


def record(scene, *pods):
    for _, node, _, app in scene.samples():
        node.process(100, "server", inner=1)
        app.set_pids(100)
    if pods:
        scene.save("pods.json", *pods)


def record_without_its_cgroup(scene, pod):
    for index in range(2):
        FakeNode(scene.folder / str(index), uptime=1000 + 10 * index).pod(uid(7))
    scene.save("pods.json", pod)


def run(scene, *arguments):
    return in_process(*arguments, "--from", scene.folder)


def live(scene, *place):
    lines = level_at(live_view(Scope(recording=scene.folder))._frame, place).lines
    [line] = [line for line in lines if line.name in ("node1", "shop/db-0")]
    return line.cells


@pytest.mark.parametrize(("pod_status", "flag", "state", "words"), UNWELL.values(), ids=UNWELL)
def test_every_view_flags_an_unwell_pod(scene, pod_status, flag, state, words):
    record(scene, scene.pod(status=pod_status))
    text = run(scene, "describe", "db-0").out
    assert f"  {flag} (" in text and state in text and words in text and "is wrong" not in text
    assert flag in run(scene, "top").out and flag in run(scene, "describe", "node/node1").out
    assert live(scene, "node1")[-1] == flag and live(scene)[-1] == 1
    assert run(scene, "top", "--group-by=namespace").out.split()[-1] == "1"
    assert f"db-0: {flag}" in run(scene, "top", "--processes").err


@pytest.mark.parametrize("saved_objects_only", [False, True])
@pytest.mark.parametrize(
    ("node", "pod_status", "words"),
    [
        (None, {"phase": "Pending", "containerStatuses": []}, "not scheduled"),
        ("node1", UNWELL["evicted"][0], "Failed (Evicted)"),
        ("node1", CRASHING, "57 restarts"),
        ("node1", status(container(ended(0, "Completed", 5), False), phase="Succeeded"), "Succeeded"),
    ],
)
def test_a_pod_with_no_cgroup_is_described_from_its_object(scene, saved_objects_only, node, pod_status, words):
    pod = scene.pod(node=node, status=pod_status)
    scene.folder.mkdir()
    scene.save("pods.json", pod) if saved_objects_only else record_without_its_cgroup(scene, pod)
    text = run(scene, "describe", "db-0").out
    assert words in text and "no figures" in text and "is wrong" not in text


def test_an_old_kill_is_told_and_not_flagged(scene):
    record(scene, scene.pod(status=status(container(restarts=3, last=ended(137, "OOMKilled", 7200)), changed=7000)))
    text = run(scene, "describe", "db-0").out
    assert "3 restarts, the last after exit code 137 (OOMKilled)" in text and "Nothing is wrong" not in text
    assert "conditions" not in scene.usage()


def test_without_the_pods_object_nothing_is_called_well(scene):
    record(scene)
    text = run(scene, "describe", scene.uid).out
    assert "object was not read" in text and "is wrong" not in text
    assert "are not flagged" in run(scene, "top").err


@pytest.mark.parametrize(
    "pod_status",
    [
        HEALTHY,
        status(container(), container(ended(0, "Completed", 30), False, name="first"), changed=30),
        status(container(), initContainerStatuses=[container(ended(0, "Completed", 9), True, 2, name="setup")]),
        status(container(), ephemeralContainerStatuses=[container(ended(130, "Error", 9), False, name="debugger")]),
    ],
    ids=["healthy", "half a Job is done", "an init container succeeded at last", "a debugger has left"],
)
def test_a_well_pod_has_no_flag(scene, pod_status):
    record(scene, scene.pod(status=pod_status))
    assert "conditions" not in scene.usage() and live(scene)[-1] == 0


@pytest.mark.parametrize("has_a_cgroup", [True, False])
def test_a_stuck_pod_is_flagged_and_not_idle(scene, has_a_cgroup):
    if has_a_cgroup:
        record(scene, scene.pod(overdue=600, status=HEALTHY))
    else:
        record_without_its_cgroup(scene, scene.pod(600, False, status={"phase": "Failed"}, finalizers=["a.test/b"]))
    for arguments in (["top", "-n", "shop"], ["top", "db-0"]):
        top = run(scene, *arguments).out
        assert "StuckTerminating" in top and "Idle" not in top
    assert "is wrong" not in run(scene, "describe", "db-0").out
    assert live(scene, "node1")[-1] == "StuckTerminating"


def test_a_pod_in_its_grace_period_is_neither_stuck_nor_well(scene):
    record(scene, scene.pod(overdue=-10, status=HEALTHY))
    text = run(scene, "describe", "db-0").out
    assert "being deleted" in text and "Nothing is wrong" not in text and "Stuck" not in run(scene, "top").out


class Publishing:
    """A sidecar's publisher, with clocks that the test turns. It is its own API client."""

    def __init__(self, scene, folder, monkeypatch):
        self.scene, self.rig, self.written = scene, Rig(folder, monkeypatch), []
        for _ in range(4):
            self.rig.tick()
        self.seconds = 0
        monkeypatch.setattr(publishing, "time", self)
        self.context = SidecarContext(self, "node1", self.rig.sampler, budget=WriteBudget(1000, 0, 1))
        self.pods = LocalPods(self.context, lambda *_: None)
        self.publisher = publishing.PodPublisher(self.context, self.pods, Snapshots(self.context))

    def now(self):
        return NOW + self.seconds

    def monotonic(self):
        return 1000 + self.seconds

    def create(self, kind, document):
        return document | {"metadata": document["metadata"] | {"uid": "made"}}

    def apply(self, kind, document, subresource):
        self.written.append([condition["type"] for condition in document["status"].get("conditions", ())])

    def delete(self, *arguments):
        self.written.append("deleted")

    def run(self, seconds, pod_status, **metadata):
        self.pods.by_cgroup = {uid(0): pod_of(self.scene.pod(status=pod_status, uid=uid(0), **metadata))}
        for _ in range(0, seconds, 2):
            self.publisher.step()
            self.seconds += 2


@pytest.fixture
def sidecar(scene, tmp_path, monkeypatch):
    return Publishing(scene, tmp_path / "node", monkeypatch)


def test_a_healthy_life_costs_one_write(sidecar):
    sidecar.run(4, status(container(waiting("ContainerCreating"), False), phase="Pending", age=0))
    sidecar.run(46, status(container(ready=False), age=0))
    sidecar.run(50, status(container(), age=0, changed=-50))
    sidecar.run(40, status(container(ready=False), age=0, changed=-100), overdue=-130)
    assert sidecar.written == [[]]


def test_a_crash_loop_costs_one_write_however_often_it_turns_and_one_more_to_clear(sidecar):
    sidecar.run(4, HEALTHY)
    for _ in range(3):
        sidecar.run(20, CRASHING)
        sidecar.run(20, status(container(restarts=58, last=ended(1, "Error", 400))))
    assert sidecar.written == [[], ["CrashLooping"]]
    sidecar.run(100, status(container(restarts=58, last=ended(1, "Error", 400))))
    assert sidecar.written == [[], ["CrashLooping"], []]


@pytest.mark.parametrize(("age", "quiet_seconds"), [(0, 58), (86400, 14)], ids=["starting", "was ready"])
def test_a_pod_that_stays_unready_is_flagged_with_no_change_of_its_object(sidecar, age, quiet_seconds):
    sidecar.run(quiet_seconds, status(container(ready=False), age=age, changed=0))
    assert sidecar.written == [[]]
    for _ in range(3):
        sidecar.publisher.step()
        sidecar.seconds += 2
    assert sidecar.written == [[], ["NotReady"]]


@pytest.mark.parametrize("keeps_its_cgroup", [True, False])
def test_a_stuck_pod_is_published_as_such(sidecar, keeps_its_cgroup):
    sidecar.run(4, HEALTHY)
    if not keeps_its_cgroup:
        sidecar.rig.pod.remove()
        for _ in range(6):
            sidecar.rig.tick()
    sidecar.run(100, HEALTHY if keeps_its_cgroup else {"phase": "Failed"}, overdue=0)
    assert sidecar.written[-1] == ["StuckTerminating"] and sidecar.written.count(["StuckTerminating"]) == 1


def test_a_failed_pod_says_so_in_its_last_write(sidecar):
    sidecar.run(4, HEALTHY)
    sidecar.run(30, UNWELL["evicted"][0])
    assert sidecar.written == [[], ["Failed"]]
