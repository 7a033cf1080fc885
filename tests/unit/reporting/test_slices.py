import pytest

from numapin.topology.example import synthetic
from tests.support.api_model import SLICE, Fault, ModelReporting
from tests.support.snapshots import claimed, plain, plan_of, snapshot


def pools(reporting):
    return [stored["spec"]["pool"] for stored in reporting.api.objects[SLICE].values()]


def show(reporting, *grants, **details):
    reporting.publish(snapshot(*grants, **details))
    reporting.settle()


def test_a_numa_node_is_a_device_that_other_drivers_can_match():
    show(reporting := ModelReporting())
    device = reporting.devices()["numa-1"]
    assert device["attributes"]["resource.kubernetes.io/numaNode"] == {"int": 1}
    assert (device["allowMultipleAllocations"], device["capacity"]["cpu"]["value"]) == (True, "8")


@pytest.mark.parametrize(("version", "order"), [("v1.34.3", ["numa-1", "numa-0"]), ("v1.35.0", ["numa-0", "numa-1"])])
def test_the_roomiest_device_comes_first_only_for_the_scheduler_that_needs_it(version, order):
    reporting = ModelReporting()
    reporting.api.version = version
    show(reporting)
    assert list(reporting.devices()) == order
    show(reporting, claimed("c", "4-7", "numa-1"))
    assert list(reporting.devices()) == ["numa-0", "numa-1"]


def test_cores_are_offered_where_the_server_drops_consumable_capacity():
    show(reporting := ModelReporting(consumable_capacity=False))
    assert list(reporting.devices()) == [f"core-{cpu}" for cpu in range(1, 8)]
    assert len([write for write in reporting.api.applied if write.kind == SLICE]) == 1


def test_the_kind_of_device_follows_the_server():
    show(reporting := ModelReporting())
    reporting.api.consumable_capacity = False
    show(reporting, plain("a", "1,9"))
    assert "core-2" in reporting.devices()
    reporting.api.consumable_capacity = True
    reporting.api.disturb(SLICE)
    reporting.settle()
    assert list(reporting.devices()) == ["numa-0", "numa-1"]


def test_a_large_pool_spans_slices_of_one_generation_and_shrinks_again():
    plan = plan_of(synthetic(2, 1, 65, 2), reservedCPUs="0")
    show(reporting := ModelReporting(consumable_capacity=False), plan=plan)
    assert len(reporting.devices()) == 129
    assert pools(reporting) == [{"name": "node1", "generation": 1, "resourceSliceCount": 2}] * 2
    show(reporting, plain("a", "1"), plan=plan)
    assert pools(reporting) == [{"name": "node1", "generation": 2, "resourceSliceCount": 1}]


def test_a_leftover_slice_cannot_hide_the_new_one():
    reporting = ModelReporting()
    spec = {"driver": "cpu.numapin.dev", "pool": {"generation": 41}, "devices": []}
    reporting.api.create(SLICE, {"metadata": {"name": "leftover"}, "spec": spec})
    show(reporting)
    assert [pool["generation"] for pool in pools(reporting)] == [42]


def test_the_compatible_pool_comes_and_goes_with_its_option():
    show(reporting := ModelReporting(), plan=plan_of(dra={"draCPUCompatibility": True}))
    assert reporting.devices()["cpudevnuma001"]["capacity"] == {"dra.cpu/cpu": {"value": "8"}}
    show(reporting)
    assert list(reporting.devices()) == ["numa-0", "numa-1"]


def test_a_pool_whose_writes_are_refused_does_not_rewrite_the_other():
    show(reporting := ModelReporting())
    reporting.publish(snapshot(plan=plan_of(dra={"draCPUCompatibility": True})))
    reporting.api.faults = [Fault.REFUSE] * 3
    for _ in range(4):
        reporting.step(SLICE)
    assert [write.method for write in reporting.api.applied if write.kind == SLICE] == ["POST", "POST"]


def test_a_lost_delete_of_the_compatible_pool_is_fenced_when_it_is_wanted_again():
    plan = plan_of(dra={"draCPUCompatibility": True})
    show(reporting := ModelReporting(), plan=plan)
    reporting.publish(snapshot())
    reporting.api.faults = [Fault.DELAY]
    reporting.step(SLICE)
    show(reporting, plan=plan)
    assert not reporting.api.land()


@pytest.mark.parametrize(
    ("shared_requests", "value", "valid"),
    [(0, "8", {"min": "2", "step": "2"}), (11_000, "2", {"min": "2"}), (13_000, "0", None)],
)
def test_the_scheduler_rounds_to_whole_cores_where_the_node_requires_them(shared_requests, value, valid):
    show(reporting := ModelReporting(), plan=plan_of(wholeCores="require"), shared_requests=shared_requests)
    capacity = reporting.devices()["numa-1"]["capacity"]["cpu"]
    policy = capacity["requestPolicy"]
    assert (capacity["value"], policy["default"], policy.get("validRange")) == (value, "2", valid)


def test_dra_driver_cpus_own_slice_stays_until_its_name_is_taken_over():
    reporting = ModelReporting()
    spec = {"driver": "dra.cpu", "pool": {"generation": 7}, "devices": []}
    reporting.api.create(SLICE, {"metadata": {"name": "theirs"}, "spec": spec})
    show(reporting)
    assert "theirs" in reporting.api.objects[SLICE]
    show(reporting, plan=plan_of(dra={"draCPUCompatibility": True}))
    assert "theirs" not in reporting.api.objects[SLICE]


def test_the_node_allocatable_mapping_is_sent_in_both_spellings():
    plan = plan_of(dra={"nodeAllocatable": True})
    show(zones := ModelReporting(), plan=plan)
    show(cores := ModelReporting(consumable_capacity=False), plan=plan)
    zone, core = zones.devices()["numa-0"], cores.devices()["core-1"]
    assert zone["nodeAllocatableResourceMappings"] == {"cpu": {"capacityKey": "cpu"}}
    assert zone["nodeAllocatableResources"] == {"cpu": {"mapping": {"capacityKey": "cpu", "capacityMultiplier": "1"}}}
    assert core["nodeAllocatableResourceMappings"] == {"cpu": {"allocationMultiplier": "2"}}
    assert core["nodeAllocatableResources"] == {"cpu": {"mapping": {"deviceMultiplier": "2"}}}


def test_the_longest_node_name_still_gives_a_valid_slice_name():
    show(reporting := ModelReporting("n" * 253))
    (name,) = reporting.api.objects[SLICE]
    assert len(name) <= 253
