"""Runs the programs of an earlier commit."""

import subprocess

from tests.support.kube import TOP


def environment_of(commit, folder):
    """Unpacks the commit's sidecar, and returns the environment that runs it. None if this clone lacks the commit."""
    archive = subprocess.run(["git", "archive", commit, "core", "sidecar"], cwd=TOP, capture_output=True)
    if archive.returncode:
        return None
    subprocess.run(["tar", "-x", "-C", folder], input=archive.stdout, check=True)
    return {"PYTHONPATH": f"{folder}/core:{folder}/sidecar", "PYTHONDONTWRITEBYTECODE": ""}
