"""Each request of a claim has CPUs and a CDI device of its own."""

import json
import shutil
from dataclasses import replace

import pytest

from numapin.config.file import ConfigFile
from numapin.control.snapshot import NodeSnapshot, take_snapshot
from numapin.dra.cdi import recover_claims
from numapin.dra.claims import EXTENDED_RESOURCE_CLAIM
from numapin.dra.health import device_faults
from numapin.errors import InputError
from numapin.host.kubelet import KubeletSettings
from numapin.manager.isolation import wanted_partitions
from numapin.model.ledger import Ledger
from numapin.model.workloads import NO_QUOTA
from numapin.placement.devices import ANY_DRIVER, DRIVER
from numapin.simulation.node import SimulatedNode
from numapin.topology.cpuset import format_cpulist, parse_cpulist
from numapin.topology.example import synthetic, two_socket
from tests.support.builders import CONFINED
from tests.support.claim_node import ClaimNode
from tests.support.kubelet import ClaimFailed, allocated_claim, device_ids
from tests.support.shared import CHECKOUT

RELEASED_CDI = CHECKOUT / "tests/data/release-0.1.0/cdi"
SHARED = {"sharedCPUs": True}


@pytest.fixture
def node(tmp_path):
    return ClaimNode(tmp_path, **CONFINED)


@pytest.fixture
def claim():
    return allocated_claim("db", {"a:numa-0": 2, "b:numa-1": 4})


def extended(devices, **details):
    claim = allocated_claim("pod-extended-resources", devices, **details)
    claim["metadata"]["annotations"] = {EXTENDED_RESOURCE_CLAIM: "true"}
    return claim


def unplug(node, cpus):
    whole = two_socket()
    node.manager.machine_changed(replace(whole, online=whole.online & ~parse_cpulist(cpus)).layout())
    node.deliver()


def test_a_container_runs_on_the_requests_that_it_names_also_after_a_restart(node, claim):
    users = [node.run_on(claim, request) for request in ("a", "b", None)]
    expected = [("1,9", "0"), ("4-5,12-13", "1"), ("1,4-5,9,12-13", "0-1")]
    assert [(each.cpus, each.mems) for each in users] == expected
    node.restart(lose_store=True)
    assert [(each.cpus, each.mems) for each in users] == expected


def test_the_containers_of_two_requests_each_get_a_partition(node, claim):
    users = [node.run_on(claim, request) for request in "ab"]
    wanted, _ = wanted_partitions(node.manager.node, "")
    assert [(wanted[each.id].cpus, wanted[each.id].cause) for each in users] == [
        (each.cgroup.cpus, "") for each in users
    ]


def test_what_one_container_can_read_opens_no_other_request(node, claim):
    (token,) = node.tokens(device_ids(node.prepare(claim), "a"))
    (grant,) = node.manager.ledger.claims.values()
    assert token != grant.token
    guesses = (f"{token}b", f"{token}_1", "b", grant.uid, f"{grant.uid}_b", "")
    assert node.burstable(claim_tokens=(token, *guesses)).cpus == "1,9"
    assert node.burstable(claim_tokens=guesses).cpus == "2-3,6-7,10-11,14-15"
    assert node.burstable(claim_tokens=(token,), namespace="other").cpus == "2-3,6-7,10-11,14-15"


def test_the_kubelets_old_ids_resolve_after_a_reboot_that_lost_the_store(tmp_path, claim):
    before = ClaimNode(tmp_path).prepare(claim)
    shutil.rmtree(tmp_path)
    node = ClaimNode(tmp_path)
    assert node.prepare(claim) == before
    assert node.burstable(claim_tokens=node.tokens(device_ids(before, "b"))).cpus == "4-5,12-13"


def test_a_claim_that_the_first_release_prepared_keeps_its_id_and_its_variable(tmp_path):
    node = ClaimNode(tmp_path, synthetic(2, 1, 16, 2))
    shutil.copytree(RELEASED_CDI, node.runtime_view.paths.cdi_dir)
    released = node.runtime_view.cdi_devices()
    node.store.ledger = Ledger().changed(add=recover_claims(RELEASED_CDI))
    node.restart()
    node.cdi.match(node.manager.ledger.claims)
    claim = allocated_claim("plain", {"numa-1": 4})
    claim["metadata"]["uid"] = "e565c4ce-4299-4901-90c2-322e851baae9"
    assert device_ids(node.prepare(claim)) == {f"cpu.numapin.dev/claim={claim['metadata']['uid']}-1c0dbb05"}
    assert node.runtime_view.cdi_devices() == released
    assert node.run_on(claim, "cpus").cpus == "18-19,50-51"


