"""Node checks whose facts are files under the node's root, so that a test decides what they find, and when they hang."""

import time

import msgspec

from podthaw.api.disks import Filesystem
from podthaw.api.node_health import DISK_FILLING, KUBELET_UNHEALTHY, NodeFinding
from podthaw.explain.node_health.checks import NodeCheck
from podthaw.reading import Unread
from tests.support.fake_node import put


class Script(msgspec.Struct):
    findings: list[NodeFinding] = []
    filesystems: list[Filesystem] = []
    divisor: int = 1  # 0 makes the analyzer fail
    unread: str | None = None
    hangs: bool = False


class ScriptReader:
    seconds = 0.5

    def __init__(self, name):
        self._path = f"script-{name}.json"

    def _script(self, tree):
        return msgspec.json.decode(tree.read(self._path, whole=True) or b"{}", type=Script)

    def read(self, tree, layout, scene, thorough=False):
        while (script := self._script(tree)).hangs:
            time.sleep(0.05)
        return Unread(script.unread) if script.unread else script


def _analyze(script, scene):
    return script.findings[:: 1 // script.divisor]


CHECKS = [
    NodeCheck("kubelet", Script, (KUBELET_UNHEALTHY,), _analyze),
    NodeCheck("disk", Script, (DISK_FILLING,), _analyze, filesystems=lambda script: script.filesystems),
]
READERS = {check.name: lambda name=check.name: ScriptReader(name) for check in CHECKS}


def script(root, name, *findings, **fields):
    put(root / f"script-{name}.json", msgspec.json.encode(Script(list(findings), **fields)))
