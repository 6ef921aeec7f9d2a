"""MERGED"""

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
from podthaw_operator.context import Context
from podthaw_operator.deploy import daemonset

# MERGED: The status of the PodthawConfig.

_OURS = ("observedGeneration", "mode", "desiredSidecars", "readySidecars", "conditions")  # the rest is kopf's


def _conditions(daemon_set: Json | None, problem: str | None, degraded: str | None) -> dict[str, tuple[bool, str, str]]:
    """By type: whether it is true, its reason and its message."""
    status = (daemon_set or {}).get("status", {})
    desired, ready = status.get("desiredNumberScheduled", 0), status.get("numberReady", 0)
    observed = daemon_set is not None and status.get("observedGeneration") == daemon_set["metadata"]["generation"]
    rolling = not problem and (not observed or status.get("updatedNumberScheduled", 0) < desired)
    counts = f"{ready} of {desired} sidecars are ready."
    if problem:
        readiness = (False, "ReconcileFailed", problem)
    elif rolling or ready < desired:
        readiness = (False, "RollingOut" if rolling else "SidecarsNotReady", counts)
    elif desired:
        readiness = (
            True,
            "SidecarsReady",
            f"{counts[:-1]}, but podthaw is degraded: run podthaw status." if degraded else counts,
        )
    else:
        readiness = (False, "NoNodes", "No node matches the selector and tolerations.")
    if problem or degraded:
        health = (True, "ReconcileFailed" if problem else "Unhealthy", problem or degraded or "")
    else:
        health = (False, "Reconciled", "The DaemonSet is as configured.")
    return {
        "Ready": readiness,
        "Progressing": (rolling, "RollingOut" if rolling else "Settled", counts),
        "Degraded": health,
    }


def status_patch(
    config: Json, mode: str, daemon_set: Json | None, problem: str | None, degraded: str | None, now: float
) -> Json:
    """A merge patch of the status, which is empty if nothing has changed."""
    written, generation = config.get("status", {}), config["metadata"]["generation"]
    counts = (daemon_set or {}).get("status", {})
    conditions = [
        Condition(kind, str(true), reason, message, format_time(now), generation)
        for kind, (true, reason, message) in _conditions(daemon_set, problem, degraded).items()
    ]
    conditions = keep_transition_times(conditions, from_json(written, ConfigStatus).conditions)
    status = to_json(
        ConfigStatus(generation, mode, counts.get("desiredNumberScheduled"), counts.get("numberReady"), conditions)
    )
    # A CRD from before `mode` drops it, and writing it again and again would not help.
    unchanged = all(status.get(key) == written.get(key) for key in _OURS if key != "mode" or "mode" in written)
    return {} if unchanged else {key: status.get(key) for key in _OURS}


# MERGED: Keeps the DaemonSet and the sidecars' settings as the PodthawConfig says.

_RESTART_ANNOTATION = "kubectl.kubernetes.io/restartedAt"


class Pass(NamedTuple):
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

    def __init__(self, context: Context) -> None:
        self._context, self._client = context, context.client
        self._lock = threading.Lock()  # held for a whole pass, so that an older configuration never follows a newer
        self._written: tuple[Json, str, int] | None = None
        self._default_mode = _default_mode()
        self._has_config = False
        self._followed: Json | None = None
        self.daemon_set_version: str | None = None

    def reconcile(self) -> Pass:
        """Reads the configuration afresh, and if this operator leads, makes the cluster follow it."""
        with self._lock:
            resource = self._client.get(CONFIG, CONFIG_NAME)
            if resource is None and self._has_config and self._is_being_uninstalled():
                return Pass()  # the defaults would turn remediation and the history back on for its last seconds
            self._has_config = resource is not None
            self._context.configure(config := config_of(resource, self._default_mode))
            if not self._context.leading:
                return Pass()
            found, problem = None, None
            try:
                found = self._deploy(config)
            except ApiError as error:
                if error.status == 409 or not error.about_one_object or resource is None:
                    raise
                problem = str(error)
            self._context.deploy_problem = problem
            if resource is None:
                return Pass()
            mode, degraded = config.remediation.mode, self._context.degraded
            return Pass(status_patch(resource, mode, found, problem, degraded, self._client.now()), problem)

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
        """For what changes no PodthawConfig: drift, the sidecars' readiness, a new leader, and having none."""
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
        needed = ConfigSpec(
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
        self._write_settings(Settings(needed, max(1, sidecars)), metadata)
        spec = daemonset.daemon_set_spec(config, self._pod_to_follow(operator, found))
        if found is None:
            document = DAEMON_SET.document({"name": SIDECAR_NAME, **metadata}, spec=spec)
            found = self._client.request("POST", DAEMON_SET.path(namespace=self._client.home), document)
        elif self._was_refused or self._written != (spec, found["metadata"]["uid"], found["metadata"]["generation"]):
            # Replaced whole: an apply would keep what others have added, such as another container.
            restarted = found["spec"]["template"]["metadata"].get("annotations", {}).get(_RESTART_ANNOTATION)
            kept = {"annotations": {_RESTART_ANNOTATION: restarted}} if restarted else {}
            template = spec["template"] | {"metadata": spec["template"]["metadata"] | kept}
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
        """Only an accepted write clears a refusal, so one is made even if the configuration is back as it was."""
        return self._context.deploy_problem is not None

    def _replace(self, kind: Kind, found: Json, metadata: Json, **parts: Json) -> Json:
        labels = found["metadata"].get("labels", {}) | metadata["labels"]
        return self._client.replace(kind, kind.document(found["metadata"] | metadata | {"labels": labels}, **parts))

    def _write_settings(self, settings: Settings, metadata: Json) -> None:
        # Rounded up to two digits, so that each new node does not notify every sidecar.
        step = 10 ** max(0, len(str(settings.sidecars)) - 2)
        settings.sidecars = -(-settings.sidecars // step) * step
        data = {SETTINGS_KEY: msgspec.json.encode(settings).decode()}
        found = self._client.get(CONFIG_MAP, SETTINGS_NAME, self._client.home)
        if found is None:
            self._client.create(CONFIG_MAP, CONFIG_MAP.document({"name": SETTINGS_NAME, **metadata}, data=data))
        elif self._was_refused or found.get("data") != data:
            self._replace(CONFIG_MAP, found, metadata, data=data)


# MERGED: kopf's handlers for the PodthawConfig. It has no timer, daemon or deletion handler, since each adds a finalizer.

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
