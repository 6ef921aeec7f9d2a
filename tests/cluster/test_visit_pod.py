"""The life of a visit's pod, under the real Job controller, Pod Security, RBAC and quotas."""

import os
import secrets
import signal
import subprocess
import sys

import psutil
import pytest

from podthaw.api.kinds import JOB, LIMIT_RANGE, POD, QUOTA
from podthaw.errors import UnusableInput
from podthaw.kube.client import ApiError
from podthaw_cli.backends.cluster import Cluster
from podthaw_cli.scope import Scope
from podthaw_cli.visit import pod as visit_pod
from podthaw_cli.visit import startup, stream
from podthaw_cli.visit.collector import Call
from tests.support.kube import TOP, dig, until
from tests.support.proxy import Proxy
from tests.support.visited_cluster import status_with, visited_cluster

pytestmark = pytest.mark.slow

ECHO = "import sys; sys.stdout.buffer.write(sys.stdin.buffer.read())"
PRESSURE = {"DiskPressure": "True"}
POLICY = """
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata: {{name: {namespace}}}
spec:
  matchConstraints: {{resourceRules: [{{apiGroups: [""], apiVersions: [v1], operations: [CREATE], resources: [pods]}}]}}
  validations: [{{expression: "request.namespace != '{namespace}' || {allowed}", message: no host namespaces}}]
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata: {{name: {namespace}}}
spec: {{policyName: {namespace}, validationActions: [Deny]}}
"""
PLAIN_POD = {"containers": [{"name": "c", "image": "none"}]}


@pytest.fixture(scope="module")
def kubelet(tmp_path_factory):
    with visited_cluster(tmp_path_factory.mktemp("visited")) as kubelet:
        yield kubelet


class Visits:
    def __init__(self, kubelet, folder):
        self.kubelet, self.kube, self.folder = kubelet, kubelet.kube, folder
        self.namespace = self.kube.new_namespace(labels={"pod-security.kubernetes.io/enforce": "privileged"})
        self.clients = []

    def node(self, *arguments, **options):
        return self.kubelet.add_node(f"node-{secrets.token_hex(3)}", *arguments, **options)

    def run(self, node, script=ECHO, stdin=b"x", client=None, **scope):
        scope = Scope(**{"kubeconfig": self.kube.kubeconfig, "visit_namespace": self.namespace} | scope)
        return visit_pod.run_on_node(
            Cluster(scope, client), scope, node, Call([sys.executable, "-c", script], stdin, 20)
        )

    def refusal(self, node, **options):
        with pytest.raises(UnusableInput) as error:
            self.run(node, **options)
        print(error.value)
        assert not self.left() and "\n" not in str(error.value)
        return str(error.value)

    def start(self, *nodes, kubeconfig=None):
        """A client whose collectors write down their PIDs, and then go on for good."""
        script = f"import os, time; open(f'{self.folder}/{{os.getpid()}}.pid', 'w'); time.sleep(60)"
        command = ["-m", "tests.support.visited_cluster", "client", kubeconfig or self.kube.kubeconfig]
        self.clients.append(
            subprocess.Popen(
                [sys.executable, *command, self.namespace, script, *nodes], cwd=TOP, stderr=subprocess.PIPE, text=True
            )
        )
        return self.clients[-1]

    def collectors(self):
        pids = {int(path.stem) for path in self.folder.glob("*.pid")}
        return [
            p for p in psutil.process_iter(["status"]) if p.pid in pids and p.info["status"] != psutil.STATUS_ZOMBIE
        ]

    def left(self):
        return [one["metadata"]["name"] for kind in (JOB, POD) for one in self.kube.items(kind, self.namespace)]

    def occupy(self, node, **requests):
        spec = {"nodeName": node, "containers": [{"name": "c", "image": "none", "resources": {"requests": requests}}]}
        self.kube.create(POD, POD.document({"generateName": "other-", "namespace": "default"}, spec=spec))

    def add(self, kind, **spec):
        name = f"rule-{secrets.token_hex(3)}"
        self.kube.create(kind, kind.document({"name": name, "namespace": self.namespace}, spec=spec))
        if kind == QUOTA:
            until(lambda: dig(self.kube.get(QUOTA, name, self.namespace), "status.used"))

    def resources(self, node):
        return dig(self.kubelet.pods[node], "spec.containers.0.resources")


