"""Reads YAML as `JsonStream` reads JSON. Scalars stay text, since the record that they go into knows their types."""

from collections.abc import Iterable, Iterator
from typing import Any

import yaml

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
