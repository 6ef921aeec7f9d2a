"""The real sampler, recorder, store and publisher on a node of plain files, with a clock that is turned by hand."""

import itertools
import os
import random
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import patch

from podthaw.api.config import ConfigSpec, HistorySettings, Settings
from podthaw.api.kinds import POD_USAGE
from podthaw.api.record import format_time
from podthaw.bundle import archive
from podthaw.bundle.capture import capture_samples
from podthaw.bundle.recording import Recording, pack_recording
from podthaw.usage.budget import NODE_SHARE, WriteBudget
from podthaw_sidecar import context, pods
from podthaw_sidecar.history import recorder
from podthaw_sidecar.history.query import HistoryQuery, read_history
from podthaw_sidecar.history.recorder import BATCH_SECONDS, Recorder
from podthaw_sidecar.publish import pods as publishing
from podthaw_sidecar.publish.snapshots import Snapshots
from podthaw_sidecar.sampler import loop
from tests.support import fake_node
from tests.support.fake_node import BOOT_TIME, FakeNode, container_id, put
from tests.support.sampling import uid

MIB = 1 << 20


def _put_in_place(path, text):
    """Nothing reads meanwhile, and replacing or emptying a file makes ext4 write it out, which is ten times slower."""
    try:
        descriptor = os.open(path, os.O_WRONLY)
    except FileNotFoundError:
        put(path, text)
        return
    os.ftruncate(descriptor, os.write(descriptor, text if isinstance(text, bytes) else text.encode()))
    os.close(descriptor)


@dataclass
class SimulatedProcess:
    pid: int
    name: str
    millicores: float = 0
    memory: int = 0
    used_seconds: float = 0
    written: tuple = ()


class SimulatedPod:
    """With one container. A test sets what its processes use."""

    def __init__(self, node, number, name, namespace, job, resources, labels):
        self.node, self.uid, self.processes, self.throttled_share = node, uid(number), [], 0
        self._key, self._used, self._periods, self._throttled, self._peak, self._held = f"{number}", 0, 0, 0, 0, None
        self.cgroup = node.tree.pod(self.uid)
        self.app = self.cgroup.container(self._key)
        self.limit_bytes, self.oom_kills = None, 0
        owners = [{"kind": "Job", "name": job, "controller": True, "apiVersion": "batch/v1", "uid": "j"}] if job else []
        status = {"name": "app", "containerID": f"containerd://{container_id(self._key)}", "state": {"running": {}}}
        metadata = {"name": name, "namespace": namespace, "uid": self.uid, "ownerReferences": owners, "labels": labels}
        self.document = {
            "metadata": metadata,
            "spec": {"nodeName": "node1", "containers": [{"name": "app", "resources": resources}]},
            "status": {"phase": "Running", "containerStatuses": [status]},
        }
        self.main = self.spawn("server", memory=10 * MIB)

    def spawn(self, name, **use):
        self.processes.append(process := SimulatedProcess(next(self.node.pids), name, **use))
        self.app.set_pids(*(one.pid for one in self.processes))
        return process

    def end(self, process):
        self.processes.remove(process)
        self.app.set_pids(*(one.pid for one in self.processes))

    def touch_memory(self, usage):
        """Between two samples, so that only the kernel's high-water mark tells of it."""
        self._peak, self._held = max(self._peak, usage), None

    def account(self):
        for process in self.processes:
            process.used_seconds += process.millicores / 1000
            if process.written != (process.used_seconds, process.memory):
                self.node.write_process(process)
        used, held = sum(p.millicores for p in self.processes), sum(p.memory for p in self.processes)
        self._used, self._peak = self._used + used / 1000, max(self._peak, held)
        self._periods, self._throttled = self._periods + 10, self._throttled + 10 * self.throttled_share
        for cgroup in (self.cgroup, self.app):
            if used:
                cgroup.set_cpu(self._used, self._periods, round(self._throttled))
            if (held, self.oom_kills) != self._held:
                cgroup.set_memory(held, limit=self.limit_bytes, oom_kills=self.oom_kills)
                name = "memory.peak" if self.node.tree.v2 else "memory.max_usage_in_bytes"
                _put_in_place(cgroup.folder("memory") / name, f"{self._peak}\n")
        self._held = held, self.oom_kills

    def restart(self, reason):
        [status] = self.document["status"]["containerStatuses"]
        ended = {"containerID": f"containerd://{container_id(str(self.node.now))}", "reason": reason, "exitCode": 1}
        status["lastState"] = {"terminated": ended | {"finishedAt": format_time(self.node.node_time)}}
        self.node.tell(self)

    def finish(self, reason="Completed"):
        [status], failed = self.document["status"]["containerStatuses"], reason != "Completed"
        ended = {"containerID": status["containerID"], "reason": reason, "exitCode": int(failed)}
        status["state"] = {"terminated": ended | {"finishedAt": format_time(self.node.node_time)}}
        self.document["status"]["phase"] = "Failed" if failed else "Succeeded"
        self.cgroup.remove()
        self.node.running.remove(self)
        self.node.tell(self)

    def delete(self):
        if self in self.node.running:
            self.cgroup.remove()
            self.node.running.remove(self)
        self.node.tell(self, gone=True)


