"""The sidecar's part of each remedy, in this process and against the real API server, with a crash after each step."""

import os
import shutil
import signal
import sys
import tempfile
from types import SimpleNamespace

import pytest

from podthaw.api.kinds import POD, RELEASE, STUCK_POD
from podthaw.api.record import NODE_LABEL, format_time, parse_time
from podthaw.api.stuck import new_id, stuck_pod_of
from podthaw.explain.terminating.diagnosis import examine
from podthaw.kube.client import Client
from podthaw.node import cri
from podthaw.remedy.catalog import NODE_ACTIONS
from podthaw_sidecar import evidence
from podthaw_sidecar.actions import children, pod_tasks
from podthaw_sidecar.actions.check import RequestCheck
from podthaw_sidecar.actions.runner import executor_of
from podthaw_sidecar.context import SidecarContext
from podthaw_sidecar.pods import LocalPods
from podthaw_sidecar.sampler.loop import Sampler
from podthaw_sidecar.stuck_pods import StuckPods
from tests.support import grpc_server
from tests.support.fake_node import Cgroup
from tests.support.kube import until
from tests.support.remedy_scenes import OTHER_UID, RemedyScene

# The others are in test_crashes.py and test_repairs.py.
REMEDIES = [action for action in NODE_ACTIONS if action not in ("Kill", "KillAndThaw", "Thaw")]


class Crash(BaseException):
    pass


