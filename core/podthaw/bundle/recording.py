"""A recording: samples of a node's kernel files, and optionally what the API said. See docs/recordings.md."""

import json
from collections import defaultdict
from collections.abc import Sequence
from typing import Any, TypeVar, cast

import msgspec
from msgspec import Struct, field
from msgspec.structs import replace

from podthaw.api.kinds import EVENT, NAMESPACES, NODE, POD, SNAPSHOT, Kind
from podthaw.api.record import API_VERSION, Json, Record, parse_time, to_json
from podthaw.api.usage import NodeStatus, PodSnapshot, PodUsage
from podthaw.bundle.answers import ANSWERS_FILE, Answers, answers_of
from podthaw.bundle.archive import (
    MAX_ENTRIES,
    SAMPLE,
    Compressed,
    Content,
    Contents,
    Entries,
    Skipped,
    as_text,
    as_utf8,
    is_other_log,
)
from podthaw.bundle.capture import VERSION, pack_samples
from podthaw.bundle.case import bears_on_termination
from podthaw.bundle.from_node import SOURCES_FOLDER
from podthaw.bundle.index import EventIndex, Indexed, ObjectIndex
from podthaw.bundle.log_owners import SavedLogs
from podthaw.bundle.model import (
    ApiFacts,
    Get,
    GetNodeUsage,
    ListAll,
    ListEvents,
    ListEventsWithReason,
    ListNodeUsages,
    ListPlugins,
    ListRemaining,
    ListSnapshots,
    NodeState,
    NodeSummary,
    Query,
    ReadLog,
)
from podthaw.bundle.related import RelatedObjects, is_plugin
from podthaw.bundle.saved import REQUIRED_KINDS, SavedFiles
from podthaw.bundle.saved_logs import LogFile
from podthaw.errors import UnusableInput, first_line
from podthaw.history import codec
from podthaw.history.model import NodeHistory
from podthaw.json_input import JsonLimits
from podthaw.kube.nodes import Lease, Node, bare_node, node_by_name
from podthaw.kube.objects import ApiObject, Event
from podthaw.kube.pods import Pod, drop_details
from podthaw.kube.records import bare_object, bears_on_deletion
from podthaw.node import parse
from podthaw.node.log_lines import LogLine, quotes_about
from podthaw.node.tree import MemoryTree, Tree
from podthaw.reading import NOT_SAVED as NOT_SAVED
from podthaw.reading import NOT_WORTH_TELLING, Reading, Unread
from podthaw.text import short_id

T = TypeVar("T")

_MAX_FOLDER_BYTES = 64 << 20
_FACTS = "facts.json"
_HISTORY = "history.json"
# For facts.json and each source's file, which describe only one node.
_NODE_JSON_LIMITS = JsonLimits(mebibytes=16, containers=250_000)
_ANSWERS_LIMITS = JsonLimits(mebibytes=64, containers=1_000_000)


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
    history: list[NodeHistory] | None = None
    incomplete: list[str] = []  # the files in `unread` from which objects were lost, so there may be more pods
    history_problem: str | None = None  # why its history.json was left out
    listed: set[tuple[str, str | None]] = set()  # kinds of which a whole list was saved, with its namespace
    container_logs: SavedLogs = field(default_factory=SavedLogs)
    snapshots: list[PodSnapshot] | None = None
    usages: list[PodUsage] = []  # as saved with kubectl
    node_usages: dict[str, NodeStatus] = {}  # the same, by the node's name
    answers: Answers | None = None
    answers_document: Json | None = None  # the same as they are stored

    @property
    def boot_time(self) -> int | None:
        for tree in reversed(self.samples):
            if boot_time := parse.boot_time(tree.read("proc/stat")):
                return boot_time
        return None

    @property
    def wall_time(self) -> float | None:
        uptime = parse.uptime(self.samples[-1].read("proc/uptime")) if self.samples else None
        return None if uptime is None or self.boot_time is None else self.boot_time + uptime

    def namespaces(self) -> list[str]:
        """Each one that anything was saved of."""
        names = {
            found.metadata.name if found.kind == NAMESPACES.name else found.metadata.namespace for found in self.objects
        }
        names |= {pod.metadata.namespace for pod in self.pods or ()}
        names |= {event.involved_object.namespace for event in self.events}
        names |= {namespace for kind, namespace in self.listed if kind == POD.name}
        names |= {past.run.namespace for report in self.history or () for past in report.pasts}
        names |= {snapshot.spec.namespace for snapshot in self.snapshots or ()}
        return sorted(filter(None, names))

    def latest_time(self) -> float | None:
        """The last moment that the objects tell of. They were saved then or later."""
        moments = [event.last_timestamp for event in self.events]
        moments += [found.metadata.creation_timestamp for found in self.objects]
        moments += [found.spec.renew_time for found in self.objects if isinstance(found, Lease)]
        for node in self.nodes:
            for condition in node.status.conditions:
                moments += condition.last_heartbeat_time, condition.last_transition_time
        for pod in self.pods or ():
            moments.append(pod.metadata.creation_timestamp)
            moments += [condition.last_transition_time for condition in pod.status.conditions]
            for status in pod.statuses:
                moments.append(status.state.running.started_at if status.state.running else None)
                moments += [ending.finished_at for ending in status.endings]
        times = [moment.timestamp() for moment in moments if moment]
        statuses = [snapshot.status for snapshot in self.snapshots or ()]
        stamps = [status.ending.at if status.ending else status.sampled_at for status in statuses]
        stamps += [status.sampled_at for status in self.node_usages.values()]
        return max([*times, *map(parse_time, filter(None, stamps))], default=None)


