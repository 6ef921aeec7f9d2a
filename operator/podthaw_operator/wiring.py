"""MERGED"""

import asyncio
import itertools
import logging
import socket
import ssl
import time
from collections.abc import Iterator
from typing import Any

import kopf

from podthaw.api.kinds import CONFIG_MAP, DAEMON_SET, DEPLOYMENT, INSPECTION, SIDECAR_NAME, STUCK_POD, Kind
from podthaw.api.record import NODE_LABEL, UNRESOLVED
from podthaw.kube.client import Client
from podthaw.kube.watch import Backoff, Loop, WatchCache
from podthaw_operator import lease, metrics
from podthaw_operator.context import Context
from podthaw_operator.deploy import deployer
from podthaw_operator.deploy.deployer import Deployer
from podthaw_operator.health import HealthCheck
from podthaw_operator.releases import status
from podthaw_operator.requests import HistoryRequests, tend_inspections
from podthaw_operator.stuck import retention
from podthaw_operator.stuck.opener import Opener
from podthaw_operator.stuck.queue import WorkQueue

# MERGED: How kopf logs in, watches and keeps its state.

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


# MERGED: Wires kopf's handlers, the watches and the loops together.
# MERGED:
# MERGED: kopf's `on.event` handlers never retry, and miss what vanishes during a relist. So they only wake loops, which also run
# MERGED: on a timer and read afresh.

_HUNG_SECONDS = 900
_DEAF_SECONDS = 600  # several of kopf's watch timeouts


class Operator:
    def __init__(self, client: Client) -> None:
        self._client = client
        self.context = context = Context(client, socket.gethostname())
        self._deployer, self._queue = Deployer(context), WorkQueue(context)
        self._repairing = Loop("Repairing the DaemonSet", self._repair, 30)
        self._inspecting = Loop("Tending inspections", lambda: tend_inspections(context), 30)
        self._expiring = Loop("Expiring StuckPods and PodReleases", self._expire, 30)
        self._ending_strays = Loop("Ending stray PodReleases", lambda: status.end_strays(context), 5)
        self._requests = HistoryRequests(context, self._stuck_namespaces)
        self._placements = self._requests.placements
        self._loops = [
            self._requests.loop,
            self._placements.loop,
            self._ending_strays,
            self._repairing,
            self._inspecting,
            self._expiring,
            self._queue.loop,
            Opener(context, self._queue).loop,
            Loop("Renewing the lease", self._renew, lease.RENEW_SECONDS),
        ]
        health = HealthCheck(context, self._backoffs, self._repairing.wake)
        self._loops.append(Loop("Checking podthaw's health", health.step, 2))
        self._heard_version: str | None = None
        self._deaf_checks: list[float] = []
        context.on_pod = lambda uid: self._queue.reconsider(pod_uid=uid)
        context.on_pod_deleted = self._placements.pod_deleted
        context.on_node = lambda name: self._queue.reconsider(node=name)
        context.on_release = self._release_changed
        context.on_config = self._reconsider_all
        metrics.REGISTRY.register(
            metrics.OperatorCollector(lambda: context.leading, self._open_cases, lambda: bool(context.degraded))
        )

    def _expire(self) -> None:
        retention.expire(self.context)
        status.expire(self.context)

    def _release_changed(self, stuck_pod: str) -> None:
        self._queue.reconsider_one(stuck_pod)
        self._ending_strays.wake()

    def _backoffs(self) -> list[Backoff]:
        caches = [*self.context.caches, self._placements.cache]
        return [cache.backoff for cache in caches] + [loop.backoff for loop in self._loops]

    def _stuck_namespaces(self) -> dict[str, str | None]:
        return {r.spec.pod_uid: r.spec.namespace for r in self._queue.reconcilers() if r.spec}

    def _open_cases(self) -> list[tuple[str, ...]]:
        return [
            (r.spec.namespace or "", *r.labels) for r in self._queue.reconcilers() if r.spec and r.labels and r.open
        ]

    def _reconsider_all(self) -> None:
        self._queue.reconsider()
        self._inspecting.wake()
        self._expiring.wake()
        self._requests.loop.wake()
        self._placements.loop.wake()

    def _wake_all(self) -> None:
        self._reconsider_all()
        self._repairing.wake()
        self._placements.relist_soon()

    def _renew(self) -> None:
        held = self.context.leadership.held
        self.context.leadership.renew()
        if not held and self.context.leadership.held:
            self._wake_all()

    def _repair(self) -> None:
        self._deployer.repair()
        # A watcher of kopf's can die while the process lives. Only passes that reached the API server count.
        deaf = self.context.leading and self._deployer.daemon_set_version not in (None, self._heard_version)
        self._deaf_checks = [*self._deaf_checks[:20], time.monotonic()] if deaf else []

    def dead(self) -> str | None:
        checks = self._deaf_checks
        if len(checks) > 20 and checks[-1] - checks[0] > _DEAF_SECONDS:
            return "kopf's watch has stopped"
        return next((f"{loop.name} hangs" for loop in self._loops if loop.hung(_HUNG_SECONDS)), None)

    def _registry(self) -> kopf.OperatorRegistry:
        registry = kopf.OperatorRegistry()

        def on_event(kind: Kind) -> Any:
            return kopf.on.event(kind.api_version, kind.plural, id=kind.plural, registry=registry)

        async def deployed(name: str, meta: kopf.Meta, resource: kopf.Resource, **_: Any) -> None:
            if (resource.plural, name) == (DAEMON_SET.plural, SIDECAR_NAME):
                self._heard_version, self._deaf_checks = meta["resourceVersion"], []
            self._repairing.wake()

        async def stuck(event: kopf.RawEvent, **_: Any) -> None:
            self._queue.noticed(dict(event["object"]), deleted=event["type"] == "DELETED")

        deployer.register(registry, self.context, self._deployer, self._repairing.wake)
        for kind in (DAEMON_SET, DEPLOYMENT, CONFIG_MAP):
            on_event(kind)(deployed)
        on_event(STUCK_POD)(stuck)
        return registry

    def run(self) -> None:
        self.context.start(self._wake_all)
        # Not through kopf, which is confined to podthaw's namespace and would fetch whole results.
        unrouted = f"!{NODE_LABEL}"
        WatchCache(
            self._client, INSPECTION, lambda _: True, self._inspecting.wake, metadata_only=True, labelSelector=unrouted
        ).start()
        self._requests.cache.start()
        self._placements.cache.start(self._placements.relist_soon)
        for loop in self._loops:
            loop.start()
        run_kopf(self._registry(), self._client)
