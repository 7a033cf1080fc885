import pytest

from numapin.errors import Refusal, StoreError
from numapin.model.workloads import ClaimUse, Level
from numapin.topology.cpuset import format_cpulist, parse_cpulist
from numapin.topology.example import synthetic
from tests.support.builders import CONFINED, Node, demand, pod_object, spec


def test_allocating_and_releasing_a_claim_each_refresh_once():
    node = Node()
    node.snapshots.clear()
    claim = node.claim("a", {1: 2})
    assert [snapshot.ledger.exclusive for snapshot in node.snapshots] == [claim.cpus]
    node.release(claim)
    assert [snapshot.ledger.exclusive for snapshot in node.snapshots] == [claim.cpus, 0]
    assert node.snapshots[1].version == node.snapshots[0].version + 1


def test_a_failing_refresh_fails_neither_and_is_retried(caplog):
    node = Node()
    node.snapshots.publish = lambda snapshot: 1 / 0
    kept = node.claim("kept", {0: 2})
    node.release(node.claim("released", {1: 2}))
    assert list(node.store.ledger.claims) == [kept.uid]
    assert "cannot queue the node's reports" in caplog.text
    del node.snapshots.publish
    node.manager.tick()
    assert node.snapshots[-1].ledger.exclusive == kept.cpus


def test_a_release_asks_for_a_reply_to_carry_the_updates():
    node = Node()
    shared, claim = node.burstable(), node.claim("a", {1: 2})
    node.manager.claim_released(claim.uid)
    assert node.snapshots[-1].pending == (shared.id,)
    assert [(name, format_cpulist(pinning.cpus)) for name, pinning in node.manager.take_updates()] == [
        (shared.id, "1-7,9-15")
    ]


def test_a_container_runs_on_the_union_of_its_claims_and_earns_no_second_grant():
    node = Node()
    first, second = node.claim("a", {0: 2}), node.claim("b", {1: 2})
    running = node.guaranteed(4, claim_tokens=(first.token, second.token))
    assert (running.cpus, running.mems) == ("1,4,9,12", "0-1")
    assert node.manager.ledger.exclusive == running.cgroup.cpus
    assert node.snapshots[-1].shared_requests == 0


def test_pods_share_a_claim_and_it_outlives_them():
    node = Node(**CONFINED)
    claim = node.claim("a", {1: 2})
    users = [node.burstable(claim_tokens=(claim.token,)) for _ in range(2)]
    assert [(each.cpus, each.mems) for each in users] == [("4,12", "1")] * 2
    for each in users:
        node.delete(each)
    node.restart()
    assert node.claim("a", {1: 2}) == claim


def test_a_released_claims_user_is_not_granted_the_shared_cpus_that_another_user_falls_back_on():
    node = Node()
    claim = node.claim("a", {1: 2})
    large = node.guaranteed(12, claim_tokens=(claim.token,))
    small = node.burstable(3, claim_tokens=(claim.token,))

    node.release(claim)

    assert (node.pool(large), node.pool(small)) == ("shared", "shared")


def test_a_forged_token_or_one_from_another_namespace_gets_nothing():
    node = Node()
    claim = node.claim("a", {1: 2})
    assert node.burstable(claim_tokens=("4-7",)).cpus == "1-3,5-7,9-11,13-15"
    assert node.burstable(claim_tokens=(claim.token,), namespace="other").cpus == "1-3,5-7,9-11,13-15"


def test_a_claim_that_does_not_reach_its_container_means_cdi_is_off():
    node = Node()
    node.claim("a", {1: 2})
    pod = node.pod("app", cpu=4)
    uses = {"main": ClaimUse("a"), "gpu": ClaimUse("a", "gpus")}
    node.manager.pod_changed(pod_object(pod, **{name: spec(2, claims=(use,)) for name, use in uses.items()}))
    with pytest.raises(Refusal, match="CDI is off in the runtime"):
        node.create(pod, "main", demand(2))
    node.manager.runtime_connected("cri-o")
    with pytest.raises(Refusal, match="cdi_spec_dirs of CRI-O's configuration"):
        node.create(pod, "main", demand(2))
    assert node.create(pod, "gpu", demand(2)).cpus == "1,9"


def test_the_loser_of_a_race_is_told_who_is_in_the_way():
    node = Node()
    first = node.claim("first", {1: 8})
    with pytest.raises(Refusal, match=r"device numa-1: asked for 2.*claim default/first holds 4-7,12-15"):
        node.claim("second", {0: 2, 1: 2})
    assert node.manager.ledger.exclusive == first.cpus


def test_a_release_that_cannot_be_stored_fails_so_that_the_kubelet_asks_again():
    node = Node()
    claim = node.claim("a", {1: 2})
    node.store.failing = True
    with pytest.raises(StoreError):
        node.release(claim)
    assert node.manager.ledger.exclusive == claim.cpus


def test_guarantees_and_shapes_as_parameters():
    node = Node()
    with pytest.raises(Refusal, match="as whole cores"):
        node.claim("odd", {0: 3}, whole_cores=Level.REQUIRE)
    with pytest.raises(Refusal, match="one NUMA node is required"):
        node.claim("wide", {0: 2, 1: 2}, single_numa_node=Level.REQUIRE)
    claim = node.claim("threads", {1: 4}, one_thread_per_core=True)
    assert (format_cpulist(claim.cpus), node.burstable(claim_tokens=(claim.token,)).cpus) == ("4-5,12-13", "4-5")


def test_isolated_cpus_are_claimed_only_from_listed_namespaces():
    node = Node(synthetic(2, 1, 4, 2, isolated=parse_cpulist("7,15")), isolatedNamespaces=["dpdk"])
    with pytest.raises(Refusal, match="isolatedNamespaces"):
        node.claim("a", {1: 2}, isolated=True)
    assert format_cpulist(node.claim("a", {1: 2}, "dpdk", isolated=True).cpus) == "7,15"


def test_annotations_judge_a_claim_although_they_cannot_steer_it():
    node = Node()
    tokens = (node.claim("a", {0: 1, 1: 1}).token,)
    with pytest.raises(Refusal, match="have CPUs 1,4, but it requires whole cores, one NUMA node; ask for that"):
        node.burstable(annotations={"whole-cores": "require", "single-numa-node": "require"}, claim_tokens=tokens)
    running = node.burstable(annotations={"zones": "1"}, claim_tokens=tokens)
    node.restart()
    assert node.decision(running).unmet[-1].endswith("asks for NUMA node 1")
