"""KillTracer: SIGKILL for the process that traces one of the pod's tasks."""

from podthaw.kernel.deadline_tree import DeadlineTree
from podthaw.kernel.tasks import read_status
from podthaw_sidecar.remediation.outsider import KillOutsider
from podthaw_sidecar.remediation.signals import status_of


class KillTracer(KillOutsider):
    def still_in_the_way(self) -> bool:
        tree = DeadlineTree(self.tree)
        traced = (read_status(tree, task.pid, task.tid) for task in self.permit.evidence.tasks if task.tracer)
        threads = {status.tracer_pid for status in traced if status and status.tracer_pid}
        return any((status := status_of(self.tree, tid)) and (status.pid or tid) == self.pid for tid in threads)


EXECUTOR = KillTracer
