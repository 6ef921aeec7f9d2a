"""Finds the Kubernetes objects and the logs among saved files, whatever they are called."""

import json
import re
from collections.abc import Iterator
from typing import Any

import msgspec

from podthaw.api.objects import READ_KINDS, ApiObject, stripped
from podthaw.api.pods import Event, Node, Pod, in_core_terms
from podthaw.errors import UnusableInput, first_line
from podthaw.node.logs import saved_entries
from podthaw.recording.contents import is_daemon_log, is_other_log
from podthaw.recording.saved import MAX_OBJECTS, EndOfList, documents, starts_with_objects
from podthaw.recording.text import Content, as_text
from podthaw.rules.stuck.log_lines import LogLine, known_lines

# The names that the format gives. A file of one of these must hold its kind, or the recording is refused.
NAMED = {"pods.json": "Pod", "events.json": "Event", "node.json": "Node"}
_LITTER = re.compile(r"(?:^|/)(?:__MACOSX/|\._[^/]*$|\.DS_Store$|Thumbs\.db$)")
_MOST_KINDLESS = 20_000
_SURROGATE = re.compile("[\ud800-\udfff]")


def _kind_by_shape(document: dict[str, Any]) -> str | None:
    """The items of a typed list have no kind, and in YAML the list's own comes after them."""
    spec = document.get("spec")
    if "involvedObject" in document or "regarding" in document:
        return "Event"
    return "Pod" if isinstance(spec, dict) and "containers" in spec else None


def _with_kinds(name: str, data: Content, default: str | None) -> Iterator[tuple[str | None, Any]]:
    """Each object with its kind. A list's end has the kind None."""
    kindless: list[dict[str, Any]] = []
    left_out = 0
    for document in documents(name, data):
        if isinstance(document, EndOfList):
            if document.kind:
                yield from ((document.kind, item) for item in kindless)
            if document.kind and left_out:
                document = document._replace(missing=f"has {left_out:,} more items with no kind than can be read")
            kindless, left_out = [], 0
            yield None, document
        elif isinstance(document, dict):
            if kind := document.get("kind") or _kind_by_shape(document) or default:
                yield str(kind), document
            elif len(kindless) < _MOST_KINDLESS:
                kindless.append({part: document[part] for part in ("metadata", "spec", "status") if part in document})
            else:
                left_out += 1


def _without_lone_surrogates(document: dict[str, Any]) -> dict[str, Any]:
    """JSON can spell half of a UTF-16 pair, as "\\ud800", which no output can encode. It reads as U+FFFD."""
    try:
        msgspec.json.encode(document)
    except UnicodeEncodeError:
        document = json.loads(_SURROGATE.sub("\ufffd", json.dumps(document, ensure_ascii=False)))
    return document


class Sorted:
    """Only the record of each object is kept, so memory does not follow what else the files hold."""

    def __init__(self) -> None:
        self.pods: dict[str, Pod] | None = None
        self.events: list[Event] = []
        self.nodes: dict[str | None, Node] = {}
        self.objects: list[ApiObject] = []
        self.log_lines: list[LogLine] = []
        self.pod_files: dict[str, bool] = {}  # with whether each is a whole list
        self.unread: list[str] = []  # files that hold nothing of use, each with the reason
        self.incomplete: list[str] = []  # files from which objects were lost, each with the reason
        self._objects_read = 0

    def add(self, name: str, data: Content, required_kind: str | None = None) -> None:
        if _LITTER.search(name):
            return
        if starts_with_objects(data):  # whatever it is called, such as k3s-dump.txt
            self._add_objects(name, data, required_kind)
        elif is_daemon_log(name):
            self._add_log(name, data)
        elif is_other_log(name):
            self.unread.append(f"{name} is a log of neither the kubelet nor the runtime")
        else:
            self._add_objects(name, data, required_kind)
        if self._objects_read > MAX_OBJECTS:
            raise UnusableInput(
                f"the files hold more than {MAX_OBJECTS:,} objects: save those of one node or namespace"
            )

    def _add_log(self, name: str, data: Content) -> None:
        def tell_of_a_long_line() -> None:
            if (problem := f"{name} has a line of over 2 MiB, which is left out") not in self.unread:
                self.unread.append(problem)

        self.log_lines += known_lines(saved_entries(as_text(data), tell_of_a_long_line))

    def _add_objects(self, name: str, data: Content, required_kind: str | None) -> None:
        kinds: set[str] = set()
        list_kinds: set[str | None] = set()
        problems: list[str] = []
        try:
            for kind, document in _with_kinds(name, data, required_kind):
                if kind is None:
                    list_kinds.add(document.kind)
                    if document.missing:
                        problems.append(f"{name} {document.missing}")
                    continue
                kinds.add(kind)
                self._objects_read += 1
                try:
                    self._add_object(kind, _without_lone_surrogates(document))
                except (msgspec.ValidationError, RecursionError) as error:  # the objects after it are still read
                    problem = f"{name} holds a {kind[:60]} that cannot be read: {first_line(error)}"
                    if required_kind:
                        raise UnusableInput(problem) from error
                    problems = problems or [problem]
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
        if not (kinds or list_kinds or problems):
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
            if pod.deadline is not None or pod.metadata.uid not in self.pods:  # of two copies, the later one is deleted
                self.pods[pod.metadata.uid] = pod
        elif kind == "Event":
            self.events.append(msgspec.convert(in_core_terms(document), Event, strict=False))
        elif kind == "Node" and "/" not in str(document.get("apiVersion")):  # other groups have Nodes too
            node = msgspec.convert(document, Node, strict=False)
            self.nodes[node.metadata.name] = node
        elif kind in READ_KINDS or (isinstance(metadata, dict) and metadata.get("finalizers")):
            self.objects.append(msgspec.convert(stripped(document, kind), ApiObject, strict=False))
