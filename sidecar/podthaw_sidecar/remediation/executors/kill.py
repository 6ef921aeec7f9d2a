"""Kill: SIGKILL for the pod's tasks, but for its sandbox, which is the kubelet's to stop."""

import time

from podthaw.api.stuck import Evidence, Outcome, TaskEvidence
from podthaw.kernel.tree import LiveTree
from podthaw.rules.text import count, listing
from podthaw_sidecar.remediation.executor import Executor, Result
from podthaw_sidecar.remediation.release import Release


class Kill(Executor):
    def __init__(self, tree: LiveTree, target: tuple[str, ...], evidence: Evidence) -> None:
        [uid] = target
        self._release = Release(tree, uid, [task.pid for task in evidence.tasks if self._spares(task)])
        self._killed: set[int] | None = None

    def _spares(self, task: TaskEvidence) -> bool:
        return task.sandbox

    def plan(self) -> str:
        return f"kill {count(len(self._release.pids()), 'process')}"

    def carry_out(self) -> None:
        self._killed = self._release.kill()

    def _done(self) -> str:
        if self._killed is None:
            return "Did not kill every task, and thawed nothing"
        return f"Killed {count(len(self._killed), 'process')}"

    def verify(self, deadline: float) -> Result:
        while (left := self._release.pids()) and time.monotonic() < deadline:
            time.sleep(0.1)
        remarks = self._release.problems + ([f"still there: PID {listing(map(str, sorted(left)), 5)}"] if left else [])
        outcome = Outcome.FAILED if left or self._killed is None else Outcome.SUCCEEDED
        return Result(outcome, f"{self._done()}; {'; '.join(remarks) or 'no task is left'}.")

    @classmethod
    def resume(cls, tree: LiveTree, pod_uid: str) -> Result:
        release = Release(tree, pod_uid)
        if release.pids() or not release.all_visible():
            return Result(Outcome.INTERRUPTED, "The sidecar restarted before the pod's tasks were gone.")
        release.thaw()  # with no task left, this is all that can remain to be done
        return Result(Outcome.SUCCEEDED, "The sidecar restarted midway; no task is left.")


EXECUTOR = Kill
