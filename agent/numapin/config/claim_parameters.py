"""The opaque parameters of a claim or of its class."""

from collections.abc import Iterable
from enum import StrEnum
from typing import Any, TypeVar

from numapin.errors import InputError
from numapin.model.workloads import Constraints, CoreKind, Level
from numapin.text import quoted, suggestion

_Choice = TypeVar("_Choice", bound=StrEnum)

_GUARANTEES = {"wholeCores": "whole_cores", "singleNUMANode": "single_numa_node", "singleCache": "single_cache"}
KEYS = (*_GUARANTEES, "oneThreadPerCore", "coreKind", "sharedCPUs")
_CUSTOMARY_KEYS = ("apiVersion", "kind")  # other drivers need them, so people write them


def read_parameters(layers: Iterable[object]) -> Constraints:
    """A later layer overrides an earlier one, but cannot turn a requirement back into a preference."""
    constraints: dict[str, Any] = {}
    for layer in layers:
        if not isinstance(layer, dict):
            raise InputError(f"parameters must be a mapping such as {{wholeCores: require}}, not {quoted(layer)}")
        for key, value in layer.items():
            if key in _GUARANTEES:
                if _choice(Level, key, value) is Level.REQUIRE:
                    constraints[_GUARANTEES[key]] = Level.REQUIRE
            elif key == "oneThreadPerCore":
                constraints["one_thread_per_core"] = _flag(key, value)
            elif key == "coreKind":
                constraints["core_kind"] = _choice(CoreKind, key, value)
            elif key not in (*KEYS, *_CUSTOMARY_KEYS):
                raise InputError(f"unknown parameter {quoted(key)}; {suggestion(str(key), KEYS)}")
    return Constraints(**constraints)


def asks_for_shared_cpus(layers: Iterable[object]) -> bool:
    """Whether the request's containers run on shared CPUs too. The last layer that says counts."""
    said = [
        _flag("sharedCPUs", each["sharedCPUs"]) for each in layers if isinstance(each, dict) and "sharedCPUs" in each
    ]
    return bool(said) and said[-1]


def _choice(choices: type[_Choice], key: str, value: object) -> _Choice:
    return choices(_word(key, value, [choice.value for choice in choices]))


def _flag(key: str, value: object) -> bool:
    return _word(key, value, ["true", "false"]) == "true"


def _word(key: str, value: object, valid: list[str]) -> str:
    typed = str(value) if isinstance(value, str | int | float | None) else "a list or mapping"
    word = typed.strip().lower()
    if word not in valid:
        raise InputError(f"parameter {key}: {quoted(typed)} is not allowed; {suggestion(typed, valid)}")
    return word
