import gc
import time
import weakref
from contextlib import suppress

import psutil
import pytest

from podthaw.api.record import parse_time
from podthaw.kube.client import ApiError, Client
from tests.support.control_plane import Program
from tests.support.fake_node import put
from tests.support.kube import dig, throughout, until
from tests.support.metrics import metric

SHORT = {"short_watches": True}


def assert_working(world, node, name):
    """A new pod gets its usage, and once frozen and deleted is released."""
    workload = node.run(name)
    until(lambda: world.kube.usage(workload.pod), 90)
    workload.freeze()
    world.kube.delete_pod(workload.pod)
    world.kube.record_with(workload.pod, "status.phase", "Resolved", 150)
    assert not workload.alive and world.kube.record(workload.pod)["spec"]["podName"] == name


@pytest.mark.slow
def test_both_programs_ride_out_every_kind_of_failure(world, kube):
    world.configure(intervals={"heartbeatSeconds": 5})
    ours, theirs = world.proxy(), world.proxy()
    operator, node = world.start_operator(server=theirs.url, faults=SHORT), world.node(server=ours.url, faults=SHORT)
    programs = (operator.ready(), node.sidecar.ready())
    witness, vanishing = node.run("witness"), node.run("vanishing")
    until(lambda: kube.usage(witness.pod) and kube.usage(vanishing.pod))
    assert all(program.get("/metrics") for program in programs)  # only a token that is known outlasts an outage
    memory = [psutil.Process(program.popen.pid).memory_info().rss for program in programs]
    for fault in (429, 409, 410, 500, 503, "down"):
        began = time.monotonic()
        for proxy in (ours, theirs):
            proxy.fail(fault)
        if fault == 410:
            kube.delete_pod(vanishing.pod, grace=0)
        throughout(lambda: all(p.get("/healthz") and p.get("/metrics") for p in programs), 10 if fault == 429 else 4)
        if fault == 429:
            sent = [(at, method) for at, method, _, refused in ours.requests if at > began and refused]
            writes = [at for at, method in sent if method != "GET"]
            assert sent and not [write for write in writes for at, _ in sent if at + 0.5 < write < at + 3.9]
    for proxy in (ours, theirs):
        proxy.fail(None)
    assert_working(world, node, "after-errors")
    assert metric(node.sidecar.get("/metrics"), "podthaw_pod_frozen", pod="vanishing") is None
    ours.mute_watches()
    unseen = node.run("unseen")
    assert_working(world, node, "after-silence")
    assert kube.record(unseen.pod) is None, "a pod that the dead watch hid was taken for an orphan"
    for program, before in zip(programs, memory, strict=True):
        assert program.alive and psutil.Process(program.popen.pid).memory_info().rss < before + (10 << 20)
    assert witness.alive


@pytest.mark.slow
def test_the_operator_notices_a_silently_dead_watch_and_both_survive_an_api_server_restart(world, kube):
    proxy = world.proxy()
    operator, node = world.start_operator(server=proxy.url, faults=SHORT).ready(), world.node(faults=SHORT)
    proxy.mute_watches()
    pod = world.create_pod("held", None, finalizers=["example.com/hold"])
    kube.delete_pod(pod)
    kube.record_with(pod, "status.diagnosis.cause", "Finalizer")
    operator.stop()
    operator = world.start_operator().ready()
    server = world.plane.processes["kube-apiserver"]
    server.stop()
    throughout(lambda: operator.get("/healthz") and node.sidecar.get("/healthz"), 5)
    server.start()
    world.plane.await_ready()
    assert_working(world, node, "after-restart")
    assert operator.alive and node.sidecar.alive


@pytest.mark.slow
def test_service_account_tokens_rotate(world, kube, tmp_path):
    plane, node = world.plane, world.node(sidecar=False)
    plane.free_the_lease()
    environment = {
        "HOME": str(tmp_path),
        "KUBERNETES_SERVICE_HOST": "127.0.0.1",
        "KUBERNETES_SERVICE_PORT": str(plane.port),
    }

    def rotate(name):
        token, pod = plane.pod_token(f"podthaw-{name}", node.name)
        put(tmp_path / name / "token", token)
        put(tmp_path / name / "ca.crt", plane.ca.read_text())
        return pod

    holders, programs = [], []
    for name, arguments in (("operator", ()), ("sidecar", (f"--node={node.name}", f"--root={node.tree.root}"))):
        holders.append(rotate(name))
        programs.append(
            world.keep(
                Program(tmp_path, name, *arguments, faults=SHORT | {"account": str(tmp_path / name)}, env=environment)
            )
        )
    for program, holder, name in zip(programs, holders, ("operator", "sidecar"), strict=True):
        program.ready()
        rotate(name)
        kube.delete_pod(holder, grace=0)
    time.sleep(11)  # the API server caches a token's validity for 10 s
    assert_working(world, node, "after-rotation")
    assert all(program.alive for program in programs)


@pytest.mark.parametrize("skew", [600, -600])
def test_wrong_clocks_cause_no_early_kill_and_no_wrong_age(world, kube, skew):
    world.start_operator(faults={"skew": -skew})
    node = world.node(faults={"skew": skew})
    patient = node.run("patient", grace=300)
    usage = until(lambda: kube.usage(patient.pod))
    assert parse_time(usage["sampledAt"]) == pytest.approx(time.time(), abs=30)
    patient.freeze()
    kube.delete_pod(patient.pod)
    assert_working(world, node, "due")
    assert patient.alive and kube.record(patient.pod) is None


def test_evidence_of_a_sidecar_that_fell_silent_is_not_acted_on(world, kube):
    world.start_operator()
    node = world.node(faults={"skew": 600}, witnesses=True)
    node.finishes_pods = False
    workload = node.run("dead")
    kube.delete_pod(workload.pod)
    workload.process.kill()
    until(lambda: (dig(kube.record(workload.pod), "status.evidence.kubeletWaitedSeconds") or 0) >= 2)
    kube.record_with(workload.pod, "status.diagnosis.forceDelete", "Safe")
    node.sidecar.stop()
    world.operator.stop()
    world.configure(forceDelete=True)
    world.start_operator()
    assert "actions" not in kube.record_with(workload.pod, "status.diagnosis.forceDelete", "Unknown")["status"]
    assert kube.find(workload.pod)


def test_a_refusal_keeps_nothing_of_its_caller_until_the_next_collection(plane):
    client = Client("tests", str(plane.kube.kubeconfig))

    def step():
        view = {"the whole node"}
        with suppress(ApiError):
            client.request("GET", "/api/v1/nodes/no-such-node")
            pytest.fail("it was not refused")
        return weakref.ref(view)

    gc.disable()
    try:
        assert step()() is None
    finally:
        gc.enable()
