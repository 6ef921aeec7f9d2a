"""The next step for each finding, and what it destroys. A test holds docs/runbook.md to these texts."""

import shlex
from string import Formatter

STEPS = {
    "Frozen": (
        "In Safe mode podthaw releases it. By hand, on {node}: "
        "`find {folder} -name cgroup.procs -exec cat '{{}}' + | xargs kill -9; echo {thawed} > {file}`. "
        "This destroys the frozen processes and their unsaved state."
    ),
    "FrozenAncestor": (
        "Find out who froze it; then, on {node}: `echo {thawed} > {file}`. "
        "This destroys nothing, but resumes every pod below that cgroup."
    ),
    "NFS": (
        "Bring the NFS server {server} back, which destroys nothing. Failing that, on {node}: `umount -f {mount}`. "
        "This destroys unwritten data for every user of that mount."
    ),
    "CIFS": (
        "Bring the SMB server {server} back, which destroys nothing. Failing that, on {node}: `umount -f {mount}`. "
        "This destroys unwritten data for every user of that mount."
    ),
    "Ceph": (
        "Restore the connection to Ceph, which destroys nothing. Failing that, on {node}: `umount -f {mount}`. "
        "This destroys unwritten data for every user of that mount."
    ),
    "FUSE": (
        "On {node}: `echo 1 > /sys/fs/fuse/connections/{connection}/abort`. "
        "This destroys unwritten data, and breaks the mount for all its users."
    ),
    "FrozenFilesystem": "On {node}: `fsfreeze --unfreeze {mount}`. This destroys any snapshot that is being taken of it.",
    "SuspendedDevice": (
        "On {node}: `dmsetup resume {device}`. This can destroy the snapshot or resize for which it was suspended."
    ),
    "BlockDevice": (
        "Look for I/O errors on {device} with `dmesg` on {node}, and restore the path to the storage. "
        "This destroys nothing."
    ),
    "GPU": "Drain and reboot {node}. This destroys the work of every pod on it.",
    "UnknownWait": (
        "Read the stack in the evidence and `dmesg` on {node}, which destroys nothing. "
        "If the wait never ends, only a reboot frees the task."
    ),
    "Traced": "On {node}: `kill -9 {pid}`. This destroys the tracer and its debugging session.",
    "Unreaped": (
        "On {node}: `kill -CONT {pid}` resumes a stopped parent and destroys nothing. "
        "If it is not stopped, killing it hands the zombies to init."
    ),
    "StarvedOfCpu": (
        "On {node}, lift the quota of {cgroup} and of the pod's cgroup (`cpu.max`, or `cpu.cfs_quota_us` on v1). "
        "This destroys nothing."
    ),
    "StarvedOfMemory": (
        "On {node}, raise the limit of {cgroup} and of the pod's cgroup (`memory.max` and `memory.high`, "
        "or `memory.limit_in_bytes` on v1). This destroys nothing."
    ),
    "CoreDump": (
        "Wait for the dump, or on {node}: `kill -9 {pid}`, and stop any helper named in `kernel.core_pattern`. "
        "This destroys the core dump."
    ),
    "HookRunning": (
        "Let the hook finish, or set `remediation.killUnkilled` to have podthaw kill the pod's tasks. "
        "Killing destroys the hook's work and the graceful shutdown."
    ),
    "StoppedShim": "On {node}: `kill -CONT {pid}`. This destroys nothing; the kubelet then kills the pod's tasks.",
    "NotKilled": (
        "On {node}: `kill -9 {pid}`, or set `remediation.killUnkilled`. This destroys the process's unsaved state."
    ),
    "VolumeUnmount": (
        "On {node}, find what keeps it busy with `fuser -vm {mount}`, which destroys nothing, and stop that. "
        "The kubelet then unmounts it."
    ),
    "NetworkTeardown": (
        "Repair or restart the network plugin on {node}, which destroys nothing; the kubelet retries. "
        "Force deletion can leak the pod's address."
    ),
    "RuntimeStuck": (
        "On {node}: `crictl rm --force {container}`, and restart the runtime if that hangs. "
        "This destroys the container's record and its writable layer."
    ),
    "Finalizer": (
        "Repair the finalizer's controller, or: `kubectl patch pod {pod} -n {namespace} -p {patch}`. "
        "This destroys the chance of the clean-up that the finalizer stands for."
    ),
    "NodeUnreachable": (
        "Bring the kubelet on {node} back. Only if the machine is off: "
        "`kubectl taint node {node} node.kubernetes.io/out-of-service=nodeshutdown:NoExecute`. "
        "This destroys every pod on it and detaches their volumes."
    ),
    "NodeGone": (
        "Make sure that the machine is off, then: `kubectl delete pod {pod} -n {namespace} --force`. "
        "This destroys the only record of processes that may still run."
    ),
    "Orphaned": (
        "Make sure that the kubelet on {node} runs: it kills what it finds orphaned. "
        "This destroys the processes' unsaved state."
    ),
    "Unknown": "Read the kubelet's log on {node}: `journalctl -u kubelet | grep {uid}`. This destroys nothing.",
}


def render(step: str, values: dict[str, str]) -> str:
    """Values are quoted for the shell, since a pod can choose some of them. An unknown one is its name in capitals."""
    names = {name for _, name, _, _ in Formatter().parse(STEPS[step]) if name}
    return STEPS[step].format_map({name: shlex.quote(values.get(name) or name.upper()) for name in names})
