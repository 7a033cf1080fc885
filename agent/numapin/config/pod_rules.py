"""The affinity rules that apply to one pod: the administrator's that select it, and those in its annotations."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from fnmatch import fnmatchcase
from functools import lru_cache

from numapin.config.affinity import LONGEST_VALUE, AffinityRule, LabelExpression, RuleType, parse_zones
from numapin.errors import InputError
from numapin.text import quoted, suggestion
from numapin.topology.cpuset import format_cpulist, mask_of, members, union

RULE_ANNOTATIONS: Mapping[str, RuleType] = {
    "numapin.dev/zones": "zones",
    "numapin.dev/together": "together",
    "numapin.dev/apart": "apart",
}

_GROUP = re.compile(r"[A-Za-z0-9]([-A-Za-z0-9_.]{0,61}[A-Za-z0-9])?")


@dataclass(frozen=True, slots=True)
class PodRule:
    """One pod's part in a rule."""

    type: RuleType
    id: str
    """The pods of a namespace that have the same id are in the same rule."""
    title: str
    """Names the rule in messages."""
    strict: bool
    priorities: tuple[tuple[int, int], ...] = ()
    """For zones: each NUMA node with its priority."""

    @property
    def nodes(self) -> int:
        return mask_of(node for node, _ in self.priorities)


@dataclass(frozen=True, slots=True)
class PodRules:
    configured: tuple[PodRule, ...] = ()
    annotated: tuple[PodRule, ...] = ()

    def __bool__(self) -> bool:
        return bool(self.configured or self.annotated)


def read_rules(
    namespace: str,
    labels: Mapping[str, str],
    annotations: Mapping[str, str],
    configured: Sequence[AffinityRule],
    node_ids: int,
) -> tuple[PodRules, list[str]]:
    """The pod's rules, and complaints about its annotations. One that cannot be read is ignored."""
    own: dict[RuleType, PodRule] = {}
    complaints = []
    for key, rule_type in RULE_ANNOTATIONS.items():
        if key in annotations:
            try:
                own[rule_type] = _annotated(key, rule_type, annotations[key])
            except InputError as error:
                complaints.append(f"{key} is ignored: {error}")
    if zones := own.get("zones"):
        if missing := zones.nodes & ~node_ids:
            complaints.append(
                f"{zones.title} lists NUMA node {format_cpulist(missing)}, "
                f"but this machine has CPUs only on {format_cpulist(node_ids)}"
            )
        if "together" in own:
            # A conflict within this group must not drop the same list of zones for pods outside it.
            own["zones"] = replace(zones, id=f"{zones.id} {own['together'].id}")
    return PodRules(
        _index_of(configured).select(namespace, labels) if configured else (), tuple(own.values())
    ), complaints


class _Index:
    """The configured rules, arranged so that a pod costs one look-up for each label that any rule names.

    A set of rules is a bit mask of their positions.
    """

    def __init__(self, rules: Sequence[AffinityRule]) -> None:
        self.rules = rules
        self._pod_rules = [_configured(position, rule) for position, rule in enumerate(rules)]
        self._by_pattern: dict[str, int] = {}
        self._labels: dict[str, _Label] = {}
        self._in_namespace = lru_cache(maxsize=1024)(self._find_in_namespace)
        self._listed = lru_cache(maxsize=256)(self._list)
        for position, rule in enumerate(rules):
            bit = 1 << position
            for pattern in rule.namespaces or ("*",):
                self._by_pattern[pattern] = self._by_pattern.get(pattern, 0) | bit
            by_key: dict[str, list[LabelExpression]] = {}
            for expression in rule.selector.expressions():
                by_key.setdefault(expression.key, []).append(expression)
            for key, expressions in by_key.items():
                self._labels.setdefault(key, _Label()).add(bit, expressions)

    def select(self, namespace: str, labels: Mapping[str, str]) -> tuple[PodRule, ...]:
        selected = self._in_namespace(namespace)
        for key, label in self._labels.items():
            selected &= label.admitting(labels.get(key))
        return self._listed(selected)

    def _find_in_namespace(self, namespace: str) -> int:
        return union(rules for pattern, rules in self._by_pattern.items() if fnmatchcase(namespace, pattern))

    def _list(self, selected: int) -> tuple[PodRule, ...]:
        return tuple(self._pod_rules[position] for position in members(selected))


class _Label:
    """Which rules admit each value of one label. None stands for a pod without the label."""

    def __init__(self) -> None:
        self._for_other_values = -1
        self._exceptions: dict[str | None, int] = {}

    def add(self, bit: int, expressions: Sequence[LabelExpression]) -> None:
        admits_others = all(each.operator in ("NotIn", "Exists") for each in expressions)
        if not admits_others:
            self._for_other_values &= ~bit
        for value in (None, *(value for each in expressions for value in each.values)):
            if all(each.admits(value) for each in expressions) != admits_others:
                self._exceptions[value] = self._exceptions.get(value, 0) | bit

    def admitting(self, value: str | None) -> int:
        return self._for_other_values ^ self._exceptions.get(value, 0)


_latest = _Index(())


def _index_of(rules: Sequence[AffinityRule]) -> _Index:
    """Pods are read in runs under one configuration. Its tuple is known by identity, as hashing it would be slow."""
    global _latest
    index = _latest
    if index.rules is not rules:
        index = _latest = _Index(tuple(rules))
    return index


def _configured(index: int, rule: AffinityRule) -> PodRule:
    title = f"the configured {rule.type} rule {quoted(rule.name)}"
    return PodRule(rule.type, str(index), title, rule.strict, _priorities(rule.zones) if rule.zones else ())


def _annotated(key: str, rule_type: RuleType, text: str) -> PodRule:
    if len(text) > LONGEST_VALUE:
        raise InputError(f"its value may have at most {LONGEST_VALUE} characters")
    subject, colon, mode = (part.strip() for part in text.partition(":"))
    strict = mode.lower() == "strict"
    if colon and not strict and mode.lower() != "soft":
        raise InputError(f"{quoted(mode)} cannot follow the colon; {suggestion(mode, ('soft', 'strict'))}")
    title = f"{key} {quoted(subject)}"
    if rule_type == "zones":
        priorities = _priorities(subject)
        return PodRule(rule_type, f"zones {priorities}", title, strict, priorities)
    if not _GROUP.fullmatch(subject):
        raise InputError(f'{quoted(subject)} is not a group name: use up to 63 letters, digits, "-", "_" and "."')
    return PodRule(rule_type, f"{rule_type} {subject}", title, strict)


def _priorities(text: str) -> tuple[tuple[int, int], ...]:
    return tuple(sorted(parse_zones(text).items()))
