"""A node whose processes are real and whose cgroups are plain files, and the loads that are put on it."""

import itertools
import os
import random
import shutil
import subprocess
import sys
import time
from collections import deque
from contextlib import ExitStack, suppress

import psutil

from bench.rig import MIB, cpu_seconds, every
from podthaw.api.kinds import POD
from podthaw.api.record import format_time
from tests.support.fake_node import FakeNode, container_id, put
from tests.support.kube import TOP, until
from tests.support.stand_in_daemons import KUBELET, RUNTIME, SOCKET

_ACCOUNT_SECONDS = 0.1
_JOB_SECONDS = 5
_CRASH_AFTER_SECONDS, _CRASH_EVERY_SECONDS = 12, 60
_PRESSURE = "some avg10=0.00 avg60=0.00 avg300=0.00 total=1\nfull avg10=0.00 avg60=0.00 avg300=0.00 total=1\n"
# The lines that podthaw does not need are as many as in a real cgroup, since it has to get past them.
_CPU_STAT = b"usage_usec %d\nuser_usec 1\nsystem_usec 1\nnr_periods 0\nnr_throttled 0\nthrottled_usec 0\nnr_bursts 0\n"
_FILES = {
    "memory.stat": "anon 50000000\nfile 900000\nkernel 90000\nsock 0\nshmem 0\n"
    + "counter_of_no_interest 123456\n" * 15
    + "inactive_file 400000\nslab_reclaimable 5000\n"
    + "another_counter 1\n" * 24,
    "memory.high": "max\n",
    "memory.peak": f"{80 * MIB}\n",
    "memory.swap.current": "0\n",
    "cpu.max": "max 100000\n",
    "pids.max": "max\n",
    "io.stat": "254:0 rbytes=1 wbytes=1 rios=1 wios=1\n",
    **{f"{resource}.pressure": _PRESSURE for resource in ("cpu", "memory", "io")},
}


def _overwrite(path, data):
    """In place, which costs a tenth of replacing the file. The text never gets shorter."""
    with suppress(FileNotFoundError):
        descriptor = os.open(path, os.O_WRONLY)
        os.write(descriptor, data)
        os.close(descriptor)


def _run_key(pod_name, run):
    return f"{pod_name}/app-run-{run}" if run else f"{pod_name}/app"


class _Work:
    """What one pod's cgroups count. With `pid`, that is the CPU time of the process."""

    def __init__(self, pod, containers, millicores=0, pid=None, restless=False):
        self._pod, self._containers = str(pod.folder("")), [str(one.folder("")) for one in containers]
        self._millicores, self._pid, self._restless = millicores, pid, restless
        self._used, self._at, self._factor, self._changed_at = 0, time.monotonic(), 1, 0
        self._earlier = 0

    def go_on_in(self, container):
        """After a restart, when the pod's counter goes on and the container's starts at 0."""
        self._containers, self._at, self._earlier = [str(container.folder(""))], time.monotonic(), 1e6 * self._used
        return self

    def account(self, chance):
        now = time.monotonic()
        if now - self._changed_at >= 1:
            self._changed_at = now
            self._factor = chance.lognormvariate(-0.25, 0.7) if self._restless else chance.uniform(0.8, 1.2)
            if self._restless:
                held = b"%d\n" % (60 * MIB * chance.uniform(0.95, 1.05))
                for folder in (self._pod, *self._containers):
                    _overwrite(f"{folder}/memory.current", held)
        self._used += (now - self._at) * self._millicores * self._factor / 1000
        self._at = now
        with suppress(psutil.Error):
            microseconds = 1e6 * (cpu_seconds(self._pid) if self._pid else self._used)
            _overwrite(f"{self._pod}/cpu.stat", _CPU_STAT % microseconds)
            for folder in self._containers:
                _overwrite(f"{folder}/cpu.stat", _CPU_STAT % ((microseconds - self._earlier) / len(self._containers)))


