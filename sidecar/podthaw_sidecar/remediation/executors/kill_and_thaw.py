"""KillAndThaw: SIGKILL for the pod's tasks, and only then a thaw, so that none runs user code again."""

from collections.abc import Sequence

from podthaw.rules.samples import TaskSample
from podthaw.rules.text import listing
from podthaw.rules.waits import is_shim
from podthaw_sidecar.remediation.executors.kill import Kill


class KillAndThaw(Kill):
    _thawed: Sequence[str] = ()

    def _spares(self, sandbox_process: TaskSample) -> bool:
        """The sandbox is about to be thawed too, so only the runtime's own processes are spared."""
        return is_shim(sandbox_process.status.command)

    def plan(self) -> str:
        return f"{super().plan()} and thaw {listing(map(self._release.name, self._release.frozen_cgroups()), 2)}"

    def carry_out(self) -> None:
        super().carry_out()
        if self._killed is not None:
            self._thawed = self._release.thaw()

    def _done(self) -> str:
        return super()._done() + (f" and thawed {listing(self._thawed, 2)}" if self._thawed else "")


EXECUTOR = KillAndThaw
