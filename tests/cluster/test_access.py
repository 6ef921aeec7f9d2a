"""What the shipped roles and admission policies allow."""

import pytest

from podthaw.api.kinds import EVENT, INSPECTION, NODE, NODE_USAGE, POD, POD_USAGE, STUCK_POD
from podthaw.kube.client import Client
from tests.support.access import refused
from tests.support.kube import until


def test_a_sidecar_writes_only_for_its_own_node(world, kube):
    plane = world.plane
    for name in ("mine", "theirs"):
        plane.add_node(name)
    sidecar = Client("s", str(plane.kubeconfig(plane.pod_token("podthaw-sidecar", "mine")[0])))
    nameless = Client("s", str(plane.kubeconfig(plane.token("podthaw-sidecar"))))

    def usage(name, node):
        return POD_USAGE.document({"name": name, "namespace": world.namespace}, spec={"podUID": "u", "nodeName": node})

    until(
        lambda: refused(
            lambda: sidecar.request(
                "POST", POD_USAGE.path(namespace=world.namespace), usage("a", "theirs"), dryRun="All"
            )
        )
    )
    assert "must name its node" in refused(lambda: nameless.create(POD_USAGE, usage("a", "mine")))
    assert "own node" in refused(
        lambda: sidecar.create(NODE_USAGE, NODE_USAGE.document({"name": "theirs"}, spec={"nodeName": "mine"}))
    )
    for node in ("mine", "theirs", None):
        name, spec = node or "none", {"podName": "p", "nodeName": node}
        for kind, document in (
            (POD_USAGE, usage(name, node)),
            (STUCK_POD, STUCK_POD.document({"name": name}, spec=spec | {"podUID": "u"})),
            (INSPECTION, INSPECTION.document({"name": name, "namespace": world.namespace}, spec=spec)),
        ):
            kube.create(kind, document)
            answer = refused(lambda: sidecar.apply(kind, kind.document(document["metadata"], status={}), "status"))  # noqa: B023
            assert ("own node" in answer) == (node != "mine") and bool(answer) == (node != "mine")
    uid = kube.get(POD_USAGE, "theirs", world.namespace)["metadata"]["uid"]
    assert "own node" in refused(lambda: sidecar.delete(POD_USAGE, "theirs", world.namespace, uid))
    event = EVENT.document(
        {"name": "e", "namespace": "default"}, involvedObject={"namespace": "default"}, source={"host": "theirs"}
    )
    assert "own node" in refused(lambda: sidecar.create(EVENT, event))
    pod = world.create_pod("pod", "mine")
    assert "forbidden" in refused(lambda: sidecar.delete(POD, "pod", world.namespace, pod["metadata"]["uid"]))
    assert "forbidden" in refused(lambda: sidecar.merge(STUCK_POD, "mine", None, {"spec": {"probeID": "x"}}))
    assert "immutable" in refused(lambda: kube.merge(STUCK_POD, "mine", None, {"spec": {"namespace": "x"}}))
    assert "immutable" in refused(lambda: kube.merge(STUCK_POD, "mine", None, {"spec": {"podUID": "x"}}))


def test_the_operator_can_touch_only_the_finalizers_of_terminating_pods(world, kube):
    operator = Client("o", str(world.plane.kubeconfig(world.plane.token("podthaw-operator"))))
    pod = world.create_pod("pod", "anywhere", finalizers=["example.com/hold"])
    assert "already terminating" in refused(
        lambda: operator.delete(POD, "pod", world.namespace, pod["metadata"]["uid"], 0)
    )
    kube.delete_pod(pod)
    assert "finalizers" in refused(
        lambda: operator.merge(POD, "pod", world.namespace, {"metadata": {"labels": {"a": "b"}}})
    )
    assert not operator.merge(POD, "pod", world.namespace, {"metadata": {"finalizers": None}})["metadata"].get(
        "finalizers"
    )
    assert "forbidden" in refused(lambda: operator.request("GET", "/api/v1/secrets"))
    assert "forbidden" in refused(lambda: operator.merge(NODE, "x", None, {}))


@pytest.mark.parametrize(
    ("role", "verb", "resource", "allowed"),
    [
        ("view", "list", "podusages", True),
        ("edit", "create", "podinspections", False),
        ("view", "create", "podinspections", False),
        ("edit", "patch", "podusages", False),
    ],
)
def test_built_in_roles(world, kube, role, verb, resource, allowed):
    kube.kubectl("create", "rolebinding", "team", "-n", world.namespace, f"--clusterrole={role}", "--user=team")

    def can(verb, resource):
        return (
            kube.kubectl("auth", "can-i", verb, resource, "-n", world.namespace, "--as=team", check=False).returncode
            == 0
        )

    until(lambda: can("get", "podsnapshots"))
    assert can(verb, resource) == allowed


def test_usage_writes_have_their_own_priority_level(world, kube):
    world.start_operator()
    workload = world.node().run("pod")
    until(lambda: kube.usage(workload.pod))
    assert (
        'apiserver_flowcontrol_dispatched_requests_total{flow_schema="podthaw-usage",priority_level="podthaw-usage"}'
        in kube.kubectl("get", "--raw", "/metrics")
    )
