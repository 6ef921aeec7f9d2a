"""Endings that look alike in the API are told apart, after their pods and Events are gone. Healthy pods get none."""

import json
import os
import time
from pathlib import Path

import pytest

from podthaw.api.kinds import DEPLOYMENT, EVENT, JOB, NODE_USAGE, POD, POD_USAGE, SNAPSHOT
from podthaw.api.record import NAMESPACE
from tests.support.kube import TOP, dig, until
from tests.support.real_node import FILES, SLOWDOWN
from tests.support.workloads import build_workloads

PROGRAM = "/test/endings"
PROBE = {
    "httpGet": {"port": 8080, "path": "/healthz"},
    "periodSeconds": 5,
    "timeoutSeconds": 3,
    "initialDelaySeconds": 15,
}

# By pod or workload, and container: fields of the ending, and words of its message.
EXPECTED = {
    ("exits", "oom"): ({"by": "OOMKiller", "exitCode": 137}, "was OOM-killed at its memory limit of 32Mi"),
    ("exits", "killed"): (
        {"by": "Process", "exitCode": 137, "signal": "SIGKILL", "sender.command": "reaper", "sender.origin": "Node"},
        "SIGKILL from reaper",
    ),
    ("exits", "exit-137"): ({"by": "Itself", "exitCode": 137, "signal": None}, "exited with code 137 by itself"),
    ("faults", "segfault"): (
        {"by": "Fault", "exitCode": 139, "fault.address": "0x18", "fault.access": "Write", "fault.library": "endings"},
        "write to address 0x18",
    ),
    ("faults", "wrapped"): ({"by": "Fault", "exitCode": 139, "fault.address": "0x20"}, "write to address 0x20"),
    ("faults", "abort"): ({"by": "Fault", "reason": "Abort"}, "aborted"),
    ("faults", "exit-139"): ({"by": "Itself", "exitCode": 139, "signal": None}, "exited with code 139 by itself"),
    ("throttled", "app"): ({"by": "LivenessProbe", "reason": "Throttled"}, "CPU limit of 100m"),
    ("deadlocked", "app"): ({"by": "LivenessProbe", "reason": "Deadlocked"}, "deadlocked"),
    ("wrong-port", "app"): ({"by": "LivenessProbe", "reason": "WrongPort"}, "listened on port 9090"),
    ("clean-exit", "app"): ({"by": "Itself", "exitCode": 0, "signal": None}, "exited with code 0 by itself"),
    ("probed-exit", "app"): ({"by": "LivenessProbe", "exitCode": 0, "signal": "SIGTERM"}, "got status 500"),
    ("overflows", "app"): ({"by": "Eviction", "reason": "StorageLimit"}, "emptyDir data outgrew its sizeLimit of 1Mi"),
    ("drained", "app"): ({"by": "Eviction", "reason": "EvictionAPI", "exitCode": 0}, "Eviction API"),
    ("deleted", "slow"): ({"by": "GracePeriod", "reason": "SlowShutdown"}, "still at work"),
    ("deleted", "deaf"): ({"by": "GracePeriod", "reason": "NoSignalHandler"}, "has no handler for SIGTERM"),
    ("deleted", "shell"): ({"by": "GracePeriod", "reason": "SignalNotPassedOn"}, "does not pass it on"),
    ("Deployment/loop", "app"): ({"by": "Itself", "exitCode": 3}, "exited with code 3 by itself"),
}


@pytest.fixture
def node(node, tmp_path):
    binary = build_workloads(tmp_path, "endings")
    script = f"cd {FILES}; rm -f end; cat > new; chmod +x new; mv new endings"
    node.run("sh", "-ec", script, stdin=binary.read_bytes())
    node.undo.append(f"rm -f {FILES}/end")
    return node


def container(name, command, **fields):
    """A text is a shell's script, and a list the arguments of tests/support/endings.c."""
    command = ["sh", "-c", command] if isinstance(command, str) else [PROGRAM, *map(str, command)]
    return {"name": name, "command": command, **fields}


