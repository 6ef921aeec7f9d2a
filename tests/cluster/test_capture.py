"""`capture --node` with no kubelet to serve an exec."""

import json
import os

from podthaw.api.kinds import HISTORY_ANSWER, HISTORY_REQUEST, NODE_USAGE, POD, POD_USAGE
from podthaw.api.record import NAMESPACE, SIDECAR_LABELS
from tests.support.fake_node import put
from tests.support.kube import dig, items, throughout, until


def test_a_capture_goes_through_the_api_server_for_those_who_may_exec(world, kube, tmp_path):
    world.start_operator()
    node = world.node("v2")
    node.run("web")
    until(lambda: dig(kube.get(NODE_USAGE, node.name), "status"))
    [sidecar] = kube.items(POD, NAMESPACE, fieldSelector=f"spec.nodeName={node.name}")
    kube.merge(POD, sidecar["metadata"]["name"], NAMESPACE, {"metadata": {"labels": SIDECAR_LABELS}})
    world.set_status(sidecar, phase="Running")
    put(tmp_path / "bin/kubectl", "#!/bin/sh\necho 'error dialing backend: connection refused' >&2; exit 1\n")
    (tmp_path / "bin/kubectl").chmod(0o755)

    def capture(name, *options, status=0):
        environment = os.environ | {"PATH": str(tmp_path / "bin")}
        return kube.cli(
            "capture", tmp_path / name, "--node", node.name, *options, env=environment, status=status
        ).stderr

    assert "through the API server (cannot exec: error dialing" in capture("r.tar.gz", "--interval=0.1")
    assert [usage["metadata"]["name"] for usage in items("top", "-A", "--from", tmp_path / "r.tar.gz")] == ["web"]
    assert "at most 120 s" in capture("long.tar.gz", "--samples=600", status=2)

    recorder = f"{world.namespace}-recorder"
    for role in ("view", "podthaw-capture"):
        assert "ask for the role podthaw-capture" in capture("refused.tar.gz", "--as", recorder, status=2)
        kube.kubectl(
            "create", "clusterrolebinding", f"{recorder}-{role}", f"--clusterrole={role}", f"--user={recorder}"
        )
    until(lambda: kube.kubectl("get", "node", node.name, f"--as={recorder}", check=False).returncode == 0, 10)
    assert "(you may not exec in its sidecar)" in capture("no-exec.tar.gz", "--interval=0.1", "--as", recorder)
    assert len(items("top", "-A", "--from", tmp_path / "no-exec.tar.gz")) == 1

    # The cut has the sidecar's figures, and takes no right to the node.
    until(lambda: dig(kube.get(POD_USAGE, "web", world.namespace), "status.cpu"))
    kube.cli("capture", tmp_path / "cut.tar.gz", "-n", world.namespace, "--since=10m")
    [usage] = items("top", "--from", tmp_path / "cut.tar.gz")
    assert usage["metadata"]["name"] == "web" and "cpu" in usage["status"]
    kube.cli("history", "web", "--from", tmp_path / "cut.tar.gz")
    assert not list(kube.items(HISTORY_REQUEST, NAMESPACE))
    until(lambda: not list(kube.items(HISTORY_ANSWER, NAMESPACE)))

    # One may read every node's history, and the other may exec, but only in a namespace of their own.
    historian, team = f"{world.namespace}-historian", f"{world.namespace}-team"
    kube.kubectl("create", "clusterrolebinding", historian, "--clusterrole=podthaw-history", f"--user={historian}")
    kube.kubectl("create", "rolebinding", team, "-n", world.namespace, "--clusterrole=edit", f"--user={team}")

    def ask(user, namespace):
        spec = {"nodeNames": [node.name], "capture": {"samples": 1, "intervalMilliseconds": 100}}
        request = HISTORY_REQUEST.document({"generateName": "forged-", "namespace": namespace}, spec=spec)
        return kube.kubectl("create", f"--as={user}", "-f", "-", stdin=json.dumps(request), check=False)

    until(lambda: "only for those who may exec" in ask(historian, NAMESPACE).stderr, 10)
    until(lambda: ask(team, world.namespace).returncode == 0, 10)
    throughout(lambda: not list(kube.items(HISTORY_ANSWER, world.namespace)), 2)
    kube.request("DELETE", HISTORY_REQUEST.path(None, world.namespace))
