import asyncio
import errno
from dataclasses import replace

import pytest

from numapin.errors import StoreError
from numapin.host.cgroups import Cgroups
from numapin.manager.ports import EventKind
from numapin.model.ledger import Ledger
from numapin.model.workloads import NO_QUOTA, Qos
from numapin.tuning import reconciler
from numapin.tuning.pod_quotas import PodQuotas
from numapin.tuning.reconciler import Tuner
from tests.support.builders import Node, demand, pod_object, sandbox, spec
from tests.support.cgroups import CgroupTree

OVERHEAD = 25_000  # only the cgroup shows it, which tells a stored original from a guessed one


class OriginalsInMemory:
    def __init__(self):
        self.originals, self.failing, self.saves = {}, False, 0

    def load_originals(self):
        return self.originals

    def save_originals(self, originals):
        if self.failing:
            raise StoreError("the disk is full")
        self.originals = {driver: by_key for driver, by_key in originals.items() if by_key}
        self.saves += 1


class Host(Node):
    def __init__(self, root, version):
        self.tree, self.kept = CgroupTree(root, version), OriginalsInMemory()
        super().__init__()

    def restart(self, lose_originals=False, **config):
        if lose_originals:
            self.kept.originals = {}
        if config:
            self.reconfigure(**config)
        super().restart()
        self.tuning = Tuner([PodQuotas(self.tree.root)], self.kept, self.notices.append)

    def start(self, name, cpu, qos=Qos.GUARANTEED, annotations=None):
        pod = sandbox(name, qos, cpu, annotations=annotations)
        pod = self.sandboxes[pod.id] = replace(pod, cgroup_parent=f"/kubepods/{name}", quota=cpu * 100_000)
        self.tree.set_quota(pod.cgroup_parent, pod.quota + OVERHEAD)
        return self.create(pod, "main", demand(cpu))

    def quota(self, running):
        return Cgroups(self.tree.root).quota(running.sandbox.cgroup_parent)

    async def tune(self):
        self.tuning.publish(self.snapshots[-1])
        return await self.tuning.reconcile()

    async def release_node(self):
        self.manager.release()
        return await self.tune()


@pytest.fixture(params=[1, 2], ids=["v1", "v2"])
def host(request, tmp_path):
    return Host(tmp_path, request.param)


@pytest.fixture
async def db(host):
    """A pod whose quota of 225,000 has been lifted."""
    running = host.start("db", 2)
    await host.tune()
    assert host.quota(running) == NO_QUOTA
    return running


def read_only(*_):
    raise OSError(errno.EROFS, "Read-only file system")


async def test_only_the_quota_of_a_pod_on_exclusive_cpus_is_lifted(host, db):
    web, kept = host.start("web", 1, Qos.BURSTABLE), host.start("kept", 1, annotations={"quota": "keep"})
    await host.tune()
    assert [host.quota(each) for each in (db, web, kept)] == [NO_QUOTA, 125_000, 125_000]


@pytest.mark.parametrize("lifted_again", [True, False])
async def test_a_quota_that_the_kubelet_sets_again_is_the_new_original(host, db, lifted_again):
    host.tree.set_quota(db.sandbox.cgroup_parent, 300_000)
    if lifted_again:
        await host.tune()
        assert host.quota(db) == NO_QUOTA
        host.restart()

    assert await host.release_node() == []
    assert (host.quota(db), host.kept.originals) == (300_000, {})


async def test_it_stays_lifted_while_a_container_restarts_and_comes_back_with_the_end_of_the_grant(host, db):
    host.stop(db)
    await host.tune()
    assert host.quota(db) == NO_QUOTA

    host.manager.sandbox_stopped(db.sandbox.id)
    await host.tune()
    assert (host.quota(db), host.kept.originals) == (225_000, {})


async def test_it_comes_back_with_the_container_s_quota(host, db):
    host.restart(liftQuota=False)
    await host.tune()
    assert host.quota(db) == 225_000


async def test_observe_mode_lifts_nothing_and_restores_when_a_grant_ends(host, db):
    ending, resized = host.start("ending", 2), host.start("resized", 2)
    await host.tune()
    host.restart(mode="observe")
    new = host.start("new", 2)
    host.delete(ending)
    host.tree.set_quota(resized.sandbox.cgroup_parent, 300_000)

    await host.tune()
    assert [host.quota(each) for each in (db, ending, resized, new)] == [NO_QUOTA, 225_000, 300_000, 225_000]

    assert await host.release_node() == []
    assert host.quota(db) == 225_000


async def test_a_lost_original_is_guessed_and_the_guess_is_stored(host, db):
    host.resize(db, 3)
    host.restart(lose_originals=True)
    await host.tune()
    host.restart(mode="observe")

    await host.release_node()
    assert host.quota(db) == 300_000


async def test_a_guess_counts_the_pod_s_other_containers_once_they_are_known(host, db):
    host.restart(lose_originals=True)
    await host.tune()
    host.manager.pods_listed([pod_object(db.sandbox, main=spec(2), proxy=spec(0.5))])
    await host.tune()
    host.restart()
    await host.tune()

    await host.release_node()
    assert host.quota(db) == 250_000