class Node(ExitStack):
    """A thread keeps the busy pods' counters going."""

    def __init__(self, plane, name):
        super().__init__()
        self.kube, self.name, self._work, self._chance = plane.kube, name, {}, random.Random(0)
        self.tree, self.processes = FakeNode(plane.folder / name, real_proc=True), {}
        self._paused, self._last_state = {}, {}  # of the pods that have crashed
        plane.add_node(name)
        self.callback(lambda: [self._end(uid) for uid in list(self.processes)])
        every(self, _ACCOUNT_SECONDS, self._account)
        self._add_daemons()
        self._add_kernel_log()

    def _add_daemons(self):
        """Without them, the sidecar would keep searching for a kubelet and a runtime, and never call one."""
        socket = self.tree.root / SOCKET
        socket.parent.mkdir(parents=True)
        for program in ([KUBELET, "kubelet", "0.5"], [RUNTIME, "containerd", socket, "runtime.v1.RuntimeService"]):
            daemon = subprocess.Popen([sys.executable, "-c", *program], stdout=subprocess.DEVNULL, cwd=TOP)
            self.callback(daemon.wait)
            self.callback(daemon.kill)
        until(socket.exists)

    def _add_kernel_log(self):
        """A pipe that is held open is as quiet as a well kernel's log."""
        path = self.tree.root / "dev/kmsg"
        path.parent.mkdir()
        os.mkfifo(path)
        self.callback(os.close, os.open(path, os.O_RDWR))

    def _account(self):
        for work in list(self._work.values()):
            work.account(self._chance)

    def _end(self, uid):
        self._work.pop(uid, None)
        for process in self.processes.pop(uid):
            process.kill()
            process.wait()

    def _set_status(self, pod, phase, state):
        name, names = pod["metadata"]["name"], [container["name"] for container in pod["spec"]["containers"]]
        statuses = [
            {"name": one, "containerID": f"containerd://{container_id(f'{name}/{one}')}", "state": state}
            for one in names
        ]
        is_ready = phase == "Running"
        statuses = [one | {"ready": is_ready} for one in statuses]
        conditions = [{"type": "Ready", "status": str(is_ready)}]
        status = {"status": {"phase": phase, "conditions": conditions, "containerStatuses": statuses}}
        self.kube.request("PATCH", POD.path(name, "default") + "/status", status, "application/merge-patch+json")

    def add_pod(self, name, commands, threads=1, busy=False, containers=1, restart_policy="Always", **work):
        """The first command runs in the sandbox if there are several, and the rest are dealt out to the containers.

        With `busy`, the cgroups count what the last command uses. With `millicores`, they count that much.
        """
        name, names = f"{self.name}-{name}", ["app", *(f"app-{number}" for number in range(1, containers))]
        spec = {"nodeName": self.name, "containers": [{"name": one, "image": "none"} for one in names]}
        spec["restartPolicy"] = restart_policy
        pod = self.kube.create(POD, POD.document({"name": name, "namespace": "default"}, spec=spec))
        self._set_status(pod, "Running", {"running": {}})
        uid = pod["metadata"]["uid"]
        self.processes[uid] = [subprocess.Popen(list(map(str, command))) for command in commands]
        pids, top = [process.pid for process in self.processes[uid]], self.tree.pod(uid)
        sandbox, *apps = (top.container(f"{name}/{one}") for one in ("sandbox", *names))
        sandbox.set_pids(*pids[:-1][:1])
        for number, app in enumerate(apps):
            app.set_pids(*pids[len(pids) > 1 :][number::containers])
        for cgroup in (top, sandbox, *apps):
            cgroup.set_memory(60 * MIB)
            for file, text in (_FILES | {"pids.current": f"{threads}\n"}).items():
                put(cgroup.folder("") / file, text)
        if busy or work:
            self._work[uid] = _Work(top, apps, pid=pids[-1] if busy else None, **work)
        return pod

    def crash(self, pod, run):
        """The container's cgroup goes, and the kubelet backs off. The processes stay, to stand in for the next run's."""
        name, uid, now = pod["metadata"]["name"], pod["metadata"]["uid"], time.time()
        key = _run_key(name, run)
        self._paused[uid] = self._work.pop(uid)
        self.tree.pod(uid).container(key).remove()
        ended = {"exitCode": 1, "reason": "Error", "containerID": f"containerd://{container_id(key)}"}
        ended |= {"startedAt": format_time(now - _CRASH_AFTER_SECONDS), "finishedAt": format_time(now)}
        self._last_state[uid] = {"terminated": ended}
        self._set_run(pod, run, {"waiting": {"reason": "CrashLoopBackOff"}})

    def restart(self, pod, run):
        name, uid = pod["metadata"]["name"], pod["metadata"]["uid"]
        app = self.tree.pod(uid).container(_run_key(name, run))
        app.set_pids(*(process.pid for process in self.processes[uid][1:]))
        app.set_memory(60 * MIB)
        for file, text in _FILES.items():
            put(app.folder("") / file, text)
        self._work[uid] = self._paused.pop(uid).go_on_in(app)
        self._set_run(pod, run, {"running": {"startedAt": format_time(time.time())}})

    def _set_run(self, pod, run, state):
        name, is_ready = pod["metadata"]["name"], "running" in state
        container = {"name": "app", "containerID": f"containerd://{container_id(_run_key(name, run))}", "state": state}
        container |= {"lastState": self._last_state[pod["metadata"]["uid"]], "restartCount": run, "ready": is_ready}
        status = {"conditions": [{"type": "Ready", "status": str(is_ready)}], "containerStatuses": [container]}
        path = POD.path(name, "default") + "/status"
        self.kube.request("PATCH", path, {"status": status}, "application/merge-patch+json")

    def finish(self, pod):
        self._end(pod["metadata"]["uid"])
        ended = {"terminated": {"exitCode": 0, "finishedAt": format_time(time.time())}}
        self._set_status(pod, "Succeeded", ended)
        self.tree.pod(pod["metadata"]["uid"]).remove()


