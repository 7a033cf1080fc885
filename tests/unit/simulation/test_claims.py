import json

import pytest

from tests.support.cli import run, run_json
from tests.support.manifests import NUMA_NODE, ask, claim, container, placed, pod, user
from tests.support.shared import CHECKOUT


def outcome(*asks, **devices):
    return placed(claim("c", *asks, **devices), user("p", "c"))["p/main"]


def test_each_replica_gets_its_own_claim_from_a_template():
    rows = run_json("simulate", "--example-machine", CHECKOUT / "examples/claim.yaml")["containers"]
    assert [row["cpus"] for row in rows] == ["1,9", "2,10"]


@pytest.mark.parametrize(
    "where",
    [
        f"{NUMA_NODE} == 1",
        f"{NUMA_NODE} in [1, 3]",
        f"!({NUMA_NODE} < 1) && device.driver.endsWith('numapin.dev')",
        "device.attributes['cpu.numapin.dev'].socket != 0",
        "has(device.attributes['dra.net'].numaNode) && device.attributes['dra.net']['numaNode'] > 0",
        "device.capacity['cpu.numapin.dev'].cpu.compareTo(quantity('8')) >= 0",
        "device.capacity['cpu.numapin.dev'].cpu.isGreaterThan(quantity('6500m'))",
    ],
)
def test_selectors_choose_the_numa_node(where):
    assert outcome(ask(2, where)) == "4,12"


@pytest.mark.parametrize(
    ("asked", "message"),
    [
        (ask(2, f"{NUMA_NODE} == 7"), "matches no device of the class cpu.numapin.dev"),
        (ask(2, f"{NUMA_NODE} =="), "is not valid CEL"),
        (ask(2, NUMA_NODE), "gives neither true nor false"),
        (
            ask(2, "device.attributes['cpu.numapin.dev'].numa == 1"),
            "fails on numa-0: no such member in mapping: 'numa'",
        ),
        (ask(2, "quantity('two') > 1"), "fails on numa-0"),
        (ask(2, "(" * 2000 + "true" + ")" * 2000), "fails on numa-0"),
        (ask(10), "needs 10 CPUs of one device, but numa-0 has 6 free, numa-1 has 8 free"),
        (ask(2, device_class="isolated-cpu.numapin.dev"), "matches no device"),
        (ask(2, device_class="cpu.numapin.io"), 'did you mean "cpu.numapin.dev"?'),
        (ask(2, device_class="dra.cpu"), "needs `dra.draCPUCompatibility: true`"),
        (ask(capacity={"requests": {"cpus": 2}}), 'has no capacity "cpus"; ask for "cpu"'),
    ],
    ids=lambda value: value[:30] if isinstance(value, str) else "",
)
def test_a_claim_that_cannot_be_allocated_says_why(asked, message):
    assert message in outcome(asked)


def test_amounts_default_to_one_and_round_up():
    assert (outcome(ask()), outcome(ask("1500m"))) == ("1", "1,9")


def test_amounts_round_up_to_cores_where_the_node_requires_whole_ones(tmp_path):
    (tmp_path / "config.yaml").write_text("wholeCores: require")
    options = ("--example-machine", "--config", tmp_path / "config.yaml")
    assert placed(claim("c", ask(3)), user("p", "c"), options=options) == {"p/main": "1-2,9-10"}


def test_claims_and_plain_pods_draw_on_the_same_cpus():
    first_zone = f"{NUMA_NODE} == 0"
    claims = [claim(name, ask(2, first_zone)) for name in "ab"]
    result = placed(*claims, pod("plain", container(cpu=4)), user("a", "a"), user("b", "b"))
    assert (result["plain/main"], result["a/main"]) == ("1-2,9-10", "3,11")
    assert result["b/main"].endswith("numa-0 has 0 free")


def test_pods_share_a_claim():
    assert placed(claim("c", ask(2)), user("a", "c"), user("b", "c")) == {"a/main": "1,9", "b/main": "1,9"}


def test_counts_alternatives_and_constraints():
    attribute = "resource.kubernetes.io/numaNode"
    assert outcome(ask(2, count=2)) == outcome(ask(2, allocationMode="All")) == "1,4,9,12"
    assert outcome([ask(12, name="large"), ask(2, name="small")]) == "1,9"
    assert outcome(ask(2), ask(2), constraints=[{"distinctAttribute": attribute}]) == "1,4,9,12"
    assert outcome(ask(4), ask(4), constraints=[{"matchAttribute": attribute}]) == "4-7,12-15"
    assert "cannot all be met" in outcome(ask(6), ask(6), constraints=[{"matchAttribute": attribute}])


def test_a_search_without_end_is_given_up():
    assert "simplify the claim" in outcome(*[[ask(1, name=name) for name in "abcd"]] * 15)


def test_a_pod_whose_second_claim_fails_gives_back_the_first():
    result = placed(claim("a", ask(2)), claim("b", ask(99)), user("p", "a", "b"), pod("rest"))
    assert result["rest/main"] == "1-7,9-15"


def test_other_drivers_devices_are_taken_for_granted():
    gpu = ask(device_class="gpu.example.com")
    assert (outcome(gpu), outcome(gpu, ask(2))) == ("1-7,9-15", "1,9")


def test_admin_access_takes_nothing():
    assert outcome(ask(2, adminAccess=True)) == "1-7,9-15"


def test_a_class_from_the_manifests_brings_its_selectors_and_parameters():
    spec = {
        "selectors": [{"cel": {"expression": f'device.driver == "cpu.numapin.dev" && {NUMA_NODE} == 1'}}],
        "config": [{"opaque": {"driver": "cpu.numapin.dev", "parameters": {"oneThreadPerCore": True}}}],
    }
    quiet = {"kind": "DeviceClass", "metadata": {"name": "quiet"}, "spec": spec}
    assert placed(quiet, claim("c", ask(4, device_class="quiet")), user("p", "c")) == {"p/main": "4-5"}


def test_a_claim_written_for_dra_driver_cpu(tmp_path):
    (tmp_path / "config.yaml").write_text("dra: {draCPUCompatibility: true}")
    flat = {"name": "cpus", "deviceClassName": "dra.cpu", "capacity": {"requests": {"dra.cpu/cpu": "2"}}}
    options = ("--example-machine", "--config", tmp_path / "config.yaml")
    assert placed(claim("c", requests=[flat]), user("p", "c"), options=options) == {"p/main": "1,9"}


def test_a_missing_claim_is_named():
    assert 'no ResourceClaim "c" in the namespace default' in placed(user("p", "c"))["p/main"]


def test_a_claim_without_a_pod_is_allocated_with_a_warning():
    result = run("simulate", "--example-machine", "-", stdin=json.dumps(claim("c", ask(2))))
    assert "no pod uses the claim default/c" in result.stderr
    assert "A - claim 1,9 - claim default/c" in " ".join(result.stdout.split())