async def test_a_lost_original_is_guessed_once_by_a_run_that_lifts_none(host, db):
    host.store.config = Node(liftQuota=False).store.config
    host.restart(lose_originals=True)
    await host.tune()
    assert host.quota(db) == 200_000

    host.tree.set_quota(db.sandbox.cgroup_parent, NO_QUOTA)  # by an administrator
    await host.tune()
    await host.release_node()
    assert host.quota(db) == NO_QUOTA


async def test_nothing_is_lifted_until_the_original_can_be_stored_but_restores_go_on(host, db):
    new = host.start("new", 2)
    host.delete(db)
    host.kept.failing = True
    for _ in range(2):
        await host.tune()
    [message] = host.told(EventKind.COMPROMISE)
    assert "the disk is full" in message
    assert (host.quota(db), host.quota(new)) == (225_000, 225_000)

    host.kept.failing = False
    await host.tune()
    assert (host.quota(new), list(host.kept.originals["podQuota"])) == (NO_QUOTA, ["/kubepods/new"])


async def test_read_only_cgroups_are_one_problem_of_the_node_and_no_event(host, monkeypatch):
    monkeypatch.setattr(Cgroups, "set_quota", read_only)
    pods = {host.start(name, 2).sandbox.uid for name in ("db", "cache")}
    host.tree.remove(host.start("ended", 2).sandbox.cgroup_parent)

    for _ in range(3):
        await host.tune()

    [problem] = host.tuning.problems()
    assert (problem.pod_uids, problem.kind, host.told(EventKind.COMPROMISE)) == (pods, "pod-quota", [])
    assert "can still throttle" in problem.message
    assert "(Read-only file system); set the chart value host.writableCgroups" in problem.message
    assert host.kept.saves == 1
    assert (await host.release_node(), host.tuning.problems()) == ([], [])


@pytest.mark.parametrize("passes", [0, 2])
@pytest.mark.parametrize(
    ("config", "until_release"), [({"mode": "observe"}, NO_QUOTA), ({"reservedNamespaces": ["default"]}, NO_QUOTA)]
)
async def test_a_quota_that_the_first_release_lifted_comes_back(host, db, config, until_release, passes):
    host.store.config = Node(**config).store.config
    host.restart(lose_originals=True)
    for _ in range(passes):
        await host.tune()
        assert host.quota(db) == until_release

    assert (await host.release_node(), host.quota(db)) == ([], 200_000)


async def test_it_also_comes_back_when_the_container_is_no_longer_exclusive(host, db):
    host.store.config = Node(preferSharedCPUs=True).store.config
    host.store.ledger, db.cgroup = Ledger(has_pinned=True), db.cgroup._replace(cpus=0xFFFF)
    host.restart(lose_originals=True)
    await host.tune()
    assert (host.pool(db), host.quota(db), host.kept.originals) == ("shared", 200_000, {})


async def test_a_failed_restore_is_named_by_a_later_run_and_tried_again(host, db, monkeypatch):
    host.restart()
    with monkeypatch.context() as patch:
        patch.setattr(Cgroups, "set_quota", read_only)
        for _ in range(2):
            [problem] = await host.release_node()
            assert problem == "cannot restore the CFS quota of the pod default/db: Read-only file system"

    assert await host.release_node() == []
    assert host.quota(db) == 225_000


async def test_an_original_is_dropped_with_its_cgroup_but_not_with_the_mount(host, db):
    away = host.tree.root.with_name("away")
    host.tree.root.rename(away)
    [problem] = await host.release_node()
    assert problem.endswith("default/db: No such file or directory")

    away.rename(host.tree.root)
    host.tree.remove(db.sandbox.cgroup_parent)
    assert (await host.tune(), host.kept.originals) == ([], {})


async def test_a_driver_that_fails_stops_no_other(host):
    class Faulty(PodQuotas):
        name = "faulty"

        def settings(self, node, originals):
            raise RuntimeError("a bug")

    host.tuning = Tuner([Faulty(host.tree.root), PodQuotas(host.tree.root)], host.kept, host.notices.append)
    db = host.start("db", 2)
    assert await host.tune() == ["the driver faulty failed: RuntimeError('a bug')"]
    assert host.quota(db) == NO_QUOTA


@pytest.mark.parametrize("woken_by", ["snapshot", "timer"])
async def test_it_runs_after_a_snapshot_and_on_a_timer(host, monkeypatch, woken_by):
    async def lifted(running):
        async with asyncio.timeout(30):
            while host.quota(running) != NO_QUOTA:
                await asyncio.sleep(0.01)

    monkeypatch.setattr(reconciler, "_GATHER_SECONDS", 0)
    monkeypatch.setattr(reconciler, "_LONGEST_CHECK_SECONDS", 0.01 if woken_by == "timer" else 600)
    host.reconfigure(rebalance={"intervalSeconds": 600})
    running = host.start("db", 2)
    task = asyncio.create_task(host.tuning.run())
    host.tuning.publish(host.snapshots[-1])
    await lifted(running)

    if woken_by == "timer":
        host.tree.set_quota(running.sandbox.cgroup_parent, 300_000)
    else:
        running = host.start("next", 2)
        host.tuning.publish(host.snapshots[-1])
    await lifted(running)

    task.cancel()
    await asyncio.wait([task])
    assert host.quota(running) == NO_QUOTA  # stopping restores nothing
    await host.release_node()
