"""The Job of a visit. It is a Job, and not a bare pod, because the cluster deletes a finished Job by itself."""

import inspect
from typing import NamedTuple

from podthaw.api.kinds import JOB, POD
from podthaw.api.record import POD_UID_VARIABLE, Json
from podthaw_cli.visit import lifeline

NAME_PREFIX = "podthaw-visit-"
LABELS = {"app.kubernetes.io/component": "podthaw-visit"}
CONTAINER = "visit"
# Not the namespace that was asked about: whoever may exec in the pod's namespace can be root on the node through it.
DEFAULT_NAMESPACE = "kube-system"
CRITICAL = "system-node-critical"

_NAME_LABEL = "podthaw.dev/visit"
_NO_MESH_LABELS = {
    "sidecar.istio.io/inject": "false",
    "istio.io/dataplane-mode": "none",
    "kuma.io/sidecar-injection": "disabled",
}
_NO_MESH_ANNOTATIONS = {
    "linkerd.io/inject": "disabled",
    "consul.hashicorp.com/connect-inject": "false",
    "appmesh.k8s.aws/sidecarInjectorWebhook": "disabled",
    "openservicemesh.io/sidecar-injection": "disabled",
}


def lifeline_command(role: str) -> list[str]:
    return ["python3", "-I", "-S", "-c", inspect.getsource(lifeline), role, "/dev/shm/podthaw-visit"]


class VisitJob(NamedTuple):
    name: str
    namespace: str
    node: str
    image: str
    deadline_seconds: int
    resources: Json | None = None
    priority_class: str | None = None

    @property
    def selector(self) -> str:
        """Finds its pod."""
        return f"{_NAME_LABEL}={self.name}"

    def _template(self) -> Json:
        container = {
            "name": CONTAINER,
            "image": self.image,
            "imagePullPolicy": "IfNotPresent",
            "command": lifeline_command("hold"),
            "env": [{"name": POD_UID_VARIABLE, "valueFrom": {"fieldRef": {"fieldPath": "metadata.uid"}}}],
            "resources": self.resources,
            "securityContext": {"privileged": True, "runAsUser": 0, "readOnlyRootFilesystem": True},
            # Over the runtime's own cgroup mount, which for a privileged container would reset the node's mount options.
            "volumeMounts": [
                {"name": "cgroup", "mountPath": "/sys/fs/cgroup", "readOnly": True, "recursiveReadOnly": "IfPossible"}
            ],
            "terminationMessagePolicy": "FallbackToLogsOnError",
        }
        spec = {
            "nodeName": self.node,  # past the scheduler, which could preempt a pod for it
            # The node's files are read under /proc/1/root. A mount of / would copy every pod's volumes and keep them busy.
            "hostPID": True,
            "restartPolicy": "Never",
            "automountServiceAccountToken": False,
            "enableServiceLinks": False,
            "activeDeadlineSeconds": self.deadline_seconds,  # the kubelet enforces this one, also with no API server
            "terminationGracePeriodSeconds": 1,  # 0 would make each deletion a forced one
            "priorityClassName": self.priority_class,
            "tolerations": [{"operator": "Exists"}],
            "containers": [container],
            "volumes": [{"name": "cgroup", "hostPath": {"path": "/sys/fs/cgroup", "type": "Directory"}}],
        }
        labels = LABELS | _NO_MESH_LABELS | {_NAME_LABEL: self.name}
        return {"metadata": {"labels": labels, "annotations": _NO_MESH_ANNOTATIONS}, "spec": spec}

    def document(self) -> Json:
        spec = {
            "backoffLimit": 0,
            "activeDeadlineSeconds": self.deadline_seconds,
            "ttlSecondsAfterFinished": 0,
            "template": self._template(),
        }
        return JOB.document({"name": self.name, "namespace": self.namespace, "labels": LABELS}, spec=spec)

    def pod_document(self) -> Json:
        """The pod that the Job controller will create, for a dry run."""
        template = self._template()
        return POD.document(template["metadata"] | {"name": self.name}, spec=template["spec"])
