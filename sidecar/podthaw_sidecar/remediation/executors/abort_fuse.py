"""AbortFuse: fails every request on one FUSE connection, which wakes the tasks that wait for its server."""

import os

from podthaw.node.root import node_root
from podthaw.rules.stuck.mounts import FUSE_CONNECTIONS
from podthaw_sidecar.remediation.children import system_call
from podthaw_sidecar.remediation.executor import SingleStep
from podthaw_sidecar.remediation.release import write_kernel_file


class AbortFuse(SingleStep):
    leaves_a_trace = False

    def plan(self) -> str:
        return f"abort the FUSE connection of {self.values['mount']}"

    def act(self) -> str:
        connection = self.values["connection"]
        file = f"{node_root(self.tree.prefix)}{FUSE_CONNECTIONS}/{connection}/abort"
        if os.path.exists(file):
            write_kernel_file(file, b"1")
        else:
            system_call("abort_fuse", f"{self.tree.prefix}{FUSE_CONNECTIONS}", connection)
        return f"Aborted the FUSE connection of {self.values['mount']}"


EXECUTOR = AbortFuse
