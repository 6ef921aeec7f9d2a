"""DRA devices that hold a pod up, with a real driver that is taken away or made to fail."""

import json

import pytest

from podthaw.api.kinds import POD
from tests.support.chain import apply
from tests.support.dra_plugin import DRIVER, REASON, SOCKET
from tests.support.kube import until
from tests.support.plugin_files import copy_plugin
from tests.support.real_node import FILES


def start_plugin(lab):
    command = "cd /test; exec python -m tests.support.dra_plugin"
    mounts = [{"name": "test", "mountPath": "/test"}, {"name": "data", "mountPath": SOCKET.rpartition("/")[0]}]
    pod = lab.start("plugin", command, 20, {"hostPath": {"path": SOCKET.rpartition("/")[0]}}, volumeMounts=mounts)
    until(lambda: lab.sh(f"ls {SOCKET}", check=False), 120)
    return pod


@pytest.fixture
def plugin(lab):
    copy_plugin(lab, "dra_plugin")
    return start_plugin(lab)


@pytest.fixture
def user(lab, kube, plugin):
    """A pod with a device and a healthy NFS volume. The test allocates the device, in the scheduler's place."""
    request = {"name": "gpu", "exactly": {"deviceClassName": "gpu"}}
    claim = {"apiVersion": "resource.k8s.io/v1", "kind": "ResourceClaim", "spec": {"devices": {"requests": [request]}}}
    apply(kube, claim | {"metadata": {"name": "gpu-0", "namespace": lab.namespace}})
    container = {
        "name": "app",
        "image": lab.image,
        "command": ["/test/workloads", "idle"],
        "resources": {"claims": [{"name": "gpu"}]},
        "volumeMounts": [{"name": "test", "mountPath": "/test"}, {"name": "data", "mountPath": "/data"}],
    }
    spec = {
        "nodeName": lab.name,
        "terminationGracePeriodSeconds": 2,
        "automountServiceAccountToken": False,
        "resourceClaims": [{"name": "gpu", "resourceClaimName": "gpu-0"}],
        "volumes": [{"name": "test", "hostPath": {"path": FILES}}, {"name": "data", **lab.nfs_export()}],
        "containers": [container],
    }
    pod = kube.create(POD, POD.document({"name": "trainer", "namespace": lab.namespace}, spec=spec))
    device = {"request": "gpu", "driver": DRIVER, "pool": lab.name, "device": "gpu-0"}
    status = {
        "allocation": {"devices": {"results": [device]}},
        "reservedFor": [{"resource": "pods", "name": "trainer", "uid": pod["metadata"]["uid"]}],
    }
    patch = ("--subresource=status", "--type=merge", "-p", json.dumps({"status": status}))
    kube.kubectl("patch", "resourceclaim", "gpu-0", "-n", lab.namespace, *patch)
    return lab.running(pod)


def test_a_dra_driver_that_is_gone(lab, kube, plugin, user):
    kube.delete_pod(plugin)
    until(lambda: not kube.find(plugin), 120)
    kube.delete_pod(user)
    diagnosis = lab.diagnosed(user, "DeviceUnprepare", words=f"DRA driver {DRIVER} is not running")["diagnosis"]
    assert diagnosis["forceDelete"] == "Unsafe" and "remedies" not in diagnosis
    lab.record("dra-gone")
    lab.assert_only_reported_then_freed(user, lambda _: start_plugin(lab))


def test_a_dra_driver_that_fails(lab, kube, user):
    lab.sh(f"touch {FILES}/dra-fails", f"rm {FILES}/dra-fails")
    kube.delete_pod(user)
    status = lab.diagnosed(user, "DeviceUnprepare", words=REASON)
    assert status["diagnosis"]["forceDelete"] == "Unsafe" and "remedies" not in status["diagnosis"]
    assert DRIVER in kube.kubectl("describe", "resourceclaim", "gpu-0", "-n", lab.namespace)
    lab.assert_only_reported_then_freed(user, lambda _: lab.clean_up())
