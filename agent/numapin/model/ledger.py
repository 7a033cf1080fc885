"""Who owns which CPUs and memory.

A ledger never changes: a change makes a new one, which replaces the old one only once it is stored. So a failed
request leaves no trace, and a report can hold on to a ledger without copying it.
"""

import hmac
from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from itertools import islice
from typing import NamedTuple, TypeVar

from numapin.model.reasons import Reason
from numapin.text import printable
from numapin.topology.cpuset import format_cpulist, mask_of, members, union

ORDINARY_PAGES = 0
_Key = TypeVar("_Key")


class Booking(NamedTuple):
    node: int
    page_size: int
    """ORDINARY_PAGES, or the size of a hugepage."""
    amount: int


class Owner(NamedTuple):
    pod_uid: str
    container: str


class InstanceId(NamedTuple):
    pool: str
    per: str
    """container, pod, namespace, label or node; or spare, while it is kept for a member to come."""
    key: str
    """Which one of those."""

    @property
    def is_for_one_container(self) -> bool:
        return self.per == "container"

    @property
    def is_spare(self) -> bool:
        return self.per == "spare"


@dataclass(frozen=True, slots=True)
class Decision:
    """Why a workload got what it got."""

    rule: Reason
    unmet: tuple[Reason, ...] = ()
    passed_over: Mapping[int, Reason] = field(default_factory=dict)
    """Why not each other NUMA node."""

    def noting(self, *unmet: Reason) -> "Decision":
        return Decision(self.rule, self.unmet + unmet, self.passed_over) if unmet else self


@dataclass(frozen=True, slots=True)
class ContainerGrant:
    """A container's exclusive CPUs and its memory nodes. One on claims or on an instance has only the memory."""

    owner: Owner
    namespace: str
    pod: str
    sandbox_id: str
    request: int
    """The CPU request that it answers. The grant stands for as long as that does."""
    portions: tuple[int, ...]
    """Its CPUs, in the order in which resizes added them."""
    mems: int
    """The memory nodes that it should use."""
    bookings: tuple[Booking, ...]
    decision: Decision
    quota: int = 0
    """The CFS quota that the kubelet set, which the runtime forgets once it is lifted."""
    tentative: bool = False
    """Made in observe mode, and never applied."""
    cpus_before: int = 0
    """Its CPUs before some went offline, until it has them back or has settled for others."""
    mems_before: int = 0
    """Likewise, its memory nodes."""
    instance: InstanceId | None = None
    """The one that it is a member of."""
    unbound: bool = False
    """Its cpuset has every memory node, not just `mems`."""

    @property
    def cpus(self) -> int:
        return union(self.portions)

    def __str__(self) -> str:
        return printable(f"container {self.namespace}/{self.pod}/{self.owner.container}")


@dataclass(frozen=True, slots=True)
class InstanceGrant:
    """The exclusive CPUs of one instance of a named pool. The other fields are as for a container."""

    id: InstanceId
    portions: tuple[int, ...]
    siblings: str
    """The pool's `siblings` when the instance was made."""
    decision: Decision
    tentative: bool = False
    cpus_before: int = 0

    @property
    def cpus(self) -> int:
        return union(self.portions)

    def __str__(self) -> str:
        return printable(f"pool {self.id.pool}")


class RequestGrant(NamedTuple):
    """The part of a claim that one of its requests was given."""

    cpus: int
    """As first granted. `ClaimGrant.cpus_of` allows for CPUs that have gone offline since."""
    with_shared: bool = False
    """Its containers run on shared CPUs too."""


@dataclass(frozen=True, slots=True)
class ClaimGrant:
    uid: str
    namespace: str
    name: str
    cpus: int
    usable: int
    """The CPUs that its containers run on: fewer than it owns when it asked for one thread per core."""
    token: str = field(repr=False)
    """The secret that a container shows to run on these CPUs."""
    requests: tuple[str, ...]
    decision: Decision
    devices: Mapping[str, int] = field(default_factory=dict)
    """How many CPUs the scheduler booked on each device."""
    cpus_before: int = 0
    """As for a container."""
    one_thread_per_core: bool = False
    """Noted when it loses CPUs, because `usable` does not show it while cores have one thread."""
    by_request: Mapping[str, RequestGrant] = field(default_factory=dict)
    """Empty for a claim that release 0.1.0 prepared. Each of its requests stands for all of its CPUs."""

    def token_of(self, request: str) -> str:
        """The token of one request does not reveal that of another, or the claim's."""
        if len(self.by_request) < 2:
            return self.token
        return hmac.digest(self.token.encode(), request.encode(), "sha256")[:16].hex()

    def requests_for(self, tokens: Collection[str]) -> tuple[str, ...]:
        """The requests that a container with these tokens may run on."""
        if self.token in tokens:
            return self.requests
        return tuple(request for request in self.by_request if self.token_of(request) in tokens)

    def cpus_for(self, tokens: Collection[str]) -> int:
        return self.cpus if self.token in tokens else union(map(self.cpus_of, self.requests_for(tokens)))

    def cpus_of(self, request: str) -> int:
        """CPUs that replace lost ones go to the requests that lost some, in order."""
        replacements = members(self.cpus & ~union(each.cpus for each in self.by_request.values()))
        for name, granted in self.by_request.items():
            cpus = granted.cpus & self.cpus | mask_of(islice(replacements, (granted.cpus & ~self.cpus).bit_count()))
            if name == request:
                return cpus
        return self.cpus

    def __str__(self) -> str:
        return printable(f"claim {self.namespace}/{self.name}")


