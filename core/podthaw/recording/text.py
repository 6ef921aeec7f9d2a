"""The one place where a saved file's bytes become text."""

import io
import json
from typing import TextIO


def as_text(data: bytes) -> TextIO:
    """UTF-8, UTF-16 or UTF-32, with or without a BOM. Every line ends in \\n, and a bad byte becomes U+FFFD."""
    return io.TextIOWrapper(io.BytesIO(data), json.detect_encoding(data), errors="replace")
