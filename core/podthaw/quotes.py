"""Makes other programs' errors fit to quote: one printable line, with the reason that stands at their end."""

import re
from datetime import datetime

from podthaw.api.evidence import Quote
from podthaw.api.record import format_time
from podthaw.masking import clip_middle as clip_middle
from podthaw.masking import mask
from podthaw.text import printable

_NOISE = (
    (re.compile(r"\\+n"), " "),
    (re.compile(r'\\+"'), '"'),
    (re.compile(r"\b([0-9a-f]{12})[0-9a-f]{52}\b"), r"\1"),
    (re.compile(r"rpc error: code = (?:Unknown|Internal) desc = |^error killing (?:terminating )?pod: "), ""),
    (re.compile(r' for "[0-9a-f-]{32,36}" with KillPodSandboxError| with KillContainerError'), ""),
    (re.compile(r' \(UniqueName: "[^"]*"\) pod "[^"]*" \(UID: "[^"]*"\) '), ""),
    (re.compile(r"Unmounting arguments: (?:-\w+ )*\S+ "), ""),
    (re.compile(r"\s+"), " "),
)


def quote(source: str, text: str, at: datetime | float | None = None) -> Quote:
    seconds = at.timestamp() if isinstance(at, datetime) else at
    one_line = printable(" ".join(mask(text).split()))  # masked first, while its lines still tell where a value ends
    return Quote(source, one_line, None if seconds is None else format_time(seconds))


def gist(said: Quote, limit: int = 450) -> str:
    """For a summary: without the escapes, the long IDs and the wrappers."""
    text = said.text
    for pattern, replacement in _NOISE:
        text = pattern.sub(replacement, text)
    return clip_middle(text.strip(), limit)
