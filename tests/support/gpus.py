import subprocess

from tests.support.fake_node import put
from tests.support.inspecting import PROGRAMS

_DRIVER = "NVRM version: NVIDIA UNIX x86_64 Kernel Module  550.54.15  Tue Mar  5 22:23:56 UTC 2024\n"


def install_stand_in(root):
    """NVIDIA's driver and library on a node of plain files. Returns the file that STAND_IN_GPU is to name."""
    put(root / "proc/driver/nvidia/version", _DRIVER)
    (library := root / "usr/lib64/libnvidia-ml.so.550.54.15").parent.mkdir(parents=True)
    flags = ("-shared", "-fPIC", "-Wl,-soname,libnvidia-ml.so.1")
    subprocess.run(["cc", *flags, "-o", library, PROGRAMS / "nvml.c"], check=True)
    put(root / "gpu", "ok 0 0 0")
    return root / "gpu"


def open_device(root, pid, number, device):
    (root / f"proc/{pid}/fd").mkdir(exist_ok=True)
    (root / f"proc/{pid}/fd/{number}").symlink_to(device)
