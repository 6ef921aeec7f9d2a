import json
import os
import shutil
import signal
import sys
import time

from podthaw.api.kinds import INSPECTION, NAMESPACES, NODE, NODE_USAGE, POD_USAGE, SNAPSHOT
from podthaw.api.record import NAMESPACE, SIDECAR_LABELS
from tests.support.action import CHECK_STEP, run_step
from tests.support.kernel_log import kill_records
from tests.support.kube import BIN, dig, throughout, until
from tests.support.metrics import metric

SPIN = (sys.executable, "-c", "while True: pass")


def test_usage_is_published_read_repaired_and_removed_with_the_pod(world, kube, tmp_path):
    world.start_operator()
    node = world.node("v2", name="n" * 200 + ".example.test")
    idle, busy = node.run("i" * 253, labels={"app": "idle"}), node.run("busy", SPIN)
    for cgroup in (busy.cgroup, busy.container):
        cgroup.set_quota(100)  # so that it counts as hot however loaded this machine is
    usage = until(lambda: dig(usage := kube.usage(busy.pod), "conditions.0.type") == "ThreadPinned" and usage)
    assert usage["cpu"]["pattern"] == "Sustained" and usage["processes"][0]["pid"] == busy.process.pid
    assert usage["containers"][0]["name"] == "app" and usage["memory"]["workingSetBytes"] == 10 << 20
    assert "swapBytes" not in usage["memory"] and "limitBytes" not in usage["memory"] and "io" not in usage
    assert usage["validUntil"] > usage["sampledAt"]
    assert len(json.dumps(kube.get(POD_USAGE, "busy", world.namespace), separators=(",", ":"))) < 4096
    until(lambda: [event["reason"] for event in kube.events(busy.pod)] == ["ThreadPinned"])
    assert "Sustained" in kube.kubectl("get", "podusages", "-n", world.namespace)
    every_kind = kube.kubectl("get", "podthaw", "-A", "-o", "name", "--cache-dir", tmp_path / "kubectl")
    assert {"podusage.podthaw.dev/busy", f"nodeusage.podthaw.dev/{node.name}"} <= set(every_kind.split())
    assert metric(node.sidecar.get("/metrics"), "podthaw_pod_thread_pinned", namespace=world.namespace, pod="busy") == 1
    busy.process.send_signal(signal.SIGSTOP)

    assert [item["metadata"]["name"] for item in kube.cli_items("top", "-n", world.namespace)] == ["busy", "i" * 253]
    assert len(kube.cli_items("top", "-n", world.namespace, "pod/busy")) == 1
    assert len(kube.cli_items("top", "-A", "-l", "app=idle", "--node", node.name)) == 1
    assert "OverCPUBudget" in kube.cli("check", "-n", world.namespace, "--max-cpu=50m", status=1).stdout
    assert "0 problems" in kube.cli("check", "-n", world.namespace, "--max-cpu=2", "--max-memory=11Mi").stdout
    missing = {entry["value"] for entry in until(lambda: dig(kube.get(NODE_USAGE, node.name), "status.unavailable"))}
    assert {"swap", "pressure", "io"} <= missing and "memory" not in missing

    def idle_version():
        return kube.get(POD_USAGE, "i" * 253, world.namespace)["metadata"]["resourceVersion"]

    version = idle_version()
    throughout(lambda: idle_version() == version, 5)
    idle.set_memory(50 << 20, oom_kills=1)
    until(lambda: dig(kube.usage(idle.pod), "memory.oomKills") == 1, 20)
    kube.kubectl("label", "podusage", "-n", world.namespace, "busy", "podthaw.dev/node-")
    kube.kubectl("delete", "podusage", "-n", world.namespace, "i" * 253)
    kube.kubectl("delete", "nodeusage", node.name)
    until(lambda: kube.usage(idle.pod) and dig(kube.get(NODE_USAGE, node.name), "status"))
    until(lambda: dig(kube.get(POD_USAGE, "busy", world.namespace), "metadata.labels"))

    kube.delete_pod(idle.pod)
    idle.process.kill()
    until(lambda: not kube.get(POD_USAGE, "i" * 253, world.namespace))
    assert "iii" not in node.sidecar.get("/metrics")

    def reasons():
        return {snapshot["spec"]["reason"] for snapshot in kube.items(SNAPSHOT, world.namespace)}

    until(lambda: reasons() == {"SustainedBurn", "OOMKill", "Deleted"}, what=reasons)
    assert "sleep" in kube.cli("snapshots", "-n", world.namespace, "i" * 253).stdout
    assert "OOMKilled" in kube.cli("check", "-n", world.namespace, status=1).stdout
    world.configure(retention={"snapshotSeconds": 1})
    until(lambda: not list(kube.items(SNAPSHOT, world.namespace)))