class Rig:
    """Plays the operator for one pod at a time."""

    def __init__(self, world, monkeypatch, serve):
        self.world, self.kube, self._serve, self._made = world, world.kube, serve, []
        world.plane.add_node("node")
        self._kubeconfig = str(world.plane.kubeconfig(world.plane.pod_token("podthaw-sidecar", "node")[0]))
        monkeypatch.setattr(evidence, "_GAP_SECONDS", 0)
        monkeypatch.setattr(children, "_run", self._child)
        self._note(
            monkeypatch, [signal], "pidfd_send_signal", lambda pidfd, number: ("signal", self._pid(pidfd), number)
        )
        modules = [pod_tasks, *(sys.modules[executor_of(name).__module__] for name in ("LiftLimits", "AbortFuse"))]
        self._note(monkeypatch, modules, "write_kernel_file", lambda path, value: ("write", path, value))

    def _pid(self, pidfd):
        with open(f"/proc/self/fdinfo/{pidfd}") as info:
            return next(int(line.split()[1]) for line in info if line.startswith("Pid:"))

    def _note(self, monkeypatch, modules, name, describe):
        original = getattr(modules[0], name)

        def noting(*arguments):
            effect = describe(*arguments)
            original(*arguments)
            self._happened(effect)

        for module in modules:
            monkeypatch.setattr(module, name, noting)

    def _happened(self, effect):
        self.scene.effects.append(effect)
        self.scene.react()

    def _child(self, command, seconds=0):
        if "show" in command:
            return "".join(f"{key}={value}\n" for key, value in self.scene.unit.items())
        self._happened(("systemctl", *command[5:]) if command[0] == "chroot" else ("call", *command[4:]))
        return ""

    def stuck_pod(self, action, beside=None, **metadata):
        """On a node of its own, or `beside` an earlier scene. `action` names a scene, whose name begins with its remedy."""
        name, kube = f"pod-{len(self._made)}", self.kube
        container = {"name": "app", "image": "none", "lifecycle": {"postStart": {"exec": {"command": ["x"]}}}}
        spec = {"nodeName": "node", "terminationGracePeriodSeconds": 1, "containers": [container]}
        self.pod = pod = kube.create(
            POD, POD.document({"name": name, "namespace": self.world.namespace, **metadata}, spec=spec)
        )
        root = beside.root if beside else tempfile.mkdtemp()  # a socket needs a short path
        self.scene = RemedyScene(root, pod["metadata"]["uid"], self._serve)
        self._made.append(self.scene)
        getattr(self.scene, action)()
        self.world.set_status(pod, phase="Running", containerStatuses=[self.scene.pod_status(action)])
        if not beside:
            self.start_sidecar()
            kube.request("DELETE", STUCK_POD.path())
        kube.delete_pod(pod, grace=0 if action == "KillOrphans" else None)
        if deleted := kube.find(pod):
            until(lambda: kube.now() > parse_time(deleted["metadata"]["deletionTimestamp"]))
        self.name = f"{self.world.namespace}.{name}"
        about = {"namespace": self.world.namespace, "podName": name, "podUID": self.scene.uid, "nodeName": "node"}
        metadata = {"name": self.name, "labels": {NODE_LABEL: "node"}}
        kube.create(STUCK_POD, STUCK_POD.document(metadata, spec=about | {"probeID": "first"}))
        self.step()
        evidence, found = self.record.status.evidence, self._pods.cache.get(self.scene.uid)
        case = RequestCheck(self.context, self._pods, None).case_of(self.scene.uid, found, evidence)
        self.diagnosis = examine(case).diagnosis
        assert self.diagnosis.remedies[0].action == action.partition("_")[0], self.diagnosis
        return self.diagnosis.remedies[0]

    def start_sidecar(self):
        self.context = SidecarContext(Client("podthaw-sidecar", self._kubeconfig), "node", Sampler(self.scene.root))
        self._pods = LocalPods(self.context, lambda old, new: None)
        self._pods.cache._list()
        kubelet = SimpleNamespace(waited_seconds=lambda _: 600)
        self._stuck = StuckPods(
            self.context, self._pods, evidence.EvidenceCollector(self.context, self._pods, kubelet), lambda: None
        )

    def step(self):
        self._pods.cache._list()
        self._stuck.cache._list()
        self._stuck.step()

    @property
    def record(self):
        return stuck_pod_of(self.kube.get(STUCK_POD, self.name))

    def request(self, remedy, forged=None, **changes):
        """As the operator would for an approval, but for the changes to the approval and what is forged in the request."""
        reach = {"affects": remedy.affects, "affectsUnknown": remedy.affects_unknown, "wholeNode": remedy.whole_node}
        spec = {"stuckPod": self.name, "podUID": self.scene.uid, "action": remedy.action, "target": remedy.target}
        spec |= {"reach": reach, "requestedBy": self.world.admin} | changes
        made = self.kube.request("POST", RELEASE.path(), RELEASE.document({"generateName": "r-"}, spec=spec))[
            "metadata"
        ]
        request = {"id": made["uid"], "release": made["name"], "action": remedy.action, "target": remedy.target}
        request |= {
            "dryRun": False,
            "evidenceID": self.record.status.evidence.id,
            "expiresAt": format_time(self.kube.now() + 45),
        }
        self.kube.merge(STUCK_POD, self.name, None, {"spec": {"request": request | (forged or {})}})
        self.request_id = (request | (forged or {}))["id"]

    def neighbour(self, name, namespace=None, mounts=(), spec=None, **metadata):
        """A running pod on the scene's node, and the PID of its process."""
        spec = {"nodeName": "node", "containers": [{"name": "app", "image": "none"}], **(spec or {})}
        metadata |= {"name": name, "namespace": namespace or self.world.namespace}
        pod, pid = self.kube.create(POD, POD.document(metadata, spec=spec)), self.scene.spawn()
        self.scene.node.pod(pod["metadata"]["uid"]).container(name).set_pids(pid)
        self.scene.node.set_mounts(*mounts, pid=pid)
        return pod, pid

    def look_again(self):
        """The first remedy, now that the node has changed."""
        self.kube.merge(STUCK_POD, self.name, None, {"spec": {"probeID": new_id()}})
        self.step()
        found = self._pods.cache.get(self.scene.uid)
        case = RequestCheck(self.context, self._pods, None).case_of(self.scene.uid, found, self.record.status.evidence)
        return examine(case).diagnosis.remedies[0]

    def outcome(self):
        self.step()
        [action] = [action for action in self.record.status.actions if action.id == self.request_id]
        return action

    def end(self):
        for scene in self._made:
            scene.end()
            shutil.rmtree(scene.root, ignore_errors=True)


@pytest.fixture
def rig(world, monkeypatch):
    with grpc_server.serving() as serve:
        yield (rig := Rig(world, monkeypatch, serve))
        rig.end()


@pytest.mark.parametrize("action", REMEDIES)
def test_a_remedy_touches_its_target_once_at_most_wherever_the_sidecar_dies(rig, monkeypatch, action):
    for dies_in in ("carry_out", "verify", None):
        remedy = rig.stuck_pod(action)
        rig.request(remedy, dryRun=True)
        assert (rig.outcome().outcome, rig.scene.effects) == ("DryRun", [])
        rig.request(remedy)
        with monkeypatch.context() as patch:
            if dies_in:
                patch.setattr(executor_of(action), dies_in, lambda *_: (_ for _ in ()).throw(Crash))
                with pytest.raises(Crash):
                    rig.step()
                assert rig.record.status.actions[-1].outcome == "Started"
            else:
                assert rig.outcome().outcome == "Succeeded", rig.outcome()
        rig.start_sidecar()
        done, happened = rig.outcome(), dies_in != "carry_out"
        assert sorted(rig.scene.effects) == sorted(rig.scene.expected * happened), done
        can_tell = dies_in is None or (happened and getattr(executor_of(action), "leaves_a_trace", True))
        assert (done.outcome, done.requested_by) == ("Succeeded" if can_tell else "Interrupted", rig.world.admin), done


