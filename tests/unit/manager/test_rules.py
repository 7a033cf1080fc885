"""Affinity rules through the manager, for shared and for exclusive containers."""

import pytest

from numapin.errors import Refusal
from numapin.manager.ports import EventKind
from numapin.topology.cpuset import format_cpulist
from tests.support.builders import Node


@pytest.fixture(params=["exclusive", "shared", "shared without a limit"])
def start(request):
    def started(node, namespace="default", **annotations):
        if request.param == "exclusive":
            return node.guaranteed(2, annotations, namespace)
        return node.burstable(0.5, 1 if request.param == "shared" else 0, annotations, namespace)

    return started


def homes(node, *containers):
    return [format_cpulist(node.machine.nodes_of(each.cgroup.cpus)) for each in containers]


def test_a_third_soft_replica_runs_and_is_told_and_a_fourth_evens_it_out(start):
    node = Node()

    replicas = [start(node, apart="db") for _ in range(3)]
    assert sorted(homes(node, *replicas[:2])) == ["0", "1"]
    [told] = node.told(EventKind.COMPROMISE)
    assert 'numapin.dev/apart "db"' in told

    assert sorted(homes(node, *replicas, start(node, apart="db"))) == ["0", "0", "1", "1"]


def test_a_third_strict_replica_is_refused_but_not_one_of_another_namespace(start):
    node = Node()
    first, _ = (start(node, apart="db:strict") for _ in range(2))

    with pytest.raises(Refusal, match='apart "db" leaves no NUMA node'):
        start(node, apart="db:strict")
    assert homes(node, start(node, "other", apart="db:strict")) in (["0"], ["1"])

    freed = homes(node, first)
    node.delete(first)
    assert homes(node, start(node, apart="db:strict")) == freed


def test_together_pods_share_a_node_and_a_restart_moves_nobody(start):
    node = Node()
    group = [start(node, together="shop", zones="1"), *(start(node, together="shop:strict") for _ in range(2))]
    rivals = [start(node, apart="db:strict") for _ in range(2)]
    before = homes(node, *group, *rivals)

    node.restart()

    assert before[:3] == ["1", "1", "1"]
    assert homes(node, *group, *rivals) == before


def test_a_configured_rule_beats_an_annotation(start):
    node = Node(rules=[{"name": "second", "type": "zones", "zones": 1, "selector": {}}])

    assert homes(node, start(node, zones="0")) == ["1"]
