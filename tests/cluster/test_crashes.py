"""Each program dies after each step of a remediation. Meanwhile some pods are replaced by one of the same name."""

import pytest

from tests.support.faulty import CRASHED
from tests.support.kube import dig, until

SIDECAR_STEPS = {
    "evidence": {"after_write": ["stuckpods", "evidence"]},
    "started": {"after_write": ["stuckpods", "Started"]},
    "kill": {"after_step": "kill"},
    "thaw": {"after_step": "thaw"},
    "outcome": {"after_write": ["stuckpods", "Succeeded"]},
}
OPERATOR_STEPS = {
    "opened": ["POST", "stuckpods"],
    "diagnosed": ["stuckpods", "diagnosis"],
    "announced": ["events", "StuckTerminating"],
    "releasing": ["stuckpods", "Releasing"],
    "requested": ["stuckpods", "evidenceID"],
    "withdrawn": ["stuckpods", '"request": null'],
}


def crashed(program):
    until(lambda: not program.alive, 120, program.log.read_text)
    assert program.popen.returncode == CRASHED


def assert_released_once(kube, workload):
    record = kube.record_with(workload.pod, "status.phase", "Resolved", 120)
    outcomes = [action["outcome"] for action in record["status"]["actions"]]
    assert outcomes.count("Succeeded") == 1 and "Started" not in outcomes
    assert workload.process.wait() == -9 and not workload.frozen and not kube.find(workload.pod)


def replace(node, workload):
    node.kube.delete_pod(workload.pod, grace=0)
    successor = node.run(workload.pod["metadata"]["name"])
    successor.freeze()  # as tempting a target as there can be
    return successor


@pytest.mark.parametrize("replaced", [False, True])
@pytest.mark.slow
def test_the_sidecar_dies_after_each_step(world, kube, replaced):
    world.start_operator()
    nodes = {step: world.node(faults=faults) for step, faults in SIDECAR_STEPS.items()}
    workloads = {step: node.run_stuck(step) for step, node in nodes.items()}
    successors = []
    for step, node in nodes.items():
        crashed(node.sidecar)
        if replaced:
            successors.append(replace(node, workloads[step]))
        node.start_sidecar()
    for workload in workloads.values():
        if replaced:
            until(lambda: dig(kube.record(workload.pod), "status.phase") in ("Orphaned", "Resolved"))  # noqa: B023
        else:
            assert_released_once(kube, workload)
    for successor in successors:
        until(lambda: dig(kube.usage(successor.pod), "conditions.0.type") == "Frozen")  # noqa: B023
        assert successor.alive and successor.frozen


@pytest.mark.slow
def test_the_operator_dies_after_each_step(world, kube):
    node = world.node()
    bystanders = []
    for step, words in OPERATOR_STEPS.items():
        workload, doomed = node.run_stuck(step), node.run_stuck(f"{step}-replaced")
        crashed(world.start_operator(faults={"after_write": [*words, f".{step}-"]}))
        bystanders.append(replace(node, doomed))
        world.start_operator()
        assert_released_once(kube, workload)
        world.operator.stop()
    assert all(bystander.alive and bystander.frozen for bystander in bystanders)


@pytest.mark.parametrize("words", [["stuckpods", "Started"], ["DELETE", "/pods/"]], ids=["started", "deleted"])
@pytest.mark.slow
def test_the_operator_dies_during_a_force_deletion(world, kube, words):
    world.configure(forceDelete=True)
    node = world.node(witnesses=True)
    node.finishes_pods = False
    workload = node.run("dead")
    kube.delete_pod(workload.pod)
    workload.process.kill()
    crashed(world.start_operator(faults={"after_write": words}))
    successor = None if kube.find(workload.pod) else node.run("dead")
    world.start_operator()
    actions = kube.record_with(workload.pod, "status.phase", "Resolved")["status"]["actions"]
    assert [action["outcome"] for action in actions] == (["Succeeded"] if successor else ["Interrupted", "Succeeded"])
    assert successor is None or kube.find(successor.pod)
