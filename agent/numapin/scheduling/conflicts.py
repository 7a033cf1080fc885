"""Rules that contradict each other or cannot hold. Passing these checks does not prove that a placement exists."""

from collections import Counter
from collections.abc import Collection, Iterable, Iterator
from enum import StrEnum

from numapin.scheduling.rules import Rule, RuleSet, ZoneRule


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