@pytest.fixture
def visits(kubelet, tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", f"{kubelet.bin}:{os.environ['PATH']}")
    visits = Visits(kubelet, tmp_path)
    yield visits
    for client in visits.clients:
        client.kill()
        client.communicate()


def test_a_visit_says_what_it_creates_carries_bytes_both_ways_and_leaves_nothing(visits, capsys):
    node, data = visits.node(), os.urandom(3_000_000)
    assert visits.run(node, stdin=data, visit_image="example.test/python:3") == data
    assert not visits.left()
    pod = visits.kubelet.pods[node]
    [notice] = capsys.readouterr().err.splitlines()
    job = f"{visits.namespace}/{dig(pod, 'metadata.ownerReferences.0.name')}"
    assert all(word in notice for word in (node, job, "privileged", "example.test/python:3"))
    spec, container = pod["spec"], pod["spec"]["containers"][0]
    assert not any(spec.get(key) for key in ("hostNetwork", "priority", "automountServiceAccountToken"))
    assert [volume["hostPath"]["path"] for volume in spec["volumes"]] == ["/sys/fs/cgroup"]
    assert container["volumeMounts"][0]["readOnly"] and container["securityContext"]["readOnlyRootFilesystem"]


def test_a_collector_that_fails_or_is_killed(visits):
    node = visits.node()
    assert "(no cgroups here)" in visits.refusal(node, script="exit('no cgroups here')", stdin=bytes(1_000_000))
    assert "was killed" in visits.refusal(node, script="import os; os.kill(os.getpid(), 9)")


@pytest.mark.parametrize(
    ("script", "words"),
    [
        ("echo 'error: dial tcp: i/o timeout' >&2; exit 1", "exec into its pod failed (error: dial tcp"),
        ("exec sleep 60", "exec into its pod hangs"),
        ("head -c 50000000 /dev/zero; exec sleep 60", "sends more than"),
        ("printf '\\0' >&2; exec sleep 60", "connection to its pod was lost"),
    ],
)
def test_an_exec_that_does_not_work(visits, tmp_path, monkeypatch, script, words):
    (tmp_path / "kubectl").write_text(f"#!/bin/sh\n{script}\n")
    (tmp_path / "kubectl").chmod(0o755)
    monkeypatch.setenv("PATH", f"{tmp_path}:{os.environ['PATH']}")
    monkeypatch.setattr(stream, "SILENCE_SECONDS", 1)
    assert words in visits.refusal(visits.node())


def test_refusals_that_come_before_anything_is_created(visits, capsys, monkeypatch):
    kube, node = visits.kube, visits.node()
    assert "Pod Security allows no privileged pod" in visits.refusal(node, visit_namespace=kube.new_namespace())
    assert "no namespace nowhere" in visits.refusal(node, visit_namespace="nowhere")
    assert "no such node" in visits.refusal("nowhere")
    assert "Windows" in visits.refusal(visits.node(labels={"kubernetes.io/os": "windows"}))
    assert "not Ready" in visits.refusal(visits.node({"Ready": "Unknown"}))
    full = visits.node(pods="1")
    visits.occupy(full)
    assert "as many pods as" in visits.refusal(full)
    kube.kubectl("create", "rolebinding", "viewer", "-n", visits.namespace, "--clusterrole=view", "--user=viewer")
    words = "not let you create jobs, delete jobs, create pods and create pods/exec in"
    until(lambda: words in visits.refusal(node, as_user="viewer"), 20)
    visits.add(QUOTA, hard={"pods": "0"})
    assert "a quota in the namespace" in visits.refusal(node)
    monkeypatch.setenv("PATH", "/nowhere")
    assert "needs kubectl" in visits.refusal(node)
    assert capsys.readouterr().err == ""


def test_the_role_edit_in_one_namespace_is_enough(visits):
    kube, node = visits.kube, visits.node()
    kube.kubectl("create", "rolebinding", "editor", "-n", visits.namespace, "--clusterrole=edit", "--user=editor")
    asked = ("auth", "can-i", "create", "jobs", "-n", visits.namespace, "--as=editor")
    until(lambda: kube.kubectl(*asked, check=False).returncode == 0)
    assert visits.run(node, as_user="editor") == b"x"
    assert visits.resources(node)["requests"] == {"cpu": "0", "memory": "0"}


def test_a_policy_that_refuses_the_pod(visits):
    kube = visits.kube
    kube.kubectl("apply", "-f", "-", stdin=POLICY.format(namespace=visits.namespace, allowed="false"))
    until(lambda: not kube.admits(PLAIN_POD, visits.namespace))
    assert "no host namespaces" in visits.refusal(visits.node())


def test_a_policy_that_refuses_only_the_job_controller(visits, capsys):
    kube = visits.kube
    kube.kubectl("apply", "-f", "-", stdin=POLICY.format(namespace=visits.namespace, allowed="request.dryRun"))
    probe = ("run", "probe", "-n", visits.namespace, "--image=none")
    until(lambda: kube.kubectl(*probe, check=False).returncode or not kube.kubectl("delete", "pod", *probe[1:4]))
    assert "a policy refuses the pod" in visits.refusal(visits.node())
    assert "creating the Job" in capsys.readouterr().err


def test_under_disk_pressure_the_pod_is_critical_only_if_it_evicts_nobody(visits):
    node = visits.node(PRESSURE)
    visits.occupy(node, cpu="2", memory="4Gi")
    assert "no quota for the priority class" in visits.refusal(node)
    scope = {"scopeName": "PriorityClass", "operator": "In", "values": ["system-node-critical"]}
    visits.add(QUOTA, hard={"pods": "5"}, scopeSelector={"matchExpressions": [scope]})
    assert visits.run(node) == b"x"
    assert visits.kubelet.pods[node]["spec"]["priority"] >= 2_000_000_000
    assert visits.resources(node)["requests"] == {"cpu": "0", "memory": "0"}
    assert visits.run(roomy := visits.node(PRESSURE)) == b"x"
    assert visits.resources(roomy)["requests"] == {"cpu": "0", "memory": "0"}
    assert "nearly as many pods as" in visits.refusal(visits.node(PRESSURE, pods="1"))
    visits.add(LIMIT_RANGE, limits=[{"type": "Container", "min": {"cpu": "100m"}}])
    assert "too little cpu" in visits.refusal(node)


@pytest.mark.parametrize(
    ("kind", "spec", "memory_limit"),
    [
        (
            QUOTA,
            {"hard": dict.fromkeys(("requests.cpu", "requests.memory", "limits.cpu", "limits.memory"), "9G")},
            "1Gi",
        ),
        (QUOTA, {"hard": {"limits.memory": "300Mi"}}, "256Mi"),
        (LIMIT_RANGE, {"limits": [{"type": "Container", "min": {"memory": "64Mi"}}]}, "256Mi"),
        (LIMIT_RANGE, {"limits": [{"type": "Container", "max": {"memory": "200Mi"}}]}, "200Mi"),
    ],
)
def test_the_pod_fits_itself_to_a_quota_or_a_limit_range(visits, kind, spec, memory_limit):
    visits.add(kind, **spec)
    assert visits.run(node := visits.node()) == b"x"
    assert visits.resources(node)["limits"]["memory"] == memory_limit


NO_PYTHON = 'unable to start container process: exec: "python3": executable file not found in $PATH: unknown'


@pytest.mark.parametrize(
    ("status", "words"),
    [
        (status_with("Pending", waiting={"reason": "ErrImagePull", "message": "no such host"}), "cannot pull"),
        (
            status_with("Failed", terminated={"reason": "StartError", "exitCode": 128, "message": NO_PYTHON}),
            "no python3",
        ),
        (status_with("Pending", waiting={"reason": "CreateContainerError", "message": "no space left"}), "no space"),
        (
            {"phase": "Failed", "reason": "Evicted", "message": "The node had condition: [DiskPressure]. "},
            "DiskPressure",
        ),
        ({"phase": "Pending"}, "has not taken up the pod"),
    ],
)
def test_a_pod_that_does_not_start(visits, monkeypatch, status, words):
    monkeypatch.setattr(startup, "_KUBELET_SECONDS", 2)
    visits.kubelet.statuses[node := visits.node()] = status
    assert words in visits.refusal(node)


def test_a_node_that_makes_no_sandbox(visits, monkeypatch):
    monkeypatch.setattr(startup, "_RETRY_SECONDS", 1)
    visits.kubelet.statuses[node := visits.node()] = status_with("Pending", waiting={"reason": "ContainerCreating"})
    visits.kubelet.events[node] = {"reason": "FailedCreatePodSandBox", "message": "no IP addresses available"}
    assert "no IP addresses available" in visits.refusal(node)


def test_a_create_whose_answer_is_lost(visits, monkeypatch):
    client = Cluster(Scope(visits.kube.kubeconfig)).client
    request = client.request

    def losing_the_answer(method, path, *arguments, **query):
        answer = request(method, path, *arguments, **query)
        if path.endswith("/jobs"):
            raise ApiError(0, "connection reset")
        return answer

    monkeypatch.setattr(client, "request", losing_the_answer)
    assert "connection reset" in visits.refusal(visits.node(), client=client)


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGHUP])
@pytest.mark.parametrize("count", [1, 3])
def test_a_signal_ends_every_visit(visits, number, count):
    client = visits.start(*(visits.node() for _ in range(count)))
    until(lambda: len(visits.collectors()) == count)
    client.send_signal(number)
    assert client.wait(20) == 128 + number and "Traceback" not in client.stderr.read()
    assert not visits.left()
    until(lambda: not visits.collectors(), 3)


