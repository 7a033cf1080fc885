"""The real process on a disk that is slow, read-only or out of inodes."""

import pytest

from tests.support.agent import Agent, eventually
from tests.support.faulty_disk import FaultyDisk
from tests.support.runtime import BURSTABLE


@pytest.fixture
def disk(tmp_path, monkeypatch):
    return FaultyDisk(tmp_path, monkeypatch)


def set_aside(agent):
    return list(agent.paths.state_dir.glob("*.unreadable-*"))


def test_replies_go_on_while_a_checkpoint_and_a_new_configuration_wait_for_the_disk(disk, runtime, agent):
    with disk.being("blocked"):
        agent.configure({"reservedCPUs": "0,8", "wholeCores": "require"})
        eventually(lambda: disk.saw("waiting"))
        for number in range(300):
            runtime.delete(runtime.run(f"job-{number}", cpu=2))
    wal = agent.paths.state_dir / "ledger.db-wal"
    header = wal.read_bytes()[:32]

    def wal_has_restarted():
        runtime.delete(runtime.run("more", cpu=2))
        return wal.read_bytes()[:32] != header

    eventually(wal_has_restarted)
    assert runtime.synchronizations == 1
    assert not disk.saw("synced-on-main-thread")


def test_a_failing_fsync_fails_readiness(disk, agent):
    with disk.being("failing"):
        agent.configure({"reservedCPUs": "0,8", "wholeCores": "require"})
        eventually(lambda: "[-]store failed: cannot sync" in agent.get("/readyz")[1])
    agent.configure({"reservedCPUs": "0,8"})
    agent.wait_ready()


@pytest.mark.parametrize(
    ("fault", "end"), [("read-only", Agent.kill), ("read-only", Agent.stop), ("no-inodes", Agent.stop)]
)
def test_a_sound_store_that_cannot_be_written_is_honoured(disk, runtime, agent, fault, end):
    gone, db = runtime.run("gone", cpu=4), runtime.run("db", cpu=2)
    runtime.delete(gone)
    runtime.stop_container(db)
    end(agent)
    with disk.being(fault):
        agent.start()
        eventually(lambda: runtime.synchronizations == 2)
        assert not runtime.run("web", BURSTABLE, cpu=0.1).cpus & db.cpus
        assert runtime.create_container(db.pod, cpu=2).cpus == db.cpus
        assert "[-]store failed: cannot write" in agent.get("/readyz")[1]
    assert set_aside(agent) == []


def test_a_store_that_cannot_be_opened_is_left_alone(disk, agent):
    agent.stop()
    with disk.being("unreadable"):
        assert agent.start().process.wait(60) == 1
    assert "check its disk and its permissions" in agent.log
    assert set_aside(agent) == []
