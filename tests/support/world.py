"""The real operator and sidecar, under their shipped RBAC, against a real API server.

A node's cgroups are plain files here, and its processes are real ones. A thread stands in for the kernel's
bookkeeping and for the kubelet; tests/node has the real ones.
"""

import itertools
import subprocess
import sys
import threading
from contextlib import suppress
from datetime import UTC, datetime

import psutil

from podthaw.api.kinds import CONFIG_MAP, LEASE, NODE, POD, RELEASE, STUCK_POD
from podthaw.kube.client import ApiError
from tests.support.fake_node import FakeNode, container_id
from tests.support.proxy import Proxy
from tests.support.witnesses import Witnesses

QUICK = {"stuckAfterSeconds": 1, "windowSeconds": 3, "sustainedSeconds": 5}
_numbers = itertools.count()


class Workload:
    """A pod with one real process."""

    def __init__(self, node, pod, command, uid):
        self.pod, self.process = pod, subprocess.Popen(command)
        self.key = f"{pod['metadata']['uid']}/app"
        self.cgroup = node.tree.pod(uid)
        self.container = self.cgroup.container(self.key)
        self.container.set_pids(self.process.pid)
        self.set_memory(10 << 20)
        self.cleaned_up, self.used_seconds = False, None

    def set_memory(self, usage, **more):
        for cgroup in (self.cgroup, self.container):
            cgroup.set_memory(usage, **more)

    def freeze(self):
        self.cgroup.set_freezer("FROZEN")
        self.container.set_freezer("FROZEN", own=False)

    @property
    def frozen(self):
        state = self.cgroup.folder("freezer") / "freezer.state"
        return state.exists() and not state.read_text().startswith("THAWED")

    @property
    def alive(self):
        return self.process.poll() is None


class Node:
    def __init__(self, world, name, version, witnesses):
        self.world, self.kube, self.name = world, world.kube, name
        root = world.keep(Witnesses()).root if witnesses else world.folder / f"node-{next(_numbers)}"
        self.tree = FakeNode(root, version, real_proc=True)
        self.workloads, self.kubelet_alive, self.finishes_pods = [], True, True
        self.lock = threading.Lock()
        world.plane.add_node(name)

    def start_sidecar(self, faults=None, untouched=False, **options):
        """The code of an earlier commit has to run `untouched`, since faults are written for today's."""
        options["faults"] = None if untouched else {"calm": True} | (faults or {})
        self.sidecar = self.world.keep(self.world.plane.sidecar(self.name, self.tree.root, **options))
        return self.sidecar

    def run(self, name, command=("sleep", "600"), grace=1, namespace=None, uid=None, **metadata):
        pod = self.world.create_pod(name, self.name, grace, namespace, **metadata)
        with self.lock:
            self.workloads.append(workload := Workload(self, pod, command, uid or pod["metadata"]["uid"]))
        running = {"name": "app", "containerID": f"containerd://{container_id(workload.key)}", "state": {"running": {}}}
        ready = [{"type": "Ready", "status": "True"}]
        self.world.set_status(pod, phase="Running", conditions=ready, containerStatuses=[running | {"ready": True}])
        return workload

    def run_stuck(self, name, **options):
        """A pod that is frozen and then deleted."""
        workload = self.run(name, **options)
        workload.freeze()
        self.kube.delete_pod(workload.pod)
        return workload

    def renew_lease(self):
        if self.kubelet_alive:
            spec = {"renewTime": datetime.now(UTC).strftime("%Y-%m-%dT%H:%M:%S.%fZ")}
            self.kube.apply(LEASE, LEASE.document({"name": self.name, "namespace": "kube-node-lease"}, spec=spec))

    def account(self):
        with self.lock:
            workloads = [w for w in self.workloads if not w.cleaned_up]
        for workload in workloads:
            if workload.alive:
                with suppress(psutil.Error):
                    used = sum(psutil.Process(workload.process.pid).cpu_times()[:2])
                    for cgroup in (workload.cgroup, workload.container) if used != workload.used_seconds else ():
                        cgroup.set_cpu(used)
                    workload.used_seconds = used
                continue
            workload.container.set_pids()
            if not workload.frozen:
                workload.cgroup.remove()
                if (
                    self.finishes_pods
                    and (pod := self.kube.find(workload.pod))
                    and "deletionTimestamp" in pod["metadata"]
                ):
                    self.world.set_status(
                        pod,
                        phase="Failed",
                        containerStatuses=[{"name": "app", "state": {"terminated": {"exitCode": 137}}}],
                    )
                    self.kube.delete_pod(pod, grace=0)
                workload.cleaned_up = True


