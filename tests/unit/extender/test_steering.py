"""Filter and prioritize. A node has 6 and 8 usable CPUs on its two NUMA nodes, less those that `add_node` takes."""

from random import Random

import pytest

from numapin.cluster.node_objects import NodeObject
from numapin.cluster.view import NodeReport
from numapin.errors import Refusal
from numapin.extender.steering import ALWAYS_ASKED, ENOUGH_DRY_RUNS
from numapin.placement.pods import allocate_pod
from numapin.topology.cpuset import parse_cpulist
from numapin.topology.example import synthetic
from tests.support.builders import GIB
from tests.support.cluster_objects import container, pod
from tests.support.steering import Steering

ZONE = "topology.kubernetes.io/zone"
ONE_NODE = {"single-numa-node": "require"}
SOFT_SPREAD = {"topologySpreadConstraints": [{"whenUnsatisfiable": "ScheduleAnyway"}]}
PREFERRED = {"preferredDuringSchedulingIgnoredDuringExecution": [{"weight": 1}]}


@pytest.fixture
def steering():
    return Steering()


@pytest.fixture
def dry_runs(monkeypatch):
    made = []
    monkeypatch.setattr(
        "numapin.cluster.dry_runs.allocate_pod", lambda *given: made.append(given) or allocate_pod(*given)
    )
    return made


def burstable(name, cpu, **details):
    made = pod(name, cpu, **details)
    made["spec"]["containers"][0]["resources"] = {"requests": {"cpu": str(cpu)}}
    return made


def test_a_node_that_would_only_split_the_pod_passes_and_scores_low(steering):
    steering.add_node("split", 2, 4)
    steering.add_node("whole", 6, 0)
    assert steering.filter(pod("db", 6)) == (["split", "whole"], {})
    assert steering.best(pod("db", 6)) == ["whole"]


def test_nodes_that_would_refuse_give_one_reason_whatever_their_figures(steering):
    steering.add_node("a", 2, 4)
    steering.add_node("b", 1, 6)
    steering.add_node("c")
    reason = "numapin: container c0: no room for 6 exclusive CPUs on one NUMA node"
    assert steering.filter(pod("db", 6, annotations=ONE_NODE)) == (["c"], {"a": reason, "b": reason})


def test_all_the_tightest_fits_share_the_top_score(steering):
    for name, taken in {"empty": (), "exact": (2, 0), "loose": (6, 2), "exact too": (6, 4)}.items():
        steering.add_node(name, *taken)
    assert steering.best(pod("db", 4)) == ["exact", "exact too"]


def test_a_pod_that_binds_slowly_is_sent_to_the_node_that_it_is_booked_on(steering):
    for name in "ab":
        steering.add_node(name)
    volumes = [{"persistentVolumeClaim": {}}]
    assert steering.best(pod("db", 4, volumes=volumes)) == ["a"]
    assert steering.best(burstable("web", 4, volumes=volumes)) == ["a", "b"]


def test_an_odd_pod_takes_the_tightest_fit_even_if_it_breaks_a_core(steering):
    steering.add_node("tight", 4, 8)
    steering.add_node("broken", 1, 8)
    assert steering.best(pod("db", 1)) == ["tight"]


def test_among_equally_full_numa_nodes_the_fullest_cache_wins(steering):
    two_caches = synthetic(1, 1, 8, 2, cores_per_cache=4)
    steering.add_node("even", topology=two_caches, availableCPUs="0-2,4-5,8-10,12-13")
    steering.add_node("uneven", topology=two_caches, availableCPUs="0-1,4-6,8-9,12-14")
    assert steering.best(pod("db", 2)) == ["uneven"]


def test_one_cache_counts_for_more_than_a_tight_fit(steering):
    two_caches = synthetic(1, 1, 8, 2, cores_per_cache=4)
    steering.add_node("tight", topology=two_caches, availableCPUs="0,8,3-4,11-12")
    steering.add_node("roomy", topology=two_caches)
    assert steering.best(pod("db", 4)) == ["roomy"]


@pytest.mark.parametrize(
    "preference", [SOFT_SPREAD, *({"affinity": {kind: PREFERRED}} for kind in ("nodeAffinity", "podAntiAffinity"))]
)
def test_a_pod_with_preferences_may_have_any_clean_node(steering, preference):
    for name, taken in {"empty": (), "exact": (2, 0), "split": (4, 6)}.items():
        steering.add_node(name, *taken)
    assert steering.best(pod("db", 4, **preference)) == ["empty", "exact"]


def test_nodes_without_a_readable_state_pass_unless_the_pod_requires_something(steering):
    steering.add_node("agent")
    steering.view.report_changed(NodeReport("older", None))
    names = ["agent", "older", "none"]
    assert steering.filter(pod("db", 15), names).passed == ["older", "none"]
    assert steering.filter(pod("db", 2, annotations=ONE_NODE), names).passed == ["agent"]
    assert steering.best(pod("db", 9), names) == ["agent"]  # split, but pinned
    assert steering.best(pod("db", 2), names) == ["agent"]
    assert steering.best(burstable("web", 1), names) == names


