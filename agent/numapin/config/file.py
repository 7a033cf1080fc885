"""A configuration as it is written: the keys, and overrides of them by node label."""

import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from pydantic import Field

from numapin.config.keys import Config
from numapin.config.named_pools import BY_LABEL, NamedPool
from numapin.config.values import LabelValue, Section
from numapin.errors import InputError
from numapin.text import quoted
from numapin.validation import validated

_RESERVATION_KEYS = {"reservedCPUs", "reservedCPUCount"}
_NAMESPACE_KEYS = ("reservedNamespaces", "isolatedNamespaces", "untouchedNamespaces")

# Each form has the words that describe it. "[dpdk]" is a list that was read as text, not a pattern for one letter.
_Form = tuple[re.Pattern[str], str]
_NAME_PATTERN = re.compile(r"(?!\[[^\]]*\]\Z)(?:[-a-z0-9*?]|\[!?[-a-z0-9,]+\])*")
_NAMESPACE = _NAME_PATTERN, 'a namespace, or a pattern such as "team-*"'
_CONTAINER = _NAME_PATTERN, 'the name of a container, or a pattern such as "vllm-*"'
_LABEL_PATTERN = re.compile(r"(?:[-A-Za-z0-9_.*?]|\[!?[-A-Za-z0-9_.]+\])*"), "a label's value, or a pattern for one"
_LABEL_KEY = re.compile(r"(?:[-a-z0-9.]+/)?[-A-Za-z0-9_.]+"), "a label's key"
_LABEL_VALUE = re.compile(r"[-A-Za-z0-9_.]*"), "one label's value, which takes no pattern"


class Override(Section):
    match_labels: dict[str, LabelValue] = Field(min_length=1)
    config: dict[str, Any]


class WrittenConfig(Config):
    overrides: tuple[Override, ...] = Field((), max_length=256)


class ConfigFile:
    """Checks every override, also those for other nodes, so that a mistake shows wherever the file is read."""

    def __init__(self, documents: Sequence[Any], source: str, *, check_names: bool = True) -> None:
        documents = [document for document in documents if document is not None] or [{}]
        if len(documents) > 1 or not isinstance(documents[0], dict):
            raise InputError(f'{source}: a configuration is one YAML mapping, such as `reservedCPUs: "0,8"`')
        self._source = source
        self._latest: tuple[list[Override], Config] | None = None
        self._base = {key: value for key, value in documents[0].items() if key != "overrides"}
        written = validated(WrittenConfig, documents[0], source)
        self.overrides = written.overrides
        names = {"": list(_names_in(written))}
        # An override replaces the rules or the pools whole or leaves them, so those of the base need no second check.
        without_lists = self._base | {"rules": (), "pools": ()}
        for index, override in enumerate(self.overrides):
            where = f"overrides[{index}]."
            config = validated(Config, _merged(without_lists, override.config), source, f"{where}config")
            names[where] = list(_labels_in("matchLabels", override.match_labels))
            names[f"{where}config."] = list(_names_in(config))
        for where, found in names.items() if check_names else ():
            for key, name, (form, description) in found:
                if not form.fullmatch(name):
                    raise InputError(f"{source}: {where}{key}: {quoted(name)} cannot match: it is not {description}")

    def for_node(self, labels: Mapping[str, str]) -> Config:
        """Every matching override applies, the later over the earlier."""
        matching = [override for override in self.overrides if override.match_labels.items() <= labels.items()]
        if self._latest is None or self._latest[0] != matching:  # the agent asks every second while it is refused
            keys = self._base
            for override in matching:
                keys = _merged(keys, override.config)
            self._latest = matching, validated(Config, keys, self._source)
        return self._latest[1]


def read_config(keys: Any, source: str = "the configuration") -> Config:
    """For one that an agent has stored. An earlier release may have run on names that cannot match, so those pass."""
    return ConfigFile([keys], source, check_names=False).for_node({})


def _names_in(config: Config) -> Iterator[tuple[str, str, _Form]]:
    """Each namespace and label, with its key and the form that Kubernetes allows."""
    lists = config.reserved_namespaces, config.isolated_namespaces, config.untouched_namespaces
    for key, names in (
        *zip(_NAMESPACE_KEYS, lists, strict=True),
        ("isolation.namespaces", config.isolation.namespaces),
        ("dra.namespaceLimits", config.dra.namespace_limits),
    ):
        yield from ((key, name, _NAMESPACE) for name in names)
    for index, rule in enumerate(config.rules):
        yield from ((f"rules[{index}].namespaces", name, _NAMESPACE) for name in rule.namespaces)
        key = f"rules[{index}].selector"
        yield from _labels_in(key, rule.selector.match_labels)
        for expression in rule.selector.match_expressions:
            yield key, expression.key, _LABEL_KEY
            yield from ((key, value, _LABEL_VALUE) for value in expression.values)
    for index, pool in enumerate(config.pools):
        yield from ((f"pools[{index}].{key}", name, form) for key, name, form in _names_in_pool(pool))


def _names_in_pool(pool: NamedPool) -> Iterator[tuple[str, str, _Form]]:
    yield from (("namespaces", name, _NAMESPACE) for name in pool.namespaces)
    if pool.per and pool.per.startswith(BY_LABEL):
        yield "per", pool.per.removeprefix(BY_LABEL), _LABEL_KEY
    for match in pool.match:
        yield from (("match.namespaces", name, _NAMESPACE) for name in match.namespaces)
        yield from (("match.containers", name, _CONTAINER) for name in match.containers)
        for label, values in match.labels.items():
            yield "match.labels", label, _LABEL_KEY
            yield from (("match.labels", value, _LABEL_PATTERN) for value in values)


def _labels_in(key: str, labels: Mapping[str, str]) -> Iterator[tuple[str, str, _Form]]:
    for label, value in labels.items():
        yield key, label, _LABEL_KEY
        yield key, value, _LABEL_VALUE


def _merged(base: dict[str, Any], over: dict[str, Any]) -> dict[str, Any]:
    replaced = _RESERVATION_KEYS if _RESERVATION_KEYS & over.keys() else set()
    merged = {key: value for key, value in base.items() if key not in replaced}
    for key, value in over.items():
        both_mappings = isinstance(value, dict) and isinstance(merged.get(key), dict)
        merged[key] = _merged(merged[key], value) if both_mappings else value
    return merged