class World:
    def __init__(self, plane, folder):
        self.plane, self.kube, self.folder = plane, plane.kube, folder
        self.namespace = self.kube.new_namespace()
        self.nodes, self._running, self._ended = [], [], threading.Event()
        self.admin = "admin"
        self.configure()
        self._thread = threading.Thread(target=self._play, daemon=True)
        self._thread.start()

    def _play(self):
        for beat in itertools.count():
            if self._ended.wait(0.1):
                return
            for node in list(self.nodes):
                with suppress(ApiError):
                    node.account()
                    if beat % 8 == 0:
                        node.renew_lease()

    def keep(self, stoppable):
        self._running.append(stoppable)
        return stoppable

    def configure(self, intervals=None, retention=None, publishing=None, history=None, **remediation):
        self.kube.configure(
            intervals=QUICK | (intervals or {}), retention=retention or {}, publishing=publishing or {},
            history=history or {},
            remediation={"maxActionsPerNodePerMinute": 100, "maxActionsPerMinute": 100} | remediation,
        )  # fmt: skip

    def start_operator(self, **options):
        self.plane.free_the_lease()
        self.operator = self.keep(self.plane.operator(**options))
        return self.operator

    def proxy(self):
        return self.keep(Proxy(self.plane))

    def node(self, version="v1", name=None, sidecar=True, witnesses=False, **options):
        self.nodes.append(node := Node(self, name or f"node-{next(_numbers)}", version, witnesses))
        if sidecar:
            node.start_sidecar(**options)
        return node

    def create_pod(self, name, node, grace=1, namespace=None, restart_policy="Always", **metadata):
        container = {
            "name": "app",
            "image": "none",
            "env": [{"name": "PASSWORD", "value": "hunter2"}],
            "resources": {"requests": {"cpu": "100m"}},
        }
        spec = {"nodeName": node, "terminationGracePeriodSeconds": grace, "containers": [container]}
        spec["restartPolicy"] = restart_policy
        return self.kube.create(
            POD, POD.document({"name": name, "namespace": namespace or self.namespace, **metadata}, spec=spec)
        )

    def set_status(self, pod, **status):
        self.kube.request(
            "PATCH",
            POD.path(pod["metadata"]["name"], pod["metadata"]["namespace"]) + "/status",
            {"status": status},
            "application/merge-patch+json",
        )

    def stop(self):
        self._ended.set()
        self._thread.join()
        for running in self._running:
            running.stop()
        for workload in (workload for node in self.nodes for workload in node.workloads):
            workload.process.kill()
            workload.process.wait()

    def end(self):
        """Also leaves the API server clean for the next test, and checks the logs."""
        self.stop()
        for pod in self.kube.items(POD):
            with suppress(ApiError):
                self.kube.merge(
                    POD, pod["metadata"]["name"], pod["metadata"]["namespace"], {"metadata": {"finalizers": None}}
                )
                self.kube.delete_pod(pod, grace=0)
        for kind in (NODE, STUCK_POD, RELEASE):
            self.kube.request("DELETE", kind.path())
        if record := self.kube.get(CONFIG_MAP, "podthaw-placements", self.plane.home):
            self.kube.delete(CONFIG_MAP, "podthaw-placements", self.plane.home, record["metadata"]["uid"])
        logs = {running.log.name: running.log.read_text() for running in self._running if hasattr(running, "log")}
        sys.stderr.writelines(f"--- {name}\n{text[-4000:]}\n" for name, text in logs.items() if text)
        assert not [name for name, text in logs.items() if "Traceback" in text]
