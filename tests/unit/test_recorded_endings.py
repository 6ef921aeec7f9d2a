"""The records that tests/node/test_endings.py left on a real node, after the pods and their Events were deleted."""

import json

import pytest

from tests.support.in_process import in_process
from tests.support.kube import TOP

RECORDS = TOP / "tests/recordings/endings-v2.json"


@pytest.fixture(scope="module")
def findings():
    return json.loads(in_process("why", "-A", "--since", "1h", "--from", RECORDS, "-o", "json").out)["findings"]


@pytest.mark.parametrize(
    ("name", "cause", "words"),
    [
        ("exits", "OOMKilled", "memory limit of 32Mi"),
        ("exits", "KilledByProcess", "SIGKILL from reaper"),
        ("exits", "ExitsWithError", "code 137 by itself"),
        ("throttled", "Throttled", "CPU limit of 100m"),
        ("deadlocked", "Deadlocked", "waited for a mutex"),
        ("wrong-port", "ProbeWrongPort", "listened on port 9090"),
        ("faults", "ProgramFault", "write to address 0x18"),
        ("faults", "ExitsWithError", "code 139 by itself"),
        ("clean-exit", "ExitsWithSuccess", "code 0 by itself"),
        ("probed-exit", "KilledByProbe", "code 0 on SIGTERM"),
        ("drained", "Evicted", "Eviction API"),
        ("overflows", "EvictedOverEmptyDirLimit", "sizeLimit of 1Mi"),
        ("deleted", "KilledAfterGracePeriod", "still at work"),
        ("deleted", "KilledAfterGracePeriod", "the kernel drops the signal"),
        ("loop", "ExitsWithError", "times since"),
    ],
)
def test_each_look_alike_has_its_own_finding(findings, name, cause, words):
    own = [finding for finding in findings if finding["subject"]["name"] == name and words in finding["summary"]]
    assert [(finding["cause"], finding["certainty"]) for finding in own] == [(cause, "Confirmed")]
