"""`podthaw live`: the terminal application. `render.live` decides what each level shows."""

import os
import sys
from collections.abc import Callable
from functools import cache, lru_cache
from typing import TYPE_CHECKING, cast

from msgspec.structs import replace
from rich.text import Text
from textual.app import App, ComposeResult
from textual.binding import Binding
from textual.containers import VerticalScroll
from textual.widgets import DataTable, Footer, Static

from podthaw.errors import UnusableInput
from podthaw.kube.watch import start_thread
from podthaw.reading import Reading, Unread
from podthaw.text import clip, printable
from podthaw_cli.backends import open_backend
from podthaw_cli.backends.base import NOT_FLAGGED, Backend, PastUsage, flagged_usages
from podthaw_cli.backends.bundle import Replay
from podthaw_cli.commands.suggestions import scope_hint
from podthaw_cli.render.live import CpuTrends, LiveFrame, LiveLine, Place, level_at
from podthaw_cli.render.output import cell, cores, notify
from podthaw_cli.render.remedies import full_pod_name
from podthaw_cli.scope import Scope
from podthaw_cli.times import local_time

if TYPE_CHECKING:
    from podthaw_cli.backends.cluster import Cluster

_WIDE_COLUMNS = 150
_MAX_DEPTH = 3  # node, pod, process
_PAST_SECONDS = 150  # before and after --at
_FRAME_SECONDS = 5


def _frame(backend: Backend, scope: Scope) -> LiveFrame:
    backend.notices.clear()
    usages = flagged_usages(backend)
    nodes = backend.nodes(with_checks=False)
    notices = [] if backend.is_saved else list(backend.notices)
    if not usages and (hint := scope_hint(backend, scope)):
        notices.append(hint)
    return LiveFrame(backend.now(), usages, backend.stuck(), nodes, notices)


class LiveView(App[None]):
    """Everything from a pod is wrapped in Text, so that none of it is read as markup."""

    CSS = """
    #path { height: 1; background: $primary; color: $text; padding: 0 1; }
    DataTable { height: 1fr; }
    #notices { height: auto; max-height: 4; color: $warning; padding: 0 1; }
    #panel { height: auto; max-height: 40%; border-top: solid $error; padding: 0 1; }
    """
    ENABLE_COMMAND_PALETTE = False
    BINDINGS = [
        Binding("enter", "open", "Open", priority=True),
        Binding("escape,backspace", "close", "Back"),
        Binding("space", "pause", "Pause"),
        Binding("left", "step(-1)", "Earlier", priority=True),
        Binding("right", "step(1)", "Later", priority=True),
        Binding("r", "release", "Release"),
        Binding("q", "quit", "Quit"),
    ]

    def __init__(
        self,
        frame_at: Callable[[int], LiveFrame],
        frames: int | None,
        seconds: float,
        cluster: "Cluster | None" = None,
        start: int | None = None,
    ) -> None:
        """`frames` is the length of a recording, or None for a backend that goes on. Only in a cluster can pods be released.

        With `start` it opens paused at that frame, and shows each frame's time.
        """
        super().__init__()
        self._frame_at = frame_at
        self._frames = frames
        self._seconds = seconds
        self._index = start or 0
        self._paused = start is not None
        self._shows_time = start is not None
        self._loading = False
        self._problem = ""
        self._trends = CpuTrends()
        for index in range(self._index + 1):
            self._frame = frame_at(index)
            self._trends.add(self._frame)
        self._cluster = cluster
        self._trail: list[LiveLine] = []  # the lines that were opened to reach this level
        self._lines: list[LiveLine] = []

    def compose(self) -> ComposeResult:
        yield Static(id="path")
        yield DataTable(cursor_type="row")
        yield Static(id="notices")
        with VerticalScroll(id="panel"):
            yield Static(id="stuck")
        yield Footer()

    def on_mount(self) -> None:
        self.set_interval(self._seconds, self._play)
        self._draw()

    def _play(self) -> None:
        if not self._paused:
            self._load(self._index + 1)

    def on_resize(self) -> None:
        self.call_after_refresh(self._draw)

    def check_action(self, action: str, parameters: tuple[object, ...]) -> bool:
        if action == "quit":
            return True
        if len(self.screen_stack) != 1:  # a dialog is open
            return False
        if action == "release":
            return self._cluster is not None and bool(self._frame.stuck)
        return action != "step" or self._frames is not None

    def _load(self, index: int) -> None:
        if self._loading or index < 0 or (self._frames is not None and index >= self._frames):
            return
        self._loading = True

        def load() -> None:
            try:
                result: Reading[LiveFrame] = self._frame_at(index)
            except UnusableInput as error:
                result = Unread(str(error))
            except MemoryError:
                result = Unread("This frame takes more memory than podthaw allows itself.")
            if self.is_running:
                self.call_from_thread(self._loaded, index, result)

        start_thread("load", load)

    def _loaded(self, index: int, result: Reading[LiveFrame]) -> None:
        self._loading = False
        if isinstance(result, Unread):
            self._problem = str(result)
        else:
            self._problem = ""
            if index < self._index:
                self._trends = CpuTrends()
                for earlier in range(index):
                    self._trends.add(self._frame_at(earlier))
            self._index, self._frame = index, result
            self._trends.add(result)
        self._draw()

    def _selected(self) -> LiveLine | None:
        row = self.query_one(DataTable).cursor_row
        return self._lines[row] if 0 <= row < len(self._lines) else None

    def action_open(self) -> None:
        if (line := self._selected()) and line.opens and len(self._trail) < _MAX_DEPTH:
            self._trail.append(line)
            self._draw()

    def action_close(self) -> None:
        if self._trail:
            self._draw(self._trail.pop().place)

    def action_release(self) -> None:
        from podthaw_cli.backends.releases import Releases
        from podthaw_cli.commands.live_release import ReleaseScreen, on_offer  # a node may lack the Kubernetes client

        line = self._selected()
        if self._cluster and (proposals := on_offer(self._frame.stuck)):
            pod_uid = line.place[1] if line and len(line.place) > 1 else None
            self.push_screen(ReleaseScreen(Releases(self._cluster), proposals, pod_uid))
        elif self._cluster and self._cluster.is_team:
            self.notify("Releasing a pod takes the role podthaw-release. podthaw why gives your next step.")
        else:
            self.notify("podthaw has no remedy for these pods. podthaw why gives the next step.")

    def action_pause(self) -> None:
        self._paused = not self._paused
        self._draw()

    def action_step(self, by: int) -> None:
        self._paused = True
        self._load(self._index + by)

    def _draw(self, select: Place | None = None) -> None:
        self._draw_table(select)
        self._draw_path()
        self.refresh_bindings()
        self._draw_panels()

    def _draw_table(self, select: Place | None) -> None:
        table = self.query_one(DataTable)
        if not select and (selected := self._selected()):
            select = selected.place
        level = level_at(self._frame, self._trail[-1].place if self._trail else ())
        wide = self.size.width >= _WIDE_COLUMNS
        trend_width = 24 if wide else 10
        name_width = 56 if wide else max(16, self.size.width - 52)
        scroll = table.scroll_y
        table.clear(columns=True)
        header = [level.header[0], "CPU", "TREND", *level.header[1:]]
        if wide:
            header += level.wide_header
        table.add_columns(*map(str, header))
        for line in level.lines:
            trend = self._trends.sparkline(line.place, trend_width)
            cells = [clip(cell(line.name), name_width), cores(line.millicores), trend, *line.cells]
            if wide:
                cells += line.wide_cells
            table.add_row(*(Text(cell(value)) for value in cells))
        self._lines = level.lines
        table.scroll_y = scroll
        table.move_cursor(row=next((i for i, line in enumerate(level.lines) if line.place == select), 0))

    def _draw_path(self) -> None:
        parts = []
        if self._problem:
            parts.append(f"NOT UPDATING: {self._problem}")
        if self._frames:
            parts.append(f"[{self._index + 1}/{self._frames}]")
        if self._shows_time and self._frame.now:
            parts.append(local_time(self._frame.now))
        if self._paused:
            parts.append("paused")
        parts.append(" > ".join(["cluster", *(line.name.lstrip(" └") for line in self._trail)]))
        self.query_one("#path", Static).update(Text(printable(" ".join(parts))))

    def _draw_panels(self) -> None:
        notices = self.query_one("#notices", Static)
        notices.display = bool(self._frame.notices)
        notices.update(Text("\n".join(map(printable, self._frame.notices))))
        stuck = [f"{full_pod_name(r)}: {d.cause}. {d.summary}" for r in self._frame.stuck if (d := r.status.diagnosis)]
        self.query_one("#panel").display = bool(stuck)
        self.query_one("#stuck", Static).update(Text("\n".join([f"Stuck pods: {len(stuck)}", *map(printable, stuck)])))


