"""Answers many queries with few requests to the API server.

A list that has been read answers every later query that it covers. Where many queries ask for one kind, that kind is
listed. The rest go out side by side.
"""

from collections import defaultdict
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from podthaw.api.kinds import EVENT, Kind
from podthaw.bundle.index import EventIndex, ObjectIndex
from podthaw.bundle.model import Get, GetNodeUsage, ListAll, ListEvents, ListNodeUsages, ObjectReader, Query, ReadLog
from podthaw.reading import Reading, Unread

MAX_LOGS = 120  # each is a request to a kubelet
_THREADS = 8
_MIN_QUERIES_FOR_A_LIST = 20
_TOO_MANY_LOGS = Unread("the logs of further pods", f"one question reads {MAX_LOGS}, so ask about less")


def _covering_list(query: Query[Any]) -> ListAll | None:
    """The smallest whole list that holds the answer."""
    match query:
        case Get(kind, _, namespace) | ListAll(kind, namespace):
            return ListAll(kind, namespace if kind.namespaced else None)
        case ListEvents(subject):
            return ListAll(EVENT, subject.namespace or "default")
    return None


class BatchCollector:
    """A Collector, for one question: it never reads a list again."""

    def __init__(self, reader: ObjectReader) -> None:
        self._reader = reader
        self._indexes: dict[ListAll, ObjectIndex | EventIndex] = {}
        self._refused: set[ListAll] = set()
        self._logs_read = 0

    def _index_for(self, query: Query[Any]) -> ObjectIndex | EventIndex | None:
        whole = _covering_list(query)
        if whole is None:
            return None
        return self._indexes.get(whole) or self._indexes.get(ListAll(whole.kind))

    def _lists_worth_reading(self, queries: Sequence[Query[Any]]) -> list[ListAll]:
        by_kind: dict[Kind, list[ListAll]] = defaultdict(list)
        for query in queries:
            if (whole := _covering_list(query)) and not self._index_for(query):
                by_kind[whole.kind].append(whole)
        lists: list[ListAll] = []
        for kind, wanted in by_kind.items():
            if len(wanted) < _MIN_QUERIES_FOR_A_LIST:
                continue
            distinct = list(dict.fromkeys(wanted))
            is_spread = len(distinct) >= _MIN_QUERIES_FOR_A_LIST and ListAll(kind) not in self._refused
            lists += [ListAll(kind)] if is_spread else distinct
        return [whole for whole in lists if whole not in self._refused]

    def _read(self, queries: Sequence[Query[Any]]) -> dict[Query[Any], Any]:
        with ThreadPoolExecutor(_THREADS) as pool:
            readings = dict(zip(queries, pool.map(self._reader.read, queries), strict=True))
        for query, reading in readings.items():
            if not isinstance(query, ListAll) or query != _covering_list(query):
                continue
            if isinstance(reading, Unread):
                self._refused.add(query)
            else:
                self._indexes[query] = EventIndex(reading) if query.kind == EVENT else ObjectIndex(reading)
        return readings

    def _from_index(self, query: Query[Any]) -> Reading[Any]:
        match query, self._index_for(query):
            case Get(_, name, namespace), ObjectIndex() as index:
                return index.get(name, namespace)
            case ListAll() as wanted, ObjectIndex() as index:
                return index.select(wanted)
            case ListEvents(subject), EventIndex() as events:
                return events.about(subject)
        return _TOO_MANY_LOGS

    def _node_usages(self, queries: Sequence[Query[Any]]) -> dict[Query[Any], Any]:
        """Many nodes' are read with one list."""
        wanted = [query for query in queries if isinstance(query, GetNodeUsage)]
        if len(wanted) < _MIN_QUERIES_FOR_A_LIST:
            return {}
        listed = self._reader.read(ListNodeUsages())
        return {query: listed if isinstance(listed, Unread) else listed.get(query.node) for query in wanted}

    def __call__(self, queries: Sequence[Query[Any]]) -> list[Reading[Any]]:
        self._read(self._lists_worth_reading(queries))
        logs = [query for query in queries if isinstance(query, ReadLog)][: MAX_LOGS - self._logs_read]
        self._logs_read += len(logs)
        others = [query for query in queries if not isinstance(query, ReadLog) and not self._index_for(query)]
        readings = self._node_usages(others)
        readings |= self._read([query for query in (*others, *logs) if query not in readings])
        return [readings[query] if query in readings else self._from_index(query) for query in queries]
