"""The kinds of value in the configuration, and how each is read from what people type."""

from typing import Annotated, Any

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, PlainSerializer, WithJsonSchema, model_validator
from pydantic.alias_generators import to_camel

from numapin.errors import InputError
from numapin.quantity import parse_bytes, parse_millis
from numapin.text import quoted
from numapin.topology.cpuset import format_cpulist, parse_cpulist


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


def read_off(value: object) -> object:
    """Helm reads YAML 1.1, in which a bare `off` is false."""
    return "off" if value is False else value


CpuList = Annotated[
    int,
    BeforeValidator(_read_cpus),
    PlainSerializer(format_cpulist),
    WithJsonSchema({"type": ["string", "integer", "array"]}),
]
_QUANTITY = WithJsonSchema({"type": ["string", "number"]})
CpuCount = Annotated[int, Field(ge=1), BeforeValidator(_read_whole_cpus), _QUANTITY]
Bytes = Annotated[int, Field(ge=0), BeforeValidator(parse_bytes), _QUANTITY]
Namespaces = Annotated[tuple[str, ...], BeforeValidator(lambda value: [value] if isinstance(value, str) else value)]


class Section(BaseModel):
    model_config = ConfigDict(alias_generator=to_camel, extra="forbid", frozen=True, allow_inf_nan=False)

    @model_validator(mode="before")
    @classmethod
    def _drop_blank_keys(cls, given: Any) -> Any:
        """A key with nothing after it has its default."""
        return {key: value for key, value in given.items() if value is not None} if isinstance(given, dict) else given
