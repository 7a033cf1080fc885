"""A Guaranteed pod's pod-level request. The runtime shows it on each container that has no request of its own."""

from dataclasses import replace

import pytest

from numapin.control.describing import named_pools_of
from numapin.errors import Refusal
from numapin.manager.ports import EventKind
from numapin.model.workloads import PodContainer, Qos, Role
from numapin.placement.capacity import EXCLUSIVE_CPUS, extended_resources
from numapin.placement.pods import allocate_pod
from tests.support.builders import Node, demand, pod_object, spec
from tests.unit.manager.test_named_pools import cpus, held, pool, size

SHARED = "1-7,9-15"
SIDECAR, INIT = {"role": Role.SIDECAR}, {"role": Role.INIT}


def start(node, whole, annotations=None, qos=Qos.GUARANTEED, known=True, **specs):
    """Returns the Pod object, and the containers by name. Init containers have stopped."""
    sandbox, started = node.pod("whole", qos=qos, cpu=whole, annotations=annotations), {}
    pod = pod_object(sandbox, own_resources=demand(whole), **specs)
    others = node.manager.ledger.exclusive
    if known:
        node.manager.pods_listed([pod])
    for name, each in specs.items():
        started[name] = node.create(sandbox, name, each.resources if each.resources.cpu_request else demand(whole))
        assert not known or (node.manager.ledger.exclusive & ~others).bit_count() <= whole, "more than it is charged"
        if each.role is Role.INIT:
            node.stop(started[name])
    return pod, started


LAYOUTS = {
    "alone": ({"app": spec()}, {"app": 4}),
    "all share": ({"side": spec(**SIDECAR), "app": spec()}, {"side": 4, "app": 4}),
    "one has its own": ({"side": spec(**SIDECAR), "log": spec(), "app": spec(2)}, {"side": 2, "log": 2, "app": 2}),
    "the sidecar has its own": ({"side": spec(1, **SIDECAR), "app": spec()}, {"side": 1, "app": 3}),
    "fractions share": ({"side": spec(0.1, **SIDECAR), "app": spec(1.5)}, {"side": 4, "app": 4}),
    "one small sharer": ({"side": spec(0.1, **SIDECAR), "app": spec(3)}, {"side": 1, "app": 3}),
    "no limit": ({"app": PodContainer(resources=demand(2, limit=0), requests={"cpu": 2000})}, {"app": 4}),
    "init shares": ({"init": spec(**INIT), "side": spec(), "app": spec(3)}, {"init": 4, "side": 1, "app": 3}),
    "init has its own": ({"init": spec(2, **INIT), "app": spec()}, {"init": 2, "app": 4}),
    "init after a sharer": ({"side": spec(**SIDECAR), "init": spec(2, **INIT), "app": spec()}, {"init": 4, "app": 4}),
}


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("lose_store", [False, True])
def test_the_pods_cpus_are_divided_and_outlast_a_restart(layout, lose_store):
    specs, sizes = LAYOUTS[layout]
    node = Node(expects_pods=True)
    web, blocker = node.burstable(0.1), node.guaranteed(6)
    pod, started = start(node, 4, **specs)
    node.delete(blocker)  # a new choice would now be another
    running = {name: each.cpus for name, each in started.items() if each.id in node.running}

    assert {name: size(started[name]) for name in sizes} == sizes
    assert held(node) == "4-5,12-13"
    assert web.cpus == "1-3,6-7,9-11,14-15"
    assert node.snapshots[-1].shared_requests == 100
    assert not named_pools_of(node.manager)

    node.restart(lose_store)
    assert {name: started[name].cpus for name in running} == running
    node.manager.pods_listed([pod])
    node.deliver()
    assert {name: started[name].cpus for name in running} == running
    assert (held(node), web.cpus) == ("4-5,12-13", "1-3,6-7,9-11,14-15")
    assert not any(each.allocation.degraded for each in node.manager.containers())


def test_a_member_restarts_on_the_same_cpus_without_the_api_server():
    node = Node(expects_pods=True)
    _, started = start(node, 4, side=spec(), app=spec(2))
    side = started["side"]
    node.stop(side)
    node.restart()
    assert node.create(side.sandbox, "side", demand(4)).cpus == side.cpus


