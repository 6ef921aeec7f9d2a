"""No wrong clock deletes or hides the history, and status tells of each."""

import random
from contextlib import closing

import pytest

from podthaw.history.model import WHOLE, RecordedProcess
from podthaw.history.steps import merge_steps
from podthaw_sidecar.history.store import Store
from tests.support.simulation import MIB
from tests.support.stores import (
    DAY,
    START,
    add,
    ask,
    batch,
    node_fixture,  # noqa: F401
    watch_until,
)

HOUR = 3600
END = START + 13 * DAY


@pytest.fixture
def thirteen_days(tmp_path):
    """A pod's batch for every sixth hour, and for all of the last half hour."""
    with closing((opened := Store(tmp_path)).db):
        opened.limit_to(256 * MIB)
        for at in (*range(START, END - HOUR, 6 * HOUR), *range(END - 1830, END, 15)):
            watch_until(opened, at)
            add(opened, batch(at))
        yield opened


def seconds_kept(opened, since, until):
    return sum(past.steps[WHOLE][0].seconds for past in ask(opened, since, until, points=1).pasts if past.steps)


@pytest.mark.parametrize(("error", "seconds"), [(30 * DAY, 30), (-30 * DAY, 30), (3650 * DAY, 1500), (-30 * DAY, 1500)])
def test_a_time_under_a_wrong_clock_costs_nothing_from_before_or_after(thirteen_days, error, seconds):
    opened, before = thirteen_days, seconds_kept(thirteen_days, START, END)
    for at in range(END, END + seconds, 15):
        add(opened, batch(at + error))
        assert seconds_kept(opened, START, END) == before
    for at in range(END + seconds, END + seconds + 600, 15):
        add(opened, batch(at))
        assert seconds_kept(opened, START, at + 15) == before + at + 15 - END - seconds
    assert ask(opened, at, at + 15).pasts[0].steps[WHOLE][0].seconds == 1


@pytest.mark.parametrize("error", [30 * DAY, -30 * DAY])
def test_a_full_store_under_a_wrong_clock_gives_up_no_more_than_it_must(tmp_path, error):
    noise = random.Random(0)

    def heavy(at):
        return batch(at, processes={0: [RecordedProcess(1, noise.randbytes(100_000).hex(), None, 0)]})

    with closing((opened := Store(tmp_path)).db):
        opened.limit_to(16 * MIB)
        for at in range(START, END, 6 * HOUR):
            watch_until(opened, at)
            add(opened, heavy(at))
        for at in range(END + error, END + error + 600, 15):
            add(opened, heavy(at))
            assert opened.bytes_on_disk <= 16 * MIB
        assert seconds_kept(opened, END - 5 * DAY, END) == 20 * 15
        assert seconds_kept(opened, at, at + 15) == 15


def test_the_history_still_ages_after_a_long_time_without_a_sidecar(thirteen_days):
    later = END + 30 * DAY
    add(thirteen_days, batch(later))
    watch_until(thirteen_days, later + 14 * DAY + HOUR)
    for at in (later + 14 * DAY + HOUR, later + 14 * DAY + HOUR + 300):
        add(thirteen_days, batch(at))
    assert not ask(thirteen_days, START, END).pasts


def reasons(node):
    return [problem.reason for problem in node.recorder.problems]


@pytest.mark.parametrize(("error", "at_start"), [(30 * DAY, False), (30 * DAY, True), (-600, False), (-DAY, True)])
def test_a_short_jump_of_the_api_servers_clock_leaves_no_hole_and_is_told_of(node, error, at_start):
    assert reasons(node) == []
    node.api_clock_error = error
    if at_start:
        node.record()
        node.stop_sidecar()
        node.start_sidecar()
    node.run(24)
    node.api_clock_error = 0
    node.run(36)
    assert merge_steps(node.past("web").steps[WHOLE]).seconds >= 100
    assert reasons(node) == ["ClockWrong"]
    node.now += HOUR
    node.run(15)
    assert reasons(node) == []


@pytest.mark.parametrize("at_start", [False, True])
@pytest.mark.parametrize("error", [30 * DAY, -30 * DAY])
def test_a_jump_of_the_one_clock_that_the_node_and_the_api_server_share_is_told_of(node, error, at_start):
    node.record()
    node.api_clock_error = node.node_clock_error = error
    if at_start:
        node.stop_sidecar()
        node.start_sidecar()
    node.run(30)
    assert reasons(node) == ["ClockWrong"]
    node.api_clock_error = node.node_clock_error = 0
    node.run(30)
    assert merge_steps(node.past("web").steps[WHOLE]).seconds >= 70


@pytest.mark.parametrize(("error", "told"), [(30 * DAY, True), (-DAY, True), (2 * DAY, False)])
def test_a_node_that_boots_into_an_unlikely_time_is_told_of(node, monkeypatch, error, told):
    node.stop_sidecar()
    monkeypatch.setattr("podthaw_sidecar.history.recorder.boot_id", lambda: "the next")
    node.api_clock_error = node.node_clock_error = error
    node.start_sidecar()
    node.run(30)
    assert reasons(node) == (["ClockWrong"] if told else [])


@pytest.mark.parametrize("error", [DAY, -DAY])
def test_a_jump_that_lasts_is_followed(node, error):
    node.api_clock_error = error
    node.run(345)
    node.recorder.record()
    report = node.recorder.writer.ask(lambda opened: ask(opened, node.wall + error - 15, node.wall + error), 60)
    assert merge_steps(report.pasts[0].steps[WHOLE]).seconds == 15 and reasons(node) == ["ClockWrong"]


@pytest.mark.parametrize("error", [30 * DAY, -30 * DAY])
def test_a_wrong_clock_on_the_node_hides_no_restart_and_no_short_job(node, error):
    node.node_clock_error = error
    node.web.restart("Error")
    node.pod("blink", job="blink").finish()
    restarted_at = node.wall
    node.run(30)
    assert [mark.at - restarted_at for mark in node.past("web").marks] == [0]
    assert node.past("blink", seconds=60).run.ending == "Succeeded"
    assert reasons(node) == ["ClockWrong"]
