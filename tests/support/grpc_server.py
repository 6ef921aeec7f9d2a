"""A gRPC server on a Unix socket, for the stand-ins of a runtime and of a CSI plugin."""

import asyncio
import inspect
import threading
from contextlib import contextmanager

from grpclib.const import Cardinality, Handler
from grpclib.encoding.base import CodecBase
from grpclib.server import Server


class Codec(CodecBase):
    __content_subtype__ = "proto"

    def encode(self, message, message_type):
        return bytes(message)

    def decode(self, data, message_type):
        return message_type.loads(data)


class _Routes:
    def __init__(self, routes):
        self._routes = routes

    def __mapping__(self):
        def handler(answer):
            async def handle(stream):
                reply = answer(await stream.recv_message())
                await stream.send_message(await reply if inspect.isawaitable(reply) else reply)

            return handle

        return {
            route: Handler(handler(answer), Cardinality.UNARY_UNARY, request, object)
            for route, (request, answer) in self._routes.items()
        }


async def start(path, routes):
    """Each route has its request's type and a function that answers it."""
    server = Server([_Routes(routes)], codec=Codec())
    await server.start(path=str(path))
    return server


@contextmanager
def serving():
    """Yields a function like `start`, whose servers run in a thread of their own."""
    loop, servers = asyncio.new_event_loop(), []
    threading.Thread(target=loop.run_forever, daemon=True).start()
    yield lambda path, routes: servers.append(asyncio.run_coroutine_threadsafe(start(path, routes), loop).result())
    for server in servers:
        loop.call_soon_threadsafe(server.close)
    loop.call_soon_threadsafe(loop.stop)
