"""Defaults and reservations: nothing that the kubelet would run is refused or confined."""

import pytest

from numapin.config.file import read_config
from numapin.config.keys import Config, as_saved
from numapin.errors import Refusal
from numapin.host.kubelet import KubeletSettings
from numapin.manager.ports import EventKind
from numapin.model.workloads import Qos, Resources
from numapin.placement import capacity
from numapin.topology.cpuset import parse_cpulist
from numapin.topology.example import synthetic
from tests.support.builders import GIB, Node, demand, pod_object, spec

EIGHT = synthetic(1, 1, 4, 2)
FRACTION = KubeletSettings(reserved_millis=90)


def test_the_control_plane_runs_on_the_shared_and_the_reserved_cpus():
    node = Node()
    etcd, dns = node.burstable(0.1, namespace="kube-system"), node.burstable(0.1, 1, namespace="kube-system")
    assert (etcd.cpus, dns.cpus) == ("0-15", "0-15")
    pinned = node.guaranteed(2)
    assert (pinned.cpus, etcd.cpus, dns.cpus) == ("1,9", "0,2-8,10-15", "0,2-8,10-15")
    assert not node.told(EventKind.COMPROMISE)


def test_a_guaranteed_daemon_of_kube_system_gets_a_core():
    switch = Node().guaranteed(2, namespace="kube-system")
    assert (switch.cpus, switch.cgroup.quota) == ("1,9", -1)


def test_a_daemon_of_kube_system_waits_on_shared_cpus_unless_it_states_a_wish():
    node = Node()
    large = node.guaranteed(13)
    with pytest.raises(Refusal):
        node.guaranteed(2, {"pool": "exclusive"}, "kube-system")
    switch = node.guaranteed(2, namespace="kube-system")
    assert switch.cgroup.cpus == node.machine.online & ~large.cgroup.cpus
    assert "waiting: asked for 2 exclusive CPUs" in node.told(EventKind.COMPROMISE)[-1]
    node.delete(large)
    assert node.pool(switch) == "exclusive"


def test_requests_of_kube_system_that_fit_the_reserved_cpus_cost_no_grant():
    node = Node()
    node.burstable(2.5, namespace="kube-system")
    with pytest.raises(Refusal, match="only 13 of the 14"):
        node.guaranteed(14)
    assert node.guaranteed(13)


@pytest.mark.parametrize(("written", "cpus"), [(["kube-system"], "0,8"), ([], "1-7,9-15"), (None, "0-15")])
def test_reserved_namespaces_mean_the_same_after_being_stored(written, cpus):
    stored = as_saved(read_config({"reservedNamespaces": written}).to_json())
    assert Node(**stored).burstable(namespace="kube-system").cpus == cpus


def test_what_the_first_release_saved_still_confines_kube_system():
    assert Node(**as_saved({})).guaranteed(2, namespace="kube-system").cpus == "0,8"
    assert Config().reserved_namespaces == ("kube-system",)


@pytest.mark.parametrize("config", [{}, {"reservedCPUs": "0"}])
def test_a_database_may_take_all_cpus_but_the_reserved_one(config):
    node = Node(EIGHT, kubelet=FRACTION, **config)
    small = node.burstable(0.1)
    assert (node.guaranteed(7).cpus, small.cpus) == ("1-7", "0")


@pytest.mark.parametrize("config", [{"sharedOnReserved": 0}, {"reservedCPUs": "0,4"}])
def test_a_reservation_that_was_asked_for_is_no_room(config):
    node = Node(EIGHT, kubelet=FRACTION, **config)
    node.burstable(0.1)
    with pytest.raises(Refusal, match="shared containers request 100m"):
        node.guaranteed(node.manager.plan.ordinary.bit_count())


def test_shared_containers_get_the_reserved_cpu_only_while_they_need_it():
    node = Node(EIGHT, kubelet=FRACTION)
    node.guaranteed(6)
    first = node.burstable(1)
    assert first.cpus == "4"
    second = node.burstable(0.9)
    assert (first.cpus, second.cpus) == ("0,4", "0,4")
    assert "on the reserved CPUs too" in node.decision(first).rule
    node.delete(second)
    assert first.cpus == "4"


def test_available_cpus_bind_every_pool():
    node = Node(availableCPUs="4-7,12-15", reservedNamespaces=["infra"])
    own = node.create(node.pod("agent", namespace="numapin"), "agent", demand(0))
    others = [node.burstable(0, namespace=name) for name in ("infra", "kube-system", "default")]
    with pytest.raises(Refusal, match="must stay shared"):
        node.guaranteed(8)
    node.guaranteed(7)
    assert {each.cpus for each in (own, *others)} == {"15"}


