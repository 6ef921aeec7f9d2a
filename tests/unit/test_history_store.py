"""The store as it ages, at its cap, and on a disk that fails."""

import errno
import os
import random
import signal
import sqlite3
import subprocess
import sys
import threading
import time
from contextlib import closing

import pytest

from podthaw.history.model import WHOLE, PodRun, RecordedProcess
from podthaw.history.steps import merge_steps, percentile
from podthaw_sidecar.history import retention, store, writer
from podthaw_sidecar.history.query import HistoryQuery, read_history
from podthaw_sidecar.history.store import Sighting, Store
from podthaw_sidecar.history.writer import HistoryUnavailable
from tests.support.kube import TOP, until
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


@pytest.fixture
def opened(tmp_path):
    with closing((opened := Store(tmp_path)).db):
        opened.limit_to(256 * MIB)
        yield opened


def test_a_peak_keeps_its_second_and_its_process_through_every_table_and_goes_after_two_weeks(opened):
    peak = batch(START + 600, [50] * 7 + [3000] + [50] * 7, {7: [RecordedProcess(9, "reindex", 2950, 4096)]})
    for at in range(START, START + 1200, 15):
        add(opened, peak if at == peak.at else batch(at))
    for later, length in ((3600, 60), (2 * DAY, 1200), (13 * DAY, 1200)):
        watch_until(opened, START + later)
        for at in (START + later, START + later + 300):
            add(opened, batch(at))
        [past] = ask(opened, START, START + 1200).pasts
        step = max(past.steps[WHOLE], key=lambda step: step.peak_millicores)
        assert (step.peak_millicores, step.cpu_peak_at, step.busiest[0].command) == (3000, START + 607, "reindex")
        assert step.until - step.at == length
        assert sum(step.seconds for step in past.steps[WHOLE]) == 1200
        assert merge_steps(past.steps[WHOLE]).millicores == pytest.approx(50 + 2950 / 1200, abs=0.1)
        assert percentile(past.distributions["app"].millicores, 99) == pytest.approx(50, rel=0.02)
    watch_until(opened, START + 15 * DAY)
    for at in (START + 15 * DAY, START + 15 * DAY + 300):
        add(opened, batch(at))
    assert not ask(opened, START, START + 1200).pasts


def test_no_second_is_counted_twice_or_lost_whenever_it_is_asked(opened):
    for at in range(START + 3000, START + 5400, 15):
        add(opened, batch(at))
        [past] = ask(opened, START, at + 15, points=1).pasts
        assert (
            past.steps[WHOLE][0].seconds == sum(past.distributions["app"].millicores.values()) == at + 15 - START - 3000
        )


def test_the_cap_is_never_passed_keeps_the_newest_and_can_be_lowered(opened):
    noise = random.Random(0)

    def heavy(at):
        return batch(
            at,
            processes={
                0: [RecordedProcess(1, noise.randbytes(300_000).hex(), None, 0), RecordedProcess(2, "big", None, 1)]
            },
        )

    for at in range(START, START + 900, 15):
        add(opened, heavy(at))
    assert opened.bytes_on_disk > 16 * MIB
    opened.limit_to(16 * MIB)
    retention.age_store(opened, START + 900)
    for at in range(START + 900, START + 1800, 15):
        add(opened, heavy(at))
        assert opened.bytes_on_disk <= 16 * MIB
    steps = ask(opened, START, START + 1800).pasts[0].steps[WHOLE]
    assert sum(step.seconds for step in steps) == 1800 and (steps[0].seconds, steps[-1].seconds) == (60, 1)


def test_a_clock_that_is_set_back_hides_nothing_new(opened):
    for at in (START + 20 * DAY, START + 20 * DAY + 300, *range(START, START + 600, 15)):
        add(opened, batch(at))
    assert merge_steps(ask(opened, START, START + 600).pasts[0].steps[WHOLE]).seconds == 600