def pod_spec(node, *containers, restart="Never", grace=10, size_limit="1Gi"):
    mounts = [{"name": "test", "mountPath": "/test"}, {"name": "data", "mountPath": "/data"}]
    return {
        "nodeName": node.name,
        "restartPolicy": restart,
        "terminationGracePeriodSeconds": grace,
        "automountServiceAccountToken": False,
        "securityContext": {"runAsUser": 0},
        "volumes": [
            {"name": "test", "hostPath": {"path": FILES}},
            {"name": "data", "emptyDir": {"sizeLimit": size_limit}},
        ],
        "containers": [{"image": node.image, "volumeMounts": mounts, **one} for one in containers],
    }


def create(node, kind, name, spec):
    return node.kube.create(kind, kind.document({"name": name, "namespace": node.namespace}, spec=spec))


def create_deployment(node, name, replicas, spec):
    labels = {"app": name}
    template = {"metadata": {"labels": labels}, "spec": spec}
    create(node, DEPLOYMENT, name, {"replicas": replicas, "selector": {"matchLabels": labels}, "template": template})


def pods_by_name(node):
    def probed(mode, port=8080, **fields):
        return pod_spec(node, container("app", [mode, port], livenessProbe=PROBE, **fields))

    fills = f"head -c 8000000 /dev/zero > /data/file; exec {PROGRAM} obeys 0"
    return {
        "overflows": pod_spec(node, container("app", fills), size_limit="1Mi"),
        "exits": pod_spec(
            node,
            container("oom", ["allocate"], resources={"limits": {"memory": "32Mi"}}),
            container("killed", ["to-be-killed"]),
            container("exit-137", ["exit", 137]),
        ),
        "faults": pod_spec(
            node,
            container("segfault", ["segfault", 0x18]),
            container("wrapped", f"{PROGRAM} segfault {0x20}; exit $?"),
            container("abort", ["abort"]),
            container("exit-139", ["exit", 139]),
        ),
        "throttled": probed("serve-costly", resources={"limits": {"cpu": "100m"}}),
        "deadlocked": probed("serve-deadlock"),
        "probed-exit": probed("serve-errors"),
        "clean-exit": pod_spec(node, container("app", ["exit", 0]), restart="Always"),
        "drained": pod_spec(node, container("app", ["obeys", 0]), grace=30),
        "deleted": pod_spec(
            node,
            container("obeys", ["obeys", 143]),
            container("slow", ["slow-shutdown"]),
            container("deaf", ["no-handler"]),
            container("shell", f"{PROGRAM} obeys 0; true"),
            grace=20,
        ),
        "wrong-port": probed("serve", 9090),
    }


def ended(node):
    return [s for s in node.kube.items(SNAPSHOT, node.namespace) if s["spec"]["reason"] == "Ended"]


def key_of(snapshot):
    spec = snapshot["spec"]
    workload = spec.get("workload") or ""
    return workload if workload.startswith("Deployment/") else spec["podName"], snapshot["status"]["ending"][
        "container"
    ]


def loop_has_folded(snapshots):
    endings = [s["status"]["ending"] for s in snapshots if key_of(s)[0] == "Deployment/loop"]
    pods = {one["podName"] for ending in endings for one in ending.get("recent", ())}
    return len(endings) == 1 and endings[0]["count"] >= 3 and len(pods) == 2


def wait_at_most(seconds, condition):
    """Does not fail, so that the test can go on to tell all that is missing."""
    deadline = time.monotonic() + seconds * SLOWDOWN
    while not condition() and time.monotonic() < deadline:
        time.sleep(3)


def all_have_started(node):
    """The kubelet can drop the container's ID from the status of a pod that it has evicted."""
    pods = [pod for pod in node.kube.items(POD, node.namespace) if dig(pod, "status.phase") != "Failed"]
    statuses = [dig(pod, "status.containerStatuses") for pod in pods]
    return all(statuses) and all(one.get("containerID") for of_pod in statuses for one in of_pod)


