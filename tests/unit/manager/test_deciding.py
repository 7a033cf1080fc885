"""A container is decided on the node without it, and a decision that fails changes nothing."""

from dataclasses import replace

import pytest

from numapin.errors import InputError, Refusal
from numapin.placement import Why
from numapin.topology.cpuset import parse_cpulist
from numapin.topology.example import two_socket
from tests.support.builders import CONFINED, GIB, Node


def test_a_resize_leaves_shared_containers_what_they_request():
    node = Node()
    node.claim("six", {0: 6})
    pinned, shared = node.guaranteed(4), node.burstable(4)
    before = node.manager.node

    with pytest.raises(Refusal, match="only 0 of the 4 free ones can be given: shared containers request 4") as refusal:
        node.resize(pinned, 8)

    assert refusal.value.reason.kind is Why.SHARED_HEADROOM
    assert node.manager.node is before
    assert (pinned.cpus, shared.cpus) == ("4-5,12-13", "6-7,14-15")


def test_a_resize_may_take_the_last_spare_cpus():
    node = Node()
    node.claim("six", {0: 6})
    pinned, shared = node.guaranteed(4), node.burstable(2)
    node.resize(pinned, 6)
    assert (pinned.cpus, shared.cpus) == ("4-6,12-14", "7,15")


@pytest.mark.parametrize("annotations", [{"zones": "0:strict"}, {}])
def test_a_container_that_gives_up_its_cpus_can_share_them(annotations):
    node = Node(**CONFINED)
    running = node.guaranteed(6, annotations)
    node.resize(running, 5.5)
    assert (node.pool(running), running.cpus) == ("shared", "1-3,9-11")


def test_a_container_that_loses_its_claim_gets_its_own_memory_back():
    node = Node(sharedMemory="local", **CONFINED)
    claim = node.claim("two", {1: 2})
    running = node.burstable(1, 2, memory=12 * GIB, claim_tokens=(claim.token,))
    node.release(claim)
    assert (running.cpus, running.mems) == ("4-7,12-15", "1")


@pytest.mark.parametrize(("requested", "replaced"), [(10, True), (11, False)])
def test_a_claim_replaces_an_offline_cpu_only_with_a_spare_one(requested, replaced):
    node = Node()
    claim = node.claim("three", {1: 3})
    node.burstable(requested)
    topology = two_socket()
    node.manager.machine_changed(replace(topology, online=topology.online & ~parse_cpulist("4")).layout())
    assert claim.cpus & parse_cpulist("4")
    assert node.manager.ledger.claims[claim.uid].cpus.bit_count() == 2 + replaced


def test_a_move_of_two_containers_that_fits_only_one_changes_nothing():
    node = Node()
    first, second = (node.guaranteed(2, {"movable": "true"}) for _ in range(2))
    node.guaranteed(6, {"zones": "1:strict"})
    before, stored = node.manager.node, node.store.ledger

    with pytest.raises(Refusal, match="moving to NUMA node 1"):
        node.manager.move([first.id, second.id], 1)

    assert node.manager.node is before
    assert node.store.ledger is stored
    assert not node.manager.has_pending


def test_a_released_node_stores_no_configuration():
    node = Node()
    node.manager.release()
    node.reconfigure(zoneChoice="spread")
    node.manager.machine_changed(node.machine)
    node.manager.store_all()
    assert node.store.config is None


def test_a_displaced_container_keeps_its_pool_when_its_memory_is_widened():
    node = Node(sharedMemory="local")
    shared = node.burstable(1, 2, {"zones": "0"})
    node.guaranteed(6)
    node.manager.memory_pressed(0b01)
    node.deliver()
    assert (shared.cpus, shared.mems) == ("4-7,12-15", "0-1")


def test_new_rules_reach_the_containers_a_few_at_a_time():
    node = Node()
    running = [node.burstable(0.01) for _ in range(150)]
    node.reconfigure(rules=[{"name": "all", "type": "zones", "zones": "1", "selector": {}}])
    assert sum(each.cpus == "4-7,12-15" for each in running) == 16
    assert node.manager.node.pools.requests == 1500

    node.stop(running.pop())
    assert [node.manager.catch_up() for _ in range(10)] == [*[True] * 9, False]
    node.deliver()
    assert {each.cpus for each in running} == {"4-7,12-15"}


def test_a_configuration_is_judged_by_the_requests_that_it_would_send_to_the_shared_cpus():
    node = Node()
    node.claim("most", {0: 6, 1: 4})
    node.burstable(1.5, namespace="kube-system")
    node.burstable(1)
    with pytest.raises(InputError, match="would leave 2 shared CPUs, but shared containers request 2500m"):
        node.reconfigure(availableCPUs="1-6,9-14")
