"""A real node of the cluster under test, and ways to make things happen on it."""

import io
import os
import shlex
import subprocess
import time
from pathlib import Path

from podthaw.api.kinds import DEPLOYMENT, NODE, NODE_USAGE, POD
from podthaw.api.record import NAMESPACE
from podthaw.kube.client import ApiError
from podthaw.recording import archive
from podthaw.recording.format import pack, unpack
from tests.support.kube import Kube, dig, until
from tests.support.workloads import build_workloads

FILES = "/var/tmp/podthaw-test"
QUICK = {"stuckAfterSeconds": 5, "windowSeconds": 10}


class PatientKube(Kube):
    """On an emulated node the API server can miss a TLS handshake, which is no fault of podthaw's."""

    def _send(self, method, *arguments):
        deadline = time.monotonic() + 120
        while True:
            try:
                return super()._send(method, *arguments)
            except ApiError as error:
                if error.status != 0 or method == "POST" or time.monotonic() > deadline:
                    raise
                time.sleep(2)


class Node:
    def __init__(self, kube):
        self.kube = kube
        self.name = os.environ.get("NODE_NAME") or list(kube.items(NODE))[-1]["metadata"]["name"]
        self.namespace, self.undo = None, []

    def install(self):
        if self.kube.get(DEPLOYMENT, "podthaw-operator", NAMESPACE) is None:
            self.kube.install()
        operator = self.kube.get(DEPLOYMENT, "podthaw-operator", NAMESPACE)
        self.image = dig(operator, "spec.template.spec.containers.0.image")
        until(lambda: dig(self.sidecar(), "status.containerStatuses.0.ready"), 400, "a ready sidecar")
        self.version = until(lambda: dig(self.kube.get(NODE_USAGE, self.name), "status.cgroupVersion"), 120)
        self.v2 = self.version == "v2"

    def copy_workloads(self, folder):
        script = f"mkdir -p {FILES}; cd {FILES}; cat > new; chmod +x new; mv new workloads"
        self.run("sh", "-ec", script, stdin=build_workloads(folder).read_bytes())

    def sidecar(self):
        selectors = {
            "labelSelector": "app.kubernetes.io/component=sidecar",
            "fieldSelector": f"spec.nodeName={self.name}",
        }
        return next(self.kube.items(POD, NAMESPACE, **selectors), None)

    def sidecar_pid(self):
        return self.sh("pgrep -x podthaw-sidecar")

    def in_sidecar(self, *command):
        return self.kube.kubectl("exec", "-n", NAMESPACE, self.sidecar()["metadata"]["name"], "--", *command)

    def metrics(self):
        path = POD.path(self.sidecar()["metadata"]["name"] + ":9753", NAMESPACE)
        return self.kube.kubectl("get", "--raw", f"{path}/proxy/metrics")

    def run(self, *command, stdin=b"", check=True):
        shell = shlex.split(os.environ.get("NODE_SHELL", "")) or [
            *self.kube.kubectl_command,
            *("exec", "-i", "-n", NAMESPACE, self.sidecar()["metadata"]["name"], "--", "nsenter", "-t1", "-a"),
        ]
        result = subprocess.run([*shell, *command], input=stdin, capture_output=True, timeout=900)
        assert result.returncode == 0 or not check, result.stdout + result.stderr
        return result.stdout

    def sh(self, script, undo=None, check=True):
        if undo:
            self.undo.append(undo)
        return self.run("bash", "-ec" if check else "-c", script, check=check).decode().strip()

    def background(self, name, command):
        self.sh(f"systemd-run -q --collect -u podthaw-test-{name} {command}", f"systemctl stop podthaw-test-{name}")

    def configure(self, intervals=None, **remediation):
        limits = {"maxActionsPerNodePerMinute": 100, "maxActionsPerMinute": 100}
        self.kube.configure(intervals=QUICK if intervals is None else intervals, remediation=limits | remediation)

    def create(self, name, command, grace=2, volume=None, metadata=None, runtime_class=None, **container):
        command = ["sh", "-c", command] if isinstance(command, str) else command
        volumes = [{"name": "test", "hostPath": {"path": FILES}}, *([{"name": "data", **volume}] if volume else [])]
        mounts = [{"name": volume["name"], "mountPath": f"/{volume['name']}"} for volume in volumes]
        spec = {
            "nodeName": self.name,
            "terminationGracePeriodSeconds": grace,
            "automountServiceAccountToken": False,
            "securityContext": {"runAsUser": 0},
            "volumes": volumes,
            "runtimeClassName": runtime_class,
            "containers": [
                {"name": "app", "image": self.image, "command": command, "volumeMounts": mounts, **container}
            ],
        }
        return self.kube.create(
            POD, POD.document({"name": name, "namespace": self.namespace, **(metadata or {})}, spec=spec)
        )

    def running(self, pod):
        return until(
            lambda: dig(found := self.kube.find(pod), "status.containerStatuses.0.state.running") and found, 240
        )

    def start(self, *arguments, **options):
        return self.running(self.create(*arguments, **options))

    def cgroup(self, pod, controller="freezer"):
        pattern = pod["metadata"]["uid"].replace("-", "?")
        return self.sh(
            f"find /sys/fs/cgroup/{'' if self.v2 else controller + '/'} -type d -name '*pod{pattern}*' | head -1"
        )

    def container_cgroup(self, pod):
        container_id = dig(pod, "status.containerStatuses.0.containerID").rpartition("/")[2]
        return self.sh(f"echo {self.cgroup(pod)}/*{container_id}*")

    def pids(self, pod):
        return sorted(map(int, self.sh(f"cat {self.container_cgroup(pod)}/cgroup.procs").split()))

    def freeze(self, cgroup):
        file, on, off = ("cgroup.freeze", 1, 0) if self.v2 else ("freezer.state", "FROZEN", "THAWED")
        self.sh(f"echo {on} > {cgroup}/{file}", f"echo {off} > {cgroup}/{file}")

    def await_blocked(self, pid, symbol):
        until(lambda: symbol in self.sh(f"sleep 1; cat /proc/{pid}/stack; sleep 1; cat /proc/{pid}/stack"), 60, symbol)

    def block_device(self):
        """An ext4 filesystem on a device-mapper device, as a volume."""
        self.sh(
            f"""cd {FILES}; truncate -s 64M disk; mkdir -p /mnt/disk; loop=$(losetup -f --show disk)
            dmsetup create podthaw-test --table "0 131072 linear $loop 0"
            mkfs.ext4 -qF /dev/mapper/podthaw-test; mount /dev/mapper/podthaw-test /mnt/disk""",
            "umount -l /mnt/disk; dmsetup remove --deferred podthaw-test; losetup -D; rm " + FILES + "/disk",
        )
        return {"hostPath": {"path": "/mnt/disk"}}

    def record(self, name, through_kubelet=True):
        """With RECORDINGS set, keeps a recording of the case for the unit tests."""
        if not (folder := os.environ.get("RECORDINGS")):
            return
        path = Path(folder, f"{name}-{self.version}.tar.gz")
        path.unlink(missing_ok=True)
        if through_kubelet:
            self.kube.cli("capture", path, "--node", self.name)
            return
        packed = self.run("nsenter", "-m", "-t", self.sidecar_pid(), "/opt/podthaw/bin/podthaw", "capture", "-")
        entries = archive.read_tar(io.BytesIO(packed), name)
        entries["pods.json"] = self.kube.kubectl("get", "pods", "-A", "-o", "json").encode()
        entries["node.json"] = self.kube.kubectl("get", "node", self.name, "-o", "json").encode()
        archive.write(pack(unpack(entries, name)), path)

    def clean_up(self):
        while self.undo:
            self.sh(self.undo.pop(), check=False)
