"""Runs the programs of an earlier commit."""

import subprocess
from pathlib import Path

from tests.support.kube import TOP


def environment_of(commit, folder):
    """Unpacks the commit's sidecar, and returns the environment that runs it. None if this clone lacks the commit."""
    archive = subprocess.run(["git", "archive", commit, "core", "sidecar"], cwd=TOP, capture_output=True)
    if archive.returncode:
        return None
    subprocess.run(["tar", "-x", "-C", folder], input=archive.stdout, check=True)
    launcher = Path(folder, "sidecar/podthaw_sidecar/launcher.py")  # which today's podthaw-sidecar imports
    if not launcher.exists():
        launcher.write_text("from podthaw_sidecar.main import main\n")
    return {"PYTHONPATH": f"{folder}/core:{folder}/sidecar", "PYTHONDONTWRITEBYTECODE": ""}
