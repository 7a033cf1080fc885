"""What the affinity rules say about where a pod may run and where it would rather run.

Each namespace is compiled apart from the others, and within it the administrator's rules apart from the pods', so
neither can drop the other. Compiled rules only rank nodes. A strict rule is also enforced as it was stated, against
where the other pods are now, so that no conflict can lift it.
"""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache

from numapin.config.affinity import PodRule, PodRules, read_rules
from numapin.model.reasons import Reason, Why
from numapin.scheduling import ApartRule, Rule, TogetherRule, ZoneRule
from numapin.scheduling.rules import UNLISTED, keep_rules, zone_lookup
from numapin.scheduling.selection import Standing
from numapin.topology.cpuset import members, union

__all__ = ["Advice", "PodRules", "RuleBook", "read_rules"]

NodesOf = Callable[[str], int]
_OnNode = Mapping[int, int]
"""The pods on each NUMA node."""

_standing = lru_cache(maxsize=1024)(Standing)  # a container keeps one for each node, and nearly all are alike


@dataclass(frozen=True, slots=True)
class _Verdict:
    """The nodes on which one rule is met."""

    rule: PodRule
    nodes: int

    def reason(self) -> Reason:
        title = self.rule.title
        if self.rule.type == "zones":
            return Why.RULE_ZONES(rule=title, nodes=self.rule.nodes)
        if self.rule.type == "together":
            return Why.RULE_TOGETHER(rule=title, nodes=self.nodes)
        return Why.RULE_APART(rule=title, nodes=self.nodes) if self.nodes else Why.RULE_LEAVES_NONE(rule=title)


@dataclass(frozen=True, slots=True)
class Advice:
    allowed: int
    """The nodes that the strict rules leave."""
    rank: Mapping[int, tuple[int, ...]]
    """For every node, lower first. The administrator's rules outrank the pod's."""
    dropped: Sequence[Reason]
    """Soft rules that contradict others, each with the reason."""
    _uid: str
    _groups: Sequence[frozenset[str]]
    _verdicts: Sequence[_Verdict]
    _standings: Sequence[Mapping[int, Standing]]

    @property
    def partners(self) -> frozenset[str]:
        """The uids of the pods that this one is to be together with."""
        return frozenset[str]().union(*self._groups) - {self._uid}

    def why_not(self, node: int) -> list[Reason]:
        """The strict rules that rule the node out."""
        return [each.reason() for each in self._verdicts if each.rule.strict and not each.nodes >> node & 1]

    def broken(self, nodes: int) -> list[Reason]:
        """The soft rules that running on these nodes leaves unmet."""
        return [each.reason() for each in self._verdicts if not each.rule.strict and nodes & ~each.nodes]

    def allows_move(self, source: int, target: int) -> bool:
        """Whether a move with all its partners keeps the strict rules and makes no soft one worse."""
        strict = (each for each in self._verdicts if each.rule.strict and each.rule.type != "together")
        return all(each.nodes >> target & 1 for each in strict) and all(
            layer[target].priority >= layer[source].priority and layer[target].rivals <= layer[source].rivals
            for layer in self._standings
        )


