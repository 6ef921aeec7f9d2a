"""Reads the usage of every pod in one sample, with nothing skipped."""

from collections.abc import Iterator, Sequence
from functools import partial

from podthaw.kernel import parse
from podthaw.kernel.cgroups import CgroupReader
from podthaw.kernel.discovery import detect_layout, find_pods, list_pod
from podthaw.kernel.extras import Wanted
from podthaw.kernel.pool import DeadlinePool
from podthaw.kernel.processes import ProcessReader
from podthaw.kernel.tree import Tree
from podthaw.kernel.whole_node import read_node
from podthaw.rules.samples import NodeSample, PodSample, ProcessTable
from podthaw.rules.usage import kills
from podthaw.rules.usage.conditions.table import judge
from podthaw.rules.usage.history import PodHistory
from podthaw.rules.usage.kill_log import Kill
from podthaw.rules.usage.node import surroundings

_BUDGET = 50_000
_READ_SECONDS = 10
_pool = DeadlinePool()


def _uptime(tree: Tree) -> float:
    return parse.uptime(tree.read("proc/uptime")) or 0.0


def survey(tree: Tree) -> Iterator[tuple[str, PodSample, ProcessTable | None]]:
    layout = detect_layout(tree)
    cgroups = CgroupReader(tree, layout)
    pods = [list_pod(tree, layout, uid, roots) for uid, roots in find_pods(tree, layout).roots.items()]
    # A capture keeps the first reading of each file, so the CPU counters are read right after the clock.
    at = _uptime(tree)
    for dirs in (dirs for pod in pods for dirs in (pod.dirs, *pod.containers.values())):
        cgroups.cpu_ns(dirs)
    if tree.is_live:
        read_node(tree, layout, at)
    samples = {pod.uid: cgroups.sample_pod(pod, at) for pod in pods}
    readers = {pod.uid: ProcessReader(cgroups, lambda: at, _BUDGET, every_thread=True) for pod in pods}
    jobs = {pod.uid: partial(readers[pod.uid].read, pod, True, Wanted.after(samples[pod.uid].pod)) for pod in pods}
    tables = _pool.run(jobs, _READ_SECONDS if tree.is_live else 600)
    for pod in pods:
        yield pod.uid, samples[pod.uid], tables.get(pod.uid)


def survey_node(tree: Tree) -> NodeSample:
    """One sample cannot tell which services are busy, so the processes of all are read."""
    return read_node(tree, detect_layout(tree), _uptime(tree), lambda sample: ["", *sample.services])


def histories(samples: list[Tree], logged: Sequence[Kill] = ()) -> dict[str, PodHistory]:
    """The history of each pod that is still there in the last sample. A stall is flagged however short the samples' span."""
    cpus = parse.cpu_count(samples[-1].read("proc/stat"))
    found: dict[str, PodHistory] = {}
    nodes: list[NodeSample] = []
    for tree in samples:
        present = {}
        for uid, sample, table in survey(tree):
            history = present[uid] = found.setdefault(uid, PodHistory(cpus))
            history.add_sample_and_cpu(sample)
            if table:
                history.add_table(table)
            else:
                history.forget_processes()
            if len(history.samples) == 1:
                history.kills_accounted_for = history.oom_kills or 0
        nodes = [*nodes[:1], read_node(tree, detect_layout(tree), _uptime(tree))]
        around = surroundings(nodes, present)
        for uid, history in present.items():
            if tree is samples[-1]:
                _add_kills(history, [kill for kill in logged if kill.pod_uid == uid])
            judge(uid, history, around, window=float("inf"), hold_seconds=0)
    return present


def _add_kills(history: PodHistory, logged: list[Kill]) -> None:
    for kill in logged:
        history.note_kill(kills.explained(kill, history), old=kill.at < history.samples[0].at)
    kills.take_unlogged(history, history.samples[-1].at)
