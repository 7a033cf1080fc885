"""The runtime is absent, goes away, or cannot be sent everything."""

import json
import signal
import struct
import threading
import time

from numapin.topology.cpuset import parse_cpulist
from tests.support.agent import Agent, eventually
from tests.support.runtime import BURSTABLE, OLD_NRI, FakeRuntime
from tests.support.sysfs import write_file

POOL = parse_cpulist("1-7,9-15")


def test_the_probes_tell_the_truth_as_the_runtime_comes_and_goes(root):
    with Agent(root) as agent:
        eventually(lambda: "no NRI socket" in agent.get("/readyz")[1])
        assert (agent.get("/readyz")[0], agent.get("/healthz")[0]) == (503, 200)
        assert "disable = false" in agent.log

        time.sleep(2)  # waiting for the socket must not count towards the time that Synchronize may take
        with FakeRuntime(root, sync_timeout=2) as runtime:
            agent.wait_ready()
            assert runtime.connections == 1
            assert agent.metric("nri_connected") == 1

        eventually(lambda: "nothing listens" in agent.get("/readyz")[1])
        assert (agent.get("/readyz")[0], agent.get("/healthz")[0]) == (503, 200)
        assert agent.log.count("no NRI socket") == 1


def test_containers_that_came_and_went_during_a_runtime_restart_are_caught_up_with(runtime, agent):
    stays, leaves = runtime.run("a", cpu=2), runtime.run("b", cpu=2)
    before = stays.cpus
    runtime.go_down()
    web, late = runtime.run("web", BURSTABLE, cpu=0.1), runtime.run("late", cpu=2)
    runtime.delete(leaves)
    runtime.sync_parts = 3

    runtime.listen()
    runtime.wait_for_plugin()

    assert stays.cpus == before
    assert late.cpus.bit_count() == 2
    assert not late.cpus & before
    assert web.cpus == POOL & ~before & ~late.cpus
    assert agent.metric("late_pins_total") == 2


def test_a_stopped_container_keeps_its_cpus_over_a_runtime_restart(runtime, agent):
    first = runtime.run("dpdk", cpu=2)
    runtime.stop_container(first)
    runtime.go_down()
    runtime.listen()
    runtime.wait_for_plugin()

    assert not runtime.run("other", cpu=2).cpus & first.cpus
    assert runtime.run_container(first.pod, cpu=2).cpus == first.cpus


def test_the_agent_dials_again_after_a_late_synchronize_although_the_socket_stays_open(root, runtime):
    web = runtime.run("web", BURSTABLE, cpu=0.1)
    runtime.stated_sync_timeouts = [1e-6]
    with Agent(root) as agent:
        runtime.wait_for_plugin()
        assert (runtime.connections, web.cpus) == (2, POOL)
        assert "too late" in agent.log


def test_a_synchronize_that_expired_unread_counts_as_late(root, runtime):
    def stall_the_agent():
        runtime.before_synchronize = None
        agent.process.send_signal(signal.SIGSTOP)
        threading.Timer(1, agent.process.send_signal, [signal.SIGCONT]).start()

    runtime.before_synchronize = stall_the_agent
    runtime.stated_sync_timeouts = [0.8]
    with Agent(root) as agent:
        runtime.wait_for_plugin()
        assert runtime.connections == 2


def test_bytes_that_are_not_nri_cost_the_connection_but_not_the_agent(runtime, agent):
    dpdk = runtime.run("dpdk", cpu=2)
    runtime.plugin.send_raw(struct.pack(">II", 1, 1 << 31))

    eventually(lambda: runtime.synchronizations == 2)

    assert "over the limit" in agent.log
    assert not runtime.run("other", cpu=2).cpus & dpdk.cpus


def test_an_old_runtime_without_a_cri_socket_gets_updates_with_the_next_reply(root):
    with FakeRuntime(root, OLD_NRI) as runtime, Agent(root) as agent:
        runtime.wait_for_plugin()
        web, dpdk = runtime.run("web", BURSTABLE, cpu=0.1), runtime.run("dpdk", cpu=2)
        runtime.delete(dpdk)
        assert agent.metric("pending_updates") == 1
        assert web.cpus == POOL & ~dpdk.cpus

        runtime.run("next", BURSTABLE, cpu=0.1)

        assert web.cpus == POOL
        assert (agent.metric("pending_updates"), runtime.unsolicited) == (0, 0)


def test_a_failed_unsolicited_update_is_sent_again(runtime, agent):
    web, dpdk = runtime.run("web", BURSTABLE, cpu=0.1), runtime.run("dpdk", cpu=2)
    runtime.unsolicited_errors = ["busy", "still busy"]

    runtime.delete(dpdk)

    eventually(lambda: web.cpus == POOL)
    assert runtime.unsolicited == 3


def test_an_unsolicited_update_that_lands_after_a_newer_reply_is_corrected(runtime, agent):
    web, first = runtime.run("web", BURSTABLE, cpu=0.1), runtime.run("first", cpu=2)
    with runtime.lock:
        runtime.delete(first)
        eventually(lambda: runtime.unsolicited == 1)  # it gives web the whole pool, and waits for the lock
        second = runtime.run("second", cpu=4)

    eventually(lambda: runtime.unsolicited == 2 and web.cpus == POOL & ~second.cpus)


def test_observe_mode_changes_no_container_and_refuses_none(root, runtime):
    early = runtime.run("early", cpu=2)
    with Agent(root, {"mode": "observe"}) as agent:
        runtime.wait_for_plugin()
        containers = [early, runtime.run("web", BURSTABLE), runtime.run("dpdk", cpu=2), runtime.run("huge", cpu=20)]
        runtime.resize(early, 4)
        runtime.delete(early)
        agent.wait_ready()

    assert [(each.cpus, each.mems, each.updates, each.env) for each in containers] == [(0, 0, 0, {})] * 4
    assert runtime.unsolicited == 0


def test_the_agent_is_not_ready_beside_the_kubelets_static_cpu_manager(root, runtime):
    write_file(root / "var/lib/kubelet/cpu_manager_state", json.dumps({"policyName": "static"}))
    with Agent(root) as agent:
        eventually(lambda: "cpuManagerPolicy" in agent.get("/readyz")[1])
        assert (agent.get("/readyz")[0], agent.get("/healthz")[0]) == (503, 200)
