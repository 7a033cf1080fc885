"""What the affinity rules say about where a pod may run and where it would rather run.

Each namespace is compiled apart from the others, and within it the administrator's rules apart from the pods', so
neither can drop the other. Compiled rules only rank nodes. A strict rule is also enforced as it was stated, against
where the other pods are now, so that no conflict can lift it.
"""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cache, cached_property

from numapin.policy.pod_rules import PodRule, PodRules, read_rules
from numapin.policy.reasons import Reason, Why
from numapin.scheduling import ApartRule, CompiledRules, Rule, TogetherRule, ZoneRule, compile_rules
from numapin.scheduling.compiler import UNLISTED
from numapin.scheduling.selection import Standing, standings
from numapin.topology.cpuset import members, union
from numapin.topology.machine import Machine

__all__ = ["Advice", "PodRules", "RuleBook", "read_rules"]

NodesOf = Callable[[str], int]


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
    partners: frozenset[str]
    """The uids of the pods that this one is to be together with."""
    _verdicts: Sequence[_Verdict]
    _standings: Sequence[Mapping[int, Standing]]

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
    """The rules of the pods on one machine. It is immutable, and keeps no pod that has no rules."""

    def __init__(self, namespaces: Mapping[str, "_Namespace"] | None = None) -> None:
        self._namespaces = namespaces or {}

    def __iter__(self) -> Iterator[tuple[str, str, PodRules]]:
        """Each pod's namespace, uid and rules."""
        return ((name, *pod) for name, namespace in self._namespaces.items() for pod in namespace.pods.items())

    @classmethod
    def of(cls, pods: Iterable[tuple[str, str, PodRules]]) -> "RuleBook":
        by_namespace: dict[str, dict[str, PodRules]] = {}
        for namespace, uid, rules in pods:
            if rules:
                by_namespace.setdefault(namespace, {})[uid] = rules
        return cls({name: _Namespace(its_pods) for name, its_pods in by_namespace.items()})

    def with_pod(self, namespace: str, uid: str, rules: PodRules) -> "RuleBook":
        """Replaces whatever rules the pod had. Empty rules take it out."""
        pods = self._namespaces[namespace].pods if namespace in self._namespaces else {}
        if not rules and uid not in pods:
            return self
        others = {name: each for name, each in self._namespaces.items() if name != namespace}
        pods = {other: its_rules for other, its_rules in pods.items() if other != uid} | ({uid: rules} if rules else {})
        return RuleBook(others | {namespace: _Namespace(pods)} if pods else others)

    def advise(self, namespace: str, uid: str, machine: Machine, nodes_of: NodesOf) -> Advice | None:
        """None for a pod without rules. `nodes_of` gives the nodes that another pod is confined to, or 0."""
        if namespace not in self._namespaces or uid not in self._namespaces[namespace].pods:
            return None
        node_ids, nodes_of = machine.cpu_node_ids, cache(nodes_of)
        layers = [layer for layer in self._namespaces[namespace].layers(node_ids) if uid in layer.rules_of]
        verdicts = [verdict for layer in layers for verdict in layer.verdicts(uid, nodes_of)]
        by_layer = [layer.standings(uid, nodes_of) for layer in layers]
        return Advice(
            allowed=node_ids & ~union(~verdict.nodes for verdict in verdicts if verdict.rule.strict),
            rank={node: sum((_rank(layer[node]) for layer in by_layer), ()) for node in members(node_ids)},
            dropped=[message for layer in layers for message in layer.dropped(uid)],
            partners=frozenset(partner for layer in layers for partner in layer.compiled.together.get(uid, ())),
            _verdicts=verdicts,
            _standings=by_layer,
        )


def _rank(standing: Standing) -> tuple[int, ...]:
    """Listed nodes first, then the fewest rivals, the most partners and the highest priority."""
    return int(standing.priority == UNLISTED), standing.rivals, -standing.partners, -standing.priority


class _Namespace:
    def __init__(self, pods: Mapping[str, PodRules]) -> None:
        self.pods = pods
        self._layers: dict[int, tuple[_Layer, _Layer]] = {}

    def layers(self, node_ids: int) -> "tuple[_Layer, _Layer]":
        """Built when first asked for, so that a run of new pods compiles nothing."""
        if node_ids not in self._layers:
            configured = {uid: rules.configured for uid, rules in self.pods.items() if rules.configured}
            annotated = {uid: rules.annotated for uid, rules in self.pods.items() if rules.annotated}
            self._layers[node_ids] = _Layer(configured, node_ids), _Layer(annotated, node_ids)
        return self._layers[node_ids]


class _Layer:
    """The rules of one namespace that come from one source: the configuration, or annotations."""

    def __init__(self, rules_of: Mapping[str, Sequence[PodRule]], node_ids: int) -> None:
        self.rules_of = rules_of
        self._node_ids = node_ids
        self._zones = [str(node) for node in members(node_ids)]
        self._pods_in: dict[str, set[str]] = {}
        for uid, rules in rules_of.items():
            for rule in rules:
                self._pods_in.setdefault(rule.id, set()).add(uid)

    @cached_property
    def compiled(self) -> CompiledRules:
        return compile_rules(self._stated(), self._zones, best_effort=True)

    def verdicts(self, uid: str, nodes_of: NodesOf) -> Iterator[_Verdict]:
        for rule in self.rules_of[uid]:
            if not rule.strict and rule.id in self.compiled.dropped:
                continue
            if rule.type == "zones":
                yield _Verdict(rule, rule.nodes)
                continue
            others = union(nodes_of(other) for other in self._pods_in[rule.id] if other != uid)
            yield _Verdict(rule, self._node_ids & ~others if rule.type == "apart" else others or self._node_ids)

    def standings(self, uid: str, nodes_of: NodesOf) -> dict[int, Standing]:
        def zones_of(other: str) -> Iterator[str]:
            return map(str, members(nodes_of(other)))

        by_zone = standings(uid, self.compiled, self._zones, zones_of, zones_of)
        return {int(zone): standing for zone, standing in by_zone.items()}

    def dropped(self, uid: str) -> Iterator[Reason]:
        for rule in self.rules_of[uid]:
            if not rule.strict and (conflicts := self.compiled.dropped.get(rule.id)):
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