def _is_about(event: Event, pod: Pod) -> bool:
    involved, metadata = event.involved_object, pod.metadata
    if involved.uid is not None:
        return involved.uid == metadata.uid
    return involved.name == metadata.name and involved.namespace in (None, metadata.namespace)


class RecordingReader:
    """An ObjectReader and a PodReader. An object that was not saved may exist all the same, so it is Unread."""

    def __init__(self, recording: Recording) -> None:
        self._recording = recording
        by_kind: dict[str, list[Indexed]] = defaultdict(list)
        for saved in recording.objects:
            if type(saved) is not ApiObject:
                by_kind[saved.kind].append(saved)
        by_kind[POD.name] += recording.pods or ()
        by_kind[NODE.name] += recording.nodes
        self._indexes = defaultdict(lambda: ObjectIndex(()), {k: ObjectIndex(found) for k, found in by_kind.items()})
        self._listed_kinds = {kind for kind, _ in recording.listed}
        self._events = EventIndex(recording.events)
        self._plugins = [pod for pod in recording.pods or () if is_plugin(pod)]

    def _was_listed(self, kind: Kind, namespace: str | None) -> bool:
        if kind == NODE and self._recording.samples:  # a node's recording holds only that node
            return False
        if namespace is None:
            return kind.name in self._listed_kinds
        return (kind.name, namespace) in self._recording.listed

    def _get(self, query: Get) -> Reading[Indexed | None]:
        """If the query has no namespace, the only object of that name in any namespace."""
        index = self._indexes[query.kind.name]
        if found := index.get(query.name, query.namespace):
            return found
        if query.namespace is None and query.kind.namespaced:
            named = [saved for saved in index.select(ListAll(query.kind)) if saved.metadata.name == query.name]
            if len(named) > 1:
                return Unread(str(query), "several namespaces have one, so give -n")
            if named:
                return named[0]
        return None if self._was_listed(query.kind, query.namespace) else NOT_WORTH_TELLING

    def _list(self, query: ListAll) -> Reading[list[Indexed]]:
        index = self._indexes[query.kind.name]
        has_pods = query.kind == POD and self._recording.lists_every_pod
        if has_pods or index.has_any_in(query.namespace) or self._was_listed(query.kind, query.namespace):
            return index.select(query)
        return Unread(query.kind.plural, NOT_SAVED)

    def _remaining(self, resource: str, group: str, namespace: str) -> list[ApiObject]:
        # There is no discovery to ask, and a plural keeps all of its kind but perhaps the last letter.
        return [
            saved
            for saved in self._recording.objects
            if saved.metadata.namespace == namespace
            and saved.api_version.rpartition("/")[0] == group
            and resource.startswith(saved.kind.lower()[:-1])
            and len(resource) - len(saved.kind) <= 2
        ]

    def _snapshots(self, query: ListSnapshots) -> Reading[list[PodSnapshot]]:
        if self._recording.snapshots is None:
            return Unread(str(query), NOT_SAVED)
        return [
            snapshot
            for snapshot in self._recording.snapshots
            if snapshot.spec.reason == query.reason and query.namespace in (None, snapshot.spec.namespace)
        ]

    def _answer(self, query: Query[Any]) -> object:
        match query:
            case Get():
                return self._get(query)
            case ListAll():
                return self._list(query)
            case ListEvents(subject):
                if self._recording.events or self._was_listed(EVENT, None):
                    return self._events.about(subject)
                return Unread("events", NOT_SAVED)
            case ReadLog(namespace, name):
                pod = cast(Pod | None, self._indexes[POD.name].get(name, namespace))
                return self._recording.container_logs.read(query, pod)
            case ListEventsWithReason(reason, namespace):
                events = [event for event in self._recording.events if event.reason == reason]
                own = [event for event in events if namespace in (None, event.involved_object.namespace)]
                return sorted(own, key=lambda event: event.last_seen)
            case ListPlugins(node):
                return [pod for pod in self._plugins if pod.spec.node_name == node]
            case ListRemaining(resource, group, namespace):
                return self._remaining(resource, group, namespace) or NOT_WORTH_TELLING
            case ListSnapshots():
                return self._snapshots(query)
            case GetNodeUsage(node):
                return self._recording.node_usages.get(node) or Unread(str(query), NOT_SAVED)
            case ListNodeUsages():
                return self._recording.node_usages or Unread(str(query), NOT_SAVED)
        raise TypeError(query)

    def read(self, query: Query[T]) -> Reading[T]:
        return cast(Reading[T], self._answer(query))

    def node(self, name: str | None) -> Reading[NodeSummary]:
        node = next((node for node in self._recording.nodes if node.metadata.name in ("", name)), None)
        if node is None:
            return NOT_WORTH_TELLING
        summary = NodeSummary.of(node)
        return summary if node.status.conditions else summary._replace(state=NodeState.UNKNOWN)

    def events(self, pod: Pod) -> list[Event]:
        return [event for event in self._recording.events if _is_about(event, pod)]

    def facts(self, pod: Pod, events: Sequence[Event] = ()) -> ApiFacts:
        """The recorded facts, or else those that the saved objects and logs give."""
        facts = self._recording.facts.get(pod.metadata.uid) or RelatedObjects(pod, self).facts(stopping_fails=True)
        names = {pod.cgroup_uid, pod.full_name, *map(short_id, pod.container_names)}
        return replace(facts, quotes=facts.quotes or quotes_about(self._recording.log_lines, names))


