"""`why` and `describe` name the peers of a pod's conditions, and follow them."""

import pytest

from podthaw.api.record import Condition, Identity
from podthaw.api.sockets import Peer, Sockets
from podthaw.api.usage import PodUsage, UsageSpec, UsageStatus
from podthaw_cli.backends.bundle import Replay
from tests.support.dump import ago, running
from tests.support.in_process import in_process


@pytest.fixture
def statuses(monkeypatch):
    found = {}
    monkeypatch.setattr(Replay, "flagged", lambda _: found)
    return found


def unanswered(statuses, pod, address="10.96.0.12", port=5432, **fields):
    condition = Condition("PeerUnanswered", "True", "Connect", f"Connects to {address}:{port} fail.", ago(90))
    sockets = Sockets([Peer("PeerUnanswered", address, port, **fields)])
    statuses[pod["metadata"]["uid"]] = UsageStatus(conditions=[condition], sockets=sockets)


def database(dump, with_pod=True, namespace="shop", **spec):
    spec = {"clusterIP": "10.96.0.12", "selector": {"app": "db"}, "ports": [{"port": 5432}]} | spec
    dump.add("Service", "db", {"namespace": namespace}, spec=spec)
    metadata = {"namespace": namespace, "labels": {"app": "db"}}
    return with_pod and dump.pod("db-0", metadata=metadata, status={"podIP": "10.244.0.9"})


def why(dump):
    return dump.finding("api-x2k9p", "-n", "shop")


@pytest.mark.parametrize(
    ("options", "address", "name", "step"),
    [
        ({}, "10.96.0.12", "the Service db (10.96.0.12:5432)", "why service/db -n shop"),
        ({"namespace": "data"}, "10.96.0.12", "the Service db in data (", "why service/db -n data"),
        ({}, "10.244.0.9", "to pod db-0 (10.244.0.9:5432)", "why pod/db-0 -n shop"),
        ({"clusterIP": "None"}, "10.244.0.9", "pod db-0 of the Service db (", "why pod/db-0 -n shop"),
        ({}, "192.0.2.7", "to 192.0.2.7:5432 fail", "its host is up"),
        ({}, "127.0.0.1", "the pod itself (", "inspect api-x2k9p"),
        ({"ports": [{"port": 80}]}, "10.96.0.12", "has no port 5432, only 80", "a port that the Service has"),
    ],
)
def test_a_peer_is_named(dump, statuses, options, address, name, step):
    database(dump, **options)
    unanswered(statuses, dump.pod(), address)
    finding = why(dump)
    assert finding["cause"] == "PeerUnanswered"
    assert name in finding["summary"] and step in finding["nextStep"]


def test_an_endpoint_outside_the_cluster_is_named_by_its_service(dump, statuses):
    database(dump, with_pod=False, selector={}, clusterIP="None")
    labels = {"kubernetes.io/service-name": "db"}
    dump.add("EndpointSlice", "db-1", {"labels": labels}, endpoints=[{"addresses": ["192.0.2.7"]}])
    unanswered(statuses, dump.pod(), "192.0.2.7")
    assert "an endpoint of the Service db (192.0.2.7:5432)" in why(dump)["summary"]


@pytest.mark.parametrize(("policy", "is_named"), [("ClusterFirst", True), ("None", False)])
def test_the_clusters_dns_is_named_by_its_role(dump, statuses, policy, is_named):
    unanswered(statuses, dump.pod(spec={"dnsPolicy": policy}), "10.96.0.10", 53, resolver=True)
    finding = why(dump)
    assert ("the cluster's DNS server (10.96.0.10:53)" in finding["summary"]) == is_named
    assert ("dnsConfig" in finding["nextStep"]) != is_named


def test_a_broken_service_is_the_root_cause(dump, statuses):
    database(dump, with_pod=False)
    unanswered(statuses, dump.pod())
    assert why(dump)["subject"] == {"kind": "Service", "namespace": "shop", "name": "db"}


@pytest.mark.parametrize("address", ["10.96.0.12", "10.244.0.9"])
@pytest.mark.parametrize(
    ("kind", "port", "cause"),
    [
        ("ListenOverflow", 5432, "ListenOverflow"),
        ("ListenOverflow", 9187, "PeerUnanswered"),
        ("ZombiesPiling", 5432, "PeerUnanswered"),
    ],
)
def test_only_what_silences_a_ready_peer_explains_it(dump, statuses, address, kind, port, cause):
    conditions = [Condition(kind, "True", "So", "So.", ago(9))]
    statuses[database(dump)["metadata"]["uid"]] = UsageStatus(conditions=conditions, sockets=Sockets([], [port]))
    unanswered(statuses, dump.pod(), address)
    assert why(dump)["cause"] == cause


@pytest.mark.parametrize("is_broken", [False, True])
def test_a_failing_probe_does_not_hide_the_peer(dump, statuses, is_broken):
    database(dump, with_pod=not is_broken)
    pod = dump.pod(state=running(600), container={"readinessProbe": {"httpGet": {"port": 80}}})
    dump.event(pod, "Unhealthy", "Readiness probe failed: HTTP probe failed with statuscode: 503", count=50)
    unanswered(statuses, pod)
    found = {finding["subject"]["kind"]: finding for finding in dump.findings("api-x2k9p", "-n", "shop")}
    assert found.keys() == ({"Pod", "Service"} if is_broken else {"Pod"})
    assert "Connects to the Service db" in found["Pod"]["summary"]
    assert found["Pod"]["nextStep"].startswith("Check the other end")


def test_describe_names_the_peer_too(dump, statuses, monkeypatch):
    database(dump)
    unanswered(statuses, dump.pod())
    [(uid, status)] = statuses.items()
    usage = PodUsage(Identity("api-x2k9p", namespace="shop"), UsageSpec(uid, "node1"), status)
    monkeypatch.setattr(Replay, "usages", lambda _: [usage])
    text = " ".join(in_process("describe", "api-x2k9p", "-n", "shop", "--from", dump.write()).out.split())
    assert "Connects to the Service db (10.96.0.12:5432) fail. Check the other end" in text
