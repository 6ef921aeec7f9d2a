"""Races between the publishers and the watches, each forced at its worst moment."""

from contextlib import suppress

import pytest

from podthaw.api.record import format_time
from podthaw.api.usage import SnapshotReason
from podthaw.kube.client import ApiError
from podthaw.kube.pods import Metadata, Pod
from podthaw.usage.budget import WriteBudget
from podthaw_sidecar.context import SidecarContext
from podthaw_sidecar.pods import LocalPods
from podthaw_sidecar.publish.pods import PodPublisher
from podthaw_sidecar.publish.snapshots import Snapshots
from tests.support.sampling import Rig, uid


class Api:
    """Keeps what is written, and calls `meanwhile` in the middle of each creation."""

    home = "podthaw-system"

    def __init__(self):
        self.created, self.statuses, self.meanwhile = [], [], lambda: None

    def now(self):
        return 1_800_000_000

    def now_for_expiry(self):
        return self.now()

    def get(self, kind, name):
        return {"metadata": {"uid": name}}

    def create(self, kind, document):
        self.meanwhile()
        self.created.append(document["spec"].get("podName"))
        return document | {"metadata": document["metadata"] | {"uid": "made"}}

    def apply(self, kind, document, subresource):
        self.statuses.append(document["metadata"]["name"])


@pytest.fixture
def context(tmp_path, monkeypatch):
    rig = Rig(tmp_path, monkeypatch)
    rig.node.pod(uid(1))
    for _ in range(4):
        rig.tick()
    return SidecarContext(Api(), "node", rig.sampler, budget=WriteBudget(1000, 0, 1))


def pod(name, number=0):
    return Pod(Metadata(name, uid(number), "shop"))


def test_a_pod_that_goes_in_the_middle_of_a_step_costs_the_others_nothing(context, monkeypatch):
    pods = LocalPods(context, lambda *_: None)
    pods.by_cgroup = {uid(0): pod("going"), uid(1): pod("staying", 1)}

    def deleted_meanwhile(_):
        pods.by_cgroup = {uid(1): pod("staying", 1)}
        return True

    monkeypatch.setattr(context, "in_scope", deleted_meanwhile)
    PodPublisher(context, pods, Snapshots(context)).step()
    assert "staying" in context.client.statuses


@pytest.mark.parametrize("fails_once", [False, True])
def test_snapshots_that_arrive_during_a_write_push_out_none_that_is_unwritten(context, fails_once):
    snapshots, history, api = Snapshots(context), context.sampler.history(uid(0)), context.client
    names = [f"pod-{number}" for number in range(21)]
    context.settings.config.retention.snapshots_per_node = 30

    def twenty_more():
        api.meanwhile = lambda: None
        for name in names[1:]:
            snapshots.take(SnapshotReason.DELETED, pod(name), history)
        if fails_once:
            raise ApiError(503, "away")

    snapshots.take(SnapshotReason.DELETED, pod(names[0]), history)
    api.meanwhile = twenty_more
    for _ in range(2):
        with suppress(ApiError):
            snapshots.step()
    assert api.created == names


def test_under_churn_a_snapshot_is_kept_for_a_while_and_the_newest_follow(context):
    snapshots, history, api = Snapshots(context), context.sampler.history(uid(0)), context.client
    for number in range(10):
        metadata = {"name": "old", "namespace": "shop", "uid": uid(number), "creationTimestamp": format_time(api.now())}
        snapshots.cache._store(
            uid(number), {"metadata": metadata, "spec": {"reason": "Deleted", "podUID": uid(number)}}
        )
    snapshots.take(SnapshotReason.DELETED, pod("deleted"), history)
    snapshots.take(SnapshotReason.SUSTAINED_BURN, pod("burning"), history)
    snapshots.step()
    assert api.created == ["burning"]
    api.now = lambda: 1_800_000_031
    snapshots.step()
    assert api.created == ["burning", "deleted"]
