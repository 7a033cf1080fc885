"""`numapin scheduler` as the extender of the real kube-scheduler, with four real agents."""

import pytest

from numapin.topology.example import synthetic
from tests.support.steered_cluster import SteeredCluster

MACHINE = synthetic(2, 2, 8, 2)  # NUMA nodes of 14, 16, 16 and 16 usable CPUs


@pytest.fixture(scope="module")
def started(tmp_path_factory):
    with SteeredCluster(tmp_path_factory.mktemp("steered")) as cluster:
        cluster.add_nodes(4, MACHINE, singleNUMANode="require")
        yield cluster


@pytest.fixture
def cluster(started):
    yield started
    started.clear()


def test_a_pod_that_fits_no_numa_node_stays_unbound_with_the_reason(cluster):
    cluster.submit("large", 17)
    cluster.submit("small", 14)
    assert "4 numapin: container c0: no room for 17 exclusive CPUs on one NUMA node" in cluster.wait_unschedulable(
        "large"
    )
    cluster.wait_bound("small")
    assert cluster.start_bound() == {}
