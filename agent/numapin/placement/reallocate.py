"""Places every running container again: after Synchronize, a new configuration or hotplug.

An exception that one container causes costs only that container, which gets the fallback.
"""

from collections.abc import Callable, Collection, Sequence
from contextlib import suppress
from dataclasses import replace
from enum import IntEnum, auto
from functools import partial
from typing import TypeVar

from numapin.config.keys import Config
from numapin.config.options import Options
from numapin.config.plan import Plan, check_config, make_plan
from numapin.errors import InputError
from numapin.model.ledger import Decision, Grant, Ledger, Owner
from numapin.model.reasons import Refused, Why, fault
from numapin.placement import repair
from numapin.placement.adoption import adopt
from numapin.placement.allocate import allocate, eligible, refuse
from numapin.placement.capacity import headroom
from numapin.placement.carrying import to_carry
from numapin.placement.claims import claims_of
from numapin.placement.eligibility import Pool
from numapin.placement.grants import on_grant
from numapin.placement.model import Allocation, ContainerRequest, Trigger
from numapin.placement.named_pools.members import is_settled
from numapin.placement.named_pools.pod_level import recognised
from numapin.placement.named_pools.selection import with_named_pool
from numapin.placement.named_pools.spares import missing, shortfall, with_spares, without_leftovers
from numapin.placement.node import NodeState, Reallocation
from numapin.placement.shared import allocate_anywhere, allocate_shared, unpinned
from numapin.quantity import format_millis

_T = TypeVar("_T")


class _Turn(IntEnum):
    """The order of placing. CPUs stay where they are, and shared requests are known before any grant grows."""

    AGENT = auto()
    GRANTED = auto()
    ON_RESERVED = auto()
    """Before others that may want those CPUs, so that a restart does not swap the two."""
    SHARING = auto()
    GROWING = auto()
    UNGRANTED = auto()


class Faults(dict[str, Exception]):
    """The exceptions that containers have caused, by container id. Later steps leave those containers out."""

    def each(self, step: Callable[[ContainerRequest], _T], requests: Sequence[ContainerRequest]) -> list[_T]:
        """Takes a step for one container at a time."""
        results = []
        for request in self._others(requests):
            try:
                results.append(step(request))
            except Exception as error:
                self[request.container.id] = error
        return results

    def together(self, step: Callable[[Sequence[ContainerRequest]], _T], requests: Sequence[ContainerRequest]) -> _T:
        """Takes a step for all containers at once. If that fails, it leaves out those for which it fails alone."""
        with suppress(Exception):
            return step(self._others(requests))
        self.each(lambda request: step([request]), requests)
        return step(self._others(requests))

    def _others(self, requests: Sequence[ContainerRequest]) -> Sequence[ContainerRequest]:
        return [each for each in requests if each.container.id not in self] if self else requests


def reallocate(node: NodeState, requests: Sequence[ContainerRequest], faults: Faults | None = None) -> Reallocation:
    """The whole is one change, so it costs one write of the store and one update for each container.

    The containers in `faults` get the fallback, and those that raise an exception here are added to it.
    """
    faults = Faults() if faults is None else faults
    cpusets = [(each.container.id, each.current.cpus) for each in requests]
    placed: dict[Owner, Allocation] = {}

    def assign(decide: Callable[[NodeState, ContainerRequest], Allocation], request: ContainerRequest) -> None:
        nonlocal node
        placed[request.owner] = allocation = decide(node, request)
        node = node.after(allocation, members_follow=False)

    if node.offering and not node.ledger.has_pinned:
        node = node.after(Ledger(has_pinned=True).changed(add=node.ledger))
    node = node.after(repair.for_machine(node))
    node = node.after(without_leftovers(node))
    pooled = faults.each(partial(with_named_pool, node), requests)  # the plan and the grants may both have changed
    pooled = recognised(node, pooled)
    known = node.ledger.containers
    node = faults.together(lambda these: node.after(adopt(node, these, cpusets)), pooled)
    adopted = node.ledger.containers.keys() - known.keys()
    node = faults.together(lambda these: node.after(repair.with_memory_in_use(node, these)), pooled)
    node = node.after(repair.with_split_cores_noted(node))
    by_turn: dict[_Turn, list[ContainerRequest]] = {turn: [] for turn in _Turn}
    faults.each(lambda request: by_turn[_turn(node, request)].append(request), pooled)
    by_id = {each.container.id: each for each in requests}
    for turn, its_requests in by_turn.items():
        if turn is _Turn.GROWING:
            entitled = by_turn[_Turn.GROWING] + by_turn[_Turn.UNGRANTED]
            node = faults.together(partial(_with_those_that_shared, node), entitled)
            node = node.after(repair.regrown(node))
        if turn >= _Turn.GROWING:
            its_requests.sort(key=_precedence, reverse=True)
        faults.each(partial(assign, allocate), its_requests)
        for container_id, error in faults.items():
            if request := by_id.pop(container_id, None):
                assign(partial(fall_back, error=error), request)
    node = node.after(with_spares(node))
    if node.ledger.instances:  # a later member may have resized the instance of an earlier one
        node = node.with_members_following(node.ledger.instances.values())
        placed = {owner: node.allocations[owner.pod_uid][owner.container] for owner in placed}
    return Reallocation(node, list(placed.values()), adopted)


