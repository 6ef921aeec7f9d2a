"""The node's checks in a recording. A capture stores each check's facts, and a replay runs the analyzers on them.

The facts lie in the last sample as sources/check-NAME.json. A podthaw that does not know those files ignores them.
"""

from functools import partial
from typing import Any, Generic, TypeVar

import msgspec

from podthaw.api.node_health import CPU_CROWDED
from podthaw.api.usage import NodeStatus
from podthaw.bundle.from_node import SOURCES_FOLDER
from podthaw.bundle.node_readers import READERS
from podthaw.errors import first_line
from podthaw.explain.node_health.checks import CHECKS, NodeCheck
from podthaw.explain.node_health.report import CheckResult, gravest_first, not_checked, run_analyzer, with_checks
from podthaw.masking import mask
from podthaw.node import parse
from podthaw.node.discovery import detect_layout
from podthaw.node.pool import DeadlinePool
from podthaw.node.tree import LiveTree, MemoryTree, Tree
from podthaw.reading import Reading, Unread
from podthaw.usage.disks import DiskFacts, PodDisk
from podthaw.usage.node_checks import NodeScene
from podthaw_cli.scope import THIS_NODE

FactsT = TypeVar("FactsT")

_READ_SECONDS = 45  # a hung daemon takes 20 s to confirm
_NOT_RECORDED = "the recording was made without it"
_pool = DeadlinePool()


class _Stored(msgspec.Struct, Generic[FactsT], omit_defaults=True):
    at: float = 0  # when the read ended, in seconds since boot
    facts: FactsT | None = None
    problem: str | None = None


def _path(check: NodeCheck[Any]) -> str:
    return f"{SOURCES_FOLDER}/check-{check.name}.json"


def _is_read_at_replay(check: NodeCheck[Any]) -> bool:
    """It reads no file. It needs the samples' rates and the pods' requests, which only a replay has together."""
    return CPU_CROWDED in check.types


def _uptime(tree: Tree) -> float:
    return parse.uptime(tree.read("proc/uptime")) or 0


def _read_live(check: NodeCheck[Any], live: Tree) -> _Stored[Any]:
    scene = NodeScene(THIS_NODE, _uptime(live), parse.boot_time(live.read("proc/stat", whole=True)) or 0)
    facts = READERS[check.name]().read(live, detect_layout(live), scene, thorough=True)
    return _Stored(problem=mask(str(facts))) if isinstance(facts, Unread) else _Stored(_uptime(live), facts)


def record_checks(root: str, sample: Tree) -> None:
    """Adds the facts of this machine to the sample. Call it after the last, so that its work is in no rate."""
    assert isinstance(sample, MemoryTree)
    live = LiveTree(root)
    checks = [check for check in CHECKS if not _is_read_at_replay(check)]
    results = _pool.run({check.name: partial(_read_live, check, live) for check in checks}, _READ_SECONDS)
    for check in checks:
        failed: _Stored[Any] = _Stored(problem=f"the check of {check.name} failed, or gave no answer in time")
        sample.add_file(_path(check), msgspec.json.encode(results.get(check.name, failed)))


def _stored(check: NodeCheck[Any], sample: Tree) -> _Stored[Any] | None:
    if (data := sample.read(_path(check))) is None:
        return None
    try:
        stored = msgspec.json.decode(data, type=_Stored[check.facts])  # type: ignore[name-defined]
    except (msgspec.DecodeError, ValueError, RecursionError) as error:
        return _Stored(problem=mask(f"the recording's {_path(check)} cannot be read: {first_line(error)}"))
    if stored.facts is None:
        return _Stored(problem=mask(stored.problem or f"the recording's {_path(check)} is empty"))
    return stored


def recorded_pod_disks(sample: Tree) -> dict[str, PodDisk]:
    """By the pod's UID. Each is unchecked, since a capture knows neither its limits nor how fast it grows."""
    pods: dict[str, PodDisk] = {}
    for check in CHECKS:
        if check.facts is DiskFacts and (stored := _stored(check, sample)) and stored.facts:
            pods = stored.facts.pods
    return {uid: PodDisk(pod.storage, pod.measured_at, is_checked=False) for uid, pod in pods.items()}


def copy_checks(source: Tree, sample: Tree) -> None:
    """For a stripped copy. It keeps only the fields that this podthaw knows."""
    assert isinstance(sample, MemoryTree)
    for check in CHECKS:
        if stored := _stored(check, source):
            sample.add_file(_path(check), msgspec.json.encode(stored))


def _replay(check: NodeCheck[Any], stored: _Stored[Any] | None, sample: Tree, scene: NodeScene) -> CheckResult:
    facts: Reading[Any]
    if _is_read_at_replay(check):
        facts = READERS[check.name]().read(sample, detect_layout(sample), scene, thorough=True)
    elif stored is None or stored.facts is None:
        return not_checked(check, (stored and stored.problem) or _NOT_RECORDED)
    else:
        facts = stored.facts
        scene = scene._replace(at=stored.at)
    try:
        return run_analyzer(check, facts, scene)
    except (ArithmeticError, LookupError, ValueError) as error:  # the file can hold figures that no node has
        return not_checked(check, mask(f"the recording's {_path(check)} makes no sense: {first_line(error)}"))


def with_recorded_checks(status: NodeStatus, sample: Tree, scene: NodeScene) -> NodeStatus:
    """The status, with what the checks in the recording's last sample say."""
    stored = [(check, _stored(check, sample)) for check in CHECKS]
    for check, one in stored:
        if one and one.facts is not None:
            scene = scene._replace(services=check.services(one.facts) or scene.services)
    if any(one for _, one in stored):
        results = [(check, _replay(check, one, sample, scene)) for check, one in stored]
    else:
        results = [(check, not_checked(check, _NOT_RECORDED)) for check in CHECKS]
    findings = gravest_first(finding for _, result in results for finding in result.findings)
    for finding in findings:
        if finding.since and finding.since >= scene.date(scene.at):  # only the capture's own first sight of it
            finding.since = None
    return with_checks(status, findings, results, scene.boot_time + scene.at)
