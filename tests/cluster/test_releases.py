"""PodRelease and `podthaw release`, with the real operator and sidecar."""

import asyncio
import json
import os
import pty
import shutil
import signal
import subprocess

import psutil
import pytest
from textual.widgets import Static

from podthaw.api.kinds import RELEASE, STUCK_POD
from podthaw.kube.client import Client
from podthaw_cli.commands.live import live_view
from podthaw_cli.scope import Scope
from tests.cluster.test_access import refused
from tests.cluster.test_crashes import crashed
from tests.support.kube import BIN, dig, throughout, until
from tests.support.metrics import metric

ALICE = "alice@example.com"


@pytest.fixture(autouse=True)
def alice_may_release(kube):
    kube.kubectl(
        "create", "clusterrolebinding", "alice", "--clusterrole=podthaw-release", f"--user={ALICE}", check=False
    )


def offering(kube, pod, action):
    return kube.record_with(pod, "status.diagnosis.remedies.0.action", action)


def approve(kube, record, action, **changes):
    spec = {"stuckPod": record["metadata"]["name"], "podUID": record["spec"]["podUID"], "action": action}
    document = RELEASE.document({"generateName": "r-"}, spec=spec | {"requestedBy": "admin"} | changes)
    return kube.request("POST", RELEASE.path(), document)["metadata"]["name"]


def ended(kube, name):
    def final():
        status = dig(kube.get(RELEASE, name), "status") or {}
        return status.get("phase") not in (None, "Pending", "Running") and (status["phase"], status["detail"])

    return until(final, 90, lambda: kube.get(RELEASE, name))


def unkilled(node, name, **options):
    node.kube.delete_pod((workload := node.run(name, **options)).pod)
    return workload


def held(world, name, *finalizers):
    world.kube.delete_pod(pod := world.create_pod(name, None, finalizers=list(finalizers)))
    return pod


def on_a_terminal(kube, answer, *arguments):
    ours, theirs = pty.openpty()
    os.write(ours, answer)
    command = [BIN / "podthaw", "--kubeconfig", kube.kubeconfig, *arguments]
    result = subprocess.run(command, stdin=theirs, capture_output=True, text=True)
    os.close(ours), os.close(theirs)
    return result


@pytest.mark.slow
def test_the_command_asks_follows_the_pod_and_tells_who_asked(world, kube):
    world.start_operator()
    node = world.node()
    bystander, workload = node.run("bystander"), unkilled(node, "db-0")
    record = offering(kube, workload.pod, "Kill")
    command = ("release", "db-0", "-n", world.namespace, f"--as={ALICE}")
    assert (
        f"`kubectl podthaw release db-0 -n {world.namespace} --action Kill`"
        in record["status"]["diagnosis"]["nextStep"]
    )
    assert "By hand" not in kube.cli("why", "-n", world.namespace).stdout
    assert f"echo {workload.process.pid} | xargs kill -9" in kube.cli("why", "-n", world.namespace, "-o", "wide").stdout

    assert "give --yes" in kube.cli(*command, status=2, stdin=subprocess.DEVNULL).stderr
    assert "not on offer" in kube.cli(*command, "--action=abortfuse", "--yes", status=2).stderr
    assert "has nothing to release" in kube.cli("release", "bystander", "-n", world.namespace, status=2).stderr
    assert "ask for the role podthaw-release" in kube.cli(*command[:-1], "--as=bob", "--yes", status=2).stderr
    declined = on_a_terminal(kube, b"\n", *command)
    assert declined.returncode == 1 and "Go on? [y/N]" in declined.stdout and not list(kube.items(RELEASE))
    rehearsal = json.loads(kube.cli(*command, "--dry-run", "-o", "json").stdout)
    assert (rehearsal["status"]["phase"], rehearsal["status"]["detail"]) == ("Succeeded", "Would kill 1 process.")
    assert workload.alive

    result = on_a_terminal(kube, b"y\n", *command)
    print(result.stdout)
    assert result.returncode == 0 and "It reaches no other pod." in result.stdout and "The pod is gone" in result.stdout
    assert workload.process.wait() == -9 and bystander.alive and not kube.find(workload.pod)
    status = kube.record(workload.pod)["status"]
    assert [(a["outcome"], a["requestedBy"]) for a in status["actions"]] == [("DryRun", ALICE), ("Succeeded", ALICE)]
    assert "remedies" not in status["diagnosis"] and status["conditions"][0]["reason"] == "Released"
    until(lambda: [e for e in kube.events(workload.pod) if e["reason"] == "KillSucceeded" and ALICE in e["message"]])
    labels = {"action": "Kill", "outcome": "Succeeded", "requested_by": ALICE}
    assert metric(world.operator.get("/metrics"), "podthaw_releases_total", **labels) == 1

    assert ended(kube, approve(kube, record, "Kill")) == ("Refused", "The pod is gone, or was replaced.")
    world.configure(retention={"releaseSeconds": 1})
    until(lambda: not list(kube.items(RELEASE)))


