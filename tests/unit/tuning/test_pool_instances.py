"""Isolation for an instance of a named pool, which may have any number of members."""

import pytest

from numapin.manager.ports import EventKind, PartitionState
from numapin.topology.cpuset import members, parse_cpulist
from tests.support.irqs import TunedNode
from tests.support.isolated_node import IsolatedNode
from tests.support.runtime import BURSTABLE, Refused

POOL = parse_cpulist("1-7,9-15")
TENANT = {"name": "tenant", "namespaces": ["team"], "match": {"qos": "Burstable"}, "per": "namespace", "minCPUs": 2}


@pytest.fixture
def build(tmp_path, monkeypatch):
    def build(**pool):
        node = IsolatedNode(tmp_path, monkeypatch, namespaces=["team"], pools=[TENANT | pool])
        node.web = node.runtime.run("web", BURSTABLE, cpu=0.1)
        return node

    return build


def join(node, name, cpu=1, **details):
    return node.runtime.run(name, BURSTABLE, cpu, "team", **details)


def state(node, container):
    return node.isolation.partition(container.id).state


@pytest.mark.parametrize("cpu", [1, 3], ids=["same CPUs", "more CPUs"])
def test_an_instance_is_a_partition_while_it_has_one_member(build, cpu):
    node = build()
    first = join(node, "first")
    node.settle()
    assert (state(node, first), node.kernel.runs_on() & first.cpus) == (PartitionState.VALID, 0)

    second = join(node, "second", cpu)
    cpus = node.manager.ledger.exclusive
    assert (node.runtime.runs_on(second), node.runtime.runs_on(node.web) & cpus) == (cpus, 0)
    node.settle()
    assert (node.runtime.runs_on(first), node.runtime.partition(first), node.kernel.listed()) == (cpus, "member", {})
    assert ["other members of the pool tenant" in cause for cause in node.causes()] == [True, True]

    node.runtime.delete(first)
    node.settle()
    assert (state(node, second), node.kernel.runs_on() & second.cpus) == (PartitionState.VALID, 0)
    assert (node.runtime.runs_on(node.web), node.isolation.failures) == (POOL & ~second.cpus, 0)


def test_others_stay_off_a_kept_instance_and_off_idle_siblings(build):
    node = build()
    kept = TENANT | {"per": "container", "keep": 2, "siblings": "idle"}
    node.manager.reconfigure(node.read_config(namespaces=["team"], pools=[kept]))
    node.settle()
    assert node.runtime.runs_on(node.web) == POOL & ~node.manager.ledger.exclusive != POOL

    member = join(node, "member", 4)
    node.settle()

    assert node.runtime.runs_on(node.web) == POOL & ~node.manager.ledger.exclusive
    assert (state(node, member), node.runtime.runs_on(member).bit_count()) == (PartitionState.VALID, 2)
    assert "idle threads" in node.isolation.partition(member.id).cause


def test_a_second_member_cannot_require_an_isolated_partition(build):
    node = build(defaults={"load-balancing": False, "tuning": "require"})
    first = join(node, "first")

    with pytest.raises(Refused, match="other members of the pool tenant run on its CPUs"):
        join(node, "second")

    node.settle()
    assert node.runtime.partition(first) == "isolated"


def power(node):
    files = ((node.power.latency(cpu), node.power.governor(cpu)) for cpu in members(node.manager.ledger.exclusive))
    return [" ".join(file.read_text().strip() for file in pair) for pair in files]


async def test_a_pools_host_settings_follow_its_instance_until_the_last_member_leaves(root):
    node, defaults = TunedNode(root), {"resume-latency": 5, "governor": "performance"}
    node.reconfigure(isolation={"namespaces": ["team"]}, pools=[TENANT | {"defaults": defaults}])
    first, second = (node.burstable(2, namespace="team") for _ in range(2))
    await node.tune()
    assert power(node) == ["5 performance"] * 4

    node.delete(first)
    await node.tune()
    assert power(node) == ["5 performance"] * 2

    node.delete(second)
    await node.tune()
    assert node.kept.originals == {}


@pytest.mark.parametrize("order", [1, -1])
async def test_the_strictest_wish_counts_among_containers_on_the_same_cpus(root, order):
    node = TunedNode(root)
    tokens = (node.claim("a", {1: 2}).token,)
    for latency, governor in [("5", "performance"), ("50", "ondemand"), ("unlimited", "performance")][::order]:
        node.burstable(annotations={"resume-latency": latency, "governor": governor}, claim_tokens=tokens)

    await node.tune()

    assert power(node) == ["5 performance"] * 2
    [message] = node.told(EventKind.COMPROMISE)
    assert "is performance, not ondemand" in message
