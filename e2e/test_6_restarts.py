"""Exclusive CPUs stay put, and stay their owner's, whatever restarts."""

import json

import pytest

from e2e.harness import node
from e2e.harness.manifests import burstable, claimant, cpu_claim, guaranteed
from e2e.harness.residents import DB_CPUS, SHARED
from e2e.harness.shell import CommandError, eventually
from e2e.harness.workloads import numbers

# Logs the container's CPUs and memory nodes, and again whenever they change, so that a passing move shows too.
WATCH_CPUSET = """
cd /sys/fs/cgroup
while :; do
    read cpus <cpuset.cpus.effective; read mems <cpuset.mems.effective
    [ "$cpus $mems" = "$last" ] || echo "$cpus $mems"
    last="$cpus $mems"; sleep 1
done
"""


class Owners:
    """Pods with exclusive CPUs: one that has grown, one that has shrunk, and one with a claim.

    A CRI-O that has restarted reports the sizes with which the containers were created.
    """

    def __init__(self, cluster, agent, pods):
        self._cluster, self._agent, self._pods = cluster, agent, pods
        pods.start(
            _on_zone(1, "placeholder", 2),
            _on_zone(2, "shrunk", 2),
            cpu_claim("claimant", zone=2, cpus=2),
            claimant("claimant", script=WATCH_CPUSET),
        )
        # Freeing the lower core leaves this pod where a placement made afresh would not put it.
        pods.start(_on_zone(1, "grown", 1))
        pods.delete("placeholder")
        sizes = {"grown": 2, "shrunk": 1, "claimant": 2}
        for name in ("grown", "shrunk"):
            pods.resize(name, sizes[name])
        for attempt in eventually():
            with attempt:
                self.cgroups = {name: pods.cgroup(name) for name in sizes}
                self.cpus = {cpu for cgroup in self.cgroups.values() for cpu in cgroup.cpus}
                self._logs = {name: cluster.kubectl("logs", name) for name in sizes}
                for name, cgroup in self.cgroups.items():
                    assert len(cgroup.cpus) == sizes[name]
                    assert list(map(numbers, self._logs[name].split()[-2:])) == [cgroup.cpus, cgroup.mems]
                assert pods.cgroup("web").cpus == SHARED - self.cpus

    def assert_unmoved(self):
        self._agent.await_ready()
        assert numbers(self._agent.status()["summary"]["pools"]["exclusive"]) == self.cpus | DB_CPUS
        assert self._pods.cgroup("web").cpus == SHARED - self.cpus
        for name, before in self.cgroups.items():
            now = self._pods.cgroup(name)
            assert (now.cpus, now.mems) == (before.cpus, before.mems)
            assert min(now.quotas) > len(now.cpus)
            assert self._cluster.kubectl("logs", name) == self._logs[name]
        for name in (*self.cgroups, "db"):
            assert not self._pods.events(name, only="Warning")


def _on_zone(zone, name, cpus):
    # A container with one CPU would prefer an isolated one, and be warned that it got none.
    wishes = {"numapin.dev/zones": f"{zone}:strict", "numapin.dev/isolated": "off"}
    return guaranteed(name, cpus, script=WATCH_CPUSET, annotations=wishes)


@pytest.fixture(scope="module")
def owners(cluster, agent, lasting_pods):
    return Owners(cluster, agent, lasting_pods)


def test_the_guard_stands_in_for_the_agent_which_returns_with_its_reasoning(cluster, agent, owners, pods):
    def reasoning():
        return json.loads(cluster.numapin("explain", "grown", "--output=json"))["containers"][0]["reasoning"]

    def first_cpus(pod):
        return numbers(cluster.kubectl("logs", pod).split()[0])

    before = reasoning()

    with agent.away():
        pods.create(guaranteed("patient", 2, script=WATCH_CPUSET))
        pods.start(burstable("meanwhile", script=WATCH_CPUSET))

        for attempt in eventually():
            with attempt:
                assert "numapin" in pods.container("patient")["state"]["waiting"]["message"]
        assert first_cpus("meanwhile") == SHARED - owners.cpus

    for attempt in eventually():
        with attempt:
            assert first_cpus("patient") in node.CORES
            assert pods.cgroup("meanwhile").cpus == SHARED - owners.cpus - first_cpus("patient")
    pods.delete("patient")
    for attempt in eventually():
        with attempt:
            assert pods.cgroup("web").cpus == SHARED - owners.cpus
    owners.assert_unmoved()
    assert reasoning() == before


