"""A node's state as its NodeResourceTopology carries it, so that others can run `allocate` on it.

The text is the format's number, a colon, and compressed JSON in base64. It has sums where `allocate` needs no more, and
names no pod. docs/reporting.md describes the keys. A reader ignores keys that it does not know, so only a change of
meaning needs a new number.
"""

import base64
import hashlib
import json
import zlib
from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Any, NamedTuple

from pydantic import NonNegativeInt

from numapin.errors import InputError
from numapin.placement.hints import EVERY_NODE, NO_HINTS, Hints, NumaHint
from numapin.placement.model import Allocation
from numapin.placement.node import Measured, Mode, NodeState
from numapin.placement.pools import PoolMember, SharedPool, SharedPools
from numapin.policy.affinity import RuleBook
from numapin.policy.affinity_config import RuleType
from numapin.policy.config import Config
from numapin.policy.ledger import Booking, ContainerGrant, Decision, Ledger, Owner
from numapin.policy.plan import Plan
from numapin.policy.pod_rules import PodRule, PodRules
from numapin.policy.reasons import Why
from numapin.policy.workloads import Pod, Role
from numapin.quantity import format_bytes
from numapin.text import quoted
from numapin.topology import Topology
from numapin.topology.cpuset import format_cpulist, parse_cpulist
from numapin.topology.machine import Machine
from numapin.validation import validated

ATTRIBUTE = "numapin.dev/placement"
FORMAT = "1"
LARGEST = 16 * 1024
_LARGEST_JSON = 1 << 20

_Count = NonNegativeInt
_Rule = tuple[RuleType, str, bool, tuple[tuple[_Count, _Count], ...]]


class _Member(NamedTuple):
    """Pools go by their place in `PoolLayout.every`."""

    pool: _Count
    request: _Count
    limit: _Count = 0
    memory: _Count = 0
    preferred_pool: _Count | None = None
    """Given only while it runs elsewhere, like the next."""
    displaced_as: _Count = 0
    allowed_nodes: str | None = None
    one_node: bool = False


class _RulePods(NamedTuple):
    """Pods that have the same rules and are on the same NUMA nodes."""

    namespace: str
    configured: tuple[_Rule, ...]
    annotated: tuple[_Rule, ...]
    nodes: str
    pods: _Count


@dataclass(frozen=True)
class _Document:
    machine: dict[str, Any]
    config: dict[str, Any]
    reserved: str
    isolated: str
    ordinary: str
    exclusive: str
    booked: list[tuple[_Count, _Count, _Count]]
    members: list[_Member]
    rules: list[_RulePods]
    granted: list[str]
    measured: list[tuple[_Count, float, _Count]]
    hugepages: list[tuple[_Count, _Count, _Count]] = field(default_factory=list)


class PublishedNode(NamedTuple):
    state: NodeState
    granted: frozenset[str]

    def counts(self, uid: str) -> bool:
        """Whether the state holds all that this pod or claim gets. A pod that takes nothing is never listed."""
        return _digest(uid) in self.granted


def describe(node: NodeState, pods: Mapping[str, Pod]) -> dict[str, Any]:
    """All but the measurements, which are a reason to write only when they change a zone's free memory."""
    plan = node.plan
    granted = [uid for uid, allocations in node.allocations.items() if _is_granted(allocations, pods.get(uid))]
    return {
        "machine": Topology.of(plan.machine).to_json(),
        "config": {key: value for key, value in plan.config.to_json().items() if key not in ("rebalance", "dra")},
        "reserved": format_cpulist(plan.reserved),
        "isolated": format_cpulist(plan.isolated),
        "ordinary": format_cpulist(plan.ordinary),
        "exclusive": format_cpulist(node.ledger.exclusive),
        "booked": sorted((*key, amount) for key, amount in node.free_memory().booked.items() if amount),
        "members": list(_members(node.pools)),
        "rules": _rule_pods(node),
        "granted": sorted(map(_digest, (*granted, *node.ledger.claims))),
    }


def encode(described: Mapping[str, Any], measured: Measured) -> str | None:
    """Pods decide how long some lists are, so those are cut down to keep within LARGEST. None if that is not enough."""
    nodes = sorted(measured.cores.keys() | measured.memory.keys())
    whole: dict[str, Any] = {
        **described,
        "measured": [(n, measured.cores.get(n, 0), measured.memory.get(n, 0)) for n in nodes],
        "hugepages": sorted((*key, amount) for key, amount in measured.hugepages.items()),
    }
    cuts: list[dict[str, Any]] = [{}, {"rules": []}, {"rules": [], "members": _summed(whole["members"])}]
    for cut in cuts:
        data = json.dumps(whole | cut, separators=(",", ":")).encode()
        text = f"{FORMAT}:{base64.b64encode(zlib.compress(data)).decode()}"
        if len(text) <= LARGEST and len(data) <= _LARGEST_JSON:
            return text
    return None


def decode(text: str) -> PublishedNode:
    """Raises InputError, also for a format or a configuration key of a later release."""
    number, _, packed = text.partition(":")
    if number != FORMAT:
        raise InputError(f"{ATTRIBUTE} has the format {quoted(number)}, and this version reads {FORMAT}")
    if len(text) > LARGEST:
        raise InputError(f"{ATTRIBUTE} is larger than the limit of {format_bytes(LARGEST)}")
    try:
        data = json.loads(zlib.decompressobj().decompress(base64.b64decode(packed), _LARGEST_JSON))
        document: _Document = validated(_Document, data, ATTRIBUTE)
        return PublishedNode(_state(document), frozenset(document.granted))
    except InputError:
        raise
    except (ValueError, LookupError, RecursionError, zlib.error) as error:
        raise InputError(f"{ATTRIBUTE} is damaged: {error}") from None


