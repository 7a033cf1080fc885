from dataclasses import replace

import pytest

from numapin.errors import Refusal
from numapin.model.workloads import PodContainer, Qos
from numapin.placement import published
from numapin.reporting.topology import render
from numapin.topology.example import synthetic, two_socket
from numapin.topology.reported import ReportedNode
from tests.support.builders import CONFINED, GIB, Node, demand, pod_object, spec
from tests.support.snapshots import attributes_of, zone_of


def offered(node, resource):
    return [zone_of(render(node.snapshots[-1], "node1"), zone)[resource]["available"] for zone in (0, 1)]


def with_memory_only_nodes():
    """Node 2 is small, like HBM, and node 3 large, like CXL."""
    first, second = (node.cpus for node in two_socket().numa_nodes.values())
    nodes = {
        0: ReportedNode(first, 16 * GIB, (10, 21, 13, 17)),
        1: ReportedNode(second, 16 * GIB, (21, 10, 23, 28)),
        2: ReportedNode(0, 4 * GIB, (13, 23, 10, 28)),
        3: ReportedNode(0, 64 * GIB, (17, 28, 28, 10)),
    }
    return replace(two_socket(), numa_nodes=nodes)


@pytest.mark.parametrize(("gib", "mems"), [(16, "0"), (17, "0-1"), (33, "0-2"), (64, "0-3"), (100, "0-3"), (0, "0-3")])
def test_the_set_widens_by_distance(gib, mems):
    assert Node(synthetic(2, 2, 4, 2), **CONFINED).guaranteed(2, memory=gib * GIB).mems == mems


def test_a_node_whose_memory_is_booked_is_passed_over():
    node = Node(**CONFINED)
    node.guaranteed(2, memory=12 * GIB)
    second = node.guaranteed(2, memory=8 * GIB)
    assert second.mems == "1"
    assert node.decision(second).passed_over == {0: "8Gi of memory fit only NUMA node 1"}


def test_memory_that_others_use_is_not_offered():
    node = Node(**CONFINED)
    node.manager.load_observed({0: (0, 15 * GIB), 1: (0, 0)})
    assert node.guaranteed(2, memory=2 * GIB).mems == "1"


def test_requiring_one_node_covers_the_memory():
    with pytest.raises(Refusal, match="20Gi of memory fit no single NUMA node"):
        Node(singleNUMANode="require").guaranteed(2, memory=20 * GIB)


def test_hugepages_are_counted_per_node_and_are_not_ordinary_memory():
    node = Node(synthetic(2, 1, 4, 2, hugepages_per_node={GIB: 4 * GIB}), **CONFINED)
    assert [node.guaranteed(1, hugepages={GIB: count * GIB}).mems for count in (3, 3, 2)] == ["0", "1", "0-1"]
    assert (
        Node(synthetic(2, 1, 4, 2, hugepages_per_node={GIB: 4 * GIB}), **CONFINED).guaranteed(2, memory=13 * GIB).mems
        == "0-1"
    )


def test_hugepages_that_only_the_pod_object_shows_are_booked_when_it_arrives():
    node = Node(synthetic(2, 1, 4, 2, hugepages_per_node={GIB: 4 * GIB}))
    pod = node.pod("dpdk", cpu=2)
    running = node.create(pod, "main", demand(2))
    node.manager.pod_changed(pod_object(pod, main=spec(2, hugepages={GIB: 6 * GIB})))
    node.deliver()
    assert (running.cpus, running.mems) == ("1,9", "0-1")


@pytest.mark.parametrize(
    ("annotations", "gib", "mems"),
    [
        ({}, 20, "0-1"),
        ({"memory-types": "hbm"}, 2, "2"),
        ({"memory-types": "dram,hbm"}, 18, "0,2"),
        ({"memory-type.resource-policy.nri.io": "pmem"}, 40, "3"),
        ({"memory-nodes": "0,3"}, 1, "0,3"),
        ({"memory": "all"}, 1, "0-3"),
        ({"memory": "untouched"}, 1, ""),
        ({}, 34, "0-2"),  # it must run, and the ordinary nodes are too small
    ],
)
def test_nodes_without_cpus_are_used_on_request(annotations, gib, mems):
    assert Node(with_memory_only_nodes(), **CONFINED).guaranteed(2, annotations, memory=gib * GIB).mems == mems


def test_shared_containers_can_be_given_local_memory_which_is_then_booked():
    node = Node(sharedMemory="local")
    assert node.guaranteed(0.5, memory=15 * GIB).mems == "1"
    assert node.burstable(1, 2, memory=0).mems == "0-1"
    assert node.guaranteed(8, memory=2 * GIB).mems == "0-1"


def test_a_container_whose_nodes_run_short_gets_another_for_good():
    node = Node(synthetic(2, 2, 4, 2), **CONFINED)
    pinned = node.guaranteed(2)
    node.manager.memory_pressed(0b0010)
    assert node.manager.take_updates() == []
    node.manager.memory_pressed(0b0011)
    node.restart()
    assert pinned.mems == "0,2"


def test_a_limit_that_nothing_requests_keeps_nobody_from_a_node():
    node = Node(singleNUMANode="require")
    greedy = node.burstable(1, 2, {"memory": "local"}, memory=16 * GIB)
    assert greedy.mems == node.guaranteed(2, {"zones": "1:strict"}).mems == "1"
    node.manager.move([greedy.id], 0)
    node.deliver()
    assert greedy.mems == "0"


