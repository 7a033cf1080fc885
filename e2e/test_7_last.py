"""Scenarios that change the cluster for good."""

import pytest

from e2e.harness import node, residents
from e2e.harness.agent import NAMESPACE
from e2e.harness.manifests import claim, claimant
from e2e.harness.shell import CommandError, eventually


@pytest.fixture(scope="module")
def default_gates(cluster, agent):
    """As Kubernetes 1.34 and 1.35 come: without DRAConsumableCapacity."""
    cluster.set_consumable_capacity(False)
    for attempt in eventually():
        with attempt:
            assert "core-8" in agent.devices()


def test_without_consumable_capacity_a_claim_takes_a_core_and_holds_up_a_release(cluster, agent, default_gates, pods):
    pods.start(claim("by-core", zone=2, count=1), claimant("by-core"))

    claimed = pods.cgroup("by-core").cpus
    assert claimed in node.CORES
    assert node.zone_of(claimed) == 2
    assert not claimed & pods.cgroup("web").cpus

    with pytest.raises(CommandError, match="by-core"):
        cluster.numapin("release", node.NAME)
    assert pods.cgroup("by-core").cpus == claimed


def test_uninstalling_leaves_the_node_and_the_cluster_as_they_were(cluster, agent):
    assert residents.survey(cluster)["cgroups"] != residents.recorded(cluster)["cgroups"]

    agent.uninstall()

    assert not cluster.get("nrt")["items"]
    # Helm deletes neither a CRD, which other exporters may share, nor a namespace.
    cluster.kubectl("delete", "crd/noderesourcetopologies.topology.node.k8s.io", f"namespace/{NAMESPACE}")
    for attempt in eventually(seconds=30):
        with attempt:
            assert residents.survey(cluster) == residents.recorded(cluster)
