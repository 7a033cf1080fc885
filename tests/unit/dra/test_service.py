"""The real manager and CDI directory behind the kubelet's two calls."""

import asyncio
import errno
import json
from pathlib import Path

import pytest

from numapin.backoff import Backoff
from numapin.dra import service
from numapin.dra.cdi import CdiDirectory, recover_claims
from numapin.dra.wire.dra_pb2 import ClaimsRequest
from numapin.errors import StoreError
from numapin.kube.client import ApiError
from numapin.manager.manager import ResourceManager
from numapin.model.ledger import Ledger
from numapin.model.workloads import ClaimUse, Container, Pod, PodContainer, Qos, Sandbox
from numapin.placement.devices import DRIVER
from tests.support.kubelet import allocated_claim
from tests.support.snapshots import PLAN


class Node:
    """Plays the store, the publisher and the API server."""

    def __init__(self, cdi_dir):
        self.cdi_dir = cdi_dir
        self.stored, self.saves_left = Ledger(), 1000
        self.published, self.publisher_broken = [], False
        self.disk_ready, self.sync_error = asyncio.Event(), None
        self.disk_ready.set()
        self.documents, self.api_errors = {}, []
        self.manager = ResourceManager(PLAN, self.stored, self, self, lambda notice: None)
        self.manager.synchronize([], [])
        self.published.clear()
        self.service = service.ClaimService(self.manager, self, CdiDirectory(cdi_dir), "node1", self.synced)

    def save(self, ledger):
        if not self.saves_left:
            raise StoreError("database or disk is full")
        self.stored, self.saves_left = ledger, self.saves_left - 1

    async def synced(self):
        await self.disk_ready.wait()
        if self.sync_error:
            raise self.sync_error

    def find(self, path):
        try:
            return self.get(path)
        except KeyError:
            return None

    def publish(self, snapshot):
        if self.publisher_broken:
            raise RuntimeError("broken")
        self.published.append(snapshot)

    def get(self, path):
        if self.api_errors:
            raise self.api_errors.pop(0)
        return self.documents[path.rpartition("/")[2]]

    async def prepare(self, *claims, driver=DRIVER):
        for claim in claims:
            self.documents.setdefault(claim["metadata"]["name"], claim)
        answers = (await self.service.prepare(driver, references(claims))).claims
        return answers[claims[0]["metadata"]["uid"]] if len(claims) == 1 else answers

    async def unprepare(self, claim):
        return (await self.service.unprepare(references([claim]))).claims[claim["metadata"]["uid"]]

    def holdings(self):
        """The claims in memory, in the store and in CDI files."""
        places = self.manager.ledger.claims.values(), self.stored.claims.values(), recover_claims(self.cdi_dir)
        return [[grant.name for grant in grants] for grants in places]


def references(claims):
    return ClaimsRequest(claims=[claim["metadata"] for claim in claims])


NOTHING, ONLY_DB = [[], [], []], [["db"], ["db"], ["db"]]


@pytest.fixture
def node(tmp_path, monkeypatch):
    monkeypatch.setattr(Backoff, "delay", lambda _: 0)
    return Node(tmp_path / "cdi")


@pytest.fixture
def claim():
    return allocated_claim("db", {"numa-1": 2})


@pytest.fixture(params=[errno.ENOSPC, errno.EROFS], ids=["full", "read-only"])
def disk_error(request):
    def fail(*_, **__):
        raise OSError(request.param, "the disk says no")

    return fail


async def test_prepare_and_unprepare_each_refresh_once(node, claim):
    (device,) = (await node.prepare(claim)).devices
    assert (device.pool_name, device.device_name, device.request_names) == ("node1", "numa-1", ["cpus"])
    assert node.holdings() == ONLY_DB
    assert not (await node.unprepare(claim)).error
    assert node.holdings() == NOTHING
    assert [snapshot.ledger.exclusive.bit_count() for snapshot in node.published] == [2, 0]


