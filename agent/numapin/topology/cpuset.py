"""Sets of CPUs, and of NUMA nodes, as integers: bit n stands for number n."""

import re
from collections.abc import Iterable, Iterator
from functools import lru_cache

from numapin.errors import InputError
from numapin.text import quoted

HIGHEST_CPU = 8191  # Linux can be built for at most 8192
LONGEST_CPULIST = 32 * 1024

_RANGE = re.compile(r"([0-9]{1,20})(?:\s*-\s*([0-9]{1,20}))?")


def parse_cpulist(text: str) -> int:
    """Read a Linux cpulist such as "0-3,8". Blanks around numbers, and a last comma, are allowed."""
    if len(text) > LONGEST_CPULIST:
        raise InputError(f"a CPU list may have at most {LONGEST_CPULIST} characters, not {len(text)}")
    listed = text.strip(" \t\r\n\0").removesuffix(",")
    mask = 0
    for part in dict.fromkeys(listed.split(",")) if listed else ():
        match = _RANGE.fullmatch(part.strip())
        if not match:
            raise InputError(f'{quoted(text)} is not a list such as "0-3,8": cannot read {quoted(part.strip())}')
        first, last = int(match[1]), int(match[2] or match[1])
        if first > last:
            raise InputError(f"the range {first}-{last} runs backwards; write {last}-{first}")
        if last > HIGHEST_CPU:
            raise InputError(f"{last} is above the highest number allowed, {HIGHEST_CPU}")
        mask |= (2 << last) - (1 << first)
    return mask


@lru_cache(maxsize=1024)
def format_cpulist(mask: int) -> str:
    ranges = []
    while mask:
        low = mask & -mask
        carried = mask + low  # the carry runs to the end of the lowest run of ones
        first, last = low.bit_length() - 1, (carried & -carried).bit_length() - 2
        ranges.append(str(first) if first == last else f"{first}-{last}")
        mask &= carried
    return ",".join(ranges)


def members(mask: int) -> Iterator[int]:
    """The numbers in the set, ascending."""
    while mask:
        low = mask & -mask
        yield low.bit_length() - 1
        mask ^= low


def lowest(mask: int) -> int:
    return (mask & -mask).bit_length() - 1


def mask_of(numbers: Iterable[int]) -> int:
    mask = 0
    for number in numbers:
        mask |= 1 << number
    return mask


def union(masks: Iterable[int]) -> int:
    result = 0
    for mask in masks:
        result |= mask
    return result
