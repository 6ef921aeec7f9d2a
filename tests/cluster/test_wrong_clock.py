"""An API server whose clock is a month ahead makes podthaw delete nothing for its age."""

import time
from types import SimpleNamespace

from podthaw.api.config import ConfigSpec
from podthaw.api.kinds import INSPECTION, NODE_USAGE, RELEASE, SNAPSHOT, STUCK_POD
from podthaw.api.record import RESOLVED_LABEL
from podthaw.kube.client import Client
from podthaw_operator.releases import status
from podthaw_operator.requests import reconcile_inspections
from podthaw_operator.stuck import retention
from tests.support.kube import throughout, until

MONTH = 30 * 86400


def test_the_operator_keeps_its_records(world, kube, monkeypatch):
    labels = {RESOLVED_LABEL: str(int(time.time()))}
    kube.create(STUCK_POD, STUCK_POD.document({"name": "a", "labels": labels}, spec={"podName": "a", "podUID": "u"}))
    release = {"stuckPod": "a", "podUID": "u", "action": "Kill", "requestedBy": world.admin}
    kube.create(RELEASE, RELEASE.document({"name": "a"}, spec=release))
    inspection = {"name": "a", "namespace": world.namespace, "labels": {"podthaw.dev/node": "none"}}
    kube.create(INSPECTION, INSPECTION.document(inspection, spec={"podName": "a"}))
    proxy = world.proxy()
    proxy.clock_lead = MONTH
    client = Client("tests", str(world.plane.kubeconfig(world.plane.admin_token, proxy.url)))
    no_open_releases = SimpleNamespace(current=True, get=lambda uid: None)
    context = SimpleNamespace(leading=True, client=client, config=ConfigSpec(), releases=no_open_releases)

    def kept_after_expiry():
        for expire in (retention.delete_expired_stuck_pods, status.delete_expired_releases, reconcile_inspections):
            expire(context)
        return [bool(kube.get(*key)) for key in ((STUCK_POD, "a"), (RELEASE, "a"), (INSPECTION, "a", world.namespace))]

    client.get(STUCK_POD, "a")
    assert client.now() > time.time() + MONTH / 2
    assert kept_after_expiry() == [True] * 3
    monkeypatch.setattr(
        "podthaw.kube.client.time", SimpleNamespace(**vars(time) | {"time": lambda: time.time() + MONTH})
    )
    assert kept_after_expiry() == [False] * 3


def test_the_sidecar_keeps_its_snapshots(world, kube):
    world.start_operator()
    node, proxy = world.node("v2", sidecar=False), world.proxy()
    metadata = {"name": "a", "namespace": world.namespace, "labels": {"podthaw.dev/node": node.name}}
    spec = {"namespace": world.namespace, "podName": "a", "podUID": "u", "nodeName": node.name, "reason": "OOMKill"}
    kube.create(SNAPSHOT, SNAPSHOT.document(metadata, spec=spec))
    proxy.clock_lead = MONTH
    node.start_sidecar(server=proxy.url)
    until(lambda: kube.get(NODE_USAGE, node.name))
    throughout(lambda: kube.get(SNAPSHOT, "a", world.namespace), 4)
