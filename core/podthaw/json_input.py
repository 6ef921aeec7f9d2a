"""Reads JSON from outside within limits on memory.

`JsonStream` reads a Kubernetes list one item at a time, so that memory follows the largest item and not the list. ijson
does the parsing. Only its plain events are used: `ijson.items` cannot bound an item or give a list's other fields, and
it builds a path for each value, which takes memory by the square of the depth.

`JsonLimits` bounds a document that is decoded whole.
"""

import re
from collections.abc import Iterable, Iterator
from decimal import Decimal, InvalidOperation
from typing import Any, NamedTuple

import ijson

MAX_VALUE_BYTES = 8 << 20  # etcd stores 1.5 MiB of one object, which indenting makes several times as long

_ESCAPE_CHARACTERS = b"\\u0123456789abcdefABCDEF"
# An escaped backslash, a whole UTF-16 pair, or half of one:   \\   \ud83d\ude00   \ud83d
_ESCAPE = re.compile(rb"\\(?:\\|ud[89ab]\w\w\\ud[c-f]\w\w|(?P<half>ud[89a-f][0-9a-f]{2}))", re.IGNORECASE)
_MAX_DIGITS = 600  # under the lowest limit that Python's int() can be set to
_DIGITS_TO_ZERO = bytes.maketrans(b"123456789", b"0" * 9)
_TOO_MANY_DIGITS = re.compile(rb"(?<!\d)(\d{%d})(\d)" % _MAX_DIGITS)


class JsonError(ValueError):
    """The text is not JSON, or a value in it is too large."""

    def __init__(self, problem: str, line: int, at_end: bool = False) -> None:
        super().__init__(f"{problem} on line {line}")
        self.line = line
        self.at_end = at_end


def _safe_for_ijson(data: bytes) -> bytes:
    """Rewrites the two things that ijson's C backend gets wrong. `data` must not end inside an escape or a number."""
    # Half of a UTF-16 pair would swallow the escape after it, or fail the whole file. It reads as U+FFFD.
    if b"\\ud" in data or b"\\uD" in data:
        data = _ESCAPE.sub(lambda escape: rb"\ufffd" if escape["half"] else escape[0], data)
    # An integer that int() refuses would crash the process. One of its digits is written as an escape, which means
    # the same inside a string, and is a syntax error in a number.
    if b"0" * (_MAX_DIGITS + 1) in data.translate(_DIGITS_TO_ZERO):
        data = _TOO_MANY_DIGITS.sub(rb"\1\\u003\2", data)
    return data


class _Input:
    """The file that ijson reads. It counts lines and bytes, which ijson neither reports nor limits."""

    def __init__(self, chunks: Iterable[bytes]) -> None:
        self._chunks = iter(chunks)
        self._held_back = b""  # the end of the last chunk, which may be the start of an escape or a number
        self._next_line = 1
        self.line = 1  # on which the chunk that is being parsed begins
        self.ended = False
        self.value_line = 1  # on which the chunk with the start of the current value begins
        self.value_bytes = 0  # read since then

    def read(self, size: int) -> bytes:
        """A chunk of any size."""
        if size == 0 or self.ended:
            return b""
        self.line = self._next_line
        for chunk in self._chunks:
            if self.value_bytes > MAX_VALUE_BYTES:
                raise JsonError(f"a value of over {MAX_VALUE_BYTES >> 20} MiB begins", self.value_line)
            newlines = chunk.count(b"\n")
            self._next_line += newlines
            self.value_bytes += len(chunk) - newlines  # millions of empty lines can stand for the logs in a dump
            if complete := chunk.rstrip(_ESCAPE_CHARACTERS):
                data = self._held_back + complete
                self._held_back = chunk[len(complete) :]
                return _safe_for_ijson(data)
            self._held_back += chunk
        self.ended = True
        # Without the newline, ijson overlooks a string that begins after the last value and is never closed.
        return _safe_for_ijson(self._held_back) + b"\n"


