"""The monitor and the tuning of the host in the real agent, on a cgroup tree of plain files."""

import json
import time

import pytest
from click.testing import CliRunner

from numapin.cli.main import numapin
from numapin.topology.cpuset import format_cpulist, parse_cpulist
from tests.support.agent import Agent, eventually
from tests.support.cgroups import CgroupTree
from tests.support.runtime import BURSTABLE, GUARANTEED

NODE_0 = parse_cpulist("0-3,8-11")


def config(mode):
    rebalance = {"mode": mode, "intervalSeconds": 0.2, "loadFloor": 0.2}
    return {"reservedCPUs": "0,8", "sharedScope": "numa", "rebalance": rebalance}


def cli(root, *arguments):
    result = CliRunner().invoke(numapin, [*arguments, f"--host-root={root}", "-o", "json"])
    assert result.exit_code == 0, result.output
    return json.loads(result.stdout)


def test_crowded_containers_get_advice_and_in_auto_mode_one_moves(root, runtime):
    tree = CgroupTree(root)
    with Agent(root, config("advise")) as agent:
        runtime.wait_for_plugin()
        started = [runtime.run(f"web-{index}", BURSTABLE, cpu=0.1, limit=3) for index in range(4)]
        crowd = max(([each for each in started if each.cpus == one.cpus] for one in started), key=len)[:2]
        home = crowd[0].cpus

        def work():
            for container in crowd:
                path = container.spec.linux.cgroups_path
                tree.set_cpu_seconds(path, 2 * time.monotonic())
                tree.set_cpuset(path, format_cpulist(container.cpus), format_cpulist(container.mems))
            return True

        [best, *_] = eventually(lambda: work() and cli(root, "rebalance")["moves"])
        assert (best["before"], best["source"]) == (1, "node-0" if home & NODE_0 else "node-1")
        assert [container.cpus for container in crowd] == [home, home]

        agent.configure(config("auto"))
        eventually(lambda: work() and not crowd[0].cpus & crowd[1].cpus)


def test_a_pod_s_quota_is_lifted_until_the_release_and_drift_is_put_back(root, runtime):
    tree = CgroupTree(root)
    with Agent(root, config("off")):
        runtime.wait_for_plugin()
        pod = runtime.run_pod("db", GUARANTEED, cpu=2)
        parent = pod["linux"]["cgroup_parent"]
        tree.set_quota(parent, 200_000)
        db = runtime.run_container(pod, cpu=2)
        eventually(lambda: tree.quota_text(parent) == "max 100000")

        updates = db.updates
        tree.set_cpuset(db.spec.linux.cgroups_path, "0-15", "0")
        eventually(lambda: db.updates > updates)
        tree.remove(db.spec.linux.cgroups_path)  # a release would wait for these files to change

        released = CliRunner().invoke(numapin, ["release", f"--host-root={root}"])
        assert released.exit_code == 0, released.output
        assert tree.quota_text(parent) == "200000 100000"


@pytest.mark.parametrize("end", [Agent.stop, Agent.kill], ids=["SIGTERM", "SIGKILL"])
@pytest.mark.parametrize(
    ("change", "until_the_release"),
    [({"liftQuota": False}, "225000 100000"), ({"mode": "observe"}, "max 100000")],
    ids=["liftQuota off", "observe"],
)
def test_a_pod_s_quota_is_restored_by_a_later_run_that_lifts_none(root, runtime, end, change, until_the_release):
    tree = CgroupTree(root)
    with Agent(root, config("off")) as agent:
        runtime.wait_for_plugin()
        pod = runtime.run_pod("db", GUARANTEED, cpu=2)
        parent = pod["linux"]["cgroup_parent"]
        tree.set_quota(parent, 225_000)  # only the cgroup has this figure, so it cannot be guessed
        db = runtime.run_container(pod, cpu=2)
        eventually(lambda: tree.quota_text(parent) == "max 100000")

        end(agent)
        assert tree.quota_text(parent) == "max 100000"
        agent.configure(config("off") | change)
        agent.start()
        eventually(lambda: runtime.synchronizations == 2)
        eventually(lambda: tree.quota_text(parent) == until_the_release)

        released = CliRunner().invoke(numapin, ["release", f"--host-root={root}"])
        assert released.exit_code == 0, released.output
        assert (tree.quota_text(parent), db.quota) == ("225000 100000", 200_000)
