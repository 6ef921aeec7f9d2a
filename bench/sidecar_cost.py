"""The whole sidecar: sampling at 1 Hz, publishing to a real API server, recording its history, and scraped every 15 s
over TLS with a token. The processes are real and the cgroups are plain v2 files.
CPU is user and system time after a warm-up; memory is the peak resident size.
The peers watch the same processes: the light ones during the same seconds, and those that run at
1 Hz right after, since they would leave the workers nothing. BENCH_LOADS chooses among the loads by name.
BENCH_THREADS=1 adds what each thread used, and needs root.
Only a run of 300 s or more takes in what happens every five minutes: the heartbeats, and the downsampling of the history."""

import json
import os
import statistics
import sys
import time
from collections import Counter
from contextlib import ExitStack
from functools import partial
from typing import NamedTuple

from bench import loads
from bench.rig import IMAGE_ENVIRONMENT, control_plane, cpu_seconds, cpu_seconds_by_thread, peak_mib, scrape
from podthaw.api.kinds import POD_USAGE
from tests.support.control_plane import Process, free_port
from tests.support.metrics import metric
from tests.support.workloads import build_workloads

WARM_UP_SECONDS, SECONDS = 45, int(os.environ.get("BENCH_SECONDS", 300))
_TRAFFIC = "podthaw_pod_network_receive_bytes_total{"


class Cost(NamedTuple):
    millicores: float
    mebibytes: float
    missed: float
    peers: list[float]
    with_traffic: int
    threads: dict[str, float]

    def __str__(self):
        total = f"{self.millicores:.1f} millicores, {self.mebibytes:.0f} MiB, {self.missed:.0f} samples missed"
        return "; ".join([total, *(f"{name} {used:.2f}" for name, used in self.threads.items())])

    def against(self, peer):
        return f"1/{peer / self.millicores:.1f} of its {peer:.0f} millicores"


def _start(stack, plane, *command, env=None):
    process = Process(plane.folder / "peer.log", *command, env=env)
    stack.callback(process.stop)
    return process


def _exporter(stack, plane, seconds):
    port = free_port()
    flags = ("-procnames=workloads,pause", f"-web.listen-address=127.0.0.1:{port}")
    process = _start(stack, plane, "prometheus-process-exporter", *flags)
    scrape(stack, port, seconds)
    return process


def _atop(stack, plane):
    """Without process accounting, which it would turn on for the whole machine."""
    return _start(stack, plane, "atop", "-w", plane.folder / "atop.raw", 1, env={"ATOPACCT": ""})


def _millicores(programs, seconds):
    before = [cpu_seconds(program.popen.pid) for program in programs]
    time.sleep(seconds)
    assert all(program.alive for program in programs), "a program has ended"
    return [1000 * (cpu_seconds(p.popen.pid) - start) / seconds for p, start in zip(programs, before, strict=True)]


def _by_thread(program):
    return cpu_seconds_by_thread(program.popen.pid) if os.environ.get("BENCH_THREADS") else Counter()


def _observe(plane, node, peers=()):
    with ExitStack() as stack:
        sidecar = plane.sidecar(node.name, node.tree.root, env=IMAGE_ENVIRONMENT)
        stack.callback(sidecar.stop)
        programs = [sidecar.ready(), *(start(stack, plane) for start in peers)]
        scrape(stack, sidecar.port, 15, sidecar.token)
        time.sleep(WARM_UP_SECONDS)
        before = _by_thread(sidecar)
        used, *others = _millicores(programs, SECONDS)
        threads = {name: 1000 * spent / SECONDS for name, spent in (_by_thread(sidecar) - before).most_common()}
        metrics = sidecar.get("/metrics")
        missed, with_traffic = metric(metrics, "podthaw_sidecar_missed_ticks_total"), metrics.count(_TRAFFIC)
        return Cost(used, peak_mib(sidecar.popen.pid), missed, others, with_traffic, threads)


def _alone(plane, *peers):
    with ExitStack() as stack:
        programs = [start(stack, plane) for start in peers]
        time.sleep(3)
        return _millicores(programs, min(30, SECONDS / 4))


