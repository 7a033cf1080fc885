"""What is written, and what is not, when things go wrong between a plan and its last eviction."""

import pytest
from prometheus_client import Counter

from numapin.cluster.pods import read_cluster_pod
from numapin.extender.evicting import RoomMaker
from numapin.extender.steering import Extender
from numapin.extender.waiting import Holds, Waiters
from numapin.kube.client import ApiError
from tests.support.cluster_objects import node
from tests.support.crowded_cluster import CrowdedCluster


class Cluster(CrowdedCluster):
    """Also the API server. The pod `urgent` needs both `one` and `two` to go, and has waited for 30 s."""

    def __init__(self):
        super().__init__("a")
        for name, cpus, zone in (("one", 1, 0), ("two", 1, 0), ("bare", 4, 1)):
            self.run(name, cpus, "a", zone, owner=None if name == "bare" else "ReplicaSet")
        condition = {"type": "PodScheduled", "status": "False", "message": "1 numapin: no room"}
        urgent = self.submit("urgent", 6, priority=1, status={"conditions": [condition]})
        self.now, self.evicted, self.faults, self.on_dry_run = 0, [], {}, lambda: None
        self.holds = Holds(self.view)
        waiters = Waiters(self.view, self.holds, lambda: self.now)
        waiters.filtered(urgent, *Extender(self.view).filter(urgent, ["a"]))
        counters = (Counter(name, "", ["label"], registry=None) for name in ("plans", "evictions"))
        self.maker = RoomMaker(self, self.view, waiters, self.holds, 30, *counters, lambda: self.now)
        assert self.maker.next_due() is None
        self.now = 30

    async def make_room(self, leads=True):
        await self.maker.make_room(self.maker.next_due(), lambda: leads)

    def list(self, path, **_):
        kinds = {"nodes": [node("a")], "noderesourcetopologies": [self.topology("a")], "pods": self.documents.values()}
        return kinds.get(path.rpartition("/")[2], ())

    def find(self, path):
        document = self.documents[path.rpartition("/")[2]]
        return document | {"metadata": document["metadata"] | {"resourceVersion": "1"}}

    def patch(self, path, body):
        self.documents[path.split("/")[-2]]["status"] |= body["status"]

    def create(self, path, body, **query):
        if path.endswith("/eviction"):
            name = body["metadata"]["name"]
            assert body["deleteOptions"]["preconditions"] == {"uid": name}
            if status := self.faults.get((name, "dry" if query else "real")):
                raise ApiError("refused", status)
            if query:
                self.on_dry_run()
            else:
                assert self.holds.nodes == {"a"}
                self.evicted.append(name)


@pytest.fixture
def cluster():
    return Cluster()


async def test_the_node_is_closed_before_the_evictions_and_the_pod_gets_room_only_once_in_a_while(cluster):
    await cluster.make_room()
    assert (cluster.evicted, cluster.holds.nodes) == (["one", "two"], {"a"})

    cluster.view.pod_changed(read_cluster_pod(cluster.documents["urgent"]))
    cluster.now += 200
    assert cluster.maker.next_due() is None


async def test_a_replica_that_has_lost_the_lease_during_the_search_evicts_nobody(cluster):
    await cluster.make_room(leads=False)
    assert (cluster.evicted, cluster.holds.nodes) == ([], set())


async def test_nobody_is_evicted_while_kube_scheduler_preempts_for_the_pod(cluster):
    cluster.documents["urgent"]["status"]["nominatedNodeName"] = "b"
    await cluster.make_room()
    assert (cluster.evicted, cluster.holds.nodes) == ([], set())


@pytest.mark.parametrize(
    "change",
    [
        pytest.param(lambda cluster: cluster.change("urgent", node="b"), id="the pod is bound"),
        pytest.param(lambda cluster: cluster.change("bare", terminating=True), id="room comes by itself"),
        pytest.param(lambda cluster: cluster.submit("new", 3, on="a", zone=0), id="the plan no longer helps"),
    ],
)
async def test_nobody_is_evicted_if_things_change_during_the_search(cluster, change):
    cluster.on_dry_run = lambda: change(cluster)
    await cluster.make_room()
    assert (cluster.evicted, cluster.holds.nodes) == ([], set())


@pytest.mark.parametrize(
    ("step", "status", "evicted", "held"),
    [("dry", 429, [], set()), ("real", 429, ["one"], set()), ("real", 504, ["one"], {"a"})],
)
async def test_an_eviction_that_fails_ends_the_plan_and_the_next_waits(cluster, step, status, evicted, held):
    cluster.faults["two", step] = status
    with pytest.raises(ApiError):
        await cluster.make_room()
    assert (cluster.evicted, cluster.holds.nodes, cluster.maker.next_due()) == (evicted, held, None)
