"""A machine's CPUs by socket, NUMA node, cache and core, each marked with its pool or owner.

Marks carry the meaning and colours only repeat it, so the map reads the same without them.
"""

import math
import string
from collections.abc import Iterator, Mapping, Sequence
from itertools import cycle, zip_longest
from typing import NamedTuple

from rich.text import Text

from numapin.control.views import Pools, ZoneView
from numapin.quantity import rounded_bytes
from numapin.topology.cpuset import format_cpulist, members, union
from numapin.topology.machine import Machine, NumaNode

_MOST_NUMBERED_CPUS = 64  # above this, a CPU is one character
_NUMBERED_CORES_PER_ROW = 8
_COMPACT_ROW_WIDTH = 54
_LOAD_BAR_WIDTH = 10
_OWNER_COLOURS = ("green", "cyan", "magenta", "yellow", "blue", "red")


class Mark(NamedTuple):
    symbol: str
    style: str

    def text(self) -> Text:
        return Text(self.symbol, self.style)


_POOL_MARKS = {
    "shared": Mark(".", ""),
    "reserved": Mark("#", "bright_white on bright_black"),
    "isolated": Mark("-", "cyan"),
    "not managed": Mark("~", "dim"),
}


def owner_marks(count: int) -> list[Mark]:
    symbols, colours = cycle(string.ascii_uppercase + string.ascii_lowercase), cycle(_OWNER_COLOURS)
    return [Mark(next(symbols), f"black on {next(colours)}") for _ in range(count)]


class CpuMap:
    def __init__(self, machine: Machine, pools: Pools, owners: Mapping[int, Mark]) -> None:
        """`owners` has the mark of each granted set of CPUs."""
        self._machine = machine
        self._pools = pools
        managed = pools.shared | pools.reserved | pools.isolated | union(owners)
        in_pools = (pools.shared, pools.reserved, pools.isolated, machine.online & ~managed)
        self._pool_cpus = dict(zip(_POOL_MARKS, in_pools, strict=True))
        marked = {cpus: _POOL_MARKS[pool] for pool, cpus in self._pool_cpus.items()} | dict(owners)
        self._marks = {cpu: mark for cpus, mark in marked.items() for cpu in members(cpus)}

    def lines(self, zones: Sequence[ZoneView]) -> Iterator[Text]:
        by_id = {zone.id: zone for zone in zones}
        draw = self._numbered if self._machine.online.bit_count() <= _MOST_NUMBERED_CPUS else self._compact
        rows = {node.id: list(draw(node)) for node in self._machine.nodes}
        label_width = max(len(label) for drawn in rows.values() for label, _ in drawn)
        facts = {node.id: self._facts(node, by_id[node.id]) for node in self._machine.nodes}
        widths = [max(map(len, column)) for column in zip(*facts.values(), strict=True)]
        for node in self._machine.nodes:
            title, pinned, booked = facts[node.id]
            heading = Text.assemble(
                (title.ljust(widths[0]), "bold"), f"   {pinned:>{widths[1]}}   {booked:>{widths[2]}}"
            )
            load = by_id[node.id].load
            yield heading if load is None else Text.assemble(heading, "   ", _load_bar(load))
            for label, cells in rows[node.id]:
                yield Text.assemble("  ", (label.ljust(label_width), "dim"), "  ", cells)
        yield self._legend()

    def _facts(self, node: NumaNode, zone: ZoneView) -> tuple[str, str, str]:
        sockets = [str(number) for number, cpus in enumerate(self._machine.packages) if cpus & node.cpus]
        return (
            f"Socket {'+'.join(sockets)}, NUMA node {node.id}" if sockets else f"NUMA node {node.id}",
            f"{(node.cpus & self._pools.exclusive).bit_count()}/{node.cpus.bit_count()} pinned" if node.cpus else "",
            f"{rounded_bytes(zone.memory_booked)}/{rounded_bytes(node.memory)} booked" if node.memory else "",
        )

    def _cores_by_cache(self, node: NumaNode) -> Iterator[tuple[int, list[int]]]:
        cores = [core for core in self._machine.cores if core & node.cpus]
        for number, cache in enumerate(self._machine.caches):
            if cache & node.cpus:
                yield number, [core for core in cores if core & cache]

    def _numbered(self, node: NumaNode) -> Iterator[tuple[str, Text]]:
        """A column for each core, and a line for each of its threads."""
        digits = len(str(self._machine.online.bit_length() - 1))
        for number, cores in self._cores_by_cache(node):
            label = f"cache {number}"
            for row in _chunks(cores, _NUMBERED_CORES_PER_ROW):
                columns = [[self._numbered_cell(cpu, digits) for cpu in members(core)] for core in row]
                for threads in zip_longest(*columns, fillvalue=Text(" " * (digits + 4))):
                    yield label, Text(" ").join(threads)
                    label = ""

    def _numbered_cell(self, cpu: int, digits: int) -> Text:
        mark = self._marks[cpu]
        return Text(f" {cpu:>{digits}} {mark.symbol} ", mark.style)

    def _compact(self, node: NumaNode) -> Iterator[tuple[str, Text]]:
        """A word for each core, and a bar between caches. Each line is labelled with its CPUs."""
        threads = max(core.bit_count() for core in self._machine.cores)
        per_row = max(_COMPACT_ROW_WIDTH // (threads + 1), 1)
        rows: list[list[Sequence[int]]] = []
        for _, cores in self._cores_by_cache(node):
            for part in _chunks(cores, per_row):
                if len(cores) > per_row or not rows or sum(map(len, rows[-1])) + len(part) > per_row:
                    rows.append([])
                rows[-1].append(part)
        for row in rows:
            caches = (Text(" ").join(map(self._compact_core, part)) for part in row)
            yield _brief_cpulist(union(map(union, row))), Text(" | ").join(caches)

    def _compact_core(self, core: int) -> Text:
        return Text().join(self._marks[cpu].text() for cpu in members(core))

    def _legend(self) -> Text:
        entries = (
            Text.assemble(_POOL_MARKS[pool].text(), f" {pool} ({cpus.bit_count()})")
            for pool, cpus in self._pool_cpus.items()
            if cpus
        )
        return Text("   ").join([*entries, Text(f"A-z exclusive ({self._pools.exclusive.bit_count()})")])


def _load_bar(load: float) -> Text:
    filled = min(round(load * _LOAD_BAR_WIDTH), _LOAD_BAR_WIDTH)
    colour = "red" if load >= 0.9 else "yellow" if load >= 0.7 else "green"
    return Text.assemble("load [", ("|" * filled, colour), " " * (_LOAD_BAR_WIDTH - filled), f"] {load:.0%}")


def _brief_cpulist(cpus: int) -> str:
    """Some firmware deals CPUs out to the sockets in turn, which makes long lists."""
    ranges = format_cpulist(cpus).split(",")
    return ",".join(ranges if len(ranges) <= 4 else [*ranges[:2], "...", ranges[-1]])


def _chunks(cores: Sequence[int], most: int) -> Iterator[Sequence[int]]:
    """As few as possible, and of even size."""
    size = math.ceil(len(cores) / math.ceil(len(cores) / most))
    return (cores[first : first + size] for first in range(0, len(cores), size))