def _headline(plane, node, binary):
    loads.at_work(node, binary)

    def bare_loop(stack, plane):
        return _start(stack, plane, sys.executable, "bench/bare_loop.py", node.tree.root)

    cost = _observe(plane, node, (partial(_exporter, seconds=15), bare_loop))
    (each_15, bare), (each_second, atop) = cost.peers, _alone(plane, partial(_exporter, seconds=1), _atop)
    sizes = [len(json.dumps(usage, separators=(",", ":"))) for usage in plane.kube.items(POD_USAGE)]
    yield "The headline: 110 pods at 45m, 550 processes, 3,300 threads", str(cost), "80 MiB"
    yield "Against process-exporter scraped each second", cost.against(each_second), "1/60, aiming at 1/100"
    yield "Against process-exporter scraped every 15 s", cost.against(each_15), "1/4"
    yield "Against atop -w at 1 Hz", cost.against(atop), "1/20"
    yield "Against a bare loop", f"{cost.millicores / bare:.1f} times its {bare:.1f} millicores", "8 times"
    yield "Pods whose traffic was read, which takes root and a readable PID 1", str(cost.with_traffic), "110"
    median = f"median {statistics.median(sizes):,.0f} bytes, largest {max(sizes):,}"
    yield f"Size of {len(sizes)} PodUsages, with managedFields", median, "4 KiB"


def _mostly_idle(plane, node, binary):
    loads.mostly_idle(node, binary)
    cost = _observe(plane, node)
    [each_second] = _alone(plane, partial(_exporter, seconds=1))
    yield "100 pods, 10 of them busy", str(cost), ""
    yield "Against process-exporter scraped each second", cost.against(each_second), "1/100"


def _hostile(plane, node, binary):
    loads.mostly_idle(node, binary, 2)  # the usual pid_max leaves room for no more
    huge = node.add_pod("threads", [[binary, "threads", 30000, 300]], 30000, busy=True)
    node.add_pod("forks", [["sh", "-c", "while :; do /bin/true; done"]], busy=True)
    cost = _observe(plane, node)
    found = plane.kube.usage(huge)["processes"][0].get("hottestThread", {}).get("millicores")
    what = "100 small pods, one with 30,000 threads, and one that forks without end"
    hot = f"reads {found}m of 300m" if found else "has not been found, which takes two minutes"
    yield what, f"{cost}; the hot thread {hot}", "none missed"


def _under(what, load, target="2.5 times the headline, none missed", **options):
    def run(plane, node, binary):
        load(node, binary, **options)
        yield what, str(_observe(plane, node)), target

    return run


LOADS = {
    "headline": _headline,
    "idle": _mostly_idle,
    "restless": _under("The headline, with CPU and memory that leap each second", loads.at_work, "", restless=True),
    "many": _under("250 pods at 30m", loads.at_work, pods=250, millicores=30),
    "containers": _under(
        "30 pods of 20 containers, each at 10m", loads.at_work, pods=30, millicores=200, containers=20
    ),
    "crashloop": _under(
        "The headline, with a crash loop of 50 pods", loads.crash_loop, "the headline and 5 millicores"
    ),
    "jobs": _under("200 Jobs a minute", loads.jobs),
    "tenfold": _under("100 pods, 5,000 processes, 30,000 threads", loads.mostly_idle, "", processes_per_pod=50),
    "hostile": _hostile,
}


def measure():
    chosen = os.environ.get("BENCH_LOADS", ",".join(LOADS)).split(",")
    if unknown := set(chosen) - LOADS.keys():
        raise SystemExit(f"bench: no load {', '.join(unknown)}; choose from {', '.join(LOADS)}")
    with control_plane(controllers=True) as plane:  # the garbage collector removes the PodUsages of deleted pods
        binary, plane.processes["operator"] = build_workloads(plane.folder), plane.operator()
        for name in chosen:
            with loads.Node(plane, name) as node:
                yield from LOADS[name](plane, node, binary)