def misses_in_records(snapshots):
    misses = [f"{key_of(s)} should have no ending" for s in snapshots if key_of(s) not in EXPECTED]
    for key, (fields, words) in EXPECTED.items():
        endings = [s["status"]["ending"] for s in snapshots if key_of(s) == key]
        # One that is started again can end in another way when its pod is deleted.
        ending = next((one for one in endings if one["by"] == fields["by"]), next(iter(endings), None))
        if ending is None:
            misses.append(f"{key} has no ending")
            continue
        misses += [
            f"{key}: {path} is {dig(ending, path)}, not {want}"
            for path, want in fields.items()
            if dig(ending, path) != want
        ]
        if words not in ending.get("message", ""):
            misses.append(f"{key}: its message lacks {words!r}")
        if ending.get("isLikely"):
            misses.append(f"{key} is only likely")
    return misses


def misses_in_why(node):
    arguments = ("why", "--since", "1h", "-n", node.namespace)
    text = node.kube.cli(*arguments).stdout
    answer = json.loads(node.kube.cli(*arguments, "-o", "json").stdout)
    print(text, json.dumps(answer["findings"], indent=1), sep="\n")
    summaries = " ".join(finding["summary"] for finding in answer["findings"])
    misses = [f"no finding says {words!r} of {key}" for key, (_, words) in EXPECTED.items() if words not in summaries]
    names = {name.rpartition("/")[2] for name, _ in EXPECTED}
    return misses + [f"why's text does not name {name}" for name in sorted(names) if name not in text]


def test_endings_that_look_alike_are_told_apart_after_their_pods_and_events_are_gone(node, kube):
    namespace = node.namespace
    pods = {name: create(node, POD, name, spec) for name, spec in pods_by_name(node).items()}
    create_deployment(node, "loop", 2, pod_spec(node, container("app", ["exit", 3]), restart="Always"))
    until(lambda: len(list(kube.items(POD, namespace))) == len(pods) + 2 and all_have_started(node), 420 * SLOWDOWN)
    time.sleep(20)  # for some probes to pass, and for a last minute to tell of

    node.sh(f"touch {FILES}/end")
    node.background("reaper", f"{FILES}/endings reaper {node.sh('pgrep -nx to-be-killed')}")
    eviction = {"apiVersion": "policy/v1", "kind": "Eviction", "metadata": {"name": "drained"}}
    kube.kubectl("create", "--raw", f"{POD.path('drained', namespace)}/eviction", "-f", "-", stdin=json.dumps(eviction))
    kube.delete_pod(pods["deleted"])
    wait_at_most(240, lambda: {key_of(s) for s in ended(node)} >= EXPECTED.keys() and loop_has_folded(ended(node)))

    kube.kubectl("delete", "deployments,pods", "--all", "-n", namespace, "--wait=false")
    until(lambda: not list(kube.items(POD, namespace)), 420 * SLOWDOWN, "the pods are gone")
    kube.request("DELETE", EVENT.path(namespace=namespace))
    wait_at_most(30, lambda: loop_has_folded(ended(node)))
    snapshots = ended(node)
    for snapshot in sorted(snapshots, key=key_of):
        ending = snapshot["status"]["ending"]
        print(*key_of(snapshot), ending["by"], ending.get("reason"), f"x{ending['count']}:", ending.get("message"))
    if folder := os.environ.get("RECORDINGS"):
        document = {"apiVersion": "v1", "kind": "List", "items": snapshots}
        Path(folder, f"endings-{node.version}.json").write_text(json.dumps(document, indent=1) + "\n")

    misses = misses_in_records(snapshots) + misses_in_why(node)
    if not loop_has_folded(snapshots):
        misses.append("the crash loop of two pods is not one record")
    assert not misses, "\n".join(misses)


def told_endings(node):
    """The records' endings by workload, printed."""
    found = {}
    for snapshot in ended(node):
        found[snapshot["spec"]["workload"]] = ending = snapshot["status"]["ending"]
        print(snapshot["spec"]["workload"], ending["by"], ending.get("reason"), ending["count"], ending["message"])
    return found


