"""The sidecar has NVIDIA's driver open only while a GPU pod has. The helper is a real process, and NVML a stand-in."""

import shutil
import subprocess
import threading
import time
from contextlib import suppress
from pathlib import Path

import psutil
import pytest

from podthaw_sidecar.gpu import nvidia
from tests.support.fake_node import put
from tests.support.gpus import gpu_node, install_stand_in, load_driver, open_device, status
from tests.support.kube import until

DRIVER_FOLDER = "run/nvidia/driver/usr/lib64"


class Driver:
    def __init__(self, node):
        self.node, self.root = node, node.tree.root
        self.state = install_stand_in(self.root, folder=DRIVER_FOLDER)
        put(self.root / "gpu.device", "")

    @property
    def starts(self):
        return (self.root / "gpu.device").stat().st_size

    def held(self):
        """What this process and its children have open or mapped of the driver."""
        paths = set()
        for process in (psutil.Process(), *psutil.Process().children()):
            with suppress(psutil.Error):
                paths |= {found.path for found in (*process.open_files(), *process.memory_maps())}
        ours = (Path(path).name for path in paths if path.startswith(str(self.root)))
        return sorted(name for name in ours if name == "gpu.device" or name.startswith("libnvidia"))

    def open(self, process, number=5):
        open_device(self.root, process.pid, number, "/dev/nvidia0")

    def work(self, process, mode="ok"):
        put(self.state, f"{mode} {process.pid} 60 4096")

    def close(self, process):
        shutil.rmtree(self.root / f"proc/{process.pid}/fd")


@pytest.fixture
def driver(tmp_path, monkeypatch):
    """On a node where the GPU Operator's own daemons have the devices open."""
    monkeypatch.setattr(nvidia, "_GUARD_SECONDS", 0.1)  # these processes are only files, so none can end
    with gpu_node(tmp_path) as node:
        driver, operands = Driver(node), node.pod("gpu-operator")
        monkeypatch.setenv("STAND_IN_GPU", str(driver.state))
        daemons = [operands.spawn(name) for name in ("nvidia-device-p", "nvidia-persiste", "dcgm-exporter")]
        node.run(10)
        for daemon in daemons:
            driver.open(daemon)
        yield driver


def test_with_no_gpu_pod_the_driver_is_never_opened(driver):
    assert "gpus" not in status(driver.node, 3)
    assert (driver.starts, driver.held(), driver.node.sampler.gpu_problem) == (0, [], None)


def test_an_upgrade_finds_the_driver_free_and_the_new_one_is_read(driver):
    trainer = driver.node.trainer.main
    driver.open(trainer)
    driver.work(trainer)
    assert status(driver.node)["gpus"][0]["percent"] == 60
    assert driver.held() == ["gpu.device", "libnvidia-ml.so.550.54.15"]

    driver.close(trainer)
    until(lambda: not driver.held(), 10)  # with no further round of the reader
    assert "gpus" not in status(driver.node) and driver.node.sampler.gpu_problem is None
    shutil.rmtree(driver.root / "proc/driver/nvidia")
    shutil.rmtree(driver.root / "run/nvidia/driver")
    status(driver.node)
    load_driver(driver.root, "570.86.15")  # and its files come later
    status(driver.node)
    assert (driver.starts, driver.held()) == (1, [])

    driver.open(trainer)
    assert "gpus" not in status(driver.node) and "no known folder" in driver.node.sampler.gpu_problem
    install_stand_in(driver.root, "570.86.15", DRIVER_FOLDER)
    driver.work(trainer)
    assert status(driver.node)["gpus"][0]["percent"] == 60 and driver.node.sampler.gpu_problem is None
    assert driver.held() == ["gpu.device", "libnvidia-ml.so.570.86.15"]


def test_a_failure_of_the_old_driver_does_not_delay_the_new_one(driver):
    driver.open(trainer := driver.node.trainer.main)
    driver.work(trainer, "crash")
    assert "gpus" not in status(driver.node) and driver.starts == 1
    install_stand_in(driver.root, "570.86.15", DRIVER_FOLDER)
    driver.work(trainer)
    assert status(driver.node)["gpus"]


def test_a_process_that_only_has_a_device_open_is_asked_about_once_until_it_opens_more(driver):
    driver.open(trainer := driver.node.trainer.main)
    status(driver.node, 4)
    assert (driver.starts, driver.held()) == (1, [])
    driver.open(trainer, 6)
    driver.work(trainer)
    assert status(driver.node)["gpus"] and driver.starts == 2


def test_the_driver_is_let_go_in_the_middle_of_a_call(driver):
    driver.open(trainer := driver.node.trainer.main)
    driver.work(trainer, "hang")
    (reading := threading.Thread(target=driver.node.reader.read)).start()
    until(lambda: driver.starts)
    driver.close(trainer)
    reading.join()
    until(lambda: not driver.held(), 10)
    assert driver.node.sampler.gpu_problem is None


def test_the_end_of_a_real_process_wakes_the_guard(driver, tmp_path, monkeypatch):
    monkeypatch.setattr(nvidia, "_GUARD_SECONDS", 600)
    monkeypatch.setattr(nvidia, "_WITHOUT_PIDFD_SECONDS", 600)
    monkeypatch.setattr(nvidia, "DEVICES", str(device := tmp_path / "nvidia0"))
    with open(device, "w") as file, subprocess.Popen(["cat"], stdin=subprocess.PIPE, stdout=file) as user:
        driver.work(user)
        assert driver.node.reader.nvidia.uses(
            lambda: [nvidia.DeviceHolder(user.pid, 0, False, (f"/proc/{user.pid}/fd/1",))]
        )
        time.sleep(0.1)
        assert driver.held()
    until(lambda: not driver.held(), 10)
