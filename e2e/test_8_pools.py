"""The administrator gives cores to a workload whose manifest nobody may edit."""

import pytest

from e2e.harness import node
from e2e.harness.manifests import deployment, guaranteed, pod
from e2e.harness.residents import DB_CPUS, SHARED
from e2e.harness.shell import eventually
from e2e.harness.workloads import numbers

POOL = {"name": "llm", "namespaces": ["default"], "match": {"labels": {"app": "model"}}, "per": "container"}


@pytest.fixture
def pool(agent):
    with agent.configured(pools=[POOL]):
        yield


def test_a_burstable_deployment_gets_its_own_cores_and_keeps_them_when_the_store_is_lost(cluster, agent, pool, pods):
    # Freeing the lower core leaves the Deployment where a placement made afresh would not put it.
    pods.start(guaranteed("placeholder", 2))
    pods.create(deployment(pod("model", {"requests": {"cpu": 2}})))
    for attempt in eventually():
        with attempt:
            (found,) = cluster.get("pods", "--selector=app=model")["items"]
            assert found["status"]["phase"] == "Running"
    name = found["metadata"]["name"]
    before = pods.cgroup(name)
    pods.delete("placeholder")

    def assert_its_own():
        assert pods.cgroup(name) == before
        assert numbers(agent.status()["summary"]["pools"]["exclusive"]) == before.cpus | DB_CPUS
        assert pods.cgroup("web").cpus == SHARED - before.cpus

    assert found["status"]["qosClass"] == "Burstable"
    assert before.cpus in node.CORES
    for attempt in eventually():
        with attempt:
            assert_its_own()

    with agent.away():
        cluster.node.sh("rm /var/lib/numapin/ledger.db*")

    assert_its_own()
    assert pods.container(name)["restartCount"] == 0
    assert "llm" in cluster.numapin("explain", name)
    assert not pods.events(name, only="Warning")
