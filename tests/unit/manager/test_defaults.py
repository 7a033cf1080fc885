"""By default numapin only gives. Node 0 has CPUs 0-3,8-11 and node 1 has 4-7,12-15; 0,8 are reserved."""

from contextlib import suppress
from random import Random

import pytest

from numapin.errors import Refusal
from numapin.model.workloads import Qos
from numapin.topology.cpuset import format_cpulist, union
from numapin.topology.example import synthetic
from tests.support.builders import GIB, Node

NODE_0, NODE_1, SHARED = "1-3,9-11", "4-7,12-15", "1-7,9-15"


def should_use(node, running):
    return format_cpulist(node.manager.container(running.id).allocation.own_mems)


def test_crowded_services_keep_every_idle_cpu():
    node = Node()
    services = [node.burstable(0.01, 2) for _ in range(3)]
    assert node.guaranteed(2).cpus == "1,9"
    assert {each.cpus for each in services} == {"2-7,10-15"}
    assert set(node.decision(services[0]).passed_over.values()) == {
        "sharedScope is all, and it does not ask for a NUMA node"
    }


def test_unbound_memory_is_still_booked_and_named():
    node = Node()
    first, second = (node.guaranteed(2, memory=10 * GIB) for _ in range(2))
    for lose_store in (False, True, False):
        assert [(each.cpus, each.mems) for each in (first, second)] == [("1,9", "0-1"), ("4,12", "0-1")]
        assert [should_use(node, each) for each in (first, second)] == ["0", "1"]
        assert node.manager.ledger.booked == {(0, 0): 10 * GIB, (1, 0): 10 * GIB}
        node.restart(lose_store=lose_store)


@pytest.mark.parametrize(
    ("config", "annotations", "mems"),
    [
        ({"exclusiveMemory": "local"}, {}, "0"),
        ({"exclusiveMemory": "local"}, {"memory": "all"}, "0-1"),
        ({"singleNUMANode": "require"}, {}, "0"),
        ({"sharedMemory": "local", "sharedScope": "numa"}, {}, "0-1"),
        ({}, {"memory": "local"}, "0"),
        ({}, {"single-numa-node": "require"}, "0"),
        ({}, {"single-numa-node": "require", "memory": "all"}, "0-1"),
        ({}, {"same-node": "require"}, "0"),
        ({}, {"memory-nodes": "1"}, "1"),
        ({}, {"memory-types": "dram"}, "0"),
        ({}, {"memory-policy": "interleave"}, "0"),
        ({}, {"memory": "untouched"}, ""),
        ({}, {"single-numa-node": "prefer", "same-node": "prefer", "zones": "0"}, "0-1"),
        ({}, {"whole-cores": "require"}, "0-1"),
    ],
)
def test_memory_is_bound_on_request(config, annotations, mems):
    assert Node(**config).guaranteed(2, annotations).mems == mems


@pytest.mark.parametrize(
    ("config", "annotations", "cpus", "mems"),
    [
        ({"sharedScope": "numa"}, {}, NODE_1, "0-1"),
        ({"sharedMemory": "local"}, {}, NODE_1, "1"),
        ({"sharedMemory": "local"}, {"memory": "all"}, SHARED, "0-1"),
        ({"exclusiveMemory": "local", "singleNUMANode": "require"}, {}, SHARED, "0-1"),
        ({"rules": [{"name": "r", "type": "zones", "zones": "0", "selector": {}}]}, {}, NODE_0, "0-1"),
        ({}, {"memory": "local"}, NODE_1, "1"),
        ({}, {"single-numa-node": "prefer"}, NODE_1, "0-1"),
        ({}, {"single-numa-node": "require"}, NODE_1, "0-1"),
        ({}, {"same-node": "prefer"}, NODE_1, "0-1"),
        ({}, {"zones": "0"}, NODE_0, "0-1"),
        ({}, {"apart": "db"}, NODE_1, "0-1"),
        ({}, {"near-device": "prefer"}, NODE_0, "0-1"),
        ({}, {"near-device": "off"}, SHARED, "0-1"),
        ({}, {"memory-nodes": "0"}, SHARED, "0"),
    ],
)
def test_a_shared_container_is_confined_on_request(config, annotations, cpus, mems):
    devices = {"has_devices": True, "device_nodes": 1} if "near-device" in annotations else {}
    web = Node(**config).burstable(0.1, 2, annotations, **devices)
    assert (web.cpus, web.mems) == (cpus, mems)


