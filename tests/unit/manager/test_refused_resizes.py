"""The kubelet restarts a container at its new size, even if the resize was refused. That is no outage."""

import pytest

from numapin.errors import Refusal
from numapin.manager.ports import EventKind
from numapin.model.workloads import NO_QUOTA
from tests.support.builders import GIB, Node, demand, pod_object, spec

ONE_NODE = {"single-numa-node": "require"}
WHOLE_CORES = {"whole-cores": "require"}


@pytest.fixture(params=["stays", "restarts before the crash", "restarts after the crash"])
def crash(request):
    """Has a resize refused, and returns the container that the kubelet starts at that size after a crash."""

    def crash(node, running, cpu, memory=GIB):
        with pytest.raises(Refusal):
            node.resize(running, cpu, memory)
        if request.param == "restarts before the crash":
            node.restart()
        node.stop(running)
        if request.param == "restarts after the crash":
            node.restart()
        node.notices.clear()
        again = node.create(running.sandbox, "main", demand(cpu, memory=memory))
        [warning] = node.told(EventKind.COMPROMISE)
        assert "runs as before its resize, until the new size fits: " in warning
        before = again.cgroup
        for step in (node.manager.tick, node.restart):
            step()
            node.deliver()
            assert again.cgroup == before
        return again

    return crash


def test_it_restarts_on_its_cpus_and_grows_when_there_is_room(crash):
    node = Node()
    db, neighbour, _ = node.guaranteed(2, ONE_NODE), node.guaranteed(4), node.guaranteed(6)
    again = crash(node, db, 3)
    assert (again.cpus, again.mems, again.cgroup.quota) == ("1,9", "0", NO_QUOTA)
    node.delete(neighbour)
    assert again.cpus == "1-2,9"
    assert not any("waiting" in note for note in node.decision(again).unmet)


@pytest.mark.parametrize("cpu", [3, 5, 0.5, 64])
def test_a_size_that_is_no_whole_number_of_cores(crash, cpu):
    node = Node()
    db = node.guaranteed(4, {"whole-cores.numapin.dev/main": "require"})
    again = crash(node, db, cpu)
    assert again.cpus == "1-2,9-10"
    node.resize(again, 2)
    assert (again.cpus, node.decision(again).unmet) == ("1,9", ())


def test_memory_that_fits_no_numa_node_is_booked_when_it_does(crash):
    node = Node()
    db, neighbour, _ = (node.guaranteed(2, ONE_NODE, memory=size * GIB) for size in (1, 10, 10))
    again = crash(node, db, 2, 8 * GIB)
    assert (again.cpus, again.mems, node.manager.ledger.booked[0, 0]) == ("1,9", "0", 11 * GIB)
    node.delete(neighbour)
    assert (node.decision(again).unmet, node.manager.ledger.booked[0, 0]) == ((), 8 * GIB)


@pytest.mark.parametrize("per", ["container", "namespace"])
def test_a_member_restarts_on_its_instance(crash, per):
    pool = {"name": "p", "namespaces": ["default"], "match": {}, "per": per}
    node = Node(pools=[pool | {"maxCPUs": 2}])
    again = crash(node, node.guaranteed(2), 4)
    assert again.cpus == "1,9"
    node.reconfigure(pools=[pool])
    assert again.cpus == "1-2,9-10"


@pytest.mark.parametrize(("annotations", "shared"), [({}, "3,7,11,15"), ({"zones": "1:strict"}, "7,15")])
def test_a_container_that_had_shared_cpus_restarts_on_them(crash, annotations, shared):
    node = Node()
    web, _, neighbour = node.guaranteed(0.5, annotations), node.guaranteed(4), node.guaranteed(6)
    again = crash(node, web, 5)
    assert again.cpus == shared
    node.delete(neighbour)
    assert (node.pool(again), again.cgroup.cpus.bit_count()) == ("exclusive", 5)


def test_the_pod_object_shows_a_shrink_onto_exclusive_cpus():
    node = Node()
    web = node.guaranteed(2.5)
    node.guaranteed(10), node.burstable(3)
    node.manager.pod_changed(pod_object(web.sandbox, main=spec(2)))
    node.stop(web)
    assert node.pool(node.create(web.sandbox, "main", demand(2))) == "shared"


@pytest.mark.parametrize(("annotations", "sandbox_cpu"), [(ONE_NODE, 9), (WHOLE_CORES, 2)])
def test_a_container_that_cannot_have_run_without_its_cpus_is_still_refused(annotations, sandbox_cpu):
    node = Node()
    pod = node.pod("db", cpu=sandbox_cpu, annotations=annotations)
    node.manager.pod_changed(pod_object(pod, main=spec(9)))
    with pytest.raises(Refusal):
        node.create(pod, "main", demand(9))
