"""Draws the pictures of the docs from the real output that docs/examples holds: `make pictures`."""

import asyncio
import io
import json
import os
import re
from contextlib import redirect_stderr, redirect_stdout
from pathlib import Path
from unittest.mock import patch

from rich.console import Console
from rich.text import Text

from podthaw.api.inspection import PodInspection
from podthaw.api.record import from_json
from podthaw_cli.commands.live import live_view
from podthaw_cli.main import podthaw
from podthaw_cli.render.profiles import draw_flame_graph
from podthaw_cli.scope import Scope

DOCS = Path(__file__).parent.parent / "docs"
RECORDING = DOCS / "examples/node1.tar.gz"
WHY_COLUMNS = 120
_HEADING = r"(?m)^[\w.-]+/\S+ [^:\n]*: .*"  # pod/billing -n default: Throttled, since 36s ago


class _Terminal(io.StringIO):
    def isatty(self) -> bool:
        return True


def _without_web_fonts(picture: str) -> str:
    """A reader's browser should fetch nothing."""
    return re.sub(r"@font-face \{.*?\}", "", picture, flags=re.DOTALL)


def why(recording: Path = RECORDING, namespace: str = "default") -> str:
    """All that the command prints to a terminal. The picture adds only a colour for each finding's first line."""
    screen = _Terminal()
    with patch.dict(os.environ, COLUMNS=str(WHY_COLUMNS)), redirect_stdout(screen), redirect_stderr(screen):
        podthaw.main(["why", "-n", namespace, "--from", str(recording)], standalone_mode=False)
    answer = Text.from_ansi(screen.getvalue().rstrip())
    answer.highlight_regex(_HEADING, "bold yellow")
    console = Console(file=io.StringIO(), record=True, width=WHY_COLUMNS)
    console.print(Text(f"$ podthaw why -n {namespace} --from {recording.name}\n", "bold"), answer, sep="\n")
    return _without_web_fonts(console.export_svg(title="podthaw why"))


async def live() -> str:
    view = live_view(Scope(namespace="default", recording=RECORDING))
    async with view.run_test(size=(110, 14)) as pilot:
        await pilot.press("space", "enter")
        for _ in range(4):
            await pilot.press("right")
            await pilot.pause(0.5)
        picture = view.export_screenshot(title="podthaw live")
    return _without_web_fonts(picture)


def flame_graph() -> str:
    status = from_json(json.loads((DOCS / "examples/inspection.json").read_text()), PodInspection).status
    assert status.profile and status.verdict
    return draw_flame_graph(status.profile.stacks, status.verdict)


if __name__ == "__main__":
    (DOCS / "pictures").mkdir(exist_ok=True)
    (DOCS / "pictures/why.svg").write_text(why())
    (DOCS / "pictures/live.svg").write_text(asyncio.run(live()))
    (DOCS / "pictures/flame-graph.svg").write_text(flame_graph())