@pytest.mark.parametrize(("limit", "mems"), [(2, "0"), (0, "0-1")])
def test_the_hugepages_of_a_shared_container_are_not_promised_to_another(limit, mems):
    node = Node(synthetic(2, 1, 4, 2, hugepages_per_node={GIB: 2 * GIB}), **CONFINED)
    node.create(node.pod("db", qos=Qos.BURSTABLE), "main", demand(1, limit, hugepages={GIB: 2 * GIB}))
    assert node.guaranteed(8 if not limit else 2, hugepages={GIB: 2 * GIB}).mems == mems


def test_a_resize_cannot_outgrow_a_required_node():
    node = Node(singleNUMANode="require")
    pinned = node.guaranteed(2)
    with pytest.raises(Refusal, match="one NUMA node is required, but 20Gi of memory fit no single NUMA node"):
        node.resize(pinned, 2, memory=20 * GIB)
    node.resize(pinned, 2, memory=16 * GIB)
    assert pinned.mems == "0"


def test_the_scheduler_is_offered_the_memory_that_the_agent_decides_by():
    node = Node(singleNUMANode="require")
    node.manager.load_observed({0: (0, 9 * GIB), 1: (0, 9 * GIB)})
    assert offered(node, "memory") == ["7Gi", "7Gi"]
    with pytest.raises(Refusal, match="8Gi of memory fit no single NUMA node"):
        node.guaranteed(2, memory=8 * GIB)
    assert node.guaranteed(2, memory=7 * GIB).mems == "0"


def test_the_memory_of_confined_shared_containers_is_not_offered():
    node = Node(sharedMemory="local")
    node.guaranteed(0.5, memory=15 * GIB)
    assert offered(node, "memory") == ["16Gi", "1Gi"]


@pytest.mark.parametrize("pod_comes_first", [True, False])
def test_a_claims_container_books_its_request_and_not_its_limit(pod_comes_first):
    node = Node(singleNUMANode="require")
    pod, wants = node.pod("greedy", qos=Qos.BURSTABLE), demand(0.01, 0, 1024 * GIB)
    pods = [pod_object(pod, main=PodContainer(resources=wants, requests={"memory": GIB}))]
    node.manager.pods_listed(pods if pod_comes_first else [])
    greedy = node.create(pod, "main", wants, claim_tokens=(node.claim("one", {0: 1}).token,))
    node.manager.pods_listed(pods)
    assert (greedy.mems, offered(node, "memory")) == ("0-1", ["15Gi", "16Gi"])
    node.restart()
    assert offered(node, "memory") == ["15Gi", "16Gi"]
    assert node.guaranteed(2, memory=15 * GIB).mems == "0"


def test_a_limit_books_nothing_where_shared_memory_is_local():
    node = Node(sharedMemory="local", **CONFINED)
    node.burstable(1, 2, memory=1024 * GIB)
    assert node.guaranteed(2, memory=16 * GIB).mems == "0"


def test_a_pod_level_limit_is_booked_once():
    node = Node(**CONFINED)
    pod, whole = node.pod("two", cpu=2), demand(2, memory=8 * GIB)
    node.manager.pod_changed(pod_object(pod, own_resources=whole, a=PodContainer(), b=PodContainer()))
    token = node.claim("both", {0: 2}).token
    assert [node.create(pod, name, whole, claim_tokens=(token,)).mems for name in "ab"] == ["0", "0"]
    assert offered(node, "memory") == ["8Gi", "16Gi"]


def test_hugepages_that_the_host_uses_are_no_room():
    node = Node(synthetic(2, 1, 4, 2, hugepages_per_node={GIB: 4 * GIB}), **CONFINED)
    node.manager.load_observed({}, {(0, GIB): 3 * GIB})
    assert offered(node, "hugepages-1Gi") == ["1Gi", "4Gi"]
    assert node.guaranteed(2, hugepages={GIB: 2 * GIB}).mems == "1"
    decoded = published.decode(attributes_of(render(node.snapshots[-1], "node1"))[published.ATTRIBUTE])
    assert decoded.state.free_memory() == node.manager.node.free_memory()


def test_a_replacement_gets_the_hugepages_of_its_predecessor_before_the_next_measurement():
    node = Node(synthetic(2, 1, 4, 2, hugepages_per_node={GIB: 4 * GIB}), **CONFINED)
    first = node.guaranteed(2, hugepages={GIB: 4 * GIB})
    node.manager.load_observed({}, {(0, GIB): 4 * GIB})
    node.delete(first)
    assert node.guaranteed(2, hugepages={GIB: 4 * GIB}).mems == "0"


def test_cpus_go_to_the_memory_nodes_that_are_named_and_each_named_type_is_reachable():
    node = Node(with_memory_only_nodes())
    assert node.guaranteed(2, {"memory-nodes": "1"}).cpus == "4,12"
    assert node.guaranteed(2, {"memory-types": "dram,hbm,pmem", "zones": "0"}).mems == "0,2-3"


@pytest.mark.parametrize("spanning", [{"annotations": {"spread": "2"}}, {"has_devices": True, "device_nodes": 0b11}])
def test_memory_that_is_spread_on_purpose_need_not_fit_one_node(spanning):
    node = Node()
    node.guaranteed(2, {"zones": "1"}, memory=4 * GIB)
    running = node.guaranteed(8, memory=16 * GIB, **spanning)
    assert (running.mems, node.decision(running).unmet) == ("0-1", ())
