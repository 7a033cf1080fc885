"""Delivery of pinnings to containers. All that affects it is in this file.

Each container has the pinning that it should have (`desired`), and what the runtime reported or was last sent
(`last_sent`). While the two differ the container is dirty, and the next reply carries the difference.

Transition    When                                       Effect
------------  -----------------------------------------  ---------------------------------------------------------------
add           The runtime lists it, or it is found       `last_sent` is what the runtime reports
created       Its creation is answered                   `last_sent` is the answer, so it is clean
desire        Its allocation or its pool changes         Dirty, unless it has that already
take          A reply or an unsolicited update goes out  Clean, and `last_sent` is `desired`
settle        An unsolicited update is answered          Resent if that failed, or if a reply overtook it
confirm       Its creation has succeeded                 The updates that the answer carried have arrived
start         It has started                             Resent if updated before: containerd then changed only its spec
overwritten   Someone else sets its resources            `last_sent` follows; dirty if that undoes `desired`
force_resend  What it has is in doubt                    Dirty, and `last_sent` is empty
remove        It has stopped                             Unless confirmed, the updates in its answer are resent
"""

from collections.abc import Iterable, Sequence

from numapin.policy.workloads import Container, Pinning

Batch = list[tuple[str, Pinning]]

_NOTHING = Pinning()


class Delivery:
    """Of one container. Others may read it, but only `Updates` changes it."""

    __slots__ = ("_carried", "_sent_before_start", "desired", "id", "last_sent", "started")

    def __init__(self, container: Container) -> None:
        self.id = container.id
        self.desired = _NOTHING
        self.last_sent = container.current
        self.started = container.started
        self._sent_before_start = False
        self._carried: Sequence[tuple[str, Pinning]] = ()

    @property
    def pending(self) -> bool:
        return not self.desired.is_met_by(self.last_sent)


class Updates:
    def __init__(self) -> None:
        self._containers: dict[str, Delivery] = {}
        self._dirty: dict[str, Delivery] = {}  # ordered, so that a pool's containers encode as one run

    def __bool__(self) -> bool:
        return bool(self._dirty)

    def clear(self) -> None:
        self._containers.clear()
        self._dirty.clear()

    def add(self, delivery: Delivery) -> None:
        self._containers[delivery.id] = delivery

    def created(self, delivery: Delivery, desired: Pinning, *, answered: bool) -> None:
        """Observe mode decides, but does not answer."""
        self.add(delivery)
        delivery.desired = desired
        if answered:
            delivery.last_sent = desired

    def desire(self, pinnings: Iterable[tuple[str, Pinning]]) -> None:
        """A container that is being created is not known yet. Its pinning goes into the answer."""
        for container_id, pinning in pinnings:
            if delivery := self._containers.get(container_id):
                delivery.desired = pinning
                # The first test nearly always decides, and is several times quicker than the second.
                if (pinning.cpus and pinning.cpus != delivery.last_sent.cpus) or delivery.pending:
                    self._dirty[container_id] = delivery
                else:
                    self._dirty.pop(container_id, None)

    def take(self, created: str = "") -> Batch:
        """`created` is the container whose creation's reply is to carry them."""
        batch = []
        for container_id, delivery in self._dirty.items():
            delivery.last_sent, delivery._sent_before_start = delivery.desired, not delivery.started
            batch.append((container_id, delivery.desired))
        self._dirty.clear()
        if created:
            self._containers[created]._carried = batch
        return batch

    def settle(self, batch: Iterable[tuple[str, Pinning]], applied: bool) -> None:
        for container_id, pinning in batch:
            delivery = self._containers.get(container_id)
            if delivery and (not applied or delivery.last_sent is not pinning):
                self.force_resend(delivery)

    def confirm(self, delivery: Delivery) -> None:
        delivery._carried = ()

    def start(self, delivery: Delivery) -> None:
        delivery.started = True
        if delivery._sent_before_start:
            delivery._sent_before_start = False
            self.force_resend(delivery)

    def overwritten(self, delivery: Delivery, now: Pinning) -> None:
        delivery.last_sent = now
        self.desire([(delivery.id, delivery.desired)])

    def force_resend(self, delivery: Delivery) -> None:
        self.overwritten(delivery, _NOTHING)

    def remove(self, delivery: Delivery) -> None:
        del self._containers[delivery.id]
        self._dirty.pop(delivery.id, None)
        self.settle(delivery._carried, applied=False)