async def test_a_failing_refresh_fails_neither(node, claim):
    node.publisher_broken = True
    assert not (await node.prepare(claim)).error
    assert node.holdings() == ONLY_DB
    assert not (await node.unprepare(claim)).error
    assert node.holdings() == NOTHING


async def test_a_repeat_gets_the_same_answer_and_a_lost_file_back(node, claim):
    first = await node.prepare(claim)
    next(node.cdi_dir.iterdir()).unlink()
    assert await node.prepare(claim) == first
    assert node.holdings() == ONLY_DB


async def test_one_bad_claim_gets_its_own_error(node, claim):
    greedy = allocated_claim("greedy", {"numa-0": 7})
    answers = await node.prepare(greedy, claim)
    assert "cannot prepare claim default/greedy: device numa-0" in answers[greedy["metadata"]["uid"]].error
    assert node.holdings() == ONLY_DB


async def test_admin_access_gets_its_device_but_no_cpus(node, claim):
    claim["status"]["allocation"]["devices"]["results"][0] |= {"adminAccess": True, "request": "cpus/large"}
    (device,) = (await node.prepare(claim)).devices
    assert (device.request_names, device.cdi_device_ids, node.holdings()) == (["cpus"], [], NOTHING)


@pytest.mark.parametrize(
    ("found", "message"),
    [
        (lambda claim: allocated_claim("db", {"numa-1": 2}), "replaced by another claim"),
        (lambda claim: claim | {"status": {}}, "allocated it no device"),
        (lambda claim: json.loads(json.dumps(claim).replace("node1", "node2")), 'on node "node2"'),
    ],
)
async def test_the_object_must_be_this_claim_allocated_here(node, claim, found, message):
    node.documents["db"] = found(claim)
    assert message in (await node.prepare(claim)).error
    assert node.holdings() == NOTHING


@pytest.mark.parametrize(("statuses", "succeeds"), [((0, 429), True), ((503,) * 3, False), ((404,), False)])
async def test_a_passing_api_failure_is_retried(node, claim, statuses, succeeds):
    node.api_errors = [ApiError("not now", status) for status in statuses]
    assert (await node.prepare(claim)).error == ("" if succeeds else "cannot prepare claim default/db: not now")


async def test_a_new_claim_for_the_compatible_driver_is_refused_once_its_option_is_off(node):
    claim = allocated_claim("db", {"cpudevnuma001": 2}, driver="dra.cpu")
    assert "dra.draCPUCompatibility" in (await node.prepare(claim, driver="dra.cpu")).error
    assert node.holdings() == NOTHING


async def test_a_standalone_agent_says_that_it_cannot_prepare(node, claim):
    node.service = service.ClaimService(node.manager, None, CdiDirectory(node.cdi_dir), "node1", node.synced)
    assert "--standalone" in (await node.prepare(claim)).error


@pytest.mark.parametrize("uid", ["never-prepared", "../../x", ""])
async def test_an_unknown_claim_unprepares_even_on_a_failing_disk(node, uid, monkeypatch, disk_error):
    node.saves_left = 0
    monkeypatch.setattr(Path, "unlink", disk_error)
    assert not (await node.unprepare({"metadata": {"uid": uid}})).error


async def test_a_grant_that_cannot_be_stored_is_not_answered(node, claim):
    node.saves_left = 0
    assert "disk is full" in (await node.prepare(claim)).error
    assert node.holdings() == NOTHING


@pytest.mark.parametrize("step", ["pathlib.Path.mkdir", "os.open", "json.dump", "pathlib.Path.replace"])
async def test_a_failed_cdi_step_is_rolled_back_and_a_retry_succeeds(node, claim, monkeypatch, disk_error, step):
    with monkeypatch.context() as disk:
        disk.setattr(step, disk_error)
        assert "cannot write a CDI file" in (await node.prepare(claim)).error
    assert node.holdings() == NOTHING
    assert list(node.cdi_dir.glob("*")) == []
    assert node.published[-1].ledger.exclusive == 0
    assert not (await node.prepare(claim)).error


