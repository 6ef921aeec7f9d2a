"""For each remedy, a node of plain files on which it is offered, and all that it may then touch.

A process that is to be signalled is a real one. The calls that would change a kernel are noted in place of being made;
tests/node makes them.
"""

import shutil
import signal
import socket
import subprocess
import time

from podthaw.node import cri
from podthaw_sidecar.actions.services import SandboxRequest
from tests.support.fake_node import FakeNode, container_id, put

OTHER_UID = "bbbbbbbb-1111-4222-8333-444455556666"
SANDBOX = "5a" * 32


class RemedyScene:
    """`expected` lists the effects, and `react` shows what the kernel would make of them."""

    def __init__(self, root, uid, serve):
        self.node, self.uid, self._serve = FakeNode(root), uid, serve
        self.root, self.cgroup = self.node.root, self.node.pod(uid)
        self.app, self.effects, self.processes = self.cgroup.container("app"), [], []
        self.volume = f"/var/lib/kubelet/pods/{uid}/volumes/kubernetes.io~nfs/data"
        self.unit = {"LoadState": "loaded", "ActiveState": "inactive", "KillMode": "process"}
        self.react = lambda: None
        self.bystander = self.spawn()
        self.node.pod(OTHER_UID).container("other").set_pids(self.bystander)

    def spawn(self, name="app", **facts):
        self.processes.append(subprocess.Popen(["sleep", "600"]))
        self.node.process(self.processes[-1].pid, name, **facts)
        return self.processes[-1].pid

    def end(self):
        for process in self.processes:
            process.kill()
            process.wait()

    def task(self, **facts):
        self.app.set_pids(pid := self.spawn(**{"inner": 1} | facts))
        return pid

    def _kills(self, *pids):
        self.expected = [("signal", pid, signal.SIGKILL) for pid in pids]
        self.react = lambda: [shutil.rmtree(self.root / f"proc/{pid}", ignore_errors=True) for pid in pids]

    def _blocked_on(self, kind, source, frame):
        pid = self.task(state="D", stack=[frame], kill=True)
        for seen_by in (1, pid):
            self.node.set_mounts(("/mnt/data", kind, source), pid=seen_by)
        return pid

    def _calls(self, name, *arguments):
        self.expected = [("call", name, *arguments)]

    def ResumeProcess(self):
        shim = self.spawn("containerd-shim", state="T")
        self.task(ppid=shim)
        self.expected = [("signal", shim, signal.SIGCONT)]
        self.react = lambda: self.node.process(shim, "containerd-shim")

    def LiftLimits(self):
        self.task(kill=True)
        unkilled = self.cgroup.container("unkilled")  # which keeps the pod's own limit in place
        unkilled.set_pids(self.spawn())
        self.app.set_memory(100, limit=100)
        self.expected = [("write", f"{self.app.folder('')}/memory.max", b"max")]

    def UnfreezeFilesystem(self):
        self._blocked_on("ext4", "/dev/sdb", "percpu_rwsem_wait")
        self._calls("unfreeze", f"{self.root}/proc/1", "/mnt/data", "0:50")

    def ResumeDevice(self):
        self._blocked_on("ext4", "/dev/mapper/crypt", "io_schedule")
        block = self.root / "sys/devices/virtual/block"
        for folder, name, number, suspended in (
            ("dm-0", "pool", "253:0", 1),
            ("dm-1", "crypt", "0:50", 0),
            ("dm-2", "unrelated", "253:2", 1),
        ):
            for file, text in (("dm/name", name), ("dev", number), ("dm/suspended", suspended)):
                put(block / folder / file, f"{text}\n")
        put(block / "dm-0/holders/dm-1", "")
        self._calls("resume_device", f"{self.root}/dev/mapper/control", "pool")
        self.react = lambda: put(block / "dm-0/dm/suspended", "0\n")

    def KillHook(self):
        shim = self.spawn("containerd-shim")
        app = self.task(ppid=shim)
        hook, worker = self.spawn("sh", ppid=shim, start=200), self.spawn(ppid=app, start=300)
        child = self.spawn("curl", ppid=hook, start=201)
        self.app.set_pids(app, hook, worker, child)
        self._kills(hook, child)

    def KillTracer(self):
        tracer = self.spawn("strace")
        self.node.process(tracer, "worker", tid=(thread := 4_000_000))
        shutil.copytree(self.root / f"proc/{tracer}/task/{thread}", self.root / f"proc/{thread}")
        self.task(state="t", tracer=thread)
        self._kills(tracer)

    def KillHolder(self):
        holder = self.spawn("backup")
        for seen_by in (1, holder):
            self.node.set_mounts((self.volume, "tmpfs", "tmpfs"), pid=seen_by)
        (self.root / f"proc/{holder}/cwd").symlink_to(self.volume)
        self._kills(holder)

    def serve_runtime(self, sandboxes):
        def noting(method):
            def answer(request):
                self.effects.append((method, request.pod_sandbox_id))
                sandboxes[:] = [s for s in sandboxes if method == "StopPodSandbox" or s.id != request.pod_sandbox_id]
                return cri.Empty()

            return SandboxRequest, answer

        answers = {
            "Version": cri.Version("containerd"),
            "Status": cri.StatusResponse(),
            "ListContainers": cri.Containers(),
        }
        routes = {name: (cri.Empty, lambda _, answer=answer: answer) for name, answer in answers.items()}
        routes["ListPodSandbox"] = cri.Empty, lambda _: cri.Sandboxes(sandboxes)
        routes |= {method: noting(method) for method in ("StopPodSandbox", "RemovePodSandbox")}
        (self.root / "run/containerd").mkdir(parents=True)
        self._serve(
            self.root / "run/containerd/containerd.sock",
            {f"/runtime.v1.RuntimeService/{n}": r for n, r in routes.items()},
        )

    def RemoveSandbox(self):
        sandboxes = [
            cri.Sandbox(SANDBOX, cri.SandboxMetadata(self.uid)),
            cri.Sandbox("6b" * 32, cri.SandboxMetadata(OTHER_UID)),
        ]
        self.serve_runtime(sandboxes)
        self.expected = [("StopPodSandbox", SANDBOX), ("RemovePodSandbox", SANDBOX)]

    def RestartService(self):
        self.task()
        (self.root / "run/containerd/io.containerd.runtime.v2.task/k8s.io").mkdir(parents=True)
        self.expected = [("systemctl", "restart", "--no-block", "--", "containerd.service")]
        self.react = lambda: self.unit.update(
            ActiveState="active", ActiveEnterTimestampMonotonic=int(time.monotonic() * 1e6)
        )

    def Unmount(self):
        self.node.process(1, "systemd")  # a process that cannot be read would leave the outcome in doubt
        self.node.set_mounts((self.volume, "nfs4", "192.0.2.9:/export"), ("/mnt/other", "nfs4", "192.0.2.9:/other"))
        put(self.root / "dev/kmsg", "5,1,999000000,-;nfs: server 192.0.2.9 not responding, still trying\n")
        self._calls("unmount", f"{self.root}/proc/1", self.volume, "force")
        self.react = lambda: self.node.set_mounts()

    def Unmount_ceph(self):
        self.Unmount()
        self.node.set_mounts((self.volume, "ceph", "192.0.2.9:6789,192.0.2.10:6789:/volumes/a"))
        put(self.root / "dev/kmsg", "4,1,999000000,-;libceph: mon0 (1)192.0.2.9:6789 socket closed (con state OPEN)\n")

    def RestartService_crio(self):
        self.task()
        self.crio = self.spawn("crio")
        self.unit |= {"ActiveState": "active", "MainPID": self.crio}
        (self.root / "run/crio").mkdir(parents=True)
        listener = socket.socket(socket.AF_UNIX)  # bound and not listening, so that calls are refused
        listener.bind(str(self.root / "run/crio/crio.sock"))
        listener.close()

    def AbortFuse(self):
        pid = self._blocked_on("fuse.bucket", "bucket", "request_wait_answer")
        for seen_by in (1, pid):  # the first has no request open, so it is not the one
            self.node.set_mounts(
                ("/var/lib/lxcfs", "fuse.lxcfs", "lxcfs"), ("/mnt/data", "fuse.bucket", "bucket"), pid=seen_by
            )
        for connection, waiting in ((50, 0), (51, 1)):
            put(self.root / f"sys/fs/fuse/connections/{connection}/waiting", f"{waiting}\n")
            put(self.root / f"sys/fs/fuse/connections/{connection}/abort", "")
        self.expected = [("write", f"{self.root}/sys/fs/fuse/connections/51/abort", b"1")]

    def KillOrphans(self):
        self._kills(self.task())
        gone = self.react
        self.react = lambda: (gone(), self.app.set_pids())

    def pod_status(self, action):
        if action == "KillHook":
            return {"name": "app", "state": {"waiting": {"reason": "ContainerCreating"}}}
        ended = action in ("KillHolder", "Unmount", "Unmount_ceph", "RemoveSandbox")
        state = {"terminated": {"exitCode": 137}} if ended else {"running": {}}
        return {"name": "app", "containerID": f"containerd://{container_id('app')}", "state": state}
