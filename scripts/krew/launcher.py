#!/usr/bin/env python3
"""The program that krew links to. It runs podthaw from a virtual environment, which the first run makes beside it.

Some of podthaw's dependencies are compiled for each platform and each version of Python, so the archive holds their
hashes and not the packages. This file keeps to Python 3.6, so that an old python3 can find a newer one.
"""

import fcntl
import os
import shutil
import subprocess
import sys
from pathlib import Path
from typing import NoReturn

FOLDER = Path(__file__).resolve().parent
VENV = FOLDER / "venv"
COMPLETE = VENV / "complete"
COMPLETER = "kubectl_complete-podthaw"
# Older ones first: a Python that is newer than this release may have no wheels of the pinned packages.
PYTHONS = ("python3.11", "python3.12", "python3.13", "python3.14", "python3")
PROBE = "import ensurepip, sys; sys.version_info >= (3, 11) and print(sys._base_executable)"


def fail(message: str) -> NoReturn:
    print(f"kubectl podthaw: {message}", file=sys.stderr)
    sys.exit(2)


def find_python() -> str:
    for name in filter(shutil.which, PYTHONS):
        pipes = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL}
        path = subprocess.run([name, "-I", "-c", PROBE], **pipes).stdout.strip()
        if path:
            # Not a link such as python3, which an upgrade of the system would point at another version.
            return os.path.realpath(os.fsdecode(path))
    fail("found no Python 3.11 or later with venv on the PATH. On Debian and Ubuntu, install python3-venv")


def is_ready() -> bool:
    return COMPLETE.exists() and (VENV / "bin/python").exists()  # the link dangles once its Python is removed


def set_up() -> None:
    python = find_python()
    print(f"Setting up podthaw in {VENV}, once. This downloads its pinned Python packages.", file=sys.stderr)
    pip = [str(VENV / "bin/python"), "-I", "-m", "pip", "install", "--quiet", "--disable-pip-version-check"]
    pip += ["--no-deps", "--no-compile"]  # Python compiles what a command imports
    steps = [
        [python, "-I", "-m", "venv", "--clear", str(VENV)],
        # Only wheels: building a package would fetch build tools that nothing pins.
        [*pip, "--require-hashes", "--only-binary=:all:", "--requirement", str(FOLDER / "requirements-cli.lock")],
        [*pip, "--no-index", *map(str, FOLDER.glob("podthaw-*.whl"))],
    ]
    for step in steps:
        # Standard input may hold a dump for podthaw, and a program may be reading standard output.
        if subprocess.run(step, stdin=subprocess.DEVNULL, stdout=sys.stderr).returncode:
            fail(f"the setup with {python} failed, for the reason above. The next run tries again")
    COMPLETE.touch()


def main() -> None:
    name = Path(sys.argv[0]).name
    if name not in ("podthaw", COMPLETER):  # the links that the manifest's caveats suggest
        name = "kubectl-podthaw"
    if not is_ready():
        if name == COMPLETER or "_PODTHAW_COMPLETE" in os.environ:
            return  # the Tab key should not start a download
        with open(FOLDER / "setup.lock", "w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            if not is_ready():
                set_up()
    program = str(VENV / "bin" / name)
    os.execv(program, [program, *sys.argv[1:]])


if __name__ == "__main__":
    try:
        main()
    except KeyboardInterrupt:
        sys.exit(130)
    except OSError as error:
        fail(f"cannot use {VENV}: {error.strerror}")
