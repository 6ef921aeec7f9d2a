"""Tells the processes of gVisor and Kata, which run a pod's own processes where the node cannot see them."""

from podthaw.kernel.tree import Tree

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
