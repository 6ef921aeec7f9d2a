"""While an in-place resize waits, the requests in force are those of the pod's status."""

import pytest

from podthaw.api.record import to_json
from podthaw.history.model import WHOLE
from podthaw.history.runs import run_of
from podthaw.kube.pods import pod_of
from tests.support.sampling import Rig, uid

MIB = 1 << 20
OLD, WANTED = {"cpu": "100m", "memory": "64Mi"}, {"cpu": "4", "memory": "8Gi"}


def resizing(scene, in_force=OLD):
    pod = scene.pod(container={"resources": {"requests": WANTED}})
    if in_force is not None:
        pod["status"]["containerStatuses"][0]["resources"] = {"requests": in_force}
    return pod


@pytest.mark.parametrize(("in_force", "millicores", "mib"), [(OLD, 100, 64), (None, 4000, 8192)])
def test_the_pod_its_container_and_its_node_show_the_request_in_force(scene, in_force, millicores, mib):
    for index, _, pod, _ in scene.samples():
        pod.set_cpu(5 * index)
    scene.save("pods.json", resizing(scene, in_force))
    usage = scene.usage()
    for figures in (usage, usage["containers"][0]):
        assert (figures["cpu"]["requestMillicores"], figures["memory"]["requestBytes"]) == (millicores, mib * MIB)
    [node] = scene.items("describe", "node/node1")
    assert node["status"]["heaviestPods"][0]["cpu"]["requestMillicores"] == millicores


def test_the_history_keeps_the_request_in_force(scene, tmp_path, monkeypatch):
    rig = Rig(tmp_path, monkeypatch)
    rig.tick()
    sizes = run_of(pod_of(resizing(scene)), rig.sampler.history(uid(0)), deleted=False).sizes
    assert [sizes[key].request_millicores for key in (WHOLE, "app")] == [100, 100]


def test_a_request_that_the_resize_adds_is_not_in_force(scene):
    assert pod_of(resizing(scene, {"cpu": "100m"})).request("memory") is None


def test_a_native_sidecar_is_resized_too_and_a_recording_keeps_the_result(scene):
    proxy = {"name": "proxy", "restartPolicy": "Always", "resources": {"requests": WANTED}}
    status = {"initContainerStatuses": [{"name": "proxy", "resources": {"requests": OLD}}]}
    pod = pod_of(scene.pod(spec={"initContainers": [proxy]}, status=status))
    assert pod.request("cpu") == pod_of(to_json(pod)).request("cpu") == pytest.approx(0.1)


@pytest.mark.parametrize(
    ("status", "overhead", "cores"),
    [
        ({}, {}, 4),
        ({"resources": {"requests": OLD}}, {}, 0.1),
        # The kubelet reads status.resources back from cpu.weight, which is coarse.
        ({"resources": {"requests": {"cpu": "79m"}}, "allocatedResources": OLD}, {}, 0.1),
        ({"allocatedResources": {"cpu": "350m"}}, {"cpu": "250m"}, 0.1),
    ],
)
def test_a_request_for_the_whole_pod(scene, status, overhead, cores):
    pod = pod_of(scene.pod(spec={"resources": {"requests": WANTED}, "overhead": overhead}, status=status))
    assert pod.request("cpu") == pod_of(to_json(pod)).request("cpu") == pytest.approx(cores)


def test_the_pods_status_does_not_make_up_a_request_for_the_whole_pod(scene):
    pod = resizing(scene)
    pod["status"] |= {"allocatedResources": {"cpu": "2"}}  # which counts init containers
    assert pod_of(pod).request("cpu") == pytest.approx(0.1)
