"""The best CPUs for one request inside a given area: one NUMA node, or several."""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

from numapin.placement.choice.cores import best_mix, first_cpus, take_threads, take_whole_cores
from numapin.placement.choice.cover import fewest, preferring
from numapin.placement.choice.quality import forced_caches, forced_split_cores, split_cores
from numapin.placement.choice.request import CpuRequest
from numapin.topology.cpuset import union
from numapin.topology.machine import Machine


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
