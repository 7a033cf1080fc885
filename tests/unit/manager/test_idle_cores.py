"""Small containers get idle cores while the machine has many, and are packed once it has few."""

from numapin.topology.example import synthetic
from tests.support.builders import CONFINED, Node


def test_single_cpus_take_idle_cores_until_half_are_used():
    node = Node()
    assert [node.guaranteed(1).cpus for _ in range(6)] == ["1", "2", "3", "4", "9", "10"]


def test_the_core_of_the_systems_cpu_is_not_the_first_choice():
    assert Node(reservedCPUs="0").guaranteed(1).cpus == "1"


def test_an_idle_core_is_no_reason_to_leave_a_device():
    node = Node()
    near = [node.guaranteed(1, has_devices=True, device_nodes=1).cpus for _ in range(4)]
    assert near == ["1", "2", "3", "9"]


def test_mixed_containers_do_not_crowd_one_numa_node():
    node = Node(synthetic(2, 2, 2, 2), **CONFINED)
    first, second = node.guaranteed(1.5), node.guaranteed(1.5)
    assert not first.cgroup.cpus & second.cgroup.cpus
