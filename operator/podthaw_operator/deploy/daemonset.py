"""The sidecar DaemonSet that a configuration asks for."""

import msgspec

from podthaw.api.config import ConfigSpec
from podthaw.api.kinds import SIDECAR_NAME, VIRTUAL_NODE_LABELS, operator_container
from podthaw.api.record import (
    CPU_WEIGHT_VARIABLE,
    HISTORY_VARIABLE,
    HOME_VARIABLE,
    LOGS_VARIABLE,
    POD_UID_VARIABLE,
    SIDECAR_LABELS,
    SIDECAR_PORT,
    SIGNALS_VARIABLE,
    Json,
)

_HISTORY = "/var/lib/podthaw"
_RESOURCES = {"requests": {"cpu": "15m", "memory": "80Mi"}, "limits": {"memory": "384Mi"}}


def _probe(path: str, period: int, failures: int) -> Json:
    # Generous, since the sidecar is needed most on a node that is overloaded.
    return {
        "httpGet": {"path": path, "port": "metrics"},
        "periodSeconds": period,
        "timeoutSeconds": 10,
        "failureThreshold": failures,
    }


def _off_virtual_nodes() -> Json:
    """An affinity that avoids virtual nodes. The sidecar tolerates every taint, and its pod would stay Pending there."""
    expressions = [{"key": key, "operator": "NotIn", "values": [value]} for key, value in VIRTUAL_NODE_LABELS.items()]
    required = {"nodeSelectorTerms": [{"matchExpressions": expressions}]}
    return {"nodeAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": required}}


def daemon_set_spec(config: ConfigSpec, operator_pod: Json) -> Json:
    """What the configuration does not set is copied from the operator's own pod, so one image change moves both."""
    operator = operator_container(operator_pod)
    env: list[Json] = [
        {"name": "NODE_NAME", "valueFrom": {"fieldRef": {"fieldPath": "spec.nodeName"}}},
        {"name": HOME_VARIABLE, "valueFrom": {"fieldRef": {"fieldPath": "metadata.namespace"}}},
        {"name": HISTORY_VARIABLE, "value": _HISTORY},
        {"name": POD_UID_VARIABLE, "valueFrom": {"fieldRef": {"fieldPath": "metadata.uid"}}},
        {"name": CPU_WEIGHT_VARIABLE, "value": str(config.cpu_weight_millicores)},
    ]
    if not config.evidence.logs:
        # This setting is a variable, so that it also holds for a capture that is run in the sidecar's container.
        env.append({"name": LOGS_VARIABLE, "value": "off"})
    if not config.evidence.signals:
        env.append({"name": SIGNALS_VARIABLE, "value": "off"})
    container = {
        "name": "sidecar",
        "image": config.image or operator["image"],
        "imagePullPolicy": config.image_pull_policy or operator.get("imagePullPolicy"),
        "command": ["podthaw-sidecar"],
        "env": env,
        "ports": [{"name": "metrics", "containerPort": SIDECAR_PORT}],
        "resources": _RESOURCES if config.resources is None else config.resources,
        "securityContext": {"privileged": True, "runAsUser": 0, "readOnlyRootFilesystem": True},
        "startupProbe": _probe("/healthz", 2, 150),
        "livenessProbe": _probe("/healthz", 30, 5),
        "readinessProbe": _probe("/readyz", 30, 3),
        # The host's cgroups replace the runtime's own mount, which for a privileged container would reset the node's mount options.
        "volumeMounts": [
            {"name": "cgroup", "mountPath": "/sys/fs/cgroup"},
            {"name": "tmp", "mountPath": "/tmp"},
            {"name": "history", "mountPath": _HISTORY},
        ],
    }
    secrets = (
        operator_pod.get("imagePullSecrets", []) if config.image_pull_secrets is None else config.image_pull_secrets
    )
    pod = {
        "serviceAccountName": SIDECAR_NAME,
        "hostPID": True,
        "enableServiceLinks": False,
        "priorityClassName": config.priority_class_name,
        # It needs no clean shutdown, and this way a dead node cannot hold up uninstalling.
        "terminationGracePeriodSeconds": 0,
        "nodeSelector": {"kubernetes.io/os": "linux"} | (config.node_selector or {}),
        "affinity": _off_virtual_nodes(),
        "tolerations": [{"operator": "Exists"}] if config.tolerations is None else config.tolerations,
        "imagePullSecrets": secrets,
        "containers": [container],
        "volumes": [
            {"name": "cgroup", "hostPath": {"path": "/sys/fs/cgroup", "type": "Directory"}},
            {"name": "tmp", "emptyDir": {}},
            # Mounted even with the history off, so that the sidecar can delete the history.
            {"name": "history", "hostPath": {"path": config.history.path, "type": "DirectoryOrCreate"}},
        ],
    }
    return {
        "selector": {"matchLabels": SIDECAR_LABELS},
        "updateStrategy": {"type": "RollingUpdate", "rollingUpdate": {"maxUnavailable": "10%"}},
        "template": {"metadata": {"labels": SIDECAR_LABELS}, "spec": msgspec.to_builtins(pod)},
    }
