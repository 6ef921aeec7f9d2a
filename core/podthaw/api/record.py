"""The base of every record, and the names that all kinds share.

A field's description is the string literal under it; `podthaw.api.crds` copies it into the CRD.
Fields that hold an enum are typed `str`, so that an old reader accepts a value added later.
"""

import hashlib
from datetime import UTC, datetime
from typing import Any, TypeVar

import msgspec

GROUP = "podthaw.dev"
API_VERSION = f"{GROUP}/v1"
NAMESPACE = "podthaw-system"  # unless the chart was told otherwise
HOME_VARIABLE = "PODTHAW_NAMESPACE"
LOGS_VARIABLE = "PODTHAW_LOGS"  # "off" keeps every program from reading the node's logs
SIGNALS_VARIABLE = "PODTHAW_SIGNALS"  # "off" keeps the sidecar from tracing signals
HISTORY_VARIABLE = "PODTHAW_HISTORY"  # the folder in which a sidecar keeps its history
POD_UID_VARIABLE = "PODTHAW_POD_UID"  # of a sidecar's own pod
CPU_WEIGHT_VARIABLE = "PODTHAW_CPU_WEIGHT_MILLICORES"
NODE_LABEL = f"{GROUP}/node"
ORPHANS_LABEL = f"{GROUP}/orphans"
SICK_LABEL = f"{GROUP}/sick"  # on a NodeUsage that has findings, ended ones too, or whose sidecar is starved
FROZEN_LABEL = f"{GROUP}/frozen-pods"  # on a NodeUsage that lists any
RESOLVED_LABEL = f"{GROUP}/resolved"  # on a StuckPod: when, in Unix seconds
UNRESOLVED = f"!{RESOLVED_LABEL}"
REMEDIATION_ANNOTATION = f"{GROUP}/remediation"
SIDECAR_LABELS = {"app.kubernetes.io/name": "podthaw", "app.kubernetes.io/component": "sidecar"}
SIDECAR_SELECTOR = ",".join(f"{key}={value}" for key, value in SIDECAR_LABELS.items())
SIDECAR_PORT = 9753

Json = dict[str, Any]
T = TypeVar("T")

# A day inside the years 1 to 9999, so that any time zone can show them.
_FIRST_SECOND, _LAST_SECOND = -62_135_510_400, 253_402_214_399
_ACRONYMS = {"id": "ID", "uid": "UID", "pid": "PID"}


def _camel(name: str) -> str:
    first, *rest = name.split("_")
    return first + "".join(_ACRONYMS.get(word, word.capitalize()) for word in rest)


class Record(msgspec.Struct, rename=_camel, omit_defaults=True):
    """`None` stands for unknown and is left out of the JSON."""


def to_json(record: Record) -> Json:
    document: Json = msgspec.to_builtins(record)
    return document


def from_json(document: object, kind: type[T]) -> T:
    return msgspec.convert(document, kind)


class Identity(Record):
    name: str
    uid: str = ""
    namespace: str | None = None
    resource_version: str | None = None
    creation_timestamp: str | None = None


class Condition(Record):
    type: str
    """What the condition is about."""
    status: str
    """True, False or Unknown."""
    reason: str
    """The reason, as one word for programs."""
    message: str
    """The reason, for people."""
    last_transition_time: str
    """When the status last changed."""
    observed_generation: int | None = None
    """The metadata.generation that this describes."""


def keep_transition_times(new: list[Condition], old: list[Condition]) -> list[Condition]:
    """The new conditions, each with the old one's lastTransitionTime if its status has not changed."""
    since = {(c.type, c.status): c.last_transition_time for c in old}
    return [
        msgspec.structs.replace(c, last_transition_time=since.get((c.type, c.status), c.last_transition_time))
        for c in new
    ]


def format_time(seconds: float) -> str:
    moment = datetime.fromtimestamp(min(max(seconds, _FIRST_SECOND), _LAST_SECOND), UTC)
    return moment.isoformat(timespec="seconds").removesuffix("+00:00") + "Z"


def unix_seconds(moment: datetime | None) -> float | None:
    return moment.timestamp() if moment else None


def parse_time(text: str) -> float:
    moment = datetime.fromisoformat(text)
    return moment.replace(tzinfo=moment.tzinfo or UTC).timestamp()


def digest(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:10]


def fit_name(stem: str, suffix: str, limit: int = 253) -> str:
    """An object name that ends in `suffix`, with `stem` cut to fit."""
    return f"{stem[: limit - len(suffix) - 1].rstrip('.-')}-{suffix}"


def node_label(node: str) -> str:
    """The node's name as a label value, which can have only 63 characters where a name can have 253."""
    return node if len(node) <= 63 else fit_name(node, digest(node), 63)
