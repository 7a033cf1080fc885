from dataclasses import replace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from numapin.manager.ports import EventKind
from numapin.monitor.rebalancer import Measurement, Rebalancer
from numapin.topology.cpuset import lowest
from numapin.topology.example import synthetic
from tests.support.builders import CONFINED, GIB, Node, demand

MOVABLE = {"movable": "true"}


class Rig:
    """Node 0 has 6 CPUs for workloads and node 1 has 8. Rounds are 10 s apart, under steady load."""

    def __init__(self, topology=None, **rebalance):
        self.node = Node(topology, rebalance={"mode": "auto", "hold": 1, **rebalance}, **CONFINED)
        self.rebalancer = Rebalancer(self.node.manager)
        self.cores, self.memory, self.now = {}, {}, 0

    def busy(self, cores, running, on=0):
        if self.home(running) != on:
            self.node.manager.move([running.id], on)
            self.node.deliver()
        self.node.notices.clear()
        self.cores[running.id] = cores
        return running

    def shared(self, cores, on=0, **fields):
        return self.busy(cores, self.node.burstable(limit=3, **fields), on)

    def home(self, running):
        return lowest(self.node.machine.nodes_of(running.cgroup.cpus))

    def rounds(self, count=1, deliver=True):
        for _ in range(count):
            self.now += 10
            shown = {name: running.cgroup.cpus for name, running in self.node.running.items()}
            balance = self.rebalancer.round(Measurement(self.cores, {}, self.memory, shown), self.now)
            if deliver:
                self.node.deliver()
        return balance

    @property
    def moves(self):
        return len(self.node.told(EventKind.MOVED))


def test_a_crowded_container_moves_after_the_hold_and_does_not_move_back():
    rig = Rig(hold=3, cooldownSeconds=0, loadFloor=0.3)
    light, heavy = rig.shared(2), rig.shared(3)

    rig.rounds(2)
    assert rig.moves == 0
    rig.rounds()
    assert (light.cpus, heavy.cpus) == ("1-3,9-11", "4-7,12-15")
    assert rig.rounds(50).imbalance == pytest.approx(1 / 17)
    assert rig.moves == 1


def test_by_default_it_only_advises():
    rig = Rig(mode="advise")
    rig.shared(2)
    heavy = rig.shared(3)

    balance = rig.rounds(5)

    assert rig.moves == 0
    assert balance.cpu_loads == {0: pytest.approx(5 / 6), 1: 0}
    assert str(balance.advice[0]) == (
        f"move default/{heavy.sandbox.name}/main from node-0 to node-1: the imbalance falls from 1.00 to 0.06"
    )


@pytest.mark.parametrize("limit", [{"threshold": 1}, {"margin": 0.95}, {"loadFloor": 0.9}])
def test_each_limit_holds_a_move_back(limit):
    rig = Rig(**limit)
    rig.shared(2), rig.shared(3)

    assert rig.rounds(5).advice == ()
    assert rig.moves == 0


def test_observe_mode_moves_nothing():
    rig = Rig()
    rig.shared(2), rig.shared(3)
    rig.node.reconfigure(mode="observe", rebalance={"mode": "auto", "hold": 1}, **CONFINED)

    rig.rounds(3)

    assert not any(entry.pending for entry in rig.node.manager.containers())


def test_a_moving_container_counts_on_both_nodes_until_its_cgroup_shows_the_move():
    rig = Rig()
    rig.shared(2)
    heavy = rig.shared(3)
    rig.rounds(deliver=False)
    [(_, sent)] = rig.node.manager.take_updates()

    assert rig.rounds(5, deliver=False).cpu_loads == pytest.approx({0: 5 / 6, 1: 3 / 8})
    assert rig.moves == 1
    heavy.cgroup = sent
    assert rig.rounds().cpu_loads == pytest.approx({0: 2 / 6, 1: 3 / 8})


def test_a_container_that_stops_on_its_way_holds_up_nothing():
    rig = Rig()
    rig.shared(2)
    heavy = rig.shared(3)
    rig.rounds(deliver=False)

    rig.node.delete(heavy)
    rig.rounds()

    assert not rig.rebalancer.moving


def test_a_moved_container_rests_for_the_cooldown():
    rig = Rig(cooldownSeconds=100)
    first, mover = rig.shared(2), rig.shared(3)
    rig.rounds(2)
    rig.cores[first.id] = 0
    rig.shared(3, on=1, annotations={"zones": "1"})

    rig.rounds(8)
    assert rig.home(mover) == 1
    rig.rounds()
    assert rig.home(mover) == 0