def _samples(entries: Contents) -> tuple[str, list[MemoryTree]]:
    """The samples, and the folder they are in: an archive may hold the recording's folder or its contents."""
    found: dict[str, dict[int, MemoryTree]] = {}
    for name, data in entries.items():
        match = SAMPLE.fullmatch(name)
        if not match or name.startswith("__MACOSX/") or not isinstance(data, bytes | None):
            continue
        folder, number, path = match[1], int(match[2]), match[3]
        trees = found.setdefault(folder, {})
        if number not in trees:
            trees[number] = MemoryTree()
        tree = trees[number]
        if data is None:
            tree.add_folder(path)
        elif path.startswith(f"{SOURCES_FOLDER}/") and (excess := _NODE_JSON_LIMITS.excess(data)):
            raise UnusableInput(f"{name[:200]} cannot be read: {excess}")
        else:
            tree.add_file(path, data)
    if len(found) > 1 and "" not in found:
        raise UnusableInput(f"there are several recordings here ({', '.join(sorted(found)[:3])}): name one")
    # A cut recording has no samples.
    beside_answers = [name.removesuffix(ANSWERS_FILE) for name in entries if name.rpartition("/")[2] == ANSWERS_FILE]
    prefix = min(found or beside_answers, default="")
    return prefix, [tree for _, tree in sorted(found.get(prefix, {}).items())]


