import subprocess
from contextlib import contextmanager
from unittest.mock import patch

from podthaw.api.record import to_json
from podthaw_sidecar.gpu import reader
from tests.support.fake_node import put
from tests.support.inspecting import PROGRAMS
from tests.support.simulation import SimulatedNode

_DRIVER = "NVRM version: NVIDIA UNIX x86_64 Kernel Module  {}  Tue Mar  5 22:23:56 UTC 2024\n"


@contextmanager
def gpu_node(folder):
    with SimulatedNode(folder, nodes=1) as node, patch.object(reader, "clock", lambda: node.now):
        node.trainer, node.reader = node.pod("trainer"), reader.GpuReader(node.sampler)
        node.callback(node.reader.nvidia.stop)
        node.run(5)
        yield node


def status(node, rounds=2):
    """The trainer's, after that many rounds of the reader."""
    for _ in range(rounds):
        node.reader.read()
        node.run(10)
    return to_json(node.context.usage(node.sampler.history(node.trainer.uid), None))


def load_driver(root, version):
    put(root / "proc/driver/nvidia/version", _DRIVER.format(version))
    put(root / "sys/module/nvidia/refcnt", "0\n")


def install_stand_in(root, version="550.54.15", folder="usr/lib64"):
    """NVIDIA's driver and library on a node of plain files. Returns the file that STAND_IN_GPU is to name."""
    load_driver(root, version)
    (library := root / folder / f"libnvidia-ml.so.{version}").parent.mkdir(parents=True, exist_ok=True)
    flags = ("-shared", "-fPIC", "-Wl,-soname,libnvidia-ml.so.1")
    subprocess.run(["cc", *flags, "-o", library, PROGRAMS / "nvml.c"], check=True)
    put(root / "gpu", "ok 0 0 0")
    return root / "gpu"


def open_device(root, pid, number, device):
    (root / f"proc/{pid}/fd").mkdir(exist_ok=True)
    (root / f"proc/{pid}/fd/{number}").symlink_to(device)
    if device.startswith("/dev/nvidia"):
        put(root / f"proc/{pid}/root/dev/nvidiactl", "")
        references = root / "sys/module/nvidia/refcnt"
        put(references, f"{int(references.read_text()) + 1}\n")
