"""A pod's spec is read once, however often the pod is seen."""

import pytest

from numapin.cluster import pods
from numapin.cluster.pods import ROOM_MADE, Hold, read_cluster_pod
from numapin.kube.pods import read_pod
from tests.support.cluster_objects import pod

RAISED = pod("db", "500m", resources={"requests": {"cpu": "4"}})
PENDING_RESIZE = {"conditions": [{"type": "PodResizePending"}], "resources": {"requests": {"cpu": "2"}}}
CLAIMING = pod("db", 2, resourceClaims=[{"name": "own", "resourceClaimTemplateName": "cpus"}])
CLAIMING["spec"]["containers"][0]["resources"]["claims"] = [{"name": "own"}]
IMPLIED = {"resourceClaimName": "db-1", "requestMappings": [{"containerName": "c0", "requestName": "cpus"}]}


def with_metadata(document, **metadata):
    return document | {"metadata": document["metadata"] | metadata}


@pytest.mark.parametrize(
    ("before", "after"),
    [
        (pod("db", 2), pod("db", 4)),
        (pod("db", 2), pod("db", 2, annotations={"single-numa-node": "require"})),
        (pod("db", 2), with_metadata(pod("db", 2), labels={"tier": "gold"})),
        (pod("db", 2), with_metadata(pod("db", 2), namespace="shop")),
        (pod("db", 2), with_metadata(pod("db", 2), deletionTimestamp="2026-01-01T00:00:00Z")),
        (pod("db", 2), pod("db", 2) | {"status": {"extendedResourceClaimStatus": IMPLIED}}),
        (CLAIMING, CLAIMING | {"status": {"resourceClaimStatuses": [{"name": "own", "resourceClaimName": "db-1"}]}}),
        (RAISED, RAISED | {"status": PENDING_RESIZE}),
    ],
)
def test_a_change_that_bears_on_placement_is_seen(before, after):
    first, second = (read_cluster_pod(each).demand for each in (before, after))
    assert first.key != second.key
    assert (second.pod.containers, second.requests) == (read_pod(after).containers, read_pod(after).requests())


def test_a_pod_that_is_bound_and_starts_is_not_read_again(monkeypatch):
    monkeypatch.setattr(pods, "_recent_specs", {})
    first = read_cluster_pod(pod("db", 2))
    monkeypatch.delattr(pods, "read_pod")
    started = read_cluster_pod(pod("db", 2, nodeName="a") | {"status": {"phase": "Running"}})
    assert started == first._replace(node="a", phase="Running")


def test_replicas_share_their_demand_although_their_volumes_differ():
    first, second = (read_cluster_pod(pod(name, 2, volumes=[{"name": f"token-{name}"}])) for name in "ab")
    assert first.demand is second.demand


@pytest.mark.parametrize(
    ("messages", "expected"),
    [
        (["failed to create container: numapin: no room"], ("numapin", "no room")),
        (["numapin-guard: the agent is away"], ("numapin-guard", "the agent is away")),
        (["numapin-guard: the agent is away", "numapin: no room"], ("numapin", "no room")),
        (["no such image"], ("", "")),
    ],
)
def test_a_refusal_is_read_with_its_source(messages, expected):
    statuses = [{"state": {"waiting": {"reason": "CreateContainerError", "message": each}}} for each in messages]
    read = read_cluster_pod(pod("db", 2) | {"status": {"containerStatuses": statuses}})
    assert (read.refused_by, read.refusal) == expected


@pytest.mark.parametrize(("message", "hold"), [(str(Hold("a", 90)), Hold("a", 90)), ("node=a", None), ("a b", None)])
def test_a_hold_is_read_from_its_condition(message, hold):
    conditions = [{"type": ROOM_MADE, "message": message}]
    assert read_cluster_pod(pod("db", 2) | {"status": {"conditions": conditions}}).hold == hold