def _refuse_too_many_folders(entries: Contents, source: str) -> None:
    """One short name in an archive can imply thousands of folders, each of which is kept by its whole path."""
    folders: set[str] = set()
    size = 0
    for name in entries:
        while (name := name.rpartition("/")[0]) and name not in folders:
            folders.add(name)
            size += len(name)
            if size > _MAX_FOLDER_BYTES or len(folders) > MAX_ENTRIES:
                raise UnusableInput(f"{source} is too large: its folders are too many or too deep")


def _facts(content: Content) -> dict[str, ApiFacts]:
    data = as_utf8(content, _NODE_JSON_LIMITS.max_bytes)
    if excess := _NODE_JSON_LIMITS.excess(data):
        raise ValueError(excess)
    return msgspec.json.decode(data, type=dict[str, ApiFacts])


def _add_answers(recording: Recording, content: Content) -> None:
    """Without them a cut recording would pass for a whole one, so a damaged file refuses it."""
    try:
        data = as_utf8(content, _ANSWERS_LIMITS.max_bytes)
        if excess := _ANSWERS_LIMITS.excess(data):
            raise ValueError(excess)
        document = msgspec.json.decode(data, type=dict)
        recording.answers, recording.answers_document = answers_of(document), document
    except (msgspec.DecodeError, ValueError, RecursionError) as error:
        raise UnusableInput(f"{ANSWERS_FILE} cannot be read: {first_line(error)}") from error


def _add_saved_files(recording: Recording, entries: Contents, prefix: str) -> SavedFiles:
    found = SavedFiles()
    for name, why in sorted((name, data) for name, data in entries.items() if isinstance(data, Skipped)):
        reason = f"{name.removeprefix(prefix)} {why.reason}"
        if is_other_log(name) or SAMPLE.fullmatch(name):
            found.unread.append(reason)
        else:
            found.incomplete.append(reason)
    for name, log in sorted((name, data) for name, data in entries.items() if isinstance(data, LogFile)):
        found.add_container_log(name.removeprefix(prefix), log)
    for name in sorted(name for name in entries if not SAMPLE.fullmatch(name)):
        own_name = name.removeprefix(prefix)
        data = entries[name]
        if not isinstance(data, bytes | Compressed) or own_name in ("version", "page-size"):
            continue
        if own_name == _FACTS:
            try:
                recording.facts = _facts(data)
            except (msgspec.DecodeError, ValueError, RecursionError) as error:
                found.unread.append(f"{_FACTS} cannot be read: {first_line(error)}")
        elif own_name == ANSWERS_FILE:
            _add_answers(recording, data)
        elif own_name == _HISTORY:
            try:
                recording.history = codec.decode_reports(as_utf8(data, codec.LIMITS.max_bytes))
            except codec.UnreadableHistory as error:
                recording.history_problem = f"{_HISTORY} cannot be read: {first_line(error)}"
                found.incomplete.append(recording.history_problem)
        else:
            found.add(own_name, data, REQUIRED_KINDS.get(own_name))
    found.match_logs_to_pods()
    recording.pods = None if found.pods is None else list(found.pods.values())
    # Only a top-level file with "pod" in its name counts as a list of every pod. A dump has lists for some
    # namespaces in folders, and `kubectl get all` saves one namespace.
    whole = [name for name, is_list in found.pod_files.items() if is_list and "/" not in name and "pod" in name.lower()]
    recording.lists_every_pod = bool(whole)
    recording.events = found.events
    recording.nodes = list(found.nodes.values())
    if not (found.nodes or found.pods):  # NodeUsages alone are enough to ask about their nodes
        recording.nodes = list(map(node_by_name, found.node_usages))
    recording.objects = found.objects
    recording.listed = found.listed
    recording.usages = found.usages
    recording.node_usages = found.node_usages
    if found.snapshots or any(kind == SNAPSHOT.name for kind, _ in found.listed):
        recording.snapshots = list(found.snapshots.values())
    recording.container_logs = found.container_logs
    recording.log_lines = found.log_lines
    recording.incomplete = found.incomplete
    recording.unread = found.incomplete + found.unread
    return found


