"""`capture --visit` on a real API server with no podthaw in it. A recording of the lab takes the pod's place."""

import json

from tests.cluster.test_visited import bare, bare_plane, causes  # noqa: F401
from tests.support.apps import create_app
from tests.support.in_process import in_process


def replayed(path, *question):
    return json.loads(in_process("why", *question, "--from", path, "-o", "json").out)


def test_a_cut_and_a_whole_node_hold_what_the_visit_and_the_api_show(bare, tmp_path):  # noqa: F811
    bare.replay("n1", "fuse-shared-v2")
    create_app(bare.kube, bare.namespace, "shop", ["n1"], is_broken=True)
    live = causes(bare.json("why", "--visit"))
    assert {"Hung", "ImageNotFound"} <= {cause for _, cause in live}

    bare.ask("capture", tmp_path / "cut.tar.gz", "--visit")
    assert bare.visited == ["n1"] and causes(replayed(tmp_path / "cut.tar.gz")) == live

    whole = "--kubeconfig", bare.kube.kubeconfig, "capture", tmp_path / "node.tar.gz", "--node", "n1"
    assert "add --visit" in in_process(*whole, status=2).err
    in_process(*whole, "--visit")
    assert causes(replayed(tmp_path / "node.tar.gz")) >= live

    bare.ask("capture", tmp_path / "refused", "svc/shop", "--visit", status=2)
    assert bare.visited == []


def test_a_cut_tells_of_a_visit_that_failed(bare, tmp_path):  # noqa: F811
    bare.plane.add_node("n2")
    bare.pod("web", "n2")
    assert "Pod Security" in bare.ask("capture", tmp_path / "cut.tar.gz", "--visit").err
    assert "Pod Security" in str(replayed(tmp_path / "cut.tar.gz")["unchecked"])
    told = in_process("why", "--from", tmp_path / "cut.tar.gz")
    assert told.out.startswith("It is not known") and "cut.tar.gz --visit" not in told.err
