import pytest

from numapin.placement.capacity import EXCLUSIVE_CPUS, ISOLATED_CPUS, device_capacities, extended_resources
from numapin.placement.devices import COMPATIBLE_DRIVER, DRIVER, devices
from numapin.topology.cpuset import parse_cpulist
from numapin.topology.example import synthetic
from tests.support.snapshots import claimed, plain, plan_of, pod_object, snapshot

WITH_ISOLATED = plan_of(synthetic(2, 1, 4, 2, isolated=parse_cpulist("6-7,14-15")))


def extended(*grants, **details):
    state = snapshot(*grants, **details)
    return extended_resources(state.plan, state.ledger, state.pods.values(), state.shared_requests)


def capacities(*grants, driver=DRIVER, divisible=True, **details):
    state = snapshot(*grants, **details)
    offered = devices(state.plan, driver, divisible=divisible)
    figures = device_capacities(state.plan, state.ledger, state.shared_requests, offered)
    return {device.name: amount for device, amount in figures.items()}


def asking(name, count, **details):
    return pod_object(name, {EXCLUSIVE_CPUS: count}, **details)


@pytest.mark.parametrize(
    ("grants", "pods", "expected"),
    [
        pytest.param([], [], 14, id="idle"),
        pytest.param([plain("a", "4-7")], [], 10, id="held without a request"),
        pytest.param([plain("a", "4-7")], [asking("a", 4)], 14, id="the scheduler subtracts a request itself"),
        pytest.param([plain("a", "4-7")], [asking("a", 1)], 11, id="held beyond the request"),
        pytest.param([plain("a", "4-7")], [asking("b", 4)], 10, id="another pod's request"),
        pytest.param([plain("a", "4-7")], [asking("a", 4, phase="Succeeded")], 10, id="a finished pod's request"),
        pytest.param([claimed("c", "4-5", "numa-1")], [], 12, id="an unused claim"),
        pytest.param([claimed("c", "4-5", "numa-1")], [asking("a", 2, claim="c")], 14, id="a claim and a request"),
        pytest.param(
            [claimed("c", "4-5", "numa-1")],
            [asking("a", 2, claim="c"), asking("b", 2, claim="c")],
            14,
            id="a shared claim counts once",
        ),
        pytest.param([plain("a", "1-7,9-13")], [asking("b", 6)], 6, id="never below the requests"),
    ],
)
def test_exclusive_cpus(grants, pods, expected):
    assert extended(*grants, pods=pods) == {EXCLUSIVE_CPUS: expected}


def test_isolated_cpus_are_a_pool_of_their_own():
    assert extended(plain("a", "6,14"), plan=WITH_ISOLATED) == {EXCLUSIVE_CPUS: 10, ISOLATED_CPUS: 2}
    assert capacities(plain("a", "6,14"), plan=WITH_ISOLATED) == {"numa-0": 6, "numa-1": 4, "numa-1-isolated": 2}


def test_a_device_loses_plain_grants_but_not_its_own_claims():
    assert capacities(plain("a", "1,9"), claimed("c", "4-7", "numa-1")) == {"numa-0": 4, "numa-1": 8}


def test_a_claim_through_one_driver_is_missing_from_the_other():
    claim = claimed("c", "4-5", "cpudevnuma001")
    assert capacities(claim)["numa-1"] == 6
    assert capacities(claim, driver=COMPATIBLE_DRIVER)["cpudevnuma001"] == 8


def test_a_further_claim_leaves_shared_containers_what_they_request():
    assert capacities(claimed("c", "4-5", "numa-1"), shared_requests=8100) == {"numa-0": 3, "numa-1": 5}
    assert capacities(shared_requests=99_000) == {"numa-0": 0, "numa-1": 0}


def test_split_cores_are_not_offered_where_whole_ones_are_required():
    assert capacities(plain("a", "4,5"), plan=plan_of(wholeCores="require"))["numa-1"] == 4


def test_a_core_is_listed_while_it_is_free_or_booked_by_the_scheduler():
    grants = plain("a", "1"), claimed("c", "4,12", "core-4"), claimed("older", "5,13", "numa-1")
    assert capacities(*grants, divisible=False) == dict.fromkeys(["core-2", "core-3", "core-4", "core-6", "core-7"], 2)


def test_cores_are_withheld_for_shared_containers():
    assert list(capacities(divisible=False, shared_requests=11_000)) == ["core-1", "core-4"]


def test_a_core_with_a_reserved_sibling_is_not_a_device():
    assert "core-0" not in capacities(plan=plan_of(reservedCPUs="0"), divisible=False)
