"""Draws the pictures of the docs from the real output that docs/examples holds: `make pictures`."""

import asyncio
import json
import re
from pathlib import Path

from podthaw.api.inspection import PodInspection
from podthaw.api.record import from_json
from podthaw_cli.commands.live import live_view
from podthaw_cli.render.profiles import draw_flame_graph
from podthaw_cli.scope import Scope

DOCS = Path(__file__).parent.parent / "docs"


async def live() -> str:
    view = live_view(Scope(namespace="default", recording=DOCS / "examples/node1.tar.gz"))
    async with view.run_test(size=(110, 14)) as pilot:
        await pilot.press("space", "enter")
        for _ in range(4):
            await pilot.press("right")
            await pilot.pause(0.5)
        picture = view.export_screenshot(title="podthaw live")
    return re.sub(r"@font-face \{.*?\}", "", picture, flags=re.DOTALL)  # a reader's browser should fetch nothing


def flame_graph() -> str:
    status = from_json(json.loads((DOCS / "examples/inspection.json").read_text()), PodInspection).status
    assert status.profile and status.verdict
    return draw_flame_graph(status.profile.stacks, status.verdict)


if __name__ == "__main__":
    (DOCS / "pictures").mkdir(exist_ok=True)
    (DOCS / "pictures/live.svg").write_text(asyncio.run(live()))
    (DOCS / "pictures/flame-graph.svg").write_text(flame_graph())
