"""Reads the usage of every pod in one sample, with nothing skipped."""

from collections.abc import Iterator
from functools import partial

from podthaw.kernel import parse
from podthaw.kernel.cgroups import CgroupReader
from podthaw.kernel.discovery import detect_layout, find_pods, list_pod
from podthaw.kernel.pool import DeadlinePool
from podthaw.kernel.processes import ProcessReader
from podthaw.kernel.tree import Tree
from podthaw.rules.samples import PodSample, ProcessTable
from podthaw.rules.usage.history import PodHistory

_BUDGET = 50_000
_READ_SECONDS = 10
_pool = DeadlinePool()


def survey(tree: Tree) -> Iterator[tuple[str, PodSample, ProcessTable | None]]:
    layout = detect_layout(tree)
    cgroups = CgroupReader(tree, layout)
    pods = [list_pod(tree, layout, uid, roots) for uid, roots in find_pods(tree, layout).roots.items()]
    # A capture keeps the first reading of each file, so the CPU counters are read right after the clock.
    at = parse.uptime(tree.read("proc/uptime")) or 0.0
    for dirs in (dirs for pod in pods for dirs in (pod.dirs, *pod.containers.values())):
        cgroups.cpu_ns(dirs)
    jobs = {pod.uid: partial(ProcessReader(cgroups, lambda: at, _BUDGET, every_thread=True).read, pod) for pod in pods}
    tables = _pool.run(jobs, _READ_SECONDS if tree.is_live else 600)
    for pod in pods:
        yield pod.uid, cgroups.sample_pod(pod, at), tables.get(pod.uid)


def histories(samples: list[Tree]) -> dict[str, PodHistory]:
    """The history of each pod that is still there in the last sample."""
    cpus = parse.cpu_count(samples[-1].read("proc/stat"))
    found: dict[str, PodHistory] = {}
    for tree in samples:
        present = []
        for uid, sample, table in survey(tree):
            history = found.setdefault(uid, PodHistory(cpus))
            history.add_sample_and_cpu(sample)
            if table:
                history.add_table(table)
            else:
                history.forget_processes()
            present.append(uid)
    return {uid: found[uid] for uid in present}
