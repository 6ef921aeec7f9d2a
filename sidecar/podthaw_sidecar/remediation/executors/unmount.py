"""Unmount: takes away one of the pod's mounts that nothing holds, and ends an unmount that waits for a dead server."""

from contextlib import suppress

from podthaw.kernel.helpers import read_helpers
from podthaw.kernel.holders import find_holders
from podthaw.kernel.scan import Scan, scan_processes
from podthaw.kernel.tree import LiveTree
from podthaw.rules.text import listing
from podthaw_sidecar.remediation.children import system_call
from podthaw_sidecar.remediation.executor import Begun, Impossible, SingleStep
from podthaw_sidecar.remediation.mount_tables import mount_table, namespace_holders, shows
from podthaw_sidecar.remediation.signals import signal_if

_DETACH_SECONDS = 5


def _search_umounts(tree: LiveTree, path: str, scan: Scan) -> tuple[list[int], bool]:
    """The umount programs that were given this mount point, and whether the search can have missed none."""
    helpers, gaps = read_helpers(tree, scan)
    umounts = [helper for helper in helpers if helper.task.status.command.startswith("umount")]
    complete = scan.finished and not gaps and all(umount.target is not None for umount in umounts)
    return [umount.task.pid for umount in umounts if umount.target == path], complete


def _unmounting(tree: LiveTree, path: str) -> list[int]:
    return _search_umounts(tree, path, scan_processes(tree))[0]


class Unmount(SingleStep):
    verify_seconds = 10

    def plan(self) -> str:
        path = self.values["mount"]
        return {"plain": f"unmount {path}", "force": f"unmount {path} by force"}.get(
            self.values["how"], f"kill the umount that waits for the server of {path}"
        )

    def _require_that_nothing_holds_it(self, path: str) -> None:
        """A forced unmount, unlike a plain one, does not refuse a busy mount."""
        search = find_holders(self.tree, [mount for mount in self.permit.evidence.mounts if mount.path == path])
        sandbox = {task.pid for task in self.permit.evidence.tasks if task.sandbox}
        if not search.finished or any(holder.pid not in sandbox for holder in search.holders):
            raise Impossible(f"A process holds {path} now, or not all could be searched.")

    def _unmount(self, path: str, how: str) -> None:
        for pid in namespace_holders(self.permit.evidence):  # each in turn, since one unmount usually reaches all
            if shows(self.tree, pid, path, self.values["device"]):
                # The mount is gone from the table before the call waits for the server, which `verify` sees.
                with suppress(TimeoutError):
                    system_call("unmount", f"{self.tree.prefix}proc/{pid}", path, how, seconds=_DETACH_SECONDS)

    def act(self) -> str:
        path, how, done = self.values["mount"], self.values["how"], []
        if how == "force":
            self._require_that_nothing_holds_it(path)
        if how != "abandon":
            self._unmount(path, how)
            done.append(f"unmounted {path}{' by force' * (how == 'force')}")
        if how != "plain" and (pids := signal_if(_unmounting(self.tree, path), lambda: _unmounting(self.tree, path))):
            done.append(f"killed the umount (PID {listing(map(str, sorted(pids)))}) that waited for the server")
        if not done:
            raise Impossible(f"No umount of {path} was found any more. The next diagnosis tells whether it has ended.")
        sentence = " and ".join(done)
        return sentence[0].upper() + sentence[1:]

    @classmethod
    def missing_effect(cls, tree: LiveTree, begun: Begun) -> str | None:
        scan = scan_processes(tree)
        tables = [mount_table(tree, pid) for pid in (1, *(daemon.pid for daemon in scan.daemons))]
        if any(mount.path == begun.target for table in tables for mount in table or ()):
            return "it is still mounted"
        umounts, complete = _search_umounts(tree, begun.target, scan)
        if umounts:
            return "an umount of it still hangs"
        if None in tables or not complete:
            return "not every process and mount table could be read, so it may still be mounted or hang"
        return None


EXECUTOR = Unmount
