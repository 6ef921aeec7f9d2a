"""`capture` cut to a namespace or a workload, against a real API server and with a team's rights."""

import json
import tarfile

from podthaw.api.kinds import NAMESPACES, NODE, POD
from tests.support.apps import create_app
from tests.support.in_process import in_process
from tests.support.kube import until


def test_a_cut_replays_as_why_answered_for_an_administrator_and_for_a_team(plane, kube, tmp_path):
    shop, bank, node = kube.new_namespace(), kube.new_namespace(), "node-of-both"
    plane.add_node(node)
    create_app(kube, shop, "web", [node] * 2, is_broken=True)
    create_app(kube, shop, "cart", [node])
    create_app(kube, bank, "payroll", [node], is_broken=True)
    kube.kubectl("create", "rolebinding", "team", "-n", shop, "--clusterrole=view", "--user=team")
    until(lambda: kube.kubectl("get", "pods", "-n", shop, "--as=team", check=False).returncode == 0, 10)

    def run(*arguments, **expected):
        return in_process("--kubeconfig", kube.kubeconfig, *arguments, **expected)

    cuts = [(["--as=team"], []), (["--as=team"], ["deploy/web"]), ([], ["deploy/web"]), ([], ["--node", node])]
    for number, (user, subject) in enumerate(cuts):
        path = tmp_path / f"{number}.tar.gz"
        live = json.loads(run("why", *subject, "-n", shop, *user, "-o", "json").out)
        run("capture", path, *subject, "-n", shop, *user)
        replayed = json.loads(in_process("why", "--from", path, "-o", "json").out)
        assert [finding["cause"] for finding in live["findings"]].count("ImageNotFound") == 1
        assert replayed["findings"] == live["findings"]
        assert "ImageNotFound" in in_process("why", "--from", path, "--since=1h", "-o", "markdown").out
        with tarfile.open(path) as archive:
            text = "".join(archive.extractfile(one).read().decode() for one in archive if one.isfile())
        assert bank not in text and "payroll" not in text and "x" * 40 not in text
        assert ("cart-" in text) == (subject != ["deploy/web"])
    assert "podthaw-capture" in run("capture", tmp_path / "whole", "--node", node, "--as=team", status=2).err
    assert "add --visit" in run("capture", tmp_path / "whole", "--node", node, status=2).err
    for namespace in (shop, bank):
        kube.request("DELETE", POD.path(namespace=namespace), {"gracePeriodSeconds": 0})
        kube.request("DELETE", NAMESPACES.path(namespace))
    kube.request("DELETE", NODE.path(node))
