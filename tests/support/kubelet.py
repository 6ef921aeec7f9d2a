"""Stands in for the kubelets under a control plane that runs Deployments, DaemonSets and Jobs.

The operator, the chart's Job and the pods of an uninstall really run, as processes. A sidecar's pod only reads Ready.
"""

import os
import subprocess
import sys
import threading
from contextlib import contextmanager, suppress

from podthaw.api.kinds import NODE, POD
from podthaw.kube.client import ApiError
from podthaw.kube.health import node_of_pod
from tests.support.control_plane import ControlPlane
from tests.support.kube import dig

CONTROLLERS = (
    "deployment-controller,replicaset-controller,daemonset-controller,job-controller,serviceaccount-controller"
)
MISSING_IMAGE = "example.test/missing:1"


class Kubelets:
    def __init__(self, plane):
        self.plane, self.kube = plane, plane.kube
        self.silent = set()  # nodes that start no pod
        self.ran = []  # the node and the container's name of each pod that was started
        self._seen, self._operators = set(), {}
        self._ended = threading.Event()
        self._thread = threading.Thread(target=self._play, daemon=True)
        self._thread.start()

    def add_node(self, name, ready=True, **labels):
        self.plane.add_node(name, ready)
        self.kube.merge(NODE, name, None, {"metadata": {"labels": {"kubernetes.io/os": "linux", **labels}}})
        (self.root(name) / "proc").mkdir(parents=True)

    def root(self, node):
        return self.plane.folder / "nodes" / node

    def _play(self):
        while not self._ended.wait(0.2):
            with suppress(ApiError):
                pods = {pod["metadata"]["uid"]: pod for pod in self.kube.items(POD)}
                for uid in self._operators.keys() - pods.keys():
                    self._operators.pop(uid).stop()
                    self.plane.free_the_lease()
                for uid, pod in pods.items():
                    if uid not in self._seen and node_of_pod(pod) not in self.silent:
                        self._start(pod)
                        self._seen.add(uid)

    def _start(self, pod):
        container = pod["spec"]["containers"][0]
        if container["image"] == MISSING_IMAGE:
            waiting = {"reason": "ImagePullBackOff", "message": f'Back-off pulling image "{MISSING_IMAGE}"'}
            return self._report(pod, "Pending", {"waiting": waiting})
        self.ran.append((node_of_pod(pod), container["name"]))
        if container["name"] in ("cleanup", "crds"):
            result = self._run_to_its_end(pod, container)
            ended = {"exitCode": result.returncode, "message": result.stderr}
            return self._report(pod, "Failed" if result.returncode else "Succeeded", {"terminated": ended})
        if container["name"] == "operator":
            self.plane.home = pod["metadata"]["namespace"]
            env = {variable["name"]: variable["value"] for variable in container.get("env", ()) if "value" in variable}
            self._operators[pod["metadata"]["uid"]] = self.plane.operator(env=env)
        return self._report(pod, "Running", {"running": {}})

    def _run_to_its_end(self, pod, container):
        _, *arguments = container["command"]
        command, env = [sys.executable], {"KUBECONFIG": os.devnull}
        if container["name"] == "cleanup":
            arguments[arguments.index("/proc/1/root")] = self.root(node_of_pod(pod))
            if os.geteuid():
                command = ["unshare", "--map-root-user", *command]  # for its chroot
        else:
            token = self.plane.token(pod["spec"]["serviceAccountName"], namespace=pod["metadata"]["namespace"])
            env["KUBECONFIG"] = str(self.plane.kubeconfig(token))
        return subprocess.run([*command, *arguments], env=os.environ | env, capture_output=True, text=True)

    def _report(self, pod, phase, state):
        container, is_ready = pod["spec"]["containers"][0], phase == "Running"
        status = {
            "phase": phase,
            "conditions": [{"type": "Ready", "status": str(is_ready)}],
            "containerStatuses": [{"name": container["name"], "state": state, "ready": is_ready}],
        }
        self.kube.merge(POD, f"{dig(pod, 'metadata.name')}/status", dig(pod, "metadata.namespace"), {"status": status})

    def restart_operators(self):
        for operator in self._operators.values():
            operator.stop()
            self.plane.free_the_lease()
            operator.start()
            operator.ready()

    def stop(self):
        self._ended.set()
        self._thread.join()
        for operator in self._operators.values():
            operator.stop()


@contextmanager
def cluster_that_runs_pods(folder):
    with ControlPlane(folder, controllers=CONTROLLERS) as plane:
        plane.start_controllers()
        kubelets = Kubelets(plane)
        try:
            yield kubelets
        finally:
            kubelets.stop()