class _Api:
    """Keeps each PodUsage's status, and charges the budget as the real client does."""

    home, agent = "podthaw-system", "podthaw-sidecar"

    def __init__(self, node):
        self._node, self.statuses, self.writes = node, {}, 0

    def now(self):
        return self._node.wall + self._node.api_clock_error

    def spend(self):
        self.writes += 1
        self._node.context.count_write(POD_USAGE.path())

    def create(self, kind, document):
        self.spend()
        return document | {"metadata": document["metadata"] | {"uid": "made"}}

    def apply(self, kind, document, subresource=None):
        self.spend()
        self.statuses[document["metadata"]["name"]] = document.get("status")

    def delete(self, *_):
        self.spend()


class SimulatedNode(ExitStack):
    """With `nodes`, it publishes as one of so many, and its NodeUsage takes all the writes that it may."""

    def __init__(self, folder, version="v2", mebibytes=256, nodes=None):
        super().__init__()
        self.now, self.folder, self._nodes = 1000.0, Path(folder), nodes
        self.tree, self.store = FakeNode(self.folder / "node", version), self.folder / "history"
        self.store.mkdir(parents=True, exist_ok=True)
        self.config = ConfigSpec(history=HistorySettings(mebibytes))
        self.pids, self._numbers, self.running, self._known = itertools.count(100), itertools.count(), [], {}
        self._saves = itertools.count()
        self.api_clock_error = self.node_clock_error = 0
        self.api, self.recorder, self._node_turn = _Api(self), None, 0
        for module in (loop, context, pods):
            self.enter_context(patch.object(module, "clock", lambda: self.now))
        for module in (context, publishing):
            self.enter_context(patch.object(module, "time", SimpleNamespace(monotonic=lambda: self.now)))
        self.enter_context(patch.object(recorder, "time", SimpleNamespace(time=lambda: self.node_time)))
        self.enter_context(patch.object(fake_node, "put", _put_in_place))
        self.callback(random.setstate, random.getstate())
        random.seed(1)
        self.callback(self.stop_sidecar)
        self.start_sidecar()

    @property
    def wall(self):
        return round(BOOT_TIME + self.now)

    @property
    def node_time(self):
        return self.wall + self.node_clock_error

    def write_process(self, process):
        if process.written:
            ticks, pages = round(100 * process.used_seconds), process.memory // 4096
            stat = f"{process.pid} ({process.name}) S 1 1 1 0 -1 0 0 0 0 0 {ticks} 0 0 0 20 0 1 0 {process.start} 1 {pages} 1 0\n"
            for folder in (f"proc/{process.pid}", f"proc/{process.pid}/task/{process.pid}"):
                _put_in_place(self.tree.root / folder / "stat", stat)
        else:
            start = int(self.now) - 1
            self.tree.process(process.pid, process.name, user=process.used_seconds, start=start, rss=process.memory)
            process.start = 100 * start
        process.written = process.used_seconds, process.memory

    def start_sidecar(self):
        self.sampler = loop.Sampler(str(self.tree.root))
        self.context = context.SidecarContext(self.api, "node1", self.sampler, budget=WriteBudget(0, self.now, 0.5))
        self.configure()
        self.pods = pods.LocalPods(self.context, lambda *_: None)
        self.pods.cache.listed = True
        self.publisher = publishing.PodPublisher(self.context, self.pods, Snapshots(self.context))
        self.recorder = Recorder(self.context, self.pods, self.store)
        self.sampler.tick()
        self.recorder.writer.resume(30)
        for pod in list(self._known.values()):
            self.tell(pod)

    def configure(self):
        self.context.configure(Settings(self.config, self._nodes or 1))

    def stop_sidecar(self):
        """Nothing more is written, as after a kill."""
        if self.recorder:
            writer, self.recorder = self.recorder.writer, None
            writer._submit(writer._close).result(60)

    def tell(self, pod, gone=False):
        self._known.pop(pod.uid) if gone else self._known.update({pod.uid: pod})
        self.pods.cache._store(pod.uid, None if gone else pod.document)

    def pod(self, name, namespace="shop", job=None, labels=None, **resources):
        pod = SimulatedPod(self, next(self._numbers), name, namespace, job, resources, labels or {})
        self.running.append(pod)
        self.tell(pod)
        return pod

    def run(self, seconds, each_second=lambda: None):
        for _ in range(seconds):
            self.now += 1
            each_second()
            for pod in self.running:
                pod.account()
            if self.recorder:
                self.sampler.tick()
                if self.wall % BATCH_SECONDS == 0:
                    self.record()
                if self._nodes and self.wall % 2 == 0:
                    self._publish()

    def _publish(self):
        if self.now >= self._node_turn and self.context.may_write():
            self._node_turn = self.now + max(15, 1 / (NODE_SHARE * self.context.budget.per_second))
            self.api.spend()
        self.publisher.step()

    def record(self):
        self.recorder.record()
        self.recorder.writer.flush(60)

    def report(self, seconds=3600, points=5000, **more):
        self.recorder.record()
        question = HistoryQuery(
            self.wall - seconds, self.wall + 5, None, points, percentiles=True, services=True, **more
        )
        return self.recorder.writer.ask(lambda store: read_history(store, question, "node1"), 60)

    def past(self, name, **options):
        [past] = self.report(pod_name=name, **options).pasts
        return past

    def save(self, seconds=3600, reports=None):
        """A recording, as `capture --since` makes it, or with those reports as its history."""
        put(self.tree.root / "proc/uptime", f"{self.now:.2f} 0.00\n")
        recording = Recording(capture_samples(str(self.tree.root), 1, 0, False), self.pods.cache.values())
        recording.history, path = (
            reports or [self.report(seconds)],
            self.folder / f"recording-{next(self._saves)}.tar.gz",
        )
        archive.write_files(pack_recording(recording), path)
        return path
