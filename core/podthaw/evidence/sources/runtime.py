"""The container runtime, over CRI."""

from msgspec.structs import replace

from podthaw.api.stuck import Evidence
from podthaw.evidence.source import WHOLE_NODE, EvidenceSource, Subject, Subjects
from podthaw.kernel.tree import Tree
from podthaw.node.root import node_root
from podthaw.node.runtime import PodInRuntime, RuntimeReading, read_runtime
from podthaw.rules.stuck.roles import as_the_runtime_lists

_MOST = 16


def _read(tree: Tree, subjects: Subjects) -> dict[str, RuntimeReading]:
    return {WHOLE_NODE: read_runtime(node_root(tree.prefix), next(iter(subjects.values())).seen.daemons)}


def _summarise(before: RuntimeReading | None, after: RuntimeReading, subject: Subject) -> Evidence:
    pod = after.pods.get(subject.cgroup_uid) or PodInRuntime()
    sandboxes = sorted(pod.sandboxes, key=lambda sandbox: sandbox.state == "NotReady")[:_MOST]
    containers = sorted(pod.containers, key=lambda container: container.state == "Exited")[:_MOST]
    runtime = after.runtime and replace(after.runtime, sandboxes=sandboxes, containers=containers)
    tasks = as_the_runtime_lists(subject.seen.tasks, sandboxes, containers)
    return Evidence("", complete=True, tasks=tasks, runtime=runtime, unasked=[after.unasked] if after.unasked else [])


SOURCE = EvidenceSource(
    "runtime", _read, _summarise, recorded_as=RuntimeReading, builds_on=("kernel",), always_answers=True
)
