"""The sidecar notices each container's end once, from the pod's status or its cgroup. Nothing is traced here."""

import json
import time

import pytest

from podthaw.api.kinds import EVENT, NODE_USAGE, POD, SNAPSHOT
from podthaw.api.record import format_time
from tests.support.fake_node import container_id
from tests.support.kube import dig, until
from tests.support.metrics import metric

BUSY = ("sh", "-c", "while :; do i=0; while [ $i -lt 5000 ]; do i=$((i+1)); done; sleep 0.1; done")


def ended(key, code, ago=0, ran=30, reason="Error"):
    at = time.time() - ago
    facts = {"exitCode": code, "reason": reason, "startedAt": format_time(at - ran), "finishedAt": format_time(at)}
    return {"terminated": facts | {"containerID": f"containerd://{container_id(key)}"}}


def status(key, state, last=None):
    return [
        {"name": "app", "containerID": f"containerd://{container_id(key)}", "state": state, "lastState": last or {}}
    ]


def crash(world, pod, key, code, **when):
    state = {"waiting": {"reason": "CrashLoopBackOff"}}
    world.set_status(pod, phase="Running", containerStatuses=status(key, state, ended(key, code, **when)))


def lines(sidecar):
    return [json.loads(line) for line in sidecar.log.read_text().splitlines() if line.startswith("{")]


def told(sidecar):
    return sorted((line["pod"], line["by"]) for line in lines(sidecar))


def snapshots(world, reason):
    found = world.kube.items(SNAPSHOT, world.namespace, labelSelector=f"podthaw.dev/reason={reason}")
    return {snapshot["spec"]["podName"]: snapshot["status"] for snapshot in found}


def test_each_bad_ending_is_told_once_and_a_good_one_not_at_all(world, kube):
    world.start_operator()
    node = world.node("v2")
    node.finishes_pods = False
    crasher = node.run("crasher", BUSY)
    evicted, forced, lost = (node.run(name) for name in ("evicted", "forced", "lost"))
    job = node.run("job", restart_policy="Never")
    until(lambda: dig(kube.usage(crasher.pod), "cpu.millicores") and kube.usage(forced.pod))

    end = ended(crasher.key, 3)
    world.set_status(crasher.pod, containerStatuses=status(crasher.key, end))
    world.set_status(crasher.pod, containerStatuses=status("second", {"running": {}}, end))
    crash(world, crasher.pod, "never seen running", 3)

    # The kubelet tells of the exit before it tells of the eviction.
    world.set_status(evicted.pod, containerStatuses=status(evicted.key, ended(evicted.key, 0, reason="Completed")))
    gone = {"terminated": {"exitCode": 137, "reason": "ContainerStatusUnknown"}}
    world.set_status(lost.pod, containerStatuses=[{"name": "app", "state": {"waiting": {}}, "lastState": gone}])
    world.set_status(job.pod, phase="Succeeded", containerStatuses=status(job.key, ended(job.key, 0)))
    preempted = {"type": "DisruptionTarget", "status": "True", "reason": "PreemptionByScheduler"}
    world.set_status(forced.pod, conditions=[preempted | {"lastTransitionTime": format_time(time.time())}])
    kube.delete_pod(forced.pod, grace=0)
    time.sleep(2.5)
    world.set_status(evicted.pod, phase="Succeeded", reason="Evicted", message="The node was low on resource: memory. ")

    expected = [("crasher", "Itself"), ("crasher", "Itself"), ("evicted", "Eviction"), ("lost", "Unknown")]
    until(lambda: told(node.sidecar) == expected, 20, lambda: told(node.sidecar))
    forced.process.kill()  # only its cgroup tells of that
    until(lambda: ("forced", "Preemption") in told(node.sidecar), 20, lambda: told(node.sidecar))

    line = next(line for line in lines(node.sidecar) if line["containerID"] == container_id(crasher.key))
    assert (line["event"], line["namespace"], line["exitCode"]) == ("ContainerEnded", world.namespace, 3)
    assert metric(node.sidecar.get("/metrics"), "podthaw_container_endings_total", by="Itself") == 2
    until(lambda: snapshots(world, "Ended").keys() == {"crasher", "evicted", "forced", "lost"}, 20)
    last_minute = snapshots(world, "Ended")["evicted"]
    assert last_minute["memory"]["workingSetBytes"] == 10 << 20 and 0 < last_minute["windowSeconds"] <= 60
    assert [process["command"] for process in last_minute["processes"]] == ["sleep"]
    assert until(lambda: snapshots(world, "Completed")).keys() == {"job"}
    assert not snapshots(world, "Deleted")
    unavailable = dig(kube.get(NODE_USAGE, node.name), "status.unavailable")
    assert any("signals" in one.values() and "--root" in str(one) for one in unavailable), unavailable

    [past] = kube.cli_items("history", "-n", world.namespace, "evicted")
    assert past["ending"] == "Failed" and [(m["type"], m["reason"]) for m in past["marks"]] == [("Ended", "Eviction")]
    text = kube.cli("history", "-n", world.namespace, "crasher").stdout
    assert text.count(" Ended: ") == 2 and " Restarted: " not in text


