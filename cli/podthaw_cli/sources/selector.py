"""Label selectors, for recordings. In a cluster the API server applies them."""

import re
from collections.abc import Callable, Mapping

from podthaw.errors import UnusableInput

_TERM = re.compile(r"\s*(!?)\s*([\w./-]+)\s*(?:(==?|!=)\s*([\w.-]*)|\b(in|notin)\s*\(([\w.,\s-]*)\))?\s*(?:,|$)")


def parse_selector(text: str) -> Callable[[Mapping[str, str]], bool]:
    terms: list[tuple[str, set[str] | None, bool]] = []
    position = 0
    while position < len(text):
        match = _TERM.match(text, position)
        if match is None or (match[1] and (match[3] or match[5])):
            raise UnusableInput(f"cannot read the selector {text!r}: write it like app=web,tier!=db")
        negation, key, comparison, value, membership, values = match.groups()
        allowed = {value} if comparison else {item.strip() for item in values.split(",")} if membership else None
        terms.append((key, allowed, not (negation or comparison == "!=" or membership == "notin")))
        position = match.end()
    return lambda labels: all(
        (key in labels and (allowed is None or labels[key] in allowed)) == wanted for key, allowed, wanted in terms
    )
