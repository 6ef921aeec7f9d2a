"""Tells a sandbox's processes: the infra container's, and those of gVisor and Kata, which hide the pod's own."""

from podthaw.kernel.tree import Tree
from podthaw.rules.waits import is_shim

# containerd, CRI-O and cri-dockerd all give it to the infra container. The kubelet's lowest for a workload is -997.
_INFRA_OOM_SCORE = b"-998"
_INFRA_NAMES = ("pause", "pod")  # upstream's and OpenShift's, for where the score tells nothing
_STARTERS = ("runc", "crun")  # which have their shim's score, also -998, until they set the container's
_HOST_UID_MAP = [b"0", b"0", b"4294967295"]

# As the kernel cuts them, to 15 bytes.
_NAMES = ("runsc", "gvisor", "qemu-system", "cloud-hyperviso", "firecracker", "virtiofsd")
# gVisor starts itself through /proc/self/exe, and Kata's Dragonball is a part of the shim. Their first argument tells.
_FIRST_ARGUMENTS = {"exe": b"runsc-sandbox", "containerd-shim": b"containerd-shim-kata-v2"}


def is_sandbox_runtime(tree: Tree, pid: int, command: str) -> bool:
    if (wanted := _FIRST_ARGUMENTS.get(command)) is None:
        return command.startswith(_NAMES)
    path = f"proc/{pid}/cmdline"
    if (tree.glance(path) or b"").partition(b"\0")[0].rpartition(b"/")[2] != wanted:
        return False
    tree.keep(path, wanted)  # never the whole line, which may hold secrets
    return True


def _is_rootless(tree: Tree) -> bool:
    """In a user namespace, the runtime cannot lower a score."""
    uid_map = tree.read("proc/1/uid_map")
    return uid_map is not None and uid_map.split() != _HOST_UID_MAP


def is_infra(tree: Tree, pid: int, command: str) -> bool:
    """True for the process that only holds a pod's namespaces. Its name proves nothing, since any image can choose it."""
    score = tree.read(f"proc/{pid}/oom_score_adj")
    if score is not None and score.strip() == _INFRA_OOM_SCORE:
        return not (command.startswith(_STARTERS) or is_shim(command) or is_sandbox_runtime(tree, pid, command))
    return command in _INFRA_NAMES and (score is None or _is_rootless(tree))


def may_be_first(pid: int, container_pid: int | None) -> bool:
    """Whether a process can be an infra container's first, which is PID 1 unless the pod has hostPID. It saves a read."""
    return container_pid in (1, pid, None)
