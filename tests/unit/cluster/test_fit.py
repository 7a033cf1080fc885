import pytest

from numapin.cluster.nodes import Misfit
from numapin.cluster.pods import read_cluster_pod
from numapin.cluster.ranking import NodeFit, fit
from numapin.reporting.topology import render
from tests.support.builders import CONFINED, Node
from tests.support.cluster_objects import container, listed, node, pod, topology

TAINT = {"key": "gpu", "value": "yes", "effect": "NoSchedule"}


def outcome(manifest, published, node_object=None, bound=()):
    """The zones that fit, joined by "+" if the pod is split over them; or why none does."""
    pods = [each | {"spec": each["spec"] | {"nodeName": "n"}} for each in bound]
    cluster = listed([published], pods, [node_object] if node_object else [])
    assert cluster.warnings == []
    found = fit(read_cluster_pod(manifest).demand, *cluster.nodes)
    if isinstance(found, NodeFit):
        return ("+" if found.split else ",").join(str(zone.id) for zone in found.zones)
    return found


@pytest.mark.parametrize(
    ("manifest", "expected"),
    [
        (pod("p", 3), "0,1"),
        (pod("p", 4), "1"),
        (pod("p", 6), Misfit("no zone has 6 CPUs free", "at most 5 CPUs")),
        (pod("p", 9), Misfit("it has less than 9 CPUs unrequested", "8 CPUs left")),
        (pod("p", 1, memory="65Gi"), Misfit("no zone has 65Gi of memory free", "at most 64Gi of memory")),
        (pod("p", 2, 2), "1"),
        (pod("p", 3, 4), "0+1"),
        (pod("p", 4, 4), Misfit("its containers fit one by one, but not all at once")),
        (
            pod("p", 3, 4, annotations={"same-node": "require"}),
            Misfit("its containers fit one by one, but not all in one zone"),
        ),
        (pod("p", 3, 3, annotations={"pool": "shared"}), "0,1"),
        (pod("p", 2, initContainers=[container("init", 3)]), "0,1"),
        (pod("p", 2, initContainers=[container("sidecar", 3) | {"restartPolicy": "Always"}]), "1"),
        (pod("p", 2, annotations={"zones": "0:strict"}), "0"),
        (pod("p", 2, annotations={"zones": "0"}), "0,1"),
        (pod("p", 2, annotations={"zones": "2:strict"}), Misfit("it has no zone 2 with CPUs for pods")),
        (
            pod("p", 2, limits={"hugepages-1Gi": "2Gi"}),
            Misfit("no zone has 2Gi of hugepages-1Gi free", "at most 0 of hugepages-1Gi"),
        ),
        (pod("p", 2, limits={"hugepages-2Mi": "1Gi"}), "0,1"),
    ],
)
def test_with_three_and_five_cpus_free(manifest, expected):
    assert outcome(manifest, topology("n", 3, 5, more=[("hugepages-2Mi", "1Gi")])) == expected


def test_shared_pods_count_against_the_node_although_its_zones_look_free():
    bound = [pod("web", 30, annotations={"pool": "shared"})]

    assert outcome(pod("p", 4), topology("n", 16, 16), bound=bound).detail == "2 CPUs left"


def test_isolated_cpus_serve_only_those_who_require_them():
    published = topology("n", 8, attributes={"shared cpuset": "0-1", "isolated cpuset": "2-7"})

    assert outcome(pod("p", 4), published).detail == "at most 2 CPUs"
    assert outcome(pod("p", 4, annotations={"isolated": "require"}), published) == "0"


def test_a_zone_that_lists_no_memory_is_given_the_benefit_of_the_doubt():
    assert outcome(pod("p", 2), topology("n", 4, free_memory=None)) == "0"


