"""Affinity rules as they are stated."""

from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, field
from types import MappingProxyType

from numapin.scheduling.errors import SchedulingError
from numapin.text import quoted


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
