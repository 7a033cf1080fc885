"""The administrator gives cores to a workload whose manifest nobody may edit."""

import pytest

from e2e.harness import node
from e2e.harness.manifests import deployment, guaranteed, pod
from e2e.harness.residents import DB_CPUS, SHARED
from e2e.harness.shell import eventually
from e2e.harness.workloads import numbers

POOLS = [
    {"name": "llm", "namespaces": ["default"], "match": {"labels": {"app": "model"}}, "per": "container"},
    {"name": "batch", "namespaces": ["default"], "match": {"qos": "BestEffort"}, "background": True},
]


@pytest.fixture(scope="module", autouse=True)
def pools(agent):
    with agent.configured(pools=POOLS):
        yield


def test_a_burstable_deployment_gets_its_own_cores_and_keeps_them_when_the_store_is_lost(cluster, agent, pods):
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
    assert "matches the pool llm" in cluster.numapin("explain", name)
    assert not pods.events(name, only="Warning")


def test_a_background_pod_is_idle_to_the_kernel_and_still_leaves_exclusive_cpus(cluster, pods):
    applies = cluster.node.runtime.oci_runtime == "runc"  # under crun it runs as usual, with an Event
    pods.start(pod("chores"))
    assert int(pods.in_cgroup("chores", "cat cpu.idle")) == applies

    # The kernel refuses a weight for an idle cgroup, so an update that carried one would fail.
    pods.start(guaranteed("later", 2))

    assert pods.cgroup("chores").cpus == SHARED - pods.cgroup("later").cpus
    pods.delete("later")
    for attempt in eventually():
        with attempt:
            assert pods.cgroup("chores").cpus == SHARED
            assert ("cpu.idle is not applied" in str(pods.events("chores", only="Warning"))) != applies
    assert int(pods.in_cgroup("chores", "cat cpu.idle")) == applies
