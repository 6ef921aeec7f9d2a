"""Takes the samples of a recording from a live machine, and reads the usage in such a sample.

A capture has no list of files. It runs the ordinary readers on a Tree that keeps each file that they read, so a replay
through the same readers finds what it needs. Unlike the sidecar's sampler, these reads skip nothing.
"""

import os
import re
import time
from collections.abc import Iterable, Iterator, Mapping
from functools import partial

from podthaw.bundle.checks import CheckRecorder
from podthaw.bundle.from_node import StoredReading, read_base_sources, read_sources, recording_files
from podthaw.bundle.sources import EvidenceSource, Observed, PodOfInterest
from podthaw.errors import UnusableInput
from podthaw.kube.pods import Pod
from podthaw.masking import mask_mount_source
from podthaw.node import parse
from podthaw.node.cgroups import CgroupReader
from podthaw.node.discovery import CGROUP_ROOT, detect_layout, find_pods, list_pod, pod_uids
from podthaw.node.hangs import HangReader
from podthaw.node.kmsg import logged_kills
from podthaw.node.pod_extras import WantedExtras
from podthaw.node.pool import DeadlinePool
from podthaw.node.processes import ProcessReader
from podthaw.node.totals import read_node
from podthaw.node.tree import DeadlineTree, LiveTree, MemoryTree, Tree, uptime_of
from podthaw.usage.samples import NodeSample, PodSample, ProcessTable

VERSION = 1  # of the recording's format
_READS_PER_POD = 50_000  # processes, and again threads
_READ_SECONDS = 10
_SAVED_READ_SECONDS = 600  # a saved sample cannot hang, and may be large

# The end of a line of mountinfo, with the type, the source and the filesystem's options:
#   - cifs //files/my\040share rw,username=me
_FILESYSTEM = re.compile(rb" - (\S+) (\S*)( ro\b)?.*")

_pool = DeadlinePool()


def survey(tree: Tree) -> Iterator[tuple[str, PodSample, ProcessTable | None]]:
    """Each pod's UID, cgroups and processes. The processes are None if they did not answer in time."""
    layout = detect_layout(tree)
    cgroups = CgroupReader(tree, layout)
    pods = [list_pod(tree, layout, uid, roots) for uid, roots in find_pods(tree, layout).roots.items()]
    # A capture keeps the first reading of each file, so the CPU counters are read right after the clock.
    at = uptime_of(tree)
    for dirs in (dirs for pod in pods for dirs in (pod.dirs, *pod.containers.values())):
        cgroups.cpu_ns(dirs)
    if tree.is_live:
        read_node(tree, layout, at)
    samples = {pod.uid: cgroups.sample_pod(pod, at) for pod in pods}
    readers = {pod.uid: ProcessReader(cgroups, lambda: at, _READS_PER_POD, every_thread=True) for pod in pods}
    jobs = {
        pod.uid: partial(readers[pod.uid].read, pod, True, WantedExtras.after(samples[pod.uid].pod)) for pod in pods
    }
    tables = _pool.run(jobs, _READ_SECONDS if tree.is_live else _SAVED_READ_SECONDS)
    for pod in pods:
        yield pod.uid, samples[pod.uid], tables.get(pod.uid)


def survey_node(tree: Tree) -> NodeSample:
    """One sample cannot tell which services are busy, so the processes of all are read."""
    return read_node(tree, detect_layout(tree), uptime_of(tree), lambda sample: ["", *sample.services])


def survey_node_totals(tree: Tree) -> NodeSample:
    """Without the processes of any service."""
    return read_node(tree, detect_layout(tree), uptime_of(tree))


def _without_secrets(filesystem: re.Match[bytes]) -> bytes:
    """The options can hold user names and keys, so only `ro` is kept."""
    source = filesystem[2].decode(errors="surrogateescape").replace("\\040", " ")
    masked = mask_mount_source(source).replace(" ", "\\040").encode(errors="surrogateescape")
    return b" - %b %b%b" % (filesystem[1], masked, filesystem[3] or b" -")


