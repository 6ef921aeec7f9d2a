"""Prepares other programs' error messages for quoting: one printable line, with secrets masked."""

import re
from datetime import datetime

from podthaw.api.evidence import Quote
from podthaw.api.record import format_time
from podthaw.masking import clip_middle, mask
from podthaw.text import printable

# What `gist` takes out of a message such as this one:
# error killing pod: failed to "KillContainer" for "app" with KillContainerError: "rpc error: code = Unknown desc = …"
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
    masked = mask(text)  # before the lines are joined, since a line's end can be where a secret ends
    one_line = printable(" ".join(masked.split()))
    return Quote(source, one_line, None if seconds is None else format_time(seconds))


def gist(said: Quote, limit: int = 450) -> str:
    """The quote without escapes, long IDs and wrappers. It is cut in the middle, since the reason comes last."""
    text = said.text
    for pattern, replacement in _NOISE:
        text = pattern.sub(replacement, text)
    return clip_middle(text.strip(), limit)
