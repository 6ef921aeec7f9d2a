"""Who keeps a mount busy, once the pod's own tasks no longer do."""

from msgspec.structs import replace

from podthaw.api.findings import Holder
from podthaw.api.record import Record
from podthaw.api.stuck import Evidence
from podthaw.evidence.source import EvidenceSource, Subject, Subjects
from podthaw.kernel.holders import find_holders
from podthaw.kernel.tree import LiveTree, Tree
from podthaw.rules.stuck.case import build_case

_MOST = 8


class Holders(Record):
    found: list[Holder] = []
    finished: bool = False


def _read(tree: Tree, subjects: Subjects) -> dict[str, Holders]:
    ended = {key: subject.seen for key, subject in subjects.items() if build_case(None, subject.seen).no_task_left}
    held = {key: mounts for key, seen in ended.items() if (mounts := [m for m in seen.mounts if m.held])}
    if not held:
        return {}
    search = find_holders(LiveTree(tree.prefix), [mount for mounts in held.values() for mount in mounts])
    readings = {}
    for key, mounts in held.items():
        paths, sandbox = {mount.path for mount in mounts}, {task.pid for task in ended[key].tasks}
        theirs = [holder for holder in search.holders if holder.mount in paths and holder.pid not in sandbox]
        readings[key] = Holders(theirs[:_MOST], search.finished)
    return readings


def _summarise(before: Holders | None, after: Holders, subject: Subject) -> Evidence:
    if not after.found and not after.finished:
        return Evidence("", complete=True, unasked=["some processes, of which one could hold a mount"])
    holders = [replace(holder, pod=holder.pod_uid and subject.pod_names(holder.pod_uid)) for holder in after.found]
    return Evidence("", complete=True, holders=holders)


SOURCE = EvidenceSource("holders", _read, _summarise, recorded_as=Holders, builds_on=("kernel",), proves_absence=False)
