"""Plants secrets in what the operator and a sidecar read, and searches all that they write."""

import json
from contextlib import contextmanager

from podthaw.api.kinds import EVENT, LEASE
from podthaw.api.record import format_time
from podthaw.bundle.from_api import events_of
from podthaw.kube.pods import pod_of
from tests.support import log_samples
from tests.support.chain import apply
from tests.support.fake_node import FakeNode, put
from tests.support.kube import dig, until
from tests.support.secrets import SECRET

ERROR = f'mount --password {SECRET} -o pwd={SECRET} Authorization: Bearer {SECRET} {{"secretAccessKey": "{SECRET}"}}'
OUR_KINDS = "podthawconfigs,stuckpods,podusages,nodeusages,podsnapshots,podreleases,historyanswers"


def post(kube, pod, name, reason, message, ago=0):
    subject = {"kind": "Pod"} | {key: pod["metadata"][key] for key in ("name", "namespace", "uid")}
    event = EVENT.document({"name": name, "namespace": subject["namespace"]}) | {"involvedObject": subject}
    fields = {"reason": reason, "message": message, "lastTimestamp": format_time(kube.now() - ago)}
    kube.create(EVENT, event | fields | {"source": {"component": "kubelet"}})


@contextmanager
def denying(kube, namespace):
    """A policy that refuses the last delete of the pod `done`, and every PodUsage, with secrets in its reason."""
    rules = [
        {"apiGroups": [""], "operations": ["DELETE"], "resources": ["pods"], "resourceNames": ["done"]},
        {"apiGroups": ["podthaw.dev"], "operations": ["CREATE", "UPDATE"], "resources": ["podusages"]},
    ]
    policy = {
        "matchConstraints": {
            "namespaceSelector": {"matchLabels": {"kubernetes.io/metadata.name": namespace}},
            "resourceRules": [rule | {"apiVersions": ["*"]} for rule in rules],
        },
        "validations": [{"expression": "false", "message": f"the vault says {ERROR}"}],
    }
    common = {"apiVersion": "admissionregistration.k8s.io/v1", "metadata": {"name": namespace}}
    binding = {"policyName": namespace, "validationActions": ["Deny"]}
    documents = [
        common | {"kind": "ValidatingAdmissionPolicy", "spec": policy},
        common | {"kind": "ValidatingAdmissionPolicyBinding", "spec": binding},
    ]
    apply(kube, *documents)
    try:
        yield
    finally:
        kube.kubectl("delete", "validatingadmissionpolicy,validatingadmissionpolicybinding", namespace)


def wait_on_fuse(tree, uid):
    tree.pod(uid).container("app").set_pids(4100)
    tree.process(4100, state="D", wchan="request_wait_answer", stack=["request_wait_answer"], kill=True)
    mount = f"/var/lib/kubelet/pods/{uid}/volumes/kubernetes.io~csi/pvc-1/mount"
    for pid in (1, 4100):
        tree.set_mounts((mount, "fuse", f"curlftpfs#ftp://backup:{SECRET}@ftp.example.com/"), pid=pid)


def test_nothing_that_the_programs_write_holds_a_planted_secret(world, kube):
    node = world.node("v2", sidecar=False)
    node.tree = tree = FakeNode(world.folder / "node")  # with a /proc of plain files, for its mount table
    pods = {name: world.create_pod(name, node.name) for name in ("mount", "logged", "event", "done")}
    wait_on_fuse(tree, pods["mount"]["metadata"]["uid"])
    for pod in pods.values():
        kube.delete_pod(pod)
    world.set_status(pods["done"], phase="Succeeded", message=ERROR)
    post(kube, pods["event"], "kill", "FailedKillPod", f"error killing pod: the plugin says {ERROR}")
    line = log_samples.klog(f"the future says {ERROR}", uid=pods["logged"]["metadata"]["uid"])
    put(tree.root / "var/log/kubelet.log", line)
    told = {"mount": "ftp://***@ftp.example.com", "logged": "the future says", "event": "the plugin", "done": "vault"}

    with denying(kube, world.namespace):
        programs = [world.start_operator(), node.start_sidecar()]
        for name, words in told.items():
            until(lambda pod=pods[name], words=words: words in str(dig(kube.record(pod), "status.diagnosis")), 90, name)
            record = kube.record(pods[name])  # its Events have the full summary, and the pod's only the team's
            until(lambda of=record, words=words: words in str(kube.events(of)), 90, f"an Event tells of {name}")
        until(lambda: "the vault says" in kube.cli("status", status=(0, 1)).stdout, 90, "the refused write is told")
        commands = [["status"], ["why", "-A"], ["why", "-A", "-o", "json"], ["why", "-A", "-o", "yaml"]]
        results = [kube.cli(*command, status=(0, 1)) for command in commands]

    ours = [event for event in kube.items(EVENT) if event["source"].get("component", "").startswith("podthaw")]
    written = {
        "objects": kube.kubectl("get", OUR_KINDS, "-A", "-o", "json"),
        "events": json.dumps(ours),
        "leases": json.dumps(list(kube.items(LEASE))),
        "commands": "".join(result.stdout + result.stderr for result in results),
        "logs": "".join(program.log.read_text() for program in programs),
        "metrics": "".join(program.get("/metrics") for program in programs),
        "history": "".join(path.read_text(errors="replace") for path in (tree.root / "history").iterdir()),
    }
    assert [name for name, text in written.items() if SECRET in text or not text] == []


def test_a_flood_of_large_events_is_bounded_and_hides_no_failure(world, kube):
    pod = world.create_pod("flooded", None)
    post(kube, pod, "kill", "FailedKillPod", f"{'x ' * 8180}ftp://me:{SECRET}{'y' * 1_000_000}@host", ago=600)
    for number in range(110):
        post(kube, pod, f"pull-{number}", "Pulling", f"image {number}", ago=500 - 4 * number)
    failure, *starts = events_of(kube, pod_of(pod))
    assert failure.reason == "FailedKillPod" and len(failure.message) <= 16384 and SECRET not in failure.message
    assert [event.message for event in starts] == [f"image {number}" for number in range(10, 110)]