class _Tee(Tree):
    """Reads from another Tree, and keeps the first reading of each file."""

    def __init__(self, source: Tree) -> None:
        self._source = source
        self.page_size = source.page_size
        self.is_live = source.is_live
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
    for path, data in recording_files(source, StoredReading(readings)).items():
        sample.add_file(path, data)


def _uids_with_volumes(tree: Tree) -> set[str]:
    """A pod's volumes can outlive its cgroup."""
    mounts = parse.text(DeadlineTree(tree).read("proc/1/mountinfo", whole=True) or b"")
    return set(re.findall(r"/pods/([0-9a-f-]{32,36})/volume", mounts))


def keep_what_is_read(
    source: Tree, with_evidence: bool = True, hangs: HangReader | None = None, is_last: bool = True
) -> Tree:
    """One sample of a recording. Give each the same `hangs`, so that a mount that does not answer is asked once."""
    hangs = hangs or HangReader(is_thorough=True)
    tee = _Tee(source)
    list(survey(tee))
    tee.read("proc/stat", whole=True)
    survey_node(tee)
    logged_kills(tee)
    _pool.run({hangs: partial(hangs.read_recording, tee)}, _READ_SECONDS)  # even a mount table can hang
    if with_evidence:
        read = read_sources if is_last else read_base_sources  # a replay asks the others only of the last sample
        read(tee, {uid: PodOfInterest(uid, {}) for uid in (*pod_uids(tee), *_uids_with_volumes(tee))})
    return tee.copy()


def _require_a_node(live: LiveTree) -> None:
    if parse.uptime(live.read("proc/uptime")) is None or not live.is_dir(CGROUP_ROOT):
        where = os.path.abspath(live.prefix)
        raise UnusableInput(f"{where} has no readable proc/uptime and {CGROUP_ROOT}: run this on a Linux node")


def _take_samples(
    live: LiveTree,
    samples: int,
    interval: float,
    with_evidence: bool,
    hangs: HangReader,
    checks: CheckRecorder | None = None,
) -> list[Tree]:
    taken: list[Tree] = []
    for index in range(samples):
        is_last = index == samples - 1
        if index:
            if checks and is_last:
                checks.start_before_last_sample(interval)
            time.sleep(interval)
        taken.append(keep_what_is_read(live, with_evidence, hangs, is_last))
    return taken


def capture_samples(root: str, samples: int, interval: float, with_evidence: bool = True) -> list[Tree]:
    """Only the samples, without the node's checks."""
    live = LiveTree(root)
    _require_a_node(live)
    return _take_samples(live, samples, interval, with_evidence, HangReader(is_thorough=True))


def record_node(live: LiveTree, samples: int, interval: float, pods: Iterable[Pod] = ()) -> list[Tree]:
    """The samples, with the node's checks in the last. There is one more if a wait in the kernel turns into a hang."""
    _require_a_node(live)
    checks = CheckRecorder(live.prefix, pods)
    checks.survey_disks()
    hangs = HangReader(is_thorough=True)
    taken = _take_samples(live, samples, interval, True, hangs, checks)
    if hangs.wait_for_a_hang(live):
        taken.append(keep_what_is_read(live, True, hangs))
    checks.record(taken[-1])
    return taken


def pack_samples(samples: list[Tree]) -> dict[str, bytes | None]:
    """The files of a recording that has only samples. An empty folder is None."""
    page_size = samples[0].page_size if samples else Tree.page_size
    entries: dict[str, bytes | None] = {"version": b"%d\n" % VERSION, "page-size": b"%d\n" % page_size}
    for number, tree in enumerate(samples):
        assert isinstance(tree, MemoryTree)
        entries |= {f"{number}/{path}": None for path, children in tree.folders.items() if path and not children}
        entries |= {f"{number}/{path}": data for path, data in tree.files.items()}
    return entries