def test_a_movable_exclusive_container_takes_its_memory_along():
    rig = Rig()
    fixed, movable = rig.busy(2, rig.node.guaranteed(2)), rig.busy(2, rig.node.guaranteed(2, MOVABLE))

    rig.rounds(5)

    assert (rig.home(fixed), rig.home(movable), movable.mems) == (0, 1, "1")
    assert rig.node.store.ledger.exclusive == fixed.cgroup.cpus | movable.cgroup.cpus


@pytest.mark.parametrize(("mapped", "limit", "moves"), [(GIB, 8, 1), (3 * GIB, 8, 0), (None, 8, 0), (None, 1, 1)])
def test_the_memory_moved_is_capped(mapped, limit, moves):
    rig = Rig(maxMemoryMoved="2Gi")
    rig.busy(2, rig.node.guaranteed(2))
    movable = rig.busy(2, rig.node.guaranteed(2, MOVABLE, memory=limit * GIB))
    rig.memory = {movable.id: {0: mapped}} if mapped else {}

    rig.rounds(3)

    assert rig.moves == moves


@pytest.mark.parametrize(
    "start",
    [
        lambda node: node.guaranteed(2),
        lambda node: node.guaranteed(2, MOVABLE, has_devices=True),
        lambda node: node.guaranteed(2, MOVABLE, claim_tokens=(node.claim("cpus", {0: 2}).token,)),
        lambda node: node.guaranteed(2, MOVABLE, hugepages={2 << 20: 2 << 20}),
    ],
    ids=["exclusive", "device", "claim", "hugepages"],
)
def test_what_never_moves(start):
    rig = Rig(synthetic(2, 1, 4, 2, hugepages_per_node={2 << 20: GIB}))
    rig.busy(2, rig.node.guaranteed(2))
    rig.busy(2, start(rig.node))

    assert rig.rounds(3).imbalance == 1
    assert rig.moves == 0


def test_a_shared_container_with_a_device_stays():
    rig = Rig()
    pinned = rig.node.burstable(limit=3, has_devices=True)
    rig.busy(3, pinned, on=rig.home(pinned))
    other = rig.shared(2, on=rig.home(pinned))

    rig.rounds(3)

    assert [notice.name for notice in rig.node.notices if notice.kind is EventKind.MOVED] == [other.sandbox.name]


@pytest.mark.parametrize("zones", ["0", "0:strict", "0=2,1=1"])
def test_no_move_goes_against_a_zones_rule(zones):
    rig = Rig()
    for cores in (2, 3):
        rig.shared(cores, annotations={"zones": zones})

    rig.rounds(3)

    assert rig.moves == 0


def test_no_move_joins_a_pod_that_is_to_be_apart():
    rig = Rig()
    rig.shared(0, on=1, annotations={"apart": "db", "zones": "1"})
    db, other = rig.shared(3, annotations={"apart": "db"}), rig.shared(2)

    rig.rounds(3)

    assert (rig.home(db), rig.home(other)) == (0, 1)


@pytest.mark.parametrize("together", ["shop", "shop:strict"])
def test_pods_that_are_together_move_together(together):
    rig = Rig()
    rig.busy(2, rig.node.guaranteed(2))
    exclusive = rig.busy(1, rig.node.guaranteed(1, {"together": together, **MOVABLE}))
    shared = rig.shared(1, annotations={"together": together})

    rig.rounds(3)

    assert (rig.home(exclusive), rig.home(shared)) == (1, 1)


def test_a_partner_that_cannot_move_keeps_the_others():
    rig = Rig()
    rig.busy(2, rig.node.guaranteed(2, {"together": "shop"}))
    rig.shared(2, annotations={"together": "shop"})

    rig.rounds(3)

    assert rig.moves == 0


def test_the_containers_of_a_same_node_pod_stay_together():
    rig = Rig()
    pod = rig.node.pod("pair", cpu=4, annotations={"same-node": "require", **MOVABLE})
    for name in "ab":
        rig.busy(2, rig.node.create(pod, name, demand(2)))

    rig.rounds(3)

    assert rig.moves == 0


def test_idle_exclusive_cpus_do_not_attract_shared_containers():
    rig = Rig()
    rig.busy(0, rig.node.guaranteed(5, {"zones": "1"}), on=1)
    rig.shared(1.5, on=1, annotations={"zones": "1"})
    rig.shared(3), rig.shared(3)

    assert rig.rounds(3).imbalance > 0.3
    assert rig.moves == 0


