"""A node's state as its NodeResourceTopology carries it, so that others can run `allocate` on it.

The text is the format's number, a colon, and compressed JSON in base64. It has sums where `allocate` needs no more, and
knows pods only by a digest of their uid. docs/reporting.md describes the keys. A reader ignores keys that it does not
know, so only a change of meaning needs a new number.
"""

import base64
import hashlib
import json
import zlib
from bisect import bisect_left, insort
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import lru_cache
from itertools import chain
from operator import attrgetter
from typing import Any, NamedTuple

from pydantic import NonNegativeInt

from numapin.config.affinity import PodRule, PodRules, RuleType
from numapin.config.keys import Config, as_saved
from numapin.config.plan import Plan
from numapin.errors import InputError
from numapin.model.derived import changed_keys
from numapin.model.ledger import (
    ORDINARY_PAGES,
    Booking,
    ContainerGrant,
    Decision,
    Grant,
    InstanceGrant,
    InstanceId,
    Ledger,
    Owner,
)
from numapin.model.reasons import Why
from numapin.model.workloads import Pod, Role
from numapin.placement.affinity import RuleBook
from numapin.placement.hints import EVERY_NODE, NO_HINTS, Hints, NumaHint
from numapin.placement.inventory import DeviceKind, Holder, Inventory
from numapin.placement.node import Measured, Mode, NodeState
from numapin.placement.pools import PoolMember, SharedPool, SharedPools
from numapin.quantity import format_bytes
from numapin.text import quoted
from numapin.topology.cpuset import format_cpulist, parse_cpulist, union
from numapin.topology.machine import Machine
from numapin.topology.reported import Topology
from numapin.validation import validated

_UNKNOWN = Decision(Why.NOT_PLACED())

ATTRIBUTE = "numapin.dev/placement"
FORMAT = "1"
LARGEST = 16 * 1024
_COMPRESSION = 4  # the default level takes twice as long for a few percent
_MIB = 1 << 20
_LARGEST_JSON = _MIB

_Count = NonNegativeInt
Loads = list[tuple[_Count, float, _Count]]
"""NUMA node, cores in use and bytes in use."""
Pages = list[tuple[_Count, _Count, _Count]]
"""NUMA node, page size and bytes."""
_Rule = tuple[RuleType, str, bool, tuple[tuple[_Count, _Count], ...]]


class PublishedInstance(NamedTuple):
    pool: str
    per: str
    key: str
    """A number where it would name a pod."""
    portions: tuple[str, ...]
    siblings: str
    requests: dict[str, NonNegativeInt]
    """Its members' millicores, by the digest of their pod's uid."""

    def summed(self) -> "PublishedInstance":
        return self._replace(requests={"": sum(self.requests.values())}) if self.requests else self


def published_instances(ledger: Ledger, digest: Callable[[str], str]) -> Iterator[PublishedInstance]:
    """By their CPUs, so that the text changes only when they do."""
    for number, instance in enumerate(sorted(ledger.instances.values(), key=lambda each: each.cpus)):
        (pool, per, key), requests = instance.id, Counter[str]()
        for member in ledger.members_of(instance.id):
            requests[digest(member.owner.pod_uid)] += member.request
        name = str(number) if per in ("container", "pod") else key
        portions = tuple(map(format_cpulist, instance.portions))
        yield PublishedInstance(pool, per, name, portions, instance.siblings, dict(sorted(requests.items())))


def grants_of(instances: Iterable[PublishedInstance], exclusive: int) -> Iterator[Grant]:
    """Each instance and its members, whose pods go by their digests. Raises ValueError."""
    for number, each in enumerate(instances):
        its_id = InstanceId(each.pool, each.per, each.key)
        instance = InstanceGrant(its_id, tuple(map(parse_cpulist, each.portions)), each.siblings, _UNKNOWN)
        if instance.cpus & ~exclusive:
            raise ValueError("an instance has CPUs that are not its own")
        exclusive &= ~instance.cpus
        yield instance
        for pod, request in each.requests.items():
            yield ContainerGrant(Owner(pod, str(number)), "", "", "", request, (), 0, (), _UNKNOWN, instance=its_id)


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


class _Holding(NamedTuple):
    """One pod's or claim's part of the sums."""

    cpus: str
    booked: tuple[tuple[_Count, _Count, _Count], ...] = ()
    """In whole MiB, which keeps a full node's object small."""
    members: tuple[_Count | tuple[_Count, _Count], ...] = ()
    """Their places in the document's `members`. One that is part of a sum comes with its request."""
    rules: tuple[_Count, ...] = ()
    """Its place in the document's `rules`, if it has any."""


