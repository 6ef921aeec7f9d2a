"""Makes the sidecars' DaemonSet and settings follow the PodthawConfig, and writes that object's status.

`Deployer.reconcile` does one whole pass, from a fresh read. Two things call it. kopf's handlers do when the
PodthawConfig changes. The repair loop does for all that kopf cannot see: drift, the sidecars' readiness, a new leader,
and a cluster with no PodthawConfig. There is no kopf timer, daemon or deletion handler, since each adds a finalizer.
"""

import math
import os
import threading
from collections.abc import Callable
from typing import Any, NamedTuple

import kopf
import msgspec

from podthaw.api.config import (
    CONFIG_NAME,
    SETTINGS_KEY,
    SETTINGS_NAME,
    ConfigSpec,
    ConfigStatus,
    Mode,
    Remediation,
    Settings,
    config_of,
)
from podthaw.api.kinds import (
    CONFIG,
    CONFIG_MAP,
    CRD,
    DAEMON_SET,
    DEFAULT_MODE_VARIABLE,
    DEPLOYMENT,
    NAMESPACES,
    OPERATOR_NAME,
    SIDECAR_NAME,
    Kind,
    has_old_pods,
    is_rolled_out,
)
from podthaw.api.record import SIDECAR_LABELS, Condition, Json, format_time, from_json, keep_transition_times, to_json
from podthaw.errors import UnusableInput
from podthaw.kube.client import ApiError
from podthaw_operator.context import OperatorContext
from podthaw_operator.deploy import daemonset

_OWN_STATUS_FIELDS = ("observedGeneration", "mode", "desiredSidecars", "readySidecars", "conditions")  # not kopf's
_RESTART_ANNOTATION = "kubectl.kubernetes.io/restartedAt"
_MAX_RETRY_SECONDS = 60


def _conditions(daemon_set: Json | None, problem: str | None, degraded: str | None) -> dict[str, tuple[bool, str, str]]:
    """For each type of condition: whether it is true, its reason and its message."""
    status = (daemon_set or {}).get("status", {})
    desired, ready = status.get("desiredNumberScheduled", 0), status.get("numberReady", 0)
    observed = daemon_set is not None and status.get("observedGeneration") == daemon_set["metadata"]["generation"]
    rolling = not problem and (not observed or status.get("updatedNumberScheduled", 0) < desired)
    counts = f"{ready} of {desired} sidecars are ready"
    if problem:
        readiness = (False, "ReconcileFailed", problem)
    elif rolling:
        readiness = (False, "RollingOut", f"{counts}.")
    elif ready < desired:
        readiness = (False, "SidecarsNotReady", f"{counts}.")
    elif not desired:
        readiness = (False, "NoNodes", "No node matches the selector and tolerations.")
    elif degraded:
        readiness = (True, "SidecarsReady", f"{counts}, but podthaw is degraded: run podthaw status.")
    else:
        readiness = (True, "SidecarsReady", f"{counts}.")
    if problem:
        health = (True, "ReconcileFailed", problem)
    elif degraded:
        health = (True, "Unhealthy", degraded)
    else:
        health = (False, "Reconciled", "The DaemonSet is as configured.")
    return {
        "Ready": readiness,
        "Progressing": (rolling, "RollingOut" if rolling else "Settled", f"{counts}."),
        "Degraded": health,
    }


def _status_patch(
    config: Json, mode: str, daemon_set: Json | None, problem: str | None, degraded: str | None, now: float
) -> Json:
    """A merge patch of the status, which is empty if nothing has changed."""
    written = config.get("status", {})
    generation = config["metadata"]["generation"]
    counts = (daemon_set or {}).get("status", {})
    conditions = [
        Condition(kind, str(is_true), reason, message, format_time(now), generation)
        for kind, (is_true, reason, message) in _conditions(daemon_set, problem, degraded).items()
    ]
    conditions = keep_transition_times(conditions, from_json(written, ConfigStatus).conditions)
    status = to_json(
        ConfigStatus(generation, mode, counts.get("desiredNumberScheduled"), counts.get("numberReady"), conditions)
    )
    # An older CRD has no `mode` and drops it. That must not count as a change, or the status is written for ever.
    unchanged = all(
        status.get(key) == written.get(key) for key in _OWN_STATUS_FIELDS if key != "mode" or "mode" in written
    )
    return {} if unchanged else {key: status.get(key) for key in _OWN_STATUS_FIELDS}


