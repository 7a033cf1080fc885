"""What the guard's table says at each moment, with the real manager on a made-up node."""

import errno
import random
from contextlib import suppress
from functools import partial
from pathlib import Path
from unittest.mock import Mock

import pytest

from numapin.errors import Refusal
from numapin.guard.publishing import TableWriter
from numapin.guard.table import decode, owner_key, table_path
from numapin.host.paths import HostPaths
from numapin.model.workloads import Qos
from numapin.topology.cpuset import parse_cpulist, union
from tests.support import builders
from tests.support.problems import reported

POOL = parse_cpulist("1-7,9-15")


class Node(builders.Node):
    def __init__(self, root):
        self._paths = HostPaths.under(root)
        self.path = table_path(self._paths)
        super().__init__()

    def ports(self):
        return {"guard": self.writer}

    def restart(self, **details):
        self.writer = self.snapshots = TableWriter(self._paths)
        super().restart(**details)

    def check(self):
        self.writer.check(self.manager.snapshot())

    @property
    def table(self):
        return decode(self.path.read_bytes())

    @property
    def fallback(self):
        return parse_cpulist(self.table.fallback.cpus)

    def row(self, running):
        return self.table.owners.get(owner_key(running.sandbox.uid, running.container.name))


@pytest.fixture
def node(tmp_path):
    return Node(tmp_path)


@pytest.fixture
def writes(monkeypatch):
    spy = Mock(side_effect=Path.write_bytes)
    monkeypatch.setattr(Path, "write_bytes", lambda *arguments: spy(*arguments))
    return spy


def test_a_grant_and_a_whole_synchronize_take_one_write_and_a_shared_container_none(node, writes):
    node.guaranteed(2)
    assert writes.call_count == 1
    node.delete(node.burstable())
    node.check()
    assert writes.call_count == 1

    for _ in range(4):
        node.unseen(2)
    node.restart()
    assert (writes.call_count, len(node.table.owners)) == (2, 5)


def test_a_grant_is_refused_if_the_table_cannot_be_written(node, writes):
    write, writes.side_effect = writes.side_effect, OSError(errno.ENOSPC, "No space left on device")
    for grant in (lambda: node.guaranteed(2), lambda: node.claim("db", {0: 2})):
        with pytest.raises(Refusal, match=r"the guard's table .* No space left"):
            grant()
    assert not node.manager.ledger.exclusive
    assert not node.store.load().exclusive
    assert node.burstable().cgroup.cpus == POOL
    assert reported(node.writer)["store"]

    writes.side_effect = write
    node.check()
    assert (reported(node.writer), node.fallback) == ({}, POOL)


def test_a_table_that_cannot_follow_is_withdrawn_and_one_that_is_missing_comes_back(node, writes):
    owner = node.guaranteed(2)
    write, writes.side_effect = writes.side_effect, OSError(errno.ENOSPC, "No space left on device")
    node.delete(owner)
    assert not node.path.exists()
    writes.side_effect = write
    for _ in range(2):
        node.check()
        assert node.fallback == POOL
        node.path.unlink()


def test_cpus_return_to_the_fallback_only_once_their_owner_has_been_moved(node):
    owner = node.guaranteed(2, {"movable": "true"})
    before = owner.cgroup.cpus
    node.manager.move([owner.id], 1)
    node.check()
    after = parse_cpulist(node.row(owner).cpus)
    assert node.fallback == POOL & ~before & ~after

    node.deliver()
    node.check()
    assert node.fallback == POOL & ~after


def test_a_stopped_owner_keeps_its_row_but_not_shared_cpus_that_another_is_granted(node):
    mixed = node.guaranteed(1.5, {"zones": "0:strict"})
    node.stop(mixed)
    assert node.row(mixed).cpus == mixed.cpus
    other = node.guaranteed(2, {"zones": "0:strict"})
    assert parse_cpulist(node.row(mixed).cpus) == mixed.cgroup.cpus & ~other.cgroup.cpus != mixed.cgroup.cpus


def test_a_partition_is_made_again_unless_the_agent_has_seen_it_end(node):
    owner = node.guaranteed(2)
    assert not node.row(owner).unified
    node.manager._updates.set_partition(node.manager.container(owner.id).delivery, "root")
    node.manager.update_node_resources()
    assert node.row(owner).unified == {"cpuset.cpus.partition": "root"}
    node.stop(owner)
    assert node.row(owner) is None


def test_a_stopped_containers_row_ends_with_its_claim(node):
    claim = node.claim("db", {0: 2})
    user = node.burstable(claim_tokens=(claim.token,))
    node.stop(user)
    assert parse_cpulist(node.row(user).cpus) == claim.cpus
    node.release(claim)
    assert node.row(user) is None


def test_an_owner_that_was_down_when_the_agent_started_is_listed_from_its_next_run(node):
    owner = node.guaranteed(2)
    node.stop(owner)
    node.restart()
    assert node.fallback == POOL & ~owner.cgroup.cpus
    node.create(owner.sandbox, "main", builders.demand(2))
    assert node.row(owner).cpus == owner.cpus


def test_observe_mode_and_a_release_delete_the_table(node):
    node.reconfigure(mode="observe")
    assert not node.path.exists()
    node.reconfigure()
    assert node.path.exists()
    node.manager.release()
    node.check()
    assert not node.path.exists()


def test_an_untouched_container_that_the_guard_pinned_gets_every_cpu_back(node):
    pod = builders.sandbox("network", Qos.BURSTABLE, namespace="kube-system", annotations={"pool": "untouched"})
    created = builders.container(pod, "main", builders.demand(0.1), guarded=True)
    node.sandboxes[pod.id] = pod
    running = node.running[created.id] = builders.Running(pod, created, created.current._replace(cpus=POOL))
    node.restart()
    assert running.cpus == "0-15"


def test_no_row_ever_names_anothers_cpus(node):
    chance = random.Random(1)
    for _ in range(300):
        some = chance.choice([*node.running.values(), None])
        steps = [lambda: node.guaranteed(chance.choice([1, 1.5, 2, 3])), node.restart, node.check]
        if some:
            steps += [partial(node.delete, some)] * 2 + [partial(node.resize, some, chance.choice([1, 2, 4]))]
        with suppress(Refusal):
            chance.choice(steps)()
        owners = [entry for entry in node.manager.containers() if entry.own_cpus]
        granted = union(entry.own_cpus for entry in owners)
        assert node.fallback
        assert not node.fallback & granted
        for entry in owners:
            running = node.running[entry.container.id]
            assert node.row(running).cpus == running.cpus
            assert running.cgroup.cpus & granted == entry.own_cpus