@dataclass(frozen=True)
class _Document:
    machine: dict[str, Any]
    config: dict[str, Any]
    reserved: str
    isolated: str
    ordinary: str
    exclusive: str
    booked: Pages
    members: list[_Member]
    rules: list[_RulePods]
    granted: list[str]
    measured: Loads
    hugepages: Pages = field(default_factory=list)
    begun: list[str] = field(default_factory=list)
    """The pods of which only some containers have started."""
    held: list[_Holding] = field(default_factory=list)
    """Of each in `granted`, and then of each in `begun`."""
    instances: list[PublishedInstance] = field(default_factory=list)
    devices: list[tuple[str, str, _Count]] = field(default_factory=list)
    """Resource, NUMA nodes and how many are allocatable."""
    holders: list[tuple[str, str, _Count, _Count]] = field(default_factory=list)
    """A pod's digest, its container, a place in `devices`, and how many of those it holds."""
    interfaces: dict[str, str] | None = None


class PublishedNode(NamedTuple):
    state: NodeState
    granted: Mapping[str, bool]
    """By digest, the pods and claims that are counted, and whether each holds exclusive CPUs or is on an instance."""
    begun: frozenset[str] = frozenset()
    text: str = ""

    def counts(self, uid: str) -> bool:
        """Whether the state holds all that this pod or claim gets. A pod that takes nothing is never listed."""
        return _digest(uid) in self.granted

    def holds_cpus(self, uid: str) -> bool:
        return self.granted.get(_digest(uid), False)

    def counts_part_of(self, uid: str) -> bool:
        """Whether the state holds some of this pod's containers, while others are still to start."""
        return _digest(uid) in self.begun

    def mentions(self, uid: str) -> bool:
        """Whether the state would change with this pod's or claim's end."""
        digest = _digest(uid)
        return digest in self.granted or digest in self.begun or any(digest in key for key in self.state.inventory.held)

    def without(self, uids: Collection[str]) -> NodeState:
        """The state once these pods and claims are gone. A node that had to leave out who holds what frees nothing."""
        return decode(self.text, uids).state if uids else self.state


class _Listed(NamedTuple):
    """A pod or a claim that takes anything. Sorted, like ones come together, which compresses well."""

    is_begun: bool
    likeness: str
    digest: str
    holding: _Holding


_DIGEST, _HOLDING = attrgetter("digest"), attrgetter("holding")


class Describer:
    """Describes one node's successive states, and works out again only the pods that have changed."""

    def __init__(self) -> None:
        self._sources: tuple[Mapping[str, object], ...] = {}, {}, {}, {}
        self._grants: Mapping[Owner, object] = {}
        self._numbering: object = None
        self._listed: dict[str, _Listed] = {}
        self._in_order: list[_Listed] = []
        self._plan: tuple[Plan, dict[str, Any]] | None = None

    def describe(self, node: NodeState, pods: Mapping[str, Pod]) -> dict[str, Any]:
        """All but the measurements, which are a reason to write only when they change a zone's free memory."""
        if not (self._plan and self._plan[0] is node.plan):
            self._plan = node.plan, _described_plan(node.plan)
        rule_pods, rule_groups = _rule_pods(node)
        members = dict(_members(node.pools))
        self._follow(node, pods, {key: place for place, key in enumerate(members)}, rule_groups)
        digests, granted = list(map(_DIGEST, self._in_order)), bisect_left(self._in_order, (True,))
        return {
            **self._plan[1],
            "exclusive": format_cpulist(node.ledger.exclusive),
            "booked": sorted((*key, amount) for key, amount in node.free_memory().booked.items() if amount),
            "members": list(members.values()),
            "rules": rule_pods,
            "granted": digests[:granted],
            "begun": digests[granted:],
            "held": list(map(_HOLDING, self._in_order)),
            "instances": list(published_instances(node.ledger, _digest)),
            **_described_inventory(node.inventory, pods),
        }

    def _follow(
        self, node: NodeState, pods: Mapping[str, Pod], places: Mapping[str | SharedPool, int], rules: Mapping[str, int]
    ) -> None:
        sources: tuple[Mapping[str, object], ...] = node.allocations, node.stopped.pods, node.ledger.claims, pods
        grants = node.ledger.containers
        changed = {owner.pod_uid for owner in changed_keys(self._grants, grants)}
        changed.update(*map(changed_keys, self._sources, sources))
        if (places, rules) != self._numbering:
            changed.update(self._listed)
        for uid in changed:
            if earlier := self._listed.pop(uid, None):
                del self._in_order[bisect_left(self._in_order, earlier)]
            if holding := _holding(node, uid, places, rules):
                is_begun = not _is_granted(node, uid, pods.get(uid))
                self._listed[uid] = listed = _Listed(is_begun, repr(holding), _digest(uid), holding)
                insort(self._in_order, listed)
        self._sources, self._grants, self._numbering = sources, grants, (places, rules)