class DeployResult(NamedTuple):
    status_patch: Json = {}
    problem: str | None = None  # why the API server refuses what the configuration asks for


def _default_mode() -> Mode:
    given = os.environ.get(DEFAULT_MODE_VARIABLE, "Safe")
    try:
        mode: Mode = msgspec.convert(given, Mode)
    except msgspec.ValidationError:
        raise UnusableInput(f"{DEFAULT_MODE_VARIABLE} is Off, DryRun or Safe, not {given!r}") from None
    return mode


class Deployer:
    """Called by kopf's handler and by the repair loop, one at a time."""

    def __init__(self, context: OperatorContext) -> None:
        self._context = context
        self._client = context.client
        self._lock = threading.Lock()  # held for a whole pass, so that an older configuration never follows a newer
        self._written: tuple[Json, str, int] | None = None  # the DaemonSet's last spec, UID and generation
        self._default_mode = _default_mode()
        self._has_config = False
        self._followed: Json | None = None  # the pod spec from which the sidecars take their image
        self.daemon_set_version: str | None = None

    def reconcile(self) -> DeployResult:
        """Reads the configuration afresh, and if this operator leads, makes the cluster follow it."""
        with self._lock:
            resource = self._client.get(CONFIG, CONFIG_NAME)
            if resource is None and self._has_config and self._is_being_uninstalled():
                return (
                    DeployResult()
                )  # the defaults would turn remediation and the history back on for its last seconds
            self._has_config = resource is not None
            config = config_of(resource, self._default_mode)
            self._context.configure(config)
            if not self._context.leading:
                return DeployResult()
            found = None
            problem = None
            try:
                found = self._deploy(config)
            except ApiError as error:
                if error.status == 409 or not error.about_one_object or resource is None:
                    raise
                problem = str(error)
            self._context.deploy_problem = problem
            if resource is None:
                return DeployResult()
            mode = config.remediation.mode
            degraded = self._context.degraded
            return DeployResult(_status_patch(resource, mode, found, problem, degraded, self._client.now()), problem)

    def _is_being_uninstalled(self) -> bool:
        client = self._client
        parts = (
            (NAMESPACES, client.home, None),
            (DEPLOYMENT, OPERATOR_NAME, client.home),
            (CRD, CONFIG.crd_name, None),
        )
        found = (client.get(*part) for part in parts)
        return any(document is None or "deletionTimestamp" in document["metadata"] for document in found)

    def repair(self) -> None:
        """Do one pass outside kopf, and write the status."""
        if patch := self.reconcile().status_patch:
            self._client.merge(CONFIG, f"{CONFIG_NAME}/status", None, {"status": patch})

    def _deploy(self, config: ConfigSpec) -> Json:
        operator = self._client.request("GET", DEPLOYMENT.path(OPERATOR_NAME, self._client.home))
        metadata = {
            "namespace": self._client.home,
            "labels": SIDECAR_LABELS,
            "ownerReferences": [DEPLOYMENT.reference(OPERATOR_NAME, operator["metadata"]["uid"])],
        }
        found = self._client.get(DAEMON_SET, SIDECAR_NAME, self._client.home)
        # Settings first: a mode of Off or a smaller budget must arrive even if the DaemonSet is refused.
        sidecars = (found or {}).get("status", {}).get("desiredNumberScheduled") or len(self._context.nodes.values())
        sidecar_config = ConfigSpec(
            intervals=config.intervals,
            retention=config.retention,
            publishing=config.publishing,
            remediation=Remediation(mode=config.remediation.mode),
            history=config.history,
            inspection=config.inspection,
            gpus=config.gpus,
            metrics=config.metrics,
        )
        self._context.sidecars = max(1, sidecars)
        self._write_settings(Settings(sidecar_config, max(1, sidecars)), metadata)
        spec = daemonset.daemon_set_spec(config, self._pod_to_follow(operator, found))
        if found is None:
            document = DAEMON_SET.document({"name": SIDECAR_NAME, **metadata}, spec=spec)
            found = self._client.request("POST", DAEMON_SET.path(namespace=self._client.home), document)
        elif self._was_refused or self._written != (spec, found["metadata"]["uid"], found["metadata"]["generation"]):
            # Replaced whole: an apply would keep what others have added, such as another container.
            restarted = found["spec"]["template"]["metadata"].get("annotations", {}).get(_RESTART_ANNOTATION)
            annotations = {"annotations": {_RESTART_ANNOTATION: restarted}} if restarted else {}
            template = spec["template"] | {"metadata": spec["template"]["metadata"] | annotations}
            found = self._replace(DAEMON_SET, found, metadata, spec=spec | {"template": template})
        self._written = spec, found["metadata"]["uid"], found["metadata"]["generation"]
        self.daemon_set_version = found["metadata"]["resourceVersion"]
        return found

    def _pod_to_follow(self, operator: Json, daemon_set: Json | None) -> Json:
        """The sidecars take a new image only once an operator runs on it, so that one which cannot start breaks none."""
        if is_rolled_out(operator):
            self._followed = operator["spec"]["template"]["spec"]
        elif self._followed is None:
            # This may be the old operator, restarted while the new one's pod is stuck.
            source = daemon_set if daemon_set and has_old_pods(operator) else operator
            self._followed = source["spec"]["template"]["spec"]
        return self._followed

    @property
    def _was_refused(self) -> bool:
        """True if the last pass was refused. Only an accepted write clears that, so one is made even if nothing differs."""
        return self._context.deploy_problem is not None

    def _replace(self, kind: Kind, found: Json, metadata: Json, **parts: Json) -> Json:
        labels = found["metadata"].get("labels", {}) | metadata["labels"]
        return self._client.replace(kind, kind.document(found["metadata"] | metadata | {"labels": labels}, **parts))

    def _write_settings(self, settings: Settings, metadata: Json) -> None:
        # Rounded up to two significant digits, so that each new node does not notify every sidecar.
        step = 10 ** max(0, len(str(settings.sidecars)) - 2)
        settings.sidecars = math.ceil(settings.sidecars / step) * step
        data = {SETTINGS_KEY: msgspec.json.encode(settings).decode()}
        found = self._client.get(CONFIG_MAP, SETTINGS_NAME, self._client.home)
        if found is None:
            self._client.create(CONFIG_MAP, CONFIG_MAP.document({"name": SETTINGS_NAME, **metadata}, data=data))
        elif self._was_refused or found.get("data") != data:
            self._replace(CONFIG_MAP, found, metadata, data=data)


