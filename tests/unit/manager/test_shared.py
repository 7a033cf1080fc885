import pytest

from numapin.errors import Refusal
from numapin.manager.ports import EventKind
from numapin.topology.example import synthetic
from tests.support.builders import CONFINED, Node, demand


@pytest.mark.parametrize(("limit", "nodes"), [(4, 1), (12, 2), (20, 4), (0, 4)])
def test_the_narrowest_pool_that_covers_the_limit(limit, nodes):
    node = Node(synthetic(2, 2, 4, 2), **CONFINED)
    assert node.machine.nodes_of(node.burstable(1, limit).cgroup.cpus).bit_count() == nodes


def test_they_are_spread_by_score_and_stay_put_across_a_restart():
    node = Node(**CONFINED)
    running = [node.burstable(1, 2) for _ in range(4)]
    before = [each.cpus for each in running]
    assert before == ["4-7,12-15", "1-3,9-11", "4-7,12-15", "1-3,9-11"]
    node.delete(running.pop(0))
    node.restart()
    assert [each.cpus for each in running] == before[1:]


def test_measured_load_steers_new_containers():
    node = Node(**CONFINED)
    node.manager.load_observed({0: (0.0, 0), 1: (7.0, 0)})
    assert node.burstable(1, 2).cpus == "1-3,9-11"


def test_a_pool_needs_room_for_the_request():
    node = Node(**CONFINED)
    assert [node.burstable(5, 5).cpus for _ in range(3)] == ["4-7,12-15", "1-3,9-11", "1-7,9-15"]


def test_they_widen_when_grants_shrink_their_pool_and_return_afterwards():
    node = Node(**CONFINED)
    shared = node.burstable(1, 4)
    claim = node.claim("a", {1: 6})
    assert shared.cpus == "1-3,7,9-11,15"
    assert node.decision(shared).rule.endswith("while NUMA node 1 has too few")
    node.release(claim)
    assert shared.cpus == "4-7,12-15"


def test_a_grant_must_leave_what_shared_containers_request():
    node = Node()
    node.burstable(2.5)
    with pytest.raises(Refusal, match="only 11 of the 14 free ones can be given: shared containers request 2500m"):
        node.guaranteed(12)
    with pytest.raises(Refusal, match="shared containers request"):
        node.claim("all", {0: 6, 1: 8})
    assert node.guaranteed(11).cgroup.cpus.bit_count() == 11


def test_with_every_cpu_claimed_shared_containers_run_on_the_reserved_ones():
    node = Node()
    first = node.burstable(0)
    claim = node.claim("all", {0: 6, 1: 8})
    second = node.burstable(0.5, 1)
    assert first.cpus == second.cpus == "0,8"
    node.release(claim)
    assert first.cpus == second.cpus == "1-7,9-15"


def test_a_large_limit_gets_the_largest_pool():
    node = Node(synthetic(2, 4, 8, 2))
    assert [node.burstable(6, 80).cgroup.cpus.bit_count() for _ in range(6)] == [126] * 6


def test_a_cpuset_smaller_than_the_limit_is_reported_once():
    node = Node()
    shared = node.burstable(1, 12)
    node.guaranteed(4)
    node.guaranteed(2)
    assert node.told(EventKind.COMPROMISE) == ["its limit of 12 is more than the 10 CPUs it runs on"]
    assert node.decision(shared).unmet == ("its limit of 12 is more than the 8 CPUs it runs on",)


def test_kube_system_overflows_its_reservation_with_one_clear_message():
    node = Node(reservedCPUs="0", reservedNamespaces=["kube-system"])
    pinned = node.guaranteed(2)
    first, second = (node.burstable(cpu, namespace="kube-system") for cpu in (0.949, 0.5))
    assert first.cpus == "0"
    assert not second.cgroup.cpus & pinned.cgroup.cpus
    (message,) = node.told(EventKind.COMPROMISE)
    assert "449m more than there are; add CPUs to reservedCPUs" in message


