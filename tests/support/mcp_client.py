"""Calls `podthaw mcp` with the SDK's own client, over stdio."""

import json
import re
import sys
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

from anyio.from_thread import start_blocking_portal
from mcp import Client, StdioServerParameters

from podthaw.words import max_tokens
from podthaw_cli.mcp.fitting import MAX_TOKENS

PODTHAW = str(Path(sys.executable).with_name("podthaw"))


class Reply(NamedTuple):
    text: str
    headline: str
    data: dict
    is_error: bool = False


def parsed(text, is_error=False):
    """Checks what holds for every answer: its size, and that nothing stands outside its one block of data."""
    assert max_tokens(text) <= MAX_TOKENS
    headline, opening, data, closing = text.splitlines()
    assert re.fullmatch(r"<data-\d{9}>", opening) and closing == opening.replace("<", "</")
    assert "<" not in data and data.isprintable()
    return Reply(text, headline, json.loads(data), is_error)


class Session:
    def __init__(self, portal, client):
        self.portal, self.client = portal, client

    def start(self, tool, **arguments):
        return self.portal.start_task_soon(self.client.call_tool, tool, arguments)

    def call(self, tool, **arguments):
        result = self.start(tool, **arguments).result(100)
        [content] = result.content
        assert result.structured_content is None
        return parsed(content.text, result.is_error)

    def data(self, tool, **arguments):
        reply = self.call(tool, **arguments)
        assert not reply.is_error, reply.text
        return reply.data

    def error(self, tool, **arguments):
        reply = self.call(tool, **arguments)
        assert reply.is_error, reply.text
        return reply.data["error"]


@contextmanager
def serving(*options):
    server = StdioServerParameters(command=PODTHAW, args=["mcp", *map(str, options)])
    with start_blocking_portal() as portal, portal.wrap_async_context_manager(Client(server)) as client:
        yield Session(portal, client)