@pytest.mark.parametrize(
    "specs", [{"side": spec(), "app": spec(2)}, {"side": spec(0.1), "app": spec()}], ids=["0", "100m"]
)
def test_a_late_pod_object_divides_the_cpus_on_a_full_node(specs):
    node = Node()
    node.burstable(10 - specs["side"].resources.cpu_request / 1000)
    pod, started = start(node, 4, known=False, **specs)
    node.manager.pod_changed(pod)
    node.manager.tick()
    node.deliver()
    assert cpus(started["side"]) | cpus(started["app"]) == node.manager.ledger.exclusive
    assert (node.manager.ledger.exclusive.bit_count(), node.snapshots[-1].shared_requests) == (
        4,
        10_000 - specs["side"].resources.cpu_request,
    )


def test_the_shared_part_follows_a_resize_of_the_pod():
    node = Node()
    pod, started = start(node, 4, side=spec(), app=spec(2))
    side, before = started["side"], started["side"].cpus
    for whole, expected in ((6, 4), (4, 2)):
        node.manager.pod_changed(replace(pod, own_resources=demand(whole)))
        node.deliver()
        assert size(side) == expected
    assert side.cpus == before
    node.manager.pod_changed(replace(pod, own_resources=demand(4.5)))
    node.deliver()
    assert (node.pool(side), held(node)) == ("shared", started["app"].cpus)


@pytest.mark.parametrize(
    ("config", "pod"),
    [
        ({}, {"whole": 2.5}),
        ({}, {"whole": 4, "qos": Qos.BURSTABLE}),
        ({}, {"whole": 4, "annotations": {"pool": "shared"}}),
        ({"preferSharedCPUs": True}, {"whole": 4}),
    ],
    ids=str,
)
def test_some_pods_stay_on_shared_cpus(config, pod):
    node = Node(**config)
    assert start(node, **pod, app=spec())[1]["app"].cpus == SHARED


def test_a_container_for_which_the_others_leave_nothing_runs_on_shared_cpus():
    node = Node()
    _, started = start(node, 2, side=spec(), app=spec(2))
    assert (node.pool(started["side"]), size(started["app"])) == ("shared", 2)


def test_only_its_own_requirement_refuses_a_pod_that_cannot_have_its_cpus():
    node = Node(wholeCores="require")
    assert start(node, 3, app=spec())[1]["app"].cpus == SHARED
    assert "waiting: asked for 3 exclusive CPUs as whole cores" in node.told(EventKind.COMPROMISE)[0]
    with pytest.raises(Refusal, match="as whole cores"):
        start(Node(), 3, {"whole-cores": "require"}, app=spec())


def test_a_dry_run_and_the_published_figure_count_the_pods_cpus():
    node = Node()
    empty = node.manager.node
    pod, started = start(node, 4, side=spec(), app=spec(2))
    predicted = allocate_pod(empty, pod, {}, {}).allocations
    assert {name: each.own_cpus for name, each in predicted.items()} == {name: cpus(started[name]) for name in started}
    asking = replace(pod, containers={"app": PodContainer(requests={EXCLUSIVE_CPUS: 4})})
    assert extended_resources(empty.plan, node.manager.ledger, [asking], 0)[EXCLUSIVE_CPUS] == 14


def test_what_a_stopped_container_took_before_the_pod_object_came_goes_to_the_pod():
    node = Node()
    sandbox = node.pod("whole", cpu=3)
    node.stop(first := node.create(sandbox, "x", demand(3)))
    node.manager.pod_changed(pod_object(sandbox, own_resources=demand(3), x=spec(), y=spec()))
    assert node.create(sandbox, "y", demand(3)).cpus == held(node) == first.cpus


def test_a_mixed_container_that_has_shrunk_is_not_taken_for_a_pods_sharer():
    node = Node(expects_pods=True)
    node.guaranteed(6)
    node.resize(node.guaranteed(8), 1.5)
    node.restart(lose_store=True)
    assert not node.manager.ledger.instances


@pytest.mark.parametrize("own", [(0, 0), (0, 1), (0.5, 1), (1, 1)])
def test_all_of_a_pod_level_request_counts_on_shared_cpus(own):
    node = Node()
    start(node, 6, qos=Qos.BURSTABLE, side=spec(own[0]), app=spec(own[1]))
    assert node.snapshots[-1].shared_requests == 6000


