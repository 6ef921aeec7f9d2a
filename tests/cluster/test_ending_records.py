"""Endings last: the sidecar's publisher and the operator, each with its shipped token, against a real API server."""

import itertools
import json
import time

import pytest

from podthaw.api.kinds import EVENT, NAMESPACES, NODE, SNAPSHOT, STATEFUL_SET
from podthaw.api.record import NODE_LABEL, format_time, from_json
from podthaw.api.usage import PodSnapshot
from podthaw.history.endings import ENDED, PART_LABEL, fold
from podthaw.kube.client import Client
from podthaw.usage.budget import WriteBudget
from podthaw_sidecar.context import SidecarContext
from podthaw_sidecar.endings.earlier import EarlierReports
from podthaw_sidecar.endings.runs import Run
from podthaw_sidecar.publish import endings as publishing
from podthaw_sidecar.publish.snapshots import Snapshots, _stored_snapshot
from tests.support.access import refused
from tests.support.ending_records import ended, pod_of
from tests.support.fake_node import container_id
from tests.support.faulty import CRASHED
from tests.support.in_process import in_process
from tests.support.kube import dig, throughout, until


class Publisher:
    """The part of a sidecar that writes endings. It lists where a sidecar watches, so that no thread outlives the test."""

    def __init__(self, world, node):
        world.plane.add_node(node)
        self.node = node
        self.client = Client(
            "podthaw-sidecar", str(world.plane.kubeconfig(world.plane.pod_token("podthaw-sidecar", node)[0]))
        )
        self.context = SidecarContext(self.client, node, None, budget=WriteBudget(100, time.monotonic(), 1))
        self.client.on_write = self.context.count_write
        self.snapshots = Snapshots(self.context)
        self.endings = publishing.EndingPublisher(self.context, self.snapshots)

    def end(self, pod, **details):
        status = ended(pod, self.node, **details)
        self.endings.add(pod, status)
        return status.ending

    def step(self):
        own = self.client.items(SNAPSHOT, labelSelector=self.context.selector)
        self.snapshots.cache._items = {one["metadata"]["uid"]: _stored_snapshot(one) for one in own}
        self.endings.step()


@pytest.fixture(autouse=True)
def quick_and_clean(monkeypatch, kube):
    monkeypatch.setattr(publishing, "_MAX_GAP_SECONDS", 0)
    for one in kube.items(SNAPSHOT, labelSelector=ENDED):
        kube.delete(SNAPSHOT, one["metadata"]["name"], one["metadata"]["namespace"], one["metadata"]["uid"])


def stored(kube, namespace=None):
    return list(kube.items(SNAPSHOT, namespace, labelSelector=ENDED))


def counts(kube, namespace=None):
    """As a reader sees them."""
    return [one.status.ending.count for one in fold(from_json(one, PodSnapshot) for one in stored(kube, namespace))]


def is_folded(kube, *expected):
    found = stored(kube)
    is_adopted = not any(NODE_LABEL in one["metadata"]["labels"] for one in found)
    return is_adopted and sorted(dig(one, "status.ending.count") for one in found) == sorted(expected)


def step_until(publishers, condition):
    until(lambda: [publisher.step() for publisher in publishers] and condition())


def test_three_nodes_give_one_record_that_outlives_them_and_is_read_without_an_operator(world, kube):
    namespace = world.namespace
    nodes = [Publisher(world, f"ending-{number}") for number in range(3)]
    pods = [pod_of(f"db-{number}", "StatefulSet/db", namespace) for number in range(3)]
    for number, (node, pod) in enumerate(zip(nodes, pods, strict=True)):
        for _ in range(2):
            last = node.end(pod, by="OOMKiller", exit_code=137, at=time.time() - 60 + number)
        node.end(pod_of(f"web-{number}", "DaemonSet/web", namespace), by="LivenessProbe", at=time.time() - 9 + number)
        node.step()
    assert sorted(counts(kube)) == [3, 6] and len(stored(kube)) == 6
    assert [node.context.writes for node in nodes] == [3, 4, 4]
    [event] = kube.items(EVENT, namespace)
    assert (event["reason"], event["type"], dig(event, "involvedObject.name")) == ("ContainerEnded", "Warning", "web-0")

    earlier, run = EarlierReports(nodes[2].context, None, []), Run("id", "app", pods[2])
    assert earlier.is_recorded(run, last.recent[-1])
    assert not earlier.is_recorded(run, ended(pods[2], nodes[2].node).ending.recent[-1])

    def cli(*arguments, status=0):
        return in_process("--kubeconfig", kube.kubeconfig, *arguments, "-n", namespace, status=status).out

    before = cli("snapshots", "-o", "json")
    world.start_operator()
    kube.request("DELETE", NODE.path())
    until(lambda: is_folded(kube, 3, 6))
    assert [dig(one, "status") for one in json.loads(before)["items"]] == [
        dig(one, "status") for one in json.loads(cli("snapshots", "-o", "json"))["items"]
    ]
    [record] = kube.items(SNAPSHOT, namespace, labelSelector=f"{ENDED},podthaw.dev/workload=DaemonSet.web")
    assert "ownerReferences" not in record["metadata"] and dig(record, "spec.podName") == "web-2"
    assert "LivenessProbe 3" in " ".join(kube.kubectl("get", "podsnapshots", "-n", namespace).split())

    for subject in ("web-0", "ds/web"):
        print(text := cli("snapshots", subject))
        assert "DaemonSet/web, container app: Ended by LivenessProbe (exit code 1), 3 times" in text
        assert "web-0" in text and "db" not in text
    print(text := cli("describe", "web-0"))
    assert "killed by its liveness probe" in text and "web-2" not in text  # whose details the record has
    assert "Container app of web-2 ended. DaemonSet/web has ended that way 3 times" in cli("describe", "web-2")

    checked = ("check", "--ignore=history,why", "--max-memory=100Mi")
    print(text := cli(*checked, status=1))
    assert text.count("OOMKilled") == 3 and "OverMemoryBudget" not in text and "web-" not in text
    assert "OOMKilled" not in cli(*checked, "--since=30s", status=None)


