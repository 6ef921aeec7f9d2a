"""ResumeProcess: SIGCONT for a shim, the runtime or the kubelet."""

import signal

from podthaw.kernel.tree import LiveTree
from podthaw_sidecar.remediation.executor import Begun, Impossible, SingleStep
from podthaw_sidecar.remediation.signals import signal_if, status_of


class ResumeProcess(SingleStep):
    def plan(self) -> str:
        return f"resume {self.values['process']}"

    def _still_it(self) -> list[int]:
        status = status_of(self.tree, pid := int(self.values["pid"]))
        return [pid] if status and status.command == self.values["command"] else []

    def act(self) -> str:
        if not signal_if([int(self.values["pid"])], self._still_it, signal.SIGCONT):
            raise Impossible(f"{self.values['process']} is gone.")
        return f"Resumed {self.values['process']}"

    @classmethod
    def missing_effect(cls, tree: LiveTree, begun: Begun) -> str | None:
        status = status_of(tree, int(begun.target))
        return {"T": "it is still stopped", "t": "a tracer still holds it"}.get(status.state) if status else None


EXECUTOR = ResumeProcess
