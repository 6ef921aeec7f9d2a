"""On what real nodes gave: less evidence, or more trouble, never makes force deletion Safe."""

import random
import threading
from functools import cache

import pytest
from msgspec.structs import replace

from podthaw.api.evidence import MountHelper, Quote, RuntimeEvidence, RuntimeReply
from podthaw.bundle import archive
from podthaw.bundle import case as bundle_case
from podthaw.bundle.model import Bundle, NodeState
from podthaw.bundle.recording import RecordingReader, unpack_recording
from podthaw.errors import UnusableInput
from podthaw.explain.terminating.diagnosis import examine
from podthaw.kube.objects import Event, ObjectCondition
from podthaw.kube.pods import ContainerStatus, PodStatus
from podthaw.node import scan, teardown, tree
from podthaw.node.evidence import compare_samples
from podthaw.node.teardown import StateReader
from podthaw.node.tree import MemoryTree
from podthaw_cli.backends.bundle import Replay
from podthaw_cli.scope import Scope
from tests.support.witnesses import WITNESSED
from tests.unit.test_recorded_cases import CASES, FOLDER

PODS = {name: pod for name, pod, *_ in CASES}
NOT_SAFE = [name for name, *_, verdict in CASES if verdict != "Safe"]


@cache
def files_of(name):
    return archive.read_files(FOLDER / f"{name}.tar.gz")


@cache
def case_of(name):
    replay = Replay(unpack_recording(files_of(name), name), Scope(pod=PODS[name]))
    [pod] = [pod for pod in replay.pods() if pod.deadline is not None]
    uid = pod.metadata.uid
    bundle = Bundle(replay.now(), evidence={uid: replay.evidence([pod.cgroup_uid])[pod.cgroup_uid]})
    bundle.collect_pod(RecordingReader(replay.recording), pod)
    return bundle_case.case_of(uid, bundle)


def verdict_of(case):
    return examine(case).diagnosis.force_delete


class Watched(MemoryTree):
    """A recorded sample that notes what is read. Given paths to block, it plays a live node on which those hang."""

    def __init__(self, sample, blocked=()):
        self.files, self.folders, self.paths_read = sample.files, sample.folders, set()
        self.is_live, self._blocked, self.unblock = bool(blocked), blocked, threading.Event()

    def read(self, path, whole=False):
        self.paths_read.add(path)
        if path in self._blocked:
            self.unblock.wait()
        return self.files.get(path)


def kernel_files_read(name):
    """Those that the verdict on the recording's pod can depend on."""
    pod, paths = case_of(name).pod, set()
    for sample in map(Watched, unpack_recording(files_of(name), name).samples):
        StateReader(sample).read({pod.cgroup_uid: pod.container_names})
        paths |= sample.paths_read & sample.files.keys()
    return sorted(paths)


def verdicts_without(name, lost):
    entries = {path: data for path, data in files_of(name).items() if path not in lost}
    try:
        items = Replay(unpack_recording(entries, name), Scope(pod=case_of(name).pod.cgroup_uid)).stuck()
    except UnusableInput:
        return []
    return [item.status.diagnosis.force_delete for item in items]


def ways_to_lose_a_file(name):
    """Each file from one sample, or from all of them."""
    numbers = sorted({path.partition("/")[0] for path in files_of(name) if path[0].isdigit() and "/" in path})
    answers = {path.partition("/")[2] for path in files_of(name) if "/sources/" in path}
    for path in (*kernel_files_read(name), *sorted(answers)):
        yield {f"{number}/{path}" for number in numbers}
        yield {f"{numbers[-1]}/{path}"}
    yield from ({path} for path, data in files_of(name).items() if "/" not in path and data is not None)


def ways_to_lose_a_kind_of_file(name):
    """What keeps one process's file from being read usually keeps them all."""
    for kind in ("cmdline", "status", "stack", "mountinfo"):
        yield {path for path in files_of(name) if path.endswith(f"/{kind}")}


def is_on_the_edge(name):
    """Only one thing keeps it from Safe, and that is no task and no listed mount."""
    case = case_of(name)
    return not case.tasks and not case.held_mounts


@pytest.mark.parametrize("name", NOT_SAFE)
def test_no_file_that_is_dropped_makes_it_safe(name):
    """A seeded sample, with every file of the mount programs, which only one reader sees."""
    ways = list(ways_to_lose_a_file(name))
    folders = tuple(f"/proc/{helper.pid}/" for helper in case_of(name).evidence.mount_helpers)
    chosen = random.Random(name).sample(ways, 20 if is_on_the_edge(name) else 2)
    chosen += [lost for lost in ways if any(folder in path for path in lost for folder in folders)]
    chosen += ways_to_lose_a_kind_of_file(name) if is_on_the_edge(name) else []
    assert [lost for lost in chosen if "Safe" in verdicts_without(name, lost)] == []


@pytest.mark.slow
@pytest.mark.parametrize("name", NOT_SAFE)
def test_not_one_of_all_the_files_makes_it_safe_when_dropped(name):
    ways = [*ways_to_lose_a_file(name), *ways_to_lose_a_kind_of_file(name)]
    assert [lost for lost in ways if "Safe" in verdicts_without(name, lost)] == []


