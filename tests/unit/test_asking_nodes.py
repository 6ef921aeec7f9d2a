"""Pods with no PodUsage get their figures by HistoryRequest."""

import asyncio

import pytest

from podthaw.api.history import MAX_NAMED_NODES
from podthaw.api.record import Identity, format_time
from podthaw.api.usage import PodUsage, UsageSpec, UsageStatus
from podthaw.history.model import NodeHistory
from podthaw.kube.pods import pod_of
from podthaw_cli.backends import fresh
from podthaw_cli.backends.history import HistoryResult
from podthaw_cli.commands.live import LiveView
from podthaw_cli.render.live import LiveFrame

NOW = 1_800_000_000


def pod_on(node):
    status = {"containerStatuses": [{"name": "app", "state": {"running": {}}}]}
    return pod_of({"metadata": {"name": node, "uid": node}, "spec": {"nodeName": node}, "status": status})


def usage_on(node):
    return PodUsage(Identity(node), UsageSpec(node, node), UsageStatus(sampled_at=format_time(NOW)))


class Nodes:
    """Each has one pod, which is named after it."""

    def __init__(self, number, node_usages=None, sidecars=None):
        self.pods = [pod_on(f"n{index}") for index in range(number)]
        self.requests, self.silent, self.refusing = [], set(), set()
        self.refresher = fresh.UsageRefresher(lambda: node_usages, lambda: sidecars, self._ask)

    def _ask(self, spec, nodes, patience):
        self.requests.append(spec)
        answers = [NodeHistory(node, current=[usage_on(node)]) for node in set(nodes) - self.silent - self.refusing]
        return HistoryResult(answers + [NodeHistory(node, problem="asked too often") for node in self.refusing])

    def renew(self, known=None):
        known = dict(known or {})
        return known, self.refresher.renew(known, self.pods, None, NOW)


@pytest.mark.parametrize(("number", "requests"), [(21, 1), (120, 3), (501, 1)])
def test_any_number_of_nodes_is_asked(number, requests):
    nodes = Nodes(number)
    known, notices = nodes.renew()
    assert (len(known), notices, len(nodes.requests)) == (number, [], requests)
    assert all(len(spec.node_names) <= MAX_NAMED_NODES for spec in nodes.requests)


def test_nothing_is_read_or_asked_while_every_pod_has_a_podusage():
    def forbidden(*_):
        raise AssertionError("a request was made")

    assert (
        fresh.UsageRefresher(forbidden, forbidden, forbidden).renew({"n": usage_on("n")}, [pod_on("n")], None, NOW)
        == []
    )


@pytest.mark.parametrize(("number", "rounds"), [(3, 8), (300, 2)])
def test_a_view_that_repeats_asks_rarely_and_keeps_the_figures(monkeypatch, number, rounds):
    nodes = Nodes(number)
    for second in range(0, 120, 3):
        monkeypatch.setattr(fresh.time, "monotonic", lambda second=second: second)
        assert len(nodes.renew()[0]) == number
    assert sum("n0" in spec.node_names for spec in nodes.requests) == rounds


def test_each_pod_without_figures_has_its_true_reason():
    nodes = Nodes(4, node_usages=[], sidecars={"n0", "n1", "n2"})
    nodes.silent, nodes.refusing = {"n1"}, {"n2"}
    known, notices = nodes.renew()
    assert set(known) == {"n0"} and notices == [
        "No figures for 1 pod on n1: no sidecar answered.",
        "No figures for 1 pod on n2: asked too often.",
        "No figures for 1 pod on n3: no sidecar reports.",
    ]


def test_the_live_view_says_why_figures_are_missing():
    async def shown():
        app = LiveView(lambda _: LiveFrame(NOW, [], [], notices=["No figures for [b]1 pod"]), 1, 1)
        async with app.run_test(size=(80, 24)):
            notices = app.query_one("#notices")
            return notices.display and str(notices.render())

    assert asyncio.run(shown()) == "No figures for [b]1 pod"
