from dataclasses import replace

import pytest

from numapin.model.ledger import ORDINARY_PAGES, Booking
from numapin.reporting.topology import digest, render
from numapin.topology.cpuset import parse_cpulist
from numapin.topology.example import synthetic
from tests.support.snapshots import attributes_of, claimed, plain, plan_of, pod_object, snapshot, zone_of

GIB, HUGEPAGE = 1 << 30, 2 << 20
GUARANTEED = {"cpu": "2", "memory": "1Gi"}


def amounts(resource):
    return resource["capacity"], resource["allocatable"], resource["available"]


def test_a_zone_lists_its_cpus_memory_and_hugepages():
    machine = synthetic(2, 1, 4, 2, hugepages_per_node={HUGEPAGE: 2 * GIB}, isolated=parse_cpulist("3,11"))
    grant = plain("a", "1,9", [Booking(0, ORDINARY_PAGES, 4 * GIB), Booking(0, HUGEPAGE, GIB // 2)])
    rendered = render(snapshot(grant, plan=plan_of(machine)), "node1")
    zone = zone_of(rendered, 0)
    assert [zone[f"{kind} cpuset"] for kind in ("shared", "exclusive", "reserved", "isolated")] == [
        "2,10",
        "1,9",
        "0,8",
        "3,11",
    ]
    assert amounts(zone["cpu"]) == ("8", "4", "2")
    assert amounts(zone["memory"]) == ("16Gi", "14Gi", "10Gi")
    assert amounts(zone["hugepages-2Mi"]) == ("2Gi", "2Gi", "1536Mi")
    assert [(each["type"], [cost["name"] for cost in each["costs"]]) for each in rendered["zones"]] == [
        ("Node", ["node-0", "node-1"])
    ] * 2


def test_isolated_cpus_are_available_once_a_namespace_may_use_them():
    plan = plan_of(synthetic(2, 1, 4, 2, isolated=parse_cpulist("3,11")), isolatedNamespaces="dpdk")
    assert amounts(zone_of(render(snapshot(plan=plan), "node1"), 0)["cpu"]) == ("8", "6", "6")


def test_a_claim_for_a_whole_zone_leaves_an_empty_shared_cpuset():
    zone = zone_of(render(snapshot(claimed("c", "4-7,12-15", "numa-1")), "node1"), 1)
    assert (zone["shared cpuset"], zone["cpu"]["available"]) == ("", "0")


def test_the_scheduler_is_asked_to_filter_only_where_alignment_is_required_and_memory_is_known():
    strict = plan_of(singleNUMANode="require")
    nodes = tuple(replace(node, memory=None) for node in strict.machine.nodes)
    unknown_memory = replace(strict, machine=replace(strict.machine, nodes=nodes))
    rendered = [render(snapshot(plan=plan), "node1") for plan in (plan_of(), strict, unknown_memory)]
    policies = [attributes_of(each)["topologyManagerPolicy"] for each in rendered]
    assert policies == ["best-effort", "single-numa-node", "best-effort"]


def test_there_is_no_fingerprint_before_the_pods_are_known():
    assert "nodeTopologyPodsFingerprint" not in attributes_of(render(snapshot(pods=None), "node1"))


def test_the_digest_is_the_schedulers():
    names = [("ns3", "n2"), ("ns1", "n1"), ("ns1", "n2"), ("ns2", "n1"), ("ns3", "n1")]
    assert (digest(names), digest([])) == ("pfp0v001b92008c14168b3a6", "pfp0v001ef46db3751d8e999")


def fingerprinted(*pods, **config):
    attributes = attributes_of(render(snapshot(pods=pods, plan=plan_of(**config)), "node1"))
    return attributes["nodeTopologyPodsFingerprintMethod"], attributes["nodeTopologyPodsFingerprint"]


def of(*names):
    return digest(("default", name) for name in names)


@pytest.mark.parametrize(
    ("pod", "dedicated", "shared"),
    [
        pytest.param(pod_object("p", GUARANTEED), "p", "p", id="pinned"),
        pytest.param(pod_object("p", {"cpu": "500m", "memory": "1Gi"}), "p", "p", id="Guaranteed with a fraction"),
        pytest.param(pod_object("p", GUARANTEED | {"x.io/gpu": 1}), "p", "p", id="Guaranteed with a device"),
        pytest.param(pod_object("p", {"cpu": "2"}), "", "", id="Burstable"),
        pytest.param(pod_object("p", GUARANTEED, phase="Pending"), "", "", id="not running yet"),
        pytest.param(pod_object("p", {"x.io/gpu": 1}, phase="Pending"), "", "", id="with a device, not running yet"),
        pytest.param(pod_object("p", GUARANTEED, phase="Succeeded"), "p", "", id="a finished Job"),
        pytest.param(pod_object("p", GUARANTEED, phase="Failed"), "p", "", id="a failed Job"),
    ],
)
def test_the_fingerprint_covers_the_pods_that_the_scheduler_counts(pod, dedicated, shared):
    assert fingerprinted(pod) == ("with-exclusive-resources", of(*dedicated))
    assert fingerprinted(pod, fingerprint={"informerMode": "Shared"}) == ("with-exclusive-resources", of(*shared))


@pytest.mark.parametrize(
    "disputed",
    [
        pod_object("p", {"cpu": "1", "x.io/gpu": 1}),
        pod_object("p", {"numapin.dev/exclusive-cpus": 2}),
        pod_object("p", {"cpu": "1"}, initContainers=[{"name": "i", "resources": {"limits": {"x.io/vf": 1}}}]),
    ],
)
def test_a_pod_that_only_some_schedulers_count_makes_the_fingerprint_cover_all(disputed):
    others = [pod_object(phase, {"cpu": "1"}, phase=phase) for phase in ("Pending", "Running", "Succeeded")]
    assert fingerprinted(disputed, *others) == ("all", of("p", "Running", "Succeeded"))
    assert fingerprinted(disputed, *others, fingerprint={"informerMode": "Shared"}) == ("all", of("p", "Running"))