def test_a_claim_is_in_use_while_a_container_runs_on_any_of_its_requests(node, claim):
    user = node.run_on(claim, "b")
    node.documents.clear()
    node.free_leaked()
    assert node.manager.ledger.claims
    node.delete(user)
    node.free_leaked()
    assert not node.manager.ledger.claims


def test_a_snapshot_replays_each_container_on_its_request(node, claim):
    users = [node.run_on(claim, request) for request in ("a", "b", None)]
    idle = NodeSnapshot.of_idle_node("node1", two_socket(), KubeletSettings())
    saved = take_snapshot(idle, node.manager, {}, lambda _: None)
    assert not any(token in json.dumps(saved.to_json()) for each in users for token in each.container.claim_tokens)
    replayed = SimulatedNode(saved).manager.containers()
    assert [format_cpulist(entry.desired.cpus) for entry in replayed] == [each.cpus for each in users]


def test_a_replacement_for_an_offline_cpu_goes_to_the_request_that_lost_it(node):
    claim = allocated_claim("db", {"a:numa-1": 2, "b:numa-1": 2})
    first, second = node.run_on(claim, "a"), node.run_on(claim, "b")
    unplug(node, "5,13")
    assert (first.cpus, second.cpus) == ("4,12", "6,14")
    unplug(node, "")
    assert (first.cpus, second.cpus) == ("4,12", "5,13")


def test_a_request_that_has_lost_all_its_cpus_does_not_take_anothers(node):
    claim = allocated_claim("db", {"a:numa-1": 6, "b:numa-1": 2})
    first, second = node.run_on(claim, "a"), node.run_on(claim, "b")
    unplug(node, "7,15")
    assert (first.cpus, second.cpus) == ("4-6,12-14", "1-3,9-11")


def test_a_device_is_unhealthy_only_while_a_claim_lacks_cpus_of_it(node):
    def faults():
        return device_faults(node.manager.plan, node.manager.ledger, DRIVER, divisible=True)

    node.prepare(allocated_claim("db", {"numa-0": 6, "numa-1": 6}))
    unplug(node, "4,12")
    assert faults() == {"numa-0": "", "numa-1": ""}
    unplug(node, "4-5,12-13")
    assert faults() == {
        "numa-0": "",
        "numa-1": "the claimed CPUs 4-5,12-13 are no longer available, and none can replace them",
    }
    unplug(node, "")
    assert faults() == {"numa-0": "", "numa-1": ""}


@pytest.mark.parametrize(
    ("devices", "expected"),
    [
        ({"a:numa-0": 1, "b:numa-0": 1}, [1, 1]),
        ({"a:numa-0": 1, "a:numa-1": 1, "b:numa-0": 1}, [2, 1]),
        (dict.fromkeys(["a:core-4", "a:core-5", "b:core-6"]), [2, 1]),
    ],
)
def test_the_amount_of_an_extended_resource_is_cpus_of_the_containers_own(node, devices, expected):
    claim = extended(devices)
    first, second = (node.run_on(claim, request).cgroup.cpus for request in "ab")
    assert ([first.bit_count(), second.bit_count()], first & second) == (expected, 0)
    assert expected[0] == 1 or node.machine.whole_cores_in(first) == first


def test_an_extended_resource_is_rounded_up_where_the_node_requires_whole_cores(tmp_path):
    node = ClaimNode(tmp_path, wholeCores="require", dra={"extendedResource": True})
    assert node.run_on(extended(dict.fromkeys(["any-0", "any-1", "any-2"]), driver=ANY_DRIVER)).cpus == "1-2,9-10"


def test_the_extended_resource_needs_its_option(node):
    with pytest.raises(ClaimFailed, match=r"turn dra\.extendedResource on"):
        node.prepare(extended({"any-0": None}, driver=ANY_DRIVER))