def test_shared_pods_keep_their_cpus_from_a_grant(steering):
    steering.add_node("a")
    steering.bound(burstable("web", 9), "a")
    assert steering.filter(pod("db", 5)).passed == ["a"]
    reason = "numapin: container c0: too few free CPUs beyond those that shared containers request"
    assert steering.filter(pod("db", 6)).refused == {"a": reason}


def test_a_shared_pod_avoids_a_node_whose_cpus_claims_have_taken(steering):
    steering.add_node("claimed", 6, 6)
    steering.add_node("a", 2, 0)
    steering.add_node("b")
    assert steering.filter(burstable("web", 3)).passed == ["claimed", "a", "b"]
    assert steering.best(burstable("web", 3)) == ["a", "b"]


def test_a_sidecar_keeps_its_cpus_and_an_init_container_gives_them_back(steering):
    steering.add_node("a", 0, 4, singleNUMANode="require")
    init = container("first", 5)
    assert steering.filter(pod("db", 5, initContainers=[init])).passed == ["a"]
    assert steering.filter(pod("db", 5, initContainers=[init | {"restartPolicy": "Always"}])).passed == []


@pytest.mark.parametrize("limits", [{"memory": "10Gi"}, {"hugepages-1Gi": "3Gi"}])
def test_memory_and_hugepages_must_fit_the_numa_node_too(steering, limits):
    machine = synthetic(2, 1, 4, 2, hugepages_per_node={GIB: 4 * GIB})
    steering.add_node("used", topology=machine)
    steering.add_node("empty", topology=machine)
    for name in ("one", "two"):
        steering.bound(pod(name, 2, limits=limits), "used")
    assert steering.best(pod("db", 2, limits=limits)) == ["empty"]
    assert steering.filter(pod("db", 2, limits=limits, annotations=ONE_NODE)).passed == ["empty"]


def test_isolated_cpus_are_told_from_ordinary_ones(steering):
    steering.add_node("plain", isolatedNamespaces=["default"])
    steering.add_node(
        "isolating", topology=synthetic(2, 1, 4, 2, isolated=parse_cpulist("6-7,14-15")), isolatedNamespaces=["default"]
    )
    reason = "numapin: container c0: no room for 4 exclusive CPUs among the isolated CPUs"
    assert steering.filter(pod("db", 4, annotations={"isolated": "require"})) == (["isolating"], {"plain": reason})
    assert steering.best(pod("db", 4, annotations={"isolated": "prefer"})) == ["isolating"]
    assert steering.filter(pod("db", 8, annotations=ONE_NODE)).passed == ["plain"]


def test_a_device_of_another_driver_does_not_hide_the_containers_cpus(steering):
    steering.add_node("a", 2, 4, singleNUMANode="require")
    steering.add_claim({"metadata": {"name": "gpu", "namespace": "default", "uid": "gpu"}, "spec": {}})
    assert steering.filter(steering.using("gpu", pod("db", 6))).passed == []


def test_replicas_and_nodes_in_one_state_are_asked_about_once(steering, dry_runs):
    steering.add_node("a")
    steering.publish("twin", of="a")
    for number in range(3):
        replica = pod(f"db-{number}", 2)
        replica["metadata"]["labels"] = {"job": str(number)}
        assert steering.best(replica, ["a", "twin"]) == ["a", "twin"]
    assert len(dry_runs) == 1


def test_labels_are_told_apart_where_a_rule_selects_by_them(steering):
    rule = {
        "name": "right",
        "type": "zones",
        "zones": [1],
        "strict": True,
        "selector": {"matchLabels": {"side": "right"}},
    }
    steering.add_node("a", 0, 6, rules=[rule])
    selected = pod("db", 4)
    selected["metadata"]["labels"] = {"side": "right"}
    assert [steering.filter(each).passed for each in (pod("db", 4), selected, pod("db", 4))] == [["a"], [], ["a"]]


def test_a_veto_closes_a_node_and_listeners_hear_the_outcome(steering):
    steering.add_node("a")
    steering.add_node("b")
    heard = []
    steering.extender.vetoes.append(lambda pod: {"a": "numapin: kept", "not offered": "numapin: kept"})
    steering.extender.filter_listeners.append(lambda pod, *outcome: heard.append(outcome))
    assert [steering.filter(pod("db", 2))] == heard == [(["b"], {"a": "numapin: kept"})]


def random_pod(random, name):
    wishes = {"single-numa-node": "require", "whole-cores": "require", "same-node": "require", "together": "a"}
    annotations = {key: value for key, value in wishes.items() if random.random() < 0.25}
    sizes = [random.choice([1, 2, 3, 4, 6, "500m", "1500m"]) for _ in range(random.choice([1, 1, 2]))]
    return pod(name, *sizes, memory=random.choice(["1Gi", "7Gi"]), annotations=annotations)


