"""The plugin and a real manager on a thread of this process, so that faults can be put into them."""

import asyncio
import contextlib
import threading
from unittest.mock import Mock

import pytest
import uvloop

from numapin.config.keys import Config
from numapin.config.plan import make_plan
from numapin.host.devices import DeviceLocator
from numapin.manager.manager import ResourceManager
from numapin.model.ledger import Ledger
from numapin.model.workloads import Claim, ClaimPart, Constraints, Pinning
from numapin.nri import events, ttrpc
from numapin.nri.plugin import NriPlugin
from numapin.nri.pushing import takes_unsolicited_updates
from numapin.topology.cpuset import parse_cpulist
from numapin.topology.example import two_socket
from tests.support import cgroup_values
from tests.support.agent import OWN_POD_UID, eventually, host_root
from tests.support.runtime import BURSTABLE, GUARANTEED, OLD_NRI, FakeContainer, FakeRuntime, Refused

POOL = parse_cpulist("1-7,9-15")
BUG = Mock(side_effect=KeyError("a bug"))


@pytest.fixture
def manager():
    plan = make_plan(two_socket().layout(), Config(reservedCPUs="0,8"))
    return ResourceManager(plan, Ledger(), Mock(), Mock(), Mock(), OWN_POD_UID)


@contextlib.contextmanager
def connected(manager, on_reply=lambda method, seconds: None, **runtime_options):
    with (
        host_root() as root,
        FakeRuntime(root, **runtime_options) as runtime,
        asyncio.Runner(loop_factory=uvloop.new_event_loop) as runner,
    ):
        plugin = NriPlugin(manager, runtime.paths, DeviceLocator(runtime.paths.sys), on_reply)
        manager._publisher = plugin
        loop = runner.get_loop()
        task = loop.create_task(plugin.run())
        thread = threading.Thread(target=loop.run_until_complete, args=(asyncio.wait([task]),))
        thread.start()
        try:
            runtime.wait_for_plugin()
            yield runtime
        finally:
            loop.call_soon_threadsafe(task.cancel)
            thread.join()


@pytest.fixture
def runtime(manager):
    with connected(manager) as fake:
        yield fake


def test_a_plain_container_is_answered_before_it_is_placed(manager, runtime):
    answered, place = threading.Event(), manager.container_created
    manager.container_created = lambda *facts: answered.wait(10) and place(*facts)
    pod = runtime.run_pod("web", BURSTABLE, cpu=0.1)
    web = FakeContainer(pod, cgroup_values.container(pod, "web", 0.1))

    runtime.begin_create(web)

    assert not manager.containers()
    answered.set()
    runtime.finish_create(web)
    runtime.start_container(web)
    assert web.cpus == POOL
    assert manager.node.pools.requests == 100


def test_a_container_that_was_taken_for_a_plain_one_is_corrected(manager, runtime):
    manager.plain_pinning = lambda *_: Pinning(POOL, 3)

    dpdk = runtime.run("dpdk", cpu=2)

    eventually(lambda: dpdk.cpus == manager.ledger.exclusive != 0)


def test_a_fault_gives_the_shared_pool_to_containers_that_asked_for_nothing(manager, runtime, caplog):
    dpdk = runtime.run("dpdk", cpu=2)
    manager.container_created = manager.container_found = BUG

    for qos, cpu in ((BURSTABLE, 2), (GUARANTEED, 0.5)):
        assert runtime.run("web", qos, cpu).cpus == POOL & ~dpdk.cpus

    assert "KeyError: 'a bug'" in caplog.text
    assert runtime.connections == 1


@pytest.mark.parametrize("asks", [{"cpu": 2}, {"qos": BURSTABLE, "env": ["NUMAPIN_CLAIM_a=token"]}])
def test_a_fault_holds_back_a_container_that_counts_on_its_own_cpus(manager, runtime, asks):
    manager.claim_allocated(Claim("a", "default", "a", (ClaimPart("cpus", "numa-0", 2, POOL, False, Constraints()),)))
    manager.container_created = BUG
    with pytest.raises(Refused, match="could not place the container"):
        runtime.run("dpdk", **asks)


def test_a_fault_holds_back_none_of_the_clusters_own_pods(manager, runtime):
    manager.container_created = manager.container_found = BUG
    assert runtime.run("etcd", cpu=2, namespace="kube-system").cpus == POOL | manager.plan.reserved


def test_no_fault_in_any_step_blocks_a_shared_container(manager, runtime):
    steps = [name for name in dir(manager) if name.startswith(("sandbox", "container_", "fallback", "take"))]
    for name in steps:
        setattr(manager, name, BUG)

    web = runtime.run("web", BURSTABLE, cpu=0.1)
    runtime.resize(web, 0.2)
    runtime.delete(web)

    assert runtime.connections == 1


def test_a_failed_synchronize_is_followed_by_a_new_connection(manager):
    outcomes = iter([BUG, manager.synchronize])
    manager.synchronize = lambda *state: next(outcomes)(*state)
    with connected(manager) as runtime:
        assert (runtime.connections, runtime.synchronizations) == (2, 1)


def test_updates_that_do_not_fit_one_message_follow_in_others(runtime, monkeypatch):
    shared = [runtime.run(f"web-{number}", BURSTABLE, cpu=0.1) for number in range(10)]
    monkeypatch.setattr(events, "_ROOM_FOR_UPDATES", 300)

    dpdk = runtime.run("dpdk", cpu=2)

    eventually(lambda: {each.cpus for each in shared} == {POOL & ~dpdk.cpus})
    assert runtime.unsolicited > 1


def test_a_method_from_the_future_is_answered_as_unimplemented(runtime):
    with pytest.raises(Refused) as refusal:
        runtime.plugin.call("FreezeContainer", b"", timeout=30)
    assert refusal.value.code == ttrpc.UNIMPLEMENTED


def test_an_old_runtime_is_prompted_once_and_only_when_no_reply_carries_the_update(manager):
    with connected(manager, nri_version=OLD_NRI, cri=True) as runtime:
        own = runtime.run("numapin", BURSTABLE, cpu=0.05, uid=OWN_POD_UID)
        web, dpdk = runtime.run("web", BURSTABLE, cpu=0.1), runtime.run("dpdk", cpu=2)
        assert runtime.prompts == 0

        runtime.delete(dpdk)

        eventually(lambda: web.cpus == POOL)
        assert (runtime.prompts, runtime.unsolicited, own.updates) == (1, 0, 0)


def test_replies_are_timed_under_the_events_name_in_either_form(manager):
    timed = []
    with connected(manager, lambda method, seconds: timed.append(method), nri_version=OLD_NRI) as runtime:
        runtime.run("web", BURSTABLE)
    expected = "Configure Synchronize RunPodSandbox CreateContainer PostCreateContainer PostStartContainer"
    assert timed == expected.split()


@pytest.mark.parametrize("version", ["v0.12.1", "0.12.1", "v0.12.10", "v0.13.0", "v1.0.0", "v0.12.2-0.20260101-abc"])
def test_unsolicited_updates_go_to_releases_with_the_fix(version):
    assert takes_unsolicited_updates(version)


@pytest.mark.parametrize("version", ["", "0.0.0-unknown", "(devel)", "v0.9.9", "v0.12.0", "v0.12.1-0.20260101-abc"])
def test_unsolicited_updates_go_to_no_other(version):
    assert not takes_unsolicited_updates(version)