def _view_of_the_past(backend: Backend, scope: Scope, at: str) -> LiveView:
    earlier = PastUsage(backend, scope, at, _PAST_SECONDS)
    moments = range(earlier.first, earlier.last + 1, _FRAME_SECONDS)
    notify(*backend.notices, NOT_FLAGGED)
    frame_at = cache(lambda index: LiveFrame(moments[index], earlier.usages(moments[index]), []))
    return LiveView(frame_at, len(moments), 1, start=moments.index(earlier.at))


def live_view(scope: Scope, at: str | None = None) -> LiveView:
    backend = open_backend(scope, for_figures=True)
    if at:
        return _view_of_the_past(backend, scope, at)
    if scope.recording is None or not isinstance(backend, Replay):
        cluster = None if backend.is_saved else cast("Cluster", backend)
        return LiveView(
            lambda _: _frame(backend, scope), frames=None, seconds=0.5 if scope.local else 3, cluster=cluster
        )
    whole = backend.recording

    @lru_cache(maxsize=16)
    def frame_at(index: int) -> LiveFrame:
        return _frame(Replay(replace(whole, samples=whole.samples[index : index + 2]), scope), scope)

    return LiveView(frame_at, max(1, len(whole.samples) - 1), 1)


def _read_keys_from_terminal() -> None:
    """Standard input held the recording."""
    try:
        os.dup2(os.open(os.ttyname(sys.stdout.fileno()), os.O_RDONLY), sys.stdin.fileno())
    except OSError as error:
        raise UnusableInput(f"cannot read keys from the terminal ({error.strerror}): give --from a file") from error


def show_live(scope: Scope, at: str | None) -> None:
    reads_standard_input = str(scope.recording) == "-"
    if not (sys.stdout.isatty() and (reads_standard_input or sys.stdin.isatty())):
        raise UnusableInput("the live view needs a terminal: use podthaw top --watch in a pipe")
    view = live_view(scope, at)
    if reads_standard_input:
        _read_keys_from_terminal()
    view.run()