def test_the_agents_own_pod_always_runs_on_the_reserved_cpus():
    node = Node(reservedNamespaces=["kube-system"])
    node.burstable(2, namespace="kube-system")
    own = node.create(node.pod("agent", namespace="numapin", cpu=1), "agent", demand(1))
    assert (own.cpus, node.manager.own_container_id) == ("0,8", own.id)


def test_the_agents_own_pod_is_not_reported_as_late():
    node = Node()
    own = node.create(node.pod("agent", namespace="numapin", cpu=1), "agent", demand(1))
    own.cgroup = own.container.current  # no agent was there to pin it
    node.restart()
    assert (own.cpus, node.told(EventKind.LATE)) == ("0,8", [])


class TestRules:
    def test_apart_pods_take_different_nodes_and_a_third_soft_one_still_runs(self):
        node = Node(**CONFINED)
        replicas = [node.guaranteed(2, {"apart": "db"}) for _ in range(3)]
        assert [each.mems for each in replicas[:2]] == ["0", "1"]
        assert "numapin.dev/apart" in node.decision(replicas[2]).unmet[0]

    def test_a_third_strict_one_is_refused(self):
        node = Node()
        assert node.burstable(annotations={"apart": "db:strict"}).cpus == "4-7,12-15"
        assert node.burstable(annotations={"apart": "db:strict"}).cpus == "1-3,9-11"
        with pytest.raises(Refusal, match="leaves no NUMA node"):
            node.burstable(annotations={"apart": "db:strict"})
        assert node.burstable(annotations={"apart": "db:strict"}, namespace="other").cpus

    def test_together_pods_share_a_node(self):
        node = Node(**CONFINED)
        node.burstable(annotations={"together": "app"})
        assert node.guaranteed(2, {"together": "app"}).mems == "1"

    def test_the_administrators_rule_selects_by_label(self):
        node = Node(
            rules=[{"name": "db", "type": "zones", "zones": "1", "selector": {"matchLabels": {"app": "db"}}}],
            **CONFINED,
        )
        assert node.create(node.pod("db", cpu=2, labels={"app": "db"}), "main", demand(2)).mems == "1"
        assert node.guaranteed(2).mems == "0"


class TestMoves:
    def test_a_shared_container_moves_without_its_memory(self):
        node = Node(**CONFINED)
        shared = node.burstable(1, 2)
        assert node.manager.move_targets(shared.id) == 0b01
        node.manager.move([shared.id], 0)
        node.deliver()
        assert (shared.cpus, shared.mems) == ("1-3,9-11", "0-1")

    def test_an_exclusive_container_moves_only_if_it_opted_in(self):
        node = Node(**CONFINED)
        fixed, movable = node.guaranteed(2), node.guaranteed(2, {"movable": "true"})
        with_device = node.guaranteed(2, {"movable": "true"}, has_devices=True)
        assert [node.manager.move_targets(each.id) for each in (fixed, movable, with_device)] == [0, 0b10, 0]
        with pytest.raises(Refusal, match="cannot be moved"):
            node.manager.move([movable.id, fixed.id], 1)
        node.deliver()
        assert (movable.cpus, node.store.ledger.exclusive) == ("2,10", node.manager.ledger.exclusive)
        node.manager.move([movable.id], 1)
        node.restart()
        assert (movable.cpus, movable.mems) == ("4,12", "1")


def test_a_shared_container_that_requires_one_node_changes_nodes_rather_than_widen():
    node = Node()
    shared = node.burstable(1, 4, {"single-numa-node": "require"})
    node.claim("a", {1: 5})
    assert shared.cpus == "1-3,9-11"


def test_a_shared_container_that_is_driven_off_its_required_node_hears_of_it():
    node = Node()
    shared = node.burstable(1, 2, {"zones": "1:strict"})
    node.claim("a", {1: 8})
    assert shared.cpus == "1-3,9-11"
    assert node.told(EventKind.COMPROMISE)[0].startswith("has left the NUMA nodes that it requires")
