"""MERGED"""

import os
import re
import time
from collections.abc import Iterator, Mapping, Sequence
from functools import partial

from podthaw.bundle.from_node import Answer, as_files, look
from podthaw.bundle.sources import EvidenceSource, Observed, PodOfInterest
from podthaw.errors import UnusableInput
from podthaw.explain.running.conditions import judge
from podthaw.masking import mask_mount_source
from podthaw.node import parse
from podthaw.node.cgroups import CgroupReader
from podthaw.node.discovery import CGROUP_ROOT, detect_layout, find_pods, list_pod, pod_uids
from podthaw.node.kmsg import logged_kills
from podthaw.node.pod_extras import Wanted
from podthaw.node.pool import DeadlinePool
from podthaw.node.processes import ProcessReader
from podthaw.node.totals import read_node
from podthaw.node.tree import DeadlineTree, LiveTree, MemoryTree, Tree
from podthaw.usage import oom
from podthaw.usage.node import surroundings
from podthaw.usage.oom_log import Kill
from podthaw.usage.recent import PodHistory
from podthaw.usage.samples import NodeSample, PodSample, ProcessTable

# MERGED: Reads the usage of every pod in one sample, with nothing skipped.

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
        history.note_kill(oom.explained(kill, history), old=kill.at < history.samples[0].at)
    oom.take_unlogged(history, history.samples[-1].at)


# MERGED: Takes samples of a live machine by running the readers and keeping every file that they read.

# The end of a line of mountinfo, with the type, the source and the filesystem's options:
#   - cifs //files/my\040share rw,username=me
_FILESYSTEM = re.compile(rb" - (\S+) (\S*).*")


def _without_secrets(filesystem: re.Match[bytes]) -> bytes:
    """The options can hold user names and keys, and nothing reads them."""
    source = filesystem[2].decode(errors="surrogateescape").replace("\\040", " ")
    masked = mask_mount_source(source).replace(" ", "\\040").encode(errors="surrogateescape")
    return b" - %b %b -" % (filesystem[1], masked)


class _Tee(Tree):
    def __init__(self, source: Tree) -> None:
        self._source, self.page_size, self.is_live = source, source.page_size, source.is_live
        self.prefix = source.prefix
        self.files: dict[str, bytes] = {}
        self.folders: set[str] = set()

    def read(self, path: str, whole: bool = False) -> bytes | None:
        data = self.files.get(path)
        if data is None and (data := self._source.read(path, whole)) is not None:
            if path.endswith("/mountinfo"):
                data = _FILESYSTEM.sub(_without_secrets, data)
            self.files[path] = data
        return data

    def glance(self, path: str) -> bytes | None:
        return self._source.read(path)

    def keep(self, path: str, data: bytes) -> None:
        self.files[path] = data

    def names(self, path: str) -> list[str]:
        return self._source.names(path)

    def subdirs(self, path: str) -> list[str] | None:
        if path.startswith(CGROUP_ROOT):
            self.folders.add(path)
        return self._source.subdirs(path)

    def is_dir(self, path: str) -> bool:
        return self._source.is_dir(path)

    def copy(self) -> MemoryTree:
        tree = MemoryTree()
        tree.page_size = self.page_size
        for folder in self.folders:
            if self._source.is_dir(folder):
                tree.add_folder(folder)
        for path, data in list(self.files.items()):  # a reader that hung may still add one
            tree.add_file(path, data)
        return tree


def add_readings(sample: Tree, source: EvidenceSource[Observed], readings: Mapping[str, Observed]) -> None:
    """Adds to a recorded sample what a source said that the capture could not ask by itself."""
    assert isinstance(sample, MemoryTree)
    for path, data in as_files(source, Answer(readings)).items():
        sample.add_file(path, data)


def _uids_with_volumes(tree: Tree) -> set[str]:
    """A pod's volumes can outlive its cgroup."""
    mounts = parse.text(DeadlineTree(tree).read("proc/1/mountinfo", whole=True) or b"")
    return set(re.findall(r"/pods/([0-9a-f-]{32,36})/volume", mounts))


def keep_what_is_read(source: Tree, with_evidence: bool = True) -> Tree:
    tee = _Tee(source)
    list(survey(tee))
    tee.read("proc/stat", whole=True)
    survey_node(tee)
    logged_kills(tee)
    if with_evidence:
        look(tee, {uid: PodOfInterest(uid, {}) for uid in (*pod_uids(tee), *_uids_with_volumes(tee))})
    return tee.copy()


def capture(root: str, samples: int, interval: float, with_evidence: bool = True) -> list[Tree]:
    live = LiveTree(root)
    if parse.uptime(live.read("proc/uptime")) is None or not live.is_dir(CGROUP_ROOT):
        where = os.path.abspath(root)
        raise UnusableInput(f"{where} has no readable proc/uptime and {CGROUP_ROOT}: run this on a Linux node")
    taken: list[Tree] = []
    for index in range(samples):
        if index:
            time.sleep(interval)
        taken.append(keep_what_is_read(live, with_evidence))
    return taken
