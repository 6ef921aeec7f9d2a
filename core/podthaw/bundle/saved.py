"""MERGED"""

import io
import json
import re
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import msgspec
import yaml

from podthaw.bundle.archive import Content, as_text, is_daemon_log, is_other_log
from podthaw.errors import UnusableInput, first_line
from podthaw.json_input import JsonStream
from podthaw.kube.objects import READ_KINDS, ApiObject, Event, Node, in_core_terms, stripped
from podthaw.kube.pods import Pod
from podthaw.node.log_lines import LogLine, known_lines
from podthaw.node.logs import saved_entries

# MERGED: Reads YAML as `JsonStream` reads JSON. Scalars stay text, since the record that they go into knows their types.

_LOADER = getattr(yaml, "CSafeLoader", yaml.SafeLoader)
_DEEPEST = 100  # the parser's work grows with the square of the depth
_MOST_IN_ONE_OBJECT = 500_000
_MOST_IN_ALL = 8_000_000
_NULLS = ("", "~", "null", "Null", "NULL")


class _Chunks:
    """The file that the parser wants. It takes a chunk of any size."""

    def __init__(self, chunks: Iterable[str]) -> None:
        self._chunks = iter(chunks)

    def read(self, size: int = -1, /) -> str:
        return next(self._chunks, "")


class YamlStream:
    def __init__(self, chunks: Iterable[str]) -> None:
        self._events = yaml.parse(_Chunks(chunks), _LOADER)
        self._read, self._allowed = 0, _MOST_IN_ONE_OBJECT

    def _until(self, end: type[yaml.Event]) -> Iterator[Any]:
        for event in self._events:
            if isinstance(event, end):
                return
            if (read := self._read + 1) > self._allowed:
                raise ValueError("it holds too many values for YAML: save it as JSON")
            self._read = read
            yield event

    def next_object(self) -> None:
        self._allowed = min(_MOST_IN_ALL, self._read + _MOST_IN_ONE_OBJECT)

    def value(self, event: Any, depth: int = 0) -> Any:
        """The one that begins with that event. A mapping leaves out its nulls."""
        if isinstance(event, yaml.ScalarEvent):
            return None if not event.style and event.value in _NULLS else event.value
        if isinstance(event, yaml.AliasEvent):
            raise ValueError("YAML aliases are not accepted, since they can expand without bound")
        if depth >= _DEEPEST:
            raise ValueError(f"it is nested more than {_DEEPEST} deep")
        if isinstance(event, yaml.SequenceStartEvent):
            return [self.value(element, depth + 1) for element in self._until(yaml.SequenceEndEvent)]
        keys = (str(self.value(key, depth + 1)) for key in self._until(yaml.MappingEndEvent))
        return {key: value for key in keys if (value := self.value(next(self._events), depth + 1)) is not None}

    def documents(self) -> Iterator[Any]:
        """The first event of each. Read it to its end before asking for the next."""
        for event in self._until(yaml.StreamEndEvent):
            if isinstance(event, yaml.NodeEvent):
                self.next_object()
                yield event

    def elements(self) -> Iterator[Any]:
        """Of the sequence that has just begun."""
        for event in self._until(yaml.SequenceEndEvent):
            self.next_object()
            yield self.value(event)

    def fields(self) -> Iterator[tuple[str, Any]]:
        """Each key of the mapping that has just begun, with the first event of its value, which must then be read."""
        for event in self._until(yaml.MappingEndEvent):
            yield str(self.value(event)), next(self._events)


# MERGED: Reads Kubernetes objects as people save them: lists or single objects, JSON or YAML, with or without logs between.

_CHUNK = 1 << 18
# About what real objects come to in the 512 MiB that a recording may hold.
MAX_OBJECTS = 500_000
_MOST_BRACKETS = 12_000_000
_MOST_COMMAS = 30_000_000
# `kubectl cluster-info dump` prints each container's log between its lists:
#   ==== START logs for container app of pod shop/db-0 ====
#   the log, whose last line may have no newline==== END logs for container app of pod shop/db-0 ====
_LOG_START = "==== START logs for "
_DUMP_END = "Cluster info dumped to "  # the last line, from an older kubectl
_OBJECTS_START = re.compile(r'[\s\[-]*(?:\{\s*")?(?:apiVersion|kind|items)"?:')


class EndOfList(NamedTuple):
    """Marks that a document was a list, which can be empty."""

    kind: str | None = None  # of its items, where it says
    missing: str | None = None  # why it does not hold all of its items


def starts_with_objects(data: Content) -> bool:
    return bool(_OBJECTS_START.match(as_text(data).read(200)))


def _too_many(name: str) -> UnusableInput:
    return UnusableInput(f"{name} holds too many objects: save those of one node")


