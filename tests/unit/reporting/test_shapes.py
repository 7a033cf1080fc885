"""The devices keep their shape, whatever is upgraded, restarted or lost."""

import pytest

from numapin.reporting.slices import SliceSubject
from numapin.reporting.writer import SnapshotQueue, Writer
from tests.support.api_model import SLICE, ModelApi
from tests.support.snapshots import claimed, plain, plan_of, snapshot

COMPATIBLE = {"draCPUCompatibility": True}
WHOLE, DIVISIBLE = ["core-1", "cpudev001"], ["numa-0", "cpudevnuma000"]


class Node:
    def __init__(self, file, consumable_capacity):
        self.file = file
        self.api = ModelApi(consumable_capacity=consumable_capacity)
        self.restart_agent()

    def restart_agent(self):
        self.queue = SnapshotQueue()
        self.writer = Writer(self.queue, SliceSubject(self.api, "node1", self.file))

    def restart_kubelet(self):
        self.api.disturb(SLICE)

    def devices(self, *grants, offering=True, shared_requests=0, **dra):
        """The names in each slice, once it is written."""
        self.queue.put(snapshot(*grants, plan=plan_of(dra=dra), offering=offering, shared_requests=shared_requests))
        self.writer.read_again()
        self.writer.step()
        return [[device["name"] for device in each["spec"]["devices"]] for each in self.api.objects[SLICE].values()]

    def shapes(self, *grants, **dra):
        """The first device of each driver."""
        return [next(iter(names), None) for names in self.devices(*grants, **COMPATIBLE, **dra)]


@pytest.fixture
def upgraded(tmp_path):
    """It has offered cores, and the cluster has gained consumable capacity since."""
    node = Node(tmp_path / "plugins/shapes.json", consumable_capacity=False)
    assert node.shapes() == WHOLE
    node.api.consumable_capacity = True
    return node


@pytest.mark.parametrize("agent", [False, True], ids=["", "agent"])
@pytest.mark.parametrize("kubelet", [False, True], ids=["", "kubelet"])
def test_no_restart_after_an_upgrade_changes_the_shape(upgraded, agent, kubelet):
    if agent:
        upgraded.restart_agent()
    if kubelet:
        upgraded.restart_kubelet()
    assert upgraded.shapes() == WHOLE


@pytest.mark.parametrize("content", [None, b"", b"\xff", b"[]", b'{"divisible": 7}', b'{"divisible": {"dra.cpu": 1}}'])
def test_without_its_file_a_node_follows_its_slices_and_writes_the_file_again(upgraded, content):
    upgraded.file.unlink() if content is None else upgraded.file.write_bytes(content)
    upgraded.restart_agent()
    assert upgraded.shapes() == WHOLE
    upgraded.restart_agent()
    upgraded.restart_kubelet()
    assert upgraded.shapes() == WHOLE


def test_without_its_slices_too_it_follows_its_claims_and_outlasts_them(upgraded):
    upgraded.file.unlink()
    upgraded.restart_agent()
    upgraded.restart_kubelet()
    assert upgraded.shapes(claimed("a", "4,12", "core-4"), claimed("b", "5", "cpudev005")) == WHOLE
    assert upgraded.shapes() == WHOLE


def test_a_file_that_cannot_be_written_costs_one_warning(tmp_path, caplog):
    (tmp_path / "plugins").touch()
    assert Node(tmp_path / "plugins/shapes.json", consumable_capacity=True).shapes() == DIVISIBLE
    assert caplog.text.count("cannot note the devices' shape") == 1


def test_the_settings_change_the_shape_and_auto_keeps_what_they_chose(upgraded):
    assert upgraded.shapes(deviceShape="numa") == ["numa-0", "cpudev001"]
    assert upgraded.shapes(deviceShape="cores", draCPUMode="grouped") == ["core-1", "cpudevnuma000"]
    assert upgraded.shapes(deviceShape="numa", draCPUMode="individual") == ["numa-0", "cpudev001"]
    upgraded.restart_agent()
    assert upgraded.shapes(claimed("old", "4,12", "core-4")) == ["numa-0", "cpudev001"]


def test_a_release_leaves_nothing_of_the_choice(upgraded):
    assert upgraded.devices(offering=False) == []
    assert not upgraded.file.exists()
    assert upgraded.shapes() == DIVISIBLE


def test_numa_nodes_that_the_cluster_cannot_divide_are_not_offered_until_it_can(tmp_path):
    node = Node(tmp_path / "shapes.json", consumable_capacity=False)
    assert node.shapes(deviceShape="numa") == [None, "cpudev001"]
    assert "dra.deviceShape: numa: turn the gate DRAConsumableCapacity on" in node.writer.subject.error
    node.api.consumable_capacity = True
    assert node.shapes(deviceShape="numa") == ["numa-0", "cpudev001"]
    assert node.writer.subject.error is None


def test_cores_that_stood_in_during_a_rollback_stay_once_they_are_claimed(tmp_path):
    node = Node(tmp_path / "shapes.json", consumable_capacity=True)
    assert node.shapes() == DIVISIBLE
    node.api.consumable_capacity = False
    node.restart_kubelet()
    assert node.shapes(claimed("a", "4,12", "core-4")) == WHOLE
    node.api.consumable_capacity = True
    assert node.shapes(claimed("a", "4,12", "core-4")) == ["core-1", "cpudevnuma000"]


def test_the_extended_resource_has_a_device_for_each_cpu_that_is_claimed_or_could_be(upgraded):
    grants = plain("pod", "4-7,12-15"), claimed("c", "1,9", "any-1", "any-9")
    *_, names = upgraded.devices(*grants, shared_requests=1500, extendedResource=True)
    assert names == ["any-0", "any-1", "any-2", "any-9"]