def test_an_ending_is_also_a_mark_an_event_and_a_log_line_and_explains_a_pod_that_still_fails(node, kube):
    namespace, quick = node.namespace, PROBE | {"initialDelaySeconds": 5}
    for name, app in {
        "deadlocks": container("app", ["serve-deadlock", 8080], livenessProbe=quick),
        "never-starts": container("app", ["serve", 9090], startupProbe=quick),
        "victim": container("app", ["to-be-killed"]),
    }.items():
        create_deployment(node, name, 1, pod_spec(node, app, restart="Always", grace=5))
    create(node, POD, "late", pod_spec(node, container("app", ["obeys", 0])) | {"activeDeadlineSeconds": 30})
    create(node, POD, "stopped", pod_spec(node, container("app", ["obeys", 1])))
    forced = create(node, POD, "forced", pod_spec(node, container("app", ["no-handler"])))
    until(lambda: len(list(kube.items(POD, namespace))) == 6 and all_have_started(node), 240 * SLOWDOWN)
    time.sleep(12)

    node.sh(f"touch {FILES}/end")
    kube.delete_pod(forced, grace=0)
    stopped = dig(kube.get(POD, "stopped", namespace), "status.containerStatuses.0.containerID").rpartition("/")[2]
    node.sh(f"ctr -n k8s.io tasks kill {stopped}")
    other = kube.new_namespace(labels={"pod-security.kubernetes.io/enforce": "privileged"})
    killer = pod_spec(node, container("app", ["reaper", node.sh("pgrep -nx to-be-killed")])) | {"hostPID": True}
    kube.create(POD, POD.document({"name": "secret-agent", "namespace": other}, spec=killer))
    expected = {
        "Deployment/deadlocks": ("LivenessProbe", "Deadlocked"),
        "Deployment/never-starts": ("StartupProbe", "WrongPort"),
        "Deployment/victim": ("Process", "FromOtherPod"),
        "Pod/late": ("Deadline", None),
        "Pod/stopped": ("Process", "ThroughRuntime"),
        "Pod/forced": ("GracePeriod", "NoSignalHandler"),
    }
    wait_at_most(150, lambda: {s["spec"]["workload"] for s in ended(node)} >= expected.keys())
    kube.kubectl("delete", "namespace", other, "--wait=false")
    time.sleep(20)  # for the history's next batch
    endings = told_endings(node)
    for arguments in (["why"], ["snapshots", "deploy/deadlocks"], ["describe", "stopped"], ["history", "stopped"]):
        print(f"$ podthaw {' '.join(arguments)}", kube.cli(*arguments, "-n", namespace).stdout, sep="\n")
    findings = json.loads(kube.cli("why", "-n", namespace, "-o", "json").stdout)["findings"]
    log = kube.kubectl("logs", "-n", NAMESPACE, node.sidecar()["metadata"]["name"])
    lines = [json.loads(line) for line in log.splitlines() if line.startswith("{") and namespace in line]
    events = [event for event in kube.items(EVENT, namespace) if event["reason"] == "ContainerEnded"]
    history = kube.cli("history", "stopped", "-n", namespace).stdout
    kube.kubectl("delete", "deployments", "--all", "-n", namespace, "--wait=false")

    assert {name: (ending["by"], ending.get("reason")) for name, ending in endings.items()} == expected
    assert not any(name in json.dumps([endings, events]) for name in ("secret-agent", "reaper", other))
    causes = {finding["subject"]["name"]: finding["cause"] for finding in findings}
    assert (causes["deadlocks"], causes["never-starts"]) == ("Deadlocked", "ProbeWrongPort")
    assert {line["by"] for line in lines} == {by for by, _ in expected.values()}
    assert len(events) == len(expected)
    assert endings["Pod/stopped"]["message"] in " ".join(history.split())


