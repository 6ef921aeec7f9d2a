"""The fuzzer runs outside CI, so this keeps its targets working."""

import pytest

from tests.support.fuzzing import TARGETS


@pytest.mark.parametrize("name", TARGETS)
def test_a_target_passes_on_its_seeds(name):
    target = TARGETS[name]
    seeds = target.seeds()
    assert seeds
    for seed in seeds[:: max(1, len(seeds) // 8)]:
        target.check(seed)