def _short_text(entries: Contents, name: str) -> str | None:
    data = entries.get(name)
    return as_text(data).read(100).strip() if isinstance(data, bytes | Compressed) else None


def unpack_recording(entries: Contents, source: str) -> Recording:
    _refuse_too_many_folders(entries, source)
    prefix, trees = _samples(entries)
    has_our_version = (
        trees or _FACTS in entries or prefix + ANSWERS_FILE in entries
    )  # must-gather has a file `version` of its own
    given = _short_text(entries, f"{prefix}version") if has_our_version else None
    if given is not None and given != str(VERSION):
        raise UnusableInput(f"{source} has format version {given[:20]!r}, and this podthaw reads version {VERSION}")
    page_size = parse.number((_short_text(entries, f"{prefix}page-size") or "").encode())
    for tree in trees:
        tree.page_size = min(page_size or tree.page_size, 1 << 18)
    # No rate can be computed from a sample with no clock, so it is used only if there is no other.
    timed: list[Tree] = [tree for tree in trees if parse.uptime(tree.read("proc/uptime")) is not None]
    recording = Recording(timed or list(trees[-1:]))
    found = _add_saved_files(recording, entries, prefix)
    has_objects = recording.objects or recording.nodes or recording.events or recording.snapshots or recording.answers
    if not (trees or recording.pods is not None or has_objects):
        if found.other_forms:
            raise UnusableInput(found.other_forms[0])
        if found.has_a_list and not recording.unread:
            raise UnusableInput(
                f"{source} lists no pod, workload, Service, claim or node: check the namespace and the kinds"
            )
        why = f" ({recording.unread[0]})" if recording.unread else ""
        raise UnusableInput(
            f"{source} is not a recording: give a folder, .tar.gz or .zip with 0/proc, or saved objects{why}"
        )
    return recording


def _encode_list(kind: str, records: Sequence[Record], api_version: str = "v1", list_kind: str = "List") -> bytes:
    items = [{"apiVersion": api_version, "kind": kind, **to_json(record)} for record in records]
    return json.dumps({"apiVersion": api_version, "kind": list_kind, "items": items}, indent=1).encode()


def _pack_objects(recording: Recording) -> Entries:
    entries: Entries = {}
    if recording.pods is not None:
        # People pass recordings on. A container's last message can be its log, and other Events can quote commands.
        pods = list(map(drop_details, recording.pods))
        if recording.lists_every_pod:
            entries["pods.json"] = _encode_list("Pod", pods)
        elif len(pods) == 1:
            entries["pods.json"] = json.dumps(
                {"apiVersion": "v1", "kind": "Pod", **to_json(pods[0])}, indent=1
            ).encode()
        else:  # a List in pods.json would make orphans of all the pods that it lacks
            entries["some.json"] = _encode_list("Pod", pods)
        events = [event for event in recording.events if bears_on_termination(event)]
        entries["events.json"] = _encode_list("Event", events)
        reader = RecordingReader(recording)
        if facts := {pod.metadata.uid: reader.facts(pod) for pod in pods if pod.deadline is not None}:
            entries[_FACTS] = msgspec.json.encode(facts)
    if recording.nodes:
        entries["node.json"] = _encode_list("Node", list(map(bare_node, recording.nodes)))
    if objects := [bare_object(found) for found in recording.objects if bears_on_deletion(found)]:
        entries["objects.json"] = _encode_list("", objects)
    if recording.snapshots is not None:  # the list names its kind, so that an empty one says that there were none
        entries["snapshots.json"] = _encode_list(SNAPSHOT.name, recording.snapshots, API_VERSION, "PodSnapshotList")
    return entries


def pack_recording(recording: Recording) -> Entries:
    entries: Entries = pack_samples(recording.samples)
    if recording.history is not None:
        entries[_HISTORY] = codec.encode_reports(recording.history)
    if recording.answers_document is not None:
        entries[ANSWERS_FILE] = data = json.dumps(recording.answers_document, separators=(",", ":")).encode()
        if excess := _ANSWERS_LIMITS.excess(data):
            raise UnusableInput(f"the recording would be too large to read ({excess}): cut it to one workload")
    return entries | _pack_objects(recording)
