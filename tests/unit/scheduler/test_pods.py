"""A pod's spec is read once, however often the pod is seen."""

import pytest

from numapin.cluster.needs import read_needs
from numapin.scheduler import pods
from numapin.scheduler.pods import read_cluster_pod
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
    assert read_cluster_pod(before).needs == read_needs(before).needs
    assert read_cluster_pod(after).needs == read_needs(after).needs != read_needs(before).needs


def test_a_pod_that_is_bound_and_starts_is_not_read_again(monkeypatch):
    monkeypatch.setattr(pods, "_recent_specs", {})
    first = read_cluster_pod(pod("db", 2))
    monkeypatch.delattr(pods, "read_needs")
    started = read_cluster_pod(pod("db", 2, nodeName="a") | {"status": {"phase": "Running"}})
    assert started == first._replace(node="a", phase="Running")
