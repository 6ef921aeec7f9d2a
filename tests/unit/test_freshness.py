"""The write budget of a large cluster goes to the largest error, and what is behind says so."""

import random

import pytest

from podthaw.api.record import from_json
from podthaw.api.usage import UsageStatus
from podthaw_cli.freshness import is_behind
from tests.support.kube import dig
from tests.support.simulation import MIB, SimulatedNode


@pytest.fixture(scope="module")
def crowded(tmp_path_factory):
    """One of 200 nodes, on which 30 pods wobble between 20m and 400m."""
    with SimulatedNode(tmp_path_factory.mktemp("crowded"), mebibytes=0, nodes=200) as node:
        node.calm = [node.pod(f"calm-{number}") for number in range(3)]
        wobblers, chance = [node.pod(f"wobbler-{number}") for number in range(30)], random.Random(0)

        def wobble():
            for pod in (pod for pod in wobblers if chance.random() < 0.05):
                pod.main.millicores = chance.choice([20, 50, 150, 400])

        node.wobble, node.context.budget.per_second = wobble, 100  # as if it had run for an hour
        node.run(20, wobble)
        node.configure()
        node.run(120, wobble)
        yield node


def seconds_until(node, name, path, is_shown):
    for second in range(120):
        if is_shown(dig(node.api.statuses[name], path)):
            return second
        node.run(1, node.wobble)
    return None


def test_a_doubling_of_memory_shows_within_30_seconds_each_time(crowded):
    for size in (20, 40, 2048):
        crowded.calm[0].main.memory = size * MIB
        assert seconds_until(crowded, "calm-0", "memory.workingSetBytes", (size * MIB).__eq__) <= 30


def test_a_new_condition_shows_within_30_seconds(crowded):
    pod = crowded.calm[1]
    pod.oom_kills, pod.main.millicores = 1, 60
    assert seconds_until(crowded, "calm-1", "conditions.0.type", lambda kind: kind == "OOMKilled") <= 30


def test_the_budget_is_kept_and_a_reader_can_tell_that_the_node_is_behind(crowded):
    before = crowded.api.writes
    crowded.run(100, crowded.wobble)
    assert crowded.api.writes - before <= 100 * 18 / 200 + 6 and crowded.publisher.behind_since
    statuses = [from_json(status, UsageStatus) for status in crowded.api.statuses.values() if status]
    recent = [status for status in statuses if status.max_lag_seconds]
    assert recent and all(is_behind(status, crowded.wall + 31) for status in recent)


def test_a_small_cluster_is_never_behind_and_a_finished_pod_keeps_its_final_figures(tmp_path):
    with SimulatedNode(tmp_path, nodes=3) as node:
        job = node.pod("job", job="job")
        job.main.millicores, job.main.memory = 500, 300 * MIB
        node.run(20)
        assert "maxLagSeconds" not in node.api.statuses["job"] and node.publisher.behind_since is None
        job.finish()
        node.run(400)
        final = node.api.statuses["job"]
    assert final["cpu"] == {"highestMillicores": 500, "totalMilliseconds": 10_000}
    assert final["memory"] == {"highestWorkingSetBytes": 300 * MIB, "oomKills": 0}
    assert "finishedAt" in final and "validUntil" not in final
