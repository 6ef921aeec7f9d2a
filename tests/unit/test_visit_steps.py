"""The steps that the analyzers give, as a cluster without podthaw gets them."""

import re
from pathlib import Path

import pytest

from podthaw.explain.nodes.conditions import PRESSURES
from podthaw.explain.running.hang_steps import ADVICE
from podthaw.remedy.commands import KUBELET_LOG
from podthaw_cli.backends.bundle import Replay
from podthaw_cli.scope import Scope
from podthaw_cli.visit.steps import with_visit_for_debug_pod, without_a_sidecar
from tests.support.in_process import in_process

RECORDINGS = Path(__file__).parent.parent / "recordings"
NEEDS_SIDECAR = re.compile(r"podthaw (release|inspect|history|status)|Safe mode")


@pytest.mark.parametrize(
    ("name", "pod"),
    [
        ("frozen-v1", None),
        ("traced-v1", "traced"),
        ("fsfreeze-v2", "fsfreeze"),
        ("held-volume-v2", "volume"),
        ("runtime-stopped-v2", "app"),
    ],
)
def test_a_release_becomes_its_command_by_hand(name, pod):
    records = Replay.of_file(RECORDINGS / f"{name}.tar.gz", Scope(pod=pod)).stuck()
    [diagnosis] = [r.status.diagnosis for r in records if "podthaw release" in r.status.diagnosis.next_step]
    step = without_a_sidecar(diagnosis.next_step, Scope(), "n1", diagnosis.remedies)
    assert f"as root on n1, `{diagnosis.remedies[0].by_hand}`" in step and not NEEDS_SIDECAR.search(step)


def test_a_repair_keeps_only_the_way_by_hand():
    step = without_a_sidecar(ADVICE["FrozenFilesystem"].repair, Scope())
    assert "If none is: by hand `kubectl debug node/" in step and not NEEDS_SIDECAR.search(step)
    [node] = Replay.of_file(RECORDINGS / "sick-nodes/containerd-hung.tar.gz", Scope()).nodes()
    step = without_a_sidecar(node.status.findings[0].next_step, Scope())
    assert ": as root on the node `systemctl" in step and not NEEDS_SIDECAR.search(step)


def test_what_has_no_way_by_hand_is_marked_and_a_further_question_visits_the_same_way():
    scope = Scope(visit=True, visit_image="mirror/python:3", visit_namespace="ops")
    step = without_a_sidecar("See `kubectl podthaw inspect a -n b`, or `kubectl podthaw why node/n1`.", scope)
    assert step == (
        "See `kubectl podthaw inspect a -n b` (once podthaw is installed there), "
        "or `kubectl podthaw why node/n1 --visit --visit-image mirror/python:3 --visit-namespace ops`."
    )
    assert without_a_sidecar(step, scope) == step


def test_a_further_visit_goes_to_the_same_cluster_as_the_same_user():
    scope = Scope("/my files/config", "staging", as_user="ann", visit=True)
    assert without_a_sidecar("`kubectl podthaw why -A -o yaml`", scope) == (
        "`kubectl podthaw why -A -o yaml '--kubeconfig=/my files/config' --context=staging --as=ann --visit`"
    )


def test_only_a_debug_pod_that_looks_gives_way():
    assert "kubectl debug" not in with_visit_for_debug_pod(PRESSURES["DiskPressure"].step, "podthaw why --visit")
    step = f"Read its Events, and then the kubelet's log: {KUBELET_LOG}."
    assert with_visit_for_debug_pod(step, "podthaw why --visit") == (
        "Look at the node first: `podthaw why --visit`. Read its Events, and then the kubelet's log."
    )
    unfreeze = ADVICE["FrozenFilesystem"].step
    assert with_visit_for_debug_pod(unfreeze, "podthaw why --visit") == unfreeze


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (("why", "--visit-image", "python:3"), "does nothing without --visit"),
        (("describe", "db", "--visit-namespace", "ops"), "does nothing without --visit"),
        (("why", "--visit", "--from", "x"), "--from a file"),
        (("top", "--visit", "--local"), "--local this machine"),
        (("top", "--visit", "--at", "2h"), "does not go with --at"),
        (("why", "--visit", "--watch"), "does not go with --watch"),
    ],
)
def test_options_that_contradict_a_visit_are_refused(arguments, words, tmp_path):
    assert words in in_process(*arguments, "--kubeconfig", tmp_path / "none", status=2).err