def test_what_is_refused_and_why(world, kube):
    world.start_operator()
    node = world.node()
    workload = unkilled(node, "db-0")
    exempt = unkilled(node, "exempt", annotations={"podthaw.dev/remediation": "off"})
    record = offering(kube, workload.pod, "Kill")
    for action, changes, words in (
        ("AbortFuse", {"target": "/mnt"}, "AbortFuse of /mnt is not on offer. The cause is NotKilled, for which"),
        ("Reboot", {}, "no action named Reboot"),
        ("ForceDelete", {}, "not on offer"),
        ("Kill", {"target": "1"}, "not on offer"),
        ("Kill", {"podUID": exempt.pod["metadata"]["uid"]}, "Was it replaced?"),
        ("Kill", {"stuckPod": "none"}, "There is no StuckPod named none"),
    ):
        phase, detail = ended(kube, approve(kube, record, action, **changes))
        assert phase == "Refused" and words in detail
    assert [a["outcome"] for a in kube.record(workload.pod)["status"]["actions"]] == ["Refused"] * 5
    assert "annotation" in ended(kube, approve(kube, offering(kube, exempt.pod, "Kill"), "Kill"))[1]
    for mode, reason, words in (
        ("Off", "ModeOff", "mode is Off"),
        ("DryRun", "NotEnabled", "mode is DryRun. Would kill"),
    ):
        world.configure(mode=mode)
        kube.record_with(workload.pod, "status.conditions.0.reason", reason)
        phase, detail = ended(kube, approve(kube, record, "Kill"))
        assert phase == "Refused" and words in detail
    assert workload.alive and exempt.alive


def test_who_may_approve_and_in_whose_name(world, kube):
    for role in ("edit", "admin"):
        kube.kubectl("create", "clusterrolebinding", f"{role}-team", f"--clusterrole={role}", f"--user={role}")
        until(lambda: not kube.kubectl("auth", "can-i", "list", "podreleases", f"--as={role}", check=False).returncode)  # noqa: B023
        assert kube.kubectl("auth", "can-i", "create", "podreleases", f"--as={role}", check=False).returncode
    spec = {"stuckPod": "a", "podUID": "b", "action": "Kill"}

    def apply(**more):
        document = json.dumps(RELEASE.document({"name": "mine"}, spec=spec | more))
        return kube.kubectl("apply", f"--as={ALICE}", "-f-", stdin=document, check=False).stderr

    assert f"your own name, which is {ALICE}" in apply() and "your own name" in apply(requestedBy="admin")
    assert apply(requestedBy=ALICE) == "" == apply(requestedBy=ALICE)
    assert "immutable" in refused(lambda: kube.merge(RELEASE, "mine", None, {"spec": {"action": "AbortFuse"}}))
    for account in ("podthaw-operator", "podthaw-sidecar"):
        client = Client("x", str(world.plane.kubeconfig(world.plane.token(account))))
        assert "forbidden" in refused(lambda: client.create(RELEASE, RELEASE.document({"name": "ours"}, spec=spec)))  # noqa: B023
    for action in (
        "AbortFuse",
        "RestartService",
        "KillHolder",
        "KillTracer",
        "UnfreezeFilesystem",
        "ResumeDevice",
        "Unmount",
        "KillOrphans",
    ):
        assert "Unsupported value" in refused(lambda: world.configure(automatic=[action]))  # noqa: B023


def test_a_group_is_asked_for_once_and_a_pod_that_stays_shows_its_next_cause(world, kube):
    world.start_operator()
    pods = [
        held(world, "a", "example.com/x"),
        held(world, "b", "example.com/x"),
        held(world, "two", "example.com/y", "example.com/z"),
    ]
    for pod in pods:
        offering(kube, pod, "RemoveFinalizers")
    assert "choose with --target" in kube.cli("release", "two", "-n", world.namespace, "--yes", status=2).stderr
    result = on_a_terminal(kube, b"y\n", "release", "--all", "-n", world.namespace)
    assert result.stdout.count("Go on?") == 1 and "All 2 pods are gone" in result.stdout and "Left out" in result.stderr
    stays = kube.cli("release", "two", "-n", world.namespace, "--target=example.com/y", "--yes", status=1).stdout
    print(result.stdout, stays)
    assert "waits for the finalizer example.com/z" in stays.partition("The pod is still there")[2]
    assert kube.find(pods[2])["metadata"]["finalizers"] == ["example.com/z"]


