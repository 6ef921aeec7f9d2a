"""Keeps the DaemonSet and the sidecars' settings as the PodthawConfig says."""

import threading
from typing import NamedTuple

import msgspec

from podthaw.api.config import CONFIG_NAME, SETTINGS_KEY, SETTINGS_NAME, ConfigSpec, Settings, config_of
from podthaw.api.kinds import CONFIG, CONFIG_MAP, DAEMON_SET, DEPLOYMENT, Kind
from podthaw.api.record import SIDECAR_LABELS, Json
from podthaw.kube.client import ApiError
from podthaw_operator.context import Context
from podthaw_operator.deploy import daemonset
from podthaw_operator.deploy.status import status_patch

OPERATOR_NAME = "podthaw-operator"
_RESTART_ANNOTATION = "kubectl.kubernetes.io/restartedAt"


class Pass(NamedTuple):
    status_patch: Json = {}
    problem: str | None = None  # why the API server refuses what the configuration asks for


class Deployer:
    """Called by kopf's handler and by the repair loop, one at a time."""

    def __init__(self, context: Context) -> None:
        self._context, self._client = context, context.client
        self._lock = threading.Lock()  # held for a whole pass, so that an older configuration never follows a newer
        self._written: tuple[Json, str, int] | None = None
        self.daemon_set_version: str | None = None

    def reconcile(self) -> Pass:
        """Reads the configuration afresh, and if this operator leads, makes the cluster follow it."""
        with self._lock:
            resource = self._client.get(CONFIG, CONFIG_NAME)
            self._context.configure(config := config_of(resource))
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
            return Pass(status_patch(resource, found, problem, self._context.degraded, self._client.now()), problem)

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
        found = self._client.get(DAEMON_SET, daemonset.NAME, self._client.home)
        # Settings first: a mode of Off or a smaller budget must arrive even if the DaemonSet is refused.
        sidecars = (found or {}).get("status", {}).get("desiredNumberScheduled") or len(self._context.nodes.values())
        needed = ConfigSpec(
            intervals=config.intervals,
            retention=config.retention,
            publishing=config.publishing,
            history=config.history,
            inspection=config.inspection,
            gpus=config.gpus,
            metrics=config.metrics,
        )
        self._context.sidecars = max(1, sidecars)
        self._write_settings(Settings(needed, max(1, sidecars)), metadata)
        spec = daemonset.daemon_set_spec(config, operator["spec"]["template"]["spec"])
        if found is None:
            document = DAEMON_SET.document({"name": daemonset.NAME, **metadata}, spec=spec)
            found = self._client.request("POST", DAEMON_SET.path(namespace=self._client.home), document)
        elif self._written != (spec, found["metadata"]["uid"], found["metadata"]["generation"]):
            # Replaced whole: an apply would keep what others have added, such as another container.
            restarted = found["spec"]["template"]["metadata"].get("annotations", {}).get(_RESTART_ANNOTATION)
            kept = {"annotations": {_RESTART_ANNOTATION: restarted}} if restarted else {}
            template = spec["template"] | {"metadata": spec["template"]["metadata"] | kept}
            found = self._replace(DAEMON_SET, found, metadata, spec=spec | {"template": template})
        self._written = spec, found["metadata"]["uid"], found["metadata"]["generation"]
        self.daemon_set_version = found["metadata"]["resourceVersion"]
        return found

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
        elif found.get("data") != data:
            self._replace(CONFIG_MAP, found, metadata, data=data)
