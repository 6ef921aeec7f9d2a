"""On a real node, a PodRelease does only what was approved, and the pods that it harms are told."""

import json

from podthaw.api.kinds import NAMESPACES, POD, RELEASE
from podthaw.api.release import BROKEN_BY_RELEASE
from tests.support.kube import throughout, until
from tests.support.real_node import ON_CALL

IDLE = ["/test/workloads", "idle"]
PRIVILEGED = {"pod-security.kubernetes.io/enforce": "privileged"}


def approve(kube, name, record, action):
    """With no target and no reach."""
    spec = {"stuckPod": record["metadata"]["name"], "podUID": record["spec"]["podUID"], "action": action}
    document = RELEASE.document({"name": name}, spec=spec | {"requestedBy": ON_CALL})
    kube.kubectl("create", f"--as={ON_CALL}", "-f-", stdin=json.dumps(document))
    return name


def status_of(kube, name):
    return kube.get(RELEASE, name).get("status", {})


def test_two_queued_releases_do_not_kill_a_holder_that_came_after_them(lab, kube):
    pod = lab.start("volume", IDLE, volume={"emptyDir": {"medium": "Memory"}})
    mount = f"/var/lib/kubelet/pods/{pod['metadata']['uid']}/volumes/kubernetes.io~empty-dir/data"
    filler = lab.start("filler", IDLE, metadata={"finalizers": ["example.com/backup"]})

    def hold(name):
        lab.background(name, f"--working-directory={mount} sleep 1000")
        return lab.sh(f"systemctl show -P MainPID podthaw-test-{name}")

    first = hold("first-holder")
    kube.delete_pod(pod)
    kube.delete_pod(filler)
    kube.record_with(filler, "status.diagnosis.remedies.0.action", "RemoveFinalizers", 180)
    record = kube.record_with(pod, "status.diagnosis.remedies.0.target", first, 180)

    # One real action uses up the limit for a minute.
    lab.configure(maxActionsPerMinute=1)
    used = approve(kube, f"{lab.namespace}-filler", kube.record(filler), "RemoveFinalizers")
    until(lambda: status_of(kube, used).get("phase") == "Succeeded", 150, lambda: status_of(kube, used))
    names = [approve(kube, f"{lab.namespace}-{number}", record, "KillHolder") for number in (1, 2)]
    until(
        lambda: "limit of actions" in status_of(kube, names[0]).get("detail", ""), 40, lambda: status_of(kube, names[0])
    )
    second = hold("second-holder")
    lab.sh("systemctl stop podthaw-test-first-holder")

    def phases():
        return [status_of(kube, name).get("phase") for name in names]

    until(lambda: not {None, "Pending", "Running"} & set(phases()), 240, phases)
    print(kube.kubectl("get", "podreleases", *names))
    assert phases() == ["Refused", "Refused"]
    kube.record_with(pod, "status.diagnosis.remedies.0.target", second, 180)
    throughout(lambda: lab.sh(f"ls -d /proc/{second}", check=False), 5)


def test_after_abort_fuse_each_bystander_is_told_who_did_it_and_how_to_recover(lab, kube):
    volume, ours, theirs = lab.hung_fuse("read"), lab.namespace, kube.new_namespace(labels=PRIVILEGED)
    reader = lab.start("stuck-reader", ["cat", "/data/file"], volume=volume)
    web = lab.start("web", IDLE, volume=volume)
    try:
        ledger = lab.start("ledger", IDLE, volume=volume, metadata={"namespace": theirs})
        kube.delete_pod(reader)
        affected = sorted([f"{ours}/web", f"{theirs}/ledger"])
        kube.record_with(reader, "status.diagnosis.remedies.0.affects", affected, 180)
        output = kube.cli(
            "release", "stuck-reader", "-n", ours, "--action=AbortFuse", "--yes", f"--as={ON_CALL}"
        ).stdout
        print(output)
        for pod in (web, ledger):
            names = "pod {name} -n {namespace}".format_map(pod["metadata"])
            assert "not connected" in lab.sh(f"stat /proc/{lab.pids(pod)[0]}/root/data/file 2>&1", check=False)
            [event] = until(lambda: [e for e in kube.events(pod) if e["reason"] == BROKEN_BY_RELEASE])  # noqa: B023
            print(event["message"])
            assert event["type"] == "Warning" and ON_CALL in event["message"] and "stuck-reader" not in str(event)
            assert f"kubectl get {names} -o yaml | kubectl replace" in event["message"] and names in output
            assert (theirs if pod is web else ours) not in str(event)
            described = kube.cli("describe", pod["metadata"]["name"], "-n", pod["metadata"]["namespace"]).stdout
            print(described)
            assert event["message"] in described and "is wrong" not in described
        assert not [e for e in kube.events(lab.bystander) if e["reason"] == BROKEN_BY_RELEASE]
    finally:
        for pod in kube.items(POD, theirs):
            kube.delete_pod(pod, grace=1)
        kube.request("DELETE", NAMESPACES.path(theirs))
        until(lambda: not list(kube.items(POD, theirs)), 240, "the other namespace's pod is gone")


def test_the_kubelet_is_not_restarted_while_it_would_kill_a_pod_that_no_longer_fits(lab, kube):
    label = "podthaw-test/pool"
    kube.kubectl("label", "node", lab.name, f"{label}=a", "--overwrite")
    try:
        waiting = lab.start("waiting", IDLE)
        spec = {key: waiting["spec"][key] for key in ("nodeName", "containers", "volumes", "securityContext")}
        spec |= {
            "nodeSelector": {label: "a"},
            "automountServiceAccountToken": False,
            "terminationGracePeriodSeconds": 1,
        }
        picky = lab.running(kube.create(POD, POD.document({"name": "picky", "namespace": lab.namespace}, spec=spec)))
        [pid] = lab.pids(picky)
        lab.sh("systemctl stop kubelet", "systemctl start kubelet")
        kube.kubectl("label", "node", lab.name, f"{label}-")
        kube.delete_pod(waiting)
        lab.diagnosed(waiting, "NodeUnreachable", 150, "has no kubelet process")
        refused = kube.cli("release", "waiting", "-n", lab.namespace, "--yes", status=1).stdout
        print(refused)
        assert f"The kubelet would kill: {lab.namespace}/picky." in refused
        kube.kubectl("label", "node", lab.name, f"{label}=a")
        kube.cli("release", "waiting", "-n", lab.namespace, "--yes")
        throughout(lambda: lab.pids(picky) == [pid], 10)
    finally:
        kube.kubectl("label", "node", lab.name, f"{label}-", check=False)