def test_ctrl_c_right_after_the_notice(visits):
    client = visits.start(visits.node())
    assert "creating the Job" in client.stderr.readline()
    client.send_signal(signal.SIGINT)
    assert client.wait(20) == 130 and not visits.left()


def test_a_second_ctrl_c_ends_the_wait_for_a_dead_kubelet_and_forces_nothing(visits):
    visits.kubelet.dead.add(node := visits.node())
    client = visits.start(node)
    until(visits.collectors)
    client.send_signal(signal.SIGINT)
    until(lambda: not list(visits.kube.items(JOB, visits.namespace)))
    client.send_signal(signal.SIGINT)
    assert client.wait(3) == 130 and "its pod may be left until the kubelet" in client.stderr.read()
    assert len(visits.left()) == 1
    visits.kubelet.dead.clear()
    until(lambda: not visits.left(), 20)


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGSTOP])
def test_the_cluster_cleans_up_after_a_client_that_is_killed_or_silent(visits, number):
    client = visits.start(visits.node())
    until(visits.collectors)
    client.send_signal(number)
    until(lambda: not visits.left() and not visits.collectors(), 20)


def test_the_cluster_cleans_up_after_a_client_that_never_execs(visits):
    client = visits.start(node := visits.node())
    visits.kubelet.statuses[node] = {"phase": "Pending"}
    until(lambda: len(visits.left()) == 2)
    client.kill()
    [job] = visits.kube.items(JOB, visits.namespace)
    assert job["spec"]["activeDeadlineSeconds"] < 300
    visits.kube.merge(JOB, job["metadata"]["name"], visits.namespace, {"spec": {"activeDeadlineSeconds": 1}})
    until(lambda: not visits.left(), 20)


def test_with_no_connection_it_says_what_is_left_and_the_cluster_removes_that(visits):
    plane = visits.kubelet.plane
    proxy = Proxy(plane)
    client = visits.start(visits.node(), kubeconfig=plane.kubeconfig(plane.admin_token, proxy.url))
    until(visits.collectors)
    job = visits.left()[0]
    proxy.fail("down")
    client.send_signal(signal.SIGINT)
    assert client.wait(20) == 130 and f"kubectl delete job -n {visits.namespace} {job}" in client.stderr.read()
    until(lambda: not visits.left(), 20)
    proxy.stop()
