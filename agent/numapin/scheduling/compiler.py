"""Rules turned into lookups by workload."""

import hashlib
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, field

from numapin.scheduling.conflicts import Conflict, find_conflicts
from numapin.scheduling.errors import SchedulingError
from numapin.scheduling.rules import Rule, RuleSet, ZoneRule

UNLISTED = -1
"""The priority of the zones that a rule does not list, unless it is strict."""

_CONTRADICTIONS = {Conflict.MULTIPLE_ZONE_RULES, Conflict.TOGETHER_AND_APART, Conflict.GROUP_SPANS_ZONE_RULES}


@dataclass(frozen=True)
class CompiledRules:
    """A workload that is absent from a lookup is not constrained by that kind of rule."""

    zone: Mapping[str, Mapping[str, int]] = field(default_factory=dict)
    """The zones that a workload may use, with their priorities."""
    together: Mapping[str, frozenset[str]] = field(default_factory=dict)
    apart: Mapping[str, frozenset[str]] = field(default_factory=dict)
    dropped: Mapping[str, tuple[Conflict, ...]] = field(default_factory=dict)
    """By rule id."""


NO_RULES = CompiledRules()


def compile_rules(rules: Iterable[Rule], zones: Iterable[str], *, best_effort: bool = False) -> CompiledRules:
    """Drop every rule that a check blames, and spread the others over the groups of workloads that stay together.

    `best_effort` drops only rules that contradict each other, and keeps those that merely may not be met in full.
    """
    names = _zone_names(zones)
    kept, dropped = keep_rules(rules, names, best_effort=best_effort)
    together = {name: group.workloads - {name} for name, group in kept.group_of.items() if len(group.workloads) > 1}
    return CompiledRules(zone_lookup(kept, names), together, _apart_lookup(kept), dropped)


def keep_rules(
    rules: Iterable[Rule], names: Collection[str], *, best_effort: bool
) -> tuple[RuleSet, dict[str, tuple[Conflict, ...]]]:
    """The rules that are kept, and why each other is dropped. Unlike the lookups, this is linear in the workloads."""
    stated, dropped = list(rules), {}
    for rule_id, conflicts in sorted(find_conflicts(RuleSet(stated), names).items()):
        if reasons := conflicts & _CONTRADICTIONS if best_effort else conflicts:
            dropped[rule_id] = tuple(sorted(reasons))
    return RuleSet(rule for rule in stated if rule.id not in dropped), dropped


class RuleCache:
    """Compiles again only when the digest of the rules and zones changes; otherwise returns the very same object."""

    def __init__(self, *, best_effort: bool = False) -> None:
        self._best_effort = best_effort
        self._digest = b""
        self._compiled = NO_RULES

    def compile(self, rules: Iterable[Rule], zones: Iterable[str]) -> CompiledRules:
        stated, names = list(rules), _zone_names(zones)
        digest = hashlib.sha256(repr((sorted(map(_canonical, stated)), names)).encode()).digest()
        if digest != self._digest:
            self._compiled = compile_rules(stated, names, best_effort=self._best_effort)
            self._digest = digest
        return self._compiled


def _zone_names(zones: Iterable[str]) -> list[str]:
    if isinstance(zones, str):
        raise SchedulingError("bad-name", "the zones must be a list of names, not one string")
    return sorted(set(zones))


def _canonical(rule: Rule) -> str:
    if not isinstance(rule, Rule):
        return repr(rule)  # compile_rules says what is wrong with it
    zones = (sorted(rule.zones.items()), rule.strict) if isinstance(rule, ZoneRule) else None
    return repr((rule.id, type(rule).__name__, rule.enabled, sorted(rule.workloads), zones))


def zone_lookup(rules: RuleSet, zones: Collection[str]) -> dict[str, Mapping[str, int]]:
    lookup: dict[str, Mapping[str, int]] = {}
    for rule in rules.zone:
        priorities = dict(rule.zones) if rule.strict else {**dict.fromkeys(zones, UNLISTED), **rule.zones}
        for workload in rule.workloads:
            if workload not in lookup:
                lookup.update(dict.fromkeys(rules.with_partners(workload), priorities))
    return lookup


def _apart_lookup(rules: RuleSet) -> dict[str, frozenset[str]]:
    rivals_of: dict[frozenset[str], frozenset[str]] = {}
    for rule in rules.apart:
        sides = [rules.with_partners(workload) for workload in rule.workloads]
        everyone = frozenset[str]().union(*sides)
        for side in sides:
            rivals = everyone - side
            rivals_of[side] = rivals_of[side] | rivals if side in rivals_of else rivals
    return {workload: rivals for side, rivals in rivals_of.items() if rivals for workload in side}
