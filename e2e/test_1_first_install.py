"""An operator brings numapin to a node that runs pods, some pinned by the kubelet's CPU manager."""

import pytest

from e2e.harness import node, residents
from e2e.harness.agent import Agent
from e2e.harness.manifests import guaranteed
from e2e.harness.shell import CommandError, eventually
from e2e.harness.workloads import numbers


def test_check_then_observe_then_take_over(cluster, pods):
    agent = Agent(cluster)
    if agent.is_installed:
        pytest.skip("this kept cluster already has numapin")

    # The wide reservation makes the kubelet pick a core that numapin itself would not.
    cluster.switch_cpu_manager("static", reservedSystemCPUs="0-7")
    pods.start(guaranteed("legacy", 2))
    assert pods.cgroup("legacy").cpus == {8, 9}

    with pytest.raises(CommandError) as no_go:
        cluster.numapin("doctor", node.NAME)
    assert "set cpuManagerPolicy: none" in " ".join(no_go.value.stdout.split())

    cluster.switch_cpu_manager("none")
    cluster.numapin("doctor", node.NAME)
    residents.move_in(cluster)
    # Its pages are on NUMA node 1, where a pod without any would not be placed.
    pods.start(guaranteed("heavy", 2, script="taskset 10 dd if=/dev/zero bs=64M count=1 | sleep 1d"))

    # Observing shows what would change, and changes and offers nothing.
    agent.install({"mode": "observe"})
    containers = {each["pod"]: each for each in agent.status()["containers"]}
    assert containers["db"]["pending"]
    assert numbers(containers["db"]["intended"]["cpus"]) == residents.DB_CPUS
    assert numbers(containers["legacy"]["intended"]["cpus"]) == {8, 9}
    for unchanged in ("cgroups", "node allocatable"):
        assert residents.survey(cluster)[unchanged] == residents.recorded(cluster)[unchanged]
    assert not agent.slices()
    assert not cluster.get("nrt")["items"]

    agent.configure()
    for attempt in eventually():
        with attempt:
            assert pods.cgroup("db").cpus == residents.DB_CPUS
            assert pods.cgroup("web").cpus == residents.SHARED - {4, 5, 8, 9}
            assert agent.cpuset(2, "exclusive") == {8, 9}
    assert pods.cgroup("legacy").cpus == {8, 9}
    assert pods.cgroup("heavy").cpus == {4, 5}
    assert pods.memory_by_zone("heavy", "memory.numa_stat", "anon")[1] >= 64 << 20
    cluster.numapin("doctor", node.NAME)
