"""`why` about what is over, with a real API server and a real sidecar that records the endings and the history."""

import json
import time

import pytest

from podthaw.api.kinds import EVENT, NODE_USAGE, POD, SNAPSHOT
from podthaw.history.endings import ENDED
from podthaw_cli.backends.cluster import Cluster
from podthaw_cli.commands import why as why_command
from podthaw_cli.commands import why_past
from podthaw_cli.commands.capture import _endings_on
from podthaw_cli.scope import Scope
from tests.cluster.test_ending_watch import crash
from tests.cluster.test_why import requests  # noqa: F401 (a fixture)
from tests.support.in_process import in_process
from tests.support.kube import dig, until


def test_a_night_is_told_after_its_pods_and_their_events_are_gone(world, kube, requests, monkeypatch):  # noqa: F811
    def why(*arguments, **options):
        return in_process("--kubeconfig", kube.kubeconfig, "why", "-n", world.namespace, *arguments, **options)

    def answer(*arguments):
        return json.loads(why(*arguments, "-o", "json").out)

    world.start_operator()
    node = world.node("v2")
    crasher, clean, stays = (node.run(name) for name in ("crasher", "clean", "stays"))
    until(lambda: all(kube.usage(one.pod) for one in (crasher, clean, stays)))
    until(lambda: dig(kube.get(NODE_USAGE, node.name), "status"))
    why()
    assert sum("podsnapshots" in request for request in requests) == 1
    assert not [request for request in requests if "history" in request]

    crash(world, crasher.pod, crasher.key, 3)
    until(lambda: list(kube.items(SNAPSHOT, world.namespace, labelSelector=ENDED)), 20)
    assert [record.spec.pod_name for record in _endings_on(Cluster(Scope(str(kube.kubeconfig))), node.name)] == [
        "crasher"
    ]
    for gone in (crasher, clean):
        kube.delete_pod(gone.pod)
        gone.process.kill()
    until(lambda: len(list(kube.items(POD, world.namespace))) == 1)
    kube.request("DELETE", EVENT.path(namespace=world.namespace))

    [finding] = answer("crasher")["findings"]
    assert finding["cause"] == "ExitsWithError" and "exited with code 3" in finding["summary"]
    assert "pod/clean -n" in (fate := why("clean").out) and "was deleted at" in fate
    assert "there is no pod never" in why("never", status=2).err
    assert answer()["findings"] == [] and "1 bad ending (pod/crasher)" in why().out
    print(why("--since", "1h").out)
    night = answer("--since", "1h")
    assert [found["subject"]["name"] for found in night["findings"]] == ["crasher"]
    told = [(entry["subject"]["name"], entry["type"], entry["count"]) for entry in night["timeline"]]
    assert {("crasher", "Ending", 1), ("clean", "Deleted", 1)} <= set(told) and len(told) == len(set(told))

    kube.kubectl("create", "rolebinding", "viewer", "-n", world.namespace, "--clusterrole=view", "--user=viewer")
    kube.kubectl("create", "role", "pods", "--verb=get,list", "--resource=pods", "-n", world.namespace)
    kube.kubectl("create", "rolebinding", "pods", "--role=pods", "--user=dev", "-n", world.namespace)
    until(
        lambda: (
            not kube.kubectl("auth", "can-i", "list", "pods", "--as=dev", "-n", world.namespace, check=False).returncode
        )
    )
    viewer = answer("--since", "1h", "--as=viewer")
    assert len(viewer["findings"]) == 1 and any("podthaw-history" in gap["why"] for gap in viewer["unchecked"])
    dev = answer("--since", "1h", "--as=dev")
    assert not dev["findings"] and any("who ended containers" in gap["what"] for gap in dev["unchecked"])

    # Three rounds of --watch ask the nodes once.
    rounds = []

    def sleep(seconds):
        rounds.append(seconds)
        if len(rounds) == 3:
            raise KeyboardInterrupt

    requests.clear()
    monkeypatch.setattr(
        why_command, "time", type("Clock", (), {"sleep": sleep, "time": time.time, "monotonic": time.monotonic})
    )
    with pytest.raises(KeyboardInterrupt):
        why_command.show_why(Scope(str(kube.kubeconfig), namespace=world.namespace), None, "1h", watch=True)
    assert sum(request.startswith("POST") and "historyrequests" in request for request in requests) == 1

    # A node that has just fallen silent holds up the answer only briefly, and its records still count.
    node.sidecar.popen.kill()
    began = time.monotonic()
    assert "there is no pod mistyped" in why("mistyped", status=2).err and time.monotonic() - began < 5
    monkeypatch.setattr(why_past, "_HISTORY_TIMEOUT_SECONDS", 1)
    began = time.monotonic()
    silent = answer("--since", "1h")
    assert time.monotonic() - began < 8 and len(silent["findings"]) == 1
    assert any(f"{node.name} did not answer" in gap["why"] for gap in silent["unchecked"])