def eight_nodes():
    """Nodes 5 to 7 have a little load and plenty of room, so nodes 1 to 4 are the idlest."""
    rig = Rig(synthetic(2, 4, 4, 2), margin=0)
    for node in (5, 6, 7):
        rig.shared(node / 10, on=node, annotations={"zones": f"{node}:strict"})
    return rig


@pytest.mark.parametrize(
    ("exclusive", "fill"),
    [
        (True, lambda node, zones: node.guaranteed(8, zones)),
        (False, lambda node, zones: node.guaranteed(8, zones)),
        (False, lambda node, zones: node.burstable(8, 8, zones)),
        (True, lambda node, zones: node.guaranteed(1, zones, memory=15 * GIB + GIB // 2)),
    ],
    ids=["granted-exclusive", "granted-shared", "requested", "memory"],
)
def test_idle_nodes_that_are_full_do_not_hide_those_with_room(exclusive, fill):
    rig = eight_nodes()
    movers = [rig.busy(2, rig.node.guaranteed(2, MOVABLE)) if exclusive else rig.shared(2) for _ in range(2)]
    for node in (1, 2, 3, 4):
        fill(rig.node, {"zones": f"{node}:strict"})

    rig.rounds()

    assert sorted(map(rig.home, movers)) == [0, 5]


def test_idle_nodes_that_a_rule_bars_do_not_hide_the_allowed_ones():
    rig = eight_nodes()
    movers = [rig.shared(2, annotations={"zones": "0,6,7:strict"}) for _ in range(2)]

    rig.rounds()

    assert sorted(map(rig.home, movers)) == [0, 6]


def test_nodes_that_refuse_cost_a_bounded_number_of_dry_runs(monkeypatch):
    rig = Rig(synthetic(2, 8, 16, 2))
    for _ in range(40):
        rig.shared(1)
    asked = []
    monkeypatch.setattr(rig.node.manager, "move_targets", lambda _, among: asked.append(among.bit_count()) or 0)

    rig.rounds()

    # Nine candidates try all 15 other nodes, which passes 128. The other 23 try four each.
    assert sum(asked) == 9 * 15 + 23 * 4


def test_of_two_pods_with_one_name_the_busier_moves():
    rig = Rig()
    old = rig.shared(2)
    twin = replace(old.sandbox, id="twin", uid="uid-twin")
    rig.node.manager.sandbox_started(twin)
    new = rig.busy(3, rig.node.create(twin, "main", demand(0.1, 3)))

    rig.rounds(3)

    assert (rig.home(old), rig.home(new)) == (0, 1)


@settings(derandomize=True, database=None, deadline=None, max_examples=25)
@given(
    st.lists(st.tuples(st.integers(0, 15), st.integers(0, 1)), min_size=1, max_size=12),
    st.sampled_from(["bruteforce", "topsis"]),
)
def test_under_steady_load_it_stops_moving(containers, method):
    rig = Rig(synthetic(2, 2, 4, 2), threshold=0, margin=0, loadFloor=0, cooldownSeconds=0, method=method)
    for tenths, home in containers:
        rig.shared(tenths / 10, on=home)

    imbalances = [rig.rounds().imbalance for _ in range(40)]

    assert imbalances == sorted(imbalances, reverse=True)
    assert rig.moves <= 3 * len(containers)
    assert len(set(imbalances[-5:])) == 1


def test_below_the_load_floor_there_is_no_imbalance():
    rig = Rig()
    container = rig.shared(0.01)
    assert rig.rounds().imbalance == 0
    rig.cores[container.id] = 5
    assert rig.rounds().imbalance == 1


def test_by_default_shared_containers_have_every_cpu_and_none_is_moved():
    rig = Rig()
    rig.node.reconfigure(rebalance={"mode": "auto", "hold": 1})
    crowd = [rig.node.burstable(limit=3) for _ in range(3)]
    rig.cores = {each.id: 3 for each in crowd}
    assert (rig.rounds(5).advice, rig.moves) == ((), 0)


@pytest.mark.parametrize(("mapped", "home"), [({0: GIB}, 1), ({0: 5 * GIB}, 0), ({}, 0)])
def test_an_unbound_container_is_not_moved_away_from_large_memory(mapped, home):
    rig = Rig()
    rig.node.reconfigure(rebalance={"mode": "auto", "hold": 1})
    rig.busy(2, rig.node.guaranteed(2))
    db = rig.busy(2, rig.node.guaranteed(2, MOVABLE, memory=8 * GIB))
    rig.memory[db.id] = mapped
    rig.rounds(3)
    assert (rig.home(db), db.mems) == (home, "0-1")