def describe(node: NodeState, pods: Mapping[str, Pod]) -> dict[str, Any]:
    return Describer().describe(node, pods)


def _described_plan(plan: Plan) -> dict[str, Any]:
    return {
        "machine": Topology.of(plan.machine).to_json(),
        "config": {key: value for key, value in plan.config.to_json().items() if key not in ("rebalance", "dra")},
        "reserved": format_cpulist(plan.reserved),
        "isolated": format_cpulist(plan.isolated),
        "ordinary": format_cpulist(plan.ordinary),
    }


def holder(uid: str, container: str) -> Holder:
    """Returns the key that a published inventory has for the container."""
    return "", _digest(uid), container


def _described_inventory(inventory: Inventory, pods: Mapping[str, Pod]) -> dict[str, Any]:
    """The kubelet lists a pod's devices for a while after its end. Those count as free."""
    described: dict[str, Any] = {}
    if inventory.interfaces is not None:
        described["interfaces"] = {name: format_cpulist(nodes) for name, nodes in sorted(inventory.interfaces.items())}
    if places := {kind: place for place, kind in enumerate(sorted(inventory.allocatable))}:
        uids = {(pod.namespace, pod.name): uid for uid, pod in pods.items() if not pod.finished}
        described["devices"] = [
            (kind.resource, format_cpulist(kind.nodes), inventory.allocatable[kind]) for kind in places
        ]
        described["holders"] = sorted(
            (_digest(uids[namespace, name]), container, places[kind], count)
            for (namespace, name, container), counts in inventory.held.items()
            for kind, count in counts.items()
            if (namespace, name) in uids and kind in places
        )
    return described


def encode(described: Mapping[str, Any], measured: Measured) -> str | None:
    """Pods decide how long some lists are, so those are cut down to keep within LARGEST. None if that is not enough."""
    loads, hugepages = encode_measured(measured)
    whole: dict[str, Any] = {**described, "measured": loads, "hugepages": hugepages}
    no_holders = {"held": [], "begun": [], "instances": [each.summed() for each in whole["instances"]]}
    cuts: list[dict[str, Any]] = [
        {},
        no_holders,
        {"rules": []},
        {"members": _summed(whole["members"])},
        {"holders": [], "interfaces": None},
    ]
    for cut in cuts:
        whole |= cut
        data = json.dumps(whole, separators=(",", ":"), check_circular=False).encode()
        text = f"{FORMAT}:{base64.b64encode(zlib.compress(data, _COMPRESSION)).decode()}"
        if len(text) <= LARGEST and len(data) <= _LARGEST_JSON:
            return text
    return None


def decode(text: str, without: Collection[str] = ()) -> PublishedNode:
    """Raises InputError, also for a format or a configuration key of a later release."""
    number, _, packed = text.partition(":")
    if number != FORMAT:
        raise InputError(f"{ATTRIBUTE} has the format {quoted(number)}, and this version reads {FORMAT}")
    if len(text) > LARGEST:
        raise InputError(f"{ATTRIBUTE} is larger than the limit of {format_bytes(LARGEST)}")
    try:
        data = json.loads(zlib.decompressobj().decompress(base64.b64decode(packed), _LARGEST_JSON))
        document: _Document = validated(_Document, data, ATTRIBUTE)
        gone = set(map(_digest, without))
        held = list(zip(document.granted + document.begun, document.held, strict=False))
        if gone:
            document = _less(document, [holding for digest, holding in held if digest in gone])
            document = replace(document, holders=[each for each in document.holders if each[0] not in gone])
        state = _state(document)
        if members := [grant for digest in gone for grant in state.ledger.of_pod(digest)]:
            state = state.after(state.ledger.changed(remove=members))
        holders = {digest for digest, holding in held if holding.cpus}
        holders.update(*(instance.requests for instance in document.instances))
        granted = {digest: digest in holders for digest in document.granted if digest not in gone}
        return PublishedNode(state, granted, frozenset(document.begun) - gone, text)
    except InputError:
        raise
    except (ValueError, LookupError, RecursionError, zlib.error) as error:
        raise InputError(f"{ATTRIBUTE} is damaged: {error}") from None


