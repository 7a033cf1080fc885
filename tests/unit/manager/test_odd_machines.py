"""A container can be placed on each of the machines that were collected for their oddities."""

import pytest

from numapin.host.sysfs import read_topology
from numapin.placement import published
from numapin.reporting.topology import render
from tests.support.builders import Node
from tests.support.shared import shared_path
from tests.support.snapshots import attributes_of
from tests.support.sysfs import unpack_machine

NAMES = sorted(path.name.removesuffix(".tar.xz") for path in shared_path("machines/more").glob("*.tar.xz"))


@pytest.mark.parametrize("name", NAMES)
def test_containers_get_cpus_and_memory_that_exist(name, tmp_path):
    topology = read_topology(unpack_machine(f"more/{name}", tmp_path) / "sys")
    node = Node(topology)
    shared, one = node.burstable(0.1, 1, memory=1 << 28), node.guaranteed(1, memory=1 << 28)
    count = node.manager.plan.ordinary.bit_count() - 2
    rest = node.guaranteed(count, memory=1 << 28)
    sizes = [each.cgroup.cpus.bit_count() for each in (shared, one, rest)]
    assert sizes == [1, 1, count]
    assert shared.cgroup.cpus | one.cgroup.cpus | rest.cgroup.cpus == node.manager.plan.ordinary
    with_memory = [number for number, each in (topology.numa_nodes or {}).items() if each.memory != 0] or [0]
    for each in (shared, one, rest):
        assert each.cgroup.mems
        assert not each.cgroup.mems & ~sum(1 << number for number in with_memory)
    text = attributes_of(render(node.snapshots[-1], "node1"))[published.ATTRIBUTE]
    assert published.decode(text).state.plan == node.manager.plan
