"""How kopf logs in, watches and keeps its state."""

import asyncio
import itertools
import logging
import socket
import ssl
from collections.abc import Iterator
from typing import Any

import kopf

from podthaw.api.kinds import STUCK_POD
from podthaw.api.record import UNRESOLVED
from podthaw.kube.client import Client

_WATCH_SECONDS = 90


class _Forever:
    """kopf's watchers die when their retries run out."""

    def __iter__(self) -> Iterator[float]:
        return itertools.chain((1, 1, 2, 3, 5), itertools.repeat(10))


def _settings() -> kopf.OperatorSettings:
    settings = kopf.OperatorSettings()
    settings.posting.enabled = False
    settings.scanning.disabled = True
    # In the status, and not in annotations, so that the operator needs no right to change its own configuration.
    settings.persistence.progress_storage = kopf.StatusProgressStorage()
    settings.persistence.diffbase_storage = kopf.StatusDiffBaseStorage()
    settings.networking.error_backoffs = _Forever()
    settings.watching.server_timeout = _WATCH_SECONDS
    settings.watching.client_timeout = _WATCH_SECONDS + 10
    settings.watching.connect_timeout = 10
    settings.watching.chunk_size = 200
    settings.watching.label_selectors[STUCK_POD.api_version, STUCK_POD.plural] = UNRESOLVED
    settings.queueing.idle_timeout = 0.1
    return settings


def run_kopf(registry: kopf.OperatorRegistry, client: Client) -> None:
    logins = itertools.count()

    class Connection(kopf.ConnectionInfo):
        def as_http_headers(self) -> dict[str, str]:
            """The API server takes the field manager of kopf's patches from the user agent."""
            return super().as_http_headers() | {"User-Agent": client.agent}

        def as_ssl_context(self) -> ssl.SSLContext:
            return client.tls_context()

    async def login(**_: Any) -> kopf.ConnectionInfo:
        # kopf gives up on credentials that it has seen fail, so each login differs, if only by its priority.
        attempt = next(logins)
        await asyncio.sleep(min(attempt, 3))
        return Connection(**client.connection(), default_namespace=client.home, priority=attempt)

    kopf.on.login(registry=registry)(login)
    logging.getLogger("kopf").setLevel(logging.WARNING)  # or it logs every event
    identity: Any = socket.gethostname()  # left to itself, kopf asks for a user name, which the image's UID lacks
    kopf.run(registry=registry, settings=_settings(), identity=identity, standalone=True, namespaces=[client.home])