def test_each_program_may_do_only_its_part(world, kube):
    node = Publisher(world, "ending-0")
    operator = Client("o", str(world.plane.kubeconfig(world.plane.token("podthaw-operator"))))
    node.end(pod_of("db-0", namespace=world.namespace))
    node.step()
    [record] = stored(kube)
    name, uid = record["metadata"]["name"], record["metadata"]["uid"]
    assert "but not delete" in refused(lambda: node.client.delete(SNAPSHOT, name, world.namespace, uid))
    assert "forbidden" in refused(lambda: node.client.replace(SNAPSHOT, record))

    kill = SNAPSHOT.document(
        {"name": "kill", "namespace": world.namespace}, spec=record["spec"] | {"reason": "OOMKill"}
    )
    assert "only the PodSnapshots of endings" in refused(lambda: operator.create(SNAPSHOT, kill))
    kill_uid = kube.create(SNAPSHOT, kill)["metadata"]["uid"]
    for call in (
        lambda: operator.delete(SNAPSHOT, "kill", world.namespace, kill_uid),
        lambda: operator.merge(SNAPSHOT, "kill", world.namespace, {"spec": {"reason": "Ended"}}),
        lambda: operator.merge(SNAPSHOT, name, world.namespace, {"spec": {"reason": "OOMKill"}}),
    ):
        assert "only the PodSnapshots of endings" in refused(call)
    hold = {"metadata": {"finalizers": ["example.com/hold"]}}
    assert "no finalizer" in refused(lambda: operator.merge(SNAPSHOT, name, world.namespace, hold))

    node.context.settings.config.retention.snapshots_per_node = 0
    node.step()
    node.snapshots.step()
    assert counts(kube) == [1]


@pytest.mark.slow
def test_a_thousand_failing_jobs_on_four_nodes_are_one_record_and_few_writes(world, kube):
    world.start_operator()
    nodes = [Publisher(world, f"ending-{number}") for number in range(4)]
    suffixes = itertools.product("bcdfghjklm", repeat=3)
    for _ in range(25):
        for node in nodes:
            for letters in itertools.islice(suffixes, 10):
                job = f"import-x7{''.join(letters)}"
                node.end(pod_of(f"{job}-abcde", f"Job/{job}", world.namespace))
            node.step()
        assert len(stored(kube)) <= 1 + len(nodes)
    step_until(nodes, lambda: is_folded(kube, 1000))
    [record] = stored(kube)
    assert dig(record, "spec.workload") == "Job/import-*" and len(json.dumps(record)) < 4000
    assert len(list(kube.items(EVENT, world.namespace))) == 1
    assert sum(node.context.writes for node in nodes) + record["metadata"]["generation"] < 40


@pytest.mark.slow
@pytest.mark.parametrize("write", ["POST", "PUT", "DELETE"])
def test_the_count_is_exact_wherever_the_operator_dies(world, kube, write):
    nodes = [Publisher(world, f"ending-{number}") for number in range(4)]
    for number, node in enumerate(nodes):
        for _ in range(15):  # more than a record lists, so that only the parts' IDs can tell what is counted
            node.end(pod_of(f"db-{number}", "StatefulSet/db", world.namespace))
        node.step()
    expected = 60
    if write == "POST":  # the record has expired, and the operator makes another of the parts
        kube.request("DELETE", SNAPSHOT.path(namespace=world.namespace), labelSelector=f"!{PART_LABEL}")
        expected = 45
    operator = world.start_operator(faults={"after_write": [f"{write} /apis/podthaw.dev", "/podsnapshots"]})
    until(lambda: not operator.alive)
    assert operator.popen.returncode == CRASHED and len(stored(kube)) > 1
    assert counts(kube) == [expected]
    world.start_operator()
    until(lambda: is_folded(kube, expected))


