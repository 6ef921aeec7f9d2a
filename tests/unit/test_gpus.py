"""NVIDIA through the real nvidia-ml-py and a stand-in library, and other makes through fdinfo files."""

import json

import psutil
import pytest

from podthaw.explain.running import exhaustion as condition
from podthaw.history.model import WHOLE, GpuLevel
from podthaw.history.steps import merge_steps
from podthaw_sidecar.gpu import nvidia
from podthaw_sidecar.publish.metrics import Exposition
from tests.support.fake_node import put
from tests.support.gpus import gpu_node, install_stand_in, open_device, status
from tests.support.in_process import in_process
from tests.support.metrics import metric
from tests.support.simulation import MIB


@pytest.fixture
def node(tmp_path):
    with gpu_node(tmp_path) as node:
        yield node


@pytest.fixture
def gpu(node, monkeypatch):
    monkeypatch.setenv("STAND_IN_GPU", str(state := install_stand_in(node.tree.root)))
    open_device(node.tree.root, node.trainer.main.pid, 5, "/dev/nvidia0")
    return lambda mode, percent=60, pid=None: put(state, f"{mode} {pid or node.trainer.main.pid} {percent} 4096")


def test_use_shows_by_pod_and_process_in_status_metrics_top_and_history(node, gpu):
    gpu("ok")
    assert status(node, 1)["gpus"] == [{"uuid": "GPU-0a1b", "memoryBytes": 4096 * MIB}]  # and no old sample
    usage = status(node)
    assert usage["gpus"][0]["percent"] == usage["processes"][0]["gpuPercent"] == 60
    assert node.api.statuses["trainer"]["gpus"] == usage["gpus"]
    assert metric(Exposition(node.sampler).render().decode(), "podthaw_pod_gpu_busy_ratio", gpu="GPU-0a1b") == 0.6
    assert merge_steps(node.past("trainer").steps[WHOLE]).gpus == GpuLevel(60, 4096 * MIB)
    recording = node.save()
    assert "GPU memory" in in_process("history", "--from", recording, "trainer").out
    header, row = (line.split() for line in in_process("top", "--from", recording, "--at=1s").out.splitlines())
    assert (row[header.index("GPU")], row[header.index("GPU-MEMORY")]) == ("60%", "4096Mi")


def test_a_pod_that_holds_memory_and_does_no_work_is_flagged_until_it_works(node, gpu, monkeypatch):
    monkeypatch.setattr(condition, "IDLE_SECONDS", 120)
    gpu("ok", 0)
    assert "conditions" not in status(node, 10)
    [found] = status(node, 10)["conditions"]
    assert found["type"] == "GPUIdle" and "4096Mi of GPU memory, most of it in server" in found["message"]
    gpu("ok", 5)
    assert "conditions" not in status(node, 7)


@pytest.mark.parametrize(
    ("mode", "figures"),
    [*((mode, {"memoryBytes": 4096 * MIB}) for mode in ("mig", "mps", "unsupported")), ("bogus", {})],
)
def test_an_unsupported_or_impossible_figure_is_absent_and_the_pod_is_not_judged(node, gpu, mode, figures):
    gpu(mode)
    usage = status(node, 7)
    assert usage["gpus"] == [{"uuid": "GPU-0a1b", **figures}] and "GPUIdle" in usage["unchecked"]


@pytest.mark.parametrize(
    ("mode", "words"), [("hang", "has not answered"), ("crash", "crashed"), ("lost", "GPU is lost")]
)
def test_a_driver_that_fails_takes_its_figures_along_says_why_and_is_tried_again(node, gpu, monkeypatch, mode, words):
    gpu("ok")
    assert status(node)["gpus"]
    with monkeypatch.context() as hurried:
        hurried.setattr(nvidia, "NVML_TIMEOUT_SECONDS", 1 if mode == "hang" else 20)
        hurried.setattr(nvidia, "RETRY_SECONDS", 0)
        gpu(mode)
        assert "gpus" not in status(node, 1) and words in node.sampler.gpu_problem
    gpu("ok")
    assert status(node)["gpus"][0]["percent"] == 60 and node.sampler.gpu_problem is None


def test_figures_that_stop_coming_are_dropped_while_sampling_goes_on(node, gpu):
    gpu("ok")
    assert status(node)["gpus"]
    node.run(30)
    assert "gpus" not in status(node, 0) and "stopped coming" in node.sampler.gpu_problem


def test_a_pid_that_has_no_gpu_open_is_not_charged_for_another_pid_namespaces(node, gpu):
    other = node.pod("other")
    node.run(3)
    gpu("ok", pid=other.main.pid)
    status(node)
    assert node.sampler.history(other.uid).gpus is None


def test_no_helper_runs_without_a_gpu_with_a_driver_that_does_not_start_or_when_turned_off(node, request):
    def helpers():
        return [child for child in psutil.Process().children() if "nvml_helper" in " ".join(child.cmdline())]

    assert node.reader.read() is False and not helpers()
    gpu = request.getfixturevalue("gpu")
    gpu("ok")
    assert status(node)["gpus"] and helpers()
    node.config.gpus.enabled = False
    node.configure()
    assert "gpus" not in status(node) and not helpers()
    node.config.gpus.enabled = True
    node.configure()
    gpu("absent")
    assert "gpus" not in status(node) and "Driver Not Loaded" in node.sampler.gpu_problem and not helpers()


AMD = "drm-driver:\tamdgpu\ndrm-client-id:\t7\ndrm-pdev:\t0000:03:00.0\ndrm-memory-vram:\t2097152 KiB\ndrm-memory-gtt: \t8192 KiB\ndrm-engine-gfx:\t{ns} ns\ndrm-engine-dec:\t0 ns\n"
XE = "drm-driver:\txe\ndrm-client-id:\t7\ndrm-pdev:\t0000:03:00.0\ndrm-resident-vram0:\t2048 MiB\ndrm-cycles-ccs:\t{cycles}\ndrm-total-cycles-ccs:\t{total}\ndrm-engine-capacity-ccs:\t2\n"


@pytest.mark.parametrize("form", [AMD, XE])
def test_a_drm_client_counts_once_however_many_descriptors_it_has(node, form):
    root, pid = node.tree.root, node.trainer.main.pid
    (root / "sys/class/drm/renderD128").mkdir(parents=True)
    for number in (5, 6):
        open_device(root, pid, number, "/dev/dri/renderD128")
    for turn in (1, 2):
        for number in (5, 6):
            put(
                root / f"proc/{pid}/fdinfo/{number}",
                form.format(ns=turn * 4 * 10**9, cycles=turn * 80, total=turn * 100),
            )
        [found] = status(node, 1)["gpus"]
    assert found == {"uuid": form.split()[1] + "-0000:03:00.0", "percent": 40, "memoryBytes": 2048 * MIB}
    assert "gpuMemoryBytes" in json.dumps(status(node, 0)["processes"])


def test_a_drm_counter_that_falls_back_does_not_count_its_way_up_as_work(node):
    root, pid = node.tree.root, node.trainer.main.pid
    (root / "sys/class/drm/renderD128").mkdir(parents=True)
    open_device(root, pid, 5, "/dev/dri/renderD128")
    percents = []
    for seconds in (20, 12, 21):
        put(root / f"proc/{pid}/fdinfo/5", AMD.format(ns=seconds * 10**9))
        percents.append(status(node, 1)["gpus"][0].get("percent"))
    assert percents == [None, None, 10]