def test_a_listed_action_needs_no_request(world, kube, tmp_path):
    world.start_operator()
    node = world.node()
    shim = shutil.copy("/bin/sh", tmp_path / "containerd-shim")
    workload = node.run("behind-a-shim", command=(shim, "-c", "sleep 600; true"))
    [child] = until(psutil.Process(workload.process.pid).children)
    try:
        workload.container.set_pids(child.pid)
        workload.process.send_signal(signal.SIGSTOP)
        kube.delete_pod(workload.pod)
        offering(kube, workload.pod, "ResumeProcess")
        throughout(lambda: psutil.Process(workload.process.pid).status() == "stopped", 2)
        world.configure(automatic=["ResumeProcess"])
        done = kube.record_with(workload.pod, "status.actions.0.outcome", "Succeeded")["status"]["actions"][0]
        assert (
            "release" not in done and psutil.Process(workload.process.pid).status() != "stopped" and child.is_running()
        )
    finally:
        child.kill()


def test_orphans_are_released_by_their_uid_and_their_successor_is_left_alone(world, kube):
    world.start_operator()
    node = world.node()
    old = node.run("db-0")
    until(lambda: kube.usage(old.pod))
    kube.delete_pod(old.pod, grace=0)
    new = node.run("db-0")
    uid = old.pod["metadata"]["uid"]
    assert (
        f"podthaw release {uid} --action KillOrphans`"
        in offering(kube, old.pod, "KillOrphans")["status"]["diagnosis"]["nextStep"]
    )
    assert "Its processes are gone" in kube.cli("release", uid, "--yes").stdout
    assert old.process.wait() == -9 and new.alive


def test_a_release_that_is_given_up_on_is_withdrawn(world, kube):
    world.start_operator()
    pod = held(world, "held", "example.com/x")
    offering(kube, pod, "RemoveFinalizers")
    world.operator.stop()
    answer = kube.cli("release", "held", "-n", world.namespace, "--yes", "--timeout=1", status=2).stderr
    assert "The operator has not answered" in answer and "withdrawn" in answer and not list(kube.items(RELEASE))


OPERATOR_STEPS = {
    "running": ["podreleases", "Running"],
    "requested": ["stuckpods", "evidenceID"],
    "announced": ["events", "KillSucceeded"],
    "ended": ["podreleases", "Succeeded"],
}


@pytest.mark.slow
def test_the_operator_dies_after_each_step_of_a_release(world, kube):
    node = world.node()
    node.finishes_pods = False
    workloads = {step: unkilled(node, step) for step in OPERATOR_STEPS}
    world.start_operator()
    records = {step: offering(kube, workload.pod, "Kill") for step, workload in workloads.items()}
    world.operator.stop()
    names = []
    for step, words in OPERATOR_STEPS.items():  # each operator first finishes what the last one left
        names.append(approve(kube, records[step], "Kill"))
        crashed(world.start_operator(faults={"after_write": [*words, step if step == "announced" else ""]}))
    world.start_operator()
    assert [ended(kube, name)[0] for name in names] == ["Succeeded"] * len(names)
    for record in records.values():
        assert [a["outcome"] for a in kube.get(STUCK_POD, record["metadata"]["name"])["status"]["actions"]] == [
            "Succeeded"
        ]


def test_the_live_view_offers_a_release(world, kube):
    world.start_operator()
    pod = held(world, "held", "example.com/x")
    offering(kube, pod, "RemoveFinalizers")

    async def browse():
        app = live_view(Scope(kube.kubeconfig, namespace=world.namespace))
        async with app.run_test(size=(100, 24)) as pilot:
            await pilot.press("y", "r", "enter", "n", "r")
            await pilot.pause()
            question = app.screen.query_one("#question", Static)
            assert "remove the finalizer example.com/x" in str(question.content) and not list(kube.items(RELEASE))
            await pilot.press("y")
            for _ in range(600):
                await pilot.pause(0.1)
                if "The pod is gone" in str(question.content):
                    return True
        return False

    assert asyncio.run(browse()) and not kube.find(pod)
