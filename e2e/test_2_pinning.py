"""Plain pods and claims draw on the same CPUs, and the cluster hears what is left."""

import math

from e2e.harness import node
from e2e.harness.manifests import claimant, cpu_claim, guaranteed, with_containers
from e2e.harness.residents import DB_CPUS, SHARED
from e2e.harness.shell import eventually
from e2e.harness.spinning import assert_unthrottled
from e2e.harness.workloads import numbers

SPARE = len(SHARED) - 1  # one CPU is kept for what web requests


def test_a_guaranteed_pod_gets_a_whole_core_and_a_burstable_pod_leaves_it(agent, pods):
    for attempt in eventually():
        with attempt:
            assert pods.cgroup("web").cpus == SHARED

    pods.start(guaranteed("app", 2))

    app = pods.cgroup("app")
    zone = node.zone_of(app.cpus)
    assert app.cpus in node.CORES
    assert app.mems == node.ZONES.keys()
    assert numbers(pods.environment("app")["NUMAPIN_MEMS"]) == {zone}
    assert numbers(pods.environment("app")["NUMAPIN_CPUS"]) == app.cpus
    assert app.cpus < SHARED
    assert pods.cgroup("web").cpus == SHARED - app.cpus
    for attempt in eventually():
        with attempt:
            assert agent.cpuset(zone, "exclusive") == app.cpus


def test_a_pod_that_spins_gets_the_time_of_its_cpu(cluster, agent, pods):
    pods.start(guaranteed("spinner", 1))

    for attempt in eventually():  # the pod's own quota is lifted just after the start
        with attempt:
            assert set(pods.cgroup("spinner").quotas) == {math.inf}
    assert_unthrottled(cluster, pods, "spinner")
    assert not pods.events("spinner", only="Warning")


def test_so_does_a_pod_that_ran_before_the_install(cluster, agent, pods):
    for attempt in eventually():
        with attempt:
            assert min(pods.cgroup("db").quotas) > len(DB_CPUS)
    assert_unthrottled(cluster, pods, "db")
    assert not pods.events("db", only="Warning")


def test_a_claim_takes_cpus_from_its_zone_and_its_release_gives_them_back(agent, pods):
    for attempt in eventually():
        with attempt:
            assert agent.cpuset(1, "shared") == node.ZONES[1]
            assert agent.exclusive_cpus() == SPARE

    pods.start(cpu_claim("worker", zone=1, cpus=2), claimant("worker"))

    claimed = pods.cgroup("worker").cpus
    assert len(claimed) == 2
    assert claimed < node.ZONES[1]
    assert pods.cgroup("web").cpus == SHARED - claimed
    for attempt in eventually():
        with attempt:
            assert agent.cpuset(1, "shared") == node.ZONES[1] - claimed
            assert agent.exclusive_cpus() == SPARE - 2

    # The kubelet unprepares a claim after the pod has stopped, and nothing else starts or stops on this node.
    pods.delete("worker")

    for attempt in eventually():
        with attempt:
            assert agent.cpuset(1, "shared") == node.ZONES[1]
            assert agent.exclusive_cpus() == SPARE
            assert pods.cgroup("web").cpus == SHARED


def test_each_request_of_a_claim_has_its_own_cpus_and_one_may_add_the_shared_ones(agent, pods):
    claim = cpu_claim("pair", zone=1, cpus=1)
    (request,) = claim["spec"]["devices"]["requests"]
    mixed = {"requests": ["poll"], "opaque": {"driver": "cpu.numapin.dev", "parameters": {"sharedCPUs": True}}}
    names = ("plain", "poll")
    claim["spec"]["devices"] = {"requests": [request | {"name": name} for name in names], "config": [mixed]}
    uses = {name: {"claims": [{"name": "cpus", "request": name}]} for name in names}

    pods.start(claim, with_containers(claimant("pair"), **uses))

    plain, poll = (numbers(pods.environment(f"pair/{name}")["NUMAPIN_CPUS"]) for name in names)
    assert (len(plain), len(poll), len(plain | poll)) == (1, 1, 2)
    assert pods.cgroup("pair/plain").cpus == plain
    assert pods.cgroup("pair/poll").cpus == SHARED - plain
    assert pods.cgroup("web").cpus == SHARED - plain - poll


def test_a_claim_for_a_whole_zone_leaves_nothing_there(agent, pods):
    pods.start(cpu_claim("greedy", zone=1, cpus=4), claimant("greedy"))

    assert pods.cgroup("greedy").cpus == node.ZONES[1]
    assert pods.cgroup("web").cpus == node.ZONES[2]
    for attempt in eventually():
        with attempt:
            assert agent.cpuset(1, "shared") == set()

    pods.create(cpu_claim("late", zone=1, cpus=1), claimant("late"))

    assert "cannot allocate all claims" in pods.await_unschedulable("late")
    assert pods.status("late")["phase"] == "Pending"
    pods.delete("late")  # or it would start as soon as the first claim ends