WRITER = """
import itertools, pathlib, sys
from podthaw_sidecar.history.store import Store
from tests.support.simulation import MIB
from tests.support.stores import START, add, batch
opened = Store(pathlib.Path(sys.argv[1]))
opened.limit_to(256 * MIB)
for at in itertools.count(opened.scalar("SELECT max(until) FROM spans") or START, 15):
    add(opened, batch(at, pods=20))
    print(at + 15, flush=True)
"""


def test_kill_9_in_the_middle_of_writing_loses_nothing_that_was_written(tmp_path):
    for lines in (30, 47, 95):
        with subprocess.Popen([sys.executable, "-c", WRITER, tmp_path], stdout=subprocess.PIPE, cwd=TOP) as writer:
            written = [int(writer.stdout.readline()) for _ in range(lines)][-1]
            writer.send_signal(signal.SIGKILL)
        with closing((opened := Store(tmp_path)).db):
            assert opened.db.execute("PRAGMA integrity_check").fetchall() == [("ok",)]
            [(_, end)] = (report := ask(opened, START, START + DAY, points=1)).recorded
            assert end >= written and [past.steps[WHOLE][0].seconds for past in report.pasts] == [end - START] * 20


def test_0_deletes_it_and_it_begins_anew_with_the_pods_that_run(node):
    node.config.history.max_mebibytes = 0
    node.run(15)
    assert not list(node.store.iterdir()) and node.recorder.writer.problem is None
    with pytest.raises(HistoryUnavailable, match="turned off"):
        node.report()
    node.config.history.max_mebibytes = 16
    node.run(45)
    assert merge_steps(node.past("web").steps[WHOLE]).seconds >= 30


@pytest.mark.parametrize("offset", [0, 2 * 4096])
def test_a_corrupt_file_is_replaced_and_status_says_so(node, offset):
    node.stop_sidecar()
    with open(node.store / store.STORE_FILE, "r+b") as file:
        file.seek(offset)
        file.write(random.Random(0).randbytes(12 * 4096))
    node.start_sidecar()
    node.run(60)
    assert node.recorder.writer.problem.reason == "HistoryDamaged" and node.past("web").steps[WHOLE]


def test_one_damaged_row_costs_only_itself(node):
    node.recorder.writer.ask(lambda opened: opened.db.execute("UPDATE seconds SET data = x'00' WHERE id = 2"), 30)
    assert 25 <= merge_steps(node.past("web").steps[WHOLE]).seconds <= 31
    node.run(15)
    assert node.recorder.writer.problem.reason == "HistoryDamaged"


@pytest.mark.parametrize("seconds_until_asked", [0, 1300])
def test_an_answer_gives_the_span_of_a_damaged_row_also_once_that_row_is_gone(opened, seconds_until_asked):
    for at in range(START, START + 45, 15):
        add(opened, batch(at))
    opened.db.execute("UPDATE seconds SET data = x'00' WHERE id = 2")
    for at in range(START + 45, START + 45 + seconds_until_asked, 15):
        add(opened, batch(at))
    assert ask(opened, START, START + DAY).lost == [(START + 15, START + 30)]
    assert ask(opened, START + 31, START + DAY).lost == []


@pytest.mark.parametrize("table", ["minutes", "hours", "runs"])
def test_an_answer_tells_of_a_damaged_row_in_any_table(opened, table):
    for at in range(START, START + 1500, 15):
        add(opened, batch(at))
    opened.db.execute(f"UPDATE {table} SET data = x'00' WHERE rowid = 1")
    assert any(at <= START < until for at, until in ask(opened, START, START + 1500).lost)


def test_a_file_of_a_later_format_is_left_as_it_is(node):
    node.stop_sidecar()
    with closing(sqlite3.connect(node.store / store.STORE_FILE)) as db:
        db.execute("PRAGMA user_version = 2")
    before = (node.store / store.STORE_FILE).read_bytes()
    node.start_sidecar()
    node.run(30)
    assert "it has format 2" in node.recorder.writer.problem.message
    assert (node.store / store.STORE_FILE).read_bytes() == before