def test_a_reboot_is_told_of_the_containers_that_it_ended(lab, node, kube):
    node.running(create(node, POD, "job", pod_spec(node, container("app", ["obeys", 0]))))
    server = pod_spec(node, container("app", ["obeys", 0]), restart="Always")
    node.running(create(node, POD, "server", server))
    time.sleep(20)  # for the history's next batch
    boot, driver = node.sh("cat /proc/sys/kernel/random/boot_id"), os.environ.get("LAB_DRIVER", "systemd")
    node.sh("sync; systemd-run -q --on-active=1 sh -c 'echo b > /proc/sysrq-trigger'")
    time.sleep(15)
    until(lambda: node.sh("cat /proc/sys/kernel/random/boot_id", check=False) not in ("", boot), 240)
    node.run("env", f"DRIVER={driver}", "bash", "-s", stdin=(TOP / "lab/join").read_bytes())
    wait_at_most(300, lambda: len(ended(node)) == 2)
    endings = told_endings(node)
    print(kube.cli("why", "--since", "10m", "-n", node.namespace).stdout)
    wait_at_most(60, lambda: "Rebooted" in kube.cli("why", f"node/{node.name}").stdout)
    print(kube.cli("why", f"node/{node.name}").stdout)
    conditions = dig(kube.get(NODE_USAGE, node.name), "status.conditions") or ()
    node.end_bystander()  # it has restarted too
    node.bystander, namespace = None, node.namespace
    node.start_bystander()
    node.namespace = namespace
    assert {name: ending["by"] for name, ending in endings.items()} == dict.fromkeys(
        ("Pod/job", "Pod/server"), "NodeRestart"
    )
    assert [condition["reason"] for condition in conditions if condition["type"] == "Rebooted"] == ["Unclean"]


def start_healthy_workloads(node):
    patient = PROBE | {"periodSeconds": 10, "timeoutSeconds": 8}
    server = container(
        "app", ["serve", 8080], livenessProbe=patient, readinessProbe=patient | {"initialDelaySeconds": 1}
    )
    worker = "trap 'exit 0' TERM; while :; do touch /data/alive; timeout 1 sleep 30; timeout -s KILL 1 sleep 30; sleep 5; done"
    by_exec = {"exec": {"command": ["test", "-e", "/data/alive"]}, "periodSeconds": 30, "timeoutSeconds": 25}
    writer = "trap 'exit 0' TERM; while :; do dd if=/dev/zero of=/data/file bs=256k count=4 conv=fsync status=none; sleep 5; done"
    for name, containers in {
        "web": (server, container("client", ["ask", 8080])),
        "worker": (container("app", worker, livenessProbe=by_exec),),
        "writer": (container("app", writer),),
        "rolled": (server,),
    }.items():
        create_deployment(node, name, 1, pod_spec(node, *containers, restart="Always", grace=30))
    node.kube.kubectl(
        "wait", "deployments", "--all", "-n", node.namespace, "--for=condition=Available", "--timeout=400s"
    )


def alarms(node):
    raised = {
        f"{usage['metadata']['name']}: {condition['type']}: {condition['message']}"
        for usage in node.kube.items(POD_USAGE, node.namespace)
        for condition in dig(usage, "status.conditions") or ()
    }
    return raised | {f"{key_of(s)}: {s['status']['ending'].get('message')}" for s in ended(node)}


def test_five_healthy_workloads_raise_nothing_in_ten_minutes(node, kube):
    node.configure(intervals={})
    start_healthy_workloads(node)
    raised, began = set(), time.monotonic()
    for number in range(4):
        spec = pod_spec(node, container("app", "sleep 3"))
        create(node, JOB, f"job-{number}", {"template": {"spec": spec}})
        kube.kubectl("rollout", "restart", "deployment/rolled", "-n", node.namespace)
        while time.monotonic() - began < 150 * (number + 1):
            raised |= alarms(node)
            time.sleep(5)
        answer = json.loads(kube.cli("why", "--since", "1h", "-n", node.namespace, "-o", "json").stdout)
        raised |= {f"{finding['cause']}: {finding['summary']}" for finding in answer["findings"]}
    print(kube.cli("why", "--since", "1h", "-n", node.namespace).stdout)
    assert not raised, "\n".join(sorted(raised))
    assert [dig(job, "status.succeeded") for job in kube.items(JOB, node.namespace)] == [1] * 4
    assert dig(kube.get(DEPLOYMENT, "rolled", node.namespace), "status.observedGeneration") == 5
    assert sum(bool(dig(usage, "status.cpu")) for usage in kube.items(POD_USAGE, node.namespace)) >= 4
    kube.kubectl("delete", "deployments,jobs", "--all", "-n", node.namespace, "--wait=false")
