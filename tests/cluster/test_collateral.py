"""What a remedy costs beyond the stuck pod: it is avoided where it can be, and otherwise told to all whom it concerns."""

import shlex
import shutil
import signal
import subprocess
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
from msgspec.structs import replace

from podthaw.api.kinds import CLAIM, NAMESPACES, NODE, POD, RELEASE, STUCK_POD, VOLUME, Kind
from podthaw.api.record import to_json
from podthaw.node import cri
from podthaw.remedy.bystanders import message_to_bystander
from podthaw_cli.render.remedies import bystander_lines
from podthaw_sidecar.actions import services
from podthaw_sidecar.actions.runner import executor_of
from tests.cluster.test_releases import ALICE, alice_may_release, approve, ended, held, offering, on_a_terminal  # noqa: F401
from tests.cluster.test_remedies import Crash, rig  # noqa: F401
from tests.support.kube import throughout, until

# ruff: noqa: F811
MERGE = "application/merge-patch+json"
WEBHOOKS = Kind("admissionregistration.k8s.io/v1", "ValidatingWebhookConfiguration", namespaced=False)
FUSE = [("/a", "tmpfs", "a"), ("/data", "fuse.bucket", "bucket")]  # its device is the scene's second mount's


def owned(kube):
    """References to a controller that exists, or the garbage collector would delete the pod."""
    owner = kube.get(NAMESPACES, "default")["metadata"]
    return [NAMESPACES.reference(owner["name"], owner["uid"]) | {"controller": True}]


def told(kube, pod):
    return [event for event in kube.events(pod) if event["reason"] == "BrokenByRelease"]


def test_bystanders_are_told_though_the_sidecar_dies_after_the_abort_and_the_operator_is_down(rig, kube, monkeypatch):
    rig.stuck_pod("AbortFuse")
    bank = kube.new_namespace()
    ledger, _ = rig.neighbour("ledger-0", bank, FUSE, ownerReferences=owned(kube))
    bare, _ = rig.neighbour("bare", mounts=FUSE)
    unrelated, _ = rig.neighbour("unrelated")
    remedy = rig.look_again()
    rig.request(remedy, dryRun=True)
    assert rig.outcome().outcome == "DryRun"
    rig.request(remedy)
    with monkeypatch.context() as patch, pytest.raises(Crash):
        patch.setattr(executor_of("AbortFuse"), "verify", lambda *_: (_ for _ in ()).throw(Crash))
        rig.step()
    rig.start_sidecar()
    assert rig.outcome().outcome == "Interrupted"
    kube.delete_pod(rig.pod, grace=0)

    rig.world.start_operator()
    [event] = until(lambda: told(kube, ledger), 30)
    message = event["message"]
    print(message)
    assert (event["type"], event["metadata"]["namespace"]) == ("Warning", bank)
    assert message.startswith("admin approved") and message.endswith(f"kubectl delete pod ledger-0 -n {bank}")
    assert not [name for name in (rig.world.namespace, "pod-0", "bare", "/mnt", rig.scene.uid) if name in str(event)]
    assert "kubectl replace" in until(lambda: told(kube, bare))[0]["message"] and not told(kube, unrelated)
    described = kube.cli("describe", "ledger-0", "-n", bank).stdout
    assert f"BrokenByRelease: {message}" in described and "is wrong" not in described


def test_the_command_prints_how_to_restart_each_bystander(rig, kube):
    rig.stuck_pod("AbortFuse")
    rig.neighbour("web", mounts=FUSE, ownerReferences=owned(kube))
    remedy = rig.look_again()
    status = {"phase": "Stuck", "diagnosis": to_json(replace(rig.diagnosis, remedies=[remedy]))}
    kube.request("PATCH", STUCK_POD.path(rig.name) + "/status", {"status": status}, MERGE)
    with ThreadPoolExecutor(1) as pool:
        command = pool.submit(kube.cli, "release", "pod-0", "-n", rig.world.namespace, "--yes", "--timeout=20")
        [made] = [release["metadata"] for release in until(lambda: list(kube.items(RELEASE)))]
        request = {"id": made["uid"], "release": made["name"]}
        rig.request(remedy, request)
        assert rig.outcome().outcome == "Succeeded"
        for path, phase in ((STUCK_POD.path(rig.name), "Resolved"), (RELEASE.path(made["name"]), "Succeeded")):
            kube.request("PATCH", f"{path}/status", {"status": {"phase": phase, "detail": "Done."}}, MERGE)
        output = command.result().stdout
    print(output)
    assert "need restarting" in output and f"  kubectl delete pod web -n {rig.world.namespace}\n" in output


