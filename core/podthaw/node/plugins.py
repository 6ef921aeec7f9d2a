"""Finds the processes of CNI, CSI and DRA plugins that do not get on.

A CNI plugin is a program that the runtime runs for each call, so it is found among the runtime's descendants. The other
plugins, and a network plugin's agent, run in pods, which are known by the node's folders that they mount.
"""

import re
import time
from functools import partial

from msgspec.structs import replace

from podthaw.api.evidence import PluginProcess
from podthaw.api.stuck import Freezer
from podthaw.node import parse
from podthaw.node.cgroups import CgroupReader
from podthaw.node.discovery import CgroupLayout, CgroupSubtree, detect_layout, find_pods, list_pod
from podthaw.node.pool import DeadlinePool
from podthaw.node.scan import ProcessScan
from podthaw.node.threads import read_status, read_tasks, read_waits
from podthaw.node.tree import Tree
from podthaw.node.waits import RUNTIMES, is_shim, wait_of
from podthaw.text import clip
from podthaw.usage.samples import HelperSample, TaskSample

_SECONDS = 2
_STEADY_SECONDS = 1
_MAX_CALLS = 64
_MAX_PLUGINS = 16
_MAX_THREADS = 256  # of one container
_MAX_MOUNTS = 500  # a container's own mounts come first in its table
_call_pool = DeadlinePool(4)
_plugin_pool = DeadlinePool(8)

# In a CNI plugin's environment: CNI_ARGS=K8S_POD_NAME=db-0;K8S_POD_UID=0b5c2a1e-…;IgnoreUnknown=1
_POD_UID = re.compile(rb"\0CNI_ARGS=[^\0]*?K8S_POD_UID=([0-9a-f-]{32,36})")
_OTHER_WORK = b"other"
_SOME_POD = b"unknown"
# The root of a mount, in mountinfo:
#   812 790 254:1 /var/lib/kubelet/plugins/ebs.csi.aws.com /csi rw,relatime - ext4 /dev/vda rw
_PLUGIN_MOUNT = re.compile(rb"\d+ \d+ \S+ \S*/(?:(?:plugins|plugins_registry|cni/net\.d)(?:/\S*)?|kubelet) ")
_FREEING_A_DEVICE = ("netdev_run_todo", "netdev_wait_allrefs")


def _frees_a_device(task: TaskSample) -> bool:
    return any(frame.startswith(_FREEING_A_DEVICE) for frame in (task.wchan or "", *task.stack))


def _with_wait(tree: Tree, task: TaskSample) -> TaskSample:
    [(task.start_ticks, task.wchan, task.stack)] = read_waits(tree, [task])
    return task


def describe_plugin(task: TaskSample) -> PluginProcess:
    wait = wait_of(task.wchan, task.stack)
    waits_for = "NetDevice" if _frees_a_device(task) else wait and wait.blocker
    frames = [frame for frame in (task.wchan, *task.stack) if frame]
    function = next((frame for frame in frames if frame.startswith(_FREEING_A_DEVICE)), next(iter(frames), None))
    return PluginProcess(task.pid, clip(task.status.command, 64), task.status.state, function, waits_for)


def _pod_being_disconnected(tree: Tree, pid: int) -> bytes | None:
    """The environment can hold secrets, so only the pod's UID is kept."""
    if not (environment := tree.glance(f"proc/{pid}/environ")):
        return None
    if b"\0CNI_COMMAND=DEL\0" not in b"\0" + environment:
        return _OTHER_WORK
    uid = _POD_UID.search(b"\0" + environment)
    return uid[1] if uid else _SOME_POD


def _network_call(tree: Tree, pid: int) -> HelperSample | None:
    pod = tree.measure(f"proc/{pid}/cni-del", partial(_pod_being_disconnected, tree, pid))
    threads = [] if pod == _OTHER_WORK else [task for task in read_tasks(tree, pid)[0] if task.status.state != "Z"]
    if not threads or is_shim(threads[0].status.command):
        return None
    task = _with_wait(tree, min(threads, key=lambda task: (task.status.state != "D", task.tid != pid)))
    if pod is None or pod == _SOME_POD:  # it may work for any pod, so only a wait that never ends is worth telling
        return HelperSample(task, None) if _frees_a_device(task) else None
    return HelperSample(task, parse.text(pod))


def read_network_calls(tree: Tree, scan: ProcessScan) -> list[HelperSample]:
    """The CNI plugins that are tearing down a pod's network. The target is that pod's UID. A delegate comes first."""
    pids = [daemon.pid for daemon in scan.daemons if daemon.command in RUNTIMES]
    runtimes = len(pids)
    for parent in pids:
        pids += [pid for pid in scan.children.get(parent, ()) if pid not in pids][: _MAX_CALLS - len(pids)]
    jobs = {(id(tree), pid): partial(_network_call, tree, pid) for pid in reversed(pids[runtimes:])}
    results = _call_pool.run(jobs, _SECONDS) if tree.is_live else {key: job() for key, job in jobs.items()}
    return [call for key in jobs if (call := results.get(key))]


def _is_plugin(tree: Tree, tid: int) -> bool:
    lines = zip(range(_MAX_MOUNTS), tree.lines(f"proc/{tid}/mountinfo"), strict=False)
    return any(_PLUGIN_MOUNT.match(line) for _, line in lines)


def _suspects(tree: Tree, layout: CgroupLayout, uid: str, roots: list[CgroupSubtree]) -> list[tuple[TaskSample, bool]]:
    """The threads of a plugin's pod that are stopped, blocked or frozen, each with whether it is frozen."""
    reader = CgroupReader(tree, layout)
    found = []
    for member in list_pod(tree, layout, uid, roots).members:
        if member.mount != (layout.mount_of("freezer") or roots[0].mount):
            continue
        tids = reader.threads(member.path) or reader.members(member.path)
        if not tids or not _is_plugin(tree, tids[0]):
            continue
        is_frozen = reader.freezer(member.path)[0] == Freezer.FROZEN
        for tid in tids[:_MAX_THREADS]:
            status = read_status(tree, tid, tid)
            if status and (is_frozen or status.state in "DTt"):
                found.append((_with_wait(tree, TaskSample(status.pid or tid, tid, status, member.name)), is_frozen))
    return found


def _has_not_moved(was: TaskSample, task: TaskSample) -> bool:
    """The kernel wakes several times a second while it waits for a network device."""
    is_same_wait = (was.tid, was.status.state) == (task.tid, task.status.state)
    return is_same_wait and (was.status.switches == task.status.switches or _frees_a_device(task))


def find_halted_plugins(tree: Tree) -> list[PluginProcess]:
    """One process for each plugin's pod that has a thread which stays stopped, blocked or frozen. Only on a live node."""
    layout = detect_layout(tree)
    roots = find_pods(tree, layout).roots

    def look_at(uids: list[str]) -> dict[str, list[tuple[TaskSample, bool]]]:
        jobs = {(tree.prefix, uid): partial(_suspects, tree, layout, uid, roots[uid]) for uid in uids}
        return {uid: found for (_, uid), found in _plugin_pool.run(jobs, _SECONDS).items() if found}

    if not (before := look_at(list(roots))):
        return []
    time.sleep(_STEADY_SECONDS)
    halted = []
    for uid, suspects in look_at(list(before)[:_MAX_PLUGINS]).items():
        for task, is_frozen in suspects:
            if any(_has_not_moved(was, task) for was, _ in before[uid]):
                halted.append(replace(describe_plugin(task), pod_uid=uid, frozen=is_frozen))
                break
    return halted
