"""ResumeDevice: resumes a suspended device-mapper device."""

from podthaw.kernel import parse
from podthaw.kernel.sharing import mapped_device
from podthaw.kernel.tree import LiveTree
from podthaw.node.root import node_root
from podthaw_sidecar.remediation.children import system_call
from podthaw_sidecar.remediation.executor import Begun, SingleStep


class ResumeDevice(SingleStep):
    def plan(self) -> str:
        return f"resume the device {self.values['device']}"

    def act(self) -> str:
        system_call("resume_device", f"{node_root(self.tree.prefix)}dev/mapper/control", self.values["device"])
        return f"Resumed the device {self.values['device']}"

    @classmethod
    def missing_effect(cls, tree: LiveTree, begun: Begun) -> str | None:
        folder = mapped_device(tree, begun.target)
        return "the device is still suspended" if folder and parse.number(tree.read(f"{folder}/dm/suspended")) else None


EXECUTOR = ResumeDevice
