"""What the affinity rules say about where a pod may run and where it would rather run.

Each namespace is compiled apart from the others, and within it the administrator's rules apart from the pods', so
neither can drop the other. Compiled rules only rank nodes. A strict rule is also enforced as it was stated, against
where the other pods are now, so that no conflict can lift it.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cache

from numapin.policy.pod_rules import PodRule, PodRules, read_rules
from numapin.scheduling import ApartRule, CompiledRules, Rule, RuleCache, TogetherRule, ZoneRule
from numapin.scheduling.compiler import UNLISTED
from numapin.scheduling.selection import Standing, standings
from numapin.topology.cpuset import format_cpulist, members, union

__all__ = ["Advice", "PodRules", "RuleBook", "read_rules"]

NodesOf = Callable[[str], int]


@dataclass(frozen=True, slots=True)
class _Verdict:
    """The nodes on which one rule is met."""

    rule: PodRule
    nodes: int

    def reason(self) -> str:
        title, nodes = self.rule.title, format_cpulist(self.nodes)
        if self.rule.type == "zones":
            return f"{title} asks for NUMA node {format_cpulist(self.rule.nodes)}"
        if self.rule.type == "together":
            return f"{title} asks for NUMA node {nodes}, where the rest of the group runs"
        if self.nodes:
            return f"{title} leaves only NUMA node {nodes}, since others of the group run on the rest"
        return f"{title} leaves no NUMA node, since others of the group run on each"


@dataclass(frozen=True, slots=True)
class Advice:
    allowed: int
    """The nodes that the strict rules leave."""
    rank: Mapping[int, tuple[int, ...]]
    """For every node, lower first. The administrator's rules outrank the pod's."""
    dropped: Sequence[str]
    """Soft rules that contradict others, each with the reason."""
    partners: frozenset[str]
    """The uids of the pods that this one is to be together with."""
    _verdicts: Sequence[_Verdict]
    _standings: Sequence[Mapping[int, Standing]]

    def why_not(self, node: int) -> str:
        """The strict rules that rule the node out."""
        return "; ".join(each.reason() for each in self._verdicts if each.rule.strict and not each.nodes >> node & 1)

    def broken(self, nodes: int) -> list[str]:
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
    """The rules of the pods on one machine. Pods without rules are not kept."""

    def __init__(self, node_ids: int) -> None:
        self._node_ids = node_ids
        self._namespace_of: dict[str, str] = {}
        self._layers: dict[str, tuple[_Layer, _Layer]] = {}

    def add(self, namespace: str, uid: str, rules: PodRules) -> None:
        """Replaces whatever rules the pod had."""
        self.remove(uid)
        if not rules:
            return
        if namespace not in self._layers:
            self._layers[namespace] = _Layer(self._node_ids), _Layer(self._node_ids)
        self._namespace_of[uid] = namespace
        configured, annotated = self._layers[namespace]
        configured.add(uid, rules.configured)
        annotated.add(uid, rules.annotated)

    def remove(self, uid: str) -> None:
        namespace = self._namespace_of.pop(uid, None)
        if namespace is None:
            return
        for layer in self._layers[namespace]:
            layer.remove(uid)
        if not any(layer.rules_of for layer in self._layers[namespace]):
            del self._layers[namespace]

    def advise(self, uid: str, nodes_of: NodesOf) -> Advice | None:
        """None for a pod without rules. `nodes_of` gives the nodes that another pod is confined to, or 0."""
        if uid not in self._namespace_of:
            return None
        nodes_of = cache(nodes_of)
        layers = [layer for layer in self._layers[self._namespace_of[uid]] if uid in layer.rules_of]
        verdicts = [verdict for layer in layers for verdict in layer.verdicts(uid, nodes_of)]
        by_layer = [layer.standings(uid, nodes_of) for layer in layers]
        return Advice(
            allowed=self._node_ids & ~union(~verdict.nodes for verdict in verdicts if verdict.rule.strict),
            rank={node: sum((_rank(layer[node]) for layer in by_layer), ()) for node in members(self._node_ids)},
            dropped=[message for layer in layers for message in layer.dropped(uid)],
            partners=frozenset(partner for layer in layers for partner in layer.compiled.together.get(uid, ())),
            _verdicts=verdicts,
            _standings=by_layer,
        )


def _rank(standing: Standing) -> tuple[int, ...]:
    """Listed nodes first, then the fewest rivals, the most partners and the highest priority."""
    return int(standing.priority == UNLISTED), standing.rivals, -standing.partners, -standing.priority


class _Layer:
    """The rules of one namespace that come from one source: the configuration, or annotations."""

    def __init__(self, node_ids: int) -> None:
        self.rules_of: dict[str, Sequence[PodRule]] = {}
        self._pods_in: dict[str, set[str]] = {}
        self._node_ids = node_ids
        self._zones = [str(node) for node in members(node_ids)]
        self._cache = RuleCache(best_effort=True)
        self._compiled: CompiledRules | None = None

    def add(self, uid: str, rules: Sequence[PodRule]) -> None:
        for rule in rules:
            self.rules_of[uid] = rules
            self._pods_in.setdefault(rule.id, set()).add(uid)
            self._compiled = None

    def remove(self, uid: str) -> None:
        for rule in self.rules_of.pop(uid, ()):
            self._pods_in[rule.id].remove(uid)
            if not self._pods_in[rule.id]:
                del self._pods_in[rule.id]
            self._compiled = None

    @property
    def compiled(self) -> CompiledRules:
        if self._compiled is None:
            self._compiled = self._cache.compile(self._stated(), self._zones)
        return self._compiled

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

    def dropped(self, uid: str) -> Iterator[str]:
        for rule in self.rules_of[uid]:
            if not rule.strict and (conflicts := self.compiled.dropped.get(rule.id)):
                yield f"{rule.title} is dropped: {'; '.join(conflict.explanation for conflict in conflicts)}"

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
