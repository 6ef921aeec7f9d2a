"""The history through a real API server: who may ask, what outlasts a sidecar, and what a failing store costs."""

import json
import sys
from xml.etree import ElementTree

from podthaw.api.history import REQUEST_LABEL
from podthaw.api.kinds import HISTORY_ANSWER, HISTORY_REQUEST, NAMESPACES, NODE_USAGE, SNAPSHOT
from podthaw.api.record import format_time, parse_time
from podthaw.history.codec import report_from_parts
from podthaw.kube.client import Client
from tests.cluster.test_access import refused
from tests.support.kube import dig, until

SPIN = (sys.executable, "-c", "while True: pass")


def published(kube, node, *workloads):
    until(lambda: all(kube.usage(one.pod) for one in workloads) and dig(kube.get(NODE_USAGE, node.name), "status"))


def test_a_team_reads_its_own_namespace_and_no_other(world, kube):
    world.start_operator()
    node, other = world.node("v2"), kube.new_namespace()
    published(kube, node, node.run("mine"), node.run("theirs", namespace=other))
    for user, role in (("team", "edit"), ("viewer", "view")):
        kube.kubectl("create", "rolebinding", user, "-n", world.namespace, f"--clusterrole={role}", f"--user={user}")

    def as_user(user, *arguments, status=0):
        return kube.cli(*arguments, f"--as={user}", status=status)

    until(lambda: as_user("team", "history", "-n", world.namespace, "mine", status=(0, 2)).returncode == 0)
    result = as_user("team", "check", "-n", world.namespace, "--since=1m", "--max-memory=1Gi")
    assert "Checked 1 pod" in result.stdout
    for arguments in (("history", "-n", other, "theirs"), ("recommend", "-A"), ("history", f"node/{node.name}")):
        assert "theirs" not in as_user("team", *arguments, status=2).stdout
    assert "podthaw-history" in as_user("viewer", "history", "-n", world.namespace, "mine", status=2).stderr
    assert "podthaw-history" in as_user("viewer", "check", "-n", world.namespace, status=1).stdout

    spec = {"since": format_time(kube.now() - 600), "namespaces": ["*"], "services": True, "current": True}
    forged = HISTORY_REQUEST.document({"name": "forged", "namespace": world.namespace}, spec=spec)
    uid = json.loads(kube.kubectl("create", "--as=team", "-o", "json", "-f", "-", stdin=json.dumps(forged)))
    selector = f"{REQUEST_LABEL}={uid['metadata']['uid']}"
    [answer] = until(lambda: list(kube.items(HISTORY_ANSWER, world.namespace, labelSelector=selector)))
    report = report_from_parts([answer["status"]["data"]])
    assert [past.run.name for past in report.pasts] == [usage.metadata.name for usage in report.current] == ["mine"]

    sidecar = Client("s", str(world.plane.kubeconfig(world.plane.pod_token("podthaw-sidecar", node.name)[0])))
    metadata, spec = {"name": "a", "namespace": other}, {"nodeName": "another", "part": 1, "parts": 1}
    assert "own node" in refused(lambda: sidecar.create(HISTORY_ANSWER, HISTORY_ANSWER.document(metadata, spec=spec)))
    kube.kubectl("delete", "historyrequest", "-n", world.namespace, "forged")
    until(lambda: not list(kube.items(HISTORY_ANSWER)) and not list(kube.items(HISTORY_REQUEST)))
    assert node.sidecar.get("/history") is None


