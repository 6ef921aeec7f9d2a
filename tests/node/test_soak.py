"""Pods come and go for SOAK_MINUTES, with every opt-in on. Run it alone: it needs a kubelet that keeps up."""

import itertools
import os
import statistics
import time

import pytest

from podthaw.api.kinds import NODE_USAGE, POD, POD_USAGE, SNAPSHOT, STUCK_POD
from podthaw.api.record import NAMESPACE
from tests.support.kube import dig, until
from tests.support.real_node import FILES

MINUTES = float(os.environ.get("SOAK_MINUTES", 0))
FINALIZER = "example.com/hold"
PROGRAMS = ("podthaw-sidecar", "podthaw-operato")  # as the kernel cuts their names
MOST_KIB_PER_MINUTE = 30
# Each shuts down slowly, and leaves a mark if nothing cut that short.
GRACEFUL = "trap 'sleep 6; touch /test/marks/$HOSTNAME; exit' TERM; ({}) & wait"
CHURN = {
    "idle": {"command": GRACEFUL.format("sleep 1000"), "grace": 30},
    "held": {"command": "sleep 8", "metadata": {"finalizers": [FINALIZER]}},
    "forking": {"command": GRACEFUL.format("while :; do /bin/true; sleep 0.2; done"), "grace": 30},
    "frozen": {"command": ["/test/workloads", "idle"]},
    "threads": {"command": GRACEFUL.format("exec /test/workloads threads 20 50"), "grace": 30},
    "held-threads": {"command": ["/test/workloads", "threads", "20", "50"], "metadata": {"finalizers": [FINALIZER]}},
}
ALLOWED = {"held": {"RemoveFinalizers"}, "held-threads": {"RemoveFinalizers"}, "frozen": {"KillAndThaw"}}


def kind_of(name):
    return name.rpartition("-")[0]


def footprint(node, pid):
    """The minute, resident KiB and open descriptors."""
    read = f"awk '/VmRSS/ {{print $2}}' /proc/{pid}/status; ls /proc/{pid}/fd | wc -l"
    return time.monotonic() / 60, *map(int, node.sh(read).split())


def churn(node):
    """Returns the pods' names, and each program's footprint after each pod."""
    pids = {program: node.sh(f"pgrep -x {program}") for program in PROGRAMS}
    names, alive, readings = [], [], {program: [] for program in PROGRAMS}
    end = time.monotonic() + 60 * MINUTES
    for number, (kind, options) in enumerate(itertools.cycle(CHURN.items())):
        began = time.monotonic()
        names.append(f"{kind}-{number}")
        alive.append(node.start(names[-1], resources={"limits": {"cpu": "200m"}}, **options))
        if kind == "frozen":
            node.freeze(node.cgroup(alive[-1]))
        time.sleep(max(2, began + 10 - time.monotonic()))
        for program, pid in pids.items():
            readings[program].append(footprint(node, pid))
        while len(alive) > (3 if began < end else 0):
            node.kube.delete_pod(alive.pop(0))
        if not alive:
            break
    return names, readings


def drift(program, readings):
    """Growth per minute of memory and of descriptors, after a first third in which caches and pools fill."""
    minutes, memory, descriptors = zip(*readings[len(readings) // 3 :], strict=True)
    slopes = [statistics.linear_regression(minutes, values).slope for values in (memory, descriptors)]
    print(
        f"{program}: {slopes[0]:+.1f} KiB and {slopes[1]:+.2f} descriptors a minute; "
        f"{min(memory)} to {max(memory)} KiB, {min(descriptors)} to {max(descriptors)} descriptors; "
        f"KiB throughout: {[reading[1] for reading in readings[:: max(1, len(readings) // 15)]]}"
    )
    return slopes


@pytest.mark.skipif(not MINUTES, reason="set SOAK_MINUTES")
def test_churn_leaks_nothing_and_signals_no_healthy_pod(node, kube):
    node.configure(intervals={}, killUnkilled=True, forceDelete=True, removableFinalizers=[FINALIZER])
    node.sh(f"rm -rf {FILES}/marks; mkdir {FILES}/marks")
    witness = node.start("witness", ["/test/workloads", "idle"])

    def restarts():
        pods = [*kube.items(POD, NAMESPACE), kube.find(witness)]
        return {pod["metadata"]["uid"]: dig(pod, "status.containerStatuses.0.restartCount") for pod in pods}

    def names_of(kind):
        return [document["metadata"]["name"] for document in kube.items(kind, node.namespace)]

    def records():
        return [record for record in kube.items(STUCK_POD) if record["spec"].get("namespace") == node.namespace]

    before = restarts()
    names, readings = churn(node)
    drifts = [drift(program, readings[program]) for program in PROGRAMS]
    until(lambda: names_of(POD) == names_of(POD_USAGE) == ["witness"], 240, lambda: names_of(POD))
    until(lambda: all(dig(record, "status.phase") == "Resolved" for record in records()))
    actions = [(r["spec"]["podName"], action["action"]) for r in records() for action in r["status"].get("actions", ())]
    marks = set(node.sh(f"ls {FILES}/marks").split())
    print(f"{len(names)} pods, {len(records())} StuckPods, {len(actions)} actions, {len(marks)} clean shutdowns")

    assert restarts() == before
    assert [(name, action) for name, action in actions if action not in ALLOWED.get(kind_of(name), ())] == []
    assert marks == {name for name in names if kind_of(name) not in ALLOWED}
    assert all(memory < MOST_KIB_PER_MINUTE and descriptors < 0.1 for memory, descriptors in drifts)
    assert kube.get(NODE_USAGE, node.name)["status"]["orphanedPods"] == 0
    assert 0 < len(names_of(SNAPSHOT)) <= 30
    kube.configure(retention={"resolvedSeconds": 1, "snapshotSeconds": 1})
    until(lambda: not records() and not names_of(SNAPSHOT), 120)
