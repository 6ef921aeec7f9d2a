"""The history of a node with 110 pods, all at work, each with five processes and with CPU and memory that change every
second. The real sampler records five minutes on a simulated clock. The real store takes those batches again and again
for two hours, and its rows for one hour are then copied back in time to fill two weeks. Every day, each pod is
replaced. Bytes written are those that the kernel counts for write calls, and a query's time is its CPU time, with
the file in the page cache."""

import random
import tempfile
import time
import tracemalloc
from contextlib import closing
from pathlib import Path

import msgspec
import psutil
from msgspec.structs import replace

from podthaw.history.codec import report_to_parts
from podthaw.history.model import HistoryStep
from podthaw_sidecar.history import retention
from podthaw_sidecar.history.query import HistoryQuery, read_history
from podthaw_sidecar.history.retention import HOUR, HourRow
from podthaw_sidecar.history.store import Store, pack_blob
from tests.support.simulation import MIB, SimulatedNode

DAY, START = 24 * HOUR, 1_800_057_600  # a midnight


def _batches(folder):
    with SimulatedNode(folder) as node:
        chance, batches = random.Random(0), []
        pods = [node.pod(f"pod-{n}", f"team-{n % 10}", labels={"app": f"app-{n}", "tier": "web"}) for n in range(110)]
        for pod in pods:
            pod.size = chance.randrange(50, 500) * MIB
            for number in range(4):
                pod.spawn(f"worker-{number}", memory=20 * MIB)

        def change():
            for pod in pods:
                pod.main.memory = round(pod.size * chance.uniform(0.9, 1.1)) & ~4095
                pod.main.millicores = 25 * chance.lognormvariate(0, 0.7)
                pod.processes[1].millicores = 15 * chance.lognormvariate(0, 0.7)

        node.recorder.writer.add = batches.append
        node.run(335, change)
    return [sighting for batch in batches for sighting in batch.runs], batches[-20:]


def _record(store, runs, batches, span=2 * HOUR):
    for at in range(START, START + span, 15):
        batch = batches[at // 15 % len(batches)]
        seconds = {uid: replace(one, at=at, until=at + 15) for uid, one in batch.seconds.items()}
        new = [sighting._replace(at=at, until=at + 15) for sighting in runs] if at == START else []
        store.write(batch._replace(at=at, until=at + 15, seconds=seconds, runs=new, marks=[]))
        retention.age_store(store, at + 15)


def _peak_of_downsampling(folder, runs, batches):
    folder.mkdir()
    with closing((store := Store(folder)).db):
        store.limit_to(256 * MIB)
        tracemalloc.start()
        _record(store, runs, batches, 400)
        _, peak = tracemalloc.get_traced_memory()
        tracemalloc.stop()
    return peak


def _earlier(step, seconds):
    return replace(
        step, **{name: getattr(step, name) - seconds for name in ("at", "until", "cpu_peak_at", "memory_peak_at")}
    )


def _fill(store):
    db, runs = store.db, store.db.execute("SELECT id, uid, namespace, name, data FROM runs").fetchall()
    hours = [
        (run, store.unpack(data, HourRow))
        for run, data in db.execute(f"SELECT run, data FROM hours WHERE hour = {START}")
    ]
    rows = db.execute(f"SELECT run, data FROM minutes WHERE hour = {START}")
    minutes = [(run, store.unpack(data, dict[str, list[HistoryStep]])) for run, data in rows]
    for back in range(14 * DAY - 2 * HOUR, 0, -HOUR):
        hour, day = START - back, -(-back // DAY)
        with store.transaction():
            for run, uid, namespace, name, data in runs:
                own = msgspec.msgpack.encode([f"{uid}-{day}", *msgspec.msgpack.decode(data)[1:]])
                values = run + 1000 * day, f"{uid}-{day}", namespace, name, START - day * DAY, START - (day - 1) * DAY
                db.execute("INSERT OR IGNORE INTO runs VALUES (?, ?, ?, ?, ?, ?, ?)", (*values, own))
            for run, kept in hours:
                shifted = HourRow({key: _earlier(step, back) for key, step in kept.steps.items()}, kept.distributions)
                db.execute("INSERT INTO hours VALUES (?, ?, ?)", (hour, run + 1000 * day, pack_blob(shifted)))
            for run, kept in minutes if back < DAY else ():
                shifted = {key: [_earlier(step, back) for step in steps] for key, steps in kept.items()}
                db.execute("INSERT INTO minutes VALUES (?, ?, ?)", (hour, run + 1000 * day, pack_blob(shifted)))


def measure():
    with tempfile.TemporaryDirectory(prefix="podthaw-bench-") as folder, closing((store := Store(Path(folder))).db):
        runs, batches = _batches(Path(folder, "simulated"))
        store.limit_to(256 * MIB)
        written, used = psutil.Process().io_counters().write_chars, time.process_time()
        _record(store, runs, batches)
        written, used = psutil.Process().io_counters().write_chars - written, time.process_time() - used
        yield (
            "Written to the disk",
            f"{written / 2 / HOUR / 1024:.1f} KiB/s, or {12 * written / MIB:,.0f} MiB a day",
            "",
        )
        yield "CPU of storing and downsampling", f"{1000 * used / 2 / HOUR:.1f} millicores", ""
        peak = _peak_of_downsampling(Path(folder, "traced"), runs, batches)
        yield "Python's memory while it downsamples", f"{peak / MIB:.1f} MiB", ""
        _fill(store)
        yield "Size after two weeks", f"{store.bytes_on_disk / MIB:.0f} MiB", "256 MiB"
        now = START + 2 * HOUR
        for what, question in (
            ("history of a pod, 1 hour", HistoryQuery(now - HOUR, now, "team-0", 360, "pod-0")),
            ("history of a pod, 1 day", HistoryQuery(now - DAY, now, "team-0", 360, "pod-0")),
            ("history of a pod, 2 weeks", HistoryQuery(now - 14 * DAY, now, "team-0", 360, "pod-0")),
            ("top -A --at, 12 hours ago", HistoryQuery(now - 12 * HOUR - 15, now - 12 * HOUR, None, 15)),
            ("check -A, 6 hours", HistoryQuery(now - 6 * HOUR, now, None)),
            ("recommend for 11 pods, 2 weeks", HistoryQuery(now - 14 * DAY, now, "team-0", percentiles=True)),
            ("recommend -A, 2 weeks", HistoryQuery(now - 14 * DAY, now, None, percentiles=True)),
        ):
            began = time.process_time()
            parts = report_to_parts(report := read_history(store, question, "node1"))
            seconds = time.process_time() - began
            assert any(past.steps for past in report.pasts) and not store.damaged_rows
            yield what, f"{seconds:.2f} s, and an answer of {sum(map(len, parts)) / 1024:,.0f} KiB", ""