Grant = ContainerGrant | ClaimGrant | InstanceGrant


class Ledger:
    __slots__ = (
        "_by_instance",
        "_by_pod",
        "booked",
        "claims",
        "containers",
        "exclusive",
        "has_pinned",
        "instances",
        "on_shared_cores",
    )

    def __init__(self, *, has_pinned: bool = False) -> None:
        self.has_pinned = has_pinned
        """Whether numapin has set any cpuset since the node booted or was released, and so has something to undo."""
        self.containers: Mapping[Owner, ContainerGrant] = {}
        self.claims: Mapping[str, ClaimGrant] = {}
        self.instances: Mapping[InstanceId, InstanceGrant] = {}
        self.exclusive = 0
        self.on_shared_cores = 0
        """The exclusive CPUs of `siblings: shared`. Their siblings stay shared, and cannot be granted."""
        self.booked: Mapping[tuple[int, int], int] = {}
        """(node, page size) to bytes."""
        self._by_pod: Mapping[str, tuple[ContainerGrant, ...]] = {}
        self._by_instance: Mapping[InstanceId, tuple[ContainerGrant, ...]] = {}

    def __iter__(self) -> Iterator[Grant]:
        yield from self.claims.values()
        yield from self.instances.values()
        yield from self.containers.values()

    def of_pod(self, uid: str) -> tuple[ContainerGrant, ...]:
        return self._by_pod.get(uid, ())

    def members_of(self, instance: InstanceId) -> tuple[ContainerGrant, ...]:
        return self._by_instance.get(instance, ())

    def instance_of(self, grant: ContainerGrant | None) -> InstanceGrant | None:
        return self.instances.get(grant.instance) if grant and grant.instance else None

    def instances_changed_since(self, earlier: "Ledger") -> list[InstanceGrant]:
        return [each for key, each in self.instances.items() if earlier.instances.get(key) is not each]

    def changed(self, *, remove: Iterable[Grant] = (), add: Iterable[Grant] = ()) -> "Ledger":
        containers, claims = dict(self.containers), dict(self.claims)
        exclusive, booked = self.exclusive, dict(self.booked)
        by_pod, by_instance = dict(self._by_pod), dict(self._by_instance)
        instances, on_shared_cores = dict(self.instances), self.on_shared_cores
        for grant in remove:
            exclusive &= ~grant.cpus
            if isinstance(grant, ClaimGrant):
                del claims[grant.uid]
            elif isinstance(grant, InstanceGrant):
                del instances[grant.id]
            else:
                del containers[grant.owner]
                _unlist(by_pod, grant.owner.pod_uid, grant.owner)
                if grant.instance:
                    _unlist(by_instance, grant.instance, grant.owner)
                for node, page_size, amount in grant.bookings:
                    booked[node, page_size] -= amount
        on_shared_cores &= exclusive
        for grant in add:
            if grant.cpus & exclusive:
                raise AssertionError(f"CPUs {format_cpulist(grant.cpus & exclusive)} would be booked twice")
            exclusive |= grant.cpus
            if isinstance(grant, ClaimGrant):
                claims[grant.uid] = grant
            elif isinstance(grant, InstanceGrant):
                instances[grant.id] = grant
                on_shared_cores |= grant.cpus if grant.siblings == "shared" else 0
            else:
                containers[grant.owner] = grant
                by_pod[grant.owner.pod_uid] = (*by_pod.get(grant.owner.pod_uid, ()), grant)
                if grant.instance:
                    by_instance[grant.instance] = (*by_instance.get(grant.instance, ()), grant)
                for node, page_size, amount in grant.bookings:
                    booked[node, page_size] = booked.get((node, page_size), 0) + amount
        ledger = Ledger(has_pinned=self.has_pinned)
        ledger.containers, ledger.claims, ledger.exclusive, ledger.booked = containers, claims, exclusive, booked
        ledger.instances, ledger.on_shared_cores = instances, on_shared_cores
        ledger._by_pod, ledger._by_instance = by_pod, by_instance
        return ledger

    def holders(self, cpus: int, most: int = 5) -> str:
        """Names the owners of these CPUs, for a message."""
        names = [f"{grant} holds {format_cpulist(grant.cpus & cpus)}" for grant in self if grant.cpus & cpus]
        rest = [f"and {len(names) - most} more"] if len(names) > most else []
        return ", ".join(names[:most] + rest)


def _unlist(index: dict[_Key, tuple[ContainerGrant, ...]], key: _Key, owner: Owner) -> None:
    if others := [each for each in index.pop(key) if each.owner != owner]:
        index[key] = tuple(others)
