"""Pods on their way out, from real processes through the sidecar to `why`."""

import json

from podthaw.api.kinds import NODE_USAGE
from podthaw.api.record import parse_time
from tests.support.kube import dig, until

IGNORES = ("sh", "-c", "trap '' TERM; exec sleep 600")


def test_a_pod_in_its_grace_period_and_a_force_deleted_one_are_told_and_not_stuck(world, kube):
    world.configure(intervals={"stuckAfterSeconds": 600})
    world.start_operator()
    node, here = world.node("v2"), ("-n", world.namespace)
    deaf, forced, prompt, ordinary = (node.run(name, IGNORES, 300) for name in ("deaf", "db-0", "prompt", "ordinary"))
    until(lambda: all(kube.usage(workload.pod) for workload in node.workloads))
    deleted_at = kube.now()
    for workload, grace in ((deaf, None), (ordinary, None), (forced, 0), (prompt, 0)):
        kube.delete_pod(workload.pod, grace)
    prompt.process.kill()
    ordinary.process.kill()

    def why(*arguments):
        answer = json.loads(kube.cli("why", *arguments, *here, "-o", "json").stdout)
        assert not answer["items"]
        return {(finding["subject"]["name"], finding["cause"]): finding for finding in answer["findings"]}

    def told(workload):
        return {event["reason"] for event in kube.events(workload.pod) if event["reason"].startswith("Processes")}

    until(lambda: dig(kube.usage(deaf.pod), "shutdowns.0.reason") == "SignalIgnored", 30)
    [listed] = until(lambda: dig(kube.get(NODE_USAGE, node.name), "status.forceDeletedPods"), 30)
    assert (listed["podName"], listed["processes"]) == ("db-0", 1)
    assert 299 <= parse_time(listed["killedBy"]) - deleted_at <= 310
    assert why().keys() == {("deaf", "SignalIgnored"), ("db-0", "ProcessesStillRun")}
    assert "not stuck" in why("deaf")["deaf", "SignalIgnored"]["summary"]
    assert "still runs 1 process" in why("db-0")["db-0", "ProcessesStillRun"]["summary"]
    assert not (told(prompt) or told(ordinary) or kube.record(forced.pod) or kube.record(deaf.pod))
    assert not dig(kube.get(NODE_USAGE, node.name), "status.orphans") and forced.alive

    forced.process.kill()
    until(lambda: told(forced) == {"ProcessesStillRun", "ProcessesEnded"}, 30)
    assert why().keys() == {("deaf", "SignalIgnored")}