def verdict_while_blocked(name, paths):
    case, looks = case_of(name), []
    for sample in unpack_recording(files_of(name), name).samples[-2:]:
        tree = Watched(sample, blocked=paths)
        looks.append(StateReader(tree).read({case.pod.cgroup_uid: case.pod.container_names})[case.pod.cgroup_uid])
        tree.unblock.set()
    evidence, others = compare_samples("id", *looks, case.pod.container_names), case.evidence
    evidence = replace(evidence, runtime=others.runtime, quotes=others.quotes, logs_read=others.logs_read)
    return verdict_of(replace(case, evidence=evidence))


def assert_no_blocked_read_makes_it_safe(name, monkeypatch, most):
    monkeypatch.setattr(tree, "_READ_SECONDS", 0.05)
    monkeypatch.setattr(scan, "_SCAN_SECONDS", 0.05)
    monkeypatch.setattr(scan, "_HELPER_SECONDS", 0.05)
    monkeypatch.setattr(teardown, "_LIST_SECONDS", 0.05)
    monkeypatch.setattr(teardown, "_STACK_SECONDS", 0.05)
    # A recording has no status for a process that nobody needed, which on a live node would be a gap of its own.
    monkeypatch.setattr(scan, "is_gone", lambda tree, pid: True)
    paths = [path for path in kernel_files_read(name) if path.startswith("proc/")]  # cgroup files take no locks
    chosen = [{path} for path in random.Random(name).sample(paths, min(most, len(paths)))]
    if command_lines := {path for path in paths if path.endswith("/cmdline")}:
        chosen.append(command_lines)
    assert [blocked for blocked in chosen if verdict_while_blocked(name, blocked) == "Safe"] == []


@pytest.mark.parametrize("name", NOT_SAFE)
def test_no_read_that_hangs_makes_it_safe(name, monkeypatch):
    assert_no_blocked_read_makes_it_safe(name, monkeypatch, most=6 if is_on_the_edge(name) else 1)


@pytest.mark.slow
@pytest.mark.parametrize("name", NOT_SAFE)
def test_not_one_of_all_the_reads_makes_it_safe_when_it_hangs(name, monkeypatch):
    assert_no_blocked_read_makes_it_safe(name, monkeypatch, most=10_000)


def seeing(**fields):
    return lambda case: replace(case, evidence=replace(case.evidence, **fields))


def also_seeing(field, value):
    return lambda case: seeing(**{field: [*getattr(case.evidence, field), value]})(case)


def with_condition(kind, status, message):
    condition = ObjectCondition(kind, status, "Trouble", message)

    def add(case):
        node = NodeState.NOT_READY if kind == "Ready" else case.node
        return replace(case, node=node, node_troubles=[*case.node_troubles, condition])

    return add


def with_event(reason, message):
    return lambda case: replace(case, events=[*case.events, Event(reason=reason, message=message)])


def with_pod(**fields):
    return lambda case: replace(case, pod=replace(case.pod, **fields))


def with_a_finalizer(case):
    return with_pod(metadata=replace(case.pod.metadata, finalizers=["example.com/hold"]))(case)


TROUBLES = {
    "short of CPU": seeing(overload="CPU: 40 tasks compete for 2 CPUs"),
    "short of memory": seeing(overload="memory: 1% is available"),
    "a gap": seeing(complete=False, gaps=["something could not be read"]),
    "logs unread": seeing(logs_read=False),
    "a silent runtime": seeing(runtime=RuntimeEvidence("containerd", RuntimeReply.SILENT, problem="it did not answer")),
    "a hung mount": also_seeing("mount_helpers", MountHelper(9, "mount.nfs", "/pods/u/volumes/data", "NFS")),
    "a hung unmount": also_seeing("mount_helpers", MountHelper(9, "umount")),
    "an unknown error": also_seeing("quotes", Quote("kubelet", "withheld", unrecognised=True)),
    "no DRA driver": also_seeing("quotes", Quote("kubelet", "DRA driver a.b is not registered")),
    "an unhealthy runtime": with_condition("ContainerRuntimeUnhealthy", "True", "containerd is slow"),
    "a stalled PLEG": with_condition("Ready", "False", "PLEG is not healthy"),
    "a full disk": with_condition("DiskPressure", "True", "the disk is full"),
    "a failed mount": with_event("FailedMount", "MountVolume.SetUp failed for volume"),
    "a slow pull": with_event("Pulling", "Pulling image"),
    "a failed stop": with_event("FailedKillPod", "error killing pod: context deadline exceeded"),
    "a finalizer": with_a_finalizer,
    "long overdue": lambda case: replace(case, overdue_seconds=3600) if not case.evidence.quotes else case,
}


@pytest.mark.parametrize("name", PODS)
def test_no_trouble_makes_it_safe(name):
    """Troubles pile up in a seeded order. It also starts from the same pod once the node has lost sight of it."""
    recorded = case_of(name)
    unseen = seeing(tasks=[], task_count=0, mounts=[], mount_helpers=[], quotes=[], **WITNESSED)(recorded)
    not_started = with_pod(status=PodStatus("Pending", [ContainerStatus("app")]))(unseen)
    chance = random.Random(name)
    for start in (recorded, unseen, not_started) * 4:
        case, verdict = start, verdict_of(start)
        added = chance.sample(sorted(TROUBLES), 4)
        for trouble in added:
            case = TROUBLES[trouble](case)
            before, verdict = verdict, verdict_of(case)
            assert verdict != "Safe" or before == "Safe", (added, trouble)
