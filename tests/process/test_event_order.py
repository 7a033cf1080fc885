"""The awkward orders in which runtimes send events. One agent serves all tests of an NRI release."""

import pytest

from numapin.topology.cpuset import parse_cpulist
from tests.support import cgroup_values
from tests.support.agent import OWN_POD_UID, Agent, eventually, host_root
from tests.support.runtime import BURSTABLE, GUARANTEED, NEW_NRI, OLD_NRI, FakeContainer, FakeRuntime, Refused

POOL = parse_cpulist("1-7,9-15")


@pytest.fixture(scope="module", params=[OLD_NRI, NEW_NRI], ids=["old", "new"])
def node(request):
    with host_root() as root, FakeRuntime(root, request.param, cri=True) as runtime:
        runtime.run("numapin", BURSTABLE, cpu=0.05, namespace="numapin", uid=OWN_POD_UID)
        with Agent(root) as agent:
            runtime.wait_for_plugin()
            yield runtime, agent


@pytest.fixture
def runtime(node):
    runtime, agent = node
    pods, connections = set(runtime.pods), runtime.connections
    yield runtime
    for container in list(runtime.containers.values()):
        if container.pod["id"] not in pods:
            runtime.delete(container)
    for pod_id in set(runtime.pods) - pods:
        runtime.stop_pod(runtime.pods[pod_id])
        runtime.remove_pod(runtime.pods[pod_id])
    assert runtime.connections == connections
    assert not [record for record in agent.records() if record["level"] == "error"]
    assert runtime.nri_version or not runtime.unsolicited


@pytest.fixture
def web(runtime):
    container = runtime.run("web", BURSTABLE, cpu=0.1)
    assert container.cpus == POOL, "an earlier test has left CPUs booked"
    return container


def test_shared_containers_leave_before_an_exclusive_one_exists(runtime, web):
    dpdk = runtime.create_container(runtime.run_pod("dpdk", GUARANTEED, 2), cpu=2, memory=1 << 30)
    assert dpdk.cpus.bit_count() == 2
    assert web.cpus == POOL & ~dpdk.cpus
    assert parse_cpulist(dpdk.env["NUMAPIN_CPUS"]) == dpdk.cpus
    assert (dpdk.env["NUMAPIN_MEMS"], dpdk.mems) == ("0", 0b11)


def test_freed_cpus_return_to_the_pool_with_no_event_to_carry_them(runtime, web):
    runtime.delete(runtime.run("dpdk", cpu=2))
    eventually(lambda: web.cpus == POOL)


def test_an_update_lost_before_the_container_was_stored_is_sent_again(runtime, web):
    pod = runtime.run_pod("slow", BURSTABLE, 0.1)
    slow = FakeContainer(pod, cgroup_values.container(pod, cpu=0.1))
    runtime.begin_create(slow)
    dpdk = runtime.run("dpdk", cpu=2)
    assert slow.cpus & dpdk.cpus

    runtime.finish_create(slow)
    runtime.start_container(slow)

    eventually(lambda: slow.cpus == POOL & ~dpdk.cpus)


def test_an_update_lost_while_the_container_was_starting_is_sent_again(runtime, web):
    slow = runtime.create_container(runtime.run_pod("slow", BURSTABLE, 0.1), cpu=0.1)
    runtime.begin_start(slow)
    dpdk = runtime.run("dpdk", cpu=2)
    assert slow.cpus & dpdk.cpus

    runtime.finish_start(slow)

    eventually(lambda: slow.cpus == POOL & ~dpdk.cpus)


def test_the_late_stop_of_a_replaced_container_takes_nothing_from_its_successor(runtime, web):
    first = runtime.run("dpdk", cpu=2)
    second = runtime.run_container(first.pod, cpu=2)
    runtime.send("StopContainer", {"id": first.pod["id"]}, first)
    runtime.remove_container(first)
    runtime.remove_container(first)  # containerd can send it twice

    other = runtime.run("other", cpu=2)

    assert second.cpus == first.cpus
    assert not other.cpus & second.cpus
    assert web.cpus == POOL & ~second.cpus & ~other.cpus


