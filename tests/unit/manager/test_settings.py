from dataclasses import replace

import pytest

from numapin.errors import InputError, Refusal
from numapin.manager import ResourceManager
from numapin.manager.ports import EventKind
from numapin.model.workloads import Pinning, Qos
from numapin.topology.cpuset import format_cpulist, parse_cpulist
from tests.support.builders import Node, Snapshots


def without(machine, cpulist):
    gone = parse_cpulist(cpulist)
    fields = {
        name: tuple(filter(None, (each & ~gone for each in getattr(machine, name))))
        for name in ("cores", "caches", "packages", "kinds")
    }
    nodes = tuple(replace(node, cpus=node.cpus & ~gone) for node in machine.nodes)
    return replace(machine, online=machine.online & ~gone, nodes=nodes, **fields)


def test_grants_that_still_fit_stay_and_the_pools_follow():
    node = Node(reservedNamespaces=["kube-system"])
    shared, system, pinned = node.burstable(), node.burstable(namespace="kube-system"), node.guaranteed(3)
    before = pinned.cpus
    node.snapshots.clear()
    node.reconfigure(
        reservedCPUs="0,7,8,15", reservedNamespaces=["kube-system"], wholeCores="require", preferSharedCPUs=True
    )
    assert (pinned.cpus, system.cpus, len(node.snapshots)) == (before, "0,7-8,15", 1)
    assert not shared.cgroup.cpus & parse_cpulist("7,15")


def test_a_configuration_that_would_evict_a_grant_is_refused_and_the_last_good_one_stays():
    node = Node()
    pinned = node.guaranteed(3, {"zones": "1"})
    with pytest.raises(InputError, match=f"availableCPUs .* container default/{pinned.sandbox.name}/main holds 4-5,12"):
        node.reconfigure(availableCPUs="0-3,8-11")
    node.restart()
    assert (pinned.cpus, node.manager.plan.config.available_cpus) == ("4-5,12", None)


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"reservedCPUs": "0,99"}, "reservedCPUs: CPUs 99 are not online; choose among 0-15"),
        ({"reservedCPUs": "0-15"}, "leaves no available CPU"),
        ({"reservedCPUs": "0-11"}, "would leave 4 shared CPUs, but shared containers request 5"),
    ],
)
def test_a_configuration_that_does_not_suit_the_node(keys, message):
    node = Node()
    node.burstable(5)
    with pytest.raises(InputError, match=message):
        node.reconfigure(**keys)


def test_only_the_cpu_that_went_offline_is_replaced():
    node = Node()
    first, second, claim = node.guaranteed(2), node.guaranteed(2), node.claim("a", {1: 4})
    user = node.burstable(claim_tokens=(claim.token,))
    node.manager.machine_changed(without(node.machine, "9,12-13"))
    node.deliver()
    assert (first.cpus, second.cpus, user.cpus) == ("1,3", "2,10", "4-6,14")
    assert len(node.told(EventKind.MOVED)) == 2


def test_losing_the_reserved_cpus_costs_no_grant():
    node = Node()
    pinned = node.guaranteed(2)
    node.manager.machine_changed(without(node.machine, "0,8"))
    node.deliver()
    assert (pinned.cpus, format_cpulist(node.manager.plan.reserved)) == ("1,9", "2,10")


class TestObserving:
    def test_it_decides_but_pins_offers_and_refuses_nothing(self):
        node = Node(mode="observe")
        shared, pinned, huge = node.burstable(), node.guaranteed(2), node.guaranteed(99)
        assert (shared.cpus, pinned.cpus, node.updated, node.notices) == ("", "", [], [])
        assert format_cpulist(node.manager.container(pinned.id).desired.cpus) == "1,9"
        assert node.decision(huge).unmet[0].startswith("would be refused: asked for 99")
        assert not node.snapshots[-1].offering
        with pytest.raises(Refusal, match="observe mode"):
            node.claim("a", {0: 2})

    def test_switching_it_off_adopts_the_cpusets_that_are_right(self):
        node = Node(mode="observe")
        right, wrong = node.unseen(2, cpus=parse_cpulist("7,15")), node.unseen(2, cpus=parse_cpulist("0-15"))
        shared = node.unseen(0.1, Qos.BURSTABLE)
        node.restart()
        node.reconfigure(mode="enforce")
        assert (right.cpus, wrong.cgroup.cpus.bit_count()) == ("7,15", 2)
        assert not shared.cgroup.cpus & (right.cgroup.cpus | wrong.cgroup.cpus)
        assert node.snapshots[-1].offering
        assert not any(grant.tentative for grant in node.store.ledger)


def test_a_release_undoes_everything():
    node = Node()
    shared, pinned = node.burstable(1, 2), node.guaranteed(2)
    untouched = node.burstable(annotations={"pool": "untouched"}, namespace="kube-system")
    node.claim("a", {1: 2})
    node.manager.release()
    node.deliver()
    assert shared.cgroup == pinned.cgroup == Pinning(0xFFFF, 0b11, 200_000)
    assert (untouched.cpus, node.guaranteed(2).cpus, list(node.store.ledger)) == ("", "", [])
    assert not node.snapshots[-1].offering
    assert node.store.config is None


def test_a_release_while_observing_undoes_what_was_enforced_before():
    node = Node()
    shared, pinned = node.burstable(1, 2), node.guaranteed(2)
    node.reconfigure(mode="observe")
    node.restart()
    node.manager.release()
    node.deliver()
    assert shared.cgroup == pinned.cgroup == Pinning(0xFFFF, 0b11, 200_000)


def test_a_release_leaves_the_cpusets_of_another_manager_that_was_only_observed():
    node = Node(mode="observe")
    theirs = node.unseen(2, cpus=parse_cpulist("7,15"))
    node.restart()
    node.manager.release()
    node.deliver()
    assert theirs.cpus == "7,15"


def test_a_release_before_the_runtime_is_heard_withdraws_at_once_and_unpins_then():
    node = Node()
    pinned, snapshots = node.guaranteed(2), Snapshots()
    node.manager = ResourceManager(node.manager.plan, node.store.load(), node.store, snapshots, node.notices.append)
    node.manager.release()
    assert [snapshot.offering for snapshot in snapshots] == [False]
    node.manager.synchronize([pinned.sandbox], [pinned.container._replace(current=pinned.cgroup, started=True)])
    node.deliver()
    assert pinned.cgroup == Pinning(0xFFFF, 0b11, 200_000)
