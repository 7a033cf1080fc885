import os

import pytest

from tests.support.kills import survive_kills


@pytest.mark.timeout(0)  # its length is the caller's choice, and each wait inside has a deadline
@pytest.mark.parametrize("lose_store", [False, True], ids=["store kept", "store deleted"])
def test_kills_at_random_moments_move_no_cpu_and_lose_no_claim(control_plane, lose_store):
    node_name = f"killed-{int(lose_store)}"
    control_plane.client.create("/api/v1/nodes", {"metadata": {"name": node_name}})
    survive_kills(int(os.environ.get("NUMAPIN_KILLS", 4)), [lose_store], control_plane, node_name)
