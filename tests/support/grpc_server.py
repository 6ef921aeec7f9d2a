"""A gRPC server on a Unix socket, for the stand-ins of a runtime and of a CSI plugin."""

import inspect

from grpclib.const import Cardinality, Handler
from grpclib.server import Server

from podthaw.node.cri import Codec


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
