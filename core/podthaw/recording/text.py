"""A saved file's content in memory, and the one place where its bytes become text."""

import gzip
import io
import json
from typing import IO, NamedTuple, TextIO, cast


class Compressed(NamedTuple):
    """Content that is held as gzip to save memory. It is only ever read as a stream."""

    gzipped: bytes
    size: int  # uncompressed


Content = bytes | Compressed


def size_of(content: Content) -> int:
    return content.size if isinstance(content, Compressed) else len(content)


def as_stream(content: Content) -> IO[bytes]:
    if isinstance(content, Compressed):
        return cast(IO[bytes], gzip.GzipFile(fileobj=io.BytesIO(content.gzipped)))
    return io.BytesIO(content)


def as_text(content: Content) -> TextIO:
    """UTF-8, UTF-16 or UTF-32, with or without a BOM. Every line ends in \\n, and a bad byte becomes U+FFFD."""
    encoding = json.detect_encoding(as_stream(content).read(4))
    return io.TextIOWrapper(as_stream(content), encoding, errors="replace")


def as_utf8(content: Content, max_bytes: int) -> bytes:
    """Stops soon after `max_bytes`, so a longer result means that there was too much."""
    text, data = as_text(content), io.BytesIO()
    while data.tell() <= max_bytes and (chunk := text.read(1 << 18)):
        data.write(chunk.encode())
    return data.getvalue()
