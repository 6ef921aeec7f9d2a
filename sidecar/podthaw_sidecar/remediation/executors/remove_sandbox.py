"""RemoveSandbox: has the runtime stop and remove the sandboxes of a pod that has no task left."""

import threading
import time
from dataclasses import dataclass
from typing import Annotated

from pure_protobuf.annotations import Field
from pure_protobuf.message import BaseMessage

from podthaw.api.findings import Reply
from podthaw.api.stuck import Outcome
from podthaw.errors import first_line
from podthaw.kernel.tree import LiveTree
from podthaw.node import cri
from podthaw.node.root import node_root
from podthaw.node.runtime import ANSWER_SECONDS, read_runtime
from podthaw.rules.stuck.quoting import clip_middle
from podthaw.rules.text import listing, short_id
from podthaw_sidecar.remediation.executor import Begun, Impossible, Permit, Result, SingleStep

# Closing the connection cancels the runtime's network teardown. CRI-O then marks the network as stopped all the same,
# and the pod's address leaks (server/sandbox_network.go). So the calls run in a thread, and outlast our report of them.
_CALL_SECONDS = 3600
_WAIT_SECONDS = 5  # in the loop that answers for every stuck pod of the node
_REPORT_SECONDS = 130  # CRI-O allows its teardown one minute, and the kubelet allows the whole call two


@dataclass
class SandboxRequest(BaseMessage):
    pod_sandbox_id: Annotated[str, Field(1)] = ""


class RemoveSandbox(SingleStep):
    def __init__(self, tree: LiveTree, permit: Permit) -> None:
        super().__init__(tree, permit)
        runtime = permit.evidence.runtime
        if runtime is None or runtime.socket is None or runtime.reply != Reply.ANSWERED:
            raise Impossible("The runtime does not answer, or its socket was not found.")
        self._socket = node_root(tree.prefix) + runtime.socket.lstrip("/")
        try:
            self._ids = sorted(cri.sandboxes_of(self._socket, ANSWER_SECONDS, permit.pod_uid))
        except OSError as error:
            raise Impossible(f"The runtime does not list its sandboxes: {first_line(error)}.") from error
        if not self._ids:
            raise Impossible("The runtime lists no sandbox of the pod.")
        self._calls = threading.Thread(target=super().carry_out, name="remove-sandbox", daemon=True)

    def carry_out(self) -> None:
        self._calls.start()
        self._calls.join(_WAIT_SECONDS)

    def under_way(self) -> bool:
        return self._calls.is_alive() and time.monotonic() - self._began < _REPORT_SECONDS

    def verify(self, deadline: float) -> Result:
        if self._calls.is_alive():
            return Result(
                Outcome.FAILED,
                f"The runtime has not managed to {self.plan()} in {_REPORT_SECONDS} s. "
                "The call stays open, so it may yet finish.",
            )
        return super().verify(deadline)

    def plan(self) -> str:
        return f"stop and remove the sandbox {listing(map(short_id, self._ids))}"

    def act(self) -> str:
        for sandbox_id in self._ids:
            for method in ("StopPodSandbox", "RemovePodSandbox"):
                try:
                    cri.call(self._socket, _CALL_SECONDS, method, cri.Empty, SandboxRequest(sandbox_id))
                except TimeoutError:
                    raise OSError(f"{method} gave no answer in {_CALL_SECONDS} s") from None
                except OSError as error:
                    raise OSError(clip_middle(first_line(error), 400)) from error
        return f"Stopped and removed the sandbox {listing(map(short_id, self._ids))}"

    @classmethod
    def missing_effect(cls, tree: LiveTree, begun: Begun) -> str | None:
        reading = read_runtime(node_root(tree.prefix), ())
        if reading.runtime is None or reading.runtime.reply != Reply.ANSWERED:
            return "the runtime does not answer"
        return "the runtime still lists a sandbox of the pod" if begun.pod_uid in reading.pods else None


EXECUTOR = RemoveSandbox
