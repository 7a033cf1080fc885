"""NUMAPIN_STEPS=1000000 is the long mode, and NUMAPIN_SEED picks the first episode."""

import logging
import os
from collections import Counter

import pytest

from tests.support.episode import Episode

EPISODE_STEPS = 500


@pytest.mark.timeout(0)
def test_the_promises_hold_after_every_step(caplog, tmp_path):
    caplog.set_level(logging.CRITICAL, "numapin")
    first, steps = int(os.environ.get("NUMAPIN_SEED", 0)), int(os.environ.get("NUMAPIN_STEPS", 35_000))
    outcomes = Counter()
    for seed in range(first, first + steps // EPISODE_STEPS):
        episode = Episode(seed, tmp_path / str(seed))
        try:
            episode.run(EPISODE_STEPS)
            episode.release()
        except Exception as error:
            error.add_note(f"NUMAPIN_SEED={seed}, step {len(episode.history)}, after {episode.history[-12:]}")
            raise
        outcomes += episode.promises.outcomes
    print(f"{steps} steps: {dict(outcomes)}")
    of_pools = {"shared an instance", "resized an instance", "took a spare", "adopted an instance"}
    of_pools |= {"left a pool its CPUs", "lent CPUs", "an instance gave way", "divided a pod's CPUs"}
    of_guard = {"the guard refused", "the guard restarted an owner", "the guard started one that shares"}
    others = {"granted", "refused", "moved", "restarted", "lost the store", "kept the headroom", "averaged a quota"}
    others |= {"kept room for a crashed container", "caught up", "foretold a plain container"}
    assert outcomes.keys() == {*others, *of_pools, *of_guard}
