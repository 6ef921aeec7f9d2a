"""The operator's entry point, which wires kopf's handlers, the watches and the loops together.

kopf's `on.event` handlers never retry, and miss what vanishes during a relist. So they only wake loops, which also run
on a timer and read again what they need. Each loop has its own thread and backoff, and kopf has the main thread. Every
replica watches, and only the one that holds the Lease acts.
"""

import asyncio
import gc
import itertools
import logging
import socket
import ssl
import sys
import time
from collections.abc import Iterator
from typing import Any

import click
import kopf
from prometheus_client import disable_created_metrics, generate_latest

from podthaw.api.kinds import CONFIG_MAP, DAEMON_SET, DEPLOYMENT, INSPECTION, SIDECAR_NAME, STUCK_POD, Kind
from podthaw.api.record import NODE_LABEL, UNRESOLVED
from podthaw.kube.access import MetricsAccess
from podthaw.kube.client import Client
from podthaw.kube.watch import Backoff, Loop, WatchCache
from podthaw.memory import collect_regularly, refuse_huge_pages
from podthaw.program import configure_logging, run
from podthaw.serving import Endpoints, serve
from podthaw_operator import lease, metrics
from podthaw_operator.context import OperatorContext
from podthaw_operator.deploy import deployer
from podthaw_operator.deploy.deployer import Deployer
from podthaw_operator.endings import EndingRecords
from podthaw_operator.health import OperatorHealthCheck
from podthaw_operator.releases import status
from podthaw_operator.requests import HistoryRequests, reconcile_inspections
from podthaw_operator.stuck import retention
from podthaw_operator.stuck.opener import Opener
from podthaw_operator.stuck.queue import WorkQueue

_WATCH_SECONDS = 90
_HUNG_SECONDS = 900
# kopf's watch counts as dead once it has missed a change of the DaemonSet for this many passes, and for this long.
_MAX_MISSED_PASSES = 20
_MAX_MISSED_SECONDS = 600  # several of kopf's watch timeouts


class _EndlessBackoff:
    """Retry delays that never run out. kopf's watchers die when theirs do."""

    def __iter__(self) -> Iterator[float]:
        return itertools.chain((1, 1, 2, 3, 5), itertools.repeat(10))


def _kopf_settings() -> kopf.OperatorSettings:
    settings = kopf.OperatorSettings()
    settings.posting.enabled = False
    settings.scanning.disabled = True
    # In the status, and not in annotations, so that the operator needs no right to change its own configuration.
    settings.persistence.progress_storage = kopf.StatusProgressStorage()
    settings.persistence.diffbase_storage = kopf.StatusDiffBaseStorage()
    settings.networking.error_backoffs = _EndlessBackoff()
    settings.watching.server_timeout = _WATCH_SECONDS
    settings.watching.client_timeout = _WATCH_SECONDS + 10
    settings.watching.connect_timeout = 10
    settings.watching.chunk_size = 200
    settings.watching.label_selectors[STUCK_POD.api_version, STUCK_POD.plural] = UNRESOLVED
    settings.queueing.idle_timeout = 0.1
    return settings


def _run_kopf(registry: kopf.OperatorRegistry, client: Client) -> None:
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
    kopf.run(registry=registry, settings=_kopf_settings(), identity=identity, standalone=True, namespaces=[client.home])