def test_a_pod_that_forges_the_claim_variable_gets_nothing(owners, pods):
    variables = pods.environment("claimant")
    (claim_variable,) = (name for name in variables if name.startswith("NUMAPIN_CLAIM_"))
    claim_uid = claim_variable.removeprefix("NUMAPIN_CLAIM_").replace("_", "-")
    # Everything that someone who can read the claim could know.
    forged = {claim_variable: claim_uid, "NUMAPIN_CLAIM_x": variables["NUMAPIN_CPUS"], "NUMAPIN_CPUS": "8-9"}

    pods.start(burstable("forger", env=[{"name": name, "value": value} for name, value in forged.items()]))

    assert pods.cgroup("forger").cpus == SHARED - owners.cpus
    owners.assert_unmoved()


def test_a_helm_upgrade_moves_nothing(agent, owners):
    old_pod = agent.pod_name()

    agent.upgrade(podAnnotations={"replaces": old_pod})

    owners.assert_unmoved()
    assert agent.pod_name() != old_pod


def test_restarting_the_runtime_moves_nothing_and_undoes_no_resize(cluster, agent, owners):
    same_agent = agent.container()["containerID"]

    cluster.node.sh(f"systemctl restart {cluster.node.runtime.unit}")

    owners.assert_unmoved()
    assert agent.container()["containerID"] == same_agent


def test_killing_the_agent_moves_nothing(agent, owners):
    agent.kill()

    owners.assert_unmoved()


def test_a_cpuset_changed_by_someone_else_is_reported_and_put_back(owners, pods):
    shared = SHARED - owners.cpus
    pods.start(burstable("squeezed"))

    pods.in_cgroup("web", "echo 0-11 >$scope/cpuset.cpus")
    pods.in_cgroup("squeezed", f"echo {min(shared)} >cpuset.cpus")  # under crun, this leaves the scope as it was

    for attempt in eventually():
        with attempt:
            for name in ("web", "squeezed"):
                assert pods.cgroup(name).cpus == shared
                assert "PinningDrifted" in pods.events(name)
    owners.assert_unmoved()  # the same check has passed over them


def test_restarting_the_kubelet_moves_nothing_and_the_slice_returns(cluster, agent, owners):
    (deleted,) = agent.slices()

    cluster.restart_kubelet()

    for attempt in eventually():
        with attempt:
            (returned,) = agent.slices()
            assert returned["metadata"]["uid"] != deleted["metadata"]["uid"]
            assert returned["spec"]["devices"] == deleted["spec"]["devices"]
    owners.assert_unmoved()


def test_the_agents_token_cannot_write_another_nodes_objects(cluster, agent, pods):
    uid = agent.pod()["metadata"]["uid"]
    token = cluster.node.sh(f"cat /var/lib/kubelet/pods/{uid}/volumes/*projected/*/token")
    pods.create({"apiVersion": "v1", "kind": "Node", "metadata": {"name": "node2"}})
    capacity = {"status": {"capacity": {"numapin.dev/exclusive-cpus": "1"}}}

    def write(method, path, body):
        cluster.control_plane.request(token, method, f"{path}?dryRun=All", body)

    write("PATCH", f"/api/v1/nodes/{node.NAME}/status", capacity)
    with pytest.raises(CommandError, match="its own node"):
        write("PATCH", "/api/v1/nodes/node2/status", capacity)
    for plural, own in (("noderesourcetopologies", cluster.get("nrt", node.NAME)), ("resourceslices", *agent.slices())):
        theirs = json.loads(json.dumps(own).replace(node.NAME, "node2")) | {"metadata": {"name": "node2"}}
        with pytest.raises(CommandError, match="its own node"):
            write("POST", f"/apis/{own['apiVersion']}/{plural}", theirs)
