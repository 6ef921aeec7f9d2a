"""MERGED"""

import json
import re
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

# MERGED: Reads a Kubernetes list one item at a time, so that memory follows the largest item and not the list.

LARGEST_VALUE = 8 << 20  # etcd stores 1.5 MiB of one object, which indenting makes several times as long
_SPACE = re.compile(r"[\s\ufeff]*")
_LONGEST_TOKEN = 16  # an error further from the end of the text is not for lack of more


class JsonStream:
    """Raises ValueError for what is not JSON, or too large."""

    def __init__(self, chunks: Iterable[str], object_hook: Callable[[Any], Any] | None = None) -> None:
        self._chunks = iter(chunks)
        self._decode = json.JSONDecoder(object_hook=object_hook).raw_decode
        self._text, self._at, self._line, self._dropped = "", 0, 1, 0

    def _read_more(self) -> bool:
        """Doubles what is unread, so that a large value is tried only a few times."""
        parts = [self._text[self._at :]]
        wanted = min(len(parts[0]), LARGEST_VALUE - len(parts[0]))
        for chunk in self._chunks:
            parts.append(chunk)
            if (wanted := wanted - len(chunk)) < 0:
                break
        if len(parts) > 1:
            self._line, self._dropped = self._line + self._text.count("\n", 0, self._at), self._dropped + self._at
            self._text, self._at = "".join(parts), 0
        return len(parts) > 1

    def _error(self, problem: str, at: int) -> ValueError:
        line = self._line + self._text.count("\n", 0, at)
        return ValueError(f"{problem} on line {line}")

    def peek(self) -> str:
        """The next character that is not white space, or nothing at the end."""
        while True:
            self._at = _SPACE.match(self._text, self._at).end()  # type: ignore[union-attr]
            if self._at < len(self._text) or not self._read_more():
                return self._text[self._at : self._at + 1]

    def _take(self, allowed: str) -> str:
        if not (char := self.peek()) or char not in allowed:
            raise self._error(f"expecting {' or '.join(allowed)}", self._at)
        self._at += 1
        return char

    def value(self) -> Any:
        self.peek()
        while True:
            try:
                value, end = self._decode(self._text, self._at)
            except json.JSONDecodeError as error:
                cut_short = error.msg.startswith("Unterminated") or error.pos > len(self._text) - _LONGEST_TOKEN
                if cut_short and len(self._text) - self._at >= LARGEST_VALUE:
                    raise self._error(f"a value of over {LARGEST_VALUE >> 20} MiB begins", self._at) from None
                if not (cut_short and self._read_more()):
                    raise self._error(error.msg, error.pos) from None
                continue
            number_may_go_on = isinstance(value, int | float) and end > len(self._text) - _LONGEST_TOKEN
            if not (number_may_go_on and self._read_more()):
                self._at = end
                return value

    def _parts(self, opening: str, closing: str) -> Iterator[None]:
        self._take(opening)
        if self.peek() == closing:
            self._take(closing)
            return
        yield
        while self._take("," + closing) == ",":
            yield

    def elements(self) -> Iterator[Any]:
        """Of the array that comes next."""
        for _ in self._parts("[", "]"):
            yield self.value()

    def items(self, rest: dict[str, Any]) -> Iterator[Any]:
        """The `items` of the object that comes next. Its other fields go into `rest`, with an empty `items`."""
        size = 0
        for _ in self._parts("{", "}"):
            began, key = self._dropped + self._at, str(self.value())
            self._take(":")
            if key == "items" and self.peek() == "[":
                rest[key] = []
                yield from self.elements()
                continue
            if (value := self.value()) is not None:
                rest[key] = value
            if (size := size + self._dropped + self._at - began) > LARGEST_VALUE:
                raise self._error(f"an object of over {LARGEST_VALUE >> 20} MiB goes on", self._at)


# MERGED: Limits on JSON that is decoded whole. Two bytes of it can become a record of 500, so its size alone is no limit.


class JsonLimits(NamedTuple):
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
