"""A recording: samples of a node's kernel files, and optionally what the API said. See docs/recordings.md."""

import json
import re
from collections.abc import Sequence

from msgspec import Struct

from podthaw.api.pods import Event, Node, Pod
from podthaw.api.record import Record, to_json
from podthaw.errors import UnusableInput
from podthaw.evidence.collect import FOLDER
from podthaw.kernel import parse
from podthaw.kernel.tree import MemoryTree, Tree
from podthaw.recording.archive import MOST_ENTRIES, Entries
from podthaw.recording.saved import load_objects
from podthaw.rules.stuck.case import bears_on_termination

VERSION = 1
_MOST_FOLDER_BYTES = 128 << 20
_SAMPLE = re.compile(rf"((?:[^/]+/)??)([0-9]{{1,6}})/((?:proc|sys|{FOLDER})(?:/.*)?)", re.DOTALL)


class Recording(Struct):
    samples: list[Tree]
    pods: list[Pod] | None = None
    lists_every_pod: bool = False
    events: list[Event] = []
    nodes: list[Node] = []

    @property
    def boot_time(self) -> int | None:
        return next(filter(None, (parse.boot_time(tree.read("proc/stat")) for tree in reversed(self.samples))), None)

    @property
    def wall_time(self) -> float | None:
        uptime = parse.uptime(self.samples[-1].read("proc/uptime"))
        return None if uptime is None or self.boot_time is None else self.boot_time + uptime


def _samples(entries: Entries) -> tuple[str, list[MemoryTree]]:
    """The samples, and the folder they are in: an archive may hold the recording's folder or its contents."""
    found: dict[str, dict[int, MemoryTree]] = {}
    for name, data in entries.items():
        if match := _SAMPLE.fullmatch(name):
            trees = found.setdefault(match[1], {})
            tree = trees.get(int(match[2])) or trees.setdefault(int(match[2]), MemoryTree())
            tree.add_folder(match[3]) if data is None else tree.add_file(match[3], data)
    if len(found) > 1 and "" not in found:
        raise UnusableInput(f"there are several recordings here ({', '.join(sorted(found)[:3])}): name one")
    prefix = min(found, default="")
    return prefix, [tree for _, tree in sorted(found.get(prefix, {}).items())]


def _refuse_too_many_folders(entries: Entries, source: str) -> None:
    """One short name in an archive can imply thousands of folders, each of which is kept by its whole path."""
    folders: set[str] = set()
    size = 0
    for name in entries:
        while (name := name.rpartition("/")[0]) and name not in folders:
            folders.add(name)
            if (size := size + len(name)) > _MOST_FOLDER_BYTES or len(folders) > MOST_ENTRIES:
                raise UnusableInput(f"{source} is too large: its folders are too many or too deep")


def unpack(entries: Entries, source: str) -> Recording:
    _refuse_too_many_folders(entries, source)
    prefix, trees = _samples(entries)
    version = entries.get(f"{prefix}version")
    given = str(VERSION) if version is None else version.decode(json.detect_encoding(version), "replace").strip()
    if given != str(VERSION):
        raise UnusableInput(f"{source} has format version {given[:20]!r}, and this podthaw reads version {VERSION}")
    if not trees:
        raise UnusableInput(f"{source} is not a recording: it has no 0/proc or 0/sys/fs/cgroup")
    for tree in trees:
        tree.page_size = min(parse.number(entries.get(f"{prefix}page-size")) or tree.page_size, 1 << 18)
    # A sample with no clock can be in no rate; it is used only if there is no other.
    timed: list[Tree] = [tree for tree in trees if parse.uptime(tree.read("proc/uptime")) is not None]
    recording = Recording(timed or [trees[-1]])
    if (data := entries.get(f"{prefix}pods.json")) is not None:
        recording.pods, recording.lists_every_pod = load_objects("pods.json", data, "Pod", Pod)
    if (data := entries.get(f"{prefix}events.json")) is not None:
        recording.events = load_objects("events.json", data, "Event", Event).items
    if (data := entries.get(f"{prefix}node.json")) is not None:
        recording.nodes = load_objects("node.json", data, "Node", Node).items
    return recording


def _listed(kind: str, records: Sequence[Record]) -> bytes:
    items = [{"apiVersion": "v1", "kind": kind, **to_json(record)} for record in records]
    return json.dumps({"apiVersion": "v1", "kind": "List", "items": items}, indent=1).encode()


def pack(recording: Recording) -> Entries:
    entries: Entries = {"version": b"%d\n" % VERSION, "page-size": b"%d\n" % recording.samples[0].page_size}
    for number, tree in enumerate(recording.samples):
        assert isinstance(tree, MemoryTree)
        entries |= {f"{number}/{path}": None for path, children in tree.folders.items() if path and not children}
        entries |= {f"{number}/{path}": data for path, data in tree.files.items()}
    if recording.pods is not None:
        entries["pods.json"] = _listed("Pod", recording.pods)
        if not recording.lists_every_pod and len(recording.pods) == 1:  # a List would make orphans of all the others
            entries["pods.json"] = json.dumps(json.loads(entries["pods.json"] or b"")["items"][0], indent=1).encode()
        entries["events.json"] = _listed("Event", [e for e in recording.events if bears_on_termination(e)])
    if recording.nodes:
        entries["node.json"] = _listed("Node", recording.nodes)
    return entries