async def test_a_rollback_that_cannot_be_stored_is_finished_by_the_unprepare(node, claim, monkeypatch, disk_error):
    node.saves_left = 1
    monkeypatch.setattr("json.dump", disk_error)
    assert "cannot write a CDI file" in (await node.prepare(claim)).error
    node.saves_left = 1
    assert not (await node.unprepare(claim)).error
    assert node.holdings() == NOTHING


async def test_a_failed_repeat_releases_nothing(node, claim, monkeypatch, disk_error):
    await node.prepare(claim)
    monkeypatch.setattr("json.dump", disk_error)
    assert (await node.prepare(claim)).error
    assert node.holdings() == ONLY_DB


async def test_an_unprepare_that_cannot_be_stored_changes_nothing(node, claim):
    await node.prepare(claim)
    node.saves_left = 0
    assert "disk is full" in (await node.unprepare(claim)).error
    assert node.holdings() == ONLY_DB


async def test_a_claim_that_cannot_be_synced_holds_nothing(node, claim):
    node.sync_error = StoreError("cannot sync")
    assert "cannot sync" in (await node.prepare(claim)).error
    assert node.holdings() == NOTHING


async def test_a_claim_that_is_released_while_the_disk_is_busy_is_not_answered(node, claim):
    node.disk_ready.clear()
    preparing = asyncio.create_task(node.prepare(claim))
    while not node.manager.ledger.claims:
        await asyncio.sleep(0.001)
    node.manager.claim_released(claim["metadata"]["uid"])
    node.disk_ready.set()
    assert "it was released" in (await preparing).error


def start_on(node, claim, name):
    token = node.manager.ledger.claims[claim["metadata"]["uid"]].token
    containers = {"main": PodContainer(claims=(ClaimUse("db"),))}
    node.manager.pod_changed(Pod(name, "default", name, Qos.BEST_EFFORT, containers=containers))
    sandbox = Sandbox(name, name, "default", name, Qos.BEST_EFFORT)
    return node.manager.container_created(sandbox, Container(name, name, "main", claim_tokens=(token,))).own_cpus


@pytest.mark.parametrize(
    "found",
    [
        lambda claim: None,
        lambda claim: allocated_claim("db", {"numa-1": 2}),
        lambda claim: claim | {"status": {}},
        lambda claim: json.loads(json.dumps(claim).replace("node1", "node2")),
    ],
    ids=["deleted", "replaced", "deallocated", "elsewhere"],
)
async def test_a_leaked_claim_is_freed_once_its_object_and_its_containers_are_gone(node, claim, found):
    await node.prepare(claim)
    start_on(node, claim, "user")
    node.documents["db"] = found(claim)
    await node.service.free_leaked()
    assert node.holdings() == ONLY_DB
    node.manager.container_stopped("user")
    await node.service.free_leaked()
    assert node.holdings() == NOTHING


@pytest.mark.parametrize("statuses", [(), (0,), (403,), (503,)])
async def test_a_claim_stays_while_its_object_does_or_may(node, claim, statuses):
    await node.prepare(claim)
    node.api_errors = [ApiError("not now", status) for status in statuses]
    await node.service.free_leaked()
    assert node.holdings() == ONLY_DB


@pytest.mark.parametrize("in_use", [False, True])
async def test_a_new_claim_may_have_the_name_of_a_leaked_one(node, claim, in_use):
    await node.prepare(claim)
    old_cpus = start_on(node, claim, "old") if in_use else 0
    node.documents["db"] = successor = allocated_claim("db", {"numa-1": 4})
    assert not (await node.prepare(successor)).error
    assert (start_on(node, successor, "new") & ~old_cpus).bit_count() == 4
    assert (claim["metadata"]["uid"] in node.manager.ledger.claims) == in_use
