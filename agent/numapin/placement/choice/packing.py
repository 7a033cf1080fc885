"""The best CPUs for one request inside an area, which is one NUMA node or several, and how they fall short.

Caches are picked first, then cores. Cores may differ in size, so they are counted, never derived from a thread count.
"""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import islice
from typing import NamedTuple

from numapin.placement.choice.request import CpuRequest
from numapin.topology.cpuset import lowest, mask_of, members, union
from numapin.topology.machine import Machine


def fewest(room: Mapping[int, int], need: int) -> list[int]:
    """The roomiest zones, roomiest first, until they cover the need. Empty if all together do not."""
    zones = []
    for zone in sorted(room, key=room.__getitem__, reverse=True):
        zones.append(zone)
        need -= room[zone]
        if need <= 0:
            return zones
    return []


def preferring(order: Iterable[int], roomiest: list[int], room: Mapping[int, int], need: int) -> list[int]:
    """As many zones as `roomiest` that also cover the need, and come as early in `order` as they can."""
    unsettled = roomiest.copy()
    slack = sum(room[zone] for zone in roomiest) - need
    chosen = []
    for zone in order:
        if not unsettled:
            break
        if zone in unsettled:
            unsettled.remove(zone)
            chosen.append(zone)
        elif room[unsettled[-1]] - room[zone] <= slack:
            slack -= room[unsettled.pop()] - room[zone]
            chosen.append(zone)
    return chosen


