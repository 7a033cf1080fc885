"""Whether a node can take a new configuration."""

from collections.abc import Iterable

from numapin.config.keys import Config
from numapin.config.plan import Plan, check_config, make_plan
from numapin.errors import InputError
from numapin.model.ledger import Grant, Ledger
from numapin.placement.capacity import headroom
from numapin.placement.model import ContainerRequest
from numapin.placement.named_pools.spares import missing, shortfall
from numapin.placement.node import NodeState
from numapin.placement.reallocate import reallocate
from numapin.quantity import format_millis


def replan(node: NodeState, config: Config, running: Iterable[ContainerRequest]) -> tuple[Plan, Ledger]:
    """Raises InputError for a configuration that does not suit the machine, or would take CPUs that are in use."""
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
    then = reallocate(node.after(plan).after(ledger), list(running)).node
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
