"""What force deletion needs beside the kernel to be Safe, while the kubelet is not done with a pod."""

from contextlib import ExitStack
from pathlib import Path
from tempfile import TemporaryDirectory

from podthaw.api.evidence import RuntimeEvidence, RuntimeReply
from podthaw.node import cri
from tests.support import grpc_server
from tests.support.fake_node import put

# For an Evidence: the runtime lists nothing of the pod, and the logs were read.
WITNESSED = {"runtime": RuntimeEvidence("containerd", RuntimeReply.ANSWERED), "logs_read": True}


class Witnesses:
    """Gives a node of plain files a runtime that lists no pod, and a kubelet's log with no error."""

    def __init__(self, root=None):
        """Without a root it makes one, whose path is short enough for a socket."""
        self._stack = ExitStack()
        self.root = root = root or Path(self._stack.enter_context(TemporaryDirectory(ignore_cleanup_errors=True)))
        put(root / "var/log/kubelet.log", "")
        (root / "run/containerd").mkdir(parents=True, exist_ok=True)
        answers = {
            "Version": cri.Version("containerd"),
            "Status": cri.StatusResponse(),
            "ListPodSandbox": cri.Sandboxes(),
            "ListContainers": cri.Containers(),
        }
        routes = {f"/runtime.v1.RuntimeService/{name}": (cri.Empty, lambda _, a=a: a) for name, a in answers.items()}
        start = self._stack.enter_context(grpc_server.serving())
        start(root / "run/containerd/containerd.sock", routes)

    def stop(self):
        self._stack.close()
