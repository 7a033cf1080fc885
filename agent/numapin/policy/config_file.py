"""A configuration as it is written: the keys, and overrides of them by node label."""

from collections.abc import Mapping, Sequence
from typing import Annotated, Any

from pydantic import BeforeValidator, Field

from numapin.errors import InputError
from numapin.policy.config import Config
from numapin.policy.config_values import Section
from numapin.validation import validated

_RESERVATION_KEYS = {"reservedCPUs", "reservedCPUCount"}


def _label_text(value: object) -> object:
    """People leave `true` and `2` unquoted."""
    return str(value).lower() if isinstance(value, int) else value


class Override(Section):
    match_labels: dict[str, Annotated[str, BeforeValidator(_label_text)]] = Field(min_length=1)
    config: dict[str, Any]


class WrittenConfig(Config):
    overrides: tuple[Override, ...] = Field((), max_length=256)


class ConfigFile:
    """Checks every override, also those for other nodes, so that a mistake shows wherever the file is read."""

    def __init__(self, documents: Sequence[Any], source: str) -> None:
        documents = [document for document in documents if document is not None] or [{}]
        if len(documents) > 1 or not isinstance(documents[0], dict):
            raise InputError(f'{source}: a configuration is one YAML mapping, such as `reservedCPUs: "0,8"`')
        self._source = source
        self._base = {key: value for key, value in documents[0].items() if key != "overrides"}
        self.overrides = validated(WrittenConfig, documents[0], source).overrides
        for index, override in enumerate(self.overrides):
            validated(Config, _merged(self._base, override.config), source, f"overrides[{index}].config")

    def for_node(self, labels: Mapping[str, str]) -> Config:
        """Every matching override applies, the later over the earlier."""
        keys = self._base
        for override in self.overrides:
            if override.match_labels.items() <= labels.items():
                keys = _merged(keys, override.config)
        return validated(Config, keys, self._source)


def read_config(keys: Any, source: str = "the configuration") -> Config:
    return ConfigFile([keys], source).for_node({})


def _merged(base: dict[str, Any], over: dict[str, Any]) -> dict[str, Any]:
    replaced = _RESERVATION_KEYS if _RESERVATION_KEYS & over.keys() else set()
    merged = {key: value for key, value in base.items() if key not in replaced}
    for key, value in over.items():
        both_mappings = isinstance(value, dict) and isinstance(merged.get(key), dict)
        merged[key] = _merged(merged[key], value) if both_mappings else value
    return merged