def encode_measured(measured: Measured) -> tuple[Loads, Pages]:
    """Returns the measurements as both the published state and a snapshot hold them."""
    nodes = sorted(measured.cores.keys() | measured.memory.keys())
    loads = [(node, measured.cores.get(node, 0), measured.memory.get(node, 0)) for node in nodes]
    return loads, sorted((*key, amount) for key, amount in measured.hugepages.items())


def decode_measured(loads: Loads, hugepages: Pages) -> Measured:
    cores, memory = {node: used for node, used, _ in loads}, {node: used for node, _, used in loads}
    return Measured(cores, memory, {(node, size): amount for node, size, amount in hugepages})


def _digest(uid: str) -> str:
    return hashlib.blake2b(uid.encode(errors="replace"), digest_size=6).hexdigest()


def _is_granted(node: NodeState, uid: str, pod: Pod | None) -> bool:
    """A container that is about to restart counts, if it has kept its grant or its request."""
    specs = pod.containers.items() if pod else ()
    due = (name for name, spec in specs if spec.role is not Role.INIT and not spec.finished)
    return all(any(node.held_by(owner := Owner(uid, name))) or node.stopped.counts(owner) for name in due)


def _holding(
    node: NodeState, uid: str, places: Mapping[str | SharedPool, int], rule_groups: Mapping[str, int]
) -> _Holding | None:
    """Returns None for a pod that takes nothing."""
    if claim := node.ledger.claims.get(uid):
        return _Holding(format_cpulist(claim.cpus))
    grants, allocations = node.ledger.of_pod(uid), node.allocations.get(uid, {}).values()
    bookings = chain(*(grant.bookings for grant in grants), *(each.bookings for each in allocations))
    booked = tuple((zone, page_size, amount // _MIB) for zone, page_size, amount in bookings)
    members = tuple(
        places[member.id] if member.id in places else (places[node.pools.pool_of(member)], member.request)
        for each in allocations
        if (member := each.member) and _weighs(member)
    )
    if (stopped := node.stopped.pods.get(uid)) and stopped.counted:
        members += ((places[node.pools.layout.machine], stopped.counted),)
    if not (grants or booked or members):
        return None
    cpus = format_cpulist(union(grant.cpus for grant in grants))
    return _Holding(cpus, booked, members, (rule_groups[uid],) if uid in rule_groups else ())


def _less(document: _Document, holdings: list[_Holding]) -> _Document:
    members, rules = dict(enumerate(document.members)), list(document.rules)
    freed: Counter[tuple[int, int]] = Counter()
    for holding in holdings:
        for member in holding.members:
            if isinstance(member, int):
                del members[member]
            else:
                place, request = member
                members[place] = members[place]._replace(request=members[place].request - request)
        for place in holding.rules:
            rules[place] = rules[place]._replace(pods=rules[place].pods - 1)
        for node, page_size, amount in holding.booked:
            freed[node, page_size] += amount * _MIB
    cpus = union(parse_cpulist(holding.cpus) for holding in holdings)

    def reduced(amounts: Pages) -> Pages:
        return [(node, page_size, max(0, amount - freed[node, page_size])) for node, page_size, amount in amounts]

    return replace(
        document,
        exclusive=format_cpulist(parse_cpulist(document.exclusive) & ~cpus),
        booked=reduced(document.booked),
        members=list(members.values()),
        rules=rules,
        measured=[(n, cores, max(0, memory - freed[n, ORDINARY_PAGES])) for n, cores, memory in document.measured],
        hugepages=reduced(document.hugepages),
    )


def _weighs(member: PoolMember) -> bool:
    return bool(member.request or member.preferred_pool.outer)


def _members(pools: SharedPools) -> Iterator[tuple[str | SharedPool, _Member]]:
    """Oldest first in each pool. Those that prefer the machine or the reserved CPUs never move, so they are summed.

    Each comes with its id, and a sum with its pool.
    """
    numbers = {pool: number for number, pool in enumerate(pools.layout.every)}
    displaced = {container_id: number for number, container_id in enumerate(pools.displaced)}
    for pool, number in numbers.items():
        # The machine's pool has nearly all containers, so it is gone through only if a confined one may be among them.
        members = pools.members(pool).values() if pool.outer or displaced else ()
        confined = [each for each in members if each.preferred_pool.outer]
        inner = (pools.loads[each].requested for each in numbers if each.outer[:1] == (pool,))
        requested = pools.loads[pool].requested - sum(inner) - sum(each.request for each in confined)
        if requested := requested + (pools.unplaced.stopped if pool is pools.layout.machine else 0):
            yield pool, _Member(number, requested)
        for each in confined:
            preferred = numbers[each.preferred_pool] if each.id in displaced else None
            allowed = each.hints.allowed
            nodes = None if allowed == EVERY_NODE else format_cpulist(allowed & pools.layout.machine.nodes)
            figures = each.request, each.limit, each.memory
            yield each.id, _Member(number, *figures, preferred, displaced.get(each.id, 0), nodes, each.one_node)


def _summed(members: list[_Member]) -> list[_Member]:
    requested: Counter[int] = Counter()
    for member in members:
        requested[member.pool] += member.request
    return [_Member(pool, amount) for pool, amount in requested.items()]


def _rule_pods(node: NodeState) -> tuple[list[_RulePods], dict[str, int]]:
    """The groups, and each pod's place among them."""

    def stated(rules: tuple[PodRule, ...]) -> tuple[_Rule, ...]:
        return tuple((rule.type, rule.id, rule.strict, rule.priorities) for rule in rules)

    kinds = {uid: (namespace, rules, node.nodes_of(uid)) for namespace, uid, rules in node.rules}
    alike = Counter(kinds.values())
    places = {kind: place for place, kind in enumerate(alike)}
    groups = [
        _RulePods(namespace, stated(rules.configured), stated(rules.annotated), format_cpulist(nodes), count)
        for (namespace, rules, nodes), count in alike.items()
    ]
    return groups, {uid: places[kind] for uid, kind in kinds.items()}


def _state(document: _Document) -> NodeState:
    division = map(parse_cpulist, (document.reserved, document.isolated, document.ordinary))
    plan, empty_pools = _kind_of_node(json.dumps(document.machine), json.dumps(document.config), *division)
    exclusive, bookings = parse_cpulist(document.exclusive), tuple(Booking(*each) for each in document.booked)
    in_pools = list(grants_of(document.instances, exclusive))
    portions = (exclusive & ~union(grant.cpus for grant in in_pools),)
    all_else = ContainerGrant(Owner("", ""), "", "", "", 0, portions, 0, bookings, Decision(Why.NOT_PLACED()))
    ledger = Ledger().changed(add=[*in_pools, all_else])
    rule_pods = list(_each_rule_pod(document.rules))
    return NodeState(
        plan,
        ledger,
        _pools(empty_pools.resized(ledger.exclusive, refit=False), plan.machine, document.members),
        RuleBook(),
        Mode(synchronized=True),
        decode_measured(document.measured, document.hugepages),
        published_pods={uid: nodes for _, uid, _, nodes in rule_pods},
        inventory=_inventory(document),
    ).after(RuleBook.of((namespace, uid, rules) for namespace, uid, rules, _ in rule_pods))


def _inventory(document: _Document) -> Inventory:
    kinds = [DeviceKind(resource, parse_cpulist(nodes)) for resource, nodes, _ in document.devices]
    held: dict[Holder, dict[DeviceKind, int]] = {}
    for pod, container, place, count in document.holders:
        held.setdefault(("", pod, container), {})[kinds[place]] = count
    interfaces = document.interfaces
    return Inventory(
        {kind: count for kind, (*_, count) in zip(kinds, document.devices, strict=True)},
        held,
        None if interfaces is None else {name: parse_cpulist(nodes) for name, nodes in interfaces.items()},
    )


@lru_cache(maxsize=256)
def _kind_of_node(machine: str, config: str, reserved: int, isolated: int, ordinary: int) -> tuple[Plan, SharedPools]:
    """A cluster has few kinds of node, so most share one plan, its machine's tables and the layout of its pools."""
    layout = Topology.from_json(json.loads(machine)).layout()
    if not reserved or (reserved | isolated | ordinary) & ~layout.online:
        raise ValueError("its CPUs are not those of its machine")
    plan = Plan(layout, _config(config), reserved, isolated, ordinary)
    return plan, SharedPools(plan, 0)


@lru_cache(maxsize=256)
def _config(text: str) -> Config:
    """Machines differ more often than configurations, and a reader remembers answers by the Config object."""
    return validated(Config, as_saved(json.loads(text)), ATTRIBUTE, "config")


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
