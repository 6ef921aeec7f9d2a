"""Readiness probes that fail for reasons which look alike in the API, and an init container that waits for a peer."""

import json
import time

from podthaw.api.kinds import POD, POD_USAGE
from tests.support.kube import dig, until
from tests.support.probe_faults import build_probe_faults
from tests.support.real_node import FILES

PROGRAM = "/test/probe_faults"
PROBE = {"readinessProbe": {"httpGet": {"path": "/", "port": 8080}, "periodSeconds": 3}}
LIMIT = {"resources": {"limits": {"cpu": "20m"}}}
# By the pod's name: its arguments, more of its container, the cause, and words of the summary.
FAULTS = {
    "silent": ("silent 0.0.0.0 8080", {}, "NotListening", "othing listened on port 8080"),
    "other-port": ("serve 0.0.0.0 9090", {}, "ProbeWrongPort", "listened on port 9090"),
    "loopback": ("serve 127.0.0.1 8080", {}, "ListensOnLoopback", "127.0.0.1:8080"),
    "full-queue": ("full 0.0.0.0 8080", {}, "ListenOverflow", "accept queue of port 8080 was full"),
    "throttled": ("busy 0.0.0.0 8080", LIMIT, "Throttled", "CPU limit of 20m"),
    "frozen": ("serve 0.0.0.0 8080", {}, "Frozen", "cgroup was frozen"),
    "deadlocked": ("deadlock 0.0.0.0 8080", {}, "Deadlocked", "a mutex that thread"),
}


def create_waiting_pod(node):
    """Its init container waits for a Service whose pod is Ready and never answers."""
    node.create("db", [PROGRAM, "deaf", "0.0.0.0", "5432"], metadata={"labels": {"app": "db"}})
    node.kube.kubectl("expose", "pod", "db", "--port=5432", "-n", node.namespace)
    service = node.kube.request("GET", f"/api/v1/namespaces/{node.namespace}/services/db")
    container = {"image": node.image, "volumeMounts": [{"name": "test", "mountPath": "/test"}]}
    spec = {
        "nodeName": node.name,
        "terminationGracePeriodSeconds": 2,
        "automountServiceAccountToken": False,
        "volumes": [{"name": "test", "hostPath": {"path": FILES}}],
        "initContainers": [
            container | {"name": "await-db", "command": [PROGRAM, "ask", service["spec"]["clusterIP"], "5432"]}
        ],
        "containers": [container | {"name": "app", "command": [PROGRAM, "silent", "0.0.0.0", "0"]}],
    }
    node.kube.create(POD, POD.document({"name": "init", "namespace": node.namespace}, spec=spec))


def test_each_failing_probe_gets_its_reason_from_the_node(node, tmp_path):
    script = f"cd {FILES}; cat > new; chmod +x new; mv new probe_faults"
    node.run("sh", "-ec", script, stdin=build_probe_faults(tmp_path).read_bytes())
    pods = {
        name: node.create(name, [PROGRAM, *arguments.split()], **PROBE, **more)
        for name, (arguments, more, _, _) in FAULTS.items()
    }
    node.create("healthy", [PROGRAM, "serve", "0.0.0.0", "8080"], **PROBE)
    create_waiting_pod(node)
    frozen = node.running(pods["frozen"])
    until(lambda: dig(node.kube.find(frozen), "status.containerStatuses.0.ready"), 120, "the pod to freeze is ready")
    node.freeze(node.container_cgroup(frozen))

    expected = {name: (cause, words) for name, (_, _, cause, words) in FAULTS.items()}
    expected["init"] = "InitContainerWaits", "the Service db"
    deadline = time.monotonic() + 210
    while True:
        time.sleep(20)
        findings = json.loads(node.kube.cli("why", "-n", node.namespace, "-o", "json").stdout)["findings"]
        told = [(one["subject"]["name"], one["cause"], one["summary"], one["certainty"]) for one in findings]
        misses = [
            name
            for name, (cause, words) in expected.items()
            if not any(one[:2] == (name, cause) and words in one[2] and one[3] == "Confirmed" for one in told)
        ]
        if not misses or time.monotonic() > deadline:
            break
    for finding in findings:
        print(f"{finding['subject']['name']}: {finding['cause']}: {finding['summary']}\n  {finding['nextStep']}")
    checkups = {
        usage["metadata"]["name"]: dig(usage, "status.checkups") for usage in node.kube.items(POD_USAGE, node.namespace)
    }
    assert not misses, {name: checkups.get(name) for name in misses}
    assert {one[0] for one in told} == set(expected)
    assert not checkups.get("healthy") and not checkups.get("db")