def test_a_deleted_namespace_or_node_takes_its_objects_along(world, kube):
    world.start_operator()
    node = world.node()
    workload = node.run("pod")
    until(lambda: kube.usage(workload.pod) and kube.get(NODE_USAGE, node.name))
    workload.freeze()
    kube.request("DELETE", NAMESPACES.path(world.namespace))
    until(lambda: not kube.get(NAMESPACES, world.namespace), 90)
    record = kube.record_with(workload.pod, "status.phase", "Resolved")
    assert "KillAndThawSucceeded" in [event["reason"] for event in kube.events(record)]
    assert [s["metadata"]["namespace"] for s in kube.items(SNAPSHOT) if s["spec"]["nodeName"] == node.name] == [
        "podthaw-system"
    ]
    kube.request("DELETE", NODE.path(node.name))
    until(
        lambda: (
            not kube.get(NODE_USAGE, node.name)
            and not [s for s in kube.items(SNAPSHOT) if s["spec"]["nodeName"] == node.name]
        )
    )


def test_each_logged_kill_gives_one_snapshot_and_one_event_and_outlives_its_sidecar_and_namespace(world, kube):
    world.start_operator()
    node = world.node("v2", sidecar=False)
    kmsg = node.tree.root / "dev/kmsg"
    kmsg.parent.mkdir()
    os.mkfifo(kmsg)
    with open(kmsg, "r+b", buffering=0) as log:
        node.start_sidecar()
        workload = node.run("pod")
        until(lambda: kube.usage(workload.pod))
        path, stats = workload.container.path, {"anon": 60 << 20, "file": 0}
        records = [
            kill_records(time.monotonic() + n / 10, [(40 + n, "kid", 60 << 10)], path, path, stats=stats)
            for n in (0, 1)
        ]
        log.write(b"".join(records))
        workload.set_memory(3 << 20, oom_kills=2)

        def reports(namespace=world.namespace):
            found = [s for s in kube.items(SNAPSHOT, namespace) if s["spec"]["reason"] == "OOMKill"]
            return sorted(dig(s, "status.oom.victims.0.pid") for s in found if s["spec"]["nodeName"] == node.name)

        until(lambda: reports() == [40, 41] and len(kube.events(workload.pod)) == 2, what=reports)
        until(lambda: "OOMKilled" in kube.kubectl("get", "podusages", "-n", world.namespace))
        assert (
            "kid (PID 41) in container app was OOM-killed" in kube.cli("describe", "-n", world.namespace, "pod").stdout
        )
        node.sidecar.stop()
        log.write(b"".join(records))  # the next sidecar finds them in the kernel's log
        node.start_sidecar().ready()
        until(lambda: metric(node.sidecar.get("/metrics"), "podthaw_pod_condition", pod="pod", condition="OOMKilled"))
        throughout(lambda: reports() == [40, 41] and len(kube.events(workload.pod)) == 2, 4)
        assert f"node/{node.name}" in kube.cli("describe", f"node/{node.name}").stdout
        workload.process.kill()
        kube.request("DELETE", NAMESPACES.path(world.namespace))
        kube.delete_pod(workload.pod, grace=0)  # a namespace loses nothing else until its pods are gone
        until(lambda: reports("podthaw-system") == [40, 41], 90)
        assert "Its last OOM kill: kid" in kube.cli("describe", "-n", world.namespace, "pod").stdout
    assert "you may not read NodeUsages" in kube.cli("describe", "node/none", status=2).stderr