@pytest.mark.parametrize("config", [{}, {"reservedNamespaces": ["kube-system"]}])
def test_only_the_available_part_of_the_reserved_cpus_is_used(config):
    node = Node(availableCPUs="0-7", **config)
    system, web = node.burstable(0, namespace="kube-system"), node.burstable(0)
    node.guaranteed(7)
    assert (system.cpus, web.cpus) == ("0", "0")


@pytest.mark.parametrize("config", [{}, {"wholeCores": "require"}, {"sharedOnReserved": "910m"}])
@pytest.mark.parametrize("requested", [0.01, 1, 2.5])
def test_what_is_published_is_the_most_that_can_be_granted(config, requested):
    node = Node(synthetic(1, 1, 5, 2), **config)
    node.burstable(requested)
    state = node.snapshots[-1]
    offered = capacity.extended_resources(state.plan, state.ledger, [], state.shared_requests)[capacity.EXCLUSIVE_CPUS]
    (zone,) = capacity.zones(state.plan, state.ledger, state.shared_requests, state.node.free_memory().left)
    assert zone.cpus.available == offered
    with pytest.raises(Refusal):
        node.guaranteed(offered + 1)
    assert node.guaranteed(offered).cgroup.cpus.bit_count() == offered


@pytest.mark.parametrize(
    ("count", "config", "fix"),
    [(1, {}, "add it to isolatedNamespaces"), (4, {"isolatedNamespaces": ["default"]}, "set isolatedCPUs: prefer")],
)
def test_a_refusal_names_the_idle_isolated_cpus_and_the_setting(count, config, fix):
    node = Node(synthetic(1, 1, 8, 1, isolated=parse_cpulist("1-7")), **config)
    with pytest.raises(Refusal, match=f"the isolated CPUs 1-7 are free, but .*{fix}"):
        node.guaranteed(count)
    node.reconfigure(isolatedNamespaces=["default"], isolatedCPUs="prefer")
    assert node.pool(node.guaranteed(count)) == "isolated"


def test_a_numa_node_without_isolated_cpus_is_not_said_to_be_full():
    node = Node(synthetic(2, 1, 4, 2, isolated=parse_cpulist("7,15")), isolatedNamespaces=["default"])
    decision = node.manager.decision(node.manager.container(node.guaranteed(1).id))
    assert str(decision.passed_over[0]) == "has 0 isolated CPUs free, of 1 needed"


@pytest.mark.parametrize("knows_pod", [False, True])
@pytest.mark.parametrize("annotation", ["single-numa-node", "same-node"])
def test_a_debug_container_runs_on_the_shared_cpus(annotation, knows_pod):
    node = Node()
    main = node.guaranteed(6, {annotation: "require"})
    if knows_pod:
        node.manager.pods_listed([pod_object(main.sandbox, main=spec(6))])
    assert node.create(main.sandbox, "debugger", Resources()).cpus == "4-7,12-15"
    node.delete(node.guaranteed(2))
    assert node.decision(next(reversed(node.running.values()))).rule.startswith("an ephemeral container")


def test_a_small_container_that_requires_one_node_joins_its_pod():
    node = Node()
    pod = node.pod("db", cpu=4.1, annotations={"single-numa-node": "require"})
    node.create(pod, "main", demand(4))
    assert node.create(pod, "exporter", demand(0.1)).cpus == "3,11"
    assert not node.told(EventKind.COMPROMISE)


@pytest.mark.parametrize("pod_comes_first", [True, False])
def test_a_request_above_256_cpus_is_read_from_the_pod_where_quotas_are_off(pod_comes_first):
    node = Node(synthetic(2, 1, 96, 2))
    pod = node.pod("large", cpu=256)
    pods = [pod_object(pod, main=spec(300))]
    node.manager.pods_listed(pods if pod_comes_first else [])
    large = node.create(pod, "main", Resources(256_000, 0, GIB))
    node.manager.pods_listed(pods)
    node.deliver()
    cpus = large.cgroup.cpus
    node.restart()
    assert (cpus.bit_count(), large.cgroup.cpus) == (300, cpus)


def test_a_shared_request_above_256_cpus_is_kept_from_grants():
    node = Node(synthetic(2, 1, 96, 2))
    pod = node.pod("large", qos=Qos.BURSTABLE, cpu=256)
    node.manager.pods_listed([pod_object(pod, main=spec(380))])
    node.create(pod, "main", Resources(256_000))
    with pytest.raises(Refusal, match="only 2 of"):
        node.guaranteed(4)


@pytest.mark.parametrize("restart", [False, True])
def test_a_container_that_waits_on_shared_cpus_keeps_its_room_when_all_are_placed_again(restart):
    node = Node(preferSharedCPUs=True)
    small, large = node.guaranteed(2), node.guaranteed(15)
    node.reconfigure()
    if restart:
        node.restart()
    assert (small.cpus, large.cpus) == ("1-7,9-15", "1-7,9-15")
