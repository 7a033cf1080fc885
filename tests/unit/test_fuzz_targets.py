import pytest

from fuzz.targets import TARGETS


@pytest.mark.parametrize("name", TARGETS)
def test_a_fuzz_targets_assertions_hold_for_its_seeds_cut_short(name):
    check, seeds = TARGETS[name]
    for seed in seeds:
        for length in (len(seed), len(seed) - 1, len(seed) // 2, 0):
            check(seed[:length])
