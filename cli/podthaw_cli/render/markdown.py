"""Writes text from a cluster into Markdown, so that it stays text.

A backslash is not enough: GitHub and GitLab find mentions, issue numbers and addresses after they have parsed the
page. They leave code alone, so each word that is not plainly harmless becomes a code span.
"""

import re
from collections.abc import Iterable, Sequence

from podthaw.text import clip, printable

_MAX_TEXT = 1500
# Such as pod, (Likely), "web-1", shop/db-0, 99%, 1.5Gi, 03:10:00 and →
_PLAIN_WORD = re.compile(r"""[("']*(?:[^\W_](?:[^\W_]|[-/'=,+]|(?<=\d)[.:](?=\d))*%?|[→…]|-n)[)"'…]*""")
# GH-12 or OPS-12, a commit's hash, and an IP address
_LINKED_WORD = re.compile(r"\b(?:[A-Z][A-Z0-9]+|[gG][hH])-\d|\b(?=\d*[a-fA-F])[0-9a-fA-F]{7,40}\b|\d\.\d+\.\d")
_COMMAND_OR_WORD = re.compile(r"""\(?`([^`]+)`([.,;:)]*)(?= |$)|[^ ]+""")
_LIST_NUMBER = re.compile(r"^(\d+)([.)])(?= |$)")


def _fence_for(text: str, shortest: int) -> str:
    return "`" * max([shortest, *(len(run) + 1 for run in re.findall("`+", text))])


def code(text: str) -> str:
    text = printable(text)
    fence = _fence_for(text, 1)
    padding = " " if "`" in text else ""
    return f"{fence}{padding}{text}{padding}{fence}"


def _inline(match: re.Match[str]) -> str:
    if match[1] is not None:
        return ("(" if match[0].startswith("(") else "") + code(match[1]) + match[2]
    word = match[0].rstrip(".,;:") or match[0]
    if _PLAIN_WORD.fullmatch(word) and not _LINKED_WORD.search(word):
        return match[0]
    inner = word.strip("()") or word
    before, _, after = match[0].partition(inner)
    return before + code(inner) + after


def prose(text: str) -> str:
    """One line. A `command` in it stays a code span."""
    whole = printable(text)
    shown = clip(whole, _MAX_TEXT)
    if shown != whole and shown.count("`") % 2:  # half a command can do harm
        shown = shown.rpartition("`")[0] + "…"
    words = map(_inline, _COMMAND_OR_WORD.finditer(shown))
    return _LIST_NUMBER.sub(r"\1\\\2", " ".join(words))


def fenced(lines: Iterable[str]) -> str:
    text = "\n".join(map(printable, lines))
    fence = _fence_for(text, 3)
    return f"{fence}text\n{text}\n{fence}"


def table(header: Sequence[str], rows: Iterable[Sequence[str | None]]) -> str:
    cells = [[prose(text or "").replace("|", "\\|") or "-" for text in row] for row in (header, *rows)]
    lines = [f"| {' | '.join(row)} |" for row in cells]
    return "\n".join([lines[0], "|---" * len(header) + "|", *lines[1:]])
