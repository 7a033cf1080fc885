"""What one tick of the monitor sees. Each file is read at most once, and only if a check asks for it."""

import asyncio
from collections.abc import AsyncIterator, Callable, Sequence
from functools import cached_property
from time import monotonic
from typing import TypeVar

from numapin.host.cgroups import Cgroups
from numapin.host.paths import HostPaths
from numapin.manager.cache import ContainerEntry
from numapin.manager.manager import ResourceManager

_T = TypeVar("_T")
_R = TypeVar("_R")

_READ_AT_ONCE = 250  # replies wait while a check goes through the readings


class Sample:
    def __init__(self, manager: ResourceManager, paths: HostPaths) -> None:
        self._manager = manager
        self.paths = paths
        self.time = monotonic()
        self.version = manager.version
        self.longest_wait = manager.plan.config.rebalance.interval_seconds
        """No check waits longer than the rebalancer's interval."""

    def next(self) -> "Sample":
        return Sample(self._manager, self.paths)

    def is_due(self, last: float | None, seconds: float) -> bool:
        """Work that is nearly due counts, so that checks with the same period come to share a tick."""
        return last is None or self.time - last >= 0.95 * seconds

    @cached_property
    def running(self) -> list[ContainerEntry]:
        """The containers that have started. A check must first ask for them on the event loop."""
        return [entry for entry in self._manager.containers() if entry.started]

    @cached_property
    def cgroups(self) -> Cgroups:
        return Cgroups(self.paths.cgroups, read_once=True)

    async def read_each(self, read: Callable[[_T, Cgroups], _R], items: Sequence[_T]) -> AsyncIterator[tuple[_T, _R]]:
        """Yields each item with its reading, which is taken on a thread."""
        for start in range(0, len(items), _READ_AT_ONCE):
            readings = ((each, read(each, self.cgroups)) for each in items[start : start + _READ_AT_ONCE])
            for pair in await asyncio.to_thread(list, readings):
                yield pair
