"""kopf's handlers for the PodthawConfig. It has no timer, daemon or deletion handler, since each adds a finalizer."""

from collections.abc import Callable
from typing import Any

import kopf

from podthaw.api.kinds import CONFIG
from podthaw.kube.client import ApiError
from podthaw_operator.context import Context
from podthaw_operator.deploy.deployer import Deployer

_LONGEST_RETRY_SECONDS = 60


def register(registry: kopf.OperatorRegistry, context: Context, deployer: Deployer, repair: Callable[[], None]) -> None:
    """`repair` wakes the loop that covers what these handlers cannot see."""
    kind = CONFIG.api_version, CONFIG.plural

    def leading(**_: Any) -> bool:
        return context.leading

    def deploy(patch: kopf.Patch, retry: int, **_: Any) -> None:
        try:
            status, problem = deployer.reconcile()
        except ApiError as error:
            status, problem = {}, str(error)
        patch.status.update(status)
        if problem:
            raise kopf.TemporaryError(problem, delay=min(_LONGEST_RETRY_SECONDS, 2 ** min(retry, 10)))

    async def changed(type: str | None, meta: kopf.Meta, status: kopf.Status, **_: Any) -> None:
        # kopf holds back even a new spec until a retry is due, and a mode of Off must not wait for that.
        retrying = bool(status.get("kopf", {}).get("progress"))
        new_spec = type != "DELETED" and status.get("observedGeneration") != meta.get("generation")
        if not (new_spec and leading() and not retrying):
            repair()

    for on in (kopf.on.create, kopf.on.update, kopf.on.resume):
        on(*kind, id="deploy", when=leading, registry=registry)(deploy)
    kopf.on.event(*kind, id="changed", registry=registry)(changed)