def test_writes_keep_to_the_budget_and_a_hot_pod_still_shows(world, kube):
    for number in range(19):
        world.plane.add_node(f"other-{number}")
    kube.kubectl("delete", "daemonset", "-n", "podthaw-system", "--all")
    world.configure(publishing={"writesPerSecond": 2})
    world.start_operator()
    until(
        lambda: (
            '"sidecars":19'
            in kube.kubectl("get", "configmap", "-n", "podthaw-system", "-o", "jsonpath={..data.settings\\.json}")
        )
    )
    proxy = world.proxy()
    node = world.node("v2", sidecar=False)
    node.run("hot-before", SPIN).cgroup.set_quota(100)
    node.start_sidecar(server=proxy.url)
    began = time.monotonic()
    for number in range(11):
        node.run(f"idle-{number}")
    node.sidecar.ready()
    time.sleep(6)
    routine = sum(method != "GET" and "/podusages" in path for _, method, path, _ in proxy.requests)
    assert routine <= 2 + 0.1 * (time.monotonic() - began)
    node.workloads[0].process.kill()
    hot = node.run("hot", SPIN)
    hot.cgroup.set_quota(100)
    until(lambda: dig(kube.usage(hot.pod), "cpu.pattern") in ("Spike", "Sustained"), 15)
    writes = sum(method != "GET" for _, method, _, _ in proxy.requests)
    assert writes <= 1 + 6 + 1 + 0.1 * (
        time.monotonic() - began
    )  # its phase, the allowance, a second request, the rate
    # The NodeUsage may still wait for the budget, so it takes the sidecar's pod to tell top that the node can be asked.
    sidecar_pod = world.create_pod("sidecar", node.name, namespace=NAMESPACE, labels=SIDECAR_LABELS)
    world.set_status(sidecar_pod, phase="Running")
    rows = kube.cli("top", "-n", world.namespace).stdout.splitlines()[1:]
    without_figures = {row.split()[0] for row in rows if "10Mi" not in row}
    assert len(rows) == 13 and without_figures <= {"hot-before"}  # which was killed
    assert len(list(kube.items(POD_USAGE, world.namespace))) < 12  # so the others' figures came from the node

    world.configure(publishing={"pods": "Notable", "writesPerSecond": 200})
    until(lambda: [usage["metadata"]["name"] for usage in kube.items(POD_USAGE, world.namespace)] == ["hot"])


def test_an_inspection_sees_only_its_own_namespace_falls_back_to_proc_and_expires(world, kube):
    world.start_operator()
    (without_perf := world.folder / "bin").mkdir()
    (without_perf / "openssl").symlink_to(shutil.which("openssl"))
    node = world.node("v2", env={"PATH": str(without_perf)})
    workload = node.run("pod")
    until(lambda: kube.usage(workload.pod))
    result = kube.cli("inspect", "-n", world.namespace, "pod", "--seconds=1")
    assert (
        result.stdout.startswith("pod (0m): idle")
        and "sleep" in result.stdout
        and "perf is not installed" in result.stderr
    )

    other = kube.new_namespace()
    assert "does not exist" in kube.cli("inspect", "-n", other, "pod", status=2).stderr
    forged = {"name": "forged", "namespace": other, "labels": {"podthaw.dev/node": node.name}}
    kube.create(INSPECTION, INSPECTION.document(forged, spec={"podName": "pod", "nodeName": node.name}))
    uid = workload.pod["metadata"]["uid"]
    world.create_pod(
        "mirror",
        node.name,
        namespace=other,
        annotations={"kubernetes.io/config.mirror": uid, "kubernetes.io/config.hash": uid},
    )
    assert "is not running" in kube.cli("inspect", "-n", other, "mirror", status=2).stderr
    status = until(lambda: dig(kube.get(INSPECTION, "forged", other), "status"))
    assert status["phase"] == "Failed" and "usage" not in status
    time.sleep(2)
    world.configure(retention={"inspectionSeconds": 1})
    until(lambda: not list(kube.items(INSPECTION)))


def test_the_actions_check_step_fails_a_run_and_says_why(world, kube):
    environment = {"KUBECONFIG": kube.kubeconfig, "PATH": f"{BIN}:{os.environ['PATH']}"}
    # An operator that starts in the namespace's first second has seen all of it, and can vouch that no pod ran.
    time.sleep(2)
    world.start_operator()
    assert run_step(CHECK_STEP, environment, namespace=world.namespace).returncode == 2  # no pod ran there
    result = run_step(CHECK_STEP, environment, namespace=world.namespace, **{"allow-empty": "true"})
    assert result.returncode == 1 and "NotMeasured" in result.stdout  # no node answers
    kube.delete_pod(pod := world.create_pod("held", None, finalizers=["example.com/hold"]))
    kube.record_with(pod, "status.diagnosis.cause", "Finalizer")
    result = run_step(CHECK_STEP, environment, namespace=world.namespace)
    assert result.returncode == 1 and "Next step" in result.stdout
    assert run_step(CHECK_STEP, environment, **{"max-cpu": "$(false) lots"}).returncode == 2
    assert "not 'Slow'" in run_step(CHECK_STEP, environment, **{"fail-on": "Slow"}).stderr


def test_a_burn_that_is_already_sustained_when_publishing_begins_gets_its_snapshot(world, kube):
    world.start_operator()
    world.configure(publishing={"namespaces": ["elsewhere"]})
    node = world.node("v2")
    busy = node.run("busy", SPIN)
    for cgroup in (busy.cgroup, busy.container):
        cgroup.set_quota(100)
    time.sleep(12)  # well past sustainedSeconds; nothing shows a pod that is out of scope
    world.configure()
    until(lambda: [s["spec"]["reason"] for s in kube.items(SNAPSHOT, world.namespace)] == ["SustainedBurn"], 30)
