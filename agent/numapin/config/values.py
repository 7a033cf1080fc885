"""The kinds of value in the configuration, and how each is read from what people type."""

import re
from typing import Annotated, Any

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, PlainSerializer, WithJsonSchema, model_validator
from pydantic.alias_generators import to_camel

from numapin.errors import InputError
from numapin.quantity import parse_bytes, parse_millis
from numapin.text import quoted
from numapin.topology.cpuset import format_cpulist, parse_cpulist

_NAMESPACE = re.compile(r"(?:\[[^\]]{0,63}\]|[^\s,])+")  # a comma between a pattern's brackets separates nothing
_EXPONENT_FORM = re.compile(r"\+?[0-9.]{1,30}[eE][+-]?[0-9]{1,2}")


def _read_cpus(value: object) -> int:
    items = value if isinstance(value, list) else [value]
    for item in items:
        if isinstance(item, float) or (isinstance(item, str) and item.strip().endswith("m")):
            raise InputError(f'{quoted(item)} is an amount, but a list of CPUs such as "0,8" belongs here')
    cpus = parse_cpulist(",".join(map(str, items)))
    if not cpus:
        raise InputError("the list is empty; name at least one CPU, or leave the key out")
    return cpus


def _read_whole_cpus(value: object) -> int:
    return -(-parse_millis(value) // 1000)


def _read_bytes(value: object) -> int:
    amount = parse_bytes(value)
    if str(value).strip().endswith("m"):
        raise InputError(f'{quoted(value)} is in thousandths of a byte; write "M" or "Mi"')
    return amount


def _read_namespaces(value: object) -> object:
    """A list, or names with commas or spaces between them. Helm's `--set` makes a number of a name such as 2024."""
    items = value if isinstance(value, list | tuple) else [value]
    if any(type(item) not in (str, int) for item in items):
        return value
    return [name for item in items for name in _NAMESPACE.findall(str(item)) or [""]]


def read_label(value: object) -> object:
    """People leave `true` and `2` unquoted."""
    return str(value).lower() if isinstance(value, int | float) else value


def read_off(value: object) -> object:
    """Helm reads YAML 1.1, in which a bare `off` is false."""
    return "off" if value is False or value in ("False", "FALSE") else value


CpuList = Annotated[
    int,
    BeforeValidator(_read_cpus),
    PlainSerializer(format_cpulist),
    WithJsonSchema({"type": ["string", "integer", "array"]}),
]
_QUANTITY = WithJsonSchema({"type": ["string", "number"]})
CpuCount = Annotated[int, Field(ge=1), BeforeValidator(_read_whole_cpus), _QUANTITY]
Bytes = Annotated[int, Field(ge=0), BeforeValidator(_read_bytes), _QUANTITY]
Namespaces = Annotated[
    tuple[str, ...],
    BeforeValidator(_read_namespaces),
    WithJsonSchema({"type": ["string", "integer", "array"], "items": {"type": ["string", "integer"]}}),
]
LabelValue = Annotated[str, BeforeValidator(read_label), WithJsonSchema({"type": ["string", "number", "boolean"]})]


def allow_text(schema: dict[str, Any]) -> None:
    """Widens a model's JSON schema to what is read. Helm makes text of `--set x=0.3`, and false of `off`."""
    for key in schema["properties"].values():
        if key.get("type") in ("integer", "number"):
            key.update(type=[key["type"], "string"], pattern=r"^\s*[+0-9._eE-]+\s*$")
        elif key.get("type") == "boolean":
            key.update(type=["boolean", "string", "integer"])
        elif "off" in key.get("enum", ()):
            key.update(type=["string", "boolean"], enum=[*key["enum"], False, "False", "FALSE"])


def _allow_text_and_blanks(schema: dict[str, Any]) -> None:
    allow_text(schema)
    for name, key in schema["properties"].items():
        if name in schema.get("required", ()):
            continue
        if "type" in key:
            key["type"] = [*([key["type"]] if isinstance(key["type"], str) else key["type"]), "null"]
            if "enum" in key:
                key["enum"] = [*key["enum"], None]
        elif "$ref" in key:
            schema["properties"][name] = {"anyOf": [key, {"type": "null"}]}


class Section(BaseModel):
    model_config = ConfigDict(
        alias_generator=to_camel,
        extra="forbid",
        frozen=True,
        allow_inf_nan=False,
        json_schema_extra=_allow_text_and_blanks,
    )

    @model_validator(mode="before")
    @classmethod
    def _read_keys(cls, given: Any) -> Any:
        """A known key with nothing after it has its default. An unknown one is kept, so that it is refused."""
        if not isinstance(given, dict):
            return given
        keys = dict(given)
        for name, field in cls.model_fields.items():
            key = field.alias or name
            if (value := keys.get(key)) is None:
                keys.pop(key, None)
            elif isinstance(value, bool) and type(field.default) in (int, float):
                raise InputError(f"{key} should be a number, not {str(value).lower()}")
            elif field.annotation is int and isinstance(value, str) and _EXPONENT_FORM.fullmatch(value):
                keys[key] = float(value)
        return keys
