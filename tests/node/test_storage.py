"""Volumes that hold a pod up, each made to really fail."""

import json
import time

import pytest

from podthaw.api.kinds import CLAIM, CSI_NODE, DAEMON_SET, POD
from tests.support import csi_plugin
from tests.support.chain import apply, csi_claim
from tests.support.csi_plugin import DRIVER
from tests.support.kube import dig, until
from tests.support.plugin_files import copy_plugin
from tests.support.real_node import FILES

IDLE = ["/test/workloads", "idle"]


class Plugin:
    def __init__(self, node):
        self.node, self.kube = node, node.kube

    def registered(self):
        return DRIVER in str(self.kube.get(CSI_NODE, self.node.name)["spec"])

    def start(self):
        folders = {"test": FILES, "kubelet": "/var/lib/kubelet", "plugin": f"/var/lib/kubelet/plugins/{DRIVER}"}
        container = {
            "name": "plugin",
            "image": self.node.image,
            "command": ["python", "-m", "tests.support.csi_plugin"],
            "workingDir": "/test",
            "securityContext": {"privileged": True, "runAsUser": 0},
            "volumeMounts": [
                {"name": "test", "mountPath": "/test"},
                {"name": "kubelet", "mountPath": "/var/lib/kubelet", "mountPropagation": "Bidirectional"},
            ],
        }
        volumes = [{"name": name, "hostPath": {"path": path}} for name, path in folders.items()]
        labels = {"app": "csi"}
        template = {"metadata": {"labels": labels}, "spec": {"containers": [container], "volumes": volumes}}
        spec = {"selector": {"matchLabels": labels}, "template": template}
        apply(self.kube, DAEMON_SET.document({"name": "csi", "namespace": self.node.namespace}, spec=spec))
        until(self.registered, 180, "the plugin has registered")

    def stop(self):
        self.kube.kubectl("delete", "--ignore-not-found", "daemonset", "csi", "-n", self.node.namespace)
        until(lambda: not self.registered(), 120, "the plugin has left")


@pytest.fixture
def plugin(lab, kube, cgroup_options_restored):
    copy_plugin(lab, "csi_plugin")
    driver = {"apiVersion": "storage.k8s.io/v1", "kind": "CSIDriver", "metadata": {"name": DRIVER}}
    apply(kube, driver | {"spec": {"attachRequired": False}}, *csi_claim(lab.namespace, DRIVER))
    plugin = Plugin(lab)
    plugin.start()
    yield plugin
    lab.clean_up()
    kube.kubectl("delete", "pod", "db", "-n", lab.namespace, "--ignore-not-found", "--force")  # after a failure
    plugin.stop()
    kube.kubectl("delete", "--wait=false", "pv", f"{lab.namespace}-data")
    kube.kubectl("delete", "csidriver", DRIVER)


@pytest.fixture
def user(lab, plugin):
    return lab.start("db", IDLE, volume={"persistentVolumeClaim": {"claimName": "data"}})


def test_a_csi_node_plugin_that_is_gone_and_the_claim_that_waits(lab, kube, plugin, user):
    plugin.stop()
    kube.delete_pod(user)
    kube.request("DELETE", CLAIM.path("data", lab.namespace))
    diagnosis = lab.diagnosed(user, "VolumeUnmount", words=f"CSI driver {DRIVER} is not running")["diagnosis"]
    assert [(found["kind"], found["name"]) for found in diagnosis["blocks"]] == [("PersistentVolumeClaim", "data")]
    answer = json.loads(kube.cli("why", "-n", lab.namespace, "pvc/data", "-o", "json").stdout)
    print(kube.cli("why", "-n", lab.namespace, "pvc/data").stdout)
    assert [found["name"] for found in answer["blockers"]] == ["db"] and DRIVER in json.dumps(answer["items"])
    lab.record("csi-gone")
    lab.assert_only_reported_then_freed(user, lambda _: plugin.start())
    until(lambda: not kube.get(CLAIM, "data", lab.namespace))


