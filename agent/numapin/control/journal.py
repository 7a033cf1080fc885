"""Counts notices, and keeps the latest for `numapin explain`: Events expire, and need an API server."""

import time
from collections import Counter
from collections.abc import Iterator
from typing import NamedTuple

from numapin.manager.ports import Event, EventKind

MOST_ENTRIES = 1000


class Entry(NamedTuple):
    notice: Event
    last_time: float
    times: int


class Journal:
    def __init__(self) -> None:
        self.counts: Counter[EventKind] = Counter()
        self._entries: dict[tuple[str, str, EventKind], Entry] = {}  # oldest first

    def add(self, notice: Event) -> None:
        """Keeps one entry per container and kind, so that a pod in a crash loop pushes out nobody else's."""
        self.counts[notice.kind] += 1
        key = notice.uid, notice.container, notice.kind
        earlier = self._entries.pop(key, None)
        self._entries[key] = Entry(notice, time.time(), earlier.times + 1 if earlier else 1)
        if len(self._entries) > MOST_ENTRIES:
            del self._entries[next(iter(self._entries))]

    def __iter__(self) -> Iterator[Entry]:
        return iter(self._entries.values())