def test_a_job_keeps_its_final_figures_and_fails_check_after_it_and_its_sidecar_and_namespace_are_gone(
    world, kube, tmp_path
):
    world.start_operator()
    node = world.node("v2")
    job, busy = node.run("job", restart_policy="Never"), node.run("busy", SPIN)
    for cgroup in (busy.cgroup, busy.container):
        cgroup.set_quota(100)
    job.set_memory(1 << 30)
    until(lambda: dig(kube.usage(job.pod), "memory.workingSetBytes") == 1 << 30)
    job.process.kill()
    ended = {"terminated": {"exitCode": 0, "finishedAt": format_time(kube.now())}}
    [status] = kube.find(job.pod)["status"]["containerStatuses"]
    world.set_status(job.pod, phase="Succeeded", containerStatuses=[status | {"state": ended}])
    final = until(lambda: dig(usage := kube.usage(job.pod), "finishedAt") and usage)
    assert final["memory"]["highestWorkingSetBytes"] == 1 << 30 and "workingSetBytes" not in final["memory"]
    until(lambda: "Completed" in {snapshot["spec"]["reason"] for snapshot in kube.items(SNAPSHOT, world.namespace)})
    check = ("check", "-n", world.namespace, "--max-memory=256Mi")
    assert "OverMemoryBudget" in kube.cli(*check, status=1).stdout
    until(lambda: dig(kube.usage(busy.pod), "cpu.pattern") == "Sustained")

    kube.delete_pod(job.pod, grace=0)
    stopped_at = kube.now()
    node.sidecar.popen.terminate()
    node.sidecar.popen.wait(30)
    world.configure(intervals={"sustainedSeconds": 8})
    node.start_sidecar().ready()
    kube.kubectl("delete", "podsnapshots", "--all", "-n", world.namespace)
    assert "Checked 2 pods" in kube.cli(*check, "--junit", tmp_path / "j.xml", status=1).stdout
    assert ElementTree.parse(tmp_path / "j.xml").find("*/testcase[@name='job']/failure") is not None
    [then] = kube.cli_items("history", "-n", world.namespace, "job")
    [points] = [item["points"] for item in kube.cli_items("history", "-n", world.namespace, "busy", "--since=10m")]
    assert any(stopped_at - 4 < parse_time(point["at"]) < stopped_at for point in points)  # saved at SIGTERM
    [coarse] = kube.cli_items("history", "-n", world.namespace, "busy", "--since=1d", "--step=1h")
    assert len(coarse["points"]) <= 2 < len(points)
    assert then["ending"] == "Succeeded" and "1024Mi" in kube.cli("history", "-n", world.namespace, "job").stdout
    assert "busy" in kube.cli("top", "-n", world.namespace, "--at=1s").stdout
    assert "the node" in until(lambda: kube.cli("history", f"node/{node.name}", status=(0, 2)).stdout)

    busy.process.kill()
    kube.delete_pod(busy.pod, grace=0)
    kube.request("DELETE", NAMESPACES.path(world.namespace))
    until(lambda: not kube.get(NAMESPACES, world.namespace), 90)
    assert "OverMemoryBudget" in kube.cli(*check, status=1).stdout
    kube.kubectl("create", "namespace", world.namespace)  # perhaps another team's
    assert "has no history" in kube.cli("history", "-n", world.namespace, "job", status=2).stderr


def test_a_store_that_fails_or_is_turned_off_costs_the_history_alone_and_check_does_not_pass_for_it(world, kube):
    world.start_operator()
    node = world.node("v2", sidecar=False)
    file = node.tree.root / "history/history.db"
    file.mkdir(parents=True)
    node.start_sidecar()
    published(kube, node, node.run("pod"))
    until(lambda: "HistoryFails" in json.dumps(dig(kube.get(NODE_USAGE, node.name), "status.sidecar.problems")))
    assert "The history is not being kept" in kube.cli("status", status=1).stdout
    assert "10Mi" in kube.cli("top", "-n", world.namespace).stdout
    assert "its store fails" in kube.cli("history", "-n", world.namespace, "pod", status=2).stderr
    assert "NotMeasured" in kube.cli("check", "-n", world.namespace, "--since=1m", status=1).stdout
    file.rmdir()
    until(lambda: kube.cli("history", "-n", world.namespace, "pod", status=(0, 2)).returncode == 0)
    assert file.stat().st_mode & 0o077 == 0
    world.configure(history={"maxMebibytes": 0})
    until(lambda: not list(file.parent.iterdir()))
    assert "turned off" in kube.cli("history", "-n", world.namespace, "pod", status=2).stderr
