"""The affinity rules that apply to one pod: the administrator's that select it, and those in its annotations."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from numapin.errors import InputError
from numapin.policy.affinity_config import LONGEST_VALUE, AffinityRule, RuleType, parse_zones
from numapin.text import quoted, suggestion
from numapin.topology.cpuset import format_cpulist, mask_of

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
    selecting = [_configured(index, rule) for index, rule in enumerate(configured) if rule.selects(namespace, labels)]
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
    return PodRules(tuple(selecting), tuple(own.values())), complaints


def _configured(index: int, rule: AffinityRule) -> PodRule:
    title = f"the configured {rule.type} rule {quoted(rule.name)}"
    return PodRule(rule.type, str(index), title, rule.strict, _priorities(rule.zones) if rule.zones else ())


def _annotated(key: str, rule_type: RuleType, text: str) -> PodRule:
    if len(text) > LONGEST_VALUE:
        raise InputError(f"its value may have at most {LONGEST_VALUE} characters, not {len(text)}")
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
