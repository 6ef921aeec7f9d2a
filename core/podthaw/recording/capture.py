"""Takes samples of a live machine by running the readers and keeping every file that they read."""

import os
import re
import time
from collections.abc import Mapping

from podthaw.errors import UnusableInput
from podthaw.evidence.collect import Answer, as_files, look
from podthaw.evidence.oom_kills import logged_kills
from podthaw.evidence.source import EvidenceSource, Reading, Subject
from podthaw.kernel import parse
from podthaw.kernel.deadline_tree import DeadlineTree
from podthaw.kernel.discovery import CGROUP_ROOT, pod_uids
from podthaw.kernel.survey import survey, survey_node
from podthaw.kernel.tree import LiveTree, MemoryTree, Tree
from podthaw.masking import mask_mount_source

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


def add_readings(sample: Tree, source: EvidenceSource[Reading], readings: Mapping[str, Reading]) -> None:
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
        look(tee, {uid: Subject(uid, {}) for uid in (*pod_uids(tee), *_uids_with_volumes(tee))})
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
