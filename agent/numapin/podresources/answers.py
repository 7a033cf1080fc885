"""Puts numapin's CPUs and memory into the kubelet's PodResources answers, where its own managers would put theirs."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from typing import NamedTuple

from numapin.manager.ports import Snapshot
from numapin.model.ledger import ORDINARY_PAGES, Booking
from numapin.placement import capacity
from numapin.podresources.wire import pod_resources_pb2 as wire
from numapin.quantity import format_bytes
from numapin.topology.cpuset import members


class _Holding(NamedTuple):
    cpus: int
    bookings: tuple[Booking, ...]


_Holdings = Mapping[str, _Holding]
"""Of one pod, by container."""


def complete_listing(snapshot: Snapshot, listing: wire.Listing) -> None:
    """A pod that the kubelet does not list is added while it holds CPUs, so that no reader takes them to be free."""
    held = _holdings(snapshot)
    for pod in listing.pods:
        _fill(pod, held.pop((pod.namespace, pod.name), {}))
    for (namespace, name), holdings in held.items():
        if any(holding.cpus for holding in holdings.values()):
            containers = [wire.Container(name=container) for container in holdings]
            _fill(listing.pods.add(name=name, namespace=namespace, containers=containers), holdings)


def complete_pod(snapshot: Snapshot, answer: wire.OnePod) -> None:
    _fill(answer.pod, _holdings(snapshot).get((answer.pod.namespace, answer.pod.name), {}))


def complete_allocatable(snapshot: Snapshot, allocatable: wire.Allocatable) -> None:
    allocatable.cpus[:] = members(snapshot.plan.usable)
    del allocatable.memory[:]
    left = snapshot.node.free_memory().left
    for zone in capacity.zones(snapshot.plan, snapshot.ledger, snapshot.shared_requests, left):
        blocks = (Booking(zone.node.id, page_size, each.allocatable) for page_size, each in zone.memory.items())
        allocatable.memory.extend(_memory(blocks))


def _holdings(snapshot: Snapshot) -> dict[tuple[str, str], _Holdings]:
    """By namespace and name. A container that waits to be restarted keeps its grant, and so is included."""
    names: dict[str, tuple[str, str]] = {}
    by_uid: defaultdict[str, dict[str, _Holding]] = defaultdict(dict)
    for (uid, container), grant in snapshot.ledger.containers.items():
        names[uid] = grant.namespace, grant.pod
        by_uid[uid][container] = _Holding((snapshot.ledger.instance_of(grant) or grant).cpus, grant.bookings)
    for uid, allocations in snapshot.node.allocations.items():
        for container, allocation in allocations.items():
            names[uid] = allocation.request.sandbox.namespace, allocation.request.sandbox.name
            granted = by_uid[uid].get(container, _Holding(0, allocation.bookings))
            by_uid[uid][container] = granted._replace(cpus=granted.cpus | allocation.own_cpus)
    # A force-deleted pod can still run beside its successor of the same name. The one with a Pod object wins.
    return {names[uid]: by_uid[uid] for uid in sorted(names, key=(snapshot.pods or {}).__contains__)}


def _fill(pod: wire.Pod, holdings: _Holdings) -> None:
    for container in pod.containers:
        cpus, bookings = holdings.get(container.name, (0, ()))
        container.cpus[:] = members(cpus)
        del container.memory[:]
        container.memory.extend(_memory(bookings))


def _memory(bookings: Iterable[Booking]) -> Iterator[wire.Memory]:
    """One block for each page size, with all its NUMA nodes."""
    by_size: defaultdict[int, list[Booking]] = defaultdict(list)
    for booking in sorted(bookings):
        by_size[booking.page_size].append(booking)
    for page_size, parts in sorted(by_size.items()):
        yield wire.Memory(
            resource="memory" if page_size == ORDINARY_PAGES else f"hugepages-{format_bytes(page_size)}",
            size=sum(part.amount for part in parts),
            locality=wire.Locality(nodes=[wire.NumaNode(id=part.node) for part in parts]),
        )
