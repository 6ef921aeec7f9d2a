"""Deletes podthaw's files from a node. Its arguments are the node's root, and then the history's folders.

`podthaw uninstall` hands this text to `python3 -c` in a pod. The image may be of any release, so it imports nothing of ours.
"""

import os
import sys
import time
from contextlib import suppress
from pathlib import Path

_FILES = ("history.db", "history.db-wal", "history.db-shm", "history.db-journal", "history.begun")
_WAIT_SECONDS = 60


def _sidecar_runs() -> bool:
    for comm in Path("/proc").glob("[0-9]*/comm"):
        with suppress(OSError):  # it has ended meanwhile
            if comm.read_bytes() == b"podthaw-sidecar\n":
                return True
    return False


def _clean(folder: Path) -> None:
    """The folder can be any that the user named, so nothing else in it is touched."""
    ours = [folder / name for name in _FILES if (folder / name).exists()]
    for path in ours:
        path.unlink()
    if ours or folder.name == "podthaw":
        with suppress(OSError):  # it is missing, a mount point, or holds other files
            folder.rmdir()


def main(root: str, *folders: str) -> None:
    os.chroot(root)  # so that links lead where they do on the node
    # A sidecar outlives its pod's object by a moment, and would write the history anew.
    deadline = time.monotonic() + _WAIT_SECONDS
    while _sidecar_runs():
        if time.monotonic() > deadline:
            sys.exit("a process named podthaw-sidecar still runs there")
        time.sleep(0.5)
    try:
        for folder in folders:
            _clean(Path(folder))
    except OSError as error:
        sys.exit(f"cannot delete {error.filename}: {error.strerror}")


if __name__ == "__main__":
    main(*sys.argv[1:])
