"""The kernel's counters of what takes a CPU's time: interrupts and tasks."""

import os
from collections.abc import Sequence
from pathlib import Path

from numapin.errors import NumapinError

_TICKS_PER_SECOND = os.sysconf("SC_CLK_TCK")
_NOT_INTERRUPTS = (b"ERR", b"MIS", b"Err", b"MCP")  # totals for the machine, and polls that the timer makes

InterruptCounts = dict[str, tuple[str, list[int]]]
"""By the row's first word, such as "24" or "LOC": its description, and its count on each CPU that was asked for."""


def read_proc(file: Path) -> bytes:
    """Raises NumapinError, also for an empty file: that is how a container sees a masked one."""
    try:
        content = file.read_bytes()
    except OSError as error:
        raise NumapinError(f"cannot read {file}: {error.strerror}") from None
    if not content.strip():
        raise NumapinError(f"{file} is empty, as a container's own copy is; mount the host's there")
    return content


def read_interrupts(file: Path, cpus: Sequence[int]) -> InterruptCounts:
    """From /proc/interrupts, which has a column for each online CPU. Rows that are 0 on all of `cpus` are left out."""
    header, *rows = read_proc(file).splitlines()
    column_of = {name: column for column, name in enumerate(header.split(), 1)}
    width, found = len(column_of), {}
    try:
        columns = [column_of[b"CPU%d" % cpu] for cpu in cpus]
        for row in rows:
            words = row.split(maxsplit=width + 1)
            if len(words) <= width or (name := words[0].rstrip(b":")) in _NOT_INTERRUPTS:
                continue
            counts = [words[column] for column in columns]
            if counts.count(b"0") < len(counts):
                description = b" ".join(words[-1].split()) if len(words) > width + 1 else b""
                found[name.decode()] = description.decode(errors="replace"), list(map(int, counts))
    except KeyError as error:
        raise NumapinError(f"{file} has no column {error.args[0].decode()}") from None
    except ValueError:
        raise NumapinError(f"{file} is not a table of interrupt counts") from None
    return found


def read_task_seconds(file: Path, cpus: Sequence[int]) -> dict[int, float]:
    """From /proc/stat: each CPU's user, nice and system time. The kernel samples it at each tick."""
    rows = {words[0]: words[1:4] for line in read_proc(file).splitlines() if (words := line.split(maxsplit=4))}
    try:
        return {cpu: sum(map(int, rows[b"cpu%d" % cpu])) / _TICKS_PER_SECOND for cpu in cpus}
    except KeyError as error:
        raise NumapinError(f"{file} has no row {error.args[0].decode()}") from None
    except ValueError:
        raise NumapinError(f"{file} is not a table of CPU times") from None