def _sandbox(node, binary):
    """With a network namespace of its own where that is allowed, so that the pod has traffic counters to read."""
    if not (pause := node.tree.root / "pause").exists():
        shutil.copy(binary, pause)
    may_unshare = subprocess.run(["unshare", "--net", "true"], capture_output=True).returncode == 0
    return [*["unshare", "--net"] * may_unshare, pause, "threads", 6]


def mostly_idle(node, binary, processes_per_pod=5):
    """100 pods, of which 10 use 50m."""
    sandbox, idle = _sandbox(node, binary), [binary, "threads", 6]
    for number in range(100):
        commands = [sandbox, *[idle] * (processes_per_pod - 2), [*idle, 50 * (number < 10)]]
        node.add_pod(str(number), commands, 6 * processes_per_pod, busy=number < 10)


def at_work(node, binary, pods=110, millicores=45, containers=1, restless=False):
    """The workers give way to all else, and on a small machine they get less than their cgroups count."""
    sandbox, idle = _sandbox(node, binary), [binary, "threads", 6]
    worker = ["chrt", "--idle", 0, *idle, max(1, millicores // containers)]
    commands = [sandbox, *[idle] * (4 - containers), *[worker] * containers]
    threads = 6 * len(commands)
    return [
        node.add_pod(str(number), commands, threads, False, containers, millicores=millicores, restless=restless)
        for number in range(pods)
    ]


def crash_loop(node, binary, pods=110, crashing=50):
    """The headline, of whose pods 50 run for 12 s in each minute: five times as often as at the longest back-off."""
    looping, turns = at_work(node, binary, pods)[:crashing], itertools.count()
    lead = crashing * _CRASH_AFTER_SECONDS // _CRASH_EVERY_SECONDS

    def turn():
        number = next(turns)
        node.crash(looping[number % crashing], number // crashing)
        if (ahead := number + lead) >= crashing:
            node.restart(looping[ahead % crashing], ahead // crashing)

    every(node, _CRASH_EVERY_SECONDS / crashing, turn)


def jobs(node, binary, each_minute=200):
    """Each runs for 5 s, and is deleted 5 s after that."""
    sandbox, numbers, running, finished = _sandbox(node, binary), itertools.count(), deque(), deque()
    at_once = _JOB_SECONDS * each_minute // 60

    def turn():
        commands = [sandbox, ["chrt", "--idle", 0, binary, "threads", 6, 45]]
        running.append(node.add_pod(f"job-{next(numbers)}", commands, 12, restart_policy="Never", millicores=45))
        if len(running) > at_once:
            finished.append(running.popleft())
            node.finish(finished[-1])
        if len(finished) > at_once:
            node.kube.delete_pod(finished.popleft(), grace=0)

    every(node, 60 / each_minute, turn)
