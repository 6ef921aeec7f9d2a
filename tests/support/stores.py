"""Batches and queries for a history store, and a simulated node that has one."""

import pytest

from podthaw.history.model import WHOLE, CgroupSeconds, PodRun, PodSeconds, RequestsAndLimits
from podthaw_sidecar.history import retention
from podthaw_sidecar.history.query import HistoryQuery, read_history
from podthaw_sidecar.history.store import Batch, Sighting
from tests.support.simulation import SimulatedNode

START, DAY = 1_767_600_000, 86400


@pytest.fixture(name="node")
def node_fixture(tmp_path):
    """A node that has recorded 45 s of the pod `web`."""
    with SimulatedNode(tmp_path) as node:
        node.web = node.pod("web")
        node.web.main.millicores = 30
        node.run(45)
        yield node


def batch(at, millicores=(50,), processes=None, pods=1):
    columns = CgroupSeconds(list(millicores), [1024])
    seconds = {f"u{n}": PodSeconds(at, at + 15, {WHOLE: columns, "app": columns}, processes or {}) for n in range(pods)}
    runs = [
        PodRun(uid, "shop", uid, container_names={"app": "app"}, sizes={WHOLE: RequestsAndLimits()}) for uid in seconds
    ]
    return Batch(at, at + 15, seconds, [Sighting(run, at, at + 15) for run in runs], [])


def add(opened, one):
    opened.write(one)
    retention.age_store(opened, one.until)


def watch_until(opened, at):
    """As if the node had been watched until then, with no pod on it."""
    opened.db.execute("UPDATE spans SET until = ? WHERE at = (SELECT max(at) FROM spans)", (at,))


def ask(opened, since, until, points=5000):
    return read_history(opened, HistoryQuery(since, until, "shop", points, percentiles=True), "node1")
