import pytest

from numapin.cluster.nodes import Misfit
from numapin.cluster.pods import NEARNESS, read_cluster_pod
from numapin.cluster.ranking import unchecked
from numapin.reporting.topology import render
from tests.support.builders import Node
from tests.support.cluster_objects import listed, pod, topology
from tests.unit.cluster.test_fit import outcome

GPU = "example.com/gpu"


def with_gpus(*free):
    published = topology("n", 8, 8)
    for zone, count in zip(published["zones"], free, strict=True):
        if count is not None:
            zone["resources"].append({"name": GPU, "capacity": "2", "allocatable": "2", "available": str(count)})
    return published


@pytest.mark.parametrize(
    ("free", "wanted", "expected"),
    [
        ((0, 1), 1, "1"),
        ((1, None), 1, "0"),
        ((None, None), 1, "0,1"),
        ((1, 1), 2, Misfit(f"no zone has 2 of {GPU} free", f"at most 1 of {GPU}")),
    ],
)
def test_devices_are_counted_where_zones_list_them(free, wanted, expected):
    assert outcome(pod("p", 2, limits={GPU: str(wanted)}), with_gpus(*free)) == expected


@pytest.mark.parametrize(
    ("annotations", "expected"),
    [({"near-device": "require"}, [NEARNESS]), ({"device": "eth1"}, [NEARNESS]), ({"near-device": "off"}, [])],
)
def test_nearness_that_a_pod_asks_for_is_not_checked(annotations, expected):
    assert unchecked(read_cluster_pod(pod("p", 2, annotations=annotations)).demand, []) == expected


@pytest.mark.parametrize(("level", "expected"), [("require", [NEARNESS]), ("prefer", [])])
def test_nor_is_nearness_that_a_node_requires(level, expected):
    published = render(Node(nearDevice=level).snapshots[-1], "n")
    assert unchecked(read_cluster_pod(pod("p", 2, limits={GPU: "1"})).demand, listed([published]).nodes) == expected
