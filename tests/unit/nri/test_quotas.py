"""Exclusive CPUs are throttled at no level of the cgroup, whichever runtimes apply numapin's answers."""

import errno
import math
from functools import partial
from unittest.mock import Mock

import pytest

from numapin.manager.ports import EventKind
from numapin.model.ledger import Ledger
from numapin.model.workloads import unreachable_quota
from numapin.monitor.drift import CHECKS_FOR_AN_UPDATE
from numapin.monitor.monitor import Monitor
from numapin.monitor.sample import Sample
from tests.support import cgroup_values
from tests.support.cgroups import CgroupTree
from tests.support.cpuset_kernel import path_of
from tests.support.isolated_node import IsolatedNode
from tests.support.oci_runtimes import CONTAINERD, CRIO, NEW_CRUN, OLD_CRUN, RUNC, SystemdRuntime
from tests.support.runtime import FakeRuntime


@pytest.fixture(params=[(name, oci) for name in (CONTAINERD, CRIO) for oci in (RUNC, OLD_CRUN, NEW_CRUN)], ids=" ".join)
def node(request, tmp_path, monkeypatch):
    name, oci = request.param
    return IsolatedNode(tmp_path, monkeypatch, runtime=partial(SystemdRuntime, name=name, oci=oci), partitions="off")


def pinned_late(node, cpu=2):
    node.runtime.plugin = None
    container = node.runtime.run("db", cpu=cpu)
    assert node.runtime.limit(container) == cpu
    node.restart()
    node.settle()
    return container


async def drift(node):
    watch = Monitor(node.manager, node.runtime.paths).drift
    for _ in range(CHECKS_FOR_AN_UPDATE + 2):
        await watch.check(Sample(node.manager, node.runtime.paths))
    node.settle()
    return [each.message for each in node.notices if each.kind is EventKind.DRIFT]


async def test_a_container_that_is_created_pinned_has_no_quota_even_after_resizes(node):
    db = node.runtime.run("db", cpu=2)
    assert node.runtime.limit(db) == math.inf

    for cpu in (4, 1):
        node.runtime.resize(db, cpu)
        assert (node.runtime.runs_on(db).bit_count(), node.runtime.limit(db)) == (cpu, math.inf)
    assert await drift(node) == []


def limit_in_status(container, before):
    """As the kubelet works it out from the runtime's record, in CPUs."""
    cpu = container.spec.linux.resources.cpu
    return cpu.quota.value * 1000 // cpu.period.value / 1000 if cpu.quota.value > 0 else before


@pytest.fixture
def read_only(monkeypatch):
    monkeypatch.setattr("numapin.host.cgroups.write_value", Mock(side_effect=OSError(errno.EROFS, "read-only")))


@pytest.mark.parametrize("partitions", ["off", "auto"])
@pytest.mark.parametrize("is_late", [False, True])
async def test_a_resize_shows_its_limit_in_the_pods_status_and_is_not_throttled(node, is_late, partitions):
    node.config = node.read_config(partitions)
    node.restart()
    db, shown = pinned_late(node) if is_late else node.runtime.run("db", cpu=2), 2
    node.settle()

    for cpu in (3, 1, 4):
        node.runtime.resize(db, cpu)
        assert node.runtime.limit(db) == math.inf
        node.settle()
        assert (shown := limit_in_status(db, shown), node.runtime.limit(db)) == (cpu, math.inf)

    node.restart()
    assert await drift(node) == []
    node.kernel.set_quota(path_of(db), 400_000)  # as a reload of systemd does
    await drift(node)
    assert (limit_in_status(db, shown), node.runtime.limit(db)) == (4, math.inf)

    node.manager.release()
    node.settle()
    assert node.runtime.limit(db) == 4


def test_tuning_gets_a_snapshot_once_the_runtime_has_applied_a_resize(node):
    db, versions = node.runtime.run("db", cpu=4), []
    write = db.on_applied
    db.on_applied = lambda container: (write(container), versions.append(node.manager.version))

    node.runtime.resize(db, 2)

    assert node.manager.version > versions[-1]


def test_a_resize_is_not_throttled_where_cgroups_are_read_only(node, read_only):
    db = node.runtime.run("db", cpu=2)
    node.runtime.resize(db, 3)
    assert node.runtime.limit(db) == math.inf


async def test_a_container_that_is_pinned_late_cannot_reach_its_quota(node):
    db = pinned_late(node)
    assert node.runtime.limit(db) >= (math.inf if node.runtime.oci == RUNC else 4)

    node.runtime.resize(db, 6)
    assert node.runtime.runs_on(db).bit_count() == 6
    assert node.runtime.limit(db) >= 12
    assert await drift(node) == []

    updates = db.updates
    node.restart()
    node.settle()
    assert db.updates == updates


@pytest.mark.parametrize("lose_store", [False, True])
@pytest.mark.parametrize("is_late", [False, True])
def test_a_release_after_a_restart_gives_the_quota_back(node, is_late, lose_store):
    db = pinned_late(node) if is_late else node.runtime.run("db", cpu=2)
    if lose_store:
        node.ledger = Ledger()
    node.restart()

    node.manager.release()
    node.settle()

    assert node.runtime.limit(db) == 2
    assert node.kernel.quota_text(path_of(db)) == "200000 100000"


@pytest.mark.parametrize("lose_store", [False, True])
def test_the_quota_comes_back_even_if_the_runtime_drops_annotations(node, lose_store):
    db = node.runtime.run("db", cpu=2)
    db.spec.annotations.clear()
    if lose_store:
        node.ledger = Ledger()
    node.restart()

    node.manager.release()
    node.settle()

    assert node.runtime.limit(db) == 2


def test_the_kubelets_own_period_is_kept(node, monkeypatch):
    monkeypatch.setattr(cgroup_values, "PERIOD", 20_000)
    db = pinned_late(node)
    assert node.runtime.limit(db) >= 4

    node.manager.release()
    node.settle()

    assert node.kernel.quota_text(node.runtime.leaf(db)) == "40000 20000"


@pytest.mark.parametrize("quota", [1000, 200_000, unreachable_quota(1, 100_000)])
async def test_a_quota_on_the_scope_alone_is_found_and_lifted(node, quota):
    db = node.runtime.run("db", cpu=4)
    node.kernel.set_quota(path_of(db), quota)

    assert await drift(node) == ["someone else gave it a CFS quota; putting that back"]
    assert node.runtime.limit(db) >= 8


@pytest.mark.parametrize(
    ("child", "pod_quota", "sent"), [("", 400_000, -1), ("/container", 400_000, 400_000), ("/container", -1, 800_001)]
)
def test_cgroup_v1_gets_no_quota_above_the_pods(tmp_path, monkeypatch, read_only, child, pod_quota, sent):
    node = IsolatedNode(tmp_path, monkeypatch, runtime=lambda root, _kernel: FakeRuntime(root), partitions="off")
    db, tree = node.runtime.run("db", cpu=2), CgroupTree(tmp_path, version=1)
    (tree.root / "cgroup.controllers").unlink()
    tree.set_quota(db.pod["linux"]["cgroup_parent"], pod_quota)
    for path in (path_of(db), path_of(db) + child):
        tree.set_quota(path, 200_000)

    node.runtime.resize(db, 4)

    assert db.spec.linux.resources.cpu.quota.value == sent
