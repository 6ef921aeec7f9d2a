"""What the alerts' series say, and that each alert's command is one that podthaw takes."""

import re
import shlex

import pytest
import yaml

from podthaw.api.ending import Ending, Eviction, Fault, Sender
from podthaw.api.node_health import LOW_MEMORY, Culprit, NodeFinding, PodName
from podthaw.api.stuck import Cause, StuckSpec
from podthaw.api.usage import Oom, UsageStatus
from podthaw.explain.alert_text import STUCK_CAUSES, crash_detail, eviction_detail, node_detail, workload_name
from podthaw_cli.main import podthaw
from podthaw_operator.metrics import OpenCase, OperatorCollector
from podthaw_sidecar.endings.troubles import WorkloadTroubles
from podthaw_sidecar.trimming import trimmed_pod
from tests.support.kube import TOP

AT = "2026-01-01T00:01:00Z"


def pod(name="web-0", owner="StatefulSet/web", namespace="shop", restart_policy="Always"):
    kind, _, owner_name = owner.partition("/")
    owners = [{"apiVersion": "apps/v1", "kind": kind, "name": owner_name, "uid": "o", "controller": True}]
    metadata = {"name": name, "namespace": namespace, "uid": name, "ownerReferences": owners}
    return trimmed_pod(
        {"metadata": metadata, "spec": {"containers": [{"name": "app"}], "restartPolicy": restart_policy}}
    )


def ending(by="Itself", reason="Error", **facts):
    return Ending("app", AT, by, 1, AT, reason, exit_code=1, **facts)


def after(*endings):
    troubles = WorkloadTroubles()
    for at, one, how in endings:
        troubles.add(one, how, UsageStatus(), [], at)
    return troubles


def test_every_alert_is_tested_and_ends_in_a_command_that_parses():
    rules = yaml.safe_load((TOP / "manifests/monitoring/alerts.yaml").read_text())["groups"][0]["rules"]
    tested = set()
    for case in yaml.safe_load((TOP / "tests/unit/alerts.test.yaml").read_text())["tests"]:
        for step in case["alert_rule_test"]:
            for alert in step.get("exp_alerts", ()):  # promtool has compared each with what the rule renders
                name, *arguments = shlex.split(alert["exp_annotations"]["summary"].split("Run: kubectl podthaw ")[1])
                podthaw.commands[name].make_context(name, arguments, parent=podthaw.make_context("podthaw", [name]))
                tested.add(step["alertname"])
    assert tested == {rule["alert"] for rule in rules}
    assert [rule["alert"] for rule in rules if re.search(r"detail|reason|_info", rule["expr"])] == []


def test_crashes_count_for_one_container_and_are_shown_for_five_minutes():
    troubles = after(*((at, pod(), ending()) for at in (0, 10, 600)), (600, pod("web-1"), ending()))
    assert troubles.crashes(601) == {("shop", "StatefulSet/web", "container app exited by itself with code 1"): 3}
    assert troubles.crashes(901) == {}
    troubles.add(pod(), ending(), UsageStatus(), [], 1600)
    assert list(troubles.crashes(1600).values()) == [1]


def test_the_pods_of_a_job_count_together():
    tries = [(0, pod(f"import-{number}", "Job/import", restart_policy="Never"), ending()) for number in range(3)]
    assert list(after(*tries).crashes(0).values()) == [3]


@pytest.mark.parametrize(
    "how",
    ["GracePeriod NoHandler", "Eviction EvictionAPI", "Eviction Taint", "Preemption Scheduler", "NodeRestart Reboot"],
)
def test_what_a_rollout_or_a_drain_does_has_no_series(how):
    troubles = after((0, pod(), ending(*how.split())))
    assert troubles.crashes(0) == troubles.evictions(0) == {}


def test_an_evicted_pod_counts_once_for_all_its_containers():
    evicted = ending("Eviction", "NodePressure", eviction=Eviction("memory"))
    troubles = after((0, pod(), evicted), (1, pod(), evicted), (2, pod("web-1"), evicted))
    assert troubles.evictions(3) == {("shop", "StatefulSet/web", "the node ran short of memory"): 2}


def test_one_namespace_cannot_crowd_out_another():
    storm = [(0, pod(owner=f"Job/j{n}", namespace=f"ci-{n % 10}"), ending()) for n in range(500)]
    shown = after(*storm, *storm, (0, pod(), ending())).crashes(0)
    assert len(shown) == 100 and "shop" in {trouble.namespace for trouble in shown}


@pytest.mark.parametrize(
    ("how", "words"),
    [
        ("OOMKiller ContainerLimit", "was OOM-killed at its memory limit of 32Mi"),
        ("LivenessProbe Throttled", "was killed by its liveness probe: it was throttled by its CPU limit"),
        ("Itself Error", "exited by itself with code 1"),
    ],
)
def test_a_crash_says_who_ended_the_container(how, words):
    status = UsageStatus(oom=Oom(limit_bytes=32 << 20))
    assert crash_detail(ending(*how.split()), status) == f"container app {words}"


def test_nothing_that_a_pod_chooses_gets_into_a_label():
    assert workload_name(pod(owner="Job/x; reboot")) == "Pod/web-0"
    sender = Sender(7, "hunter2", "Node", unit="cron.service")
    killed = ending("Process", "FromNode", signal="SIGKILL", sender=sender)
    assert crash_detail(killed, UsageStatus()) == "container app got SIGKILL from a process on the node (cron.service)"
    crashed = ending("Fault", "Segfault", fault=Fault("hunter2", library="hunter2.so"))
    assert crash_detail(crashed, UsageStatus()) == "container app crashed with a segmentation fault"


@pytest.mark.parametrize(
    ("culprit", "to_the_team", "to_the_admin"),
    [
        (PodName("web-0", "shop", "web-0"), "this pod itself", "the pod shop/web-0"),
        (PodName("db", "shop", "db"), "the pod shop/db", "the pod shop/db"),
        (PodName("vault", "bank", "vault"), "a pod of another namespace", "the pod bank/vault"),
        (None, "something on the node that is in no pod", "the unit backup.service"),
    ],
)
def test_only_a_nodes_alert_names_a_culprit_of_any_namespace(culprit, to_the_team, to_the_admin):
    culprits = [Culprit(culprit, "backup.service", 7, "hunter2", "2Gi in hunter2")]
    finding = NodeFinding(LOW_MEMORY, "OOMKill", "", "", likely=True, culprits=culprits)
    evicted = ending("Eviction", "NodePressure", eviction=Eviction("memory"))
    assert eviction_detail(evicted, pod(), [finding]).endswith(f"the heaviest user was probably {to_the_team}")
    assert node_detail(finding, lambda uid: None).endswith(f"The culprit is probably {to_the_admin}")


def test_the_operator_names_three_stuck_pods_for_each_alert():
    assert STUCK_CAUSES.keys() == set(Cause)
    cases = [OpenCase(StuckSpec(f"p{n:02}", "u", f"ns-{n % 2}", "a"), "Stuck", "Frozen") for n in range(50)]
    families = {one.name: one.samples for one in OperatorCollector(lambda: True, lambda: cases).collect()}
    assert sorted(sample.labels["pod"] for sample in families["podthaw_stuck_pod_info"]) == [f"p0{n}" for n in range(6)]
    assert [sample.value for sample in families["podthaw_stuck_pods"]] == [25, 25]
