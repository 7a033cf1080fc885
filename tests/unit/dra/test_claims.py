import pytest

from numapin.dra.claims import read_claim
from numapin.errors import InputError, Refusal
from numapin.model.workloads import Level
from numapin.topology.cpuset import format_cpulist, parse_cpulist
from numapin.topology.example import synthetic
from tests.support.kubelet import allocated_claim
from tests.support.snapshots import PLAN, plan_of


def results(claim):
    return claim["status"]["allocation"]["devices"]["results"]


def parts(claim, plan=PLAN, held=""):
    return [(part.count, format_cpulist(part.among)) for part in read_claim(claim, plan, parse_cpulist(held)).parts]


def test_each_zone_gives_what_the_scheduler_booked_on_it():
    claim = allocated_claim("c", {"numa-0": "2000m", "numa-1": 3})
    assert parts(claim) == [(2, "1-3,9-11"), (3, "4-7,12-15")]
    assert read_claim(claim, PLAN).devices == {"numa-0": 2, "numa-1": 3}


def test_a_zone_allocated_without_an_amount_is_taken_whole():
    assert parts(allocated_claim("c", {"numa-1": None})) == [(8, "4-7,12-15")]


def test_cores_count_together_node_by_node():
    claim = allocated_claim("c", dict.fromkeys(["core-1", "core-4", "core-2"]))
    assert parts(claim) == [(4, "1-2,9-10"), (2, "4,12")]


def test_a_core_that_a_plain_pod_got_first_is_replaced_by_one_just_like_it():
    claim = allocated_claim("c", dict.fromkeys(["core-4", "core-5"]))
    assert parts(claim, held="4,14") == [(4, "5,7,13,15")]
    assert parts(claim, plan_of(synthetic(2, 1, 4, 2, cores_per_cache=2)), held="4") == [(4, "4-5,12-13")]


def test_admin_access_and_other_drivers_reserve_nothing():
    claim = allocated_claim("c", {"numa-0": 2, "numa-1": 2})
    results(claim)[0]["adminAccess"] = True
    results(claim)[1]["driver"] = "gpu.example.com"
    assert parts(claim) == []


def test_claims_for_the_compatible_driver_are_read_only_with_the_option():
    claim = allocated_claim("c", {"cpudevnuma001": 4}, driver="dra.cpu")
    assert parts(claim, plan_of(dra={"draCPUCompatibility": True})) == [(4, "4-7,12-15")]
    assert parts(claim) == []


def test_parameters_apply_to_their_requests_and_subrequests_only():
    claim = allocated_claim("c", {"numa-0": 2, "numa-1": 2}, {"wholeCores": "require"})
    results(claim)[1]["request"] = "poll/small"
    config = claim["status"]["allocation"]["devices"]["config"]
    config[0]["requests"] = ["poll"]
    config.append({"source": "FromClaim", "opaque": {"driver": "gpu.example.com", "parameters": {"mode": "x"}}})
    wishes = {part.request: part.constraints.whole_cores for part in read_claim(claim, PLAN).parts}
    assert wishes == {"cpus": Level.PREFER, "poll": Level.REQUIRE}


@pytest.mark.parametrize(
    ("claim", "error", "message"),
    [
        (allocated_claim("c", {"numa-0": "1500m"}), InputError, "asks for 1500m CPUs"),
        (allocated_claim("c", {"numa-0": 0}), InputError, "asks for 0 CPUs"),
        (allocated_claim("c", {"numa-7": 1}), Refusal, 'no longer offers device "numa-7"'),
        (allocated_claim("c", {"numa-0": 2}, {"wholecores": "require"}), InputError, 'request "cpus".*"wholeCores"'),
    ],
)
def test_a_claim_that_cannot_be_read_says_why(claim, error, message):
    with pytest.raises(error, match=message):
        read_claim(claim, PLAN)
