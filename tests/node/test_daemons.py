"""A kubelet or a runtime is made to fail in each way, with no pod deleted, and `release node/NAME` mends it."""

import json
import os
import re
import shlex
import time
from pathlib import Path

import pytest

from podthaw.api.kinds import NODE, NODE_USAGE, POD
from tests.support.kube import dig, podthaw, throughout, until
from tests.support.real_node import ON_CALL, SLOWDOWN

TYPES = ("KubeletUnhealthy", "RuntimeUnhealthy")
FLAGGED_SECONDS = 60  # 30 for the check, and the rest for the emulated node's reads of systemd and the journal
LOG = "/run/podthaw-test.fifo"


def present(node):
    findings = dig(node.kube.get(NODE_USAGE, node.name), "status.findings") or []
    return [finding for finding in findings if finding["type"] in TYPES and "endedAt" not in finding]


@pytest.fixture
def well(lab):
    until(lambda: not set(TYPES) & set(dig(lab.kube.get(NODE_USAGE, lab.name), "status.unchecked") or ()), 120)
    # A kubelet that is still starting would die of a runtime that is stopped now.
    until(lambda: lab.sh("curl -sm 5 http://127.0.0.1:10248/healthz", check=False) == "ok", 120, "the kubelet is up")
    assert not present(lab)
    yield lab
    lab.clean_up()
    until(lambda: not present(lab), 180, lambda: present(lab))
    until(lambda: lab.kube.kubectl("get", "node", lab.name, "--no-headers").split()[1] == "Ready", 180)


def flagged(node, name, kind, reason, *words, seconds=FLAGGED_SECONDS):
    """The one finding, once it has that reason. `why` must say the same."""
    began = time.monotonic()
    until(lambda: reason in [finding["reason"] for finding in present(node)], 240, lambda: f"{reason}: {present(node)}")
    took = time.monotonic() - began
    answer = node.kube.cli("why", f"node/{node.name}").stdout
    print(f"{name}: flagged after {took:.0f} s\n{answer}")
    if folder := os.environ.get("RECORDINGS"):
        objects = [node.kube.get(kind, node.name) for kind in (NODE, NODE_USAGE)]
        objects += json.loads(node.kube.kubectl("get", "pods", "-A", "-o", "json"))["items"]
        Path(folder, f"{name}.json").write_text(json.dumps({"apiVersion": "v1", "kind": "List", "items": objects}))
    [finding] = present(node)
    assert finding["type"] == kind and [word for word in words if word not in " ".join(answer.split())] == []
    assert took <= seconds * SLOWDOWN
    return finding


def containers(node):
    return {
        (pod["metadata"]["uid"], status.get("containerID"), status["restartCount"])
        for pod in node.kube.items(POD, fieldSelector=f"spec.nodeName={node.name},status.phase=Running")
        if "deletionTimestamp" not in pod["metadata"]
        for status in pod["status"]["containerStatuses"]
    }


def mend(node, finding):
    """Runs the next step's command as someone who has only the role podthaw-release."""
    before, pids = containers(node), node.pids(node.bystander)
    command = re.search("`kubectl podthaw (release .*?)`", finding["nextStep"])[1]
    result = node.kube.cli(*shlex.split(command), "--yes", f"--as={ON_CALL}")
    print(f"$ kubectl podthaw {command}\n{result.stdout}{result.stderr}")
    assert "works again" in result.stdout + result.stderr
    until(lambda: not present(node), 90, lambda: present(node))
    assert containers(node) == before and node.pids(node.bystander) == pids


def captured(node, path, cause):
    path = Path(os.environ.get("RECORDINGS", path.parent), path.name)
    path.unlink(missing_ok=True)
    assert "through the API server" in node.kube.cli("capture", path, "--node", node.name).stderr
    answer = podthaw("why", f"node/{node.name}", "--from", path, "-o", "json").stdout
    assert cause in [finding["cause"] for finding in json.loads(answer)["findings"]], answer


def override(node, unit, settings):
    """Restarts the unit with these settings. Returns the command that takes them away for its next start."""
    folder = f"/run/systemd/system/{unit}.service.d"
    remove = f"rm -rf {folder}; systemctl daemon-reload"
    node.sh(
        f"mkdir -p {folder}; echo {shlex.quote(settings)} > {folder}/test.conf; systemctl daemon-reload; "
        f"systemctl restart {unit}",
        f"{remove}; systemctl kill --kill-whom=main -s KILL {unit}; systemctl restart {unit}",
    )
    return remove


def test_a_dead_kubelet_is_captured_and_started(well, tmp_path):
    well.sh("systemctl stop kubelet", "systemctl start kubelet")
    finding = flagged(well, "kubelet-dead", "KubeletUnhealthy", "Dead", "is not running", "systemctl stop")
    captured(well, tmp_path / "kubelet-dead.tar.gz", "KubeletUnhealthy")
    mend(well, finding)


def test_a_pod_whose_deletion_a_dying_kubelet_cuts_off_is_put_down_to_the_kubelet(well):
    pod = well.start("going", "trap '' TERM; sleep 1d", grace=8)
    well.kube.delete_pod(pod)
    well.sh("sleep 2; systemctl stop kubelet", "systemctl start kubelet")
    diagnosis = well.diagnosed(pod, "NodeUnreachable")["diagnosis"]
    assert [remedy["action"] for remedy in diagnosis["remedies"]] == ["RestartService"]
    assert well.kube.cli("why", f"node/{well.name}").stdout.startswith(f"node/{well.name}: KubeletUnhealthy")


def test_a_containerd_that_hangs_on_its_log_is_captured_and_restarted(well, tmp_path):
    well.sh(f"mkfifo {LOG}", f"rm {LOG}")
    well.background("log", f"-p KillSignal=SIGKILL sh -c 'exec cat <>{LOG} >/dev/null'")
    settings = f"[Service]\nExecStart=\nExecStart=/usr/bin/containerd --log-level trace\nStandardError=file:{LOG}"
    well.sh(override(well, "containerd", settings))
    throughout(lambda: not present(well), 15)  # that was an ordinary restart
    well.sh(f"systemctl kill -s STOP podthaw-test-log; timeout 2 cat /dev/zero > {LOG} || true")
    finding = flagged(well, "containerd-hung", "RuntimeUnhealthy", "Hung", "does not answer", "pipe_write")
    assert well.sh("ps -o state= -C containerd") == "S"
    captured(well, tmp_path / "containerd-hung.tar.gz", "RuntimeUnhealthy")
    mend(well, finding)


def test_a_kubelet_with_a_bad_flag(well):
    settings = "[Unit]\nStartLimitIntervalSec=0\n[Service]\nRestart=always\nRestartSec=2\nExecStart=\n"
    override(well, "kubelet", settings + "ExecStart=/usr/local/bin/kubelet --go-faster")
    finding = flagged(well, "kubelet-loop", "KubeletUnhealthy", "Restarting", "unknown flag: --go-faster", seconds=120)
    assert "remedies" not in finding


def test_a_stopped_containerd_is_resumed(well):
    well.sh("pkill -STOP -x containerd", "pkill -CONT -x containerd")
    mend(well, flagged(well, "containerd-stopped", "RuntimeUnhealthy", "Stopped", "stopped by a signal"))


def test_a_frozen_kubelet_is_thawed(well):
    if not well.v2:
        pytest.skip("systemd freezes a service only on v2")
    well.sh("systemctl freeze kubelet", "systemctl thaw kubelet")
    mend(well, flagged(well, "kubelet-frozen", "KubeletUnhealthy", "Frozen", "/system.slice/kubelet.service"))
