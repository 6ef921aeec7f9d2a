"""Makes others' errors fit to quote: with no secret, and with the reason that stands at their end."""

import re
from datetime import datetime

from podthaw.api.findings import Quote
from podthaw.api.record import format_time
from podthaw.rules.text import printable

LONGEST_QUOTE = 1000
_LONGEST_INPUT = 16384
# Go prints a whole spec for %v, and a failed exec names the variable that it choked on.
_SPEC = re.compile(r"&?\b(?:Container|EphemeralContainer|PodSpec|Pod|EnvVar|PodSandboxConfig)\{|\bEnvs?:|invalid environment variable|setenv\b")  # fmt: skip
_CREDENTIAL = re.compile(
    r"""(?i)((?:passw(?:or)?d|\bpass|secret|token|credentials?|(?:access|account|api|private)[-_]?key|\bkey|\bsig)(?:=|\\*":\s?)\\*"?)[^\s,&"\\]+"""
)
_URL_LOGIN = re.compile(r"(://)[^/\s@]+@")
_NOISE = (
    (re.compile(r"\\+n"), " "),
    (re.compile(r'\\+"'), '"'),
    (re.compile(r"\b([0-9a-f]{12})[0-9a-f]{52}\b"), r"\1"),
    (re.compile(r"rpc error: code = (?:Unknown|Internal) desc = |^error killing pod: "), ""),
    (re.compile(r' for "[0-9a-f-]{32,36}" with KillPodSandboxError| with KillContainerError'), ""),
    (re.compile(r' \(UniqueName: "[^"]*"\) pod "[^"]*" \(UID: "[^"]*"\) '), ""),
    (re.compile(r"Unmounting arguments: (?:-\w+ )*\S+ "), ""),
    (re.compile(r"\s+"), " "),
)


def clip_middle(text: str, limit: int) -> str:
    """Keeps twice as much of the end as of the start."""
    head = limit // 3
    return text if len(text) <= limit else f"{text[:head]} … {text[len(text) - (limit - head - 3) :]}"


def scrub(text: str) -> str:
    """Only known messages are quoted at all. This is for what one of those can still carry."""
    if spec := _SPEC.search(text):
        text = f"{text[: spec.start()]}[the rest could hold a secret]"
    return _URL_LOGIN.sub(r"\1***@", _CREDENTIAL.sub(r"\1***", clip_middle(text, _LONGEST_INPUT)))


def quote(source: str, text: str, at: datetime | float | None = None) -> Quote:
    seconds = at.timestamp() if isinstance(at, datetime) else at
    fit = clip_middle(printable(" ".join(scrub(text).split())), LONGEST_QUOTE)
    return Quote(source, fit, None if seconds is None else format_time(seconds))


def gist(said: Quote, limit: int = 450) -> str:
    """For a summary: without the escapes, the long IDs and the wrappers."""
    text = said.text
    for pattern, replacement in _NOISE:
        text = pattern.sub(replacement, text)
    return clip_middle(text.strip(), limit)
