"""`podthaw release` on running pods that are frozen or hung. Each must go on with the same UID and the same process."""

import json
import re
import shlex

from podthaw.api.kinds import STUCK_POD
from tests.node.test_hangs import IDLE, disk, wait_for_all, writer
from tests.support.kube import dig, until
from tests.support.real_node import ON_CALL, QUICK

ACTIONS = {"frozen": "Thaw", "paused": "Thaw", "filesystem": "UnfreezeFilesystem", "device": "ResumeDevice"}


def test_running_pods_are_released_and_kept(lab, kube):
    lab.configure(QUICK | {"sustainedSeconds": 20})
    wanted = {
        "frozen": (IDLE, None),
        "paused": (IDLE, None),
        "filesystem": (writer("file"), disk(lab, "frozen")),
        "device": (writer("file"), lab.block_device()),
    }
    created = {name: lab.create(name, command, volume=volume) for name, (command, volume) in wanted.items()}
    pods = {name: lab.running(pod) for name, pod in created.items()}
    pids = {name: lab.pids(pod) for name, pod in pods.items()}
    until(lambda: lab.sh("cat /mnt/frozen/file /mnt/disk/file", check=False) == "xx", 90)

    task = dig(pods["paused"], "status.containerStatuses.0.containerID").rpartition("/")[2]
    lab.freeze(lab.cgroup(pods["frozen"]))
    lab.sh(f"ctr -n k8s.io task pause {task}", f"ctr -n k8s.io task resume {task}")
    lab.sh("fsfreeze -f /mnt/frozen", "fsfreeze -u /mnt/frozen")
    lab.sh("dmsetup suspend podthaw-test", "dmsetup resume podthaw-test")
    commands = {}

    def not_offered(name):
        findings = json.loads(kube.cli("why", name, "-n", lab.namespace, "-o", "json").stdout)["findings"]
        steps = " ".join(finding["nextStep"] for finding in findings)
        if found := re.search("`kubectl podthaw (release .*?)`", steps):
            print(f"{name}: {steps}")
            commands[name] = shlex.split(found[1])
        return None if found else f"why offers no release: {findings}"

    misses = wait_for_all(not_offered, list(pods), 100)
    for name, action in ACTIONS.items():
        command = commands.get(name, ["release", name, "-n", lab.namespace])
        result = kube.cli(*command, "--yes", f"--as={ON_CALL}", "--timeout=60", "-o", "json", status=(0, 1, 2))
        print(f"$ kubectl podthaw {shlex.join(command)}\n{result.stderr}")
        if result.returncode or json.loads(result.stdout)["spec"]["action"] != action:
            misses.append(f"{name}: wanted {action}: {result.stderr}")
        now = kube.find(pods[name])  # by its UID
        if not now or dig(now, "status.containerStatuses.0.restartCount") or lab.pids(now) != pids[name]:
            misses.append(f"{name}: it was deleted or restarted")

    # The node's own word, apart from podthaw's.
    file, thawed = ("cgroup.events", "frozen 0") if lab.v2 else ("freezer.state", "THAWED")
    for name, script, words in (
        ("frozen", f"cat {lab.container_cgroup(pods['frozen'])}/{file}", thawed),
        ("paused", f"ctr -n k8s.io task ls | grep {task}", "RUNNING"),
        ("paused", f"ctr -n k8s.io task exec --exec-id test {task} sh -c 'echo alive'", "alive"),
        ("filesystem", "fsfreeze -u /mnt/frozen 2>&1", "Invalid argument"),
        ("device", "dmsetup info podthaw-test", "ACTIVE"),
    ):
        if words not in (output := lab.sh(script, check=False)):
            misses.append(f"{name}: `{script}` says {output!r}")
    misses += [
        f"{record['metadata']['name']} is listed as stuck"
        for record in kube.items(STUCK_POD)
        if record["spec"].get("namespace") == lab.namespace
    ]
    assert not misses, "\n".join(misses)
