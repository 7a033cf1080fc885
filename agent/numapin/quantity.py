"""Kubernetes quantities: "500m", "2.0", "1.5Gi", "1e3"."""

import math
import re
from fractions import Fraction
from functools import lru_cache

from numapin.errors import InputError
from numapin.text import quoted

LARGEST = 2**63 - 1  # what Kubernetes itself can hold

_BINARY = {unit: 1024**power for power, unit in enumerate(("Ki", "Mi", "Gi", "Ti", "Pi", "Ei"), start=1)}
_DECIMAL = {
    unit: Fraction(1000) ** power
    for power, unit in enumerate(("n", "u", "m", "", "k", "M", "G", "T", "P", "E"), start=-3)
}
_UNITS: dict[str, int | Fraction] = {**_BINARY, **_DECIMAL}
_QUANTITY = re.compile(r"([+-]?(?:[0-9]{1,30}(?:\.[0-9]{0,30})?|\.[0-9]{1,30}))(?:[eE]([+-]?[0-9]{1,2})|([A-Za-z]*))")


def parse_millis(value: object) -> int:
    """Thousandths, rounded up as Kubernetes does."""
    return _scaled(str(value), 1000)


def parse_bytes(value: object) -> int:
    return _scaled(str(value), 1)


def format_bytes(amount: int) -> str:
    """The exact amount as a quantity, in the largest binary unit that divides it."""
    for unit, size in reversed(_BINARY.items()):
        if amount and amount % size == 0:
            return f"{amount // size}{unit}"
    return str(amount)


def format_millis(millis: int) -> str:
    return f"{millis}m" if millis % 1000 else str(millis // 1000)


def rounded_bytes(amount: int) -> str:
    """For people: "15.6Gi", "943Mi"."""
    for unit, size in reversed(_BINARY.items()):
        if amount >= size:
            return f"{round(amount / size, 1 if amount < 100 * size else 0):g}{unit}"
    return str(amount)


@lru_cache(maxsize=256)
def _scaled(text: str, scale: int) -> int:
    match = _QUANTITY.fullmatch(text.strip())
    if not match:
        raise InputError(f'{quoted(text)} is not a quantity such as "2", "500m" or "1.5Gi"')
    number, exponent, unit = match.groups()
    if exponent is None and unit not in _UNITS:
        raise InputError(f"{quoted(text)} has an unknown unit; use m, k, M, G, T, Ki, Mi, Gi or Ti")
    amount = Fraction(number) * (_UNITS[unit] if exponent is None else Fraction(10) ** int(exponent))
    if amount < 0:
        raise InputError(f"{quoted(text)} is negative")
    if amount * scale > LARGEST:
        raise InputError(f"{quoted(text)} is too large")
    return math.ceil(amount * scale)
