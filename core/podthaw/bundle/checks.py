"""Runs the readers of a node's checks for a capture, and stores their facts in its last sample.

The facts lie there as sources/check-NAME.json. A podthaw that does not know those files ignores them.
"""

import threading
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any, Generic, TypeVar

import msgspec

from podthaw.bundle.from_node import SOURCES_FOLDER
from podthaw.bundle.node_readers import READERS
from podthaw.kube.pods import Pod
from podthaw.masking import mask
from podthaw.node import parse
from podthaw.node.discovery import CgroupLayout, detect_layout
from podthaw.node.disks import DiskReader
from podthaw.node.pool import DeadlinePool
from podthaw.node.tree import LiveTree, MemoryTree, Tree, uptime_of
from podthaw.reading import Reading, Unread
from podthaw.usage.node_checks import NodeScene

FactsT = TypeVar("FactsT")

CHECKS_SECONDS = 45  # a hung daemon takes 20 s to confirm
# It reads no file. It needs the samples' rates and the pods' requests, which only a replay has together.
READ_AT_REPLAY = "crowding"
_DISKS = "disks"
_FIRST_SURVEY_SECONDS = 20
_MOSTLY_WAITING = ("daemons", _DISKS)  # each compares reads that are seconds apart
_WAITING_SECONDS = 2
_pool = DeadlinePool()

_Read = Callable[[Tree, CgroupLayout, NodeScene], Reading[Any]]


class StoredCheck(msgspec.Struct, Generic[FactsT], omit_defaults=True):
    at: float = 0  # when the read ended, in seconds since boot
    facts: FactsT | None = None
    problem: str | None = None


def check_path(name: str) -> str:
    return f"{SOURCES_FOLDER}/check-{name}.json"


class CheckRecorder:
    """For one capture. Most of its work comes before the first sample and after the last, so that it is in no rate."""

    def __init__(self, root: str, pods: Iterable[Pod] = ()) -> None:
        self._live = LiveTree(root)
        self._pods = {pod.cgroup_uid: pod for pod in pods}
        self._reads: dict[str, _Read] = {
            name: partial(reader().read, thorough=True) for name, reader in READERS.items() if name != READ_AT_REPLAY
        }
        self._results: dict[str, StoredCheck[Any]] = {}
        self._early: threading.Timer | None = None

    def _read(self, name: str, read: _Read) -> StoredCheck[Any]:
        live = self._live
        boot_time = parse.boot_time(live.read("proc/stat", whole=True)) or 0
        # The other readers would look for the pods' figures too, which only a sidecar has.
        scene = NodeScene("", uptime_of(live), boot_time, self._pods if name == _DISKS else {})
        facts = read(live, detect_layout(live), scene)
        return (
            StoredCheck(problem=mask(str(facts))) if isinstance(facts, Unread) else StoredCheck(uptime_of(live), facts)
        )

    def survey_disks(self) -> None:
        """Lets `record` tell what has grown since."""
        disks = DiskReader()
        first = partial(self._read, _DISKS, partial(disks.read, thorough=True))
        if _pool.run({(self, _DISKS): first}, _FIRST_SURVEY_SECONDS):
            self._reads[_DISKS] = disks.read_growth

    def _run(self, names: Iterable[str]) -> None:
        jobs = {name: partial(self._read, name, self._reads[name]) for name in names if name in self._reads}
        self._results.update(_pool.run(jobs, CHECKS_SECONDS))

    def start_before_last_sample(self, seconds: float) -> None:
        """Lets the checks that mostly wait do so while the capture waits, for those seconds."""
        self._early = threading.Timer(max(0, seconds - _WAITING_SECONDS), self._run, [_MOSTLY_WAITING])
        self._early.daemon = True
        self._early.start()

    def record(self, sample: Tree) -> None:
        assert isinstance(sample, MemoryTree)
        if self._early:
            self._run(name for name in self._reads if name not in _MOSTLY_WAITING)
            self._early.join()
        else:
            self._run(self._reads)
        for name in self._reads:
            failed: StoredCheck[Any] = StoredCheck(problem=f"the check of {name} failed, or gave no answer in time")
            sample.add_file(check_path(name), msgspec.json.encode(self._results.get(name, failed)))


def record_checks(root: str, sample: Tree) -> None:
    """Adds the facts of this machine to the sample, with one look at the disks."""
    CheckRecorder(root).record(sample)
