"""Files of /proc and /sys that hold one value. Every function raises OSError."""

import errno
import os
from functools import lru_cache

from numapin.text import quoted
from numapin.topology.cpuset import parse_cpulist

_LONGEST_VALUE = 64 * 1024


def read_value(file: str) -> str:
    """Without Python's file objects, which would dominate the cost of a pass over every interrupt or container."""
    descriptor = os.open(file, os.O_RDONLY)
    try:
        return os.read(descriptor, _LONGEST_VALUE).decode(errors="replace").strip()
    finally:
        os.close(descriptor)


def write_value(file: str, value: str) -> None:
    """Never creates the file, so a missing mount is an error. The newline lets an empty value clear a list."""
    descriptor = os.open(file, os.O_WRONLY | os.O_TRUNC)
    try:
        os.write(descriptor, f"{value}\n".encode())
    finally:
        os.close(descriptor)


def read_cpulist(file: str) -> int:
    return cpus_in_list(read_value(file))


@lru_cache(maxsize=1024)
def cpus_in_list(text: str) -> int:
    try:
        return parse_cpulist(text)
    except ValueError as error:
        raise OSError(errno.EBADMSG, str(error)) from None


def cpus_in_mask(text: str) -> int:
    """A mask is hexadecimal, in comma-separated groups of 32 bits."""
    try:
        return int(text.replace(",", ""), 16)
    except ValueError:
        raise OSError(errno.EBADMSG, f"{quoted(text)} is not a CPU mask") from None


def format_mask(cpus: int, like: str) -> str:
    """With as many digits as the mask `like`, which is how the kernel will show it."""
    digits = f"{cpus:0{len(like.replace(',', ''))}x}"
    return ",".join(digits[max(0, end - 8) : end] for end in reversed(range(len(digits), 0, -8)))