@pytest.mark.parametrize("mebibytes", [64, 0], ids=["with the history", "without it"])
def test_a_new_sidecar_tells_what_it_missed_and_nothing_twice(world, kube, mebibytes):
    world.configure(history={"maxMebibytes": mebibytes}, publishing={"namespaces": [world.namespace]})
    if mebibytes:  # so that only the history can know
        world.configure(retention={"endingsPerCluster": 0}, publishing={"namespaces": [world.namespace]})
    world.start_operator()
    node = world.node("v2")
    before, away, rebooted, ancient = (node.run(name) for name in ("before", "away", "rebooted", "ancient"))
    unwatched = node.run("unwatched", namespace=kube.new_namespace())
    until(lambda: kube.usage(before.pod))
    crash(world, before.pod, before.key, 1)
    crash(world, unwatched.pod, unwatched.key, 1)
    until(lambda: told(node.sidecar) == [("before", "Itself")], 20)
    node.sidecar.popen.terminate()
    node.sidecar.popen.wait()

    crash(world, away.pod, away.key, 137, ago=2)
    crash(world, rebooted.pod, rebooted.key, 255, ran=time.clock_gettime(time.CLOCK_BOOTTIME) + 600, reason="Unknown")
    crash(world, ancient.pod, ancient.key, 1, ago=30 * 86400)
    sidecar = node.start_sidecar()
    until(lambda: len(told(sidecar)) >= 2, 20, lambda: told(sidecar))
    time.sleep(1)
    assert told(sidecar) == [("away", "Unknown"), ("rebooted", "NodeRestart")]


def test_a_crowd_of_probe_kills_shares_a_few_lists_of_events(world, kube):
    world.start_operator()
    proxy = world.proxy()
    node = world.node("v2", server=proxy.url)
    probe = {"tcpSocket": {"port": 80}, "periodSeconds": 1}
    spec = {"nodeName": node.name, "containers": [{"name": "app", "image": "none", "livenessProbe": probe}]}
    first = node.run("first")
    until(lambda: kube.usage(first.pod))
    for number in range(30):
        pod = kube.create(POD, POD.document({"name": f"web-{number}", "namespace": world.namespace}, spec=spec))
        subject = POD.reference(f"web-{number}", pod["metadata"]["uid"])
        event = EVENT.document({"name": f"kill-{number}", "namespace": world.namespace}) | {
            "involvedObject": subject | {"namespace": world.namespace, "fieldPath": "spec.containers{app}"},
            "reason": "Killing",
            "message": "Container app failed liveness probe, will be restarted",
            "lastTimestamp": format_time(time.time() - 1),
        }
        kube.create(EVENT, event)
        crash(world, pod, f"web-{number}", 143)
    until(lambda: len(lines(node.sidecar)) == 30, 30, lambda: told(node.sidecar))
    assert {(line["by"], line.get("isLikely")) for line in lines(node.sidecar)} == {("LivenessProbe", None)}
    assert 1 <= len([path for _, method, path, _ in proxy.requests if method == "GET" and "/events" in path]) <= 4
