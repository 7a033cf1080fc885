"""A node whose running containers were bound by default, as release 0.2.0 left them, takes the present defaults."""

import pytest

from numapin.config.keys import as_saved
from tests.support.builders import GIB, Node


@pytest.fixture
def node():
    """The agent starts on the stored configuration, in which that release left its defaults unsaid."""
    return Node(**as_saved({"reservedNamespaces": None}))


def upgrade(node, lose_store, **config):
    node.updated.clear()
    node.restart()
    node.reconfigure(**config)
    node.restart(lose_store)


@pytest.mark.parametrize("lose_store", [False, True])
def test_memory_nodes_grow_unless_that_could_shift_a_memory_policy(node, lose_store):
    first, second = (node.guaranteed(2, {"zones": zone}, memory=10 * GIB) for zone in "01")
    interleaved = node.guaranteed(2, {"memory-policy": "interleave", "zones": "0"})
    before = [each.cpus for each in (first, second, interleaved)]
    assert (first.mems, second.mems, interleaved.mems) == ("0", "1", "0")

    upgrade(node, lose_store)

    assert [each.cpus for each in (first, second, interleaved)] == before
    assert (first.mems, second.mems, interleaved.mems) == ("0-1", "1", "0")
    node.stop(second)
    again = node.create(second.sandbox, "main", second.container.resources)
    assert (again.cpus, again.mems) == (second.cpus, "0-1")


def test_one_that_stays_bound_still_gets_another_node_when_its_own_is_full(node):
    db = node.guaranteed(2, {"zones": "1"})
    upgrade(node, lose_store=False)
    node.manager.memory_pressed(0b10)
    node.deliver()
    assert db.mems == "0-1"


def test_shared_and_mixed_containers_get_all_shared_cpus(node):
    web, mixed = node.burstable(0.1, 2), node.guaranteed(1.5)
    own = node.manager.ledger.exclusive
    assert (web.cpus, mixed.cpus) == ("4-7,12-15", "1-3,9-11")
    upgrade(node, lose_store=False)
    assert (node.manager.ledger.exclusive, web.cpus, mixed.cpus) == (own, "2-7,9-15", "1-7,9-15")


@pytest.mark.parametrize("lose_store", [False, True])
def test_with_the_earlier_defaults_written_out_no_container_is_updated(node, lose_store):
    node.burstable(0.1, 2), node.guaranteed(1.5), node.guaranteed(2), node.guaranteed(4, memory=15 * GIB)
    upgrade(node, lose_store, sharedScope="numa", exclusiveMemory="local")
    assert node.updated == []
