"""What the live view shows at each level: the cluster, a node, a pod and a process."""

from collections import deque
from collections.abc import Sequence
from typing import NamedTuple

from podthaw.api.stuck import StuckPod
from podthaw.api.usage import Cpu, Memory, NodeUsage, PodUsage
from podthaw.usage.node import KERNEL
from podthaw_cli.freshness import is_doubtful
from podthaw_cli.render import tables
from podthaw_cli.render.output import Row, cores, size
from podthaw_cli.render.tables import group_usages, sort_usages, total_usage
from podthaw_cli.scope import THIS_NODE

_BARS = "▁▂▃▄▅▆▇█"
_TREND_LENGTH = 60

Place = tuple[str, ...]  # node, pod UID, PID, TID: as many as the level is deep


class LiveFrame(NamedTuple):
    """All that the view shows of one moment."""

    now: float | None
    usages: list[PodUsage]
    stuck: list[StuckPod]
    nodes: Sequence[NodeUsage] = ()
    notices: Sequence[str] = ()


class LiveLine(NamedTuple):
    place: Place
    name: str
    millicores: int | None
    cells: Row
    wide_cells: Row
    opens: bool = True


class LiveLevel(NamedTuple):
    header: Row
    wide_header: Row
    lines: list[LiveLine]


def _nodes(frame: LiveFrame) -> LiveLevel:
    lines = []
    for node, members in group_usages(frame.usages, "node").items():
        total = total_usage(members)
        stuck = sum(record.spec.node_name == node for record in frame.stuck)
        flagged = sum(bool(usage.status.conditions) for usage in members)
        cells = (size(tables.working_set_of(total)), len(members), stuck, flagged)
        lines.append(LiveLine((node or THIS_NODE,), node or THIS_NODE, tables.used_millicores(total), cells, ()))
    return LiveLevel(
        ("NODE", "MEMORY", "PODS", "STUCK", "FLAGGED"), (), sorted(lines, key=lambda line: -(line.millicores or 0))
    )


def _pods(frame: LiveFrame, usages: list[PodUsage], node: str) -> LiveLevel:
    lines = []
    wide = [header for header in tables.usage_header(True) if header not in ("CPU", "MEMORY")]
    for usage in sort_usages(usages, "cpu"):
        status = usage.status
        name = tables.full_usage_name(usage)
        state = status.conditions[0].type if status.conditions else tables.cpu_pattern_of(usage, frame.now)
        if is_doubtful(status, frame.now):
            state = ", ".join(filter(None, [tables.freshness(status, frame.now), tables.state_of(status)]))
        cells = dict(zip(tables.usage_header(True), tables.usage_cells(status, wide=True), strict=True))
        lines.append(
            LiveLine(
                (node, usage.spec.pod_uid),
                name,
                tables.used_millicores(status),
                (cells["MEMORY"], state),
                [cells[header] for header in wide],
            )
        )
    return LiveLevel(("POD", "MEMORY", "STATE"), wide, lines + _outside_pods(frame, node, len(wide)))


def _outside_pods(frame: LiveFrame, node: str, wide_columns: int) -> list[LiveLine]:
    lines = []
    for status in (usage.status for usage in frame.nodes if usage.metadata.name == node):
        state = tables.freshness(status, frame.now) if is_doubtful(status, frame.now) else "not a pod"
        for one in (*status.services, *(part for part in status.parts if part.name == KERNEL)):
            name = f"{one.name} ({one.busiest_process.command})" if one.busiest_process else one.name
            cells = (size((one.memory or Memory()).working_set_bytes), state)
            lines.append(
                LiveLine(
                    (node, one.name), name, (one.cpu or Cpu()).millicores, cells, [None] * wide_columns, opens=False
                )
            )
    return lines


def _processes(usage: PodUsage, place: Place) -> LiveLevel:
    lines = [
        LiveLine(
            (*place, str(p.pid)),
            tables.indented(depth, p.command),
            p.millicores,
            (cores(p.tree_millicores), p.pid, p.state, size(p.rss_bytes)),
            (
                p.container,
                p.container_pid,
                p.threads,
                p.nice,
                size(p.vms_bytes),
                p.hottest_thread and p.hottest_thread.name,
            ),
        )
        for depth, p in tables.process_tree(usage.status.processes)
    ]
    return LiveLevel(
        ("PROCESS", "TREE", "PID", "S", "RSS"),
        ("CONTAINER", "NS-PID", "THREADS", "NICE", "VMS", "HOTTEST-THREAD"),
        lines,
    )


def _threads(usage: PodUsage, place: Place) -> LiveLevel:
    threads = [thread for p in usage.status.processes if str(p.pid) == place[2] for thread in tables.threads_of(p)]
    return LiveLevel(
        ("THREAD", "TID", "S"),
        (),
        [LiveLine((*place, str(t.tid)), t.name, t.millicores, (t.tid, t.state), ()) for t in threads],
    )


def level_at(frame: LiveFrame, place: Place) -> LiveLevel:
    if not place:
        return _nodes(frame)
    usages = [usage for usage in frame.usages if (usage.spec.node_name or THIS_NODE) == place[0]]
    if len(place) == 1:
        return _pods(frame, usages, place[0])
    usage = next((usage for usage in usages if usage.spec.pod_uid == place[1]), None)
    if usage is None:
        return LiveLevel(("THE POD IS GONE",), (), [])
    return _processes(usage, place) if len(place) == 2 else _threads(usage, place)


class CpuTrends:
    """The recent CPU use of each node, pod, process and thread in the latest frame."""

    def __init__(self) -> None:
        self._series: dict[Place, deque[int | None]] = {}

    def add(self, frame: LiveFrame) -> None:
        lines = _nodes(frame).lines
        for node, usages in group_usages(frame.usages, "node").items():
            lines += _pods(frame, usages, node or THIS_NODE).lines
            for usage in usages:
                processes = _processes(usage, (node or THIS_NODE, usage.spec.pod_uid)).lines
                lines += processes + [line for process in processes for line in _threads(usage, process.place).lines]
        self._series = {line.place: self._series.get(line.place) or deque(maxlen=_TREND_LENGTH) for line in lines}
        for line in lines:
            self._series[line.place].append(line.millicores)

    def sparkline(self, place: Place, width: int) -> str:
        """Scaled to the line's own peak, but to at least 100m, so that an idle pod looks flat. Unknown is a gap."""
        values = list(self._series.get(place, ()))[-width:]
        peak = max([100, *filter(None, values)])
        bars = (" " if value is None else _BARS[round(value / peak * (len(_BARS) - 1))] for value in values)
        return "".join(bars).rjust(width)
