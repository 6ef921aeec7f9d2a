"""A sidecar with many stuck pods rests between looks, and still answers at once what cannot wait."""

import itertools
import threading
from types import SimpleNamespace

import pytest

from podthaw.api.kinds import STUCK_POD
from podthaw.api.record import NODE_LABEL
from podthaw.kube.client import Client
from podthaw_sidecar.context import Context
from podthaw_sidecar.evidence import observer, rest
from podthaw_sidecar.local_pods import LocalPods
from podthaw_sidecar.sampling.sampler import Sampler
from podthaw_sidecar.stuck_pods import StuckPods
from tests.support.fake_node import FakeNode
from tests.support.kube import dig


@pytest.mark.parametrize(("count", "rests"), [(4, False), (5, True)])
def test_repeated_probes_wait_out_a_costly_look_unless_a_first_probe_comes(world, monkeypatch, tmp_path, count, rests):
    kube, now, woken = world.kube, [0.0], threading.Event()
    monkeypatch.setattr(observer, "_GAP_SECONDS", 0)
    monkeypatch.setattr(rest, "clock", lambda: now[0])
    monkeypatch.setattr(rest, "time", SimpleNamespace(process_time=itertools.count().__next__))  # a second a look
    world.plane.add_node("node")
    kubeconfig = str(world.plane.kubeconfig(world.plane.pod_token("podthaw-sidecar", "node")[0]))
    context = Context(Client("podthaw-sidecar", kubeconfig), "node", Sampler(str(FakeNode(tmp_path).root)))
    pods, kubelet = LocalPods(context, lambda old, new: None), SimpleNamespace(waited_seconds=lambda _: 600)
    stuck = StuckPods(context, pods, observer.Observer(context, pods, kubelet), woken.set)

    def open_record(name):
        spec = {"podName": name, "podUID": name, "nodeName": "node", "probeID": "first"}
        kube.create(STUCK_POD, STUCK_POD.document({"name": name, "labels": {NODE_LABEL: "node"}}, spec=spec))

    def answered(probe):
        kube.merge(STUCK_POD, "pod-0", None, {"spec": {"probeID": probe}})
        stuck.cache._list()
        woken.clear()
        stuck.step()
        return dig(kube.get(STUCK_POD, "pod-0"), "status.evidence.probeID") == probe

    for number in range(count):
        open_record(f"pod-{number}")
    assert answered("first")
    now[0] = 9.9
    assert answered("second") != rests
    assert not rests or woken.wait(30)
    now[0] = 10
    assert answered("second")
    open_record("newcomer")
    assert answered("third")
