"""A recording: samples of a node's kernel files, and optionally what the API said. See docs/recordings.md."""

import json
from collections.abc import Sequence

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from podthaw.api.objects import ApiFacts, ApiObject
from podthaw.api.pods import Event, Node, Pod
from podthaw.api.record import Record, to_json
from podthaw.errors import UnusableInput, first_line
from podthaw.evidence.collect import FOLDER
from podthaw.kernel import parse
from podthaw.kernel.tree import MemoryTree, Tree
from podthaw.recording.contents import MAX_ENTRIES, SAMPLE, Contents, Entries, Skipped, is_other_log
from podthaw.recording.objects import SavedObjects
from podthaw.recording.sorting import NAMED, Sorted
from podthaw.recording.text import Compressed, Content, as_text, as_utf8
from podthaw.rules.chain.facts import read_facts
from podthaw.rules.history import transport
from podthaw.rules.history.model import Report
from podthaw.rules.json_limits import JsonLimits
from podthaw.rules.stuck.case import bears_on_termination
from podthaw.rules.stuck.log_lines import LogLine, quotes_about
from podthaw.rules.text import short_id

VERSION = 1
_MOST_FOLDER_BYTES = 64 << 20
_FACTS = "facts.json"
_HISTORY = "history.json"
_NODE_JSON = JsonLimits(mebibytes=16, containers=250_000)  # facts.json and each source's file, which tell of one node


class Recording(Struct):
    samples: list[Tree]
    pods: list[Pod] | None = None
    lists_every_pod: bool = False
    events: list[Event] = []
    nodes: list[Node] = []
    objects: list[ApiObject] = []
    facts: dict[str, ApiFacts] = {}  # by the pod's UID: what the API answered while the recording was made
    log_lines: list[LogLine] = []
    unread: list[str] = []  # the files that were not understood, each with the reason
    history: list[Report] | None = None
    incomplete: list[str] = []  # those of `unread` from which objects were lost, so that there may be more pods
    history_problem: str | None = None  # why its history.json was left out

    @property
    def boot_time(self) -> int | None:
        return next(filter(None, (parse.boot_time(tree.read("proc/stat")) for tree in reversed(self.samples))), None)

    @property
    def wall_time(self) -> float | None:
        uptime = parse.uptime(self.samples[-1].read("proc/uptime")) if self.samples else None
        return None if uptime is None or self.boot_time is None else self.boot_time + uptime

    def facts_of(self, pods: Sequence[Pod]) -> dict[str, ApiFacts]:
        """As they were recorded, or else as far as the saved objects and logs tell."""
        objects, found = SavedObjects(self.objects, self.pods), {}
        for pod in pods:
            facts = self.facts.get(pod.metadata.uid) or read_facts(pod, objects, stopping_fails=True)
            names = {pod.cgroup_uid, pod.full_name, *map(short_id, pod.container_names)}
            found[pod.metadata.uid] = replace(facts, quotes=facts.quotes or quotes_about(self.log_lines, names))
        return found


def _samples(entries: Contents) -> tuple[str, list[MemoryTree]]:
    """The samples, and the folder they are in: an archive may hold the recording's folder or its contents."""
    found: dict[str, dict[int, MemoryTree]] = {}
    for name, data in entries.items():
        match = SAMPLE.fullmatch(name)
        if not match or name.startswith("__MACOSX/") or not isinstance(data, bytes | None):
            continue
        trees = found.setdefault(match[1], {})
        tree = trees.get(int(match[2])) or trees.setdefault(int(match[2]), MemoryTree())
        path = match[3]
        if data is None:
            tree.add_folder(path)
        elif path.startswith(f"{FOLDER}/") and (excess := _NODE_JSON.excess(data)):
            raise UnusableInput(f"{name[:200]} cannot be read: {excess}")
        else:
            tree.add_file(path, data)
    if len(found) > 1 and "" not in found:
        raise UnusableInput(f"there are several recordings here ({', '.join(sorted(found)[:3])}): name one")
    prefix = min(found, default="")
    return prefix, [tree for _, tree in sorted(found.get(prefix, {}).items())]


def _refuse_too_many_folders(entries: Contents, source: str) -> None:
    """One short name in an archive can imply thousands of folders, each of which is kept by its whole path."""
    folders: set[str] = set()
    size = 0
    for name in entries:
        while (name := name.rpartition("/")[0]) and name not in folders:
            folders.add(name)
            if (size := size + len(name)) > _MOST_FOLDER_BYTES or len(folders) > MAX_ENTRIES:
                raise UnusableInput(f"{source} is too large: its folders are too many or too deep")


def _facts(content: Content) -> dict[str, ApiFacts]:
    data = as_utf8(content, _NODE_JSON.max_bytes)
    if excess := _NODE_JSON.excess(data):
        raise ValueError(excess)
    return msgspec.json.decode(data, type=dict[str, ApiFacts])


