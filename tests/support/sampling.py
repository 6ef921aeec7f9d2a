from podthaw.usage.status import pod_usage
from podthaw_sidecar.sampler import loop as sampler_module
from podthaw_sidecar.sampler.loop import Sampler
from tests.support.fake_node import FakeNode


def uid(number):
    return f"{number:08x}-1111-4222-8333-444455556666"


class Rig:
    """One pod, and a clock that the test turns."""

    def __init__(self, folder, monkeypatch, version="v2"):
        self.now, self.node = 1000.0, FakeNode(folder, version)
        monkeypatch.setattr(sampler_module, "clock", lambda: self.now)
        self.pod = self.node.pod(uid(0))
        self.app = self.pod.container("app")
        self.sampler, self.reads = Sampler(str(folder)), []
        read = self.sampler.tree.read
        self.sampler.tree.read = lambda path, whole=False: (self.reads.append(path), read(path, whole))[1]

    def tick(self, cpu_seconds=None):
        for cgroup in (self.pod, self.app) if cpu_seconds is not None else ():
            cgroup.set_cpu(cpu_seconds)
        self.now += 1
        self.reads.clear()
        self.sampler.tick()

    def usage(self):
        return pod_usage(self.sampler.history(uid(0)), None, 0, 15)