@pytest.mark.slow
def test_a_record_is_not_retired_while_a_bystanders_namespace_fails_to_take_the_event(rig, kube):
    rig.stuck_pod("AbortFuse")
    guarded = kube.new_namespace(labels={"events": "guarded"})
    delayed, _ = rig.neighbour("a", guarded, FUSE)
    prompt, _ = rig.neighbour("b", mounts=FUSE)
    rig.request(rig.look_again())
    assert rig.outcome().outcome == "Succeeded"
    webhook = {
        "name": "events.example.com",
        "clientConfig": {"service": {"namespace": guarded, "name": "none"}},
        "rules": [{"apiGroups": [""], "apiVersions": ["v1"], "operations": ["CREATE"], "resources": ["events"]}],
        "namespaceSelector": {"matchLabels": {"events": "guarded"}},
        "admissionReviewVersions": ["v1"],
        "sideEffects": "None",
    }
    guard = kube.create(WEBHOOKS, WEBHOOKS.document({"name": "events"}) | {"webhooks": [webhook]})
    try:
        kube.delete_pod(rig.pod, grace=0)
        rig.world.start_operator()
        kube.record_with(rig.pod, "status.phase", "Resolved")
        throughout(lambda: not told(kube, delayed), 4)
        assert told(kube, prompt)
    finally:
        kube.delete(WEBHOOKS, "events", None, guard["metadata"]["uid"])
    until(lambda: told(kube, delayed))


def test_a_pod_whose_process_is_killed_is_told_and_so_is_whoever_asked(rig, kube):
    rig.stuck_pod("KillHolder")
    [(_, first_holder, _)] = rig.scene.expected
    shutil.rmtree(rig.scene.root / f"proc/{first_holder}")
    backup, pid = rig.neighbour("backup", mounts=[(rig.scene.volume, "tmpfs", "tmpfs")], ownerReferences=owned(kube))
    (rig.scene.root / f"proc/{pid}/cwd").symlink_to(rig.scene.volume)
    (rig.scene.root / f"proc/{pid}/cgroup").write_text(f"0::/kubepods/burstable/pod{backup['metadata']['uid']}/a\n")
    rig.scene._kills(pid)
    rig.request(rig.look_again())
    action = rig.outcome()
    assert action.outcome == "Succeeded"
    assert bystander_lines(action)[1:] == [f"  kubectl delete pod backup -n {rig.world.namespace}"]
    assert f"(PID {pid} on the node) was killed" in message_to_bystander(action, action.bystanders[0])


def test_every_pod_on_a_cephfs_superblock_is_in_the_reach_and_needs_a_restart(rig, kube):
    rig.stuck_pod("Unmount_ceph")
    rig.neighbour("running", mounts=[("/data", "ceph", "192.0.2.10:6789:/volumes/b")])
    starting, _ = rig.neighbour("starting")
    # Its volume is mounted, and so far only the kubelet's own mount namespace shows that.
    volume = f"/var/lib/kubelet/pods/{starting['metadata']['uid']}/volumes/kubernetes.io~csi/pv/mount"
    kubelet = rig.scene.spawn("kubelet")
    rig.scene.node.set_mounts((volume, "ceph", "192.0.2.9:6789:/volumes/c"), pid=kubelet)
    remedy = rig.look_again()
    assert remedy.affects == [f"{rig.world.namespace}/running", f"{rig.world.namespace}/starting"]
    assert "stays so after its server is back" in remedy.destroys
    rig.request(remedy)
    assert [(b.name, b.harm) for b in rig.outcome().bystanders] == [
        ("running", "MountBroken"),
        ("starting", "MountBroken"),
    ]