def _add_saved_files(recording: Recording, entries: Contents, prefix: str) -> None:
    found = Sorted()
    for name, why in sorted((name, data) for name, data in entries.items() if isinstance(data, Skipped)):
        reason = f"{name.removeprefix(prefix)} {why.reason}"
        if is_other_log(name) or SAMPLE.fullmatch(name):
            found.unread.append(reason)
        else:
            found.incomplete.append(reason)
    for name in sorted(name for name in entries if not SAMPLE.fullmatch(name)):
        own_name, data = name.removeprefix(prefix), entries[name]
        if not isinstance(data, bytes | Compressed) or own_name in ("version", "page-size"):
            continue
        if own_name == _FACTS:
            try:
                recording.facts = _facts(data)
            except (msgspec.DecodeError, ValueError, RecursionError) as error:
                found.unread.append(f"{_FACTS} cannot be read: {first_line(error)}")
        elif own_name == _HISTORY:
            try:
                recording.history = transport.decode(as_utf8(data, transport.LIMITS.max_bytes))
            except transport.Unreadable as error:
                recording.history_problem = f"{_HISTORY} cannot be read: {first_line(error)}"
                found.incomplete.append(recording.history_problem)
        else:
            found.add(own_name, data, NAMED.get(own_name))
    recording.pods = None if found.pods is None else list(found.pods.values())
    # A dump has a list for each of some namespaces, and what `get all` saves is one namespace's.
    whole = [name for name, is_list in found.pod_files.items() if is_list and "/" not in name and "pod" in name.lower()]
    recording.lists_every_pod = bool(whole)
    recording.events, recording.nodes, recording.objects = found.events, list(found.nodes.values()), found.objects
    recording.log_lines, recording.incomplete = found.log_lines, found.incomplete
    recording.unread = found.incomplete + found.unread


def _short_text(entries: Contents, name: str) -> str | None:
    data = entries.get(name)
    return as_text(data).read(100).strip() if isinstance(data, bytes | Compressed) else None


def unpack(entries: Contents, source: str) -> Recording:
    _refuse_too_many_folders(entries, source)
    prefix, trees = _samples(entries)
    has_our_version = trees or _FACTS in entries  # must-gather has a file `version` of its own
    given = _short_text(entries, f"{prefix}version") if has_our_version else None
    if given is not None and given != str(VERSION):
        raise UnusableInput(f"{source} has format version {given[:20]!r}, and this podthaw reads version {VERSION}")
    page_size = parse.number((_short_text(entries, f"{prefix}page-size") or "").encode())
    for tree in trees:
        tree.page_size = min(page_size or tree.page_size, 1 << 18)
    # A sample with no clock can be in no rate; it is used only if there is no other.
    timed: list[Tree] = [tree for tree in trees if parse.uptime(tree.read("proc/uptime")) is not None]
    recording = Recording(timed or list(trees[-1:]))
    _add_saved_files(recording, entries, prefix)
    if not (trees or recording.pods is not None or recording.objects):
        why = f" ({recording.unread[0]})" if recording.unread else ""
        raise UnusableInput(
            f"{source} is not a recording: give a folder, .tar.gz or .zip with 0/proc, or saved pods{why}"
        )
    return recording


def _listed(kind: str, records: Sequence[Record]) -> bytes:
    items = [{"apiVersion": "v1", "kind": kind, **to_json(record)} for record in records]
    return json.dumps({"apiVersion": "v1", "kind": "List", "items": items}, indent=1).encode()


def _pack_objects(recording: Recording) -> Entries:
    entries: Entries = {}
    if (pods := recording.pods) is not None:
        # A List in pods.json would make orphans of all the pods that it lacks.
        entries["pods.json" if recording.lists_every_pod else "some.json"] = _listed("Pod", pods)
        if not recording.lists_every_pod and len(pods) == 1:
            entries = {
                "pods.json": json.dumps({"apiVersion": "v1", "kind": "Pod", **to_json(pods[0])}, indent=1).encode()
            }
        events = [event for event in recording.events if bears_on_termination(event)]
        entries["events.json"] = _listed("Event", events)
        if facts := recording.facts_of([pod for pod in pods if pod.deadline is not None]):
            entries[_FACTS] = msgspec.json.encode(facts)
    if recording.nodes:
        entries["node.json"] = _listed("Node", recording.nodes)
    if recording.objects:
        entries["objects.json"] = _listed("", recording.objects)
    return entries


def pack(recording: Recording) -> Entries:
    page_size = recording.samples[0].page_size if recording.samples else Tree.page_size
    entries: Entries = {"version": b"%d\n" % VERSION, "page-size": b"%d\n" % page_size}
    for number, tree in enumerate(recording.samples):
        assert isinstance(tree, MemoryTree)
        entries |= {f"{number}/{path}": None for path, children in tree.folders.items() if path and not children}
        entries |= {f"{number}/{path}": data for path, data in tree.files.items()}
    if recording.history is not None:
        entries[_HISTORY] = transport.encode(recording.history)
    return entries | _pack_objects(recording)
