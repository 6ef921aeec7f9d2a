"""The sidecar works out a pod's states only when they can have changed."""

import pytest

from podthaw.api.config import Intervals
from podthaw.explain.pod_status import Patience, state_conditions
from podthaw.kube.pods import pod_of
from podthaw_sidecar.publish import pods
from tests.unit.test_pod_state import HEALTHY, NOW, UNWELL, ago, container, status

INTERVALS = Intervals()
DOCUMENTS = {name: {"status": row[0]} for name, row in UNWELL.items()} | {
    "healthy": {"status": HEALTHY},
    "starting": {"status": status(container(ready=False), age=3)},
    "just turned unready": {"status": status(container(ready=False), changed=1)},
    "deleted": {"status": HEALTHY, "metadata": {"name": "p", "uid": "u", "deletionTimestamp": ago(-20)}},
}


def pod(name):
    return pod_of({"metadata": {"name": "p", "uid": "u"}, "spec": {"nodeName": "node1"}} | DOCUMENTS[name])


@pytest.mark.parametrize("name", DOCUMENTS)
def test_it_agrees_with_the_rule_at_every_step_and_seldom_asks_it(monkeypatch, name):
    asked, watch, same = [], pods.StateWatch(), pod(name)
    monkeypatch.setattr(pods, "state_conditions", lambda *given: asked.append(given) or state_conditions(*given))
    for now in range(NOW, NOW + 700, 2):
        before = watch.types
        changed = watch.update(same, now, INTERVALS)
        assert watch.conditions == state_conditions(same, now, Patience.for_publishing(INTERVALS))
        assert changed == (watch.types != before)
    assert len(asked) <= 5  # at first, and as each of two endings and two patiences runs out


def test_new_settings_a_new_object_and_a_clock_that_goes_back_count_at_once():
    watch, starting = pods.StateWatch(), pod("starting")
    assert watch.update(starting, NOW + 100, INTERVALS) and watch.types == {"NotReady"}
    assert watch.update(starting, NOW, INTERVALS) and not watch.types
    assert watch.update(starting, NOW, quick := Intervals(sustained_seconds=2)) and watch.types == {"NotReady"}
    assert watch.update(pod("healthy"), NOW, quick) and not watch.types
