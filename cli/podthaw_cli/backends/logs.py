"""Keeps containers' logs out of an answer, for a scope that skips them."""

from collections.abc import Sequence
from typing import Any

from podthaw.bundle.model import Collector, Query, ReadLog
from podthaw.reading import Reading, Unread
from podthaw_cli.scope import Scope

_SKIPPED = Unread("containers' logs", "left out by --no-logs")


def collect_in_scope(collect: Collector, queries: Sequence[Query[Any]], scope: Scope) -> list[Reading[Any]]:
    if not scope.skips_logs:
        return list(collect(queries))
    readings = iter(collect([query for query in queries if not isinstance(query, ReadLog)]))
    return [_SKIPPED if isinstance(query, ReadLog) else next(readings) for query in queries]