@pytest.mark.parametrize(
    ("node_object", "manifest", "reason"),
    [
        (node("n", unschedulable=True), pod("p", 1), 'it has the taint "node.kubernetes.io/unschedulable"'),
        (node("n", taints=[TAINT]), pod("p", 1, tolerations=[TAINT | {"value": "no"}]), 'it has the taint "gpu"'),
        (node("n", taints=[TAINT]), pod("p", 1, tolerations=[TAINT]), None),
        (node("n", taints=[TAINT]), pod("p", 1, tolerations=[{"operator": "Exists"}]), None),
        (node("n", taints=[TAINT | {"effect": "PreferNoSchedule"}]), pod("p", 1), None),
        (node("n", {"disk": "hdd"}), pod("p", 1, nodeSelector={"disk": "ssd"}), 'it lacks the label "disk=ssd"'),
        (node("n", {"disk": "ssd"}), pod("p", 1, nodeSelector={"disk": "ssd"}), None),
        (node("n"), pod("p", 1, limits={"example.com/gpu": 1}), "it has less than 1 of example.com/gpu unrequested"),
        (None, pod("p", 1, limits={"example.com/gpu": 1}, nodeSelector={"disk": "ssd"}), None),
    ],
)
def test_what_only_the_node_object_tells(node_object, manifest, reason):
    assert getattr(outcome(manifest, topology("n", 4), node_object), "reason", None) == reason


def test_it_reads_what_an_agent_publishes():
    agent = Node()
    agent.guaranteed(4)

    assert outcome(pod("p", 3), render(agent.snapshots[-1], "n")) == "1"


def published_by(agent):
    return render(agent.snapshots[-1], "n")


@pytest.mark.parametrize(
    ("config", "manifest", "cause"),
    [
        ({}, pod("p", 3, annotations={"whole-cores": "require"}), "asked for 3 exclusive CPUs as whole cores"),
        ({"wholeCores": "require"}, pod("p", 3), "asked for 3 exclusive CPUs as whole cores"),
        ({}, pod("p", 2, annotations={"apart": "db:strict", "zones": "0:strict"}), "others of the group run"),
        ({}, pod("p", 6), "shared containers request 7"),
    ],
)
def test_what_the_agent_refuses_does_not_fit(config, manifest, cause):
    agent = Node(**config)
    agent.guaranteed(2, {"apart": "db:strict"})
    agent.burstable(7)

    found = outcome(manifest, published_by(agent))

    assert found.reason == "its agent would refuse the container c0"
    assert cause in found.detail


@pytest.mark.parametrize(
    ("manifest", "expected"),
    [
        (pod("p", 2), "0"),
        (pod("p", 4, 8), "0+1"),
        (pod("p", 4, annotations={"spread": "2"}), "0+1"),
        (pod("p", 10), Misfit("no zone has 10 CPUs free", "at most 8 CPUs")),
        (pod("p", 7.5), "1"),
        (pod("p", 9.5), Misfit("no zone has 9500m CPUs free", "at most 8 CPUs")),
        (pod("p", 2, memory="20Gi"), Misfit("no zone has 20Gi of memory free", "at most 16Gi of memory")),
    ],
)
def test_a_pod_fits_where_the_agent_would_put_it_unless_that_is_misaligned(manifest, expected):
    assert outcome(manifest, published_by(Node(**CONFINED))) == expected


@pytest.mark.parametrize("cpus", ["500m", "9500m"])
def test_a_pod_that_may_use_all_shared_cpus_is_not_misaligned(cpus):
    assert outcome(pod("p", cpus), published_by(Node())) == "0,1"


def test_a_state_of_a_later_format_leaves_the_zones_to_go_by():
    cluster = listed([topology("n", 4) | {"attributes": [{"name": "numapin.dev/placement", "value": "2:"}]}])
    assert [zone.id for zone in fit(read_cluster_pod(pod("p", 4)).demand, *cluster.nodes).zones] == [0]
    cause = 'numapin.dev/placement has the format "2", and this version reads 1'
    assert cluster.warnings == [f"going by the zones alone on 1 node: {cause}"]


def test_a_pod_that_is_bound_and_has_not_started_counts_as_it_does_for_the_extender():
    assert outcome(pod("p", 4), published_by(Node()), bound=[pod("pulling", 4)]) == "1"
