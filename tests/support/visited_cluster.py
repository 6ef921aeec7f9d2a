"""Stands in for a kubelet and for `kubectl exec` under a real API server and the real Job controller.

A visit's container and what is exec'd in it really run, as processes, with the lifeline's waits cut short. Run as a
program, this module is either that kubectl or a client that visits nodes.
"""

import re
import signal
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress

from podthaw.api.kinds import EVENT, NODE, POD
from podthaw.kube.client import ApiError
from tests.support.control_plane import ControlPlane
from tests.support.kube import TOP

ALLOCATABLE = {"cpu": "2", "memory": "4Gi", "pods": "20"}


def _on_this_machine(command, fifo):
    script = re.sub(r"(?m)^(EXEC_WAIT|SILENCE)_SECONDS = \d+", r"\1_SECONDS = 4", command[4])
    return [sys.executable, *command[1:4], script, command[5], str(fifo), *command[7:]]


class Kubelet:
    def __init__(self, plane):
        self.plane, self.kube = plane, plane.kube
        self.statuses = {}  # by node: what it reports of a pod, in place of running it
        self.events = {}  # by node: the reason and the message of an Event on each of its pods
        self.dead = set()  # nodes that confirm no deletion
        self.pods = {}  # by node: the last one that it was given
        self.containers = {}  # by the pod's name
        self.bin = plane.folder / "bin"
        self.bin.mkdir()
        script = f'#!/bin/sh\ncd {TOP}; exec {sys.executable} -m {__name__} kubectl {plane.folder} "$@"\n'
        (self.bin / "kubectl").write_text(script)
        (self.bin / "kubectl").chmod(0o755)
        self._ended = threading.Event()
        self._thread = threading.Thread(target=self._play, daemon=True)
        self._thread.start()

    def add_node(self, name, conditions=None, labels=None, **allocatable):
        self.kube.apply(NODE, NODE.document({"name": name, "labels": labels or {}}))
        status = {
            "conditions": [
                {"type": key, "status": value} for key, value in ({"Ready": "True"} | (conditions or {})).items()
            ],
            "allocatable": ALLOCATABLE | allocatable,
        }
        self.kube.apply(NODE, NODE.document({"name": name}, status=status), "status")
        return name

    def _play(self):
        while not self._ended.wait(0.1):
            for pod in self.kube.items(POD, labelSelector="podthaw.dev/visit"):
                with suppress(ApiError):
                    self._sync(pod)

    def _report(self, pod, status):
        self.kube.merge(POD, f"{pod['metadata']['name']}/status", pod["metadata"]["namespace"], {"status": status})

    def _sync(self, pod):
        name, node = pod["metadata"]["name"], pod["spec"]["nodeName"]
        container = self.containers.get(name)
        if pod["metadata"].get("deletionTimestamp"):
            if node not in self.dead:
                if container:
                    container.kill()
                    container.wait()
                self.kube.delete_pod(pod, grace=0)
        elif name not in self.containers:
            self.pods[node], self.containers[name] = pod, None
            if node in self.events:
                about = POD.reference(name, pod["metadata"]["uid"]) | {"namespace": pod["metadata"]["namespace"]}
                event = EVENT.document({"name": name, "namespace": about["namespace"]}, involvedObject=about)
                self.kube.create(EVENT, event | self.events[node])
            if node not in self.statuses:
                command = _on_this_machine(pod["spec"]["containers"][0]["command"], self.plane.folder / name)
                self.containers[name] = subprocess.Popen(command)
            self._report(pod, self.statuses.get(node, status_with("Running", running={})))
        elif container and container.poll() is not None and pod["status"]["phase"] == "Running":
            self._report(pod, status_with("Succeeded", terminated={"exitCode": container.returncode}))

    def stop(self):
        self._ended.set()
        self._thread.join()
        for container in filter(None, self.containers.values()):
            container.kill()
            container.wait()


def status_with(phase, **state):
    return {"phase": phase, "containerStatuses": [{"name": "visit", "state": state}]}


@contextmanager
def visited_cluster(folder):
    with ControlPlane(folder, controllers="job-controller,ttl-after-finished-controller") as plane:
        plane.start_controllers()
        kubelet = Kubelet(plane)
        try:
            yield kubelet
        finally:
            kubelet.stop()


def _kubectl(folder, *arguments):
    """Like the real one, it is not the command's parent to kill: the command only sees its stdin end."""
    command = _on_this_machine(
        arguments[arguments.index("--") + 1 :], f"{folder}/{arguments[arguments.index('-c') - 1]}"
    )
    sys.exit(subprocess.run(command, start_new_session=True).returncode)


def _client(kubeconfig, namespace, script, *nodes):
    import click

    from podthaw.program import run
    from podthaw_cli.backends.cluster import Cluster
    from podthaw_cli.scope import Scope
    from podthaw_cli.visit.collector import Call
    from podthaw_cli.visit.interrupts import deferred_interrupts
    from podthaw_cli.visit.pod import run_on_node

    scope = Scope(kubeconfig, visit_namespace=namespace)

    def visit(node):
        return run_on_node(
            Cluster(scope), scope, node, Call([sys.executable, "-c", script], bytes(range(256)) * 4096, 60)
        )

    def visit_all():
        if len(nodes) == 1:
            sys.stdout.buffer.write(visit(nodes[0]))
            return
        with deferred_interrupts(), ThreadPoolExecutor() as pool:
            list(pool.map(visit, nodes))

    sys.argv[1:] = []
    sys.exit(run(click.Command("visit", callback=visit_all), "podthaw"))


if __name__ == "__main__":
    signal.signal(signal.SIGINT, signal.default_int_handler)  # a shell's background job inherits that it is ignored
    {"kubectl": _kubectl, "client": _client}[sys.argv[1]](*sys.argv[2:])
