"""The agent reads from the cgroups where a running container's pages are, at the time when it places it."""

import pytest

from numapin.topology.cpuset import parse_cpulist
from tests.support.agent import Agent, eventually
from tests.support.cgroups import CgroupTree

GIB = 1 << 30
NODE_1 = parse_cpulist("4-7,12-15")
LOCAL = {"reservedCPUs": "0,8", "exclusiveMemory": "local"}


def run_with_pages(root, runtime, name, cpu, pages, version=2):
    container = runtime.run(name, cpu=cpu, memory=12 * GIB)
    CgroupTree(root, version).set_memory(container.spec.linux.cgroups_path, pages)
    return container


@pytest.mark.parametrize("version", [1, 2])
def test_at_a_first_install_the_largest_container_gets_the_cpus_beside_its_pages(root, runtime, version):
    cache = run_with_pages(root, runtime, "cache", 6, {0: 0, 1: 5 * GIB}, version)
    db = run_with_pages(root, runtime, "db", 4, {0: 0, 1: 10 * GIB}, version)
    with Agent(root, LOCAL):
        runtime.wait_for_plugin()
        assert (db.cpus & ~NODE_1, db.mems) == (0, 0b10)
        assert (cache.cpus & NODE_1, cache.mems) == (0, 0b11)


def test_enforcing_goes_by_the_pages_that_a_container_has_by_then(root, runtime):
    CgroupTree(root)  # the agent sees at its start which version is mounted
    with Agent(root, LOCAL | {"mode": "observe"}) as agent:
        runtime.wait_for_plugin()
        db = run_with_pages(root, runtime, "db", 2, {0: GIB, 1: 10 * GIB})
        agent.configure(LOCAL)
        eventually(lambda: db.cpus)
        assert (db.cpus & ~NODE_1, db.mems) == (0, 0b10)
