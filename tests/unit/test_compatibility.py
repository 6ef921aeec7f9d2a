import importlib
import json
import re
import subprocess
import sys
from functools import reduce

import pytest

from podthaw.moved import MOVED, RENAMED
from tests.support.contract import RELEASED, contract
from tests.support.in_process import in_process
from tests.support.kube import TOP
from tests.support.python_api import PINNED, describe, still_fits

PYTHON_API = json.loads(PINNED.read_text())


def test_nothing_released_is_removed_or_changes_type():
    released, today = json.loads((RELEASED / "contract.json").read_text()), contract()
    assert {key: kind for key, kind in released.items() if today.get(key) != kind} == {}
    assert today.keys() == released.keys(), "add what is new: python -m tests.support.contract"


def shape(value, path=""):
    if isinstance(value, dict):
        return {entry for key, item in value.items() for entry in shape(item, f"{path}.{key}")}
    if isinstance(value, list):
        return {entry for item in value for entry in shape(item, f"{path}[]")}
    return {f"{path}: {type(value).__name__}"}


def test_a_stored_recording_gives_every_key_that_it_gave():
    for command, keys in json.loads((RELEASED / "output-keys.json").read_text()).items():
        output = in_process(command, "--from", TOP / "tests/recordings/frozen-v1.tar.gz", "-o", "json").out
        assert set(keys) <= shape(json.loads(output))


@pytest.mark.parametrize("module", PYTHON_API)
def test_released_python_names_import_from_their_old_module_and_take_the_same_calls(module):
    found = importlib.import_module(module)
    today = {name: describe(reduce(getattr, name.split("."), found)) for name in PYTHON_API[module]}
    assert {
        name: today[name] for name, released in PYTHON_API[module].items() if not still_fits(released, today[name])
    } == {}


def test_a_changed_call_or_enum_value_does_not_fit():
    assert still_fits(["a:x", "a:y="], ["a:x=", "a:y=", "k:z="])
    for today in (["a:x"], ["a:x", "a:y"], ["a:y=", "a:x"], ["a:x", "a:y=", "a:z"], ["a:x", "k:y="], None):
        assert not still_fits(["a:x", "a:y="], today)
    assert not still_fits("Safe", "safe")


@pytest.mark.parametrize(
    "script",
    [
        "from podthaw_sidecar.release import Release",
        "from podthaw_cli import tables; tables.usage_cells",
        "import podthaw.kernel.recording; podthaw.kernel.recording.unpack",
        "from podthaw.rules.usage import pod_usage, rates",
        "import podthaw.rules.history.model; from podthaw.rules.history import PodHistory",
        "from podthaw.rules.policy import *; ActionLimiter, decide",
        "from podthaw.api.stuck import *; Verdict.SAFE, NODE_ACTIONS",
    ],
)
def test_an_old_import_works_as_a_programs_first(script):
    assert subprocess.run([sys.executable, "-c", script]).returncode == 0


def test_every_moved_module_is_pinned_and_podthaw_itself_uses_none():
    assert (MOVED.keys() | RENAMED.keys()) <= PYTHON_API.keys()
    sources = [path for top in ("core", "sidecar", "operator", "cli") for path in (TOP / top).rglob("*.py")]
    imported = {name for path in sources for name in re.findall(r"(?m)^\s*from (\S+) import", path.read_text())}
    packages_today = {"podthaw.rules.usage", "podthaw.rules.history", "podthaw_sidecar.inspection"}
    assert imported & MOVED.keys() <= packages_today
