import json

from tests.support.contract import RELEASED, contract
from tests.support.in_process import in_process
from tests.support.kube import TOP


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