class _WithoutLogs:
    """A file's text in chunks. The lines of containers' logs are left empty, so that line numbers stay true."""

    def __init__(self, data: Content) -> None:
        self._data = data
        self.open_log: str | None = None  # the container whose log has begun and not ended

    def _outside_logs(self, chunk: str, before: str) -> Iterator[str]:
        """`before` is the text that precedes the chunk, which can begin in the middle of a very long line."""
        for line in io.StringIO(chunk):
            starts_a_line = before.endswith("\n")
            if self.open_log is not None:
                # Only this container's mark counts, since a log can quote another dump.
                whole = line if starts_a_line else before + line
                if whole.rstrip().endswith(f"==== END logs for {self.open_log} ===="):
                    self.open_log = None
                if line.endswith("\n"):
                    yield "\n"
            elif starts_a_line and line.startswith(_LOG_START):
                self.open_log = line.removeprefix(_LOG_START).rstrip().removesuffix(" ====")
                yield "\n"
            elif not (starts_a_line and line.startswith(_DUMP_END)):
                yield line
            before = line

    def __iter__(self) -> Iterator[str]:
        text, before = as_text(self._data), "\n"
        while chunk := text.read(_CHUNK) + text.readline(_CHUNK):
            if self.open_log is None and _LOG_START not in chunk and _DUMP_END not in chunk:
                yield chunk
            elif kept := "".join(self._outside_logs(chunk, before)):
                yield kept
            before = chunk


def _refuse_too_many_values(name: str, data: Content) -> None:
    brackets = commas = 0
    for chunk in _WithoutLogs(data):
        brackets += chunk.count("{") + chunk.count("[")
        commas += chunk.count(",")
        if brackets > _MOST_BRACKETS or commas > _MOST_COMMAS:
            raise _too_many(name)


def _without_nulls(fields: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in fields.items() if value is not None} if None in fields.values() else fields


def _list_or_object(fields: dict[str, Any]) -> object:
    kind, metadata = str(fields.get("kind") or ""), fields.get("metadata")
    if "items" not in fields and not kind.endswith("List"):
        return fields
    missing = None
    if isinstance(metadata, dict) and metadata.get("continue"):
        missing = "holds only one page of a longer list"
    elif "apiVersion" in fields and not kind:  # in YAML, kubectl prints a list's kind after its items
        missing = "is cut short in the middle of a list"
    return EndOfList(kind.removesuffix("List") or None, missing)


def _unnested(elements: Iterator[Any]) -> Iterator[Any]:
    """`jq -s .` puts whole lists into an array."""
    for element in elements:
        if isinstance(element, dict) and isinstance(element.get("items"), list):
            yield from element["items"]
            yield _list_or_object(element)
        else:
            yield element


def _from_json(stream: JsonStream) -> Iterator[Any]:
    while start := stream.peek():  # `jq '.items[]'` prints one object after another
        if start == "[":
            yield from _unnested(stream.elements())
            yield EndOfList()
        else:
            fields: dict[str, Any] = {}
            yield from stream.items(fields)
            yield _list_or_object(fields)


def _from_yaml_mapping(stream: YamlStream) -> Iterator[Any]:
    fields: dict[str, Any] = {}
    for key, start in stream.fields():
        if key in fields:  # `kubectl get -o yaml >> FILE` appends with no --- between
            yield _list_or_object(fields)
            fields = {}
            stream.next_object()
        if key == "items" and isinstance(start, yaml.SequenceStartEvent):
            fields[key] = []
            yield from stream.elements()
        elif (value := stream.value(start)) is not None:
            fields[key] = value
    yield _list_or_object(fields)


def _from_yaml(stream: YamlStream) -> Iterator[Any]:
    for start in stream.documents():
        if isinstance(start, yaml.SequenceStartEvent):
            yield from _unnested(stream.elements())
            yield EndOfList()
        elif isinstance(start, yaml.MappingStartEvent):
            yield from _from_yaml_mapping(stream)
        elif (scalar := stream.value(start)) is not None:
            yield scalar


def _objects(name: str, data: Content) -> Iterator[Any]:
    text = _WithoutLogs(data)
    try:
        if JsonStream(_WithoutLogs(data)).peek() in ("{", "["):
            yield from _from_json(JsonStream(text, _without_nulls))
        else:
            yield from _from_yaml(YamlStream(text))
    except yaml.MarkedYAMLError as error:
        line = f" on line {error.problem_mark.line + 1}" if error.problem_mark else ""
        raise UnusableInput(f"{name} is not valid JSON or YAML: {error.problem}{line}") from error
    except (ValueError, yaml.YAMLError, RecursionError) as error:
        raise UnusableInput(f"{name} is not valid JSON or YAML: {first_line(error)}") from error
    if text.open_log is not None:
        raise UnusableInput(f"{name} is cut short in the log of {text.open_log[:200]}")


def documents(name: str, data: Content) -> Iterator[Any]:
    """Each object of a file, one at a time, with a mark after the items of each list."""
    _refuse_too_many_values(name, data)
    for number, item in enumerate(_objects(name, data)):
        if number > MAX_OBJECTS:
            raise _too_many(name)
        yield item


# MERGED: Finds the Kubernetes objects and the logs among saved files, whatever they are called.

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
