"""Delivery of pinnings to containers. All that affects it is in this file.

Each container has the pinning that it should have (`desired`), and what its cgroup was last given (`last_sent`). A
runtime applies updates one after another and does nothing else meanwhile, so a container whose two differ is one of:

- urgent: the next reply carries its update, however many there are;
- deferred: only its CPUs differ, and it is on nobody else's. It waits for a small batch;
- fenced: it only lists CPUs that a cpuset partition keeps it off anyway. It gets no update.

Transition    When                                       Effect
------------  -----------------------------------------  ---------------------------------------------------------------
add           The runtime lists it, or it is found       `last_sent` is what the runtime reports
created       Its creation is decided                    `last_sent` is the answer, so it is clean
answer        That answer goes out, with its partition   Clean
desire        Its allocation or its pool changes         Urgent, unless it has that already
sort          A change of the node is complete           Urgent, deferred or fenced, as above
written       Its cgroup's CPUs are set directly         `last_sent` follows; at least deferred, to tell the runtime
outdated      The runtime lists what it had earlier      At least deferred, to tell the runtime
partition     It is to become a partition, or end one    Urgent, and all its updates name the partition's type
has_partition It is found to be a partition              All its updates name that type
take          A reply or an unsolicited update goes out  Clean and in flight, and `last_sent` is `desired`
landed        The runtime has acted on either            No longer in flight
reply_lost    An exception keeps a reply from going out  Its updates are resent
settle        An unsolicited update is answered          Resent if that failed, or if a reply overtook it
confirm       Its creation has succeeded                 The updates that the answer carried have arrived
start         It has started                             Resent if updated before: containerd then changed only its spec
rewritten     The runtime applies its spec again         Resent if its cgroup was ahead of that spec
overwritten   Someone else sets its resources            `last_sent` follows; urgent if that undoes `desired`
force_resend  What it has is in doubt                    Urgent, and `last_sent` is empty
remove        It has stopped                             Unless confirmed, the updates in its answer are resent
"""

import time
from collections.abc import Callable, Iterable, Sequence
from itertools import chain, islice

from numapin.policy.workloads import Container, Pinning

Batch = list[tuple[str, Pinning]]

SMALL_BATCH = 4
OVERDUE_SECONDS = 60
"""Where only replies can carry deferred updates, the first reply after this long carries all of them."""
LONGEST_START_SECONDS = 30
"""A container that has not started by then is no longer waited for."""

_LANDING_SECONDS = 30  # a reply has been applied by then, even if no event has shown it
_NOTHING = Pinning()


class Delivery:
    """Of one container. Others may read it, but only `Updates` changes it."""

    __slots__ = (
        "_carried",
        "_sent_before_start",
        "deferred",
        "desired",
        "fenced",
        "id",
        "last_sent",
        "started",
        "untold",
    )

    def __init__(self, container: Container) -> None:
        self.id = container.id
        self.desired = _NOTHING
        self.last_sent = container.current
        self.started = container.started
        self.deferred = self.fenced = False
        self.untold = False
        """Its cgroup has CPUs that the runtime has not been told of."""
        self._sent_before_start = False
        self._carried: Sequence[tuple[str, Pinning]] = ()

    @property
    def pending(self) -> bool:
        return self.untold or not (self.fenced or self.desired.is_met_by(self.last_sent))

    @property
    def effective(self) -> Pinning:
        """What it runs with: `last_sent`, less the CPUs of others' partitions."""
        return self.last_sent._replace(cpus=self.desired.cpus) if self.fenced else self.last_sent

    @property
    def differs_only_in_cpus(self) -> bool:
        (cpus, mems, quota), sent = self.desired, self.last_sent
        return bool(cpus and sent.cpus) and mems in (0, sent.mems) and quota in (0, sent.quota)


