"""Finds the Kubernetes objects and the logs among saved files, whatever the files are called.

`SavedFiles` tells each file's form, converts each object to its record, and notes what was lost or not understood.
A file with containers' logs between its objects is read once more, for the ends of those.
"""

import io
import re
from functools import partial
from itertools import islice
from typing import Any

import msgspec

from podthaw.api.kinds import NODE_USAGE, POD_USAGE, SNAPSHOT
from podthaw.api.usage import NodeStatus, PodSnapshot, PodUsage
from podthaw.bundle import compression, pasted
from podthaw.bundle.archive import Content, as_text, first_bytes, is_daemon_log
from podthaw.bundle.log_owners import SavedLogs
from podthaw.bundle.saved_logs import LogFile, LogReader
from podthaw.bundle.saved_text import CHUNK, MAX_OBJECTS, WithoutLogs, starts_with_objects, with_kinds
from podthaw.bundle.snapshots import saved_node_usage, saved_snapshot, saved_usage
from podthaw.errors import UnusableInput, first_line
from podthaw.kube.nodes import Node
from podthaw.kube.objects import ApiObject, Event, in_core_terms
from podthaw.kube.pods import Pod
from podthaw.kube.records import object_of, record_type
from podthaw.node.log_lines import LogLine, known_lines
from podthaw.node.logs import saved_entries
from podthaw.text import listing

# By the file names of the recording format. Such a file must hold its kind, or the recording is refused.
REQUIRED_KINDS = {"pods.json": "Pod", "events.json": "Event", "node.json": "Node"}
_LITTER = re.compile(r"(?:^|/)(?:__MACOSX/|\._[^/]*$|\.DS_Store$|Thumbs\.db$)")
_GLANCE = 8 << 10  # the characters by which the form of a file is told
_LAST_LINE_BYTES = 600


def _text_if_pasted(data: Content) -> str | None:
    """Stops just past the limit on pasted text."""
    end = data[-_LAST_LINE_BYTES:].decode(errors="replace") if isinstance(data, bytes) else ""
    is_pasted = pasted.looks_pasted(as_text(data).read(_GLANCE), end)
    return as_text(data).read(pasted.MAX_PASTED_CHARACTERS + 1) if is_pasted else None


def _namespace_of(document: dict[str, Any]) -> str | None:
    metadata = document.get("metadata")
    namespace = metadata.get("namespace") if isinstance(metadata, dict) else None
    return namespace if isinstance(namespace, str) else None


