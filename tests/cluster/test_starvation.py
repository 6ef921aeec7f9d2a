"""One pod, one namespace or one kind of request must not cost the others their figures or their release."""

import sys

import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from podthaw.api.kinds import LEASE, NODE_USAGE, POD_USAGE, STUCK_POD
from podthaw.api.record import NAMESPACE
from podthaw.kube.client import ApiError, Client
from podthaw.node import parse
from tests.support.kube import dig, until
from tests.support.metrics import metric

AWKWARD = "\x01\t\n\x1b\x7f\x80\x85\x9b\xa0\u2028\u2029\ufeff\ufffe\uffff\U0001f600\U0010ffff\"'\\:# "


def test_any_name_reaches_the_api_server_as_it_is(world, kube):
    metadata = {"name": "names", "namespace": world.namespace}
    kube.create(POD_USAGE, POD_USAGE.document(metadata, spec={"podUID": "u"}))

    def stored(name):
        status = {"containers": [{"id": name}]}
        return dig(
            kube.apply(POD_USAGE, POD_USAGE.document(metadata, status=status), "status"), "status.containers.0.id"
        )

    @settings(max_examples=150, derandomize=True, deadline=None, database=None)
    @given(st.text(AWKWARD) | st.text() | st.binary(max_size=15).map(parse.text))
    @example("".join(map(chr, (*range(0xD800), *range(0xE000, 0x10100)))))
    def check(name):
        assert stored(name) == name

    check()
    assert stored("a\udcff") == "a\ufffd"


def test_a_process_with_an_awkward_name_is_measured_and_released(world, kube):
    world.start_operator()
    name = "a\x7f\x9b\uffff"
    script = f"import time; open('/proc/self/comm', 'wb').write({name.encode()!r}); time.sleep(600)"
    workload = world.node().run("awkward", (sys.executable, "-c", script))
    world.configure(intervals={"heartbeatSeconds": 5})
    until(lambda: dig(kube.usage(workload.pod), "processes.0.command") == name)
    workload.freeze()
    kube.delete_pod(workload.pod)
    record = kube.record_with(workload.pod, "status.conditions.0.reason", "Released")
    assert dig(record, "status.evidence.tasks.0.command") == name


def test_a_quota_in_one_namespace_leaves_the_budget_to_the_others(world, kube):
    kube.kubectl("delete", "daemonset", "-n", NAMESPACE, "--all")
    world.configure(publishing={"writesPerSecond": 1})
    full = kube.new_namespace()
    kube.kubectl("create", "quota", "-n", full, "none", "--hard=count/podusages.podthaw.dev=0")
    until(lambda: kube.kubectl("get", "quota", "-n", full, "-o", "jsonpath={..used}"))
    proxy, node = world.proxy(), world.node("v2", sidecar=False)
    for number in range(30):
        node.run(f"refused-{number}", namespace=full)
    world.start_operator()
    node.start_sidecar(server=proxy.url)
    until(
        lambda: (
            "exceeded quota" in (dig(kube.get(NODE_USAGE, node.name), "status.sidecar.refusedWrites.0.message") or "")
        )
    )
    others = [node.run(f"other-{number}") for number in range(3)]
    until(lambda: all(kube.usage(workload.pod) for workload in others))
    assert sum(method == "POST" and f"{full}/podusages" in path for _, method, path, _ in proxy.requests) <= 5
    assert f"refuses podusages in {full}" in kube.cli("status", status=1).stdout
    assert kube.cli("top", "-n", full).stdout.count("10Mi") == 30  # from the node itself


def test_a_429_on_usage_holds_back_neither_evidence_nor_the_lease(world):
    proxy = world.proxy()
    client = Client("tests", str(world.plane.kubeconfig(world.plane.admin_token, proxy.url)))

    def refusal(kind, namespace, name):
        try:
            client.merge(kind, name, namespace, {})
        except ApiError as error:
            return error.status

    proxy.fault, proxy.only = 429, "/podusages"
    assert refusal(POD_USAGE, "default", "a") == refusal(NODE_USAGE, None, "a") == 429 and len(proxy.requests) == 1
    assert refusal(STUCK_POD, None, "a") == refusal(LEASE, NAMESPACE, "a") == 404


@pytest.mark.slow
def test_a_frozen_pod_goes_ahead_of_a_crowd_that_is_probed_every_few_minutes(world, kube):
    world.configure(publishing={"writesPerSecond": 2})
    node = world.node("v1")
    crowd = [world.create_pod(f"held-{number}", node.name, finalizers=["example.com/hold"]) for number in range(80)]
    workload = node.run("frozen", grace=5)
    workload.freeze()
    world.start_operator().ready()
    for pod in crowd:
        kube.delete_pod(pod, grace=0)
    kube.delete_pod(workload.pod)
    until(lambda: not workload.alive, 90)  # at the crowd's pace its second probe would come after 400 s
    until(lambda: all(dig(record, "status.diagnosis") for record in kube.items(STUCK_POD)), 90)


def test_top_says_when_it_leaves_containers_out_and_the_first_action_is_a_rise(world, kube):
    operator = world.start_operator().ready()
    assert metric(operator.get("/metrics"), "podthaw_actions_total", action="Kill", outcome="Failed") == 0
    node = world.node("v2", sidecar=False)
    workload = node.run("many")
    for number in range(19):
        workload.cgroup.container(f"extra-{number}").set_pids(
            node.run(f"helper-{number}", namespace="default").process.pid
        )
    node.start_sidecar()
    until(lambda: dig(kube.usage(workload.pod), "omittedContainers") == 4)
    assert "16 busiest of the 20 containers of many" in kube.cli("top", "-n", world.namespace, "--containers").stderr
