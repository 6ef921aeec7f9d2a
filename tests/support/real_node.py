"""A real node of the cluster under test, and ways to make things happen on it."""

import io
import os
import re
import shlex
import subprocess
import time
from pathlib import Path

from podthaw.api.kinds import DEPLOYMENT, NODE, NODE_USAGE, POD
from podthaw.api.record import NAMESPACE
from podthaw.kube.client import ApiError
from podthaw.recording import archive
from podthaw.recording.format import pack, unpack
from podthaw_cli.commands.capture import add_what_the_api_says
from podthaw_cli.scope import Scope
from podthaw_cli.sources.cluster import Cluster
from tests.support.coherence import assert_coherent
from tests.support.kube import Kube, dig, until
from tests.support.workloads import build_workloads

FILES = "/var/tmp/podthaw-test"
QUICK = {"stuckAfterSeconds": 5, "windowSeconds": 10}
HUNG_FUSE_SERVER = """
import stat, time, fusepy
class Hung(fusepy.Operations):
    def getattr(self, path, fh=None):
        return {"st_mode": (stat.S_IFDIR if path == "/" else stat.S_IFREG) | 0o777, "st_nlink": 1, "st_size": 9}
    def OPERATION(self, *arguments):
        time.sleep(1e6)
fusepy.FUSE(Hung(), "/mnt/fuse", foreground=True, allow_other=True, direct_io=True)
"""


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

    def create(self, name, command, grace=2, volume=None, metadata=None, **container):
        command = ["sh", "-c", command] if isinstance(command, str) else command
        volumes = [{"name": "test", "hostPath": {"path": FILES}}, *([{"name": "data", **volume}] if volume else [])]
        mounts = [{"name": volume["name"], "mountPath": f"/{volume['name']}"} for volume in volumes]
        spec = {
            "nodeName": self.name,
            "terminationGracePeriodSeconds": grace,
            "automountServiceAccountToken": False,
            "securityContext": {"runAsUser": 0},
            "volumes": volumes,
            "containers": [
                {"name": "app", "image": self.image, "command": command, "volumeMounts": mounts, **container},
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
        listing = f"find {self.container_cgroup(pod)} -name cgroup.procs -exec cat {{}} +"  # crun nests one deeper
        return sorted(map(int, self.sh(listing).split()))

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
        recording = unpack(archive.read_tar(io.BytesIO(packed), name), name)
        add_what_the_api_says(recording, Cluster(Scope(self.kube.kubeconfig)), self.name)
        archive.write(pack(recording), path)

    def diagnosed(self, pod, cause, seconds=120, words=""):
        """The record's status, once it has that cause and those words in its summary."""

        def matching():
            status = dig(self.kube.record(pod), "status") or {}
            return dig(status, "diagnosis.cause") == cause and words in status["diagnosis"]["summary"] and status

        status = until(matching, seconds, lambda: f"{cause}, {words!r}: {dig(self.kube.record(pod), 'status')}")
        print(self.kube.cli("why", "-n", pod["metadata"]["namespace"], pod["metadata"]["name"]).stdout)
        assert_coherent(status)
        return status

    def causes_seen(self, pod):
        """Each cause that the pod has had gets one Event."""
        return {e["message"].partition(":")[0] for e in self.kube.events(pod) if e["reason"] == "StuckTerminating"}

    def follow(self, status):
        """Runs the first command of the next step."""
        command = re.search("`(.*?)`", status["diagnosis"]["nextStep"])[1]
        self.kube.kubectl(*shlex.split(command)[1:]) if command.startswith("kubectl ") else self.sh(command)

    def assert_only_reported_then_freed(self, pod, free, seconds=180):
        status = self.kube.record(pod)["status"]
        assert self.kube.find(pod) and "actions" not in status
        free(status)
        until(lambda: not self.kube.find(pod), seconds, "the pod is gone")
        status = self.kube.record_with(pod, "status.phase", "Resolved")["status"]
        assert "actions" not in status and status["conditions"][0]["reason"] == "PodGone"

    def hung_fuse(self, operation):
        """A FUSE mount whose server never answers that operation, as a volume."""
        script = HUNG_FUSE_SERVER.replace("OPERATION", operation)
        self.run("sh", "-c", f"mkdir -p /mnt/fuse; cat > {FILES}/hung.py", stdin=script.encode())
        self.undo.append("umount -l /mnt/fuse")
        self.background("fuse", f"-p KillSignal=SIGKILL python3 {FILES}/hung.py")
        until(lambda: self.sh("findmnt /mnt/fuse", check=False))
        return {"hostPath": {"path": "/mnt/fuse"}}

    def nfs_export(self):
        self.sh(
            "mkdir -p /srv/export; systemctl start nfs-server; exportfs -o rw,no_root_squash,fsid=0,insecure 127.0.0.1:/srv/export; "
            "echo Y > /proc/fs/nfsd/v4_end_grace || true"
        )
        return {"nfs": {"server": "127.0.0.1", "path": "/"}}

    def cut_off_nfs(self):
        rule = "INPUT -i lo -p tcp --dport 2049 -j DROP"
        self.sh(f"iptables -I {rule}", f"iptables -D {rule}")

    def clean_up(self):
        while self.undo:
            self.sh(self.undo.pop(), check=False)