def _digest(uid: str) -> str:
    return hashlib.blake2b(uid.encode(), digest_size=6).hexdigest()


def _is_granted(allocations: Mapping[str, Allocation], pod: Pod | None) -> bool:
    specs = pod.containers.items() if pod else ()
    if any(name not in allocations for name, spec in specs if spec.role is not Role.INIT and not spec.finished):
        return False
    return any(each.grant or each.bookings or (each.member and _weighs(each.member)) for each in allocations.values())


def _weighs(member: PoolMember) -> bool:
    return bool(member.request or member.preferred_pool.outer)


def _members(pools: SharedPools) -> Iterator[_Member]:
    """Oldest first in each pool. Those that prefer the machine or the reserved CPUs never move, so they are summed."""
    numbers = {pool: number for number, pool in enumerate(pools.layout.every)}
    displaced = {container_id: number for number, container_id in enumerate(pools.displaced)}
    for pool, number in numbers.items():
        members = pools.members(pool).values()
        if requested := sum(each.request for each in members if not each.preferred_pool.outer):
            yield _Member(number, requested)
        for each in (each for each in members if each.preferred_pool.outer):
            preferred = numbers[each.preferred_pool] if each.id in displaced else None
            allowed = each.hints.allowed
            nodes = None if allowed == EVERY_NODE else format_cpulist(allowed & pools.layout.machine.nodes)
            figures = each.request, each.limit, each.memory
            yield _Member(number, *figures, preferred, displaced.get(each.id, 0), nodes, each.one_node)


def _summed(members: list[_Member]) -> list[_Member]:
    requested: Counter[int] = Counter()
    for member in members:
        requested[member.pool] += member.request
    return [_Member(pool, amount) for pool, amount in requested.items()]


def _rule_pods(node: NodeState) -> list[_RulePods]:
    def stated(rules: tuple[PodRule, ...]) -> tuple[_Rule, ...]:
        return tuple((rule.type, rule.id, rule.strict, rule.priorities) for rule in rules)

    alike = Counter((namespace, rules, node.nodes_of(uid)) for namespace, uid, rules in node.rules)
    return [
        _RulePods(namespace, stated(rules.configured), stated(rules.annotated), format_cpulist(nodes), count)
        for (namespace, rules, nodes), count in alike.items()
    ]


def _state(document: _Document) -> NodeState:
    division = map(parse_cpulist, (document.reserved, document.isolated, document.ordinary))
    plan = _plan(json.dumps(document.machine), json.dumps(document.config), *division)
    portions, bookings = (parse_cpulist(document.exclusive),), tuple(Booking(*each) for each in document.booked)
    everything = ContainerGrant(Owner("", ""), "", "", "", 0, portions, 0, bookings, Decision(Why.NOT_PLACED()))
    ledger = Ledger().changed(add=[everything])
    rule_pods = list(_each_rule_pod(document.rules))
    cores, memory = ({each[0]: each[column] for each in document.measured} for column in (1, 2))
    hugepages = {(node, size): amount for node, size, amount in document.hugepages}
    return NodeState(
        plan,
        ledger,
        _pools(SharedPools(plan, ledger.exclusive), plan.machine, document.members),
        RuleBook(),
        Mode(synchronized=True),
        Measured(cores, {node: int(amount) for node, amount in memory.items()}, hugepages),
        published_pods={uid: nodes for _, uid, _, nodes in rule_pods},
    ).after(RuleBook.of((namespace, uid, rules) for namespace, uid, rules, _ in rule_pods))


@lru_cache(maxsize=256)
def _plan(machine: str, config: str, reserved: int, isolated: int, ordinary: int) -> Plan:
    """A cluster has few kinds of node, so most share one plan and its machine's tables."""
    layout = Topology.from_json(json.loads(machine)).layout()
    if not reserved or (reserved | isolated | ordinary) & ~layout.online:
        raise ValueError("its CPUs are not those of its machine")
    return Plan(layout, validated(Config, json.loads(config), ATTRIBUTE, "config"), reserved, isolated, ordinary)


def _pools(empty: SharedPools, machine: Machine, members: list[_Member]) -> SharedPools:
    every = empty.layout.every
    placed: list[tuple[PoolMember, SharedPool]] = []
    for number, each in enumerate(members):
        hints = NO_HINTS
        if each.allowed_nodes is not None:
            hints = Hints([NumaHint.only(machine, parse_cpulist(each.allowed_nodes), True, Why.ONE_NODE_REQUIRED())])
        preferred = every[each.pool if each.preferred_pool is None else each.preferred_pool]
        figures = each.request, each.limit, each.memory
        member = PoolMember(f"published {number}", *figures, preferred, hints=hints, one_node=each.one_node)
        placed.append((member, every[each.pool]))
    turns = {member.id: each.displaced_as for (member, _), each in zip(placed, members, strict=True)}
    return empty.with_members(placed, turns)


def _each_rule_pod(groups: list[_RulePods]) -> Iterator[tuple[str, str, PodRules, int]]:
    def read(stated: tuple[_Rule, ...]) -> tuple[PodRule, ...]:
        return tuple(PodRule(kind, name, name, strict, priorities) for kind, name, strict, priorities in stated)

    if sum(group.pods for group in groups) > LARGEST:
        raise ValueError("it counts more pods than a node can run")
    for number, group in enumerate(groups):
        rules, nodes = PodRules(read(group.configured), read(group.annotated)), parse_cpulist(group.nodes)
        yield from ((group.namespace, f"published {number}.{pod}", rules, nodes) for pod in range(group.pods))
