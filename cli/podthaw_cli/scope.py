"""MERGED"""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from podthaw.errors import UnusableInput

# MERGED: Label selectors, for recordings. In a cluster the API server applies them.

_TERM = re.compile(r"\s*(!?)\s*([\w./-]+)\s*(?:(==?|!=)\s*([\w.-]*)|\b(in|notin)\s*\(([\w.,\s-]*)\))?\s*(?:,|$)")


class Selector(NamedTuple):
    terms: list[tuple[str, set[str] | None, bool]]  # a key, its values or None for any, and whether they are wanted

    def __call__(self, labels: Mapping[str, str], partial: bool = False) -> bool:
        """With `partial`, some of the pod's labels are unknown, so a key that is absent rules nothing out."""
        return all(
            (key in labels and (values is None or labels[key] in values)) == wanted
            for key, values, wanted in self.terms
            if key in labels or not partial
        )


def parse_selector(text: str) -> Selector:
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
    return Selector(terms)


# MERGED: What a command was asked about.

UNNAMED_NODE = "this node"


def without_pod_prefix(text: str) -> str:
    """`kubectl get -o name` prints pod/NAME."""
    kind, _, name = text.partition("/")
    return name if name and kind.lower() in ("po", "pod", "pods") else text


@dataclass(frozen=True)
class Scope:
    """Where to read, and which pods."""

    kubeconfig: str | None = None
    context: str | None = None
    namespace: str | None = None
    all_namespaces: bool = False
    selector: str | None = None
    node: str | None = None
    pod: str | None = None
    local: bool = False
    recording: Path | None = None
    root: str = "/"
    as_user: str | None = None
    as_groups: tuple[str, ...] = ()
    as_uid: str | None = None
