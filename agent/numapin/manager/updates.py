"""Delivers pinnings to containers. Only the manager calls the methods that change anything here.

Each container has the pinning that it should have (`desired`), and what its cgroup was last given (`last_sent`). A
runtime applies updates one after another and does nothing else meanwhile, so not every difference is sent at once.
"""

import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from enum import Enum, IntEnum, auto
from itertools import chain, islice
from typing import Protocol

from numapin.model.workloads import Container, Pinning

Batch = list[tuple[str, Pinning]]

SMALL_BATCH = 4
OVERDUE_SECONDS = 60
"""Where only replies can carry deferred updates, the first reply after this long carries all of them."""
LONGEST_START_SECONDS = 30
"""A container that has not started by then is no longer waited for."""

_LANDING_SECONDS = 30  # a reply has been applied by then, even if no event has shown it
_NOTHING = Pinning()


class DeliveryState(IntEnum):
    SENT = 0
    URGENT = 1
    """The next reply carries its update, however many there are."""
    DEFERRED = 2
    """Only its CPUs differ, and it is on nobody else's. It waits for its turn."""
    FENCED = 3
    """It only lists CPUs that a cpuset partition keeps it off anyway. It gets no update."""
    STOPPED = 4


SENT, URGENT, DEFERRED, FENCED, STOPPED = DeliveryState

TRANSITIONS: Mapping[tuple[DeliveryState, DeliveryState], str] = {
    (SENT, URGENT): "its pinning changes, someone else changes its cgroup, or its update may be lost",
    (URGENT, SENT): "a message carries its update, or the change is reversed",
    (URGENT, DEFERRED): "the node's change is complete, and leaves it on nobody's exclusive CPUs",
    (URGENT, FENCED): "the node's change is complete, and partitions take all the CPUs that it has to leave",
    (DEFERRED, SENT): "the change is reversed",
    (DEFERRED, URGENT): "its turn has come, or its pinning, the exclusive CPUs or the online ones change",
    (FENCED, SENT): "the CPUs that it lists are its own again",
    (FENCED, URGENT): "its pinning or the partitions change, so it has to be sorted again",
    **{(state, STOPPED): "it has stopped" for state in (SENT, URGENT, DEFERRED, FENCED)},
}
_SOURCES = [frozenset(before for before, after in TRANSITIONS if after is state) for state in DeliveryState]


class Pushing(Enum):
    """How deferred updates reach the runtime when no event is due."""

    NEVER = auto()
    IN_BATCHES = auto()
    SINGLY = auto()
    """Each as its container's own update, which holds up no other container."""


class Delivery:
    """One container's pinning on its way to the cgroup. Others may read it, but only `Updates` changes it."""

    __slots__ = ("_carried", "_sent_before_start", "cgroup_is_ahead", "desired", "id", "last_sent", "started", "state")

    def __init__(self, container: Container) -> None:
        self.id = container.id
        self.state = SENT
        self.desired = _NOTHING
        self.last_sent = container.current
        self.started = container.started
        self.cgroup_is_ahead = False
        """Its cgroup has CPUs that the runtime has not been told of."""
        self._sent_before_start = False
        self._carried: Sequence[tuple[str, Pinning]] = ()
        """Others' updates in the reply to its creation, which are lost if that fails."""

    @property
    def pending(self) -> bool:
        return self.state is URGENT or self.state is DEFERRED

    @property
    def deferred(self) -> bool:
        return self.state is DEFERRED

    @property
    def effective(self) -> Pinning:
        """What it runs with: `last_sent`, less the CPUs of others' partitions."""
        return self.last_sent._replace(cpus=self.desired.cpus) if self.state is FENCED else self.last_sent

    @property
    def differs_only_in_cpus(self) -> bool:
        (cpus, mems, quota), sent = self.desired, self.last_sent
        return bool(cpus and sent.cpus) and mems in (0, sent.mems) and quota in (0, sent.quota)


class UpdatesView(Protocol):
    """What the senders of updates may see of `Updates`."""

    @property
    def has_urgent(self) -> bool: ...
    @property
    def start_under_way(self) -> bool: ...
    @property
    def next_deferred(self) -> str: ...
    @property
    def batches(self) -> int: ...
    @property
    def partitions(self) -> Mapping[str, str]: ...
    def room_in_reply(self, *, hurried: bool = False) -> int | None: ...