def test_a_container_may_run_on_shared_cpus_beside_its_claim(node):
    claim = allocated_claim("poll", {"numa-1": 2}, SHARED)
    user = node.run_on(claim, request=None, cpu=2.5, limit=3)
    assert (user.cpus, user.mems, format_cpulist(user.container.announced_cpus)) == ("4-7,12-15", "1", "4,12")
    assert user.cgroup.quota not in (0, NO_QUOTA)
    assert node.snapshots[-1].shared_requests == 500
    assert node.burstable().cpus == "1-3,5-7,9-11,13-15"
    other = allocated_claim("other", {"numa-1": 4})
    assert (node.run_on(other).cpus, user.cpus) == ("5-6,13-14", "4,7,12,15")
    node.restart(lose_store=True)
    assert user.cpus == "4,7,12,15"
    assert node.decision(user).rule == "runs on claim default/poll, and on shared CPUs besides"
    requested = node.snapshots[-1].shared_requests
    node.delete(user)
    assert requested - node.snapshots[-1].shared_requests == 500


@pytest.mark.parametrize(("mapped", "cpu", "shared"), [(False, 2, 0), (False, 0.3, 300), (True, 2.5, 2500)])
def test_the_request_that_does_not_repeat_the_claim_counts_as_shared(tmp_path, mapped, cpu, shared):
    node = ClaimNode(tmp_path, dra={"nodeAllocatable": mapped})
    node.run_on(allocated_claim("poll", {"numa-1": 2}, SHARED), cpu=cpu)
    assert node.snapshots[-1].shared_requests == shared


def test_only_the_request_that_asks_gets_shared_cpus(node):
    claim = allocated_claim("db", {"a:numa-1": 2, "b:numa-1": 2}, SHARED)
    claim["status"]["allocation"]["devices"]["config"][0]["requests"] = ["b"]
    assert (node.run_on(claim, "a").cpus, node.run_on(claim, "b").cpus) == ("4,12", "5-7,13-15")


def test_a_wrong_value_for_shared_cpus_is_named(node):
    with pytest.raises(ClaimFailed, match='parameter sharedCPUs: "numa" is not allowed'):
        node.prepare(allocated_claim("db", {"numa-1": 2}, {"sharedCPUs": "numa"}))


def test_a_namespaces_claims_together_stay_within_its_limit(tmp_path):
    node = ClaimNode(tmp_path, dra={"namespaceLimits": {"*": 4}})
    first, second = allocated_claim("first", {"numa-1": 3}), allocated_claim("second", {"numa-0": 2})
    answer = node.prepare(first)
    with pytest.raises(ClaimFailed, match=r"asks for 2 CPUs, .* default hold 3 .* dra\.namespaceLimits allows 4"):
        node.prepare(second)
    assert node.manager.ledger.exclusive.bit_count() == 3
    node.prepare(allocated_claim("elsewhere", {"numa-1": 4}, namespace="other"))
    node.reconfigure(dra={"namespaceLimits": {"*": 2}})
    assert node.prepare(first) == answer
    node.unprepare(first)
    node.prepare(second)


@pytest.mark.parametrize(("namespace", "limit"), [("db", 6), ("team-a", 4), ("tea", 2), ("2024", 3), ("default", 0)])
def test_a_name_beats_a_pattern_and_a_longer_pattern_a_shorter(tmp_path, namespace, limit):
    limits = {"*": 0, "te*": "2000m", "team-*": 4.0, "db*": 1, "db": "6", 2024: 3}
    node = ClaimNode(tmp_path, dra={"namespaceLimits": limits})
    with pytest.raises(ClaimFailed, match=f"allows {limit} in all"):
        node.prepare(allocated_claim("c", {"numa-1": limit + 1}, namespace=namespace))


@pytest.mark.parametrize("limits", [{"Team_A": 1}, {"a": -1}, {"a": "many"}, 4])
def test_a_limit_that_cannot_work_is_refused(limits):
    with pytest.raises(InputError, match=r"dra\.namespaceLimits"):
        ConfigFile([{"dra": {"namespaceLimits": limits}}], "config.yaml")