class Operator:
    def __init__(self, client: Client) -> None:
        self._client = client
        self.context = context = OperatorContext(client, socket.gethostname())
        self._deployer = Deployer(context)
        self._queue = WorkQueue(context)
        self._repairing = Loop("Repairing the DaemonSet", self._repair, 30)
        self._inspecting = Loop("Tending inspections", lambda: reconcile_inspections(context), 30)
        self._expiring = Loop("Expiring StuckPods and PodReleases", self._expire, 30)
        self._ending_strays = Loop("Ending stray PodReleases", lambda: status.end_strays(context), 5)
        self._requests = HistoryRequests(context, self._stuck_namespaces)
        self._placements = self._requests.placements
        self._endings = EndingRecords(context)
        self._loops = [
            self._endings.loop,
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
        health = OperatorHealthCheck(context, self._backoffs, self._repairing.wake)
        self._loops.append(Loop("Checking podthaw's health", health.step, 2))
        self._watched_version: str | None = None  # the DaemonSet's resourceVersion in kopf's last event
        self._missed_at: list[float] = []  # when a repair found a version that kopf had not delivered
        context.on_pod = lambda uid: self._queue.reconsider(pod_uid=uid)
        context.on_pod_deleted = self._placements.pod_deleted
        context.on_node = lambda name: self._queue.reconsider(node=name)
        context.on_release = self._release_changed
        context.on_config = self._reconsider_all
        metrics.REGISTRY.register(
            metrics.OperatorCollector(lambda: context.leading, self._open_cases, lambda: context.problems)
        )

    def _expire(self) -> None:
        retention.delete_expired_stuck_pods(self.context)
        status.delete_expired_releases(self.context)

    def _release_changed(self, stuck_pod: str) -> None:
        self._queue.reconsider_one(stuck_pod)
        self._ending_strays.wake()

    def _backoffs(self) -> list[Backoff]:
        caches = [*self.context.caches, self._placements.cache, self._endings.cache]
        return [cache.backoff for cache in caches] + [loop.backoff for loop in self._loops]

    def _stuck_namespaces(self) -> dict[str, str | None]:
        return {r.spec.pod_uid: r.spec.namespace for r in self._queue.reconcilers() if r.spec}

    def _open_cases(self) -> list[metrics.OpenCase]:
        return [
            metrics.OpenCase(r.spec, *r.labels) for r in self._queue.reconcilers() if r.spec and r.labels and r.is_open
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
        missed = self.context.leading and self._deployer.daemon_set_version not in (None, self._watched_version)
        self._missed_at = [*self._missed_at[:_MAX_MISSED_PASSES], time.monotonic()] if missed else []

    def dead(self) -> str | None:
        """Why the liveness probe should fail, or None."""
        checks = self._missed_at
        if len(checks) > _MAX_MISSED_PASSES and checks[-1] - checks[0] > _MAX_MISSED_SECONDS:
            return "kopf's watch has stopped"
        return next((f"{loop.name} hangs" for loop in self._loops if loop.hung(_HUNG_SECONDS)), None)

    def _registry(self) -> kopf.OperatorRegistry:
        registry = kopf.OperatorRegistry()

        def on_event(kind: Kind) -> Any:
            return kopf.on.event(kind.api_version, kind.plural, id=kind.plural, registry=registry)

        async def deployed(name: str, meta: kopf.Meta, resource: kopf.Resource, **_: Any) -> None:
            if (resource.plural, name) == (DAEMON_SET.plural, SIDECAR_NAME):
                self._watched_version = meta["resourceVersion"]
                self._missed_at = []
            self._repairing.wake()

        async def stuck(event: kopf.RawEvent, **_: Any) -> None:
            self._queue.on_event(dict(event["object"]), deleted=event["type"] == "DELETED")

        deployer.register_config_handlers(registry, self.context, self._deployer, self._repairing.wake)
        for kind in (DAEMON_SET, DEPLOYMENT, CONFIG_MAP):
            on_event(kind)(deployed)
        on_event(STUCK_POD)(stuck)
        return registry

    def run(self) -> None:
        self.context.start(self._wake_all)
        # Inspections are not watched through kopf, which is confined to podthaw's namespace and would fetch whole results.
        unrouted = f"!{NODE_LABEL}"
        WatchCache(
            self._client, INSPECTION, lambda _: True, self._inspecting.wake, metadata_only=True, labelSelector=unrouted
        ).start()
        self._requests.cache.start()
        self._endings.cache.start()
        self._placements.cache.start(self._placements.relist_soon)
        for loop in self._loops:
            loop.start()
        _run_kopf(self._registry(), self._client)


@click.command()
@click.option("--listen", default=":9754", metavar="HOST:PORT", show_default=True, help="For /metrics and the probes.")
@click.option("--kubeconfig", metavar="FILE", help="Default: KUBECONFIG, or the pod's service account.")
@click.version_option(package_name="podthaw")
def command(listen: str, kubeconfig: str | None) -> None:
    """Deploy the sidecars, notice stuck pods, and decide what to do about them."""
    configure_logging()
    refuse_huge_pages()
    disable_created_metrics()  # type: ignore[no-untyped-call]
    operator = Operator(Client("podthaw-operator", kubeconfig))
    context = operator.context
    endpoints = Endpoints(
        metrics=lambda: generate_latest(metrics.REGISTRY),
        dead=operator.dead,
        unready=lambda: None if context.synced else "the cluster has not been listed yet",
        access=MetricsAccess(context.client, is_open=lambda: context.config.metrics.unauthenticated),
    )
    serve(listen, endpoints)
    collect_regularly()
    # kopf leaves cycles behind each event. Python clears old ones only when they number a quarter of what it tracks.
    gc.collect()  # finds nothing, but recounts what is tracked
    operator.run()


def main() -> None:
    sys.exit(run(command))
