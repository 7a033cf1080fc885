"""Deferred updates travel as their containers' own, so that they hold up no start."""

import pytest

from numapin.manager.updates import SMALL_BATCH, Delivery, Updates
from numapin.model.workloads import Container, Pinning
from tests.support.agent import OWN_POD_UID, eventually
from tests.support.runtime import BURSTABLE, NEW_NRI, OLD_NRI
from tests.unit.nri.test_plugin import POOL, connected, manager

__all__ = ["manager"]


@pytest.fixture(params=[OLD_NRI, NEW_NRI], ids=["old", "new"])
def runtime(request, manager):
    with connected(manager, nri_version=request.param, cri=True) as runtime:
        runtime.own = runtime.run("numapin", BURSTABLE, cpu=0.05, uid=OWN_POD_UID)
        runtime.shared = [runtime.run(f"web-{number}", BURSTABLE, cpu=0.1) for number in range(9)]
        runtime.db = runtime.run("db", cpu=2)
        runtime.batches.clear()
        yield runtime


def all_have(containers, cpus):
    return {each.cpus for each in containers} == {cpus}


def test_each_container_is_prompted_for_its_own_update(runtime):
    runtime.delete(runtime.db)

    eventually(lambda: all_have(runtime.shared, POOL))
    assert (runtime.batches, runtime.prompts, runtime.unsolicited, runtime.own.updates) == ([1] * 9, 9, 0, 0)


def test_they_wait_from_a_new_sandbox_until_its_container_has_started(runtime, manager):
    pod = runtime.run_pod("new", BURSTABLE, 0.1)
    runtime.delete(runtime.db)
    runtime.stop_container(runtime.shared.pop())
    new = runtime.create_container(pod, cpu=0.1)
    assert (runtime.batches, runtime.prompts, manager.has_pending) == ([], 0, True)

    runtime.start_container(new)

    eventually(lambda: all_have(runtime.shared, POOL))


def test_a_container_that_has_gone_holds_up_no_other(runtime, manager):
    del runtime.containers[runtime.shared.pop(0).id]

    runtime.delete(runtime.db)

    eventually(lambda: all_have(runtime.shared, POOL) and not manager.has_pending)
    assert set(runtime.batches) == {1}


def test_an_own_update_that_a_reply_overtakes_is_sent_again(runtime):
    web, second = runtime.shared[0], []

    def change_late(resources, change=web.change):
        del web.change
        owner = runtime.run("second", cpu=4)
        change(resources)
        second.append(owner)

    web.change = change_late
    runtime.delete(runtime.db)

    eventually(lambda: second)
    eventually(lambda: all_have(runtime.shared, POOL & ~second[0].cpus))


def test_a_socket_that_reaches_another_runtime_leaves_batches(manager):
    with connected(manager, cri=True) as runtime:
        shared = [runtime.run(f"web-{number}", BURSTABLE, cpu=0.1) for number in range(12)]
        db, runtime.update_container = runtime.run("db", cpu=2), lambda *_: None
        runtime.batches.clear()

        runtime.delete(db)

        eventually(lambda: all_have(shared, POOL))
        assert (runtime.prompts, max(runtime.batches)) == (4, SMALL_BATCH)


def test_a_delivery_that_has_stopped_cannot_become_pending():
    updates, delivery = Updates(), Delivery(Container("web", "pod", "app"))
    updates.add(delivery)
    updates.remove(delivery)
    updates.add(delivery)
    with pytest.raises(RuntimeError, match="from STOPPED to URGENT"):
        updates.desire(["web"], Pinning(cpus=1))