def test_a_csi_node_plugin_that_fails(lab, kube, user):
    lab.sh(f"touch {FILES}/csi-fails", f"rm {FILES}/csi-fails")
    kube.delete_pod(user)
    diagnosis = lab.diagnosed(user, "VolumeUnmount", words=csi_plugin.REASON)["diagnosis"]
    [its_pod] = kube.items(POD, lab.namespace, labelSelector="app=csi")
    assert (
        f"{DRIVER} fails to unmount" in diagnosis["summary"] and dig(its_pod, "metadata.name") in diagnosis["nextStep"]
    )
    lab.record("csi-fails")
    lab.assert_only_reported_then_freed(user, lambda _: lab.clean_up())


def test_a_lost_vol_data_json(lab, kube, user):
    folder = f"/var/lib/kubelet/pods/{user['metadata']['uid']}/volumes/kubernetes.io~csi/{lab.namespace}-data"
    lab.sh(f"mv {folder}/vol_data.json {FILES}", f"mv {FILES}/vol_data.json {folder}")
    kube.delete_pod(user)
    assert lab.diagnosed(user, "KubeletStuck", words="vol_data.json")["diagnosis"]["blocker"] == folder
    lab.record("lost-vol-data")
    lab.assert_only_reported_then_freed(user, lab.follow)


def test_an_unmount_from_a_dead_nfs_server(lab, kube):
    pod = lab.start("nfs", IDLE, volume=lab.nfs_export())
    lab.cut_off_nfs()
    kube.delete_pod(pod)
    diagnosis = lab.diagnosed(pod, "VolumeUnmount", words="its server 127.0.0.1 does not answer")["diagnosis"]
    assert diagnosis["nextStep"].startswith("Bring the server 127.0.0.1 back") and diagnosis["forceDelete"] == "Unsafe"
    lab.record("nfs-unmount")
    lab.release(pod, "Unmount")


def test_a_hung_unmount_is_never_safe_on_a_node_that_is_starved_of_cpu(lab, kube):
    lab.configure(forceDelete=True)
    pod = lab.start("nfs", IDLE, volume=lab.nfs_export())
    lab.cut_off_nfs()
    kube.delete_pod(pod)
    lab.diagnosed(pod, "VolumeUnmount", words="is still being unmounted")
    burn = f"sh -c 'for n in $(seq 60); do {FILES}/workloads spin & done; wait'"
    lab.background("burn", f"-p CPUWeight=3000 -p KillSignal=SIGKILL {burn}")
    starved_looks = {}

    def watch():
        status = kube.record(pod)["status"]
        evidence, verdict = status["evidence"], status["diagnosis"]["forceDelete"]
        assert verdict != "Safe" and "actions" not in status and kube.find(pod), status
        if "overload" in evidence:
            starved_looks[evidence["id"]] = status["diagnosis"]["cause"], verdict, evidence.get("gaps")
        return len(starved_looks) >= 4

    until(watch, 600, "four looks at the starved node")
    print(*starved_looks.values(), kube.cli("why", "-n", lab.namespace).stdout, sep="\n")
    lab.record("nfs-unmount-starved", through_kubelet=False)
    lab.configure()


def test_a_pod_that_is_deleted_while_it_waits_for_a_volume(lab, kube, plugin):
    lab.configure(forceDelete=True)
    lab.sh(f"touch {FILES}/csi-hangs", f"rm {FILES}/csi-hangs")
    pod = lab.create("db", IDLE, volume={"persistentVolumeClaim": {"claimName": "data"}})
    until(lambda: any("does not answer" in event["message"] for event in kube.events(pod)))
    time.sleep(3)  # for the second attempt, which hangs
    kube.delete_pod(pod)
    diagnosis = lab.diagnosed(pod, "NeverStarted", 60, "the array does not answer")["diagnosis"]
    assert "waited for a volume" in diagnosis["summary"] and diagnosis["forceDelete"] != "Safe"
    lab.record("waits-for-volume")
    lab.configure()
    lab.assert_only_reported_then_freed(pod, lambda _: lab.clean_up())
