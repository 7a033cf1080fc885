"""What DPDK and database pods need."""

import copy
import math
import re

from e2e.harness import node
from e2e.harness.manifests import DPDK_EXAMPLE, dpdk_example, guaranteed
from e2e.harness.residents import DB_CPUS, SHARED
from e2e.harness.shell import eventually
from e2e.harness.spinning import assert_unthrottled

# The first versions that apply each policy.
MEMORY_POLICY_SINCE = {"containerd": (2, 3), "crio": (1, 37), "runc": (1, 4), "crun": (1, 24)}
SCHEDULING_POLICY_SINCE = {"containerd": (2, 2, 1), "crio": (1, 35), "runc": (1, 2), "crun": (1, 9)}
HOLD_80_MIB = "dd if=/dev/zero bs=80M count=1 | sleep 1d & wait"  # dd fills its buffer, then blocks on the pipe


def can_apply(cluster, since):
    """Whether both the runtime and the OCI runtime are new enough."""
    versions = (re.match(r"(\w+).*? v?(\d+(?:\.\d+)+)", line).groups() for line in cluster.node.versions()[:2])
    return all(name in since and tuple(map(int, version.split("."))) >= since[name] for name, version in versions)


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
                shown = pods.container("elastic")["resources"]
                assert shown["requests"]["cpu"] == shown["limits"]["cpu"] == str(len(cpus))
    assert_unthrottled(cluster, pods, "elastic")
    assert pods.status("elastic")["containerStatuses"][0]["restartCount"] == 0


def test_a_pod_whose_resize_was_refused_restarts_on_its_cpus(agent, pods):
    pods.start(guaranteed("cramped", 2, annotations={"numapin.dev/single-numa-node": "require"}))
    granted = pods.cgroup("cramped").cpus
    pods.resize("cramped", 6)
    for attempt in eventually():
        with attempt:
            assert "PinningRefused" in pods.events("cramped")

    pods.signal("cramped", "KILL")

    for attempt in eventually():
        with attempt:
            container = pods.container("cramped")
            assert (container["restartCount"], container["ready"]) == (1, True)
            assert "PinnedWithCompromise" in pods.events("cramped", only="Warning")
    assert pods.cgroup("cramped").cpus == granted


def test_memory_is_interleaved_or_an_event_says_that_the_runtime_is_too_old(cluster, agent, pods):
    wishes = {"numapin.dev/memory-policy": "interleave", "numapin.dev/memory-nodes": "1-2"}
    manifest = guaranteed("striped", 2, script=HOLD_80_MIB, annotations=wishes)
    manifest["spec"]["containers"][0]["resources"]["limits"]["memory"] = "128Mi"
    applies = can_apply(cluster, MEMORY_POLICY_SINCE)

    pods.start(manifest)

    policy = pods.in_cgroup("striped", "read pid <cgroup.procs; cat /proc/$pid/numa_maps").split()[1]
    assert policy == ("interleave=static:1-2" if applies else "default")
    for attempt in eventually():
        with attempt:
            if applies:
                held = pods.memory_by_zone("striped", "memory.numa_stat", "anon")
                assert min(held[1], held[2]) > 38 << 20
            assert ("memory policy" in str(pods.events("striped", only="Warning"))) != applies


def test_a_pod_runs_in_real_time_or_an_event_says_that_the_runtime_is_too_old(cluster, agent, pods):
    applies = can_apply(cluster, SCHEDULING_POLICY_SINCE)

    pods.start(guaranteed("urgent", 2, annotations={"numapin.dev/scheduling-policy": "fifo:50"}))

    settings = re.findall(r": (\w+)", pods.in_cgroup("urgent", "read pid <cgroup.procs; chrt --pid $pid"))
    assert settings[:2] == (["SCHED_FIFO", "50"] if applies else ["SCHED_OTHER", "0"])
    for attempt in eventually():
        with attempt:
            assert ("scheduling policy" in str(pods.events("urgent", only="Warning"))) != applies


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
