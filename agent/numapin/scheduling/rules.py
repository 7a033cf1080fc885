"""Affinity rules: as they are stated, checked for conflicts, and compiled into lookups by workload.

Rules without a conflict do not prove that a placement exists.
"""

import hashlib
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from enum import StrEnum
from types import MappingProxyType

from numapin.scheduling.errors import SchedulingError
from numapin.text import quoted

UNLISTED = -1
"""The priority of the zones that a rule does not list, unless it is strict."""


@dataclass(frozen=True)
class Rule:
    """What the three kinds of rule share. A disabled rule is neither checked nor compiled."""

    id: str
    workloads: Collection[str]
    enabled: bool = field(default=True, kw_only=True)

    def __post_init__(self) -> None:
        if not isinstance(self.id, str):
            raise self._malformed("its id must be text")
        listed = isinstance(self.workloads, Collection) and not isinstance(self.workloads, str)
        if not listed or not all(isinstance(name, str) for name in self.workloads):
            raise self._malformed("its workloads must be a list of names")
        object.__setattr__(self, "workloads", frozenset(self.workloads))

    def _malformed(self, problem: str) -> SchedulingError:
        return SchedulingError("bad-rule", f"rule {quoted(self.id)}: {problem}")


@dataclass(frozen=True)
class ZoneRule(Rule):
    """The workloads go to the listed zone with the highest priority. Unless `strict`, others serve as a last resort."""

    zones: Mapping[str, int] = field(hash=False)
    strict: bool = False

    def __post_init__(self) -> None:
        super().__post_init__()
        if not isinstance(self.zones, Mapping) or not self.zones:
            raise self._malformed("its zones must map at least one zone's name to a priority")
        for zone, priority in self.zones.items():
            if not isinstance(zone, str) or type(priority) is not int or priority < 0:
                raise self._malformed(f"{quoted(zone)} must be a zone's name with a whole priority from 0 up")
        object.__setattr__(self, "zones", MappingProxyType(dict(self.zones)))


class TogetherRule(Rule):
    """The workloads share one zone."""


class ApartRule(Rule):
    """No two of the workloads share a zone."""


@dataclass(frozen=True, eq=False)
class Group:
    """Together rules that are connected by shared workloads, and so act as one."""

    rules: list[TogetherRule]
    workloads: frozenset[str]


class RuleSet:
    """The enabled rules by kind, with the group of every workload that is in one."""

    def __init__(self, rules: Iterable[Rule]) -> None:
        enabled: dict[str, Rule] = {}
        for rule in rules:
            if not isinstance(rule, (ZoneRule, TogetherRule, ApartRule)):
                raise SchedulingError("bad-rule", f"{quoted(rule)} is not a ZoneRule, TogetherRule or ApartRule")
            if rule.enabled and enabled.setdefault(rule.id, rule) is not rule:
                raise SchedulingError("bad-rule", f"two rules have the id {quoted(rule.id)}")
        self.zone = [rule for rule in enabled.values() if isinstance(rule, ZoneRule)]
        self.together = [rule for rule in enabled.values() if isinstance(rule, TogetherRule)]
        self.apart = [rule for rule in enabled.values() if isinstance(rule, ApartRule)]
        self.groups = _connect(self.together)
        self.group_of = {workload: group for group in self.groups for workload in group.workloads}

    def with_partners(self, workload: str) -> frozenset[str]:
        group = self.group_of.get(workload)
        return group.workloads if group else frozenset([workload])


def _connect(rules: Collection[TogetherRule]) -> list[Group]:
    unvisited: dict[str, list[TogetherRule]] = {}
    for rule in rules:
        for workload in rule.workloads:
            unvisited.setdefault(workload, []).append(rule)
    groups = []
    while unvisited:
        found: dict[str, TogetherRule] = {}
        _, reached = unvisited.popitem()
        while reached:
            rule = reached.pop()
            if rule.id not in found:
                found[rule.id] = rule
                for workload in rule.workloads:
                    reached += unvisited.pop(workload, ())
        workloads = frozenset(workload for rule in found.values() for workload in rule.workloads)
        groups.append(Group(list(found.values()), workloads))
    return groups


