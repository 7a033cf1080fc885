"""The agent ends, and finds the node or its store changed when it is back."""

import contextlib
import sqlite3

import pytest

from numapin.topology.cpuset import format_cpulist, lowest, parse_cpulist
from tests.support.agent import Agent, boot, eventually
from tests.support.kills import survive_kills
from tests.support.runtime import BURSTABLE
from tests.support.sysfs import write_file

POOL = parse_cpulist("1-7,9-15")


@pytest.fixture
def restarted(runtime, agent):
    @contextlib.contextmanager
    def while_dead():
        agent.kill()
        runtime.go_down()
        yield
        runtime.listen()
        agent.start()
        runtime.wait_for_plugin()

    return while_dead


def test_kills_at_random_moments_move_no_cpu_and_lose_no_grant():
    survive_kills(4, lose_store=[False, True])


def test_sigterm_ends_the_agent_cleanly_and_unpins_nothing(runtime, agent):
    web, dpdk = runtime.run("web", BURSTABLE, cpu=0.1), runtime.run("dpdk", cpu=2)
    before = [(each.cpus, each.updates) for each in (web, dpdk)]

    assert agent.stop() == 0
    assert [record for record in agent.records() if record["level"] == "error"] == []
    assert "Traceback" not in agent.log

    agent.start()
    eventually(lambda: runtime.synchronizations == 2)
    assert [(each.cpus, each.updates) for each in (web, dpdk)] == before


def test_a_second_agent_gives_up_before_it_reaches_the_runtime(root, runtime, agent):
    with Agent(root) as second:
        assert second.process.wait(60) == 1
        assert "another numapin agent is running" in second.log
        assert "Traceback" not in second.log
    assert runtime.connections == 1
    assert runtime.run("dpdk", cpu=2).cpus.bit_count() == 2


def delete(store):
    for file in store.parent.glob(f"{store.name}*"):
        file.unlink()


def corrupt(store):
    delete(store)
    store.write_bytes(b"not a database" * 1000)


def make_newer(store):
    with contextlib.closing(sqlite3.connect(store)) as connection:
        connection.execute("PRAGMA user_version = 999")


@pytest.mark.parametrize("damage", [delete, corrupt, make_newer])
def test_without_its_store_the_agent_adopts_what_runs(runtime, agent, restarted, damage):
    gone, *holders = (runtime.run(f"dpdk-{cpu}", cpu=cpu) for cpu in (4, 2, 3))
    runtime.delete(gone)  # so that placing the others afresh would give them other CPUs
    web = runtime.run("web", BURSTABLE, cpu=0.1)
    before = [each.cpus for each in (web, *holders)]
    store = agent.paths.state_dir / "ledger.db"

    with restarted():
        damage(store)
        damaged = [store.read_bytes()] if store.exists() else []

    assert [each.cpus for each in (web, *holders)] == before
    assert not runtime.run("new", cpu=4).cpus & (holders[0].cpus | holders[1].cpus)
    set_aside = [file for file in store.parent.glob("*.unreadable-*") if file.name[-1].isdigit()]
    assert [file.read_bytes() for file in set_aside] == damaged
    agent.wait_ready()


def test_a_reboot_ends_the_grants_of_containers(root, runtime, agent, restarted):
    dpdk = runtime.run("dpdk", cpu=6)

    with restarted():
        boot(root)
        runtime.stop_container(dpdk)  # containerd still lists its sandbox

    assert runtime.run("web", BURSTABLE, cpu=0.1).cpus == POOL


def test_a_cpu_that_goes_offline_is_replaced_and_no_other_moves(root, runtime, agent):
    web, hit, spared = runtime.run("web", BURSTABLE, cpu=0.1), runtime.run("hit", cpu=4), runtime.run("spared", cpu=2)
    hit_before, spared_before, offline = hit.cpus, spared.cpus, 1 << lowest(hit.cpus)

    write_file(root / "sys/devices/system/cpu/online", format_cpulist(0xFFFF & ~offline))

    eventually(lambda: not hit.cpus & offline)
    assert hit.cpus.bit_count() == 4
    assert hit.cpus & hit_before == hit_before & ~offline
    assert spared.cpus == spared_before
    eventually(lambda: web.cpus == POOL & ~offline & ~hit.cpus & ~spared.cpus)


def test_a_memory_node_that_goes_offline_is_noticed_within_seconds(root, runtime, agent):
    web, nodes = runtime.run("web", BURSTABLE, cpu=0.1), root / "sys/devices/system/node"
    write_file(nodes / "has_memory", "0-1")
    write_file(root / "sys/devices/system/cpu/online", "0-14")
    eventually(lambda: not web.cpus >> 15)  # so the first survey is over, and the next is a minute away
    write_file(nodes / "node1/meminfo", "Node 1 MemTotal: 0 kB")
    write_file(nodes / "has_memory", "0")
    eventually(lambda: web.mems == 0b01)


def test_containers_that_ran_before_the_install_are_not_late(root, runtime):
    runtime.run("db", cpu=2)
    runtime.run("web", BURSTABLE, cpu=0.1)
    with Agent(root) as agent:
        runtime.wait_for_plugin()
        reasons = eventually(lambda: [record["reason"] for record in agent.records() if "reason" in record])
    assert reasons[0] == "Pinned"
    assert "PinnedLate" not in reasons
