"""The difference between what containers should have and what the runtime was told.

Sent is not applied. An update that reaches a container before it has started changes only its spec, so it is sent
again afterwards. An unsolicited update is not ordered against replies, so it is compared again once it is answered.
"""

from collections.abc import Iterable, Mapping

from numapin.manager.roster import ContainerEntry
from numapin.policy.workloads import Pinning

Batch = list[tuple[str, Pinning]]


class Updates:
    def __init__(self) -> None:
        self._suspects: dict[str, None] = {}  # ordered, so that a pool's containers stay together and encode as one run

    def __bool__(self) -> bool:
        return bool(self._suspects)

    def suspect(self, container_ids: Iterable[str]) -> None:
        """These may want something new."""
        self._suspects.update(dict.fromkeys(container_ids))

    def forget(self, entry: ContainerEntry) -> None:
        """Nothing is known any more about what it has."""
        entry.last_sent = Pinning()
        self._suspects[entry.container.id] = None

    def drop(self, container_id: str) -> None:
        self._suspects.pop(container_id, None)

    def take(self, containers: Mapping[str, ContainerEntry]) -> Batch:
        batch = []
        for container_id in self._suspects:
            entry = containers[container_id]
            wanted = entry.desired
            # The first test nearly always decides, and is several times quicker than the second.
            if (wanted.cpus and wanted.cpus != entry.last_sent.cpus) or entry.pending:
                entry.last_sent = wanted
                entry.resend = not entry.started
                batch.append((container_id, wanted))
        self._suspects.clear()
        return batch

    def started(self, entry: ContainerEntry) -> None:
        entry.started = True
        if entry.resend:
            entry.resend = False
            self.forget(entry)

    def settle(
        self, containers: Mapping[str, ContainerEntry], batch: Iterable[tuple[str, Pinning]], applied: bool
    ) -> None:
        for container_id, pinning in batch:
            entry = containers.get(container_id)
            if entry and (not applied or entry.last_sent is not pinning):
                self.forget(entry)
