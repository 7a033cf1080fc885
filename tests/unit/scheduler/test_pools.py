"""On a node with pools, a pod of any QoS class may get CPUs or be refused."""

import pytest

from tests.support.cluster_objects import pod
from tests.support.steering import Steering

WEB = {"name": "web", "namespaces": ["default"], "match": {"labels": {"app": "web"}}}


def member(name, cpu=None, app="web", namespace="default"):
    made = pod(name, 1)
    made["spec"]["containers"][0]["resources"] = {"requests": {"cpu": str(cpu)}} if cpu else {}
    made["metadata"] |= {"labels": {"app": app}, "namespace": namespace}
    return made


@pytest.fixture
def steering():
    return Steering()


def test_a_full_pool_refuses_only_its_own_members(steering):
    steering.add_node("a", pools=[WEB | {"per": "node", "maxCPUs": 4}])
    steering.bound(member("first", 3), "a")
    reason = "numapin: container c0: pool web: its instance would have more than maxCPUs"
    assert steering.filter(member("second", 2)).refused == {"a": reason}
    for other in (member("second", 1), member("second", 2, app="db"), member("second", 2, namespace="other")):
        assert steering.filter(other).passed == ["a"]


def test_a_best_effort_member_counts_once_and_frees_its_instance(steering):
    steering.add_node("a", pools=[WEB | {"per": "pod", "minCPUs": 4}])
    uid = steering.bound(member("idle"), "a").uid
    assert steering.free("a") == [2, 8]
    steering.start(member("idle"), "a")
    assert (steering.free("a"), steering.free("a", without={uid})) == ([2, 8], [6, 8])


def test_a_member_goes_where_its_pool_is_and_joins_an_instance_that_has_room(steering):
    steering.add_node("no pool")
    for name in ("unused", "used"):
        steering.add_node(name, pools=[WEB | {"per": "node", "minCPUs": 4}])
    assert steering.best(member("first", 1)) == ["unused", "used"]
    steering.start(member("first", 1), "used")
    assert steering.best(member("second", 1)) == ["used"]
    assert steering.best(member("other", 1, app="db")) == ["no pool", "unused", "used"]
