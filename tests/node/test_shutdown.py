"""Pods in their grace period, a force deletion, and a tmpfs that outlives restarts, with a real kubelet."""

import json
import time

from podthaw.api.kinds import NODE_USAGE
from tests.support.kube import dig, until

GRACE = 150
IN_GRACE = {
    "no-handler": ("sleep 1000; :", "NoSignalHandler"),
    "wrapper": ("/test/workloads idle; :", "SignalNotPassedOn"),
    "slow": ("trap 'sleep 1000' TERM; sleep 1000 & wait", "SlowShutdown"),
}
FILLS = "cat /dev/zero >> /data/fill"


def test_pods_that_take_their_time_say_why_and_are_not_stuck(node, kube):
    node.configure(intervals={"stuckAfterSeconds": 300, "windowSeconds": 10})
    scripts = {name: script for name, (script, _) in IN_GRACE.items()}
    scripts |= {"forced": "sleep 1000; :", "prompt": "trap exit TERM; sleep 1000 & wait"}
    pods = {name: node.create(name, script, GRACE) for name, script in scripts.items()}
    # The kubelet sizes the tmpfs by the pod's limit, which the container's own pages reach first.
    tmpfs = node.create(
        "tmpfs", FILLS, volume={"emptyDir": {"medium": "Memory"}}, resources={"limits": {"memory": "64Mi"}}
    )
    for pod in pods.values():
        node.running(pod)
    until(lambda: all(map(kube.usage, pods.values())), 120, "every pod is sampled")
    for name, pod in pods.items():
        if name != "prompt":
            kube.delete_pod(pod)
    # A newer kubelet kills a force-deleted pod in 2 s, unless it is already waiting for it to stop.
    time.sleep(10)
    kube.delete_pod(pods["forced"], grace=0)
    kube.delete_pod(pods["prompt"], grace=0)

    def reasons(name):
        return {event["reason"] for event in kube.events(pods[name])}

    def conditions():
        return " ".join(condition["message"] for condition in dig(kube.usage(tmpfs), "conditions") or ())

    def is_all_there():
        return (
            all(dig(kube.usage(pods[name]), "shutdowns") for name in IN_GRACE)
            and "ProcessesStillRun" in reasons("forced")
            and "emptyDir data" in conditions()
        )

    deadline = time.monotonic() + 50
    while time.monotonic() < deadline and not is_all_there():
        time.sleep(2)
    misses = []
    for name, cause in {
        **{name: cause for name, (_, cause) in IN_GRACE.items()},
        "forced": "ProcessesStillRun",
    }.items():
        said = kube.cli("why", name, "-n", node.namespace, "-o", "json", status=(0, 2))
        answer = json.loads(said.stdout or '{"items": [], "findings": []}')
        print(name, said.stderr, *(f"{f['cause']}: {f['summary']} {f['nextStep']}" for f in answer["findings"]))
        if answer["items"] or cause not in [finding["cause"] for finding in answer["findings"]]:
            misses.append(f"{name} is not {cause}")
    if not dig(kube.get(NODE_USAGE, node.name), "status.forceDeletedPods"):
        misses.append("the NodeUsage lacks the force-deleted pod")
    if "ProcessesStillRun" in reasons("prompt"):
        misses.append("a force-deleted pod that ended at once was told")
    print("tmpfs", words := conditions())
    if "emptyDir data" not in words or "outlives each restart" not in words or "memfd" in words:
        misses.append("the memory emptyDir is not named")

    for name in (*IN_GRACE, "forced"):  # spares the rest of the grace period
        if cgroup := node.cgroup(pods[name]):
            node.sh(f"find {cgroup} -name cgroup.procs -exec cat {{}} + | xargs -r kill -9", check=False)
    assert not misses
    until(lambda: "ProcessesEnded" in reasons("forced"), 60, "the end of the force-deleted pod's processes is told")