@pytest.mark.parametrize("number", [errno.EROFS, errno.ENOSPC])
def test_a_disk_that_refuses_is_told_of_and_loses_nothing_once_it_is_mended(node, monkeypatch, number):
    def refuse(*_):
        raise OSError(number, os.strerror(number))

    with monkeypatch.context() as broken:
        broken.setattr(Store, "write", refuse)
        node.run(60)
        assert os.strerror(number) in node.recorder.writer.problem.message
        with pytest.raises(HistoryUnavailable, match=os.strerror(number)):
            node.report()
    node.run(15)
    assert node.recorder.writer.problem is None and merge_steps(node.past("web").steps[WHOLE]).seconds == 120


def test_a_filesystem_that_turns_read_only_under_the_open_file_is_told_of(node, monkeypatch):
    def refuse(_):
        raise OSError(errno.EROFS, os.strerror(errno.EROFS))

    with monkeypatch.context() as broken:
        broken.setattr(os, "fdatasync", refuse)
        node.run(30)
        assert "Read-only file system" in node.recorder.writer.problem.message
    node.run(30)
    assert node.recorder.writer.problem is None and merge_steps(node.past("web").steps[WHOLE]).seconds == 105


def test_a_failure_while_downsampling_writes_no_batch_twice(node, monkeypatch):
    with monkeypatch.context() as broken:
        broken.setattr(retention, "pending_batches", lambda opened: opened.db.execute("SELECT * FROM missing"))
        node.run(30)
    node.run(30)
    assert merge_steps(node.past("web").steps[WHOLE]).seconds == 105


def test_a_disk_that_hangs_holds_up_no_caller(node, monkeypatch):
    mended, own = threading.Event(), node.recorder.writer
    monkeypatch.setattr(writer, "HUNG_SECONDS", 0)
    monkeypatch.setattr(Store, "write", lambda *_: mended.wait(120))
    try:
        for _ in range(100):
            own.add(batch(START))
        until(lambda: own.problem)
        assert own.problem.reason == "HistoryHangs" and len(own._waiting) <= 20 and own._jobs.qsize() <= 2
        with pytest.raises(HistoryUnavailable, match="does not answer"):
            node.report()
    finally:
        mended.set()
    until(lambda: own.problem is None)


DESTROYERS = {
    "deleted": lambda file: file.unlink(),
    "emptied": lambda file: file.write_bytes(b""),
    "replaced": lambda file: (file.unlink(), file.touch()),
    "all deleted": lambda file: [path.unlink() for path in file.parent.iterdir()],
}


@pytest.mark.parametrize(
    ("how", "while_running"),
    [*((how, True) for how in DESTROYERS), ("deleted", False), ("emptied", False)],
)
def test_a_file_that_someone_destroyed_begins_anew_and_status_says_so(node, how, while_running):
    node.stop_sidecar()  # which moves the log into the file
    if while_running:
        node.start_sidecar()
        node.run(15)
    DESTROYERS[how](node.store / store.STORE_FILE)
    if not while_running:
        node.start_sidecar()
    destroyed_at = node.wall
    node.run(45)
    assert node.recorder.writer.problem.reason == "HistoryDamaged"
    assert node.past("web").steps[WHOLE] and (node.store / store.STORE_FILE).exists()
    node.stop_sidecar()
    node.start_sidecar()
    node.run(15)
    [(at, end)] = node.report().lost
    assert at == 0 and abs(end - destroyed_at) <= 30


def test_a_first_store_and_a_restart_are_no_damage(node):
    node.stop_sidecar()
    node.start_sidecar()
    node.run(30)
    assert node.recorder.writer.problem is None and node.report().lost == []


