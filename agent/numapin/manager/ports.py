"""What the manager needs from outside, and what it hands out. `app` supplies the implementations."""

from collections.abc import Mapping, Sequence
from enum import StrEnum
from typing import NamedTuple, Protocol

from numapin.placement import NodeState
from numapin.policy.config import Config
from numapin.policy.ledger import Ledger
from numapin.policy.options import Options
from numapin.policy.plan import Plan
from numapin.policy.workloads import Container, Pinning, Pod, Sandbox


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
    def offering(self) -> bool:
        """False in observe mode and after a release: nothing should be published."""
        return self.node.offering

    @property
    def exclusive_containers(self) -> Sequence[ExclusiveContainer]:
        """Empty unless the node is `offering`. This looks at every container, so keep it off the reply path."""
        return [
            ExclusiveContainer(request.sandbox, request.container, request.options, fixed, bool(member), request.quota)
            for of_pod in (self.node.allocations.values() if self.offering else ())
            for request, fixed, member in (
                (each.request, each.fixed, each.member) for each in of_pod.values() if each.own_cpus
            )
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


class Store(Protocol):
    def save(self, ledger: Ledger) -> None:
        """Make this the stored ledger, wholly or not at all. Raises StoreError."""

    def save_config(self, config: Config | None) -> None:
        """Keep this as the last good configuration, or forget it. Raises StoreError."""


class Publisher(Protocol):
    def publish(self, snapshot: Snapshot) -> None:
        """Queue the snapshot and return at once."""
