"""The sidecar's sampler and checkups over real processes of this machine, in pods whose cgroups are plain files."""

import os
import signal
import subprocess
import time
from contextlib import suppress
from types import SimpleNamespace

import psutil

from podthaw.api.config import Settings
from podthaw.api.record import format_time
from podthaw.api.usage import UsageStatus
from podthaw.explain.probes.messages import Role
from podthaw.explain.probes.node_view import probe_reason
from podthaw.explain.probes.settings import failed_probe
from podthaw_sidecar.checkups import watch
from podthaw_sidecar.context import SidecarContext
from podthaw_sidecar.sampler import loop
from podthaw_sidecar.trimming import trimmed_pod
from tests.support.fake_node import FakeNode, container_id
from tests.support.sampling import uid


class ProbedPod:
    def __init__(self, node, number, process, port):
        self.uid, self.process, self.port = uid(number), process, port
        self.id = container_id(f"app{number}")
        self.top = node.pod(self.uid)
        self.cgroup = self.top.container(f"app{number}")
        self.document = None
        self.cpu_seconds = 0

    def account(self):
        try:
            children = psutil.Process(self.process.pid).children(recursive=True)
            self.cgroup.set_pids(self.process.pid, *(child.pid for child in children))
        except psutil.Error:
            self.cgroup.set_pids()

    def use_cpu(self, seconds, **throttling):
        self.cpu_seconds += seconds
        for cgroup in (self.top, self.cgroup):
            cgroup.set_cpu(self.cpu_seconds, **throttling)


class ProbedNode:
    """The test turns its clock."""

    def __init__(self, folder, monkeypatch, version="v2"):
        self.now, self.pods, self._started = 1000.0, {}, []
        for module in (loop, watch):
            monkeypatch.setattr(module, "clock", lambda: self.now)
        self.node = FakeNode(folder, version, real_proc=True)
        self.sampler = loop.Sampler(str(folder))
        self.context = SidecarContext(SimpleNamespace(now=time.time), "node1", self.sampler)
        self.context.configure(Settings())
        self.checkups = watch.Checkups(self.context, lambda: self.pods)

    def start(self, *command, listens=True):
        process = subprocess.Popen(list(map(str, command)), stdout=subprocess.PIPE, start_new_session=True)
        pod = ProbedPod(self.node, len(self._started), process, int(process.stdout.readline()) if listens else None)
        self._started.append(pod)
        pod.account()
        return pod

    def declare(self, pod, ready=True, ip="127.0.0.1", age=0, status=None, spec=None, **container):
        running = {"running": {"startedAt": format_time(time.time() - age)}}
        own = {"name": "app", "containerID": f"containerd://{pod.id}", "state": running, "ready": ready}
        pod.document = {
            "metadata": {"name": "web", "namespace": "shop", "uid": pod.uid},
            "spec": {"containers": [{"name": "app", **container}], **(spec or {})},
            "status": {
                "phase": "Running",
                "podIP": ip,
                "containerStatuses": [own | {"started": True} | (status or {})],
            },
        }
        self.pods = self.pods | {pod.uid: trimmed_pod(pod.document)}

    def run(self, seconds, each_second=lambda: None):
        for _ in range(seconds):
            each_second()
            self.sampler.tick()
            for _ in range(2):
                self.checkups.step()
                self.now += 0.5

    def seen(self, pod, role=Role.LIVENESS, symptom=None):
        trimmed = trimmed_pod(pod.document)
        spec = trimmed.spec.containers[0]
        probe = getattr(spec, f"{role}_probe")
        failed = failed_probe(spec, role, symptom)
        return probe_reason(failed, self.checkups.latest(pod.id), UsageStatus(), trimmed, "app", probe)

    def close(self):
        for pod in self._started:
            if pod.process.poll() is None:
                with suppress(ProcessLookupError):
                    os.killpg(pod.process.pid, signal.SIGKILL)
            pod.process.wait()
            pod.process.stdout.close()
