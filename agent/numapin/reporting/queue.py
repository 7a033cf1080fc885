"""The queue between the manager and the writers."""

from numapin.manager.ports import Snapshot


class SnapshotQueue:
    """Keeps only the newest snapshot, since each one tells everything. Any thread may read `newest`."""

    __slots__ = ("newest",)

    def __init__(self) -> None:
        self.newest: Snapshot | None = None

    def put(self, snapshot: Snapshot) -> None:
        if self.newest is None or snapshot.version > self.newest.version:
            self.newest = snapshot