class Conflict(StrEnum):
    """Why a rule is dropped."""

    MULTIPLE_ZONE_RULES = "multiple-zone-rules"
    TOO_FEW_WORKLOADS = "too-few-workloads"
    MORE_WORKLOADS_THAN_ZONES = "more-workloads-than-zones"
    TOGETHER_AND_APART = "together-and-apart"
    MULTIPLE_PRIORITIES = "multiple-priorities"
    GROUP_SPANS_ZONE_RULES = "group-spans-zone-rules"
    TOO_FEW_ALLOWED_ZONES = "too-few-allowed-zones"

    @property
    def explanation(self) -> str:
        return _EXPLANATIONS[self]


_EXPLANATIONS = {
    Conflict.MULTIPLE_ZONE_RULES: "a workload is in more than one zone rule",
    Conflict.TOO_FEW_WORKLOADS: "it needs at least two workloads",
    Conflict.MORE_WORKLOADS_THAN_ZONES: "it keeps more workloads apart than there are zones",
    Conflict.TOGETHER_AND_APART: "the same workloads are to be both together and apart",
    Conflict.MULTIPLE_PRIORITIES: "a workload with partners has zones of different priorities",
    Conflict.GROUP_SPANS_ZONE_RULES: "workloads that are to be together have different zone rules",
    Conflict.TOO_FEW_ALLOWED_ZONES: "the zone rules list too few zones to keep the workloads apart",
}

_Finding = tuple[Conflict, Iterable[Rule]]


def find_conflicts(rules: RuleSet, zones: Collection[str]) -> dict[str, set[Conflict]]:
    """The reasons against each rule, by id. Every check sees all the rules, so their order cannot matter."""
    checks = _Checks(rules, len(zones))
    blamed: dict[str, set[Conflict]] = {}
    for findings in (checks.zone_rules(), checks.partner_rules(), checks.groups(), checks.apart_rules()):
        for conflict, culprits in findings:
            for rule in culprits:
                blamed.setdefault(rule.id, set()).add(conflict)
    return blamed


class _Checks:
    def __init__(self, rules: RuleSet, zone_count: int) -> None:
        self._rules = rules
        self._zone_count = zone_count
        self._zone_rules_of: dict[str, list[ZoneRule]] = {}
        for rule in rules.zone:
            for workload in rule.workloads:
                self._zone_rules_of.setdefault(workload, []).append(rule)

    def zone_rules(self) -> Iterator[_Finding]:
        for rules in self._zone_rules_of.values():
            if len(rules) > 1:
                yield Conflict.MULTIPLE_ZONE_RULES, rules

    def partner_rules(self) -> Iterator[_Finding]:
        for rule in (*self._rules.together, *self._rules.apart):
            if len(rule.workloads) < 2:
                yield Conflict.TOO_FEW_WORKLOADS, [rule]
            touched = self._touched_by(rule.workloads)
            if any(len(set(zone_rule.zones.values())) > 1 for zone_rule in touched):
                yield Conflict.MULTIPLE_PRIORITIES, [rule, *touched]

    def groups(self) -> Iterator[_Finding]:
        for group in self._rules.groups:
            touched = self._touched_by(group.workloads)
            if len(touched) > 1:
                yield Conflict.GROUP_SPANS_ZONE_RULES, [*group.rules, *touched]

    def apart_rules(self) -> Iterator[_Finding]:
        group_of = self._rules.group_of
        for rule in self._rules.apart:
            if len(rule.workloads) > self._zone_count:
                yield Conflict.MORE_WORKLOADS_THAN_ZONES, [rule]
            for group, shared in Counter(group_of[name] for name in rule.workloads if name in group_of).items():
                if shared > 1:
                    yield Conflict.TOGETHER_AND_APART, [rule, *group.rules]
            touched = self._touched_by(rule.workloads)
            listed = {zone for zone_rule in touched for zone in zone_rule.zones}
            if len(listed) < sum(name in self._zone_rules_of for name in rule.workloads):
                yield Conflict.TOO_FEW_ALLOWED_ZONES, [rule, *touched]

    def _touched_by(self, workloads: Iterable[str]) -> Collection[ZoneRule]:
        return {rule.id: rule for name in workloads for rule in self._zone_rules_of.get(name, ())}.values()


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