@pytest.mark.slow
def test_a_record_expires_after_its_last_ending_whatever_the_clocks_say(world, kube):
    world.configure(retention={"endingSeconds": 8})
    world.start_operator(faults={"skew": 86400}).ready()
    node = Publisher(world, "ending-0")
    once, looping = (pod_of(name, namespace=world.namespace) for name in ("once", "looping"))
    node.end(once, at=time.time() + 86400)

    def loop():
        node.end(looping, at=time.time() - 86400)
        node.step()
        return {dig(one, "spec.podName") for one in stored(kube)}

    throughout(lambda: loop() == {"once", "looping"}, 5)
    until(lambda: loop() == {"looping"})
    [first] = (one for one in stored(kube) if PART_LABEL not in one["metadata"]["labels"])
    throughout(lambda: loop() and kube.get(SNAPSHOT, first["metadata"]["name"], world.namespace), 3)
    assert first["metadata"]["generation"] > 1
    until(lambda: not stored(kube))


@pytest.mark.slow
def test_the_cap_holds_and_a_storm_pushes_out_only_its_own(world, kube):
    world.configure(retention={"endingsPerCluster": 10}, publishing={"writesPerSecond": 200})
    world.start_operator()
    node, storm = Publisher(world, "ending-0"), kube.new_namespace()
    node.end(pod_of("db-0", namespace=world.namespace))
    node.step()
    for number in range(45):
        node.end(pod_of(f"runner-{number}", namespace=storm))
    step_until([node], lambda: len(list(kube.items(EVENT, storm))) == 45)
    until(lambda: is_folded(kube, *[1] * 10))
    assert counts(kube, world.namespace) == [1]
    world.configure(retention={"endingsPerCluster": 0})
    until(lambda: not stored(kube))


@pytest.mark.slow
def test_an_ending_during_its_namespaces_deletion_is_kept_and_a_forged_part_is_not(world, kube):
    doomed, tenant = kube.new_namespace(), world.namespace
    node, pod = Publisher(world, "ending-0"), pod_of("db-0", "StatefulSet/db", doomed)
    kube.request("DELETE", NAMESPACES.path(doomed))
    until(lambda: refused(lambda: kube.request("POST", EVENT.path(namespace=doomed), {}, dryRun="All")))
    node.end(pod)
    node.step()
    [record] = stored(kube, world.plane.home)
    labels = record["metadata"]["labels"] | {PART_LABEL: "forged"}
    metadata = {"name": f"{record['metadata']['name']}-forged", "namespace": tenant, "labels": labels}
    kube.create(SNAPSHOT, SNAPSHOT.document(metadata, spec=record["spec"] | {"parts": ["forged"]}, status=ended(pod)))
    assert counts(kube) == [1]

    world.start_operator()
    node.end(pod)
    step_until([node], lambda: is_folded(kube, 2))
    assert not stored(kube, tenant)
    assert "StatefulSet/db" in kube.cli("snapshots", "-n", doomed).stdout


@pytest.mark.slow
def test_two_real_sidecars_count_a_crash_loop_exactly_also_when_their_nodes_are_removed(world, kube):
    world.start_operator()
    owner = kube.create(
        STATEFUL_SET,
        STATEFUL_SET.document(
            {"name": "db", "namespace": world.namespace},
            spec={
                "selector": {"matchLabels": {"a": "b"}},
                "template": {
                    "metadata": {"labels": {"a": "b"}},
                    "spec": {"containers": [{"name": "app", "image": "none"}]},
                },
            },
        ),
    )
    owners = [STATEFUL_SET.reference("db", owner["metadata"]["uid"]) | {"controller": True}]
    nodes = [world.node("v2") for _ in range(2)]
    workloads = [node.run(f"db-{number}", ownerReferences=owners) for number, node in enumerate(nodes)]
    until(lambda: all(dig(kube.usage(workload.pod), "processes") for workload in workloads))

    def told():
        return sum(node.sidecar.log.read_text().count('"ContainerEnded"') for node in nodes)

    for run in range(4):
        for workload in workloads:
            runtime_id = f"containerd://{container_id(f'{workload.key}/{run}' if run else workload.key)}"
            times = {"startedAt": format_time(time.time() - 5), "finishedAt": format_time(time.time())}
            last = {"terminated": {"exitCode": 3, "reason": "Error", "containerID": runtime_id, **times}}
            status = {"name": "app", "containerID": runtime_id, "state": {"waiting": {}}, "lastState": last}
            world.set_status(workload.pod, containerStatuses=[status])
        until(lambda: told() == 2 * (run + 1))  # noqa: B023
    for node in nodes:
        node.sidecar.popen.terminate()
        node.sidecar.popen.wait()
    for workload in workloads:
        kube.delete_pod(workload.pod, grace=0)
    kube.request("DELETE", NODE.path())
    until(lambda: is_folded(kube, 8), 20, lambda: counts(kube))
    [record] = stored(kube)
    print(len(json.dumps(record, separators=(",", ":"))), "bytes")
    assert dig(record, "spec.workload") == "StatefulSet/db"
    assert [event["reason"] for event in kube.items(EVENT, world.namespace)] == ["ContainerEnded"]
    print(text := kube.cli("snapshots", "sts/db", "-n", world.namespace).stdout)
    assert "Ended by Itself" in text and "exit code 3), 8 times" in text
