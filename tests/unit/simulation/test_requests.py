"""`simulate` and `rank` count a pod's requests as kube-scheduler does."""

import pytest

from tests.support.cluster_objects import pod, topology
from tests.support.manifests import placed
from tests.unit.cluster.test_fit import outcome


@pytest.mark.parametrize(
    ("spec", "asked"),
    [
        ({"resources": {"requests": {"memory": "10Ti"}}}, "10Ti of memory"),
        ({"overhead": {"memory": "199Gi"}}, "200Gi of memory"),
        ({"resources": {"limits": {"hugepages-1Gi": "2Gi"}}}, "2Gi of hugepages-1Gi"),
    ],
)
def test_a_pod_that_is_too_large_only_as_a_whole_fits_nowhere(spec, asked):
    large, published = pod("db", 1, **spec), topology("n", 8, 8, more=[("hugepages-1Gi", "0")])
    assert f"the pod stays Pending: it requests {asked}" in placed(large)["db/c0"]
    assert outcome(large, published).reason == f"it has less than {asked} unrequested"


def test_a_bound_pod_counts_with_its_pod_level_request_and_its_overhead():
    bound = pod("big", 1, resources={"requests": {"memory": "64Gi"}}, overhead={"memory": "60Gi"})
    assert outcome(pod("db", 1, memory="5Gi"), topology("n", 8, 8), bound=[bound]).detail == "4Gi of memory left"
