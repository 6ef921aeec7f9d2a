import pytest

from podthaw.api.health import OperatorHealth, SidecarHealth
from podthaw.api.record import format_time
from podthaw.api.usage import NodeStatus
from podthaw.health import NodeFacts, SidecarPod, operator_status, sidecar_problems, sidecar_status
from podthaw.kube.client import Refusals

NOW = 1_800_000_000


def health(missed=0, failed=0, age=0, **more):
    return SidecarHealth("1", format_time(NOW - 60), 561, missed, failed, age, **more)


@pytest.mark.parametrize(
    ("facts", "heartbeat", "reasons"),
    [
        (health(missed=20), 300, []),
        (health(missed=397), 300, ["MissedSamples"]),
        (health(failed=561, age=None), 300, ["NotSampling", "SamplesFail"]),
        (health(age=31), 300, ["NotSampling"]),
        (health(unpublished_pods=9, oldest_unpublished_seconds=600), 300, ["Backlog"]),
        (health(unpublished_pods=9, oldest_unpublished_seconds=600), 1700, []),
    ],
)
def test_what_degrades_a_sidecar(facts, heartbeat, reasons):
    assert [problem.reason for problem in sidecar_problems(facts, 1, heartbeat, "error")] == reasons


def report(valid_for=100, sidecar=True):
    return NodeStatus(valid_until=format_time(NOW + valid_for), sidecar=health() if sidecar else None)


@pytest.mark.parametrize(
    ("facts", "state", "reasons"),
    [
        (NodeFacts(0, report()), "Healthy", []),
        (NodeFacts(0, report(), event=(NOW - 90, "over")), "Healthy", []),
        (NodeFacts(0, report(), event=(NOW - 30, "refused")), "Degraded", ["CannotReport"]),
        (NodeFacts(0, report(-1)), "Degraded", ["ReportOverdue"]),
        (NodeFacts(0, report(), SidecarPod(0, "CrashLoopBackOff")), "Degraded", ["SidecarNotReady"]),
        (NodeFacts(0, None, SidecarPod(NOW - 5, "ContainerCreating")), "Starting", ["SidecarNotReady"]),
        (NodeFacts(0, None, SidecarPod(0, None)), "Degraded", ["NoReport"]),
        (NodeFacts(0), "Degraded", ["NoSidecar"]),
        (NodeFacts(0, report(sidecar=False)), "Unknown", ["OldRelease"]),
    ],
)
def test_a_sidecar_is_healthy_only_on_its_own_fresh_word(facts, state, reasons):
    status = sidecar_status("node", facts, NOW)
    assert (status.state, [problem.reason for problem in status.problems]) == (state, reasons)


def test_an_operator_is_healthy_only_while_it_renews_its_lease():
    states = [operator_status(at, OperatorHealth("1"), NOW).state for at in (NOW - 3, NOW - 60, None)]
    assert states == ["Healthy", "Degraded", "Degraded"]


def test_only_lasting_refusals_count_and_a_success_ends_them():
    refusals, path = Refusals(), "/apis/podthaw.dev/v1/namespaces/shop/podusages"
    for code, message in ((409, "exists"), (403, "namespace shop is being terminated"), (500, "hiccup")):
        refusals.refused("POST", path, code, message)
    assert refusals.current() == []
    refusals.refused("POST", path, 403, "exceeded quota")
    refusals.accepted("PATCH", f"{path}/other/status")
    assert [(w.resource, w.namespace, w.message) for w in refusals.current()] == [
        ("podusages", "shop", "exceeded quota")
    ]
    refusals.accepted("POST", path)
    assert refusals.current() == []


def test_a_silent_sidecars_last_sample_is_not_shown_as_fresh():
    assert sidecar_status("node1", NodeFacts(0, report()), NOW).sample_age_seconds is not None
    for facts in (NodeFacts(0, report(-1)), NodeFacts(0, report(), SidecarPod(0, "ContainersNotReady"))):
        assert sidecar_status("node1", facts, NOW).sample_age_seconds is None
