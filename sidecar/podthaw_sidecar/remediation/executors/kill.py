"""Kill: SIGKILL for the pod's tasks, but for its sandbox, which is the kubelet's to stop."""

import time

from podthaw.api.stuck import Outcome
from podthaw.kernel.discovery import detect_layout, find_pod
from podthaw.kernel.members import TaskLister
from podthaw.kernel.tree import LiveTree
from podthaw.rules.samples import TaskSample
from podthaw.rules.stuck.roles import sandbox_pids
from podthaw.rules.text import count, listing
from podthaw_sidecar.remediation.executor import Begun, Executor, Permit, Result
from podthaw_sidecar.remediation.release import Release


class Kill(Executor):
    def __init__(self, tree: LiveTree, permit: Permit) -> None:
        """Whom to spare is read from the node, since the lists in the evidence are cut."""
        uid, named = permit.pod_uid, set(permit.pod.container_names if permit.pod else ())
        layout = detect_layout(tree, every_hierarchy=True)
        cgroups = find_pod(tree, layout, uid)
        others = TaskLister(tree, layout).outside_containers(cgroups, named)
        sandbox = sandbox_pids(others or [], named) | {task.pid for task in permit.evidence.tasks if task.sandbox}
        self._release = Release(tree, uid, [t.pid for t in others or () if t.pid in sandbox and self._spares(t)])
        if others is None:
            self._release.problems.append("a process that may be the runtime's own could not be read")
        self._killed: set[int] | None = None

    def _spares(self, sandbox_process: TaskSample) -> bool:
        return True

    def plan(self) -> str:
        return f"kill {count(len(self._release.pids()), 'process')}"

    def carry_out(self) -> None:
        if not self._release.problems:
            self._killed = self._release.kill()

    def _done(self) -> str:
        if self._killed is None:
            return "Did not kill every task, and thawed nothing"
        return f"Killed {count(len(self._killed), 'process')}"

    def verify(self, deadline: float) -> Result:
        while (left := self._release.survivors()) and time.monotonic() < deadline:
            time.sleep(0.1)
        remarks = self._release.problems + ([f"still there: PID {listing(map(str, sorted(left)), 5)}"] if left else [])
        outcome = Outcome.FAILED if left or self._killed is None else Outcome.SUCCEEDED
        return Result(outcome, f"{self._done()}; {'; '.join(remarks) or 'no task is left'}.")

    @classmethod
    def resume(cls, tree: LiveTree, begun: Begun) -> Result:
        release = Release(tree, begun.pod_uid)
        if release.survivors() or not release.all_visible():
            return Result(Outcome.INTERRUPTED, "The sidecar restarted before the pod's tasks were gone.")
        release.thaw()  # with no task left, this is all that can remain to be done
        return Result(Outcome.SUCCEEDED, "The sidecar restarted midway; no task is left.")


EXECUTOR = Kill
