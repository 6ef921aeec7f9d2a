"""Runs what can hang in a child with a deadline. A child that not even SIGKILL ends is left behind, and not waited for."""

import subprocess
import sys
from contextlib import suppress
from pathlib import Path

from podthaw.masking import mask
from podthaw.node.tree import LiveTree, node_root

_TIMEOUT_SECONDS = 8
_ENVIRONMENT = {"PATH": "/usr/sbin:/usr/bin:/sbin:/bin", "LC_ALL": "C.UTF-8"}


def _run(command: list[str], seconds: float = _TIMEOUT_SECONDS) -> str:
    """Returns the command's output. Raises an OSError with the last line of its errors, or a TimeoutError."""
    child = subprocess.Popen(
        command, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, stderr=subprocess.PIPE, env=_ENVIRONMENT
    )
    try:
        output, errors = (data.decode(errors="replace") for data in child.communicate(timeout=seconds))
    except subprocess.TimeoutExpired:
        child.kill()
        with suppress(subprocess.TimeoutExpired):
            child.communicate(timeout=1)
        raise TimeoutError(f"there was no answer in {seconds:.0f} s") from None
    if child.returncode:
        raise OSError(mask(errors).strip().rpartition("\n")[2].rstrip(".") or f"exit status {child.returncode}")
    return output


def system_call(name: str, *arguments: str, seconds: float = _TIMEOUT_SECONDS) -> None:
    """Runs the function `name` of syscalls.py in a child."""
    _run([sys.executable, "-I", "-S", str(Path(__file__).with_name("syscalls.py")), name, *arguments], seconds)


def systemctl(tree: LiveTree, *arguments: str) -> str:
    """Runs the node's own systemctl."""
    return _run(["chroot", node_root(tree.prefix), "systemctl", "--no-pager", "--no-ask-password", *arguments])