def test_the_same_hook_of_two_replicas_is_killed_in_one_batch(rig, kube):
    first_remedy, first, first_name = rig.stuck_pod("KillHook"), rig.scene, rig.name
    second_remedy, second, second_name = rig.stuck_pod("KillHook", beside=first), rig.scene, rig.name
    rig.request(second_remedy)
    rig.scene, rig.name = first, first_name
    rig.request(first_remedy)
    hooks = [pid for _, pid, _ in first.expected + second.expected]
    first.react = lambda: [shutil.rmtree(first.root / f"proc/{pid}", ignore_errors=True) for _, pid, _ in first.effects]
    rig.step()
    outcomes = [kube.get(STUCK_POD, name)["status"]["actions"][0]["outcome"] for name in (first_name, second_name)]
    assert outcomes == ["Succeeded"] * 2 and sorted(pid for _, pid, _ in first.effects) == sorted(hooks)


def test_a_restart_that_takes_the_kubelet_along_is_refused_while_a_pod_no_longer_fits_the_node(rig, kube):
    remedy = rig.stuck_pod("RestartService")
    rig.neighbour("gpu-job", kube.new_namespace(), spec={"nodeSelector": {"pool": "gpu"}})
    rig.scene.unit["RequiredBy"] = "kubelet.service"  # as on OpenShift
    rig.request(remedy)
    refused = rig.outcome()
    assert (refused.outcome, rig.scene.effects) == ("Refused", []) and "gpu-job" not in refused.detail
    assert "/gpu-job" in bystander_lines(refused)[0]
    kube.merge(NODE, "node", None, {"metadata": {"labels": {"pool": "gpu"}}})
    rig.request(remedy)
    assert rig.outcome().detail == "Restarted containerd.service, and with it kubelet.service."


def test_crio_is_not_killed_while_it_stops(rig, monkeypatch):
    monkeypatch.setattr(services, "_STOP_SECONDS", 0)
    monkeypatch.setattr(services.RestartService, "verify_seconds", 0)
    remedy = rig.stuck_pod("RestartService_crio")
    rig.request(remedy)
    outcome = rig.outcome().outcome
    assert ("signal", rig.scene.crio, signal.SIGKILL) not in rig.scene.effects and outcome == "Started"
    assert "wipes all images" in remedy.destroys
    shutil.rmtree(rig.scene.root / f"proc/{rig.scene.crio}")
    rig.scene.unit["ActiveEnterTimestampMonotonic"] = int(time.monotonic() * 1e6)
    assert rig.outcome().outcome == "Succeeded"


@pytest.mark.parametrize("outlasts_the_report", [False, True])
def test_a_slow_stop_of_the_sandbox_is_neither_cut_off_nor_waited_for(rig, monkeypatch, outlasts_the_report):
    rig.request(rig.stuck_pod("RemoveSandbox"))
    go_on, call, deadlines = threading.Event(), cri.call, []

    def slow(path, seconds, method, *rest):
        if method == "StopPodSandbox":
            deadlines.append(seconds)
            go_on.wait(3)
        return call(path, seconds, method, *rest)

    monkeypatch.setattr(cri, "call", slow)
    monkeypatch.setattr(services, "_WAIT_SECONDS", 0, raising=False)
    assert rig.outcome().outcome == "Started" and until(lambda: deadlines)[0] >= 120  # the kubelet's own deadline
    if outlasts_the_report:
        monkeypatch.setattr(services, "_REPORT_SECONDS", 0)
        assert "stays open" in rig.outcome().detail
    go_on.set()
    until(lambda: rig.scene.effects == rig.scene.expected and rig.outcome().outcome != "Started")
    assert rig.outcome().outcome == ("Failed" if outlasts_the_report else "Succeeded")


