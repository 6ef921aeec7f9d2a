"""Tells of each bad ending on the node itself: a mark for the history, a JSON line on stdout, and a counter.

Unlike a PodSnapshot, none of these is folded. In a storm the marks and the lines are bounded, and the counter stays exact.
"""

import sys
from collections import deque
from contextlib import suppress
from typing import NamedTuple

import msgspec

from podthaw.api.ending import EndedBy, Ending
from podthaw.api.record import Json, to_json
from podthaw.kube.pods import Pod

_MAX_WAITING_MARKS = 500  # for one batch of the history
_MAX_LINES_PER_MINUTE = 300
_LOGGED_FIELDS = (
    *("container", "at", "by", "reason", "isLikely", "exitCode", "signal", "sender", "fault", "startedAt", "message"),
)


class EndedRun(NamedTuple):
    pod: Pod
    container_id: str
    ending: Ending


def log_record(ended: EndedRun, node: str) -> Json:
    metadata, ending = ended.pod.metadata, to_json(ended.ending)
    record = {
        "event": "ContainerEnded",
        "level": "warning",
        "node": node,
        "namespace": metadata.namespace,
        "pod": metadata.name,
        "podUID": metadata.uid,
        "workload": ended.pod.workload,
        "containerID": ended.container_id,
        **{key: ending.get(key) for key in _LOGGED_FIELDS},
    }
    return {key: value for key, value in record.items() if value is not None}


class EndingReports:
    def __init__(self, node: str) -> None:
        self._node = node
        self.counts = dict.fromkeys(map(str, EndedBy), 0)
        self.for_history: deque[EndedRun] = deque(maxlen=_MAX_WAITING_MARKS)
        self._minute_began = float("-inf")
        self._lines = 0  # in that minute
        self._skipped = 0  # since the last line

    def add(self, ended: EndedRun, now: float) -> None:
        self.counts[ended.ending.by] += 1
        self.for_history.append(ended)
        if now - self._minute_began >= 60:
            self._minute_began = now
            self._lines = 0
        if self._lines >= _MAX_LINES_PER_MINUTE:
            self._skipped += 1
            return
        record = log_record(ended, self._node)
        if self._skipped:
            record["skippedBefore"] = self._skipped
        self._lines += 1
        self._skipped = 0
        with suppress(OSError):  # a closed or full output must not cost the ending its record
            sys.stdout.buffer.write(msgspec.json.encode(record) + b"\n")
            sys.stdout.flush()
