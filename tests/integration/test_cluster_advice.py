"""`numapin rank` and `numapin rebalance` against a real API server that holds 1,000 nodes' objects."""

import json
import re
from concurrent.futures import ThreadPoolExecutor

import pytest
from click.testing import CliRunner

from numapin.cli.main import numapin
from numapin.kube.client import NODES
from tests.support.cluster_objects import node, pod, topology
from tests.support.control_plane import TOPOLOGIES, ControlPlane

PODS = "/api/v1/namespaces/default/pods"
# Each lies on the second page of its listing.
HOT, EMPTY, CORDONED = "worker-0997", "worker-0998", "worker-0999"


def objects():
    """Most nodes have granted 4 CPUs, and every tenth has only 3 left in each zone. The pods fill two pages."""
    for number in range(997):
        name = f"worker-{number:04}"
        yield TOPOLOGIES, topology(name, *((3, 3) if number % 10 == 0 else (12, 16)))
        if number < 550:
            yield PODS, pod(f"app-{number}", 4, nodeName=name)
    yield TOPOLOGIES, topology(HOT, 0, 16)
    for number in range(2):
        yield PODS, pod(f"hot-{number}", 8, nodeName=HOT, annotations={"movable": "true"})
    yield from ((TOPOLOGIES, topology(name, 16, 16)) for name in (EMPTY, CORDONED))
    yield NODES, node(CORDONED, unschedulable=True)
    yield PODS, pod("unscheduled", 4)
    yield PODS, pod("finished", 30, nodeName=EMPTY)


@pytest.fixture(scope="module")
def cli(tmp_path_factory):
    """A control plane of its own, so that these objects are in no other test's way."""
    with ControlPlane(tmp_path_factory.mktemp("large-cluster")) as cluster:
        with ThreadPoolExecutor(8) as pool:
            list(pool.map(lambda made: cluster.client.create(*made), objects()))
        cluster.client.patch(f"{PODS}/finished/status", {"status": {"phase": "Succeeded"}})

        def invoke(*arguments, manifest=None):
            return CliRunner().invoke(numapin, [*arguments, f"--kubeconfig={cluster.kubeconfig}"], json.dumps(manifest))

        yield invoke


def test_rank_puts_the_empty_node_first_and_says_why_others_do_not_fit(cli):
    ranking = json.loads(cli("rank", "-", "-o", "json", manifest=pod("db", 4)).stdout)

    assert (ranking["nodes"][0]["name"], ranking["nodes"][-1]["name"]) == (EMPTY, HOT)
    assert [zone["name"] for zone in ranking["nodes"][1]["zones"]] == ["node-1", "node-0"]
    assert [zone["name"] for zone in ranking["nodes"][-1]["zones"]] == ["node-1"]
    assert (len(ranking["nodes"]), len(ranking["unfit"])) == (899, 101)
    assert ranking["unfit"][0] == {
        "name": "worker-0000",
        "reason": "no zone has 4 CPUs free",
        "detail": "at most 3 CPUs",
    }
    assert ranking["unfit"][-1]["reason"] == 'it has the taint "node.kubernetes.io/unschedulable"'


def test_rank_sums_up_a_thousand_refusals_in_a_few_lines(cli):
    result = cli("rank", "-", manifest=pod("large", 17))

    assert result.exit_code == 1
    assert re.search(r"no zone has 17 CPUs free: worker-0001 \(at most 16 CPUs\), .* and 895 more", result.stdout)
    assert len(result.stdout.splitlines()) < 10


def test_rebalance_moves_load_to_the_empty_node_first(cli):
    plan = json.loads(cli("rebalance", "--limit=5", "-o", "json").stdout)

    moves = [(move["workload"], move["source"], move["target"]) for move in plan["moves"]]
    assert moves[0][2] == EMPTY
    assert CORDONED not in {move[2] for move in moves}
    assert plan["imbalance"] == plan["moves"][0]["before"]
    assert all(move["after"] < move["before"] for move in plan["moves"])


def test_rebalance_of_a_node_without_an_agent_goes_by_its_published_zones(cli):
    result = cli("rebalance", HOT)

    assert "agent cannot be asked" in result.stderr
    assert result.stdout.splitlines()[-1].split() == ["default/hot-0", "node-0", "node-1", "1.0000", f"{1 / 65:.4f}"]
