"""Keeps the DaemonSet and the sidecars' settings as the PodthawConfig says, and reports on it."""

import msgspec

from podthaw.api.config import CONFIG_NAME, SETTINGS_KEY, SETTINGS_NAME, ConfigSpec, ConfigStatus, Settings, config_of
from podthaw.api.kinds import CONFIG, CONFIG_MAP, DAEMON_SET, DEPLOYMENT, Kind
from podthaw.api.record import NAMESPACE, SIDECAR_LABELS, Condition, Json, format_time, from_json, keep_transition_times
from podthaw.kube.client import ApiError
from podthaw_operator import daemonset
from podthaw_operator.context import Context

OPERATOR_NAME = "podthaw-operator"
_RESTART_ANNOTATION = "kubectl.kubernetes.io/restartedAt"


def _conditions(found: Json | None, problem: str | None) -> list[tuple[str, bool, str, str]]:
    status = (found or {}).get("status", {})
    desired, ready = status.get("desiredNumberScheduled", 0), status.get("numberReady", 0)
    observed = found is not None and status.get("observedGeneration") == found["metadata"]["generation"]
    rolling = not observed or status.get("updatedNumberScheduled", 0) < desired
    counts = f"{ready} of {desired} sidecars are ready."
    if problem:
        state = (False, "ReconcileFailed", problem)
    elif rolling or ready < desired:
        state = (False, "RollingOut" if rolling else "SidecarsNotReady", counts)
    else:
        state = (
            (True, "SidecarsReady", counts)
            if desired
            else (False, "NoNodes", "No node matches the selector and tolerations.")
        )
    return [
        ("Ready", *state),
        ("Progressing", rolling and not problem, "RollingOut" if rolling and not problem else "Settled", counts),
        (
            "Degraded",
            bool(problem),
            "ReconcileFailed" if problem else "Reconciled",
            problem or "The DaemonSet is as configured.",
        ),
    ]


class Deployer:
    def __init__(self, context: Context) -> None:
        self._context, self._client = context, context.client
        self._written: tuple[Json, str, int] | None = None
        self.daemon_set_version: str | None = None

    def step(self) -> None:
        resource = self._client.get(CONFIG, CONFIG_NAME)
        self._context.configure(config := config_of(resource))
        if not self._context.leading:
            return
        found, problem = None, None
        try:
            found = self._reconcile(config)
        except ApiError as error:
            if error.status == 409 or not error.about_one_object or resource is None:
                raise
            problem = str(error)
        if resource:
            self._report(resource, found, problem)

    def _reconcile(self, config: ConfigSpec) -> Json:
        operator = self._client.request("GET", DEPLOYMENT.path(OPERATOR_NAME, NAMESPACE))
        metadata = {
            "namespace": NAMESPACE,
            "labels": SIDECAR_LABELS,
            "ownerReferences": [DEPLOYMENT.reference(OPERATOR_NAME, operator["metadata"]["uid"])],
        }
        found = self._client.get(DAEMON_SET, daemonset.NAME, NAMESPACE)
        # Settings first: a mode of Off or a smaller budget must arrive even if the DaemonSet is refused.
        sidecars = (found or {}).get("status", {}).get("desiredNumberScheduled") or len(self._context.nodes.values())
        needed = ConfigSpec(intervals=config.intervals, retention=config.retention, publishing=config.publishing)
        self._write_settings(Settings(needed, max(1, sidecars)), metadata)
        spec = daemonset.daemon_set_spec(config, operator["spec"]["template"]["spec"])
        if found is None:
            document = DAEMON_SET.document({"name": daemonset.NAME, **metadata}, spec=spec)
            found = self._client.request("POST", DAEMON_SET.path(namespace=NAMESPACE), document)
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
        found = self._client.get(CONFIG_MAP, SETTINGS_NAME, NAMESPACE)
        if found is None:
            self._client.create(CONFIG_MAP, CONFIG_MAP.document({"name": SETTINGS_NAME, **metadata}, data=data))
        elif found.get("data") != data:
            self._replace(CONFIG_MAP, found, metadata, data=data)

    def _report(self, resource: Json, found: Json | None, problem: str | None) -> None:
        old, generation = from_json(resource.get("status", {}), ConfigStatus), resource["metadata"]["generation"]
        now, counts = format_time(self._client.now()), (found or {}).get("status", {})
        conditions = [
            Condition(kind, str(true), reason, message, now, generation)
            for kind, true, reason, message in _conditions(found, problem)
        ]
        status = ConfigStatus(
            generation,
            counts.get("desiredNumberScheduled"),
            counts.get("numberReady"),
            keep_transition_times(conditions, old.conditions),
        )
        if status != old:
            self._client.apply(CONFIG, CONFIG.document({"name": CONFIG_NAME}, status=status), "status")
