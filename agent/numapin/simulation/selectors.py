"""The devices of a ResourceSlice, and the CEL selectors that choose among them."""

from collections import defaultdict
from dataclasses import dataclass, field
from functools import lru_cache
from importlib.util import find_spec
from typing import Any, Self

from numapin.errors import InputError, NumapinError, Refusal
from numapin.kube.client import Json
from numapin.quantity import parse_millis
from numapin.text import printable, quoted


class CelUnavailable(NumapinError):
    """Ends the simulation. If it failed only one pod, later pods would be given that pod's CPUs."""


@dataclass(frozen=True, slots=True)
class SliceDevice:
    driver: str
    name: str
    capacity_name: str
    """Empty for a device that is one CPU."""
    cpus: int
    default_cpus: int
    """What a request gets that names no amount."""
    step: int
    """Amounts are rounded up to a multiple of it."""
    divisible: bool
    attributes: Json = field(compare=False)
    """By names that have their domain. They follow from the device's name."""

    @classmethod
    def from_slice(cls, driver: str, entry: Json) -> Self:
        [(capacity_name, capacity)] = entry.get("capacity", {"": {"value": "1"}}).items()
        cpus, policy = int(capacity["value"]), capacity.get("requestPolicy", {})
        default, step = int(policy.get("default", cpus)), int(policy.get("default", 1))  # numapin's default is one step
        typed = entry.get("attributes", {})
        attributes = {qualified(key, driver): next(iter(value.values())) for key, value in typed.items()}
        return cls(
            driver, entry["name"], capacity_name, cpus, default, step, "allowMultipleAllocations" in entry, attributes
        )


def qualified(name: str, driver: str) -> str:
    return name if "/" in name else f"{driver}/{name}"


@lru_cache(maxsize=4096)
def selects(expression: str, device: SliceDevice) -> bool:
    """As in the scheduler, an expression that fails on one device fails the claim."""
    if not find_spec("celpy"):
        raise CelUnavailable(
            f"the selector {quoted(expression)} needs the package cel-python, which numapin's image leaves out; "
            "run `numapin simulate` where numapin was installed with pip"
        )
    # The library takes half a second to load, which manifests without selectors are spared.
    from celpy.adapter import json_to_cel
    from celpy.celparser import CELParseError
    from celpy.celtypes import BoolType
    from celpy.evaluation import CELEvalError

    capacity = {qualified(device.capacity_name, device.driver): device.cpus * 1000} if device.capacity_name else {}
    variable = {
        "driver": device.driver,
        "attributes": _by_domain(device.attributes),
        "capacity": _by_domain(capacity),
        "allowMultipleAllocations": device.divisible,
    }
    try:
        result = _program(expression).evaluate({"device": json_to_cel(variable)})
    except CELParseError as error:
        raise Refusal(f"the selector {quoted(expression)} is not valid CEL, at column {error.column}") from None
    except (CELEvalError, RecursionError, InputError) as error:
        cause = printable(str(error.args[0]).partition(" (in activation")[0][:200])
        raise Refusal(f"the selector {quoted(expression)} fails on {device.name}: {cause}") from None
    if not isinstance(result, BoolType):
        raise Refusal(f"the selector {quoted(expression)} gives neither true nor false")
    return bool(result)


@lru_cache
def _program(expression: str) -> Any:
    import celpy
    from celpy.celtypes import BoolType, IntType

    quantities_in_thousandths: dict[str, Any] = {
        "quantity": lambda text: IntType(parse_millis(str(text))),
        "compareTo": lambda left, right: IntType((left > right) - (left < right)),
        "isGreaterThan": lambda left, right: BoolType(left > right),
        "isLessThan": lambda left, right: BoolType(left < right),
    }
    environment = celpy.Environment()
    return environment.program(environment.compile(expression), quantities_in_thousandths)


def _by_domain(values: Json) -> dict[str, Json]:
    domains: dict[str, Json] = defaultdict(dict)
    for name, value in values.items():
        domain, _, key = name.partition("/")
        domains[domain][key] = value
    return domains
