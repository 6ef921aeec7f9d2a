"""UnfreezeFilesystem: undoes an fsfreeze."""

from podthaw.kernel.tree import LiveTree
from podthaw_sidecar.remediation.children import system_call
from podthaw_sidecar.remediation.executor import Impossible, Permit, SingleStep
from podthaw_sidecar.remediation.mount_tables import namespace_holders, shows


class UnfreezeFilesystem(SingleStep):
    leaves_a_trace = False

    def __init__(self, tree: LiveTree, permit: Permit) -> None:
        super().__init__(tree, permit)
        self._path, self._device = self.values["mount"], self.values["device"]
        self._pids = [pid for pid in namespace_holders(permit.evidence) if shows(tree, pid, self._path, self._device)]
        if not self._pids:
            raise Impossible(f"That filesystem is not mounted on {self._path} now, or its path is not text.")

    def plan(self) -> str:
        return f"unfreeze {self._path}"

    def act(self) -> str:
        system_call("unfreeze", f"{self.tree.prefix}proc/{self._pids[0]}", self._path, self._device)
        return f"Unfroze {self._path}"


EXECUTOR = UnfreezeFilesystem