@pytest.mark.parametrize("overlap", [7, 100])
def test_two_sidecars_on_one_store_count_each_second_and_each_kill_once(node, overlap):
    first_sampler, first = node.sampler, node.recorder

    def first_goes_on():
        if node.wall % 15 == 1:
            first.record()
            first.writer.flush(60)

    def tick_both(seconds):
        for _ in range(seconds):
            node.run(1)
            first_sampler.tick()
            first_goes_on()

    node.start_sidecar()
    tick_both(3)
    node.web.oom_kills = 1
    tick_both(overlap)
    assert "second sidecar" in node.recorder.writer.problem.message
    first.record()
    first.writer._submit(first.writer._close).result(60)
    node.run(45)
    past = node.past("web", points=1)
    [whole] = past.steps[WHOLE]
    assert whole.until - whole.at - 15 <= whole.seconds <= whole.until - whole.at
    assert sum(past.distributions["app"].kib.values()) <= whole.seconds
    assert [mark.type for mark in past.marks] == ["OOMKilled"]


def jobs(at, number, noise):
    """A batch with a pod that stays, and so many Jobs that come and go."""
    one = batch(at)
    for _ in range(number):
        uid, labels = noise.randbytes(16).hex(), {"big": noise.randbytes(2000).hex()}
        one.seconds[uid] = one.seconds["u0"]
        one.runs.append(Sighting(PodRun(uid, "jobs", uid, labels=labels, ending="Succeeded"), at, at + 15))
    return one._replace(runs=one.runs[at > START :])


@pytest.mark.parametrize("first_batch", [100, 5000])
def test_a_store_that_fills_within_an_hour_gives_up_its_oldest_pods_and_goes_on(tmp_path, first_batch):
    own, noise, end = writer.HistoryWriter(tmp_path, lambda *_: None), random.Random(0), START + 600
    own.cap_bytes = 16 * MIB
    for at in range(START, end, 15):
        own.add(jobs(at, first_batch if at == START else 100, noise))
        own.flush(60)
        assert own.problem is None and own.bytes_on_disk <= 16 * MIB
    report = own.ask(lambda opened: read_history(opened, HistoryQuery(START, end, None), "node1"), 60)
    own._submit(own._close).result(60)
    [(since, until)] = report.recorded
    assert START < since < end - 120 and until == end
    ends = [past.steps[WHOLE][0].until for past in report.pasts if past.run.namespace == "jobs"]
    assert all(ends.count(at) == 100 for at in range(end, since, -15))
    [stayed] = [past for past in report.pasts if past.run.name == "u0"]
    assert stayed.steps[WHOLE][0].seconds >= end - since


@pytest.mark.parametrize("restarts", [False, True])
@pytest.mark.parametrize("before_the_sidecar", [False, True])
def test_a_kill_that_only_the_pods_status_tells_of_is_kept_once(node, restarts, before_the_sidecar):
    if before_the_sidecar:
        node.stop_sidecar()
    killed_at = node.wall
    node.web.restart("OOMKilled") if restarts else node.web.finish("OOMKilled")
    if before_the_sidecar:
        node.run(100)
        node.start_sidecar()
    node.run(30)
    node.web.delete()
    node.run(30)
    [kill] = [mark for mark in node.past("web").marks if mark.type == "OOMKilled"]
    assert abs(kill.at - killed_at) < 15


def test_a_store_of_format_1_opens_whole(tmp_path):
    subprocess.run(["tar", "-xf", TOP / "tests/released/history-1.db.tar.gz", "-C", tmp_path], check=True)
    with closing((opened := Store(tmp_path)).db):
        [past] = ask(opened, START, START + 3 * DAY, points=1).pasts
        assert opened.checkpoints() and not opened.damaged_rows
        assert all(opened.scalar(f"SELECT count(*) FROM {table}") for table in (*retention.RETENTION_SECONDS, "marks"))
    [whole] = past.steps[WHOLE]
    assert (whole.peak_millicores, whole.busiest[0].command, past.marks[0].type) == (930, "reindex", "Restarted")
    assert past.distributions["app"].millicores and time.gmtime(whole.cpu_peak_at).tm_year == 2026
