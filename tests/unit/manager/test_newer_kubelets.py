"""Restarting all of a pod's containers, pod-level resizes, and the restart that follows a refused resize."""

import pytest

from numapin.errors import Refusal
from numapin.kube.pods import read_pod
from numapin.model.workloads import Qos, Role
from tests.support.builders import Node, demand, pod_object, spec


def start_in_order(node, pod, containers):
    """As the kubelet does. Gives the containers that go on running."""
    running = {}
    for name, each in containers.items():
        running[name] = node.create(pod, name, each.resources)
        if each.role is Role.INIT:
            node.stop(running.pop(name))
    return running


@pytest.mark.parametrize("has_pod_object", [True, False])
@pytest.mark.parametrize(
    ("others", "size", "containers"),
    [
        (0, 8, {"init": spec(8, role=Role.INIT), "app": spec(8)}),
        (12, 2, {"init": spec(2, role=Role.INIT), "app": spec(2)}),
        (6, 8, {"init": spec(8, role=Role.INIT), "side": spec(2, role=Role.SIDECAR), "a": spec(2), "b": spec(4)}),
    ],
)
def test_a_pod_that_starts_over_needs_no_more_cpus_than_it_requests(others, size, containers, has_pod_object):
    node = Node(reservedCPUs="0,8")
    if others:
        node.guaranteed(others)
    pod = node.pod("p", cpu=size)
    if has_pod_object:
        node.manager.pod_changed(pod_object(pod, **containers))
    for _ in range(3):
        running = start_in_order(node, pod, containers)
        assert [each.cgroup.cpus.bit_count() * 1000 for each in running.values()] == [
            containers[name].resources.cpu_request for name in running
        ]
        assert node.manager.ledger.exclusive.bit_count() == others + size
        for each in running.values():
            node.stop(each)


def test_a_stopped_sidecar_keeps_its_cpus_from_the_init_container_after_it():
    node = Node()
    pod = node.pod("p", cpu=4)
    node.manager.pod_changed(
        pod_object(pod, side=spec(2, role=Role.SIDECAR), init=spec(2, role=Role.INIT), app=spec(2))
    )
    node.stop(side := node.create(pod, "side", demand(2)))
    assert not node.create(pod, "init", demand(2)).cgroup.cpus & side.cgroup.cpus
    assert node.create(pod, "side", demand(2)).cpus == side.cpus


def test_after_a_refused_resize_the_restart_goes_to_the_numa_node_that_has_room():
    node = Node(singleNUMANode="require")
    db = node.guaranteed(2)
    with pytest.raises(Refusal):
        node.resize(db, 8)
    node.stop(db)
    assert node.create(db.sandbox, "main", demand(8)).cpus == "4-7,12-15"
    assert node.manager.ledger.exclusive.bit_count() == 8


def test_a_restart_with_more_memory_goes_to_the_numa_node_that_has_it():
    node = Node(singleNUMANode="require")
    most = node.machine.node[0].memory * 3 // 4
    db, other = node.guaranteed(2), node.guaranteed(2, memory=most)
    assert db.mems == other.mems == "0"
    with pytest.raises(Refusal):
        node.resize(db, 2, memory=most)
    node.stop(db)
    assert node.create(db.sandbox, "main", demand(2, memory=most)).mems == "1"


@pytest.mark.parametrize(("size", "cpus"), [(4, "1-2,9-10"), (8, "4-7,12-15")])
def test_a_larger_restart_keeps_its_cpus_unless_that_splits_it(size, cpus):
    node = Node()
    node.stop(db := node.guaranteed(2))
    assert db.cpus == "1,9"
    assert node.create(db.sandbox, "main", demand(size)).cpus == cpus


def test_a_restart_that_fits_nowhere_keeps_its_cpus_for_when_the_resize_is_reverted():
    node = Node(wholeCores="require")
    node.stop(db := node.guaranteed(2))
    node.stop(too_large := node.create(db.sandbox, "main", demand(3)))
    assert too_large.cpus == db.cpus
    assert node.create(db.sandbox, "main", demand(2)).cpus == db.cpus


def test_a_resized_pod_level_request_is_taken_from_the_pod_object():
    node = Node(reservedCPUs="0,8")
    pod = node.pod("p", qos=Qos.BURSTABLE, cpu=6)

    def resize_pod(cpus):
        node.manager.pod_changed(pod_object(pod, own_resources=demand(cpus, limit=0), a=spec(), b=spec()))

    resize_pod(6)
    for name in "ab":
        node.create(pod, name, demand(6, limit=0))
    resize_pod(1)
    node.delete(node.guaranteed(12))
    resize_pod(4)
    with pytest.raises(Refusal, match="shared"):
        node.guaranteed(12)
    assert node.guaranteed(10).cgroup.cpus.bit_count() == 10


@pytest.mark.parametrize(
    ("desired", "conditions", "counted"),
    [("8", [{"type": "PodResizePending"}], 2000), ("8", [], 8000), ("1", [{"type": "PodResizePending"}], 1000)],
)
def test_a_pod_level_request_does_not_grow_while_its_resize_is_pending(desired, conditions, counted):
    document = {
        "spec": {"containers": [{"name": "app"}], "resources": {"requests": {"cpu": desired}}},
        "status": {"conditions": conditions, "resources": {"requests": {"cpu": "2"}}},
    }
    assert read_pod(document).request("cpu") == counted


def test_a_restart_at_the_same_size_keeps_its_cpus_although_its_memory_was_never_booked_whole():
    node = Node(singleNUMANode="require")
    db = node.unseen(2, cpus=1 << 4 | 1 << 12)
    db.container = db.container._replace(resources=demand(2, memory=3 * node.machine.node[0].memory))
    node.restart()
    node.stop(db)
    assert node.create(db.sandbox, "main", db.container.resources).cpus == "4,12"
