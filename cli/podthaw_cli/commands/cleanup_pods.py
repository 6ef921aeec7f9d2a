"""Runs `node_cleanup` in one short-lived pod on each node."""

import inspect
import time
from collections import deque
from typing import NamedTuple

from podthaw.api.kinds import POD
from podthaw.api.record import Json
from podthaw.errors import first_line
from podthaw.kube.client import ApiError, Client
from podthaw_cli.commands import node_cleanup

_LABEL, _VALUE = "app.kubernetes.io/component", "podthaw-cleanup"
_SELECTOR = f"{_LABEL}={_VALUE}"
_AT_ONCE = 100


class _Started(NamedTuple):
    node: str
    deadline: float


def _last_word(pod: Json) -> str:
    """Why the pod has failed, or has not started."""
    status = pod.get("status", {})
    states = [state for container in status.get("containerStatuses", ()) for state in container["state"].values()]
    words = (part.get("message") or part.get("reason") for part in (*states, status))
    return str(next(filter(None, words), "its kubelet has not started the pod")).strip().splitlines()[-1]


class CleanupPods:
    def __init__(self, client: Client, namespace: str, image: str, like: Json, folders: list[str]) -> None:
        """The pods take their pull secrets and priority from the pod spec `like`."""
        self._client, self._namespace = client, namespace
        container = {
            "name": "cleanup",
            "image": image,
            "imagePullPolicy": "IfNotPresent",
            "command": ["python3", "-c", inspect.getsource(node_cleanup), "/proc/1/root", *folders],
            "securityContext": {"privileged": True, "runAsUser": 0, "readOnlyRootFilesystem": True},
            # Over the runtime's own cgroup mount, which for a privileged container would reset the node's mount options.
            "volumeMounts": [{"name": "cgroup", "mountPath": "/sys/fs/cgroup"}],
            "terminationMessagePolicy": "FallbackToLogsOnError",
        }
        self._spec = {key: like[key] for key in ("imagePullSecrets", "priorityClassName") if key in like} | {
            "hostPID": True,
            "restartPolicy": "Never",
            "automountServiceAccountToken": False,
            "terminationGracePeriodSeconds": 0,
            "tolerations": [{"operator": "Exists"}],
            "containers": [container],
            "volumes": [{"name": "cgroup", "hostPath": {"path": "/sys/fs/cgroup", "type": "Directory"}}],
        }

    def create(self, node: str, dry_run: bool = False) -> str:
        metadata = {"generateName": "podthaw-cleanup-", "labels": {_LABEL: _VALUE}}
        pod = POD.document(metadata, spec=self._spec | {"nodeName": node})
        path = POD.path(namespace=self._namespace)
        return str(self._client.request("POST", path, pod, dryRun="All" if dry_run else None)["metadata"]["name"])

    def run(self, nodes: list[str], timeout: int) -> dict[str, str]:
        """Returns why it failed, by node."""
        try:
            return self._run(deque(nodes), timeout)
        finally:
            self._client.request("DELETE", POD.path(namespace=self._namespace), labelSelector=_SELECTOR)

    def _run(self, waiting: deque[str], timeout: int) -> dict[str, str]:
        started: dict[str, _Started] = {}  # by the pod's name
        failures: dict[str, str] = {}
        while waiting or started:
            while waiting and len(started) < _AT_ONCE:
                node = waiting.popleft()
                try:
                    started[self.create(node)] = _Started(node, time.monotonic() + timeout)
                except ApiError as error:
                    failures[node] = first_line(error)
            time.sleep(1)
            pods = {p["metadata"]["name"]: p for p in self._client.items(POD, self._namespace, labelSelector=_SELECTOR)}
            for name, (node, deadline) in list(started.items()):
                if (pod := pods.get(name)) is None:
                    failures[node] = "its pod was deleted before it had finished"
                    del started[name]
                    continue
                phase = pod["status"].get("phase")
                if phase == "Failed":
                    failures[node] = _last_word(pod)
                elif phase != "Succeeded":
                    if time.monotonic() < deadline:
                        continue
                    failures[node] = f"not done after {timeout} s: {_last_word(pod)}"
                del started[name]
                self._client.delete(POD, name, self._namespace, pod["metadata"]["uid"], grace=0)
        return failures