def test_the_late_stop_of_a_replaced_sandbox_takes_nothing_from_its_successor(runtime, web):
    first = runtime.run("dpdk", cpu=2)
    runtime.stop_container(first)
    second = runtime.run("dpdk", cpu=2, uid=first.pod["uid"])
    runtime.delete(first)

    other = runtime.run("other", cpu=2)

    assert web.cpus == POOL & ~second.cpus & ~other.cpus
    assert not other.cpus & second.cpus


def test_a_refused_container_changes_nothing_although_stop_and_remove_follow(runtime, web):
    with pytest.raises(Refused, match=r"numapin: .*20"):
        runtime.run("huge", cpu=20)
    assert (web.cpus, web.updates) == (POOL, 0)


def test_a_creation_that_fails_without_a_word_is_released_with_its_pod(runtime, web):
    pod = runtime.run_pod("dpdk", GUARANTEED, 2)
    attempts = [FakeContainer(pod, cgroup_values.container(pod, cpu=2)) for _ in range(3)]
    for attempt in attempts:
        runtime.begin_create(attempt)
    assert web.cpus == POOL & ~attempts[-1].cpus

    runtime.stop_pod(pod)

    eventually(lambda: web.cpus == POOL)


def test_a_container_that_missed_the_handshake_is_adopted_at_its_next_event(runtime, web):
    pod = cgroup_values.sandbox("missed", GUARANTEED, 2)
    missed = FakeContainer(pod, cgroup_values.container(pod, cpu=2))
    runtime.finish_create(missed)
    runtime.start_container(missed)

    eventually(lambda: missed.cpus.bit_count() == 2 and web.cpus == POOL & ~missed.cpus)


def test_events_about_strangers_are_harmless(runtime, web):
    pod = cgroup_values.sandbox("stranger", GUARANTEED, 2)
    runtime.delete(FakeContainer(pod, cgroup_values.container(pod, cpu=2)))
    assert (web.cpus, web.updates) == (POOL, 0)


def test_a_resize_is_answered_with_the_new_cpus_or_refused(runtime, web):
    dpdk = runtime.run("dpdk", cpu=2)
    before = dpdk.cpus

    runtime.resize(dpdk, 4)
    assert (dpdk.cpus.bit_count(), dpdk.cpus & before, dpdk.quota) == (4, before, -1)
    assert web.cpus == POOL & ~dpdk.cpus

    with pytest.raises(Refused):
        runtime.resize(dpdk, 20)
    runtime.resize(dpdk, 2)
    assert dpdk.cpus == before
    eventually(lambda: web.cpus == POOL & ~before)


def test_a_resize_that_failed_after_the_reply_gets_its_cpus_at_the_retry(runtime, web):
    dpdk = runtime.run("dpdk", cpu=4)
    smaller = cgroup_values.resources(2, limit=2)
    runtime.send("UpdateContainer", dpdk.pod, dpdk, smaller)  # the reply is not applied

    runtime.update_container(dpdk, smaller)

    assert dpdk.cpus.bit_count() == 2


def test_a_shared_container_is_left_out_of_its_own_resize_so_that_it_keeps_its_swap(runtime, web):
    runtime.update_container(web, cgroup_values.resources(0.2, memory=1 << 30))
    assert web.updates == 0


def test_a_cpuset_from_the_kubelet_is_overruled_and_reported(node, runtime, web):
    dpdk = runtime.run("dpdk", cpu=4)
    before, drifts = dpdk.cpus, node[1].metric("drifts_total")

    runtime.update_container(dpdk, {"cpu": {"cpus": "0-1"}})

    assert dpdk.cpus == before
    assert node[1].metric("drifts_total") == drifts + 1


def test_a_forged_or_garbled_environment_earns_nothing(runtime, web):
    dpdk = runtime.run("dpdk", cpu=2)
    env = [f"NUMAPIN_CPUS={dpdk.env['NUMAPIN_CPUS']}", "NUMAPIN_CLAIM_x=4-7", b"BINARY=\xff\xfe"]
    assert runtime.run("forger", BURSTABLE, cpu=0.1, env=env).cpus == POOL & ~dpdk.cpus