class JsonStream:
    """One JSON value after another, from chunks of UTF-8. Raises JsonError, or RecursionError for deep nesting.

    The line in a JsonError is the one on which the chunk with the error begins. Give one line a chunk to make it exact.
    """

    def __init__(self, chunks: Iterable[bytes], drop_nulls: bool = False) -> None:
        self._input = _Input(chunks)
        self._drop_nulls = drop_nulls
        # `use_float` would refuse an integer of over 63 bits, which any custom resource may hold.
        self._events: Iterator[tuple[str, Any]] = ijson.basic_parse(self._input, multiple_values=True)

    def _syntax_error(self, error: Exception) -> JsonError:
        if isinstance(error, InvalidOperation):
            return JsonError("a number is out of range", self._input.line)
        if self._input.ended:
            return JsonError("it is cut short", self._input.line, at_end=True)
        message = error.args[0] if isinstance(error, ijson.JSONError) else str(error)
        if isinstance(message, bytes):
            message = message.decode(errors="replace")
        # The lines after the first quote the input, which can hold a secret.
        return JsonError(message.partition("\n")[0].rstrip("."), self._input.line)

    def _build(self, event: str, value: Any) -> Any:
        """The value that begins with this event. ijson's ObjectBuilder is slower, and has no limit on depth."""
        events = self._events
        if event == "start_map":
            fields = {}
            for event, key in events:
                if event == "end_map":
                    break
                event, value = next(events)
                if event == "string":  # most values are, and this saves a call
                    fields[key] = value
                elif event != "null" or not self._drop_nulls:
                    fields[key] = self._build(event, value)
            return fields
        if event == "start_array":
            elements = []
            for event, value in events:
                if event == "end_array":
                    break
                elements.append(self._build(event, value))
            return elements
        return float(value) if isinstance(value, Decimal) else value

    def _begin_value(self) -> None:
        self._input.value_line = self._input.line
        self._input.value_bytes = 0

    def _elements(self) -> Iterator[Any]:
        for event, value in self._events:
            if event == "end_array":
                return
            self._begin_value()
            yield self._build(event, value)
            self._begin_value()

    def _items(self, fields: dict[str, Any]) -> Iterator[Any]:
        for event, key in self._events:
            if event == "end_map":
                return
            event, value = next(self._events)
            if key == "items" and event == "start_array":
                fields[key] = []
                bytes_before_items = self._input.value_bytes  # the other fields share one limit
                yield from self._elements()
                self._input.value_bytes = bytes_before_items
            elif event != "null":
                fields[key] = self._build(event, value)

    def _with_our_errors(self, values: Iterator[Any]) -> Iterator[Any]:
        try:
            yield from values
        except (ijson.JSONError, InvalidOperation, UnicodeDecodeError) as error:
            raise self._syntax_error(error) from None

    def documents(self) -> Iterator[tuple[dict[str, Any] | None, Iterator[Any]]]:
        """Each top-level object or array, as its fields and its items. Read the items before you go on.

        An array has None as its fields. An object's items are those under `items`. Its fields are complete once the
        items have been read, and hold an empty `items` in their place.
        """
        for event, _ in self._with_our_errors(self._events):
            self._begin_value()
            if event == "start_array":
                yield None, self._with_our_errors(self._elements())
            elif event == "start_map":
                fields: dict[str, Any] = {}
                yield fields, self._with_our_errors(self._items(fields))
            else:
                raise JsonError("expecting an object or an array", self._input.line)
            self._begin_value()


class JsonLimits(NamedTuple):
    """For JSON that is decoded whole. Two bytes of it can become a record of 500, so its size alone is no limit."""

    mebibytes: int
    containers: int  # objects and arrays

    @property
    def max_bytes(self) -> int:
        return self.mebibytes << 20

    def excess(self, data: bytes) -> str | None:
        """A clause that names the limit which the data is past, if any."""
        if len(data) > self.max_bytes:
            return f"it is larger than {self.mebibytes} MiB"
        if data.count(b"{") + data.count(b"[") > self.containers:
            return f"it holds more than {self.containers:,} objects and arrays"
        return None
