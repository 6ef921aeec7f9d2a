"""Runs podthaw's steps of the example workflow as a runner would: through action.yml, with its inputs."""

import os
import re
import subprocess

import yaml

from tests.support.kube import TOP

WORKFLOW = yaml.safe_load((TOP / "docs/examples/kind-ci.yaml").read_text())
INSTALL_STEP, CHECK_STEP = (step for step in WORKFLOW["jobs"]["e2e"]["steps"] if "podthaw@" in step.get("uses", ""))


def run_step(step, environment, **inputs):
    action = yaml.safe_load((TOP / "action.yml").read_text())
    given = step.get("with", {}) | inputs
    assert given.keys() <= action["inputs"].keys()
    values = {name: str(given.get(name, spec.get("default", ""))) for name, spec in action["inputs"].items()}
    [only] = action["runs"]["steps"]
    own = {key: re.sub(r"\$\{\{ inputs\.(\S+) \}\}", lambda m: values[m[1]], text) for key, text in only["env"].items()}
    environment = os.environ | environment | own | {"GITHUB_ACTION_PATH": str(TOP)}
    return subprocess.run(["bash", "-ec", only["run"]], env=environment, capture_output=True, text=True)
