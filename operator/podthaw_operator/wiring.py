"""Wires kopf's watches of podthaw's own kinds to the loops that do the work.

Only `on.event` handlers are used: kopf's others write annotations and finalizers. They never retry and
miss what vanishes during a relist, so they only wake loops, which also run on a timer and read afresh.
"""

import asyncio
import itertools
import logging
import socket
import time
from collections.abc import Iterator
from typing import Any

import kopf

from podthaw.api.kinds import CONFIG, CONFIG_MAP, DAEMON_SET, DEPLOYMENT, INSPECTION, STUCK_POD, Kind
from podthaw.api.record import NAMESPACE, NODE_LABEL, UNRESOLVED
from podthaw.kube import lease
from podthaw.kube.client import Client
from podthaw.kube.loops import Loop
from podthaw.kube.mirror import Mirror
from podthaw_operator import daemonset, metrics, shelf
from podthaw_operator.context import Context
from podthaw_operator.deployer import Deployer
from podthaw_operator.docket import Docket
from podthaw_operator.inspections import tend_inspections
from podthaw_operator.opener import Opener

_HUNG_SECONDS = 900
_DEAF_SECONDS = 600  # several of kopf's watch timeouts
_WATCH_SECONDS = 90


class _Forever:
    """kopf's watchers die when their retries run out."""

    def __iter__(self) -> Iterator[float]:
        return itertools.chain((1, 1, 2, 3, 5), itertools.repeat(10))


class Operator:
    def __init__(self, client: Client) -> None:
        self._client = client
        self.context = context = Context(client, socket.gethostname())
        self._deployer, self._docket = Deployer(context), Docket(context)
        self._deploying = Loop("Reconciling the DaemonSet", self._deploy, 30)
        self._inspecting = Loop("Tending inspections", lambda: tend_inspections(context), 30)
        self._expiring = Loop("Expiring StuckPods", lambda: shelf.expire(context), 30)
        self._loops = [
            self._deploying,
            self._inspecting,
            self._expiring,
            self._docket.loop,
            Loop("Opening StuckPods", Opener(context, self._docket).step, 0.5),
            Loop("Renewing the lease", self._renew, lease.RENEW_SECONDS),
        ]
        self._heard_version: str | None = None
        self._deaf_checks: list[float] = []
        context.on_pod = lambda uid: self._docket.reconsider(pod_uid=uid)
        context.on_node = lambda name: self._docket.reconsider(node=name)
        context.on_config = self._wake_all
        metrics.REGISTRY.register(metrics.OperatorCollector(lambda: context.leading, self._open_cases))

    def _open_cases(self) -> list[tuple[str, ...]]:
        handlers = self._docket.handlers()
        return [(h.spec.namespace or "", *h.labels) for h in handlers if h.spec and h.labels and h.open]

    def _wake_all(self) -> None:
        self._docket.reconsider()
        for loop in (self._deploying, self._inspecting, self._expiring):
            loop.wake()

    def _renew(self) -> None:
        held = self.context.leadership.held
        self.context.leadership.renew()
        if not held and self.context.leadership.held:
            self._wake_all()

    def _deploy(self) -> None:
        self._deployer.step()
        # A watcher of kopf's can die while the process lives. Only passes that reached the API server count.
        deaf = self.context.leading and self._deployer.daemon_set_version not in (None, self._heard_version)
        self._deaf_checks = [*self._deaf_checks[:20], time.monotonic()] if deaf else []

    def dead(self) -> str | None:
        checks = self._deaf_checks
        if len(checks) > 20 and checks[-1] - checks[0] > _DEAF_SECONDS:
            return "kopf's watch has stopped"
        return next((f"{loop.name} hangs" for loop in self._loops if loop.hung(_HUNG_SECONDS)), None)

    def _registry(self) -> kopf.OperatorRegistry:
        registry, logins = kopf.OperatorRegistry(), itertools.count()

        def on_event(kind: Kind) -> Any:
            return kopf.on.event(kind.api_version, kind.plural, id=kind.plural, registry=registry)

        async def login(**_: Any) -> kopf.ConnectionInfo:
            # kopf gives up on credentials that it has seen fail, so each login differs, if only by its priority.
            attempt = next(logins)
            await asyncio.sleep(min(attempt, 3))
            return kopf.ConnectionInfo(**self._client.connection(), default_namespace=NAMESPACE, priority=attempt)

        async def deployed(name: str, meta: kopf.Meta, resource: kopf.Resource, **_: Any) -> None:
            if (resource.plural, name) == (DAEMON_SET.plural, daemonset.NAME):
                self._heard_version, self._deaf_checks = meta["resourceVersion"], []
            self._deploying.wake()

        async def stuck(event: kopf.RawEvent, **_: Any) -> None:
            self._docket.noticed(dict(event["object"]), deleted=event["type"] == "DELETED")

        kopf.on.login(registry=registry)(login)
        for kind in (CONFIG, DAEMON_SET, DEPLOYMENT, CONFIG_MAP):
            on_event(kind)(deployed)
        on_event(STUCK_POD)(stuck)
        return registry

    def run(self) -> None:
        logging.getLogger("kopf").setLevel(logging.WARNING)  # or it logs every event
        settings = kopf.OperatorSettings()
        settings.posting.enabled = False
        settings.scanning.disabled = True
        settings.networking.error_backoffs = _Forever()
        settings.watching.server_timeout = _WATCH_SECONDS
        settings.watching.client_timeout = _WATCH_SECONDS + 10
        settings.watching.connect_timeout = 10
        settings.watching.chunk_size = 200
        settings.watching.label_selectors[STUCK_POD.api_version, STUCK_POD.plural] = UNRESOLVED
        settings.queueing.idle_timeout = 0.1
        self.context.start(self._wake_all)
        # Not through kopf, which is confined to podthaw's namespace and would fetch whole results.
        unrouted = f"!{NODE_LABEL}"
        Mirror(
            self._client, INSPECTION, lambda _: True, self._inspecting.wake, metadata_only=True, labelSelector=unrouted
        ).start()
        for loop in self._loops:
            loop.start()
        # Left to itself, kopf asks for a user name, which the image's UID does not have.
        identity: Any = socket.gethostname()
        kopf.run(
            registry=self._registry(), settings=settings, identity=identity, standalone=True, namespaces=[NAMESPACE]
        )
