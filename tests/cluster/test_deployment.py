import json
from pathlib import Path

import pytest

from podthaw.api.kinds import CONFIG, CONFIG_MAP, DAEMON_SET, DEPLOYMENT, POD
from podthaw.api.record import NAMESPACE
from podthaw.kube.client import ApiError
from tests.support.kube import dig, throughout, until
from tests.support.metrics import metric


def daemon_set(kube):
    return kube.get(DAEMON_SET, "podthaw-sidecar", NAMESPACE)


def sidecar_pod(kube):
    return dig(daemon_set(kube), "spec.template.spec") or {}


def condition(kube, kind):
    config = kube.get(CONFIG, "default")
    found = next((c for c in dig(config, "status.conditions") or [] if c["type"] == kind), {})
    return found if found.get("observedGeneration") == config["metadata"]["generation"] else {}


def test_the_daemon_set_follows_the_config_and_is_repaired(world, kube):
    kube.kubectl("delete", "podthawconfig", "default")
    kube.kubectl("delete", "daemonset", "-n", NAMESPACE, "--all")
    world.start_operator()
    default = until(lambda: sidecar_pod(kube))
    assert default["tolerations"] == [{"operator": "Exists"}] and default["hostPID"]
    assert dig(default, "containers.0.image") == dig(
        kube.get(DEPLOYMENT, "podthaw-operator", NAMESPACE), "spec.template.spec.containers.0.image"
    )
    # Pod Security is enforced on this API server, and admits the sidecar only in podthaw's namespace.
    until(lambda: kube.admits(default, NAMESPACE))
    with pytest.raises(ApiError, match="violates PodSecurity"):
        kube.request(
            "POST", POD.path(namespace="default"), POD.document({"name": "sidecar"}, spec=default), dryRun="All"
        )

    wanted = {
        "imagePullSecrets": [{"name": "pull"}],
        "tolerations": [{"key": "gpu", "operator": "Exists"}],
        "priorityClassName": "high",
    }
    kube.configure(
        image="example.test/podthaw:2",
        evidence={"logs": False, "signals": False},
        nodeSelector={"pool": "a"},
        resources={"limits": {"memory": "1Gi"}},
        intervals={"sampleSeconds": 2},
        **wanted,
    )
    configured = until(lambda: dig(pod := sidecar_pod(kube), "containers.0.image") == "example.test/podthaw:2" and pod)
    assert wanted.items() <= configured.items() and configured["nodeSelector"]["pool"] == "a"
    assert dig(configured, "containers.0.resources") == {"limits": {"memory": "1Gi"}}
    for variable in ("PODTHAW_LOGS", "PODTHAW_SIGNALS"):
        assert {"name": variable, "value": "off"} in dig(configured, "containers.0.env")

    def settings():
        return json.loads(
            (dig(kube.get(CONFIG_MAP, "podthaw-sidecar", NAMESPACE), "data") or {}).get("settings.json", "{}")
        )

    assert dig(settings(), "config.intervals.sampleSeconds") == 2
    drift = {"hostPID": False, "containers": [{"name": "intruder", "image": "x"}], "nodeSelector": {"extra": "x"}}
    for change in (
        ("patch", "daemonset", "podthaw-sidecar", "-p", json.dumps({"spec": {"template": {"spec": drift}}})),
        ("delete", "daemonset", "podthaw-sidecar"),
        ("delete", "configmap", "podthaw-sidecar"),
    ):
        kube.kubectl("-n", NAMESPACE, *change)
        until(lambda: sidecar_pod(kube) == configured and settings(), 15)

    until(lambda: condition(kube, "Progressing").get("status") == "True")
    counts = dict.fromkeys(
        ("currentNumberScheduled", "desiredNumberScheduled", "numberReady", "updatedNumberScheduled"), 2
    )
    status = counts | {"numberMisscheduled": 0, "observedGeneration": daemon_set(kube)["metadata"]["generation"]}
    kube.apply(
        DAEMON_SET, DAEMON_SET.document({"name": "podthaw-sidecar", "namespace": NAMESPACE}, status=status), "status"
    )
    assert (
        until(lambda: (c := condition(kube, "Ready")).get("status") == "True" and c)["message"]
        == "2 of 2 sidecars are ready."
    )
    version = kube.get(CONFIG, "default")["metadata"]["resourceVersion"]
    throughout(lambda: kube.get(CONFIG, "default")["metadata"]["resourceVersion"] == version, 2)
    assert settings()["sidecars"] == 2 and not kube.get(CONFIG, "default")["metadata"].get("finalizers")

    kube.configure(resources={"requests": {"memory": "2Gi"}, "limits": {"memory": "1Gi"}})
    assert (
        "resources.requests"
        in until(lambda: (c := condition(kube, "Degraded")).get("status") == "True" and c)["message"]
    )
    kube.kubectl("delete", "podthawconfig", "default")
    until(lambda: sidecar_pod(kube) == default)
    kube.kubectl("delete", "daemonset", "-n", NAMESPACE, "--all")


