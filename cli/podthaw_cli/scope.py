"""What a command was asked about: where to read, which pods, a label selector, and a KIND/NAME argument."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from podthaw.errors import UnusableInput

# One term of a label selector: `app=web`, `tier!=db`, `env in (dev, test)`, `canary` or `!canary`.
_TERM = re.compile(r"\s*(!?)\s*([\w./-]+)\s*(?:(==?|!=)\s*([\w.-]*)|\b(in|notin)\s*\(([\w.,\s-]*)\))?\s*(?:,|$)")

THIS_NODE = "this node"  # shown where a recording or --local does not give the node's name

_SHORT_NAMES = {
    "Pod": ("po",),
    "Node": ("no",),
    "Deployment": ("deploy",),
    "StatefulSet": ("sts",),
    "DaemonSet": ("ds",),
    "ReplicaSet": ("rs",),
    "Job": (),
    "CronJob": ("cj",),
}
_SPELLINGS = {word: kind for kind, short in _SHORT_NAMES.items() for word in (kind.lower(), f"{kind.lower()}s", *short)}


class Selector(NamedTuple):
    """A label selector, for recordings and the history. For a cluster's objects the API server applies it."""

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
        if comparison:
            allowed = {value}
        elif membership:
            allowed = {item.strip() for item in values.split(",")}
        else:
            allowed = None
        terms.append((key, allowed, not (negation or comparison == "!=" or membership == "notin")))
        position = match.end()
    return Selector(terms)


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


class NamedObject(NamedTuple):
    """What an argument such as web-1, deployment/web or node/worker-1 stands for."""

    kind: str
    name: str

    @property
    def workload(self) -> str | None:
        return None if self.kind in ("Pod", "Node") else f"{self.kind}/{self.name}"

    @property
    def pod(self) -> str | None:
        return self.name if self.kind == "Pod" else None


def parse_named_object(text: str) -> NamedObject:
    kind, _, name = text.rpartition("/")
    if not re.fullmatch(r"[a-z0-9]([-a-z0-9.]{0,251}[a-z0-9])?", name) or not re.fullmatch(r"[\w.]{0,60}", kind):
        raise UnusableInput(f"{text!r} is no name such as web-1, deployment/web or node/worker-1")
    kind = kind.partition(".")[0] or "pod"
    return NamedObject(_SPELLINGS.get(kind.lower(), kind), name)
