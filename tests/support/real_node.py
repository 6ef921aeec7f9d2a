"""A real node of the cluster under test, and ways to make things happen on it."""

import io
import json
import os
import re
import shlex
import subprocess
from concurrent.futures import ThreadPoolExecutor
from functools import cached_property
from pathlib import Path

from podthaw.api.kinds import DEPLOYMENT, NAMESPACES, NODE, NODE_USAGE, POD
from podthaw.api.record import NAMESPACE, parse_time
from podthaw.bundle import archive
from podthaw.bundle.recording import pack_recording, unpack_recording
from podthaw_cli.backends.cluster import Cluster
from podthaw_cli.commands.capture import add_api_objects
from podthaw_cli.scope import Scope
from tests.support.coherence import assert_coherent
from tests.support.kube import dig, until
from tests.support.metrics import scraper_token
from tests.support.workloads import build_workloads

FILES = "/var/tmp/podthaw-test"
# Multiplies each bound on a delay. lab/kind sets it, since an emulated kind is several times slower than the lab.
SLOWDOWN = float(os.environ.get("NODE_SLOWDOWN", "1"))
ON_CALL = "on-call@example.com"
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


class Node:
    def __init__(self, kube):
        self.kube = kube
        self.name = os.environ.get("NODE_NAME") or list(kube.items(NODE))[-1]["metadata"]["name"]
        self.namespace, self.undo, self.bystander = None, [], None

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

    @cached_property
    def scraper_token(self):
        return scraper_token(self.kube)

    def scrape_command(self):
        """For a shell on the node. The API server's proxy would drop the token."""
        url = f"https://{self.sidecar()['status']['podIP']}:9753/metrics"
        return f'curl -sSfk -H "Authorization: Bearer {self.scraper_token}" {url}'

    def metrics(self):
        return self.sh(self.scrape_command()) + "\n"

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

    def container_cgroup(self, pod, controller="freezer"):
        container_id = dig(pod, "status.containerStatuses.0.containerID").rpartition("/")[2]
        return self.sh(f"echo {self.cgroup(pod, controller)}/*{container_id}*")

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
        recording = unpack_recording(archive.read_tar(io.BytesIO(packed), name), name)
        add_api_objects(recording, Cluster(Scope(self.kube.kubeconfig)), self.name)
        archive.write_files(pack_recording(recording), path)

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
        arguments = shlex.split(re.search("`(.*?)`", status["diagnosis"]["nextStep"])[1])
        assert arguments[0] == "kubectl"
        if arguments[1] == "debug":  # the lab has no registry
            arguments[arguments.index("--image=busybox")] = "--image=lab.local/busybox:1"
            arguments.insert(2, f"--namespace={self.namespace}")
        print(self.kube.kubectl(*arguments[1:], check=arguments[1] != "debug"))  # its stream can end with the kubelet

    def by_hand(self, status):
        self.sh(status["diagnosis"]["remedies"][0]["byHand"])

    def start_bystander(self):
        """A healthy pod that stays beside every test's."""
        if self.bystander is None:
            self.namespace = self.kube.new_namespace(labels={"pod-security.kubernetes.io/enforce": "privileged"})
            self.bystander = self.start("bystander", ["/test/workloads", "idle"])
            self._bystanders_state = self._state_of(self.bystander)
            binding = ("tests-on-call", "--clusterrole=podthaw-release", f"--user={ON_CALL}")
            self.kube.kubectl("create", "clusterrolebinding", *binding, check=False)

    def end_bystander(self):
        if self.bystander:
            self.kube.request("DELETE", NAMESPACES.path(self.bystander["metadata"]["namespace"]))
            self.kube.kubectl("delete", "clusterrolebinding", "tests-on-call", "--ignore-not-found")

    def _state_of(self, pod):
        [pid], cgroup = self.pids(pod), self.container_cgroup(pod)
        return pid, self.sh(f"grep -E '^(State|ShdPnd|TracerPid)' /proc/{pid}/status; cat {cgroup}/cpu.max || true")

    def release(self, pod, action, first=None, backoff=0):
        """Runs the next step's command as someone who has only the role podthaw-release, and times it."""
        record = self.kube.record_with(pod, "status.diagnosis.remedies.0.action", first or action, 180)
        assert not [done for done in record["status"].get("actions", ()) if "release" not in done]
        command = re.search("`kubectl podthaw (release .*?)`", record["status"]["diagnosis"]["nextStep"])[1]
        with ThreadPoolExecutor(1) as pool:
            arguments = (
                *shlex.split(command),
                *[f"--action={action}"] * bool(first),
                "--yes",
                f"--as={ON_CALL}",
                "-o",
                "json",
            )
            running = pool.submit(self.kube.cli, *arguments, status=(0, 1))
            until(lambda: running.done() or dig(self.kube.record(pod), "status.phase") == "Resolved", 400)
            gone_at, result = self.kube.now(), running.result()
        print(f"$ kubectl podthaw {command}\n{result.stderr}")
        release = json.loads(result.stdout)
        seconds = gone_at - parse_time(release["metadata"]["creationTimestamp"])
        print(f"{action}: gone {seconds:.0f} s after the approval")
        assert result.returncode == 0 and (release["spec"]["action"], release["status"]["phase"]) == (
            action,
            "Succeeded",
        )
        [done] = [a for a in self.kube.record(pod)["status"]["actions"] if a["id"] == release["metadata"]["uid"]]
        assert done["requestedBy"] == ON_CALL and not self.kube.find(pod)
        assert seconds <= 30 * SLOWDOWN + backoff
        assert self._state_of(self.bystander) == self._bystanders_state
        assert dig(self.kube.find(self.bystander), "status.containerStatuses.0.restartCount") == 0
        return release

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