def best_mix(machine: Machine, whole: int, count: int) -> tuple[int, list[int]]:
    """The most CPUs, up to `count`, that cores in `whole` add up to, and how many cores of each class that takes."""
    if len(machine.core_classes) == 1:
        size = machine.core_classes[0][0]
        cores = min(count, whole.bit_count()) // size
        return cores * size, [cores]

    stock = [(size, min(count, (cpus & whole).bit_count()) // size) for size, cpus in machine.core_classes]
    totals = [1]  # bit n of totals[i]: the last i classes can add up to n
    for size, cores in reversed(stock):
        totals.append(union(totals[-1] << size * taken for taken in range(cores + 1)))
    best = left = (totals.pop() & (2 << count) - 1).bit_length() - 1
    mix = []
    for size, cores in stock:
        later = totals.pop()
        mix.append(next(taken for taken in range(min(cores, left // size), -1, -1) if later >> left - size * taken & 1))
        left -= size * mix[-1]
    return best, mix


def take_whole_cores(machine: Machine, parts: Sequence[int], whole: int, count: int) -> int:
    """Cores of `whole` with as near `count` CPUs as they can have, emptying the parts in order."""
    taken = 0
    for (_, alike), wanted in zip(machine.core_classes, best_mix(machine, whole, count)[1], strict=True):
        for part in parts:
            first_threads = part & whole & alike & machine.first_threads
            while wanted and first_threads:
                taken |= first_threads & -first_threads
                first_threads &= first_threads - 1
                wanted -= 1
    return machine.with_siblings(taken)


def take_threads(machine: Machine, parts: Sequence[int], whole: int, count: int) -> int:
    """`count` CPUs from as few cores as possible, breaking into a whole core only when no used one has room."""
    untouched = union(parts) & whole
    scraps = []
    for part in parts:
        used = part & ~whole
        while used:
            scraps.append(machine.core_of[lowest(used)] & used)
            used &= ~scraps[-1]
    if fitting := [scrap for scrap in scraps if scrap.bit_count() >= count]:
        return first_cpus(min(fitting, key=int.bit_count), count)
    if untouched:
        first = next(part & untouched for part in parts if part & untouched)
        return first_cpus(machine.core_of[lowest(first)], count)
    scraps.sort(key=int.bit_count, reverse=True)
    return mask_of(islice((cpu for scrap in scraps for cpu in members(scrap)), count))


def first_cpus(cpus: int, count: int) -> int:
    return mask_of(islice(members(cpus), count))


class Shortcomings(NamedTuple):
    split_core: bool
    """Holds parts of more cores than its size forces: 3 CPUs on two-thread cores must split one, 4 need not."""
    several_nodes: bool
    extra_cache: bool
    """Touches more last-level caches than its size forces."""


def shortcomings(machine: Machine, cpus: int) -> Shortcomings:
    count = cpus.bit_count()
    return Shortcomings(
        split_core=split_cores(machine, cpus) > forced_split_cores(machine, count),
        several_nodes=machine.nodes_of(cpus).bit_count() > 1,
        extra_cache=len(machine.caches_of(cpus)) > forced_caches(machine, count),
    )


def split_cores(machine: Machine, cpus: int) -> int:
    """The number of cores of which `cpus` has a part only."""
    others = machine.with_siblings(cpus) & ~cpus
    return others and (machine.with_siblings(others) & machine.first_threads).bit_count()


def forced_split_cores(machine: Machine, count: int) -> int:
    return 0 if best_mix(machine, machine.online, count)[0] == count else 1


def forced_caches(machine: Machine, count: int) -> int:
    return -(-count // machine.largest_cache)


class Flaws(NamedTuple):
    """Ordered so that less is better."""

    misses: int
    """One for a needlessly split core, one for an extra cache."""
    split_core: bool
    breaks_core: bool
    """Takes part of a core that was wholly free."""


class Fit(NamedTuple):
    """Ordered so that less is better."""

    flaws: Flaws
    slowest_kind: int
    """Low-power cores often have a small cache of their own, which would otherwise win as the tightest fit."""
    caches: int
    left_in_caches: int
    cpus: int


class Packing:
    def __init__(self, machine: Machine, free: int, request: CpuRequest) -> None:
        self.machine = machine
        self.request = request
        # A growing container first fills the cores that it has begun.
        siblings = machine.with_siblings(request.held) & free
        self.held = request.held | (siblings and first_cpus(siblings, request.count - request.held.bit_count()))
        self.need = request.count - self.held.bit_count()
        self.whole = machine.whole_cores_in(free)
        self.free = self.whole if request.whole_cores else free & ~self.held
        self._held_caches = union(machine.caches_of(self.held))
        self._forced_splits = forced_split_cores(machine, request.count)
        self._forced_caches = forced_caches(machine, request.count)

    def best_in(self, area: int) -> Fit | None:
        """None when the area cannot meet the request."""
        area &= self.free
        if area.bit_count() < self.need:
            return None
        home = area & self._held_caches
        others = [cache & area for cache in self.machine.caches_of(area & ~home)]
        if self.request.single_cache:
            return self._best_of([home] if self.held else others)
        if len(others) + bool(home) <= 1:
            return self._fit(area)
        best = self._best_of([home, *(home | cache for cache in others)])
        if best and not best.flaws.misses:
            return best
        spanning = self._best_of(self._spans(home, others))
        return min(filter(None, (best, spanning)), default=None) or self._fit(area)

    def could_beat(self, flaws: Flaws, area: int) -> bool:
        """False when the area surely has nothing cleaner, which spares working it out."""
        if flaws.misses or not flaws.breaks_core:
            return flaws.misses > 0
        has_used_cores = bool(area & self.free & ~self.whole)
        return has_used_cores or best_mix(self.machine, area & self.whole, self.need)[0] == self.need

    def _spans(self, home: int, caches: list[int]) -> Iterator[int]:
        """The fewest, fullest caches that have enough whole cores, and those that have enough CPUs."""
        for usable in {self.whole, self.free}:
            room = {cache: (cache & usable).bit_count() for cache in caches}
            need = self.need - (home & usable).bit_count()
            if roomiest := fewest(room, need):
                yield home | union(preferring(sorted(room, key=room.__getitem__), roomiest, room, need))

    def _best_of(self, areas: Iterable[int]) -> Fit | None:
        fits = (self._fit(area) for area in areas if area.bit_count() >= self.need)
        return min(filter(None, fits), default=None)

    def _fit(self, area: int) -> Fit | None:
        machine = self.machine
        parts = self._in_filling_order(area)
        cpus = take_whole_cores(machine, parts, area & self.whole, self.need)
        threads = 0
        if missing := self.need - cpus.bit_count():
            if self.request.whole_cores:
                return None
            threads = take_threads(machine, [part & ~cpus for part in parts], self.whole, missing)
        cpus |= threads | self.held
        splits = split_cores(machine, cpus)
        caches = machine.caches_of(cpus)
        if (self.request.whole_cores and splits) or (self.request.single_cache and len(caches) > 1):
            return None
        split_core = splits > self._forced_splits
        flaws = Flaws(split_core + (len(caches) > self._forced_caches), split_core, bool(threads & self.whole))
        slowest_kind = max(position for position, kind in enumerate(machine.kinds) if kind & cpus)
        return Fit(flaws, slowest_kind, len(caches), (union(caches) & self.free & ~cpus).bit_count(), cpus)

    def _in_filling_order(self, area: int) -> list[int]:
        """The area by cell: beside held CPUs first, then the fullest, so that what stays free is in one piece."""
        parts = self.machine.cells_of(area)
        if len(parts) > 1:
            parts.sort(key=lambda cell: (not cell & self.held, (cell & area).bit_count()))
        return [cell & area for cell in parts]