def test_a_pools_defaults_can_ask_and_a_member_can_add_to_them():
    pool = {"name": "p", "namespaces": ["a"], "match": {}}
    node = Node(pools=[pool | {"defaults": {"memory": "local"}}, pool | {"name": "q", "namespaces": ["b"]}])
    assert node.guaranteed(2, namespace="a").mems == "0"
    assert node.burstable(0.1, 2, {"single-numa-node": "prefer"}, namespace="b").cpus == NODE_1


@pytest.mark.parametrize(
    ("config", "annotations", "cpus"),
    [({}, {}, SHARED), ({"sharedScope": "numa"}, {}, NODE_0), ({}, {"zones": "1"}, NODE_1)],
)
def test_a_mixed_container_has_all_shared_cpus_unless_it_is_confined(config, annotations, cpus):
    node = Node(**config)
    mixed = node.guaranteed(1.5, annotations)
    assert (node.pool(mixed), mixed.cpus) == ("mixed", cpus)


def test_a_pool_that_grows_onto_another_numa_node_binds_nobody():
    node = Node(pools=[{"name": "p", "namespaces": ["default"], "match": {}, "per": "node"}])
    first = node.burstable(2)
    assert (first.mems, should_use(node, first)) == ("0-1", "0")
    node.delete(node.burstable(1))
    assert (first.mems, should_use(node, first)) == ("0-1", "0")
    assert (node.burstable(6).mems, should_use(node, first)) == ("0-1", "0-1")


def test_a_running_container_follows_the_configuration_both_ways():
    node = Node()
    db, web = node.guaranteed(2), node.burstable(0.1, 2)
    node.reconfigure(sharedScope="numa", exclusiveMemory="local")
    assert (db.cpus, db.mems, web.cpus) == ("1,9", "0", NODE_1)
    node.reconfigure()
    assert (db.cpus, db.mems, web.cpus) == ("1,9", "0-1", "2-7,10-15")


def some_step(node, random):
    running = list(node.running.values())
    memory = random.choice([1, 1, 3, 6]) * GIB
    fields = {"has_devices": True, "device_nodes": 1 << random.randrange(4)} if random.random() < 0.2 else {}
    match random.choice(["guaranteed", "burstable", "claim", "delete", "crash", "resize", "restart", "unseen"]):
        case "guaranteed":
            hugepages = {GIB: GIB} if random.random() < 0.2 else None
            node.guaranteed(random.choice([0.5, 1, 1.5, 2, 2.5, 4, 7]), memory=memory, hugepages=hugepages, **fields)
        case "burstable":
            node.burstable(random.choice([0, 0.1, 1]), random.choice([0, 1, 2, 8]), memory=memory, **fields)
        case "claim" if len(node.manager.ledger.claims) < 2:
            claim = node.claim(f"claim-{random.random()}", {random.randrange(4): 2})
            node.burstable(0.1, 2, claim_tokens=(claim.token,))
        case "delete" if running:
            node.delete(random.choice(running))
        case "crash" if running:
            node.stop(crashed := random.choice(running))
            was = crashed.container
            node.create(crashed.sandbox, was.name, was.resources, claim_tokens=was.claim_tokens)
        case "resize" if running and (resized := random.choice(running)).sandbox.qos is Qos.GUARANTEED:
            node.resize(resized, random.choice([1, 1.5, 2, 3]), memory)
        case "restart":
            node.restart(lose_store=random.random() < 0.3)
        case "unseen":
            node.unseen(random.choice([1, 2]), random.choice([Qos.GUARANTEED, Qos.BURSTABLE]))
            node.restart()


@pytest.mark.parametrize("seed", range(20))
def test_no_container_has_less_than_under_the_kubelets_static_policy(seed):
    """The kubelet binds no memory, and gives each container without CPUs of its own all that are not another's."""
    random, seen = Random(seed), set()
    node = Node(synthetic(2, 2, 4, 2, memory_per_node=8 * GIB, hugepages_per_node={GIB: 2 * GIB}), reservedCPUs="0")
    for _ in range(80):
        with suppress(Refusal):
            some_step(node, random)
        shared = node.machine.online & ~1 & ~union(grant.cpus for grant in node.manager.ledger)
        for each in node.running.values():
            request = each.container.resources.cpu_request
            may_own = each.sandbox.qos is Qos.GUARANTEED and request >= 1000 and not request % 1000
            if not may_own and not each.container.claim_tokens:
                assert not shared & ~each.cgroup.cpus
            assert each.mems == "0-3"
            seen.add(node.pool(each))
    assert seen >= {"shared", "exclusive"}