class SavedFiles:
    """What the files added so far hold. Only each object's record is kept, so unused fields take no memory."""

    def __init__(self) -> None:
        self.pods: dict[str, Pod] | None = None
        self.events: list[Event] = []
        self.nodes: dict[str | None, Node] = {}
        self.objects: list[ApiObject] = []
        self.snapshots: dict[tuple[str | None, str], PodSnapshot] = {}  # by namespace and name
        self.usages: list[PodUsage] = []
        self.node_usages: dict[str, NodeStatus] = {}  # by the node's name
        self.listed: set[tuple[str, str | None]] = set()  # kinds of which a whole list was saved, with its namespace
        self.container_logs = SavedLogs()
        self.log_lines: list[LogLine] = []
        self.pod_files: dict[str, bool] = {}  # by file name: whether the file is a whole list
        self.unread: list[str] = []  # files that hold nothing of use, each with the reason
        self.incomplete: list[str] = []  # files from which objects were lost, each with the reason
        self.other_forms: list[str] = []  # files of a known form that is not read, each with what to save instead
        self.has_a_list = False
        self._objects_read = 0
        self._pasted_characters = 0
        self._log_reader = LogReader()

    def add(self, name: str, data: Content, required_kind: str | None = None) -> None:
        if _LITTER.search(name):
            return
        if is_daemon_log(name) and not starts_with_objects(data):  # a dump can be called k3s-dump.txt
            self._add_daemon_log(name, data)
        elif advice := compression.why_not_read(first_bytes(data, compression.MAGIC_BYTES)):
            self._refuse_form(name, advice)
        elif (text := _text_if_pasted(data)) is not None:
            self._add_pasted(name, text, required_kind)
        else:
            self._add_dump(name, data, required_kind)
        if self._objects_read > MAX_OBJECTS:
            raise UnusableInput(
                f"the files hold more than {MAX_OBJECTS:,} objects: save those of one node or namespace"
            )

    def _refuse_form(self, name: str, advice: str) -> None:
        if (problem := f"{name} {advice}") not in self.other_forms:
            self.other_forms.append(problem)
            self.unread.append(problem)

    def _add_dump(self, name: str, data: Content, required_kind: str | None) -> None:
        if not starts_with_objects(data) and (advice := pasted.other_form(as_text(data).read(_GLANCE))):
            if required_kind:
                raise UnusableInput(f"{name} {advice}")
            self._refuse_form(name, advice)
            return
        text = WithoutLogs(data)
        self._add_objects(name, data, text, required_kind)
        if text.has_logs:
            chunks = iter(partial(as_text(data).read, CHUNK), "")
            self.container_logs.add(name, self._log_reader.read_marked(chunks))

    def _add_pasted(self, name: str, text: str, required_kind: str | None) -> None:
        self._pasted_characters += len(text)
        fits = self._pasted_characters <= pasted.MAX_PASTED_CHARACTERS
        parts = list(islice(pasted.parts_of(text), pasted.MAX_PARTS + 1)) if fits else []
        if not fits or len(parts) > pasted.MAX_PARTS:
            problem = (
                f"{name} has shell prompts or Markdown fences, and is too long for pasted text: remove those lines"
            )
            self.other_forms.append(problem)
            self.incomplete.append(problem)
            return
        with_objects = []
        is_understood = False
        for part in parts:
            if log_name := part.log_name:
                log = part.text.encode()
                self.container_logs.add(log_name, self._log_reader.read_file(io.BytesIO(log), len(log)))
            elif objects := part.objects:
                with_objects.append((part.first_line, objects))
            elif advice := pasted.other_form(part.text[:_GLANCE]):
                self._refuse_form(name, advice)
            else:
                continue
            is_understood = True
        if not is_understood:
            self.unread.append(f"{name} holds no Kubernetes object")
        for number, (lines_above, objects) in enumerate(with_objects, 1):
            if len(with_objects) == 1:
                self._add_dump(name, ("\n" * lines_above + objects).encode(), required_kind)
            else:
                self._add_dump(f"{name} (part {number})", objects.encode(), None)

    def add_container_log(self, name: str, file: LogFile) -> None:
        if _LITTER.search(name):
            return
        self._log_reader.held_bytes += sum(ends.held_bytes for _, ends in file.logs)
        self.container_logs.add(name, file)
        if not (file.logs or file.is_cut):
            self.unread.append(f"{name} is a log that is rotated, compressed or cut short")

    def match_logs_to_pods(self) -> None:
        """Call it after the last file, since a log can come before its pod."""
        strays = self.container_logs.match_to(list((self.pods or {}).values()))
        if cut := self.container_logs.cut_files:
            self.unread.insert(0, f"{listing(cut)} would pass the limit on containers' logs")
        self.unread += [
            f"{name} is a log whose name fits no saved pod, nor the kubelet or the runtime" for name in strays
        ]

    def _add_daemon_log(self, name: str, data: Content) -> None:
        def note_long_line() -> None:
            if (problem := f"{name} has a line of over 2 MiB, which is left out") not in self.unread:
                self.unread.append(problem)

        self.log_lines += known_lines(saved_entries(as_text(data), note_long_line))

    def _add_objects(self, name: str, data: Content, text: WithoutLogs, required_kind: str | None) -> None:
        kinds: set[str] = set()
        list_kinds: set[str | None] = set()
        listed: set[tuple[str, str | None]] = set()
        in_this_list: set[tuple[str, str | None]] = set()
        problems: list[str] = []
        try:
            for kind, document in with_kinds(name, text, required_kind):
                if kind is None:
                    list_kinds.add(document.kind)
                    if document.kind and not in_this_list:  # a dump has a folder for each namespace
                        in_this_list.add((document.kind, name.rpartition("/")[0].rpartition("/")[2]))
                    listed |= in_this_list
                    in_this_list = set()
                    if document.missing:
                        problems.append(f"{name} {document.missing}")
                    continue
                kinds.add(kind)
                in_this_list.add((kind, _namespace_of(document)))
                self._objects_read += 1
                try:
                    self._add_object(kind, document)
                except (msgspec.ValidationError, RecursionError) as error:  # the objects after it are still read
                    problem = f"{name} holds a {kind[:60]} that cannot be read: {first_line(error)}"
                    if required_kind:
                        raise UnusableInput(problem) from error
                    if not problems:
                        problems.append(problem)
        except UnusableInput as error:
            if required_kind:
                raise
            if not (kinds or list_kinds or starts_with_objects(data)):
                self.unread.append(str(error))
                return
            problems = [*problems[:1], f"{error}, so the rest of it is missing"]
        if required_kind and required_kind not in kinds and (kinds or not list_kinds):
            raise UnusableInput(
                f"{name} holds no {required_kind}: save it with kubectl get {required_kind.lower()}s -o json"
            )
        self.incomplete += problems[:2]
        self.has_a_list |= bool(list_kinds)
        if not problems:
            self.listed |= listed
        if not (kinds or list_kinds or problems or text.has_logs):
            self.unread.append(f"{name} holds no Kubernetes object")
        # A file whose pods were all lost must not pass for an empty list of pods.
        if "Pod" in (*kinds, *list_kinds, required_kind) and (self.pods or not problems):
            self.pods = self.pods or {}
            self.pod_files[name] = bool(list_kinds) and not problems

    def _add_object(self, kind: str, document: dict[str, Any]) -> None:
        metadata = document.get("metadata")
        if kind == "Pod":
            pod = msgspec.convert(document, Pod, strict=False)
            self.pods = self.pods or {}
            # Of two copies of a pod, the one that is being deleted is the newer.
            if pod.deadline is not None or pod.metadata.uid not in self.pods:
                self.pods[pod.metadata.uid] = pod
        elif kind == "Event":
            self.events.append(msgspec.convert(in_core_terms(document), Event, strict=False))
        elif kind == SNAPSHOT.name:
            snapshot = saved_snapshot(document)
            self.snapshots[snapshot.metadata.namespace, snapshot.metadata.name] = snapshot
        elif kind == NODE_USAGE.name:
            usage = saved_node_usage(document)
            self.node_usages[usage.metadata.name] = usage.status
        elif kind == POD_USAGE.name:
            self.usages.append(saved_usage(document))
        elif record_type(kind, str(document.get("apiVersion") or "")) or (
            isinstance(metadata, dict) and metadata.get("finalizers")
        ):
            found = object_of(document, kind)
            if isinstance(found, Node):
                self.nodes[found.metadata.name] = found
            else:
                self.objects.append(found)