@pytest.mark.parametrize(
    ("spec", "field"),
    [
        ({"remediation": {"mode": "Reckless"}}, "spec.remediation.mode"),
        ({"remediation": {"mode": False}}, "spec.remediation.mode"),
        ({"intervals": {"sampleSeconds": 0}}, "spec.intervals.sampleSeconds"),
        ({"retention": {"resolvedSeconds": -1}}, "spec.retention.resolvedSeconds"),
        ({"resources": {"limits": {"memory": "lots"}}}, "spec.resources.limits.memory"),
        ({"tolerations": [{"effect": "Sometimes"}]}, "spec.tolerations[0].effect"),
        ({"nodeSelector": {"pool": "a b"}}, "spec.nodeSelector.pool"),
        ({"image": ""}, "spec.image"),
    ],
)
def test_the_schema_names_a_bad_field(kube, spec, field):
    with pytest.raises(ApiError) as refusal:
        kube.configure(**spec)
    assert field in str(refusal.value)


def test_only_one_config_can_exist(kube):
    with pytest.raises(ApiError, match=r"metadata\.name must be default"):
        kube.create(CONFIG, CONFIG.document({"name": "other"}))


def test_neither_program_takes_transparent_huge_pages(world):
    for program in (world.start_operator(), world.node().sidecar):
        assert "THP_enabled:\t0" in Path(f"/proc/{program.ready().popen.pid}/status").read_text()


def test_both_programs_make_full_collections_while_they_are_idle(world):
    faults = {"tell_collections": True}
    for program in (world.start_operator(faults=faults), world.node(faults=faults).sidecar):
        until(lambda log=program.log: log.read_text().count("stop of generation 2") >= 10, 90)


def test_of_two_operators_one_acts_and_the_other_takes_over(world, kube):
    proxies = [world.proxy(), world.proxy()]
    operators = [world.start_operator(server=proxies[0].url), world.keep(world.plane.operator(server=proxies[1].url))]

    def leaders():
        return [metric(operator.ready().get("/metrics"), "podthaw_operator_leader") for operator in operators]

    leader = until(lambda: (found := leaders()).count(1) == 1 and found).index(1)
    first, second = (world.create_pod(name, None, finalizers=["example.com/hold"]) for name in ("first", "second"))
    kube.delete_pod(first)
    kube.record_with(first, "status.diagnosis.cause", "Finalizer")
    writes = [path for _, method, path, _ in proxies[1 - leader].requests if method != "GET"]
    assert [path for path in writes if "leases" not in path and not path.endswith("reviews")] == []  # of the scrape
    operators[leader].stop()
    kube.delete_pod(second)
    kube.record_with(second, "status.diagnosis.cause", "Finalizer")


def test_kopf_handles_the_config_retries_a_refusal_and_leaves_only_status(world, kube):
    def notes(path):
        return dig(kube.get(CONFIG, "default"), f"status.kopf.{path}")

    world.start_operator()
    until(lambda: condition(kube, "Ready"))
    kube.configure(resources={"requests": {"memory": "2Gi"}, "limits": {"memory": "1Gi"}})
    until(lambda: (notes("progress.deploy.retries") or 0) >= 2, 30)
    assert "resources.requests" in notes("progress.deploy.message") and condition(kube, "Degraded")["status"] == "True"
    # Once the health check has seen the refusal, going back to the DaemonSet that is there must clear it too.
    until(lambda: "refuses daemonsets" in kube.cli("status", status=(0, 1)).stdout, 30)
    kube.configure(intervals={"sampleSeconds": 7})
    until(lambda: condition(kube, "Degraded").get("status") == "False", 10)
    until(lambda: '"sampleSeconds":7' in (notes("last-handled-configuration") or "").replace(" ", ""))
    metadata = kube.get(CONFIG, "default")["metadata"]
    assert not notes("progress") and not {"finalizers", "annotations"} & metadata.keys()
    assert {entry["manager"] for entry in metadata["managedFields"]} == {"tests", "podthaw-operator"}


def test_the_shipped_quota_is_what_admits_critical_pods_as_on_gke(kube):
    operator = dig(kube.get(DEPLOYMENT, "podthaw-operator", NAMESPACE), "spec.template.spec")
    until(lambda: kube.admits(operator, NAMESPACE))
    with pytest.raises(ApiError, match="insufficient quota to match these scopes"):
        kube.request("POST", POD.path(namespace="default"), POD.document({"name": "a"}, spec=operator), dryRun="All")