def test_the_sidecar_counts_rehearsals_apart_from_actions(rig):
    rig.world.configure(maxActionsPerNodePerMinute=1)
    remedy, outcomes = rig.stuck_pod("AbortFuse"), []
    for dry_run in (True, True, False):
        rig.request(remedy, dryRun=dry_run)
        outcomes.append(rig.outcome().outcome)
    assert outcomes == ["DryRun", "Refused", "Succeeded"]


def test_a_rehearsal_delays_no_action_and_is_not_listed_as_succeeded(world, kube):
    world.configure(maxActionsPerMinute=1)
    world.start_operator()
    record = offering(kube, held(world, "held", "example.com/x"), "RemoveFinalizers")
    names = []
    for dry_run in (True, False):
        names.append(approve(kube, record, "RemoveFinalizers", dryRun=dry_run))
        status = until(lambda: kube.get(RELEASE, names[-1]).get("status"))
        assert "limit of actions" not in status["detail"] and ended(kube, names[-1])[0] == "Succeeded"
    rehearsal, action = (kube.kubectl("get", "podrelease", name).split() for name in names)
    assert "Rehearsed" in rehearsal and "Succeeded" not in rehearsal and "Succeeded" in action


def test_release_names_each_claim_that_goes_with_the_pod_and_what_becomes_of_its_data(world, kube):
    namespace, size = world.namespace, {"storage": "1Gi"}
    claim_spec = {"accessModes": ["ReadWriteMany"], "resources": {"requests": size}}
    volumes = [{"name": name, "persistentVolumeClaim": {"claimName": name}} for name in ("doomed", "kept", "other")]
    volumes.append({"name": "scratch", "ephemeral": {"volumeClaimTemplate": {"spec": claim_spec}}})
    metadata = {"name": "db", "namespace": namespace, "finalizers": ["example.com/x"]}
    pod = kube.create(
        POD, POD.document(metadata, spec={"containers": [{"name": "a", "image": "a"}], "volumes": volumes})
    )
    for name, policy in (("doomed", "Delete"), ("kept", "Retain"), ("other", "Delete"), ("db-scratch", "Delete")):
        spec = {"capacity": size, "accessModes": ["ReadWriteMany"], "nfs": {"server": "192.0.2.9", "path": "/"}}
        kube.create(
            VOLUME,
            VOLUME.document({"name": f"{namespace}-{name}"}, spec=spec | {"persistentVolumeReclaimPolicy": policy}),
        )
        metadata = {"name": name, "namespace": namespace, "finalizers": ["kubernetes.io/pvc-protection"]}
        if name == "db-scratch":
            metadata["ownerReferences"] = [POD.reference("db", pod["metadata"]["uid"])]
        claim = kube.create(CLAIM, CLAIM.document(metadata, spec=claim_spec | {"volumeName": f"{namespace}-{name}"}))
        if name in ("doomed", "kept"):
            kube.delete(CLAIM, name, namespace, claim["metadata"]["uid"])
    kube.delete_pod(pod)
    world.start_operator()
    offering(kube, pod, "RemoveFinalizers")
    output = kube.cli("release", "db", "-n", namespace, "--dry-run", f"--as={ALICE}").stdout
    print(output)
    doomed, kept, scratch = (line for line in output.splitlines() if line.startswith("The claim"))
    assert "/doomed is being deleted" in doomed and "ALL DATA" in doomed
    assert "/kept is being deleted" in kept and "its data stay" in kept
    assert "/db-scratch belongs to the pod" in scratch and "ALL DATA" in scratch
    subprocess.run([*kube.kubectl_command, *shlex.split(doomed.partition("run: kubectl ")[2])], check=True)
    assert kube.get(VOLUME, f"{namespace}-doomed")["spec"]["persistentVolumeReclaimPolicy"] == "Retain"

    kube.kubectl("delete", "pvc", "other", "-n", namespace, "--wait=false")  # which the StuckPod does not know yet
    assert "/other is being deleted" in on_a_terminal(kube, b"\n", "release", "db", "-n", namespace).stdout
