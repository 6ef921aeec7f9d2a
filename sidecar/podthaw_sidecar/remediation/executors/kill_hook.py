"""KillHook: SIGKILL for a hook's command and its children, and not for the application, which is owed its SIGTERM."""

from podthaw.kernel.deadline_tree import DeadlineTree
from podthaw.kernel.discovery import detect_layout, find_pod
from podthaw.kernel.members import TaskLister
from podthaw.kernel.tasks import read_waits
from podthaw.kernel.tree import LiveTree
from podthaw.rules.stuck.roles import exec_trees, is_monitor
from podthaw.rules.text import count, listing, short_id
from podthaw_sidecar.remediation.executor import Impossible, Permit, SingleStep
from podthaw_sidecar.remediation.signals import lives, signal_if, status_of


class KillHook(SingleStep):
    leaves_a_trace = False

    def __init__(self, tree: LiveTree, permit: Permit) -> None:
        super().__init__(tree, permit)
        self._hook = f"the {self.values['hook']} hook of container {self.values['container']}"
        self._pids = self._find()
        if not self._pids:
            raise Impossible(f"No process of {self._hook} can be told from the application's.")

    def _find(self) -> set[int]:
        """From the node, since the lists in the evidence are cut."""
        tree, uid, names = self.tree, self.permit.pod_uid, self.permit.pod.container_names if self.permit.pod else {}
        layout = detect_layout(tree, every_hierarchy=True)
        cgroups = find_pod(tree, layout, uid)
        tasks = [
            task
            for task in TaskLister(tree, layout).outside_containers(cgroups, set()) or ()
            if (key := task.container_id) and (names.get(key) or short_id(key)) == self.values["known_as"]
        ]
        for task, (start_ticks, _, _) in zip(tasks, read_waits(DeadlineTree(tree), tasks), strict=True):
            task.start_ticks = start_ticks
        if len({task.container_id for task in tasks}) != 1:
            return set()
        workload = {task.pid for task in tasks if not is_monitor(task)}
        outside = {task.status.ppid for task in tasks} - workload
        return exec_trees(tasks, {pid: status for pid in outside if pid and (status := status_of(tree, pid))})

    def plan(self) -> str:
        return f"kill {count(len(self._pids), 'process')} of {self._hook}"

    def act(self) -> str:
        self._pids = signal_if(self._find(), self._find)
        if not self._pids:
            raise Impossible(f"Nothing is left of {self._hook}.")
        return f"Killed {count(len(self._pids), 'process')} of {self._hook}"

    def _missing(self) -> str | None:
        left = [str(pid) for pid in sorted(self._pids) if lives(self.tree, pid)]
        return f"PID {listing(left, 5)} is still there" if left else None


EXECUTOR = KillHook