class Updates:
    def __init__(self, clock: Callable[[], float] = time.monotonic) -> None:
        self._clock = clock
        self._containers: dict[str, Delivery] = {}
        self._urgent: dict[str, Delivery] = {}  # ordered, so that a pool's containers encode as one run
        self._deferred: dict[str, Delivery] = {}
        self._fenced: dict[str, Delivery] = {}
        self._queues = None, self._urgent, self._deferred, self._fenced, None  # by state
        self._starting: dict[str, float] = {}
        """Since when, by the id of a container or of a sandbox that has none yet."""
        self._sorted_for = (0, 0)
        self._online = -1
        self._deferred_since = 0.0
        self._in_reply: Batch = []
        self._replied_at = 0.0
        self._pushed: Batch = []
        self.pushing = Pushing.NEVER
        self.partitions: Mapping[str, str] = {}
        """What these containers' updates write to `cpuset.cpus.partition`. It is replaced, never changed."""
        self.batches = 0
        """How many have been taken."""

    def __bool__(self) -> bool:
        return bool(self._urgent or self._deferred)

    @property
    def pending(self) -> tuple[str, ...]:
        return (*self._urgent, *self._deferred)

    @property
    def has_urgent(self) -> bool:
        return bool(self._urgent)

    @property
    def next_deferred(self) -> str:
        return next(iter(self._deferred), "")

    @property
    def starting(self) -> Iterable[str]:
        """The ids of the containers that were created and have not started, and of sandboxes that have none yet."""
        return self._starting

    @property
    def start_under_way(self) -> bool:
        """A pod or a container is about to start, which deferred updates would slow down."""
        newest = next(reversed(self._starting.values()), None)
        return newest is not None and self._clock() - newest < LONGEST_START_SECONDS

    def room_in_reply(self, *, hurried: bool = False) -> int | None:
        """Returns how many deferred updates a reply should carry; None for all. A `hurried` one holds up a workload."""
        if self.pushing is not Pushing.NEVER:
            return 0 if hurried or self.pushing is Pushing.SINGLY else SMALL_BATCH
        return None if self._clock() - self._deferred_since > OVERDUE_SECONDS else SMALL_BATCH

    def writable(self, *, deferred: bool = False) -> list[Delivery]:
        """Returns the urgent or the deferred containers for which a write to the cgroup's CPUs would do.

        An update in flight could land after that write, and undo it.
        """
        in_reply = self._in_reply if self._clock() - self._replied_at < _LANDING_SECONDS else ()
        in_flight = {container_id for container_id, _ in chain(in_reply, self._pushed)}
        exclusive = self._sorted_for[0]
        return [
            each
            for each in (self._deferred if deferred else self._urgent).values()
            if each.started
            and each.differs_only_in_cpus
            and each.id not in in_flight
            and each.id not in self.partitions
            if not each.desired.cpus & ~each.last_sent.cpus & exclusive and each.desired.cpus != each.last_sent.cpus
        ]

    def clear(self) -> None:
        for containers in (self._containers, self._urgent, self._deferred, self._fenced, self._starting):
            containers.clear()
        self.partitions, self._in_reply, self._pushed, self.pushing = {}, [], [], Pushing.NEVER

    def add(self, delivery: Delivery) -> None:
        self._containers[delivery.id] = delivery

    def start_began(self, sandbox_id: str) -> None:
        self._starting[sandbox_id] = self._clock()

    def start_ended(self, sandbox_id: str) -> None:
        self._starting.pop(sandbox_id, None)

    def created(self, delivery: Delivery, desired: Pinning, *, answered: bool) -> None:
        """Observe mode decides, but does not answer."""
        self.add(delivery)
        self._starting[delivery.id] = self._clock()
        delivery.desired = desired
        if answered:
            delivery.last_sent = desired

    def answer(self, delivery: Delivery) -> None:
        """The reply to the container's creation carries its pinning."""
        delivery.last_sent = delivery.desired
        if delivery.state is not SENT:
            self._move([delivery], SENT)

    def desire(self, container_ids: Iterable[str], pinning: Pinning) -> None:
        """Skips a container that is being created, which is not known yet. Its pinning goes into the answer."""
        urgent, cpus = self._urgent, pinning.cpus
        for delivery in filter(None, map(self._containers.get, container_ids)):
            delivery.desired, sent = pinning, delivery.last_sent
            # The first test nearly always decides, and is several times quicker than the last.
            if not (0 != cpus != sent.cpus or delivery.cgroup_is_ahead or not pinning.is_met_by(sent)):
                self._move((delivery,), SENT)
            elif delivery.state is SENT:  # one grant moves hundreds this way, too many for a call each
                delivery.state, urgent[delivery.id] = URGENT, delivery
            else:
                self._move((delivery,), URGENT)

    def set_online(self, cpus: int) -> None:
        if cpus != self._online:
            self._online = cpus
            self._move([*self._deferred.values(), *self._fenced.values()], URGENT)

    def sort(self, exclusive: int, fenced: int = 0) -> None:
        """Defers the updates that can wait. No container has to be told to leave the exclusive CPUs in `fenced`."""
        open_cpus, none_waited = exclusive & ~fenced, not self._deferred
        if (exclusive, fenced) != self._sorted_for:
            self._sorted_for = exclusive, fenced
            self._move([*self._deferred.values(), *self._fenced.values()], URGENT)
        if not self._urgent:
            return
        desired = sent = None
        can_wait = is_fenced = False
        to_defer, to_fence = list[Delivery](), list[Delivery]()
        for delivery in self._urgent.values():
            # The containers of a pool come in a run with the same two pinnings, which is judged once.
            if delivery.desired != desired or delivery.last_sent != sent:
                desired, sent = delivery.desired, delivery.last_sent
                leaves, gains = sent.cpus & ~desired.cpus, desired.cpus & ~sent.cpus
                can_wait = delivery.differs_only_in_cpus and not (leaves & open_cpus or gains & exclusive)
                can_wait &= bool(
                    sent.cpus & self._online & ~fenced
                )  # with no CPU left, a cgroup gets all of its parent's
                is_fenced = desired.cpus == sent.cpus & ~fenced
            if can_wait:
                (to_fence if is_fenced and not delivery.cgroup_is_ahead else to_defer).append(delivery)
        self._move(to_defer, DEFERRED)
        self._move(to_fence, FENCED)
        if none_waited and self._deferred:
            self._deferred_since = self._clock()

    def written(self, cpusets: Iterable[tuple[Delivery, int]]) -> None:
        """These cgroups have CPUs that the runtime does not know, so their updates are at least deferred."""
        for delivery, cpus in cpusets:
            delivery.cgroup_is_ahead = True
            self.overwritten(delivery, delivery.last_sent._replace(cpus=cpus))
        self.sort(*self._sorted_for)

    def set_partition(self, delivery: Delivery, kind: str, *, resend: bool = True) -> None:
        self.partitions = {**self.partitions, delivery.id: kind}
        if resend:
            self.resend(delivery)

    def take(self, created: str = "", deferred: int | None = None, *, unsolicited: bool = False) -> Batch:
        """Returns all urgent updates, and so many `deferred` ones. The reply to the creation of `created` has them."""
        if self._deferred:
            self._move(list(islice(self._deferred.values(), deferred)), URGENT)
        batch = self._send(self._urgent)
        self.batches += 1
        if created:
            self._containers[created]._carried = batch
        if unsolicited:
            self._pushed = batch
        else:
            self._in_reply, self._replied_at = batch, self._clock()
        return batch

    def take_own(self, delivery: Delivery) -> Batch:
        """Returns a container's update, for the reply to its own prompt. It is in flight until the push has ended."""
        self._move([delivery] if delivery.pending else [], URGENT)
        self._pushed = self._send({delivery.id: self._urgent.pop(delivery.id)}) if delivery.pending else []
        return self._pushed

    def push_ended(self, applied: bool) -> None:
        batch, self._pushed = self._pushed, []
        self.settle(batch, applied)

    def reply_ended(self, applied: bool) -> None:
        batch, self._in_reply = self._in_reply, []
        if not applied:
            self.settle(batch, applied=False)

    def settle(self, batch: Iterable[tuple[str, Pinning]], applied: bool) -> None:
        """Resends the updates of a batch if it has failed, or if a reply has overtaken it."""
        for container_id, pinning in batch:
            delivery = self._containers.get(container_id)
            if delivery and (not applied or delivery.last_sent is not pinning):
                self.resend(delivery)

    def confirm(self, delivery: Delivery) -> None:
        delivery._carried = ()

    def start(self, delivery: Delivery) -> None:
        """Resends an update that came before the start, since containerd then changed only the container's spec."""
        delivery.started = True
        self._starting.pop(delivery.id, None)
        if delivery._sent_before_start:
            delivery._sent_before_start = False
            self.resend(delivery)

    def overwritten(self, delivery: Delivery, now: Pinning) -> None:
        delivery.last_sent = now
        self.desire([delivery.id], delivery.desired)

    def resend(self, delivery: Delivery) -> None:
        self.overwritten(delivery, _NOTHING)

    def remove(self, delivery: Delivery) -> None:
        self._move([delivery], STOPPED)
        self._containers.pop(delivery.id, None)
        self._starting.pop(delivery.id, None)
        if delivery.id in self.partitions:
            self.partitions = {other: kind for other, kind in self.partitions.items() if other != delivery.id}
        self.settle(delivery._carried, applied=False)

    def _send(self, urgent: dict[str, Delivery]) -> Batch:
        """Empties a queue of urgent deliveries into a batch."""
        batch = []
        for delivery in urgent.values():
            delivery.last_sent = pinning = delivery.desired
            delivery.state, delivery._sent_before_start, delivery.cgroup_is_ahead = SENT, not delivery.started, False
            batch.append((delivery.id, pinning))
        urgent.clear()
        return batch

    def _move(self, deliveries: Iterable[Delivery], state: DeliveryState) -> None:
        """Raises for a transition that is not in the table. Only those between SENT and URGENT are also made inline."""
        sources, queues, queue = _SOURCES[state], self._queues, self._queues[state]
        for delivery in deliveries:
            if (before := delivery.state) not in sources:
                if before is state:
                    continue
                raise RuntimeError(f"the delivery to {delivery.id} cannot go from {before.name} to {state.name}")
            delivery.state = state
            if left := queues[before]:
                del left[delivery.id]
            if queue is not None:
                queue[delivery.id] = delivery
