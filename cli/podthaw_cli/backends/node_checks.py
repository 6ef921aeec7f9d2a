"""The node's checks in a recording. `bundle.checks` stores each check's facts, and a replay runs the analyzers on them."""

from typing import Any

import msgspec

from podthaw.api.usage import NodeStatus
from podthaw.bundle.checks import READ_AT_REPLAY, StoredCheck, check_path
from podthaw.bundle.node_readers import READERS
from podthaw.errors import first_line
from podthaw.explain.node_health.checks import CHECKS, NodeCheck
from podthaw.explain.node_health.report import CheckResult, gravest_first, not_checked, run_analyzer, with_checks
from podthaw.masking import mask
from podthaw.node.discovery import detect_layout
from podthaw.node.tree import MemoryTree, Tree
from podthaw.reading import Reading
from podthaw.usage.disks import DiskFacts, PodDisk
from podthaw.usage.node_checks import NodeScene

_NOT_RECORDED = "the recording was made without it"


def _stored(check: NodeCheck[Any], sample: Tree) -> StoredCheck[Any] | None:
    if (data := sample.read(check_path(check.name))) is None:
        return None
    try:
        stored = msgspec.json.decode(data, type=StoredCheck[check.facts])  # type: ignore[name-defined]
    except (msgspec.DecodeError, ValueError, RecursionError) as error:
        return StoredCheck(
            problem=mask(f"the recording's {check_path(check.name)} cannot be read: {first_line(error)}")
        )
    if stored.facts is None:
        return StoredCheck(problem=mask(stored.problem or f"the recording's {check_path(check.name)} is empty"))
    return stored


def recorded_pod_disks(sample: Tree) -> dict[str, PodDisk]:
    """By the pod's UID. Each is unchecked, since a capture is too short to show slow growth, and may not know the limits."""
    pods: dict[str, PodDisk] = {}
    for check in CHECKS:
        if check.facts is DiskFacts and (stored := _stored(check, sample)) and stored.facts:
            pods = stored.facts.pods
    return {uid: msgspec.structs.replace(pod, is_checked=False) for uid, pod in pods.items()}


def copy_checks(source: Tree, sample: Tree) -> None:
    """For a stripped copy. It keeps only the fields that this podthaw knows."""
    assert isinstance(sample, MemoryTree)
    for check in CHECKS:
        if stored := _stored(check, source):
            sample.add_file(check_path(check.name), msgspec.json.encode(stored))


def _replay(check: NodeCheck[Any], stored: StoredCheck[Any] | None, sample: Tree, scene: NodeScene) -> CheckResult:
    facts: Reading[Any]
    if check.name == READ_AT_REPLAY:
        facts = READERS[check.name]().read(sample, detect_layout(sample), scene, thorough=True)
    elif stored is None or stored.facts is None:
        return not_checked(check, (stored and stored.problem) or _NOT_RECORDED)
    else:
        facts = stored.facts
        scene = scene._replace(at=stored.at)
    try:
        return run_analyzer(check, facts, scene)
    except (ArithmeticError, LookupError, ValueError) as error:  # the file can hold figures that no node has
        return not_checked(check, mask(f"the recording's {check_path(check.name)} makes no sense: {first_line(error)}"))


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
