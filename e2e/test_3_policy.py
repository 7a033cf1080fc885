"""What DPDK and database pods need."""

import copy
import math

from e2e.harness import node
from e2e.harness.manifests import DPDK_EXAMPLE, dpdk_example, guaranteed
from e2e.harness.residents import DB_CPUS, SHARED
from e2e.harness.shell import eventually
from e2e.harness.spinning import assert_unthrottled


def test_the_dpdk_example_is_fully_aligned_or_pending(cluster, agent, pods):
    assert len(DPDK_EXAMPLE.read_text().splitlines()) < 30
    example = dpdk_example()

    pods.start(example)

    dpdk = pods.cgroup("dpdk")
    assert dpdk.cpus in node.CORES
    assert dpdk.cpus < node.ISOLATED
    assert dpdk.mems == {node.zone_of(dpdk.cpus)}
    for attempt in eventually():
        with attempt:
            assert set(pods.cgroup("dpdk").quotas) == {math.inf}
            assert pods.memory_by_zone("dpdk", "hugetlb.2MB.numa_stat", "total") == {3: 64 << 20}

    too_big = copy.deepcopy(example)
    too_big["metadata"]["name"] = "too-big"
    too_big["spec"]["containers"][0]["resources"]["limits"] |= {"cpu": 4, "numapin.dev/isolated-cpus": 4}
    pods.create(too_big)

    assert "Insufficient numapin.dev/isolated-cpus" in pods.await_unschedulable("too-big")
    pods.delete("too-big")


def test_a_running_pod_grows_around_its_cpus_and_shrinks_back_to_them(cluster, agent, pods):
    pods.start(guaranteed("elastic", 2))
    first = pods.cgroup("elastic").cpus
    whole_zone = node.ZONES[node.zone_of(first)]
    is_crun = cluster.node.runtime.oci_runtime == "crun"

    for cpus in (whole_zone, first):
        pods.resize("elastic", len(cpus))
        for attempt in eventually():
            with attempt:
                elastic = pods.cgroup("elastic")
                assert elastic.cpus == cpus
                # crun cannot take a running container's quota away, so there it is only put out of reach.
                assert min(elastic.quotas) > len(cpus) if is_crun else set(elastic.quotas) == {math.inf}
                assert pods.cgroup("web").cpus == SHARED - cpus
    assert_unthrottled(cluster, pods, "elastic")
    assert pods.status("elastic")["containerStatuses"][0]["restartCount"] == 0


def test_a_new_configuration_applies_without_a_restart(agent, pods):
    same_agent = agent.container()["containerID"]

    with agent.configured(reservedCPUs="0-1,10-11"):
        for attempt in eventually():
            with attempt:
                assert agent.cpuset(2, "reserved") == {10, 11}
                assert pods.cgroup("web").cpus == SHARED - {10, 11}
        assert pods.cgroup("db").cpus == DB_CPUS

    for attempt in eventually():
        with attempt:
            assert pods.cgroup("web").cpus == SHARED
    assert agent.container()["containerID"] == same_agent