class RuleBook:
    """The rules of the pods on one machine, and where those pods are. It is immutable, and keeps no pod without rules.

    Each pod has a bit within its namespace, so that a set of pods is one integer. Advice then takes the same few steps
    however large a group is.
    """

    def __init__(
        self, namespaces: Mapping[str, "_Namespace"] | None = None, on_node: Mapping[str, _OnNode] | None = None
    ) -> None:
        self._namespaces = namespaces or {}
        self._on_node = on_node or {}

    def __bool__(self) -> bool:
        return bool(self._namespaces)

    def __iter__(self) -> Iterator[tuple[str, str, PodRules]]:
        """Each pod's namespace, uid and rules."""
        return ((name, *pod) for name, namespace in self._namespaces.items() for pod in namespace.pods.items())

    @classmethod
    def of(cls, pods: Iterable[tuple[str, str, PodRules]]) -> "RuleBook":
        """The result must be `located`, like that of `with_pod`."""
        by_namespace: dict[str, dict[str, PodRules]] = {}
        for namespace, uid, rules in pods:
            if rules:
                by_namespace.setdefault(namespace, {})[uid] = rules
        return cls({name: _Namespace(its_pods) for name, its_pods in by_namespace.items()})

    def has(self, namespace: str, uid: str) -> bool:
        return namespace in self._namespaces and uid in self._namespaces[namespace].pods

    def with_pod(self, namespace: str, uid: str, rules: PodRules) -> "RuleBook":
        """Replaces whatever rules the pod had. Empty rules take it out."""
        if not rules and not self.has(namespace, uid):
            return self
        others = {name: each for name, each in self._namespaces.items() if name != namespace}
        pods = self._namespaces[namespace].pods if namespace in self._namespaces else {}
        pods = {other: its_rules for other, its_rules in pods.items() if other != uid} | ({uid: rules} if rules else {})
        return RuleBook(others | {namespace: _Namespace(pods)} if pods else others)

    def located(self, nodes_of: NodesOf) -> "RuleBook":
        """`nodes_of` gives the nodes that a pod is confined to, or 0."""
        on_node: dict[str, dict[int, int]] = {name: {} for name in self._namespaces}
        for name, namespace in self._namespaces.items():
            for uid, bit in namespace.bit_of.items():
                for node in members(nodes_of(uid)):
                    on_node[name][node] = on_node[name].get(node, 0) | bit
        return RuleBook(self._namespaces, on_node) if on_node else self

    def moved(self, namespace: str, uid: str, nodes: int) -> "RuleBook":
        bit = self._namespaces[namespace].bit_of[uid]
        on_node = {node: pods ^ bit if pods & bit else pods for node, pods in self._on_node[namespace].items()}
        for node in members(nodes):
            on_node[node] = on_node.get(node, 0) | bit
        return RuleBook(self._namespaces, {**self._on_node, namespace: on_node})

    def advise(self, namespace: str, uid: str, node_ids: int) -> Advice | None:
        """None for a pod without rules. `node_ids` are the nodes with CPUs."""
        if not self.has(namespace, uid):
            return None
        on_node = self._on_node[namespace]
        layers = [layer for layer in self._namespaces[namespace].layers(node_ids) if uid in layer.rules_of]
        verdicts = [verdict for layer in layers for verdict in layer.verdicts(uid, on_node)]
        by_layer = [layer.standings(uid, on_node) for layer in layers]
        rank = {node: _rank(standing) for node, standing in by_layer[0].items()}
        for standings in by_layer[1:]:
            rank = {node: first + _rank(standings[node]) for node, first in rank.items()}
        return Advice(
            allowed=node_ids & ~union(~verdict.nodes for verdict in verdicts if verdict.rule.strict),
            rank=rank,
            dropped=[reason for layer in layers for reason in layer.dropped(uid)],
            _uid=uid,
            _groups=[layer.kept.with_partners(uid) for layer in layers],
            _verdicts=verdicts,
            _standings=by_layer,
        )


@lru_cache(maxsize=1024)
def _rank(standing: Standing) -> tuple[int, ...]:
    """Listed nodes first, then the fewest rivals, the most partners and the highest priority."""
    priority, rivals, partners = standing
    return priority == UNLISTED, rivals, -partners, -priority


