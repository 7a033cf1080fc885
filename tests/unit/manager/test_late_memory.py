"""A running container gets CPUs where its pages are, and no more than maxMemoryMoved migrates."""

from dataclasses import replace

import pytest

from numapin.manager.ports import EventKind
from numapin.model.workloads import Qos
from numapin.topology.example import synthetic
from tests.support.builders import GIB, Node

LOCAL = {"exclusiveMemory": "local"}
POOL = {"pools": [{"name": "p", "namespaces": ["default"], "match": {}, "per": "container"}]}


def large_node(**config):
    return Node(synthetic(2, 1, 4, 2, memory_per_node=128 * GIB), reservedCPUs="0,8", **config)


def running(node, cpu, pages, limit=100 * GIB, qos=Qos.GUARANTEED, annotations=None, **fields):
    """Starts a container behind the agent's back. `pages` is GiB by NUMA node."""
    found = node.unseen(cpu, qos, resident={number: size * GIB for number, size in pages.items()}, **fields)
    found.container = found.container._replace(resources=found.container.resources._replace(memory_limit=limit))
    found.sandbox = node.sandboxes[found.sandbox.id] = replace(found.sandbox, annotations=annotations or {})
    return found


def home(node, found):
    return [each.id for each in node.machine.cpu_nodes if each.cpus & found.cgroup.cpus]


@pytest.mark.parametrize(("config", "mems"), [({}, "0-1"), (LOCAL, "1"), (POOL, "0-1"), (POOL | LOCAL, "1")])
def test_a_first_install_gives_cpus_where_the_pages_are(config, mems):
    node = large_node(**config)
    db = running(node, 4, {0: 0, 1: 90})
    node.restart()
    assert (home(node, db), db.mems, node.decision(db).unmet) == ([1], mems, ())


def test_its_own_pages_do_not_make_their_numa_node_look_full():
    node = large_node(mode="observe", **LOCAL)
    db = running(node, 4, {1: 90})
    node.restart()
    node.manager.load_observed({0: (0, GIB), 1: (0, 91 * GIB)})
    node.reconfigure(reservedCPUs="0,8", **LOCAL)
    assert (home(node, db), db.mems, node.decision(db).unmet) == ([1], "1", ())


@pytest.mark.parametrize(
    ("pages", "limit", "mems"),
    [({0: 50, 1: 4}, 100, "0"), ({0: 50, 1: 5}, 100, "0-1"), ({}, 4, "0"), ({}, 5, "0-1")],
)
def test_it_is_bound_only_if_little_can_migrate_and_unknown_pages_count_as_its_limit(pages, limit, mems):
    node = large_node(**LOCAL)
    db = running(node, 2, pages, limit * GIB)
    node.restart()
    assert (home(node, db), db.mems) == ([0], mems)


def test_without_a_limit_unknown_pages_may_be_any_number():
    node = large_node()
    web = running(node, 0.1, {}, 0, Qos.BURSTABLE, {"numapin.dev/memory-nodes": "0"})
    node.restart()
    assert web.mems == "0-1"


def test_one_that_is_too_large_to_bind_is_told_and_is_bound_at_its_next_start():
    node = large_node(**LOCAL)
    db = running(node, 2, {0: 50, 1: 40})
    for _ in range(2):
        node.restart()
        assert db.mems == "0-1"
    assert "not bound to NUMA node 0 yet" in node.notices[0].message
    node.stop(db)
    again = node.create(db.sandbox, "main", db.container.resources)
    assert (again.cpus, again.mems, node.decision(again).unmet) == (db.cpus, "0", ())


def test_many_small_containers_together_migrate_no_more_than_one_may():
    node = large_node(**LOCAL)
    found = [running(node, 1, {0: 4, 1: 3}, 8 * GIB) for _ in range(5)]
    node.restart()
    assert sorted(each.mems for each in found) == ["0"] + ["0-1"] * 4


def test_one_that_gets_cpus_later_and_elsewhere_keeps_its_pages():
    node = large_node(**LOCAL)
    first, second = node.guaranteed(6), node.guaranteed(6)
    db = running(node, 4, {1: 90})
    node.restart()
    assert (node.pool(db), home(node, second)) == ("shared", [1])
    node.delete(first)
    assert (node.pool(db), home(node, db), db.mems) == ("exclusive", [0], "0-1")
    assert "maxMemoryMoved" in node.told(EventKind.LATE)[-1]


def test_a_new_configuration_does_not_bind_a_large_container():
    node = large_node()
    small, large = node.guaranteed(2), node.guaranteed(2, memory=90 * GIB)
    node.reconfigure(reservedCPUs="0,8", **LOCAL)
    assert (small.mems, large.mems) == ("0", "0-1")


def test_a_resize_onto_exclusive_cpus_does_not_bind_a_large_container():
    node = large_node(**LOCAL)
    db = node.guaranteed(0.5, memory=90 * GIB)
    node.resize(db, 2, 90 * GIB)
    assert (node.pool(db), db.mems) == ("exclusive", "0-1")


def test_a_claim_far_from_the_pages_leaves_them_there():
    node = large_node(**LOCAL)
    db = running(node, 2, {1: 90}, claim_tokens=(node.claim("cpus", {0: 2}).token,))
    node.restart()
    assert (db.cpus, db.mems) == ("1,9", "0-1")


@pytest.mark.parametrize(("pages", "mems"), [({0: 90}, "0"), ({1: 90}, "1"), ({0: 50, 1: 40}, "0-1")])
def test_a_shared_container_with_local_memory_is_confined_where_its_pages_are(pages, mems):
    node = large_node(sharedMemory="local")
    web = running(node, 2, pages, qos=Qos.BURSTABLE)
    node.restart()
    assert (home(node, web), web.mems) == ([max(pages, key=pages.get)], mems)


def test_a_move_does_not_bind_a_container_that_was_too_large():
    node = large_node(**LOCAL)
    db = running(node, 2, {0: 50, 1: 40}, annotations={"numapin.dev/movable": "true"})
    node.restart()
    node.manager.move([db.id], 1)
    node.deliver()
    assert (home(node, db), db.mems) == ([1], "0-1")