@pytest.mark.parametrize(
    ("approval", "forged", "words"),
    [
        ({}, {"release": None}, "waits for a PodRelease"),
        ({}, {"release": "made-up"}, "is gone"),
        ({}, {"id": "again"}, "not this request's"),
        ({}, {"target": "/var/lib/lxcfs"}, "own samples"),
        ({}, {"action": "Kill"}, "own samples"),
        ({"target": "/var/lib/lxcfs"}, {"target": "/var/lib/lxcfs"}, "no longer on offer"),
        ({"podUID": OTHER_UID}, {}, "not this StuckPod's pod"),
        ({"stuckPod": "another"}, {}, "not this StuckPod's pod"),
        ({"target": None}, {}, "does not say what was approved"),
    ],
)
def test_the_sidecar_does_only_what_a_release_that_it_reads_itself_approves(rig, approval, forged, words):
    rig.request(rig.stuck_pod("AbortFuse"), forged, **approval)
    assert (rig.outcome().outcome, rig.scene.effects) == ("Refused", []) and words in rig.outcome().detail


def test_the_sidecar_refuses_an_action_that_its_catalog_lacks(rig):
    rig.request(rig.stuck_pod("AbortFuse"), {"action": "RebootNode"})
    done = rig.outcome()
    assert (done.outcome, done.detail) == ("Refused", "This sidecar carries out no action named RebootNode.")
    assert rig.scene.effects == []


def test_a_pod_that_mounts_it_after_the_approval_makes_the_sidecar_refuse(rig):
    rig.request(remedy := rig.stuck_pod("AbortFuse"))
    assert not remedy.affects and not remedy.affects_unknown
    rig.scene.node.set_mounts(("/a", "tmpfs", "a"), ("/elsewhere", "fuse.bucket", "bucket"), pid=rig.scene.bystander)
    assert "1 pod more than was approved" in rig.outcome().detail and not rig.scene.effects


def test_a_restart_that_would_kill_containers_is_refused(rig):
    rig.request(rig.stuck_pod("RestartService"))
    Cgroup(rig.scene.node, "system.slice/containerd.service").set_pids(rig.scene.spawn("containerd-shim"))
    rig.scene.unit |= {"KillMode": "mixed", "ControlGroup": "/system.slice/containerd.service"}
    assert "would kill running containers" in rig.outcome().detail and not rig.scene.effects


def test_a_mount_that_something_took_hold_of_is_not_unmounted(rig):
    rig.request(rig.stuck_pod("Unmount"))
    rig.scene.node.set_mounts((rig.scene.volume, "nfs4", "192.0.2.9:/export"), pid=rig.scene.bystander)
    os.symlink(rig.scene.volume, rig.scene.root / f"proc/{rig.scene.bystander}/cwd")
    assert (rig.outcome().outcome, rig.scene.effects) == ("Refused", [])


def test_an_orphan_keeps_its_opt_out(rig):
    rig.request(rig.stuck_pod("KillOrphans", annotations={"podthaw.dev/remediation": "off"}))
    assert "annotation" in rig.outcome().detail and not rig.scene.effects


def test_a_static_pod_is_no_orphan_whatever_its_uid_looks_like(rig):
    rig.request(rig.stuck_pod("KillOrphans"))
    rig.world.create_pod("static", "node", annotations={"kubernetes.io/config.mirror": rig.scene.uid})
    assert (rig.outcome().outcome, rig.scene.effects) == ("Refused", [])


@pytest.mark.parametrize(("source", "outcome"), [("file", "Refused"), ("api", "Succeeded")])
def test_a_sidecar_that_never_saw_the_pod_asks_the_runtime_whether_it_is_static(rig, source, outcome):
    remedy = rig.stuck_pod("KillOrphans")
    annotations = [cri.Annotation("kubernetes.io/config.source", source)]
    rig.scene.serve_runtime([cri.AnnotatedSandbox("5a" * 32, cri.SandboxMetadata(rig.scene.uid), annotations)])
    rig.start_sidecar()
    rig.kube.merge(STUCK_POD, rig.name, None, {"spec": {"probeID": "second"}})
    rig.step()
    rig.request(remedy)
    assert rig.outcome().outcome == outcome and bool(rig.scene.effects) == (source == "api")