class _Namespace:
    def __init__(self, pods: Mapping[str, PodRules]) -> None:
        self.pods = pods
        self.bit_of = {uid: 1 << index for index, uid in enumerate(pods)}
        self._layers: dict[int, tuple[_Layer, _Layer]] = {}

    def layers(self, node_ids: int) -> "tuple[_Layer, _Layer]":
        """Built when first asked for, so that a run of new pods compiles nothing."""
        if node_ids not in self._layers:
            configured = {uid: rules.configured for uid, rules in self.pods.items() if rules.configured}
            annotated = {uid: rules.annotated for uid, rules in self.pods.items() if rules.annotated}
            self._layers[node_ids] = _Layer(configured, self.bit_of, node_ids), _Layer(annotated, self.bit_of, node_ids)
        return self._layers[node_ids]


class _Layer:
    """The rules of one namespace that come from one source: the configuration, or annotations."""

    def __init__(self, rules_of: Mapping[str, Sequence[PodRule]], bit_of: Mapping[str, int], node_ids: int) -> None:
        self.rules_of = rules_of
        self._bit_of = bit_of
        self._node_ids = node_ids
        self._zones = {node: str(node) for node in members(node_ids)}
        self.kept, self._conflicts = keep_rules(self._stated(), self._zones.values(), best_effort=True)
        self._priorities = zone_lookup(self.kept, self._zones.values())
        self._pods_in: dict[str, int] = defaultdict(int)
        for uid, rules in rules_of.items():
            for rule in rules:
                self._pods_in[rule.id] |= bit_of[uid]
        self._group_of = {uid: bit_of[uid] for uid in rules_of}
        for group in self.kept.groups:
            self._group_of |= dict.fromkeys(group.workloads, union(map(bit_of.__getitem__, group.workloads)))
        # Partners are as one: each is to be apart from whatever any of them is.
        self._apart_from: dict[int, int] = defaultdict(int)
        for apart in self.kept.apart:
            groups = {self._group_of[uid] for uid in apart.workloads}
            everyone = union(groups)
            for pods in groups:
                self._apart_from[pods] |= everyone & ~pods

    def verdicts(self, uid: str, on_node: _OnNode) -> Iterator[_Verdict]:
        for rule in self.rules_of[uid]:
            if not rule.strict and rule.id in self._conflicts:
                continue
            if rule.type == "zones":
                yield _Verdict(rule, rule.nodes)
                continue
            others = self._pods_in[rule.id] & ~self._bit_of[uid]
            theirs = others and sum([1 << node for node, pods in on_node.items() if pods & others])
            yield _Verdict(rule, self._node_ids & ~theirs if rule.type == "apart" else theirs or self._node_ids)

    def standings(self, uid: str, on_node: _OnNode) -> dict[int, Standing]:
        group, priorities = self._group_of[uid], self._priorities.get(uid, {})
        rivals, partners = self._apart_from.get(group, 0), group & ~self._bit_of[uid]
        return {
            node: _standing(priorities.get(zone, 0), (pods & rivals).bit_count(), (pods & partners).bit_count())
            for node, zone in self._zones.items()
            for pods in [on_node.get(node, 0)]
        }

    def dropped(self, uid: str) -> Iterator[Reason]:
        for rule in self.rules_of[uid] if self._conflicts else ():
            if not rule.strict and (conflicts := self._conflicts.get(rule.id)):
                yield Why.RULE_DROPPED(rule=rule.title, conflicts=[each.explanation for each in conflicts])

    def _stated(self) -> Iterator[Rule]:
        stated: dict[str, tuple[PodRule, list[str]]] = {}
        for uid, rules in self.rules_of.items():
            # Only a pod's first zones rule ranks: with two, its labels would drop both for the other pods as well.
            zone_rules = [rule for rule in rules if rule.type == "zones"]
            for rule in zone_rules[:1] + [rule for rule in rules if rule.type != "zones"]:
                stated.setdefault(rule.id, (rule, []))[1].append(uid)
        for rule, pods in stated.values():
            if rule.type == "zones":
                priorities = {str(node): priority for node, priority in rule.priorities}
                yield ZoneRule(rule.id, pods, priorities)
            else:
                yield TogetherRule(rule.id, pods) if rule.type == "together" else ApartRule(rule.id, pods)
