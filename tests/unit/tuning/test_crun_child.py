"""Drift, partitions and noise are judged where a container's processes are, and by what the kernel gives them."""

from functools import partial

import pytest

from numapin.manager.ports import EventKind, PartitionState
from numapin.manager.updates import Pushing
from numapin.monitor.drift import CHECKS_FOR_AN_UPDATE
from numapin.monitor.monitor import Monitor
from numapin.monitor.noise import NoiseWatch
from numapin.monitor.sample import Sample
from numapin.topology.cpuset import parse_cpulist
from tests.support.cpuset_kernel import CPUS, path_of
from tests.support.isolated_node import IsolatedNode
from tests.support.oci_runtimes import CONTAINERD, CRIO, OLD_CRUN, RUNC, SystemdRuntime
from tests.support.runtime import BURSTABLE

POOL = parse_cpulist("1-7,9-15")


@pytest.fixture
def build(tmp_path, monkeypatch):
    def build(name=CRIO, oci=OLD_CRUN, **config):
        return IsolatedNode(tmp_path, monkeypatch, runtime=partial(SystemdRuntime, name=name, oci=oci), **config)

    return build


def watch_of(node):
    return Monitor(node.manager, node.runtime.paths, node.notices.append).drift


async def drift(node, watch):
    node.notices.clear()
    for _ in range(2 * CHECKS_FOR_AN_UPDATE + 2):
        await watch.check(Sample(node.manager, node.runtime.paths))
        node.settle()
    return [(each.name, each.message) for each in node.notices if each.kind is EventKind.DRIFT]


@pytest.mark.parametrize("cpus", ["1", "0-15"])
async def test_a_change_to_the_childs_cpuset_is_put_back(build, cpus):
    node = build(partitions="off")
    db = node.runtime.run("db", cpu=2)
    node.kernel.set(node.runtime.leaf(db), CPUS, cpus)

    told = await drift(node, watch_of(node))

    assert told == [("db", f"someone else gave it CPUs {cpus} instead of 1,9; putting that back")]
    assert node.kernel.cgroup(node.runtime.leaf(db)).cpus == parse_cpulist("1,9")


@pytest.mark.parametrize("oci", [RUNC, OLD_CRUN])
@pytest.mark.parametrize(("allowed", "gets"), [("2-7", "2-7"), ("0-7", "1")])
async def test_a_narrow_ancestor_is_reported_once_until_it_is_widened(build, oci, allowed, gets):
    node = build(oci=oci, partitions="off")
    db, web, watch = node.runtime.run("db", cpu=2), node.runtime.run("web", BURSTABLE, cpu=0.1), watch_of(node)
    node.kernel.set("/kubepods", CPUS, allowed)
    updates = db.updates

    message = f"gets CPUs {gets} instead of 1,9, because a cgroup above it does not have them all"
    assert await drift(node, watch) == [("db", message)]
    assert (watch.confined.keys(), db.updates) == ({db.id, web.id}, updates)

    node.kernel.set("/kubepods", CPUS, "0-15")
    assert (await drift(node, watch), watch.confined) == ([], {})


@pytest.mark.parametrize("name", [CONTAINERD, CRIO])
async def test_the_child_is_the_partition_through_resizes_and_restarts(build, name):
    node = build(name)
    web, db = node.runtime.run("web", BURSTABLE, cpu=0.1), node.runtime.run("db", cpu=2)
    assert not node.runtime.runs_on(web) & db.cpus

    for step in (node.settle, partial(node.runtime.resize, db, 4), node.restart):
        step()
        node.settle()
        assert node.isolation.partition(db.id).state is PartitionState.VALID
        assert (node.runtime.partition(db), node.runtime.runs_on(db)) == ("root", db.cpus)
        assert (node.kernel.runs_on() & db.cpus, node.runtime.runs_on(web)) == (0, POOL & ~db.cpus)
    assert (node.causes(), node.isolation.failures) == ([], 0)
    watch = watch_of(node)
    assert (await drift(node, watch), watch.confined) == ([], {})

    node.manager.release()
    node.settle()
    assert (node.kernel.listed(), node.runtime.partition(db)) == ({}, "member")


def test_a_container_that_requires_an_isolated_partition_starts_under_crun(build):
    node = build(namespaces=["default"])
    asks = {"numapin.dev/load-balancing": "false", "numapin.dev/tuning": "require"}
    db = node.runtime.run("db", cpu=2, annotations=asks)
    node.settle()
    assert node.runtime.partition(db) == "isolated"


def test_direct_writes_give_freed_cpus_back_at_both_levels(build):
    node = build(partitions="off")
    db = node.runtime.run("db", cpu=2)
    web = node.runtime.run("web", BURSTABLE, cpu=0.1)
    node.manager.set_pushing(Pushing.NEVER)
    node.runtime.delete(db)

    node.manager.check_isolation()

    assert (web.updates, node.runtime.runs_on(web)) == (0, POOL)


async def test_throttling_by_the_childs_quota_is_counted(build):
    node = build(partitions="off")
    db, noise = node.runtime.run("db", cpu=2), NoiseWatch(node.manager, node.runtime.paths)
    for throttled in (0, 1_500_000):
        for path in (db.pod["linux"]["cgroup_parent"], path_of(db)):
            node.kernel.write(path, "cpu.stat", "usage_usec 0\nthrottled_usec 0")
        node.kernel.write(node.runtime.leaf(db), "cpu.stat", f"usage_usec 0\nthrottled_usec {throttled}")
        await noise.measure()

    assert noise.tally_of(db.id).total.throttled_seconds == 1.5
