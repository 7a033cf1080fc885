"""What the manager needs from outside, and what it hands out. `app` supplies the implementations."""

from collections.abc import Collection, Mapping, Sequence
from contextlib import AbstractContextManager
from enum import StrEnum
from operator import attrgetter
from types import MappingProxyType
from typing import NamedTuple, Protocol

from numapin.config.keys import Config
from numapin.config.options import Options
from numapin.config.plan import Plan
from numapin.model.ledger import Ledger, Owner
from numapin.model.workloads import Container, Pinning, Pod, Sandbox
from numapin.placement import Allocation, NodeState
from numapin.placement.capacity import spare_cpus
from numapin.placement.owners import owners
from numapin.problems import ProblemKind


class ExclusiveContainer(NamedTuple):
    """A container that has not stopped and has CPUs of its own, from a grant or from claims."""

    sandbox: Sandbox
    container: Container
    options: Options
    pinning: Pinning
    """Its own CPUs, its memory nodes and its quota. A mixed container runs on shared CPUs besides."""
    mixed: bool
    quota: int
    """The CFS quota that the kubelet means it to have; 0 for none."""


class Snapshot(NamedTuple):
    """The node at one moment. No part of it ever changes, so any thread may read it, and `is` tells what is new."""

    version: int
    node: NodeState
    pods: Mapping[str, Pod] | None
    """By uid; None until the API server has listed them."""
    partitions: Mapping[str, str] = MappingProxyType({})
    """The type of each container's cpuset partition, by its id."""
    pending: Collection[str] = ()
    """The ids of the containers whose updates have yet to be sent."""
    found: Sequence[Container] = ()
    """The containers that this change has found, and whose creation the agent did not see."""
    device_changes: int = 0
    """How often a pod that may have device-plugin devices has started or ended."""

    @property
    def plan(self) -> Plan:
        return self.node.plan

    @property
    def ledger(self) -> Ledger:
        return self.node.ledger

    @property
    def shared_requests(self) -> int:
        """Millicores that the containers on shared CPUs request."""
        return self.node.pools.requests

    @property
    def spare_cpus(self) -> int:
        """How many shared CPUs could be granted. The capacity on offer depends on requests only through this."""
        return spare_cpus(self.plan, self.ledger.exclusive, self.shared_requests)

    @property
    def offering(self) -> bool:
        """False in observe mode and after a release: nothing should be published."""
        return self.node.offering

    @property
    def exclusive_containers(self) -> Sequence[ExclusiveContainer]:
        """Empty unless the node is `offering`."""
        return [
            ExclusiveContainer(request.sandbox, request.container, request.options, fixed, bool(member), request.quota)
            for request, fixed, member in map(attrgetter("request", "fixed", "member"), owners(self.node))
            if self.offering
        ]


class EventKind(StrEnum):
    """The values are the reasons of the Events."""

    PLACED = "Pinned"
    COMPROMISE = "PinnedWithCompromise"
    REFUSED = "PinningRefused"
    LATE = "PinnedLate"
    RESTARTED = "RestartedToPin"
    NOT_RESTARTED = "NotRestarted"
    MOVED = "PinningMoved"
    MISTYPED = "InvalidAnnotation"
    DRIFT = "PinningDrifted"


class Event(NamedTuple):
    """Something that the owner of a pod or claim should hear."""

    kind: EventKind
    message: str
    namespace: str
    name: str
    uid: str
    container: str = ""
    subject: str = "Pod"
    """Or "ResourceClaim"."""
    problem: ProblemKind | None = None
    """What it counts as for some minutes, where it leaves no state behind that would show the problem."""


MEMBER, ROOT, ISOLATED = "member", "root", "isolated"
"""The kernel's types of cpuset partition. A member is none."""


class PartitionState(StrEnum):
    REQUESTED = "requested"
    VALID = "valid"
    FAILED = "failed"
    IMPOSSIBLE = "impossible"


class Partition(NamedTuple):
    state: PartitionState
    kind: str
    cpus: int
    cause: str = ""
    """Why there is none, or what it leaves out."""


class Store(Protocol):
    def save(self, ledger: Ledger) -> None:
        """Make this the stored ledger, wholly or not at all. Raises StoreError."""

    def save_config(self, config: Config | None) -> None:
        """Keep this as the last good configuration, or forget it. Raises StoreError."""


class GuardTable(Protocol):
    def recording(self, node: NodeState) -> AbstractContextManager[None]:
        """Record a new grant if the block, which stores it, succeeds. Raises StoreError to refuse it."""

    def placed(self, allocation: Allocation) -> None:
        """Note an allocation that has taken effect."""

    def stopped(self, owner: Owner) -> None: ...


class Publisher(Protocol):
    def publish(self, snapshot: Snapshot) -> None:
        """Queue the snapshot and return at once."""
