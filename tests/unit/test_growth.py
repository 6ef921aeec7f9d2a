"""A leak is flagged, with the time left. What only looks like one is not."""

import math

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from podthaw.explain.running.conditions import update_conditions
from podthaw.usage.node import NodeLoad
from podthaw.usage.recent import PodHistory
from podthaw.usage.samples import CgroupSample, PodSample
from podthaw.usage.status import pod_usage

MIB = 1 << 20


def follow(mib_at, seconds, limit=1000, part="rss_bytes", node=None, every=5):
    """Yields each time with the history then, until the limit is reached."""
    history = PodHistory(2, 30)
    for at in range(0, seconds, every):
        held = round(mib_at(at) * MIB)
        if limit and held >= limit * MIB and part != "cache_bytes":
            return
        parts = {"rss_bytes": 10 * MIB, part: held}
        history.add_sample(PodSample(at, CgroupSample(limit_bytes=limit and limit * MIB, **parts), {}))
        update_conditions("uid", history, node or NodeLoad(), 15, 30)
        yield at, history


def first_flag(*arguments, **options):
    return next(((at, h) for at, h in follow(*arguments, **options) if "MemoryGrowing" in h.conditions.raised), None)


@settings(max_examples=15)
@given(st.integers(90, 30_000), st.integers(20, 400))
def test_a_steady_leak_is_flagged_before_the_kill_with_the_time_left(lifetime, start):
    every = 5 if lifetime < 3000 else 30
    at, history = first_flag(lambda at: start + (1000 - start) * at / lifetime, lifetime, every=every)
    memory = pod_usage(history, None, 0).memory
    assert memory.seconds_to_limit == pytest.approx(lifetime - at, rel=0.05, abs=1)
    assert lifetime - at >= min(15, lifetime / 10)


def test_a_leak_under_a_sawtooth_is_flagged():
    assert first_flag(lambda at: 100 + 0.2 * at + 4 * (at % 25), 3600)


@settings(max_examples=15)
@given(st.integers(7, 110), st.integers(50, 500))
def test_a_sawtooth_is_not(period, height):
    assert first_flag(lambda at: 200 + height * (at % period) / period, 1500) is None


@pytest.mark.parametrize("period", [47, 52, 58, 73])
def test_a_sawtooth_near_the_limit_is_not_either_though_its_top_falls_between_readings(period):
    assert first_flag(lambda at: 200 + 620 * (at % period) / period, 1500) is None
    higher = follow(lambda at: 100 + 790 * (at % period) / period, 1500, every=7)
    assert not [at for at, history in higher if history.conditions.raised and at > period + 45]


def test_a_slow_sawtooth_is_flagged_only_until_it_has_come_down_once():
    raised = [at for at, h in follow(lambda at: 100 + 1.5 * (at % 400), 2400) if h.conditions.raised]
    assert raised and max(raised) < 460


@pytest.mark.parametrize(
    "mib_at",
    [
        pytest.param(lambda at: 800 * (1 - math.exp(-at / 45)), id="ever slower"),
        pytest.param(lambda at: 800 * (1 - math.exp(-at / 120)), id="ever slower, for long"),
        pytest.param(lambda at: 6 * min(at, 110), id="loads, then stays"),
        pytest.param(lambda at: 100 if at < 400 else 800, id="one step"),
    ],
)
def test_a_warm_up_is_not(mib_at):
    assert first_flag(mib_at, 1500) is None


def test_cache_that_fills_the_limit_raises_nothing():
    assert not any(h.conditions.raised for _, h in follow(lambda at: min(990, 2 * at), 900, part="cache_bytes"))


def test_without_a_limit_the_time_left_is_the_nodes():
    _, history = first_flag(lambda at: at, 900, limit=None, node=NodeLoad(available_bytes=300 * MIB))
    [condition] = pod_usage(history, None, 0).conditions
    assert "the node runs out of memory in about 5 minutes" in condition.message


def test_a_leak_that_stops_eases_with_no_time_left_and_then_goes():
    reasons = {}
    for at, history in follow(lambda at: 100 + 1.5 * min(at, 300), 500):
        status = pod_usage(history, None, 0)
        reasons[at] = [(c.reason, status.memory.seconds_to_limit is not None) for c in status.conditions]
    changes = [now for at, now in reasons.items() if now != reasons.get(at - 5)]
    assert changes == [[], [("Process", True)], [("Easing", False)], []]


def test_growth_is_unchecked_until_there_has_been_time_to_see_it():
    unchecked = [at for at, history in follow(lambda at: 100, 300) if "MemoryGrowing" in history.conditions.unchecked]
    assert unchecked == list(range(0, 180, 5))
