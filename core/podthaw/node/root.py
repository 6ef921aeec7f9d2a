"""Where the node's own files are."""

import os

_FIRST_PROCESS = "/proc/1/root/"


def node_root(prefix: str) -> str:
    """With hostPID, PID 1 leads to the node's files, and so the sidecar mounts none. Another --root stands for itself."""
    return _FIRST_PROCESS if prefix == "/" and os.access(_FIRST_PROCESS, os.X_OK) else prefix
