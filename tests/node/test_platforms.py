"""What other platforms do differently, as far as containerd and systemd can show it."""

import shlex

from podthaw.api.kinds import POD
from podthaw.remedy.commands import from_a_pod
from tests.support.kube import dig, until
from tests.support.real_node import FILES

IDLE = ["/test/workloads", "idle"]
CONFIG = "/etc/containerd/config.toml"
UNIT = "lab-containerd.service"


def sandbox_image(old, new):
    return f"sed -i 's|lab.local/{old}:1|lab.local/{new}:1|' {CONFIG}; systemctl restart containerd"


def test_a_sandbox_of_another_name_is_spared_and_a_workload_called_pause_is_not(lab, kube):
    lab.sh(sandbox_image("pause", "busybox"), sandbox_image("busybox", "pause"))  # its first process is called sh
    lab.sh(f"cp {FILES}/workloads {FILES}/pause", f"rm {FILES}/pause")
    # While its postStart hook runs, a container's ID is not in the pod's status, and neither is a sandbox's.
    hook = {"postStart": {"exec": {"command": ["sleep", "1002"]}}}
    pod = lab.create("named-pause", ["/test/pause", "idle"], lifecycle=hook)
    until(lambda: lab.sh("pgrep -fx 'sleep 1002'", check=False), 240)
    lab.undo.append("pkill -fx 'sleep 1002'")
    kube.delete_pod(pod)
    tasks = lab.diagnosed(pod, "HookRunning")["evidence"]["tasks"]
    firsts = {task["command"]: task.get("sandbox", False) for task in tasks if task.get("containerInit")}
    assert firsts == {"sh": True, "pause": False}
    lab.configure(killUnkilled=True)
    done = kube.record_with(pod, "status.actions.0.outcome", "Succeeded", 120)["status"]["actions"][0]
    assert done["detail"].startswith("Killed 2 processes")  # the workload and its hook
    until(lambda: not kube.find(pod), 120)


def test_a_runtime_is_restarted_by_the_unit_that_its_cgroup_names(lab, kube):
    lab.sh(
        f"systemctl cat containerd > /run/systemd/system/{UNIT}; systemctl daemon-reload; "
        f"systemctl stop containerd; systemctl start {UNIT}",
        f"pkill -CONT -x containerd; systemctl stop {UNIT}; rm /run/systemd/system/{UNIT}; "
        "systemctl daemon-reload; systemctl start containerd",
    )
    pod = lab.start("renamed", IDLE)
    lab.sh("pkill -STOP -x containerd")
    kube.delete_pod(pod)
    remedies = lab.diagnosed(pod, "RuntimeDown")["diagnosis"]["remedies"]
    assert [remedy["target"] for remedy in remedies if remedy["action"] == "RestartService"] == [UNIT]
    lab.release(pod, "RestartService", first="ResumeProcess", backoff=30)
    assert lab.sh(f"systemctl is-active {UNIT} containerd", check=False).split() == ["active", "inactive"]


def test_the_command_for_a_node_with_no_shell_runs_among_the_nodes_mounts(lab, kube, cgroup_options_restored):
    """The lab's node has a shell too, so this shows the quoting and the namespace."""
    command = from_a_pod(f"echo 'a b' $(readlink /proc/self/ns/mnt) > {FILES}/seen", lab.name)
    lab.undo.append(f"rm -f {FILES}/seen")
    command = command.replace("busybox:musl", "lab.local/busybox:1").replace("kube-system -it", lab.namespace)
    kube.kubectl(*shlex.split(command)[1:])
    until(lambda: any(dig(pod, "status.phase") == "Succeeded" for pod in kube.items(POD, lab.namespace)), 240)
    assert lab.sh(f"cat {FILES}/seen") == f"a b {lab.sh('readlink /proc/1/ns/mnt')}"
