"""Keeps the fuzzer's targets in step with the product. `make fuzz` does the fuzzing."""

import pytest

from tests.fuzz.trial import TARGETS, target_of


@pytest.mark.slow
@pytest.mark.parametrize("name", TARGETS)
def test_each_seed_is_read_and_passes_its_targets_checks(tmp_path, name):
    target = target_of(name, tmp_path)
    seeds = target.seeds()
    assert len(seeds) > 5
    for seed in seeds:
        target.check(seed[0], seed[1:])