def register_config_handlers(
    registry: kopf.OperatorRegistry, context: OperatorContext, deployer: Deployer, repair: Callable[[], None]
) -> None:
    """Register kopf's handlers for the PodthawConfig. `repair` wakes the repair loop."""
    kind = CONFIG.api_version, CONFIG.plural

    def leading(**_: Any) -> bool:
        return context.leading

    def deploy(patch: kopf.Patch, retry: int, **_: Any) -> None:
        try:
            status, problem = deployer.reconcile()
        except ApiError as error:
            status = {}
            problem = str(error)
        patch.status.update(status)
        if problem:
            raise kopf.TemporaryError(problem, delay=min(_MAX_RETRY_SECONDS, 2 ** min(retry, 10)))

    async def changed(type: str | None, meta: kopf.Meta, status: kopf.Status, **_: Any) -> None:
        # kopf holds back even a new spec until a retry is due, and a mode of Off must not wait for that.
        retrying = bool(status.get("kopf", {}).get("progress"))
        new_spec = type != "DELETED" and status.get("observedGeneration") != meta.get("generation")
        handled_by_kopf = new_spec and leading() and not retrying
        if not handled_by_kopf:
            repair()

    for on in (kopf.on.create, kopf.on.update, kopf.on.resume):
        on(*kind, id="deploy", when=leading, registry=registry)(deploy)
    kopf.on.event(*kind, id="changed", registry=registry)(changed)