class Updates:
    def __init__(self, clock: Callable[[], float] = time.monotonic) -> None:
        self._clock = clock
        self._containers: dict[str, Delivery] = {}
        self._urgent: dict[str, Delivery] = {}  # ordered, so that a pool's containers encode as one run
        self._deferred: dict[str, Delivery] = {}
        self._fenced: dict[str, Delivery] = {}
        self._starting: dict[str, float] = {}
        self._sorted_for = (0, 0)
        self._deferred_since = 0.0
        self._in_reply: Batch = []
        self._replied_at = 0.0
        self._unsolicited: Batch = []
        self._pushed = False
        self.partitioned: dict[str, str] = {}
        """What the updates of these containers write to `cpuset.cpus.partition`."""
        self.listings = 0
        """How often the runtime has listed its containers."""
        self.batches = 0
        """How many have been taken."""

    def __bool__(self) -> bool:
        return bool(self._urgent or self._deferred)

    @property
    def has_urgent(self) -> bool:
        return bool(self._urgent)

    @property
    def pushed(self) -> bool:
        """The runtime can be made to take updates, so deferred ones need not wait for an event."""
        return self._pushed

    @property
    def start_under_way(self) -> bool:
        """A container is between its creation and its start, which a batch would hold up."""
        newest = next(reversed(self._starting.values()), None)
        return newest is not None and self._clock() - newest < LONGEST_START_SECONDS

    def room_in_reply(self, *, hurried: bool = False) -> int | None:
        """How many deferred updates a reply should carry; None for all. A `hurried` one holds up a workload."""
        if self._pushed:
            return 0 if hurried else SMALL_BATCH
        return None if self._clock() - self._deferred_since > OVERDUE_SECONDS else SMALL_BATCH

    def writable(self, *, deferred: bool = False) -> list[Delivery]:
        """The urgent or the deferred ones for which a write to the cgroup's CPUs would do.

        An update in flight could land after that write, and undo it.
        """
        in_reply = self._in_reply if self._clock() - self._replied_at < _LANDING_SECONDS else ()
        in_flight = {container_id for container_id, _ in chain(in_reply, self._unsolicited)}
        exclusive = self._sorted_for[0]
        return [
            each
            for each in (self._deferred if deferred else self._urgent).values()
            if each.started
            and each.differs_only_in_cpus
            and each.id not in in_flight
            and each.id not in self.partitioned
            if not each.desired.cpus & ~each.last_sent.cpus & exclusive and each.desired.cpus != each.last_sent.cpus
        ]

    def set_pushed(self, pushed: bool) -> None:
        self._pushed = pushed

    def clear(self) -> None:
        for containers in (self._containers, self._urgent, self._deferred, self._fenced, self._starting):
            containers.clear()
        self.partitioned.clear()
        self._in_reply, self._unsolicited, self._pushed = [], [], False
        self.listings += 1

    def add(self, delivery: Delivery) -> None:
        self._containers[delivery.id] = delivery

    def created(self, delivery: Delivery, desired: Pinning, *, answered: bool) -> None:
        """Observe mode decides, but does not answer."""
        self.add(delivery)
        self._starting[delivery.id] = self._clock()
        delivery.desired = desired
        if answered:
            delivery.last_sent = desired

    def answer(self, container_id: str) -> str:
        """Gives the type of partition that the container is to be created as, if any."""
        delivery = self._containers[container_id]
        delivery.last_sent = delivery.desired
        self._urgent.pop(container_id, None)
        return self.partitioned.get(container_id, "")

    def desire(self, container_ids: Iterable[str], pinning: Pinning) -> None:
        """A container that is being created is not known yet. Its pinning goes into the answer."""
        urgent, cpus = self._urgent, pinning.cpus
        for delivery in filter(None, map(self._containers.get, container_ids)):
            delivery.desired = pinning
            if delivery.deferred or delivery.fenced:
                self._stop_waiting(delivery)
            # The first test nearly always decides, and is several times quicker than the second.
            if 0 != cpus != delivery.last_sent.cpus or delivery.pending:
                urgent[delivery.id] = delivery
            else:
                urgent.pop(delivery.id, None)

    def sort(self, exclusive: int, fenced: int = 0) -> None:
        """`fenced` are the exclusive CPUs that no container has to be told to leave."""
        open_cpus, none_waited = exclusive & ~fenced, not self._deferred
        if (exclusive, fenced) != self._sorted_for:
            self._sorted_for = exclusive, fenced
            for delivery in [*self._deferred.values(), *self._fenced.values()]:
                self._stop_waiting(delivery)
                self._urgent[delivery.id] = delivery
        desired = sent = None
        can_wait = is_fenced = False
        for delivery in list(self._urgent.values()):
            # The containers of a pool come in a run with the same two pinnings, which is judged once.
            if delivery.desired is not desired or delivery.last_sent is not sent:
                desired, sent = delivery.desired, delivery.last_sent
                leaves, gains = sent.cpus & ~desired.cpus, desired.cpus & ~sent.cpus
                can_wait = delivery.differs_only_in_cpus and not (leaves & open_cpus or gains & exclusive)
                can_wait &= bool(sent.cpus & ~fenced)  # with no CPU left, a cgroup gets all of its parent's
                is_fenced = desired.cpus == sent.cpus & ~fenced
            if not can_wait:
                continue
            del self._urgent[delivery.id]
            if is_fenced and not delivery.untold:
                delivery.fenced, self._fenced[delivery.id] = True, delivery
            else:
                delivery.deferred, self._deferred[delivery.id] = True, delivery
        if none_waited and self._deferred:
            self._deferred_since = self._clock()

    def written(self, cpusets: Iterable[tuple[Delivery, int]]) -> None:
        for delivery, cpus in cpusets:
            delivery.untold = True
            self.overwritten(delivery, delivery.last_sent._replace(cpus=cpus))
        self.sort(*self._sorted_for)

    def outdated(self, container_ids: Iterable[str]) -> None:
        deliveries = filter(None, map(self._containers.get, container_ids))
        self.written((each, each.last_sent.cpus) for each in deliveries if each.desired.cpus)

    def partition(self, delivery: Delivery, kind: str) -> None:
        self.partitioned[delivery.id] = kind
        self.force_resend(delivery)

    def has_partition(self, delivery: Delivery, kind: str) -> None:
        self.partitioned[delivery.id] = kind

    def take(self, created: str = "", deferred: int | None = None, *, unsolicited: bool = False) -> Batch:
        """All that are urgent, and so many that are `deferred`. The reply to the creation of `created` carries them."""
        batch, waited = [], list(islice(self._deferred.values(), deferred))
        for delivery in waited:
            self._stop_waiting(delivery)
        for delivery in chain(self._urgent.values(), waited):
            delivery.last_sent = pinning = delivery.desired
            delivery._sent_before_start, delivery.untold = not delivery.started, False
            batch.append((delivery.id, pinning))
        self._urgent.clear()
        self.batches += 1
        if created:
            self._containers[created]._carried = batch
        if unsolicited:
            self._unsolicited = batch
        else:
            self._in_reply, self._replied_at = batch, self._clock()
        return batch

    def landed(self, *, unsolicited: bool = False) -> None:
        if unsolicited:
            self._unsolicited = []
        else:
            self._in_reply = []

    def reply_lost(self) -> None:
        batch, self._in_reply = self._in_reply, []
        self.settle(batch, applied=False)

    def settle(self, batch: Iterable[tuple[str, Pinning]], applied: bool) -> None:
        for container_id, pinning in batch:
            delivery = self._containers.get(container_id)
            if delivery and (not applied or delivery.last_sent is not pinning):
                self.force_resend(delivery)

    def confirm(self, delivery: Delivery) -> None:
        delivery._carried = ()

    def start(self, delivery: Delivery) -> None:
        delivery.started = True
        self._starting.pop(delivery.id, None)
        if delivery._sent_before_start:
            delivery._sent_before_start = False
            self.force_resend(delivery)

    def rewritten(self, container_id: str) -> None:
        delivery = self._containers.get(container_id)
        if delivery and delivery.untold:
            self.force_resend(delivery)

    def overwritten(self, delivery: Delivery, now: Pinning) -> None:
        delivery.last_sent = now
        self.desire([delivery.id], delivery.desired)

    def force_resend(self, delivery: Delivery) -> None:
        self.overwritten(delivery, _NOTHING)

    def remove(self, delivery: Delivery) -> None:
        self._containers.pop(delivery.id, None)
        self._urgent.pop(delivery.id, None)
        self._starting.pop(delivery.id, None)
        self.partitioned.pop(delivery.id, None)
        self._stop_waiting(delivery)
        self.settle(delivery._carried, applied=False)

    def _stop_waiting(self, delivery: Delivery) -> None:
        delivery.deferred = delivery.fenced = False
        self._deferred.pop(delivery.id, None)
        self._fenced.pop(delivery.id, None)