def fall_back(node: NodeState, request: ContainerRequest, error: Exception) -> Allocation:
    """Gives a container that numapin has failed on its grant, or else all shared CPUs. It reads none of its options."""
    sandbox = replace(request.sandbox, labels={}, annotations={})
    plain = ContainerRequest(
        sandbox, request.container, Options(), Trigger.RECONCILE, current=request.current, quota=request.quota
    )
    if node.mode.released:
        return unpinned(node.without(plain.owner), plain, node.held_by(plain.owner), Why.RELEASED())
    return refuse(node, plain, fault(error))


def _with_those_that_shared(node: NodeState, entitled: Sequence[ContainerRequest]) -> NodeState:
    """Puts back in the pools those that ran there. Until each has CPUs of its own, no grant may take its room."""
    for request in entitled:
        held = node.held_by(request.owner)
        if held.grant and held.cpus and held.grant.request % 1000:  # a mixed one, for the part that it shares
            node = node.after(on_grant(node.without(request.owner), request, held, held.grant))
            continue
        if held.allocation:
            lost_its_cpus = held.allocation.pool is Pool.MIXED and held.grant and held.grant.cpus_before
            was_sharing = held.allocation.pool is Pool.SHARED or bool(lost_its_cpus and not held.cpus)
        else:
            instance = node.ledger.instance_of(held.grant)
            has_cpus = held.cpus or (instance and (instance.cpus or instance.short))
            was_sharing = bool(request.current.cpus) and not has_cpus and not claims_of(node, request)
        if was_sharing:
            others, decision = node.without(request.owner), Decision(Why.NOT_PLACED())
            waiting = allocate_anywhere(others, request, held, decision)
            if request.resources.cpu_request % 1000:  # if it cannot be mixed, its rules choose its pool
                with suppress(Refused):
                    waiting = allocate_shared(others, request, held, decision)
            node = node.after(waiting._replace(grant=held.grant))
    return node


def _precedence(request: ContainerRequest) -> tuple[int, int]:
    """Among pods of one priority, the container with the most memory picks its NUMA node first."""
    return request.pod_object.priority if request.pod_object else 0, sum(request.container.resident.values())


def _turn(node: NodeState, request: ContainerRequest) -> _Turn:
    if request.is_agent:
        return _Turn.AGENT
    grant = node.ledger.containers.get(request.owner)
    if (grant and grant.cpus_before) or any(claim.cpus_before for claim in claims_of(node, request)):
        return _Turn.GROWING
    if grant and grant.instance:
        return _Turn.GRANTED if is_settled(node, request, grant) else _Turn.GROWING
    if request.named_pool and request.named_pool.per:
        return _Turn.UNGRANTED
    if grant and grant.cpus.bit_count() >= request.resources.cpu_request // 1000:
        return _Turn.GRANTED
    if eligible(node, request).pool is Pool.EXCLUSIVE:
        return _Turn.GROWING if grant else _Turn.UNGRANTED
    return _Turn.ON_RESERVED if request.current.cpus == node.plan.usable_reserved else _Turn.SHARING


def replan(
    node: NodeState, config: Config, running: Callable[[Collection[str]], Sequence[ContainerRequest]]
) -> tuple[Plan, Ledger]:
    """Raises InputError for a configuration that does not suit the machine, or would take CPUs that are in use.

    `running` gives the requests of all containers but those with the given ids.
    """
    machine = node.plan.machine
    check_config(machine, config)
    ledger = _without_tentative(node)
    plan = make_plan(machine, config, ledger.exclusive if config == config.reserving_as(node.plan.config) else 0)
    ledger = _without_outdated_spares(ledger, node.plan, plan)
    if evicted := ledger.exclusive & node.plan.usable & ~plan.usable:
        key = "reservedCPUs" if evicted & plan.reserved else "availableCPUs"
        raise InputError(f"{key} would take CPUs that are granted: {ledger.holders(evicted)}; remove those pods first")
    before, after = (each.shared(ledger.exclusive).bit_count() for each in (node.plan, plan))
    # A pool that lacks a spare already, as after a CPU has gone offline, is no reason to refuse other changes.
    keeping = [
        each for each in config.pools if each.keep and not (each in node.plan.config.pools and missing(node, each))
    ]
    if after >= before and not keeping:
        return plan, ledger
    # The new plan may also send other containers to the shared CPUs, which only a dry run shows.
    carried, then = to_carry(node, plan), node.after(plan).after(ledger)
    then = reallocate(carried.onto(then) if carried else then, running(carried.container_ids if carried else ())).node
    if after < before and headroom(plan, then.ledger.exclusive, requests := then.pools.requests) < 0:
        raise InputError(
            f"reservedCPUs and availableCPUs would leave {after} shared CPUs, "
            f"but shared containers request {format_millis(requests)}"
        )
    for pool in keeping:
        if lack := shortfall(then, pool):
            raise InputError(str(lack))
    return plan, ledger


def _without_tentative(node: NodeState) -> Ledger:
    """Grants that observe mode never applied evict nobody. They are made again under the new plan."""
    tentative = [grant for grant in node.ledger.containers.values() if grant.tentative]
    return node.without_grants(tentative).ledger if tentative else node.ledger


def _without_outdated_spares(ledger: Ledger, old: Plan, new: Plan) -> Ledger:
    """Nor does a spare stand in the way. It is made again if its pool has changed, or its CPUs have another use."""
    outdated: list[Grant] = [
        spare
        for (pool, *_), spare in ledger.instances.items()
        if spare.id.is_spare
        if spare.tentative
        or spare.cpus & ~new.usable
        or old.named_pools.by_name.get(pool) != new.named_pools.by_name.get(pool)
    ]
    return ledger.changed(remove=outdated) if outdated else ledger
