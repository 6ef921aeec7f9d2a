"""Reading GPUs on a node of plain files with 110 pods and 550 processes of 30 descriptors each. It is the CPU time of
the reader and its helper over 60 rounds, once every process has been searched, divided by the time between rounds.
NVML is a stand-in, so what a real driver spends in its calls is not in it."""

import os
import tempfile
import time
from unittest.mock import patch

import psutil

from podthaw_sidecar.gpu import reader
from tests.support.fake_node import put
from tests.support.gpus import install_stand_in, open_device
from tests.support.simulation import SimulatedNode


def _millicores(node, gpus):
    def used():
        return time.process_time() + sum(sum(child.cpu_times()[:2]) for child in psutil.Process().children())

    for rounds in (20, 60):
        began = used()
        for _ in range(rounds):
            node.now += (seconds := reader.READ_INTERVAL_SECONDS if gpus.read() else 60)
    return f"{1000 * (used() - began) / rounds / seconds:.3f} millicores"


def measure():
    with tempfile.TemporaryDirectory() as folder, SimulatedNode(folder, mebibytes=0) as node:
        node.enter_context(patch.object(reader, "clock", lambda: node.now))
        pods, root, gpus = [node.pod(f"pod-{n}") for n in range(110)], node.tree.root, reader.GpuReader(node.sampler)
        node.callback(gpus.nvidia.stop)
        processes = [process for pod in pods for process in (pod.main, *(pod.spawn("worker") for _ in range(4)))]
        node.run(3)
        for process in processes:
            for number in range(30):
                open_device(root, process.pid, number, "/dev/null")
        yield "No GPU", _millicores(node, gpus), "nothing"
        os.environ["STAND_IN_GPU"] = str(state := install_stand_in(root))
        yield "NVIDIA, with no GPU pod", _millicores(node, gpus), "2 millicores"
        put(state, f"ok {processes[0].pid} 60 4096")
        open_device(root, processes[0].pid, 30, "/dev/nvidia0")
        yield "NVIDIA", _millicores(node, gpus), "2 millicores"
        (root / "sys/class/drm/renderD128").mkdir(parents=True)
        yield "NVIDIA, and a DRM device whose users have to be searched for", _millicores(node, gpus), "2 millicores"
