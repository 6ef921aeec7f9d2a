"""The whole sidecar: sampling at 1 Hz, publishing to a real API server, and scraped every 15 s. The processes are
real and the cgroups are plain v2 files. CPU is user and system time after a warm-up; memory is the peak resident
size. Two prometheus-process-exporters watch the same processes during the same seconds."""

import json
import shutil
import statistics
import time

from bench.rig import IMAGE_ENVIRONMENT, SECONDS, Node, control_plane, cpu_seconds, peak_mib, scrape
from podthaw.api.kinds import POD_USAGE
from tests.support.control_plane import Process, free_port
from tests.support.metrics import metric
from tests.support.workloads import build_workloads

WARM_UP_SECONDS = 35


def populate(node, binary, processes_per_pod):
    pause = shutil.copy(binary, node.tree.root / "pause")
    for number in range(100):
        busy = number < 10
        commands = [
            [pause, "threads", 6],
            *[[binary, "threads", 6]] * (processes_per_pod - 2),
            [binary, "threads", 6, 50 * busy],
        ]
        node.add_pod(str(number), commands, 6 * processes_per_pod, busy)


def _observe(plane, node, seconds, peer_intervals=()):
    """Millicores of the sidecar and each peer, the sidecar's peak MiB, its missed ticks and its mean tick in ms."""
    sidecar = plane.sidecar(node.name, node.tree.root, env=IMAGE_ENVIRONMENT)
    node.callback(sidecar.stop)
    programs = [sidecar.ready()]
    scrape(node, sidecar.port, 15)
    for interval in peer_intervals:
        port = free_port()
        flags = ("-procnames=workloads,pause", f"-web.listen-address=127.0.0.1:{port}")
        programs.append(Process(plane.folder / "peer.log", "prometheus-process-exporter", *flags))
        node.callback(programs[-1].stop)
        scrape(node, port, interval)
    time.sleep(WARM_UP_SECONDS)
    first, before = sidecar.get("/metrics"), [cpu_seconds(program.popen.pid) for program in programs]
    time.sleep(seconds)
    used = [
        1000 * (cpu_seconds(program.popen.pid) - start) / seconds
        for program, start in zip(programs, before, strict=True)
    ]
    last = sidecar.get("/metrics")
    ticks, spent = (
        metric(last, name) - metric(first, name)
        for name in ("podthaw_sidecar_ticks_total", "podthaw_sidecar_tick_seconds_total")
    )
    return used, peak_mib(sidecar.popen.pid), metric(last, "podthaw_sidecar_missed_ticks_total"), 1000 * spent / ticks


def measure():
    with control_plane() as plane:
        binary, operator = build_workloads(plane.folder), plane.operator()
        plane.processes["operator"] = operator
        with Node(plane, "base") as node:
            populate(node, binary, 5)
            (base, each_second, each_15), memory, missed, _ = _observe(plane, node, SECONDS, (1, 15))
        yield (
            "100 pods, 500 processes, 3,000 threads, 10 pods busy",
            f"{base:.1f} millicores, {memory:.0f} MiB, {missed:.0f} samples missed",
            "10 millicores, 80 MiB",
        )
        yield (
            "Against process-exporter scraped each second",
            f"1/{each_second / base:.0f} of its {each_second:.0f} millicores",
            "1/50, aiming at 1/100",
        )
        yield (
            "Against process-exporter scraped every 15 s",
            f"1/{each_15 / base:.1f} of its {each_15:.0f} millicores",
            "",
        )
        sizes = [len(json.dumps(usage, separators=(",", ":"))) for usage in plane.kube.items(POD_USAGE)]
        yield (
            f"Size of {len(sizes)} PodUsages, with managedFields",
            f"median {statistics.median(sizes):,.0f} bytes, largest {max(sizes):,}",
            "4 KiB",
        )
        with Node(plane, "tenfold") as node:
            populate(node, binary, 50)
            [used], memory, missed, _ = _observe(plane, node, SECONDS / 2)
        yield (
            "5,000 processes, 30,000 threads",
            f"{used:.1f} millicores ({used / base:.1f} times), {memory:.0f} MiB, {missed:.0f} samples missed",
            "10 times, none missed",
        )
        with Node(plane, "hostile") as node:
            populate(node, binary, 2)  # the usual pid_max leaves room for no more
            huge = node.add_pod("threads", [[binary, "threads", 30000, 300]], 30000, busy=True)
            node.add_pod("forks", [["sh", "-c", "while :; do /bin/true; done"]], busy=True)
            [used], memory, missed, tick = _observe(plane, node, SECONDS, ())
            found = plane.kube.usage(huge)["processes"][0].get("hottestThread", {}).get("millicores")
        yield (
            "100 small pods, 10 of them busy, a pod with 30,000 threads and one that forks without end",
            f"{used:.1f} millicores, {memory:.0f} MiB, mean tick {tick:.0f} ms, {missed:.0f} samples missed; the hot thread reads {found}m",
            "bounded, none missed",
        )
