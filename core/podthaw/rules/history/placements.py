"""Which nodes had pods of which namespace, and when.

A node's history goes with the node, so only the operator can say that there was one. It keeps this record in a
ConfigMap, and answers a HistoryRequest with the part that the request may see. Times are Unix seconds.
"""

import base64
import zlib

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from podthaw.rules.history.transport import Unreadable

KEPT_SECONDS = 15 * 86400  # a day longer than a node's history
_MOST_CHARACTERS = 700_000  # a ConfigMap takes 1 MiB
_MOST_BYTES = 64 << 20


class Placement(Struct, array_like=True, frozen=True):
    """One pod on a node or, without a name, all of a namespace's pods there."""

    node: str
    namespace: str
    at: int
    until: int | None = None  # None while it lasts
    name: str | None = None
    workload: str | None = None

    def overlaps(self, since: float, until: float) -> bool:
        return self.at <= until and (self.until is None or self.until >= since)


class Leak(Struct, array_like=True, frozen=True):
    """Processes that have outlived their pod."""

    pod_uid: str
    node: str | None
    namespace: str | None  # None if nobody saw the pod
    processes: int


class Placements(Struct, omit_defaults=True):
    began_at: int  # when the record was begun, which is when podthaw was installed
    items: list[Placement] = []
    deleted_nodes: dict[str, int] = {}  # with when the operator noticed
    outages: list[tuple[int, int]] = []  # in which no operator kept the record, or whose part of it was dropped
    saved_at: int = 0
    # Only in an answer:
    namespace_created_at: int = 0
    leaks: list[Leak] = []


def visible(record: Placements, namespace: str | None, since: int) -> Placements:
    """What a request about one namespace, or with None about all, may learn."""
    items = [
        replace(item, at=max(item.at, since))
        for item in record.items
        if namespace in (None, item.namespace) and (item.until is None or item.until >= since)
    ]
    nodes = {item.node for item in items}

    def may_be_theirs(leak: Leak) -> bool:
        return namespace in (None, leak.namespace) or (leak.namespace is None and leak.node in nodes)

    return replace(
        record,
        items=items,
        deleted_nodes={node: at for node, at in record.deleted_nodes.items() if node in nodes},
        leaks=[leak for leak in record.leaks if may_be_theirs(leak)],
    )


def _without_the_oldest(record: Placements) -> Placements:
    """What is dropped becomes an outage, so that it does not read as a time without pods."""
    by_end = sorted(record.items, key=lambda item: item.until or record.saved_at)
    dropped, kept = by_end[: len(by_end) // 4 + 1], by_end[len(by_end) // 4 + 1 :]
    outage = min(item.at for item in dropped), dropped[-1].until or record.saved_at
    return visible(replace(record, items=kept, outages=[*record.outages, outage]), None, 0)


def encode(record: Placements) -> str:
    """Short enough for one API object."""
    while True:
        text = base64.b64encode(zlib.compress(msgspec.json.encode(record))).decode()
        if len(text) <= _MOST_CHARACTERS or not record.items:
            return text
        record = _without_the_oldest(record)


def decode(text: str) -> Placements:
    try:
        data = zlib.decompressobj().decompress(base64.b64decode(text), _MOST_BYTES)
        return msgspec.json.decode(data, type=Placements)
    except (ValueError, zlib.error, msgspec.DecodeError) as error:
        raise Unreadable(str(error)) from error