@pytest.mark.parametrize("seed", range(12))
def test_filter_agrees_with_the_agent_about_every_pod_of_a_burst(steering, seed):
    random = Random(seed)
    node, passed = steering.add_node("a"), []
    for number in range(12):
        candidate = random_pod(random, f"pod-{number}")
        if steering.filter(candidate).passed:
            passed.append(candidate)
            steering.bound(candidate, "a")
            continue
        for each in passed:
            steering.start(each, "a")
        passed.clear()
        before = set(node.running)
        with pytest.raises(Refusal):
            steering.start(candidate, "a")
        for container_id in node.running.keys() - before:
            node.stop(node.running[container_id])
        node.manager.sandbox_stopped(f"default/pod-{number}")
        steering.publish("a")
    for each in passed:
        steering.start(each, "a")


class TestInALargeCluster:
    @pytest.fixture
    def names(self, steering):
        """Nodes with 4 and 4 free CPUs, each in a state of its own."""
        node = steering.add_node("model", 2, 4)
        for number in range(ALWAYS_ASKED + 20):
            running = node.burstable(0.001)
            steering.publish(f"node-{number}", of="model")
            node.delete(running)
        return [f"node-{number}" for number in range(ALWAYS_ASKED + 20)]

    def test_only_the_tightest_node_is_asked(self, steering, names, dry_runs):
        steering.add_node("tight", 2, 0, topology=synthetic(2, 1, 3, 2))
        assert steering.best(pod("db", 1), [*names[:50], "tight", *names[50:]]) == ["tight"]
        assert len(dry_runs) == 1

    def test_a_pods_dry_run_is_not_repeated_when_it_is_booked(self, steering, names, dry_runs):
        [name] = steering.filter(document := pod("db", 2), names).passed
        steering.bound(document, name)
        assert steering.view.state(name).ledger.exclusive.bit_count() == 8
        assert len(dry_runs) == 1

    def test_later_nodes_are_looked_at_only_while_none_is_clean(self, steering, names):
        steering.add_node("roomy", 2, 0)
        steering.add_node("exact", 4, 0)
        assert steering.best(pod("db", 2), [*names, "exact"]) == names[:1]
        assert steering.best(pod("large", 8), [*names, "roomy"]) == ["roomy"]

    def test_an_exact_fit_leaves_a_choice_to_a_pod_that_spreads(self, steering, names):
        assert len(steering.best(pod("db", 4, **SOFT_SPREAD), names)) == ENOUGH_DRY_RUNS

    def test_no_node_is_asked_about_a_shared_pod_while_all_have_room(self, steering, names, dry_runs):
        assert steering.best(burstable("web", 1), names) == names
        assert dry_runs == []

    def test_a_rule_for_other_pods_closes_no_node_to_a_shared_pod(self, steering):
        rule = {"name": "db", "type": "zones", "zones": [1], "strict": True, "selector": {"matchLabels": {"app": "db"}}}
        node, names = steering.add_node("model", 2, 4, rules=[rule]), [f"node-{number}" for number in range(260)]
        for number, name in enumerate(names):
            node.burstable(0.001 * (number % 2 + 1))
            steering.publish(name, of="model")
        selected = burstable("db", 1)
        selected["metadata"]["labels"] = {"app": "db"}
        assert steering.best(burstable("web", 1), names) == steering.best(selected, names) == names

    def test_a_replica_goes_to_a_node_and_a_zone_without_one(self, steering, names):
        zones = {name: "far" if name == names[-1] else "near" for name in names}
        steering.view.nodes_listed([NodeObject(name, {ZONE: zone}, (), (), {}) for name, zone in zones.items()])
        steering.bound(pod("db", 2), names[0])
        second = pod("db", 2)
        second["metadata"]["name"] = "second"
        assert steering.best(second, names) == names[-1:]

    def test_the_fullest_nodes_score_low_for_a_shared_pod_that_would_starve(self, steering, names):
        steering.add_node("full", 6, 8)
        steering.add_node("nearly", 6, 6)
        assert steering.best(burstable("web", 5), [*names, "full", "nearly"]) == names

    def test_a_node_that_was_not_asked_does_not_pass(self, steering, names):
        steering.add_node("roomy")
        passed, refused = steering.filter(pod("db", 5, annotations=ONE_NODE), [*names, "roomy"])
        assert (passed, refused) == (["roomy"], {})

    def test_every_node_is_asked_while_none_has_passed(self, steering, names):
        steering.add_node("lenient", 2, 4, preferSharedCPUs=True)
        passed, refused = steering.filter(pod("db", 9), [*names, "lenient"])
        assert (passed, len(refused)) == (["lenient"], len(names))

    def test_a_pod_that_no_numa_node_can_hold_does_not_have_all_asked(self, steering, names, dry_runs):
        assert (len(steering.best(pod("db", 6), names)), len(dry_runs)) == (1, ENOUGH_DRY_RUNS)

    def test_no_node_is_left_out_for_a_pod_that_prefers_some(self, steering, names):
        assert steering.best(pod("db", 2, affinity={"nodeAffinity": PREFERRED}), names) == names
