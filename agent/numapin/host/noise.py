"""The kernel's counters of what takes a CPU's time: interrupts and tasks."""

import os
from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import compress
from operator import itemgetter
from pathlib import Path

from numapin.errors import NumapinError
from numapin.topology.cpuset import members

_TICKS_PER_SECOND = os.sysconf("SC_CLK_TCK")
_NOT_INTERRUPTS = (b"ERR", b"MIS", b"Err", b"MCP")  # totals for the machine, and polls that the timer makes
# A thread that reads between short spells of work takes the GIL straight back each time, and so keeps replies waiting.
_BYTES_AT_ONCE = 64 * 1024


def read_lines(file: Path) -> Iterator[bytes]:
    """Raises NumapinError, also for an empty file: that is how a container sees a masked one."""
    try:
        with file.open("rb") as lines:
            if not (first := lines.readline()).strip():
                raise NumapinError(f"{file} is empty, as a container's own copy is; mount the host's there")
            yield first
            while batch := lines.readlines(_BYTES_AT_ONCE):
                yield from batch
    except OSError as error:
        raise NumapinError(f"cannot read {file}: {error.strerror}") from None


def read_interrupts(file: Path, groups: Sequence[int]) -> tuple[list[Counter[str]], dict[str, str]]:
    """Returns the counts on each set of CPUs and their descriptions, both by a row's label, such as "24" or "LOC".

    /proc/interrupts has a column for each online CPU, and so megabytes on a large node. It is never held whole.
    """
    rows = read_lines(file)
    column_of = {name: column for column, name in enumerate(next(rows).split())}
    counts, descriptions, width = [Counter[str]() for _ in groups], {}, len(column_of)
    counters = [counter for counter, cpus in zip(counts, groups, strict=True) for _ in members(cpus)]
    try:
        columns = [column_of[b"CPU%d" % cpu] for cpus in groups for cpu in members(cpus)]
        pick = itemgetter(*columns, *columns[:1])  # of one index alone it would make no tuple
        for row in rows:
            label, _, rest = row.lstrip().partition(b":")  # on arm64 a count of ten digits follows with no space
            if len(words := rest.split(maxsplit=width)) < width or label in _NOT_INTERRUPTS:
                continue
            picked = pick(words)
            if picked.count(b"0") < len(picked):
                name = label.decode(errors="replace")
                descriptions[name] = b" ".join(b"".join(words[width:]).split()).decode(errors="replace")
                for counter, word in compress(zip(counters, picked, strict=False), map(b"0".__ne__, picked)):
                    counter[name] += int(word)
    except KeyError as error:
        raise NumapinError(f"{file} has no column {error.args[0].decode()}") from None
    except ValueError:
        raise NumapinError(f"{file} is not a table of interrupt counts") from None
    return counts, descriptions


def read_task_seconds(file: Path, cpus: Sequence[int]) -> dict[int, float]:
    """From /proc/stat: each CPU's user, nice and system time. The kernel samples it at each tick."""
    rows = {words[0]: words[1:4] for line in read_lines(file) if (words := line.split(maxsplit=4))}
    try:
        return {cpu: sum(map(int, rows[b"cpu%d" % cpu])) / _TICKS_PER_SECOND for cpu in cpus}
    except KeyError as error:
        raise NumapinError(f"{file} has no row {error.args[0].decode()}") from None
    except ValueError:
        raise NumapinError(f"{file} is not a table of CPU times") from None
