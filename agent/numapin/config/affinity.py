"""Affinity rules as the administrator writes them in the configuration, and the list of zones that pods write too."""

import re
from collections.abc import Mapping
from typing import Annotated, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, WithJsonSchema, field_validator, model_validator
from pydantic.alias_generators import to_camel

from numapin.config.values import LabelValue, Namespaces, allow_text
from numapin.errors import InputError
from numapin.text import quoted

RuleType = Literal["zones", "together", "apart"]

LONGEST_VALUE = 128
_HIGHEST_NODE = 1023  # Linux can be built for at most 1024
_ZONE = re.compile(r"(?:node-?)?([0-9]{1,4})(?:\s*-\s*([0-9]{1,4}))?(?:\s*=\s*([0-9]{1,4}))?")
_NAME_SCHEMA = WithJsonSchema({"type": ["string", "number"], "minLength": 1, "maxLength": 63})
_ZONES_SCHEMA = WithJsonSchema({"type": ["string", "integer", "array", "object", "null"]})


def parse_zones(text: str) -> dict[int, int]:
    """The priority of each NUMA node in a list such as "0,1", "0-3" or "1=2,0=1"."""
    if len(text) > LONGEST_VALUE:
        raise InputError(f"a list of zones may have at most {LONGEST_VALUE} characters, not {len(text)}")
    priorities: dict[int, int] = {}
    for part in text.strip().removesuffix(",").split(","):
        match = _ZONE.fullmatch(part.strip())
        if not match:
            raise InputError(
                f'cannot read {quoted(part.strip())}; list NUMA nodes as "0,1", or as "1=2,0=1" to rank them'
            )
        first, last = int(match[1]), int(match[2] or match[1])
        if not first <= last <= _HIGHEST_NODE:
            raise InputError(f"{quoted(part.strip())} must name NUMA nodes from 0 to {_HIGHEST_NODE}, lowest first")
        for node in range(first, last + 1):
            if node in priorities:
                raise InputError(f"NUMA node {node} is listed twice")
            priorities[node] = int(match[3] or 0)
    return priorities


class _Model(BaseModel):
    model_config = ConfigDict(
        alias_generator=to_camel,
        populate_by_name=True,
        extra="forbid",
        frozen=True,
        coerce_numbers_to_str=True,
        json_schema_extra=allow_text,
    )


class LabelExpression(_Model):
    key: str = Field(description="The label.")
    operator: Literal["In", "NotIn", "Exists", "DoesNotExist"] = Field(description="As in Kubernetes.")
    values: tuple[LabelValue, ...] = Field(default=(), description="For In and NotIn.")

    @model_validator(mode="after")
    def _values_suit_the_operator(self) -> Self:
        if bool(self.values) != (self.operator in ("In", "NotIn")):
            raise InputError(f"the operator {self.operator} {'takes no' if self.values else 'needs'} values")
        return self

    def admits(self, value: str | None) -> bool:
        """None stands for a pod without the label."""
        found = value in self.values if self.values else value is not None
        return found == (self.operator in ("In", "Exists"))


class LabelSelector(_Model):
    match_labels: dict[str, LabelValue] = Field(default={}, description="Labels that the pod must have.")
    match_expressions: tuple[LabelExpression, ...] = Field(default=(), description="Conditions that must all hold.")

    def expressions(self) -> tuple[LabelExpression, ...]:
        equal = (LabelExpression(key=key, operator="In", values=(value,)) for key, value in self.match_labels.items())
        return (*equal, *self.match_expressions)


class AffinityRule(_Model):
    name: Annotated[str, _NAME_SCHEMA] = Field(
        min_length=1, max_length=63, description="Names the rule in Events and explanations."
    )
    type: RuleType = Field(description="Keep the pods on the listed zones, on one NUMA node, or on different ones.")
    selector: LabelSelector = Field(description="The pods, by label. An empty selector takes every pod.")
    namespaces: Namespaces = Field(
        default=(), description="Names or patterns. The rule applies in each separately. Empty means everywhere."
    )
    zones: Annotated[str | None, _ZONES_SCHEMA] = Field(
        default=None, description='For type zones: NUMA nodes, as "0,1" or "1=2,0=1".'
    )
    strict: bool = Field(default=False, description="Refuse a container rather than break the rule.")

    @field_validator("zones", mode="before")
    @classmethod
    def _zones_as_text(cls, value: object) -> str | None:
        if value is None:
            return None
        if isinstance(value, Mapping):
            value = [f"{node}={priority}" for node, priority in value.items()]
        text = ",".join(map(str, value)) if isinstance(value, list) else str(value)
        parse_zones(text)
        return text

    @model_validator(mode="after")
    def _zones_suit_the_type(self) -> Self:
        if (self.zones is None) == (self.type == "zones"):
            raise InputError(f'a rule of type {self.type} {"takes no" if self.zones else "needs"} "zones"')
        return self