def test_containers_that_lose_their_claim_are_not_taken_for_a_pods_sharers():
    node = Node(expects_pods=True)
    claim, sandbox = node.claim("db", {0: 2}), node.pod("two", cpu=6)
    both = [node.create(sandbox, name, demand(3), claim_tokens=(claim.token,)) for name in "xy"]
    node.restart()
    node.release(claim)
    assert not node.manager.ledger.instances
    assert all(size(each) > 2 for each in both)


def test_a_former_member_with_a_whole_request_of_its_own_is_not_taken_for_a_pods_sharer():
    node = Node(expects_pods=True, pools=[pool(per="container", minCPUs=2)])
    node.create(node.pod("shrunk", cpu=3, namespace="a"), "main", demand(1))
    node.reconfigure()
    node.restart(lose_store=True)
    assert not node.manager.ledger.instances


def test_the_container_that_took_its_pods_request_keeps_those_cpus_for_the_pod():
    node = Node()
    sandbox = node.pod("whole", cpu=2)
    small, first = node.create(sandbox, "x", demand(0.5)), node.create(sandbox, "y", demand(2))
    taken = first.cpus
    node.manager.pod_changed(pod_object(sandbox, own_resources=demand(2), x=spec(0.5), y=spec()))
    node.deliver()
    assert small.cpus == first.cpus == held(node) == taken


def test_a_container_that_waits_joins_its_pods_cpus_as_soon_as_another_gets_them():
    node = Node()
    sandbox, large = node.pod("whole", cpu=4), node.burstable(12)
    node.manager.pod_changed(pod_object(sandbox, own_resources=demand(4), x=spec(), y=spec()))
    waiting = node.create(sandbox, "x", demand(4))
    node.delete(large)
    assert node.create(sandbox, "y", demand(4)).cpus == waiting.cpus
    assert size(waiting) == 4


def test_a_container_gets_its_own_part_of_what_a_stopped_one_took_for_the_whole_pod():
    node = Node()
    sandbox = node.pod("whole", cpu=2)
    node.stop(node.create(sandbox, "x", demand(2)))
    node.manager.pod_changed(pod_object(sandbox, own_resources=demand(2), x=spec(), y=spec(1)))
    assert size(node.create(sandbox, "y", demand(1))) == size(node.create(sandbox, "x", demand(2))) == 1


def test_a_pod_level_request_counts_once_the_pod_object_comes():
    node = Node()
    pod, _ = start(node, 6, qos=Qos.BURSTABLE, known=False, app=spec(1))
    node.manager.pods_listed([pod])
    assert node.snapshots[-1].shared_requests == 6000


def test_the_pod_object_moves_no_running_container_to_cpus_that_a_rule_now_prefers():
    node = Node(rules=[{"name": "r", "type": "apart", "selector": {}}])
    pod, started = start(node, 2, known=False, app=spec())
    before = started["app"].cpus
    node.guaranteed(2, {"zones": "0:strict"})
    node.manager.pods_listed([pod])
    node.deliver()
    assert started["app"].cpus == before


def test_shared_cpus_are_not_adopted_for_a_pod_whose_cpus_a_stopped_container_has():
    node = Node()
    node.guaranteed(8)
    pod, started = start(node, 3, known=False, x=spec(), y=spec())
    node.store.failing = True
    node.stop(started["x"])
    node.manager.pods_listed([pod])
    node.store.failing = False
    node.reconfigure(zoneChoice="spread")
    assert size(started["y"]) == 3
    assert node.manager.ledger.exclusive.bit_count() == 11


@pytest.mark.parametrize("lifts_quota", [True, False])
def test_a_container_whose_request_equals_its_sandboxs_outdated_one_keeps_its_cpus_through_a_lost_store(lifts_quota):
    node = Node(expects_pods=True, liftQuota=lifts_quota)
    if not lifts_quota:  # then only a shared neighbour shows that its CPUs are not the shared ones
        node.burstable(0.1)
    elsewhere, sandbox = node.guaranteed(6), node.pod("resized", cpu=2)
    first, second = (node.create(sandbox, name, demand(1)) for name in ("first", "second"))
    node.resize(second, 2)
    second.container = second.container._replace(announced_cpus=0)  # as when it was pinned after its start
    node.delete(elsewhere)
    before = first.cpus, second.cpus

    node.restart(lose_store=True)

    assert (first.cpus, second.cpus) == before
