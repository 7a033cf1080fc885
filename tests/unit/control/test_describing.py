import pytest

from numapin.control.describing import idle_grants, stopped_view
from tests.support.builders import Node


@pytest.mark.parametrize(("memory", "mems"), [("all", 0b11), ("local", 0b01)])
def test_a_stopped_container_is_shown_with_the_memory_nodes_that_it_ran_on(memory, mems):
    node = Node(exclusiveMemory=memory)
    db = node.guaranteed(2)
    node.stop(db)

    [grant] = idle_grants(node.manager)
    assert stopped_view(node.manager, grant).intended.mems == db.cgroup.mems == mems
